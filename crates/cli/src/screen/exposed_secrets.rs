//! The warning about revealed secrets in a native program's command line.

use capsule_host::Proposal;

use super::page::Page;

pub fn describe(page: &mut Page, proposal: &Proposal) {
    for name in proposal.list_exposed_secrets() {
        page.line(
            0,
            format_args!("! {name} is in its command line, which EVERY USER of this machine can read."),
        );
    }
}
