//! Wakers to wake and values to drop, once the lock has been released.
//!
//! This work never unwinds: whoever runs it may have an operation in hand that nothing guards yet.

use std::any::Any;
use std::collections::VecDeque;
use std::task::Waker;

use crate::api::buffer::Erased;

pub(super) enum Work {
    Wake(Waker),
    Release(Erased),
    Drop(Box<dyn Any + Send>),
}

impl Work {
    #[inline]
    pub fn run(self) {
        ucs::contain(|| match self {
            Self::Wake(waker) => waker.wake(),
            Self::Release(buffer) => drop(buffer),
            Self::Drop(value) => drop(value),
        });
    }
}

#[derive(Default)]
pub(in crate::api) struct Deferred(VecDeque<Work>);

impl Deferred {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes room for `total` of them, and says whether there was memory for that.
    pub fn try_reserve(&mut self, total: usize) -> bool {
        self.0.try_reserve(total.saturating_sub(self.0.len())).is_ok()
    }

    /// The oldest, and whether there are more.
    #[inline]
    pub(super) fn next(&mut self) -> Option<(Work, bool)> {
        Some((self.0.pop_front()?, !self.is_empty()))
    }

    #[inline]
    pub fn wake(&mut self, waker: &mut Option<Waker>) {
        if let Some(waker) = waker.take() {
            self.0.push_back(Work::Wake(waker));
        }
    }

    /// Takes `waker` unless it is here already.
    pub fn wake_once(&mut self, waker: &mut Option<Waker>) {
        let is_here =
            |new: &Waker| self.0.iter().any(|it| matches!(it, Work::Wake(old) if old.will_wake(new)));
        if !waker.as_ref().is_some_and(is_here) {
            self.wake(waker);
        }
    }

    #[inline]
    pub fn release(&mut self, buffer: Option<Erased>) {
        if let Some(buffer) = buffer {
            self.0.push_back(Work::Release(buffer));
        }
    }

    pub fn drop(&mut self, value: Box<dyn Any + Send>) {
        self.0.push_back(Work::Drop(value));
    }
}
