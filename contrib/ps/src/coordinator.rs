//! The roster of a deployment's shards. No request for data needs it.
//!
//! A shard keeps its place for as long as it is alive, unless a newcomer shows that it has gone by holding its address.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::log::Throttle;
use crate::rpc::wire::Shape;
use crate::rpc::{Caller, Connection, ConnectionOptions, Health, Liveness, Reply, Request, Service};
use crate::{Code, Deployment, Error, Result};

/// Apart from a shard's operations, so that asking the wrong kind of server is an error.
const REPORT: u32 = 0x100;
const ROSTER: u32 = 0x101;

/// How far a shard is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Phase {
    /// It does not serve yet.
    Registered,
    /// It serves.
    Ready,
    /// It has drained.
    Stopped,
}

/// What a shard says of itself, at each change and as its heartbeat.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    /// Its place in the shard map.
    pub shard: usize,
    /// Its server's epoch.
    pub epoch: u64,
    /// How far it is.
    pub phase: Phase,
}

/// A report on the wire.
#[derive(Serialize, Deserialize)]
struct Heartbeat {
    report: Report,
    /// Tells two processes apart that were given the same epoch.
    caller: u64,
    takes_over: bool,
}

/// The shard that has a place.
#[derive(Clone, Copy, Debug)]
struct Entry {
    report: Report,
    caller: u64,
    heard: Instant,
    /// What the log last said of it.
    logged: Health,
}

/// The service that shards register with.
#[derive(Debug)]
pub struct Coordinator {
    deployment: Deployment,
    liveness: Liveness,
    shards: Mutex<Vec<Option<Entry>>>,
    refusals: Throttle,
}

impl Coordinator {
    /// A roster in which no shard has registered.
    pub fn new(deployment: &Deployment, liveness: Liveness) -> Self {
        let shards = Mutex::new(vec![None; deployment.shards().len()]);
        Self { deployment: deployment.clone(), liveness, shards, refusals: Throttle::default() }
    }

    fn hear(&self, Heartbeat { report, caller, takes_over }: Heartbeat) -> Result<()> {
        let (mut shards, Report { shard, epoch, phase }) = (self.shards.lock(), report);
        ensure!(shard < shards.len(), Invalid, "there is no shard {shard}");
        let mut logged = Health::Alive;
        match shards[shard] {
            None => ucs::info!("shard {shard} has registered in epoch {epoch}"),
            Some(known) if known.caller == caller && known.report.epoch == epoch => logged = known.logged,
            Some(Entry { report: known, caller: holder, heard, .. }) => {
                if !takes_over
                    && known.phase != Phase::Stopped
                    && self.liveness.health(heard) == Health::Alive
                {
                    let known = known.epoch;
                    ensure!(
                        epoch >= known,
                        Replaced,
                        "epoch mismatch: shard {shard} is in epoch {known}, past {epoch}"
                    );
                    ensure!(
                        caller == holder,
                        Duplicate,
                        "shard {shard} is running already, in epoch {known}"
                    );
                }
                ucs::warn!(
                    "shard {shard} has restarted in epoch {epoch}, without what it held in epoch {}",
                    known.epoch
                );
            }
        }
        if phase == Phase::Stopped {
            ucs::warn!("shard {shard} has stopped, and its tables are gone");
        }
        shards[shard] = Some(Entry { report, caller, heard: Instant::now(), logged });
        Ok(())
    }
}

impl Service for Coordinator {
    fn handle(&self, request: Request<'_>) -> Result<Reply> {
        match request.op {
            REPORT => {
                self.hear(serde_json::from_slice(request.payload)?).inspect_err(|error| {
                    self.refusals.warn(format_args!("refused a shard's report: {error}"))
                })?;
                Reply::json(&self.liveness.heartbeat())
            }
            ROSTER => {
                let judge = |entry: Entry| (entry.report, self.liveness.health(entry.heard));
                Reply::json(&self.shards.lock().iter().map(|entry| entry.map(judge)).collect::<Vec<_>>())
            }
            op => Err(Error::new(Code::Malformed, format!("a coordinator has no operation {op}"))),
        }
    }

    fn check_claim(&self, claim: &str) -> Result<()> {
        self.deployment.check_claim(claim, None)
    }

    fn tick(&self) {
        for entry in
            self.shards.lock().iter_mut().flatten().filter(|entry| entry.report.phase != Phase::Stopped)
        {
            let (shard, health, silence) =
                (entry.report.shard, self.liveness.health(entry.heard), entry.heard.elapsed());
            match health {
                _ if std::mem::replace(&mut entry.logged, health) == health => {}
                Health::Alive => ucs::warn!("shard {shard} is alive again"),
                Health::Stale => {
                    ucs::warn!("shard {shard} is stale: it has sent no heartbeat for {silence:.1?}")
                }
                Health::Dead => {
                    ucs::warn!("shard {shard} is dead: it has sent no heartbeat for {silence:.1?}")
                }
            }
        }
    }
}

/// A connection to a [`Coordinator`].
#[derive(Debug)]
pub struct Registration {
    connection: Connection,
    caller: u64,
}

impl Registration {
    /// Joins the coordinator at `address`, with the timeouts and the secret of `options`. A shard that joins again
    /// has to use the same `caller`, by which the coordinator knows it.
    ///
    /// # Errors
    /// As for [`Connection::open`].
    pub fn open(
        caller: &Caller,
        address: SocketAddr,
        deployment: &Deployment,
        mut options: ConnectionOptions,
    ) -> Result<Self> {
        options.shape = Shape { lanes: 1, slots: 1, capacity: 4096 + 128 * deployment.shards().len() };
        let (identity, claim) = (deployment.identity(), Some(deployment.claim(None)?));
        let connection = Connection::open_with_claim(caller, address, identity, claim, options)?;
        Ok(Self { connection, caller: caller.id() })
    }

    /// Reports on a shard, and returns how soon to do so again.
    ///
    /// # Errors
    /// If another that is alive has its place: `Replaced` if that is in a later epoch, and otherwise `Duplicate`.
    pub fn report(&mut self, report: Report) -> Result<Duration> {
        self.connection.call_json(REPORT, &Heartbeat { report, caller: self.caller, takes_over: false })
    }

    /// As [`report`](Self::report), for a new shard that listens at the map's address for it, which shows that any
    /// earlier one has gone. It gets the place at once.
    pub fn take_over(&mut self, report: Report) -> Result<Duration> {
        self.connection.call_json(REPORT, &Heartbeat { report, caller: self.caller, takes_over: true })
    }

    /// Each shard's last report and health, once it has registered.
    pub fn roster(&mut self) -> Result<Vec<Option<(Report, Health)>>> {
        self.connection.call_json(ROSTER, &())
    }
}
