//! How simulated connections end: by a close, a break, a death, or a peer that has stopped.
//!
//! A closed end outlives its owner for as long as completed posts are on its wire. Only a break or a death loses them.

use std::mem;

use ucs::slots::SlotId;
use ucs::{Error, Status};

use super::end::{Cause, End, Item, State, Step, Ticket};
use super::world::World;

pub(super) const BROKEN: Cause = (Status::PeerTimeout, "the link broke");
pub(super) const CLOSED: Cause = (Status::ConnectionReset, "it closed the connection, or died");
const SILENT: Cause = (Status::PeerTimeout, "it answers no probe");
const KILLED: Cause = (Status::Io, "the local interface was killed");

impl World {
    /// The owner closes `id`. Of its posts, those that no completed one comes after may be cancelled.
    pub fn close(&mut self, id: SlotId) {
        let cancel = self.random.bool();
        let end = &mut self.ends[id];
        match mem::replace(&mut end.state, State::Closed) {
            State::Closed | State::Failed => return,
            State::Connecting => end.steps.clear(),
            State::Open => {}
        }
        let canceled = if cancel { end.withdraw(end.promised) } else { Vec::new() };
        let End { last_post, last_completion, .. } = *end;
        canceled.into_iter().for_each(|token| self.complete(id, token, Err(Status::Canceled)));
        let (soon, transit) = (self.soon(id), self.transit(id));
        self.schedule(id, last_post.max(soon + transit), Step::Close);
        self.schedule(id, last_completion.max(soon), Step::Report(None));
    }

    /// The interface of `id` is dropped. What has completed stays on the wire, and no post uses its memory any more.
    pub fn abandon(&mut self, id: SlotId) {
        self.ends[id].orphaned = true;
        self.close(id);
        let end = &mut self.ends[id];
        let promised = end.promised;
        end.steps.retain(|ticket, step| match step {
            Step::Post(work, _) => *ticket <= promised && work.can_complete_early(),
            step => matches!(step, Step::Close),
        });
        let posts = end.steps.iter().filter(|(_, step)| matches!(step, Step::Post(..)));
        for ticket in Vec::from_iter(posts.map(|(&ticket, _)| ticket)) {
            if self.ends.get(id).is_some() {
                self.depart(id, ticket);
            }
        }
        self.disown(id);
    }

    /// Notes that `id` has no owner any more.
    pub fn disown(&mut self, id: SlotId) {
        let Some(end) = self.ends.get_mut(id) else { return };
        end.orphaned = true;
        self.reap(id);
    }

    fn reap(&mut self, id: SlotId) {
        if self.ends[id].orphaned && self.ends[id].peer.is_none() {
            self.ends.remove(id);
        }
    }

    fn explain(&self, id: SlotId, (status, why): Cause) -> Error {
        let (device, peer) = (&self.profile(id).caps.device, self.ends[id].peer_node.index());
        Error::new(status, format!("sim on {device}: lost interface {peer}: {why}"))
    }

    /// Cuts `id` off from its peer. Its posts fail, and its owner hears why a little later.
    pub fn fail(&mut self, id: SlotId, cause: Cause) {
        if let Some(peer) = self.ends[id].peer.take() {
            self.ends[peer].peer = None;
            self.reap(peer);
        }
        let end = &mut self.ends[id];
        let (state, lost) = (end.state, end.withdraw(Ticket::default()));
        let outcome = Err(if state == State::Closed { Status::Canceled } else { cause.0 });
        lost.into_iter().for_each(|token| self.complete(id, token, outcome));
        if let State::Connecting | State::Open = state {
            let end = &mut self.ends[id];
            end.state = State::Failed;
            end.steps.retain(|_, step| matches!(step, Step::Place(..)));
            self.schedule_soon(id, Step::Report(Some(self.explain(id, cause))));
        }
        self.reap(id);
    }

    /// Loses what is on the wire in both directions. Each end notices in its own time.
    pub fn break_link(&mut self, id: SlotId, cause: Cause) {
        let Some(peer) = self.ends[id].peer else { return };
        [id, peer].into_iter().for_each(|end| self.tear(end, cause.0));
        for end in [id, peer] {
            (self.ends[end].peer, self.ends[end].broken) = (None, Some(cause));
        }
        for end in [id, peer] {
            if self.ends[end].state == State::Open && !self.ends[end].pace.is_zero() {
                self.schedule_across(end, Step::Notice);
            } else {
                self.fail(end, cause);
            }
        }
    }

    /// One end of each connection between two devices.
    fn links(&self, devices: [usize; 2]) -> Vec<SlotId> {
        let joins = |end: &End| end.peer.is_some_and(|peer| [end.device, self.ends[peer].device] == devices);
        self.ends.iter().filter(|(_, end)| joins(end)).map(|(id, _)| id).collect()
    }

    pub fn break_links(&mut self, devices: [usize; 2]) {
        while let Some(&id) = self.links(devices).first() {
            self.break_link(id, BROKEN);
        }
    }

    pub fn break_one_link(&mut self, devices: [usize; 2]) {
        let links = self.links(devices);
        if let Some(id) = self.random.choice(links) {
            self.break_link(id, BROKEN);
        }
    }

    /// Ends `node` at once. Its completed posts take effect first, but for those on a wire that its death resets.
    pub fn kill(&mut self, node: SlotId) {
        self.nodes[node].dead = true;
        for id in Vec::from_iter(self.nodes[node].eps.iter().map(|(_, &id)| id)) {
            if !self.ends[id].pace.is_zero() && self.random.bool() {
                self.break_link(id, CLOSED);
            }
            let end = &mut self.ends[id];
            let promised = end.steps.extract_if(..=end.promised, |_, step| matches!(step, Step::Post(..)));
            Vec::from_iter(promised).into_iter().for_each(|(_, step)| self.run(id, step));
            if let Some(peer) = self.ends[id].peer.filter(|&peer| self.ends[peer].node != node) {
                self.fail(peer, CLOSED);
            }
            self.fail(id, KILLED);
        }
    }

    pub fn kill_device(&mut self, device: usize) {
        let nodes = self.nodes.iter().filter(|(_, node)| node.device == device).map(|(id, _)| id);
        Vec::from_iter(nodes).into_iter().for_each(|node| self.kill(node));
    }

    pub fn stop_device(&mut self, device: usize, stopped: bool) {
        self.devices[device].stopped = stopped.then(|| self.now());
        let is_near =
            |end: &End| end.device == device || end.peer.is_some_and(|it| self.ends[it].device == device);
        for id in Vec::from_iter(self.ends.iter().filter(|(_, end)| is_near(end)).map(|(id, _)| id)) {
            self.ends[id].items.retain(|item| !matches!(item, Item::Silent(..)));
            self.watch_for_silence(id, 1.0);
        }
    }

    /// If `id` runs and its peer does not, it probes after this `share` of its timeout.
    pub fn watch_for_silence(&mut self, id: SlotId, share: f64) {
        if !self.profile(id).probes {
            return;
        }
        self.ends[id].steps.retain(|_, step| !matches!(step, Step::Probe));
        let End { node, state, peer, .. } = self.ends[id];
        let is_stopped = |id: SlotId| self.devices[self.ends[id].device].stopped.is_some();
        if state == State::Open && !is_stopped(id) && peer.is_some_and(is_stopped) {
            self.schedule(id, self.now() + self.nodes[node].peer_timeout.mul_f64(share), Step::Probe);
        }
    }

    /// A stopped peer acknowledges nothing, so a message to it fails the connection. With none, it is only silent.
    pub fn probe(&mut self, id: SlotId) {
        let End { peer: Some(peer), state: State::Open, last_message, .. } = self.ends[id] else { return };
        if self.devices[self.ends[peer].device].stopped.is_some_and(|since| last_message > since) {
            self.break_link(id, SILENT);
        } else {
            let error = self.explain(id, SILENT);
            self.tell(id, |ep| Item::Silent(ep, error));
        }
    }
}
