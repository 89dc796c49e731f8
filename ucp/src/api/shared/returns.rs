//! Receives that are dropped before anyone has seen their results.
//!
//! What such a receive has taken goes back to where it came from, in its old place: a tagged message to the worker's
//! queue, bytes to their stream, and an active message to its inbox. One that is still arriving keeps its buffer
//! until it is whole.

use ucs::Error;

use super::Topic;
use super::callbacks::{self, Route};
use super::records::{Disposition, RecordId};
use super::state::State;
use crate::api::buffer::Room;
use crate::api::report::{Operation, Report};
use crate::proto::tag::returns::Receipt;
use crate::raw::{self, AmPayload, MessageId};
use crate::{AmId, Mode};

/// Stands for the cookie of a receive that never had a record, and so has no copy.
const NO_COOKIE: u64 = u64::MAX;

impl<M: Mode> State<M> {
    /// Undoes a receive that has worked within its post.
    pub fn give_back(&mut self, report: &Report, room: Room) {
        self.undo(report, NO_COOKIE, room, None);
    }

    /// Undoes the receive with the record `id`. If it is not over, this returns the disposition under which to adopt its buffer.
    pub fn give_back_recorded(&mut self, id: RecordId, room: Room) -> Option<Disposition> {
        self.cancel(self.records[id].op);
        let slot = &mut self.records[id];
        let (mut active, is_tagged) = (slot.active.take(), slot.operation == Operation::Receive);
        let Some(op) = slot.op else {
            let report = slot.report.take().expect("an operation that is over");
            self.undo(&report, self.records[id].cookie, room, active);
            self.free(id);
            return None;
        };
        let message =
            (is_tagged || active.is_some()).then(|| self.engine.reopen_pending(op, is_tagged)).flatten();
        if let Some(((_, active), message)) = active.as_mut().zip(message) {
            active.set_rendezvous(message);
        }
        self.announce_return(active);
        match self.take_report(id) {
            Some(_) => None,
            None => {
                Some(message.map_or(Disposition::Dropped, |message| Disposition::Returned(message, room)))
            }
        }
    }

    fn undo(
        &mut self,
        report: &Report,
        cookie: u64,
        room: Room,
        mut active: Option<(u64, raw::ActiveMessage)>,
    ) {
        let receipt =
            Receipt { from: report.endpoint, tag: report.value, len: report.len, order: report.order };
        // Messages are numbered from 1.
        let has_matched = report.order != 0;
        let reopen = |state: &mut Self, is_tagged| {
            let message = state.engine.reopen(receipt, is_tagged)?;
            state.refill(message, cookie, room, report);
            Some(message)
        };
        match (report.operation, &mut active) {
            _ if self.is_shut_down => {}
            (Operation::StreamReceive, _) if report.len > 0 => {
                self.engine.stream_give_back(receipt, (cookie, room.0))
            }
            (Operation::Receive, _) if has_matched => _ = reopen(self, true),
            (Operation::ActiveReceive, Some((_, active))) => {
                if matches!(active.payload(), AmPayload::Rendezvous(remote) if !self.engine.has_message(remote))
                    && let Some(message) = reopen(self, false)
                {
                    active.set_rendezvous(message);
                }
            }
            _ => {}
        }
        self.announce_return(active);
    }

    /// Copies what a receive has taken into the place that was made for it.
    pub(super) fn refill(&mut self, message: MessageId, cookie: u64, room: Room, report: &Report) {
        let result = report.error.as_ref().map(Error::status).map_or(Ok(()), Err);
        self.engine.refill(message, (cookie, room.0), report.len, result);
    }

    /// Puts an `active` message back in its inbox, and tells whoever waits for what has been given back.
    pub fn announce_return(&mut self, active: Option<(u64, raw::ActiveMessage)>) {
        if let Some((number, message)) = active {
            let id = AmId(message.id());
            if let Some(Route::Queue(_)) = self.callbacks.routes.get(&id) {
                self.callbacks.returned.insert((id, number), message);
                self.parking.wake(Topic::Active(id), &mut self.deferred);
            } else {
                callbacks::discard(&mut self.engine, message);
            }
        }
        self.parking.traffic(&mut self.deferred);
        self.take_notices(None);
    }
}
