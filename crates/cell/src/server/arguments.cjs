// Appends the server's arguments to process.argv, which leaves /proc/PID/cmdline unchanged.
if (require('node:worker_threads').isMainThread) {
  process.argv.push(...require('node:fs').readFileSync('/runtime/arguments', 'utf8').split('\0').slice(0, -1))
  // child_process.fork() passes execArgv on, and a child has its own arguments.
  process.execArgv.splice(process.execArgv.indexOf(`--require=${__filename}`), 1)
}
