//! The pages of a region that a lease opens to one peer, which sees them one after another from offset 0.

use std::ops::Range;
use std::sync::Arc;

use ucs::mem::{Access, Gate, Span};
use ucs::{Error, Result, Status};

use super::packed::PackedKey;
use super::{Context, Memory};

pub(crate) struct Grant {
    pub memory: Arc<Memory>,
    /// Stands before each touch of the pages for the peer.
    pub gate: Arc<Gate>,
    access: Access,
    /// Where each run of pages ends as the peer sees them, and where it ends in the region.
    ends: Vec<(usize, usize)>,
}

impl Grant {
    /// `pages` are ranges of `within`, which lies in `memory`.
    pub fn new(
        memory: Arc<Memory>,
        within: Span,
        pages: impl IntoIterator<Item = Range<usize>>,
        access: Access,
    ) -> Result<Self> {
        if access.is_empty() || !(Access::REMOTE_READ | Access::REMOTE_WRITE).contains(access) {
            let message = format!("a lease grants REMOTE_READ, REMOTE_WRITE or both, and not {access:?}");
            return Err(Error::new(Status::InvalidParam, message));
        }
        let (needed, start) = (own_rights(access), within.address() - memory.span.address());
        let (mut ends, mut total) = (Vec::<(usize, usize)>::new(), 0_usize);
        for (index, page) in pages.into_iter().enumerate() {
            let refuse =
                |status, why| Error::new(status, format!("page {index} of the lease, {page:?}, {why}"));
            if page.start > page.end || page.end > within.len() {
                return Err(refuse(Status::OutOfRange, format!("is not within {} bytes", within.len())));
            }
            let (offset, len) = (start + page.start, page.len());
            (memory.range(offset as u64, len as u64, needed))
                .map_err(|status| refuse(status, format!("lacks {needed:?}")))?;
            total = total.checked_add(len).ok_or(Status::ExceedsLimit)?;
            ends.pop_if(|&mut (_, end)| end == offset && len > 0);
            ends.try_reserve(1).map_err(|_| Status::NoMemory)?;
            ends.extend((len > 0).then_some((total, offset + len)));
        }
        Ok(Self { memory, gate: Arc::default(), access, ends })
    }

    fn len(&self) -> usize {
        self.ends.last().map_or(0, |&(end, _)| end)
    }

    /// The key that names it by `id`. It opens no way but messages to the owner.
    pub fn pack_key(&self, context: &Context, id: u64) -> Result<Vec<u8>> {
        let first = self.ends.first().map_or(0, |(len, end)| end - len);
        let key = PackedKey {
            context: context.0.id,
            region: id,
            base: (self.memory.span.address() + first) as u64,
            len: self.len() as u64,
            memory_type: self.memory.memory_type(),
            access: self.access,
            is_lease: true,
            ..PackedKey::default()
        };
        key.to_bytes()
    }

    /// Where the peer's `len` bytes at `offset` lie in the region, if it has `right` over them.
    pub fn locate(
        &self,
        (offset, len): (u64, usize),
        right: Access,
    ) -> Result<impl Iterator<Item = (usize, usize)>, Status> {
        let mut at = offset as usize;
        let end = at.checked_add(len).filter(|&end| end <= self.len()).ok_or(Status::OutOfRange)?;
        if !self.access.contains(right) {
            return Err(Status::InvalidAddress);
        }
        let first = self.ends.partition_point(|&(seen_end, _)| seen_end <= at);
        Ok(self.ends[first..].iter().map_while(move |&(seen_end, region_end)| {
            let from = std::mem::replace(&mut at, seen_end.min(end));
            (from < end).then(|| (region_end - (seen_end - from), at - from))
        }))
    }
}

/// What the owner needs over pages that it reads or writes for a peer with these `rights`.
pub(crate) fn own_rights(rights: Access) -> Access {
    let mut own = Access::empty();
    own.set(Access::LOCAL_READ, rights.contains(Access::REMOTE_READ));
    own.set(Access::LOCAL_WRITE, rights.contains(Access::REMOTE_WRITE));
    own
}
