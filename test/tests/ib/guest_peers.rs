//! Peers that are slow, stopped, killed or forked, on the kernel's own verbs.

use std::collections::HashMap;

use rstest::rstest;
use rucx_test::node::message;
use rucx_test::{Channel, Child, Node, assert_says, host, pattern, transport, wait};
use ucs::Status;
use ucs::config::Table;
use ucs::mem::Access;
use uct::{EpId, Iface, RegisterFlags, Remote, Transport};

use crate::pages::Pages;
use crate::rig::{RcNode, TIMEOUT, open, open_with, register, remote, soft_roce};

const LEN: usize = 1 << 18;

/// Connects, offers memory to read, and polls no more until it is told how many messages to expect.
fn offer(address: Vec<u8>, parent: &mut Channel) {
    let (mut node, pages) = (open(soft_roce()), Pages::new(1, LEN));
    let ep = node.connect(&address, b"").unwrap();
    node.send(ep, 0, 8);
    let registration = register(&*node.md, pages.0, Access::REMOTE_READ, RegisterFlags::EXACT).unwrap();
    let Remote { address, key } = remote(pages.0, &registration);
    parent.send(&(address, key));
    (0..parent.recv::<u64>()).for_each(|seed| node.expect(ep, seed, 4000));
}

fn spawn() -> (Node, EpId, Child, Remote) {
    let mut node = open(soft_roce());
    let mut child = Child::spawn(node.iface.address(), offer);
    let ep = node.accept();
    node.expect(ep, 0, 8);
    let (address, key) = child.recv();
    (node, ep, child, Remote { address, key })
}

#[test]
fn a_peer_that_is_stopped_past_the_timeout_can_be_read_and_loses_none_of_a_flood() {
    let (mut node, ep, mut child, source) = spawn();
    child.stop();
    let mut tokens = Vec::new();
    wait::keep(TIMEOUT * 3 / 2, || {
        tokens.extend(node.post_if_room(ep, message(tokens.len() as u64, 4000)));
        node.round();
    });
    pattern::check(1, LEN, &node.read(ep, source, LEN).unwrap());
    assert!(tokens.len() <= 2 * 128 && tokens.iter().all(|token| node.results[token].is_ok()));
    child.resume();
    child.send(&(tokens.len() as u64));
    child.join();
}

#[test]
fn a_poller_gives_way_to_a_software_device_only_shortly_after_traffic() {
    let open = || open_with(soft_roce(), 0, wait::DEADLINE * 60);
    let (mut a, mut b) = (open(), open());
    let (ours, theirs) = a.link(&mut b);
    let yields_in = |node: &mut Node, rounds| {
        let before = node.counter("yields");
        (0..rounds).for_each(|_| _ = node.round());
        node.counter("yields") - before
    };
    a.send(ours, 0, 8);
    b.expect(theirs, 0, 8);
    assert!(yields_in(&mut b, 5000) > 100);
    assert_eq!(yields_in(&mut b, 100), 0);
}

#[test]
fn a_read_from_a_killed_peer_fails_and_says_why() {
    let (mut node, ep, mut child, source) = spawn();
    child.kill();
    assert_eq!(node.read(ep, source, LEN), Err(Status::PeerTimeout));
    assert_says(
        &node.failure(ep),
        &["rxe0:1 to", &ucs::sys::host::name(), "GID 10.", "exited or was killed"],
    );
}

/// In a process of its own, so that no other test's thread holds a lock at the fork.
#[test]
fn a_forked_child_drops_what_it_inherited_and_makes_its_own_without_harm_to_its_parent() {
    Child::spawn((), |(), _| {
        let (mut a, mut b, pages) = (open(soft_roce()), open(soft_roce()), Pages::new(1, LEN));
        let (ours, theirs) = a.link(&mut b);
        let registration = register(&*b.md, pages.0, Access::REMOTE_READ, RegisterFlags::empty()).unwrap();
        // SAFETY: the child only drops and opens interfaces, and leaves by `_exit`.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop((a, b, registration));
            open(soft_roce()).link(&mut open(soft_roce()));
            // SAFETY: it never returns.
            unsafe { libc::_exit(0) };
        }
        let mut status = -1;
        // SAFETY: it is our own child.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        pages.fill(2);
        pattern::check(2, LEN, &a.read(ours, remote(pages.0, &registration), LEN).unwrap());
        b.send(theirs, 3, 8000);
        a.expect(ours, 3, 8000);
        a.link(&mut b);
    })
    .join();
}

/// Fills the window of each of many endpoints, and gives how many messages that took.
fn fill_windows(sender: &mut Node, address: &[u8], endpoints: usize) -> usize {
    let eps = Vec::from_iter((0..endpoints).map(|_| sender.connect(address, b"").unwrap()));
    let fill = |ep| {
        sender.send(ep, 0, 8000);
        let tokens = Vec::from_iter((1..).map_while(|seed| sender.post_if_room(ep, message(seed, 8000))));
        tokens.iter().for_each(|&token| assert_eq!(sender.finish(token), Ok(0)));
        1 + tokens.len()
    };
    eps.into_iter().map(fill).sum()
}

fn expect_in_order(receiver: &mut Node, count: usize) {
    receiver.until("every message", |receiver| receiver.messages.len() == count);
    let mut seeds = HashMap::<EpId, u64>::new();
    for (ep, data) in &receiver.messages {
        pattern::check(*seeds.entry(*ep).and_modify(|seed| *seed += 1).or_default(), 8000, data);
    }
}

#[test]
fn with_128_busy_peers_at_most_16_mib_are_locked_and_nothing_is_lost() {
    Child::spawn((), |(), _| {
        let open = || open_with(soft_roce(), 0, wait::DEADLINE * 60);
        let mut receiver = open();
        let mut child = Child::spawn(receiver.iface.address(), |address, parent| {
            let mut sender = open_with(soft_roce(), 0, wait::DEADLINE * 60);
            parent.send(&fill_windows(&mut sender, &address, 128));
            parent.send(&locked());
            parent.recv::<()>();
        });
        expect_in_order(&mut receiver, child.recv());
        for bytes in [locked(), child.recv()] {
            println!("{} KiB are locked", bytes >> 10);
            assert!((3 << 20..=16 << 20).contains(&bytes), "{bytes}");
        }
        child.send(&());
        child.join();
    })
    .join();
}

fn locked() -> usize {
    host::size("VmPin") + host::size("VmLck")
}

#[rstest]
fn a_sender_that_leaves_neither_waits_for_a_receiver_that_computes_nor_loses_anything(
    #[values(false, true)] exits: bool,
) {
    let mut options = transport::options(Transport::Rc);
    options.set("RC_RX_QUEUE_LEN", "16").unwrap();
    let mut receiver = open(transport::domain(&options).0);
    let mut child = Child::spawn((receiver.iface.address(), exits), |(address, exits), parent| {
        let mut sender = open(soft_roce());
        parent.send(&fill_windows(&mut sender, &address, 8));
        if exits {
            std::process::exit(0);
        }
    });
    let count = child.recv();
    wait::until("the sender to go", || child.is_finished());
    expect_in_order(&mut receiver, count);
}
