import { runCapsuleGuest } from 'dsh-capsule/guest'

runCapsuleGuest({
  tools: [
    {
      name: 'capsule_echo',
      description: 'Return the given text from inside a fresh sandbox.',
      parameters: {
        type: 'object',
        properties: { text: { type: 'string', description: 'The text to return.' } },
        required: ['text'],
        additionalProperties: false,
      },
      execute: ({ text }: { text: string }): string => text,
    },
  ],
  promptSections: [{ name: 'capsule.echo.guidance', text: 'Call capsule_echo to check that sandboxed tools work.' }],
})
