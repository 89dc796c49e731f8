//! Links that flap, and ports whose LID, GIDs or P_Keys change, on the fake.

use std::net::Ipv4Addr;

use rstest::rstest;
use rucx_test::{Node, assert_says, wait};
use ucs::Status;
use uct::ib::fake::{Card, CardPort, Gid};
use uct::{Iface, Transport};

use crate::rig::{CONNECTIONS, DATAGRAMS, RcNode, Strict, TIMEOUT, open_on};

type Make = fn(&str, u8) -> Card;
type Change = fn(&mut CardPort);

fn infiniband(name: &str, host: u8) -> Card {
    Card::infiniband(name, host.into())
}

fn roce(name: &str, host: u8) -> Card {
    Card::roce(name, Ipv4Addr::new(192, 0, 2, host))
}

fn soft_roce(name: &str, host: u8) -> Card {
    let mut card = roce(name, host);
    card.software = true;
    card
}

fn pair(fabric: &Strict, transport: Transport, make: Make) -> [Node; 2] {
    [("a", 1), ("b", 2)].map(|(name, host)| fabric.node_on(transport, make(name, host)))
}

fn change_a(fabric: &Strict, change: Change) {
    fabric.change_port("a", 1, change);
    wait::until("the change to be heard of", || fabric.is_quiet());
}

#[test]
fn datagrams_that_fail_their_queue_pair_while_the_link_is_down_arrive_once_it_is_back() {
    let fabric = Strict::default();
    let open =
        |name, host| open_on(fabric.domain(soft_roce(name, host), &[]), Transport::Ud, 0, wait::DEADLINE);
    let (mut a, mut b) = (open("a", 1), open("b", 2));
    let (ours, theirs) = a.link(&mut b);
    for flap in 0..3 {
        let restarts = a.counter("restarts");
        // These hold receive buffers of `a` while its queue pair starts again.
        (0..5).for_each(|seed| b.send(theirs, flap + seed, 900));
        wait::until("a message", || a.step());
        fabric.set_port("a", 1, false);
        (0..10).for_each(|seed| a.send(ours, flap + seed, 900));
        a.get("a restart", |a| (a.counter("restarts") > restarts + 2).then_some(()));
        fabric.set_port("a", 1, true);
        (0..10).for_each(|seed| b.expect(theirs, flap + seed, 900));
        (0..5).for_each(|seed| a.expect(ours, flap + seed, 900));
    }
    b.link(&mut a);
}

#[test]
fn a_link_that_fails_every_queue_pair_as_it_goes_down_leaves_the_interface_reachable() {
    let fabric = Strict::default();
    let [mut a, mut b] = pair(&fabric, Transport::Rc, soft_roce);
    let (ours, _) = a.link(&mut b);
    fabric.set_port("a", 1, false);
    a.failure(ours);
    let ep = a.connect(&b.iface.address(), b"").unwrap();
    assert_says(&a.failure(ep), &["the local port is down"]);
    fabric.set_port("a", 1, true);
    a.link(&mut b);
    b.link(&mut a);
}

#[rstest]
#[case::gid(roce, |port: &mut CardPort| port.gids.insert(3, Gid::Empty))]
#[case::pkey(infiniband, |port: &mut CardPort| port.pkeys.insert(0, 0x8002))]
fn an_address_stays_good_when_an_entry_moves_in_its_table(
    #[values(CONNECTIONS, DATAGRAMS)] transport: Transport,
    #[case] make: Make,
    #[case] change: Change,
) {
    let fabric = Strict::default();
    let [mut a, mut b] = pair(&fabric, transport, make);
    let (ours, theirs) = a.link(&mut b);
    a.close(ours);
    b.failure(theirs);
    a.end(ours);
    change_a(&fabric, change);
    b.link(&mut a);
    a.link(&mut b);
}

#[rstest]
#[case::lid(infiniband, |port: &mut CardPort| port.lid = 9, "a new LID")]
#[case::gid(roce, |port: &mut CardPort| *port = CardPort::roce(Ipv4Addr::new(192, 0, 2, 9)), "lost its GID")]
#[case::pkey(infiniband, |port: &mut CardPort| port.pkeys[0] = 0x7fff, "lost its P_Key")]
fn a_stale_address_is_named_at_once_and_a_new_interface_has_the_new_one(
    #[values(CONNECTIONS, DATAGRAMS)] transport: Transport,
    #[case] make: Make,
    #[case] change: Change,
    #[case] why: &str,
) {
    let fabric = Strict::default();
    let [mut a, mut b] = pair(&fabric, transport, make);
    change_a(&fabric, change);
    let error = a.connect(&b.iface.address(), b"").unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert_says(&error, &["a:1", why, "a new worker"]);
    b.link(&mut open_on(a.md.clone(), transport, 0, TIMEOUT));
}

#[test]
fn a_connection_that_a_new_lid_ends_says_so() {
    let fabric = Strict::default();
    let [mut a, mut b] = pair(&fabric, Transport::Rc, infiniband);
    let (ours, _) = a.link(&mut b);
    change_a(&fabric, |port| port.lid = 9);
    a.send(ours, 3, 8);
    assert_says(&a.failure(ours), &["transport retries exceeded", "a new LID"]);
}
