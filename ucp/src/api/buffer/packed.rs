//! Buffers that are callbacks. They run inside the engine, so no panic may leave them.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;

use parking_lot::Mutex;
use ucs::{Result, Status};

use super::{Buffer, Erased, Keepable, Origin, Parked, Readable, Writable};
use crate::raw::{Sink, Source};
use crate::{Pack, Unpack};

/// A value that is sent through its [`Pack`], or received through its [`Unpack`]. It derefs to the value.
///
/// A panic in either fails that operation with `Io`, and so does using the worker from there.
#[doc(alias = "ucp_dt_create_generic")]
pub struct Packed<T>(Box<Shielded<T>>);

struct Shielded<T> {
    value: T,
    /// Kept, because dropping it could panic too. The lock is only there to be `Sync`.
    panic: Option<Mutex<Box<dyn Any + Send>>>,
}

impl<T> Packed<T> {
    /// Moves `value` to where it can stay.
    pub fn new(value: T) -> Self {
        Self(Box::new(Shielded { value, panic: None }))
    }

    /// Gives the value back.
    pub fn into_inner(self) -> T {
        self.0.value
    }
}

impl<T> Shielded<T> {
    fn call<R>(&mut self, callback: impl FnOnce(&mut T) -> Result<R, Status>) -> Result<R, Status> {
        if self.panic.is_some() {
            return Err(Status::Io);
        }
        catch_unwind(AssertUnwindSafe(|| callback(&mut self.value))).unwrap_or_else(|panic| {
            self.panic = Some(Mutex::new(panic));
            Err(Status::Io)
        })
    }
}

impl<T: Pack> Pack for Shielded<T> {
    fn packed_len(&self) -> usize {
        self.value.packed_len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        self.call(|value| value.pack(offset, out))
    }
}

impl<T: Unpack> Unpack for Shielded<T> {
    fn capacity(&self) -> usize {
        self.value.capacity()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.call(|value| value.unpack(offset, bytes))
    }
}

impl<T: Pack + Send> Readable for Packed<T> {
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        self.0.panic = None;
        let pack: NonNull<dyn Pack + '_> = NonNull::from(&mut *self.0);
        // SAFETY: the value is on the heap. It and what it borrows are promised to outlive the operation, untouched.
        Ok(Origin::InPlace(unsafe {
            Source::packed(std::mem::transmute::<NonNull<dyn Pack + '_>, NonNull<dyn Pack>>(pack))
        }))
    }
}

impl<T: Unpack + Send> Writable for Packed<T> {
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        self.0.panic = None;
        let unpack: NonNull<dyn Unpack + '_> = NonNull::from(&mut *self.0);
        // SAFETY: the value is on the heap. It and what it borrows are promised to outlive the operation, untouched.
        Ok(unsafe {
            Sink::unpacked(std::mem::transmute::<NonNull<dyn Unpack + '_>, NonNull<dyn Unpack>>(unpack))
        })
    }
}

impl<T> Buffer for Packed<T> {}

impl<T: Send + 'static> Keepable for Packed<T> {
    fn erase(parked: Parked<Self>) -> Option<Erased> {
        parked.erase()
    }
}

impl<T: Pack + Send> Readable for &mut Packed<T> {
    unsafe fn origin(&mut self) -> Result<Origin<'_>> {
        // SAFETY: the buffer that this refers to is promised for as long as this is.
        unsafe { Packed::origin(self) }
    }
}

impl<T: Unpack + Send> Writable for &mut Packed<T> {
    unsafe fn sink(&mut self) -> Result<Sink<'_>> {
        // SAFETY: the buffer that this refers to is promised for as long as this is.
        unsafe { Packed::sink(self) }
    }
}

impl<T> Deref for Packed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0.value
    }
}

impl<T> DerefMut for Packed<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0.value
    }
}

impl<T: fmt::Debug> fmt::Debug for Packed<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Packed").field(&self.0.value).finish()
    }
}
