//! The official MCP registry: searching it, and turning one of its entries into a source.

use anyhow::{Context, Result, bail, ensure};
use capsule_host::policy::{Digest, Escaped};
use capsule_host::{Caller, Host, SourceLocation, Terms};
use serde_json::Value;

use super::Wrapping;
use super::inputs::Input;
use crate::catalogue::Entry;
use crate::clients::text_of;
use crate::tokens::derive_variable_name;

const MAX_PAGE_BYTES: u64 = 16 << 20;
const MAX_BUNDLE_BYTES: u64 = 1 << 30;
const MAX_PAGES: usize = 5;

async fn get(host: &Host, caller: &Caller, path: &[&str], query: &[(&str, &str)]) -> Result<Value> {
    let address = host.catalog()?.policy().settings.registry_url.clone();
    let mut url = url::Url::parse(&address).context("registryUrl is no address")?;
    url.path_segments_mut()
        .ok()
        .context("registryUrl is no address")?
        .pop_if_empty()
        .extend(["v0.1", "servers"])
        .extend(path);
    if !query.is_empty() {
        url.query_pairs_mut().extend_pairs(query);
    }
    let fetched =
        host.admission().downloader(caller, &address)?.get(url.as_str(), "application/json", None).await?;
    Ok(serde_json::from_slice(&fetched.successful()?.bytes(MAX_PAGE_BYTES).await?)?)
}

fn is_deleted(response: &Value) -> bool {
    response["_meta"]["io.modelcontextprotocol.registry/official"]["status"] == "deleted"
}

/// The latest version of each server that has `word` in its name, and whether there are more.
pub async fn search(host: &Host, caller: &Caller, word: &str) -> Result<(Vec<Value>, bool)> {
    let (mut found, mut cursor) = (Vec::new(), None::<String>);
    for _ in 0..MAX_PAGES {
        let query = [("search", word), ("version", "latest"), ("limit", "100")]
            .into_iter()
            .chain(cursor.as_deref().map(|cursor| ("cursor", cursor)));
        let page = get(host, caller, &[], &Vec::from_iter(query)).await?;
        found.extend(
            list(&page["servers"])
                .filter(|response| !is_deleted(response))
                .map(|response| response["server"].clone()),
        );
        cursor =
            page["metadata"]["nextCursor"].as_str().filter(|cursor| !cursor.is_empty()).map(str::to_owned);
        if cursor.is_none() {
            break;
        }
    }
    Ok((found, cursor.is_some()))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

impl Wrapping {
    /// Replaces the source `registry:NAME[@VERSION][#remote]`, given as `named`, with the entry's package or address.
    pub(super) async fn read_registry(
        &mut self,
        host: &Host,
        caller: &Caller,
        named: &str,
        terms: &mut Terms,
        yes: bool,
    ) -> Result<()> {
        let (named, wants_remote) =
            named.strip_suffix("#remote").map_or((named, false), |named| (named, true));
        let (name, version) = named.split_once('@').unwrap_or((named, "latest"));
        let response = get(host, caller, &[name, "versions", version], &[])
            .await
            .with_context(|| format!("cannot get {named} from the registry"))?;
        ensure!(!is_deleted(&response), "the registry has withdrawn {named}");
        let server = &response["server"];
        self.flags.name = self.flags.name.take().or(capsule_host::capsule_name(name).parse().ok());

        // A package runs in a cell, which a remote server cannot.
        let runs_here = |package: &&Value| {
            package["transport"]["type"] == "stdio"
                && ["npm", "pypi", "oci", "mcpb"].contains(&text(&package["registryType"]))
        };
        let Some(package) = list(&server["packages"]).find(runs_here).filter(|_| !wants_remote) else {
            let remote = list(&server["remotes"])
                .next()
                .with_context(|| format!("{named} has neither an address nor a package that Capsule runs"))?;
            self.source = text(&remote["url"]).into();
            ensure!(self.is_remote(), "the address of {named} is no web address");
            self.source = self
                .template(&self.source.clone(), remote, true, terms, yes)?
                .context("its address is incomplete")?;
            ensure!(
                matches!(SourceLocation::parse(&self.source), Ok(SourceLocation::RemoteServer)),
                "the remote URL of {named} names a packed capsule, not a server"
            );
            for header in list(&remote["headers"]) {
                let value = self.value(header, text(&header["name"]), terms, yes)?;
                self.install.headers.extend(value.map(|value| (text(&header["name"]).to_owned(), value)));
            }
            return Ok(());
        };

        let (identifier, version) = (text(&package["identifier"]), text(&package["version"]));
        self.source = match text(&package["registryType"]) {
            "mcpb" => download(host, caller, name, identifier, text(&package["fileSha256"])).await?,
            "oci"
                if version.is_empty()
                    || identifier.rsplit('/').next().is_some_and(|last| last.contains(':')) =>
            {
                format!("oci:{identifier}")
            }
            "oci" => format!("oci:{identifier}:{version}"),
            kind => format!("{kind}:{identifier}@{}", if version.is_empty() { "latest" } else { version }),
        };
        // The entry's text must not pass for another kind of source.
        let is_declared_type = match (text(&package["registryType"]), SourceLocation::parse(&self.source)) {
            ("mcpb", _) => true,
            _ if capsule_host::is_bundle(self.source.as_ref()) => false,
            ("oci", location) => matches!(location, Ok(SourceLocation::Download(_))),
            (_, location) => matches!(location, Ok(SourceLocation::PackageRegistry)),
        };
        ensure!(is_declared_type, "its package {} is not on a registry", Escaped::brief(&self.source));
        if let Some(entry) = Entry::for_source(&self.source) {
            self.entry = entry;
        }
        for variable in list(&package["environmentVariables"]) {
            let name = text(&variable["name"]);
            self.value(variable, name, terms, yes)?.inspect(|value| self.set_variable(name, value.clone()));
        }
        let mut args = Vec::new();
        for argument in list(&package["packageArguments"]) {
            let (name, hint) = (text(&argument["name"]), text(&argument["valueHint"]));
            if let Some(value) = self.value(
                argument,
                if name.is_empty() { hint } else { name.trim_start_matches('-') },
                terms,
                yes,
            )? {
                let is_switch = argument["format"] == "boolean" && !name.is_empty();
                args.extend(
                    (argument["type"] == "named" && !(is_switch && value == "false"))
                        .then(|| name.to_owned()),
                );
                args.extend((!is_switch).then_some(value));
            }
        }
        if !args.is_empty() {
            self.entry.args = args;
        }
        Ok(())
    }

    /// The value of one of an entry's inputs, which is called `key`. `None` if it is left out.
    fn value(&mut self, input: &Value, key: &str, terms: &mut Terms, yes: bool) -> Result<Option<String>> {
        if let Some(template) = input["value"].as_str() {
            return self.template(template, input, input["isRequired"] == true, terms, yes);
        }
        let asked = Input {
            key: key.into(),
            title: text(&input["description"]).into(),
            is_required: input["isRequired"] == true,
            secret: (input["isSecret"] == true).then(|| derive_variable_name(key)).transpose()?,
            grants: if input["format"] == "filepath" { &[capsule_host::policy::Kind::FsRead] } else { &[] },
            defaults: input["default"].as_str().map(str::to_owned).into_iter().collect(),
        };
        Ok(self.answer(&asked, terms, yes)?.into_iter().next())
    }

    /// `template` with each `{NAME}` of `owner`'s variables filled in.
    fn template(
        &mut self,
        template: &str,
        owner: &Value,
        is_required: bool,
        terms: &mut Terms,
        yes: bool,
    ) -> Result<Option<String>> {
        let mut filled = template.to_owned();
        for (name, variable) in owner["variables"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| template.contains(&format!("{{{name}}}")))
        {
            let mut variable = variable.clone();
            if let Some(fields) = variable.as_object_mut().filter(|_| is_required) {
                fields.insert("isRequired".into(), true.into());
            }
            let Some(value) = self.value(&variable, name, terms, yes)? else { return Ok(None) };
            filled = filled.replace(&format!("{{{name}}}"), &value);
        }
        Ok(Some(filled))
    }
}

/// Downloads the bundle of the entry `name`, and returns its path.
async fn download(host: &Host, caller: &Caller, name: &str, url: &str, sha256: &str) -> Result<String> {
    let address = host.catalog()?.policy().settings.registry_url.clone();
    let fetched = host.admission().downloader(caller, &address)?.get(url, "*/*", None).await?;
    let bytes = fetched.successful()?.bytes(MAX_BUNDLE_BYTES).await?;
    if sha256.parse::<Digest>().ok() != Some(Digest::of(&bytes)) {
        bail!("the bundle at {} does not have the digest that the registry gives", Escaped::brief(url));
    }
    let path = host.state().folders().bundles().join(format!("{:.32}.mcpb", Digest::of(name)));
    capsule_os::paths::create_private(&host.state().folders().bundles())?;
    std::fs::write(&path, bytes)?;
    text_of(&path)
}
