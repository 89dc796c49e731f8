//! Lists of ranges in regions, which one put gathers.
//!
//! Every part lies inside a readable region that the list holds, so its bytes stay mapped and registered.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use ucs::mem::{Access, Span, cache};
use ucs::{Error, Result, Status};

use crate::Region;

/// How many parts ahead a copy asks for memory, and how much of each. The CPU follows a longer part by itself.
const PARTS_AHEAD: usize = 4;
const BYTES_AHEAD: usize = 512;

/// Ranges of [`Region`]s, in order, for [`Endpoint::put_gathered`](crate::Endpoint::put_gathered).
///
/// A part names its region by its position in a table that lists share, so adding one takes no lock, lookup or
/// atomic instruction.
///
/// ```
/// # let context = ucp::Context::builder().config(ucp::Config::default().with("TLS", "self")?).build()?;
/// let region = context.map(*b"0123456789", ucp::MapOptions::new())?;
/// let mut list = ucp::GatherList::new(vec![region].into());
/// for offset in [6, 8, 0] {
///     list.push(0, offset, 2)?;
/// }
/// let mut bytes = [0; 6];
/// list.read(&mut bytes)?;
/// assert_eq!((list.part_count(), &bytes), (2, b"678901"));
/// # Ok::<(), ucp::Error>(())
/// ```
#[derive(Clone)]
#[doc(alias = "ibv_sge")]
pub struct GatherList {
    regions: Arc<Vec<Region>>,
    /// None is empty.
    parts: Vec<Span>,
    /// The position in `regions` of each part's region.
    homes: Vec<usize>,
    len: usize,
}

impl GatherList {
    /// An empty list, whose parts will lie in `regions`.
    pub fn new(regions: Arc<Vec<Region>>) -> Self {
        Self::with_capacity(regions, 0)
    }

    /// As [`new`](Self::new), with room for so many `parts`.
    pub fn with_capacity(regions: Arc<Vec<Region>>, parts: usize) -> Self {
        Self { regions, parts: Vec::with_capacity(parts), homes: Vec::with_capacity(parts), len: 0 }
    }

    /// Adds the `len` bytes at `offset` in the region at position `region`. If they follow the last part, they join it.
    ///
    /// # Errors
    /// `OutOfRange`, also if there is no such region; `InvalidAddress` without [`Access::LOCAL_READ`].
    #[inline]
    pub fn push(&mut self, region: usize, offset: usize, len: usize) -> Result<()> {
        let home = self.regions.get(region).ok_or_else(|| self.lacks(region))?;
        let span = home.local_range(offset, len, Access::LOCAL_READ)?;
        self.len = self.len.checked_add(len).ok_or(Status::ExceedsLimit)?;
        match self.parts.last_mut() {
            _ if len == 0 => {}
            Some(last) if last.end() == span.address() && self.homes.last() == Some(&region) => {
                *last = Span::new(last.as_ptr(), last.len() + len);
            }
            _ => {
                self.parts.push(span);
                self.homes.push(region);
            }
        }
        Ok(())
    }

    #[cold]
    fn lacks(&self, region: usize) -> Error {
        let count = self.regions.len();
        Error::new(Status::OutOfRange, format!("cannot gather from region {region} in a table of {count}"))
    }

    /// Removes every part, and keeps the room for them.
    pub fn clear(&mut self) {
        self.parts.clear();
        self.homes.clear();
        self.len = 0;
    }

    /// The bytes in all parts.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// How many parts it has, with those that have been joined counted once.
    pub fn part_count(&self) -> usize {
        self.parts.len()
    }

    /// Copies its bytes into `out`, as [`Region::read`] does.
    ///
    /// # Errors
    /// `InvalidParam` if `out` has another length.
    pub fn read(&self, out: &mut [u8]) -> Result<()> {
        if out.len() != self.len {
            let story = format!("cannot gather {} bytes into a buffer of {}", self.len, out.len());
            return Err(Error::new(Status::InvalidParam, story));
        }
        // SAFETY: `out` is long enough, and no slice is part of a region.
        unsafe { self.copy_to(out.as_mut_ptr()) };
        Ok(())
    }

    /// # Safety
    /// `len()` bytes at `to` are writable, and lie in none of the parts.
    pub(crate) unsafe fn copy_to(&self, mut to: *mut u8) {
        self.parts.iter().take(PARTS_AHEAD).for_each(prefetch);
        for (index, part) in self.parts.iter().enumerate() {
            self.parts.get(index + PARTS_AHEAD).into_iter().for_each(prefetch);
            // SAFETY: the part is mapped and readable, and the caller promises the rest.
            unsafe {
                ucs::mem::copy(part.as_ptr(), to, part.len());
                to = to.add(part.len());
            }
        }
    }

    pub(crate) fn parts(&self) -> &[Span] {
        &self.parts
    }

    /// Each part's region.
    pub(crate) fn homes(&self) -> impl Iterator<Item = &Region> {
        self.homes.iter().map(|&home| &self.regions[home])
    }
}

#[inline(always)]
fn prefetch(part: &Span) {
    for offset in (0..part.len().min(BYTES_AHEAD)).step_by(cache::LINE) {
        cache::prefetch(part.as_ptr().wrapping_add(offset));
    }
}

impl fmt::Debug for GatherList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GatherList({} bytes in {} parts)", self.len, self.parts.len())
    }
}
