//! A round of polling is bounded and fair, and can be left in the middle.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::node::message;
use rucx_test::wait;
use uct::{Caps, Iface, Post};

use crate::rig::{Rig, Side};
use crate::subject::*;

/// Posts small messages until one is refused.
fn top_up(rig: &mut Rig, side: Side) {
    let mut post = || rig.nodes[side.node].try_post(side.ep, message(0, 8)).unwrap().0;
    let _ = (0..4).any(|_| post() == Post::Full);
}

#[apply(every_transport)]
fn a_round_ends_though_messages_keep_coming(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    wait::until("many messages", || {
        let mut events = 0;
        loop {
            top_up(&mut rig, client);
            if client.node != server.node {
                rig.nodes[client.node].round();
            }
            if !rig.nodes[server.node].step() {
                return rig.unread(server) > 500;
            }
            events += 1;
            assert!(events < 20_000, "the round does not end");
        }
    });
}

#[apply(every_transport)]
fn a_busy_endpoint_does_not_starve_a_quiet_one(subject: Subject) {
    let (mut rig, busy, busy_peer) = Rig::pair(subject);
    let (quiet, quiet_peer) = rig.link(busy.node, busy_peer.node);
    rig.exchange(quiet, quiet_peer);
    rig.nodes[busy_peer.node].paused = true;
    rig.flood(busy, Caps::MIN_SEND);
    rig.nodes[busy_peer.node].paused = false;
    rig.send(quiet, 1, 8);
    wait::until("the quiet endpoint's message", || {
        (0..100).for_each(|_| top_up(&mut rig, busy));
        rig.round();
        rig.nodes[busy_peer.node].messages.retain(|(ep, _)| *ep != busy_peer.ep);
        rig.unread(quiet_peer) > 0
    });
}

#[apply(every_transport)]
fn nothing_is_lost_by_posting_and_connecting_in_the_middle_of_a_round(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    const COUNT: usize = 400;
    let mut sent = [0, 0];
    wait::until("every message", || {
        for (side, sent) in [client, server].into_iter().zip(&mut sent) {
            let node = &mut rig.nodes[side.node];
            for _ in 0..3.min(COUNT - *sent) {
                let answer = node.try_post(side.ep, message(*sent as u64, 300));
                *sent += usize::from(answer.unwrap().0 != Post::Full);
            }
            node.step();
            if *sent > COUNT / 2 && node.logs.len() < 3 {
                node.connect(&node.iface.address(), b"").unwrap();
            }
        }
        rig.unread(client) == COUNT && rig.unread(server) == COUNT
    });
    for seed in 0..COUNT as u64 {
        [client, server].into_iter().for_each(|side| rig.expect(side, seed, 300));
    }
}

#[apply(every_transport)]
fn counters_have_distinct_names_and_never_fall(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let before = rig.nodes[client.node].iface.counters();
    rig.exchange(client, server);
    let after = rig.nodes[client.node].iface.counters();
    for (name, earlier) in before {
        let later: Vec<_> = after.iter().filter(|(other, _)| *other == name).collect();
        assert!(matches!(later[..], [&(_, later)] if later >= earlier), "{name}: {earlier}, then {later:?}");
    }
}
