//! The worker's side of a scope: how many operations still use what it has lent.

use ucs::Error;

#[derive(Default)]
pub(in crate::api) struct Loans {
    pub pending: usize,
    /// The first failure of a detached operation.
    pub error: Option<Error>,
}

impl Loans {
    #[inline]
    pub fn lent(&mut self) {
        self.pending += 1;
    }

    #[inline]
    pub fn returned(&mut self, error: Option<&Error>) {
        self.pending -= 1;
        if self.error.is_none() {
            self.error = error.cloned();
        }
    }
}
