//! How endpoints end.
//!
//! An endpoint ends when its last lane has, and only then do its operations fail: until then a transport may still
//! touch their memory, and messages that the peer was told had been sent may still arrive.
//!
//! A pair made by address lasts until neither user holds it. One made through a listener ends with either.

use ucs::{Error, Status};
use uct::{Ep, EpId};

use super::calls::Calls;
use super::pairing::Pairing;
use super::{UNNUMBERED, healing, merge};
use crate::data::Cursor;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::ledger::{Errand, Ledger};
use crate::engine::notice::{Completion, Notice, Posted};
use crate::engine::op::Op;
use crate::engine::port::{Lane, Port};
use crate::engine::totals::Totals;
use crate::engine::{CloseMode, EndpointId, OpId};
use crate::rma::flush::{self, Waiter};
use crate::rma::{order, revoke};
use crate::stream;
use crate::wire::Header;

/// Gives up on a peer that has sent `what`.
#[cold]
pub(crate) fn violated(ledger: &mut Ledger, from: EndpointId, what: &str) {
    let endpoint = &mut ledger.endpoints[from];
    let error = Error::new(Status::Io, format!("{} broke the protocol: it sent {what}", endpoint.peer));
    ucs::warn!("{error}");
    endpoint.wiring.deaf = true;
    give_up(ledger, from, error);
}

/// Gives up on a peer of which `len` bytes have been polled that there is no memory for.
#[cold]
pub(crate) fn out_of_memory(ledger: &mut Ledger, from: EndpointId, len: usize) {
    let endpoint = &mut ledger.endpoints[from];
    let story = format!("there is no memory for {len} bytes from {} (see `ulimit -v`)", endpoint.peer);
    ucs::warn!("{story}");
    endpoint.wiring.deaf = true;
    give_up(ledger, from, Error::new(Status::NoMemory, story));
}

/// Fails an endpoint that cannot go on without losing or mixing up bytes, and has its lanes closed.
#[cold]
pub(crate) fn give_up(ledger: &mut Ledger, id: EndpointId, error: Error) {
    ledger.endpoints[id].fail(error);
    ledger.errands.push_back(Errand::Break(id));
}

pub(super) fn closed_by_peer(endpoint: &Endpoint) -> Error {
    Error::new(Status::ConnectionReset, format!("{} has closed the endpoint", endpoint.peer))
}

pub(crate) fn peer_left(ledger: &mut Ledger, from: EndpointId) {
    ledger.endpoints[from].wiring.peer_left = true;
    stream::fail_receives(ledger, from, Status::ConnectionReset);
    ledger.endpoints.wake(from);
}

/// All that the end of an endpoint touches.
pub(crate) struct Closer<'a> {
    pub ledger: &'a mut Ledger,
    pub ports: &'a mut [Port],
    pub pairing: &'a mut Pairing,
    pub calls: &'a mut Calls,
    pub totals: &'a mut Totals,
}

impl Closer<'_> {
    /// Takes the user's handle back. `Pending` may already be over.
    pub fn close(&mut self, id: EndpointId, mode: CloseMode, cookie: u64) -> Result<Posted, Status> {
        let endpoint = self.ledger.endpoints.get_mut(id).ok_or(Status::NotConnected)?;
        endpoint.holder = Holder::Released;
        stream::abandon(self.ledger, id);
        let (endpoint, mut done) = (&self.ledger.endpoints[id], Completion::immediate(cookie, id, 0));
        if endpoint.wiring.ended {
            if mode == CloseMode::Flush && flush::has_ended_in_doubt(endpoint) {
                done.result = self.ledger.endpoints.open(id).map(drop);
            }
            if !self.ledger.endpoints[id].wiring.waits_for_parts {
                self.remove(id);
                return Ok(Posted::Done(done));
            }
        } else if mode == CloseMode::Flush {
            if endpoint.wiring.number & UNNUMBERED != 0 && !endpoint.wiring.is_revoked {
                revoke::start(self.ledger, self.ports, id);
            }
            let flushed = flush::is_flushed(&self.ledger.endpoints[id]);
            order::order_direct_accesses();
            self.ledger.endpoints.wake(id);
            return Ok(if flushed {
                Posted::Done(done)
            } else {
                Posted::Pending(flush::start(self.ledger, id, Waiter::Close, cookie))
            });
        }
        if self.ledger.endpoints[id].wiring.closer != OpId::NONE {
            return Err(Status::NotConnected);
        }
        let op = self.ledger.insert(Op { result: done.result, ..Op::new(cookie, Cursor::EMPTY) }, None);
        self.ledger.endpoints[id].wiring.closer = op;
        self.pairing.note_abort(&self.ledger.endpoints[id]);
        self.abort(id, Status::Canceled.into());
        Ok(Posted::Pending(op))
    }

    /// Takes the next step of an endpoint whose queues have just been looked at.
    pub fn tidy(&mut self, id: EndpointId) {
        let endpoint = &mut self.ledger.endpoints[id];
        if endpoint.wiring.waits_for_parts {
            return self.conclude(id);
        }
        merge::close_left_lane(endpoint, self.ports);
        if !endpoint.wiring.waits_for_idle(endpoint.holder) || !endpoint.is_idle() || endpoint.error.is_some()
        {
            return;
        }
        let unread = stream::backlog(endpoint) > 0;
        let delivered = endpoint.healing.as_ref().is_none_or(|healing| healing.replay.is_delivered());
        let wiring = &mut endpoint.wiring;
        let unwanted = match endpoint.holder {
            Holder::Released => wiring.peer_left || (wiring.said_bye && wiring.number & UNNUMBERED != 0),
            Holder::Nobody if wiring.peer_left && !unread => true,
            Holder::User | Holder::Nobody | Holder::Engine => return merge::start(self.ledger, id),
        };
        // What a lane that heals has taken can still be lost, so the endpoint stays until that is acknowledged.
        if unwanted && delivered && (wiring.said_bye || endpoint.healing.is_none()) {
            self.abort(id, Status::NotConnected.into());
        } else if !std::mem::replace(&mut wiring.said_bye, true) {
            endpoint.holder = Holder::Released;
            self.ledger.announce(id, Header::Bye {});
        }
    }

    /// Fails an endpoint, and closes all its lanes.
    pub fn abort(&mut self, id: EndpointId, error: Error) {
        let Some(endpoint) = self.ledger.endpoints.get_mut(id).filter(|endpoint| !endpoint.wiring.ended)
        else {
            return;
        };
        endpoint.fail(error);
        for lane in endpoint.wiring.lanes() {
            if endpoint.healing.is_some() {
                healing::say_gone(lane, self.ports);
            }
            lane.open(self.ports).close();
        }
        self.end_if_laneless(id);
    }

    /// Takes a transport's word that a lane has ended.
    pub fn lane_ended(&mut self, port: u8, ep: EpId, error: Option<Error>) {
        let Some((id, lane)) = self.ports[usize::from(port)].owners.remove(ep) else { return };
        let endpoint = &mut self.ledger.endpoints[id];
        let was_left = merge::was_left(endpoint, lane);
        let wiring = &mut endpoint.wiring;
        let was_dialed = wiring.dialed.take_if(|dialed| *dialed == lane).is_some();
        wiring.accepted.take_if(|accepted| *accepted == lane);
        if was_left && wiring.lanes().next().is_some() {
            // The flush of that lane may have been waiting for room on it.
            return self.ledger.endpoints.wake(id);
        }
        if let Some(healing) = &mut endpoint.healing {
            healing.replaced.retain(|&replaced| replaced != lane);
            let never_reached =
                !healing.replay.heard && error.as_ref().is_some_and(|it| it.status() == Status::Unreachable);
            if endpoint.error.is_none() && !never_reached {
                return healing::lane_lost(self, id, lane, error.unwrap_or(Status::ConnectionReset.into()));
            }
        }
        let error = match error {
            Some(error)
                if error.status() == Status::Unreachable && was_dialed && endpoint.error.is_none() =>
            {
                let Err(error) = self.pairing.redial(self.ledger, self.ports, id, lane, error) else {
                    return;
                };
                error
            }
            Some(error) if wiring.peer_left => {
                error.context(closed_by_peer(endpoint)).with_status(Status::ConnectionReset)
            }
            None if wiring.peer_left => closed_by_peer(endpoint),
            Some(error) => error.context(format!("lost {}", endpoint.peer)),
            None => Status::Canceled.into(),
        };
        let endpoint = &mut self.ledger.endpoints[id];
        endpoint.fail(error);
        // The peer sends on the lane that it made, so that one is left to run dry; the peer will end it.
        if let Some(dialed) = endpoint.wiring.dialed {
            dialed.open(self.ports).close();
        }
        self.end_if_laneless(id);
    }

    /// Gives up on a lane whose peer is dead or stopped, if anything waits for that peer or the user has asked.
    pub fn peer_silent(&mut self, id: EndpointId, lane: Lane, error: Error) {
        let endpoint = &mut self.ledger.endpoints[id];
        let is_awaited = !endpoint.is_idle() || endpoint.assembly.is_some() || endpoint.error.is_some();
        if !is_awaited && !endpoint.watched {
            return;
        }
        if endpoint.healing.is_none() {
            endpoint.fail(error.context(format!("lost {}", endpoint.peer)));
        }
        lane.open(self.ports).sever();
    }

    /// Looks at an endpoint that has had no lane for a while.
    pub fn timer_due(&mut self, id: EndpointId) {
        match self.ledger.endpoints.open(id) {
            Ok(endpoint) if endpoint.lane.is_none() => {
                let error = Error::new(
                    Status::ConnectionReset,
                    format!("{} hung up before it connected", endpoint.peer),
                );
                self.abort(id, error);
            }
            Ok(endpoint) if endpoint.healing.is_none() => self.ledger.endpoints.wake(id),
            Ok(_) => healing::retry(self, id),
            Err(_) => {}
        }
    }

    /// Breaks an endpoint's lanes as a fault would.
    pub fn break_lanes(&mut self, id: EndpointId) {
        match self.ledger.endpoints.open(id) {
            Ok(endpoint) if endpoint.healing.is_some() => {
                endpoint.wiring.lanes().for_each(|lane| lane.open(self.ports).sever())
            }
            Ok(_) => {
                self.abort(id, Error::new(Status::ConnectionReset, "the program broke the endpoint's lanes"))
            }
            Err(_) => {}
        }
    }

    fn end_if_laneless(&mut self, id: EndpointId) {
        self.pairing.forget(self.ledger, id);
        let endpoint = &self.ledger.endpoints[id];
        if endpoint.wiring.lanes().next().is_none()
            && endpoint.healing.as_ref().is_none_or(|it| it.replaced.is_empty())
        {
            self.end(id);
        }
    }

    /// Ends an endpoint that has failed, and whose memory no transport touches any more.
    pub fn end(&mut self, id: EndpointId) {
        let endpoint = &mut self.ledger.endpoints[id];
        let status = endpoint.error.as_ref().expect("an endpoint fails before it ends").status();
        self.totals.add(endpoint, self.ports);
        (endpoint.wiring.ended, endpoint.wiring.moving, endpoint.wiring.routes) =
            (true, merge::Move::No, None);
        (endpoint.queues, endpoint.assembly) = Default::default();
        self.calls.hang_up(endpoint);
        self.ledger.stalls.forget(id);
        let rails = endpoint.wiring.alternatives.iter().flat_map(|alternatives| alternatives.rails());
        self.ledger.errands.extend(rails.map(Errand::Break));
        stream::fail_receives(self.ledger, id, status);
        self.ledger.abort_all(id, status);
        self.conclude(id);
    }

    /// Reports the end of an endpoint, once the last of its operations has completed.
    fn conclude(&mut self, id: EndpointId) {
        let endpoint = &mut self.ledger.endpoints[id];
        endpoint.wiring.waits_for_parts = !endpoint.ops.is_empty();
        if endpoint.wiring.waits_for_parts {
            return;
        }
        let error = endpoint.error.clone().expect("an endpoint fails before it ends");
        let (closer, holder) = (std::mem::replace(&mut endpoint.wiring.closer, OpId::NONE), endpoint.holder);
        if closer != OpId::NONE {
            self.ledger.release(closer, Ok(()));
        }
        if holder == Holder::User {
            ucs::debug!("{error}");
            self.ledger.notices.push_back(Notice::EndpointFailed { endpoint: id, error });
        } else {
            self.remove(id);
        }
    }

    fn remove(&mut self, id: EndpointId) {
        if self.ledger.endpoints.remove(id).is_some_and(|endpoint| endpoint.lent) {
            self.ledger.notices.push_back(Notice::EndpointGone { endpoint: id });
        }
    }
}
