//! Writers that are stopped or killed in the middle of a message hold up nobody who shares the queue with them.

use rucx_test::node::message;
use rucx_test::{Channel, Child, Node, pattern};
use uct::{Ep, EpId, Iface, Post, Slot, Token};

use crate::rig::{ShmNode, open, open_with};

/// A receiver that lends no rings, and another of its peers.
struct Bystanders {
    receiver: Node,
    other: Node,
    ends: (EpId, EpId),
}

impl Bystanders {
    fn new() -> Self {
        let mut receiver = open_with(&[("SHM_MAX_RINGS", "0")], |params| params.wakeup = true);
        let (other, ep) = open().join(&receiver.iface.address());
        Self { ends: (ep, receiver.accept()), receiver, other }
    }

    /// The other peer's message wakes the receiver, and arrives.
    fn assert_unhindered(&mut self, len: usize) {
        self.receiver.until("nothing to do", |node| node.iface.arm().unwrap() == uct::Arm::Armed);
        assert_eq!(self.other.try_send(self.ends.0, 1, len), Post::Done);
        pattern::check(1, len, &self.receiver.get("the message", |node| node.take_message(self.ends.1)));
    }
}

/// Sends numbered messages for ever, with as few other instructions as can be.
fn writer(address: Vec<u8>, parent: &mut Channel) {
    let (mut node, ep) = open().join(&address);
    parent.recv::<()>();
    // SAFETY: the call takes no pointer.
    unsafe { libc::raise(libc::SIGSTOP) };
    for number in 0..u64::MAX {
        let mut slot = node.iface.ep(ep).reserve(8, Token::NONE).unwrap().unwrap();
        slot.bytes().copy_from_slice(&number.to_ne_bytes());
        let _ = slot.commit(8);
    }
}

/// A [`writer`] that runs one instruction at a time.
struct Traced {
    child: Child,
    ep: EpId,
    /// How many of its messages have arrived.
    sent: u64,
}

impl Traced {
    /// It has sent its first message, or is about to ring for it.
    fn new(receiver: &mut Node) -> Self {
        let (mut child, ep) = receiver.spawn(writer);
        // SAFETY: this request takes no pointers.
        assert_eq!(unsafe { libc::ptrace(libc::PTRACE_SEIZE, child.pid(), 0_usize, 0_usize) }, 0);
        child.send(&());
        let mut traced = Self { child, ep, sent: 0 };
        traced.wait();
        while traced.sent == 0 {
            traced.step(receiver);
        }
        traced
    }

    fn wait(&self) {
        let (pid, mut status) = (self.child.pid() as i32, 0);
        // SAFETY: `status` is writable.
        assert!(unsafe { libc::waitpid(pid, &mut status, 0) } == pid && libc::WIFSTOPPED(status));
    }

    fn step(&mut self, receiver: &mut Node) {
        // SAFETY: this request takes no pointers. It drops the signal that the child has stopped at.
        assert_eq!(unsafe { libc::ptrace(libc::PTRACE_SINGLESTEP, self.child.pid(), 0_usize, 0_usize) }, 0);
        self.wait();
        receiver.round();
        self.take_messages(receiver);
    }

    fn take_messages(&mut self, receiver: &mut Node) {
        while let Some(message) = receiver.take_message(self.ep) {
            assert_eq!(message, self.sent.to_ne_bytes());
            self.sent += 1;
        }
    }
}

// Elsewhere an atomic operation is a loop that never ends while it is stepped through.
#[cfg(target_arch = "x86_64")]
#[test]
fn a_writer_that_is_stopped_at_each_instruction_in_turn_holds_up_nobody() {
    let mut rig = Bystanders::new();
    let mut traced = Traced::new(&mut rig.receiver);
    while traced.sent < 3 {
        traced.step(&mut rig.receiver);
        rig.assert_unhindered(8);
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_writer_that_is_killed_anywhere_in_a_send_leaves_whole_messages_and_holds_up_nobody() {
    /// The model of the queue stops a writer at each of its accesses. This spreads real deaths over the same stretch.
    const DEATHS: usize = 48;
    let mut rig = Bystanders::new();
    let mut first = Traced::new(&mut rig.receiver);
    let steps = (0..).take_while(|_| (first.step(&mut rig.receiver), first.sent < 2).1).count();
    for death in 0..DEATHS {
        let mut traced = Traced::new(&mut rig.receiver);
        (0..steps * death / DEATHS).for_each(|_| traced.step(&mut rig.receiver));
        traced.child.kill();
        rig.receiver.failure(traced.ep);
        traced.take_messages(&mut rig.receiver);
        rig.other.send(rig.ends.0, 1, 8);
        rig.receiver.expect(rig.ends.1, 1, 8);
    }
}

/// Takes room for the longest message, and never commits it.
fn holder(address: Vec<u8>, parent: &mut Channel) {
    let (mut node, ep) = open().join(&address);
    let len = node.iface.caps().max_send;
    loop {
        if let Some(_slot) = node.iface.ep(ep).reserve(len, Token::NONE).unwrap() {
            parent.send(&());
            parent.recv::<()>();
        }
    }
}

#[test]
fn thirty_writers_that_are_stopped_in_a_message_leave_room_for_the_longest() {
    let mut rig = Bystanders::new();
    let _holders = [(); 30].map(|()| {
        let (mut child, _) = rig.receiver.spawn(holder);
        rig.receiver.round();
        child.recv::<()>();
        child.stop();
        child
    });
    let len = rig.other.iface.caps().max_send;
    (0..100).for_each(|_| rig.assert_unhindered(len));
}

#[test]
fn the_room_that_killed_writers_held_is_taken_back() {
    let mut rig = Bystanders::new();
    rig.receiver.sleeps = false;
    // More than the queue has blocks.
    for _ in 0..70 {
        let (mut child, ep) = rig.receiver.spawn(holder);
        rig.receiver.serve::<()>(&mut child);
        child.kill();
        rig.receiver.failure(ep);
    }
    // The last ones may have filled the queue, and their blocks are taken back once a writer has found that.
    let Bystanders { mut receiver, mut other, ends } = rig;
    receiver.until("room", |_| {
        other.round();
        other.post_if_room(ends.0, message(1, 8)).is_some()
    });
    pattern::check(1, 8, &receiver.get("the message", |node| node.take_message(ends.1)));
}

#[test]
fn a_flood_from_one_peer_leaves_room_for_others_and_a_flood_from_many_for_a_new_connection() {
    let Bystanders { mut receiver, mut other, ends } = Bystanders::new();
    let mut flooder = open();
    let mut flood = || {
        let ep = flooder.connect(&receiver.iface.address(), b"").unwrap();
        (0..).take_while(|&seed| flooder.try_send(ep, seed, 1000) == Post::Done).count()
    };
    let first = flood();
    assert!(first > 200 && other.try_send(ends.0, 1, 30_000) == Post::Done);
    let total = first + std::iter::repeat_with(flood).take_while(|&sent| sent > 0).sum::<usize>();
    let (mut newcomer, ep) = open().join(&receiver.iface.address());
    assert!(newcomer.iface.ep(ep).is_connected());
    receiver.get("every message", |node| (node.messages.len() == total + 1).then_some(()));
}
