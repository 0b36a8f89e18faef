// Calls over Streamable HTTP from one connection and from 64, each in a session of its own.

import { spawn } from 'node:child_process'
import { once } from 'node:events'
import { connect } from 'node:net'
import { createInterface } from 'node:readline'

import { CAPSULE, inTurns, median, meta, prose, repository } from './bench.mjs'
import { row } from './table.mjs'

const CONNECTIONS = 64
const VERSION = '2025-11-25'

/** @typedef {(method: string, params: object) => Promise<string>} Send Resolves to the whole response. */

/**
 * Starts a session on a new connection. An SDK client would spend more time on a call than either
 * server does, so this one writes HTTP itself.
 * @type {(url: URL, token: string) => Promise<Send>}
 */
async function session(url, token) {
  const socket = connect({ host: url.hostname, port: +url.port, noDelay: true }).setEncoding('latin1')
  let headers = `host: ${url.host}\r\nauthorization: Bearer ${token}\r\naccept: application/json, text/event-stream\r\ncontent-type: application/json\r\n`
  let [id, received] = [0, '']
  /** @type {{ resolve: (response: string) => void, reject: (error: Error) => void }} */
  let waiting
  socket.on('error', (error) => waiting.reject(error)).on('close', () => waiting.reject(new Error('the server hung up')))
  socket.on('data', (text) => {
    received += text
    const [length, body] = [/^content-length: (\d+)/im.exec(received)?.[1], received.indexOf('\r\n\r\n') + 4]
    if (length ? body >= 4 && received.length >= body + +length : received.endsWith('\r\n0\r\n\r\n')) waiting.resolve(received)
  })
  /** @type {Send} */
  const send = (method, params) =>
    new Promise((resolve, reject) => {
      const body = JSON.stringify({ jsonrpc: '2.0', id: method.startsWith('notifications/') ? undefined : ++id, method, params })
      received = ''
      waiting = { resolve, reject }
      socket.write(`POST ${url.pathname} HTTP/1.1\r\n${headers}content-length: ${body.length}\r\n\r\n${body}`)
    })
  const started = await send('initialize', { protocolVersion: VERSION, capabilities: {}, clientInfo: { name: 'bench', version: '0' } })
  headers += `${/^mcp-session-id: \S+/im.exec(started)?.[0]}\r\nmcp-protocol-version: ${VERSION}\r\n`
  await send('notifications/initialized', {})
  return send
}

/** @type {(stderr: import('node:stream').Readable) => Promise<URL>} */
async function announced(stderr) {
  for await (const line of createInterface({ input: stderr })) {
    const url = /http:\S+/.exec(line)
    if (url) return new URL(url[0])
  }
  throw new Error('the server did not start')
}

/** @param {import('./bench.mjs').Bench} bench */
export async function http(bench) {
  bench.installSmall()
  const token = bench.run(CAPSULE, 'token', 'issue').trim()
  const commands = [[CAPSULE, 'serve', '--http', '0', '--client-timeout', '600'], [process.execPath, repository('benches/http-peer.mjs')]]
  const servers = commands.map(([command, ...args]) => spawn(command, args, { cwd: bench.workspace, env: bench.env }))
  const exits = servers.map((server) => once(server, 'exit'))
  try {
    const sessions = await Promise.all(
      servers.map(async (server) => {
        const url = await announced(server.stderr)
        return Promise.all(Array.from({ length: CONNECTIONS }, () => session(url, token)))
      }),
    )
    const loads = [
      { label: `100 B, ${CONNECTIONS} connections, time per call`, bytes: 100, connections: CONNECTIONS, each: 100, most: 0.5 },
      { label: '100 B', bytes: 100, connections: 1, each: 500 },
      { label: '1 MB', bytes: 1_000_000, connections: 1, each: 5 },
    ]
    for (const { label, bytes, connections, each, most } of loads) {
      const text = prose(bytes)
      const expected = JSON.stringify(text)
      /** @param {Send} send */
      const calls = async (send) => {
        for (let call = 0; call < each; call++) {
          const response = await send('tools/call', { name: 'echo', arguments: { text }, _meta: meta() })
          if (!response.startsWith(expected, response.indexOf('"text":') + 7)) throw new Error(`the answer was ${response.slice(0, 500)}`)
        }
      }
      const rounds = sessions.map((all) => () => Promise.all(all.slice(0, connections).map(calls)))
      const [ours, theirs] = (await inTurns({ turns: 11 }, ...rounds)).map((samples) => median(samples) / (connections * each))
      row(`MCP HTTP: ${label}`, ours, "`echo` on the TypeScript SDK's server", theirs, most)
    }
  } finally {
    servers.forEach((server) => server.kill())
    await Promise.all(exits)
  }
}
