//! State that takes no memory until it first changes, since most connections of a large job carry nothing.

use std::ops::{Deref, DerefMut};

pub(super) trait Fresh: 'static {
    /// What it starts as.
    const FRESH: Self;
    /// The same, to be read.
    const SHARED: &'static Self;

    /// Whether [`FRESH`](Self::FRESH) would do in its place.
    fn is_fresh(&self) -> bool;
}

/// The box holds an array, since only that can be allocated without the risk of an abort.
pub(super) struct Lazy<T>(Option<Box<[T; 1]>>);

impl<T: Fresh> Lazy<T> {
    pub fn new() -> Self {
        Self(None)
    }

    /// The state, if it has memory.
    pub fn made(&mut self) -> Option<&mut T> {
        self.0.as_deref_mut().map(|[state]| state)
    }

    /// Gives the memory back, if nothing is lost by that.
    pub fn shed(&mut self) {
        self.0.take_if(|state| state[0].is_fresh());
    }

    /// Gives it memory, unless there is none. Call it before any change.
    #[inline]
    pub fn make(&mut self) -> bool {
        self.0.is_some() || self.allocate()
    }

    #[cold]
    fn allocate(&mut self) -> bool {
        let mut room = Vec::new();
        if room.try_reserve_exact(1).is_ok() {
            room.push(T::FRESH);
            self.0 = room.try_into().ok();
        }
        self.0.is_some()
    }
}

impl<T: Fresh> Deref for Lazy<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().map_or(T::SHARED, |[state]| state)
    }
}

impl<T: Fresh> DerefMut for Lazy<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.made().expect("the state was made before it is changed")
    }
}
