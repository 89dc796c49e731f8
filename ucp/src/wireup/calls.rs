//! Endpoints that meet through a listener.
//!
//! The call only swaps worker addresses and a random number for the pair. The client then makes an ordinary lane,
//! on the best transport, and the server hangs up when it arrives.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use ucs::{Error, Result, Status};
use uct::cm::{CallId, Cm, CmEvent, ListenerId};

use super::closing::Closer;
use super::{Sockets, UNNUMBERED};
use crate::context::random_id;
use crate::engine::EndpointId;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::notice::{ConnectionRequest, Notice};
use crate::proto::credit::Credit;
use crate::wire::Field;
use crate::wire::address::Address;
use crate::wire::greeting::Identity;

/// How long a lane may take to show up after its client has hung up, as one does that sends and exits.
const LANE_GRACE: Duration = Duration::from_millis(200);

enum Call {
    /// The user has yet to accept or reject this client.
    Ringing(Box<Address>),
    /// A client's endpoint waits for the answer.
    Calling(EndpointId),
    /// A server's endpoint waits for the client's lane.
    Answered(EndpointId),
}

#[derive(Default)]
pub(crate) struct Calls {
    /// Made on first use.
    pub cm: Option<Cm>,
    calls: HashMap<CallId, Call>,
    /// Servers' endpoints that have no call left to wait on, in the order of their deadlines.
    orphans: Vec<(Instant, EndpointId, Error)>,
}

impl Calls {
    fn cm(&mut self) -> &mut Cm {
        self.cm.as_mut().expect("a listener or a call has made it")
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.orphans.first().map(|(deadline, ..)| *deadline)
    }

    pub fn reject(&mut self, call: CallId) {
        if let Some(Call::Ringing(_)) = self.calls.get(&call) {
            self.calls.remove(&call);
            self.cm().reject(call);
        }
    }

    /// Ends the call that an endpoint came by, if it is still going.
    pub fn hang_up(&mut self, endpoint: &mut Endpoint) {
        if let Some(call) = endpoint.wiring.call.take().filter(|call| self.calls.remove(call).is_some()) {
            self.cm().hang_up(call);
        }
    }

    /// Sends `reply` to a client that rings, and returns its address and the call's two ends.
    fn answer(&mut self, call: CallId, reply: &[u8]) -> Result<(Box<Address>, Option<Sockets>)> {
        let is_ringing = matches!(self.calls.get(&call), Some(Call::Ringing(_)));
        let Some(Call::Ringing(client)) = is_ringing.then(|| self.calls.remove(&call)).flatten() else {
            return Err(Error::new(
                Status::ConnectionReset,
                "cannot accept a client that has gone, or was answered before",
            ));
        };
        let sockets = self.cm().addresses(call).map(Box::new);
        self.cm().accept(call, reply)?;
        Ok((client, sockets))
    }

    /// Fails an endpoint with `error` unless it has a lane after `patience`.
    fn orphan(&mut self, id: EndpointId, patience: Duration, error: Error) {
        if let Some(deadline) = Instant::now().checked_add(patience) {
            self.orphans.insert(
                self.orphans.partition_point(|(other, ..)| *other <= deadline),
                (deadline, id, error),
            );
        }
    }

    fn attach(&mut self, endpoint: &mut Endpoint, call: CallId, state: Call) {
        endpoint.wiring.call = Some(call);
        endpoint.wiring.sockets = self.cm().addresses(call).map(Box::new);
        self.calls.insert(call, state);
    }
}

/// This worker's address, after a number.
fn numbered_address(closer: &Closer<'_>, number: u64) -> Result<Vec<u8>> {
    Ok([&number.to_le_bytes()[..], &closer.pairing.address(closer.ports, false).to_bytes()?].concat())
}

fn parse_numbered_address(mut bytes: &[u8]) -> Result<(u64, Address)> {
    let number = u64::take(&mut bytes).unwrap_or(0);
    Ok((number, Address::parse(bytes)?))
}

pub(crate) fn call(
    closer: &mut Closer<'_>,
    server: SocketAddr,
    from: Option<SocketAddr>,
    client_id: u64,
) -> Result<EndpointId> {
    let request = numbered_address(closer, client_id)?;
    let call = closer.calls.cm().connect(server, from, &request)?;
    // Until the server says what it will buffer, only envelopes and the shortest payloads go ahead.
    let unknown = Identity { host: server.to_string().into(), ..Identity::default() };
    let id = closer.pairing.add(closer.ledger, unknown, Holder::User, UNNUMBERED);
    closer.pairing.forget(closer.ledger, id);
    closer.calls.attach(&mut closer.ledger.endpoints[id], call, Call::Calling(id));
    Ok(id)
}

pub(crate) fn accept(closer: &mut Closer<'_>, call: CallId) -> Result<EndpointId> {
    let number = random_id() | UNNUMBERED;
    let reply = numbered_address(closer, number)?;
    let (client, sockets) = closer.calls.answer(call, &reply)?;
    let id = closer.pairing.add(closer.ledger, client.identity, Holder::User, number);
    closer.calls.attach(&mut closer.ledger.endpoints[id], call, Call::Answered(id));
    closer.ledger.endpoints[id].wiring.sockets = sockets;
    Ok(id)
}

/// Accepts a call that came to another worker. This one cannot see the client hang up, and so gives it a deadline.
pub(crate) fn accept_from(
    closer: &mut Closer<'_>,
    listening: &mut Calls,
    call: CallId,
) -> Result<EndpointId> {
    let number = random_id() | UNNUMBERED;
    let (client, sockets) = listening.answer(call, &numbered_address(closer, number)?)?;
    listening.cm().hang_up(call);
    let id = closer.pairing.add(closer.ledger, client.identity.clone(), Holder::User, number);
    closer.ledger.endpoints[id].wiring.sockets = sockets;
    let gone = Error::new(Status::ConnectionReset, format!("{} never opened its lane", client.identity));
    closer.calls.orphan(id, closer.ledger.context.config().peer_timeout, gone);
    Ok(id)
}

/// Acts on what has happened to calls, and returns how much that was.
pub(crate) fn poll(closer: &mut Closer<'_>) -> usize {
    let mut events = 0;
    while let Some(event) = closer.calls.cm().poll() {
        events += 1;
        match event {
            CmEvent::Request { listener, call, request } => ring(closer, listener, call, &request),
            CmEvent::Accepted { call, reply } => {
                if let Some(&Call::Calling(id)) = closer.calls.calls.get(&call)
                    && let Err(error) = answered(closer, call, id, &reply)
                {
                    closer.abort(id, error);
                }
            }
            CmEvent::Ended { call, error } => match closer.calls.calls.remove(&call) {
                Some(Call::Calling(id)) if closer.ledger.endpoints[id].lane.is_none() => {
                    closer.abort(id, error)
                }
                Some(Call::Answered(id)) => closer.calls.orphan(id, LANE_GRACE, error),
                _ => {}
            },
        }
    }
    while closer.calls.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
        let (_, id, error) = closer.calls.orphans.remove(0);
        if closer.ledger.endpoints.get(id).is_some_and(|endpoint| endpoint.lane.is_none()) {
            closer.abort(id, error);
            events += 1;
        }
    }
    events
}

fn ring(closer: &mut Closer<'_>, listener: ListenerId, call: CallId, request: &[u8]) {
    match (parse_numbered_address(request), closer.calls.cm().addresses(call)) {
        (Ok((client_id, client)), Some((_, client_address))) => {
            closer.calls.calls.insert(call, Call::Ringing(Box::new(client)));
            let request = ConnectionRequest { listener, call, client_address, client_id };
            closer.ledger.notices.push_back(Notice::ConnectionRequest(Box::new(request)));
        }
        _ => closer.calls.cm().reject(call),
    }
}

/// Gives a client's endpoint its peer and its lane.
fn answered(closer: &mut Closer<'_>, call: CallId, id: EndpointId, reply: &[u8]) -> Result<()> {
    let (number, server) = parse_numbered_address(reply)?;
    let endpoint = &mut closer.ledger.endpoints[id];
    endpoint.credit = Credit::new(server.identity.budget as usize);
    (endpoint.peer, endpoint.wiring.number) = (server.identity.clone(), number | UNNUMBERED);
    if let Some(sockets) = closer.calls.cm().addresses(call) {
        endpoint.wiring.sockets = Some(Box::new(sockets));
    }
    closer.pairing.dial(closer.ledger, closer.ports, id, &server, |_| true)
}
