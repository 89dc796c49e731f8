//! The life of a post: when it completes, and when and how it takes effect.
//!
//! Those are two moments for a message or a put that completes early, and one for all else.
#![allow(unsafe_code)]

use std::mem;

use ucs::Status;
use ucs::slots::SlotId;

use super::end::{Cause, Item, State, Step, Ticket};
use super::transfer::{Buffer, OneSided, Work};
use super::world::{Device, World};
use crate::{Post, Remote, Token};

const REFUSED: Cause = (Status::Io, "an access error broke the connection");

impl World {
    /// Takes a post for which the open end `id` has room.
    pub fn post(&mut self, id: SlotId, work: Work, token: Token) -> Result<Post, Status> {
        let (in_flight_rate, early_rate) = (self.profile(id).in_flight_rate, self.profile(id).early_rate);
        let done = !self.chance(in_flight_rate);
        let synchronous = match work {
            Work::Send(..) | Work::OneSided(OneSided::Atomic(_), _) => false,
            Work::OneSided(..) => !self.profile(id).needs_registration && self.ends[id].is_quiet(),
            Work::Flush => self.ends[id].is_flushed(),
        };
        if done && synchronous {
            return match self.perform(id, work) {
                Err(Status::ConnectionReset) => Ok(Post::Full),
                result => result.map(|_| Post::Done),
            };
        }
        // Only a put's own completion can say that the peer's memory is out of reach.
        let Device { refuses_rma, faults, .. } = self.devices[self.ends[id].device];
        let refusable = matches!(work, Work::OneSided(..)) && (refuses_rma || faults.rma_refusal > 0.0);
        let early = work.can_complete_early() && !refusable && self.chance(early_rate);
        let done = done && work.buffer().map_or(work.can_complete_early(), |(it, _)| early && it.is_plain());
        let soon = self.soon(id);
        let earliest = if let Work::Flush = work { soon } else { soon + self.transit(id) };
        let relaxed = self.is_relaxed(id, &work);
        let time = self.ends[id].order(&work, earliest, relaxed);
        let ticket = self.schedule(id, time, Step::Post(work, if done { Token::NONE } else { token }));
        if done {
            self.depart(id, ticket);
            return Ok(Post::Done);
        }
        let completion = if early { self.schedule(id, soon, Step::Depart(ticket)).0 } else { time };
        let end = &mut self.ends[id];
        end.last_completion = end.last_completion.max(completion);
        Ok(Post::InFlight)
    }

    fn is_relaxed(&self, id: SlotId, work: &Work) -> bool {
        let (Work::OneSided(_, remote), Some(peer)) = (work, self.ends[id].peer) else { return false };
        self.devices[self.ends[peer].device].keys.is_relaxed(remote.key)
    }

    /// Completes the message or put with this ticket, if it is still on its way. It then needs its poster no more.
    pub fn depart(&mut self, id: SlotId, ticket: Ticket) {
        let Some(Step::Post(mut work, token)) = self.ends[id].steps.remove(&ticket) else { return };
        if !self.check_registration(id, &work) {
            return self.finish(id, token, Err(Status::InvalidAddress));
        }
        let (result, end) = (work.detach(), &mut self.ends[id]);
        end.promised = end.promised.max(ticket);
        end.last_message = end.last_message.max(ticket.0);
        end.steps.insert(ticket, Step::Post(work, Token::NONE));
        self.complete(id, token, result.map(|()| 0));
    }

    /// Makes a post take effect now that its time has come. If the link has broken, this is how its end notices.
    pub fn arrive(&mut self, id: SlotId, work: Work, token: Token) {
        if let Some(cause) = self.ends[id].broken.filter(|_| !matches!(work, Work::Flush)) {
            let status = if self.ends[id].state == State::Closed { Status::Canceled } else { cause.0 };
            self.complete(id, token, Err(status));
            return self.fail(id, cause);
        }
        let result = self.perform(id, work);
        self.finish(id, token, result);
    }

    fn finish(&mut self, id: SlotId, token: Token, result: Result<u64, Status>) {
        self.complete(id, token, result);
        self.ends[id].lost_a_put |= token == Token::NONE && result.is_err();
        if mem::take(&mut self.ends[id].violated) {
            self.break_link(id, REFUSED);
            if self.ends.get(id).is_some() {
                self.fail(id, REFUSED);
            }
        }
    }

    /// If the next post of `id` is an access, it may get half way as the link breaks. An atomic one gets all the way.
    pub fn tear(&mut self, id: SlotId, status: Status) {
        let next = self.ends[id].steps.iter().find(|(_, step)| matches!(step, Step::Post(..)));
        let Some((&ticket, Step::Post(Work::OneSided(..), _))) = next else { return };
        if self.random.bool()
            && let Some(Step::Post(mut work, token)) = self.ends[id].steps.remove(&ticket)
        {
            work.halve();
            _ = self.perform(id, work);
            (self.ends[id].violated, self.ends[id].lost_a_put) = (false, true);
            self.complete(id, token, Err(status));
        }
    }

    /// Lands a message's body. After a break or a close only part of it may come, and then no later message does.
    pub fn place(&mut self, id: SlotId, target: &Buffer, body: &[u8], token: Token) {
        let end = &mut self.ends[id];
        let cause =
            if end.state == State::Closed { Some(Status::Canceled) } else { end.broken.map(|it| it.0) };
        let result = match cause.filter(|_| self.random.bool()) {
            Some(status) => {
                end.items.retain(|item| !matches!(item, Item::Message(..)));
                target.place(&body[..body.len() / 2]).and(Err(status))
            }
            None => target.place(body),
        };
        end.placing = false;
        end.items.push_front(Item::Completed(token, result.map(|()| 0)));
        self.list(id);
    }

    fn perform(&mut self, id: SlotId, work: Work) -> Result<u64, Status> {
        if !self.check_registration(id, &work) {
            return Err(Status::InvalidAddress);
        }
        let peer = self.ends[id].peer.filter(|&peer| self.ends[peer].state == State::Open);
        let result = match work {
            Work::Send(mut message, payload) => {
                let (header, max_send) = (message.len(), self.profile(id).caps.max_send);
                let result = payload.map_or(Ok(()), |payload| payload.append_to(&mut message));
                if let Some(peer) = peer {
                    let whole = message.len() <= max_send;
                    let head = if whole { message.len() } else { self.random.usize(header..=max_send) };
                    self.tell(peer, |ep| Item::Message(ep, (message, head)));
                    return result.map(|()| 0);
                }
                result.map(|()| 0)
            }
            Work::OneSided(access, remote) => {
                peer.ok_or(Status::ConnectionReset).and_then(|peer| self.touch(id, peer, &access, remote))
            }
            Work::Flush if self.ends[id].lost_a_put => Err(Status::ConnectionReset),
            Work::Flush => Ok(0),
        };
        self.unload(id);
        result
    }

    /// Whether the poster's memory has the key that it needs. If not, that is a violation.
    fn check_registration(&mut self, id: SlotId, work: &Work) -> bool {
        let Device { profile, keys, .. } = &self.devices[self.ends[id].device];
        let Some((buffer, right)) = work.buffer().filter(|_| profile.needs_registration) else { return true };
        let keyless = if let Work::OneSided(..) = work { profile.caps.max_unregistered } else { 0 };
        let holds =
            buffer.key.map_or(buffer.span.len() <= keyless, |key| keys.grants(key, buffer.span, right));
        if !holds {
            self.violations.push(format!("{:?} lacked its key or right while a post used it", buffer.span));
            self.ends[id].violated = true;
        }
        holds
    }

    fn touch(&mut self, id: SlotId, peer: SlotId, access: &OneSided, remote: Remote) -> Result<u64, Status> {
        let Device { refuses_rma, faults, .. } = self.devices[self.ends[id].device];
        if (refuses_rma || self.chance(faults.rma_refusal)) && !matches!(access, OneSided::Atomic(_)) {
            return Err(Status::Unsupported);
        }
        let Device { profile, keys, .. } = &self.devices[self.ends[peer].device];
        let (span, right) = access.target(remote);
        if profile.needs_registration && !keys.grants(remote.key, span, right) {
            self.ends[id].violated = true;
            return Err(Status::InvalidAddress);
        }
        // SAFETY: the memory is registered, or else the poster promised that it was offered and the peer's end is
        // still open. An atomic was refused at its post unless it was aligned and its target would be checked.
        unsafe { access.run(remote) }
    }
}
