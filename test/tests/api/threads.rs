//! Sleeping, and workers that threads share.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use rucx_test::transport::is_emulated;
use rucx_test::{Child, usage, wait};

use crate::rig::*;

/// Long enough for whoever waits to have gone to sleep.
const LULL: Duration = Duration::from_millis(2);

/// Sleeps at the first idle turn. A lost wake-up would make it sleep to its deadline.
fn sleep_until_over<T: Outcome>(worker: &Worker<Serialized>, request: Request<T, Serialized>) -> T {
    while !request.is_finished() {
        if worker.progress() == 0 {
            let start = Instant::now();
            worker.wait(Some(wait::DEADLINE)).unwrap();
            assert!(start.elapsed() < wait::DEADLINE, "a wake-up was lost");
        }
    }
    request.wait().unwrap()
}

#[apply(everywhere)]
fn no_wake_up_is_lost_in_many_round_trips(transport: Transport) {
    let round_trips: u32 = if is_emulated(transport) { 1_000 } else { 20_000 };
    let play = |leads: bool| {
        move |side: &Side<Serialized>| {
            for step in 0..2 * round_trips {
                if (step % 2 == 0) == leads {
                    sleep_until_over(&side.worker, side.endpoint.send(TAG, step.to_le_bytes()));
                } else {
                    let received = sleep_until_over(&side.worker, side.worker.receive(TAG, vec![0; 4]));
                    assert_eq!(received.bytes(), step.to_le_bytes());
                }
            }
        }
    };
    on_two_threads(config(transport), play(true), play(false));
}

#[apply(everywhere)]
fn blocked_threads_use_no_cpu_while_idle(transport: Transport) {
    Child::spawn(transport, |transport, _| {
        const IDLE: Duration = Duration::from_secs(1);
        let Pair::<Multi> { a, b: _b } = Pair::with(config(transport));
        a.worker.set_timeout(Some(IDLE));
        let before = usage::cpu_time();
        thread::scope(|scope| {
            scope.spawn(|| a.worker.receive_blocking(TAG, Vec::new()).unwrap_err());
            scope.spawn(|| a.worker.block_on_timeout(IDLE, a.worker.claim(TAG)).unwrap_err());
            a.worker.block_on_timeout(IDLE, a.worker.receive(TAG, Vec::new())).unwrap_err();
        });
        let used = usage::cpu_time() - before;
        assert!(used < IDLE / 4, "{used:?} of CPU time");
    })
    .join();
}

#[test]
fn a_worker_that_cannot_sleep_says_so_and_still_blocks() {
    let context = Context::builder().config(config(Transport::Shm)).build().unwrap();
    let worker = worker::<Single>(&context);
    assert_eq!(worker.wait(None).unwrap_err().status(), Status::Unsupported);
    assert_eq!(worker.driver().unwrap_err().status(), Status::Unsupported);
    let address = worker.address().unwrap();
    let sender = thread::spawn(move || {
        thread::sleep(10 * LULL);
        Worker::new(&context)?.connect(address)?.send_blocking(TAG, "late")
    });
    assert_eq!(worker.receive_blocking(TAG, &mut [0; 4]).unwrap().bytes(), b"late");
    sender.join().unwrap().unwrap();
}

#[test]
fn another_thread_ends_a_sleep_by_either_kind_of_waker() {
    let worker = worker::<Single>(&context(config(Transport::Shm)));
    let (flag, waker) = (AtomicBool::new(false), worker.waker().unwrap());
    let (wakers, to_wake) = mpsc::channel::<std::task::Waker>();
    let start = Instant::now();
    thread::scope(|scope| {
        scope.spawn(|| {
            thread::sleep(LULL);
            flag.store(true, Ordering::SeqCst);
            waker.wake();
        });
        worker.progress_until(|| flag.load(Ordering::SeqCst)).unwrap();

        let flag = &flag;
        scope.spawn(move || {
            thread::sleep(LULL);
            flag.store(false, Ordering::SeqCst);
            to_wake.iter().for_each(std::task::Waker::wake);
        });
        let cleared = std::future::poll_fn(move |cx| {
            let is_set = flag.load(Ordering::SeqCst);
            wakers.send(cx.waker().clone()).unwrap();
            if is_set { std::task::Poll::Pending } else { std::task::Poll::Ready(()) }
        });
        worker.block_on_timeout(wait::DEADLINE, cleared).unwrap();
    });
    assert!(start.elapsed() < wait::DEADLINE, "a wake-up was lost");
}

/// Each thread of one side plays with its own thread of the other, in its own form, with lulls in which they sleep.
fn stress<M: Mode>(transport: Transport, handled: &Arc<AtomicUsize>, pair: &Pair<M>)
where
    Side<M>: Sync,
{
    const THREADS: u64 = 4;
    let rounds = if is_emulated(transport) { 20 } else { 200 };
    let play = |side: &Side<M>, player: u64, leads: bool| {
        let Side { worker, endpoint } = side;
        let queue = worker.completion_queue();
        for step in 0..2 * rounds {
            let (seed, len) = (step << 8 | player, if step % 31 < 2 { LONG } else { 100 });
            if (step % 2 == 0) == leads {
                if step % 41 == player {
                    thread::sleep(LULL);
                }
                queue.track_quietly(0, endpoint.send_active(AmId(1), []));
                endpoint.send_blocking(Tag(player), pattern::bytes(seed, len)).unwrap();
            } else {
                let receive = worker.receive(Tag(player), vec![0; len]);
                let received = match player % 2 {
                    0 => receive.wait(),
                    _ => worker.block_on_timeout(wait::DEADLINE, receive).unwrap(),
                };
                pattern::check(seed, len, received.unwrap().bytes());
            }
        }
        assert_eq!(queue.wait_for(rounds).unwrap().successes, rounds);
    };
    let (start, sides) = (Instant::now(), [(&pair.a, true), (&pair.b, false)]);
    thread::scope(|scope| {
        let players = (0..THREADS).flat_map(|player| sides.map(|(side, leads)| (side, player, leads)));
        players.for_each(|(side, player, leads)| _ = scope.spawn(move || play(side, player, leads)));
    });
    assert!(start.elapsed() < wait::DEADLINE, "a wake-up was lost");
    pair.until("every active message", || handled.load(Ordering::SeqCst) as u64 == 2 * THREADS * rounds);
}

#[apply(everywhere)]
fn threads_share_a_worker(transport: Transport) {
    fn counter<M: Mode>(handled: &Arc<AtomicUsize>) -> impl FnMut(ActiveMessage<M>) + Send + use<M> {
        let handled = handled.clone();
        move |_| _ = handled.fetch_add(1, Ordering::SeqCst)
    }

    let (pair, handled) = (Pair::<Multi>::with(config(transport)), Arc::default());
    for side in [&pair.a, &pair.b] {
        side.worker.on_active(AmId(1), counter(&handled)).unwrap();
    }
    stress(transport, &handled, &pair);

    let (pair, handled) = (Pair::<Serialized>::with(config(transport)), Arc::default());
    for side in [&pair.a, &pair.b] {
        side.worker.on_active(AmId(1), counter(&handled)).unwrap();
    }
    stress(transport, &handled, &pair);
}

#[apply(everywhere)]
fn a_thread_that_sleeps_sends_on_what_another_has_left_behind(transport: Transport) {
    let Pair::<Multi> { a, b } = Pair::with(config(transport));
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| a.worker.progress_until(|| false));
        let (data, mut room) = (bytes::Bytes::from(pattern::bytes(1, SIZES[1])), vec![0; SIZES[1]]);
        for _ in 0..2 {
            thread::sleep(10 * LULL);
            (0..20).for_each(|_| a.endpoint.send(TAG, data.clone()).detach().unwrap());
            (0..20).for_each(|_| assert!(b.worker.receive_blocking(TAG, &mut room).unwrap().bytes() == data));
        }
        a.worker.shut_down();
        assert_eq!(sleeper.join().unwrap().unwrap_err().status(), Status::Canceled);
    });
}

#[test]
fn threads_that_copy_one_region_at_once_see_only_bytes_that_were_written() {
    const LEN: usize = 5000;
    let context = context(config(Transport::Loopback));
    let region = context.map(vec![1; LEN], MapOptions::new()).unwrap();
    let copy = |byte| {
        let worker = worker::<Single>(&context);
        let endpoint = worker.connect(worker.address().unwrap()).unwrap();
        let key = endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
        for len in [1, 3, 7, 16, 31, 64, 500, LEN].repeat(10) {
            let (mut list, mut seen) =
                (GatherList::new(vec![region.clone()].into()), [(); 3].map(|()| vec![0; len]));
            region.write(0, &vec![byte; len]).unwrap();
            endpoint.put_blocking(&key, 0, vec![byte; len]).unwrap();
            endpoint.send_blocking(TAG, vec![byte; len]).unwrap();
            worker.receive_blocking(TAG, region.clone()).unwrap();
            endpoint.send_blocking(TAG, region.slice(..len).unwrap()).unwrap();
            worker.receive_blocking(TAG, &mut seen[0]).unwrap();
            region.read(0, &mut seen[1]).unwrap();
            list.push(0, 0, len).and_then(|()| list.read(&mut seen[2])).unwrap();
            assert!(seen.concat().iter().all(|byte| [1, 2].contains(byte)));
        }
    };
    std::thread::scope(|scope| _ = [1, 2].map(|byte| scope.spawn(move || copy(byte))));
}
