//! What needs a second process on a real device.

use std::thread;

use rucx_test::{Child, transport, wait};
use ucs::Status;
use uct::{Iface, IfaceParams, Post, Transport};

use crate::node::Node;
use crate::talk::*;

fn open() -> Node {
    try_open(transport::domain(&transport::options(Transport::Ud)).0).unwrap()
}

#[test]
fn a_stop_longer_than_the_timeout_counts_as_death_on_both_sides() {
    let mut node = open();
    let child = Child::spawn(node.iface.address(), |address, _| {
        let mut node = open();
        let ep = node.connect(&address, b"").unwrap();
        assert_eq!(failure(&mut node, ep).status(), Status::PeerTimeout);
    });
    let ep = accept(&mut node);
    child.stop();
    let error = failure(&mut node, ep);
    assert!(error.status() == Status::PeerTimeout && error.to_string().contains("is stopped"), "{error}");
    child.resume();
    wait::until("a stale packet", || counter(&node, "stale_packets") > 0);
    child.join();
}

#[test]
fn dropping_an_interface_does_not_wait_out_the_timeout_for_a_killed_peer() {
    let (md, resource) = transport::domain(&transport::options(Transport::Ud));
    let mut params = IfaceParams::default();
    params.peer_timeout = wait::DEADLINE * 60;
    let mut node = Node::new(md.open_iface(&resource, &params).unwrap(), md);
    let mut child = Child::spawn(node.iface.address(), |address, parent| {
        let mut node = open();
        node.connect(&address, b"").unwrap();
        parent.recv::<()>();
    });
    let ep = accept(&mut node);
    child.kill();
    assert_eq!(send(&mut node, ep, 1, 8), Post::Done);
    let dropping = thread::spawn(move || drop(node));
    wait::until("the drop", || dropping.is_finished());
    dropping.join().unwrap();
}

#[test]
fn a_forked_child_that_drops_the_interfaces_leaves_them_working_for_its_parent() {
    Child::spawn((), |(), _| {
        let (mut client, mut server) = (open(), open());
        let (ep, peer) = link(&mut client, &mut server);
        // SAFETY: the forked child only drops what it inherited, and exits.
        unsafe {
            let (forked, mut status) = (libc::fork(), -1);
            if forked == 0 {
                drop((client, server));
                libc::_exit(0);
            }
            assert_eq!((libc::waitpid(forked, &mut status, 0), status), (forked, 0));
        }
        let _ = send(&mut client, ep, 1, 3000);
        expect(&mut server, peer, 1, 3000);
    })
    .join();
}
