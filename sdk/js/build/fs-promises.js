// `node:fs/promises` for WebAssembly guests.

import { promises } from './fs.js'

export const { readFile, writeFile, appendFile, readdir, stat, lstat, mkdir, rm, rmdir, unlink, rename, link, symlink, readlink, truncate } = promises
export default promises
