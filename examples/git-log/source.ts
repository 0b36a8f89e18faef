import { runCapsuleGuest, type Host } from 'dsh-capsule/guest'

async function log({ count = 10 }: { count?: number }, host: Host): Promise<object> {
  const { code, stdout, stderr } = await host.spawn('git', ['log', `--max-count=${count}`, '-z', '--format=%h%x00%an%x00%as%x00%s'])
  if (code !== 0) throw new Error(stderr.trim())
  const fields = stdout.split('\0')
  const commits = Array.from({ length: Math.floor(fields.length / 4) }, (_, index) => fields.slice(4 * index, 4 * index + 4))
  return { commits: commits.map(([hash, author, date, subject]) => ({ hash, author, date, subject })) }
}

runCapsuleGuest({
  tools: [
    {
      name: 'git_log',
      description: 'List the newest commits of the repository at the root of the workspace.',
      parameters: {
        type: 'object',
        properties: { count: { type: 'integer', minimum: 1, maximum: 1000, description: 'How many; 10 by default.' } },
        additionalProperties: false,
      },
      execute: log,
    },
  ],
})
