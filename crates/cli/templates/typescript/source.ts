import { runCapsuleGuest } from 'dsh-capsule/guest'

runCapsuleGuest({
  tools: [
    {
      name: 'greet',
      description: 'Greet someone by name.',
      parameters: {
        type: 'object',
        properties: { name: { type: 'string', description: 'Whom to greet.' } },
        required: ['name'],
        additionalProperties: false,
      },
      execute: ({ name }: { name: string }): string => `Hello, ${name}!`,
    },
  ],
})
