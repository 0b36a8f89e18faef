//! The same attestation for a host that an agent started through a subprocess provider of its own,
//! which may put its children anywhere. The agent only runs the probe and looks at files.

use std::path::Path;

use capsule_policy::{Escaped, Limits, Settings};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Challenge, LATE, MAX_REPORT_BYTES, NODE_HINT, PROBE, Pinned, Report, TOO_LARGE, TRUNCATED, UNCLEAN, judge,
};
use crate::LinuxCells;

/// What the agent saw of the probe.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Run {
    /// In hexadecimal, and cut off somewhere past `maxBytes`.
    output: String,
    exit_code: Option<i32>,
    tree_exited: bool,
}

impl LinuxCells {
    /// Fails unless a probe started by the agent's provider, the agent and this host all see one world.
    ///
    /// `ask` puts a question to the agent. `run` has it start a program with an empty environment,
    /// and `identify` has it give `device:inode` for some paths, or null where there is no file.
    pub async fn attest_provider(
        &self,
        settings: &Settings,
        limits: &Limits,
        mut ask: impl AsyncFnMut(&str, Value) -> Result<Value, String>,
    ) -> Result<(), String> {
        let sandboxes = self.sandboxes(settings, limits).await?;
        let node = Pinned::find(&self.programs, &settings.node_command, NODE_HINT)?;
        let attested = async {
            let challenge = Challenge::new(&sandboxes.bubblewrap)?;
            let run = ask("run", request(&challenge, &node, limits)?).await?;
            let report = read(&challenge, serde_json::from_value(run).map_err(|error| error.to_string())?)?;

            let mut world = vec![
                ("mount namespace".into(), Path::new("/proc/self/ns/mnt"), &report.mount_namespace),
                ("root folder".into(), Path::new("/"), &report.root),
                ("Node".into(), &node.path, &report.node),
                ("Bubblewrap".into(), &sandboxes.bubblewrap.path, &report.bubblewrap),
            ];
            let loaded = report.libraries.iter().chain(&report.builtins);
            world.extend(loaded.map(|seen| (seen.path.to_string_lossy(), &*seen.path, seen)));
            let own =
                ask("identify", world.iter().map(|(_, path, _)| path.to_string_lossy()).collect()).await?;
            for (index, (what, _, seen)) in world.iter().enumerate() {
                if own[index] != seen.identity {
                    return Err(format!("the probe sees a different {what} than the agent"));
                }
            }
            judge(report, node, &sandboxes.bubblewrap).map(drop)
        };
        attested.await.map_err(|why: String| {
            format!(
                "the attestation of the subprocess provider failed: {}\nTo fix it: use a provider that starts plain local processes",
                Escaped(why)
            )
        })
    }
}

fn request(challenge: &Challenge, node: &Pinned, limits: &Limits) -> Result<Value, String> {
    let json = serde_json::to_vec(challenge).map_err(|error| error.to_string())?;
    // What a JavaScript timer can count.
    let timer = |milliseconds: u64| milliseconds.clamp(1, i32::MAX as u64);
    Ok(json!({
        // A provider passes on no descriptor but the standard ones.
        "argv": [node.path.to_string_lossy(), "--eval", PROBE, "0", "1"],
        "input": format!("{:08x}{}", json.len(), hex::encode(&json)),
        "maxBytes": MAX_REPORT_BYTES,
        "timeoutMs": timer(limits.startup_timeout_ms),
        "graceMs": timer(limits.process_grace_ms),
    }))
}

fn read(challenge: &Challenge, run: Run) -> Result<Report, String> {
    let output = hex::decode(run.output).map_err(|error| error.to_string())?;
    let report = match output.split_first_chunk() {
        _ if output.len() as u64 > MAX_REPORT_BYTES => return Err(TOO_LARGE.into()),
        Some((length, frame)) if frame.len() >= u32::from_be_bytes(*length) as usize => {
            challenge.answered_by(frame)?
        }
        _ if run.tree_exited => return Err(TRUNCATED.into()),
        _ => return Err(LATE.into()),
    };
    if run.tree_exited && run.exit_code == Some(0) { Ok(report) } else { Err(UNCLEAN.into()) }
}
