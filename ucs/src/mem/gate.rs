//! Revocation of memory that another thread may be about to touch.
//!
//! Once `close` has returned, no access is under way and none can start.

use parking_lot::{RwLock, RwLockReadGuard};

/// Guards memory whose owner may revoke it at any time.
#[derive(Debug, Default)]
pub struct Gate {
    closed: RwLock<bool>,
}

/// Keeps a [`Gate`] open. Hold it for one copy or one system call, never across a wait.
#[derive(Debug)]
pub struct Pass<'a> {
    _inside: RwLockReadGuard<'a, bool>,
}

impl Gate {
    /// Lets the caller in, unless the gate is closed.
    #[inline]
    pub fn enter(&self) -> Option<Pass<'_>> {
        let closed = self.closed.read_recursive();
        (!*closed).then_some(Pass { _inside: closed })
    }

    /// Closes the gate for good, and waits for those inside.
    pub fn close(&self) {
        *self.closed.write() = true;
    }
}
