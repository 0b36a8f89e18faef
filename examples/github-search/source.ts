import { runCapsuleGuest, type Host } from 'dsh-capsule/guest'

interface Issue {
  title: string
  state: string
  html_url: string
}

async function search({ query }: { query: string }, { env }: Host): Promise<object> {
  const parameters = new URLSearchParams({ q: query, per_page: env.PAGE_SIZE })
  const response = await fetch(`https://api.github.com/search/issues?${parameters}`, {
    // This is a placeholder. The broker puts the real token in on the way to api.github.com.
    headers: { authorization: `Bearer ${env.GITHUB_TOKEN}`, accept: 'application/vnd.github+json', 'user-agent': 'capsule-example' },
  })
  if (!response.ok) throw new Error(`GitHub answered ${response.status}: ${await response.text()}`)
  const found = (await response.json()) as { total_count: number; items: Issue[] }
  return { total: found.total_count, issues: found.items.map(({ title, state, html_url }) => ({ title, state, url: html_url })) }
}

runCapsuleGuest({
  tools: [
    {
      name: 'search_issues',
      description: "Search GitHub's issues and pull requests.",
      parameters: {
        type: 'object',
        properties: { query: { type: 'string', description: 'A GitHub search, such as "repo:owner/name is:issue crash".' } },
        required: ['query'],
        additionalProperties: false,
      },
      execute: search,
    },
  ],
})
