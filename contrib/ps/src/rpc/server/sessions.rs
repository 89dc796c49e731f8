//! The clients that a server knows, and what it last answered each of their slots.
//!
//! A session outlives its lanes. A request runs with its slot's record locked, so the copies that two epochs of a
//! lane deliver, even to two threads, run once. The records of a session that did not end in good order are kept
//! for a while, so that its client can ask whether its last request ran.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::Shared;
use crate::Result;
use crate::error::ensure;
use crate::rpc::wire::{CallId, Hello, Outcome, Shape};
use crate::rpc::{Health, Liveness};

/// How many records of ended sessions are kept: those of 16,384 sessions of the default shape, in about 12 MiB.
const KEPT_RECORDS: usize = 128 << 10;
/// For any longer between two sweeps, the server takes itself to have been stopped.
const LONGEST_GAP: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Record {
    pub sequence: u64,
    pub has_succeeded: bool,
    /// The answer to that request, unless it is one that may run again.
    pub answer: Option<Result<Vec<u8>>>,
}

pub(super) struct Session {
    pub id: u64,
    client: SocketAddr,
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

struct State {
    live: HashMap<u64, Arc<Session>>,
    /// Oldest first.
    ended: VecDeque<Arc<Session>>,
    ended_records: usize,
    /// When the last sweep was, or the server started.
    swept: Instant,
}

impl Default for State {
    fn default() -> Self {
        Self { live: HashMap::new(), ended: VecDeque::new(), ended_records: 0, swept: Instant::now() }
    }
}

impl State {
    /// The sessions that are dead at `now`. It reads no clock, since the server may be stopped at any point.
    fn sweep(&mut self, now: Instant, liveness: Liveness) -> Vec<Arc<Session>> {
        // Time in which the server did not run is no silence of its clients.
        let stop = (now - std::mem::replace(&mut self.swept, now)).saturating_sub(LONGEST_GAP);
        let is_dead = |session: &&Arc<Session>| {
            let mut heard = session.heard.lock();
            *heard = now.min(*heard + stop);
            now - *heard >= liveness.dead_after
        };
        self.live.values().filter(is_dead).cloned().collect()
    }
}

#[derive(Default)]
pub(super) struct Sessions(Mutex<State>);

impl Sessions {
    /// How many there are, and how many of them are stale.
    pub fn census(&self, liveness: Liveness) -> (u64, u64) {
        let all = &self.0.lock().live;
        (all.len() as u64, all.values().filter(|it| it.health(liveness) != Health::Alive).count() as u64)
    }
}

/// Finds or makes the session of a `hello` that has been checked, and shuts out its lane's earlier epochs.
pub(super) fn admit(shared: &Shared, client: SocketAddr, hello: &Hello) -> Result<Arc<Session>> {
    let (all, shape) = (&mut shared.sessions.0.lock().live, hello.shape);
    ensure!(
        hello.server_epoch.is_none() || all.contains_key(&hello.session),
        Expired,
        "the session has expired: the server heard no heartbeat for {:?}, or has restarted",
        shared.options.liveness.dead_after
    );
    let session = all.entry(hello.session).or_insert_with(|| {
        Arc::new(Session {
            id: hello.session,
            client,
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

/// Ends a session, once its running requests are over. Returns whether it was live.
pub(super) fn end(shared: &Shared, id: u64, keeps_records: bool) -> bool {
    let mut state = shared.sessions.0.lock();
    let Some(session) = state.live.remove(&id) else { return false };
    session.is_over.store(true, Ordering::Relaxed);
    if keeps_records {
        state.ended_records += session.records.len();
        state.ended.push_back(session.clone());
        while state.ended_records > KEPT_RECORDS
            && let Some(oldest) = state.ended.pop_front()
        {
            state.ended_records -= oldest.records.len();
        }
    }
    drop(state);
    session.records.iter().for_each(|record| record.lock().answer = None);
    shared.guard(|service| service.forget(id));
    true
}

/// Ends the session of `call`, and says what became of that.
pub(super) fn outcome(shared: &Shared, call: CallId) -> Outcome {
    if call.incarnation != shared.incarnation {
        return Outcome::NotApplied;
    }
    end(shared, call.session, true);
    let session = shared.sessions.0.lock().ended.iter().rfind(|session| session.id == call.session).cloned();
    let Some(session) = session.filter(|it| call.lane < it.shape.lanes && call.slot < it.shape.slots) else {
        return Outcome::Unknown;
    };
    match &*session.record(call.lane, call.slot).lock() {
        record if record.sequence > call.sequence => Outcome::Unknown,
        record if record.sequence == call.sequence && record.has_succeeded => Outcome::Applied,
        _ => Outcome::NotApplied,
    }
}

pub(super) fn end_the_dead(shared: &Shared) {
    let liveness = shared.options.liveness;
    let dead = shared.sessions.0.lock().sweep(Instant::now(), liveness);
    for session in dead.iter().filter(|session| end(shared, session.id, true)) {
        shared.counters.dead_clients.add(1);
        shared.deaths.warn(format_args!(
            "the client at {} is dead: it has sent no heartbeat for {:?}, and what it staged is dropped",
            session.client, liveness.dead_after
        ));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stop_before_the_first_sweep_is_no_silence_either() {
        let (mut state, liveness) = (State::default(), Liveness::default());
        let session = Session {
            id: 1,
            client: ([127, 0, 0, 1], 1).into(),
            shape: Shape { lanes: 1, slots: 1, capacity: 1 },
            epochs: Vec::new(),
            records: Vec::new(),
            heard: Mutex::new(state.swept),
            is_over: AtomicBool::new(false),
        };
        state.live.insert(1, Arc::new(session));
        let resumed = state.swept + 2 * liveness.dead_after;
        let death = (0..1000).find(|&n| !state.sweep(resumed + n * LONGEST_GAP, liveness).is_empty());
        assert_eq!(death.map(|n| (n + 1) * LONGEST_GAP), Some(liveness.dead_after));
    }
}
