//! A scratch installation: a state folder, a workspace, and a folder outside both.

use std::ffi::OsStr;
use std::fs;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use capsule_host::policy::Digest;
use capsule_host::{Caller, Folders, Host, Options};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::guests;

pub const CAPSULE: &str = env!("CARGO_BIN_EXE_capsule");
pub const READ_WRITE: &str = "[capabilities]\nfs_read = ['cwd://']\nfs_write = ['cwd://']";
/// For a call whose work would come near the default deadlines on a slow machine.
pub const UNHURRIED: &str =
    "[limits]\ncallTimeoutMs = 600000\nstartupTimeoutMs = 600000\nshutdownTimeoutMs = 20000";

/// `scripts/endurance` names an optimised program here.
fn endurance() -> Option<PathBuf> {
    std::env::var_os("CAPSULE_ENDURANCE").map(Into::into)
}

/// How often to repeat something: a few times, or under `scripts/endurance` in `full`.
pub fn rounds(few: u64, full: u64) -> u64 {
    endurance().map_or(few, |_| full)
}

pub struct Site {
    root: TempDir,
    account: Option<Account>,
    in_node: bool,
    /// A command that runs the program, such as one that enters a namespace.
    pub wrapper: Vec<String>,
}

/// Who runs the program, whoever runs the tests.
#[derive(Clone, Copy, PartialEq)]
pub enum Account {
    Root,
    Ordinary,
}

/// A user that exists only as a number.
const ORDINARY: u32 = 54321;

/// A finished run of the program.
#[derive(Debug)]
pub struct Ran {
    pub success: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { success: output.status.success(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert!(self.success, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.ok().stdout).unwrap()
    }

    /// Asserts a failure whose message holds each of `causes`, with no result printed.
    #[track_caller]
    pub fn fails(self, causes: &[&str]) -> Self {
        assert!(!self.success && self.stdout.is_empty(), "{self:?}");
        let message = self.stderr.split_once("error: ").unwrap_or_default().1;
        assert!(
            causes.iter().all(|cause| message.contains(cause)),
            "expected {causes:?} in: {}",
            self.stderr
        );
        self
    }
}

impl Site {
    /// Compiled components are shared between tests, to save time.
    pub fn new() -> Self {
        let site = Self::with_own_cache();
        let compiled = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compiled");
        fs::create_dir_all(&compiled).unwrap();
        site.symlink(compiled, "../state/compiled");
        site
    }

    pub fn with_own_cache() -> Self {
        let site = Self {
            root: TempDir::with_prefix("capsule tést ").unwrap(),
            account: None,
            in_node: false,
            wrapper: Vec::new(),
        };
        for folder in ["state", "workspace", "user"] {
            fs::create_dir(site.root.path().join(folder)).unwrap();
        }
        site.write("../outside/canary", "canary");
        site
    }

    /// From now on the program has five minutes and 1.5 GB, whatever its own limits do.
    pub fn capped(self) -> Self {
        let caps = "timeout 300 setpriv --pdeathsig KILL prlimit --data=1500000000";
        Self { wrapper: caps.split(' ').map(String::from).collect(), ..self }
    }

    /// A site for each engine, whose probe runs in that engine.
    pub fn each_engine() -> impl Iterator<Item = Self> {
        [false, true].into_iter().map(|in_node| {
            eprintln!("in Node: {in_node}");
            Self { in_node, ..Self::new() }
        })
    }

    pub fn with_each_probe(rest: &str) -> impl Iterator<Item = Self> {
        Self::each_engine().inspect(move |site| site.install(rest))
    }

    pub fn probe_artifact(&self) -> &'static [u8] {
        if self.in_node { &guests::NODE_PROBE } else { &guests::PROBE }
    }

    pub fn run_by(account: Account) -> Self {
        let site = Self { account: Some(account), ..Self::with_own_cache() };
        // Another user may not be able to enter the checkout.
        fs::hard_link(CAPSULE, site.binary())
            .or_else(|_| fs::copy(CAPSULE, site.binary()).map(drop))
            .unwrap();
        site
    }

    pub fn binary(&self) -> PathBuf {
        self.account.map_or_else(|| endurance().unwrap_or(CAPSULE.into()), |_| self.path("../capsule"))
    }

    /// Writes an executable, and returns its path. Another process writes it, since a file that a
    /// thread here held open could not be run until every child forked meanwhile had moved on.
    pub fn script(&self, path: &str, text: &str) -> String {
        self.write("../script", text);
        Ran::of(self.command("install").args(["-D", "../script", path])).ok();
        self.text(path)
    }

    /// A path relative to the workspace.
    pub fn path(&self, path: &str) -> PathBuf {
        let root = self.root.path().canonicalize().unwrap();
        path.strip_prefix("../").map_or_else(|| root.join("workspace").join(path), |path| root.join(path))
    }

    pub fn text(&self, path: &str) -> String {
        self.path(path).to_str().unwrap().trim_end_matches('/').to_owned()
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn exists(&self, path: &str) -> bool {
        self.path(path).symlink_metadata().is_ok()
    }

    pub fn symlink(&self, target: impl AsRef<Path>, path: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        std::os::unix::fs::symlink(target, self.path(path)).unwrap();
    }

    /// Any program, in the workspace and with this site's environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).stdin(Stdio::null());
        command
            .env("CAPSULE_HOME", self.path("../state"))
            .env("HOME", self.path("../user"))
            .current_dir(self.path(""));
        command
    }

    /// As [`Self::command`], run by the site's account.
    pub fn as_account(&self, program: impl AsRef<OsStr>) -> Command {
        match (self.account, rustix::process::geteuid().is_root()) {
            (Some(Account::Ordinary), true) => {
                let owner = format!("{ORDINARY}:{ORDINARY}");
                Ran::of(self.command("find").args([
                    "..",
                    "-not",
                    "-path",
                    "../capsule",
                    "-not",
                    "-uid",
                    &ORDINARY.to_string(),
                    "-exec",
                    "chown",
                    "-h",
                    &owner,
                    "{}",
                    "+",
                ]))
                .ok();
                let mut command = self.command(guests::repository("scripts/as-user"));
                command.arg(ORDINARY.to_string()).arg(program);
                command
            }
            (Some(Account::Root), false) => {
                let mut command = self.command("unshare");
                command.arg("--map-root-user").arg(program);
                command
            }
            _ => {
                let mut words = self.wrapper.iter().map(OsStr::new).chain([program.as_ref()]);
                let mut command = self.command(words.next().unwrap());
                command.args(words);
                command
            }
        }
    }

    /// From now on the program runs in these namespaces of `holder`'s.
    pub fn enter(&mut self, holder: &Child, namespaces: &[&str]) {
        let place = [format!("--wdns={}", self.text("")), format!("--target={}", holder.id())];
        let user =
            ["--user", "--preserve-credentials"].iter().filter(|_| !rustix::process::geteuid().is_root());
        self.wrapper =
            ["nsenter"].iter().chain(namespaces).chain(user).map(ToString::to_string).chain(place).collect();
    }

    pub fn program(&self) -> Command {
        self.as_account(self.binary())
    }

    pub fn capsule(&self, args: &[&str]) -> Ran {
        Ran::of(self.program().args(args))
    }

    /// Runs the command that `refusal` printed as its last line.
    pub fn follow(&self, refusal: &Ran) -> Ran {
        let command = refusal.stderr.lines().last().unwrap().trim().strip_prefix("capsule ").unwrap();
        Ran::of(self.as_account("sh").args(["-c", &format!("\"$0\" {command}")]).arg(self.binary()))
    }

    /// Adds the capsule in `folder` with all that it requests, naming what `--yes` does not confirm.
    pub fn add(&self, folder: &str) -> Ran {
        let ran = self.capsule(&["add", folder, "--yes"]);
        if ran.stderr.contains("error: --yes alone does not confirm") { self.follow(&ran) } else { ran }
    }

    /// Writes a capsule with the probe's contributions to `../FOLDER`, and returns that path.
    pub fn author(&self, folder: &str, name: &str, artifact: &[u8], rest: &str) -> String {
        let (runtime, entry) =
            if artifact.starts_with(b"\0") { ("wasm", "guest.wasm") } else { ("node", "guest.mjs") };
        let manifest = format!(
            "[package]\nname = '{name}'\nversion = '1.0.0'\n\
             [guest]\nruntime = '{runtime}'\nentry = '{entry}'\nsha256 = '{}'\n\
             [contributes]\ntools = ['probe']\nprompt_sections = ['probe.guidance']\n{rest}\n",
            Digest::of(artifact)
        );
        self.write(&format!("../{folder}/Capsule.toml"), manifest);
        self.write(&format!("../{folder}/{entry}"), artifact);
        format!("../{folder}")
    }

    /// Installs the probe, with `rest` at the end of its manifest.
    pub fn install(&self, rest: &str) {
        self.add(&self.author("probe", "probe", self.probe_artifact(), rest)).ok();
    }

    pub fn install_node(&self, rest: &str) {
        self.add(&self.author("probe", "probe", &guests::NODE_PROBE, rest)).ok();
    }

    pub fn with_node_probe(rest: &str) -> Self {
        let site = Self::new();
        site.install_node(rest);
        site
    }

    pub fn with_probe(rest: &str) -> Self {
        let site = Self::new();
        site.install(rest);
        site
    }

    /// Appends to the policy, as an operator would.
    pub fn configure(&self, more: &str) {
        let policy = fs::read_to_string(self.path("../state/policy.toml")).unwrap_or("version = 1\n".into());
        self.write("../state/policy.toml", format!("{policy}\n{more}\n"));
    }

    pub fn probe_with(&self, flags: &[&str], steps: &[&[&str]]) -> Ran {
        Ran::of(
            self.program()
                .args(["call", "probe", "--json", &json!({ "steps": steps }).to_string()])
                .args(flags),
        )
    }

    pub fn probe(&self, steps: &[&[&str]]) -> Ran {
        self.probe_with(&[], steps)
    }

    /// Runs the steps in one call, and compares what each gave. `|` separates alternatives: WASI's
    /// libc reports every failed write as `EIO`.
    #[track_caller]
    pub fn expect(&self, rows: &[(&[&str], &str)]) {
        let ran = self.probe(&rows.iter().map(|(step, _)| *step).collect::<Vec<_>>());
        let (notes, results) = (ran.stderr.clone(), ran.json());
        for (index, (step, expected)) in rows.iter().enumerate() {
            let result = results[index].as_str().map_or_else(|| results[index].to_string(), str::to_owned);
            assert!(
                expected.split('|').any(|one| one == result),
                "{step:?} gave {result:?}, not {expected:?}\n{notes}"
            );
        }
    }

    pub fn audit(&self, filter: &[&str]) -> Vec<Value> {
        let ran = Ran::of(self.program().args(["audit", "--format", "json"]).args(filter)).ok();
        ran.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts that some denial in the audit log holds each of `words`.
    #[track_caller]
    pub fn denied(&self, words: &[&str]) {
        let log = self.capsule(&["audit", "--denied"]).ok().stdout;
        assert!(
            log.lines().any(|line| words.iter().all(|word| line.contains(word))),
            "expected {words:?} in:\n{log}"
        );
    }

    pub fn host(&self) -> (std::sync::Arc<Host>, Caller) {
        let options = Options {
            program: CAPSULE.into(),
            ..Options::new(Folders::under(&self.path("../state")).unwrap())
        };
        (Host::open(options).unwrap(), Caller::new(Default::default(), &self.path("")).unwrap())
    }
}
