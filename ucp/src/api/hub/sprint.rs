//! The usual end of a wait: the next thing to happen is that the awaited receive is over.
//!
//! A sprint polls briefly for just that, and then skips the bookkeeping: no notice is queued, no report stored and no
//! waker left. Anything else that happens is acted on as usual, and ends the sprint.

use super::state::State;
use super::tickets::Ticket;
use crate::Mode;
use crate::api::report::{Operation, Report};
use crate::raw::{OpId, Polled};

/// How many idle turns a sprint makes where nobody else can be waiting for the thread or the lock.
const TURNS: usize = 64;

impl<M: Mode> State<M> {
    /// Waits briefly for the receive `op`, which was posted under the next ticket. That is issued only if need be.
    #[inline(always)]
    pub fn sprint_unticketed(&mut self, op: OpId) -> Result<Report, Ticket> {
        self.poll_for(self.tickets.next(), true).map_err(|other| {
            let ticket = self.tickets.issue(op, Operation::Receive);
            other.into_iter().for_each(|polled| self.absorb(polled));
            ticket
        })
    }

    /// Redeems `ticket` if its operation is over, or soon is. Without `may_spin` it makes only one turn.
    #[inline(always)]
    pub fn sprint(&mut self, ticket: Ticket, may_spin: bool) -> Option<Report> {
        let slot = &self.tickets[ticket];
        if slot.op.is_none() {
            return self.tickets.redeem(ticket);
        } else if slot.scope.is_some() || slot.waker.is_some() {
            return None;
        }
        match self.poll_for(ticket, may_spin) {
            Ok(report) => {
                self.tickets.vacate(ticket);
                Some(report)
            }
            Err(other) => {
                self.absorb(other?);
                None
            }
        }
    }

    /// The end of the receive with `ticket`, or else whatever happened first.
    #[inline(always)]
    fn poll_for(&mut self, ticket: Ticket, may_spin: bool) -> Result<Report, Option<Polled>> {
        for _ in 0..if may_spin && !M::THREADS { TURNS } else { 1 } {
            match self.engine.poll() {
                Polled::Received { completion, .. } if completion.cookie == ticket.0 as u64 => {
                    return Ok(Report::of(&self.engine, Operation::Receive, completion));
                }
                Polled::Over(0) if !self.engine.has_notices() => {}
                other => return Err(Some(other)),
            }
        }
        Err(None)
    }
}
