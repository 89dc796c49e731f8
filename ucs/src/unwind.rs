//! Running the user's code where a panic must not unwind.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `code`, and stops a panic there. The panic hook has reported it by then.
#[inline(never)]
pub fn contain(code: impl FnOnce()) {
    // A panic's payload is the user's too, and its destructor could panic in turn.
    if let Err(payload) = catch_unwind(AssertUnwindSafe(code))
        && let Err(second) = catch_unwind(AssertUnwindSafe(|| drop(payload)))
    {
        std::mem::forget(second);
    }
}
