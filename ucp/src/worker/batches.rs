//! Posting batches, and granting and revoking leases.

use std::ops::Range;

use ucs::mem::Access;
use ucs::{Error, Result, Status};
use uct::Direction;

use super::Engine;
use crate::core::{Completion, EndpointId, Operation, Posted};
use crate::dt::{Batch, Cursor, Source};
use crate::mem::Grant;
use crate::proto::batch::LEAST_SHARED;
use crate::proto::rma::lease::{self, LeaseId};

/// Batches and leases.
impl Engine {
    /// Puts or gets each segment of `batch`. It is complete once all its bytes are in place and its notification has left.
    ///
    /// Keep a clone of the batch until then, or its regions may be unmapped in the middle of a call to the engine.
    pub fn transfer_batch(
        &mut self,
        to: EndpointId,
        batch: &Batch,
        direction: Direction,
        cookie: u64,
    ) -> Result<Posted, Status> {
        batch.check_rights(direction).map_err(|error| error.status())?;
        self.learn_presence(to, batch.byte_len() >= LEAST_SHARED);
        self.post(
            to,
            Operation::Batch(batch.clone(), direction),
            (0, Cursor::spent(batch.byte_len()), None),
            cookie,
        )
    }

    /// Lets the peer of `to` reach `pages`, which are ranges of `memory`, and returns the lease and its packed key. The
    /// memory is [in a region](Source::in_region), and is promised until the lease's revocation or the endpoint is over.
    ///
    /// # Errors
    /// `OutOfRange` or `InvalidAddress`, which name the page; `InvalidParam` for rights other than reading and writing, and
    /// for memory that is in no region of this context; and why the endpoint has failed.
    pub fn grant(
        &mut self,
        to: EndpointId,
        memory: Source<'_>,
        pages: &[Range<usize>],
        access: Access,
    ) -> Result<(LeaseId, Vec<u8>)> {
        let place = memory.region.zip(memory.cursor.addresses());
        let (memory, span) = place
            .and_then(|(region, span)| Some((region.memory_holding(span, self.context())?, span)))
            .ok_or_else(|| {
                Error::new(
                    Status::InvalidParam,
                    "only memory that this worker's context has mapped can be granted",
                )
            })?;
        if let Some(error) = self.endpoint_error(to) {
            return Err(error.clone().context("cannot grant a lease"));
        }
        lease::grant(&mut self.core, to, Grant::new(memory, span, pages.iter().cloned(), access)?)
    }

    /// Ends a lease of the endpoint `of`. It is complete once nothing touches the pages for the peer, and needs nothing of the
    /// peer. That holds of any completion, and of an endpoint that has gone.
    pub fn revoke_lease(&mut self, of: EndpointId, lease: LeaseId, cookie: u64) -> Posted {
        let request = lease::revoke(&mut self.core, (of, lease), self.ifaces.now(), cookie);
        self.note_other_work();
        request.map_or(Posted::Done(Completion::immediate(cookie, of, 0)), Posted::Pending)
    }
}
