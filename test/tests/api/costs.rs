//! What an operation costs does not grow with what else the worker holds, and a lack of memory fails only its post.
//!
//! Costs are compared as this thread's CPU time, at two sizes that are far apart.

use std::time::Duration;

use rucx_test::{Child, host};
use rustix::time::{ClockId, clock_gettime};

use crate::rig::*;

fn cpu_time(work: impl FnOnce()) -> Duration {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap();
    let start = now();
    work();
    now() - start
}

/// Shows that 16 times as many operations take well under the 256 times as long that scans would.
fn assert_flat(cost: impl Fn(&Side, u64) -> Duration) {
    let least =
        |count, tries| (0..tries).map(|_| cost(&Pair::new(Transport::Loopback).a, count)).min().unwrap();
    let (few, many) = (least(1000, 2), least(16_000, 1));
    assert!(many < 80 * few, "{few:?} for 1,000 and {many:?} for 16,000");
}

/// The nth of `masks` masks, each of which leaves out other bits of the high half of a tag.
fn mask(n: u64, masks: u64) -> u64 {
    !((n % masks) << 40)
}

/// The nth tag, whose high half varies too.
fn tag(n: u64) -> Tag {
    Tag(n | n.wrapping_mul(0x9e37_79b9) << 40)
}

#[rstest]
fn waiting_messages_are_found_with_any_number_of_masks(#[values(5, 40, 1000)] masks: u64) {
    assert_flat(|side, count| {
        (0..count).for_each(|n| side.endpoint.send_blocking(tag(n), []).unwrap());
        side.worker.progress_until(|| side.worker.probe(tag(count - 1)).is_some()).unwrap();
        cpu_time(|| {
            for n in (0..count).rev() {
                assert!(side.worker.probe(tag(count + n).masked(mask(n, masks))).is_none());
                let received = side.worker.receive_blocking(tag(n).masked(mask(n, masks)), Vec::new());
                assert_eq!(received.unwrap().tag, tag(n));
            }
        })
    });
}

#[rstest]
fn posted_receives_are_found_with_any_number_of_masks(#[values(5, u64::MAX)] masks: u64) {
    assert_flat(|side, count| {
        let post = |n| side.worker.receive(tag(n).masked(mask(n, masks)), Vec::new());
        let receives: Vec<_> = (0..count).map(post).collect();
        cpu_time(|| {
            for (n, receive) in receives.into_iter().enumerate().rev() {
                if n % 2 == 0 {
                    side.endpoint.send_blocking(tag(n as u64), []).unwrap();
                    assert_eq!(receive.wait().unwrap().tag, tag(n as u64));
                }
            }
        })
    });
}

#[test]
fn sends_with_one_tag_are_withdrawn_last_first() {
    assert_flat(|side, count| {
        let sends: Vec<_> = (0..count).map(|_| side.endpoint.send_sync(TAG, [])).collect();
        side.endpoint.send(Tag(0), []).detach().unwrap();
        side.worker.receive_blocking(Tag(0), Vec::new()).unwrap();
        cpu_time(|| {
            for send in sends.into_iter().rev() {
                send.cancel();
                assert_eq!(send.wait().unwrap_err().status(), Status::Canceled);
            }
        })
    });
}

#[test]
fn receives_are_dropped_in_any_order_and_their_messages_received_again() {
    assert_flat(|side, count| {
        let post = |n| [side.worker.receive(Tag(n), vec![0; 1]), side.endpoint.stream_receive(vec![0; 1])];
        let mut receives: Vec<_> = (0..count).flat_map(post).collect();
        (0..count).for_each(|n| side.endpoint.send_blocking(Tag(n), []).unwrap());
        side.worker.progress_until(|| receives[receives.len() - 2].is_finished()).unwrap();
        fastrand::Rng::with_seed(1).shuffle(&mut receives);
        cpu_time(|| {
            drop(receives);
            (0..count).rev().for_each(|n| _ = side.worker.receive_blocking(Tag(n), Vec::new()).unwrap());
        })
    });
}

#[test]
fn tokens_scopes_and_queues_end_beside_many_requests() {
    assert_flat(|Side { worker, .. }, count| {
        let queue = worker.completion_queue();
        (0..count).for_each(|token| queue.track(token, worker.receive(TAG, Vec::new())));
        cpu_time(|| {
            for token in 0..count {
                queue.cancel(token);
                worker.completion_queue().track(0, worker.receive(TAG, Vec::new()));
                let mut room = [0; 8];
                let failed = worker.scope(|scope| {
                    worker.receive(TAG, scope.lend(&mut room)).detach().and(Err::<(), _>(Status::Busy.into()))
                });
                assert!(failed.is_err());
            }
            assert_eq!(queue.counts().errors, count);
        })
    });
}

#[rstest]
fn a_post_with_no_memory_hands_its_buffer_back(#[values(Transport::Shm)] transport: Transport) {
    fn fill(worker: &Worker, post: &dyn Fn(u64) -> Request<Received<Vec<u8>>>) {
        let (queue, mut entries) = (worker.completion_queue(), [Entry::default()]);
        let refused = (0..).find_map(|token| match (queue.reserve(), post(token)) {
            (_, request) if request.is_finished() => Some(request.wait().unwrap_err().error),
            (Ok(()), request) => {
                queue.track(token, request);
                None
            }
            (Err(error), _) => Some(error),
        });
        assert_eq!(refused.unwrap().status(), Status::NoMemory);
        queue.cancel(7);
        assert_eq!((queue.poll(&mut entries), entries[0].token), (1, 7));
    }

    Child::spawn(transport, |transport, _| {
        let pair = Pair::new(transport);
        let (Side { worker, endpoint }, mut held) = (&pair.a, Vec::with_capacity(1 << 20));
        host::limit(rustix::process::Resource::As, host::size("VmSize") + (24 << 20));
        let mut spare = Some(vec![7; 8]);
        let failed = loop {
            match worker.receive(TAG, Vec::new()) {
                request if request.is_finished() => break worker.receive(TAG, spare.take().unwrap()).wait(),
                request => held.push(request),
            }
        };
        let failed = failed.unwrap_err();
        assert_eq!((failed.status(), failed.buffer), (Status::NoMemory, vec![7; 8]));
        drop(held);
        fill(worker, &|token| worker.receive(Tag(token), Vec::new()));
        fill(worker, &|_| endpoint.stream_receive(vec![0; 1]));
        pair.round_trip();
    })
    .join();
}
