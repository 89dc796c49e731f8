//! Values that protocols keep with an endpoint or a worker, each found by its type.

use std::any::{Any, TypeId};

/// It takes no memory until a protocol has used it.
#[derive(Default)]
pub(crate) struct States(Vec<(TypeId, Box<dyn Any + Send>)>);

impl States {
    #[inline]
    fn position<T: Any>(&self) -> Option<usize> {
        self.0.iter().position(|(id, _)| *id == TypeId::of::<T>())
    }

    #[inline]
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.0[self.position::<T>()?].1.downcast_ref()
    }

    #[inline]
    pub fn get_mut<T: Any>(&mut self) -> Option<&mut T> {
        self.position::<T>().and_then(|position| self.0[position].1.downcast_mut())
    }

    /// The `T`, which is made on first use.
    #[inline]
    pub fn entry<T: Any + Send + Default>(&mut self) -> &mut T {
        let position = self.position::<T>().unwrap_or_else(|| self.add::<T>());
        self.0[position].1.downcast_mut().expect("a value under its own type")
    }

    #[cold]
    fn add<T: Any + Send + Default>(&mut self) -> usize {
        self.0.reserve_exact(1);
        self.0.push((TypeId::of::<T>(), Box::<T>::default()));
        self.0.len() - 1
    }
}
