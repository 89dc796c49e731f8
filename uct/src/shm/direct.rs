//! Lets a side stop its peer's loads and stores to memory that both have mapped.
//!
//! The peer sets its `writing` word, and then looks at this side's `state`. This side sets its `state`, and then
//! looks at `writing`. So either the peer sees that it is shut out, or this side sees an access to wait for.
//!
//! Accesses are frequent and closing is rare, so the fence between the peer's two steps is paid for by the side that
//! closes, with `membarrier`.
#![allow(unsafe_code)]

use std::sync::LazyLock;
use std::sync::atomic::{Ordering, compiler_fence, fence};
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use super::channel::Channel;
use super::outlet::Outlet;
use super::segment::Segment;

/// Set in a side's `state` once it has closed.
pub(super) const CLOSED: u64 = 1;
/// Set once it allows no more direct accesses, though messages go on.
const REVOKED: u64 = 1 << 1;
/// Set once its own direct accesses go without a fence.
const UNFENCED: u64 = 1 << 2;

impl Outlet {
    /// Runs `access`, which loads or stores the peer's mapped memory, unless the peer has closed or has
    /// [revoked](Self::revoke) this side. A peer that closes meanwhile waits for it.
    ///
    /// # Safety
    /// As for [`send`](Self::send), but for the body. `access` does not unwind.
    #[inline(always)]
    pub unsafe fn access<T>(&mut self, access: impl FnOnce() -> T) -> Option<T> {
        // SAFETY: the caller promises that nothing else uses the channel meanwhile.
        let channel = unsafe { &mut *self.channel() };
        channel.segment.ours().writing.store(1, Ordering::Relaxed);
        channel.fence_lightly();
        let result = (!channel.is_shut_out()).then(access);
        // Release: pairs with the load in `Control::is_writing`.
        channel.segment.ours().writing.store(0, Ordering::Release);
        channel.fence_lightly();
        if channel.is_shut_out() {
            std::hint::cold_path();
            channel.wake_waiter();
        }
        result
    }

    /// Refuses the peer's later [accesses](Self::access), and says whether none is under way any more.
    ///
    /// # Safety
    /// As for [`send`](Self::send), but for the body.
    pub unsafe fn revoke(&self) -> bool {
        // SAFETY: the caller promises that nothing else uses the channel meanwhile.
        let segment = unsafe { &(*self.channel()).segment };
        segment.shut_out(REVOKED);
        !segment.theirs().is_writing()
    }
}

impl Channel {
    #[inline(always)]
    fn is_shut_out(&self) -> bool {
        // Acquire: keeps the access after the look. The order with the store before it comes from `fence_lightly`.
        self.segment.theirs().state.load(Ordering::Acquire) & (CLOSED | REVOKED) != 0
    }

    /// Pairs with the barrier in [`Segment::shut_out`].
    #[inline(always)]
    fn fence_lightly(&mut self) {
        if self.is_unfenced { compiler_fence(Ordering::SeqCst) } else { self.fence_fully() }
    }

    /// Makes a real fence, and leaves the later ones to the peer if the kernel allows that.
    #[cold]
    fn fence_fully(&mut self) {
        static IS_REGISTERED: LazyLock<bool> =
            LazyLock::new(|| membarrier(MembarrierCommand::RegisterGlobalExpedited).is_ok());
        if *IS_REGISTERED {
            self.segment.ours().state.fetch_or(UNFENCED, Ordering::SeqCst);
            self.is_unfenced = true;
        }
        fence(Ordering::SeqCst);
    }
}

impl Segment {
    /// Sets `flag` in this side's state. From then on the peer's `writing` shows any access that has missed it.
    pub(super) fn shut_out(&self, flag: u64) {
        let before = self.ours().state.fetch_or(flag, Ordering::SeqCst);
        // Whatever the owner then does to its buffers comes after the flag, for a get that is reading them.
        fence(Ordering::SeqCst);
        if before & (CLOSED | REVOKED) == 0
            && self.theirs().state.load(Ordering::SeqCst) & UNFENCED != 0
            && membarrier(MembarrierCommand::GlobalExpedited).is_err()
        {
            // A filter refuses the call here alone. No processor holds a store back for anything like this long.
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
