//! Rights that one peer has to some pages, until they are revoked.
//!
//! A lease owns its buffer, and gives that back only through its revocation. Forgotten, it leaks the buffer.

use std::fmt;
use std::ops::Range;

use ucs::mem::{Access, Span};

use super::Parked;
use super::post::Post;
use crate::api::shared::Shared;
use crate::raw::{LeaseId, Source};
use crate::{Block, EndpointId, Failed, Mode, Operation, Owned, Region, RegionSlice, Request, Single};

/// What can be [granted](crate::Endpoint::grant): a [`Region`], a [`RegionSlice`] or a [`Block`].
pub trait Grantable: Placed + Owned + 'static {}

impl<B: Placed + Owned + 'static> Grantable for B {}

pub trait Placed {
    fn place(&self) -> Place<'_>;
}

/// A buffer's bytes, and the region that holds them. Users must not get at a pool's, which holds other blocks too.
pub struct Place<'a>(Span, &'a Region);

impl Place<'_> {
    pub(in crate::api) fn len(&self) -> usize {
        self.0.len()
    }
}

impl Placed for Region {
    fn place(&self) -> Place<'_> {
        Place(self.span(), self)
    }
}

impl Placed for RegionSlice {
    fn place(&self) -> Place<'_> {
        Place(self.region().span().slice(self.offset(), self.len()), self.region())
    }
}

impl Placed for Block {
    fn place(&self) -> Place<'_> {
        Place(Span::of(self), self.region())
    }
}

/// The rights of one endpoint's peer to some pages of a buffer. Dropping it [revokes](Self::revoke) them, and the worker
/// then drops the buffer.
#[must_use = "dropping a lease revokes it"]
pub struct Lease<B: Grantable, M: Mode = Single> {
    shared: Shared<M>,
    endpoint: EndpointId,
    id: LeaseId,
    key: Vec<u8>,
    /// Taken by the revocation.
    buffer: Option<Parked<B>>,
}

impl<B: Grantable, M: Mode> Lease<B, M> {
    pub(in crate::api) fn new(
        (shared, endpoint): (&Shared<M>, EndpointId),
        buffer: B,
        pages: &[Range<usize>],
        access: Access,
    ) -> Result<Self, Failed<B>> {
        let mut buffer = Parked::new(buffer);
        let Place(span, region) = buffer.get().place();
        // SAFETY: the lease keeps the buffer unused, and with it the region, until its revocation is over.
        let memory = unsafe { Source::contiguous(span) }.in_region(region);
        match shared.enter(|state| state.engine.grant(endpoint, memory, pages, access)) {
            Ok((id, key)) => Ok(Self { shared: shared.clone(), endpoint, id, key, buffer: Some(buffer) }),
            Err(error) => Err(Failed { error, buffer: buffer.into_inner(), len: 0 }),
        }
    }

    /// What the peer [unpacks](crate::Endpoint::unpack_key). It then has the pages one after another, from offset 0, for
    /// puts, gets and batches on its end of the endpoint. To any other it is of no use.
    pub fn key(&self) -> &[u8] {
        &self.key
    }

    /// Ends the peer's rights, and gives the buffer back. Once the request is over, with any result, nothing reads or
    /// writes the pages for the peer, whether that is running, stopped or dead. Its accesses fail with `InvalidAddress`.
    ///
    /// It is over at once, unless this side's card is in the middle of a transfer for the lease.
    ///
    /// # Cancel safety
    /// It goes on if the request is dropped.
    pub fn revoke(mut self) -> Request<B, M> {
        self.end().expect("a lease has its buffer")
    }

    fn end(&mut self) -> Option<Request<B, M>> {
        let post = Post { shared: &self.shared, operation: Operation::Revoke, endpoint: self.endpoint };
        let buffer = self.buffer.take()?;
        Some(post.without_fail(buffer, |engine, cookie| engine.revoke_lease(self.endpoint, self.id, cookie)))
    }
}

impl<B: Grantable, M: Mode> Drop for Lease<B, M> {
    fn drop(&mut self) {
        drop(self.end());
    }
}

impl<B: Grantable, M: Mode> fmt::Debug for Lease<B, M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("endpoint", &self.endpoint).finish_non_exhaustive()
    }
}
