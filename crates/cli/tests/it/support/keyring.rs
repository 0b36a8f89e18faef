//! A private session bus with an unlocked keyring.

use std::ffi::OsStr;
use std::process::{Command, Stdio};

use tempfile::TempDir;

use crate::support::processes::eventually as wait_until;
use crate::support::remote::Running;
use crate::support::site::{CAPSULE, Ran, Site};

pub struct Keyring<'a> {
    context: &'a Site,
    pub bus_address: String,
    daemons: Vec<Running>,
    runtime_directory: TempDir,
}

impl<'a> Keyring<'a> {
    pub fn start(context: &'a Site) -> Self {
        let runtime_directory = tempfile::tempdir().unwrap();
        let socket = runtime_directory.path().join("bus");
        let bus_address = format!("unix:path={}", socket.display());
        context.write("../bus.conf", format!("<busconfig><listen>{bus_address}</listen><policy context='default'><allow own='*'/><allow send_destination='*'/><allow receive_sender='*'/></policy></busconfig>"));
        let mut keyring = Self { context, bus_address, daemons: Vec::new(), runtime_directory };
        let bus = keyring.create_command("dbus-daemon").arg("--config-file=../bus.conf").spawn().unwrap();
        keyring.daemons.push(Running(bus));
        wait_until(|| socket.exists());
        context.write("../password", "made-up");
        let mut daemon = keyring.create_command("gnome-keyring-daemon");
        daemon
            .args(["--foreground", "--unlock", "--components=secrets"])
            .stdin(std::fs::File::open(context.path("../password")).unwrap());
        keyring
            .daemons
            .insert(0, Running(daemon.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()));
        wait_until(|| keyring.run_capsule(&["doctor"]).stdout.contains("the desktop's keyring"));
        keyring
    }

    /// Creates a command that is connected to the session bus.
    pub fn create_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.context.command(program);
        command.env("DBUS_SESSION_BUS_ADDRESS", &self.bus_address);
        command.env("XDG_RUNTIME_DIR", self.runtime_directory.path());
        command
    }

    /// Creates a `capsule` command without `DBUS_SESSION_BUS_ADDRESS`, as agents start it.
    pub fn create_agent_command(&self) -> Command {
        let mut command = self.create_command(CAPSULE);
        command.env_remove("DBUS_SESSION_BUS_ADDRESS");
        command
    }

    /// Runs `action` while the bus accepts no connection.
    pub fn run_disconnected(&self, action: impl FnOnce()) {
        let [socket, moved] = ["bus", "moved"].map(|name| self.runtime_directory.path().join(name));
        std::fs::rename(&socket, &moved).unwrap();
        action();
        std::fs::rename(&moved, &socket).unwrap();
    }

    pub fn run_capsule(&self, args: &[&str]) -> Ran {
        Ran::of(self.create_command(CAPSULE).args(args))
    }

    /// Counts Capsule's items whose value is `secret`.
    pub fn count_items(&self, secret: &str) -> usize {
        let mut search = self.create_command("secret-tool");
        Ran::of(search.args(["search", "--all", "application", "capsule"])).stdout.matches(secret).count()
    }
}
