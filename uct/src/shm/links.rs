//! All of an interface's connections: how they come, what the kernel says of them, and their cold work.
//!
//! Every link that [is busy](Link::is_busy) is in one list, so a round never visits one that is not.

use std::time::{Duration, Instant};
use std::{mem, thread};

use smallvec::SmallVec;
use ucs::slots::Slots;
use ucs::sys::poller::{Interest, Poller};
use ucs::{Error, Result, Status};

use super::Settings;
use super::address::{Address, Habits, Hello, Terms};
use super::channel::Channel;
use super::dial::Dial;
use super::doorbell::{self, Doorbell};
use super::hub::{Hub, Notice, Source};
use super::inbox::{Errand, Inbox};
use super::link::Link;
use super::lobby::{Guest, Lobby};
use super::seat::Seat;
use super::segment::Segment;
use super::socket::Note;
use crate::{EpId, IfaceParams};

/// With no more connections than this, rings stay hot: polling them all costs less than one doorbell.
const FEW: usize = 8;

pub(super) struct Links {
    pub(super) inbox: Inbox,
    pub(super) table: Slots<Link>,
    pub(super) hub: Hub,
    /// Made when the first ring goes cold.
    pub(super) doorbell: Option<Doorbell>,
    /// Whether the next round must call [`advance`](Self::advance).
    pub(super) pending: bool,
    busy: Vec<EpId>,
    /// The position of the link that was last told of this thread's seat.
    told: usize,
    lobby: Lobby,
}

impl Links {
    pub(super) fn new(settings: Settings, params: &IfaceParams) -> Result<Self> {
        let hub = Hub::new(settings)?;
        let lobby = Lobby::new(&hub, Habits::new(params.wakeup, settings.cma), params.peer_timeout)?;
        let (table, busy) = Default::default();
        Ok(Self {
            inbox: Inbox::new(settings.bypass_cache),
            table,
            hub,
            doorbell: None,
            pending: false,
            busy,
            told: 0,
            lobby,
        })
    }

    pub(super) fn address(&self) -> &Address {
        &self.lobby.address
    }

    /// Runs `action` on `ep`'s link, if there is one, and sees that later rounds follow up.
    pub(super) fn with<T>(
        &mut self,
        ep: EpId,
        action: impl FnOnce(&mut Link, &mut Hub, &mut Inbox) -> T,
    ) -> Option<T> {
        let link = self.table.get_mut(ep.0)?;
        let answer = action(link, &mut self.hub, &mut self.inbox);
        if link.is_busy() && !mem::replace(&mut link.listed, true) {
            self.busy.push(ep);
        }
        self.pending |= link.listed || !self.hub.notices.is_empty();
        Some(answer)
    }

    pub(super) fn connect(&mut self, to: Address, greeting: &[u8]) -> Result<EpId> {
        reserve(&mut self.table, &mut self.busy, &mut self.hub, 1)?;
        let ring_size = self.hub.settings.ring_size;
        let terms = Terms { ring_size: (ring_size as u32).into(), habits: self.address().habits };
        let (segment, memfd) = Segment::create(ring_size)?;
        let mut dial = Dial::new(to, Hello { terms, greeting }.pack(&to)?, memfd);
        let ep = EpId(self.table.next_id());
        let tether = dial.attempt(ep, &mut self.hub)?;
        let dial = tether.is_none().then(|| Box::new(dial));
        self.table.insert(Link::new(ep, Channel::new(segment, to.habits, self.hub.settings), dial));
        self.with(ep, |link, hub, inbox| tether.map(|tether| link.tie_dialed(tether, hub, inbox)));
        Ok(ep)
    }

    /// Forgets a link that is over, and returns why it ended.
    pub(super) fn remove(&mut self, ep: EpId) -> Option<Error> {
        let link = self.table.remove(ep.0)?;
        self.hub.counters.doorbells = self.hub.counters.doorbells.plus(link.channel.doorbells);
        self.hub.grants += u8::from(link.channel.tactics.is_granted);
        link.error
    }

    /// Acts on a batch of what the kernel has to tell, and answers whether that was all.
    pub(super) fn listen(&mut self) -> bool {
        let mut sources = SmallVec::<[Source; Poller::BATCH]>::new();
        if let Err(error) =
            self.hub.poller.wait(Some(Duration::ZERO), |key, _| sources.push(Source::from_key(key)))
        {
            ucs::error!("shm cannot hear from its peers: {error}");
        }
        let mut all = sources.len() < Poller::BATCH;
        // Once its sockets have told of a death, no search for the process's links is needed.
        sources.sort_by_key(|source| matches!(source, Source::Process(_)));
        for source in sources {
            match source {
                Source::Lobby => all &= !self.admit(),
                Source::Link(ep) => _ = self.with(ep, Link::hear),
                Source::Process(pid) if self.hub.holds(pid) => self.bury(pid),
                Source::Process(_) => {}
            }
        }
        all
    }

    /// Takes in a batch of new connections, and answers whether more may be ready.
    fn admit(&mut self) -> bool {
        let mut guests = Vec::new();
        let mut room = |hub: &mut Hub, count| reserve(&mut self.table, &mut self.busy, hub, count);
        let more = self.lobby.serve(&mut room, &mut self.hub, &mut guests);
        self.pending |= self.lobby.deadline().is_some();
        for Guest { tether, segment, habits, greeting } in guests {
            let ep = EpId(self.table.next_id());
            self.table.insert(Link::new(ep, Channel::new(segment, habits, self.hub.settings), None));
            self.hub.notices.push_back(Notice::Accepted(ep, greeting));
            let watched = self.hub.poller.add(&tether.socket, Source::Link(ep).key(), Interest::READ);
            self.with(ep, |link, hub, inbox| {
                link.is_up = true;
                link.tie(tether, hub, inbox);
                match watched {
                    Ok(()) => link.hear(hub, inbox),
                    Err(error) => link.stop(Some(Error::context(error, "shm on memory")), inbox),
                }
            });
        }
        more
    }

    /// A process with this id has exited. Links to a later one with the same id go on.
    fn bury(&mut self, pid: u32) {
        let is_dead = |link: &Link| {
            link.channel.tether.as_ref().is_some_and(|tether| tether.pid() == pid && tether.is_cut())
        };
        let dead: Vec<_> =
            self.table.iter().filter(|(_, link)| is_dead(link)).map(|(id, _)| EpId(id)).collect();
        dead.into_iter().for_each(|ep| _ = self.with(ep, Link::lose));
    }

    /// Makes hot the rings that peers have rung for.
    pub(super) fn answer_doorbell(&mut self) {
        if let Some(page) = self.doorbell.as_ref().filter(|page| page.is_rung()) {
            page.take().for_each(|bit| self.inbox.heat_every(bit, doorbell::BITS));
        }
    }

    /// Lets idle rings go cold. Call it every so many rounds.
    pub(super) fn tick(&mut self) {
        self.inbox.sweep();
        if self.table.len() > FEW {
            self.inbox.tick(|ep| {
                if self.doorbell.is_none() {
                    self.doorbell = Doorbell::new(self.lobby.address.habits.sleeps()).ok();
                }
                if let Some(page) = &self.doorbell {
                    self.table[ep.0].send_doorbell(page);
                }
            });
        }
    }

    /// Tells the next peer in turn where this thread runs, and answers whether any peer that has spoken since the last
    /// call competes with it. `None` if none has spoken.
    pub(super) fn compare_seats(&mut self) -> Option<bool> {
        let ours = Seat::current(self.address().pid.get());
        self.told = if self.told + 1 < self.table.positions() { self.told + 1 } else { 0 };
        if let Some(producer) = self.table.id_at(self.told).map(|id| &self.table[id].channel.producer)
            // The pages of an unused ring stay untouched.
            && producer.position() > 0
        {
            producer.memory.seat().set(ours);
        }
        self.inbox.speakers().map(|theirs| ours.competes_with(theirs)).reduce(|any, this| any || this)
    }

    /// Does a round's worth of cold work.
    pub(super) fn advance(&mut self) {
        if self.lobby.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            self.admit();
        }
        let copied = self.hub.counters.copied_bytes;
        self.busy.retain(|ep| {
            let Some(link) = self.table.get_mut(ep.0) else { return false };
            link.advance(&mut self.hub, &mut self.inbox);
            link.listed = link.is_busy();
            link.listed
        });
        // Helping pays only when this core has nothing of its own to copy, or to hand to its owner.
        if self.hub.counters.copied_bytes == copied && self.hub.notices.is_empty() {
            self.help();
        }
        self.pending = !self.busy.is_empty() || self.lobby.deadline().is_some();
    }

    /// Copies one chunk for one peer, taking them in turn.
    fn help(&mut self) {
        if let Some(place) = self.busy.iter().position(|ep| self.table[ep.0].invited) {
            let link = &mut self.table[self.busy[place].0];
            link.invited = link.channel.help(&mut self.hub.counters);
            self.busy.rotate_left(place + 1);
        }
    }

    /// Deals with what made the inbox answer `Tend`.
    #[cold]
    #[inline(never)]
    pub(super) fn tend(&mut self) {
        let Some((ep, errand)) = self.inbox.tend() else { return };
        self.with(ep, |link, _, inbox| match errand {
            Errand::WakeProducer => _ = link.channel.notify(Note::Wake),
            Errand::Marker => {
                link.channel.segment.theirs().job.accept_invitation();
                link.invited = link.is_open() == Ok(true);
            }
            Errand::Damaged => link.condemn(inbox),
        });
    }

    /// Asks peers to write to their sockets when there is more to do, and answers whether to sleep.
    pub(super) fn arm(&self) -> bool {
        self.hub.notices.is_empty()
            && self.inbox.is_idle()
            && self.busy.iter().all(|ep| self.table.get(ep.0).is_none_or(Link::arm))
            && self.doorbell.as_ref().is_none_or(Doorbell::arm)
            && self.inbox.arm()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.busy.iter().filter_map(|ep| self.table.get(ep.0)?.deadline()).chain(self.lobby.deadline()).min()
    }
}

/// Makes room for `count` more links in all that grows with them.
fn reserve(table: &mut Slots<Link>, busy: &mut Vec<EpId>, hub: &mut Hub, count: usize) -> Result<()> {
    let has_room = table.try_reserve(count)
        && busy.try_reserve((table.len() + count).saturating_sub(busy.len())).is_ok()
        && hub.notices.try_reserve(count).is_ok();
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
        self.lobby.shut();
        while self.admit() {}
        let all: Vec<_> = self.table.iter().map(|(id, _)| EpId(id)).collect();
        all.into_iter().for_each(|ep| _ = self.with(ep, Link::close));
        loop {
            self.advance();
            if self.busy.is_empty() {
                return;
            }
            thread::sleep(Duration::from_micros(50));
            self.listen();
        }
    }
}
