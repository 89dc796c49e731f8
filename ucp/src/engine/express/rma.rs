//! Accesses to mapped memory that are over at once, with no queue and no operation.
#![allow(unsafe_code)]

use ucs::mem::{Access, copy};

use crate::data::{Sink, Source};
use crate::engine::{EndpointId, Engine};
use crate::mem::AtomicRequest;
use crate::rma::{direct, flush, order};
use crate::{AtomicOp, RemoteKey, Word};

/// Each of these stands for the post that it is named after, if that is over at once and with success. Otherwise
/// it does nothing, and says so.
impl Engine {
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
        // SAFETY: the place is mapped with that right, and the room is promised and lies in another mapping.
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
}
