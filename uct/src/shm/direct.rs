//! The shared words behind a [`Permit`]: how a side stops its peer's loads and stores to memory that both have mapped.
//!
//! Accesses are frequent and closing is rare, so the side that closes pays for the fence in the peer's access, with
//! `membarrier`.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use super::words::Words;
use crate::Permit;
use crate::permit::REFUSING;

/// Set in a side's `state` once it has closed.
pub(super) const CLOSED: u64 = 1;
/// Set once it allows no more direct accesses, though messages go on.
const REVOKED: u64 = 1 << 1;
/// Set once its own direct accesses go without a fence.
const UNFENCED: u64 = 1 << 2;
/// Set with `CLOSED` by an acceptor that cannot serve the connection.
pub(super) const REFUSED: u64 = 1 << 3;
/// Set in the connector's `state`: its hello is in the queue; it has let go of the slot; the acceptor has.
pub(super) const ANNOUNCED: u64 = 1 << 4;
pub(super) const LEFT: u64 = 1 << 5;
pub(super) const DESERTED: u64 = 1 << 6;

const _: () = assert!(CLOSED | REVOKED == REFUSING);

impl Words {
    /// A permit for this side's accesses, which leave their fence to the peer if the kernel allows that.
    pub(super) fn permit(self: &Arc<Self>) -> Permit {
        static IS_REGISTERED: LazyLock<bool> =
            LazyLock::new(|| membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok());
        if *IS_REGISTERED {
            self.ours().state.fetch_or(UNFENCED, Ordering::SeqCst);
            // Pairs with the fence in `shut_out`: the peer sees this flag, or every access sees the peer's.
            fence(Ordering::SeqCst);
        }
        Permit::new(self.clone(), |it| [&it.our_work().activity, &it.theirs().state], !*IS_REGISTERED)
    }

    /// Refuses the peer's later accesses, and says whether none is under way any more.
    pub(super) fn revoke(&self) -> bool {
        self.shut_out(REVOKED);
        !self.their_work().is_active()
    }

    /// Sets `flag` in this side's state. From then on the peer's `activity` shows any access that has missed it.
    pub(super) fn shut_out(&self, flag: u64) {
        let before = self.ours().state.fetch_or(flag, Ordering::SeqCst);
        // Whatever the owner then does to its buffers comes after the flag, for a get that is reading them.
        fence(Ordering::SeqCst);
        if before & REFUSING == 0
            && self.theirs().state.load(Ordering::SeqCst) & UNFENCED != 0
            && membarrier(MembarrierCommand::GlobalExpedited).is_err()
        {
            // A filter refuses the call here alone. No processor holds a store back for anything like this long.
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
