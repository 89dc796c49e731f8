//! Which message goes to which receive, and when a send is over.

use std::panic::{AssertUnwindSafe, catch_unwind};

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::{Protocol, Status};

use crate::everywhere;
use crate::rig::{A, B, Buffer, Fabric, Rig, op};

/// One of each protocol, under a threshold of 100,000.
const SIZES: [usize; 3] = [8, 50_000, 200_000];
const THRESHOLD: &[(&str, &str)] = &[("RNDV_THRESH", "100000")];

#[apply(everywhere)]
fn messages_of_mixed_protocols_match_in_the_order_sent(
    fabric: Fabric,
    #[values(true, false)] posted_first: bool,
) {
    let (mut rig, endpoint) = Rig::connected(fabric, THRESHOLD);
    let len = |index: usize| SIZES[index * 7 % 3] + index;
    let mut outs: Vec<_> = (0..12).map(|index| Buffer::pattern(index as u64, len(index))).collect();
    let mut rooms: Vec<_> = (0..12).map(|_| Buffer::room(300_000)).collect();
    let mut post = |rig: &mut Rig| {
        rooms
            .iter_mut()
            .map(|room| rig.engine(B).tag_receive(0x100, !0xff, room.sink(), 0))
            .collect::<Vec<_>>()
    };
    let early = posted_first.then(|| post(&mut rig));
    let sends: Vec<_> = (0x100..)
        .zip(&mut outs)
        .map(|(tag, out)| rig.engine(A).tag_send(endpoint, tag, out.source(), 0))
        .collect();
    rig.catch_up(endpoint);
    for (index, receive) in early.unwrap_or_else(|| post(&mut rig)).into_iter().enumerate() {
        let completion = rig.finish(B, Ok(receive));
        assert_eq!(completion.tag, 0x100 + index as u64);
        pattern::check(index as u64, len(index), &rooms[index].bytes()[..completion.len]);
    }
    sends.into_iter().for_each(|send| _ = rig.finish(A, send));
}

#[apply(everywhere)]
fn a_synchronous_send_is_over_only_once_it_is_matched(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, THRESHOLD);
    for len in SIZES {
        let (mut out, mut room) = (Buffer::pattern(1, len), Buffer::room(len));
        let send = rig.engine(A).tag_send_sync(endpoint, 1, out.source(), 0).unwrap();
        rig.catch_up(endpoint);
        assert_eq!(rig.node(A).outcome(send), None);
        let receive = rig.engine(B).tag_receive(1, !0, room.sink(), 0);
        rig.finish(B, Ok(receive));
        rig.finish(A, Ok(send));
        pattern::check(1, len, room.bytes());
    }
}

#[apply(everywhere)]
fn a_claimed_message_is_hidden_from_probes_and_receives(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, THRESHOLD);
    for len in SIZES {
        let (mut out, mut room, mut other) = (Buffer::pattern(2, len), Buffer::room(len), Buffer::room(len));
        let send = rig.engine(A).tag_send(endpoint, 0x1234, out.source(), 0);
        let probed = rig.get("the message", |rig| rig.engine(B).tag_probe(0x1200, 0xff00, true));
        assert_eq!((probed.tag, probed.len, rig.engine(B).tag_probe(0, 0, false)), (0x1234, len, None));
        let rival = rig.engine(B).tag_receive(0, 0, other.sink(), 0);
        let receive = rig.engine(B).receive_message(probed.message, room.sink(), 0);
        rig.finish(B, receive);
        rig.finish(A, send);
        pattern::check(2, len, room.bytes());
        assert_eq!(rig.engine(B).receive_message(probed.message, room.sink(), 0), Err(Status::InvalidParam));
        rig.engine(B).cancel(op(rival));
        assert_eq!(rig.wait(B, rival).result, Err(Status::Canceled));
    }
}

#[apply(everywhere)]
fn an_unmatched_send_can_be_taken_back_and_a_matched_one_cannot(
    fabric: Fabric,
    #[values(8, 200_000)] len: usize,
) {
    let (mut rig, endpoint) = Rig::connected(fabric, THRESHOLD);
    let (mut out, mut room) = (Buffer::pattern(3, len), Buffer::room(len));
    for arrived in [false, true] {
        let send = rig.engine(A).tag_send_sync(endpoint, 1, out.source(), 0).unwrap();
        if arrived {
            rig.catch_up(endpoint);
        }
        rig.engine(A).cancel(op(send));
        assert_eq!(rig.wait(A, send).result, Err(Status::Canceled));
        rig.catch_up(endpoint);
        assert_eq!(rig.engine(B).tag_probe(0, 0, false), None);
    }
    let send = rig.engine(A).tag_send_sync(endpoint, 1, out.source(), 0).unwrap();
    let probed = rig.get("the message", |rig| rig.engine(B).tag_probe(1, !0, true));
    rig.engine(A).cancel(op(send));
    rig.catch_up(endpoint);
    let receive = rig.engine(B).receive_message(probed.message, room.sink(), 0);
    rig.finish(B, receive);
    rig.finish(A, Ok(send));
    pattern::check(3, len, room.bytes());
}

#[apply(everywhere)]
fn past_the_budget_payload_waits_and_envelopes_still_flow(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[("UNEXPECTED_BUDGET", "64k"), ("RNDV_THRESH", "inf")]);
    for round in 1..=3 {
        let mut outs: Vec<_> = (0..200).map(|seed| Buffer::pattern(seed, 1000)).collect();
        let sends: Vec<_> = (0..)
            .zip(&mut outs)
            .map(|(tag, out)| rig.engine(A).tag_send(endpoint, tag, out.source(), 0))
            .collect();
        rig.catch_up(endpoint);
        let sender = rig.engine(B).tag_probe(199, !0, false).unwrap().endpoint;
        let buffered = rig.engine(B).endpoint_info(sender).unwrap().unexpected_bytes;
        assert!((48_000..=65_536).contains(&buffered), "{buffered} bytes in round {round}");
        for tag in (0..200).rev() {
            let mut room = Buffer::room(1000);
            let receive = rig.engine(B).tag_receive(tag, !0, room.sink(), 0);
            rig.finish(B, Ok(receive));
            pattern::check(tag, 1000, room.bytes());
        }
        sends.into_iter().for_each(|send| _ = rig.finish(A, send));
        rig.catch_up(endpoint);
    }
    let counters = rig.engine(A).endpoint_info(endpoint).unwrap().counters;
    assert!(
        counters.sent_by(Protocol::RendezvousCopy).messages
            + counters.sent_by(Protocol::RendezvousGet).messages
            > 400
    );
}

#[apply(everywhere)]
fn a_tried_send_goes_whole_or_not_at_all(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, THRESHOLD);
    assert_eq!(rig.engine(A).try_tag_send(endpoint, 9, Buffer::room(200_000).source()), Ok(false));
    for tag in 0..5 {
        rig.until("room", |rig| {
            rig.engine(A).try_tag_send(endpoint, tag, Buffer::pattern(tag, 100).source()).unwrap()
        });
    }
    for tag in 0..5 {
        let mut room = Buffer::room(100);
        let receive = rig.engine(B).tag_receive(0, 0, room.sink(), 0);
        assert_eq!(rig.finish(B, Ok(receive)).tag, tag);
        pattern::check(tag, 100, room.bytes());
    }
    rig.catch_up(endpoint);
    assert_eq!(rig.engine(B).tag_probe(0, 0, false), None);
}

#[rstest]
fn rendezvous_envelopes_flow_however_many_wait(#[values(Fabric::Shm, Fabric::SimStream)] fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[("RNDV_THRESH", "0")]);
    let mut out = Buffer::pattern(1, 100);
    (0..5000).for_each(|tag| _ = rig.engine(A).tag_send(endpoint, tag, out.source(), 0));
    rig.catch_up(endpoint);
    assert_eq!(rig.engine(B).load().messages, 5000);
}

#[test]
fn a_dump_says_what_each_side_waits_for() {
    let (mut rig, endpoint) = Rig::connected(Fabric::Shm, THRESHOLD);
    let (mut out, mut room) = (Buffer::pattern(1, 200_000), Buffer::room(8));
    _ = rig.engine(A).tag_send(endpoint, 0xab, out.source(), 0);
    _ = rig.engine(B).tag_receive(0xac, !0, room.sink(), 0);
    rig.catch_up(endpoint);
    let (sender, receiver) = (rig.engine(A).dump(), rig.engine(B).dump());
    assert!(
        sender.contains("tag 0xab, 200000 bytes")
            && sender.contains("waits for the peer to post its receive"),
        "{sender}"
    );
    assert!(receiver.contains("wait for a message: 1\n  tag 0xac"), "{receiver}");
    assert!(receiver.contains("wait for a receive: 1\n  tag 0xab, 200000 bytes"), "{receiver}");
    rig.nodes.clear();
}

#[test]
fn neither_a_receive_nor_its_message_is_used_again_after_the_taker_has_panicked() {
    let (mut rig, endpoint) = Rig::connected(Fabric::Shm, &[]);
    let (mut out, mut room) = (Buffer::pattern(1, 8), Buffer::room(8));
    let is_posted = |rig: &mut Rig| rig.engine(B).dump().contains("tag 0x1 mask");
    // A round with cold work goes the general way, where there is no taker.
    let panicked = (0..1000).any(|_| {
        let receive = rig.engine(B).tag_receive(1, !0, room.sink(), 0);
        assert!(is_posted(&mut rig));
        let send = rig.engine(A).tag_send(endpoint, 1, out.source(), 0);
        let poll = AssertUnwindSafe(|| rig.engine(B).poll_with::<()>(|_| panic!("on purpose")));
        catch_unwind(poll).is_err() || {
            rig.finish(A, send);
            rig.finish(B, Ok(receive));
            false
        }
    });
    assert!(panicked && !is_posted(&mut rig));
    _ = rig.engine(A).tag_send(endpoint, 1, out.source(), 0).unwrap();
    rig.catch_up(endpoint);
    assert_eq!(rig.engine(B).load().messages, 1, "the last message alone waits");
}
