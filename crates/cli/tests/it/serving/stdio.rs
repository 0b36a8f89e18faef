//! A `capsule serve --uplinks` that runs beside a test, and clients of a capsule's listener.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::Child;
use std::time::Duration;

use rustix::process::{Pid, Signal};
use serde_json::{Value, json};

use crate::support::processes::eventually;
use crate::support::site::Site;

pub struct Serving(pub Child);

impl Serving {
    pub fn start(site: &Site) -> Self {
        let log = std::fs::File::create(site.path("../serve.log")).unwrap();
        let serving =
            Self(site.program().args(["serve", "--uplinks", "--verbose"]).stderr(log).spawn().unwrap());
        eventually(|| site.capsule(&["uplinks"]).success);
        serving
    }

    pub fn terminate(&mut self) -> bool {
        rustix::process::kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.0.wait().unwrap().success()
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub struct Client(pub BufReader<UnixStream>);

impl Client {
    pub fn connect(site: &Site, capsule: &str) -> Self {
        let mut stream = None;
        eventually(|| {
            stream = UnixStream::connect(site.path(&format!("../state/sockets/{capsule}.sock"))).ok();
            stream.is_some()
        });
        stream.as_ref().unwrap().set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        Self(BufReader::new(stream.unwrap()))
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.0.get_ref().write_all(format!("{line}\n").as_bytes()).unwrap();
        let mut answer = String::new();
        self.0.read_line(&mut answer).unwrap();
        answer.trim_end().to_owned()
    }
}

/// A manifest's entry for one of the probe's variables.
pub fn variable(name: &str, value: &Value) -> String {
    format!("[env.{name}]\ntype = 'string'\ndefault = '''{value}'''\n")
}

impl Site {
    /// Installs another copy of the probe, whose tool is `NAME_probe`.
    pub fn install_as(&self, name: &str, rest: &str, flags: &[&str]) {
        let folder = self.author(name, name, self.probe_artifact(), rest);
        self.capsule(&[&["add", &folder, "--yes", "--prefix", name], flags].concat()).ok();
    }

    /// What the handler and the uplink of the probe with this tool have noted for `principal`.
    pub fn notes(&self, tool: &str, principal: &str) -> Vec<String> {
        let call = |steps: Value| {
            self.capsule(&["call", tool, &format!("steps={steps}"), "--principal", principal]).json()
        };
        let count = call(json!([["kv-list", "self", ""]]))[0].as_str().unwrap().split_whitespace().count();
        serde_json::from_value(call(
            (0..count).map(|number| json!(["kv-get", "self", number.to_string()])).collect(),
        ))
        .unwrap()
    }

    /// Asserts that the audit log has a record of each `operation` and `outcome` in `area`.
    #[track_caller]
    pub fn audited(&self, area: &str, rows: &[(&str, &str)]) {
        let records = self.audit(&["--area", area]);
        for (operation, outcome) in rows {
            let is_it = |record: &&Value| record["operation"] == *operation && record["outcome"] == *outcome;
            let record = records
                .iter()
                .find(is_it)
                .unwrap_or_else(|| panic!("no {operation} {outcome} in {records:#?}"));
            assert!(["capsule", "principal", "target"].iter().all(|field| record[field] != ""), "{record}");
        }
    }
}
