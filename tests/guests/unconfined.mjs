// Runs the probe outside any cell, to show that it finds what a cell hides.

const [guest, args] = process.argv.slice(2)
globalThis[Symbol.for('capsule.guest')] = async (definition) => {
  console.log((await definition.call('probe', JSON.parse(args), {})).json)
  process.exit()
}
await import(guest)
