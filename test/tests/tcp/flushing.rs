//! What a completed flush covers is with the peer's kernel.

use std::time::Duration;
use std::{fs, thread};

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::{Child, Node, host, pattern, wait};
use ucs::Status;
use uct::{Arm, Ep, EpId, Iface, Post};

use crate::rig::{FILLER, TcpNode, open, open_on, open_with};

fn flush(node: &mut Node, ep: EpId) -> Post {
    node.try_post(ep, |ep, token| ep.flush(token)).unwrap().0
}

/// The result of the latest post, which is a flush.
fn flushed(node: &Node) -> Option<Result<u64, Status>> {
    node.results.get(&node.last_token).copied()
}

fn linked([here, there]: &[Namespace; 2], timeout: Duration) -> (Node, EpId, Node, EpId) {
    let open = || open_on("veth0", timeout, &[]).unwrap();
    let (mut client, mut server) = (here.run(open), there.run(open));
    let address = server.iface.address();
    let (ep, back) = (here.run(|| client.establish(&address)), server.accept());
    (client, ep, server, back)
}

/// The sender's socket takes more than the receiver's has room for.
#[test]
fn what_was_flushed_arrives_though_its_sender_then_runs_no_exit_hook() {
    const COUNT: usize = 12;
    let mut server = open_with(&[("TCP_RCVBUF", "32k")]);
    let mut client = Child::spawn(server.iface.address(), |address, parent| {
        let mut client = open();
        let ep = client.establish(&address);
        parent.recv::<()>();
        (0..COUNT).for_each(|seed| _ = client.send_bytes(ep, &pattern::bytes(seed as u64, FILLER)));
        assert_eq!(flush(&mut client, ep), Post::InFlight);
        wait::keep(Duration::from_millis(100), || _ = client.round());
        assert_eq!(flushed(&client), None);
        parent.send(&());
        client.until("the flush", |client| flushed(client).is_some());
        assert_eq!(flushed(&client), Some(Ok(0)));
        host::exit_now(0);
    });
    let back = server.accept();
    client.send(&());
    client.recv::<()>();
    wait::until("the exit", || {
        if server.ended.is_empty() {
            let _ = server.send_bytes(back, b"never read");
        }
        server.round();
        client.is_finished()
    });
    server.drain(COUNT);
}

#[rstest]
fn a_flush_waits_for_a_lost_segment(#[values(true, false)] comes_back: bool) {
    let namespaces = Namespace::linked();
    let timeout = if comes_back { wait::DEADLINE } else { Duration::ZERO };
    let (mut client, ep, mut server, _) = linked(&namespaces, timeout);
    namespaces[1].drop_every_packet();
    assert_eq!((client.send_bytes(ep, b"lost"), flush(&mut client, ep)), (Post::Done, Post::InFlight));
    wait::keep(Duration::from_millis(50), || _ = client.round());
    assert_eq!(flushed(&client), None);
    if comes_back {
        namespaces[1].deliver_again();
    }
    // No event tells of the acknowledgement, so a sleeper relies on the deadline.
    while flushed(&client).is_none() {
        if client.iface.arm().unwrap() == Arm::Armed {
            thread::sleep(client.iface.deadline().unwrap().saturating_duration_since(client.iface.now()));
        }
        client.round();
    }
    assert_eq!(flushed(&client), Some(if comes_back { Ok(0) } else { Err(Status::PeerTimeout) }));
    if comes_back {
        assert_eq!(server.receive(1), [b"lost"]);
    }
}

#[test]
fn a_flush_on_this_host_needs_no_round_trip() {
    let (mut client, mut server) = (open(), open());
    let (ep, back) = (client.establish(&server.iface.address()), server.accept());
    for _ in 0..50 {
        assert_eq!((client.send_bytes(ep, b"ask"), flush(&mut client, ep)), (Post::Done, Post::Done));
        server.receive(1);
        assert_eq!(server.send_bytes(back, b"answer"), Post::Done);
        client.receive(1);
    }
}

/// In a conversation, the kernel holds an acknowledgement back for 40 ms in the hope of an answer.
#[test]
fn a_flush_to_a_peer_that_polls_does_not_wait_for_a_delayed_acknowledgement() {
    const TURNS: u64 = 100;
    let namespaces = Namespace::linked();
    let (mut client, ep, mut server, back) = linked(&namespaces, wait::DEADLINE);
    for _ in 0..TURNS {
        assert_eq!(client.send_bytes(ep, b""), Post::Done);
        if flush(&mut client, ep) == Post::InFlight {
            client.until("the flush", |client| {
                server.round();
                flushed(client) == Some(Ok(0))
            });
        }
        assert_eq!(server.receive(1), [b""]);
        assert_eq!(server.send_bytes(back, b"answer"), Post::Done);
        client.receive(1);
    }
    let totals = namespaces[1].run(|| fs::read_to_string("/proc/thread-self/net/netstat").unwrap());
    let [names, values] = [0, 1].map(|line| totals.lines().nth(line).unwrap().split(' '));
    let delayed: u64 = names.zip(values).find(|&(name, _)| name == "DelayedACKs").unwrap().1.parse().unwrap();
    assert!(delayed < TURNS / 2, "{delayed}");
}
