// Requests from a WebAssembly guest to its host.

import { request as send } from 'capsule:guest/host@0.1.0'

/** @type {(op: string, fields?: Record<string, unknown>) => any} */
export function request(op, fields) {
  try {
    return JSON.parse(send(JSON.stringify({ op, ...fields })))
  } catch (thrown) {
    const failure = /** @type {{ payload?: { code: string, message: string } }} */ (thrown).payload
    throw failure ? Object.assign(new Error(`${failure.code}: ${failure.message}`), { code: failure.code }) : thrown
  }
}
