// Real DSH in a scratch home, with the bundle installed as a user installs it.

import assert from 'node:assert/strict'
import { execFileSync, spawn } from 'node:child_process'
import { createHash } from 'node:crypto'
import { once } from 'node:events'
import fs from 'node:fs'
import { createRequire } from 'node:module'
import { dirname, resolve } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'

import { model } from './model.mjs'

export const repository = (path) => resolve(import.meta.dirname, '../..', path)
export const CAPSULE = process.env.CAPSULE_PROGRAM

const tools = fs.realpathSync(repository('target/tools/shared'))
const profile = resolve('../dsh/profiles/headless')
const DSH = `${tools}/dsh/node_modules/@deepseek-ai/dsh/lib/bin.js`

Object.assign(process.env, {
  PATH: [dirname(process.execPath), `${tools}/pnpm/node_modules/.bin`, dirname(CAPSULE), process.env.PATH].join(':'),
  DSH_HOME: resolve('../dsh'),
  DSH_TELEMETRY_DISABLED: '1',
  DEEPSEEK_API_KEY: 'mock',
  DEEPSEEK_BASE_URL: 'http://127.0.0.1:1',
  DEEPSEEK_SEARCH_BASE_URL: 'http://127.0.0.1:1',
  npm_config_offline: 'true',
  npm_config_update_notifier: 'false',
  pnpm_config_offline: 'true',
  pnpm_config_update_notifier: 'false',
})

export const run = (program, args, options) => execFileSync(program, args, { encoding: 'utf8', stdio: 'pipe', ...options })
export const capsule = (...args) => run(CAPSULE, args)
export const audit = () => capsule('audit', '--format', 'json').split('\n').filter(Boolean).map(JSON.parse)
export const addPlugin = (spec) => run(process.execPath, [DSH, 'plugin', '--profile', 'headless', 'add', '--offline', spec])

export function installPacked() {
  addPlugin(resolve('..', run('npm', ['pack', repository('')], { cwd: '..' }).trim()))
}

export function write(path, content) {
  fs.mkdirSync(dirname(path), { recursive: true })
  fs.writeFileSync(path, content)
}

/** Replaces the profile's patch, with YAML as it is or with the row's config and any other entries. */
export function configure(config, ...others) {
  write(`${profile}/next.yml`, typeof config === 'string' ? config : JSON.stringify([{ id: 'dsh-capsule-host', config }, ...others]))
  fs.renameSync(`${profile}/next.yml`, `${profile}/cordis.patch.yml`)
}

/** A patch entry that loads one of the plugins in this folder. */
export function plugin(name, config) {
  // From here it resolves DSH's own packages, as an installed plugin does.
  fs.copyFileSync(`${import.meta.dirname}/${name}.mjs`, `${profile}/${name}.mjs`)
  return { insert: [{ id: name, name: `./${name}.mjs`, config }] }
}

/** Writes a JavaScript capsule from what it passes to `runCapsuleGuest`, and returns its entry for the row. */
export function author(name, source, { tools = [], sections = [], rest = '', policy } = {}) {
  const root = resolve('../capsules', name)
  const guest = `${fs.readFileSync(repository('sdk/js/guest.js'))}\nrunCapsuleGuest(${source})\n`
  write(`${root}/guest.mjs`, guest)
  write(
    `${root}/Capsule.toml`,
    `[package]\nname = '${name}'\nversion = '1.0.0'\n[guest]\nruntime = 'node'\nentry = 'guest.mjs'\n` +
      `sha256 = '${createHash('sha256').update(guest).digest('hex')}'\n` +
      `[contributes]\ntools = ${JSON.stringify(tools)}\nprompt_sections = ${JSON.stringify(sections)}\n${rest}\n`,
  )
  return { root, policy: { capsuleId: name, tools, promptSections: sections, ...policy } }
}

/**
 * Runs DSH on one task. `script` is a generator: it yields the model's tool calls for a step, or
 * nothing to end a turn, and gets the next request. Its argument is the first request.
 */
export async function dsh(script = async function* () {}, { env, cwd } = {}) {
  const requests = []
  let steps, failure
  let finished = false
  const url = await model(async (request) => {
    requests.push(request)
    try {
      const step = await (steps ??= script(request, child.pid)).next(request)
      finished = step.done
      return step.value
    } catch (error) {
      failure ??= error
    }
  })
  const child = spawn(process.execPath, [DSH, '--profile', 'headless', 'the task'], {
    cwd,
    env: { ...process.env, DEEPSEEK_BASE_URL: url, DEEPSEEK_SEARCH_BASE_URL: url, ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
    timeout: 240_000,
    killSignal: 'SIGKILL',
  })
  let said = ''
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (text) => (said += text))
  const [code] = await once(child, 'close')
  if (failure) {
    console.error(said)
    throw failure
  }
  return { code, said, requests, finished }
}

/** As `dsh`, for a run that must follow the script to its end and succeed. */
export async function turn(script, options) {
  const ran = await dsh(script, options)
  assert(ran.code === 0 && ran.finished, ran.said)
  return ran
}

/** Asserts that DSH does not start, names each cause, and never reaches the model. */
export async function refused(...causes) {
  const { code, said, requests } = await dsh()
  assert(code !== 0 && requests.length === 0, said)
  for (const cause of causes) assert(said.includes(cause), `expected ${cause} in: ${said}`)
}

/**
 * Loads the plugin beside only the three DSH services that it needs. That is quicker than a boot, and
 * shows what is registered even after a failure. `through` needs `plugin('provider')` first.
 */
export async function activate(config, through) {
  const load = (name) => import(createRequire(DSH).resolve(`@deepseek-ai/${name}`))
  const ctx = new (await load('cordis')).Context()
  const provider = await (through ? import(`${profile}/provider.mjs`) : load('dsh-subprocess-local'))
  await ctx.plugin(provider.default, { through })
  for (const name of ['dsh-system-prompt', 'dsh-tools']) await ctx.plugin((await load(name)).default)
  const outcome = {}
  try {
    await ctx.plugin(await import(`${profile}/node_modules/dsh-capsule/integrations/dsh/index.js`), config)
  } catch (error) {
    outcome.error = error.message
  }
  outcome.tools = ctx.tools.schemas().map(({ name }) => name)
  await ctx.fiber.dispose()
  return outcome
}

const read = (path) => {
  try {
    return fs.readFileSync(path, 'utf8')
  } catch {
    return ''
  }
}

export const isAlive = (pid) => /^State:\s+[^ZX\s]/m.test(read(`/proc/${pid}/status`))

/** Every living process beneath `pid`, each with its command line. */
export function descendants(pid) {
  const parent = (one) => Number(/^PPid:\s+(\d+)/m.exec(read(`/proc/${one}/status`))?.[1])
  const all = fs.readdirSync('/proc').map(Number).filter(isAlive).map((one) => [one, parent(one)])
  const beneath = (one) => all.filter(([, its]) => its === one).flatMap(([child]) => [child, ...beneath(child)])
  return beneath(pid).map((one) => ({ pid: one, command: read(`/proc/${one}/cmdline`).replaceAll('\0', ' ') }))
}

/** Waits for something that is bound to happen. */
export async function eventually(happened) {
  for (let tries = 0; !happened(); tries++) {
    assert(tries < 2400, `it did not happen: ${happened}`)
    await sleep(25)
  }
}
