//! Batches and leases: moving many pages in one call, and lending pages to one peer.

use std::ops::Range;

use bytes::Bytes;
use uct::Direction;

use crate::{Access, Batch, Endpoint, Failed, Grantable, Lease, Mode, Operation, Request, Tag};

impl Batch {
    /// Has `message` sent under `tag` once all the bytes are in place, and not at all if the batch fails. It is a tagged
    /// message like any other, but for its place among them, which is not that of the batch's post.
    #[must_use]
    pub fn notifying(mut self, tag: Tag, message: impl Into<Bytes>) -> Self {
        self.set_notification(tag.0, message.into());
        self
    }

    /// Whether this process may write all of its local regions, as a get has to.
    pub fn is_writable(&self) -> bool {
        self.sections().iter().all(|section| section.region.access().contains(Access::LOCAL_WRITE))
    }
}

/// Batches and leases.
impl<M: Mode> Endpoint<M> {
    /// Writes each segment of `batch` to the peer, and gives the batch back once all of them are in the peer's memory.
    ///
    /// It takes effect after earlier accesses to the same regions, and before later ones. Only two of these that are under
    /// way at once need a [fence](Self::fence) for that. One that fails may have moved some bytes, and moves no more.
    ///
    /// # Cancel safety
    /// It goes on if the request is dropped.
    pub fn put_batch(&self, batch: Batch) -> Request<Batch, M> {
        self.transfer(batch, Operation::Put, Direction::Put)
    }

    /// As [`put_batch`](Self::put_batch), but reads each segment from the peer.
    pub fn get_batch(&self, batch: Batch) -> Request<Batch, M> {
        self.transfer(batch, Operation::Get, Direction::Get)
    }

    fn transfer(&self, batch: Batch, operation: Operation, direction: Direction) -> Request<Batch, M> {
        let checked = batch.check_rights(direction);
        self.post(operation).batch(batch, checked, |engine, batch, cookie| {
            engine.transfer_batch(self.id(), batch, direction, cookie)
        })
    }

    /// Lets this endpoint's peer read or write `buffer`, as `access` says, until the lease is revoked. Nothing is
    /// registered for that, and the buffer's region needs no remote rights.
    ///
    /// # Errors
    /// `InvalidParam` for any right but [`Access::REMOTE_READ`] and [`Access::REMOTE_WRITE`], or a buffer of another
    /// context's; `InvalidAddress` if this process may not read or write it so itself; and why the endpoint has failed.
    pub fn grant<B: Grantable>(&self, buffer: B, access: Access) -> Result<Lease<B, M>, Failed<B>> {
        let whole = 0..buffer.place().len();
        self.grant_pages(buffer, [whole], access)
    }

    /// As [`grant`](Self::grant), for just these ranges of `buffer`, of any sizes and in any order.
    ///
    /// # Errors
    /// Also `OutOfRange`, which names the first range that is not within it.
    pub fn grant_pages<B: Grantable>(
        &self,
        buffer: B,
        pages: impl IntoIterator<Item = Range<usize>>,
        access: Access,
    ) -> Result<Lease<B, M>, Failed<B>> {
        Lease::new((self.shared(), self.id()), buffer, &Vec::from_iter(pages), access)
    }
}
