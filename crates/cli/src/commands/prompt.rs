//! `capsule prompt`.

use std::io::{self, Write};

use anyhow::Result;
use capsule_host::policy::Escaped;
use capsule_host::{Caller, Host};

use crate::arguments::Format;
use crate::terminal;

pub async fn run(host: &Host, caller: &Caller, message: &str, format: Format) -> Result<()> {
    let prompt = terminal::unless_stopped(async {
        let prompt = host.calls().prompt(caller, message).await?;
        host.events().settle().await;
        Ok(prompt)
    });
    let (prompt, mut out) = (prompt.await?, io::stdout().lock());
    if format == Format::Json {
        return Ok(terminal::print_json(&mut out, &serde_json::to_string_pretty(&prompt)?)?);
    }
    for (title, text) in [
        ("For the system prompt:", &prompt.system_text()),
        ("Before the user's message:", &prompt.prepend_context),
    ] {
        if !text.is_empty() {
            writeln!(out, "{title}")?;
            text.lines().try_for_each(|line| writeln!(out, "  | {}", Escaped(line)))?;
        }
    }
    Ok(())
}
