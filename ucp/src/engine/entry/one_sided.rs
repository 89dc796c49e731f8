//! Posting puts, gets, atomic operations, fences and flushes.

use ucs::{Error, Result, Status};

use crate::data::{Cursor, Sink, Source};
use crate::engine::notice::{Completion, Posted};
use crate::engine::{EndpointId, Engine};
use crate::mem::AtomicRequest;
use crate::rma::flush::{self, Waiter};
use crate::rma::initiator::{self, Action, Request};
use crate::rma::order;
use crate::{AtomicOp, RemoteKey, Word};

/// One-sided operations. A post fails with `OutOfRange` past the region's end, with `InvalidAddress` without the
/// right, and with `InvalidParam` for a key of another peer. What only the owner can refuse, such as a put after an
/// unmap, fails the operation or the next flush.
impl Engine {
    /// Reads a key that the peer of `endpoint` has packed. It works on any endpoint to that peer's context.
    /// Bytes after the key's own end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged key; `Unreachable` for one of another context.
    pub fn unpack_key(&self, endpoint: EndpointId, packed: &[u8]) -> Result<RemoteKey> {
        let endpoint = self.driver.ledger.endpoints.get(endpoint).ok_or(Status::NotConnected)?;
        let key = RemoteKey::unpack(packed, endpoint.is_nearby())?;
        if endpoint.lane.is_some() && key.0.packed.context != endpoint.peer.context {
            return Err(Error::new(
                Status::Unreachable,
                format!("the key was not packed by the context of {}", endpoint.peer),
            ));
        }
        Ok(key)
    }

    /// Writes `source` at `offset` in the key's region. It is complete once `source` may be reused.
    #[inline(always)]
    pub fn put(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if self.put_at_once(to, key, offset, source) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, source.cursor.len())));
        }
        self.access(Request {
            to,
            key,
            offset,
            action: Action::Put,
            data: source.cursor,
            region: source.region,
            cookie,
        })
    }

    /// As [`put`](Self::put), for the parts of `list`, which is also what `source` reads.
    pub(crate) fn put_gathered(
        &mut self,
        to: EndpointId,
        (key, offset): (&RemoteKey, u64),
        (list, source): (&crate::GatherList, Source<'_>),
        cookie: u64,
    ) -> Result<Posted, Status> {
        let (driver, data) = (&mut self.driver, (list, source.cursor));
        match crate::rma::gather::post(
            &mut driver.ledger,
            &mut driver.ports,
            to,
            (key, offset),
            data,
            cookie,
        )? {
            Some(posted) => Ok(self.finish(posted)),
            None => self.put(to, key, offset, source, cookie),
        }
    }

    /// Fills `sink` from `offset` in the key's region.
    #[inline(always)]
    pub fn get(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if self.get_at_once(to, key, offset, sink) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, sink.cursor.len())));
        }
        self.access(Request {
            to,
            key,
            offset,
            action: Action::Get,
            data: sink.cursor,
            region: sink.region,
            cookie,
        })
    }

    /// Runs `op` on the aligned word at `offset` in the key's region, and writes the value before it to `old`,
    /// which is as long as the word.
    #[inline(always)]
    pub fn atomic<W: Word>(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp<W>,
        old: Option<Sink<'_>>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let (action, data) =
            (Action::Atomic(AtomicRequest::new(op)), old.map_or(Cursor::EMPTY, |sink| sink.cursor));
        self.access(Request { to, key, offset, action, data, region: None, cookie })
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn access(&mut self, request: Request<'_>) -> Result<Posted, Status> {
        match initiator::post(&mut self.driver.ledger, &mut self.driver.ports, request)? {
            done @ Posted::Done(_) => Ok(done),
            pending => Ok(self.finish(pending)),
        }
    }

    /// Makes each endpoint's later operations take effect after its earlier ones, messages included. Of a message that
    /// waits for its receive, only the envelope is ordered.
    #[inline]
    pub fn fence(&mut self) {
        order::fence_all(&mut self.driver.ledger);
    }

    /// Completes once the endpoint's earlier one-sided operations are over at the peer, and its earlier messages,
    /// apart from data that waits for a receive, would arrive without this process.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Result<Posted, Status> {
        if self.flush_at_once(endpoint) {
            return Ok(Posted::Done(Completion::immediate(cookie, endpoint, 0)));
        }
        self.driver.ledger.endpoints.open(endpoint)?;
        self.driver.ledger.make_room(endpoint)?;
        order::order_direct_accesses();
        let op = flush::start(&mut self.driver.ledger, endpoint, Waiter::User, cookie);
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Has the endpoint's next flush fail, for an operation whose failure nobody else will hear of.
    pub(crate) fn fail_next_flush(&mut self, endpoint: EndpointId, status: Status) {
        flush::fail_next(&mut self.driver.ledger, endpoint, status);
    }

    /// Fails the peer's later one-sided operations through this endpoint with `ConnectionReset`. A flush then waits
    /// for one that it is in the middle of. What an RDMA device does by itself stops only when the endpoint ends.
    pub fn revoke(&mut self, endpoint: EndpointId) {
        self.accept_waiting_lane(endpoint);
        crate::rma::revoke::start(&mut self.driver.ledger, &mut self.driver.ports, endpoint);
        self.driver.settle();
    }

    /// Flushes every endpoint.
    pub fn flush_all(&mut self, cookie: u64) -> Posted {
        order::order_direct_accesses();
        let op = flush::start_all(&mut self.driver.ledger, cookie);
        self.finish(Posted::Pending(op))
    }
}
