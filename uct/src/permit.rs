//! The right to load and store a peer's mapped memory, which the peer can revoke with no help from this side.
//!
//! An access sets this side's `activity` word and then looks at the peer's `state`. The peer sets its `state` and
//! then looks at `activity`. So either the access sees that it is refused, or the peer sees an access to wait for.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence, fence};

/// The value of the activity word during an access.
pub(crate) const ACCESSING: u64 = 1;
/// Any of these bits in the peer's state refuses an access.
pub(crate) const REFUSING: u64 = 0b11;

/// From [`Ep::permit`](crate::Ep::permit). Drop it when the endpoint is closed or fails.
///
/// The peer waits for one access at a time, so use it on the thread that has the interface.
pub struct Permit(Box<Words>);

struct Words {
    activity: *const AtomicU64,
    peer_state: *const AtomicU64,
    /// Whether an access orders its two steps itself. Otherwise the peer does, with `membarrier`.
    needs_fence: bool,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the pointers lead to atomic words inside `_owner`, which is itself `Send` and `Sync`.
unsafe impl Send for Words {}

impl Permit {
    /// A permit whose `words`, this side's activity and the peer's state, lie in `owner`.
    pub(crate) fn new<T: Send + Sync + 'static>(
        owner: Arc<T>,
        words: fn(&T) -> [&AtomicU64; 2],
        needs_fence: bool,
    ) -> Self {
        let [activity, peer_state] = words(&owner).map(std::ptr::from_ref);
        Self(Box::new(Words { activity, peer_state, needs_fence, _owner: owner }))
    }

    /// A permit that nobody can revoke.
    pub(crate) fn irrevocable() -> Self {
        Self::new(Arc::new([const { AtomicU64::new(0) }; 2]), <[_; 2]>::each_ref, false)
    }

    /// Runs `access`, unless the peer has closed its end or has [revoked](crate::Ep::revoke) this side.
    /// A peer that does either meanwhile waits for it.
    #[inline(always)]
    pub fn access<T>(&mut self, access: impl FnOnce() -> T) -> Option<T> {
        /// Ends the access, also if it unwinds.
        struct Active<'a>(&'a AtomicU64);

        impl Drop for Active<'_> {
            #[inline]
            fn drop(&mut self) {
                // Release: pairs with the peer's load of the word, after which it may reuse the memory.
                self.0.store(0, Ordering::Release);
            }
        }

        let Words { activity, peer_state, needs_fence, .. } = *self.0;
        // SAFETY: both words were borrowed from the owner, which this permit keeps alive and nobody can borrow mutably.
        let (active, peer_state) = unsafe { (Active(&*activity), &*peer_state) };
        active.0.store(ACCESSING, Ordering::Relaxed);
        // Pairs with the peer's barrier between setting its state and loading the activity word.
        compiler_fence(Ordering::SeqCst);
        if needs_fence {
            std::hint::cold_path();
            fence(Ordering::SeqCst);
        }
        // Acquire: keeps the access after this load.
        if peer_state.load(Ordering::Acquire) & REFUSING == 0 { Some(access()) } else { None }
    }
}
