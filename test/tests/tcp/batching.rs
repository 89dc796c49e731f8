//! What traffic costs, in system calls, allocations and memory.

use std::time::Duration;

use rstest::rstest;
use rucx_test::node::await_events;
use rucx_test::wait::is_readable;
use rucx_test::{Child, Node, usage, wait};
use uct::{Arm, Ep, Event, Iface, Post, Token};

use crate::rig::{TcpNode, open, pair};

/// More rounds than any socket stays hot for.
const COOLING_ROUNDS: usize = 40_000;

#[rstest]
fn a_burst_takes_two_writes_and_few_reads(#[values(8, 1024)] len: usize) {
    let (mut client, mut server, ep) = pair();
    let sent: Vec<_> = (1..=64).map(|number| vec![number; len]).collect();
    let first = client.last_token.0 + 1;
    let writes = client.counting("send_calls", |client| {
        let posts: Vec<_> = sent.iter().map(|bytes| client.send_bytes(ep, bytes)).collect();
        assert_eq!(posts, [&[Post::Done][..], &[Post::InFlight; 63]].concat());
        assert_eq!(server.receive(1).len(), 1, "the first went at once, and no other");
        client.round();
    });
    assert_eq!(writes, 2);
    assert_eq!(
        client.completed,
        (first + 1..first + 64).map(|token| (Token(token), Ok(0))).collect::<Vec<_>>()
    );
    let mut rounds_with_messages = 0;
    wait::until("the burst", || {
        let before = server.messages.len();
        assert!(server.counting("recv_calls", |node| _ = node.round()) <= 1);
        rounds_with_messages += usize::from(server.messages.len() > before);
        server.messages.len() == 63
    });
    assert!(rounds_with_messages <= 4, "{rounds_with_messages}");
    assert_eq!(server.receive(63), sent[1..]);
}

#[test]
fn waiting_for_each_send_costs_one_system_call_each() {
    let (mut client, _server, ep) = pair();
    let calls = client.counting("system_calls", |client| {
        for _ in 0..3000 {
            if client.send_bytes(ep, b"one") == Post::InFlight {
                client.until("the send", |client| client.completed.pop().is_some());
            }
        }
    });
    assert!((3000..3050).contains(&calls), "{calls}");
}

#[test]
fn a_busy_socket_is_read_with_no_epoll_call_and_an_idle_round_makes_no_call() {
    let (mut client, mut server, ep) = pair();
    (0..COOLING_ROUNDS).for_each(|_| _ = server.round());
    let mut ping = |server: &mut Node| {
        assert_eq!(client.send_bytes(ep, b"ping"), Post::Done);
        client.round();
        assert_eq!(server.receive(1), [b"ping"]);
    };
    (0..10).for_each(|_| ping(&mut server));
    // The background thread's alert for the first of those may come late, and costs one call.
    assert!(server.counting("epoll_waits", |server| (0..200).for_each(|_| ping(server))) <= 1);

    (0..COOLING_ROUNDS).for_each(|_| _ = server.round());
    assert_eq!(server.counting("system_calls", |server| (0..1000).for_each(|_| _ = server.round())), 0);
    ping(&mut server);
}

#[test]
fn many_busy_connections_are_all_served() {
    let (mut client, mut server) = (open(), open());
    let eps: Vec<_> = (0..100).map(|_| client.establish(&server.iface.address())).collect();
    for _ in 0..20 {
        for (number, &ep) in (0..).zip(&eps) {
            let _ = (client.send_untracked(ep, &[number, 0]), client.send_untracked(ep, &[number, 1]));
        }
        client.round();
        let mut received = server.receive(200);
        received.sort_by_key(|message| message[0]);
        assert!(
            received.iter().eq((0..100)
                .flat_map(|number| [vec![number, 0], vec![number, 1]])
                .collect::<Vec<_>>()
                .iter())
        );
    }
}

#[rstest]
#[case::arms(|mut peer: Node, _| { let _ = peer.iface.arm(); Some(peer) })]
#[case::closes(|mut peer: Node, ep| { peer.close(ep); Some(peer) })]
#[case::drops(|_, _| None)]
fn held_sends_with_no_token_get_out_when_the_owner(#[case] stop: fn(Node, uct::EpId) -> Option<Node>) {
    let (mut client, mut server, ep) = pair();
    assert_eq!(
        [b"a", b"b", b"c"].map(|bytes| client.send_untracked(ep, bytes)),
        [Post::Done, Post::InFlight, Post::InFlight]
    );
    let _client = stop(client, ep);
    assert_eq!(server.receive(3), [b"a", b"b", b"c"]);
}

#[test]
fn a_send_that_is_held_after_arming_wakes_the_sleeper() {
    let (mut client, mut server, ep) = pair();
    client.until("quiet", |client| client.iface.arm().unwrap() == Arm::Armed);
    assert_eq!(client.send_bytes(ep, b"first"), Post::Done);
    assert!(!is_readable(client.iface.fd().unwrap(), Duration::ZERO));
    assert_eq!(client.send_bytes(ep, b"second"), Post::InFlight);
    assert!(is_readable(client.iface.fd().unwrap(), Duration::ZERO));
    client.round();
    assert_eq!((server.receive(2).len(), &client.completed[..]), (2, &[(client.last_token, Ok(0))][..]));
}

#[test]
fn small_sends_and_receives_allocate_nothing() {
    let (mut client, mut server, ep) = pair();
    let mut burst = || {
        (0..64).for_each(|_| _ = client.iface.ep(ep).send(8, Token(1), |_| 8).unwrap());
        let mut received = 0;
        wait::until("the burst", || {
            while client.iface.poll().is_some() {}
            while let Some(event) = server.iface.poll() {
                received += usize::from(matches!(event, Event::Message { .. }));
            }
            received == 64
        });
    };
    (0..10).for_each(|_| burst());
    assert_eq!(usage::allocations(|| (0..100).for_each(|_| burst())), 0);
}

#[test]
fn an_endpoint_with_no_traffic_costs_under_400_bytes_and_closing_frees_its_socket() {
    Child::spawn((), |(), _| {
        const PAIRS: usize = 250;
        // SAFETY: it takes no arguments.
        let heap = || unsafe { libc::mallinfo2() }.uordblks;
        let (Node { iface: mut client, .. }, mut server, _) = pair();
        let (address, descriptors, before) = (server.iface.address(), usage::descriptors(), heap());
        let connect = |_| {
            let ep = client.connect(&address, b"hello").unwrap();
            wait::until("the connection", || {
                while client.poll().is_some() {}
                client.ep(ep).flush(Token(1)).unwrap() != Post::Full
            });
            await_events(&mut server.iface, 1, |event| matches!(event, Event::Accepted { .. }));
            ep
        };
        let eps: Vec<_> = (0..PAIRS).map(connect).collect();
        let each = (heap() - before) / (2 * PAIRS);
        assert!(each < 400, "{each}");
        eps.into_iter().for_each(|ep| client.ep(ep).close());
        wait::until("the sockets to close", || {
            while server.iface.poll().is_some() {}
            usage::descriptors() == descriptors
        });
    })
    .join();
}
