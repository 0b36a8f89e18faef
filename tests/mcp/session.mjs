// One session against `capsule serve`. The Rust test that runs this has installed `probe`, and
// `broken`, which fails activation.

import assert from 'node:assert/strict'
import { execFileSync } from 'node:child_process'
import { EventEmitter, once } from 'node:events'
import { existsSync } from 'node:fs'
import { setTimeout as sleep } from 'node:timers/promises'

const [generation, program, wordCount] = process.argv.slice(2)
const modern = generation === 'v2'
const { Client } = await import(modern ? '@modelcontextprotocol/client' : '@modelcontextprotocol/sdk/client/index.js')
const { StdioClientTransport } = await import(modern ? '@modelcontextprotocol/client/stdio' : '@modelcontextprotocol/sdk/client/stdio.js')
setTimeout(() => assert.fail('the session hung'), 120_000).unref()

const events = new EventEmitter()
const client = new Client(
  { name: 'test', version: '0' },
  {
    listChanged: { tools: { debounceMs: 0, onChanged: () => events.emit('changed') } },
    ...(modern && { versionNegotiation: { mode: { pin: '2026-07-28' } } }),
  },
)
const transport = new StdioClientTransport({ command: program, args: ['serve'], env: process.env, stderr: 'pipe' })
let log = ''
transport.stderr.on('data', (text) => (log += text))
await client.connect(transport)
if (modern) assert.equal(client.getNegotiatedProtocolVersion(), '2026-07-28')

const capsule = (...args) => execFileSync(program, args, { stdio: 'pipe' })
const names = async () => (await client.listTools()).tools.map((tool) => tool.name)
const call = (name, args, options) => client.callTool({ name, arguments: args }, ...(modern ? [options] : [undefined, options]))
const probe = async (...steps) => (await call('probe', { steps })).content[0].text

assert.deepEqual(await names(), ['probe'])
assert.equal(client.getInstructions(), 'Probe {{with}} care.')
for (let turn = 0; turn < 5; turn++) assert.equal(await probe(['count']), '[1]')
assert.equal(await probe(['return', 'é\n'.repeat(400_000)]), 'é\n'.repeat(400_000))
assert.match(log, /broken is not served.*maxContributions/)
assert.equal((await call('probe', { steps: 7 })).isError, true)
await assert.rejects(call('count', {}), /no tool named/)

// The lane holds one call, so the next one runs only if the cancellation arrived.
const cancel = new AbortController()
const spinning = call('probe', { steps: [['write', 'spinning', ''], ['spin']] }, { signal: cancel.signal })
while (!existsSync('spinning')) await sleep(10)
cancel.abort()
await assert.rejects(spinning)
assert.equal(await probe(['count']), '[1]')
assert.match(String(capsule('audit', '--outcome', 'failed')), /cancelled/)

let announced = once(events, 'changed')
capsule('add', wordCount, '--yes')
const counted = await call('count', { path: 'file' })
assert.deepEqual(counted.structuredContent, { lines: 1, words: 2, bytes: 8 })
assert.deepEqual(JSON.parse(counted.content[0].text), counted.structuredContent)
await announced
assert.deepEqual(await names(), ['probe', 'count'])

capsule('revoke', 'word-count', '--fs-read', 'cwd://')
const refused = await call('count', { path: 'file' })
assert.equal(refused.isError, true)
assert.match(refused.content[0].text, /capsule grant word-count --fs-read cwd:\/\/file/)

announced = once(events, 'changed')
capsule('remove', 'word-count')
await assert.rejects(call('count', { text: '' }), /no tool named/)
await announced
assert.deepEqual(await names(), ['probe'])
await client.close()
