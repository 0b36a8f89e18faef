// A capsule's tool as a DSH tool.

/** @import { Block, Context, Execution } from './dsh.js' */
/** @import { Host } from './host.js' */
/** @import { Piece, Result, Tool } from './protocol.js' */

/** @type {(ctx: Context, host: Host, tool: Tool) => object} */
export const definition = (ctx, host, { name, description, parameters, outputSchema, readOnly }) => ({
  name,
  description,
  parameters,
  output: {
    // A guest's JSON stays beside the blocks, so that it cannot pass for one that names an attachment.
    schema: {
      type: 'object',
      properties: { content: { type: 'array' }, structuredContent: outputSchema ?? {} },
      required: ['content'],
    },
    /** @type {(args: unknown, value: { content: Block[] }) => Block[]} */
    render: (_, { content }) => content,
  },
  isConcurrencySafe: () => readOnly,

  /** @type {(args: unknown, exec: Execution) => Promise<object>} */
  async execute(args, exec) {
    const { agent, callId, signal } = exec
    /** @type {Result} */
    const result = await host.request('call', agent, { tool: name, arguments: args ?? {} }, signal, (step) =>
      ctx.emit('capsule/progress', { agent, callId, tool: name, ...step }),
    )
    return { ...result, content: await withImages(ctx, exec, result.content) }
  },
})

/**
 * Stores the images as attachments, or puts a note in the place of each.
 * @type {(ctx: Context, exec: Execution, pieces: Piece[]) => Promise<Block[]>}
 */
async function withImages(ctx, { agent, signal }, pieces) {
  const images = pieces.flatMap((piece) => (piece.type === 'image' ? { data: Buffer.from(piece.data, 'base64'), mediaType: piece.mimeType } : []))
  /** @type {(block: () => Block) => Block[]} */
  const replaced = (block) => pieces.map((piece) => (piece.type === 'image' ? block() : piece))
  if (images.length === 0) return /** @type {Block[]} */ (pieces)
  try {
    // An image in the history of a model that takes none fails every later request.
    const { provider, model } = { ...agent?.options, ...agent?.session.requestHeader()?.config }
    const { inputModalities } = await ctx.get('llm').resolveModelInfo(provider, model, signal)
    if (!inputModalities?.includes('image')) throw new Error('this model takes no images')
    const stored = [...(await ctx.get('attachments').saveImages(images))]
    return replaced(() => ({ type: 'image', attachment: stored.shift() }))
  } catch (error) {
    return replaced(() => ({ type: 'text', text: `[An image is left out: ${error instanceof Error ? error.message : error}]` }))
  }
}
