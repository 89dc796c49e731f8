//! Copied sends, back-pressure and flushes.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::node::message;
use rucx_test::wait::Patience;
use rucx_test::{pattern, usage};
use ucs::Status;
use uct::{Caps, Ep, Event, Iface, Post, Token};

use crate::rig::Rig;
use crate::subject::*;

#[apply(every_transport)]
fn a_message_of_any_length_up_to_the_limit_arrives_whole(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let max = rig.caps().max_send;
    let near_powers = (7..31).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    let lens: Vec<_> = (0..=100).chain(near_powers).chain([max - 1, max]).filter(|&len| len <= max).collect();
    for (from, to) in [(client, server), (server, client)] {
        lens.iter().for_each(|&len| _ = rig.send(from, len as u64, len));
        lens.iter().for_each(|&len| rig.expect(to, len as u64, len));
    }
    assert!(rig.nodes.iter().all(|node| node.placed.is_empty()));
}

#[apply(every_transport)]
fn a_message_is_as_long_as_pack_says(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let max = rig.caps().max_send;
    for len in [0, 1, 77, max / 2, max - 1] {
        let pack = |buffer: &mut [u8]| {
            pattern::fill(3, buffer);
            len
        };
        rig.post(client, |ep, token| ep.send(max, token, pack)).unwrap();
        rig.expect(server, 3, len);
    }
}

#[apply(every_transport)]
fn a_message_over_the_limit_is_refused_and_does_nothing(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    for len in [rig.caps().max_send + 1, usize::MAX] {
        assert_eq!(rig.post(client, message(0, len)), Err(Status::InvalidParam));
    }
    rig.exchange(client, server);
}

#[apply(every_transport)]
fn messages_flowing_both_ways_arrive_once_each_and_in_order(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let (max, mut random) = (rig.caps().max_send.min(16 << 10), fastrand::Rng::with_seed(5));
    let lens: Vec<_> = (0..1500).map(|at| random.usize(..=if at % 8 == 0 { max } else { 120 })).collect();
    let mut tokens = Vec::new();
    for (seed, &len) in (0..).zip(&lens) {
        tokens.extend([client, server].map(|side| (side, rig.send(side, seed, len))));
    }
    for (seed, &len) in (0..).zip(&lens) {
        [client, server].into_iter().for_each(|side| rig.expect(side, seed, len));
    }
    tokens.into_iter().for_each(|(side, token)| assert_eq!(rig.finish(side, token), Ok(0)));
    rig.linger();
    assert!(rig.unread(client) == 0 && rig.unread(server) == 0);
}

#[apply(every_transport)]
fn a_peer_that_does_not_poll_makes_sends_full_until_it_does(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    rig.nodes[server.node].paused = true;
    let count = rig.flood(client, Caps::MIN_SEND).len() as u64;
    rig.nodes[server.node].paused = false;
    rig.get("Writable", |rig| (!rig.log(client).blocked).then_some(()));
    rig.send(client, count, Caps::MIN_SEND);
    (0..=count).for_each(|seed| rig.expect(server, seed, Caps::MIN_SEND));
}

#[apply(between_interfaces)]
fn a_full_endpoint_still_receives_and_holds_up_no_other(subject: Subject) {
    let (mut rig, client, stalled) = Rig::pair(subject);
    rig.exchange(client, stalled);
    let third = rig.open();
    let (other_client, other_server) = rig.link(client.node, third);
    rig.nodes[stalled.node].paused = true;
    rig.flood(client, Caps::MIN_SEND);
    rig.exchange(other_client, other_server);

    let post = |rig: &mut Rig| rig.nodes[stalled.node].try_post(stalled.ep, message(4, 8));
    let (_, token) =
        rig.get("room", |rig| Some(post(rig).unwrap()).filter(|(answer, _)| *answer != Post::Full));
    rig.nodes[stalled.node].paused = rig.nodes[stalled.node].results.contains_key(&token);
    rig.expect(client, 4, 8);
}

#[apply(every_transport)]
fn a_send_with_no_token_arrives_and_gives_no_completion(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    for seed in 0..300 {
        let token = rig.post(client, |ep, _| message(seed, 16)(ep, Token::NONE)).unwrap();
        rig.nodes[client.node].in_flight.remove(&token);
    }
    (0..300).for_each(|seed| rig.expect(server, seed, 16));
    rig.run(client, |ep, token| ep.flush(token)).unwrap();
}

#[apply(every_transport)]
fn a_flush_completes_after_every_earlier_post(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    for count in [0, 1, 2, 3, 50, 0] {
        let tokens: Vec<_> = (0..count).map(|seed| rig.send(client, seed, 700)).collect();
        let flush = rig.post(client, |ep, token| ep.flush(token)).unwrap();
        rig.nodes[client.node].paused = true;
        rig.get("the flush", |rig| {
            let node = &mut rig.nodes[client.node];
            while !node.results.contains_key(&flush) && node.step() {}
            node.results.get(&flush).map(|result| result.unwrap())
        });
        assert!(tokens.iter().all(|token| rig.nodes[client.node].results.get(token) == Some(&Ok(0))));
        rig.nodes[client.node].paused = false;
        (0..count).for_each(|seed| rig.expect(server, seed, 700));
    }
}

#[rstest]
fn small_messages_allocate_nothing_once_a_connection_is_warm(
    #[values(Loopback, Shm, Tcp, Rc, Ud)] subject: Subject,
) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    rig.get("completions", |rig| rig.nodes.iter().all(|node| node.in_flight.is_empty()).then_some(()));
    let mut round_trips = |count: usize| {
        for from in [client, server].into_iter().cycle().take(2 * count) {
            let (mut sent, mut arrived, mut patience) = (false, false, Patience::new("a message"));
            while !arrived {
                sent = sent
                    || rig.nodes[from.node].iface.ep(from.ep).send(8, Token::NONE, |_| 8) != Ok(Post::Full);
                for node in &mut rig.nodes {
                    while let Some(event) = node.iface.poll() {
                        arrived |= matches!(event, Event::Message { .. });
                    }
                }
                patience.pause();
            }
        }
    };
    round_trips(200);
    // A queue may yet grow to a new peak, but not in each of several runs.
    assert!((0..5).any(|_| usage::allocations(|| round_trips(100)) == 0));
}
