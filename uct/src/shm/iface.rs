//! The interface: its rounds, and the events that they give.
//!
//! A round does its cold work, gives the notices that were queued by then, and reads the hot rings. So an
//! endpoint's `Accepted` comes before its messages. A round with no cold work only loads a few flags.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use ucs::Result;
use ucs::sys::background::Attention;
use ucs::sys::cma;

use super::doorbell::Doorbell;
use super::ep::ShmEp;
use super::links::Links;
use super::reader::Run;
use super::ring_set::Step;
use super::shared::Doorbells;
use super::tactics::LONG_RINGS;
use super::{DEVICE, Settings, job, ring};
use crate::common::{Notice, no_wakeup};
use crate::iface::check_greeting;
use crate::{
    Arm, Caps, Costs, Distance, EpId, Event, Features, Iface, IfaceParams, Messages, Peek, Transport,
};

const COSTS: Costs = Costs {
    latency: 340.0,
    overhead: 70.0,
    copy_bandwidth: 10.0,
    zcopy_overhead: 1500.0,
    zcopy_bandwidth: 12.0,
};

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
    Notices,
}

/// It [trusts its peers](super#trust) with any address.
pub(crate) struct ShmIface {
    phase: Phase,
    /// Rounds so far. Each time that it wraps is a tick.
    rounds: u8,
    interval: Interval,
    /// How many notices this round has still to give.
    due: usize,
    attention: Attention,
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
        let attention = Attention::new(&links.shared.poller)?;
        Ok(Self {
            phase: Phase::Between,
            rounds: 0,
            interval: Interval::Usual,
            due: 0,
            attention,
            links,
            caps,
        })
    }

    /// Counts a new round if it can go straight to the rings, and answers whether it can.
    #[inline(always)]
    fn starts_quietly(&mut self) -> bool {
        let quiet = !self.rounds & self.interval as u8 != 0
            && !self.links.pending
            && !self.attention.is_raised()
            && !self.links.doorbell.as_ref().is_some_and(Doorbell::is_rung);
        self.rounds += u8::from(quiet);
        quiet
    }

    fn is_at_interval(&self) -> bool {
        self.rounds & self.interval as u8 == 0
    }

    /// Goes on through the hot rings, or ends the round.
    #[inline(always)]
    fn next_run(&mut self) -> Option<Run<'_>> {
        loop {
            match self.links.rings.step() {
                // SAFETY: that step was the last call on the ring set.
                Step::Message(front) => return Some(unsafe { self.links.rings.run(front) }),
                Step::Tend => self.links.tend(),
                Step::End => {
                    self.phase = Phase::Between;
                    return None;
                }
            }
        }
    }

    /// Does the round's cold work if it has not been done, and answers whether a notice is due.
    #[cold]
    #[inline(never)]
    fn has_notice(&mut self) -> bool {
        if self.phase == Phase::Between {
            self.rounds = self.rounds.wrapping_add(1);
            if self.attention.is_raised() && self.links.poll_sockets() {
                self.attention.rearm();
            }
            self.links.answer_doorbell();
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
        }
        self.phase = if self.due > 0 { Phase::Notices } else { Phase::Rings };
        self.due > 0
    }

    #[cold]
    #[inline(never)]
    fn next_notice(&mut self) -> Event<'_> {
        self.due -= 1;
        let notice = match self.links.shared.notices.pop().expect("as many notices as were counted") {
            Notice::Ended(ep, _) => Notice::Ended(ep, self.links.remove(ep)),
            notice => notice,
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
        self.links.address().pack()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        self.links.address().reach(address).map(|_| Distance::Host)
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        check_greeting(greeting)?;
        let to = self.links.address().reach(address)?;
        self.links.connect(to, greeting)
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> ShmEp<'_> {
        ShmEp::new(&mut self.links, id)
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        if self.phase == Phase::Between && self.starts_quietly() {
            self.phase = Phase::Rings;
        } else if self.phase != Phase::Rings && self.has_notice() {
            return Some(self.next_notice());
        }
        self.next_run().map(Run::into_event)
    }

    #[inline(always)]
    fn peek(&mut self) -> Peek<impl Messages> {
        if self.phase != Phase::Rings {
            if self.phase == Phase::Notices || !self.starts_quietly() {
                return Peek::Unknown;
            }
            self.phase = Phase::Rings;
        }
        self.next_run().map_or(Peek::Idle, Peek::Messages)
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
        self.attention.raise();
    }

    fn spare_core(&mut self, is_spared: bool) {
        self.links.shared.helps = !is_spared;
    }

    fn arm(&mut self) -> Result<Arm> {
        if !self.links.may_arm {
            return Err(no_wakeup());
        }
        let notices = self.links.shared.notices.len();
        let armed = self.links.poll_sockets() && self.links.arm();
        // The next round looks at the sockets without waiting for the background thread to see them.
        self.attention.raise();
        if armed || self.links.shared.notices.len() > notices {
            // What woke the owner, or has just been accepted, must not wait behind the rest of an old round.
            self.phase = Phase::Between;
            self.links.rings.rewind();
        }
        Ok(if armed { Arm::Armed } else { Arm::Busy })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.links.shared.poller.as_fd())
    }

    fn deadline(&self) -> Option<Instant> {
        self.links.deadline()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let (counters, (heated, cooled)) = (self.links.shared.counters, self.links.rings.changes());
        let live = self.links.table.iter().map(|(_, link)| link.channel.doorbells);
        let doorbells = live.fold(counters.doorbells, Doorbells::plus);
        vec![
            ("socket_doorbells", doorbells.socket),
            ("page_doorbells", doorbells.page),
            ("copied_bytes", counters.copied_bytes),
            ("helped_bytes", counters.helped_bytes),
            ("long_rings", (LONG_RINGS - self.links.shared.grants).into()),
            ("strays", counters.strays),
            ("yields", counters.yields),
            ("rings_heated", heated),
            ("rings_cooled", cooled),
        ]
    }
}
