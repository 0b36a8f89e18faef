//! The policy crate's rules, as tables of cases.

mod documents;
mod evidence;
mod facts;
mod gate;
mod grants;
mod references;
mod requests;
mod words;

fn capabilities(table: &str) -> capsule_policy::Capabilities {
    toml::from_str(table).unwrap()
}
