//! Many operations at once on borrowed memory.
//!
//! A scope lists the pending operations on what it has lent, and is not left while there are any. That rests on a
//! guard in its own stack frame, which the user cannot forget.

use std::marker::PhantomData;

use ucs::Result;
use ucs::slots::SlotId;

use super::buffer::{Lent, Loan, Reference};
use super::shared::Shared;
use super::shared::scopes::Loans;
use super::shared::state::State;
use crate::Mode;
use crate::raw::RequestId;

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
        Lent::new(reference, self.loan)
    }
}

/// Runs `body` in a new scope.
pub(super) fn run<'env, M: Mode, T>(
    shared: &Shared<M>,
    body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<T>,
) -> Result<T> {
    let loan = shared
        .peek(|state| Loan { worker: state.serial, scope: state.scopes.table.insert(Loans::default()) });
    let (scope, guard) = (Scope { loan, lifetimes: PhantomData }, Guard { shared, scope: loan.scope });
    let value = body(&scope)?;
    shared.finish(|state| guard.is_over(state), |state| guard.pending(state))?;
    shared.peek(|state| state.scopes.table[loan.scope].error.take()).map_or(Ok(value), Err)
}

/// Stops what is left of a scope's operations.
struct Guard<'a, M: Mode> {
    shared: &'a Shared<M>,
    scope: SlotId,
}

impl<M: Mode> Guard<'_, M> {
    fn is_over(&self, state: &State<M>) -> bool {
        state.scopes.pending(self.scope).next().is_none()
    }

    fn pending(&self, state: &State<M>) -> Vec<RequestId> {
        state.records.ops(state.scopes.pending(self.scope))
    }
}

impl<M: Mode> Drop for Guard<'_, M> {
    fn drop(&mut self) {
        if !self.shared.peek(|state| self.is_over(state)) {
            self.shared.stop(&|state| self.is_over(state), &|state| self.pending(state));
        }
        self.shared.peek(|state| state.scopes.table.remove(self.scope));
    }
}
