//! One connection's ways of reaching its peer: the outgoing ring, the bells, and the peer's private memory.
//!
//! No byte of the peer's is written once it has finished its own close, and no bytes count as read
//! unless the peer was open and alive after the last of them.
#![allow(unsafe_code)]

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ucs::Status;
use ucs::mem::Span;
use ucs::sys::cma::{self, Fault};

use super::Settings;
use super::address::PeerFlags;
use super::doorbell::DoorbellBit;
use super::job::{Transfer, Way};
use super::ring::{Bell, Consumer, Memory, Producer, Word};
use super::segment::{Ring, Segment};
use super::shared::{Counters, Doorbells, Peer};
use super::socket::Note;
use super::tactics::{BULK, SHORT_LAP, Tactic, Tactics};
use crate::EpId;

/// A shorter transfer would be over before a sleeping peer had woken to help.
const WORTH_WAKING: usize = 4 << 20;

/// What has been learned about one way of cross-memory attach.
#[derive(Clone, Copy, PartialEq)]
enum Probe {
    Untried,
    Works,
    Refused,
}

pub(super) struct Channel {
    pub(super) producer: Producer<Ring>,
    pub(super) segment: Arc<Segment>,
    /// `None` while connecting, and once the peer has closed or died.
    pub(super) peer: Option<Peer>,
    pub(super) doorbell_bit: Option<Box<DoorbellBit>>,
    pub(super) doorbells: Doorbells,
    pub(super) tactics: Tactics,
    /// The low bits of the incoming ring's position at the last send of several lines.
    pub(super) consumed_at_last_send: u32,
    /// The endpoint whose incoming ring that is, if not this one.
    pub(super) replies_on: Option<EpId>,
    flags: PeerFlags,
    probes: [Probe; 2],
}

impl Channel {
    /// A channel to a peer with `flags`, from an interface with `settings`.
    pub(super) fn new(segment: Segment, flags: PeerFlags, settings: Settings) -> Self {
        // SAFETY: the producer is kept beside the segment.
        let producer = Producer::new(unsafe { segment.outgoing() }, segment.ring_size(), flags.sleeps());
        let probe = if settings.cma && flags.cma() { Probe::Untried } else { Probe::Refused };
        Self {
            producer,
            segment: Arc::new(segment),
            peer: None,
            doorbell_bit: None,
            doorbells: Doorbells::default(),
            tactics: Tactics::new(settings.bypass_cache),
            consumed_at_last_send: 0,
            replies_on: None,
            flags,
            probes: [probe; 2],
        }
    }

    /// The reader of the incoming ring, from its start.
    ///
    /// # Safety
    /// It is not used once the channel has been dropped.
    pub(super) unsafe fn consumer(&self) -> Consumer<Ring> {
        // SAFETY: the caller does not use the consumer after the channel, which keeps the segment mapped.
        Consumer::new(unsafe { self.segment.incoming() }, self.segment.ring_size(), self.flags.sleeps())
    }

    /// Learns how much room the ring has now, and how best to use it. Long laps take one of `grants`.
    pub(super) fn refresh(&mut self, grants: &mut u8) {
        let Self { producer, tactics, segment, .. } = self;
        let was_granted = tactics.is_granted;
        tactics.review(producer.position(), || producer.memory.load(Word::Beacon, Ordering::Relaxed), grants);
        if tactics.is_granted && !was_granted {
            segment.populate();
        }
        let (told, current) = (producer.memory.tactic(), tactics.current as u64);
        if told.load(Ordering::Relaxed) != current {
            told.store(current, Ordering::Relaxed);
        }
        producer.set_lap(if tactics.current == Tactic::LongLaps { usize::MAX } else { SHORT_LAP });
        producer.refresh();
    }

    /// As [`Producer::publish`], and sees that the peer notices.
    #[inline(always)]
    pub(super) fn publish(&mut self, len: usize, gap: usize) {
        if len > BULK {
            self.tactics.has_bulk = true;
        }
        if self.producer.publish(len, gap) {
            self.ring();
        }
    }

    /// Tells the peer to look at the ring. With C's convention it cannot unwind, so callers need no frame for it.
    #[cold]
    #[inline(never)]
    extern "C" fn ring(&mut self) {
        let needs_socket = match (self.producer.take_bell(), &self.doorbell_bit) {
            (Bell::Hot, _) => false,
            (Bell::Cold, Some(doorbell_bit)) => {
                self.doorbells.page += 1;
                doorbell_bit.ring()
            }
            _ => true,
        };
        if needs_socket && !self.notify(Note::Record) {
            self.producer.return_bell();
        }
    }

    pub(super) fn notify(&mut self, note: Note) -> bool {
        self.doorbells.socket += 1;
        self.peer.as_ref().is_some_and(|peer| peer.socket.notify(note).is_ok())
    }

    /// Asks the peer to help with the job of `len` bytes that has just been opened.
    pub(super) fn invite(&mut self, len: usize) {
        if (len >= WORTH_WAKING || self.producer.bell() != Bell::Asleep)
            && self.producer.has_room(0)
            && self.segment.ours().job.invite()
            && self.producer.publish_marker()
        {
            self.ring();
        }
    }

    /// Copies a chunk of the peer's job, and answers whether it did. A chunk that fails is handed back,
    /// for the peer to copy or to find the fault itself.
    pub(super) fn help(&mut self, counters: &mut Counters) -> bool {
        let open = self.segment.theirs().job.claims().is_open();
        let Some(pid) = (open && self.probes != [Probe::Refused; 2]).then(|| self.live_pid()).flatten()
        else {
            return false;
        };
        let Some(held) = self.segment.theirs().job.claim_back() else { return false };
        // SAFETY: we offered our bytes to the peer, and it keeps its own until the chunk is settled.
        let copied = unsafe { self.attach(pid, held.transfer) }.is_ok();
        counters.helped_bytes += if copied { held.transfer.len as u64 } else { 0 };
        self.segment.theirs().job.settle(held, copied);
        self.wake_waiter();
        copied
    }

    pub(super) fn is_refused(&self, way: Way) -> bool {
        self.probes[way as usize] == Probe::Refused
    }

    /// Makes a transfer of this side's own.
    ///
    /// # Safety
    /// As for [`Ep::put`](crate::Ep::put) or [`Ep::get`](crate::Ep::get).
    pub(super) unsafe fn copy(&mut self, transfer: Transfer, counters: &mut Counters) -> Result<(), Status> {
        let gone = Status::ConnectionReset;
        let outcome = match transfer.way {
            Way::Get => {
                let pid = self.peer.as_ref().ok_or(gone)?.pid();
                // SAFETY: the caller keeps the local bytes writable. Reading a process that has taken over the id
                // does no harm.
                let outcome = unsafe { self.attach(pid, transfer) };
                // Pairs with the fence in `Segment::shut_out`: bytes changed after a close show the close.
                fence(Ordering::SeqCst);
                self.live_pid().map_or(Err(gone), |_| outcome)
            }
            Way::Put => {
                self.segment.ours().set_putting(true);
                // SAFETY: the peer has offered the remote bytes, and if it closes from now on it waits for us.
                let outcome = self.live_pid().map_or(Err(gone), |pid| unsafe { self.attach(pid, transfer) });
                self.segment.ours().set_putting(false);
                self.wake_waiter();
                outcome
            }
        };
        outcome.inspect(|()| counters.copied_bytes += transfer.len as u64)
    }

    /// The peer's process id, unless it has closed or died.
    fn live_pid(&self) -> Option<u32> {
        self.peer
            .as_ref()
            .filter(|peer| !self.segment.theirs().is_closed() && peer.owns_its_pid())
            .map(Peer::pid)
    }

    fn wake_waiter(&mut self) {
        if self.segment.take_waiter() {
            self.notify(Note::Wake);
        }
    }

    /// # Safety
    /// The bytes that `transfer` writes may be written.
    unsafe fn attach(&mut self, pid: u32, transfer: Transfer) -> Result<(), Status> {
        let local = Span::new(ptr::with_exposed_provenance_mut(transfer.local as usize), transfer.len);
        let probe = &mut self.probes[transfer.way as usize];
        let outcome = match transfer.way {
            _ if *probe == Probe::Refused => return Err(Status::Unsupported),
            // SAFETY: a get writes the local bytes, which the caller says may be written.
            Way::Get => unsafe { cma::read(pid, transfer.remote, local) },
            // SAFETY: a put writes the remote bytes, which the caller says may be written.
            Way::Put => unsafe { cma::write(pid, local, transfer.remote) },
        };
        match outcome {
            Ok(()) => {
                *probe = Probe::Works;
                Ok(())
            }
            Err(Fault::BadAddress) => Err(Status::InvalidAddress),
            Err(Fault::NoMemory) => Err(Status::NoMemory),
            // Where it never worked, the process may be living on without its main thread.
            Err(Fault::Gone) if *probe == Probe::Works => Err(Status::ConnectionReset),
            Err(fault) => {
                ucs::debug!("cannot attach to process {pid} ({fault}), so data goes through the ring");
                *probe = Probe::Refused;
                Err(Status::Unsupported)
            }
        }
    }
}
