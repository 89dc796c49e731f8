//! Posting puts, gets, atomic operations, fences and flushes.

use std::borrow::Cow;
use std::time::Instant;

use ucs::mem::Access;
use ucs::{Error, Result, Status};
use uct::Features;

use super::Engine;
use crate::core::{
    Action, Completion, EndpointId, Flags, Operation, Posted, RemoteAccess, order_direct_accesses,
};
use crate::dt::{AnyAtomic, AtomicOp, Cursor, GatherList, Sink, Source, Word};
use crate::mem::{Region, RemoteKey};
use crate::proto::rma::{attach, direct, emulated};
use crate::proto::{amo, flush};

/// One-sided operations. A post fails with `OutOfRange` past the region's end, with `InvalidAddress` without the
/// right, and with `InvalidParam` for a key of another peer. What only the owner can refuse, such as a put after an
/// unmap, fails the operation or the next flush.
impl Engine {
    /// Reads a key that the peer of `endpoint` has packed. It works on any endpoint to that peer's context, and is as good
    /// before the endpoint has a connection as after. Bytes after the key's own end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged key; `Unreachable` for one of another context.
    pub fn unpack_key(&self, endpoint: EndpointId, packed: &[u8]) -> Result<RemoteKey> {
        let endpoint = self.core.endpoints.get(endpoint).ok_or(Status::NotConnected)?;
        let has_no_route = endpoint.lanes.is_empty() && !endpoint.is(Flags::UNUSED);
        let may_be_nearby =
            has_no_route && self.ifaces.infos.iter().any(|info| info.has(Features::SHARED_MEMORY));
        let key = RemoteKey::unpack(packed, endpoint.is(Flags::NEARBY) || may_be_nearby)?;
        if !endpoint.takes(&key) {
            let message = format!("the key was not packed by the context of {}", endpoint.peer);
            return Err(Error::new(Status::Unreachable, message));
        }
        Ok(key)
    }

    /// Writes `source` at `offset` in the key's region. It is complete once `source` may be reused.
    #[inline]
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
        self.access(to, (key, offset, Action::Put), (source.cursor, source.region, None), cookie)
    }

    /// As [`put`](Self::put), for the parts of `list`, which is also what `source` reads.
    pub(crate) fn put_gathered(
        &mut self,
        to: EndpointId,
        (key, offset): (&RemoteKey, u64),
        (list, source): (&GatherList, Source<'_>),
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.access(to, (key, offset, Action::Put), (source.cursor, source.region, Some(list)), cookie)
    }

    /// Fills `sink` from `offset` in the key's region.
    #[inline]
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
        self.access(to, (key, offset, Action::Get), (sink.cursor, sink.region, None), cookie)
    }

    /// Runs `op` on the aligned word at `offset` in the key's region, and writes the value before it to `old`,
    /// which is as long as the word.
    #[inline]
    pub fn atomic<W: Word>(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp<W>,
        old: Option<Sink<'_>>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let data = old.map_or(Cursor::EMPTY, |sink| sink.cursor);
        self.access(to, (key, offset, Action::Atomic(AnyAtomic::new(op))), (data, None, None), cookie)
    }

    #[inline(never)]
    fn access(
        &mut self,
        to: EndpointId,
        (key, offset, action): (&RemoteKey, u64, Action),
        (data, region, list): (Cursor, Option<&Region>, Option<&GatherList>),
        cookie: u64,
    ) -> Result<Posted, Status> {
        let access = RemoteAccess {
            key: Cow::Borrowed(key),
            offset,
            action,
            data_len: data.len(),
            list: list.map(Cow::Borrowed),
        };
        access.check()?;
        if key.0.may_attach {
            self.learn_presence(to, access.len() >= attach::ASK_FROM);
        }
        access.check_peer(self.core.endpoints.open(to)?)?;
        if access.len() == 0 {
            return Ok(Posted::Done(Completion::immediate(cookie, to, 0)));
        } else if let Action::Put = action
            && let Some(posted) =
                emulated::post_short(&mut self.core, &mut self.ifaces, to, (&access, data), cookie)
        {
            return Ok(posted);
        } else if let Action::Atomic(atomic) = action
            && region.is_none()
            && let Some(posted) =
                amo::post_short(&mut self.core, &mut self.ifaces, to, (&access, atomic, data), cookie)
        {
            return Ok(posted);
        }
        self.post(to, Operation::Access(access), (0, data, region), cookie)
    }

    /// Looks for the peer's word on whether it polls, since accesses that are over at once give their user no reason to.
    /// Before a long one, it asks and waits a moment.
    #[inline]
    pub(super) fn learn_presence(&mut self, to: EndpointId, is_long: bool) {
        let end = (is_long && attach::ask_afresh(&mut self.core, to)).then(|| {
            self.settle();
            Instant::now() + attach::ANSWER_TIME
        });
        while let Some(endpoint) =
            self.core.endpoints.get(to).filter(|it| it.is(Flags::ASKED_PRESENCE) && it.error.is_none())
        {
            self.poll_within_post(endpoint.lanes[0].iface.into());
            if end.is_none_or(|end| Instant::now() >= end) {
                break;
            }
        }
    }

    /// Makes each endpoint's later operations take effect after its earlier ones, messages included. Of a message that
    /// waits for its receive, only the envelope is ordered.
    #[inline]
    pub fn fence(&mut self) {
        flush::fence_all(&mut self.core);
    }

    /// Completes once the endpoint's earlier one-sided operations are over at the peer, and its earlier messages,
    /// apart from data that waits for a receive, would arrive without this process.
    #[inline]
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Result<Posted, Status> {
        if self.flush_at_once(endpoint) {
            return Ok(Posted::Done(Completion::immediate(cookie, endpoint, 0)));
        }
        order_direct_accesses();
        self.post(endpoint, Operation::Flush { is_teardown: false }, (0, Cursor::EMPTY, None), cookie)
    }

    /// Flushes every endpoint.
    pub fn flush_all(&mut self, cookie: u64) -> Posted {
        order_direct_accesses();
        let id = flush::start_all(&mut self.core, &mut self.ifaces, cookie);
        self.finish(Posted::Pending(id))
    }
}

/// Each of these stands for the post that it is named after, if that is over at once and with success. Otherwise
/// it does nothing, and says so.
impl Engine {
    /// For [`put`](Self::put).
    #[inline(always)]
    pub fn put_at_once(&mut self, to: EndpointId, key: &RemoteKey, offset: u64, source: Source<'_>) -> bool {
        let range = (key, offset, source.cursor.len());
        direct::at_once(
            &mut self.core,
            to,
            range,
            Access::REMOTE_WRITE,
            #[inline(always)]
            |window| Some((window.put(&source.cursor)?, false)),
        )
        .is_some()
    }

    /// For [`get`](Self::get).
    #[inline(always)]
    pub fn get_at_once(&mut self, to: EndpointId, key: &RemoteKey, offset: u64, sink: Sink<'_>) -> bool {
        let range = (key, offset, sink.cursor.len());
        direct::at_once(
            &mut self.core,
            to,
            range,
            Access::REMOTE_READ,
            #[inline(always)]
            |window| Some((window.get(&sink.cursor)?, true)),
        )
        .is_some()
    }

    /// For [`atomic`](Self::atomic), whose old value it returns. That is to be trusted only if it `fetches`.
    #[inline(always)]
    pub fn atomic_at_once<W: Word>(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp<W>,
        fetches: bool,
    ) -> Option<W> {
        if key.0.packed.atomic_domain.is_some() {
            return None;
        }
        let range = (key, offset, size_of::<W>());
        direct::at_once(
            &mut self.core,
            to,
            range,
            Access::REMOTE_ATOMIC,
            #[inline(always)]
            |word| word.atomic(AnyAtomic::new(op)).ok().map(|old| (old, fetches && old == 0)),
        )
        .map(W::from_low_bits)
    }

    /// For [`flush`](Self::flush).
    #[inline]
    pub fn flush_at_once(&mut self, endpoint: EndpointId) -> bool {
        let is_over = self.core.endpoints.open(endpoint).is_ok_and(|it| flush::is_flushed(it));
        if is_over {
            order_direct_accesses();
        }
        is_over
    }
}
