//! A forked child keeps nothing of its parent's alive, and whatever it does with its copies does not reach the parent.

use std::net::TcpListener;

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::{Channel, Child, host};
use ucp::raw::CloseMode;
use ucp::{Status, Transport};

use crate::drive::{Settings, spawn_echo};
use crate::rig::Node;

/// Out of reach, so that it cannot be what notices.
const PATIENT: Settings<'_> = &[("PEER_TIMEOUT", "1000s")];

#[rstest]
fn a_helper_does_not_hide_its_parents_death(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values(true, false)] listens: bool,
) {
    fn victim((transport, listens): (Transport, bool), parent: &mut Channel) {
        let mut node = Node::on(transport, PATIENT);
        let endpoint = if listens {
            parent.send(&node.engine.listen("127.0.0.1:0".parse().unwrap()).unwrap().1.to_string());
            let request = node.get("the request", |node| node.requests.pop_front());
            node.engine.accept(request).unwrap()
        } else {
            node.meet(parent)
        };
        node.converse(endpoint);
        host::fork_helper();
        parent.send(&());
        node.until("death", |_| false);
    }
    // In a namespace of its own, no other test can take the port.
    Child::spawn_in(&Namespace::new(), (transport, listens), |(transport, listens), _| {
        let (mut node, mut child) =
            (Node::on(transport, PATIENT), Child::spawn((transport, listens), victim));
        let address = listens.then(|| child.recv::<String>());
        let endpoint = match &address {
            Some(address) => node.engine.connect_socket(address.parse().unwrap(), None, 0).unwrap(),
            None => node.meet(&mut child),
        };
        node.echo(&mut child);
        child.kill();
        let (failed, error) = node.get("the failure", |node| node.failures.pop());
        assert_eq!((failed, error.status()), (endpoint, Status::ConnectionReset), "{error}");
        address.into_iter().for_each(|address| _ = TcpListener::bind(address).unwrap());
    })
    .join();
}

#[rstest]
fn a_child_that_closes_all_that_it_inherited_leaves_the_parent_alone(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values(CloseMode::Flush, CloseMode::Force)] mode: CloseMode,
) {
    Child::spawn((transport, mode == CloseMode::Force), |(transport, forces), _| {
        let (mut node, mut peer) = (Node::on(transport, &[]), spawn_echo(transport, &[]));
        let endpoint = node.meet(&mut peer);
        let (listener, address) = node.engine.listen("127.0.0.1:0".parse().unwrap()).unwrap();
        let mut client = Node::on(transport, &[]);
        node.converse(endpoint);
        client.engine.connect_socket(address, None, 0).unwrap();
        let close_all = || {
            let mode = if forces { CloseMode::Force } else { CloseMode::Flush };
            let closing = node.engine.close(endpoint, mode, 0).unwrap();
            node.wait(closing);
            node.engine.unlisten(listener);
            (0..100).for_each(|_| _ = node.turn());
        };
        // SAFETY: the only other thread is the library's, which allows for forks.
        unsafe { host::in_fork(close_all) };
        node.get("the request", |node| node.requests.pop_front());
        node.converse(endpoint);
        assert!(node.failures.is_empty(), "{:?}", node.failures);
    })
    .join();
}
