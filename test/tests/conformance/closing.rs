//! How a connection ends, and what still arrives.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::node::message;
use rucx_test::{Child, usage, wait};
use ucs::Status;
use uct::{Ep, Iface, Token};

use crate::rig::{Rig, Side};
use crate::subject::*;

/// Sends `count` messages, and waits until each is reported complete.
fn send_all(rig: &mut Rig, side: Side, count: u64) {
    for token in Vec::from_iter((0..count).map(|seed| rig.send(side, seed, 500))) {
        rig.finish(side, token).unwrap();
    }
}

#[apply(every_transport)]
fn a_close_ends_quietly_here_and_as_a_reset_there(subject: Subject, #[values(false, true)] accepted: bool) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let (closer, peer) = if accepted { (server, client) } else { (client, server) };
    rig.close(closer);
    rig.close(closer);
    assert!(rig.ended(closer).is_none());
    let error = rig.ended(peer).expect("an error");
    assert_eq!(error.status(), Status::ConnectionReset, "{error}");
    let caps = rig.nodes[peer.node].iface.caps();
    assert!(
        [&caps.device, caps.transport.name()].iter().any(|name| error.to_string().contains(name)),
        "{error}"
    );
    rig.close(closer);
    rig.linger();
}

#[apply(every_transport)]
fn posts_on_a_closed_or_ended_endpoint_fail_even_once_its_slot_is_reused(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let refuses = |rig: &mut Rig, side: Side| {
        let ep = &mut rig.nodes[side.node].iface.ep(side.ep);
        assert_eq!(message(0, 8)(ep, Token(1)), Err(Status::NotConnected));
        assert_eq!(ep.flush(Token(1)), Err(Status::NotConnected));
        ep.fence();
    };
    rig.exchange(client, server);
    rig.close(client);
    refuses(&mut rig, client);
    rig.ended(client);
    rig.ended(server);

    let (new_client, new_server) = rig.link(client.node, server.node);
    for stale in [client, server] {
        refuses(&mut rig, stale);
        rig.close(stale);
    }
    rig.exchange(new_client, new_server);
}

#[apply(between_interfaces)]
fn closing_does_not_wait_for_the_peer_to_poll_and_loses_no_complete_send(subject: Subject) {
    let mut rig = Rig::new(subject);
    let [from, to] = rig.open_two();
    rig.nodes[to].paused = true;
    let client = rig.connect(from, to, b"");
    send_all(&mut rig, client, 4);
    rig.close(client);
    assert!(rig.ended(client).is_none());

    (rig.nodes[from].paused, rig.nodes[to].paused) = (true, false);
    let (server, _) = rig.accept(to);
    (0..4).for_each(|seed| rig.expect(server, seed, 500));
    assert_eq!(rig.ended(server).unwrap().status(), Status::ConnectionReset);
}

#[apply(between_interfaces)]
fn a_complete_send_arrives_though_its_sender_never_polls_again(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    send_all(&mut rig, client, 100);
    rig.nodes[client.node].paused = true;
    (0..100).for_each(|seed| rig.expect(server, seed, 500));
}

#[apply(between_interfaces)]
fn a_complete_send_arrives_though_its_interface_is_dropped_at_once(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.nodes[server.node].paused = true;
    let tokens = rig.flood(client, 1000);
    let complete =
        tokens.iter().rposition(|token| rig.nodes[client.node].results.contains_key(token)).unwrap();
    // A message that the dropped side never reads must not cost the other side what it has yet to read.
    let _ = rig.nodes[server.node].try_post(server.ep, message(0, 8)).unwrap();
    rig.drop_node(client.node);

    rig.nodes[server.node].paused = false;
    (0..=complete as u64).for_each(|seed| rig.expect(server, seed, 1000));
    assert_eq!(rig.ended(server).unwrap().status(), Status::ConnectionReset);
}

#[apply(every_transport)]
fn at_a_close_each_post_is_delivered_or_canceled_and_leaves_no_gap(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    rig.nodes[server.node].paused = true;
    let tokens = rig.flood(client, 1000);
    rig.close(client);
    rig.nodes[server.node].paused = subject != Loopback;
    assert!(rig.ended(client).is_none());
    let results: Vec<_> = tokens.iter().map(|token| rig.nodes[client.node].results[token]).collect();
    assert!(results.iter().all(|result| matches!(result, Ok(0) | Err(Status::Canceled))));

    rig.nodes[server.node].paused = false;
    rig.ended(server);
    let arrived = rig.unread(server);
    assert!(arrived > results.iter().rposition(Result::is_ok).unwrap());
    (0..arrived as u64).for_each(|seed| rig.expect(server, seed, 1000));
}

#[apply(every_transport)]
fn no_message_arrives_after_a_close(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    rig.nodes[server.node].paused = true;
    rig.flood(client, 1000);
    rig.close(server);
    rig.nodes[server.node].paused = false;
    assert!(rig.ended(server).is_none());
    assert_eq!(rig.unread(server), 0);
    assert_eq!(rig.ended(client).unwrap().status(), Status::ConnectionReset);
}

#[apply(every_transport)]
fn an_endpoint_whose_peer_has_gone_gives_no_error_before_ended(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    rig.close(server);
    rig.get("Ended", |rig| {
        let ended = rig.log(client).has_ended;
        let answer = rig.nodes[client.node].try_post(client.ep, message(0, 8));
        assert_eq!(answer.err(), ended.then_some(Status::NotConnected));
        ended.then_some(())
    });
}

#[apply(every_transport)]
fn both_sides_can_close_at_once(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    for side in [client, server] {
        rig.send(side, 0, 8);
    }
    [client, server].into_iter().for_each(|side| rig.close(side));
    assert!(rig.ended(client).is_none() && rig.ended(server).is_none());
}

#[apply(every_transport)]
fn a_close_before_the_connection_is_up_leaves_nothing_at_the_peer(subject: Subject) {
    let mut rig = Rig::impatient(subject);
    let [from, to] = rig.open_two();
    let client = rig.connect(from, to, b"");
    rig.close(client);
    assert!(rig.ended(client).is_none());
    rig.linger();
    rig.get("the peer's end to end", |rig| {
        rig.nodes[to].logs.values().all(|log| log.has_ended).then_some(())
    });
}

#[apply(every_transport)]
fn connections_and_interfaces_that_are_gone_leave_no_descriptor_behind(subject: Subject) {
    Child::spawn(subject, |subject, _| {
        let cycle = |connections| {
            let mut rig = Rig::new(subject);
            let [from, to] = rig.open_two();
            let mut counts = Vec::new();
            for _ in 0..connections {
                let (client, server) = rig.link(from, to);
                let token = rig.send(client, 0, 8);
                rig.finish(client, token).unwrap();
                rig.close(client);
                rig.ended(client);
                rig.ended(server);
                assert!(client.ep.index() < 8 && server.ep.index() < 8, "slots are not reused");
                counts.push(usage::descriptors());
            }
            rig.get("descriptors to close", |_| (usage::descriptors() <= counts[0] + 4).then_some(()));
            // This one is still open when the interfaces are dropped.
            rig.link(from, to);
        };
        cycle(1);
        let before = usage::descriptors();
        cycle(30);
        (0..3).for_each(|_| cycle(1));
        wait::until("descriptors to close", || usage::descriptors() <= before);
    })
    .join();
}
