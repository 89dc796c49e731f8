//! Telling a dead peer from a quiet, a busy or a stopped one.

use rstest::rstest;
use ucs::Status;

use super::world::*;
use crate::ib::ud::wire::Kind;

#[rstest]
fn a_dead_peer_that_owes_an_acknowledgement_ends_its_connection_within_the_timeout(
    #[values(0, TIMEOUT / 5, TIMEOUT)] idle: u64,
) {
    let (mut world, client, server) = World::pair();
    world.run(idle);
    world.nodes[server.0].alive = false;
    let (death, token) = (world.now, world.send_zcopy(client, &message(0, 100)).unwrap());
    let (time, error) = world.ended(client);
    assert!((death + TIMEOUT * 7 / 10..=death + TIMEOUT).contains(&time));
    assert_eq!(error.unwrap().status(), Status::PeerTimeout);
    assert_eq!(world.nodes[client.0].results[&token], Err(Status::PeerTimeout));
}

#[rstest]
fn a_silent_peer_that_owes_nothing_is_reported_again_and_again_at_little_cost_and_can_come_back(
    #[values(0, TIMEOUT / 5, TIMEOUT)] idle: u64,
) {
    let (mut world, client, server) = World::pair();
    world.stream(client, 1, 8);
    world.run(MILLI + idle);
    world.stop(server.0);
    let stop = world.now;
    world.run(2 * TIMEOUT);
    world.trace = Some(Vec::new());
    world.run(100 * TIMEOUT);
    let silences = world.log(client).silences.clone();
    assert!((stop + TIMEOUT * 7 / 10..=stop + TIMEOUT).contains(&silences[0]));
    assert!(
        silences.iter().zip(silences[1..].iter().chain([&world.now])).all(|(one, next)| next - one < TIMEOUT)
    );
    assert!(world.count(Kind::Probe) < 250, "{}", world.count(Kind::Probe));

    world.resume(server.0);
    world.stream(server, 3, 8);
    world.expect(client, 3, 8);
    world.run(2 * TIMEOUT);
    assert!(world.log(client).silences == silences && world.log(server).silences.is_empty());
}

#[test]
fn a_silence_that_ends_before_the_owner_reads_is_not_reported() {
    let (mut world, client, server) = World::pair();
    world.nodes[client.0].reading = false;
    world.stop(server.0);
    world.run(20 * TIMEOUT);
    assert_eq!(world.engine(client.0).notices(), 1);
    world.resume(server.0);
    world.run(MILLI);
    world.nodes[client.0].reading = true;
    world.run(TIMEOUT);
    assert!(world.log(client).silences.is_empty());
}

#[rstest]
fn a_send_to_a_peer_that_has_long_been_silent_gets_the_whole_timeout(#[values(false, true)] returns: bool) {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|_| true);
    world.run(5 * TIMEOUT);
    let sent = world.now;
    world.stream(client, 1, 8);
    world.run(TIMEOUT * 8 / 10);
    if returns {
        world.drops = Box::new(|_| false);
        world.expect(server, 1, 8);
    } else {
        assert_eq!(world.ended(client).0, sent + TIMEOUT);
    }
}

#[test]
fn a_link_that_drops_everything_in_one_direction_is_noticed_by_the_side_that_hears_nothing() {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|datagram| datagram.from == 0);
    world.until(|world| !world.log(server).silences.is_empty());
    assert!(world.now <= TIMEOUT + MILLI);
    world.send_zcopy(server, b"heard, but never acknowledged").unwrap();
    assert!(world.ended(server).0 <= 2 * TIMEOUT + MILLI);
    assert!(world.log(client).ended.is_none());
}

#[test]
fn connections_that_start_together_do_not_probe_together() {
    let mut world = World::new(1);
    let (from, to) = (world.add(), world.add());
    (0..100).for_each(|_| _ = world.connect(from, to, b""));
    world.run(MILLI);
    for alive in [true, false] {
        world.nodes[to].alive = alive;
        let mut most = 0;
        for _ in 0..TIMEOUT / MILLI {
            world.trace = Some(Vec::new());
            world.run(MILLI);
            most = most.max(world.trace.iter().flatten().filter(|datagram| datagram.from == from).count());
        }
        assert!((1..30).contains(&most), "{most} packets in one millisecond");
    }
}

#[rstest]
fn a_packet_that_is_too_long_for_the_path_ends_its_connection_though_probes_are_answered(
    #[values(false, true)] followed: bool,
) {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|datagram| datagram.bytes.len() > 500);
    world.stream(client, 3, 8);
    let token = world.send_zcopy(client, &message(0, 900)).unwrap();
    world.stream(client, if followed { 20 } else { 0 }, 8);
    let (time, error) = world.ended(client);
    assert!((TIMEOUT..TIMEOUT * 9 / 8).contains(&time));
    assert!(error.unwrap().to_string().contains("lower UCX_IB_PATH_MTU"));
    assert!(world.nodes[client.0].results[&token].is_err() && world.count(Kind::Data) < 100);
    assert_eq!(world.ended(server).1.unwrap().status(), Status::ConnectionReset);
    world.expect(server, 3, 8);
}

#[test]
fn an_idle_connection_lives_on_a_few_packets_for_each_timeout() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].reading = false;
    world.run(100 * TIMEOUT);
    assert!(world.log(client).ended.is_none());
    assert!((300..=800).contains(&world.count(Kind::Probe)));
}

#[test]
fn a_stop_shorter_than_the_timeout_is_survived() {
    let (mut world, client, server) = World::pair();
    world.stream(client, 5, 8);
    world.stop(server.0);
    world.run(TIMEOUT * 7 / 10);
    world.resume(server.0);
    world.expect(server, 5, 8);
    world.run(2 * TIMEOUT);
    assert!(world.log(client).ended.is_none() && world.log(server).ended.is_none());
}

#[rstest]
fn a_job_that_is_suspended_as_a_whole_survives_though_its_processes_resume_apart(
    #[values(0, 5)] unacknowledged: u64,
    #[values(0, TIMEOUT / 6, TIMEOUT * 8 / 10)] apart: u64,
) {
    let (mut world, client, server) = World::pair();
    world.stop(server.0);
    world.stream(client, unacknowledged, 8);
    world.run(20 * MILLI);
    world.stop(client.0);
    world.run(10 * TIMEOUT);
    world.resume(client.0);
    world.run(apart);
    world.resume(server.0);
    world.run(2 * TIMEOUT);
    world.expect(server, unacknowledged, 8);
    assert!(
        [client, server]
            .iter()
            .all(|&side| world.log(side).ended.is_none() && world.log(side).silences.is_empty())
    );
}

#[test]
fn a_process_that_is_stopped_again_and_again_still_notices_a_death() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].alive = false;
    world.stream(client, 1, 8);
    for _ in 0..10 {
        world.run(TIMEOUT / 8);
        world.stop(client.0);
        world.run(TIMEOUT);
        world.resume(client.0);
    }
    assert!(world.log(client).ended.is_some());
}

#[test]
fn an_old_connection_never_reaches_a_restarted_peer_and_a_new_one_does() {
    let (mut world, old, server) = World::pair();
    world.restart(server.0);
    let new = world.connect(old.0, server.0, b"new");
    world.run(MILLI);
    world.send(old, b"for the old process").unwrap();
    world.stream(new, 3, 8);
    assert_eq!(world.ended(old).1.unwrap().status(), Status::ConnectionReset);
    world.expect((server.0, world.nodes[server.0].accepted[0].0), 3, 8);
    assert!(world.nodes[server.0].accepted.len() == 1 && world.log(new).ended.is_none());
}
