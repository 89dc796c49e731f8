//! All of an interface's connections: making them, hearing from their peers, and their slow-path work.
//!
//! Every link that [is busy](Link::is_busy) is in one list, so a round never visits one that is not.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{mem, thread};

use ucs::slots::Slots;
use ucs::{Error, Result, Status};
use zerocopy::IntoBytes;

use super::Settings;
use super::address::Hello;
use super::channel::Channel;
use super::doorbell;
use super::inbox::CHUNK;
use super::lending::Rings;
use super::link::Link;
use super::location::Location;
use super::queue::Reader;
use super::ring_set::Need;
use super::shared::{Own, Shared};
use super::words::Words;
use crate::{EpId, IfaceParams};

/// With this many connections to one peer, a new one waits to be accepted. An owner that connects and sends in a loop
/// would otherwise never have to poll, and so would never learn that its earlier connections are over.
const MANY_CONNECTIONS: usize = 256;

pub(super) struct Links {
    pub(super) rings: Rings,
    pub(super) table: Slots<Link>,
    pub(super) shared: Shared,
    /// Whether the next round must call [`advance`](Self::advance).
    pub(super) pending: bool,
    busy: Vec<EpId>,
    /// The last to send through a queue, unless its location has been compared since.
    pub(super) last_sender: Option<EpId>,
    /// No sooner than this is anything taken back from dead peers again, and whether that has been asked for.
    pub(super) reclaiming: (Instant, bool),
}

impl Links {
    pub(super) fn new(settings: Settings, params: &IfaceParams) -> Result<Self> {
        Ok(Self {
            rings: Rings::new(settings),
            table: Slots::default(),
            shared: Shared::new(settings, params)?,
            pending: false,
            busy: Vec::new(),
            last_sender: None,
            reclaiming: (Instant::now(), false),
        })
    }

    /// Runs `action` on `ep`'s link, if there is one, and sees that later rounds follow up.
    pub(super) fn with<T>(
        &mut self,
        ep: EpId,
        action: impl FnOnce(&mut Link, &mut Shared, &mut Rings) -> T,
    ) -> Option<T> {
        let link = self.table.get_mut(ep.0)?;
        let answer = action(link, &mut self.shared, &mut self.rings);
        if link.is_busy() && !mem::replace(&mut link.listed, true) {
            self.busy.push(ep);
        }
        self.pending |= link.listed || !self.shared.notices.is_empty();
        Some(answer)
    }

    /// Makes room for one more link in all that grows with them.
    pub(super) fn reserve(&mut self) -> Result<()> {
        let has_room = self.table.try_reserve(1)
            && self.busy.try_reserve((self.table.len() + 1).saturating_sub(self.busy.len())).is_ok()
            && self.shared.notices.reserve(1);
        has_room.then_some(()).ok_or_else(|| Error::new(Status::NoMemory, "no memory for another connection"))
    }

    pub(super) fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        let (far, inbox) = self.shared.reach(address)?;
        self.reserve()?;
        let Shared { address: here, inboxes, peers, settings, .. } = &mut self.shared;
        let explain = |error: Error| {
            let error = match error.status() {
                Status::NotConnected if here.needs_name(&far) => Error::new(
                    Status::Unreachable,
                    "it has gone, or its memory has no name in /dev/shm (set UCX_SHM_NAMED=y there)",
                ),
                Status::NotConnected => {
                    Error::new(Status::Unreachable, "it has exited, or has closed its worker")
                }
                _ => error,
            };
            error.context(format_args!("shm on memory: cannot connect to process {}", far.pid))
        };
        let peer = peers.find(here, &inboxes[inbox].inbox, &far).map_err(explain)?;
        let words =
            Words::connector(&peer.own, &peer.inbox).inspect_err(|_| peer.complain()).map_err(explain)?;
        if words.index() > 0 && usize::from(words.index()).is_multiple_of(CHUNK) {
            peer.complain();
        }
        // The random half keeps a stray record of the slot's last holder from being taken for this one's.
        let key = u64::from(fastrand::u16(..)) << u16::BITS | u64::from(words.index());
        let (ep, is_one_of_many) = (EpId(self.table.next_id()), Arc::strong_count(&peer) > MANY_CONNECTIONS);
        let hello = [Hello { from: *here, key: ep.0.to_bits().into() }.as_bytes(), greeting].concat();
        let mut link = Link::new(ep, inbox, Channel::new(words, Some(peer), key, *settings), Some(hello));
        link.awaits_accept = is_one_of_many;
        if let Err(error) = link.greet() {
            link.close(&mut self.shared, &mut self.rings);
            return Err(error);
        }
        self.table.insert(link);
        self.with(ep, |_, _, _| ());
        Ok(ep)
    }

    /// Forgets a link that is over, and returns why it ended.
    pub(super) fn remove(&mut self, ep: EpId) -> Option<Error> {
        self.table.remove(ep.0)?.error.map(|error| *error)
    }

    /// Has each link whose index is `first` plus a multiple of `stride` look at its words.
    fn look_at_every(&mut self, first: usize, stride: usize) {
        for index in (first..self.table.positions()).step_by(stride) {
            self.table
                .id_at(index)
                .into_iter()
                .for_each(|id| _ = self.with(EpId(id), |link, shared, _| link.look(shared)));
        }
    }

    /// Acts on the deaths that have been found.
    fn look_at_peers(&mut self) {
        if self.shared.peers.take_news() {
            self.look_at_every(0, 1);
            self.rings.collect();
        }
    }

    /// Starts a pass over each queue that has been rung, and acts on whatever else it was rung for.
    pub(super) fn answer_rings(&mut self) {
        for position in 0..self.shared.inboxes.len() {
            let Own { inbox, reader, .. } = &mut self.shared.inboxes[position];
            if !reader.start(&**inbox) {
                continue;
            }
            self.reclaiming.1 |= inbox.header().is_crowded.load(SeqCst);
            self.pending |= self.reclaiming.1;
            let rung = inbox.header().doorbell.take();
            if !rung.is_empty() {
                rung.into_iter().for_each(|bit| self.look_at_every(bit, doorbell::BITS));
                self.rings.collect();
            }
            if self.shared.peers.is_alerted() {
                self.look_at_peers();
            }
        }
    }

    /// Call it every so many rounds.
    pub(super) fn tick(&mut self) {
        self.rings.tick(self.table.len());
        self.look_at_peers();
    }

    /// Tells peers where this thread runs, and answers whether any peer that has sent since the last call competes
    /// with it. `None` if none has sent.
    pub(super) fn compare_locations(&mut self) -> Option<bool> {
        let ours = Location::current(self.shared.address.process());
        self.shared.inboxes.iter().for_each(|own| own.inbox.header().location.set(ours));
        let senders = self.rings.set.recent_senders().chain(self.last_sender.take());
        let peers = senders.filter_map(|ep| self.table.get(ep.0)?.channel.peer.as_ref());
        peers
            .map(|peer| ours.competes_with(peer.inbox.header().location.get()))
            .reduce(|any, this| any || this)
    }

    /// Does a round's worth of cold work.
    pub(super) fn advance(&mut self) {
        if self.reclaiming.1 && self.reclaiming.0 <= Instant::now() {
            self.reclaim();
        }
        let copied = self.shared.counters.copied_bytes;
        self.busy.retain(|ep| {
            let Some(link) = self.table.get_mut(ep.0) else { return false };
            link.advance(&mut self.shared, &mut self.rings);
            link.listed = link.is_busy();
            link.listed
        });
        // Helping pays only when this core has nothing of its own to copy, or to hand to its owner.
        if self.shared.counters.copied_bytes == copied && self.shared.notices.is_empty() {
            self.help();
        }
        self.pending = !self.busy.is_empty() || self.reclaiming.1;
    }

    /// Copies one chunk for one peer, taking them in turn.
    fn help(&mut self) {
        if let Some(place) = self.busy.iter().position(|ep| self.table[ep.0].invited) {
            let link = &mut self.table[self.busy[place].0];
            link.invited = self.shared.helps && link.channel.help(&mut self.shared.counters);
            self.busy.rotate_left(place + 1);
        }
    }

    /// Deals with what made the ring set answer `Tend`.
    #[cold]
    #[inline(never)]
    pub(super) fn tend(&mut self) {
        self.rings.set.tend().into_iter().for_each(|(ep, need)| self.meet(ep, need));
    }

    pub(super) fn meet(&mut self, ep: EpId, need: Need) {
        self.with(ep, |link, shared, rings| match need {
            Need::WakeProducer => link.channel.peer.iter().for_each(|peer| peer.ring()),
            Need::Marker => link.accept_invitation(),
            Need::Damaged => link.fail_damaged(shared, rings),
        });
    }

    /// Asks peers to wake this side when there is more to do, and answers whether to sleep.
    pub(super) fn arm(&mut self) -> bool {
        self.look_at_peers();
        self.shared.notices.is_empty()
            && self.rings.set.is_idle()
            // First, so that a peer that sees any other request to be woken finds the inbox asleep.
            && self.shared.inboxes.iter_mut().all(|own| own.reader.arm(&*own.inbox))
            && self.busy.iter().all(|ep| self.table.get(ep.0).is_none_or(Link::arm))
            && self.rings.set.arm()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        let links = self.busy.iter().filter_map(|ep| self.table.get(ep.0)?.deadline());
        links.chain(self.reclaiming.1.then_some(self.reclaiming.0)).min()
    }
}

impl Drop for Links {
    /// It waits only for a peer that is in the middle of a copy.
    fn drop(&mut self) {
        // A forked child has none of the shared memory, and must leave the connections to its parent.
        if self.shared.address.pid.get() != std::process::id() {
            return;
        }
        for own in &self.shared.inboxes {
            own.inbox.header().is_closed.store(true, SeqCst);
            Reader::now(&*own.inbox);
        }
        // A peer that was never accepted can put, and must be stopped like any other.
        self.answer_rings();
        while self.receive().is_some() {}
        let all: Vec<_> = self.table.iter().map(|(id, _)| EpId(id)).collect();
        all.into_iter().for_each(|ep| _ = self.with(ep, Link::close));
        loop {
            self.advance();
            if self.busy.is_empty() {
                return;
            }
            thread::sleep(Duration::from_micros(50));
        }
    }
}
