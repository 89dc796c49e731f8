//! Telling a dead peer from a quiet, a busy or a stopped one.

use rstest::rstest;
use ucs::Status;

use super::world::*;
use crate::ib::ud::wire::Kind;

#[rstest]
fn a_dead_peer_is_reported_within_the_timeout(
    #[values(false, true)] sending: bool,
    #[values(0, TIMEOUT / 5, TIMEOUT)] idle: u64,
) {
    let (mut world, client, server) = World::pair();
    world.run(idle);
    world.nodes[server.0].alive = false;
    let death = world.now;
    let token = sending.then(|| world.send_zcopy(client, &message(0, 100)).unwrap());
    let (time, error) = world.ended(client);
    assert!((death + TIMEOUT * 7 / 10..=death + TIMEOUT).contains(&time));
    assert_eq!(error.unwrap().status(), Status::PeerTimeout);
    assert!(token.is_none_or(|token| world.nodes[client.0].results[&token] == Err(Status::PeerTimeout)));
}

#[test]
fn a_link_that_drops_everything_in_one_direction_ends_both_sides() {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|datagram| datagram.from == 0);
    assert!(world.ended(server).0 <= TIMEOUT + MILLI);
    assert!(world.ended(client).0 <= 2 * TIMEOUT + MILLI);
}

#[test]
fn an_idle_connection_lives_on_a_few_packets_for_each_timeout() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].reading = false;
    world.run(100 * TIMEOUT);
    assert!(world.log(client).ended.is_none());
    assert!((300..=800).contains(&world.count(Kind::Probe)));
}

#[rstest]
fn a_stop_shorter_than_the_timeout_or_of_both_sides_is_survived(#[values(false, true)] both: bool) {
    let (mut world, client, server) = World::pair();
    world.stream(client, 5, 8);
    (world.nodes[client.0].alive, world.nodes[server.0].alive) = (!both, false);
    world.run(if both { 10 * TIMEOUT } else { TIMEOUT * 7 / 10 });
    for node in [0, 1] {
        world.nodes[node].alive = true;
        world.engine(node);
    }
    world.expect(server, 5, 8);
    world.run(2 * TIMEOUT);
    assert!(world.log(client).ended.is_none() && world.log(server).ended.is_none());
}

#[test]
fn an_old_connection_never_reaches_a_restarted_peer_and_a_new_one_does() {
    let (mut world, old, server) = World::pair();
    world.restart(server.0);
    let new = world.connect(old.0, server.0, b"new");
    world.run(MILLI);
    world.send(old, b"for the old process").unwrap();
    world.stream(new, 3, 8);
    assert_eq!(world.ended(old).1.unwrap().status(), Status::PeerTimeout);
    world.expect((server.0, world.nodes[server.0].accepted[0].0), 3, 8);
    assert!(world.nodes[server.0].accepted.len() == 1 && world.log(new).ended.is_none());
}
