//! Many operations at once on borrowed memory.
//!
//! A scope lists the pending operations on what it has lent, and is not left while there are any. That rests on a
//! guard in its own stack frame, which no caller can forget.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use ucs::Result;
use ucs::slots::SlotId;

use super::buffer::{Buffer, Erased, Keepable, Loan, Origin, Parked, Readable, Writable};
use super::hub::Hub;
use super::hub::loans::Loans;
use super::hub::state::State;
use crate::Mode;
use crate::raw::{OpId, Sink};

/// Lends borrowed memory to operations that would otherwise need to own it.
/// See [`Worker::scope`](crate::Worker::scope).
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    loan: Loan,
    /// Both are invariant, as in [`std::thread::Scope`].
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

impl<'scope> Scope<'scope, '_> {
    /// Makes a reference to a buffer into one that the operations of this scope's worker take, and do not copy.
    #[inline]
    pub fn lend<R: Reference + 'scope>(&'scope self, reference: R) -> Lent<'scope, R> {
        Lent { reference, loan: self.loan, scope: PhantomData }
    }
}

/// `&T` or `&mut T`.
pub trait Reference: Sealed + Send {}

pub trait Sealed {}

impl<T: ?Sized> Sealed for &T {}
impl<T: ?Sized> Sealed for &mut T {}
impl<R: Sealed + Send> Reference for R {}

/// A borrowed buffer that a [`Scope`] answers for. It derefs to the buffer.
#[derive(Clone, Copy, Debug)]
pub struct Lent<'scope, R> {
    reference: R,
    loan: Loan,
    scope: PhantomData<&'scope ()>,
}

impl<R: Readable> Readable for Lent<'_, R> {
    #[inline(always)]
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        // SAFETY: the caller's promise.
        unsafe { self.reference.origin() }
    }
}

impl<R: Writable> Writable for Lent<'_, R> {
    #[inline(always)]
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        // SAFETY: the caller's promise.
        unsafe { self.reference.sink() }
    }
}

impl<R> Buffer for Lent<'_, R> {}

impl<R: Reference> Keepable for Lent<'_, R> {
    #[inline(always)]
    fn loan(&self) -> Option<Loan> {
        Some(self.loan)
    }

    /// What it refers to stays borrowed until the scope ends.
    fn erase(_: Parked<Self>) -> Option<Erased> {
        None
    }
}

impl<R: Deref> Deref for Lent<'_, R> {
    type Target = R::Target;

    fn deref(&self) -> &R::Target {
        &self.reference
    }
}

impl<R: DerefMut> DerefMut for Lent<'_, R> {
    fn deref_mut(&mut self) -> &mut R::Target {
        &mut self.reference
    }
}

impl<R: AsRef<[u8]>> AsRef<[u8]> for Lent<'_, R> {
    fn as_ref(&self) -> &[u8] {
        self.reference.as_ref()
    }
}

/// Runs `body` in a new scope.
pub(super) fn run<'env, M: Mode, T>(
    hub: &Hub<M>,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
) -> Result<T> {
    let loan =
        hub.peek(|state| Loan { worker: state.serial, scope: state.scopes.table.insert(Loans::default()) });
    let (scope, guard) = (Scope { loan, lifetimes: PhantomData }, Guard { hub, scope: loan.scope });
    let value = body(&scope)?;
    hub.finish(|state| guard.is_over(state), |state| guard.pending(state))?;
    hub.peek(|state| state.scopes.table[loan.scope].error.take()).map_or(Ok(value), Err)
}

/// Stops what is left of a scope's operations.
struct Guard<'a, M: Mode> {
    hub: &'a Hub<M>,
    scope: SlotId,
}

impl<M: Mode> Guard<'_, M> {
    fn is_over(&self, state: &State<M>) -> bool {
        state.scopes.pending(self.scope).next().is_none()
    }

    fn pending(&self, state: &State<M>) -> Vec<OpId> {
        state.tickets.ops(state.scopes.pending(self.scope))
    }
}

impl<M: Mode> Drop for Guard<'_, M> {
    fn drop(&mut self) {
        if !self.hub.peek(|state| self.is_over(state)) {
            self.hub.stop(&|state| self.is_over(state), &|state| self.pending(state));
        }
        self.hub.peek(|state| state.scopes.table.remove(self.scope));
    }
}
