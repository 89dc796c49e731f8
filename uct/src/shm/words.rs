//! The words that the two ends of a connection share. They are a slot in the acceptor's inbox.
//!
//! The connector takes the slot, and whichever side lets go last frees it. The acceptor lets go for a connector that
//! has died.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use ucs::Result;

use super::direct::{ANNOUNCED, CLOSED, DESERTED, LEFT, REFUSED};
use super::inbox::Inbox;
use super::job::Job;
use crate::permit::ACCESSING;

/// The value of the activity word during a cross-memory put.
const PUTTING: u64 = ACCESSING + 1;

/// Which end of the connection this process holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Connector = 0,
    Acceptor = 1,
}

/// How things stand with the ring that one side may write. The reader offers, withdraws, recalls and ends a loan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loan {
    None,
    /// The ring with this number.
    Offered(u8),
    Taken,
    Recalled,
    /// The writer no longer touches it.
    Returned,
    /// The writer cannot map it, and wants no other.
    Declined,
}

impl Loan {
    const PLAIN: [Self; 5] = [Self::None, Self::Taken, Self::Recalled, Self::Returned, Self::Declined];

    fn pack(self) -> u32 {
        match self {
            Self::Offered(number) => 1 << u8::BITS | u32::from(number),
            plain => Self::PLAIN.iter().take_while(|&&other| other != plain).count() as u32,
        }
    }
}

/// One side's words that seldom change.
#[repr(C)]
pub(super) struct End {
    /// The flags of [`direct`](super::direct).
    pub(super) state: AtomicU64,
    /// One more than its endpoint's index, once it has one.
    index: AtomicU32,
    /// Not 0 while it may be asleep and wants to hear of what the other side does.
    waiter: AtomicU32,
    loan: AtomicU32,
}

/// A side that closes sets its `state` and then loads the other's `activity`; a side that writes does the
/// reverse. All four are SeqCst, so the writer sees the close or the closer sees the write.
impl End {
    pub(super) fn is_closed(&self) -> bool {
        self.state.load(SeqCst) & CLOSED != 0
    }

    /// Whether it closed because it could not serve the connection.
    pub(super) fn has_refused(&self) -> bool {
        self.state.load(SeqCst) & REFUSED != 0
    }

    /// SeqCst: a side that has changed a word sees the index and rings, or the other sees the change when it accepts.
    pub(super) fn index(&self) -> Option<usize> {
        (self.index.load(SeqCst) as usize).checked_sub(1)
    }

    pub(super) fn set_index(&self, index: usize) {
        self.index.store(index as u32 + 1, SeqCst);
    }

    /// Asks to be woken by the other side's next step. Look again before sleeping.
    pub(super) fn expect_wake(&self) {
        self.waiter.store(1, Relaxed);
        // Pairs with the fence in `take_waiter`: it sees the request, or we see what it did.
        fence(SeqCst);
    }

    /// Whether this side must be woken to see what the other has just stored.
    pub(super) fn take_waiter(&self) -> bool {
        // Pairs with the fence in `expect_wake`.
        fence(SeqCst);
        self.waiter.load(Relaxed) != 0 && self.waiter.swap(0, Relaxed) != 0
    }

    pub(super) fn loan(&self) -> Loan {
        let word = self.loan.load(SeqCst);
        Loan::PLAIN.get(word as usize).copied().unwrap_or(Loan::Offered(word as u8))
    }

    /// Says whether it was `old`.
    pub(super) fn change_loan(&self, old: Loan, new: Loan) -> bool {
        self.loan.compare_exchange(old.pack(), new.pack(), SeqCst, SeqCst).is_ok()
    }
}

/// One side's words that it writes often.
#[repr(C, align(64))]
pub(super) struct Work {
    /// [`PUTTING`] or [`ACCESSING`] while this side may be touching the other's memory for an operation of its own.
    pub(super) activity: AtomicU64,
    /// How many bytes of the other side's records it has taken from its queue. It wraps around.
    pub(super) consumed: AtomicU32,
    /// The transfer that this side has started.
    pub(super) job: Job,
}

impl Work {
    pub(super) fn set_putting(&self, is_putting: bool) {
        self.activity.store(if is_putting { PUTTING } else { 0 }, SeqCst);
    }

    pub(super) fn is_active(&self) -> bool {
        self.activity.load(SeqCst) != 0
    }

    /// Whether it is in a cross-memory put, at whose end it wakes a waiter. The end of a direct access wakes nobody.
    pub(super) fn is_putting(&self) -> bool {
        self.activity.load(SeqCst) == PUTTING
    }
}

#[repr(C)]
pub(super) struct Slot {
    /// The number of the connector's inbox.
    connector: AtomicU64,
    ends: [End; 2],
    work: [Work; 2],
}

const _: () = assert!(size_of::<Slot>() == 3 * 64);

impl Slot {
    /// The number of the connector's inbox, if the slot would stay taken for good should that have gone.
    pub(super) fn depends_on(&self) -> Option<u64> {
        let state = self.ends[Side::Connector as usize].state.load(SeqCst);
        let depends = state & LEFT == 0 && (state & DESERTED != 0 || state & ANNOUNCED == 0);
        // Acquire: pairs with the Release in `Words::connector`.
        Some(self.connector.load(Acquire)).filter(|&number| depends && number != 0)
    }

    /// Makes it all zeros, and gives it back. Nobody uses it any more.
    pub(super) fn free(&self, inbox: &Inbox, index: usize) {
        let words = std::ptr::from_ref(self).cast::<AtomicU64>();
        // SAFETY: a slot is so many aligned atomic words and padding.
        (0..size_of::<Self>() / 8).for_each(|word| unsafe { &*words.add(word) }.store(0, Relaxed));
        inbox.free_slot(index);
    }
}

/// A connection's slot, as one side holds it.
pub(super) struct Words {
    slot: NonNull<Slot>,
    index: u16,
    side: Side,
    /// Where the slot is.
    home: Arc<Inbox>,
    /// Keeps a connector's own inbox alive, so that nobody lets go of the slot in its name.
    _own: Option<Arc<Inbox>>,
}

// SAFETY: it points to atomic words in `home`, which is itself `Send` and `Sync`.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// Takes a slot in `theirs`.
    pub(super) fn connector(own: &Arc<Inbox>, theirs: &Arc<Inbox>) -> Result<Self> {
        let index = theirs.take_slot()?;
        let slot = theirs.slot(index).inspect_err(|_| theirs.free_slot(index))?;
        // Release: pairs with the Acquire in `Slot::depends_on`.
        slot.connector.store(own.handle.number, Release);
        Ok(Self {
            slot: slot.into(),
            index: index as u16,
            side: Side::Connector,
            home: theirs.clone(),
            _own: Some(own.clone()),
        })
    }

    /// The slot of `own` that a hello has named.
    pub(super) fn acceptor(own: &Arc<Inbox>, index: u16) -> Self {
        let slot = own.slot(index.into()).expect("its owner has mapped every slot").into();
        Self { slot, index, side: Side::Acceptor, home: own.clone(), _own: None }
    }

    pub(super) fn index(&self) -> u16 {
        self.index
    }

    #[inline]
    fn slot(&self) -> &Slot {
        // SAFETY: `home` keeps it mapped.
        unsafe { self.slot.as_ref() }
    }

    #[inline]
    pub(super) fn ours(&self) -> &End {
        &self.slot().ends[self.side as usize]
    }

    #[inline]
    pub(super) fn theirs(&self) -> &End {
        &self.slot().ends[1 - self.side as usize]
    }

    #[inline]
    pub(super) fn our_work(&self) -> &Work {
        &self.slot().work[self.side as usize]
    }

    #[inline]
    pub(super) fn their_work(&self) -> &Work {
        &self.slot().work[1 - self.side as usize]
    }

    /// Notes that the hello is about to be published, so that the acceptor will come to hold the slot too.
    pub(super) fn announce(&self) {
        self.ours().state.fetch_or(ANNOUNCED, SeqCst);
    }

    /// Closes and lets go in the name of a peer that has died.
    pub(super) fn bury_peer(&self) {
        self.theirs().state.fetch_or(CLOSED | LEFT, SeqCst);
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // The connector's word decides, so that exactly one side finds itself the last.
        let decider = &self.slot().ends[Side::Connector as usize].state;
        let is_last = match self.side {
            Side::Connector => {
                let before = decider.fetch_or(LEFT, SeqCst);
                before & ANNOUNCED == 0 || before & DESERTED != 0
            }
            Side::Acceptor => decider.fetch_or(DESERTED, SeqCst) & LEFT != 0,
        };
        if is_last {
            self.slot().free(&self.home, self.index.into());
        }
    }
}
