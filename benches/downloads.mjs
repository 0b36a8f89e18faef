// Serves 1 GiB over HTTP and HTTPS on loopback, and prints the two ports.

import { once } from 'node:events'
import { readFileSync } from 'node:fs'
import http from 'node:http'
import https from 'node:https'

const piece = Buffer.alloc(1 << 20, 'x')

/** @type {(request: unknown, response: http.ServerResponse) => Promise<void>} */
async function serve(_, response) {
  response.setHeader('content-length', 1 << 30)
  for (let sent = 0; sent < 1024; sent++) if (!response.write(piece)) await once(response, 'drain')
  response.end()
}

const [key, cert] = process.argv.slice(2).map((path) => readFileSync(path))
const servers = [http.createServer(serve), https.createServer({ key, cert }, serve)]
await Promise.all(servers.map((server) => once(server.listen(0, '127.0.0.1'), 'listening')))
console.log(JSON.stringify(servers.map((server) => /** @type {import('node:net').AddressInfo} */ (server.address()).port)))
process.stdin.on('end', () => process.exit()).resume()
