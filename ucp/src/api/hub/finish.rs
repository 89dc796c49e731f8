//! Blocking until one operation is over, within the worker's timeout.

use ucs::Status;

use super::Hub;
use super::state::State;
use super::tickets::Ticket;
use crate::Mode;
use crate::api::buffer::Room;
use crate::api::report::{Operation, Report};
use crate::raw::OpId;

impl<M: Mode> Hub<M> {
    /// Waits for an operation, and gives its ticket back unless this unwinds.
    #[inline(never)]
    pub fn wait(&self, ticket: Ticket) -> Report {
        let sprinted = self.enter(
            #[inline(always)]
            |state| match state.sprint(ticket, true) {
                Some(success) => Some(success.report(Operation::Receive)),
                None if state.callbacks.are_due() => None,
                None => state.redeem(ticket),
            },
        );
        sprinted.unwrap_or_else(|| self.wait_in_full(ticket))
    }

    #[inline(never)]
    fn wait_in_full(&self, ticket: Ticket) -> Report {
        self.run_handlers();
        let in_time = self.finish(|state| state.tickets[ticket].op.is_none(), |state| pending(state, ticket));
        let mut report = self.peek(|state| state.redeem(ticket)).expect("an operation that is over");
        if let Err(timed_out) = in_time
            && let Some(error) = report.error.as_mut().filter(|error| error.status() == Status::Canceled)
        {
            *error = timed_out;
        }
        report
    }

    /// Waits for an operation on borrowed memory. If a handler panics meanwhile, it stops the operation first,
    /// and gives back what a receive has taken into its `room`.
    #[inline(never)]
    pub fn see_out(&self, ticket: Ticket, room: Option<Room>) -> Report {
        struct Stop<'a, M: Mode>(&'a Hub<M>, Ticket, Option<Room>);

        impl<M: Mode> Drop for Stop<'_, M> {
            fn drop(&mut self) {
                let Self(hub, ticket, room) = *self;
                hub.stop(&|state| state.tickets[ticket].op.is_none(), &|state| pending(state, ticket));
                hub.enter(|state| match room {
                    Some(room) => _ = state.give_back_ticketed(ticket, room),
                    None => _ = state.redeem(ticket),
                });
            }
        }

        let stop = Stop(self, ticket, room);
        let report = self.wait(ticket);
        std::mem::forget(stop);
        report
    }
}

fn pending<M: Mode>(state: &State<M>, ticket: Ticket) -> Vec<OpId> {
    state.tickets[ticket].op.into_iter().collect()
}
