// What the host sends. The other side is crates/cli/src/dsh/protocol.rs.

import type { Section } from './dsh.js'

export interface Capsule {
  name: string
  tools: Tool[]
  sections: Section[]
}

export interface Tool {
  name: string
  description: string
  parameters: object
  outputSchema: object | null
  readOnly: boolean
}

export interface Result {
  content: Piece[]
  structuredContent?: unknown
}

export type Piece = { type: 'text'; text: string } | { type: 'image'; data: string; mimeType: string }

export interface Progress {
  done: number
  total: number | null
  message: string | null
}

/** What the prompt hooks add to one turn. An empty part adds nothing. */
export interface Prompt {
  sections: Section[]
  systemPrompt: string | null
  prependSystemContext: string
  appendSystemContext: string
  prependContext: string
}
