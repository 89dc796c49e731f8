//! The limit on locked memory, which all devices share, and which most failed registrations have run into.
//!
//! Idle cached registrations give way to any that is needed now. The limit is warned of once.

use std::sync::{Arc, Mutex, Once, PoisonError, Weak};

use rustix::process::{Resource, getrlimit};
use ucs::{Error, Result, Status};

/// Keeps memory locked that it could let go of.
pub(super) trait Hoard: Send + Sync {
    /// Lets go of about `bytes`, and says whether there was anything.
    fn make_room(&self, bytes: usize) -> bool;

    /// Lets go of memory that the process has unmapped.
    fn release_stale(&self);
}

static HOARDS: Mutex<Vec<Weak<dyn Hoard>>> = Mutex::new(Vec::new());

pub(super) fn enlist(hoard: Weak<dyn Hoard>) {
    let mut hoards = HOARDS.lock().unwrap_or_else(PoisonError::into_inner);
    hoards.retain(|hoard| hoard.strong_count() > 0);
    hoards.push(hoard);
}

fn hoards() -> Vec<Arc<dyn Hoard>> {
    HOARDS.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
}

/// Unpins what has been unmapped, which otherwise waits for the next registration.
pub(super) fn release_stale() {
    hoards().iter().for_each(|hoard| hoard.release_stale());
}

/// Runs `attempt`, which locks `bytes`, until it succeeds or nothing more can be evicted for it.
pub(super) fn persist<T>(mut bytes: usize, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    loop {
        match attempt() {
            Err(error) if is_cause(&error) => {
                if !hoards().iter().any(|hoard| hoard.make_room(bytes)) {
                    return Err(explain(error));
                }
                bytes = bytes.saturating_mul(2);
            }
            result => return result,
        }
    }
}

/// With a limit of 0, the kernel answers `EPERM`.
fn is_cause(error: &Error) -> bool {
    matches!(error.vendor_code() as i32, libc::ENOMEM | libc::EPERM)
}

fn explain(error: Error) -> Error {
    let Some(limit) = getrlimit(Resource::Memlock).current else { return error };
    let message = format!("{error}; only {} KiB may be locked, so raise `ulimit -l`", limit / 1024);
    static WARNING: Once = Once::new();
    WARNING.call_once(|| ucs::warn!("{message}. Until then, transfers are copied or use fewer buffers"));
    Error::new(Status::NoMemory, message).with_vendor_code(error.vendor_code())
}
