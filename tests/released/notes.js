// A guest that keeps text in every kind of store, and sends its secret.
import { appendFileSync, readFileSync } from 'node:fs'

import { runCapsuleGuest } from 'dsh-capsule/guest'

runCapsuleGuest({
  tools: [
    {
      name: 'note',
      description: 'Adds text to each store, and returns what each then holds.',
      async execute({ text }, host) {
        const held = []
        for (const store of [host.kv, host.kv.open('team')]) {
          await store.set('notes', ((await store.get('notes')) ?? '') + text)
          held.push(await store.get('notes'))
        }
        for (const path of ['/capsule-data/notes', '/capsule-home/notes']) {
          appendFileSync(path, text)
          held.push(readFileSync(path, 'utf8'))
        }
        return held.join(' ')
      },
    },
    {
      name: 'send',
      description: 'Sends the secret to an address.',
      execute: async ({ url }) => (await fetch(url, { headers: { authorization: process.env.KEY } })).status,
    },
  ],
})
