//! Connecting, sending and counting, for the tests of this suite.

use std::sync::Arc;
use std::time::Duration;

use rucx_test::{pattern, wait};
use ucs::Error;
use uct::{Ep, EpId, Iface, IfaceParams, Md, Post, Transport};

use crate::node::Node;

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
    (ep, accept(server))
}

pub fn accept(node: &mut Node) -> EpId {
    poll(node, "Accepted", |node| node.accepted.pop_front()).0
}

#[track_caller]
pub fn poll<T>(node: &mut Node, what: &str, mut attempt: impl FnMut(&mut Node) -> Option<T>) -> T {
    wait::get(what, || {
        attempt(node).or_else(|| {
            node.round();
            attempt(node)
        })
    })
}

/// Posts the pattern of `seed`, polling only while the endpoint is full.
pub fn send(node: &mut Node, ep: EpId, seed: u64, len: usize) -> Post {
    let pack = |buffer: &mut [u8]| {
        pattern::fill(seed, buffer);
        len
    };
    poll(node, "room", |node| {
        let (answer, _) = node.try_post(ep, |ep, token| ep.send(len, token, pack)).unwrap();
        (answer != Post::Full).then_some(answer)
    })
}

pub fn flush(node: &mut Node, ep: EpId) {
    flush_with(node, ep, || {});
}

/// Flushes an endpoint that is up, and calls `meanwhile` while it waits.
pub fn flush_with(node: &mut Node, ep: EpId, mut meanwhile: impl FnMut()) {
    let (_, token) = node.try_post(ep, |ep, token| ep.flush(token)).unwrap();
    let result = poll(node, "the flush", |node| {
        meanwhile();
        node.results.remove(&token)
    });
    assert_eq!(result, Ok(0));
}

#[track_caller]
pub fn expect(node: &mut Node, ep: EpId, seed: u64, len: usize) {
    pattern::check(seed, len, &poll(node, "a message", |node| node.log(ep).messages.pop_front()));
}

#[track_caller]
pub fn failure(node: &mut Node, ep: EpId) -> Error {
    poll(node, "Ended", |node| node.log(ep).ended.clone()).expect("an error")
}

/// Why `ep`'s peer is said to be silent.
#[track_caller]
pub fn silence(node: &mut Node, ep: EpId) -> Error {
    poll(node, "Silent", |node| node.log(ep).silent.take())
}

pub fn counter(node: &Node, name: &str) -> u64 {
    node.iface.counters().into_iter().find(|(other, _)| *other == name).expect("a counter").1
}
