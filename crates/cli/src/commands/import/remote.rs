//! Reading the entries of remote servers, and of the `mcp-remote` bridge to one.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::variables::{Destination, Variables};

/// An address and headers, with the client's or the bridge's `${…}` references expanded.
pub struct Remote {
    pub url: String,
    pub headers: Vec<(String, String)>,
}

/// `None` unless `entry` has an address.
pub fn of_entry(entry: &Value, variables: &Variables) -> Result<Option<Remote>> {
    let Some(url) = entry["url"].as_str() else { return Ok(None) };
    let pairs = |key: &str| {
        entry[key]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(name, value)| Some((name.clone(), value.as_str()?)))
    };
    let mut headers = Vec::new();
    for (header, value) in pairs("headers").chain(pairs("http_headers")) {
        headers.push((header.clone(), variables.expand(value, &Destination::Header(header))?));
    }
    // Codex names variables in place of values.
    let read_variable = |name: &str, header: &str| {
        variables
            .read_variable(name, &Destination::Header(header.to_owned()))
            .with_context(|| format!("set {name} in this command's environment"))
    };
    for (header, name) in pairs("env_http_headers") {
        headers.push((header.clone(), read_variable(name, &header)?));
    }
    if let Some(name) = entry["bearer_token_env_var"].as_str() {
        headers.push(("Authorization".into(), format!("Bearer {}", read_variable(name, "Authorization")?)));
    }
    Ok(Some(Remote { url: variables.expand(url, &Destination::Url)?, headers }))
}

/// From the arguments of `mcp-remote`, which fills in references from the entry's `env`.
pub fn of_bridge(args: &[String], env: impl Fn(&str) -> Option<String>) -> Result<Remote> {
    let (mut words, mut url, mut headers) = (args.iter().map(String::as_str), None, Vec::new());
    while let Some(word) = words.next() {
        match word {
            "--header" => {
                let (name, value) = words
                    .next()
                    .and_then(|header| header.split_once(':'))
                    .context("its --header is not NAME:VALUE")?;
                let reference =
                    value.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)));
                let filled = reference
                    .and_then(|(before, (name, after))| Some(format!("{before}{}{after}", env(name)?)));
                headers.push((name.trim().to_owned(), filled.as_deref().unwrap_or(value).trim().to_owned()));
            }
            "--transport" | "--auth-timeout" | "--host" => _ = words.next(),
            "--allow-http" | "--debug" | "--silent" => {}
            _ if word.starts_with("http") && url.is_none() => url = Some(word.to_owned()),
            // The port of its login's callback.
            _ if word.parse::<u16>().is_ok() => {}
            _ => bail!(
                "a capsule has no match for mcp-remote's {}",
                word.split('=').next().filter(|_| word.starts_with('-')).unwrap_or("argument")
            ),
        }
    }
    Ok(Remote { url: url.context("mcp-remote is given no address")?, headers })
}
