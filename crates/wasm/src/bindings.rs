//! The generated bindings for the world of `wit/guest.wit`.

wasmtime::component::bindgen!({ path: "wit", world: "guest", imports: { default: async | trappable }, exports: { default: async } });
