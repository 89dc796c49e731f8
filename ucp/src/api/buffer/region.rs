//! Regions and their slices as buffers. Each is checked for the right that its operation needs.

use std::ops::{Bound, RangeBounds};

use ucs::mem::{Access, Span};
use ucs::{Error, Result, Status};

use super::contiguous::{Contiguous, ContiguousMut, Extent};
use crate::Region;

/// Part of a [`Region`], as a buffer. It shares the region's registration, and keeps the region mapped.
#[derive(Clone, Debug)]
pub struct RegionSlice {
    region: Region,
    span: Span,
}

impl Region {
    /// The bytes in `range`, to send from or receive into with no lookup.
    ///
    /// # Errors
    /// `OutOfRange` if they are not all inside.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<RegionSlice> {
        Ok(RegionSlice { span: narrow(self.span(), range)?, region: self.clone() })
    }

    #[inline]
    fn extent_of(&self, span: Span, right: Access) -> Result<Extent<'_>> {
        if self.access().contains(right) { Ok(Extent(span, Some(self))) } else { Err(self.lacks(right)) }
    }

    #[cold]
    fn lacks(&self, right: Access) -> Error {
        Error::new(Status::InvalidAddress, format!("cannot use {self:?} as a buffer that needs {right:?}"))
    }
}

impl RegionSlice {
    /// The bytes in `range` of this slice.
    ///
    /// # Errors
    /// `OutOfRange` if they are not all inside.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        Ok(Self { span: narrow(self.span, range)?, region: self.region.clone() })
    }

    /// The region that it is part of.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// Where it starts in its region.
    pub fn offset(&self) -> usize {
        self.span.address() - self.region.span().address()
    }

    /// Its length.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.span.is_empty()
    }
}

#[inline]
fn narrow(span: Span, range: impl RangeBounds<usize>) -> Result<Span> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => span.len(),
    };
    end.checked_sub(start).and_then(|len| span.get(start, len)).ok_or_else(|| {
        Error::new(Status::OutOfRange, format!("cannot slice {start}..{end} from {} bytes", span.len()))
    })
}

impl Contiguous for Region {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        self.extent_of(self.span(), Access::LOCAL_READ)
    }
}

impl ContiguousMut for Region {
    #[inline]
    fn extent_mut(&mut self) -> Result<Extent<'_>> {
        self.extent_of(self.span(), Access::LOCAL_WRITE)
    }
}

impl Contiguous for RegionSlice {
    #[inline]
    fn extent(&self) -> Result<Extent<'_>> {
        self.region.extent_of(self.span, Access::LOCAL_READ)
    }
}

impl ContiguousMut for RegionSlice {
    #[inline]
    fn extent_mut(&mut self) -> Result<Extent<'_>> {
        self.region.extent_of(self.span, Access::LOCAL_WRITE)
    }
}
