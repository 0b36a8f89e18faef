//! What an MCP bundle's manifest says of its arguments, its variables and the user's choices.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use capsule_host::policy::Kind;
use capsule_host::{Launch, Terms};
use serde_json::Value;

use super::Wrapping;
use super::inputs::Input;
use crate::clients::{home, text_of};
use crate::tokens::derive_variable_name;

impl Wrapping {
    pub(super) fn read_bundle(&mut self, terms: &mut Terms, yes: bool) -> Result<()> {
        let manifest = capsule_host::bundle_manifest(self.source.as_ref())
            .with_context(|| format!("cannot install {}", self.source))?;
        let (server, mut values) = (&manifest["server"], BTreeMap::new());
        let config = |key: &str| {
            Some(&server["mcp_config"]["platform_overrides"]["linux"][key]).filter(|own| !own.is_null())
        };
        let args = config("args")
            .unwrap_or(&server["mcp_config"]["args"])
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(Value::as_str);
        let env = [&server["mcp_config"]["env"]]
            .into_iter()
            .chain(config("env"))
            .filter_map(Value::as_object)
            .flatten();
        let env: BTreeMap<_, _> = env.filter_map(|(name, value)| Some((name, value.as_str()?))).collect();

        let home = text_of(&home()?)?;
        let folders =
            [("HOME", ""), ("DESKTOP", "/Desktop"), ("DOCUMENTS", "/Documents"), ("DOWNLOADS", "/Downloads")];
        values.extend(folders.map(|(name, rest)| (name.to_owned(), vec![format!("{home}{rest}")])));
        values.extend(["/", "pathSeparator"].map(|name| (name.to_owned(), vec!["/".into()])));
        values.insert("__dirname".into(), vec![format!("{}/{}", Launch::ROOT, Launch::APP)]);
        for (key, asked) in manifest["user_config"].as_object().into_iter().flatten() {
            let reference = format!("user_config.{key}");
            let holder = env
                .iter()
                .find(|(_, value)| **value == format!("${{{reference}}}"))
                .map_or(key, |(name, _)| name);
            let defaults =
                asked["default"].as_array().map_or(std::slice::from_ref(&asked["default"]), Vec::as_slice);
            let text = |value: &Value| value.as_str().map_or(value.to_string(), str::to_owned);
            let input = Input {
                key: key.clone(),
                title: ["title", "description"]
                    .map(|part| asked[part].as_str().unwrap_or_default())
                    .join(": "),
                is_required: asked["required"] == true,
                secret: (asked["sensitive"] == true).then(|| derive_variable_name(holder)).transpose()?,
                grants: match asked["type"].as_str() {
                    Some("directory") => &[Kind::FsRead, Kind::FsWrite],
                    Some("file") => &[Kind::FsRead],
                    _ => &[],
                },
                defaults: defaults
                    .iter()
                    .filter(|value| !value.is_null())
                    .flat_map(|value| filled(&text(value), &values))
                    .filter(|value| !value.is_empty())
                    .collect(),
            };
            values.insert(reference, self.answer(&input, terms, yes)?);
        }

        // Its entry point is started for it, so only the words after that are its own.
        let (args, entry_point) = (
            Vec::from_iter(args),
            server["entry_point"].as_str().unwrap_or_default().trim_start_matches("./"),
        );
        let own = args.iter().position(|word| word.ends_with(entry_point)).map_or(0, |index| index + 1);
        self.entry.args = args[own..].iter().flat_map(|word| filled(word, &values)).collect();
        for (name, value) in env {
            Some(filled(value, &values))
                .filter(|all| !all.is_empty())
                .inspect(|all| self.set_variable(name, all.join(",")));
        }
        Ok(())
    }
}

/// `text` with each `${NAME}` filled in: once for each of its values, and not at all if it has none.
fn filled(text: &str, values: &BTreeMap<String, Vec<String>>) -> Vec<String> {
    let Some((before, (name, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return vec![text.to_owned()];
    };
    let (unknown, ends) = (vec![format!("${{{name}}}")], filled(after, values));
    let all = values
        .get(name)
        .unwrap_or(&unknown)
        .iter()
        .flat_map(|value| ends.iter().map(move |end| format!("{before}{value}{end}")));
    all.take(1024).collect()
}
