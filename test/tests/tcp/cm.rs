//! Meeting by socket address.

use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::wait::is_readable;
use rucx_test::{Child, pattern, wait};
use ucs::Status;
use uct::Arm;
use uct::cm::{Cm, CmEvent, ConnId, ListenerId, MAX_BLOB};

use crate::admission::{assert_dropped_unanswered, connect_and_send};
use crate::rig::{SHORT_TIMEOUT, seal};

const ANY_PORT: &str = "127.0.0.1:0";

fn cm() -> Cm {
    Cm::new(wait::DEADLINE).unwrap()
}

fn listening(at: &str) -> (Cm, ListenerId, SocketAddr) {
    let mut server = cm();
    let listener = server.listen(at.parse().unwrap()).unwrap();
    let address = server.local_addr(listener).unwrap();
    (server, listener, address)
}

/// Sleeps for the next event.
fn next(cm: &mut Cm) -> CmEvent {
    loop {
        assert!(cm.arm() == Arm::Busy || is_readable(cm.fd(), wait::DEADLINE), "no event came");
        if let Some(event) = cm.poll() {
            return event;
        }
    }
}

#[track_caller]
fn request(server: &mut Cm) -> (ConnId, Vec<u8>) {
    match next(server) {
        CmEvent::Request { conn, request, .. } => (conn, request),
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn reply(client: &mut Cm, expected: ConnId) -> Vec<u8> {
    match next(client) {
        CmEvent::Accepted { conn, reply } if conn == expected => reply,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn end(cm: &mut Cm, expected: ConnId) -> Status {
    match next(cm) {
        CmEvent::Ended { conn, error } if conn == expected && cm.addresses(conn).is_none() => error.status(),
        other => panic!("{other:?}"),
    }
}

#[rstest]
fn the_blobs_cross_with_no_polling_by_their_senders(
    #[values("127.0.0.1:0", "[::1]:0")] at: &str,
    #[values(0, 100, MAX_BLOB)] len: usize,
) {
    Namespace::new().run(|| {
        let ((mut server, _, address), mut client) = (listening(at), cm());
        let ours = client.connect(address, None, &pattern::bytes(1, len)).unwrap();
        let (theirs, blob) = request(&mut server);
        pattern::check(1, len, &blob);
        server.accept(theirs, &pattern::bytes(2, len)).unwrap();
        pattern::check(2, len, &reply(&mut client, ours));

        let (local, remote) = client.addresses(ours).unwrap();
        assert_eq!((remote, server.addresses(theirs)), (address, Some((address, local))));
        assert!(client.arm() == Arm::Armed && !is_readable(client.fd(), Duration::ZERO));
        client.disconnect(ours);
        assert_eq!(end(&mut server, theirs), Status::ConnectionReset);
        assert!(client.poll().is_none());
    });
}

#[rstest]
fn a_reply_gets_out_though_the_server_hangs_up_at_once(#[values(false, true)] tiny_buffers: bool) {
    let namespace = Namespace::new();
    namespace.run(|| {
        if tiny_buffers {
            namespace.ip("link set lo mtu 1500");
            std::fs::write("/proc/sys/net/ipv4/tcp_wmem", "4096 4096 4096").unwrap();
        }
        let ((mut server, _, address), mut client) = (listening(ANY_PORT), cm());
        let ours = client.connect(address, None, &pattern::bytes(1, MAX_BLOB)).unwrap();
        let (theirs, _) = request(&mut server);
        server.accept(theirs, &pattern::bytes(2, MAX_BLOB)).unwrap();
        server.disconnect(theirs);
        drop(server);
        pattern::check(2, MAX_BLOB, &reply(&mut client, ours));
        assert_eq!(end(&mut client, ours), Status::ConnectionReset);
    });
}

#[rstest]
#[case(Cm::reject, Status::Rejected)]
#[case(Cm::disconnect, Status::ConnectionReset)]
fn the_client_learns_how_it_was_turned_away(#[case] refuse: fn(&mut Cm, ConnId), #[case] expected: Status) {
    let ((mut server, _, address), mut client) = (listening(ANY_PORT), cm());
    let ours = client.connect(address, None, b"").unwrap();
    let (theirs, _) = request(&mut server);
    refuse(&mut server, theirs);
    assert_eq!(end(&mut client, ours), expected);
    assert_eq!(server.accept(theirs, b"").unwrap_err().status(), Status::NotConnected);
    assert!(server.poll().is_none());
}

#[test]
fn unlistening_rejects_what_was_not_polled_and_frees_the_port() {
    Namespace::new().run(|| {
        let ((mut server, listener, address), mut client) = (listening("127.0.0.1:7000"), cm());
        let polled = client.connect(address, None, b"").unwrap();
        let (theirs, _) = request(&mut server);
        let unpolled = client.connect(address, None, b"").unwrap();
        assert!(is_readable(server.fd(), wait::DEADLINE));
        server.unlisten(listener);
        assert_eq!(end(&mut client, unpolled), Status::Rejected);
        assert!(server.poll().is_none() && server.local_addr(listener).is_none());

        let too_late = client.connect(address, None, b"").unwrap();
        assert_eq!(end(&mut client, too_late), Status::NotConnected);
        server.listen(address).unwrap();
        server.accept(theirs, b"still").unwrap();
        assert_eq!(reply(&mut client, polled), b"still");
    });
}

#[test]
fn misuse_is_an_error_that_leaves_the_connection_usable() {
    let ((mut server, _, address), mut client) = (listening(ANY_PORT), cm());
    assert_eq!(server.listen(address).unwrap_err().status(), Status::Busy);
    let overlong = [0; MAX_BLOB + 1];
    assert_eq!(client.connect(address, None, &overlong).unwrap_err().status(), Status::ExceedsLimit);
    let ours = client.connect(address, Some("127.0.0.9:0".parse().unwrap()), b"").unwrap();
    let (theirs, _) = request(&mut server);
    assert_eq!(server.addresses(theirs).unwrap().1.ip().to_string(), "127.0.0.9");
    assert_eq!(server.accept(theirs, &overlong).unwrap_err().status(), Status::ExceedsLimit);
    assert_eq!(client.accept(ours, b"").unwrap_err().status(), Status::InvalidParam);
    server.accept(theirs, b"once").unwrap();
    assert_eq!(server.accept(theirs, b"twice").unwrap_err().status(), Status::InvalidParam);
    assert_eq!(reply(&mut client, ours), b"once");
}

#[test]
fn strangers_never_reach_the_application() {
    let ((mut server, _, address), mut client) = (listening(ANY_PORT), cm());
    let _quiet = [connect_and_send(address, b""), connect_and_send(address, b"cq")];
    let overlong = seal(b"cq").close(&[0; MAX_BLOB + 1]).unwrap();
    for bytes in [&[0; 500], &pattern::bytes(1, 500)[..], &overlong[..500]] {
        assert_dropped_unanswered(connect_and_send(address, bytes));
    }
    client.connect(address, None, b"real").unwrap();
    assert_eq!(request(&mut server).1, b"real");
    assert!(server.poll().is_none());
}

#[test]
fn another_service_is_not_a_listener() {
    let (service, mut client) = (TcpListener::bind(ANY_PORT).unwrap(), cm());
    let ours = client.connect(service.local_addr().unwrap(), None, b"").unwrap();
    let (mut stream, _) = service.accept().unwrap();
    stream.write_all(b"220 at your service\r\n").unwrap();
    assert_eq!(end(&mut client, ours), Status::NotConnected);
}

#[rstest]
fn a_killed_client_is_noticed(#[values(false, true)] accepted: bool) {
    let (mut server, _, address) = listening(ANY_PORT);
    let mut child = Child::spawn(address.to_string(), |address, parent| {
        let mut client = cm();
        client.connect(address.parse().unwrap(), None, b"").unwrap();
        parent.recv::<()>();
    });
    let (theirs, _) = request(&mut server);
    if accepted {
        server.accept(theirs, b"").unwrap();
    }
    child.kill();
    assert_eq!(end(&mut server, theirs), Status::ConnectionReset);
}

#[test]
fn a_slow_application_is_waited_for_and_a_dead_link_is_not() {
    let [here, there] = Namespace::linked();
    let ((mut server, _, address), mut client) =
        (there.run(|| listening("10.1.0.2:0")), Cm::new(SHORT_TIMEOUT).unwrap());
    let ours = here.run(|| client.connect(address, None, b"")).unwrap();
    request(&mut server);
    assert!(!is_readable(client.fd(), SHORT_TIMEOUT * 3 / 2));
    there.drop_every_packet();
    assert_eq!(end(&mut client, ours), Status::PeerTimeout);
}
