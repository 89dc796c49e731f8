//! Active messages.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::Status;
use ucp::raw::{AmFlags, AmPayload, CloseMode};

use crate::rig::{A, B, Buffer, Fabric, Rig, Shape};
use crate::{between_workers, everywhere};

#[apply(everywhere)]
fn header_and_data_arrive_eagerly_or_when_asked_for(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[("RNDV_THRESH", "100000")]);
    let longest = rig.engine(A).max_am_header();
    let cases = [AmFlags::empty(), AmFlags::EAGER, AmFlags::RENDEZVOUS].into_iter();
    for (flags, len) in cases.flat_map(|flags| [0, 8, 50_000, 300_000].map(|len| (flags, len))) {
        for (header_len, shape) in
            [(0, Shape::Contiguous), (5, Shape::Callbacks), (5, Shape::Device), (longest, Shape::Scattered)]
        {
            let (header, mut out) = (pattern::bytes(1, header_len), Buffer::pattern(2, len).shaped(shape));
            let send = rig.engine(A).am_send(endpoint, 77, &header, out.source(), flags, 0);
            let message = rig.get("the message", |rig| rig.node(B).messages.pop_front());
            assert_eq!(
                (message.id(), message.header(), message.len(), message.wants_reply()),
                (77, &header[..], len, false)
            );
            let waiting = flags == AmFlags::RENDEZVOUS || (flags.is_empty() && len >= 100_000);
            assert_eq!(matches!(message.payload(), AmPayload::Rendezvous(_)), waiting);
            match message.payload() {
                AmPayload::Arrived(data) => pattern::check(2, len, data),
                AmPayload::Rendezvous(remote) => {
                    let mut room = Buffer::room(len);
                    let receive = rig.engine(B).receive_message(remote, room.sink(), 0);
                    rig.finish(B, receive);
                    pattern::check(2, len, room.bytes());
                }
            }
            rig.engine(B).recycle(message);
            rig.finish(A, send);
        }
    }
    let too_long = vec![0; longest + 1];
    let refused =
        rig.engine(A).am_send(endpoint, 1, &too_long, Buffer::room(0).source(), AmFlags::empty(), 0);
    assert_eq!(refused, Err(Status::InvalidParam));
}

#[apply(everywhere)]
fn a_discarded_rendezvous_gives_its_sender_the_verdict(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    for verdict in [Ok(()), Err(Status::Rejected)] {
        let mut out = Buffer::pattern(1, 5000);
        let send = rig.engine(A).am_send(endpoint, 1, &[], out.source(), AmFlags::RENDEZVOUS, 0).unwrap();
        let message = rig.get("the message", |rig| rig.node(B).messages.pop_front());
        let AmPayload::Rendezvous(remote) = message.payload() else { panic!("the data came with it") };
        rig.engine(B).discard(remote, verdict);
        assert_eq!(rig.wait(A, send).result, verdict);
    }
}

#[apply(between_workers)]
fn a_worker_that_never_connected_can_reply_and_hears_when_it_no_longer_can(fabric: Fabric) {
    let (mut rig, endpoint) = Rig::connected(fabric, &[]);
    let mut out = Buffer::pattern(1, 8);
    let send = rig.engine(A).am_send(endpoint, 1, b"ping", out.source(), AmFlags::REPLY, 0);
    rig.finish(A, send);
    let back = rig.get("the request", |rig| rig.node(B).messages.pop_front()).endpoint();
    let send = rig.engine(B).am_send(back, 2, b"pong", out.source(), AmFlags::empty(), 0);
    rig.finish(B, send);
    let reply = rig.get("the reply", |rig| rig.node(A).messages.pop_front());
    assert_eq!((reply.header(), reply.endpoint()), (&b"pong"[..], endpoint));
    let close = rig.engine(A).close(endpoint, CloseMode::Flush, 0);
    rig.finish(A, close);
    rig.until("the endpoint to go", |rig| rig.node(B).gone == [back]);
    assert_eq!(
        rig.engine(B).am_send(back, 2, &[], out.source(), AmFlags::empty(), 0),
        Err(Status::NotConnected)
    );
}
