//! Credits, batching and small devices, on the fake, which fails any queue that overflows.

use rstest::rstest;
use rucx_test::node::message;
use rucx_test::{Node, assert_says, pattern, wait};
use ucs::Status;
use ucs::mem::Access;
use uct::ib::fake::{Card, Fabric};
use uct::{Atomic, Ep, Event, Features, Iface, IfaceParams, Post, RegisterFlags, Token, Transport};

use crate::pages::Pages;
use crate::rig::{CONNECTIONS, DATAGRAMS, RcNode, Strict, local, open_with, register, remote};

fn small(name: &str, lid: u16) -> Card {
    let mut card = Card::infiniband(name, lid);
    (card.max_qp_wr, card.max_srq_wr, card.max_cqe, card.max_inline, card.max_rd_atomic) =
        (16, 16, 48, 20, 1);
    card
}

/// Its receive queue has little more room than forty peers need.
fn cramped(name: &str, lid: u16) -> Card {
    let mut card = small(name, lid);
    (card.max_srq_wr, card.max_cqe) = (192, 400);
    card
}

/// Work requests, doorbells and signalled sends that `body` costs.
fn cost(node: &mut Node, body: impl FnOnce(&mut Node)) -> [u64; 3] {
    let read = |node: &Node| ["work_requests", "doorbells", "signalled"].map(|name| node.counter(name));
    let before = read(node);
    body(node);
    let after = read(node);
    [0, 1, 2].map(|index| after[index] - before[index])
}

/// Two nodes that are too patient to probe each other during a test.
fn quiet_pair(fabric: &Strict, settings: &[(&str, &str)]) -> (Node, Node) {
    let quiet =
        |name, lid| open_with(fabric.domain(Card::infiniband(name, lid), settings), 0, wait::DEADLINE * 60);
    (quiet("a", 1), quiet("b", 2))
}

#[test]
fn a_ping_pong_costs_one_request_a_message_and_one_signal_in_64() {
    let fabric = Strict::default();
    let (mut a, mut b) = quiet_pair(&fabric, &[]);
    let (ours, theirs) = a.link(&mut b);
    let spent = cost(&mut a, |a| {
        for seed in 0..320 {
            a.send(ours, seed, 8);
            b.expect(theirs, seed, 8);
            b.send(theirs, seed, 8);
            a.expect(ours, seed, 8);
        }
    });
    assert_eq!(spent, [320, 320, 5]);
    (0..100).for_each(|_| _ = a.round());
    assert_eq!(a.counter("yields"), 0, "a card needs no processor");
}

#[rstest]
#[case::by_default("8", 9)]
#[case::unless_that_is_turned_off("inf", 100)]
fn a_burst_shares_a_packet(#[case] burst: &str, #[case] requests: u64) {
    let fabric = Strict::default();
    let (mut a, mut b) = quiet_pair(&fabric, &[("RC_TX_BURST", burst)]);
    let (ours, theirs) = a.link(&mut b);
    let spent = cost(&mut a, |a| {
        let tokens = Vec::from_iter((0..100).map(|seed| a.post(ours, message(seed, 8))));
        tokens.into_iter().for_each(|token| assert_eq!(a.finish(token), Ok(0)));
    });
    assert_eq!(spent, [requests, requests, requests / 64]);
    (0..100).for_each(|seed| b.expect(theirs, seed, 8));
}

#[test]
fn a_chain_of_puts_shares_a_doorbell_and_a_signal() {
    let fabric = Strict::default();
    let (mut a, mut b) = quiet_pair(&fabric, &[("RC_TX_BURST", "0")]);
    let ep = a.connect(&b.iface.address(), b"").unwrap();
    a.send(ep, 0, 8);
    b.accept();
    let (source, target) = (Pages::new(1, 16 * 4096), Pages::new(2, 16 * 4096));
    let from = register(&*a.md, source.0, Access::LOCAL_READ, RegisterFlags::EXACT).unwrap();
    let to = register(&*b.md, target.0, Access::REMOTE_WRITE, RegisterFlags::EXACT).unwrap();
    let spent = cost(&mut a, |a| {
        let put = |index: usize| {
            let [source, target] = [source.0, target.0].map(|span| span.slice(index * 4096, 4096));
            // SAFETY: the pages outlive the post.
            a.post(ep, |ep, token| unsafe { ep.put(local(source, &from), remote(target, &to), token) })
        };
        Vec::from_iter((0..16).map(put)).into_iter().for_each(|token| assert_eq!(a.finish(token), Ok(0)));
    });
    assert_eq!(spent, [16, 2, 2]);
    target.check(1);
}

#[test]
fn a_send_without_a_token_goes_out_at_once_with_all_before_it() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let (ours, theirs) = a.link(&mut b);
    (0..20).for_each(|seed| _ = a.post(ours, message(seed, 8)));
    assert_eq!(message(20, 8)(&mut a.iface.ep(ours), Token::NONE), Ok(Post::Done));
    (0..=20).for_each(|seed| b.expect(theirs, seed, 8));
}

#[test]
fn sends_that_are_chained_in_the_middle_of_a_round_go_out_at_its_end() {
    let fabric = Strict::default();
    let (mut a, mut b) = quiet_pair(&fabric, &[]);
    let (ours, theirs) = a.link(&mut b);
    b.send(theirs, 0, 8);
    wait::until("the message", || matches!(a.iface.poll(), Some(Event::Message { .. })));
    (0..20).for_each(|seed| _ = a.post(ours, message(seed, 8)));
    a.round();
    (0..20).for_each(|seed| b.expect(theirs, seed, 8));
}

#[test]
fn a_flood_at_a_receiver_that_never_polls_leaves_room_for_other_peers() {
    let fabric = Strict::default();
    let mut receiver = fabric.node(Card::infiniband("receiver", 9), &[]);
    let (mut greedy, mut modest) = fabric.pair(&[("RC_TX_BURST", "inf")]);
    let (flooded, _) = greedy.link(&mut receiver);
    let mut sent = 0;
    while greedy.post_if_room(flooded, message(sent, 8000)).is_some() {
        greedy.round();
        sent += 1;
    }
    assert_eq!(sent, 128);

    // A flush completes only once the peer's device has taken everything. A third of the reserve is left to take.
    let ep = modest.connect(&receiver.iface.address(), b"").unwrap();
    (0..80).for_each(|seed| modest.send(ep, seed, 8000));
    assert_eq!(modest.run(ep, |ep, token| ep.flush(token)), Ok(0));
    receiver.get("all messages", |receiver| (receiver.messages.len() == 128 + 80).then_some(()));
}

#[rstest]
#[case::small_queues(cramped("a", 1), cramped("b", 2), "384", None)]
#[case::no_reserve(Card::infiniband("a", 1), Card::infiniband("b", 2), "0", None)]
#[case::no_more_memory_to_pin(Card::infiniband("a", 1), Card::infiniband("b", 2), "384", Some(0))]
fn many_endpoints_all_get_their_messages_through_with(
    #[case] ours: Card,
    #[case] theirs: Card,
    #[case] reserve: &str,
    #[case] pinned: Option<usize>,
) {
    const EACH: u64 = 60;
    let fabric = Strict::default();
    let [mut a, mut b] = [ours, theirs].map(|card| fabric.node(card, &[("RC_RX_QUEUE_LEN", reserve)]));
    let links = Vec::from_iter((0..40).map(|_| {
        let link = a.link(&mut b);
        b.round();
        link
    }));
    pinned.into_iter().for_each(|bytes| fabric.limit_pinned(bytes));
    let (mut sent, mut received) = (vec![[0; 2]; links.len()], vec![[0; 2]; links.len()]);
    let (mut random, len) = (fastrand::Rng::with_seed(1), |seed: u64| seed as usize * 997 % 8000);
    wait::until("every message", || {
        // A stalled fabric makes every request of every endpoint outstanding at once.
        fabric.hold(random.u8(..4) == 0);
        for (side, node) in [&mut a, &mut b].into_iter().enumerate() {
            let eps = Vec::from_iter(links.iter().map(|&(ours, theirs)| [ours, theirs][side]));
            for (&ep, sent) in eps.iter().zip(&mut sent) {
                while sent[side] < EACH
                    && node.post_if_room(ep, message(sent[side], len(sent[side]))).is_some()
                {
                    sent[side] += 1;
                }
            }
            (0..random.u8(..6)).for_each(|_| _ = node.round());
            for (ep, data) in node.messages.drain(..) {
                let next = &mut received[eps.iter().position(|&other| other == ep).unwrap()][side];
                pattern::check(*next, len(*next), &data);
                *next += 1;
            }
            assert!(node.ended.is_empty(), "{:?}", node.ended);
        }
        received.iter().all(|&counts| counts == [EACH; 2])
    });
    fabric.hold(false);
    links.iter().for_each(|&(ours, _)| a.close(ours));
    wait::until("every endpoint to end", || {
        [&mut a, &mut b].into_iter().for_each(|node| _ = node.round());
        a.ended.len() + b.ended.len() == 2 * links.len()
    });
}

#[test]
fn any_number_of_peers_fill_their_windows_at_a_receiver_that_never_polls_in_little_memory() {
    const PEERS: usize = 300;
    let fabric = Strict::default();
    let (mut sender, mut receiver) = quiet_pair(&fabric, &[("RC_TX_BURST", "inf")]);
    let mut sent = 0;
    for _ in 0..PEERS {
        let ep = sender.connect(&receiver.iface.address(), b"").unwrap();
        sender.send(ep, 0, 8000);
        sent += 1;
        while sender.post_if_room(ep, message(0, 8000)).is_some() {
            sender.round();
            sent += 1;
        }
    }
    // This waits until the receiver's device has taken every packet.
    drop(sender);
    assert!(receiver.counter("receive_buffers") <= 3 * PEERS as u64 + 384 + 2 * 64);
    receiver.until("all messages", |receiver| receiver.messages.len() == sent);
}

#[test]
fn a_peer_that_turns_busy_gets_the_window_of_those_that_have_fallen_silent() {
    let fabric = Strict::default();
    let (mut sender, mut receiver) = fabric.pair(&[("RC_TX_BURST", "inf")]);
    let (late, _) = *[(); 20].map(|()| sender.link(&mut receiver)).last().unwrap();
    let mut burst = || {
        let sent = (0..).take_while(|_| sender.post_if_room(late, message(0, 8000)).is_some()).count();
        for _ in 0..4 {
            [&mut receiver, &mut sender].into_iter().for_each(|node| _ = node.round());
        }
        receiver.messages.clear();
        sent
    };
    assert!(burst() < 4);
    wait::until("its window to grow", || burst() >= 64);
}

#[test]
fn a_receive_queue_that_has_no_room_for_a_peer_refuses_it_and_says_why() {
    let fabric = Strict::default();
    let (mut a, b) = (fabric.node(small("a", 1), &[]), fabric.node(Card::infiniband("b", 2), &[]));
    let error = (0..10).find_map(|_| a.connect(&b.iface.address(), b"").err()).unwrap();
    assert_says(&error, &["no room for another peer", "UCX_TLS"]);
}

#[test]
fn one_round_takes_all_that_has_arrived() {
    let fabric = Strict::default();
    let (mut a, mut b) = fabric.pair(&[]);
    let (ours, _) = a.link(&mut b);
    (0..100).for_each(|seed| a.send(ours, seed, 8));
    b.round();
    assert_eq!(b.messages.len(), 100);
}

#[test]
fn peers_that_take_nothing_leave_requests_and_buffers_for_one_that_does() {
    let fabric = Strict::default();
    let scarce =
        fabric.domain(Card::infiniband("sender", 1), &[("RC_TX_CQ_LEN", "256"), ("RC_TX_BURST", "inf")]);
    let mut sender = open_with(scarce, 0, wait::DEADLINE * 60);
    let mut deaf = fabric.node(Card::infiniband("deaf", 2), &[("RC_RX_QUEUE_LEN", "64")]);
    let mut living = fabric.node(Card::infiniband("living", 3), &[]);
    let (ours, theirs) = sender.link(&mut living);
    for (ep, _) in [(); 20].map(|()| sender.link(&mut deaf)) {
        while sender.post_if_room(ep, message(0, 1000)).is_some() {
            sender.round();
        }
    }
    for seed in 0..300 {
        sender.send(ours, seed, 1000);
        living.expect(theirs, seed, 1000);
    }
    drop(deaf);
}

#[test]
fn a_flush_needs_no_request_once_the_peer_has_read_everything_even_if_it_has_closed_since() {
    let fabric = Strict::default();
    let (mut a, mut b) = quiet_pair(&fabric, &[]);
    let (ours, theirs) = a.link(&mut b);
    assert_eq!(cost(&mut a, |a| assert_eq!(a.iface.ep(ours).flush(Token(u64::MAX)), Ok(Post::Done))), [0; 3]);

    a.send(ours, 3, 8);
    b.expect(theirs, 3, 8);
    b.close(theirs);
    b.end(theirs);
    assert_eq!(a.run(ours, |ep, token| ep.flush(token)), Ok(0));
}

#[test]
fn the_caps_leave_out_what_the_device_lacks() {
    let fabric = Strict::default();
    let mut plain = small("a", 1);
    (plain.max_sge, plain.atomics, plain.max_inline, plain.ports[0].max_message) = (1, false, 0, 1 << 16);
    let (mut a, mut b) = (fabric.node(plain, &[]), fabric.node(Card::infiniband("b", 2), &[]));
    let caps = a.iface.caps();
    assert_eq!(
        (caps.features, caps.max_zcopy, caps.max_rma),
        (Features::RMA | Features::CHECKED_RMA, 0, 1 << 16)
    );
    let ((ep, _), pages) = (a.link(&mut b), Pages::new(1, 1 << 16));
    let registration = register(&*b.md, pages.0, Access::REMOTE_READ, RegisterFlags::EXACT).unwrap();
    let source = remote(pages.0, &registration);
    pattern::check(1, 1 << 16, &a.read(ep, source, 1 << 16).unwrap());
    assert_eq!(a.iface.ep(ep).atomic(Atomic::Add(1), source, Token(1)), Err(Status::Unsupported));
}

#[test]
fn a_device_that_is_too_small_says_so() {
    let fabric = Strict::default();
    let (mut tiny, mut no_srq) = (small("tiny", 1), small("no_srq", 2));
    (tiny.max_qp_wr, no_srq.max_srq_wr) = (4, 0);
    let domains = fabric.domains(&[tiny, no_srq], &[]).unwrap();
    let error = domains[0].open_iface(&domains[0].resources()[0], &IfaceParams::default()).err().unwrap();
    assert_says(&error, &["tiny:1", "too short for rc_verbs"]);
    assert!(domains[1].resources().iter().all(|resource| resource.transport != Transport::Rc));
}

#[rstest]
fn a_port_is_polled_only_while_it_has_endpoints(#[values(CONNECTIONS, DATAGRAMS)] transport: Transport) {
    let fabric = Strict::default();
    let [mut a, mut b] =
        [("a", 1), ("b", 2)].map(|(name, lid)| fabric.node_on(transport, Card::infiniband(name, lid)));
    let polls = |node: &mut Node| {
        let before = Fabric::polls();
        (0..100).for_each(|_| _ = node.round());
        Fabric::polls() - before
    };
    assert_eq!([polls(&mut a), polls(&mut b)], [0; 2]);
    for _ in 0..2 {
        let (ours, theirs) = a.link(&mut b);
        assert!(polls(&mut a) >= 100 && polls(&mut b) >= 100);
        a.close(ours);
        wait::until("both ports to be left alone", || polls(&mut a) + polls(&mut b) == 0);
        assert!(a.ended.contains_key(&ours) && b.ended.contains_key(&theirs));
    }
}
