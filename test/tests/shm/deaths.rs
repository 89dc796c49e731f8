//! Peers that are killed, stopped or forked.

use std::time::Duration;

use rstest::rstest;
use rucx_test::{Channel, Child, Node, pattern, wait};
use ucs::Status;
use ucs::mem::Span;
use uct::{Arm, EpId, Iface, Post};

use crate::rig::{MIB, ShmNode, Way, host, offer, open, open_with, sleepy};

fn assert_died(node: &mut Node, ep: EpId, child: &Child) {
    let error = node.end(ep).expect("a reason");
    assert_eq!(error.status(), Status::ConnectionReset);
    assert_eq!(error.to_string(), format!("shm on memory: process {} has exited or was killed", child.pid()));
}

#[test]
fn an_idle_peers_death_ends_each_of_its_endpoints_and_no_other() {
    let mut node = open();
    let (mut child, first) = node.spawn(|address, parent| {
        let (mut node, _) = open().join(&address);
        node.connect(&address, b"").unwrap();
        parent.recv::<()>();
    });
    let second = node.accept();
    let (mut other, others_ep) = open().join(&node.iface.address());
    let third = node.accept();
    child.kill();
    assert_died(&mut node, first, &child);
    assert_died(&mut node, second, &child);
    other.send(others_ep, 1, 8);
    node.expect(third, 1, 8);
}

#[test]
fn a_peer_killed_while_sending_leaves_only_whole_messages_with_no_gap() {
    fn len(seed: u64) -> usize {
        seed as usize * 997 % 30_000
    }
    let mut node = open();
    let (mut child, ep) = node.spawn(|address, _| {
        let (mut node, ep) = open().join(&address);
        (0..u64::MAX).for_each(|seed| node.send(ep, seed, len(seed)));
    });
    (0..200).for_each(|seed| node.expect(ep, seed, len(seed)));
    child.kill();
    assert_died(&mut node, ep, &child);
    for (seed, (_, data)) in (200..).zip(&node.messages) {
        pattern::check(seed, len(seed), data);
    }
}

#[test]
fn sends_arrive_though_their_sender_was_killed_before_the_first_poll() {
    let mut node = open();
    let mut child = Child::spawn(node.iface.address(), |address, parent| {
        let (mut node, ep) = open().join(&address);
        (0..1000).for_each(|seed| assert_eq!(node.try_send(ep, seed, 100), Post::Done));
        parent.send(&());
        parent.recv::<()>();
    });
    child.recv::<()>();
    child.kill();
    let ep = node.accept();
    assert!(node.failure(ep).to_string().ends_with("has exited or was killed"));
    (0..1000).for_each(|seed| node.expect(ep, seed, 100));
}

#[rstest]
fn a_peer_killed_in_the_middle_of_a_transfer_fails_it(#[values(Way::Get, Way::Put)] way: Way) {
    const LEN: usize = 16 * MIB;
    let (mut bytes, mut node) = (vec![0; LEN], open());
    let (mut child, ep) = node.spawn(|address, parent| {
        let mut bytes = vec![1; LEN];
        let (mut node, _) = open().join(&address);
        parent.send(&offer(&mut bytes));
        node.get("help", |node| (node.counter("helped_bytes") > 0).then_some(()));
        parent.send(&());
        node.serve::<()>(parent);
    });
    let address = child.recv();
    let tokens = [(); 2].map(|()| node.start(ep, way, Span::of_mut(&mut bytes), address));
    child.recv::<()>();
    child.kill();
    assert_died(&mut node, ep, &child);
    // The helper may have finished the first before it died.
    assert!(matches!(node.results[&tokens[0]], Ok(0) | Err(Status::ConnectionReset)));
    assert_eq!(node.results[&tokens[1]], Err(Status::ConnectionReset));
}

/// Puts ones without a pause, for as long as it can.
fn putter(address: Vec<u8>, parent: &mut Channel) {
    let (mut node, ep) = open_with(&[("SHM_SPLIT_THRESH", "inf")], |_| {}).join(&address);
    let (target, mut ones) = (parent.recv(), vec![1; MIB]);
    node.copy(ep, Way::Put, &mut ones, target).unwrap();
    parent.send(&());
    while node.copy(ep, Way::Put, &mut ones, target).is_ok() {}
}

#[rstest]
fn nothing_is_written_after_an_end_or_a_drop(#[values(false, true)] dropped: bool) {
    for _ in 0..5 {
        let (mut bytes, mut node) = (vec![0; MIB], sleepy());
        let (mut child, ep) = node.spawn(putter);
        child.send(&offer(&mut bytes));
        child.recv::<()>();
        if dropped {
            drop(node);
        } else {
            node.close(ep);
            assert!(node.end(ep).is_none());
        }
        bytes.fill(0);
        child.join();
        assert!(bytes == vec![0; MIB]);
    }
}

#[test]
fn a_close_waits_for_a_stopped_writer_until_it_dies() {
    // A stop nearly always finds the writer in a put. If it does not, the close ends at once.
    wait::until("a writer to be stopped in a put", || {
        let (mut bytes, mut node) = (vec![0; MIB], open());
        let (mut child, ep) = node.spawn(putter);
        child.send(&offer(&mut bytes));
        child.recv::<()>();
        std::thread::sleep(Duration::from_millis(5));
        child.stop();
        node.close(ep);
        wait::keep(Duration::from_millis(20), || _ = node.round());
        let waited = node.ended.is_empty();
        child.kill();
        assert!(node.end(ep).is_none());
        waited
    });
}

#[rstest]
fn a_get_waits_for_the_chunk_of_a_stopped_helper(#[values(false, true)] killed: bool) {
    const LEN: usize = 32 * MIB;
    let (mut bytes, mut node) = (vec![0; LEN], sleepy());
    let (mut child, ep) = node.spawn(|address, parent| {
        let mut bytes = pattern::bytes(1, LEN);
        let (mut node, _) = open().join(&address);
        parent.send(&offer(&mut bytes));
        node.serve::<()>(parent);
    });
    let address = child.recv();
    // A stop may find the helper between chunks, and then the get completes without it.
    let token = wait::get("a helper to be stopped with a chunk", || {
        bytes.fill(0);
        let token = node.start(ep, Way::Get, Span::of_mut(&mut bytes), address);
        std::thread::sleep(Duration::from_millis(1));
        child.stop();
        while node.iface.arm().unwrap() == Arm::Busy {
            node.round();
        }
        if node.results.contains_key(&token) {
            child.resume();
            return None;
        }
        Some(token)
    });
    if killed {
        child.kill();
        assert_eq!(node.finish(token), Err(Status::ConnectionReset));
    } else {
        child.resume();
        assert!(node.is_readable(wait::DEADLINE));
        assert_eq!(node.finish(token), Ok(0));
        pattern::check(1, LEN, &bytes);
    }
}

#[test]
fn a_stopped_peer_is_not_dead_and_holds_up_no_get() {
    let mut node = open_with(&[], |params| params.peer_timeout = Duration::from_millis(10));
    let (mut child, ep) = node.spawn(host);
    let (address, mut bytes) = (child.recv(), vec![0; MIB]);
    child.stop();
    wait::keep(Duration::from_millis(100), || _ = node.round());
    assert_eq!(node.copy(ep, Way::Get, &mut bytes, address), Ok(0));
    pattern::check(1, MIB, &bytes);
    assert!(node.ended.is_empty());
    child.resume();
    child.send(&());
    child.recv::<u64>();
}

#[test]
fn a_peer_that_becomes_another_program_has_died() {
    let mut node = open();
    let (mut child, ep) = node.spawn(|address, parent| {
        let _node = open().join(&address);
        parent.recv::<()>();
        panic!(
            "{}",
            std::os::unix::process::CommandExt::exec(std::process::Command::new("sleep").arg("600"))
        );
    });
    child.send(&());
    assert_died(&mut node, ep, &child);
}

#[test]
fn a_forked_child_does_not_hide_a_death() {
    let mut node = open();
    let (mut child, ep) = node.spawn(|address, parent| {
        let _node = open().join(&address);
        rucx_test::host::fork_helper();
        parent.send(&());
        parent.recv::<()>();
    });
    child.recv::<()>();
    child.kill();
    assert_died(&mut node, ep, &child);
}

#[test]
fn a_forked_child_can_drop_what_it_inherits_and_open_its_own() {
    let mut node = open();
    let (mut child, ep) = node.spawn(|address, parent| {
        let (mut node, ep) = open().join(&address);
        // SAFETY: the only other thread is the library's, which allows for forks.
        let copy = unsafe { libc::fork() };
        if copy == 0 {
            drop(node);
            let (mut own, ep) = open().join(&address);
            own.send(ep, 1, 8);
            own.expect(ep, 2, 8);
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(0) };
        }
        let mut status = -1;
        // SAFETY: `status` has room for a status.
        assert_eq!((unsafe { libc::waitpid(copy, &mut status, 0) }, status), (copy, 0));
        parent.send(&());
        node.expect(ep, 3, 8);
        node.send(ep, 4, 8);
    });
    let copys_ep = node.accept();
    node.expect(copys_ep, 1, 8);
    node.send(copys_ep, 2, 8);
    child.recv::<()>();
    node.send(ep, 3, 8);
    node.expect(ep, 4, 8);
    child.join();
}
