//! What a stand-in leaves for the worker: the user's pack and unpack callbacks.
//!
//! Bytes that are to be unpacked are kept, and their request goes on as if they had been written. The worker unpacks
//! them before it does anything else, and so before its user can hear of that request's end.

use ucs::Status;

use super::{Core, EndpointId, Flags, Notice, Queue, Request, RequestId, Sender, Step};
use crate::dt::Cursor;

/// What is left to do when the worker is back.
pub(super) enum Postponed {
    /// Look at the queues of an endpoint, one of which has a send to pack.
    Wake(EndpointId),
    /// Put a send back among the bulk data. This holds it.
    Requeue(RequestId),
    Unpack {
        request: RequestId,
        sink: Cursor,
        bytes: Vec<u8>,
        is_abandoned: bool,
    },
}

impl Core {
    /// Copies `bytes` into a request's data, now or when the worker is back.
    #[inline]
    pub fn write(&mut self, id: RequestId, bytes: &[u8]) -> Result<(), Status> {
        let data = &mut self.requests[id].data;
        if self.is_away && data.calls_back() {
            self.unpack_later(id, bytes)
        } else {
            data.write(bytes, &mut self.reuse)
        }
    }

    #[cold]
    fn unpack_later(&mut self, request: RequestId, bytes: &[u8]) -> Result<(), Status> {
        let Request { data, is_abandoned, .. } = &mut self.requests[request];
        let (sink, is_abandoned, mut kept) = (**data, *is_abandoned, Vec::new());
        data.skip(bytes.len());
        kept.try_reserve_exact(bytes.len())
            .and(self.postponed.try_reserve(1))
            .map_err(|_| Status::NoMemory)?;
        kept.extend_from_slice(bytes);
        self.postponed.push(Postponed::Unpack { request, sink, bytes: kept, is_abandoned });
        Ok(())
    }

    /// Does what the stand-in has left.
    pub fn come_back(&mut self) {
        (self.is_away, self.absences) = (false, self.absences.wrapping_add(1));
        let mut failed = Vec::new();
        for work in std::mem::take(&mut self.postponed) {
            match work {
                Postponed::Wake(id) => {
                    self.endpoints.get_mut(id).into_iter().for_each(|it| it.flags -= Flags::AWAITS_WORKER);
                    self.endpoints.wake(id);
                }
                Postponed::Requeue(id) => self.requeue(id),
                Postponed::Unpack { request, mut sink, bytes, is_abandoned }
                    if !failed.contains(&request) =>
                {
                    let written = sink.write(&bytes);
                    failed.extend(written.err().map(|_| request));
                    self.amend(request, written, sink.outcome(0, written), is_abandoned);
                }
                Postponed::Unpack { .. } => {}
            }
        }
    }

    /// Has the bulk data that waits for the worker take another step.
    pub fn requeue_postponed(&mut self) {
        for work in std::mem::take(&mut self.postponed) {
            match work {
                Postponed::Requeue(id) => self.requeue(id),
                other => self.postponed.push(other),
            }
        }
    }

    fn requeue(&mut self, id: RequestId) {
        if let Some(&Request { lane, .. }) = self.requests.get(id) {
            self.queue_step(id, lane, Queue::Bulk);
            self.release(id, Ok(()));
        }
    }

    /// Gives a request the failure of a write, or if it has ended, the `outcome` that it would then have had.
    fn amend(
        &mut self,
        id: RequestId,
        written: Result<(), Status>,
        outcome: Result<(), Status>,
        is_abandoned: bool,
    ) {
        if let Some(request) = self.requests.get_mut(id) {
            if written.is_err() {
                request.result = request.result.and(written);
                request.data.limit(0);
            }
        } else if outcome.is_err()
            && let Some(Notice::Completed(completion)) = self.notice_of(id).map(|at| &mut self.notices[at])
        {
            completion.result = outcome;
            if is_abandoned {
                self.endpoints.fail_next_flush(completion.endpoint, outcome);
            }
        }
    }
}

impl Sender<'_> {
    /// Leaves a send to the worker. Bulk data may pass it, and the user's other requests may not.
    #[cold]
    pub fn await_worker(&mut self, id: RequestId) -> Step {
        if self.queue == Queue::Bulk {
            self.request(id).hold();
            self.core.postponed.push(Postponed::Requeue(id));
            return Step::Over(Ok(()));
        } else if !self.endpoint().is(Flags::AWAITS_WORKER) {
            self.endpoint().flags |= Flags::AWAITS_WORKER;
            self.core.postponed.push(Postponed::Wake(self.to));
        }
        Step::Stuck
    }
}
