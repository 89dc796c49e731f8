//! How a connection starts.

use rstest::rstest;
use ucs::Status;

use super::fabric::Datagram;
use super::world::*;
use crate::ib::ud::wire::Kind;

fn two_nodes() -> World {
    let mut world = World::new(1);
    world.trace = Some(Vec::new());
    world.add();
    world.add();
    world
}

#[rstest]
fn whichever_step_is_lost_the_peer_accepts_once(
    #[values(Kind::Hello, Kind::Welcome, Kind::Probe)] lost: Kind,
) {
    let mut world = two_nodes();
    let mut losses = 0..3;
    world.drops = Box::new(move |datagram| datagram.is(lost) && losses.next().is_some());
    world.duplication = 1.0;
    let client = world.connect(0, 1, b"hello");
    assert_eq!(world.send(client, b"too soon"), None);
    world.run(TIMEOUT / 8);
    assert!(!world.log(client).blocked);
    assert!(matches!(&world.nodes[1].accepted[..], [(_, greeting)] if greeting == b"hello"));
}

#[test]
fn a_hello_without_the_secret_gets_no_answer_and_the_error_names_both_ends() {
    let mut world = two_nodes();
    let mut address = world.nodes[1].address.clone();
    address.secret[15] ^= 1;
    let client = world.connect_to(0, address, b"");
    let (time, error) = world.ended(client);
    let error = error.unwrap();
    assert_eq!((time, error.status()), (TIMEOUT, Status::Unreachable));
    assert!(
        error.to_string().starts_with("virtual0:1 to node1 (LID 0, queue pair 0x1): no answer"),
        "{error}"
    );
    assert!(world.nodes[1].engine.is_empty());
    assert!(world.trace.unwrap().iter().all(|datagram| datagram.from == 0));
}

#[test]
fn a_process_that_is_stopped_just_after_its_hello_connects_when_it_resumes() {
    let mut world = two_nodes();
    let client = world.connect(0, 1, b"");
    world.run(MICRO);
    world.stop(0);
    world.run(2 * TIMEOUT);
    world.resume(0);
    world.stream(client, 3, 8);
    world.until(|world| !world.nodes[1].accepted.is_empty());
    world.expect((1, world.nodes[1].accepted[0].0), 3, 8);
}

#[test]
fn a_hello_that_claims_another_sender_gets_no_answer() {
    let mut world = two_nodes();
    world.drops = Box::new(|_| true);
    world.connect(0, 1, b"");
    world.run(MICRO);
    let hello = world.trace.as_ref().unwrap()[0].clone();
    world.inject(Datagram { from: 5, ..hello }, 0);
    world.run(MILLI);
    assert!(world.nodes[1].engine.is_empty() && world.count(Kind::Welcome) == 0);
}

#[test]
fn an_old_hello_that_turns_up_after_its_connection_makes_no_other() {
    let mut world = two_nodes();
    let client = world.connect(0, 1, b"");
    world.run(MILLI);
    world.engine(0).close(client.1);
    world.run(MILLI);
    world.inject(world.trace.as_ref().unwrap()[0].clone(), 0);
    world.run(TIMEOUT + MILLI);
    assert_eq!(world.nodes[1].accepted.len(), 1);
    assert!(world.nodes[1].engine.is_empty());
}
