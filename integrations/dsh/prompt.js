// Guest text in DSH's prompt: kept literal, and for hooks fetched once a turn.

import { randomUUID } from 'node:crypto'

/** @import { Agent, Assembly, Block, Context, Section } from './dsh.js' */
/** @import { Host } from './host.js' */
/** @import { Prompt } from './protocol.js' */

/**
 * DSH reads every section as a template, and has no escape. It does not read a variable's value
 * again, so each `{{` goes through one.
 * @type {(text: string) => string}
 */
export const literal = (text) => text.replaceAll('{{', '{{capsule_braces}}')

/** @type {(ctx: Context, host: Host) => void} */
export function applyPrompts(ctx, host) {
  /** @type {WeakMap<Agent, { turn: number, input: string[], prompt?: Promise<Partial<Prompt>>, shown?: boolean }>} */
  const turns = new WeakMap()

  ctx.on('agent/inbox/claimed', (/** @type {{ agent: Agent, message: { content: Block[] }, turn: number }} */ { agent, message, turn }) => {
    if (turns.get(agent)?.turn !== turn) turns.set(agent, { turn, input: [] })
    turns.get(agent)?.input.push(...message.content.flatMap((block) => (block.type === 'text' ? block.text : [])))
  })

  /** @type {(agent: Agent | undefined, signal?: AbortSignal) => Promise<Partial<Prompt>>} */
  async function hooks(agent, signal) {
    const turn = agent && turns.get(agent)
    if (!turn) return {}
    turn.prompt ??= host.request('prompt', agent, { input: turn.input.join('\n\n').toWellFormed() }, signal).catch((error) => {
      if (!signal?.aborted) console.error(`dsh-capsule: ${error.message}`)
      return {}
    })
    return turn.prompt
  }

  /** @type {(assembly: Assembly, context: { agent?: Agent, signal?: AbortSignal }, next: () => Promise<Assembly>) => Promise<Assembly>} */
  async function assemble(_, { agent, signal }, next) {
    const assembly = await next()
    const { sections, systemPrompt, prependSystemContext, appendSystemContext } = await hooks(agent, signal)
    // In code mode DSH writes descriptions and schemas into this section. Another row may have been here first.
    const isRaw = (/** @type {Section} */ { name }) => name === 'tools:sdk' && !assembly.variables.capsule_braces
    const own = assembly.sections.map((one) => (isRaw(one) ? { ...one, text: literal(one.text) } : one))
    // A hook replaces only what DSH says of the agent. Without `tools:`, a model in code mode could call nothing.
    const stays = (/** @type {Section} */ { name }) => !systemPrompt || name.startsWith('tools:') || sections?.some((one) => one.name === name)
    return {
      ...assembly,
      variables: { ...assembly.variables, capsule_braces: '{{' },
      sections: [
        ...section('capsule:before', prependSystemContext),
        ...section('capsule:system', systemPrompt),
        ...own.filter(stays),
        ...section('capsule:after', appendSystemContext),
      ],
    }
  }
  ctx.on('system-prompt/assemble', assemble, { prepend: true })

  ctx.on('agent/pre-step', async ({ agent, signal }, next) => {
    const [decision, turn] = [await next(), turns.get(agent)]
    if (decision.kind !== 'enter' || !turn || turn.shown) return decision
    turn.shown = true
    const { prependContext: text } = await hooks(agent, signal)
    if (!text) return decision
    const context = { id: randomUUID(), role: 'user', content: [{ type: 'text', text }], source: { kind: 'plugin', plugin: 'dsh-capsule' } }
    return { ...decision, messages: [context, ...decision.messages] }
  })
}

/** @type {(name: string, text?: string | null) => Section[]} */
const section = (name, text) => (text ? [{ name, text: literal(text) }] : [])
