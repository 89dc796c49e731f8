//! Each operation between each pair of memory types, on each transport.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::cuda::Kind::{self, *};
use rucx_test::pattern;
use ucp::raw::{AmFlags, AmPayload};
use ucp::{Access, AtomicOp, MapOptions, Status};

use crate::each_way;
use crate::rig::{Buffer, Side, Way, in_pair};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Op {
    Expected,
    Unexpected,
    Synchronous,
    Active,
    Stream,
    Put,
    Get,
}

const OPS: [Op; 7] =
    [Op::Expected, Op::Unexpected, Op::Synchronous, Op::Active, Op::Stream, Op::Put, Op::Get];
const TYPES: [Kind; 3] = [Host, Device, Managed];
const HUGE: usize = 64 << 20;

/// Moves `len` bytes from spans of the kinds `from` to spans of the kinds `to`, and checks them. A region is one span.
fn transfer(side: &mut Side<'_>, op: Op, (from, to): (&[Kind], &[Kind]), len: usize) {
    let seed = len as u64 + op as u64;
    let is_source = side.is_first() != (op == Op::Get);
    let kinds = if is_source { from } else { to };
    let kinds = if matches!(op, Op::Put | Op::Get) && !side.is_first() { &kinds[..1] } else { kinds };
    let buffer = if is_source { side.pattern(kinds, seed, len) } else { side.room(kinds, len) };
    let result = match (op, side.is_first()) {
        (Op::Put | Op::Get, _) => access(side, op, &buffer),
        (_, true) => send(side, op, &buffer),
        (_, false) => receive(side, op, &buffer),
    };
    assert_eq!(result, Ok(()), "{op:?} of {len} bytes from {from:?} to {to:?}");
    pattern::check(seed, len, &buffer.read());
}

fn send(side: &mut Side<'_>, op: Op, data: &Buffer) -> Result<(), Status> {
    side.meet();
    side.run(|engine, to| match op {
        Op::Synchronous => engine.tag_send_sync(to, 1, data.source(), 0),
        Op::Active => engine.am_send(to, 1, b"header", data.source(), AmFlags::empty(), 0),
        Op::Stream => engine.stream_send(to, data.source(), 0),
        _ => engine.tag_send(to, 1, data.source(), 0),
    })
}

fn receive(side: &mut Side<'_>, op: Op, room: &Buffer) -> Result<(), Status> {
    let early = (op == Op::Expected).then(|| side.post_receive(room));
    side.meet();
    match op {
        Op::Active => {
            let message = side.get("an active message", |node| node.messages.pop());
            assert_eq!(message.header(), b"header");
            match message.payload() {
                AmPayload::Arrived(bytes) => room.sink().fill(bytes),
                AmPayload::Rendezvous(data) => {
                    side.run(|engine, _| engine.receive_message(data, room.sink(), 0))
                }
            }
        }
        Op::Stream => side.run(|engine, from| engine.stream_receive(from, room.sink(), usize::MAX, 0)),
        Op::Expected => side.wait(early.unwrap()),
        _ => {
            side.await_message();
            side.receive(room)
        }
    }
}

fn access(side: &mut Side<'_>, op: Op, buffer: &Buffer) -> Result<(), Status> {
    let region = (!side.is_first()).then(|| side.map(buffer, MapOptions::new()));
    let result = side.share(region.as_ref()).map_or(Ok(()), |key| match op {
        Op::Put => side.run(|engine, to| engine.put(to, &key, 0, buffer.source(), 0)).and(side.flush()),
        _ => side.run(|engine, to| engine.get(to, &key, 0, buffer.sink(), 0)),
    });
    side.meet();
    // Before the unmap, which would wait for copies that the flush had not.
    let landed = buffer.read();
    drop(region);
    assert!(landed == buffer.read(), "a put landed after its flush");
    result
}

fn pairs() -> impl Iterator<Item = (Kind, Kind)> + Clone {
    TYPES.into_iter().flat_map(|from| TYPES.map(|to| (from, to))).filter(|&pair| pair != (Host, Host))
}

#[apply(each_way)]
fn each_operation_moves_each_size_between_each_pair_of_types(way: Way) {
    in_pair(way, |side| {
        let lens: &[usize] = match side.way.is_emulated() {
            true => &[0, 8, 20_000, (512 << 10) + 1],
            false => &[0, 1, 8, 5000, 16 << 10, 100_001, 512 << 10, (512 << 10) + 1, (3 << 20) + 7],
        };
        for (from, to) in pairs() {
            OPS.iter().for_each(|&op| lens.iter().for_each(|&len| transfer(side, op, (&[from], &[to]), len)));
        }
    });
}

/// In the guest each pair has one operation, and each operation at least one pair.
#[apply(each_way)]
fn each_operation_moves_64_mib_between_each_pair_of_types(way: Way) {
    in_pair(way, |side| {
        let ops = [Op::Expected, Op::Active, Op::Stream, Op::Put, Op::Get];
        for (index, (from, to)) in pairs().enumerate() {
            let chosen = if side.way.is_emulated() { &ops[index % ops.len()..][..1] } else { &ops[..] };
            chosen.iter().for_each(|&op| transfer(side, op, (&[from], &[to]), HUGE));
        }
    });
}

#[apply(each_way)]
fn lists_of_spans_and_the_other_kinds_of_memory_move_too(way: Way) {
    in_pair(way, |side| {
        let layouts: [&[Kind]; 6] = [
            &[Device; 3],
            &[Host, Device, Host, Managed, Device],
            &[Host; 2],
            &[Pinned],
            &[Pooled],
            &[Mapped],
        ];
        let lens: &[usize] = if side.way.is_emulated() { &[3, 700_001] } else { &[3, 70_000, (5 << 20) + 1] };
        for (layout, op) in layouts.into_iter().flat_map(|layout| OPS.map(|op| (layout, op))) {
            for &len in lens {
                transfer(side, op, (layout, &[Device]), len);
                transfer(side, op, (&[Device], layout), len);
            }
        }
    });
}

#[apply(each_way)]
fn a_message_that_is_too_long_fills_the_buffer_and_no_more(way: Way) {
    in_pair(way, |side| {
        for (len, room) in [(100, 0), (100, 60), (900_000, 0), (900_000, 600_001)] {
            if side.is_first() {
                let data = side.pattern(&[Device], 1, len);
                side.send(&data).unwrap();
            } else {
                let buffer = side.room(&[Device], room);
                assert_eq!(side.receive(&buffer), Err(Status::Truncated));
                pattern::check(1, room, &buffer.read());
            }
        }
    });
}

#[apply(each_way)]
fn many_messages_at_once_keep_their_order(way: Way) {
    in_pair(way, |side| {
        let message = |seed: u64| (TYPES[seed as usize % 3], [7, 3000, 40_000, 700_000][seed as usize % 4]);
        let make = |seed| match (side.is_first(), message(seed), message(seed / 3)) {
            (true, (kind, len), _) => side.pattern(&[kind], seed, len),
            (false, (_, len), (kind, _)) => side.room(&[kind], len),
        };
        let buffers = Vec::from_iter((0..48).map(make));
        let post = |buffer| if side.is_first() { side.post_send(buffer) } else { side.post_receive(buffer) };
        let posts = Vec::from_iter(buffers.iter().map(post));
        for (seed, (posted, buffer)) in (0..).zip(posts.into_iter().zip(&buffers)) {
            side.wait(posted).unwrap();
            pattern::check(seed, message(seed).1, &buffer.read());
        }
    });
}

#[apply(each_way)]
fn accesses_to_the_same_bytes_keep_their_order_and_a_fence_orders_a_message(way: Way) {
    const LEN: usize = 300_000;
    in_pair(way, |side| {
        let (buffer, note) = (side.room(&[Device], LEN), side.room(&[Host], 1));
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
        let Some(key) = side.share(region.as_ref()) else {
            side.receive(&note).unwrap();
            pattern::check(3, LEN, &buffer.read());
            return side.meet();
        };
        // From the host and from the device, which take different paths.
        let data = [(Host, 1), (Device, 2), (Host, 3)].map(|(kind, seed)| side.pattern(&[kind], seed, LEN));
        let posts = [
            side.post(|engine, to| engine.put(to, &key, 0, data[0].source(), 0)),
            side.post(|engine, to| engine.put(to, &key, 0, data[1].source(), 0)),
            side.post(|engine, to| engine.get(to, &key, 0, buffer.sink(), 0)),
            side.post(|engine, to| engine.put(to, &key, 0, data[2].source(), 0)),
        ];
        side.engine().fence();
        side.send(&note).unwrap();
        posts.into_iter().for_each(|posted| side.wait(posted).unwrap());
        pattern::check(2, LEN, &buffer.read());
        side.meet();
    });
}

#[apply(each_way)]
fn a_key_keeps_its_bounds_and_rights_and_dies_with_its_region(way: Way) {
    const LEN: usize = 100_000;
    in_pair(way, |side| {
        let buffer = side.pattern(&[Device], side.is_first().into(), LEN);
        let rights = Access::LOCAL_READ | Access::REMOTE_READ;
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new().access(rights)));
        let key = side.share(region.as_ref());
        if let Some(key) = &key {
            assert_eq!(
                side.run(|it, to| it.put(to, key, 0, buffer.source(), 0)),
                Err(Status::InvalidAddress)
            );
            assert_eq!(side.run(|it, to| it.get(to, key, 1, buffer.sink(), 0)), Err(Status::OutOfRange));
            assert_eq!(side.run(|it, to| it.get(to, key, 0, buffer.sink(), 0)), Ok(()));
        }
        side.meet();
        pattern::check(0, LEN, &buffer.read());
        drop(region);
        buffer.write(&pattern::bytes(2 + u64::from(side.is_first()), LEN));
        side.meet();
        if let Some(key) = &key {
            assert_eq!(side.run(|it, to| it.get(to, key, 0, buffer.sink(), 0)), Err(Status::InvalidAddress));
            pattern::check(3, LEN, &buffer.read());
        }
        side.meet();
    });
}

#[rstest]
fn a_peer_that_has_been_revoked_puts_nothing(#[values(Way::Shm, Way::ShmStaged, Way::Tcp)] way: Way) {
    const LEN: usize = 100_000;
    in_pair(way, |side| {
        let buffer = side.pattern(&[Device], side.is_first().into(), LEN);
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
        let key = side.share(region.as_ref());
        let get = |key| side.run(|engine, to| engine.get(to, key, 0, buffer.sink(), 0)).unwrap();
        key.iter().for_each(get);
        side.meet();
        if let Some(key) = &key {
            buffer.write(&pattern::bytes(1, LEN));
            side.meet();
            assert!(
                side.run(|engine, to| engine.put(to, key, 0, buffer.source(), 0)).and(side.flush()).is_err()
            );
        } else {
            let endpoint = side.endpoint;
            side.engine().revoke(endpoint);
            side.flush().unwrap();
            side.meet();
        }
        side.meet();
        pattern::check(side.is_first().into(), LEN, &buffer.read());
    });
}

#[apply(each_way)]
fn atomics_are_refused_on_a_gpus_memory_and_fetch_into_it_from_any_other(way: Way) {
    in_pair(way, |side| {
        for kind in [Device, Pooled, Managed, Host] {
            let word = Buffer::of(
                &side.context,
                &[if side.is_first() { Device } else { kind }],
                &40_u64.to_ne_bytes(),
            );
            let region = (!side.is_first()).then(|| side.map(&word, MapOptions::new()));
            let is_refused = matches!(kind, Device | Pooled);
            if let Some(key) = side.share(region.as_ref()) {
                word.write(&[0; 8]);
                let result =
                    side.run(|it, to| it.atomic(to, &key, 0, AtomicOp::Add(2_u64), Some(word.sink()), 0));
                assert_eq!(result, if is_refused { Err(Status::Unsupported) } else { Ok(()) });
            }
            side.meet();
            let expected: u64 = [[42, 40], [40, 0]][usize::from(is_refused)][usize::from(side.is_first())];
            assert_eq!(word.read(), expected.to_ne_bytes());
        }
    });
}

#[apply(each_way)]
fn work_finishes_while_either_side_makes_no_call(way: Way) {
    const LEN: usize = 3 << 20;
    in_pair(way, |side| {
        for (is_sender_away, kind) in [(true, Device), (false, Device), (true, Host), (false, Host)] {
            let buffer =
                if side.is_first() { side.pattern(&[Device], 5, LEN) } else { side.room(&[kind], LEN) };
            let posted = if side.is_first() { side.post_send(&buffer) } else { side.post_receive(&buffer) };
            if side.is_first() != is_sender_away {
                side.wait(posted).unwrap();
            }
            side.meet_away();
            side.wait(posted).unwrap();
            pattern::check(5, LEN, &buffer.read());
        }
        let buffer =
            side.pattern(&[if side.is_first() { Host } else { Device }], side.is_first().into(), LEN);
        let region = (!side.is_first()).then(|| side.map(&buffer, MapOptions::new()));
        if let Some(key) = side.share(region.as_ref()) {
            side.run(|engine, to| engine.put(to, &key, 0, buffer.source(), 0)).and(side.flush()).unwrap();
        }
        side.meet_away();
        pattern::check(1, LEN, &buffer.read());
    });
}
