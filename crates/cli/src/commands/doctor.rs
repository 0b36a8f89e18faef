//! `capsule doctor`.

use std::io::{self, Write};

use anyhow::{Result, ensure};
use capsule_host::policy::EscapedLines;
use capsule_host::{Diagnosis, Host};
use rustix::fs::{Access, CWD, Mode, OFlags, ResolveFlags};
use serde_json::json;

use crate::arguments::Format;
use crate::terminal;

pub async fn run(host: &Host, format: Format) -> Result<()> {
    let mut findings = vec![("Kernel", kernel()), ("State", state(host)), ("Capsules", capsules(host))];
    findings.extend(host.diagnose().await);
    let mut out = io::stdout().lock();
    if format == Format::Json {
        let entry = |(check, found): &Diagnosis| json!({ "check": check, "ok": found.is_ok(), "detail": found.as_ref().unwrap_or_else(|why| why) });
        terminal::print_json(
            &mut out,
            &serde_json::to_string_pretty(&findings.iter().map(entry).collect::<Vec<_>>())?,
        )?;
    } else {
        for (check, found) in &findings {
            let (mark, detail) = found.as_ref().map_or_else(|why| ("FAIL", why), |detail| ("ok", detail));
            writeln!(out, "{mark:4}  {check}: {}", EscapedLines(detail.replace('\n', "\n      ")))?;
        }
    }
    let failed: Vec<_> =
        findings.iter().filter(|(_, found)| found.is_err()).map(|(check, _)| *check).collect();
    let advice =
        match failed.iter().all(|check| ["Bubblewrap", "Node"].iter().any(|part| check.contains(part))) {
            true => ". WebAssembly capsules need neither Bubblewrap nor Node",
            false => "",
        };
    ensure!(failed.is_empty(), "some checks failed: {}{advice}", failed.join(", "));
    Ok(())
}

fn kernel() -> Result<String, String> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    match rustix::fs::openat2(CWD, "/proc/self/fd", OFlags::PATH, Mode::empty(), ResolveFlags::empty()) {
        Ok(_) => Ok(format!("Linux {release}")),
        Err(error) => {
            Err(format!("Capsule needs Linux 5.14 or later, with /proc mounted; this is {release} ({error})"))
        }
    }
}

fn state(host: &Host) -> Result<String, String> {
    for path in
        [host.state().folders().audit(), host.state().folders().policy(), host.state().folders().tools()]
    {
        let nearest = path.ancestors().find(|known| known.is_dir()).unwrap_or(&path);
        rustix::fs::access(nearest, Access::WRITE_OK)
            .map_err(|error| format!("cannot write in {}: {error}", nearest.display()))?;
    }
    Ok(format!("the policy is at {}", host.state().folders().policy().display()))
}

fn capsules(host: &Host) -> Result<String, String> {
    let catalog = host.catalog().map_err(|error| error.to_string())?;
    let failures: Vec<_> = catalog
        .capsules()
        .filter_map(|(_, capsule)| {
            match capsule.clone().and_then(|capsule| host.admission().check_files(&capsule).map(|()| capsule))
            {
                Ok(capsule) => capsule.withholding(),
                Err(error) => Some(error.to_string()),
            }
        })
        .collect();
    if failures.is_empty() {
        let advice = catalog.active().filter_map(|capsule| super::inspect::git_advice(capsule));
        Ok([format!("{} installed", catalog.capsules().count())]
            .into_iter()
            .chain(advice)
            .chain(super::serve::imported::list_reimport_advice(host))
            .collect::<Vec<_>>()
            .join("\n"))
    } else {
        Err(failures.join("\n"))
    }
}
