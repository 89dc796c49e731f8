//! The roster of a deployment's shards. No request for data needs it.
//!
//! A shard's epoch only rises, so one that has been replaced cannot report again.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::error::ensure;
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

/// The service that shards register with.
#[derive(Debug)]
pub struct Coordinator {
    liveness: Liveness,
    shards: Mutex<Vec<Option<(Report, Instant)>>>,
}

impl Coordinator {
    /// A roster in which no shard has registered.
    pub fn new(deployment: &Deployment, liveness: Liveness) -> Self {
        Self { liveness, shards: Mutex::new(vec![None; deployment.shards().len()]) }
    }
}

impl Service for Coordinator {
    fn handle(&self, request: Request<'_>) -> Result<Reply> {
        let mut shards = self.shards.lock();
        match request.op {
            REPORT => {
                let report @ Report { shard, epoch, .. } = serde_json::from_slice(request.payload)?;
                ensure!(shard < shards.len(), Invalid, "there is no shard {shard}");
                let known = shards[shard].map_or(0, |(known, _)| known.epoch);
                ensure!(
                    epoch >= known,
                    Replaced,
                    "epoch mismatch: shard {shard} is in epoch {known}, past {epoch}"
                );
                shards[shard] = Some((report, Instant::now()));
                Reply::json(&self.liveness.heartbeat())
            }
            ROSTER => {
                let judge = |(report, heard)| (report, self.liveness.health(heard));
                Reply::json(&shards.iter().map(|entry| entry.map(judge)).collect::<Vec<_>>())
            }
            op => Err(Error::new(Code::Malformed, format!("a coordinator has no operation {op}"))),
        }
    }
}

/// A connection to a [`Coordinator`].
#[derive(Debug)]
pub struct Registration(Connection);

impl Registration {
    /// Joins the coordinator at `address`, with the timeouts of `options`.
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
        Connection::open(caller, address, deployment.identity(), options).map(Self)
    }

    /// Reports on a shard, and returns how soon to do so again.
    ///
    /// # Errors
    /// `Replaced` if the shard has reported under a later epoch.
    pub fn report(&mut self, report: Report) -> Result<Duration> {
        self.0.call_json(REPORT, &report)
    }

    /// Each shard's last report and health, once it has registered.
    pub fn roster(&mut self) -> Result<Vec<Option<(Report, Health)>>> {
        self.0.call_json(ROSTER, &())
    }
}
