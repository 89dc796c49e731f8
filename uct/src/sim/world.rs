//! Everything in a simulated network, and the timers that move it on.
//!
//! Steps run in the order of their tickets. An end's `Ended` is queued only once it has no post left.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use ucs::Status;
use ucs::slots::{SlotId, Slots};
use ucs::sys::poller::Signal;
use ucs::time::Timers;

use super::end::{End, Item, State, Step, Ticket};
use super::ending::{BROKEN, CLOSED};
use super::keys::Keys;
use super::{Faults, Profile};
use crate::{EpId, MdCounters, Token};

/// What lies behind a domain.
pub(super) struct Device {
    pub profile: Profile,
    pub keys: Keys,
    pub counters: MdCounters,
    pub faults: Faults,
    /// Since when its process has been stopped.
    pub stopped: Option<Duration>,
    pub fails_registrations: bool,
    pub refuses_rma: bool,
}

impl Device {
    pub fn new(profile: Profile, faults: Faults) -> Self {
        let (keys, counters) = Default::default();
        Self {
            profile,
            keys,
            counters,
            faults,
            stopped: None,
            fails_registrations: false,
            refuses_rma: false,
        }
    }
}

/// What lies behind an interface.
#[derive(Default)]
pub(super) struct Node {
    pub device: usize,
    pub is_second: bool,
    pub rationing: Option<crate::Rationing>,
    pub secret: u64,
    pub dead: bool,
    pub peer_timeout: Duration,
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
    /// Those of a new device.
    pub faults: Faults,
    pub frozen: bool,
    pub partitions: BTreeSet<[usize; 2]>,
    pub violations: Vec<String>,
    pub devices: Vec<Device>,
    pub nodes: Slots<Node>,
    pub ends: Slots<End>,
    timers: Timers<SlotId, Ticket>,
    clock: Ticket,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            id: seed,
            random: fastrand::Rng::with_seed(seed),
            faults: Faults::default(),
            frozen: false,
            partitions: BTreeSet::new(),
            violations: Vec::new(),
            devices: Vec::new(),
            nodes: Slots::default(),
            ends: Slots::default(),
            timers: Timers::default(),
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
        self.devices[self.ends[id].device].profile.of(self.ends[id].is_second)
    }

    /// The time after one of `id`'s delays.
    pub fn soon(&mut self, id: SlotId) -> Duration {
        let (least, most) = self.profile(id).delay.clone().into_inner();
        self.now() + least + most.saturating_sub(least).mul_f64(self.random.f64())
    }

    /// The time that one thing spends on `id`'s wire.
    pub fn transit(&mut self, id: SlotId) -> Duration {
        self.ends[id].pace.mul_f64(0.5 + self.random.f64() / 2.0)
    }

    pub fn add_end(&mut self, node: SlotId, peer_node: SlotId) -> SlotId {
        let Node { device, is_second, eps, .. } = &mut self.nodes[node];
        let ep = EpId(eps.insert(self.ends.next_id()));
        // Most lanes are quick, and a few are many times slower.
        let share = self.random.f64();
        let pace = self.devices[*device].profile.transit.mul_f64(share * share * share);
        let mut end = End::new(node, *device, ep, peer_node, pace);
        end.is_second = *is_second;
        self.ends.insert(end)
    }

    /// Makes `step` happen to `id` at `time`. Sleepers at both ends wake, so that time passes.
    pub fn schedule(&mut self, id: SlotId, time: Duration, step: Step) -> Ticket {
        self.clock.1 += 1;
        let ticket = (time, self.clock.1);
        self.timers.set(ticket, id);
        let end = &mut self.ends[id];
        end.steps.insert(ticket, step);
        [end.node, end.peer_node].into_iter().for_each(|node| self.rouse(node));
        ticket
    }

    pub fn schedule_soon(&mut self, id: SlotId, step: Step) {
        let time = self.soon(id);
        self.schedule(id, time, step);
    }

    /// Makes `step` happen to `id` after a delay and a crossing of its wire.
    pub fn schedule_across(&mut self, id: SlotId, step: Step) {
        let time = self.soon(id) + self.transit(id);
        self.schedule(id, time, step);
    }

    /// Runs the next step, if one is due by `limit`.
    pub fn step(&mut self, limit: Duration) -> bool {
        while let Some((ticket, &id)) = self.timers.peek_due((limit, u64::MAX)) {
            self.timers.take_due(ticket);
            let Some(step) = self.ends.get(id).and_then(|end| end.steps.get(&ticket)) else { continue };
            self.clock.0 = self.now().max(ticket.0);
            if let Step::Post(..) | Step::Place(..) = step {
                self.strike(id);
            }
            if let Some(step) = self.ends.get_mut(id).and_then(|end| end.steps.remove(&ticket)) {
                self.run(id, step);
            }
            return true;
        }
        false
    }

    pub fn advance(&mut self, time: Duration) {
        let limit = self.now() + time;
        while self.step(limit) {}
        self.clock.0 = limit;
    }

    /// Lets a fault strike the next post of `id`, at its rate.
    fn strike(&mut self, id: SlotId) {
        let End { device, node, orphaned, .. } = self.ends[id];
        let faults = self.devices[device].faults;
        if self.chance(faults.link_break) {
            self.break_link(id, BROKEN);
        } else if !orphaned && self.chance(faults.kill) {
            self.kill(node);
        }
    }

    pub fn run(&mut self, id: SlotId, step: Step) {
        match step {
            Step::Connect { node, secret, greeting } => self.accept(id, node, secret, greeting),
            Step::Post(work, token) => self.arrive(id, work, token),
            Step::Depart(ticket) => self.depart(id, ticket),
            Step::Wake => self.wake(id),
            Step::Place(target, body, token) => self.place(id, &target, &body, token),
            Step::Close => self.ends[id].peer.into_iter().for_each(|peer| self.fail(peer, CLOSED)),
            Step::Notice => self.fail(id, self.ends[id].broken.unwrap_or(BROKEN)),
            Step::Probe => self.probe(id),
            Step::Report(error) => self.tell(id, |ep| Item::Ended(ep, error)),
        }
    }

    fn accept(&mut self, id: SlotId, node: SlotId, secret: u64, greeting: Vec<u8>) {
        let End { node: from, device, .. } = self.ends[id];
        let answers = |target: &Node| {
            target.secret == secret && !target.dead && !self.partitions.contains(&[device, target.device])
        };
        if !self.nodes.get(node).is_some_and(answers) {
            return self.fail(id, (Status::Unreachable, "nothing answers there"));
        }
        let Node { rationing, eps, .. } = &self.nodes[node];
        if rationing.is_some_and(|it| it.refuses(&greeting, eps.len())) {
            return self.fail(id, (Status::Unreachable, "it has enough connections"));
        }
        let accepted = self.add_end(node, from);
        for (one, other) in [(id, accepted), (accepted, id)] {
            (self.ends[one].peer, self.ends[one].state) = (Some(other), State::Open);
        }
        self.tell(accepted, |ep| Item::Accepted(ep, greeting.into()));
        self.wake(id);
        [id, accepted].into_iter().for_each(|end| self.watch_for_silence(end, 1.0));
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

    pub fn complete(&mut self, id: SlotId, token: Token, result: Result<u64, Status>) {
        if token != Token::NONE {
            self.tell(id, |_| Item::Completed(token, result));
        }
    }

    pub fn tell(&mut self, id: SlotId, item: impl FnOnce(EpId) -> Item) {
        let end = &mut self.ends[id];
        if !end.orphaned {
            end.items.push_back(item(end.ep));
            self.list(id);
        }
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
}
