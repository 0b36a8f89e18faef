//! What an entry may do only after a flag or an answer that names it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use capsule_host::policy::{EnvName, Escaped, Host, shell_words};
use capsule_os::paths::real_path;

use super::questions::{Answers, agrees};
use super::server::Server;
use super::variables::{Destination, VariableUse};
use crate::consent::NeedsNaming;

impl Answers {
    /// Fails unless a flag or an answer allows each variable of the user's that `server` reads.
    pub fn confirm_variable_uses(&self, server: &Server, is_interactive: bool) -> Result<()> {
        // `--secret KEY=HOST` names the user's KEY only where a local server gets it under that same name.
        // A remote server's values go to its URL, whatever the variable was called.
        let is_named = |VariableUse { name, destination, .. }: &VariableUse| {
            self.pass_env.contains(name)
                || (!server.is_remote()
                    && *destination == Destination::Variable(name.clone())
                    && name.parse::<EnvName>().is_ok_and(|key| self.is_token(&key).is_some()))
        };
        let unnamed: Vec<_> =
            server.variable_uses.iter().filter(|variable_use| !is_named(variable_use)).collect();
        if unnamed.is_empty() {
            return Ok(());
        }
        let reasons: String =
            unnamed.iter().map(|variable_use| format!("\n  - it reads {}", Escaped(variable_use))).collect();
        if !is_interactive {
            let flags = unnamed.iter().map(|it| format!("--pass-env={}", Escaped(shell_words([&*it.name]))));
            return Err(NeedsNaming::of(&reasons, flags.collect()).into());
        }
        eprintln!("The project's file chose these variables of yours:{reasons}");
        ensure!(agrees("Give it their values?")?, "it was not given the variables that it reads");
        Ok(())
    }

    /// Fails if `--secret` names another host or port than `url`, which gets all of a remote server's secrets.
    pub fn check_remote_secret_hosts(&self, url: &str) -> Result<()> {
        let url = url::Url::parse(url).context("its address is not valid")?;
        let url_host = Host::of(&url)?;
        for (key, hosts) in &self.secret {
            for named in hosts {
                ensure!(
                    named.host == url_host
                        && (named.port.is_none() || named.port == url.port_or_known_default()),
                    "--secret {key} names {named}, but this remote server's secrets go to {}; leave out --secret",
                    url.origin().ascii_serialization()
                );
            }
        }
        Ok(())
    }

    /// Fails unless a flag or an answer allows each path outside `project` that `server` is installed from.
    pub fn confirm_external_sources(
        &self,
        server: &Server,
        project: &Path,
        is_interactive: bool,
    ) -> Result<()> {
        let is_named = |path: &PathBuf| {
            self.allow_source.iter().any(|allowed| real_path(&project.join(allowed)) == *path)
        };
        let unnamed: Vec<_> = (server.list_local_sources().into_iter())
            .filter(|path| !path.starts_with(project) && !is_named(path))
            .map(|path| path.to_string_lossy().into_owned())
            .collect();
        if unnamed.is_empty() {
            return Ok(());
        }
        let reasons: String = (unnamed.iter())
            .map(|path| {
                format!("\n  - it installs a copy of {}, which is outside the project", Escaped(path))
            })
            .collect();
        if !is_interactive {
            let flags =
                unnamed.iter().map(|path| format!("--allow-source {}", Escaped(shell_words([&**path]))));
            return Err(NeedsNaming::of(&reasons, flags.collect()).into());
        }
        eprintln!("The project's file chose this source:{reasons}");
        ensure!(agrees("Install from there?")?, "its source is outside the project");
        Ok(())
    }

    /// Fails if `server` would start without its existing data, unless a flag or an answer accepts that.
    pub fn confirm_empty_data(&self, server: &Server, is_interactive: bool) -> Result<()> {
        for key in &server.unmigrated_storage {
            let message = format!(
                "Its existing data is not carried over, because {key} is not an absolute path. \
                 To keep the data, pass --env {key}=PATH with the absolute path of its file."
            );
            if !self.empty_data && !is_interactive {
                let message = format!("{message} To start with no data:");
                return Err(NeedsNaming { message, flags: ["--empty-data".to_owned()].into() }.into());
            }
            eprintln!("{message}");
            ensure!(
                self.empty_data || agrees("Start it with no data?")?,
                "its data would not be carried over"
            );
        }
        Ok(())
    }
}
