//! How a connection ends.

use rstest::rstest;
use ucs::{Error, Status};

use super::world::*;
use crate::ib::ud::protocol::liveness::FAREWELL;
use crate::ib::ud::wire::Kind;

#[rstest]
fn a_close_loses_no_message_whatever_is_lost(
    #[values(Kind::Data, Kind::Ack, Kind::Close, Kind::Closed)] lost: Kind,
) {
    let (mut world, client, server) = World::pair();
    let mut losses = 0..3;
    world.drops = Box::new(move |datagram| datagram.is(lost) && losses.next().is_some());
    world.nodes[server.0].reading = false;
    world.stream(client, 10, 2000);
    world.engine(client.0).close(client.1);
    let (time, error) = world.ended(client);
    assert!(time < TIMEOUT / 10 && error.is_none());

    world.nodes[server.0].reading = true;
    world.engine(server.0);
    assert_eq!(world.ended(server).1.unwrap().status(), Status::ConnectionReset);
    world.expect(server, 10, 2000);
    assert!(
        world.nodes.iter_mut().all(|node| node.engine.is_empty() && node.engine.device().buffers_out() == 0)
    );
}

#[test]
fn two_ends_that_close_with_data_on_its_way_both_end_promptly() {
    let (mut world, client, server) = World::pair();
    for side in [client, server] {
        world.send_zcopy(side, &message(0, 4000)).unwrap();
        world.engine(side.0).close(side.1);
    }
    for side in [client, server] {
        assert!(matches!(world.ended(side), (time, None) if time < 2 * MILLI));
        assert!(world.log(side).messages.is_empty());
    }
}

#[test]
fn a_close_towards_a_dead_peer_cancels_its_posts_at_the_timeout() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].alive = false;
    let token = world.send_zcopy(client, &message(0, 100)).unwrap();
    world.engine(client.0).close(client.1);
    assert!(matches!(world.ended(client), (time, None) if time <= TIMEOUT + MILLI));
    assert_eq!(world.nodes[client.0].results[&token], Err(Status::Canceled));
}

#[rstest]
fn a_closing_interface_or_an_exit_delivers_through_an_outage_shorter_than_the_timeout(
    #[values(false, true)] exits: bool,
) {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|_| true);
    world.nodes[server.0].reading = false;
    world.stream(client, 10, 2000);
    leave(&mut world, client.0, exits);
    world.run(TIMEOUT * 9 / 10);
    world.drops = Box::new(|_| false);
    world.until(|world| !world.nodes[client.0].engine.delays_exit());
    world.nodes[client.0].alive = false;

    world.run(5 * TIMEOUT);
    world.nodes[server.0].reading = true;
    world.engine(server.0);
    world.expect(server, 10, 2000);
    assert_eq!(world.ended(server).1.unwrap().status(), Status::ConnectionReset);
}

fn leave(world: &mut World, node: usize, exits: bool) {
    if exits { world.engine(node).exit() } else { world.engine(node).close_all() }
}

#[rstest]
fn a_closing_interface_or_an_exit_waits_out_the_timeout_only_for_a_dead_peer_that_lacks_something(
    #[values(false, true)] exits: bool,
    #[values(0, 1)] messages: u64,
) {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].alive = false;
    world.stream(client, messages, 8);
    leave(&mut world, client.0, exits);
    world.until(|world| !world.nodes[client.0].engine.delays_exit());
    assert!(if messages == 0 {
        world.now <= FAREWELL
    } else {
        (TIMEOUT..TIMEOUT + MILLI).contains(&world.now)
    });
}

#[test]
fn an_exit_leaves_the_connection_working_and_spares_the_peer_the_timeout() {
    let (mut world, client, server) = World::pair();
    world.engine(client.0).exit();
    world.run(2 * TIMEOUT);
    world.stream(client, 3, 8);
    world.expect(server, 3, 8);
    world.nodes[client.0].alive = false;
    let death = world.now;
    world.send(server, b"too late").unwrap();
    let (time, error) = world.ended(server);
    assert!(time <= death + FAREWELL && error.unwrap().to_string().ends_with("the peer has exited"));
}

#[rstest]
fn a_peer_that_missed_every_close_is_reset_when_it_next_speaks(#[values(false, true)] sends: bool) {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(|datagram| datagram.is(Kind::Close));
    world.engine(client.0).close(client.1);
    let (closed, _) = world.ended(client);
    world.stream(server, sends.into(), 8);
    let (time, error) = world.ended(server);
    assert!(time < closed + if sends { 20 * MILLI } else { TIMEOUT / 4 });
    assert_eq!(error.unwrap().status(), Status::ConnectionReset);
}

#[test]
fn a_peer_that_was_given_up_while_stopped_hears_so_as_it_resumes() {
    let (mut world, client, server) = World::pair();
    world.stop(server.0);
    world.stream(client, 3, 8);
    let (resumed, _) = world.ended(client);
    world.resume(server.0);
    world.stream(server, 1, 8);
    let (time, error) = world.ended(server);
    assert!(time < resumed + 20 * MILLI && error.unwrap().to_string().contains("gave this process up"));
    world.expect(server, 3, 8);
}

#[rstest]
fn a_flush_after_the_peers_close_succeeds_only_if_everything_had_arrived(#[values(false, true)] lost: bool) {
    let (mut world, client, server) = World::pair();
    world.drops = Box::new(move |datagram| lost && datagram.is(Kind::Data));
    world.stream(client, 3, 8);
    world.run(2 * world.latency);
    world.nodes[client.0].reading = false;
    world.engine(server.0).close(server.1);
    world.run(MILLI);
    let flush = world.flush(client);
    world.nodes[client.0].reading = true;
    world.ended(client);
    assert_eq!(flush.map(|flush| world.nodes[client.0].results[&flush]), (!lost).then_some(Ok(0)));
}

#[test]
fn a_failed_device_fails_each_post_and_then_its_connection() {
    let (mut world, client, _) = World::pair();
    let tokens = [
        world.send_zcopy(client, &message(0, 100)),
        world.send(client, b"unsent"),
        world.send(client, b"joined"),
        world.flush(client),
    ];
    world.engine(client.0).abort_all(&Error::new(Status::Io, "the device has failed"));
    assert!(world.ended(client).1.unwrap().to_string().ends_with("queue pair 0x1): the device has failed"));
    assert_eq!(tokens.map(|token| world.nodes[client.0].results[&token.unwrap()]), [Err(Status::Io); 4]);
}
