//! A client's session with one server.
//!
//! A slot keeps its request until the response has been taken, and sends it again, with the same sequence number,
//! if the lane is rebuilt. Once a request's fate is unknown, the connection fails for good.

use std::net::SocketAddr;
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use ucp::{Endpoint, Envelope, Multi, Region};

use super::lane::Lane;
use super::pace::Pace;
use super::wire::{
    self, CallId, Descriptor, Frame, Hello, Identity, Join, MAGIC, Outcome, PAYLOAD_AT, Shape,
};
use super::{Caller, Path, Secret, Stats};
use crate::error::ensure;
use crate::{Code, Error, Result};

const PAUSE_BETWEEN_JOINS: Duration = Duration::from_millis(50);
const LONGEST_FAREWELL: Duration = Duration::from_millis(200);

/// How to connect to a server.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConnectionOptions {
    /// The lanes and slots: by default 2 lanes of 4 slots of 256 KiB.
    pub shape: Shape,
    /// How long to wait for an answer: by default 30 s.
    pub timeout: Duration,
    /// How long to go on trying to reach the server, at first and when a lane breaks: by default 5 s.
    pub reconnect: Duration,
    /// The server's secret: by default the one that [`Secret::VARIABLE`] names, if any.
    pub secret: Option<Secret>,
}

impl Default for ConnectionOptions {
    fn default() -> Self {
        Self {
            shape: Shape { lanes: 2, slots: 4, capacity: 256 << 10 },
            timeout: Duration::from_secs(30),
            reconnect: Duration::from_secs(5),
            secret: None,
        }
    }
}

/// A request under way.
#[derive(Debug)]
#[must_use = "its slot is taken until it is passed to `Connection::finish`"]
pub struct Call {
    session: u64,
    slot: usize,
}

/// A response, still in its slot.
#[derive(Debug)]
pub struct Response<'a> {
    region: &'a Region,
    at: usize,
    len: usize,
}

impl Response<'_> {
    /// Its length.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Copies the bytes at `offset` into `out`.
    ///
    /// # Errors
    /// `Malformed` if it ends before that.
    #[inline]
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        let len = self.len;
        ensure!(
            offset <= len && out.len() <= len - offset,
            Malformed,
            "a response of {len} bytes is too short"
        );
        Ok(self.region.read(self.at + offset, out)?)
    }

    /// A copy of it.
    pub fn to_vec(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        self.read(0, &mut bytes).expect("a response lies inside its slot");
        bytes
    }
}

#[derive(Debug, Default)]
struct Slot {
    sequence: u64,
    /// The operation and the payload's length, while there is a request.
    request: Option<(u32, usize)>,
    frame: Frame,
}

/// Lanes to one server. Requests that are under way together may run in any order.
#[derive(Debug)]
pub struct Connection {
    caller: Caller,
    server: SocketAddr,
    options: ConnectionOptions,
    hello: Hello,
    claim: Option<String>,
    lanes: Vec<Lane>,
    /// Neighbours are in different lanes.
    slots: Vec<Slot>,
    /// Why it has failed, and the request that it waited for then.
    failure: Option<(Error, CallId)>,
}

impl Connection {
    /// Joins the server that listens at `server`, in whichever epoch it is.
    ///
    /// # Errors
    /// `Deployment` or `ShardMap` if it has another identity; `Denied`; `Unreachable`; `TimedOut`; `MemoryLimit`.
    pub fn open(
        caller: &Caller,
        server: SocketAddr,
        identity: Identity,
        options: ConnectionOptions,
    ) -> Result<Self> {
        Self::open_with_claim(caller, server, identity, None, options)
    }

    /// As [`open`](Self::open), with a `claim` that the server's service [checks](super::Service::check_claim).
    pub fn open_with_claim(
        caller: &Caller,
        server: SocketAddr,
        identity: Identity,
        claim: Option<String>,
        mut options: ConnectionOptions,
    ) -> Result<Self> {
        options.secret = Secret::or_from_env(options.secret)?;
        let (shape, session) = (options.shape, super::random());
        shape.validate()?;
        let hello =
            Hello { identity, server_epoch: None, session, shape, lane: 0, epoch: 0, key: Vec::new() };
        let slots = (0..shape.lanes * shape.slots).map(|_| Slot::default()).collect();
        let caller = caller.clone();
        let mut connection =
            Self { caller, server, options, hello, claim, lanes: Vec::new(), slots, failure: None };
        for index in 0..shape.lanes {
            let lane = connection.join(index)?;
            connection.lanes.push(lane);
        }
        Ok(connection)
    }

    /// The server's epoch.
    pub fn server_epoch(&self) -> u64 {
        self.lanes[0].server_epoch
    }

    /// A number that tells this run of the server from every other.
    pub(crate) fn incarnation(&self) -> u64 {
        self.lanes[0].incarnation
    }

    pub(crate) fn session(&self) -> u64 {
        self.hello.session
    }

    /// Fails if the connection has.
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.as_ref().map_or(Ok(()), |(error, _)| Err(error.clone()))
    }

    /// The request that it was waiting for when it failed, if it has failed.
    pub fn unanswered(&self) -> Option<CallId> {
        self.failure.as_ref().map(|&(_, call)| call)
    }

    /// Asks what became of a request that another connection left [unanswered](Self::unanswered). That connection's
    /// session ends, so none of its requests runs later.
    pub fn outcome(&mut self, call: CallId) -> Result<Outcome> {
        self.call_json(wire::OUTCOME, &call)
    }

    /// Each lane's endpoint, which knows its route and traffic.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint<Multi>> {
        self.lanes.iter().map(|lane| &lane.endpoint)
    }

    /// How requests reach the server.
    pub fn path(&self) -> Path {
        self.lanes[0].path
    }

    /// Sends a request for operation `op`, whose `len` bytes `fill` has to write. It does not wait.
    ///
    /// # Errors
    /// `Invalid` if it does not fit a slot or none is free, or whatever the connection has failed with.
    pub fn start(&mut self, op: u32, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<Call> {
        self.check()?;
        let capacity = self.options.shape.capacity;
        ensure!(len <= capacity, Invalid, "a request of {len} bytes does not fit a slot of {capacity}");
        let Some(index) = self.slots.iter().position(|slot| slot.request.is_none()) else {
            return Err(Error::new(Code::Invalid, "every slot is taken: finish a call first"));
        };
        let slot = &mut self.slots[index];
        fill(slot.frame.payload(len));
        (slot.sequence, slot.request) = (slot.sequence + 1, Some((op, len)));
        self.send(index);
        Ok(Call { session: self.hello.session, slot: index })
    }

    /// Waits for a call's response, and rebuilds its lane if that breaks.
    ///
    /// # Errors
    /// The handler's. After `Epoch`, `Expired`, `Unreachable` or `TimedOut`, only a new connection helps.
    pub fn finish(&mut self, call: Call) -> Result<Response<'_>> {
        ensure!(call.session == self.hello.session, Invalid, "the call is another connection's");
        self.check()?;
        let descriptor = self.wait(call.slot).inspect_err(|error| self.fail(call.slot, error))?;
        self.slots[call.slot].request = None;
        let (lane, at) = self.place(call.slot);
        let region = &self.lanes[lane].responses;
        let response = Response { region, at: at + PAYLOAD_AT, len: descriptor.len as usize };
        match descriptor.code {
            wire::OK => Ok(response),
            _ => Err(serde_json::from_slice(&response.to_vec())?),
        }
    }

    /// [Starts](Self::start) a request and [finishes](Self::finish) it.
    pub fn call(&mut self, op: u32, payload: &[u8]) -> Result<Response<'_>> {
        let call = self.start(op, payload.len(), |room| room.copy_from_slice(payload))?;
        self.finish(call)
    }

    /// As [`call`](Self::call), with JSON both ways.
    pub fn call_json<T: DeserializeOwned>(&mut self, op: u32, request: &impl Serialize) -> Result<T> {
        Ok(serde_json::from_slice(&self.call(op, &serde_json::to_vec(request)?)?.to_vec())?)
    }

    /// Asks the server for its counters.
    pub fn stats(&mut self) -> Result<Stats> {
        self.call_json(wire::STATS, &())
    }

    #[cold]
    fn fail(&mut self, index: usize, error: &Error) {
        ucs::warn!("the connection to {} has failed: {}", self.server, ucs::log::escape(error.to_string()));
        let (lanes, sequence) = (self.lanes.len(), self.slots[index].sequence);
        let (incarnation, session) = (self.incarnation(), self.session());
        let call = CallId { incarnation, session, lane: index % lanes, slot: index / lanes, sequence };
        self.failure = Some((error.clone(), call));
    }

    /// A slot's lane, and its offset in that lane's regions.
    fn place(&self, slot: usize) -> (usize, usize) {
        let shape = self.options.shape;
        (slot % shape.lanes, shape.slot_at(slot / shape.lanes))
    }

    fn send(&mut self, index: usize) {
        let (lane, at) = self.place(index);
        let (lane, slot) = (&self.lanes[lane], &mut self.slots[index]);
        let Some((code, len)) = slot.request else { return };
        let descriptor =
            Descriptor { magic: MAGIC, code, epoch: lane.epoch, sequence: slot.sequence, len: len as u64 };
        slot.frame.publish(descriptor, &lane.endpoint, &lane.requests, at);
    }

    fn wait(&mut self, slot: usize) -> Result<Descriptor> {
        let ((index, at), sequence) = (self.place(slot), self.slots[slot].sequence);
        let (word, timeout, server) = (wire::commit_word(sequence), self.options.timeout, self.server);
        let (started, mut pace) = (Instant::now(), Pace::default());
        loop {
            let (lane, worker) = (&self.lanes[index], self.caller.worker());
            let was_busy = worker.progress() > 0;
            if lane.responses.load(at)? == word {
                let descriptor = Descriptor::read(&lane.responses, at)?;
                if descriptor.epoch == lane.epoch {
                    return descriptor.validate(word, self.options.shape.capacity).map(|()| descriptor);
                }
            }
            ensure!(started.elapsed() < timeout, TimedOut, "{server} has not answered in {timeout:?}");
            if was_busy || lane.endpoint.error().is_none() {
                pace.turn(worker, was_busy);
                continue;
            }
            self.lanes[index] = self.join(index)?;
            (index..self.slots.len()).step_by(self.lanes.len()).for_each(|slot| self.send(slot));
        }
    }

    fn join(&mut self, lane: usize) -> Result<Lane> {
        self.hello.lane = lane;
        let (started, mut was_denied) = (Instant::now(), false);
        loop {
            let join = Join { hello: self.hello.clone(), claim: self.claim.clone() };
            let (secret, deadline) = (self.options.secret.as_ref(), Instant::now() + self.options.timeout);
            match Lane::join(&self.caller, self.server, join, secret, deadline) {
                Ok(lane) => {
                    self.hello.server_epoch = Some(lane.server_epoch);
                    return Ok(lane);
                }
                Err(error)
                    if error.code() == Code::Unreachable && started.elapsed() < self.options.reconnect =>
                {
                    thread::sleep(PAUSE_BETWEEN_JOINS);
                }
                // A server that is closing rejects those who wait, just as it would for a wrong secret.
                Err(error) if error.code() == Code::Denied && !std::mem::replace(&mut was_denied, true) => {
                    thread::sleep(PAUSE_BETWEEN_JOINS);
                }
                Err(error) => return Err(error.context(format_args!("cannot join {}", self.server))),
            }
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // A server that does not hear this misses the heartbeats instead.
        if let Some(endpoint) = self.endpoints().find(|endpoint| endpoint.error().is_none()) {
            let header: &[u8] = if self.failure.is_some() { &[1] } else { &[] };
            _ = endpoint.send_active(Envelope::new(wire::LEAVE).header(header), Vec::<u8>::new()).detach();
            _ = self.caller.worker().block_on_timeout(LONGEST_FAREWELL, endpoint.flush());
        }
    }
}
