//! Peers that are slow, stopped, killed or forked, on the kernel's own verbs.

use rstest::rstest;
use rucx_test::node::message;
use rucx_test::{Channel, Child, Node, assert_says, pattern, transport, wait};
use ucs::Status;
use ucs::config::Table;
use ucs::mem::Access;
use uct::{Ep, EpId, Iface, RegisterFlags, Remote, Transport};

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
    assert_eq!(node.read(ep, source, LEN), Err(Status::ConnectionReset));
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

#[test]
fn senders_that_overfill_a_receive_queue_wait_past_the_timeout_and_lose_nothing() {
    let mut options = transport::options(Transport::Rc);
    options.set("RC_RX_QUEUE_LEN", "16").unwrap();
    let (mut sender, mut receiver) = (open(soft_roce()), open(transport::domain(&options).0));
    let links = [(); 5].map(|()| sender.link(&mut receiver));
    // Five windows of four packets, less the credit that each link's first message still holds.
    for (ep, _) in links {
        (0..3).for_each(|seed| sender.send(ep, seed, 8000));
    }
    let late = sender.connect(&receiver.iface.address(), b"").unwrap();
    (0..4).for_each(|seed| sender.send(late, seed, 8000));
    let flush = sender.post(late, |ep, token| ep.flush(token));
    wait::keep(TIMEOUT * 3 / 2, || _ = sender.round());
    assert!(sender.ended.is_empty(), "{:?}", sender.ended);

    receiver.get("every message", |receiver| (receiver.messages.len() == 19).then_some(()));
    assert_eq!(sender.finish(flush), Ok(0));
    assert_eq!(receiver.counter("receive_buffers"), 16);
    for theirs in links.map(|(_, theirs)| theirs).into_iter().chain([receiver.accept()]) {
        let messages = receiver.messages.iter().filter(|(ep, _)| *ep == theirs);
        messages.zip(0..).for_each(|((_, data), seed)| pattern::check(seed, 8000, data));
    }
}

#[rstest]
fn a_sender_that_leaves_waits_past_the_timeout_for_a_receiver_whose_queue_is_full(
    #[values(false, true)] exits: bool,
) {
    const ENDPOINTS: usize = 8;
    let mut options = transport::options(Transport::Rc);
    options.set("RC_RX_QUEUE_LEN", "16").unwrap();
    let mut receiver = open(transport::domain(&options).0);
    let mut child = Child::spawn((receiver.iface.address(), exits), |(address, exits), parent| {
        let mut node = open(soft_roce());
        for _ in 0..ENDPOINTS {
            let ep = node.connect(&address, b"").unwrap();
            (0..4).for_each(|seed| node.send(ep, seed, 100));
        }
        parent.send(&());
        if exits {
            std::process::exit(0);
        }
    });
    child.recv::<()>();
    wait::keep(TIMEOUT * 3 / 2, || assert!(!child.is_finished()));
    receiver.get("every message", |receiver| (receiver.messages.len() == 4 * ENDPOINTS).then_some(()));
    receiver.get("the sender to go", |_| child.is_finished().then_some(()));
}

#[test]
fn a_sender_that_has_failed_waits_only_for_the_timeout_for_a_receiver_whose_queue_is_full() {
    let mut options = transport::options(Transport::Rc);
    options.set("RC_RX_QUEUE_LEN", "16").unwrap();
    let receiver = open(transport::domain(&options).0);
    let child = Child::spawn(receiver.iface.address(), |address, _| {
        let mut node = open(soft_roce());
        for _ in 0..8 {
            let ep = node.connect(&address, b"").unwrap();
            (0..4).for_each(|seed| node.send(ep, seed, 100));
        }
        std::process::exit(1);
    });
    assert_eq!(child.exit_code(), Some(1));
}
