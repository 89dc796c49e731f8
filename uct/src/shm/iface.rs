//! The interface: its rounds, and the events that they give.
//!
//! A round does its cold work, gives the notices that were queued by then, reads the queues and then the rings.
//! A round with no cold work, and nothing in a queue, only loads a few words.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use ucs::Result;
use ucs::mem::Span;
use ucs::sys::cma;

use super::ep::ShmEp;
use super::links::Links;
use super::reader::Run;
use super::ring_set::Step;
use super::tactics::LONG_RINGS;
use super::{DEVICE, Settings, job, ring};
use crate::common::{Notice, no_wakeup};
use crate::iface::check_greeting;
use crate::{
    Arm, Caps, Costs, Distance, EpId, Event, Features, Iface, IfaceParams, Lull, Messages, Peek, Transport,
};

const COSTS: Costs = Costs {
    latency: 340.0,
    overhead: 70.0,
    copy_bandwidth: 10.0,
    zcopy_overhead: 1500.0,
    zcopy_bandwidth: 12.0,
};

/// The most events that the queues give in a round.
const QUEUE_BUDGET: usize = 256;

/// How often a round compares locations and may give way, as a mask of the count of rounds.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
enum Interval {
    /// At each tick.
    Usual = u8::MAX,
    /// A peer that has sent lately is on this core, and cannot go on until it is given the processor.
    SharedCore = 7,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Rings,
    Between,
    /// The notices, and then the queues.
    Events,
}

/// The clocks of an interface's inboxes, which are one and the same if it has only one.
struct Clocks {
    words: [NonNull<AtomicU64>; 2],
    /// Their sum for as long as neither has been rung. Others only ever add to it.
    quiet: u64,
}

// SAFETY: it points to atomic words in shared pages, which belong to no thread.
unsafe impl Send for Clocks {}

impl Clocks {
    fn of(links: &Links) -> Self {
        let inboxes = [0, links.shared.inboxes.len() - 1].map(|position| &links.shared.inboxes[position]);
        let quiet = inboxes[0].reader.seen().wrapping_add(inboxes[1].reader.seen());
        Self { words: inboxes.map(|own| own.inbox.clock().into()), quiet }
    }

    /// Relaxed loads will do, since a pass loads them again.
    #[inline(always)]
    fn words(&self) -> [&AtomicU64; 2] {
        // SAFETY: the interface keeps its inboxes.
        self.words.map(|word| unsafe { word.as_ref() })
    }

    #[inline(always)]
    fn are_quiet(&self) -> bool {
        self.words().map(|word| word.load(Relaxed)).into_iter().fold(0, u64::wrapping_add) == self.quiet
    }
}

/// It [trusts its peers](super#trust) with any address.
pub(crate) struct ShmIface {
    phase: Phase,
    /// Rounds so far. Each time that it wraps is a tick.
    rounds: u8,
    interval: Interval,
    /// How many notices this round has still to give.
    due: usize,
    /// How many more events the queues may give in this round.
    budget: usize,
    /// Whether the next round has to go through all that is in them.
    seeks_connections: bool,
    /// The event that [`has_event`](Self::has_event) has found in them.
    found: Option<Notice<Span>>,
    clocks: Clocks,
    may_arm: bool,
    links: Links,
    caps: Caps,
}

impl ShmIface {
    pub(super) fn new(settings: Settings, params: &IfaceParams) -> Result<Self> {
        if settings.cma && settings.allow_attach {
            if settings.allow_any_attach { cma::allow_anyone() } else { cma::allow_siblings() }
        }
        let (features, max_rma) = if settings.cma {
            (Features::RMA | Features::KERNEL_RMA, job::MAX_LEN)
        } else {
            (Features::empty(), 0)
        };
        let caps = Caps {
            transport: Transport::Shm,
            device: DEVICE.into(),
            features: features | Features::SHARED_MEMORY,
            max_send: ring::MAX_MESSAGE,
            max_zcopy: 0,
            max_rma,
            max_unregistered: max_rma,
            costs: COSTS,
        };
        let links = Links::new(settings, params)?;
        Ok(Self {
            phase: Phase::Between,
            rounds: 0,
            interval: Interval::Usual,
            due: 0,
            budget: 0,
            seeks_connections: false,
            found: None,
            clocks: Clocks::of(&links),
            may_arm: params.may_arm(),
            links,
            caps,
        })
    }

    /// Counts a new round if it can go straight to the rings, and answers whether it can.
    #[inline(always)]
    fn starts_quietly(&mut self) -> bool {
        let quiet = !self.rounds & self.interval as u8 != 0 && !self.links.pending && self.clocks.are_quiet();
        self.rounds += u8::from(quiet);
        quiet
    }

    fn is_at_interval(&self) -> bool {
        self.rounds & self.interval as u8 == 0
    }

    /// Goes on through the rings, or ends the round.
    #[inline(always)]
    fn next_run(&mut self) -> Option<Run<'_>> {
        loop {
            match self.links.rings.set.step() {
                // SAFETY: that step was the last call on the ring set.
                Step::Message(front) => return Some(unsafe { self.links.rings.set.run(front) }),
                Step::Tend => self.links.tend(),
                Step::End => {
                    self.phase = Phase::Between;
                    return None;
                }
            }
        }
    }

    /// Does the round's cold work if it has not been done, and answers whether a notice or a queue has an event.
    #[cold]
    #[inline(never)]
    fn has_event(&mut self) -> bool {
        if self.phase == Phase::Between {
            self.rounds = self.rounds.wrapping_add(1);
            self.links.answer_rings();
            self.clocks = Clocks::of(&self.links);
            if self.is_at_interval()
                && let Some(shares_core) = self.links.compare_locations()
            {
                self.interval = if shares_core && self.links.shared.settings.yields {
                    Interval::SharedCore
                } else {
                    Interval::Usual
                };
            }
            if self.rounds == 0 {
                self.links.tick();
            }
            if self.links.pending {
                self.links.advance();
            }
            self.due = self.links.shared.notices.len();
            self.budget = if std::mem::take(&mut self.seeks_connections) { usize::MAX } else { QUEUE_BUDGET };
        }
        if self.due == 0 {
            self.found = if self.budget > 0 { self.links.receive() } else { None };
            // A pass that is left off has to go on, though nobody rings again.
            self.links.pending |= self.budget == 0;
            self.budget = self.budget.saturating_sub(1);
        }
        self.phase = if self.due > 0 || self.found.is_some() { Phase::Events } else { Phase::Rings };
        self.phase == Phase::Events
    }

    #[cold]
    #[inline(never)]
    fn next_event(&mut self) -> Event<'_> {
        let notice = match self.found.take() {
            Some(Notice::Message(ep, bytes)) => {
                // SAFETY: the record is published, and only a later poll gives it back.
                return Event::Message { ep, data: unsafe { bytes.as_slice() }, rest: 0 };
            }
            Some(Notice::Accepted(ep, greeting)) => Notice::Accepted(ep, greeting),
            _ => {
                self.due -= 1;
                match self.links.shared.notices.pop().expect("as many notices as were counted") {
                    Notice::Ended(ep, _) => Notice::Ended(ep, self.links.remove(ep)),
                    notice => notice,
                }
            }
        };
        self.links.shared.notices.lend(notice)
    }
}

impl Iface for ShmIface {
    type Ep<'a> = ShmEp<'a>;

    #[inline]
    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.links.shared.address.pack()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        self.links.shared.reach(address).map(|_| Distance::Host)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        check_greeting(greeting)?;
        self.links.connect(address, greeting)
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> ShmEp<'_> {
        ShmEp::new(&mut self.links, id)
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.phase == Phase::Between && self.starts_quietly() {
            self.phase = Phase::Rings;
        } else if self.phase != Phase::Rings && self.has_event() {
            return Some(self.next_event());
        }
        self.next_run().map(Run::into_event)
    }

    #[inline(always)]
    fn peek(&mut self) -> Peek<impl Messages> {
        if self.phase != Phase::Rings {
            if self.phase == Phase::Events || !self.starts_quietly() {
                return Peek::Unknown;
            }
            self.phase = Phase::Rings;
        }
        self.next_run().map_or(Peek::Idle, Peek::Messages)
    }

    fn sense(&mut self) -> Option<bool> {
        // Cold work takes a poll, and a peer on this core cannot answer meanwhile.
        if self.links.pending || self.interval == Interval::SharedCore {
            return None;
        }
        match self.peek() {
            Peek::Idle => return Some(false),
            Peek::Messages(_) => return Some(true),
            Peek::Unknown => {}
        }
        Some(self.phase == Phase::Events || !self.clocks.are_quiet() || !self.links.rings.set.is_idle())
    }

    fn lull(&mut self, lull: &mut Lull) -> bool {
        // The polls of a lull count as rounds, and stop short of the next one that has cold work.
        let last = self.rounds | self.interval as u8;
        self.rounds = self.rounds.saturating_add(lull.skipped()).min(last);
        lull.limit(last - self.rounds);
        let clocks = self.clocks.words().map(|word| (word, word.load(Relaxed)));
        self.phase == Phase::Between
            && !self.links.pending
            && clocks[0].1.wrapping_add(clocks[1].1) == self.clocks.quiet
            && (clocks.into_iter().take(self.links.shared.inboxes.len()))
                .all(|(word, time)| lull.watch(word, time))
            && self.links.rings.set.lull(lull)
    }

    #[inline]
    fn give_way(&mut self) -> bool {
        let is_due = self.interval == Interval::SharedCore && self.is_at_interval();
        if is_due {
            self.links.shared.counters.yields += 1;
            std::thread::yield_now();
        }
        is_due
    }

    fn peer(&self, id: EpId) -> Option<String> {
        self.links.table.get(id.0)?.peer_name()
    }

    fn look_for_connections(&mut self) {
        self.seeks_connections = true;
    }

    fn spare_core(&mut self, is_spared: bool) {
        self.links.shared.helps = !is_spared;
    }

    fn arm(&mut self) -> Result<Arm> {
        if !self.may_arm {
            return Err(no_wakeup());
        }
        self.links.shared.wakeup.clear()?;
        let armed = self.links.arm();
        self.clocks = Clocks::of(&self.links);
        if armed {
            // What wakes the owner must not wait behind the rest of an old round.
            self.phase = Phase::Between;
            self.links.rings.set.rewind();
        }
        Ok(if armed { Arm::Armed } else { Arm::Busy })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.links.shared.wakeup.as_fd())
    }

    fn deadline(&self) -> Option<Instant> {
        self.links.deadline()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Links { shared, rings, .. } = &self.links;
        vec![
            ("queued_messages", shared.counters.queued),
            ("rings_lent", rings.len() as u64 + rings.returns),
            ("rings_returned", rings.returns),
            ("long_rings", (LONG_RINGS - shared.grants).into()),
            ("wakeups", shared.wakeup.sent.load(Relaxed)),
            ("copied_bytes", shared.counters.copied_bytes),
            ("helped_bytes", shared.counters.helped_bytes),
            ("yields", shared.counters.yields),
        ]
    }
}
