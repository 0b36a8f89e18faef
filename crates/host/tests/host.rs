//! Admission, leases and scheduling through the library alone, with a JavaScript guest in real cells.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use capsule_host::policy::{Capability, CapsuleName, Digest};
use capsule_host::{
    ActivationError, CallError, Caller, Error, Folders, Grant, Host, Options, Proposal, Terms,
};
use serde_json::json;
use tokio::task::JoinHandle;

/// Its tool reports progress, waits for an event on `go`, and returns.
const GUEST: &str = r#"globalThis[Symbol.for('capsule.guest')]({
  describe: () => JSON.stringify({ tools: [{ name: 'wait', description: '', parameters: { type: 'object' } }], promptSections: [] }),
  async call(name, args, { request }) {
    if (!name) return {}
    const source = await request('subscribe', { pattern: 'go' })
    await request('progress', { done: 1 })
    await request('receive', { source })
    return { text: 'done' }
  },
})"#;

struct Fixture {
    root: tempfile::TempDir,
    host: Arc<Host>,
    caller: Caller,
    name: CapsuleName,
}

impl Fixture {
    fn new(limits: &str) -> Self {
        let root = tempfile::tempdir().unwrap();
        for folder in ["state", "workspace", "capsule"] {
            fs::create_dir(root.path().join(folder)).unwrap();
        }
        let manifest = format!(
            "[package]\nname = 'tool'\nversion = '1'\n[guest]\nruntime = 'node'\nentry = 'guest.mjs'\nsha256 = '{}'\n\
             [contributes]\ntools = ['wait']\n[capabilities]\nkv = ['self', 'shared']\n[subscribe]\ngo = {{}}",
            Digest::of(GUEST)
        );
        fs::write(root.path().join("capsule/Capsule.toml"), manifest).unwrap();
        fs::write(root.path().join("capsule/guest.mjs"), GUEST).unwrap();
        fs::write(root.path().join("state/policy.toml"), format!("version = 1\n[limits]\n{limits}")).unwrap();
        let host = Host::open(Options::new(Folders::under(&root.path().join("state")).unwrap())).unwrap();
        let caller = Caller::new(Default::default(), &root.path().join("workspace")).unwrap();
        Self { root, host, caller, name: "tool".parse().unwrap() }
    }

    fn folder(&self) -> PathBuf {
        self.root.path().join("capsule")
    }

    async fn propose(&self) -> Proposal {
        let verified = self.host.verify(&self.caller, &self.folder()).unwrap();
        self.host
            .propose(&self.caller, verified, &Terms { grant: store("self"), ..Terms::default() })
            .await
            .unwrap()
    }

    async fn installed(limits: &str) -> Self {
        let fixture = Self::new(limits);
        fixture.host.install(&fixture.caller, &fixture.propose().await).unwrap();
        fixture
    }

    /// Starts a call, and returns once its guest waits or it has failed.
    async fn start(&self) -> JoinHandle<Result<String, CallError>> {
        let (sender, mut waits) = tokio::sync::mpsc::unbounded_channel();
        let (host, caller) = (self.host.clone(), self.caller.reporting_to(move |_| _ = sender.send(())));
        let call =
            tokio::spawn(async move { Ok(host.call(&caller, "wait", json!({})).await?.as_str().to_owned()) });
        waits.recv().await;
        call
    }

    fn release(&self) {
        let payload = serde_json::value::RawValue::NULL.to_owned();
        self.host.events().publish(&self.caller, "go".parse().unwrap(), payload).unwrap();
    }
}

fn store(name: &str) -> Grant {
    Grant { capabilities: [Capability::Kv(name.parse().unwrap())].into_iter().collect(), ..Grant::default() }
}

fn cause<T>(outcome: Result<T, Error>) -> ActivationError {
    let Err(Error::Refused { why, .. }) = outcome else { panic!("it was not refused") };
    *why
}

#[tokio::test]
async fn the_verified_bytes_are_installed_whatever_becomes_of_the_folder() {
    let fixture = Fixture::new("");
    let proposal = fixture.propose().await;
    assert!(matches!(fixture.start().await.await.unwrap(), Err(CallError::UnknownTool { .. })));
    fs::write(fixture.folder().join("guest.mjs"), "throw 1").unwrap();
    let changed = fixture.host.verify(&fixture.caller, &fixture.folder());
    assert!(matches!(cause(changed), ActivationError::DigestMismatch { .. }));

    fixture.host.install(&fixture.caller, &proposal).unwrap();
    let call = fixture.start().await;
    fixture.release();
    assert_eq!(call.await.unwrap().unwrap(), "done");
}

#[tokio::test]
async fn a_proposal_does_not_undo_a_change_made_during_its_review() {
    let fixture = Fixture::installed("").await;
    let proposal = fixture.propose().await;
    fixture.host.operator().revoke(&fixture.caller, &fixture.name, &store("self")).unwrap();
    assert!(matches!(cause(fixture.host.install(&fixture.caller, &proposal)), ActivationError::Raced));
}

#[tokio::test]
async fn a_lease_outlasts_a_grant_and_not_a_revocation() {
    let fixture = Fixture::installed("").await;
    let call = fixture.start().await;
    fixture.host.operator().grant(&fixture.caller, &fixture.name, &store("shared")).unwrap();
    tokio::time::sleep(std::time::Duration::from_millis(400)).await;
    fixture.release();
    assert_eq!(call.await.unwrap().unwrap(), "done");

    let call = fixture.start().await;
    fixture.host.operator().revoke(&fixture.caller, &fixture.name, &store("shared")).unwrap();
    assert!(matches!(call.await.unwrap(), Err(CallError::Revoked(_))));
}

#[tokio::test]
async fn calls_past_the_limit_wait_and_those_past_the_queue_are_busy() {
    let fixture = Fixture::installed("maxConcurrentCalls = 1\nmaxQueuedCalls = 1").await;
    let first = fixture.start().await;
    let third = async {
        tokio::task::yield_now().await;
        let refused = fixture.start().await.await.unwrap();
        fixture.release();
        refused
    };
    let (second, third) = tokio::join!(biased; fixture.start(), third);
    assert!(matches!(third, Err(CallError::Busy(_))));
    fixture.release();
    assert_eq!([first.await.unwrap().unwrap(), second.await.unwrap().unwrap()], ["done"; 2]);
}
