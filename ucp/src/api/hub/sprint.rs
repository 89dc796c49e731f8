//! The usual end of a wait: the next thing to happen is that the awaited receive is over.
//!
//! A sprint polls briefly for just that, and then skips the bookkeeping: no notice is queued, no report stored and no
//! waker left. Anything else that happens is acted on as usual, and ends the sprint.

use super::state::State;
use super::tickets::Ticket;
use crate::Mode;
use crate::api::report::{Operation, Success};
use crate::raw::{OpId, Polled};

/// How many idle turns a sprint makes where nobody else can be waiting for the thread or the lock.
const TURNS: usize = 64;

impl<M: Mode> State<M> {
    /// Waits briefly for the receive `op`, which was posted under the next ticket. That is issued only if need be.
    #[inline(always)]
    pub fn sprint_unticketed(&mut self, op: OpId, ticket: Ticket, may_spin: bool) -> Option<Success> {
        self.poll_for(ticket, may_spin, |state| state.issue_late(op))
    }

    #[cold]
    fn issue_late(&mut self, op: OpId) {
        self.tickets.issue(op, Operation::Receive);
    }

    /// Waits briefly for the operation with `ticket`, and gives that back if it was a receive and has worked.
    /// Unless it `may_spin`, it makes only one turn.
    #[inline(always)]
    pub fn sprint(&mut self, ticket: Ticket, may_spin: bool) -> Option<Success> {
        let slot = &self.tickets[ticket];
        if slot.op.is_none() || slot.scope.is_some() || slot.waker.is_some() || slot.active.is_some() {
            return None;
        }
        let success = self.poll_for(ticket, may_spin, |_| {})?;
        self.tickets.vacate(ticket);
        Some(success)
    }

    /// Polls for the receive with `ticket`. If that is not the next thing to happen, `giving_up` runs first.
    #[inline(always)]
    fn poll_for(
        &mut self,
        ticket: Ticket,
        may_spin: bool,
        giving_up: impl FnOnce(&mut Self),
    ) -> Option<Success> {
        let mut turns = TURNS;
        loop {
            match self.engine.poll() {
                Polled::Received { completion, .. }
                    if completion.cookie == ticket.0 as u64 && completion.result.is_ok() =>
                {
                    return Some(Success::of(completion));
                }
                Polled::Over(0) if !self.engine.has_notices() => {
                    if turns == 0 || M::THREADS || !may_spin {
                        std::hint::cold_path();
                        giving_up(self);
                        return None;
                    }
                    turns -= 1;
                }
                other => {
                    std::hint::cold_path();
                    giving_up(self);
                    self.absorb(other);
                    return None;
                }
            }
        }
    }
}
