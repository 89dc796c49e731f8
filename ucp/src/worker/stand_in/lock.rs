//! Who has the engine: a lock that costs the worker two plain stores and a load.
//!
//! The worker says that it is inside, and then looks for a claim. The stand-in makes its claim, has every thread of the
//! process pass a fence, and then looks for the worker. So at least one of them sees the other. A claim stands until the
//! worker takes the engine back under the mutex, which the stand-in holds while it works.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, AtomicU8, Mutex, MutexGuard, heavy_fence, light_fence};

/// The worker is in a call.
const INSIDE: u8 = 0;
/// It has left one since the stand-in last looked.
const LEFT: u8 = 1;
/// It has been in none since then.
const AWAY: u8 = 2;
/// As [`LEFT`], and that call left the engine in a lull.
const LULLED: u8 = 3;

/// `S` is what the two sides share besides.
pub(super) struct Lock<S> {
    presence: AtomicU8,
    is_claimed: AtomicBool,
    turn: Mutex<S>,
}

impl<S> Lock<S> {
    pub fn new(shared: S) -> Self {
        Self { presence: AtomicU8::new(LEFT), is_claimed: AtomicBool::new(false), turn: Mutex::new(shared) }
    }

    /// Says whether the worker has the engine now. If not, it has to [take it back](Self::take_back) or leave.
    #[inline]
    pub fn enter(&self) -> bool {
        self.presence.store(INSIDE, Relaxed);
        // Pairs with the fence in `claim`.
        light_fence();
        // Relaxed: only `take_back` ends a claim under which the engine was used, and that has the mutex.
        !self.is_claimed.load(Relaxed)
    }

    /// Waits for the stand-in to finish its round, and ends its claim.
    pub fn take_back(&self) -> MutexGuard<'_, S> {
        let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        self.is_claimed.store(false, Relaxed);
        turn
    }

    #[inline]
    pub fn leave(&self) {
        // Release: pairs with the Acquire in `claim`.
        self.presence.store(LEFT, Release);
    }

    /// As [`leave`](Self::leave), with a mark that lasts until either side next tries for the engine.
    #[inline]
    pub fn leave_lulled(&self) {
        self.presence.store(LULLED, Release);
    }

    #[inline]
    pub fn is_lulled(&self) -> bool {
        self.presence.load(Relaxed) == LULLED
    }

    /// Gives the stand-in its turn. With `Ok` it has the engine too, since the worker has been away since the last call.
    pub fn claim(&self) -> Result<MutexGuard<'_, S>, MutexGuard<'_, S>> {
        let turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if self.is_claimed.load(Relaxed) {
            return if self.is_wanted() { Err(turn) } else { Ok(turn) };
        }
        // Acquire: pairs with the Release in `leave`.
        let presence = self.presence.load(Acquire);
        if presence != AWAY {
            if presence != INSIDE {
                // If this fails, the worker has been back since.
                _ = self.presence.compare_exchange(presence, AWAY, Acquire, Relaxed);
            }
            return Err(turn);
        }
        self.is_claimed.store(true, Relaxed);
        // Pairs with the fence in `enter`.
        heavy_fence();
        if self.presence.load(Relaxed) == AWAY {
            return Ok(turn);
        }
        self.is_claimed.store(false, Relaxed);
        Err(turn)
    }

    /// Whether the worker has made no call since the last [`claim`](Self::claim).
    pub fn is_out(&self) -> bool {
        self.presence.load(Relaxed) == AWAY
    }

    /// Whether the worker waits to take the engine back.
    pub fn is_wanted(&self) -> bool {
        self.presence.load(Relaxed) == INSIDE
    }
}
