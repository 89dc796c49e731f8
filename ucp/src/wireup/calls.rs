//! Endpoints that meet through a listener.
//!
//! The call only swaps worker addresses and a random number for the pair. The client then makes an ordinary lane,
//! on the best transport, and the server hangs up when it arrives.

use std::net::SocketAddr;
use std::time::Duration;

use hashbrown::HashMap;
use ucs::Result;
use uct::cm::{Cm, CmEvent, ConnId, ConnRequest, ListenerId};

use super::closing::Closer;
use super::{ACCEPTED, UNNUMBERED, pairing, random_number};
use crate::engine::EndpointId;
use crate::engine::endpoint::{Endpoint, Holder};
use crate::engine::notice::Notice;
use crate::engine::port;
use crate::engine::timers::Timer;
use crate::proto::credit::Credit;
use crate::wire::Field;
use crate::wire::address::Address;
use crate::wire::greeting::Identity;

/// How long a lane may take to show up after its client has hung up, as one does that sends and exits.
const LANE_GRACE: Duration = Duration::from_millis(500);

/// A client that waits at a listener. Any engine can [`accept`](crate::raw::Engine::accept) it, on any thread;
/// dropping it rejects the client.
#[derive(Debug)]
#[non_exhaustive]
pub struct ConnectionRequest {
    /// Where it waits.
    pub listener: ListenerId,
    /// Where it calls from.
    pub client_address: SocketAddr,
    /// The number that it chose to send.
    pub client_id: u64,
    client: Address,
    heal: bool,
    caller: ConnRequest,
}

enum Call {
    /// A client's endpoint waits for the answer.
    Calling(EndpointId),
    /// A server's endpoint waits for the client's lane.
    Answered(EndpointId),
}

#[derive(Default)]
pub(crate) struct Calls {
    /// Made on first use.
    pub cm: Option<Cm>,
    calls: HashMap<ConnId, Call>,
}

impl Calls {
    fn cm(&mut self) -> &mut Cm {
        self.cm.as_mut().expect("a listener or a call has made it")
    }

    /// Ends the call that an endpoint came by, if it is still going.
    pub fn hang_up(&mut self, endpoint: &mut Endpoint) {
        if let Some(call) = endpoint.wiring.call.take().filter(|call| self.calls.remove(call).is_some()) {
            self.cm().disconnect(call);
        }
    }

    fn attach(&mut self, endpoint: &mut Endpoint, call: ConnId, state: Call) {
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
    heal: bool,
) -> Result<EndpointId> {
    let request = [vec![heal.into()], numbered_address(closer, client_id)?].concat();
    let call = closer.calls.cm().connect(server, from, &request)?;
    // Until the server says what it will buffer, only envelopes and the shortest payloads go ahead.
    let unknown = Identity { host: server.to_string().into(), ..Identity::default() };
    let id = closer.pairing.add(closer.ledger, unknown, Holder::User, UNNUMBERED);
    closer.calls.attach(&mut closer.ledger.endpoints[id], call, Call::Calling(id));
    Ok(id)
}

pub(crate) fn accept(closer: &mut Closer<'_>, request: ConnectionRequest) -> Result<EndpointId> {
    let routes = pairing::routes(closer.ledger, closer.ports, &request.client);
    let heals = request.heal && !routes.are_local(closer.ports);
    let number = random_number(heals) | ACCEPTED;
    let reply = numbered_address(closer, number)?;
    let call = closer.calls.cm().adopt(request.caller)?;
    closer.calls.cm().accept(call, &reply)?;
    let id = closer.pairing.add(closer.ledger, request.client.identity, Holder::User, number);
    closer.pairing.register(closer.ledger, id);
    closer.ledger.endpoints[id].wiring.alternatives = pairing::alternatives(closer.ledger, &routes, number);
    closer.calls.attach(&mut closer.ledger.endpoints[id], call, Call::Answered(id));
    Ok(id)
}

/// Acts on what has happened to calls, and returns how much that was.
pub(crate) fn poll(closer: &mut Closer<'_>) -> usize {
    let mut events = 0;
    while let Some(event) = closer.calls.cm().poll() {
        events += 1;
        match event {
            CmEvent::Request { listener, conn: call, request } => _ = ring(closer, listener, call, &request),
            CmEvent::Accepted { conn: call, reply } => {
                if let Some(&Call::Calling(id)) = closer.calls.calls.get(&call)
                    && let Err(error) = answered(closer, call, id, &reply)
                {
                    closer.abort(id, error);
                }
            }
            CmEvent::Ended { conn: call, error } => match closer.calls.calls.remove(&call) {
                Some(Call::Calling(id)) if closer.ledger.endpoints[id].lane.is_none() => {
                    closer.abort(id, error)
                }
                Some(Call::Answered(id)) => {
                    closer.ledger.timers.set(port::now(closer.ports) + LANE_GRACE, id, Timer::Wiring)
                }
                _ => {}
            },
        }
    }
    events
}

fn ring(closer: &mut Closer<'_>, listener: ListenerId, call: ConnId, request: &[u8]) -> Option<()> {
    let cm = closer.calls.cm();
    let (addresses, caller) = (cm.addresses(call), cm.detach(call)?);
    let (&heal, request) = request.split_first()?;
    let ((client_id, client), (_, client_address)) = (parse_numbered_address(request).ok()?, addresses?);
    let request = ConnectionRequest { listener, client_address, client_id, client, heal: heal != 0, caller };
    closer.ledger.notices.push_back(Notice::ConnectionRequest(Box::new(request)));
    Some(())
}

/// Gives a client's endpoint its peer and its lane.
fn answered(closer: &mut Closer<'_>, call: ConnId, id: EndpointId, reply: &[u8]) -> Result<()> {
    let (number, server) = parse_numbered_address(reply)?;
    let endpoint = &mut closer.ledger.endpoints[id];
    endpoint.credit = Credit::new(server.identity.budget as usize, closer.pairing.me.budget as usize);
    endpoint.peer = server.identity.clone();
    if let Some(sockets) = closer.calls.cm().addresses(call) {
        endpoint.wiring.sockets = Some(Box::new(sockets));
    }
    pairing::set_number(endpoint, number | UNNUMBERED);
    closer.pairing.register(closer.ledger, id);
    let routes = pairing::routes(closer.ledger, closer.ports, &server);
    closer.ledger.endpoints[id].wiring.alternatives = pairing::alternatives(closer.ledger, &routes, number);
    closer.pairing.dial(closer.ledger, closer.ports, id, Box::new(routes))
}
