//! `capsule completions` and `capsule man`.

use std::io::{self, Write};

use anyhow::Result;
use clap::CommandFactory;
use clap_mangen::Man;

use crate::commands::line::Cli;

pub fn completions(shell: clap_complete::Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "capsule", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// One page, with a section for each command.
pub fn page() -> Result<()> {
    let (mut program, out) = (Cli::command().disable_help_subcommand(true), &mut io::stdout().lock());
    program.build();
    let whole = Man::new(program.clone());
    for section in [
        Man::render_title,
        Man::render_name_section,
        Man::render_synopsis_section,
        Man::render_options_section,
    ] {
        section(&whole, out)?;
    }
    for command in program.get_subcommands().filter(|command| !command.is_hide_set()) {
        let help = command
            .clone()
            .mut_args(|flag| {
                let is_general = flag.is_global_set() || flag.is_hide_set();
                flag.hide(is_general)
            })
            .term_width(0)
            .render_help()
            .to_string();
        let mut section = clap_mangen::roff::Roff::new();
        section.control("SH", [&*format!("CAPSULE {}", command.get_name().to_uppercase())]).control("nf", []);
        section.text([clap_mangen::roff::roman(help)]).control("fi", []).to_writer(out)?;
    }
    Ok(())
}
