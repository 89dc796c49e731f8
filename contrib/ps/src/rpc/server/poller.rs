//! A polling thread: its worker, the clients that were dealt to it, and their control messages.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use ucp::{ActiveMessage, ConnectionRequest, Endpoint, EndpointId, Inbox, Listener, Multi, Tag, Worker};

use super::lane::Lane;
use super::respond::{Direct, Job, Offloaded};
use super::{Shared, admission, sessions};
use crate::Result;
use crate::rpc::pace::Pace;
use crate::rpc::secret::Nonces;
use crate::rpc::wire::{CHALLENGE, HEARTBEAT, JOIN, LEAVE, Shape};

/// How often control messages are read, and how often the dead are looked for.
const CONTROL_INTERVAL: Duration = Duration::from_micros(500);
const SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// How long a drain waits for clients to take their responses.
const LONGEST_DRAIN: Duration = Duration::from_secs(5);

/// The listeners, and the way to each polling thread.
type Reception = (Vec<Listener<Multi>>, Vec<mpsc::Sender<ConnectionRequest>>);

struct Peer {
    endpoint: Endpoint<Multi>,
    address: SocketAddr,
    accepted: Instant,
    /// From its challenge until its join.
    nonces: Option<Nonces>,
    /// Once it has joined.
    lane: Option<Lane>,
}

pub(super) struct Poller {
    shared: Arc<Shared>,
    reception: Option<Reception>,
    arrivals: mpsc::Receiver<ConnectionRequest>,
    challenges: Inbox<Multi>,
    joins: Inbox<Multi>,
    heartbeats: Inbox<Multi>,
    farewells: Inbox<Multi>,
    peers: HashMap<EndpointId, Peer>,
    payload: Vec<u8>,
    transfers: Vec<Direct>,
    offload: mpsc::Sender<Offloaded>,
    /// Transfers that payload workers have started.
    handed_back: (mpsc::Sender<Direct>, mpsc::Receiver<Direct>),
    worker: Worker<Multi>,
}

impl Poller {
    pub fn new(
        shared: Arc<Shared>,
        worker: Worker<Multi>,
        reception: Option<Reception>,
        arrivals: mpsc::Receiver<ConnectionRequest>,
        offload: mpsc::Sender<Offloaded>,
    ) -> Result<Self> {
        Ok(Self {
            shared,
            reception,
            arrivals,
            challenges: worker.inbox(CHALLENGE)?,
            joins: worker.inbox(JOIN)?,
            heartbeats: worker.inbox(HEARTBEAT)?,
            farewells: worker.inbox(LEAVE)?,
            peers: HashMap::new(),
            payload: Vec::new(),
            transfers: Vec::new(),
            offload,
            handed_back: mpsc::channel(),
            worker,
        })
    }

    pub fn run(mut self) {
        let (mut pace, mut controlled, mut swept) = (Pace::default(), Instant::now(), Instant::now());
        while !self.shared.is_draining.load(Ordering::Relaxed) {
            let was_busy = self.advance() | self.poll();
            let now = Instant::now();
            if now - controlled >= CONTROL_INTERVAL {
                controlled = now;
                self.control();
                if now - swept >= SWEEP_INTERVAL {
                    swept = now;
                    self.sweep();
                }
            }
            pace.turn(&self.worker, was_busy);
        }
        self.drain();
    }

    /// Makes progress, and commits the direct responses whose puts are over.
    fn advance(&mut self) -> bool {
        let events = self.worker.progress();
        self.transfers.extend(self.handed_back.1.try_iter());
        let before = self.transfers.len();
        let transfers = std::mem::take(&mut self.transfers).into_iter();
        self.transfers = transfers.filter_map(|transfer| transfer.advance(&self.shared)).collect();
        events > 0 || self.transfers.len() < before
    }

    /// Serves at most one request of each lane, so that requests which a client has dealt out run in its order.
    fn poll(&mut self) -> bool {
        let Shared { options, counters, .. } = &*self.shared;
        let mut respond = |job: Job| {
            if options.payload_workers > 0 && job.size() >= options.offload_from {
                counters.offloaded_responses.add(1);
                let (back, waker) = (self.handed_back.0.clone(), self.worker.waker().ok());
                self.offload.send(Offloaded { job, back, waker }).expect("payload workers outlive pollers");
            } else {
                self.transfers.extend(job.start(&self.shared));
            }
        };
        let lanes = self.peers.values_mut().filter_map(|peer| peer.lane.as_mut());
        lanes.fold(false, |found, lane| lane.poll(&mut self.payload, &mut respond) | found)
    }

    fn control(&mut self) {
        if let Some((listeners, doors)) = &mut self.reception {
            let requests = std::iter::from_fn(|| listeners.iter().find_map(Listener::try_next));
            for request in requests.filter(|request| admission::has_ticket(&self.shared, request)) {
                _ = doors[0].send(request);
                doors.rotate_left(1);
            }
        }
        for request in self.arrivals.try_iter() {
            let (address, accepted) = (request.client_address(), Instant::now());
            match request.accept(&self.worker) {
                Ok(endpoint) => {
                    self.peers.insert(
                        endpoint.id(),
                        Peer { endpoint, address, accepted, nonces: None, lane: None },
                    );
                }
                // The client sees its endpoint fail.
                Err(error) => admission::note_refusal(&self.shared, address, &error.into()),
            }
        }
        while let Some(message) = self.challenges.try_next() {
            self.challenge(&message);
        }
        while let Some(message) = self.joins.try_next() {
            self.join(&message);
        }
        let lane_of = |message: &ActiveMessage<Multi>| self.peers.get(&message.sender())?.lane.as_ref();
        for lane in std::iter::from_fn(|| self.heartbeats.try_next()).filter_map(|message| lane_of(&message))
        {
            lane.session.hear();
        }
        while let Some(message) = self.farewells.try_next() {
            let Some(lane) = lane_of(&message) else { continue };
            sessions::end(&self.shared, lane.session.id, !message.header().is_empty());
        }
    }

    fn challenge(&mut self, message: &ActiveMessage<Multi>) {
        let Some(peer) = self.peers.get_mut(&message.sender()) else { return };
        let bytes = message.data().filter(|_| peer.nonces.is_none() && peer.lane.is_none());
        let Some((epoch, answer, nonces)) =
            bytes.and_then(|it| admission::answer_challenge(&self.shared, it))
        else {
            self.shared.counters.malformed.add(1);
            return self.dismiss(message.sender());
        };
        peer.nonces = Some(nonces);
        if peer.endpoint.send(Tag(epoch), answer).detach().is_err() {
            self.dismiss(message.sender());
        }
    }

    fn join(&mut self, message: &ActiveMessage<Multi>) {
        let (shared, from) = (&self.shared, message.sender());
        let Some(peer) = self.peers.get_mut(&from).filter(|peer| peer.lane.is_none()) else { return };
        let note = |error: &_| admission::note_refusal(shared, peer.address, error);
        let join =
            admission::read_join(shared, peer.nonces.take(), message.header(), message.data().unwrap_or(&[]));
        let Ok(join) = join.inspect_err(note) else { return self.dismiss(from) };
        let answer = admission::check(shared, &join)
            .and_then(|()| Lane::join(shared, &self.worker, from, peer.address, &join.hello))
            .inspect_err(note)
            .map(|(lane, welcome)| {
                peer.lane = Some(lane);
                welcome
            });
        let answer = serde_json::to_vec(&answer).expect("an answer is plain data");
        if peer.endpoint.send(Tag(join.hello.epoch), answer).detach().is_err() {
            self.dismiss(from);
        }
    }

    /// Reclaims the slots of lanes that have failed, have been replaced, or whose client is gone.
    fn sweep(&mut self) {
        sessions::end_the_dead(&self.shared);
        if self.reception.is_some() {
            self.shared.guard(|service| service.tick());
        }
        let mut gone = Vec::new();
        for (&id, peer) in &mut self.peers {
            let info = peer.endpoint.info();
            if let (Some(lane), Some(info)) = (&mut peer.lane, &info) {
                lane.count(info);
            }
            let may_join = || peer.accepted.elapsed() < self.shared.options.liveness.dead_after;
            let is_open = info.is_some_and(|info| info.error.is_none() && !info.peer_closed);
            if !is_open || !peer.lane.as_ref().map_or_else(may_join, Lane::is_current) {
                gone.push(id);
            }
        }
        gone.into_iter().for_each(|id| self.dismiss(id));
    }

    fn dismiss(&mut self, id: EndpointId) {
        if let Some(peer) = self.peers.remove(&id) {
            _ = peer.endpoint.abort().detach();
        }
    }

    /// Answers what is committed, sees the answers out, and disconnects.
    fn drain(mut self) {
        self.reception = None;
        for _ in 0..Shape::MAX_SLOTS {
            self.advance();
            if !self.poll() {
                break;
            }
        }
        let (deadline, mut pace) = (Instant::now() + LONGEST_DRAIN, Pace::default());
        let is_responding = |peer: &Peer| peer.lane.as_ref().is_some_and(Lane::is_responding);
        while self.peers.values().any(is_responding) && Instant::now() < deadline {
            let was_busy = self.advance();
            pace.turn(&self.worker, was_busy);
        }
        _ = self
            .worker
            .block_on_timeout(deadline.saturating_duration_since(Instant::now()), self.worker.flush());
        self.peers.drain().for_each(|(_, peer)| _ = peer.endpoint.abort().detach());
    }
}
