//! The clients that a server knows, and what it last answered each of their slots.
//!
//! A session outlives its lanes. A request runs with its slot's record locked, so the copies that two epochs of a
//! lane deliver, even to two threads, run once.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::Shared;
use crate::Result;
use crate::error::ensure;
use crate::rpc::wire::{Hello, Shape};
use crate::rpc::{Health, Liveness};

#[derive(Default)]
pub(super) struct Record {
    pub sequence: u64,
    /// The answer to that request, unless it is one that may run again.
    pub answer: Option<Result<Vec<u8>>>,
}

pub(super) struct Session {
    pub id: u64,
    pub shape: Shape,
    /// Each lane's latest epoch.
    epochs: Vec<AtomicU64>,
    records: Vec<Mutex<Record>>,
    heard: Mutex<Instant>,
    is_over: AtomicBool,
}

impl Session {
    pub fn hear(&self) {
        *self.heard.lock() = Instant::now();
    }

    pub fn record(&self, lane: usize, slot: usize) -> &Mutex<Record> {
        &self.records[lane * self.shape.slots + slot]
    }

    /// Whether a lane in this epoch may still run requests. A record's lock orders this with the session's end.
    pub fn admits(&self, lane: usize, epoch: u64) -> bool {
        self.epochs[lane].load(Ordering::Relaxed) == epoch && !self.is_over.load(Ordering::Relaxed)
    }

    fn health(&self, liveness: Liveness) -> Health {
        liveness.health(*self.heard.lock())
    }
}

#[derive(Default)]
pub(super) struct Sessions(Mutex<HashMap<u64, Arc<Session>>>);

impl Sessions {
    /// How many there are, and how many of them are stale.
    pub fn census(&self, liveness: Liveness) -> (u64, u64) {
        let all = self.0.lock();
        (all.len() as u64, all.values().filter(|it| it.health(liveness) != Health::Alive).count() as u64)
    }
}

/// Checks that `hello` is meant for this server.
pub(super) fn check(shared: &Shared, hello: &Hello) -> Result<()> {
    let (ours, theirs, epoch) = (&shared.identity, &hello.identity, shared.options.epoch);
    ensure!(
        ours.deployment == theirs.deployment,
        Deployment,
        "deployment id mismatch: the server is in {:?}, not {:?}",
        ours.deployment,
        theirs.deployment
    );
    ensure!(
        ours.digest == theirs.digest,
        ShardMap,
        "shard map mismatch: the server's digest is {:016x}, not {:016x}; list the same addresses in the same order",
        ours.digest,
        theirs.digest
    );
    let expected = hello.server_epoch.unwrap_or(epoch);
    ensure!(
        expected == epoch,
        Epoch,
        "epoch mismatch: the server is in epoch {epoch}, not {expected}; it has restarted and lost what it held"
    );
    hello.shape.validate()?;
    ensure!(hello.lane < hello.shape.lanes, Malformed, "there is no lane {}", hello.lane);
    Ok(())
}

/// Finds or makes the session of a `hello` that has been checked, and shuts out its lane's earlier epochs.
pub(super) fn admit(shared: &Shared, hello: &Hello) -> Result<Arc<Session>> {
    let (mut all, shape) = (shared.sessions.0.lock(), hello.shape);
    ensure!(
        hello.server_epoch.is_none() || all.contains_key(&hello.session),
        Expired,
        "the session has expired: the server heard no heartbeat for {:?}",
        shared.options.liveness.dead_after
    );
    let session = all.entry(hello.session).or_insert_with(|| {
        Arc::new(Session {
            id: hello.session,
            shape,
            epochs: (0..shape.lanes).map(|_| AtomicU64::new(0)).collect(),
            records: (0..shape.lanes * shape.slots).map(|_| Mutex::default()).collect(),
            heard: Mutex::new(Instant::now()),
            is_over: AtomicBool::new(false),
        })
    });
    ensure!(session.shape == shape, Malformed, "the session has other lanes and slots");
    let former = session.epochs[hello.lane].fetch_max(hello.epoch, Ordering::Relaxed);
    ensure!(former < hello.epoch, Epoch, "epoch mismatch: the lane is already in epoch {former}");
    shared.counters.rebuilt_lanes.add(u64::from(former > 0));
    session.hear();
    Ok(session.clone())
}

/// Forgets a session, once its running requests are over. Returns whether it was known.
pub(super) fn end(shared: &Shared, id: u64) -> bool {
    let Some(session) = shared.sessions.0.lock().remove(&id) else { return false };
    session.is_over.store(true, Ordering::Relaxed);
    session.records.iter().for_each(|record| record.lock().answer = None);
    if catch_unwind(AssertUnwindSafe(|| shared.service.forget(id))).is_err() {
        shared.counters.panics.add(1);
    }
    true
}

pub(super) fn end_the_dead(shared: &Shared) {
    let is_dead = |session: &&Arc<Session>| session.health(shared.options.liveness) == Health::Dead;
    let dead: Vec<_> = shared.sessions.0.lock().values().filter(is_dead).map(|session| session.id).collect();
    for id in dead {
        shared.counters.dead_clients.add(u64::from(end(shared, id)));
    }
}
