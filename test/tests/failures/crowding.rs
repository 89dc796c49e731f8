//! More workers than cores: one that waits for a peer on its own core lets that run, and no other yields.

use rstest::rstest;
use rucx_test::{Child, host};
use ucp::Transport;

use crate::drive::Settings;
use crate::rig::{A, B, Node, Rig};

/// Makes several times as many progress calls as it takes a worker to learn, or to tell, where it runs.
fn idle(node: &mut Node) {
    (0..4000).for_each(|_| _ = node.turn());
}

/// How often `node` yields in an idle spell, once it has settled.
fn idle_yields(node: &mut Node) -> u64 {
    let [before, after] = [(); 2].map(|()| {
        idle(node);
        node.counter(Transport::Shm, "yields")
    });
    after - before
}

/// A worker that has just heard from another process on the only core of both. The two connect at once, so each
/// direction has a connection of its own.
fn crowded(settings: Settings<'_>) -> (Node, Child) {
    host::keep_to_one_core();
    let mut peer = Child::spawn((), |(), parent| {
        let mut node = Node::on(Transport::Shm, &[]);
        let endpoint = node.meet(parent);
        node.send(endpoint, 1, 8);
        idle(&mut node);
        node.send(endpoint, 2, 8);
        parent.recv::<()>();
    });
    let mut node = Node::on(Transport::Shm, settings);
    node.meet(&mut peer);
    node.expect(1, 8);
    node.expect(2, 8);
    (node, peer)
}

#[rstest]
fn a_worker_yields_to_a_peer_on_its_core_until_it_hears_from_one_that_does_not_compete(
    #[values(Transport::Shm, Transport::Tcp)] other: Transport,
) {
    Child::spawn(other, |other, _| {
        let (mut node, _peer) = crowded(&[("TLS", "shm,tcp")]);
        assert!(idle_yields(&mut node) > 0);
        let (mut rig, endpoint) = Rig::of([Node::on(other, &[]), node]);
        idle(rig.node(A));
        rig.catch_up(endpoint);
        assert_eq!((rig.node(A).route(endpoint).0, idle_yields(rig.node(B))), (other, 0));
    })
    .join();
}

#[test]
fn a_message_to_itself_does_not_end_the_yielding() {
    Child::spawn((), |(), _| {
        let (mut node, _peer) = crowded(&[("TLS", "shm,self")]);
        let own = node.engine.connect(&node.address()).unwrap();
        node.send(own, 3, 8);
        node.expect(3, 8);
        assert!(node.route(own).0 == Transport::Loopback && idle_yields(&mut node) > 0);
    })
    .join();
}

#[test]
fn yielding_can_be_turned_off() {
    Child::spawn((), |(), _| {
        let (mut node, _peer) = crowded(&[("SHM_YIELD", "n")]);
        assert_eq!(idle_yields(&mut node), 0);
    })
    .join();
}
