//! Zero-copy sends, and long messages whose bodies the receiver places.

use std::sync::Arc;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::node::Rest;
use rucx_test::pattern;
use ucs::Status;
use ucs::mem::{Gate, Span};
use uct::{Access, Atomic, Caps, Ep, Features, Local, Remote, Token};

use crate::rig::{Rig, Side};
use crate::subject::*;

const HEADER: [u8; 24] = [0x5a; 24];

fn post(rig: &mut Rig, side: Side, header: &[u8], payload: Local<'_>) -> Result<Token, Status> {
    // SAFETY: the payload is the rig's, and tests leave it alone until the post completes.
    rig.post(side, |ep, token| unsafe { ep.send_zcopy(header, payload, token) })
}

/// The length of a payload that cannot arrive whole.
fn long(rig: &Rig) -> usize {
    rig.caps().max_send + (300 << 10)
}

/// A long message with a short one behind it. Returns the long one's payload.
fn send_long_then_short(rig: &mut Rig, side: Side) -> Vec<u8> {
    let len = long(rig);
    let source = rig.region(side, 1, len, Access::LOCAL_READ);
    post(rig, side, &HEADER, source.local(0, len)).unwrap();
    rig.send(side, 2, 50);
    source.bytes()
}

#[apply(every_transport)]
fn an_operation_that_the_caps_lack_is_unsupported(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let (caps, region) = (rig.caps(), rig.region(client, 0, 8, Access::all()));
    let (local, remote): (_, Remote) = (region.local(0, 8), region.remote(0));
    let mut refuses =
        |lacking: bool, post: &dyn Fn(&mut uct::AnyEp<'_>, Token) -> Result<uct::Post, Status>| {
            assert!(!lacking || rig.post(client, post) == Err(Status::Unsupported));
        };
    let lacks = |feature| !caps.features.contains(feature);
    // SAFETY: the memory is the rig's, and nothing else uses it.
    unsafe {
        refuses(caps.max_zcopy == 0, &|ep, token| ep.send_zcopy(b"", local, token));
        refuses(lacks(Features::PLACEMENT), &|ep, token| ep.receive_rest(local, token));
        refuses(lacks(Features::RMA), &|ep, token| ep.put(local, remote, token));
        refuses(lacks(Features::RMA), &|ep, token| ep.get(local, remote, token));
    }
    refuses(lacks(Features::ATOMIC), &|ep, token| ep.atomic(Atomic::Add(1), remote, token));
    rig.exchange(client, server);
}

#[apply(with_zcopy)]
fn header_and_payload_arrive_as_one_message_in_order_with_copied_ones(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let caps = rig.caps();
    let max = caps.max_zcopy.min(3 << 20);
    let source = rig.region(client, 1, max + 1, Access::LOCAL_READ);
    let bytes = source.bytes();
    let totals = [64, 65, 1000, 4000, 4096, 4097, caps.max_send, caps.max_send + 1, max - 1, max];
    let mut expected = Vec::new();
    for total in totals.into_iter().filter(|&total| total <= max) {
        for header_len in [0, 1, Caps::MAX_HEADER] {
            let mut header = pattern::bytes(total as u64, header_len);
            post(&mut rig, client, &header, source.local(1, total - header_len)).unwrap();
            expected.push([&header, &bytes[1..=total - header_len]].concat());
            header.fill(0);
            rig.send(client, 9, 10);
        }
    }
    for message in expected {
        assert!(rig.recv(server) == message, "a message of {} bytes differs", message.len());
        rig.expect(server, 9, 10);
    }
}

#[apply(with_zcopy)]
fn a_payload_of_many_spans_is_one_message_where_bodies_are_placed_and_is_refused_elsewhere(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let source = rig.region(client, 1, 300_000, Access::LOCAL_READ);
    // More than one system call takes.
    let spans = Vec::from_iter((0..3000).rev().map(|index| source.span.slice(100 * index, 100)));
    if !rig.caps().features.contains(Features::PLACEMENT) {
        return assert_eq!(post(&mut rig, client, &HEADER, spans[..2].into()), Err(Status::Unsupported));
    }
    (0..3).for_each(|_| _ = post(&mut rig, client, &HEADER, spans[..].into()).unwrap());
    let expected = [&HEADER[..], &Vec::from_iter(source.bytes().rchunks(100)).concat()].concat();
    (0..3).for_each(|_| assert!(rig.recv(server) == expected));
}

#[apply(with_zcopy)]
fn the_payload_is_free_once_the_send_completes(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let len = rig.caps().max_zcopy.min(100_000);
    let source = rig.region(client, 0, len, Access::LOCAL_READ);
    for seed in 0..40 {
        source.overwrite(seed);
        let token = post(&mut rig, client, b"", source.local(0, len)).unwrap();
        assert_eq!(rig.finish(client, token), Ok(0));
    }
    (0..40).for_each(|seed| rig.expect(server, seed, len));
}

#[apply(with_zcopy)]
fn a_header_or_a_message_over_its_limit_is_refused(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let source = rig.region(client, 0, 8, Access::LOCAL_READ);
    let mut payload = source.local(0, 8);
    assert_eq!(post(&mut rig, client, &[0; Caps::MAX_HEADER + 1], payload), Err(Status::InvalidParam));
    // A refused post touches nothing, so the span need not be real.
    payload.span = Span::new(payload.span.as_ptr(), rig.caps().max_zcopy);
    assert_eq!(post(&mut rig, client, b"x", payload), Err(Status::InvalidParam));
    rig.exchange(client, server);
}

#[apply(with_zcopy)]
fn nothing_reads_a_payload_after_a_close_has_ended_or_a_drop_has_returned(
    subject: Subject,
    #[values(false, true)] drop: bool,
) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let len = rig.caps().max_zcopy.min(6 << 20);
    let source = rig.region(client, 1, len, Access::LOCAL_READ);
    rig.nodes[server.node].paused = true;
    for _ in 0..4 {
        // SAFETY: the payload is left alone until the endpoint is gone.
        let post =
            |ep: &mut uct::AnyEp<'_>, token| unsafe { ep.send_zcopy(b"", source.local(0, len), token) };
        let _ = rig.nodes[client.node].try_post(client.ep, post).unwrap();
    }
    if drop {
        rig.drop_node(client.node);
    } else {
        rig.close(client);
        rig.ended(client);
    }
    source.overwrite(2);

    rig.nodes[server.node].paused = false;
    rig.ended(server);
    let cut_short = rig.nodes[server.node].placed.iter().filter(|placed| placed.is_err()).count();
    for _ in cut_short..rig.unread(server) {
        rig.expect(server, 1, len);
    }
}

#[apply(with_placement)]
fn a_body_that_is_not_asked_for_is_dropped_and_the_head_holds_the_header(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.nodes[server.node].rest = Rest::Ignore;
    let payload = send_long_then_short(&mut rig, client);
    let head = rig.recv(server);
    assert!(head.len() < payload.len() && payload.starts_with(head.strip_prefix(&HEADER).unwrap()));
    rig.expect(server, 2, 50);
}

#[apply(with_placement)]
fn bytes_past_the_end_of_the_target_are_dropped(subject: Subject, #[values(0, 1000)] room: usize) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.nodes[server.node].rest = Rest::TakeOnly(room);
    let payload = send_long_then_short(&mut rig, client);
    let message = rig.recv(server);
    let kept = message[HEADER.len()..].iter().zip(&payload).take_while(|(got, sent)| got == sent).count();
    assert!((room..payload.len()).contains(&kept));
    assert!(message[HEADER.len() + kept..].iter().all(|&byte| byte == 0));
    assert_eq!(rig.nodes[server.node].placed, [Ok(0)]);
    rig.expect(server, 2, 50);
}

#[apply(with_placement)]
fn a_closed_gate_keeps_a_body_out_of_its_target(subject: Subject, #[values(false, true)] closed: bool) {
    let (mut rig, client, server) = Rig::pair(subject);
    let gate = Arc::new(Gate::default());
    if closed {
        gate.close();
    }
    rig.nodes[server.node].rest = Rest::TakeThrough(gate);
    let payload = send_long_then_short(&mut rig, client);
    let message = rig.recv(server);
    let expected = if closed { (Err(Status::InvalidAddress), &[0; 64][..]) } else { (Ok(0), &payload[..]) };
    assert_eq!(rig.nodes[server.node].placed, [expected.0]);
    assert!(message.ends_with(expected.1));
    rig.expect(server, 2, 50);
}

#[apply(with_placement)]
fn zeros_are_sent_once_the_payloads_gate_has_closed(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let len = long(&rig);
    let (source, gate) = (rig.region(client, 1, len, Access::LOCAL_READ), Arc::new(Gate::default()));
    let mut payload = source.local(0, len);
    payload.gate = Some(&gate);
    gate.close();
    let token = post(&mut rig, client, &HEADER, payload).unwrap();
    rig.send(client, 3, 50);
    assert_eq!(rig.finish(client, token), Err(Status::InvalidAddress));

    assert!(rig.recv(server) == [&HEADER, &vec![0; len][..]].concat());
    rig.expect(server, 3, 50);
}

#[apply(with_placement)]
fn a_close_in_the_middle_of_a_body_completes_its_placement(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let len = rig.caps().max_zcopy.min(24 << 20);
    let source = rig.region(client, 1, len, Access::LOCAL_READ);
    post(&mut rig, client, b"", source.local(0, len)).unwrap();
    rig.nodes[server.node].paused = true;
    rig.get("the head", |rig| {
        let node = &mut rig.nodes[server.node];
        node.step();
        (!node.in_flight.is_empty() || !node.placed.is_empty()).then_some(())
    });
    rig.close(server);
    rig.nodes[server.node].paused = false;
    assert!(rig.ended(server).is_none());
    assert!(matches!(rig.nodes[server.node].placed[..], [Ok(0) | Err(Status::Canceled)]));
    rig.ended(client);
}
