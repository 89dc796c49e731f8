//! Posts that are over at once, with no queue, no operation and no system call.
#![allow(unsafe_code)]

use ucs::mem::{Access, Span, copy};

use crate::am::{AmFlags, Envelope};
use crate::data::{Sink, Source};
use crate::engine::endpoint::Endpoint;
use crate::engine::{EndpointId, Engine};
use crate::mem::AtomicRequest;
use crate::proto::credit::Cost;
use crate::rma::{direct, flush, order};
use crate::wire::Header;
use crate::{AtomicOp, Protocol, RemoteKey, Word};

/// Each of these stands for the post that it is named after, if that is over at once and with success. Otherwise
/// it does nothing, and says so.
impl Engine {
    /// For [`tag_send`](Self::tag_send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_send_at_once(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> bool {
        let Some(data) = source.cursor.rest() else { return false };
        self.send_at_once(to, Header::Tag { tag }, &[], data, Cost::tagged(data.len()))
    }

    /// For [`am_send`](Self::am_send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn am_send_at_once(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> bool {
        let envelope = Envelope { id, header, flags };
        let Some(data) = source.cursor.rest().filter(|_| envelope.may_be_short()) else { return false };
        // Compiled twice, since with no header every offset is a constant.
        match header {
            [] => self.send_at_once(to, envelope.first(data.len()), &[], data, Cost::active(data.len())),
            _ => self.send_at_once(
                to,
                envelope.first(data.len()),
                header,
                data,
                Cost::active(header.len() + data.len()),
            ),
        }
    }

    /// For [`put`](Self::put).
    #[inline(always)]
    pub fn put_at_once(&mut self, to: EndpointId, key: &RemoteKey, offset: u64, source: Source<'_>) -> bool {
        let Some(data) = source.cursor.rest() else { return false };
        // SAFETY: the place is mapped with that right, and the data is promised and lies in another mapping.
        let put = |place| unsafe { copy(data.as_ptr(), place, data.len()) };
        direct::at_once(&mut self.driver.ledger, to, (key, offset, data.len()), Access::REMOTE_WRITE, put)
            .is_some()
    }

    /// For [`get`](Self::get).
    #[inline(always)]
    pub fn get_at_once(&mut self, to: EndpointId, key: &RemoteKey, offset: u64, sink: Sink<'_>) -> bool {
        let Some(room) = sink.cursor.rest() else { return false };
        // SAFETY: as above.
        let get = |place: *mut u8| unsafe { copy(place, room.as_ptr(), room.len()) };
        direct::at_once(&mut self.driver.ledger, to, (key, offset, room.len()), Access::REMOTE_READ, get)
            .is_some()
    }

    /// For [`atomic`](Self::atomic), whose old value it returns.
    #[inline(always)]
    pub fn atomic_at_once<W: Word>(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp<W>,
    ) -> Option<W> {
        // SAFETY: the word is mapped with that right, and so is aligned.
        let run = |word| W::from_low_bits(unsafe { AtomicRequest::new(op).run(word) });
        direct::at_once(
            &mut self.driver.ledger,
            to,
            (key, offset, size_of::<W>()),
            Access::REMOTE_ATOMIC,
            run,
        )
    }

    /// For [`flush`](Self::flush).
    #[inline(always)]
    pub fn flush_at_once(&mut self, endpoint: EndpointId) -> bool {
        let is_over = self.driver.ledger.endpoints.open(endpoint).is_ok_and(|it| flush::is_flushed(it));
        if is_over {
            order::order_direct_accesses();
        }
        is_over
    }

    #[inline(always)]
    fn send_at_once(
        &mut self,
        to: EndpointId,
        header: Header,
        prefix: &[u8],
        data: Span,
        cost: Cost,
    ) -> bool {
        let Some(endpoint) = self.driver.ledger.endpoints.get_mut(to) else { return false };
        let sent = endpoint.credit.covers(cost) && endpoint.write_at_once(header, prefix, data);
        if sent {
            endpoint.credit.pay(cost);
            endpoint.counters.count(Protocol::Short, data.len());
        }
        sent
    }
}

impl Endpoint {
    /// Writes a message into the peer's ring, if that overtakes nothing and there is room.
    #[inline(always)]
    pub fn say_at_once(&mut self, header: Header, payload: &[u8]) -> bool {
        self.write_at_once(header, &[], Span::of(payload))
    }

    /// The same, with a prefix before `data`, which is a slice's or has been promised.
    #[inline(always)]
    fn write_at_once(&mut self, header: Header, prefix: &[u8], data: Span) -> bool {
        let head_len = header.len() + prefix.len();
        let fits = data.len().saturating_add(head_len) < self.short_below;
        let Some(outlet) = self.outlet.as_mut().filter(|_| fits) else { return false };
        // SAFETY: the engine, which is borrowed, has the interface and the only outlet, and is never called by a
        // transport. The room after the header is as long as the prefix.
        unsafe {
            outlet.send(
                head_len,
                #[inline(always)]
                |out| {
                    let room = header.write(out);
                    if !prefix.is_empty() {
                        copy(prefix.as_ptr(), room.as_mut_ptr(), prefix.len());
                    }
                },
                data,
                self.counters.received_messages as u32,
            )
        }
    }
}
