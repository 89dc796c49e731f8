//! Everything in a simulated network, and the agenda that moves it on.
//!
//! Steps run in the order of their tickets. An end's `Ended` is queued only once it has no post left.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ucs::slots::{SlotId, Slots};
use ucs::sys::poller::Signal;
use ucs::{Error, Status};

use super::end::{End, Item, State, Step, Ticket};
use super::keys::Keys;
use super::transfer::{OneSided, Work};
use super::{Faults, Profile};
use crate::{EpId, MdCounters, Remote, Token};

/// What lies behind a domain.
pub(super) struct Device {
    pub profile: Profile,
    pub keys: Keys,
    pub counters: MdCounters,
    pub fails_registrations: bool,
    pub refuses_rma: bool,
}

impl Device {
    pub fn new(profile: Profile) -> Self {
        let (keys, counters) = Default::default();
        Self { profile, keys, counters, fails_registrations: false, refuses_rma: false }
    }
}

/// What lies behind an interface.
#[derive(Default)]
pub(super) struct Node {
    pub device: usize,
    pub secret: u64,
    pub dead: bool,
    /// Each endpoint's end.
    pub eps: Slots<SlotId>,
    /// The ends that have events, in turn.
    pub ready: VecDeque<SlotId>,
    /// What to raise, while the owner sleeps.
    pub sleeper: Option<Arc<Signal>>,
}

pub(super) struct World {
    /// Tells this network's addresses from those of one with another seed.
    pub id: u64,
    pub random: fastrand::Rng,
    pub faults: Faults,
    pub partitions: BTreeSet<[usize; 2]>,
    pub violations: Vec<String>,
    pub devices: Vec<Device>,
    pub nodes: Slots<Node>,
    pub ends: Slots<End>,
    agenda: BTreeSet<(Ticket, SlotId)>,
    clock: Ticket,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            id: seed,
            random: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            partitions: BTreeSet::new(),
            violations: Vec::new(),
            devices: Vec::new(),
            nodes: Slots::default(),
            ends: Slots::default(),
            agenda: BTreeSet::new(),
            clock: Ticket::default(),
        }
    }

    pub fn now(&self) -> Duration {
        self.clock.0
    }

    pub fn chance(&mut self, rate: f64) -> bool {
        rate > 0.0 && self.random.f64() < rate
    }

    pub fn profile(&self, id: SlotId) -> &Profile {
        &self.devices[self.ends[id].device].profile
    }

    /// The time after one of `id`'s delays.
    pub fn soon(&mut self, id: SlotId) -> Duration {
        let (least, most) = self.profile(id).delay.clone().into_inner();
        self.now() + least + most.saturating_sub(least).mul_f64(self.random.f64())
    }

    pub fn add_end(&mut self, node: SlotId, peer_node: SlotId) -> SlotId {
        let Node { device, eps, .. } = &mut self.nodes[node];
        let ep = EpId(eps.insert(self.ends.next_id()));
        self.ends.insert(End::new(node, *device, ep, peer_node))
    }

    /// Makes `step` happen to `id` at `time`. Sleepers at both ends wake, so that time passes.
    pub fn schedule(&mut self, id: SlotId, time: Duration, step: Step) -> Ticket {
        self.clock.1 += 1;
        let ticket = (time, self.clock.1);
        self.agenda.insert((ticket, id));
        let end = &mut self.ends[id];
        end.steps.insert(ticket, step);
        [end.node, end.peer_node].into_iter().for_each(|node| self.rouse(node));
        ticket
    }

    pub fn schedule_soon(&mut self, id: SlotId, step: Step) {
        let time = self.soon(id);
        self.schedule(id, time, step);
    }

    /// Runs the next step, if one is due by `limit`.
    pub fn step(&mut self, limit: Duration) -> bool {
        let Some(&(ticket, id)) = self.agenda.first().filter(|((time, _), _)| *time <= limit) else {
            return false;
        };
        self.agenda.pop_first();
        self.clock.0 = self.now().max(ticket.0);
        if let Some(Step::Post(..)) = self.ends.get(id).and_then(|end| end.steps.get(&ticket)) {
            self.strike(id);
        }
        if let Some(step) = self.ends.get_mut(id).and_then(|end| end.steps.remove(&ticket)) {
            self.run(id, step);
        }
        true
    }

    pub fn advance(&mut self, time: Duration) {
        let limit = self.now() + time;
        while self.step(limit) {}
        self.clock.0 = limit;
    }

    /// Lets a fault strike the next post of `id`, at its rate.
    fn strike(&mut self, id: SlotId) {
        if self.chance(self.faults.link_break) {
            self.break_link(id, Status::PeerTimeout, "the link broke");
        } else if self.chance(self.faults.kill) {
            self.kill(self.ends[id].node);
        }
    }

    fn run(&mut self, id: SlotId, step: Step) {
        match step {
            Step::Connect { node, secret, greeting } => self.accept(id, node, secret, greeting),
            Step::Post(work, token) => {
                let result = self.perform(id, work);
                self.complete(id, token, result);
                if mem::take(&mut self.ends[id].violated) {
                    self.break_link(id, Status::Io, "an access error broke the connection");
                }
            }
            Step::Wake => self.wake(id),
            Step::Place(target, body, token) => {
                let end = &mut self.ends[id];
                end.placing = false;
                end.items.push_front(Item::Completed(token, target.place(&body).map(|()| 0)));
                self.list(id);
            }
            Step::Close => {
                if let Some(peer) = self.ends[id].peer {
                    self.fail(peer, Status::ConnectionReset, "it closed the connection, or died");
                }
                self.tell(id, Item::Ended(None));
            }
            Step::Report(error) => self.tell(id, Item::Ended(Some(error))),
        }
    }

    fn accept(&mut self, id: SlotId, node: SlotId, secret: u64, greeting: Vec<u8>) {
        let End { node: from, device, .. } = self.ends[id];
        let answers = |target: &Node| {
            target.secret == secret && !target.dead && !self.partitions.contains(&[device, target.device])
        };
        if !self.nodes.get(node).is_some_and(answers) {
            return self.fail(id, Status::Unreachable, "nothing answers there");
        }
        let accepted = self.add_end(node, from);
        for (one, other) in [(id, accepted), (accepted, id)] {
            (self.ends[one].peer, self.ends[one].state) = (Some(other), State::Open);
        }
        self.tell(accepted, Item::Accepted(greeting));
        self.wake(id);
    }

    /// Makes a post of `id` take effect.
    pub fn perform(&mut self, id: SlotId, work: Work) -> Result<u64, Status> {
        let peer = self.ends[id].peer.ok_or(Status::ConnectionReset)?;
        if !self.is_registered(id, &work) {
            let span = work.buffer().map(|(buffer, _)| buffer.span);
            self.violations.push(format!("{span:?} lacked its key or right while a post used it"));
            self.ends[id].violated = true;
            return Err(Status::InvalidAddress);
        }
        let result = match work {
            Work::Send(mut message, payload) => {
                let (header, max_send) = (message.len(), self.profile(id).caps.max_send);
                let result = payload.map_or(Ok(()), |payload| payload.append_to(&mut message));
                if self.ends[peer].state == State::Open {
                    let whole = message.len() <= max_send;
                    let head = if whole { message.len() } else { self.random.usize(header..=max_send) };
                    self.tell(peer, Item::Message(message, head));
                    return result.map(|()| 0);
                }
                result.map(|()| 0)
            }
            Work::OneSided(access, remote) => self.touch(id, peer, &access, remote),
            Work::Flush => Ok(0),
        };
        self.unload(id);
        result
    }

    fn is_registered(&self, id: SlotId, work: &Work) -> bool {
        let Device { profile, keys, .. } = &self.devices[self.ends[id].device];
        let Some((buffer, right)) = work.buffer().filter(|_| profile.needs_registration) else { return true };
        let keyless = if let Work::OneSided(..) = work { profile.caps.max_unregistered } else { 0 };
        buffer.key.map_or(buffer.span.len() <= keyless, |key| keys.grants(key, buffer.span, right))
    }

    fn touch(&mut self, id: SlotId, peer: SlotId, access: &OneSided, remote: Remote) -> Result<u64, Status> {
        let refused = self.devices[self.ends[id].device].refuses_rma || self.chance(self.faults.rma_refusal);
        if self.ends[peer].state != State::Open {
            return Err(Status::ConnectionReset);
        } else if refused && !matches!(access, OneSided::Atomic(_)) {
            return Err(Status::Unsupported);
        }
        let Device { profile, keys, .. } = &self.devices[self.ends[peer].device];
        let (span, right) = access.target(remote);
        if profile.needs_registration && !keys.grants(remote.key, span, right) {
            self.ends[id].violated = true;
            return Err(Status::InvalidAddress);
        }
        // SAFETY: the memory is registered, or else the poster promised that it was offered. An atomic was
        // refused at its post unless it was aligned and its target would be checked.
        unsafe { access.run(remote) }
    }

    /// Notes that a post of `id` is over, or that its message has been read.
    pub fn unload(&mut self, id: SlotId) {
        self.ends[id].load -= 1;
        self.wake(id);
    }

    fn wake(&mut self, id: SlotId) {
        let end = &mut self.ends[id];
        if end.state == State::Open && mem::take(&mut end.blocked) {
            self.tell(id, Item::Writable);
        }
    }

    fn complete(&mut self, id: SlotId, token: Token, result: Result<u64, Status>) {
        if token != Token::NONE {
            self.tell(id, Item::Completed(token, result));
        }
    }

    fn tell(&mut self, id: SlotId, item: Item) {
        self.ends[id].items.push_back(item);
        self.list(id);
    }

    /// Gives `id` a turn in its interface's rounds, if it has something to tell.
    pub fn list(&mut self, id: SlotId) {
        let end = &mut self.ends[id];
        if !end.items.is_empty() && !mem::replace(&mut end.listed, true) {
            let node = end.node;
            self.nodes[node].ready.push_back(id);
            self.rouse(node);
        }
    }

    fn rouse(&mut self, node: SlotId) {
        if let Some(signal) = self.nodes.get_mut(node).and_then(|node| node.sleeper.take()) {
            signal.raise();
        }
    }

    /// The owner closes `id`. Of its posts, those that no promise depends on may be cancelled.
    pub fn close(&mut self, id: SlotId) {
        let cancel = self.random.bool();
        let end = &mut self.ends[id];
        match mem::replace(&mut end.state, State::Closed) {
            State::Closed | State::Failed => return,
            State::Connecting => end.steps.clear(),
            State::Open => {}
        }
        let (canceled, last) =
            (if cancel { end.withdraw(end.promised) } else { Vec::new() }, end.last_post());
        canceled.into_iter().for_each(|token| self.complete(id, token, Err(Status::Canceled)));
        let time = self.soon(id).max(last);
        self.schedule(id, time, Step::Close);
    }

    /// Cuts `id` off from its peer. Its posts fail, and its owner hears why a little later.
    fn fail(&mut self, id: SlotId, status: Status, why: &str) {
        if let Some(peer) = self.ends[id].peer.take() {
            self.ends[peer].peer = None;
        }
        let end = &mut self.ends[id];
        let (state, lost) = (end.state, end.withdraw(Ticket::default()));
        let outcome = Err(if state == State::Closed { Status::Canceled } else { status });
        lost.into_iter().for_each(|token| self.complete(id, token, outcome));
        if let State::Connecting | State::Open = state {
            let end = &mut self.ends[id];
            end.state = State::Failed;
            end.steps.retain(|_, step| matches!(step, Step::Place(..)));
            let peer = end.peer_node.index();
            let story = format!("sim on {}: lost interface {peer}: {why}", self.profile(id).caps.device);
            self.schedule_soon(id, Step::Report(Error::new(status, story)));
        }
    }

    fn break_link(&mut self, id: SlotId, status: Status, why: &str) {
        let Some(peer) = self.ends[id].peer else { return };
        [id, peer].into_iter().for_each(|end| self.fail(end, status, why));
    }

    pub fn break_links(&mut self, devices: [usize; 2]) {
        let joins = |end: &End| end.peer.is_some_and(|peer| [end.device, self.ends[peer].device] == devices);
        let links: Vec<_> = self.ends.iter().filter(|(_, end)| joins(end)).map(|(id, _)| id).collect();
        links.into_iter().for_each(|id| self.break_link(id, Status::PeerTimeout, "the link broke"));
    }

    /// Ends `node` at once. What it had promised takes effect first.
    pub fn kill(&mut self, node: SlotId) {
        self.nodes[node].dead = true;
        for id in Vec::from_iter(self.nodes[node].eps.iter().map(|(_, &id)| id)) {
            let end = &mut self.ends[id];
            let promised = end.steps.extract_if(..=end.promised, |_, step| matches!(step, Step::Post(..)));
            Vec::from_iter(promised).into_iter().for_each(|(_, step)| self.run(id, step));
            if let Some(peer) = self.ends[id].peer.filter(|&peer| self.ends[peer].node != node) {
                self.fail(peer, Status::ConnectionReset, "it closed the connection, or died");
            }
            self.fail(id, Status::Io, "the local interface was killed");
        }
    }

    pub fn kill_device(&mut self, device: usize) {
        let nodes = self.nodes.iter().filter(|(_, node)| node.device == device).map(|(id, _)| id);
        Vec::from_iter(nodes).into_iter().for_each(|node| self.kill(node));
    }
}
