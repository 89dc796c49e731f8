//! The data that the client has on loan, from active messages and streams.
//!
//! C names a loan by its data pointer alone. A loan ends once: when its handler returns without keeping it, or when
//! the client receives or releases it, which it may do inside the handler whatever that then returns.

use std::collections::BTreeMap;

use ucp::raw::{MessageId, Span};

use crate::abi::c_void;
use crate::reserve;

/// How much more the client may keep once memory has run short. It fits in the reserve.
const GRACE: usize = 1 << 20;
/// About what a loan costs besides its data.
const OVERHEAD: usize = 256;

/// What a data pointer stands for.
#[derive(Clone, Copy)]
pub enum Lent {
    Bytes(Span),
    /// Data that is still with its sender.
    Rendezvous(MessageId),
}

#[derive(Default)]
pub struct Loans {
    /// Those of the handlers that are running, innermost last. A loan that has ended is `None`.
    running: Vec<(*mut c_void, Option<Lent>)>,
    /// Each with the allocation that its pointer is in. A tree grows in steps that the reserve can cover.
    kept: BTreeMap<*mut c_void, (Lent, Vec<u8>)>,
    kept_bytes: usize,
    /// The most that may be kept, while memory is short.
    limit: Option<usize>,
}

impl Loans {
    /// Lends out `data` while a handler runs.
    pub fn begin_handler(&mut self, data: *mut c_void, lent: Lent) {
        self.running.push((data, Some(lent)));
    }

    /// Says whether the handler that has returned left its loan open.
    pub fn end_handler(&mut self) -> bool {
        self.running.pop().is_some_and(|(_, lent)| lent.is_some())
    }

    /// Lends out `bytes`, which have an allocation even if there are none.
    pub fn lend(&mut self, mut bytes: Vec<u8>) -> *mut c_void {
        let span = Span::new(bytes.as_mut_ptr(), bytes.len());
        self.keep(span.as_ptr().cast(), Lent::Bytes(span), bytes);
        span.as_ptr().cast()
    }

    /// Lends out `data`, which points into `storage`.
    pub fn keep(&mut self, data: *mut c_void, lent: Lent, storage: Vec<u8>) {
        self.kept_bytes += storage.capacity() + OVERHEAD;
        self.kept.insert(data, (lent, storage));
    }

    /// Whether there is memory for the client to keep more.
    pub fn have_room(&mut self) -> bool {
        self.limit = reserve::check().is_err().then(|| self.limit.unwrap_or(self.kept_bytes + GRACE));
        self.limit.is_none_or(|limit| self.kept_bytes < limit)
    }

    /// What `data` stands for, if it is on loan.
    pub fn get(&self, data: *mut c_void) -> Option<Lent> {
        match self.running.iter().rfind(|(pointer, lent)| *pointer == data && lent.is_some()) {
            Some(&(_, lent)) => lent,
            None => self.kept.get(&data).map(|&(lent, _)| lent),
        }
    }

    /// Ends the loan of `data`, if there is one, and frees its bytes.
    pub fn end(&mut self, data: *mut c_void) -> Option<Lent> {
        match self.running.iter_mut().rfind(|(pointer, lent)| *pointer == data && lent.is_some()) {
            Some((_, lent)) => lent.take(),
            None => {
                let (lent, storage) = self.kept.remove(&data)?;
                self.kept_bytes -= storage.capacity() + OVERHEAD;
                Some(lent)
            }
        }
    }
}
