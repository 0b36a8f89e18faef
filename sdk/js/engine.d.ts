// What the SDK in a guest's bundle and the engine around it give each other.

import type { Files } from './guest.js'

/** What the SDK hands to the function at `globalThis[Symbol.for('capsule.guest')]`. */
export interface Definition {
  /** The descriptors, as JSON. */
  describe(): string
  call(tool: string, args: unknown, engine: Engine): Promise<{ text: string } | { json: string } | { content: string } | { thrown: unknown }>
}

export interface Engine {
  fs: Files
  env: Record<string, string>
  /** Asks the host for one operation. It returns the answer or a promise of it, and a failure has a `code`. */
  request(op: string, fields?: Record<string, unknown>): any
}
