//! Nodes on `ud_verbs`, and the waits that only this suite needs.

use std::sync::Arc;
use std::time::Duration;

use rucx_test::node::{Node, message};
use ucs::Error;
use uct::{Ep, EpId, Iface, IfaceParams, Md, Post, Transport};

pub const TIMEOUT: Duration = Duration::from_secs(3);

pub fn try_open(md: Arc<dyn Md>) -> ucs::Result<Node> {
    let resource = md.resources().into_iter().find(|resource| resource.transport == Transport::Ud).unwrap();
    let mut params = IfaceParams::default();
    (params.peer_timeout, params.wakeup) = (TIMEOUT, true);
    Ok(Node::new(md.open_iface(&resource, &params)?, md))
}

/// The two ends of a new connection, which is up. The server is polled only to accept it.
pub fn link(client: &mut Node, server: &mut Node) -> (EpId, EpId) {
    let ep = client.connect(&server.iface.address(), b"").unwrap();
    (ep, server.accept())
}

/// Posts a [`message`], polling only while the endpoint is full, and gives the answer.
pub fn start_send(node: &mut Node, ep: EpId, seed: u64, len: usize) -> Post {
    let token = node.post(ep, message(seed, len));
    if node.in_flight.contains_key(&token) { Post::InFlight } else { Post::Done }
}

pub fn flush(node: &mut Node, ep: EpId) {
    flush_with(node, ep, || {});
}

/// Flushes an endpoint that is up, and calls `meanwhile` while it waits.
pub fn flush_with(node: &mut Node, ep: EpId, mut meanwhile: impl FnMut()) {
    let (_, token) = node.try_post(ep, |ep, token| ep.flush(token)).unwrap();
    let result = node.get("the flush", |node| {
        meanwhile();
        node.results.remove(&token)
    });
    assert_eq!(result, Ok(0));
}

/// Why `ep`'s peer is said to be silent.
#[track_caller]
pub fn silence(node: &mut Node, ep: EpId) -> Error {
    node.get("Silent", |node| node.log(ep).silent.take())
}
