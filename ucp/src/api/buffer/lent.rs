//! Borrowed buffers that an operation may keep, because their scope is not left before it is over.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use ucs::Result;

use super::{Buffer, Erased, Keepable, Loan, Origin, Parked, Readable, Writable};
use crate::raw::Sink;

/// `&T` or `&mut T`.
pub trait Reference: Sealed + Send {}

pub trait Sealed {}

impl<T: ?Sized> Sealed for &T {}
impl<T: ?Sized> Sealed for &mut T {}
impl<R: Sealed + Send> Reference for R {}

/// A borrowed buffer that a [`Scope`](crate::Scope) answers for. It derefs to the buffer.
#[derive(Clone, Copy, Debug)]
pub struct Lent<'scope, R> {
    reference: R,
    loan: Loan,
    scope: PhantomData<&'scope ()>,
}

impl<R> Lent<'_, R> {
    #[inline]
    pub(in crate::api) fn new(reference: R, loan: Loan) -> Self {
        Self { reference, loan, scope: PhantomData }
    }
}

impl<R: Readable> Readable for Lent<'_, R> {
    #[inline]
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        // SAFETY: the buffer that this refers to is promised for as long as this is.
        unsafe { self.reference.origin() }
    }
}

impl<R: Writable> Writable for Lent<'_, R> {
    #[inline]
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        // SAFETY: the buffer that this refers to is promised for as long as this is.
        unsafe { self.reference.sink() }
    }
}

impl<R> Buffer for Lent<'_, R> {}

impl<R: Reference> Keepable for Lent<'_, R> {
    #[inline]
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
