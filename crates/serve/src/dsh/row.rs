//! The `config` of the `dsh-capsule-host` row.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::{
    Capabilities, CapsuleName, Contributions, EnvName, Escaped, JsonRequest, Limits, Principal, Runtime,
    SectionName, ToolName,
};
use capsule_host::{AgentConfig, ConfiguredCapsule};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

pub struct Row {
    pub principal: Principal,
    pub configuration: AgentConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a map with `root` and `policy`")]
struct Mount {
    root: PathBuf,
    manifest: Option<PathBuf>,
    workspace_root: Option<PathBuf>,
    policy: MountPolicy,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "a policy with a `capsuleId`")]
struct MountPolicy {
    capsule_id: CapsuleName,
    #[serde(default)]
    tools: BTreeSet<ToolName>,
    #[serde(default)]
    prompt_sections: BTreeSet<SectionName>,
    #[serde(default)]
    prompt_hook: bool,
    #[serde(default)]
    grants: Vec<JsonRequest>,
    #[serde(default)]
    capabilities: Capabilities,
    #[serde(default)]
    env: BTreeMap<EnvName, String>,
}

impl Row {
    /// Reads key by key, so that an error can say which is wrong.
    pub fn read(config: &str) -> Result<Self> {
        let mut keys: Map<String, Value> = serde_json::from_str(config)?;
        let mounts: Vec<Value> = take(&mut keys, "capsules")?;
        let listed = |(index, mount)| {
            let read = || Mount::deserialize(mount)?.listed();
            read().with_context(|| format!("capsules[{index}]"))
        };
        let principal = take(&mut keys, "principal")?;
        // The plugin has used this one.
        take::<String>(&mut keys, "capsuleCommand")?;
        let mut configuration = AgentConfig {
            capsules: mounts.into_iter().enumerate().map(listed).collect::<Result<_>>()?,
            installed: take(&mut keys, "installed")?,
            bubblewrap_command: take(&mut keys, "bubblewrapCommand")?,
            ..AgentConfig::default()
        };
        let limits = serde_json::to_value(Limits::defaults(Runtime::Node))?;
        for (key, value) in &keys {
            if limits.get(key).is_none() {
                bail!(
                    "unknown key `{}`, expected `capsules`, `installed`, `principal`, `capsuleCommand`, `bubblewrapCommand` or a limit such as `callTimeoutMs`",
                    Escaped::brief(key)
                );
            }
            ensure!(value.is_u64(), "{key}: expected a whole number, not {value}");
        }
        configuration.limits = serde_json::from_value(keys.into())?;
        Ok(Self { principal, configuration })
    }
}

/// YAML reads a key with nothing after it as null, which counts as leaving it out.
fn take<T: DeserializeOwned + Default>(keys: &mut Map<String, Value>, key: &'static str) -> Result<T> {
    let value = Option::deserialize(keys.remove(key).unwrap_or_default()).context(key)?;
    Ok(value.unwrap_or_default())
}

impl Mount {
    fn listed(self) -> Result<ConfiguredCapsule> {
        let Self { root, manifest, workspace_root, policy } = self;
        ensure!(root.is_absolute(), "`root` must be an absolute path, not {root:?}");
        if let Some(path) = &workspace_root {
            ensure!(path.is_absolute(), "`workspaceRoot` must be an absolute path, not {path:?}");
        }
        let manifest = manifest.unwrap_or_default();
        ensure!(
            manifest.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
            "`manifest` must be a relative path inside `root`, not {manifest:?}"
        );
        let mut grants = policy.capabilities;
        grants.extend(policy.grants.into_iter().map(|JsonRequest(grant)| grant));
        Ok(ConfiguredCapsule {
            name: policy.capsule_id,
            path: root.join(manifest).components().collect(),
            workspace: workspace_root,
            contributes: Contributions {
                tools: policy.tools,
                prompt_sections: policy.prompt_sections,
                prompt_hook: policy.prompt_hook,
            },
            grants,
            env: policy.env,
        })
    }
}
