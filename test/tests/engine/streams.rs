//! Streams.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::Status;
use ucp::raw::{CloseMode, Posted};

use crate::between_workers;
use crate::rig::{A, B, Buffer, Fabric, Node, Rig, Shape, op};

const WAIT_ALL: usize = usize::MAX;

#[apply(between_workers)]
fn bytes_arrive_in_order_however_they_are_cut_and_never_pile_up(fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[("UNEXPECTED_BUDGET", "100000")]);
    let far = rig.connect(B, A);
    let whole = pattern::bytes(4, 600_000);
    let mut rest = &whole[..];
    let cuts = [
        (1, Shape::Contiguous),
        (0, Shape::Contiguous),
        (70_000, Shape::Callbacks),
        (19_999, Shape::Scattered),
        (10_000, Shape::Device),
        (500_000, Shape::Contiguous),
    ];
    let mut outs = cuts.map(|(len, shape)| Buffer::of(rest.split_off(..len).unwrap().to_vec(), shape));
    let sends = outs.each_mut().map(|out| rig.engine(A).stream_send(near, out.source(), 0).unwrap());
    rig.until("a full backlog", |rig| rig.engine(B).endpoint_info(far).unwrap().unexpected_bytes == 100_000);
    rig.catch_up(near);
    assert_eq!(
        (rig.node(A).outcome(sends[5]), Vec::from_iter(rig.engine(B).next_readable_stream())),
        (None, vec![far])
    );
    let mut received = rig.engine(B).stream_take(far).unwrap();
    for (len, unit) in [(7, WAIT_ALL), (250_000, WAIT_ALL)].into_iter().chain(std::iter::repeat((40_000, 1)))
    {
        let mut room = Buffer::room(len);
        let receive = rig.engine(B).stream_receive(far, room.sink(), unit, 0);
        let got = rig.finish(B, receive).len;
        assert!(got == len || (unit == 1 && got > 0));
        received.extend(&room.bytes()[..got]);
        if received.len() == whole.len() {
            break;
        }
    }
    assert!(received == whole);
    sends.into_iter().for_each(|send| _ = rig.finish(A, Ok(send)));
}

#[apply(between_workers)]
fn receives_that_are_posted_after_their_bytes_were_sent_take_them_in_order(fabric: Fabric) {
    const WRITE: usize = 1200;
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let (far, other) = (rig.connect(B, A), rig.connect(A, B));
    // A whole write, two of them, a part of one, and elements that a write does or does not end with.
    let asks = [(WRITE, WAIT_ALL), (2 * WRITE, WAIT_ALL), (700, WAIT_ALL), (3000, 1), (3000, 8), (3000, 7)];
    let mut unpolled = 0;
    for (round, (len, unit)) in asks.into_iter().cycle().take(120).enumerate() {
        let whole = pattern::bytes(round as u64, 3 * WRITE);
        let mut outs =
            Vec::from_iter(whole.chunks(WRITE).map(|it| Buffer::of(it.to_vec(), Shape::Contiguous)));
        let mut stray = Buffer::pattern(1000, WRITE);
        let mut sends = Vec::new();
        for (index, out) in outs.iter_mut().enumerate() {
            // Neither another stream's bytes nor a tagged message's are this stream's.
            sends.extend(match (round % 7, index) {
                (0, 0) => Some(rig.engine(A).stream_send(other, stray.source(), 0)),
                (1, 0) | (2, 1) => Some(rig.engine(A).tag_send(near, 1, stray.source(), 0)),
                _ => None,
            });
            sends.push(rig.engine(A).stream_send(near, out.source(), 0));
        }
        let (mut received, mut ask) = (Vec::<u8>::new(), (len, unit));
        while received.len() < whole.len() {
            let mut room = Buffer::room(ask.0);
            let receive = rig.engine(B).stream_receive(far, room.sink(), ask.1, 0);
            unpolled += usize::from(received.is_empty() && matches!(receive, Ok(Posted::Done(_))));
            let got = rig.finish(B, receive).len;
            assert!(got == ask.0 || (got > 0 && got.is_multiple_of(ask.1)), "{got} bytes for {ask:?}");
            received.extend(&room.bytes()[..got]);
            ask = (WRITE.min(whole.len() - received.len()), WAIT_ALL);
        }
        assert!(received == whole, "round {round}");
        sends.into_iter().for_each(|send| _ = rig.finish(A, send));
    }
    assert_eq!(
        unpolled > 0,
        fabric == Fabric::Shm,
        "{unpolled} receives took their bytes from the transport"
    );
}

#[test]
fn a_reader_that_is_behind_on_shared_memory_still_hears_from_tcp() {
    let mut rig = Rig::new(Fabric::Shm, &[]);
    rig.nodes[B] = Node::on(Fabric::Tcp.transport(), &[("TLS", "sm,tcp")]);
    rig.nodes.push(Node::on(Fabric::Tcp.transport(), &[]));
    let (near, far, remote) = (rig.connect(A, B), rig.connect(B, A), rig.connect(2, B));
    let (mut out, mut room, mut heard) = (Buffer::pattern(1, 8), Buffer::room(8), Buffer::room(8));
    let mut read = |rig: &mut Rig| {
        let receive = rig.engine(B).stream_receive(far, room.sink(), WAIT_ALL, 0).unwrap();
        assert_eq!(rig.wait(B, receive).result, Ok(()));
    };
    // Both connections are up, and the stream has earned a ring.
    for _ in 0..100 {
        let sends = [
            rig.engine(A).stream_send(near, out.source(), 0),
            rig.engine(2).tag_send(remote, 1, out.source(), 0),
        ];
        let receive = rig.engine(B).tag_receive(1, !0, heard.sink(), 0);
        read(&mut rig);
        for (node, posted) in [A, 2, B].into_iter().zip(sends.into_iter().chain([Ok(receive)])) {
            rig.finish(node, posted);
        }
    }
    let receive = rig.engine(B).tag_receive(1, !0, heard.sink(), 0);
    for _ in 0..2000 {
        assert!(rig.engine(A).try_stream_send(near, out.source()).unwrap());
    }
    _ = rig.engine(2).tag_send(remote, 1, out.source(), 0).unwrap();
    rig.node(2).turn();
    // The kernel may put off a delivery on loopback.
    std::thread::sleep(std::time::Duration::from_millis(200));
    let reads = (0..2000).take_while(|_| {
        read(&mut rig);
        rig.node(B).outcome(receive).is_none()
    });
    assert!(reads.count() < 1000);
}

#[apply(between_workers)]
fn a_short_send_that_fits_the_window_does_not_pass_one_that_waits_for_it(fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[("UNEXPECTED_BUDGET", "100000")]);
    let far = rig.connect(B, A);
    let whole = pattern::bytes(5, 500_000);
    let (long, tail) = whole.split_at(400_000);
    let (mut long, mut tail) = (Buffer::of(long.to_vec(), Shape::Contiguous), tail.chunks(100));
    _ = rig.engine(A).stream_send(near, long.source(), 0).unwrap();
    let (mut shorts, mut received) = (Vec::new(), Vec::new());
    // Each round of the sender's may open the window, and is followed by a short send.
    rig.until("the whole stream", |rig| {
        received.extend(rig.engine(B).stream_take(far).unwrap_or_default());
        rig.engine(A).progress();
        if let Some(bytes) = tail.next() {
            shorts.push(Buffer::of(bytes.to_vec(), Shape::Contiguous));
            let short = shorts.last_mut().unwrap();
            if !rig.engine(A).try_stream_send(near, short.source()).unwrap() {
                _ = rig.engine(A).stream_send(near, short.source(), 0).unwrap();
            }
        }
        received.len() == whole.len()
    });
    assert!(received == whole);
}

#[apply(between_workers)]
fn a_receive_waits_for_whole_elements_and_ends_with_the_peers_close(fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let far = rig.connect(B, A);
    let (mut out, mut room) = (Buffer::pattern(1, 6), Buffer::room(100));
    let receive = rig.engine(B).stream_receive(far, room.sink(), 4, 0).unwrap();
    for _ in 0..3 {
        let send = rig.engine(A).stream_send(near, out.source(), 0);
        rig.finish(A, send);
    }
    let close = rig.engine(A).close(near, CloseMode::Flush, 0);
    rig.finish(A, close);
    assert_eq!(rig.finish(B, Ok(receive)).len, 4);
    let receive = rig.engine(B).stream_receive(far, room.sink(), WAIT_ALL, 0).unwrap();
    let last = rig.wait(B, receive);
    assert_eq!((last.result, last.len), (Err(Status::ConnectionReset), 14));
    assert!(rig.engine(B).endpoint_info(far).unwrap().peer_closed);
}

#[apply(between_workers)]
fn the_nth_endpoints_of_two_workers_are_a_pair(fabric: Fabric, #[values(true, false)] crossing: bool) {
    let mut rig = Rig::new(fabric, &[]);
    let near = [(); 3].map(|()| rig.connect(A, B));
    // The last is used first, and the second not at all, before the peer has made any.
    [near[2], near[0]].into_iter().for_each(|endpoint| rig.engine(A).watch_peer(endpoint));
    if !crossing {
        rig.until("the lanes", |rig| rig.engine(B).load().endpoints == 2);
    }
    let far = [(); 3].map(|()| rig.connect(B, A));
    far.into_iter().filter(|_| crossing).for_each(|endpoint| rig.engine(B).watch_peer(endpoint));
    for (index, (near, far)) in near.into_iter().zip(far).enumerate() {
        for (from, source, to, sink) in [(A, near, B, far), (B, far, A, near)] {
            let (mut out, mut room) = (Buffer::pattern(index as u64, 16), Buffer::room(16));
            let send = rig.engine(from).stream_send(source, out.source(), 0);
            let receive = rig.engine(to).stream_receive(sink, room.sink(), WAIT_ALL, 0);
            rig.finish(to, receive);
            rig.finish(from, send);
            assert_eq!(room.bytes(), out.bytes());
        }
    }
    let mut room = Buffer::room(1);
    let receive = rig.engine(A).stream_receive(near[0], room.sink(), 1, 0).unwrap();
    rig.engine(A).cancel(op(receive));
    assert_eq!(rig.wait(A, receive).result, Err(Status::Canceled));
}
