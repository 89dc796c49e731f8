//! Lists of ranges in regions, which one put gathers.
//!
//! Every part lies inside a readable region that the list holds, so its bytes stay mapped and registered.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::mem::{Access, Span, cache};
use ucs::{Error, Result, Status};
use uct::{AnyEp, Ep, Local, Post, Remote, Token};

use super::Window;
use crate::mem::{Context, Region};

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
    /// `OutOfRange`, also if there is no such region; `InvalidAddress` without [`Access::LOCAL_READ`];
    /// `Unsupported` in a GPU's memory, whose slices go in a [`Vectored`](crate::Vectored) instead.
    #[inline]
    pub fn push(&mut self, region: usize, offset: usize, len: usize) -> Result<()> {
        let home = self.regions.get(region).ok_or_else(|| self.lacks(region))?;
        let span =
            Span::new(home.window(offset, len, Access::LOCAL_READ)?.start(len, Access::LOCAL_READ), len);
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
            let message = format!("cannot gather {} bytes into a buffer of {}", self.len, out.len());
            return Err(Error::new(Status::InvalidParam, message));
        }
        // SAFETY: `out` is long enough, and no slice is part of a region.
        unsafe { self.copy_to(out.as_mut_ptr()) };
        Ok(())
    }

    /// Copies its bytes to the front of a peer's mapped region.
    pub(crate) fn put(&self, target: Window<'_>) {
        // SAFETY: `start` gives so many bytes that are mapped and writable, and no region lies in a peer's mapping.
        unsafe { self.copy_to(target.start(self.len, Access::REMOTE_WRITE)) };
    }

    /// # Safety
    /// `len()` bytes at `to` are writable, and lie in none of the parts.
    unsafe fn copy_to(&self, mut to: *mut u8) {
        self.parts.iter().take(PARTS_AHEAD).for_each(prefetch);
        for (index, part) in self.parts.iter().enumerate() {
            self.parts.get(index + PARTS_AHEAD).into_iter().for_each(prefetch);
            // SAFETY: the part is mapped and readable, and the caller promises room at `to` for all of them.
            unsafe {
                ucs::mem::copy(part.as_ptr(), to, part.len());
                to = to.add(part.len());
            }
        }
    }

    pub(crate) fn parts(&self) -> &[Span] {
        &self.parts
    }
}

/// What is left to post of a list, which is valid until its put is over. Each part has its local key.
pub(crate) struct Parts(VecDeque<(Span, u32)>);

impl Parts {
    /// The most parts that a transport is given at a time.
    const BATCH: usize = 32;

    /// The parts, cut wherever their key in `domain` changes. `None` unless it has a key for every byte.
    pub fn new(list: &GatherList, context: &Context, domain: u8) -> Option<Self> {
        let mut parts = VecDeque::with_capacity(list.part_count());
        for (&(mut rest), &home) in list.parts.iter().zip(&list.homes) {
            let local_key = list.regions[home].local_key(context, domain)?;
            while !rest.is_empty() {
                let (word, run) = local_key.at(rest.address() as u64)?;
                let len = rest.len().min(run);
                parts.push_back((rest.slice(0, len), word));
                rest = rest.slice(len, rest.len() - len);
            }
        }
        Some(Self(parts))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts as many of the next `most` bytes as one post takes, passes over them, and returns how many they are.
    pub fn put(
        &mut self,
        mut ep: AnyEp<'_>,
        target: Remote,
        mut most: usize,
        token: Token,
    ) -> Result<(Post, usize), Status> {
        let fit = |&(part, key): &(Span, u32)| {
            let len = part.len().min(most);
            most -= len;
            (len > 0).then(|| Local::new(part.slice(0, len), Some(key)))
        };
        let batch: SmallVec<[_; Self::BATCH]> = self.0.iter().take(Self::BATCH).map_while(fit).collect();
        // SAFETY: the list keeps its regions registered until its put is over, and the peer gave out the key.
        let (post, count) = unsafe { ep.put_gathered(&batch, target, token) }?;
        let lens =
            batch.iter().take(if post == Post::Full { 0 } else { count }).map(|local| local.span.len());
        for len in lens.clone() {
            let (part, _) = &mut self.0[0];
            *part = part.slice(len, part.len() - len);
            self.0.pop_front_if(|(part, _)| part.is_empty());
        }
        Ok((post, lens.sum()))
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
