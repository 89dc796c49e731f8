//! A peer that polls copies part of a long put or get, and the initiator cannot tell.

use rstest::rstest;
use rucx_test::{Child, Node, pattern};
use ucs::Status;
use ucs::mem::Span;
use uct::{Ep, EpId, Iface, Post, Token};

use crate::attach::refuse_attach;
use crate::rig::{MIB, ShmNode, Way, host, offer, open, open_with, sleepy};

/// Longer than a post copies by itself.
const LEN: usize = 8 * MIB + 123;

/// Two nodes on one thread, so that the test decides who copies when.
struct Pair {
    initiator: Node,
    helper: Node,
    ep: EpId,
    helpers_ep: EpId,
    ours: Vec<u8>,
    theirs: Vec<u8>,
}

impl Pair {
    fn new(mut helper: Node) -> Self {
        let (initiator, ep) = open().join(&helper.iface.address());
        let helpers_ep = helper.accept();
        Self {
            initiator,
            helper,
            ep,
            helpers_ep,
            ours: pattern::bytes(1, LEN),
            theirs: pattern::bytes(2, LEN),
        }
    }

    fn start(&mut self, way: Way) -> Token {
        self.initiator.start(self.ep, way, Span::of_mut(&mut self.ours), offer(&mut self.theirs))
    }

    fn help_once(&mut self) {
        self.helper.get("help", |helper| (helper.counter("helped_bytes") > 0).then_some(()));
    }
}

#[rstest]
fn each_byte_is_copied_by_one_side_or_the_other(#[values(Way::Get, Way::Put)] way: Way) {
    let mut pair = Pair::new(open());
    let token = pair.start(way);
    pair.help_once();
    assert_eq!(pair.initiator.finish(token), Ok(0));
    assert_eq!(pair.initiator.counter("copied_bytes") + pair.helper.counter("helped_bytes"), LEN as u64);
    pattern::check(if way == Way::Get { 2 } else { 1 }, LEN, &pair.ours);
    assert!(pair.ours == pair.theirs && pair.helper.messages.is_empty());
}

#[rstest]
fn a_peer_that_closes_fails_the_transfer_and_is_written_no_more(#[values(Way::Get, Way::Put)] way: Way) {
    let mut pair = Pair::new(open());
    let token = pair.start(way);
    pair.helper.close(pair.helpers_ep);
    assert!(pair.helper.end(pair.helpers_ep).is_none());
    pair.theirs.fill(0);
    assert_eq!(pair.initiator.finish(token), Err(Status::ConnectionReset));
    assert!(pair.theirs == vec![0; LEN]);
}

#[test]
fn an_initiator_that_closes_is_helped_no_more() {
    let mut pair = Pair::new(open());
    let token = pair.start(Way::Get);
    pair.help_once();
    pair.initiator.close(pair.ep);
    assert_eq!(pair.initiator.finish(token), Err(Status::Canceled));
    pair.ours.fill(0);
    assert!(pair.helper.end(pair.helpers_ep).is_some());
    assert!(pair.ours == vec![0; LEN]);
}

#[test]
fn a_fence_holds_messages_back_until_the_put_is_in_place() {
    let mut pair = Pair::new(open());
    pair.start(Way::Put);
    pair.initiator.iface.ep(pair.ep).fence();
    assert_eq!(pair.initiator.try_send(pair.ep, 0, 8), Post::Full);
    pair.initiator.send(pair.ep, 0, 8);
    pattern::check(1, LEN, &pair.theirs);
}

#[test]
fn a_peer_that_never_polls_is_not_flooded_with_invitations() {
    let mut pair = Pair::new(open());
    let (mut initiator, ep) = open_with(&[("SHM_RING_SIZE", "64k"), ("SHM_SPLIT_THRESH", "1")], |_| {})
        .join(&pair.helper.iface.address());
    for _ in 0..2000 {
        assert_eq!(initiator.copy(ep, Way::Get, &mut [0; 8], offer(&mut pair.theirs)), Ok(0));
    }
    assert_eq!(initiator.try_send(ep, 0, 32 << 10), Post::Done);
}

#[test]
fn a_helper_that_is_refused_hands_its_chunk_back() {
    let (mut bytes, mut node) = (vec![0; LEN], open());
    let (mut helper, ep) = node.spawn(|address, parent| {
        refuse_attach(libc::EPERM);
        let mut bytes = pattern::bytes(3, LEN);
        let (mut node, ep) = open().join(&address);
        parent.send(&offer(&mut bytes));
        node.expect(ep, 0, 8);
        (0..10).for_each(|_| _ = node.round());
        parent.send(&node.counter("helped_bytes"));
        parent.recv::<()>();
    });
    let token = node.start(ep, Way::Get, Span::of_mut(&mut bytes), helper.recv());
    node.send(ep, 0, 8);
    assert_eq!(helper.recv::<u64>(), 0);
    assert_eq!(node.finish(token), Ok(0));
    pattern::check(3, LEN, &bytes);
}

#[rstest]
fn transfers_that_race_with_a_helper_are_whole(#[values(false, true)] sleeps: bool) {
    let mut node = if sleeps { sleepy() } else { open() };
    let (mut helper, ep) = node.spawn(host);
    let (address, mut random): (u64, _) = (helper.recv(), fastrand::Rng::with_seed(1));
    let (mut source, mut target) = (vec![0; MIB], vec![0; MIB]);
    for seed in 0..300 {
        let len = random.usize(1..=MIB);
        let at = address + random.usize(..=MIB - len) as u64;
        pattern::fill(seed, &mut source[..len]);
        let put = node.start(ep, Way::Put, Span::of(&source[..len]), at);
        assert_eq!((node.copy(ep, Way::Get, &mut target[..len], at), node.finish(put)), (Ok(0), Ok(0)));
        assert!(source[..len] == target[..len], "transfer {seed}");
    }
    helper.send(&());
    helper.recv::<u64>();
    Child::join(helper);
}
