// `node:fs` for WebAssembly guests: whole-file operations on paths, without streams or descriptors.

import { request } from './request.js'

/** @typedef {string | { encoding?: string | null, flag?: string } | null | undefined} Options */

/** @type {(options: Options) => boolean} */
function isText(options) {
  const encoding = typeof options === 'string' ? options : options?.encoding
  if (encoding && !/^utf-?8$/i.test(encoding)) throw new Error(`Only UTF-8 is supported, not ${encoding}.`)
  return Boolean(encoding)
}

/** @type {(kind: string) => import('../guest.js').FileType} */
const fileType = (kind) => ({ isFile: () => kind === 'file', isDirectory: () => kind === 'folder', isSymbolicLink: () => kind === 'symlink' })

/** @type {(path: string, follow: boolean) => import('../guest.js').Stats} */
function stats(path, follow) {
  const { kind, size, mtimeMs } = request('stat', { path, follow })
  return { ...fileType(kind), size, mtimeMs }
}

/** @type {(error: unknown) => string | undefined} */
const codeOf = (error) => /** @type {{ code?: string }} */ (error).code

/** @type {(path: string, options?: Options) => any} */
export function readFileSync(path, options) {
  const text = isText(options)
  const data = request('readFile', { path, text })
  if (text) return data
  const bytes = Uint8Array.from(atob(data), (byte) => byte.charCodeAt(0))
  // As a Node `Buffer` does.
  return Object.defineProperty(bytes, 'toString', { value: (/** @type {string} */ encoding) => (encoding === 'base64' ? data : (isText(encoding), new TextDecoder().decode(bytes))) })
}

/** @type {(path: string, data: string | Uint8Array, options?: Options) => void} */
export function writeFileSync(path, data, options) {
  isText(options)
  const flag = (typeof options === 'object' && options?.flag) || 'w'
  const text = typeof data === 'string'
  const encoded = text ? data.toWellFormed() : btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join(''))
  request('writeFile', { path, text, data: encoded, append: flag.includes('a'), exclusive: flag.includes('x') })
}

/** @type {(path: string, options?: { withFileTypes?: boolean, recursive?: boolean }) => any[]} */
export function readdirSync(path, { withFileTypes, recursive } = {}) {
  if (recursive) throw new Error('A recursive readdir is not supported.')
  /** @type {{ name: string, kind: string }[]} */
  const entries = request('readdir', { path })
  return entries.map(({ name, kind }) => (withFileTypes ? { name, ...fileType(kind) } : name))
}

/** @type {(path: string, options?: { recursive?: boolean }) => void} */
export function mkdirSync(path, options = {}) {
  try {
    request('mkdir', { path })
  } catch (error) {
    const parent = path.replace(/\/*[^/]+\/*$/, '')
    if (options.recursive && codeOf(error) === 'EEXIST' && statSync(path).isDirectory()) return
    if (!options.recursive || codeOf(error) !== 'ENOENT' || !parent) throw error
    mkdirSync(parent, options)
    request('mkdir', { path })
  }
}

/** @type {(path: string, options?: { recursive?: boolean, force?: boolean }) => void} */
export function rmSync(path, options = {}) {
  try {
    if (!options.recursive || !lstatSync(path).isDirectory()) return unlinkSync(path)
    for (const name of readdirSync(path)) rmSync(`${path}/${name}`, options)
    rmdirSync(path)
  } catch (error) {
    if (!options.force || codeOf(error) !== 'ENOENT') throw error
  }
}

/** @type {(path: string) => boolean} */
export function existsSync(path) {
  try {
    return Boolean(statSync(path))
  } catch {
    return false
  }
}

/** @type {(path: string, data: string | Uint8Array, options?: Options) => void} */
export const appendFileSync = (path, data, options) => writeFileSync(path, data, { flag: 'a', ...(typeof options === 'string' ? { encoding: options } : options) })
/** @type {(path: string) => import('../guest.js').Stats} */
export const statSync = (path) => stats(path, true)
/** @type {(path: string) => import('../guest.js').Stats} */
export const lstatSync = (path) => stats(path, false)
/** @type {(path: string) => void} */
export const unlinkSync = (path) => void request('unlink', { path })
/** @type {(path: string) => void} */
export const rmdirSync = (path) => void request('rmdir', { path })
/** @type {(from: string, to: string) => void} */
export const renameSync = (from, to) => void request('rename', { from, to })
/** @type {(from: string, to: string) => void} */
export const linkSync = (from, to) => void request('link', { from, to })
/** @type {(target: string, path: string) => void} */
export const symlinkSync = (target, path) => void request('symlink', { target, path })
/** @type {(path: string) => string} */
export const readlinkSync = (path) => request('readlink', { path })
/** @type {(path: string, size?: number) => void} */
export const truncateSync = (path, size = 0) => void request('truncate', { path, size })

const all = { readFileSync, writeFileSync, appendFileSync, readdirSync, statSync, lstatSync, mkdirSync, rmSync, rmdirSync, unlinkSync, renameSync, linkSync, symlinkSync, readlinkSync, truncateSync }

/** @type {any} Each function above, without `Sync` in its name and returning a promise. */
export const promises = Object.fromEntries(
  Object.entries(all).map(([name, run]) => [name.slice(0, -4), async (/** @type {unknown[]} */ ...args) => Reflect.apply(run, undefined, args)]),
)

export default { ...all, existsSync, promises }
