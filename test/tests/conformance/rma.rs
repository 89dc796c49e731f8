//! Puts, gets and atomics, their order, and the checks on their keys.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucs::Status;
use ucs::mem::Span;
use uct::{Access, Atomic, Direction, Ep, Local, Post, Remote, Run, Token};

use crate::rig::{Rig, Side};
use crate::subject::*;

const LOCAL: Access = Access::LOCAL_READ.union(Access::LOCAL_WRITE);

pub fn put(rig: &mut Rig, side: Side, source: Local<'_>, target: Remote) -> Result<Token, Status> {
    // SAFETY: both sides are memory of the test's, which it leaves alone until the post completes.
    rig.post(side, |ep, token| unsafe { ep.put(source, target, token) })
}

pub fn get(rig: &mut Rig, side: Side, target: Local<'_>, source: Remote) -> Result<Token, Status> {
    // SAFETY: both sides are memory of the test's, which it leaves alone until the post completes.
    rig.post(side, |ep, token| unsafe { ep.get(target, source, token) })
}

fn flush(rig: &mut Rig, side: Side) -> Result<u64, Status> {
    rig.run(side, |ep, token| ep.flush(token))
}

#[apply(with_rma)]
fn a_put_and_a_get_move_just_their_bytes_while_the_peer_does_not_poll(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let max = rig.caps().max_rma.min(1 << 20);
    for (from, to) in [(client, server), (server, client)] {
        (rig.nodes[to.node].paused, rig.nodes[from.node].paused) = (true, false);
        for len in [0, 1, 8, 65, 4097, 70_000, max] {
            let (ours, theirs) =
                (rig.region(from, 1, len + 8, LOCAL), rig.region(to, 2, len + 8, Access::all()));
            let (mut our_bytes, mut their_bytes) = (ours.bytes(), theirs.bytes());
            put(&mut rig, from, ours.local(1, len), theirs.remote(3)).unwrap();
            flush(&mut rig, from).unwrap();
            their_bytes[3..3 + len].copy_from_slice(&our_bytes[1..1 + len]);
            assert!(theirs.bytes() == their_bytes, "a put of {len} bytes");

            let token = get(&mut rig, from, ours.local(5, len), theirs.remote(2)).unwrap();
            assert_eq!(rig.finish(from, token), Ok(0));
            our_bytes[5..5 + len].copy_from_slice(&their_bytes[2..2 + len]);
            assert!(ours.bytes() == our_bytes, "a get of {len} bytes");
        }
    }
}

#[apply(with_rma)]
fn a_list_moves_just_its_runs_while_the_peer_does_not_poll(subject: Subject) {
    const RUNS: usize = 700;
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    (rig.nodes[server.node].paused, rig.nodes[client.node].paused) = (true, false);
    for direction in [Direction::Put, Direction::Get] {
        let (ours, theirs) =
            (rig.region(client, 1, 100 * RUNS, LOCAL), rig.region(server, 2, 100 * RUNS, Access::all()));
        let (mut our_bytes, mut their_bytes) = (ours.bytes(), theirs.bytes());
        let runs = Vec::from_iter((0..RUNS).map(|index| {
            let (here, there, len) = (100 * index, 100 * (RUNS - 1 - index), 1 + index % 100);
            match direction {
                Direction::Put => their_bytes[there..][..len].copy_from_slice(&our_bytes[here..][..len]),
                Direction::Get => our_bytes[here..][..len].copy_from_slice(&their_bytes[there..][..len]),
            }
            let Local { span, key, .. } = ours.local(here, len);
            Run { span, key: key.unwrap(), is_on_device: false, remote: theirs.remote(there) }
        }));
        let (mut rest, mut tokens) = (&runs[..], Vec::new());
        while !rest.is_empty() {
            let mut count = 0;
            // SAFETY: both sides are memory of the test's, which it leaves alone until the posts complete.
            let post = rig.post(client, |ep, token| unsafe {
                ep.transfer_list(direction, rest, token).map(|(post, taken)| (post, count = taken).0)
            });
            tokens.push(post.unwrap());
            rest = &rest[count..];
        }
        tokens.into_iter().for_each(|token| assert_eq!(rig.finish(client, token), Ok(0)));
        flush(&mut rig, client).unwrap();
        assert!(ours.bytes() == our_bytes && theirs.bytes() == their_bytes, "{direction:?}");
    }
}

#[apply(with_rma)]
fn short_puts_and_gets_need_no_local_key(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let len = rig.caps().max_unregistered.min(100_000);
    let theirs = rig.region(server, 0, len + 1, Access::all());
    let (source, mut target) = (pattern::bytes(1, len), vec![0; len]);
    put(&mut rig, client, Local::new(Span::of(&source), None), theirs.remote(0)).unwrap();
    flush(&mut rig, client).unwrap();
    let token = get(&mut rig, client, Local::new(Span::of_mut(&mut target), None), theirs.remote(0)).unwrap();
    rig.finish(client, token).unwrap();
    pattern::check(1, len, &target);
}

#[apply(with_rma)]
fn a_put_is_in_place_before_a_message_sent_after_its_completion(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let (ours, theirs) = (rig.region(client, 0, 20_000, LOCAL), rig.region(server, 0, 20_000, Access::all()));
    for seed in 1..20 {
        ours.overwrite(seed);
        let token = put(&mut rig, client, ours.local(0, 20_000), theirs.remote(0)).unwrap();
        rig.finish(client, token).unwrap();
        ours.overwrite(0);
        rig.send(client, seed, 8);
        rig.expect(server, seed, 8);
        pattern::check(seed, 20_000, &theirs.bytes());
    }
}

/// Posts a put, a get, a put and a message, several times, and says whether they always took effect in that order.
fn keeps_order(subject: Subject, is_fenced: bool) -> bool {
    let (mut rig, client, server) = Rig::pair(subject);
    let fence = |rig: &mut Rig| {
        if is_fenced {
            uct::Iface::ep(&mut rig.nodes[client.node].iface, client.ep).fence();
        }
    };
    // Shared memory finishes a short transfer within its post, and leaves nothing to overtake.
    let (len, rounds) = if subject == Shm { (3 << 20, 2) } else { (9000, 20) };
    let theirs = rig.region(server, 0, len, Access::all());
    (0..rounds).all(|round| {
        let [first, second, seen] = [1, 2, 3].map(|at| rig.region(client, 3 * round + at, len, LOCAL));
        put(&mut rig, client, first.local(0, len), theirs.remote(0)).unwrap();
        fence(&mut rig);
        get(&mut rig, client, seen.local(0, len), theirs.remote(0)).unwrap();
        fence(&mut rig);
        put(&mut rig, client, second.local(0, len), theirs.remote(0)).unwrap();
        fence(&mut rig);
        rig.send(client, round, 8);
        rig.expect(server, round, 8);
        let was_in_place = theirs.bytes() == second.bytes();
        flush(&mut rig, client).unwrap();
        was_in_place && seen.bytes() == first.bytes()
    })
}

#[apply(with_rma)]
fn a_fence_orders_puts_gets_and_messages(subject: Subject) {
    assert!(keeps_order(subject, true));
}

/// This shows that the test above can fail.
#[rstest]
fn without_the_fence_they_overtake_each_other(#[values(Shm, SimShared, SimVerbs)] subject: Subject) {
    assert!(!keeps_order(subject, false));
}

#[apply(with_rma)]
fn a_flush_covers_more_puts_than_the_endpoint_has_room_for(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let (ours, theirs) = (rig.region(client, 1, 60_000, LOCAL), rig.region(server, 2, 60_000, Access::all()));
    for at in (0..60_000).step_by(100) {
        put(&mut rig, client, ours.local(at, 100), theirs.remote(at)).unwrap();
    }
    flush(&mut rig, client).unwrap();
    assert!(rig.nodes[client.node].in_flight.is_empty());
    pattern::check(1, 60_000, &theirs.bytes());
}

#[apply(with_checked_rma)]
fn a_put_or_get_over_the_limit_is_refused(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    rig.exchange(client, server);
    let (ours, theirs) = (rig.region(client, 1, 8, LOCAL), rig.region(server, 2, 8, Access::all()));
    let mut local = ours.local(0, 8);
    local.span = Span::new(local.span.as_ptr(), rig.caps().max_rma + 1);
    assert_eq!(put(&mut rig, client, local, theirs.remote(0)), Err(Status::InvalidParam));
    assert_eq!(get(&mut rig, client, local, theirs.remote(0)), Err(Status::InvalidParam));
    rig.exchange(client, server);
}

#[apply(with_rma)]
fn a_peer_cannot_write_or_read_through_an_endpoint_that_has_ended(subject: Subject) {
    let (mut rig, client, server) = Rig::impatient(subject).paired();
    rig.exchange(client, server);
    let (ours, theirs) = (rig.region(client, 1, 5000, LOCAL), rig.region(server, 2, 5000, Access::all()));
    rig.nodes[client.node].paused = subject != Loopback;
    rig.close(server);
    rig.ended(server);

    rig.nodes[client.node].paused = false;
    let (local, remote) = (ours.local(0, 5000), theirs.remote(0));
    for post in [put, get].map(|post| post(&mut rig, client, local, remote)) {
        assert!(post.and_then(|token| rig.finish(client, token)).is_err());
    }
    pattern::check(2, 5000, &theirs.bytes());
}

#[derive(Clone, Copy, Debug)]
enum Trespass {
    PastTheEnd,
    NoWriteRight,
    NoReadRight,
    NoAtomicRight,
    Revoked,
}
use Trespass::*;

#[apply(with_checked_rma)]
fn an_access_that_its_key_does_not_allow_fails_and_changes_nothing(
    subject: Subject,
    #[values(PastTheEnd, NoWriteRight, NoReadRight, NoAtomicRight, Revoked)] trespass: Trespass,
) {
    let (mut rig, client, server) = Rig::impatient(subject).paired();
    let withheld = match trespass {
        NoWriteRight => Access::REMOTE_WRITE,
        NoReadRight => Access::REMOTE_READ,
        NoAtomicRight => Access::REMOTE_ATOMIC,
        PastTheEnd | Revoked => Access::empty(),
    };
    let (ours, theirs) =
        (rig.region(client, 1, 200, LOCAL), rig.region(server, 2, 200, Access::all() - withheld));
    let (span, local, remote) = (theirs.span, ours.local(0, 200), theirs.remote(0));
    let posted = match trespass {
        PastTheEnd => put(&mut rig, client, local, theirs.remote(1)),
        NoWriteRight => put(&mut rig, client, local, remote),
        NoReadRight => get(&mut rig, client, local, remote),
        NoAtomicRight => rig.post(client, |ep, token| ep.atomic(Atomic::Add(1), remote, token)),
        Revoked => {
            drop(theirs);
            put(&mut rig, client, local, remote)
        }
    };
    assert!(
        posted.and_then(|token| rig.finish(client, token)).and_then(|_| flush(&mut rig, client)).is_err()
    );
    pattern::check(1, 200, &ours.bytes());
    // SAFETY: the rig owns the memory, and every post is over.
    pattern::check(2, 200, unsafe { span.as_slice() });

    let (client, server) = rig.link(client.node, server.node);
    rig.exchange(client, server);
}

#[apply(with_checked_rma)]
fn a_clone_of_a_registration_keeps_its_keys_alive(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let (ours, theirs) = (rig.region(client, 1, 200, LOCAL), rig.region(server, 2, 200, Access::all()));
    let clone = theirs.clone();
    drop(theirs);
    put(&mut rig, client, ours.local(0, 200), clone.remote(0)).unwrap();
    flush(&mut rig, client).unwrap();
    pattern::check(1, 200, &clone.bytes());
}

#[apply(with_atomics)]
fn an_atomic_completes_with_the_value_before_it(subject: Subject) {
    let (mut rig, client, server) = Rig::pair(subject);
    let theirs = rig.region(server, 2, 8, Access::all());
    let word = || u64::from_ne_bytes(theirs.bytes().try_into().unwrap());
    let start = word();
    let mut run = |operation| {
        let result = rig.run(client, |ep, token| {
            let answer = ep.atomic(operation, theirs.remote(0), token);
            assert_ne!(answer, Ok(Post::Done));
            answer
        });
        (result.unwrap(), word())
    };
    assert_eq!(run(Atomic::CompareSwap { expected: !start, new: 1 }), (start, start));
    assert_eq!(run(Atomic::CompareSwap { expected: start, new: u64::MAX }), (start, u64::MAX));
    assert_eq!(run(Atomic::Add(3)), (u64::MAX, 2));

    let add = |ep: &mut uct::AnyEp<'_>, token| ep.atomic(Atomic::Add(1), theirs.remote(0), token);
    let tokens: Vec<_> = (0..200).map(|_| rig.post(client, add).unwrap()).collect();
    let mut seen: Vec<_> = tokens.into_iter().map(|token| rig.finish(client, token).unwrap()).collect();
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(2..202));
}
