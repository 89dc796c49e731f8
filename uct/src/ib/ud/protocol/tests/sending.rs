//! Fragmentation, credit, buffers, and how few acknowledgements it takes.

use rstest::rstest;

use super::world::*;
use crate::ib::ud::protocol::Time;
use crate::ib::ud::protocol::sequence::WINDOW;
use crate::ib::ud::wire::{HEADER_LEN, Kind, MAX_MESSAGE};

#[rstest]
fn a_message_goes_in_as_few_packets_as_its_path_allows(
    #[values(256, 1024, 4096)] mtu: usize,
    #[values(false, true)] zcopy: bool,
) {
    let mut world = World::new(1);
    world.mtu = mtu;
    let (from, to) = (world.add(), world.add());
    let client = world.connect(from, to, b"");
    world.run(MILLI);
    let (server, room) = ((to, world.nodes[to].accepted[0].0), mtu - HEADER_LEN);
    for len in [0, 1, 64, 65, room - 1, room, room + 1, MAX_MESSAGE - 1, MAX_MESSAGE] {
        world.trace = Some(Vec::new());
        let send = if zcopy { World::send_zcopy } else { World::send };
        send(&mut world, client, &message(7, len)).unwrap();
        world.run(MILLI);
        assert_eq!(world.log(server).messages.last(), Some(&message(7, len)));
        assert_eq!(world.count(Kind::Data), len.div_ceil(room).max(1));
    }
    assert_eq!(world.engine(from).device().buffers_out(), 0);
}

#[test]
fn a_ping_pong_sends_nothing_but_its_messages() {
    let (mut world, client, server) = World::pair();
    for turn in 1..=500 {
        for (from, to) in [(client, server), (server, client)] {
            world.send(from, b"ball").unwrap();
            world.until(|world| world.log(to).messages.len() == turn);
        }
    }
    assert_eq!((world.count(Kind::Data), world.trace.unwrap().len()), (1000, 1000));
}

#[test]
fn a_stream_needs_an_acknowledgement_for_dozens_of_packets_and_repeats_none() {
    let (mut world, client, server) = World::pair();
    world.stream(client, 10_000, 8);
    world.expect(server, 10_000, 8);
    assert_eq!(world.count(Kind::Data), 10_000);
    assert!(world.count(Kind::Ack) + world.count(Kind::Probe) < 10_000 / 32);
}

#[rstest]
fn small_messages_that_wait_together_share_packets_and_complete_as_those_leave(
    #[values(0, 8, 64, 65, 232)] len: usize,
) {
    const COUNT: u64 = 100;
    let (mut world, client, server) = World::pair();
    let mut losses = 0..1;
    world.drops = Box::new(move |datagram| datagram.is(Kind::Data) && losses.next().is_some());
    (0..COUNT).for_each(|number| _ = world.send(client, &message(number, len)).unwrap());
    assert!(world.nodes[0].results.is_empty());
    world.run(MICRO);
    assert_eq!(world.nodes[0].results.len() as u64, COUNT);
    let in_each = (world.mtu - HEADER_LEN) / (2 + len);
    assert_eq!(world.count(Kind::Data), (COUNT as usize).div_ceil(in_each));
    world.expect(server, COUNT, len);
    world.run(TIMEOUT / 10);
    assert_eq!(world.engine(0).device().buffers_out(), 0);
}

#[test]
fn a_zero_copy_send_and_a_flush_complete_in_one_round_trip() {
    let (mut world, client, _) = World::pair();
    let sent = world.send_zcopy(client, &message(0, 3000)).unwrap();
    world.run(world.latency);
    assert!(world.nodes[0].results.is_empty());
    world.run(2 * world.latency);
    assert_eq!(world.nodes[0].results[&sent], Ok(0));

    world.send(client, b"unhurried").unwrap();
    world.run(MICRO);
    let flush = world.flush(client).unwrap();
    world.run(3 * world.latency);
    assert_eq!(world.nodes[0].results[&flush], Ok(0));
}

#[test]
fn an_owner_that_does_not_read_holds_one_window_and_is_asked_ever_less_often() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].reading = false;
    let mut taken = 0;
    for _ in 0..20 {
        while world.send_alone(client, &message(taken, 8)).is_some() {
            taken += 1;
        }
        world.run(TIMEOUT / 4);
    }
    assert_eq!(taken, WINDOW);
    assert!(world.log(client).ended.is_none() && world.count(Kind::Probe) < 150);

    world.nodes[server.0].reading = true;
    world.engine(server.0);
    world.run(3 * world.latency);
    assert!(!world.log(client).blocked);
    world.expect(server, WINDOW, 8);
}

#[test]
fn with_one_send_buffer_and_a_short_queue_both_directions_still_flow() {
    let (mut world, client, server) = World::pair();
    for node in [0, 1] {
        let nic = world.engine(node).device();
        (nic.max_buffers, nic.depth) = (1, 2);
    }
    (0..4).for_each(|number| _ = world.send(server, &message(number, 500)).unwrap());
    assert_eq!(world.send(server, &message(4, 500)), None);
    world.stream(client, 50, MAX_MESSAGE);
    world.expect(server, 50, MAX_MESSAGE);
    world.expect(client, 4, 500);
    assert!(!world.log(server).blocked);
}

#[rstest]
fn silent_peers_that_hold_every_send_buffer_do_not_stop_a_living_one(#[values(100, MAX_MESSAGE)] len: usize) {
    let (mut world, client, server) = World::pair();
    world.engine(client.0).device().max_buffers = 100;
    for _ in 0..5 {
        let peer = world.add();
        let side = world.connect(client.0, peer, b"");
        world.run(MILLI);
        world.stop(peer);
        while world.send_alone(side, &message(0, 500)).is_some() {}
    }
    assert_eq!(world.engine(client.0).device().buffers_out(), 100);
    world.loss = 0.02;
    world.stream(client, 300, len);
    world.expect(server, 300, len);
    assert!(world.now < TIMEOUT / 4);
}

#[test]
fn many_senders_slow_down_to_what_one_receiver_takes() {
    const EACH: Time = 2 * MICRO;
    let mut world = World::new(1);
    let hub = world.add();
    let senders = Vec::from_iter((0..100).map(|_| {
        let node = world.add();
        world.connect(node, hub, b"")
    }));
    world.run(MILLI);
    // It has room for fewer packets than there are senders.
    world.bottleneck = Some((EACH, 64));
    let mut flood = || {
        for _ in 0..500 {
            for &side in &senders {
                while !world.log(side).blocked && world.send(side, &[0; 600]).is_some() {}
            }
            world.run(20 * EACH);
        }
        let repeated: u64 = world.nodes.iter().map(|node| node.engine.counts().retransmits).sum();
        let logs = world.nodes[hub].logs.values_mut();
        (logs.map(|log| log.messages.drain(..).count() as u64).sum::<u64>(), repeated)
    };
    let ((_, before), (arrived, after)) = (flood(), flood());
    let repeated = after - before;
    assert!(
        arrived > 6000 && repeated < arrived / 2,
        "{arrived} of a possible 10,000 arrived, and {repeated} were repeated"
    );
}
