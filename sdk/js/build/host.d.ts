/** The `host` interface of wit/guest.wit, as ComponentizeJS binds it. An error is thrown as `payload`. */
declare module 'capsule:guest/host@0.1.0' {
  export function request(message: string): string
}
