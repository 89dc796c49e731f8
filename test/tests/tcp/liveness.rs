//! A dead link is reported, and a peer that is only stopped or busy never is.

use std::time::Duration;

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::wait::{Patience, is_readable};
use rucx_test::{Child, wait};
use ucs::Status;
use uct::{Arm, Iface, Post};

use crate::peer::{Peer, SHORT_TIMEOUT};

/// Long enough for the kernel's window probes to come further apart than the timeout.
const LONG_STALL: Duration = Duration::from_secs(7);
/// Room for a loaded machine, yet far below the minutes that the kernel alone would take.
const REPORTED_WITHIN: Duration = Duration::from_secs(10);

fn impatient(device: &str) -> Peer {
    Peer::open(device, SHORT_TIMEOUT, &[]).unwrap()
}

/// One stall serves an idle connection, a full one, one that is full both ways, and one that is being made.
#[test]
fn a_stopped_peer_is_not_dead() {
    let mut child = Child::spawn((), |(), parent| {
        // With a far longer timeout, it probes often enough only because its peer asks it to.
        let mut peer = Peer::open("lo", Duration::from_secs(600), &[]).unwrap();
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
    let eps = [&mut both_ways, &mut idle, &mut sending].map(|peer| peer.connect(&address));
    child.send(&());
    let incoming = child.recv();
    child.stop();
    let mut count = sending.fill(eps[2]);
    while both_ways.send(eps[0], 1, &[0; 1000]) != Post::Full {}
    let late = connecting.iface.connect(&address, b"").unwrap();
    wait::keep(LONG_STALL, || [&mut idle, &mut sending, &mut connecting].into_iter().for_each(Peer::round));

    child.resume();
    both_ways.drain(incoming);
    connecting.until("the connection", |peer| peer.send(late, 1, b"late") != Post::Full);
    assert_eq!(idle.send(eps[1], 1, b"idle"), Post::Done);
    count += 2;
    child.send(&count);
    sending.until("the last send", |peer| !peer.completed.is_empty());
    assert_eq!(sending.completed, [(1, Ok(0))]);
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
        let ep = client.connect(&address);
        (client, ep)
    });
    if state == "stalled" {
        client.fill(ep);
        wait::keep(SHORT_TIMEOUT, || client.round());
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
    let mut patience = Patience::within(REPORTED_WITHIN, "the dead link to be reported");
    while client.ended.is_empty() {
        patience.pause();
        client.round();
    }
    let error = client.failure();
    assert_eq!(error.status(), Status::PeerTimeout, "{error}");
    assert!(["tcp on veth0", "10.1.0.2"].iter().all(|part| error.to_string().contains(part)), "{error}");
    if matches!(state, "sending" | "stalled") {
        assert_eq!(client.completed.last(), Some(&(1, Err(Status::PeerTimeout))));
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
        client.iface.connect(&address, b"").unwrap();
        client.failure()
    });
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains("no answer"), "{error}");
}
