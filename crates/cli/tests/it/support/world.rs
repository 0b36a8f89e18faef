//! A network namespace of the test's own, with test hosts in it and no route out: see `tests/network`.

use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::process::{Child, Stdio};

use serde_json::Value;

use crate::support::guests::repository;
use crate::support::site::Site;

/// The address of every test host, which is local to the namespace.
pub const ADDRESS: &str = "93.184.216.34";

/// A site whose program runs in the namespace.
pub struct World {
    site: Site,
    hosts: Child,
}

impl World {
    /// `settings` go under `[settings]`, after the one that trusts the test hosts' authority.
    pub fn around(mut site: Site, settings: &str) -> Self {
        site.write("../world/requests", "");
        let is_root = rustix::process::geteuid().is_root();
        let mut hosts = site.command("unshare");
        hosts
            .args((!is_root).then_some("--map-root-user"))
            .args(["--net", "--mount"])
            .arg(repository("tests/network/start"));
        hosts.arg("node").arg(repository("tests/network/hosts.mjs")).current_dir(site.path("../world"));
        let mut hosts = hosts.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        assert_eq!(BufReader::new(hosts.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap(), "ready");

        site.enter(&hosts, &["--net", "--mount"]);
        site.configure(&format!(
            "[settings]\nextraCaFiles = ['{}']\n{settings}",
            site.text("../world/authority.pem")
        ));
        Self { site, hosts }
    }

    /// What the hosts have received.
    pub fn requests(&self) -> Vec<Value> {
        self.read("../world/requests").lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

impl Deref for World {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

impl Drop for World {
    fn drop(&mut self) {
        drop(self.hosts.stdin.take());
        _ = self.hosts.wait();
    }
}
