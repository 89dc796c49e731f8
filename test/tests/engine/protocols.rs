//! Every protocol carries every size and shape, whichever of message and receive comes first.

use std::collections::BTreeSet;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::raw::EndpointId;
use ucp::{Protocol, Status};

use crate::everywhere;
use crate::rig::{A, B, Buffer, Fabric, Rig, Shape};

const SHAPES: [Shape; 4] = [Shape::Contiguous, Shape::Scattered, Shape::Callbacks, Shape::Device];
const MIB: usize = 1 << 20;

/// Settings under which each protocol has its turn.
const SETTINGS: [&[(&str, &str)]; 6] = [
    &[],
    &[("RNDV_THRESH", "inf")],
    &[("RNDV_THRESH", "3000"), ("RNDV_SCHEME", "get_zcopy")],
    &[("RNDV_THRESH", "3000"), ("RNDV_SCHEME", "put_zcopy")],
    &[("RNDV_THRESH", "3000"), ("RNDV_SCHEME", "am")],
    &[("RNDV_THRESH", "0"), ("ZCOPY_THRESH", "1")],
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum First {
    Receive,
    Message,
}

/// Sends `out` into `room`, and returns how the send and the receive ended, and the length reported.
fn transfer(
    rig: &mut Rig,
    endpoint: EndpointId,
    first: First,
    out: &mut Buffer,
    room: &mut Buffer,
) -> ([Result<(), Status>; 2], usize) {
    let early = (first == First::Receive).then(|| rig.engine(B).tag_receive(5, !0, room.sink(), 11));
    let send = rig.engine(A).tag_send(endpoint, 5, out.source(), 12).unwrap();
    let receive = early.unwrap_or_else(|| {
        let probed = rig.get("the message", |rig| rig.engine(B).tag_probe(5, !0, false));
        assert_eq!(probed.len, out.bytes().len());
        rig.engine(B).tag_receive(5, !0, room.sink(), 11)
    });
    let (sent, received) = (rig.wait(A, send), rig.wait(B, receive));
    assert_eq!((sent.cookie, received.cookie, received.tag), (12, 11, 5));
    ([sent.result, received.result], received.len)
}

#[track_caller]
fn check(rig: &mut Rig, endpoint: EndpointId, first: First, len: usize, [from, to]: [Shape; 2]) {
    let (mut out, mut room) =
        (Buffer::pattern(len as u64, len).shaped(from), Buffer::room(len + 1).shaped(to));
    assert_eq!(
        transfer(rig, endpoint, first, &mut out, &mut room),
        ([Ok(()); 2], len),
        "{first:?}, {from:?} to {to:?}"
    );
    pattern::check(len as u64, len, &room.bytes()[..len]);
    assert_eq!(room.bytes()[len], Buffer::UNTOUCHED);
}

/// Each size at which the protocol or the number of fragments changes, and one byte either side.
fn edges(rig: &mut Rig, endpoint: EndpointId, fabric: Fabric) -> BTreeSet<usize> {
    let max_send = match fabric.profile() {
        Some(profile) => profile.caps.max_send,
        None => {
            let (domain, resource) =
                rucx_test::transport::domain(&rucx_test::transport::options(fabric.transport()));
            uct::Iface::caps(&domain.open_iface(&resource, &Default::default()).unwrap()).max_send
        }
    };
    let thresholds = rig
        .engine(A)
        .endpoint_info(endpoint)
        .unwrap()
        .protocols
        .into_iter()
        .map(|range| *range.sizes.start());
    // The inline limit, and what fits one message after each length of header.
    let others = [33, max_send - 25, max_send - 10, max_send - 9, max_send];
    thresholds.chain(others).flat_map(|edge| [edge.saturating_sub(1), edge, edge + 1]).collect()
}

#[apply(everywhere)]
fn each_size_at_a_threshold_uses_its_protocol_and_arrives(fabric: Fabric) {
    let mut used = Vec::new();
    for settings in SETTINGS {
        let (mut rig, endpoint) = Rig::connected(fabric, settings);
        rig.catch_up(endpoint);
        for len in edges(&mut rig, endpoint, fabric) {
            for first in [First::Receive, First::Message] {
                let before = rig.engine(A).endpoint_info(endpoint).unwrap();
                check(&mut rig, endpoint, first, len, [Shape::Contiguous; 2]);
                let after = rig.engine(A).endpoint_info(endpoint).unwrap().counters;
                let counted =
                    |protocol| after.sent_by(protocol).messages - before.counters.sent_by(protocol).messages;
                let planned =
                    before.protocols.iter().find(|range| range.sizes.contains(&len)).unwrap().protocol;
                // A short message that meets a full lane is queued, and then counts as eager.
                let queued = if planned == Protocol::Short { counted(Protocol::Eager) } else { 0 };
                assert_eq!(
                    counted(planned) + queued,
                    1,
                    "{len} bytes by {planned} with {settings:?}: {after:?}"
                );
                used.extend(Some(planned).filter(|_| queued == 0));
            }
        }
    }
    for protocol in [Protocol::Short, Protocol::Eager, Protocol::RendezvousCopy] {
        assert!(used.contains(&protocol), "{protocol}");
    }
    for protocol in [Protocol::RendezvousGet, Protocol::RendezvousPut] {
        assert_eq!(used.contains(&protocol), fabric.has_rma(), "{protocol}");
    }
}

#[apply(everywhere)]
fn sixty_four_mebibytes_arrive_by_each_protocol(fabric: Fabric) {
    let len = if fabric.profile().is_some() { 3 * MIB } else { 64 * MIB };
    let (mut out, mut room) = (Buffer::pattern(3, len), Buffer::room(len));
    let schemes = if fabric.has_rma() { &["get_zcopy", "put_zcopy", "am"][..] } else { &["am"] };
    let rendezvous = schemes.iter().map(|&scheme| vec![("RNDV_SCHEME", scheme)]);
    for settings in rendezvous.chain([vec![("RNDV_THRESH", "inf"), ("UNEXPECTED_BUDGET", "256m")]]) {
        let (mut rig, endpoint) = Rig::connected(fabric, &settings);
        for first in [First::Receive, First::Message] {
            room.bytes_mut().fill(0);
            assert_eq!(transfer(&mut rig, endpoint, first, &mut out, &mut room), ([Ok(()); 2], len));
            assert!(room.bytes() == out.bytes(), "{settings:?}, {first:?}");
        }
    }
}

#[apply(everywhere)]
fn any_shape_of_send_matches_any_shape_of_receive(fabric: Fabric) {
    for settings in SETTINGS {
        let (mut rig, endpoint) = Rig::connected(fabric, settings);
        for shapes in SHAPES.into_iter().flat_map(|from| SHAPES.map(|to| [from, to])) {
            for len in [0, 1, 2999, 70_001] {
                check(&mut rig, endpoint, First::Receive, len, shapes);
                check(&mut rig, endpoint, First::Message, len, shapes);
            }
        }
    }
}

#[apply(everywhere)]
fn a_truncated_receive_leaves_the_endpoint_usable(fabric: Fabric) {
    for settings in SETTINGS {
        let (mut rig, endpoint) = Rig::connected(fabric, settings);
        for (len, capacity) in [(8, 0), (8, 7), (2000, 100), (200_000, 0), (200_000, 150_000)] {
            for (first, shape) in
                [First::Receive, First::Message].into_iter().flat_map(|first| SHAPES.map(|it| (first, it)))
            {
                let (mut out, mut room) = (Buffer::pattern(9, len), Buffer::room(capacity).shaped(shape));
                let outcome = transfer(&mut rig, endpoint, first, &mut out, &mut room);
                assert_eq!(
                    outcome,
                    ([Ok(()), Err(Status::Truncated)], len),
                    "{settings:?}, {first:?}, {shape:?}"
                );
                pattern::check(9, capacity, room.bytes());
            }
        }
        rig.catch_up(endpoint);
    }
}

#[apply(everywhere)]
fn a_failing_callback_or_copy_fails_only_its_own_message(
    fabric: Fabric,
    #[values(Shape::Callbacks, Shape::Device)] shape: Shape,
) {
    const LEN: usize = 1_300_000;
    for threshold in ["inf", "0"] {
        let (mut rig, endpoint) = Rig::connected(fabric, &[("RNDV_THRESH", threshold)]);
        let (mut out, mut room) =
            (Buffer::pattern(1, LEN).breaking_at(1_200_000).shaped(shape), Buffer::room(LEN));
        assert_eq!(
            transfer(&mut rig, endpoint, First::Receive, &mut out, &mut room).0,
            [Err(Status::NoElement); 2]
        );
        let (mut out, mut room) =
            (Buffer::pattern(1, LEN), Buffer::room(LEN).breaking_at(1_200_000).shaped(shape));
        assert_eq!(
            transfer(&mut rig, endpoint, First::Receive, &mut out, &mut room).0,
            [Ok(()), Err(Status::NoElement)]
        );
        check(&mut rig, endpoint, First::Receive, 100_000, [shape; 2]);
    }
}

#[rstest]
fn a_transport_that_cannot_reach_memory_falls_back_to_copying(
    #[values("get_zcopy", "put_zcopy")] scheme: &str,
    #[values(A, B)] side: usize,
    #[values(true, false)] by_registration: bool,
) {
    let (mut rig, endpoint) = Rig::connected(Fabric::SimVerbs, &[("RNDV_SCHEME", scheme)]);
    let initiator = if scheme == "get_zcopy" { B } else { A };
    if by_registration {
        rig.node(side).domain.as_ref().unwrap().fail_registrations(true);
    } else {
        rig.node(initiator).domain.as_ref().unwrap().refuse_rma(true);
    }
    check(&mut rig, endpoint, First::Receive, 3 * MIB, [Shape::Contiguous; 2]);
    let counters = rig.engine(A).endpoint_info(endpoint).unwrap().counters;
    assert_eq!(counters.sent_by(Protocol::RendezvousCopy).bytes, 3 * MIB as u64);
    assert!(rig.nodes.iter().all(|node| node.domain.as_ref().unwrap().registered_bytes() == 0));
}
