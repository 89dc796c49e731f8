//! A send that completed arrives, however its sender leaves and whatever the receiver does meanwhile.

use std::time::{Duration, Instant};
use std::{process, thread};

use rstest::rstest;
use rucx_test::{Channel, Child, host};
use ucp::Transport;
use ucp::raw::CloseMode;

use crate::rig::{Buffer, Node};

/// Sends until that stalls or `most` have completed, says how many have, and leaves in the way that `how` names.
fn sender((transport, how, (len, most)): (Transport, String, (usize, u64)), parent: &mut Channel) {
    let mut node = Node::on(transport, &[]);
    let endpoint = node.meet(parent);
    // By the end of this, both directions use one connection.
    for seed in 0..20 {
        node.send(endpoint, seed, 8);
        node.expect(seed, 8);
    }
    parent.send(&());
    node.hear::<()>(parent);
    let mut buffers = Vec::new();
    let completed = (0..most).take_while(|&seed| {
        buffers.push(Buffer::pattern(seed, len));
        let send = node.engine.tag_send(endpoint, seed, buffers[seed as usize].source(), 0).unwrap();
        let stalled = Instant::now() + Duration::from_millis(200);
        node.until("the send", |node| node.outcome(send).is_some() || Instant::now() > stalled);
        node.outcome(send).is_some_and(|completion| completion.result.is_ok())
    });
    parent.send(&(completed.count() as u64));
    if how.starts_with("close") {
        let closing = node.engine.close(endpoint, CloseMode::Flush, 0);
        node.finish(closing);
    }
    match &*how {
        "close and _exit" => host::exit_now(0),
        "exit" => process::exit(0),
        _ => drop(node),
    }
}

#[rstest]
fn a_receiver_that_computes_and_then_sends_gets_every_completed_send(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values("exit", "destroy", "close", "close and _exit")] how: &str,
    #[values((1024, 20), (1024, 500), (8000, 60))] load: (usize, u64),
) {
    let (mut node, mut child) =
        (Node::on(transport, &[]), Child::spawn((transport, how.to_owned(), load), sender));
    let endpoint = node.meet(&mut child);
    node.echo(&mut child);
    child.send(&());
    let completed: u64 = child.recv();
    assert!(completed > 0);
    // A flushing close may wait for the receiver, and no other way of leaving does.
    if how.starts_with("close") {
        thread::sleep(Duration::from_millis(300));
    } else {
        rucx_test::wait::until("the exit", || child.is_finished());
    }
    let mut word = Buffer::pattern(0, 8);
    for _ in 0..3 {
        let _ = node.engine.tag_send(endpoint, u64::MAX, word.source(), 0);
        let _ = node.engine.arm();
        thread::sleep(Duration::from_millis(10));
    }
    (0..completed).for_each(|seed| node.expect(seed, load.0));
}
