//! The worker's side of its scopes: which operations still use what each has lent.

use ucs::Error;
use ucs::slots::{SlotId, Slots};

use super::records::RecordId;
use crate::matching::chains::{Links, Pair};

#[derive(Default)]
pub(in crate::api) struct Loans {
    /// The records of those operations.
    pending: Pair,
    /// The first failure of a detached operation.
    pub error: Option<Error>,
}

#[derive(Default)]
pub(in crate::api) struct Scopes {
    pub table: Slots<Loans>,
    pub links: Links,
}

impl Scopes {
    #[inline]
    pub fn lent(&mut self, scope: SlotId, id: RecordId) {
        self.links.push(&mut self.table[scope].pending, id.0);
    }

    #[inline]
    pub fn returned(&mut self, scope: SlotId, id: RecordId, error: Option<&Error>) {
        let loans = &mut self.table[scope];
        self.links.remove(&mut loans.pending, id.0);
        if loans.error.is_none() {
            loans.error = error.cloned();
        }
    }

    /// The record indices of a scope's pending operations.
    pub fn pending(&self, scope: SlotId) -> impl Iterator<Item = usize> {
        self.links.iter(self.table[scope].pending)
    }
}
