// The `capsule` process: starting it, exchanging lines of JSON with it, and starting it again.

import { answer } from './attestation.js'

/** @import { Agent, Context, Subprocess } from './dsh.js' */
/** @import { Capsule, Progress } from './protocol.js' */
/** @typedef {{ resolve(value: any): void, reject(error: unknown): void, onProgress?(progress: Progress): void }} Waiter */

const PROTOCOL = 1

/** The host takes up to four seconds to handle its last events and reap its cells. */
const GRACE_MS = 4500

/** For the host's first line. After that it keeps the row's deadlines itself. */
const GREETING_MS = 60_000

/**
 * `node:readline` would also break at U+2028, which JSON leaves as it is in a guest's text.
 * @type {(stream: Subprocess['stdout'], onLine: (line: string) => void) => void}
 */
function eachLine(stream, onLine) {
  let unfinished = ''
  stream.setEncoding('utf8').on('data', (/** @type {string} */ text) => {
    const lines = text.split('\n')
    lines[0] = unfinished + lines[0]
    unfinished = lines.pop() ?? ''
    lines.forEach(onLine)
  })
}

/** One run of the program. */
class Link {
  /** @type {Map<number, Waiter>} */
  #waiting = new Map()
  #lastId = 0
  /** @type {Error | undefined} */
  ended

  /**
   * @param {Context} ctx
   * @param {string} command
   * @param {(capsules: Capsule[]) => void} onOffer
   */
  constructor(ctx, command, onOffer) {
    /** @type {Subprocess} */
    this.child = ctx.subprocess.spawn({
      argv: [command, 'dsh-host'],
      cwd: '/',
      graceMs: GRACE_MS,
      stdio: { stdin: 'pipe', stdout: 'pipe', stderr: 'inherit' },
    })
    // `done` says why a write failed.
    this.child.stdin.on('error', () => {})
    this.child.done.then(
      ({ exitCode, signal }) => this.#end(`\`${command} dsh-host\` exited (${signal ?? `status ${exitCode}`})`),
      (error) => this.#end(`cannot start \`${command}\` (${error.message}); install Capsule, or give its absolute path as capsuleCommand`),
    )
    const silence = setTimeout(() => this.#end(`\`${command} dsh-host\` did not answer`), GREETING_MS).unref()
    eachLine(this.child.stdout, (line) => {
      clearTimeout(silence)
      if (this.ended) return
      try {
        // DSH refuses -0, which a guest could put in a schema or a result.
        const { ask, offer, progress, reply } = JSON.parse(line, line.includes('-') ? (_, value) => (value === 0 ? 0 : value) : undefined)
        if (ask) void answer(ctx, ask).then((answer) => this.send({ answer }))
        else if (offer) onOffer(offer)
        else if (progress) this.#waiting.get(progress.id)?.onProgress?.(progress.step)
        else if ('error' in reply) this.#waiting.get(reply.id)?.reject(new Error(reply.error))
        else this.#waiting.get(reply.id)?.resolve(reply.value)
      } catch (error) {
        this.#end(`cannot understand \`${command} dsh-host\` (${error}); capsuleCommand must name the capsule program`)
      }
    })
  }

  /** @param {object} message */
  send(message) {
    if (!this.ended) this.child.stdin.write(`${JSON.stringify(message)}\n`)
  }

  /**
   * Settles when the host has answered, which for a cancelled request is once its effects have stopped.
   * @type {(method: string, fields: object, signal?: AbortSignal, onProgress?: Waiter['onProgress']) => Promise<any>}
   */
  async request(method, fields, signal, onProgress) {
    signal?.throwIfAborted()
    if (this.ended) throw this.ended
    const id = ++this.#lastId
    const cancel = () => this.send({ cancel: id })
    signal?.addEventListener('abort', cancel)
    try {
      return await new Promise((resolve, reject) => {
        this.#waiting.set(id, { resolve, reject, onProgress })
        this.send({ [method]: { id, ...fields } })
      })
    } finally {
      this.#waiting.delete(id)
      signal?.removeEventListener('abort', cancel)
    }
  }

  async close() {
    this.#end('Capsule was stopped')
    await this.child.waitForExit()
  }

  /** @param {string} why */
  #end(why) {
    this.ended ??= new Error(why)
    for (const { reject } of this.#waiting.values()) reject(this.ended)
    this.child.stdin.end()
    this.child.terminate()
  }
}

/** The program for as long as the row stands. If it dies, the next request starts and attests another. */
export class Host {
  /** @type {{ link: Link, ready: Promise<Link> } | undefined} */
  #current
  #stopped = false

  /**
   * @param {Context} ctx
   * @param {Record<string, unknown>} config
   * @param {(capsules: Capsule[]) => void} onOffer
   */
  constructor(ctx, config, onOffer) {
    this.ctx = ctx
    this.config = config
    this.onOffer = onOffer
    ctx.on('agent/disposed', ({ agent }) => this.#current?.link.send({ leave: agent.id }))
  }

  /** @returns {Promise<Link>} */
  async start() {
    if (this.#stopped) throw new Error('Capsule was stopped')
    if (!this.#current || this.#current.link.ended) {
      const link = new Link(this.ctx, String(this.config.capsuleCommand ?? 'capsule'), this.onOffer)
      const ready = link.request('start', { protocol: PROTOCOL, config: this.config, node: process.execPath }).then(
        () => link,
        async (error) => {
          this.onOffer([])
          await link.close()
          throw error
        },
      )
      this.#current = { link, ready }
    }
    return this.#current.ready
  }

  /** @type {(method: string, agent: Agent | undefined, fields: object, signal?: AbortSignal, onProgress?: Waiter['onProgress']) => Promise<any>} */
  async request(method, agent, fields, signal, onProgress) {
    const from = { session: agent?.id ?? '', workspace: agent?.session.header.cwd?.toWellFormed() }
    return (await this.start()).request(method, { from, ...fields }, signal, onProgress)
  }

  /**
   * Has the host report and audit that DSH would not take a capsule.
   * @type {(capsule: string, why: string) => void}
   */
  withhold(capsule, why) {
    this.#current?.link.send({ withhold: { capsule, why } })
  }

  async stop() {
    this.#stopped = true
    await this.#current?.link.close()
  }
}
