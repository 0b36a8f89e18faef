//! `capsule.json`, protocol `dsh-capsule/0`.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::{Contributions, Format, Inside, Lifetime, Manifest, Runtime};
use crate::syntax::{self, SyntaxError};
use crate::{Capability, CapsuleName, Digest, Escaped, SectionName, ToolName};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "protocol")]
    _protocol: Protocol,
    id: CapsuleName,
    entry: Inside,
    integrity: Integrity,
    contributes: Contributes,
    requests: Vec<Request>,
}

#[derive(Deserialize)]
enum Protocol {
    #[serde(rename = "dsh-capsule/0")]
    Zero,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Integrity {
    sha256: Digest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Contributes {
    #[serde(default)]
    tools: BTreeSet<ToolName>,
    #[serde(default)]
    prompt_sections: BTreeSet<SectionName>,
}

/// A request or a grant, as protocol `dsh-capsule/0` writes both.
#[derive(Deserialize)]
#[serde(try_from = "RequestFields")]
pub struct Request(pub Capability);

#[derive(Deserialize)]
struct RequestFields {
    kind: String,
    path: Option<String>,
    /// Kept until the kind is known, since a refused kind is the better thing to report.
    #[serde(flatten)]
    others: BTreeMap<String, serde::de::IgnoredAny>,
}

impl TryFrom<RequestFields> for Request {
    type Error = String;

    fn try_from(RequestFields { kind, path, others }: RequestFields) -> Result<Self, String> {
        match (kind.as_str(), others.keys().next()) {
            ("workspace-read", None) => {
                let Inside(path) =
                    path.ok_or("missing field `path`")?.try_into().map_err(|error| format!("{error}"))?;
                format!("cwd://{}", path.display())
                    .parse()
                    .map(Capability::FsRead)
                    .map(Self)
                    .map_err(|error| error.to_string())
            }
            ("workspace-read", Some(key)) => Err(format!("unknown field `{key}`, expected `kind` or `path`")),
            ("workspace-write" | "network-connect" | "subprocess-exec" | "storage", _) => Err(format!(
                "protocol dsh-capsule/0 refuses `{kind}`: it has only `workspace-read` of exact files. Use a Capsule.toml for more"
            )),
            (other, _) => Err(format!("unknown kind `{}`, expected `workspace-read`", Escaped::brief(other))),
        }
    }
}

pub(super) fn parse(file: &str, text: &str) -> Result<Manifest, SyntaxError> {
    let Document { id, entry, integrity, contributes, requests, .. } = syntax::from_json(file, text)?;
    Ok(Manifest {
        format: Format::Json,
        name: id,
        version: String::new(),
        description: String::new(),
        runtime: Runtime::Node,
        source: None,
        entry: entry.0,
        sha256: Some(integrity.sha256),
        contributes: Contributions {
            tools: contributes.tools,
            prompt_sections: contributes.prompt_sections,
            prompt_hook: false,
        },
        requests: requests.into_iter().map(|Request(request)| request).collect(),
        args: Vec::new(),
        lifetime: Lifetime::Call,
        env: BTreeMap::new(),
        handlers: BTreeMap::new(),
    })
}
