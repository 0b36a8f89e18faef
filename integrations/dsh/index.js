// The DeepSeek Harness plugin. It starts the `capsule` program, which reads the row and decides
// everything, and relays between the two.

import { Host } from './host.js'
import { applyPrompts } from './prompt.js'
import { publisher } from './publish.js'

export const name = 'dsh-capsule'
export const inject = ['tools', 'systemPrompt', 'subprocess']

/** @type {(ctx: import('./dsh.js').Context, config?: Record<string, unknown> | null) => Promise<void>} */
export async function apply(ctx, config) {
  // The row as the bundle inserts it must not need the program.
  if (!config || ['{}', '{"capsules":[]}'].includes(JSON.stringify(config))) return

  const host = new Host(ctx, config, (capsules) => publish(capsules))
  const publish = publisher(ctx, host)
  ctx.effect(() => () => host.stop())
  await host.start()
  applyPrompts(ctx, host)
}
