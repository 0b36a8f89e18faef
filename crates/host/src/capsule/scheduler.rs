//! Bounds on how many calls run and wait. Each capsule has a scheduler of its own, so one that is
//! stuck or flooded holds up no other. The principals that wait for one capsule take turns.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use capsule_cell::Slot;
use capsule_policy::{Limits, Principal};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

pub(crate) struct Scheduler {
    running: Arc<Semaphore>,
    queue: Mutex<Queues>,
    capacity: usize,
    timeout: Duration,
}

#[derive(Default)]
struct Queues {
    by_principal: HashMap<Principal, Queue>,
    next_number: u64,
}

/// One principal's waiting calls. It exists only while it has some.
#[derive(Default)]
struct Queue {
    /// Only the first call of each queue waits for a slot, so principals get slots in turn.
    head: Arc<tokio::sync::Mutex<()>>,
    /// By their tickets' numbers. Dropping a sender turns its call away.
    calls: BTreeMap<u64, oneshot::Sender<()>>,
}

/// A call's place in the queue, which it gives up when dropped.
struct Ticket<'a> {
    scheduler: &'a Scheduler,
    principal: &'a Principal,
    number: u64,
    head: Arc<tokio::sync::Mutex<()>>,
    lost: oneshot::Receiver<()>,
}

impl Scheduler {
    pub fn new(limits: &Limits) -> Self {
        Self {
            running: Arc::new(Semaphore::new(limits.max_concurrent_calls as usize)),
            queue: Mutex::default(),
            capacity: limits.max_queued_calls as usize,
            timeout: limits.call_timeout(),
        }
    }

    /// A slot, if one is free now and no call is waiting for it.
    pub fn enter(&self) -> Option<Slot> {
        let is_first = self.queue.lock().by_principal.is_empty();
        is_first.then(|| self.running.clone().try_acquire_owned().ok())?
    }

    /// A slot, in `principal`'s turn. `None` if the queue has no place for it or the wait is longer
    /// than a call may take.
    pub async fn queue(&self, principal: &Principal) -> Option<Slot> {
        let mut place = self.join(principal)?;
        let turn = async {
            let _front = place.head.lock().await;
            self.running.clone().acquire_owned().await.ok()
        };
        tokio::select! {
            biased;
            _ = &mut place.lost => None,
            slot = tokio::time::timeout(self.timeout, turn) => slot.ok()?,
        }
    }

    /// In a full queue, a principal with fewer calls takes the last place of the one with the most.
    fn join<'a>(&'a self, principal: &'a Principal) -> Option<Ticket<'a>> {
        let Queues { by_principal, next_number } = &mut *self.queue.lock();
        if by_principal.values().map(|queue| queue.calls.len()).sum::<usize>() >= self.capacity {
            let own = by_principal.get(principal).map_or(0, |queue| queue.calls.len());
            let longest = by_principal.values_mut().max_by_key(|queue| queue.calls.len());
            longest.filter(|queue| queue.calls.len() > own + 1)?.calls.pop_last();
        }
        *next_number += 1;
        let (queue, (keep, lost)) = (by_principal.entry(principal.clone()).or_default(), oneshot::channel());
        queue.calls.insert(*next_number, keep);
        Some(Ticket { scheduler: self, principal, number: *next_number, head: queue.head.clone(), lost })
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        let by_principal = &mut self.scheduler.queue.lock().by_principal;
        if let Some(queue) = by_principal.get_mut(self.principal) {
            queue.calls.remove(&self.number);
            if queue.calls.is_empty() {
                by_principal.remove(self.principal);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use capsule_policy::Runtime;

    use super::*;

    /// Queues a call for each letter of `arrivals` behind a running one, and then lets them all go.
    /// Returns the order in which they ended, with those that were turned away in capitals.
    async fn order(capacity: u64, arrivals: &str) -> String {
        let limits =
            Limits { max_concurrent_calls: 1, max_queued_calls: capacity, ..Limits::defaults(Runtime::Wasm) };
        let (scheduler, ended) = (Arc::new(Scheduler::new(&limits)), Arc::new(Mutex::new(String::new())));
        let (running, mut calls) = (scheduler.enter().unwrap(), tokio::task::JoinSet::new());
        for name in arrivals.chars() {
            let (scheduler, ended) = (scheduler.clone(), ended.clone());
            calls.spawn(async move {
                let slot = scheduler.queue(&name.to_string().parse().unwrap()).await;
                ended.lock().push(if slot.is_some() { name } else { name.to_ascii_uppercase() });
                tokio::task::yield_now().await;
            });
            tokio::task::yield_now().await;
        }
        drop(running);
        calls.join_all().await;
        assert!(scheduler.enter().is_some());
        ended.lock().clone()
    }

    #[tokio::test]
    async fn principals_take_turns_and_share_a_full_queue() {
        for (capacity, arrivals, expected) in [
            (9, "aaaabbc", "abcabaa"),
            (2, "aaa", "Aaa"),
            (4, "aaaab", "Aabaa"),
            (4, "aaaabbb", "AABabab"),
            (1, "ab", "Ba"),
            (0, "a", "A"),
        ] {
            assert_eq!(order(capacity, arrivals).await, expected, "{arrivals} in {capacity} places");
        }
    }
}
