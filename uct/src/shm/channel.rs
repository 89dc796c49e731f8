//! One connection's ways of reaching its peer: the peer's queue, a ring that the peer has lent, and its private memory.
//!
//! No byte of the peer's is written once it has finished its own close, and no bytes count as read
//! unless the peer was open and alive after the last of them.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use ucs::Status;
use ucs::mem::Span;
use ucs::sys::cma::{self, Fault};

use super::Settings;
use super::inbox::Inbox;

use super::peers::Peer;
use super::queue::{self, Claim, Label};
use super::ring::{Memory, Producer, Word};
use super::ring_memory::{Ring, RingMemory};
use super::shared::{Counters, Shared};
use super::tactics::{BULK, SHORT_LAP, Tactic, Tactics};
use super::words::{Loan, Words};
use crate::Direction;
use crate::EpId;

/// How many bytes of its peer's queue one connection may fill.
const QUOTA: u32 = 256 << 10;
/// With more peers than this a host is full of processes, and memory counts for more than long laps.
const MANY_PEERS: usize = 16;
/// A shorter transfer would be over before a sleeping peer had woken to help.
const WORTH_WAKING: usize = 4 << 20;

/// The kinds of record in a queue.
pub(super) mod kind {
    /// A [`Hello`](crate::shm::address::Hello).
    pub(in crate::shm) const HELLO: u8 = 0;
    pub(in crate::shm) const MESSAGE: u8 = 1;
    /// The sender goes on in the ring that it was offered.
    pub(in crate::shm) const MOVED: u8 = 2;
}

/// What has been learned about one way of cross-memory attach.
#[derive(Clone, Copy, PartialEq)]
enum Probe {
    Untried,
    Works,
    Refused,
}

pub(super) struct Channel {
    /// Without a ring it stays stalled, and its memory is never used.
    pub(super) producer: Producer<Ring>,
    ring: Option<Box<RingMemory>>,
    pub(super) words: Arc<Words>,
    /// `None` once it is in the middle of no copy, and never will be.
    pub(super) peer: Option<Arc<Peer>>,
    /// What this side's records name the connection by.
    key: u64,
    /// How many bytes of messages it has put in the queue. It wraps around.
    queued: u32,
    pub(super) tactics: Tactics,
    /// The low bits of the incoming ring's position at the last send of several lines.
    pub(super) consumed_at_last_send: u16,
    /// The endpoint whose incoming ring that is, if not this one.
    pub(super) replies_on: Option<EpId>,
    probes: [Probe; 2],
}

fn no_producer() -> Producer<Ring> {
    // SAFETY: a new producer is stalled, and the channel refreshes only one that has a ring.
    Producer::new(unsafe { Ring::none() }, *RingMemory::SIZES.start(), false)
}

impl Channel {
    pub(super) fn new(words: Words, peer: Option<Arc<Peer>>, key: u64, settings: Settings) -> Self {
        let may_attach =
            settings.cma && peer.as_ref().is_some_and(|peer| peer.flags.cma() && peer.pid.is_some());
        Self {
            producer: no_producer(),
            ring: None,
            words: Arc::new(words),
            peer,
            key,
            queued: 0,
            tactics: Tactics::new(settings.bypass_cache),
            consumed_at_last_send: 0,
            replies_on: None,
            probes: [if may_attach { Probe::Untried } else { Probe::Refused }; 2],
        }
    }

    /// Has the peer look at the connection's words.
    pub(super) fn ring_doorbell(&self) {
        self.peer.iter().for_each(|peer| peer.ring_for(&self.words));
    }

    /// Wakes the peer, if it waits for what this side has just stored.
    pub(super) fn wake_waiter(&self) {
        if self.words.theirs().take_waiter() {
            self.peer.iter().for_each(|peer| peer.ring());
        }
    }

    /// Asks to be woken by the peer's next step. Look again for what it would bring before sleeping.
    pub(super) fn expect_wake(&self) {
        self.words.ours().expect_wake();
        if self.has_ring() {
            self.producer.expect_wake();
        }
    }

    /// Whether a message of `len` bytes would be likely to find room now.
    pub(super) fn has_room(&self, len: usize) -> bool {
        if self.has_ring() {
            return self.producer.has_room(len);
        }
        self.is_within_quota(len) && self.peer.as_ref().is_some_and(|peer| peer.has_room(len))
    }

    /// Whether nobody would tell this side of room for such a message.
    pub(super) fn waits_for_block(&self, len: usize) -> bool {
        !self.has_ring() && self.is_within_quota(len)
    }
}

/// The queue.
impl Channel {
    fn is_within_quota(&self, len: usize) -> bool {
        // Relaxed: it guards no memory.
        let unread = self.queued.wrapping_sub(self.words.their_work().consumed.load(Ordering::Relaxed));
        unread <= QUOTA - queue::record_len(len) as u32
    }

    /// Takes room for a message of `len` bytes.
    pub(super) fn claim(&self, len: usize) -> Option<Claim> {
        self.peer.as_ref().filter(|_| self.is_within_quota(len))?.claim(len, false)
    }

    /// The bytes that have been claimed for a payload.
    pub(super) fn payload(&self, claim: Claim, len: usize) -> Span {
        self.peer.as_ref().map_or(Span::EMPTY, |peer| peer.inbox.payload(claim.offset::<Inbox>(), len))
    }

    /// Publishes a record of this kind and length, or with `None` gives its room back.
    pub(super) fn settle(&mut self, claim: Claim, record: Option<(u8, usize)>) {
        let peer = self.peer.as_ref().expect("a channel keeps its peer while it has a claim");
        match record {
            Some((kind, len)) => {
                claim.publish(&*peer.inbox, Label { key: self.key, kind, len });
                let counted = if kind == kind::MESSAGE { queue::record_len(len) } else { 0 };
                self.queued = self.queued.wrapping_add(counted as u32);
            }
            None => claim.release(&*peer.inbox),
        }
        peer.ring();
    }

    /// Sends the connection's first record, and says whether there was room.
    pub(super) fn send_hello(&mut self, hello: &[u8]) -> bool {
        let Some(claim) = self.peer.as_ref().and_then(|peer| peer.claim(hello.len(), true)) else {
            return false;
        };
        // SAFETY: so many bytes have been claimed, and nobody else touches them before they are published.
        unsafe { self.payload(claim, hello.len()).as_mut_slice() }.copy_from_slice(hello);
        self.words.announce();
        self.settle(claim, Some((kind::HELLO, hello.len())));
        true
    }

    /// Notes that a message of `len` bytes has been taken from this side's queue.
    pub(super) fn consume(&self, len: usize) {
        let consumed = &self.words.our_work().consumed;
        consumed.store(
            consumed.load(Ordering::Relaxed).wrapping_add(queue::record_len(len) as u32),
            Ordering::Relaxed,
        );
        self.wake_waiter();
    }
}

/// The ring.
impl Channel {
    pub(super) fn has_ring(&self) -> bool {
        self.ring.is_some()
    }

    /// Moves to a ring, if the peer has offered one and its queue has room to say so.
    pub(super) fn take_offer(&mut self) {
        let (offer @ Loan::Offered(number), Some(peer)) = (self.words.ours().loan(), &self.peer) else {
            return;
        };
        if !peer.has_room(0) {
            return;
        }
        let memory = match peer.inbox.ring(number) {
            Ok(memory) => Box::new(memory),
            Err(error) => {
                ucs::debug!("messages stay on a peer's queue: {error}");
                self.words.ours().change_loan(offer, Loan::Declined);
                return self.ring_doorbell();
            }
        };
        let (Some(claim), sleeps) = (peer.claim(0, false), peer.flags.sleeps()) else { return };
        let is_taken = self.words.ours().change_loan(offer, Loan::Taken);
        self.settle(claim, is_taken.then_some((kind::MOVED, 0)));
        if is_taken {
            // SAFETY: the producer is replaced before the memory is dropped.
            self.producer = Producer::new(unsafe { memory.ring() }, memory.size(), sleeps);
            self.ring = Some(memory);
        }
    }

    /// Goes back to the queue, and says whether it had a ring. The caller rings the doorbell if so.
    pub(super) fn return_ring(&mut self, shared: &mut Shared) -> bool {
        self.producer = no_producer();
        shared.grants += u8::from(self.tactics.is_granted);
        self.tactics = Tactics::new(shared.settings.bypass_cache);
        let returns = |old| self.words.ours().change_loan(old, Loan::Returned);
        self.ring.take().is_some() && (returns(Loan::Taken) || returns(Loan::Recalled))
    }

    /// Learns how much room its ring has now, if it has one, and how best to use that. The peer's has been read up to `heard`.
    pub(super) fn refresh(&mut self, heard: u64, shared: &mut Shared) {
        let Self { producer, tactics, ring: Some(memory), .. } = self else { return };
        let (was_granted, none) = (tactics.is_granted, &mut 0);
        let grants = if shared.peers.len() > MANY_PEERS { none } else { &mut shared.grants };
        tactics.review(
            (producer.position(), heard),
            || producer.memory.load(Word::Beacon, Ordering::Relaxed),
            grants,
        );
        if tactics.is_granted && !was_granted {
            memory.populate();
        }
        let (told, current) = (producer.memory.tactic(), tactics.current as u64);
        if told.load(Ordering::Relaxed) != current {
            told.store(current, Ordering::Relaxed);
        }
        producer.set_lap(if tactics.current == Tactic::LongLaps { usize::MAX } else { SHORT_LAP });
        producer.set_packing(tactics.is_one_way);
        producer.refresh();
    }

    /// As [`Producer::publish`], and sees that the peer notices.
    #[inline(always)]
    pub(super) fn publish(&mut self, len: usize, gap: usize) {
        if len > BULK {
            self.tactics.has_bulk = true;
        }
        if self.producer.publish(len, gap) {
            self.wake_reader();
        }
    }

    /// Wakes the ring's reader. With C's convention it cannot unwind, so callers need no frame for it.
    #[cold]
    #[inline(never)]
    extern "C" fn wake_reader(&mut self) {
        if self.producer.take_bell() {
            self.peer.iter().for_each(|peer| peer.ring());
        }
    }
}

/// Cross-memory attach.
impl Channel {
    /// Asks the peer to help with the job of `len` bytes that has just been opened.
    pub(super) fn invite(&mut self, len: usize) {
        let job = &self.words.our_work().job;
        if !self.has_ring() {
            let is_asleep = self.peer.as_ref().is_some_and(|peer| queue::is_asleep(&*peer.inbox));
            if (len >= WORTH_WAKING || !is_asleep) && job.invite() {
                self.ring_doorbell();
            }
        } else if (len >= WORTH_WAKING || !self.producer.is_bell_set())
            && self.producer.has_room(0)
            && job.invite()
            && self.producer.publish_marker()
        {
            self.wake_reader();
        }
    }

    /// Copies a chunk of the peer's job, and answers whether it did. A chunk that fails is handed back,
    /// for the peer to copy or to find the fault itself.
    pub(super) fn help(&mut self, counters: &mut Counters) -> bool {
        let open = self.words.their_work().job.claims().is_open();
        let Some(pid) = (open && self.probes != [Probe::Refused; 2]).then(|| self.live_pid()).flatten()
        else {
            return false;
        };
        let Some(held) = self.words.their_work().job.claim_back() else { return false };
        // SAFETY: we offered our bytes to the peer, and it keeps its own until the chunk is settled.
        let copied = unsafe { self.attach(pid, held.transfer.way, [held.transfer.pair()]) }.is_ok();
        counters.helped_bytes += if copied { held.transfer.len as u64 } else { 0 };
        self.words.their_work().job.settle(held, copied);
        self.wake_waiter();
        copied
    }

    pub(super) fn is_refused(&self, way: Direction) -> bool {
        self.probes[way as usize] == Probe::Refused
    }

    /// Makes a transfer of this side's own, between each span and its address in the peer.
    ///
    /// # Safety
    /// As for [`Ep::put`](crate::Ep::put) or [`Ep::get`](crate::Ep::get).
    pub(super) unsafe fn copy(
        &mut self,
        way: Direction,
        pairs: impl IntoIterator<Item = (Span, u64)>,
        counters: &mut Counters,
    ) -> Result<(), Status> {
        let (gone, mut len) = (Status::ConnectionReset, 0);
        let pairs = pairs.into_iter().inspect(|(span, _)| len += span.len() as u64);
        let outcome = match way {
            Direction::Get => {
                let pid = self.peer.as_ref().and_then(|peer| peer.pid).ok_or(gone)?;
                // SAFETY: the caller keeps the local bytes writable. Reading a process that has taken over the id
                // does no harm.
                let outcome = unsafe { self.attach(pid, way, pairs) };
                // Pairs with the fence in `Words::shut_out`: bytes changed after a close show the close.
                fence(Ordering::SeqCst);
                self.live_pid().map_or(Err(gone), |_| outcome)
            }
            Direction::Put => {
                self.words.our_work().set_putting(true);
                // SAFETY: the peer has offered the remote bytes, and if it closes from now on it waits for us.
                let outcome =
                    self.live_pid().map_or(Err(gone), |pid| unsafe { self.attach(pid, way, pairs) });
                self.words.our_work().set_putting(false);
                self.wake_waiter();
                outcome
            }
        };
        outcome.inspect(|()| counters.copied_bytes += len)
    }

    /// The peer's process id, unless it has closed or died.
    fn live_pid(&self) -> Option<u32> {
        self.peer.as_ref().filter(|peer| !self.words.theirs().is_closed() && peer.is_alive())?.pid
    }

    /// # Safety
    /// The bytes that the copy writes may be written.
    unsafe fn attach(
        &mut self,
        pid: u32,
        way: Direction,
        pairs: impl IntoIterator<Item = (Span, u64)>,
    ) -> Result<(), Status> {
        let probe = &mut self.probes[way as usize];
        let outcome = match way {
            _ if *probe == Probe::Refused => return Err(Status::Unsupported),
            // SAFETY: a get writes the local bytes, which the caller says may be written.
            Direction::Get => unsafe { cma::read(pid, pairs) },
            // SAFETY: a put writes the remote bytes, which the caller says may be written.
            Direction::Put => unsafe { cma::write(pid, pairs) },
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
                ucs::debug!("cannot attach to process {pid} ({fault}), so data goes through shared memory");
                *probe = Probe::Refused;
                Err(Status::Unsupported)
            }
        }
    }
}
