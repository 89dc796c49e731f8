//! Losses, repeats, and packets that are stale or make no sense.

use rstest::rstest;
use ucs::Status;
use zerocopy::{FromBytes, IntoBytes};

use super::fabric::Datagram;
use super::world::*;
use crate::ib::ud::protocol::sequence::{FIRST, WINDOW};
use crate::ib::ud::wire::{HEADER_LEN, Header, Kind};

/// Loses the data packets that are sent at these turns, counted from 0.
fn lose_data(world: &mut World, turns: &'static [usize]) {
    let mut turn = 0..;
    world.drops = Box::new(move |datagram| datagram.is(Kind::Data) && turns.contains(&turn.next().unwrap()));
}

fn first(world: &World, kind: Kind) -> Datagram {
    world.trace.iter().flatten().find(|datagram| datagram.is(kind)).unwrap().clone()
}

fn altered(datagram: &Datagram, alter: impl FnOnce(&mut Header)) -> Datagram {
    let mut datagram = datagram.clone();
    alter(Header::mut_from_prefix(&mut datagram.bytes).unwrap().0);
    datagram
}

#[test]
fn only_the_lost_packets_are_sent_again_and_with_no_wait_for_a_timer() {
    let (mut world, client, server) = World::pair();
    lose_data(&mut world, &[3, 20, 21, 49, 50]);
    world.stream(client, 60, 8);
    world.expect(server, 60, 8);
    assert_eq!((world.count(Kind::Data), world.count(Kind::Probe)), (65, 0));
    assert_eq!(world.engine(client.0).counts().retransmits, 5);
}

#[rstest]
fn a_lost_last_packet_is_sent_again_after_a_time_that_follows_the_round_trip(
    #[values(50 * MICRO, 2 * MILLI, 20 * MILLI)] latency: u64,
) {
    let (mut world, client, server) = World::pair();
    world.latency = latency;
    for _ in 0..40 {
        world.send_zcopy(client, b"measured").unwrap();
        world.run(3 * latency);
    }
    lose_data(&mut world, &[0]);
    let start = world.now;
    world.send(client, b"lost").unwrap();
    world.until(|world| world.log(server).messages.len() == 41);
    assert!((5 * latency..8 * latency).contains(&(world.now - start)), "{}", world.now - start);
}

#[test]
fn a_lost_retransmission_and_lost_acknowledgements_are_survived() {
    let (mut world, client, server) = World::pair();
    let (mut data, mut acks) = (0.., 0..);
    world.drops = Box::new(move |datagram| {
        datagram.is(Kind::Data) && [0, 10, 11].contains(&data.next().unwrap())
            || datagram.is(Kind::Ack) && acks.next().unwrap() % 2 == 1
    });
    world.stream(client, 10, 8);
    world.expect(server, 10, 8);
    assert_eq!(world.engine(client.0).counts().retransmits, 3);
}

#[test]
fn lost_credit_is_asked_for() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].reading = false;
    world.stream(client, WINDOW - 8, 8);
    while world.send(client, &message(0, 4000)).is_some() || !world.nodes[0].lent.is_empty() {
        world.run(MILLI);
    }
    world.drops = Box::new(|datagram| datagram.is(Kind::Ack));
    world.nodes[server.0].reading = true;
    world.engine(server.0);
    world.run(MILLI);
    assert!(world.log(client).blocked);
    world.drops = Box::new(|_| false);
    world.run(10 * MILLI);
    assert!(!world.log(client).blocked);
}

#[test]
fn old_data_and_acknowledgements_that_come_again_after_a_link_flap_are_dropped() {
    let (mut world, client, server) = World::pair();
    world.stream(client, 100, 8);
    world.run(MILLI);
    let (old_data, old_ack) = (first(&world, Kind::Data), first(&world, Kind::Ack));

    world.drops = Box::new(|_| true);
    let pending = world.send_zcopy(client, &message(100, 8)).unwrap();
    world.run(TIMEOUT / 2);
    [old_data, old_ack].into_iter().for_each(|old| world.inject(old, 0));
    world.run(MILLI);
    assert!(!world.nodes[client.0].results.contains_key(&pending));
    assert_eq!((world.engine(client.0).counts().stale, world.engine(server.0).counts().duplicates), (1, 1));

    world.drops = Box::new(|_| false);
    world.expect(server, 101, 8);
}

#[test]
fn a_packet_of_an_earlier_connection_in_the_same_slot_is_dropped() {
    let (mut world, client, server) = World::pair();
    world.send(client, b"old").unwrap();
    world.engine(client.0).close(client.1);
    world.run(MILLI);
    world.connect(client.0, server.0, b"");
    world.run(MILLI);
    let successor = (server.0, world.nodes[server.0].accepted[1].0);
    assert_eq!(successor.1.index(), server.1.index());

    [Kind::Data, Kind::Close].into_iter().for_each(|kind| world.inject(first(&world, kind), 0));
    world.run(MILLI);
    assert!(world.log(successor).messages.is_empty() && world.log(successor).ended.is_none());
    assert_eq!(world.engine(server.0).counts().stale, 2);
}

#[test]
fn packets_from_another_sender_or_outside_the_window_change_nothing() {
    let (mut world, client, server) = World::pair();
    lose_data(&mut world, &[0]);
    let pending = world.send_zcopy(client, &message(0, 8)).unwrap();
    world.run(MICRO);
    let data = first(&world, Kind::Data);
    world.inject(Datagram { from: 7, ..data.clone() }, 0);
    world.inject(altered(&data, |header| header.seq.set((FIRST + WINDOW) as u32)), 0);
    world.run(MICRO);
    assert_eq!(world.engine(server.0).counts().invalid, 2);

    let ack = first(&world, Kind::Ack);
    world.inject(altered(&ack, |header| header.ack.set(FIRST as u32 + 2)), 0);
    world.run(MICRO);
    assert!(world.log(server).messages.is_empty() && !world.nodes[client.0].results.contains_key(&pending));
    world.expect(server, 1, 8);
}

#[test]
fn a_message_without_end_fails_its_connection() {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|_| true);
    world.send(client, &message(0, 4000)).unwrap();
    world.run(MICRO);
    let start = first(&world, Kind::Data);
    (0..5).for_each(|at| world.inject(altered(&start, |header| header.seq.set(FIRST as u32 + at)), 0));
    assert_eq!(world.ended(server).1.unwrap().status(), Status::Io);
}

#[test]
fn no_header_from_a_peer_that_knows_the_epoch_causes_a_panic_or_loses_a_completion() {
    for seed in 0..150 {
        let (mut world, client, server) = World::pair();
        let mut random = fastrand::Rng::with_seed(seed);
        for _ in 0..60 {
            for side in [client, server] {
                if world.log(side).ended.is_none() {
                    world.send_zcopy(side, &message(seed, random.usize(..3000)));
                }
            }
            world.run(random.u64(1..30) * MICRO);
            let trace = world.trace.as_ref().unwrap();
            let mut damaged = altered(&trace[trace.len() - random.usize(1..=trace.len().min(8))], |header| {
                (header.kind, header.flags) = (random.u8(1..=5), random.u8(..));
                header.seq.set(header.seq.get().wrapping_add_signed(random.i32(-20..20) << random.u32(..6)));
                header.ack.set(header.ack.get().wrapping_add_signed(random.i32(-9..9)));
                header.credit.set(random.u16(..));
            });
            damaged.bytes.truncate(HEADER_LEN);
            damaged.bytes.extend(&random.u128(..).as_bytes()[..random.usize(..3) * 6]);
            world.inject(damaged, 0);
        }
        world.nodes[server.0].alive = false;
        world.engine(client.0).close(client.1);
        world.ended(client);
        assert!(world.nodes[client.0].lent.is_empty());
    }
}
