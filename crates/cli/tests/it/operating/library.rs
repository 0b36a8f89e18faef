//! One long-lived host: fresh cells, the scheduler, and changes of policy while it runs.

use std::sync::Arc;
use std::time::Duration;

use capsule_host::{CallError, Caller, Host, Terms};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::support::guests::PROBE;
use crate::support::site::{READ_WRITE, Site};

#[derive(Clone)]
struct Running(Arc<(Arc<Host>, Caller)>);

impl Running {
    fn start(&self, tool: &'static str, steps: Value) -> JoinHandle<Result<String, CallError>> {
        let Self(shared) = self.clone();
        tokio::spawn(async move {
            Ok(shared.0.call(&shared.1, tool, json!({ "steps": steps })).await?.as_str().to_owned())
        })
    }

    async fn call(&self, steps: Value) -> Result<String, CallError> {
        self.start("probe", steps).await.unwrap()
    }

    /// Starts a call that never ends, and returns once it is running.
    async fn spin(&self, site: &Site, marker: &str) -> JoinHandle<Result<String, CallError>> {
        let call = self.start("probe", json!([["write", marker, ""], ["spin"]]));
        while !site.exists(marker) {
            assert!(!call.is_finished());
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        call
    }
}

fn running(site: &Site) -> Running {
    Running(Arc::new(site.host()))
}

#[tokio::test]
async fn a_global_starts_afresh_in_every_call() {
    let site = Site::new();
    let (host, caller) = site.host();
    site.author("probe", "probe", &PROBE, "");
    let verified = host.verify(&caller, &site.path("../probe")).unwrap();
    host.install(&caller, &host.propose(&caller, verified, &Terms::default()).await.unwrap()).unwrap();
    let host = Running(Arc::new((host, caller)));
    assert_eq!(host.call(json!([["count"], ["count"]])).await.unwrap(), "[1,2]");
    for call in (0..300).map(|_| host.start("probe", json!([["count"]]))).collect::<Vec<_>>() {
        assert_eq!(call.await.unwrap().unwrap(), "[1]");
    }
}

/// The runtime has one thread, so a guest that kept it would hang this test.
#[tokio::test]
async fn a_guest_that_spins_or_traps_stalls_no_other_call() {
    let site = Site::with_probe(READ_WRITE);
    site.configure("[limits]\ncallTimeoutMs = 120000");
    let host = running(&site);
    host.call(json!([])).await.unwrap();
    let spinners: Vec<_> = (0..3).map(|_| host.start("probe", json!([["spin"]]))).collect();
    for _ in 0..20 {
        assert!(host.call(json!([["crash", "now"]])).await.is_err());
        assert_eq!(host.call(json!([["count"]])).await.unwrap(), "[1]");
    }
    assert!(spinners.iter().all(|spinner| !spinner.is_finished()));
}

#[tokio::test]
async fn a_full_queue_is_busy_and_cancelling_frees_it() {
    let site = Site::with_probe(READ_WRITE);
    site.capsule(&["add", &site.author("other", "other", &PROBE, ""), "--yes", "--prefix", "other"]).ok();
    site.configure("[limits]\nmaxConcurrentCalls = 1\nmaxQueuedCalls = 1");
    let host = running(&site);
    let spinner = host.spin(&site, "started").await;
    let queued = host.start("probe", json!([["count"]]));
    assert!(matches!(host.call(json!([])).await, Err(CallError::Busy(_))));
    assert_eq!(host.start("other_probe", json!([["count"]])).await.unwrap().unwrap(), "[1]");
    assert!(!queued.is_finished());
    spinner.abort();
    assert_eq!(queued.await.unwrap().unwrap(), "[1]");
    site.denied(&["probe", "busy"]);
    assert_eq!(site.audit(&["--outcome", "failed"])[0]["detail"], "cancelled");
}

#[tokio::test]
async fn a_revocation_reaches_a_call_that_is_still_queued() {
    let site = Site::with_probe(READ_WRITE);
    site.configure("[limits]\nmaxConcurrentCalls = 1");
    let host = running(&site);
    let spinner = host.spin(&site, "started").await;
    let queued = host.start("probe", json!([["write", "late", ""]]));
    tokio::task::yield_now().await;
    site.capsule(&["revoke", "probe", "--fs-write", "cwd://"]).ok();
    spinner.abort();
    assert_eq!(queued.await.unwrap().unwrap(), r#"["EACCES"]"#);
}
