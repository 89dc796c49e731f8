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
fn a_closing_interface_gives_a_dead_peer_two_seconds(#[values(false, true)] closed_before: bool) {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].alive = false;
    world.send(client, b"never acknowledged").unwrap();
    if closed_before {
        world.engine(client.0).close(client.1);
    }
    world.run(100 * MILLI);
    let start = world.now;
    world.engine(client.0).close_all();
    assert_eq!(world.ended(client).0, start + FAREWELL);
    assert!(world.now < TIMEOUT && world.engine(client.0).is_empty());
}

#[test]
fn a_closing_interface_delivers_to_a_peer_that_was_long_silent_and_then_is_slow() {
    let (mut world, client, server) = World::pair();
    world.nodes[server.0].alive = false;
    world.run(TIMEOUT * 7 / 10);
    world.stream(client, 10, 2000);
    world.engine(client.0).close_all();
    world.run(FAREWELL * 9 / 10);
    world.nodes[server.0].alive = true;
    world.expect(server, 10, 2000);
    assert!(world.ended(client).1.is_none());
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
