//! The part of the benchmark that uses Capsule as a library. Each measure prints its sides' samples,
//! in microseconds, as JSON. `benches/guests/small` must be installed under `CAPSULE_HOME`.

mod bare;
mod calls;
mod events;
mod extism;

use std::process::Command;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use capsule_host::audit::{Area, AuditLog, Event, Outcome};
use serde_json::Value;

fn micros(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e6
}

fn runtime() -> Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}

/// Times whole commands, with `--` between them, in turns. Starting them from Node would add its own fork to each.
fn commands(words: &[&str]) -> Result<Value> {
    let commands: Vec<_> = words.split(|word| *word == "--").collect();
    let mut samples = vec![Vec::new(); commands.len()];
    for _ in 0..=calls::TURNS {
        for (argv, samples) in commands.iter().zip(&mut samples) {
            let start = Instant::now();
            ensure!(Command::new(argv[0]).args(&argv[1..]).output()?.status.success(), "{argv:?} failed");
            samples.push(micros(start));
        }
    }
    Ok(samples.iter().map(|side| &side[1..]).collect())
}

/// Writes an audit log of `records` file reads, of which one in a thousand is denied.
fn fill_log(folder: &str, cap: u64, records: u64) -> Result<Value> {
    let log = AuditLog::new(folder.into(), cap)?;
    for number in 0..records {
        log.record(&Event {
            area: Area::Fs,
            capsule: "small",
            principal: "default",
            call: Some(number / 100),
            operation: "read-file",
            target: &format!("/project/src/{number}.rs"),
            outcome: if number % 1000 == 0 { Outcome::Denied } else { Outcome::Allowed },
            detail: "",
            needs: "",
            protected: false,
        })?;
    }
    Ok(Value::Null)
}

fn main() -> Result<()> {
    let words: Vec<_> = std::env::args().skip(1).collect();
    let samples = match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["bare", component, bytes, block] => {
            calls::beside(bare::echo(component)?, bytes.parse()?, block.parse()?)
        }
        ["extism", library] => calls::beside(extism::echo(library)?, 100, 25),
        ["cores", component] => calls::on_cores(bare::echo(component)?),
        ["events"] => runtime()?.block_on(events::run()),
        ["commands", ref words @ ..] => commands(words),
        ["log", folder, cap, records] => fill_log(folder, cap.parse()?, records.parse()?),
        _ => bail!("this is for benches/run to start"),
    };
    println!("{}", samples?);
    Ok(())
}
