//! Builds the launcher, which is embedded in the library.

#![allow(clippy::disallowed_methods, reason = "Cargo says what to run")]

use std::env::var_os;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=launcher");
    let given = |name| var_os(name).unwrap_or_else(|| panic!("cargo sets {name}"));
    // Under `cargo clippy` this is clippy, so the launcher is linted with the rest.
    let wrapper = var_os("RUSTC_WORKSPACE_WRAPPER").filter(|wrapper| !wrapper.is_empty());
    let mut compiler = wrapper.into_iter().chain([given("RUSTC")]);
    let mut rustc = Command::new(compiler.next().unwrap_or_default());
    rustc
        .args(compiler)
        .args(["launcher/main.rs", "--edition=2024", "--crate-name=launcher", "--target"])
        .arg(given("TARGET"));
    rustc.args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc
        .args(["-Clink-arg=-nostdlib", "-Clink-arg=-static", "-o"])
        .arg(Path::new(&given("OUT_DIR")).join("launcher"));
    if let Some(linker) = var_os("RUSTC_LINKER") {
        rustc.arg(OsString::from_iter(["-Clinker=".into(), linker]));
    }
    assert!(rustc.status().is_ok_and(|status| status.success()), "cannot build the launcher");
}
