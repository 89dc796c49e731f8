//! What needs a second process on a real device.

use std::thread;

use rucx_test::{Child, Node, transport, wait};
use ucs::Status;
use ucs::mem::Span;
use uct::{Ep, Iface, IfaceParams, Local, Post, Transport};

use crate::rig::*;

fn open() -> Node {
    try_open(transport::domain(&transport::options(Transport::Ud)).0).unwrap()
}

#[test]
fn a_stop_longer_than_the_timeout_is_a_silence_until_something_waits_and_then_a_death() {
    let mut node = open();
    let child = Child::spawn(node.iface.address(), |address, _| {
        let mut node = open();
        let ep = node.connect(&address, b"").unwrap();
        node.expect(ep, 1, 8);
        assert_eq!(node.failure(ep).status(), Status::ConnectionReset);
    });
    let ep = node.accept();
    child.stop();
    let error = silence(&mut node, ep);
    assert!(error.status() == Status::PeerTimeout && error.to_string().contains("is stopped"), "{error}");
    silence(&mut node, ep);
    let _ = start_send(&mut node, ep, 1, 8);
    assert_eq!(node.failure(ep).status(), Status::PeerTimeout);
    child.resume();
    child.join();
}

#[test]
fn dropping_an_interface_does_not_wait_out_the_timeout_for_a_killed_peer_that_lacks_nothing() {
    let (md, resource) = transport::domain(&transport::options(Transport::Ud));
    let mut params = IfaceParams::default();
    params.peer_timeout = wait::DEADLINE * 60;
    let mut node = Node::new(md.open_iface(&resource, &params).unwrap(), md);
    let mut child = Child::spawn(node.iface.address(), |address, parent| {
        let mut node = open();
        node.connect(&address, b"").unwrap();
        parent.recv::<()>();
    });
    let ep = node.accept();
    assert_eq!(start_send(&mut node, ep, 1, 8), Post::Done);
    flush(&mut node, ep);
    child.kill();
    let dropping = thread::spawn(move || drop(node));
    wait::until("the drop", || dropping.is_finished());
    dropping.join().unwrap();
}

#[test]
fn a_send_that_the_device_refuses_fails_with_the_devices_reason_and_ends_no_other_endpoint() {
    let (mut client, mut server) = (open(), open());
    let [(ep, _), (spared, peer)] = [(); 2].map(|()| link(&mut client, &mut server));
    let unregistered = Local::new(Span::of(&[7; 1000]), Some(0xbad));
    // SAFETY: the bytes are static, and the device checks the key before it reads them.
    let (_, token) =
        client.try_post(ep, |ep, token| unsafe { ep.send_zcopy(b"", unregistered, token) }).unwrap();
    let error = client.failure(ep);
    assert!(error.status() != Status::PeerTimeout && client.results[&token].is_err(), "{error}");
    let _ = start_send(&mut client, spared, 1, 1000);
    server.expect(peer, 1, 1000);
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
        let _ = start_send(&mut client, ep, 1, 3000);
        server.expect(peer, 1, 3000);
    })
    .join();
}
