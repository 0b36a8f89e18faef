// The cold design's guest side: load the bundle, answer the one call on standard input, exit.

Object.assign(globalThis, {
  [Symbol.for('capsule.guest')]: async (/** @type {import('../sdk/js/engine.js').Definition} */ guest) => {
    const fs = require('node:fs')
    const call = JSON.parse(fs.readFileSync(0, 'utf8'))
    fs.writeSync(1, JSON.stringify([guest.describe(), await guest.call(call.tool, call.arguments, { fs: fs.promises, env: {}, request() {} })]))
  },
})
void import(process.argv[2])
