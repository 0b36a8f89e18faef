import { readFile } from 'node:fs/promises'

import { runCapsuleGuest } from 'dsh-capsule/guest'

runCapsuleGuest({
  tools: [
    {
      name: 'readme_headings',
      description: "List the headings of the workspace's README.md.",
      async execute(): Promise<string[]> {
        const prose = (await readFile('README.md', 'utf8')).replace(/^\uFEFF|^```[^]*?^```/gm, '')
        return Array.from(prose.matchAll(/^#+ +(.+)/gm), ([, heading]) => heading)
      },
    },
  ],
})
