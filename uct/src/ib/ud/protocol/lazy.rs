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

pub(super) struct Lazy<T>(Option<Box<T>>);

impl<T: Fresh> Lazy<T> {
    pub fn new() -> Self {
        Self(None)
    }

    /// The state, if it has memory.
    pub fn made(&mut self) -> Option<&mut T> {
        self.0.as_deref_mut()
    }

    /// Gives the memory back, if nothing is lost by that.
    pub fn shed(&mut self) {
        self.0.take_if(|state| state.is_fresh());
    }

    #[cold]
    fn make() -> Box<T> {
        Box::new(T::FRESH)
    }
}

impl<T: Fresh> Deref for Lazy<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.0.as_deref().unwrap_or(T::SHARED)
    }
}

impl<T: Fresh> DerefMut for Lazy<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        self.0.get_or_insert_with(Self::make)
    }
}
