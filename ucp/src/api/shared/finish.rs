//! Blocking until one operation is over, within the worker's timeout.

use ucs::Status;

use super::Shared;
use super::records::RecordId;
use super::state::State;
use crate::Mode;
use crate::api::buffer::Room;
use crate::api::report::Report;
use crate::raw::RequestId;

impl<M: Mode> Shared<M> {
    /// Waits for an operation, and frees its record unless this unwinds.
    #[inline(never)]
    pub fn wait(&self, id: RecordId) -> Report {
        let report = self.enter(
            #[inline(always)]
            |state| match state.progress_for_recorded(id, true) {
                Some(success) => Some(success.report(state.records[id].operation)),
                None if state.callbacks.are_due() => None,
                None => state.take_report(id),
            },
        );
        report.unwrap_or_else(|| self.wait_in_full(id))
    }

    #[inline(never)]
    fn wait_in_full(&self, id: RecordId) -> Report {
        self.run_handlers();
        let in_time = self.finish(|state| state.records[id].op.is_none(), |state| pending(state, id));
        let mut report = self.peek(|state| state.take_report(id)).expect("an operation that is over");
        if let Err(timed_out) = in_time
            && let Some(error) = report.error.as_mut().filter(|error| error.status() == Status::Canceled)
        {
            *error = timed_out;
        }
        report
    }

    /// Ends an operation, with no time of grace for its peer.
    #[cold]
    pub fn abort(&self, id: RecordId) {
        self.enter(|state| {
            state.cancel(state.records[id].op);
            state.abort(pending(state, id));
        });
        self.stop(&|state| state.records[id].op.is_none(), &|state| pending(state, id));
    }

    /// Waits for an operation on borrowed memory. If a handler panics meanwhile, it stops the operation first,
    /// and gives back what a receive has taken into its `room`.
    #[inline(never)]
    pub fn wait_borrowed(&self, id: RecordId, room: Option<Room>) -> Report {
        struct Stop<'a, M: Mode>(&'a Shared<M>, RecordId, Option<Room>);

        impl<M: Mode> Drop for Stop<'_, M> {
            fn drop(&mut self) {
                let Self(shared, id, room) = *self;
                shared.stop(&|state| state.records[id].op.is_none(), &|state| pending(state, id));
                shared.enter(|state| match room {
                    Some(room) => _ = state.give_back_recorded(id, room),
                    None => _ = state.take_report(id),
                });
            }
        }

        let stop = Stop(self, id, room);
        let report = self.wait(id);
        std::mem::forget(stop);
        report
    }
}

fn pending<M: Mode>(state: &State<M>, id: RecordId) -> Vec<RequestId> {
    state.records[id].op.into_iter().collect()
}
