//! A dead link is reported, and a peer that is only stopped or busy never is.

use std::time::Duration;
use std::{fs, thread};

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::wait::{Patience, is_readable};
use rucx_test::{Child, wait};
use ucs::Status;
use uct::{Arm, Iface, Post};

use crate::rig::{SHORT_TIMEOUT, TcpNode, impatient, open_on};

/// Long enough for the kernel's window probes to come further apart than the timeout.
const LONG_STALL: Duration = Duration::from_secs(7);
/// Room for a loaded machine, yet far below the minutes that the kernel alone would take.
const REPORTED_WITHIN: Duration = Duration::from_secs(10);

/// One stall serves an idle connection, a full one, one that is full both ways, and one that is being made.
#[test]
fn a_stopped_peer_is_not_dead() {
    let mut child = Child::spawn((), |(), parent| {
        // With a far longer timeout, it probes often enough only because its peer asks it to.
        let mut peer = open_on("lo", Duration::from_secs(600), &[]).unwrap();
        parent.send(&peer.iface.address());
        let back = peer.accept();
        parent.recv::<()>();
        parent.send(&peer.fill(back));
        let count: usize = parent.recv();
        peer.until("all that was sent", |peer| peer.messages.len() >= count);
        assert!(peer.ended.is_empty(), "{:?}", peer.ended);
        peer.until("the test's end", |_| parent.try_recv::<()>().is_some());
    });
    let address: Vec<u8> = child.recv();
    let [mut both_ways, mut idle, mut sending, mut connecting] = ["lo"; 4].map(impatient);
    let eps = [&mut both_ways, &mut idle, &mut sending].map(|peer| peer.establish(&address));
    child.send(&());
    let incoming = child.recv();
    child.stop();
    let mut count = sending.fill(eps[2]);
    while both_ways.send_bytes(eps[0], &[0; 1000]) != Post::Full {}
    let late = connecting.connect(&address, b"").unwrap();
    wait::keep(LONG_STALL, || {
        [&mut idle, &mut sending, &mut connecting].into_iter().for_each(|node| _ = node.round())
    });

    child.resume();
    both_ways.drain(incoming);
    connecting.until("the connection", |peer| peer.send_bytes(late, b"late") != Post::Full);
    assert_eq!(idle.send_bytes(eps[1], b"idle"), Post::Done);
    count += 2;
    child.send(&count);
    sending.until("the last send", |peer| !peer.completed.is_empty());
    assert_eq!(sending.completed, [(sending.last_token, Ok(0))]);
    for peer in [&mut both_ways, &mut idle, &mut sending, &mut connecting] {
        peer.round();
        assert!(peer.ended.is_empty(), "{:?}", peer.ended);
    }
    child.send(&());
    child.join();
}

#[rstest]
fn a_link_that_drops_every_packet_is_reported(#[values("idle", "asleep", "sending", "stalled")] state: &str) {
    let [here, there] = Namespace::linked();
    let server = there.run(|| impatient("veth0"));
    let address = server.iface.address();
    let (mut client, ep) = here.run(|| {
        let mut client = impatient("veth0");
        let ep = client.establish(&address);
        (client, ep)
    });
    if state == "stalled" {
        client.fill(ep);
        wait::keep(SHORT_TIMEOUT, || _ = client.round());
        assert!(client.ended.is_empty());
    }
    there.drop_every_packet();
    match state {
        "sending" | "stalled" => _ = client.fill(ep),
        "asleep" if client.iface.arm().unwrap() == Arm::Armed => {
            assert!(is_readable(client.iface.fd().unwrap(), REPORTED_WITHIN));
        }
        _ => {}
    }
    let last_taken = client.in_flight.keys().max_by_key(|token| token.0).copied();
    let mut patience = Patience::within(REPORTED_WITHIN, "the dead link to be reported");
    while client.ended.is_empty() {
        patience.pause();
        client.round();
    }
    let error = client.next_failure();
    assert_eq!(error.status(), Status::PeerTimeout, "{error}");
    assert!(["tcp on veth0", "10.1.0.2"].iter().all(|part| error.to_string().contains(part)), "{error}");
    if matches!(state, "sending" | "stalled") {
        assert_eq!(client.completed.last(), Some(&(last_taken.unwrap(), Err(Status::PeerTimeout))));
    }
}

#[test]
fn a_connect_that_is_never_answered_is_unreachable() {
    let [here, there] = Namespace::linked();
    let server = there.run(|| impatient("veth0"));
    let address = server.iface.address();
    there.drop_every_packet();
    let error = here.run(|| {
        let mut client = impatient("veth0");
        client.connect(&address, b"").unwrap();
        client.next_failure()
    });
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains("no answer"), "{error}");
}

/// Left alone, the kernel retransmits about 7 s and 13 s into a silence, and so not between its end and the timeout.
#[test]
fn a_blackout_that_ends_before_the_timeout_fails_nothing() {
    const TIMEOUT: Duration = Duration::from_secs(12);
    const BLACKOUT: Duration = Duration::from_millis(7500);
    let [here, there] = Namespace::linked();
    let open = || open_on("veth0", TIMEOUT, &[]).unwrap();
    let (mut server, [mut busy, mut idle, mut late]) =
        (there.run(open), here.run(|| [(); 3].map(|()| open())));
    let address = server.iface.address();
    let (ep, back) = (here.run(|| busy.establish(&address)), server.accept());
    here.run(|| idle.establish(&address));
    // Each side loses what comes in. Its kernel would notice the loss of what goes out, and retry sooner.
    for namespace in [&here, &there] {
        namespace.drop_every_packet();
        namespace.exec("nft", "delete chain inet cut output");
    }
    assert_eq!((busy.send_bytes(ep, b"there"), server.send_bytes(back, b"back")), (Post::Done, Post::Done));
    here.run(|| late.connect(&address, b"").unwrap());
    thread::sleep(BLACKOUT);
    [&here, &there].into_iter().for_each(Namespace::deliver_again);
    thread::sleep(TIMEOUT - BLACKOUT);
    for peer in [&mut server, &mut busy, &mut idle, &mut late] {
        wait::keep(Duration::from_millis(20), || _ = peer.round());
        assert!(peer.ended.is_empty(), "{:?}", peer.ended);
    }
    assert_eq!((server.receive(1), busy.receive(1)), (vec![b"there".to_vec()], vec![b"back".to_vec()]));
    server.until("the late connection", |server| server.accepted.len() == 2);
}

/// The connection is either still unanswered when the process resumes, or was made and dropped for its silence.
#[rstest]
fn a_process_that_is_stopped_while_it_connects_goes_on(#[values("unanswered", "dropped")] state: &str) {
    const TIMEOUT: Duration = Duration::from_secs(5);
    let [here, there] = Namespace::linked();
    let mut server = there.run(|| impatient("veth0"));
    there.drop_every_packet();
    let mut client = Child::spawn_in(&here, server.iface.address(), |address, parent| {
        let mut client = open_on("veth0", TIMEOUT, &[]).unwrap();
        let ep = client.connect(&address, b"").unwrap();
        parent.send(&());
        client.until("the connection", |client| {
            assert!(client.ended.is_empty(), "{:?}", client.ended);
            client.send_bytes(ep, b"at last") == Post::Done
        });
    });
    client.recv::<()>();
    client.stop();
    if state == "unanswered" {
        thread::sleep(TIMEOUT);
        client.resume();
        thread::sleep(Duration::from_millis(200));
        there.deliver_again();
    } else {
        const CLOSE_WAIT: &str = "08";
        there.deliver_again();
        wait::until("the server to drop the connection", || {
            thread::sleep(Duration::from_millis(50));
            let sockets = fs::read_to_string(format!("/proc/{}/net/tcp", client.pid())).unwrap();
            sockets.lines().any(|line| line.split_whitespace().nth(3) == Some(CLOSE_WAIT))
        });
        client.resume();
    }
    client.join();
    assert_eq!(server.receive(1), [b"at last"]);
}
