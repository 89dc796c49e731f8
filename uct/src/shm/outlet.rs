//! Sending on a connection without going through its interface.
//!
//! The interface and an outlet share the connection's [`Channel`], and take turns at it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::channel::Channel;

struct Shared(UnsafeCell<Channel>);

// SAFETY: the interface reaches the channel as if it owned it, and `Outlet::send` promises to keep out of its way.
unsafe impl Sync for Shared {}

/// The interface's hold on a channel.
pub(super) struct Holding(Arc<Shared>);

impl Holding {
    pub(super) fn new(channel: Channel) -> Self {
        Self(Arc::new(Shared(channel.into())))
    }

    pub(super) fn outlet(&self) -> Outlet {
        Outlet(self.0.clone())
    }
}

impl Deref for Holding {
    type Target = Channel;

    #[inline(always)]
    fn deref(&self) -> &Channel {
        // SAFETY: the loan ends within a call on the interface, during which no outlet sends.
        unsafe { &*self.0.0.get() }
    }
}

impl DerefMut for Holding {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Channel {
        // SAFETY: as above, and a channel has one holding.
        unsafe { &mut *self.0.0.get() }
    }
}

/// A short cut into the ring of one endpoint, from [`Ep::outlet`](crate::Ep::outlet).
///
/// It takes nothing once the endpoint is closed or has ended, but keeps the rings' memory until it is dropped.
pub struct Outlet(Arc<Shared>);

impl Outlet {
    /// Stands for a [`send`](crate::Ep::send) of just `len` bytes that answers `Done`, if the ring is known to
    /// have room. Otherwise it does nothing, and returns false.
    ///
    /// # Safety
    /// No call on the interface, or on another of the endpoint's outlets, overlaps this one. An event may be held.
    #[inline(always)]
    pub unsafe fn send(&mut self, len: usize, pack: impl FnOnce(&mut [u8])) -> bool {
        // SAFETY: the caller's promise.
        let channel = unsafe { &mut *self.0.0.get() };
        let Some(offset) = channel.producer.reserve(len) else { return false };
        // SAFETY: `reserve` gave us these bytes, and the consumer stays out until `publish`.
        pack(unsafe { &mut *channel.producer.memory.payload(offset, len) });
        channel.publish(len);
        true
    }
}
