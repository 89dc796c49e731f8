//! Whole workers that are suspended, held at a breakpoint, or that exit as soon as their sends are complete.

use std::time::{Duration, Instant};
use std::{process, thread};

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::{Channel, Child, host, wait};
use ucp::{Status, Transport};

use super::{IMPATIENT, SLACK, TIMEOUT};
use crate::drive::spawn_echo;
use crate::on_each_transport;
use crate::rig::{Buffer, Node};

/// Two processes that talk without a pause, and watch each other, are stopped together and resumed one by one.
#[apply(on_each_transport)]
fn a_job_that_is_suspended_for_longer_than_the_timeout_goes_on(transport: Transport) {
    let mut children = [true, false].map(|leads| {
        Child::spawn((transport, leads), |(transport, leads), parent| {
            let mut node = Node::on(transport, IMPATIENT);
            let endpoint = node.meet(parent);
            node.engine.watch_peer(endpoint);
            if leads {
                node.converse(endpoint);
                parent.send(&());
                while parent.try_recv::<()>().is_none() {
                    node.send(endpoint, 1, 8);
                    node.expect(1, 8);
                }
                node.converse(endpoint);
                assert!(node.failures.is_empty(), "{:?}", node.failures);
            } else {
                node.echo(parent);
            }
        })
    });
    let addresses = children.each_mut().map(|child| child.recv::<Vec<u8>>());
    children.iter_mut().rev().zip(&addresses).for_each(|(child, address)| child.send(address));
    let [mut leader, follower] = children;
    leader.recv::<()>();
    follower.stop();
    leader.stop();
    thread::sleep(TIMEOUT * 3 / 2);
    leader.resume();
    thread::sleep(TIMEOUT / 6);
    follower.resume();
    leader.send(&());
    leader.join();
}

#[apply(on_each_transport)]
fn a_peer_at_a_breakpoint_fails_only_on_ud_and_only_if_it_is_watched_or_waited_for(transport: Transport) {
    let mut node = Node::on(transport, IMPATIENT);
    let mut children = [(); 3].map(|()| spawn_echo(transport, IMPATIENT));
    let [idle, watched, awaited] = children.each_mut().map(|child| node.meet(child));
    node.engine.watch_peer(watched);
    for endpoint in [idle, watched, awaited] {
        node.converse(endpoint);
    }
    // The last acknowledgements arrive.
    wait::keep(TIMEOUT / 3, || _ = node.turn());
    let mut room = Buffer::room(8);
    let receive = node.engine.stream_receive(awaited, room.sink(), 1, 0).unwrap();
    children.iter().for_each(Child::stop);
    wait::keep(TIMEOUT * 3 / 2, || _ = node.turn());
    let mut living = vec![idle];
    if transport == Transport::Ud {
        node.until("both failures", |node| node.failures.len() == 2);
        assert!(
            node.failures
                .drain(..)
                .all(|(failed, error)| failed != idle && error.status() == Status::PeerTimeout)
        );
        assert_eq!(node.wait(receive).result, Err(Status::PeerTimeout));
    } else {
        living.extend([watched, awaited]);
    }
    children.iter().for_each(Child::resume);
    living.into_iter().for_each(|endpoint| node.converse(endpoint));
    assert!(node.failures.is_empty(), "{:?}", node.failures);
}

const EXIT: u8 = 0;
const DESTROY: u8 = 1;
const FLUSH_AND_VANISH: u8 = 2;

/// The receiver makes no progress until the sender has gone, and first sends it a message that cannot arrive.
#[rstest]
fn completed_sends_outlive_their_process(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
    #[values(EXIT, DESTROY, FLUSH_AND_VANISH)] how: u8,
) {
    const COUNT: u64 = 50;
    fn sender((transport, how): (Transport, u8), parent: &mut Channel) {
        let mut node = Node::on(transport, &[("UD_DROP_RATE", "0.2")]);
        let endpoint = node.meet(parent);
        node.send(endpoint, COUNT, 8);
        node.expect(COUNT, 8);
        node.hear::<()>(parent);
        (0..COUNT).for_each(|seed| node.send(endpoint, seed, 1000));
        match how {
            EXIT => process::exit(0),
            DESTROY => drop(node),
            _ => {
                let flush = node.engine.flush(endpoint, 0);
                node.finish(flush);
            }
        }
        host::exit_now(0);
    }
    let (mut node, mut child) = (Node::on(transport, IMPATIENT), Child::spawn((transport, how), sender));
    let endpoint = node.meet(&mut child);
    node.expect(COUNT, 8);
    node.send(endpoint, COUNT, 8);
    child.send(&());
    child.join();
    let mut out = Buffer::pattern(1, 8);
    let _ = node.engine.tag_send(endpoint, 1, out.source(), 0);
    (0..COUNT).for_each(|seed| node.expect(seed, 1000));
}

/// A peer that has exited said so, and is not waited for even though the timeout is out of reach.
#[rstest]
fn a_peer_that_has_gone_does_not_hold_up_an_exit(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
    #[values(false, true)] killed: bool,
) {
    let mut children = [true, false].map(|stays| {
        Child::spawn((transport, killed, stays), |(transport, killed, stays), parent| {
            let mut node = Node::on(transport, &[("PEER_TIMEOUT", if killed { "3s" } else { "1000s" })]);
            let endpoint = node.meet(parent);
            node.send(endpoint, 1, 8);
            node.expect(1, 8);
            parent.send(&());
            parent.recv::<()>();
            let mut out = Buffer::pattern(1, 8);
            if stays {
                let _ = node.engine.tag_send(endpoint, 1, out.source(), 0);
            }
            process::exit(0);
        })
    });
    let addresses = children.each_mut().map(|child| child.recv::<Vec<u8>>());
    children.iter_mut().rev().zip(&addresses).for_each(|(child, address)| child.send(address));
    children.iter_mut().for_each(|child| child.recv::<()>());
    let [mut last, mut first] = children;
    if killed {
        first.kill();
    } else {
        first.send(&());
        first.join();
    }
    let start = Instant::now();
    last.send(&());
    last.join();
    assert!(start.elapsed() < TIMEOUT + SLACK);
}

#[rstest]
fn a_killed_peer_is_noticed_though_a_child_that_it_forked_lives_on(
    #[values(Transport::Rc, Transport::Ud)] transport: Transport,
) {
    let mut node = Node::on(transport, IMPATIENT);
    let mut child = Child::spawn(transport, |transport, parent| {
        let mut node = Node::on(transport, &[]);
        let endpoint = node.meet(parent);
        node.send(endpoint, 1, 8);
        node.expect(1, 8);
        // SAFETY: the forked child only waits until the test closes its channel, and exits.
        unsafe {
            if libc::fork() == 0 {
                let mut input = libc::pollfd { fd: 0, events: libc::POLLRDHUP, revents: 0 };
                libc::poll(&mut input, 1, 2 * wait::DEADLINE.as_millis() as i32);
                libc::_exit(0);
            }
        }
        parent.send(&());
        thread::sleep(Duration::MAX);
    });
    let endpoint = node.meet(&mut child);
    node.engine.watch_peer(endpoint);
    node.expect(1, 8);
    node.send(endpoint, 1, 8);
    node.hear::<()>(&mut child);
    child.kill();
    node.until("the failure", |node| node.engine.endpoint_error(endpoint).is_some());
}
