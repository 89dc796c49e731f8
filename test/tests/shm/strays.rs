//! Connections that do not show the secret are dropped, and the owner never hears of them.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rstest::rstest;
use rucx_test::Node;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType};
use ucs::Status;
use uct::Iface;
use uct::seal::Seal;

use crate::rig::{ShmNode, open, open_with};

/// An address ends with the socket's name, the secret and one byte of flags.
const SECRET_FROM_END: usize = 17;
const NAME_FROM_END: usize = SECRET_FROM_END + 8;

/// A bare connection to `node`'s own socket.
fn stray(node: &Node) -> OwnedFd {
    let address = node.iface.address();
    let name = u64::from_le_bytes(*address[address.len() - NAME_FROM_END..].first_chunk().unwrap());
    let name = format!("rucx-shm-{}-{name:016x}", std::process::id());
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap();
    net::connect(&socket, &SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()).unwrap();
    socket
}

fn wait_until_dropped(node: &mut Node, stray: &OwnedFd) {
    node.get("the drop", |_| (net::recv(stray, &mut [0], RecvFlags::DONTWAIT) == Ok((0, 0))).then_some(()));
}

fn assert_serves_only_a_real_peer(node: &mut Node) {
    let (mut peer, ep) = open().join(&node.iface.address());
    peer.send(ep, 1, 8);
    let ep = node.accept();
    node.expect(ep, 1, 8);
    assert!(node.accepted.is_empty() && node.ended.is_empty());
}

#[rstest]
fn stray_bytes_are_dropped(#[values(vec![], vec![0; 40], vec![0xff; 5000], b"GET /".into())] bytes: Vec<u8>) {
    let mut node = open();
    let stray = stray(&node);
    net::send(&stray, &bytes, SendFlags::empty()).unwrap();
    wait_until_dropped(&mut node, &stray);
    assert_eq!(node.counter("strays"), 1);
    assert_serves_only_a_real_peer(&mut node);
}

#[test]
fn silence_is_dropped_in_time() {
    let mut node = open_with(&[], |params| params.peer_timeout = Duration::from_millis(50));
    let stray = stray(&node);
    wait_until_dropped(&mut node, &stray);
    assert_eq!(node.iface.deadline(), None);
}

#[test]
fn a_crowd_of_silent_strangers_is_thinned_and_keeps_nobody_out() {
    let mut node = open_with(&[], |params| params.peer_timeout = Duration::MAX);
    let crowd: Vec<_> = (0..100).map(|_| stray(&node)).collect();
    assert_serves_only_a_real_peer(&mut node);
    wait_until_dropped(&mut node, &crowd[0]);
    assert!(node.counter("strays") >= 100 - 64);
}

#[rstest]
#[case(false, Status::Unreachable)]
#[case(true, Status::Rejected)]
fn a_wrong_secret_is_refused(#[case] sends: bool, #[case] status: Status) {
    let seal = Seal { name: "address", magic: *b"sa", version: 1, max_body: 255 };
    let mut node = open();
    let mut body = seal.open(&node.iface.address()).unwrap().to_vec();
    *body.iter_mut().nth_back(SECRET_FROM_END - 1).unwrap() ^= 1;
    let (mut peer, ep) = open().join(&seal.close(&body).unwrap());
    if sends {
        peer.send(ep, 0, 8);
    }
    node.get("the refusal", |node| (node.counter("strays") == 1).then_some(()));
    assert_eq!(peer.end(ep).unwrap().status(), status);
    assert_serves_only_a_real_peer(&mut node);
}
