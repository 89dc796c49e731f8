//! Values that protocols keep with an endpoint or a worker, each found by its type.
#![allow(unsafe_code)]

use std::any::{Any, TypeId};
use std::ptr;

/// It takes no memory until a protocol has used it. Each value is kept beside its type, which spares a virtual call.
#[derive(Default)]
pub(crate) struct States(Vec<(TypeId, Box<dyn Any + Send>)>);

impl States {
    #[inline(always)]
    fn position<T: Any>(&self) -> Option<usize> {
        self.0.iter().position(|(id, _)| *id == TypeId::of::<T>())
    }

    #[inline(always)]
    pub fn get<T: Any>(&self) -> Option<&T> {
        // SAFETY: the value beside the type `T` is a `T`.
        Some(unsafe { &*ptr::from_ref(&*self.0[self.position::<T>()?].1).cast() })
    }

    #[inline(always)]
    pub fn get_mut<T: Any>(&mut self) -> Option<&mut T> {
        let position = self.position::<T>()?;
        // SAFETY: the value beside the type `T` is a `T`.
        Some(unsafe { &mut *ptr::from_mut(&mut *self.0[position].1).cast() })
    }

    /// The `T`, which is made on first use.
    #[inline(always)]
    pub fn entry<T: Any + Send + Default>(&mut self) -> &mut T {
        let position = self.position::<T>().unwrap_or_else(|| self.add::<T>());
        // SAFETY: the value beside the type `T` is a `T`.
        unsafe { &mut *ptr::from_mut(&mut *self.0[position].1).cast() }
    }

    #[cold]
    fn add<T: Any + Send + Default>(&mut self) -> usize {
        self.0.reserve_exact(1);
        self.0.push((TypeId::of::<T>(), Box::<T>::default()));
        self.0.len() - 1
    }
}
