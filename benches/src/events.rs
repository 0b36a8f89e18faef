//! An event on its way to a handler, beside a direct call that does the same work.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use crate::calls::{TURNS, open, ours};
use crate::micros;

const BLOCK: usize = 100;

/// Each host has this many subscriptions that the event does not match.
const UNRELATED: [usize; 2] = [10, 1000];

/// The direct call's samples, and then each host's from publishing to the end of the handler.
pub async fn run() -> Result<Value> {
    let (hosts, mut watches) = ([open()?, open()?], Vec::new());
    for ((host, caller), count) in hosts.iter().zip(UNRELATED) {
        for number in 0..count {
            let pattern = if number % 2 == 0 {
                format!("bench.v1.other{number}")
            } else {
                format!("*.other{number}.event")
            };
            watches.push(host.events().watch(caller, pattern.parse()?)?);
        }
    }
    let mut samples = [Vec::new(), Vec::new(), Vec::new()];
    for _ in 0..=TURNS {
        samples[0].extend(ours(&hosts[0].0, &hosts[0].1, "hello", BLOCK).await?);
        for ((host, caller), samples) in hosts.iter().zip(&mut samples[1..]) {
            for _ in 0..BLOCK {
                let (topic, payload) =
                    ("bench.v1.event".parse()?, to_raw_value(&json!({ "text": "hello" }))?);
                let start = Instant::now();
                ensure!(
                    host.events().publish(caller, topic, payload)?.delivered == 1,
                    "the event went astray"
                );
                host.events().settle().await;
                samples.push(micros(start));
            }
        }
    }
    Ok(json!(samples.each_ref().map(|side| &side[BLOCK..])))
}
