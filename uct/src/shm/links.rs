//! All of an interface's connections: making them, reading their sockets, and their slow-path work.
//!
//! Every link that [is busy](Link::is_busy) is in one list, so a round never visits one that is not.

use std::time::{Duration, Instant};
use std::{mem, thread};

use smallvec::SmallVec;
use ucs::slots::Slots;
use ucs::sys::poller::{Interest, Poller};
use ucs::{Error, Result, Status};

use super::Settings;
use super::acceptor::{Accepted, Acceptor};
use super::address::{Address, Hello, PeerFlags, Terms};
use super::channel::Channel;
use super::connector::Connector;
use super::doorbell::{self, Doorbell};
use super::link::Link;
use super::location::Location;
use super::ring_set::{Need, RingSet};
use super::segment::Segment;
use super::shared::{Shared, Source};
use super::socket::Note;
use crate::common::Notice;
use crate::{EpId, IfaceParams};

/// With no more connections than this, rings stay hot: polling them all costs less than one doorbell.
const FEW: usize = 8;

pub(super) struct Links {
    pub(super) rings: RingSet,
    pub(super) table: Slots<Link>,
    pub(super) shared: Shared,
    /// Made when the first ring goes cold.
    pub(super) doorbell: Option<Doorbell>,
    pub(super) may_arm: bool,
    /// Whether the next round must call [`advance`](Self::advance).
    pub(super) pending: bool,
    busy: Vec<EpId>,
    /// The position of the link to whose peer this thread's location was last published.
    published: usize,
    acceptor: Acceptor,
}

impl Links {
    pub(super) fn new(settings: Settings, params: &IfaceParams) -> Result<Self> {
        let shared = Shared::new(settings)?;
        let acceptor =
            Acceptor::new(&shared, PeerFlags::new(params.wakeup, settings.cma), params.peer_timeout)?;
        let (table, busy) = Default::default();
        Ok(Self {
            rings: RingSet::new(settings.bypass_cache),
            table,
            shared,
            doorbell: None,
            may_arm: params.may_arm(),
            pending: false,
            busy,
            published: 0,
            acceptor,
        })
    }

    pub(super) fn address(&self) -> &Address {
        &self.acceptor.address
    }

    /// Runs `action` on `ep`'s link, if there is one, and sees that later rounds follow up.
    pub(super) fn with<T>(
        &mut self,
        ep: EpId,
        action: impl FnOnce(&mut Link, &mut Shared, &mut RingSet) -> T,
    ) -> Option<T> {
        let link = self.table.get_mut(ep.0)?;
        let answer = action(link, &mut self.shared, &mut self.rings);
        if link.is_busy() && !mem::replace(&mut link.listed, true) {
            self.busy.push(ep);
        }
        self.pending |= link.listed || !self.shared.notices.is_empty();
        Some(answer)
    }

    pub(super) fn connect(&mut self, to: Address, greeting: &[u8]) -> Result<EpId> {
        reserve(&mut self.table, &mut self.busy, &mut self.shared, 1)?;
        let ring_size = self.shared.settings.ring_size;
        let terms = Terms { ring_size: (ring_size as u32).into(), flags: self.address().flags };
        let (segment, memfd) = Segment::create(ring_size)?;
        let mut connector = Connector::new(to, Hello { terms, greeting }.pack(&to)?, memfd);
        let ep = EpId(self.table.next_id());
        let peer = connector.attempt(ep, &mut self.shared)?;
        let connector = peer.is_none().then(|| Box::new(connector));
        self.table.insert(Link::new(ep, Channel::new(segment, to.flags, self.shared.settings), connector));
        self.with(ep, |link, shared, rings| peer.map(|peer| link.open_connected(peer, shared, rings)));
        Ok(ep)
    }

    /// Forgets a link that is over, and returns why it ended.
    pub(super) fn remove(&mut self, ep: EpId) -> Option<Error> {
        let link = self.table.remove(ep.0)?;
        self.shared.counters.doorbells = self.shared.counters.doorbells.plus(link.channel.doorbells);
        self.shared.grants += u8::from(link.channel.tactics.is_granted);
        link.error
    }

    /// Acts on a batch of the poller's events, and answers whether that was all.
    pub(super) fn poll_sockets(&mut self) -> bool {
        let mut sources = SmallVec::<[Source; Poller::BATCH]>::new();
        if let Err(error) =
            self.shared.poller.wait(Some(Duration::ZERO), |key, _| sources.push(Source::from_key(key)))
        {
            ucs::error!("shm cannot poll its sockets: {error}");
        }
        let mut all = sources.len() < Poller::BATCH;
        // Once its sockets have reported a death, no search for the process's links is needed.
        sources.sort_by_key(|source| matches!(source, Source::Process(_)));
        for source in sources {
            match source {
                Source::Listener => all &= !self.admit(),
                Source::Link(ep) => _ = self.with(ep, Link::read_socket),
                Source::Process(pid) if self.shared.holds(pid) => self.process_exited(pid),
                Source::Process(_) => {}
            }
        }
        all
    }

    /// Takes in a batch of new connections, and answers whether more may be ready.
    fn admit(&mut self) -> bool {
        let mut accepted = Vec::new();
        let mut room = |shared: &mut Shared, count| reserve(&mut self.table, &mut self.busy, shared, count);
        let more = self.acceptor.serve(&mut room, &mut self.shared, &mut accepted);
        self.pending |= self.acceptor.deadline().is_some();
        for Accepted { peer, segment, flags, greeting } in accepted {
            let ep = EpId(self.table.next_id());
            self.table.insert(Link::new(ep, Channel::new(segment, flags, self.shared.settings), None));
            self.shared.notices.push(Notice::Accepted(ep, greeting));
            let watched = self.shared.poller.add(&peer.socket, Source::Link(ep).key(), Interest::READ);
            self.with(ep, |link, shared, rings| {
                link.is_up = true;
                link.open(peer, shared, rings);
                match watched {
                    Ok(()) => link.read_socket(shared, rings),
                    Err(error) => link.stop(Some(Error::context(error, "shm on memory")), rings),
                }
            });
        }
        more
    }

    /// A process with this id has exited. Links to a later one with the same id go on.
    fn process_exited(&mut self, pid: u32) {
        let is_dead = |link: &Link| {
            link.channel.peer.as_ref().is_some_and(|peer| peer.pid() == pid && peer.has_disconnected())
        };
        let dead: Vec<_> =
            self.table.iter().filter(|(_, link)| is_dead(link)).map(|(id, _)| EpId(id)).collect();
        dead.into_iter().for_each(|ep| _ = self.with(ep, Link::peer_gone));
    }

    /// Makes hot the rings that peers have rung for.
    pub(super) fn answer_doorbell(&mut self) {
        if let Some(page) = self.doorbell.as_ref().filter(|page| page.is_rung()) {
            page.take().for_each(|bit| self.rings.heat_every(bit, doorbell::BITS));
        }
    }

    /// Lets idle rings go cold. Call it every so many rounds.
    pub(super) fn tick(&mut self) {
        self.rings.sweep();
        if self.table.len() > FEW {
            self.rings.tick(|ep| {
                if self.doorbell.is_none() {
                    self.doorbell = Doorbell::new(self.may_arm).ok();
                }
                if let Some(page) = &self.doorbell {
                    self.table[ep.0].send_doorbell(page);
                }
            });
        }
    }

    /// Tells the next peer in turn where this thread runs, and answers whether any peer that has sent since the last
    /// call competes with it. `None` if none has sent.
    pub(super) fn compare_locations(&mut self) -> Option<bool> {
        let ours = Location::current(self.address().pid.get());
        self.published = if self.published + 1 < self.table.positions() { self.published + 1 } else { 0 };
        if let Some(producer) = self.table.id_at(self.published).map(|id| &self.table[id].channel.producer)
            // The pages of an unused ring stay untouched.
            && producer.position() > 0
        {
            producer.memory.location().set(ours);
        }
        self.rings.recent_senders().map(|theirs| ours.competes_with(theirs)).reduce(|any, this| any || this)
    }

    /// Does a round's worth of cold work.
    pub(super) fn advance(&mut self) {
        if self.acceptor.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.admit();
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
        self.pending = !self.busy.is_empty() || self.acceptor.deadline().is_some();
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
        let Some((ep, need)) = self.rings.tend() else { return };
        self.with(ep, |link, _, rings| match need {
            Need::WakeProducer => _ = link.channel.notify(Note::Wake),
            Need::Marker => {
                link.channel.segment.theirs().job.accept_invitation();
                link.invited = link.is_open() == Ok(true);
            }
            Need::Damaged => link.fail_damaged(rings),
        });
    }

    /// Asks peers to write to their sockets when there is more to do, and answers whether to sleep.
    pub(super) fn arm(&self) -> bool {
        self.shared.notices.is_empty()
            && self.rings.is_idle()
            && self.busy.iter().all(|ep| self.table.get(ep.0).is_none_or(Link::arm))
            && self.doorbell.as_ref().is_none_or(Doorbell::arm)
            && self.rings.arm()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.busy
            .iter()
            .filter_map(|ep| self.table.get(ep.0)?.deadline())
            .chain(self.acceptor.deadline())
            .min()
    }
}

/// Makes room for `count` more links in all that grows with them.
fn reserve(table: &mut Slots<Link>, busy: &mut Vec<EpId>, shared: &mut Shared, count: usize) -> Result<()> {
    let has_room = table.try_reserve(count)
        && busy.try_reserve((table.len() + count).saturating_sub(busy.len())).is_ok()
        && shared.notices.reserve(count);
    has_room.then_some(()).ok_or_else(|| Error::new(Status::NoMemory, "no memory for another connection"))
}

impl Drop for Links {
    /// It waits only for a peer that is in the middle of a copy.
    fn drop(&mut self) {
        // A forked child shares the sockets, the poller and the rings, and must leave them to its parent.
        if self.address().pid.get() != std::process::id() {
            return;
        }
        // A peer that was never accepted can put, and must be stopped like any other.
        self.acceptor.shut();
        while self.admit() {}
        let all: Vec<_> = self.table.iter().map(|(id, _)| EpId(id)).collect();
        all.into_iter().for_each(|ep| _ = self.with(ep, Link::close));
        loop {
            self.advance();
            if self.busy.is_empty() {
                return;
            }
            thread::sleep(Duration::from_micros(50));
            self.poll_sockets();
        }
    }
}
