//! A long transfer that two processes copy between them, from opposite ends.
//!
//! The initiator claims chunks from the front and the helper from the back, through one atomic word, so each
//! byte has one side to copy it. The initiator ends a job only while the helper holds no chunk; so whatever the helper
//! reads after claiming belongs to the job that it claimed from.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use ucs::mem::Span;

use crate::Direction;

/// Claims count in this many bytes.
const UNIT: usize = 4096;
/// The longest job.
pub(super) const MAX_LEN: usize = 1 << 35;
/// The longest chunk: long enough to hide a system call, and short enough to keep a poll short.
pub(super) const MAX_CHUNK: usize = 1 << 20;

const _: () = assert!(MAX_LEN / UNIT <= Claims::EDGE_MASK && MAX_CHUNK / UNIT <= Claims::CHUNK_MASK);

/// A copy between this process and its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Transfer {
    pub(super) way: Direction,
    pub(super) local: u64,
    pub(super) remote: u64,
    pub(super) len: usize,
}

impl Transfer {
    /// Its bytes here, and their address in the peer.
    pub(super) fn pair(self) -> (Span, u64) {
        (Span::new(std::ptr::with_exposed_provenance_mut(self.local as usize), self.len), self.remote)
    }

    /// The part of it that lies in `units`.
    fn part(self, units: Range<usize>) -> Self {
        let (start, end) = (self.len.min(units.start * UNIT), self.len.min(units.end * UNIT));
        let shifted = |address: u64| address.saturating_add(start as u64);
        Self { local: shifted(self.local), remote: shifted(self.remote), len: end - start, ..self }
    }
}

/// The contents of the word that claims go through.
#[derive(Clone, Copy, Debug)]
pub(super) struct Claims {
    /// The units from `front` up to `back` are unclaimed.
    front: usize,
    back: usize,
    /// The most units in one claim; 0 once the job has been cancelled.
    chunk: usize,
    /// Whether the helper holds a chunk.
    pub(super) helped: bool,
}

impl Claims {
    const EDGE_MASK: usize = (1 << 24) - 1;
    const CHUNK_MASK: usize = (1 << 15) - 1;
    const BACK_SHIFT: u32 = 24;
    const CHUNK_SHIFT: u32 = 48;
    const HELPED: u64 = 1 << 63;

    fn unpack(word: u64) -> Self {
        Self {
            front: word as usize & Self::EDGE_MASK,
            back: (word >> Self::BACK_SHIFT) as usize & Self::EDGE_MASK,
            chunk: (word >> Self::CHUNK_SHIFT) as usize & Self::CHUNK_MASK,
            helped: word & Self::HELPED != 0,
        }
    }

    fn pack(self) -> u64 {
        let counts = self.front | self.back << Self::BACK_SHIFT | self.chunk << Self::CHUNK_SHIFT;
        counts as u64 | if self.helped { Self::HELPED } else { 0 }
    }

    /// How many units the next claim would take.
    fn next(self) -> usize {
        self.back.saturating_sub(self.front).min(self.chunk)
    }

    /// Whether there is a chunk to claim.
    pub(super) fn is_open(self) -> bool {
        self.next() > 0
    }
}

/// The initiator's part of a job that each side can copy in one chunk, in 64ths.
///
/// Reading and writing another process differ in speed, and the helper starts later, so the share moves
/// a step at a time until both finish together. Each core then copies much the same bytes each time.
#[derive(Clone, Copy, Debug)]
pub(super) struct Share(u8);

impl Share {
    const WHOLE: usize = 64;
    pub(super) const HALF: Self = Self(32);

    /// Learns from how the job stood when the initiator had finished its share.
    pub(super) fn adjust(&mut self, claims: Claims) {
        if !claims.is_open() {
            self.0 = if claims.helped { self.0 + 1 } else { self.0 - 1 }.clamp(20, 44);
        }
    }
}

#[repr(C)]
struct Words {
    claims: AtomicU64,
    /// Not 0 while an invitation is on its way, so that a peer that never polls gets only one.
    invited: AtomicU64,
    way: AtomicU64,
    initiator_address: AtomicU64,
    helper_address: AtomicU64,
    len: AtomicU64,
}

/// One side's job, in shared memory.
#[repr(transparent)]
pub(super) struct Job(Words);

/// What the initiator does.
impl Job {
    /// Starts `transfer`, and returns the first chunk, which is claimed. The last job must have ended.
    pub(super) fn open(&self, transfer: Transfer, share: Share) -> Transfer {
        let (units, most) = (transfer.len.div_ceil(UNIT), MAX_CHUNK / UNIT);
        let (first, chunk) = match units.div_ceil(2 * most) {
            ..=1 => ((units * usize::from(share.0)).div_ceil(Share::WHOLE), units),
            // An even number of equal chunks lets equally fast sides finish together.
            pairs => (units.div_ceil(2 * pairs), units.div_ceil(2 * pairs)),
        };
        self.0.way.store(transfer.way as u64, Relaxed);
        self.0.initiator_address.store(transfer.local, Relaxed);
        self.0.helper_address.store(transfer.remote, Relaxed);
        self.0.len.store(transfer.len as u64, Relaxed);
        // SeqCst: publishes the above to `claim_back`, and pairs with `accept_invitation`.
        self.0.claims.store(Claims { front: first, back: units, chunk, helped: false }.pack(), SeqCst);
        transfer.part(0..first)
    }

    /// Whether an invitation must be sent. If not, the helper has yet to act on an earlier one.
    pub(super) fn invite(&self) -> bool {
        self.0.invited.swap(1, SeqCst) == 0
    }

    /// Claims the next chunk of `transfer`, which is the one that was opened.
    pub(super) fn claim_front(&self, transfer: Transfer) -> Option<Transfer> {
        let before = self.update(|claims| Claims { front: claims.front + claims.next(), ..claims })?;
        Some(transfer.part(before.front..before.front + before.next()))
    }

    /// Allows no more claims.
    pub(super) fn cancel(&self) {
        self.0.claims.fetch_and(!((Claims::CHUNK_MASK as u64) << Claims::CHUNK_SHIFT), SeqCst);
    }

    /// How the job stands.
    pub(super) fn claims(&self) -> Claims {
        // Acquire: pairs with the Release in `settle`, after which the helper's bytes are in place.
        Claims::unpack(self.0.claims.load(Acquire))
    }

    /// Applies `claim` if there is a chunk to claim, and returns what it was applied to.
    fn update(&self, claim: impl Fn(Claims) -> Claims) -> Option<Claims> {
        let step = |word| {
            Some(Claims::unpack(word)).filter(|claims| claims.is_open()).map(|claims| claim(claims).pack())
        };
        self.0.claims.fetch_update(SeqCst, SeqCst, step).ok().map(Claims::unpack)
    }
}

/// A chunk that the helper holds until it [settles](Job::settle) it.
#[must_use]
pub(super) struct Held {
    /// As the helper sees it.
    pub(super) transfer: Transfer,
    units: usize,
}

/// What the helper does.
impl Job {
    pub(super) fn is_inviting(&self) -> bool {
        self.0.invited.load(SeqCst) != 0
    }

    /// Notes an invitation. A job that is opened after this sends another.
    pub(super) fn accept_invitation(&self) {
        // SeqCst: pairs with `open` and `invite`, so that we see the job or the initiator sees the 0.
        self.0.invited.store(0, SeqCst);
        std::sync::atomic::fence(SeqCst);
    }

    pub(super) fn claim_back(&self) -> Option<Held> {
        let before =
            self.update(|claims| Claims { back: claims.back - claims.next(), helped: true, ..claims })?;
        let whole = Transfer {
            way: if self.0.way.load(Relaxed) == Direction::Get as u64 {
                Direction::Put
            } else {
                Direction::Get
            },
            local: self.0.helper_address.load(Relaxed),
            remote: self.0.initiator_address.load(Relaxed),
            len: self.0.len.load(Relaxed) as usize,
        };
        Some(Held { transfer: whole.part(before.back - before.next()..before.back), units: before.next() })
    }

    /// Lets go of a chunk. One that was not `copied` becomes unclaimed again.
    pub(super) fn settle(&self, held: Held, copied: bool) {
        let returned = if copied { 0 } else { (held.units as u64) << Claims::BACK_SHIFT };
        // Release: pairs with the Acquire in `claims`.
        self.0.claims.fetch_add(returned.wrapping_sub(Claims::HELPED), Release);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HELPERS_BASE: u64 = 1 << 40;

    fn job() -> Job {
        let [claims, invited, way, initiator_address, helper_address, len] = Default::default();
        Job(Words { claims, invited, way, initiator_address, helper_address, len })
    }

    fn get(len: usize) -> Transfer {
        Transfer { way: Direction::Get, local: 0, remote: HELPERS_BASE, len }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn each_byte_is_copied_once_whoever_claims_or_hands_back(
            len in prop_oneof![1..3_usize << 20, 1..40_usize << 20],
            moves in prop::collection::vec(0..3_u8, 0..60),
        ) {
            let job = job();
            let first = job.open(get(len), Share::HALF);
            let (mut copied, mut held) = (vec![(first.local, first.len)], None::<Held>);
            let front = || job.claim_front(get(len)).map(|chunk| (chunk.local, chunk.len));
            for step in moves.into_iter().chain([1, 1]) {
                match (step, held.take()) {
                    (0, kept) => {
                        held = kept;
                        copied.extend(front());
                    }
                    (_, None) => held = job.claim_back(),
                    (_, Some(chunk)) => {
                        let Transfer { way, local, remote, len } = chunk.transfer;
                        prop_assert_eq!((way, local), (Direction::Put, HELPERS_BASE + remote));
                        copied.extend((step == 1).then_some((remote, len)));
                        job.settle(chunk, step == 1);
                    }
                }
                prop_assert_eq!(job.claims().helped, held.is_some());
            }
            held.into_iter().for_each(|chunk| job.settle(chunk, false));
            copied.extend(std::iter::from_fn(front));
            copied.sort_unstable();
            let end = copied.iter().try_fold(0, |end, &(at, len)| (at == end).then_some(end + len as u64));
            prop_assert_eq!(end, Some(len as u64));
        }
    }

    #[test]
    fn a_chunk_handed_back_to_a_job_that_was_cancelled_stays_unclaimed() {
        let job = job();
        job.open(get(MAX_LEN), Share::HALF);
        let held = job.claim_back().unwrap();
        job.cancel();
        assert!(job.claims().helped);
        job.settle(held, false);
        assert!(!job.claims().helped && job.claim_back().is_none());
    }
}
