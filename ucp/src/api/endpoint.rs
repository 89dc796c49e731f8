//! The way to one peer. Each operation starts within its call, so the order of calls is the order of messages.

use std::fmt;

use ucs::{Error, Result};

use super::buffer::post::Post;
use super::call::{Reads, Tries, Writes, reads, tries, writes};
use super::shared::{Shared, Topic};
use crate::raw::{CloseMode, Engine, Source};
use crate::{
    AtomicOp, EndpointId, EndpointInfo, Envelope, Fits, GatherList, Mode, Operation, Outcome, Owned,
    ReceiveBuffer, Received, RemoteKey, Request, SendBuffer, Single, Stream, Tag, Word,
};

/// The way from a [`Worker`](crate::Worker) to one peer.
///
/// Dropping it [closes](Self::close) it, with the flush going on meanwhile. The one difference is
/// that a peer which has connected by address keeps its right to reach regions.
///
/// Methods that return a [`Request`] own their buffer until it is over. Those named `_blocking` borrow it, copy
/// no more than the others, and return once it is over or the worker's [timeout](crate::Worker::set_timeout) has
/// passed. An error names the peer, the local device and the likely cause.
#[doc(alias = "ucp_ep_h")]
pub struct Endpoint<M: Mode = Single> {
    shared: Shared<M>,
    id: EndpointId,
    /// Whether it is this handle's to close.
    is_owner: bool,
}

/// Tagged messages.
impl<M: Mode> Endpoint<M> {
    /// Sends a message, and gives `data` back once it may be reused. A long one waits for its receive.
    ///
    /// # Cancel safety
    /// If the request is dropped, the peer gets the whole message or none of it.
    #[doc(alias = "ucp_tag_send_nbx")]
    #[inline(always)]
    pub fn send<B: SendBuffer + Owned>(&self, tag: Tag, data: B) -> Request<B, M> {
        self.post(Operation::Send).send(data, self.tagged_at_once(tag), self.tagged(tag))
    }

    /// As [`send`](Self::send), and as cancel safe, but over only once a receive has matched the message.
    #[doc(alias = "ucp_tag_send_sync_nbx")]
    pub fn send_sync<B: SendBuffer + Owned>(&self, tag: Tag, data: B) -> Request<B, M> {
        self.post(Operation::Send)
            .read(data, |engine, source, cookie| engine.tag_send_sync(self.id, tag.0, source, cookie))
    }

    /// As [`send`](Self::send), blocking.
    #[inline(always)]
    pub fn send_blocking(&self, tag: Tag, data: impl SendBuffer) -> Result<()> {
        self.post(Operation::Send).send_blocking(data, self.tagged_at_once(tag), self.tagged(tag))
    }

    /// Sends a copy of `data`, and never waits. What cannot leave at once does so later.
    ///
    /// # Errors
    /// `NoResource`, having done nothing, while 256 KiB of such copies wait here: make progress and try again.
    #[inline]
    pub fn try_send(&self, tag: Tag, data: &[u8]) -> Result<()> {
        let at_once = |engine: &mut Engine, source: Source<'_>| engine.try_tag_send(self.id, tag.0, source);
        self.post(Operation::Send).read_copy(data, at_once, self.tagged(tag))
    }

    #[inline]
    fn tagged_at_once(&self, tag: Tag) -> impl Tries {
        tries(
            #[inline(always)]
            move |engine, source| engine.tag_send_at_once(self.id, tag.0, source),
        )
    }

    #[inline]
    fn tagged(&self, tag: Tag) -> impl Reads {
        reads(
            #[inline(always)]
            move |engine, source, cookie| engine.tag_send(self.id, tag.0, source, cookie),
        )
    }
}

/// Active messages.
impl<M: Mode> Endpoint<M> {
    /// Sends `data` to the peer's [handler](crate::Worker::on_active) or [inbox](crate::Worker::inbox).
    ///
    /// # Cancel safety
    /// If the request is dropped, the peer gets the whole message or none of it.
    #[doc(alias = "ucp_am_send_nbx")]
    #[inline(always)]
    pub fn send_active<'a, B: SendBuffer + Owned>(
        &self,
        to: impl Into<Envelope<'a>>,
        data: B,
    ) -> Request<B, M> {
        let to = to.into();
        self.post(Operation::ActiveSend).send(data, self.active_at_once(to), self.active(to))
    }

    /// As [`send_active`](Self::send_active), blocking.
    #[inline(always)]
    pub fn send_active_blocking<'a>(&self, to: impl Into<Envelope<'a>>, data: impl SendBuffer) -> Result<()> {
        let to = to.into();
        self.post(Operation::ActiveSend).send_blocking(data, self.active_at_once(to), self.active(to))
    }

    #[inline]
    fn active_at_once(&self, Envelope { id, header, flags }: Envelope<'_>) -> impl Tries {
        tries(
            #[inline(always)]
            move |engine, source| engine.am_send_at_once(self.id, id.0, header, source, flags),
        )
    }

    #[inline]
    fn active(&self, Envelope { id, header, flags }: Envelope<'_>) -> impl Reads {
        reads(
            #[inline(always)]
            move |engine, source, cookie| engine.am_send(self.id, id.0, header, source, flags, cookie),
        )
    }
}

/// The stream of bytes in each direction.
impl<M: Mode> Endpoint<M> {
    /// Appends `data` to the stream.
    ///
    /// # Cancel safety
    /// If the request is dropped, all of the bytes are appended or none.
    #[doc(alias = "ucp_stream_send_nbx")]
    pub fn stream_send<B: SendBuffer + Owned>(&self, data: B) -> Request<B, M> {
        self.post(Operation::StreamSend).read(data, self.streamed())
    }

    /// As [`stream_send`](Self::stream_send), blocking.
    pub fn stream_send_blocking(&self, data: impl SendBuffer) -> Result<()> {
        self.post(Operation::StreamSend).read_blocking(data, self.streamed())
    }

    /// Ends the outgoing stream after the bytes so far, which the peer reads as the end of the file. Later sends on it
    /// fail, while the incoming stream and all other operations go on.
    ///
    /// # Cancel safety
    /// It goes on if the request is dropped.
    pub fn stream_shutdown(&self) -> Request<(), M> {
        self.post(Operation::StreamSend).bare(|engine, cookie| engine.stream_shutdown(self.id, cookie))
    }

    /// Receives as many bytes as have arrived and fit, and at least one. A length of 0 means that the peer has
    /// shut its stream or closed the endpoint, and that all it sent has been received.
    ///
    /// # Cancel safety
    /// If the request is dropped, any bytes that it has go back to the front of the stream.
    #[doc(alias = "ucp_stream_recv_nbx")]
    pub fn stream_receive<B: ReceiveBuffer + Owned>(&self, buffer: B) -> Request<Received<B>, M> {
        self.post(Operation::StreamReceive).receive(buffer, self.unstreamed(1))
    }

    /// As [`stream_receive`](Self::stream_receive), and as cancel safe, but waits until `buffer` is full.
    /// If the stream ends part of the way, it fails with `ConnectionReset`.
    #[doc(alias = "UCP_STREAM_RECV_FLAG_WAITALL")]
    pub fn stream_receive_exact<B: ReceiveBuffer + Owned>(&self, buffer: B) -> Request<Received<B>, M> {
        self.post(Operation::StreamReceive).receive(buffer, self.unstreamed(usize::MAX))
    }

    /// As [`stream_receive`](Self::stream_receive), blocking. It returns the length.
    pub fn stream_receive_blocking(&self, buffer: impl ReceiveBuffer) -> Result<usize> {
        Ok(self.post(Operation::StreamReceive).write_blocking(buffer, self.unstreamed(1))?.len)
    }

    /// The stream, as a reader and writer of `std`, `futures` and tokio.
    pub fn into_stream(self) -> Stream<M> {
        Stream::new(self)
    }

    fn streamed(&self) -> impl Reads {
        reads(move |engine, source, cookie| engine.stream_send(self.id, source, cookie))
    }

    fn unstreamed(&self, unit: usize) -> impl Writes {
        writes(move |engine, sink, cookie| engine.stream_receive(self.id, sink, unit, cookie))
    }
}

/// One-sided operations, at an offset in the region that a key names.
///
/// They fail with `OutOfRange` past its end, and with `InvalidAddress` without the right. What only the owner can
/// refuse, such as a put after an unmap, fails the operation or the next flush.
///
/// # Cancel safety
/// Each goes on if its request is dropped.
impl<M: Mode> Endpoint<M> {
    /// Reads a key that this endpoint's peer has [packed](crate::Region::pack_key).
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged key, and `Unreachable` for another peer's.
    #[doc(alias = "ucp_ep_rkey_unpack")]
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        self.shared.peek(|state| state.engine.unpack_key(self.id, packed))
    }

    /// Writes `data`, and gives it back once it may be reused. It has landed after a [`flush`](Self::flush).
    #[doc(alias = "ucp_put_nbx")]
    #[inline]
    pub fn put<B: SendBuffer + Owned>(&self, key: &RemoteKey, offset: usize, data: B) -> Request<B, M> {
        self.post(Operation::Put).read(data, self.putting(key, offset))
    }

    /// As [`put`](Self::put), blocking.
    #[inline]
    pub fn put_blocking(&self, key: &RemoteKey, offset: usize, data: impl SendBuffer) -> Result<()> {
        self.post(Operation::Put).read_blocking(data, self.putting(key, offset))
    }

    /// As [`put`](Self::put), for the parts of `list`, which land one after another.
    ///
    /// Mapped memory gets one copy of each part. An RDMA device reads them where they lie, as many to a work request
    /// as it takes. Messages carry short parts as copies, and on TCP long ones with none.
    pub fn put_gathered(&self, key: &RemoteKey, offset: usize, list: GatherList) -> Request<GatherList, M> {
        self.post(Operation::Put).gather(list, |engine, list, cookie| {
            engine.put_gathered(self.id, (key, offset as u64), list, cookie)
        })
    }

    /// Fills `buffer`, and gives it back.
    #[doc(alias = "ucp_get_nbx")]
    #[inline]
    pub fn get<B: ReceiveBuffer + Owned>(&self, key: &RemoteKey, offset: usize, buffer: B) -> Request<B, M> {
        self.post(Operation::Get).write(buffer, self.getting(key, offset))
    }

    /// As [`get`](Self::get), blocking.
    #[inline]
    pub fn get_blocking(&self, key: &RemoteKey, offset: usize, buffer: impl ReceiveBuffer) -> Result<()> {
        self.post(Operation::Get).write_blocking(buffer, self.getting(key, offset)).map(drop)
    }

    /// Runs `op` on an aligned word. It has taken effect after a [`flush`](Self::flush).
    #[doc(alias = "ucp_atomic_op_nbx")]
    #[inline]
    pub fn atomic<W: Word>(&self, key: &RemoteKey, offset: usize, op: AtomicOp<W>) -> Request<(), M> {
        self.post(Operation::Atomic)
            .bare(|engine, cookie| engine.atomic(self.id, key, offset as u64, op, None, cookie))
    }

    /// Runs `op` on an aligned word, and gives the value that it had before.
    #[inline]
    pub fn fetch_atomic<W>(&self, key: &RemoteKey, offset: usize, op: AtomicOp<W>) -> Request<W, M>
    where
        W: Word + Outcome<Kept = ()>,
    {
        self.post(Operation::FetchAtomic)
            .fetch(|engine, old, cookie| engine.atomic(self.id, key, offset as u64, op, Some(old), cookie))
    }

    /// Makes later operations, messages included, take effect after earlier ones. It is [the worker's](crate::Worker::fence).
    #[inline]
    pub fn fence(&self) {
        self.shared.enter(|state| state.engine.fence());
    }

    /// Is over once earlier one-sided operations are over at the peer, and earlier messages are on their way,
    /// apart from data that waits for a receive.
    #[doc(alias = "ucp_ep_flush_nbx")]
    #[inline]
    pub fn flush(&self) -> Request<(), M> {
        self.post(Operation::Flush).bare(|engine, cookie| engine.flush(self.id, cookie))
    }

    #[inline]
    fn putting(&self, key: &RemoteKey, offset: usize) -> impl Reads {
        reads(
            #[inline(always)]
            move |engine, source, cookie| engine.put(self.id, key, offset as u64, source, cookie),
        )
    }

    #[inline]
    fn getting(&self, key: &RemoteKey, offset: usize) -> impl Writes {
        writes(
            #[inline(always)]
            move |engine, sink, cookie| engine.get(self.id, key, offset as u64, sink, cookie),
        )
    }
}

/// Its state, its failure and its end.
impl<M: Mode> Endpoint<M> {
    pub(super) fn owned(shared: &Shared<M>, id: EndpointId) -> Self {
        Self { shared: shared.clone(), id, is_owner: true }
    }

    #[inline]
    pub(super) fn borrowed(shared: &Shared<M>, id: EndpointId) -> Self {
        Self { shared: shared.clone(), id, is_owner: false }
    }

    /// What its messages name as their sender.
    #[inline]
    pub fn id(&self) -> EndpointId {
        self.id
    }

    /// Its peer, route, protocols and counters, unless its worker has been shut down.
    pub fn info(&self) -> Option<EndpointInfo> {
        self.shared.peek(|state| state.engine.endpoint_info(self.id))
    }

    /// Its peer and route, in the words of error messages, unless it has gone.
    pub fn peer_name(&self) -> Option<String> {
        self.info().as_ref().map(super::report::whereabouts)
    }

    /// Why it has failed, if it has.
    ///
    /// This call and the next two also ask for a peer that goes silent to count as dead. On UD, one that nothing
    /// waits for is otherwise taken to be stopped.
    pub fn error(&self) -> Option<Error> {
        self.shared.peek(|state| state.watch_endpoint(self.id))
    }

    /// Waits until it fails, as it does when its peer dies, and says why. This is cancel safe.
    pub async fn failed(&self) -> Error {
        self.shared.until(Topic::Failure(self.id), |state| state.watch_endpoint(self.id)).await
    }

    /// Has `handler` called, in place of any earlier one, by whoever makes progress once this endpoint has failed.
    #[doc(alias = "ucp_err_handler_t")]
    pub fn on_error(&self, handler: impl FnOnce(Error) + Fits<M> + 'static) {
        let handler = handler.into_once();
        drop(self.shared.enter(|state| {
            if state.is_shut_down {
                return Some(handler);
            }
            let former = state.callbacks.error_handlers.insert(self.id, handler);
            if let Some(error) = state.watch_endpoint(self.id) {
                state.callbacks.endpoint_failed(self.id, error);
            }
            former
        }));
    }

    /// Drops its connections as a fault would, to try out what a program does then.
    /// It [heals](crate::ConnectOptions::heal), or fails.
    pub fn break_lanes(&self) {
        self.shared.enter(|state| state.engine.break_lanes(self.id));
    }

    /// Gives it up in good order: the request is over when a [`flush`](Self::flush) would be, and the peer reads
    /// the end of the stream. Sends that wait for their receives go on, as does closing if the request is dropped.
    ///
    /// After that the peer's one-sided operations through its end fail, whether or not it makes progress. Those that
    /// an RC device does by itself stop only with the connection, which [`abort`](Self::abort) ends at once.
    #[doc(alias = "ucp_ep_close_nbx")]
    pub fn close(mut self) -> Request<(), M> {
        self.revoke_and_end(CloseMode::Flush)
    }

    /// Breaks the connection, if there is one, which the peer sees as a failure. Its operations fail with `Canceled`, and
    /// the request is over after them. That goes on if the request is dropped.
    ///
    /// After that the peer reaches no region through its end, whether or not it makes progress. So the request waits
    /// for a peer that is stopped in the middle of an access to mapped memory.
    #[doc(alias = "UCP_EP_CLOSE_FLAG_FORCE")]
    pub fn abort(mut self) -> Request<(), M> {
        self.revoke_and_end(CloseMode::Force)
    }

    fn revoke_and_end(&mut self, mode: CloseMode) -> Request<(), M> {
        if self.is_owner {
            self.shared.enter(|state| state.engine.revoke(self.id));
        }
        self.end(mode)
    }

    fn end(&mut self, mode: CloseMode) -> Request<(), M> {
        if !std::mem::take(&mut self.is_owner) {
            return self.flush();
        }
        drop(self.shared.peek(|state| {
            state.watches.endpoints.remove(&self.id);
            state.callbacks.error_handlers.remove(&self.id)
        }));
        self.post(Operation::Close).bare(|engine, cookie| engine.close(self.id, mode, cookie))
    }

    pub(super) fn shared(&self) -> &Shared<M> {
        &self.shared
    }

    #[inline]
    pub(super) fn post(&self, operation: Operation) -> Post<'_, M> {
        Post { shared: &self.shared, operation, endpoint: self.id }
    }
}

impl<M: Mode> Drop for Endpoint<M> {
    #[inline]
    fn drop(&mut self) {
        if self.is_owner {
            _ = self.end(CloseMode::Flush).detach();
        }
    }
}

impl<M: Mode> fmt::Debug for Endpoint<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.id).finish()
    }
}
