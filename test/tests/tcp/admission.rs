//! Strangers on a data port, and clients that meet the wrong listener.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::{Child, Node, host, pattern, usage, wait};
use rustix::process::Resource;
use ucs::Status;
use uct::seal::Seal;
use uct::{Iface, Post};

use crate::rig::{SECRET_LEN, SHORT_TIMEOUT, TcpNode, impatient, open, open_on, open_with, seal};

pub fn connect_and_send(at: SocketAddr, bytes: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(at).unwrap();
    stream.set_read_timeout(Some(wait::DEADLINE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

#[track_caller]
pub fn assert_dropped_unanswered(mut stream: TcpStream) {
    let outcome = stream.read(&mut [0]).map_err(|error| error.kind());
    assert!(matches!(outcome, Ok(0) | Err(ErrorKind::ConnectionReset)), "{outcome:?}");
}

fn hello(secret: &[u8], greeting: &[u8]) -> Vec<u8> {
    Seal { version: 2, ..seal(b"th") }
        .close(&[secret, &1u16.to_le_bytes(), &[0; 8], greeting].concat())
        .unwrap()
}

fn secret(peer: &Node) -> Vec<u8> {
    peer.iface.address()[Seal::HEADER_LEN..][..SECRET_LEN].to_vec()
}

/// Checks that `server` has heard of nobody, and that a real peer is served.
fn assert_undisturbed(server: &mut Node) {
    let mut client = open();
    let ep = client.establish(&server.iface.address());
    let _ = client.send_bytes(ep, b"real");
    assert_eq!(server.receive(1), [b"real"]);
    assert_eq!((server.accepted.len(), server.ended.len()), (1, 0));
}

#[rstest]
#[case::zeros(|_: &[u8]| vec![0; 4096])]
#[case::noise(|_: &[u8]| pattern::bytes(1, 4096))]
#[case::http(|_: &[u8]| b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec())]
#[case::wrong_secret(|_: &[u8]| hello(&[7; SECRET_LEN], b""))]
#[case::half_a_secret(|secret: &[u8]| hello(&secret[..8], b""))]
#[case::overlong_by_its_header(|secret: &[u8]| hello(secret, &[0; 60_000])[..Seal::HEADER_LEN].to_vec())]
#[case::damaged(|secret: &[u8]| [&hello(secret, b"a")[..Seal::HEADER_LEN + SECRET_LEN + 10], b"b"].concat())]
fn a_stranger_is_dropped_unseen(#[case] bytes: fn(&[u8]) -> Vec<u8>) {
    let mut server = open();
    assert_dropped_unanswered(connect_and_send(server.sockets()[0], &bytes(&secret(&server))));
    assert_undisturbed(&mut server);
}

#[test]
fn silence_and_an_unfinished_hello_are_dropped_in_time() {
    let mut server = open_on("lo", SHORT_TIMEOUT, &[]).unwrap();
    let strangers = [&b""[..], b"th"].map(|bytes| connect_and_send(server.sockets()[0], bytes));
    assert_undisturbed(&mut server);
    strangers.into_iter().for_each(assert_dropped_unanswered);
    assert_eq!(server.accepted.len(), 1);
}

#[test]
fn a_crowd_of_unfinished_hellos_is_bounded_and_keeps_nobody_out() {
    Child::spawn((), |(), _| {
        let mut server = open_on("lo", wait::DEADLINE * 10, &[]).unwrap();
        let before = usage::descriptors();
        let mut crowd: Vec<_> = (0..300).map(|_| connect_and_send(server.sockets()[0], b"t")).collect();
        crowd.drain(..300 - 128).for_each(assert_dropped_unanswered);
        assert!(usage::descriptors() <= before + 2 * 128 + 1);
        assert_undisturbed(&mut server);
    })
    .join();
}

#[test]
fn a_hello_that_trickles_in_is_admitted_and_an_overlong_frame_ends_it() {
    let mut server = open();
    let mut stream = connect_and_send(server.sockets()[0], b"");
    stream.set_nodelay(true).unwrap();
    for byte in hello(&secret(&server), b"slow") {
        stream.write_all(&[byte]).unwrap();
        wait::keep(Duration::from_millis(1), || _ = server.round());
    }
    stream.write_all(b"\x02\0\0\0ok\xff\xff\xff\xff").unwrap();
    let error = server.next_failure();
    assert_eq!((server.accepted.len(), server.receive(1)), (1, vec![b"ok".to_vec()]));
    assert!(error.to_string().contains("not of our protocol"), "{error}");
}

#[test]
fn out_of_descriptors_a_listener_rests_and_then_serves() {
    let mut server = Child::spawn((), |(), parent| {
        let mut server = open();
        host::limit(Resource::Nofile, 64);
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        parent.send(&server.iface.address());
        parent.recv::<()>();
        let before = usage::cpu_time();
        std::thread::sleep(Duration::from_millis(600));
        assert!(usage::cpu_time() - before < Duration::from_millis(50), "the listener spins");
        server.round();
        assert!(server.accepted.is_empty());
        drop(hoard);
        server.accept();
    });
    let mut client = open();
    client.connect(&server.recv::<Vec<u8>>(), b"").unwrap();
    server.send(&());
    server.join();
}

#[test]
fn a_client_waits_however_long_a_peer_that_is_short_of_descriptors_computes() {
    const CONNECTIONS: usize = 20;
    let mut server = Child::spawn((), |(), parent| {
        let mut server = open();
        host::limit(Resource::Nofile, 200);
        let _hoard: Vec<_> = (0..100).map(|_| File::open("/dev/null").unwrap()).collect();
        parent.send(&server.iface.address());
        // Longer than a client waits for a listener that says nothing.
        std::thread::sleep(SHORT_TIMEOUT * 11);
        parent.send(&());
        server.receive(CONNECTIONS);
    });
    let (mut client, address) = (impatient("lo"), server.recv::<Vec<u8>>());
    let mut waiting: Vec<_> = (0..CONNECTIONS).map(|_| client.connect(&address, b"").unwrap()).collect();
    let mut send = |client: &mut Node| {
        assert!(client.ended.is_empty(), "{:?}", client.ended);
        waiting.retain(|&ep| client.send_untracked(ep, b"at last") == Post::Full);
        waiting.len()
    };
    std::thread::sleep(SHORT_TIMEOUT * 5);
    client.round();
    assert!(send(&mut client) > 0, "all were welcomed at once");
    server.recv::<()>();
    client.until("the welcomes", |client| send(client) == 0);
    server.join();
}

#[test]
fn a_peer_that_stays_out_of_descriptors_says_so_and_serves_again_once_it_has_some() {
    let mut server = Child::spawn((), |(), parent| {
        let mut server = open();
        host::limit(Resource::Nofile, 200);
        let hoard = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        parent.send(&server.iface.address());
        parent.recv::<()>();
        drop(hoard);
        parent.send(&());
        server.receive(1);
    });
    let (mut client, address) = (open(), server.recv::<Vec<u8>>());
    for _ in 0..2 {
        client.connect(&address, b"").unwrap();
        let error = client.next_failure();
        assert!(error.status() == Status::Unreachable && error.to_string().contains("ulimit -n"), "{error}");
    }
    server.send(&());
    server.recv::<()>();
    let ep = client.establish(&address);
    let _ = client.send_bytes(ep, b"at last");
    client.round();
    server.join();
}

#[rstest]
#[case("nobody", "nothing listens")]
#[case("a restarted peer", "stale")]
#[case("another service", "stale")]
fn a_stale_address_is_unreachable(#[case] successor: &str, #[case] message: &str) {
    Namespace::new().run(|| {
        let settings = [("TCP_PORT_RANGE", "7000"), ("TCP_AF_PRIO", "inet")];
        let (mut client, stale) = (open(), open_with(&settings).iface.address());
        let mut restarted = (successor == "a restarted peer").then(|| open_with(&settings));
        let service = (successor == "another service").then(|| TcpListener::bind("127.0.0.1:7000"));
        client.connect(&stale, b"").unwrap();
        let _stream = service.map(|service| {
            let (mut stream, _) = service.unwrap().accept().unwrap();
            stream.write_all(b"220 at your service\r\n").unwrap();
            stream
        });
        let error = client.next_failure();
        assert_eq!(error.status(), Status::Unreachable);
        for part in ["tcp on lo", "127.0.0.1:7000", message] {
            assert!(error.to_string().contains(part), "{error}");
        }
        restarted.iter_mut().for_each(assert_undisturbed);
    });
}
