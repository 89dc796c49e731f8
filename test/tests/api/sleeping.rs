//! An event loop is not told to sleep while something waits for it, and is woken by what other threads do.

use std::time::Instant;

use rucx_test::wait;

use crate::rig::*;

/// Makes progress until `worker` may sleep.
fn arm<M: Mode>(worker: &Worker<M>) {
    wait::until("a worker with nothing to do", || worker.progress() == 0 && worker.arm().unwrap());
}

/// Shows that `b` may not sleep, however often it asks, until `take` has found what waits.
fn assert_awake_until(pair: &Pair, take: impl FnOnce() -> bool) {
    pair.round_trip();
    for _ in 0..100 {
        pair.progress();
        assert!(!pair.b.worker.arm().unwrap());
    }
    assert!(take());
    arm(&pair.b.worker);
}

#[apply(everywhere)]
fn what_waits_in_a_queue_or_an_inbox_keeps_a_loop_awake(transport: Transport) {
    let pair = Pair::new(transport);
    let (queue, inbox) = (pair.b.worker.completion_queue(), pair.b.worker.inbox(AmId(1)).unwrap());
    queue.track(0, pair.b.worker.receive(TAG, vec![0; 8]));
    pair.a.endpoint.send(TAG, "x").detach().unwrap();
    assert_awake_until(&pair, || queue.poll(&mut [Entry::default()]) == 1);

    pair.a.endpoint.send_active(AmId(1), "x").detach().unwrap();
    assert_awake_until(&pair, || inbox.try_next().is_some());

    pair.a.endpoint.send_active(AmId(1), "x").detach().unwrap();
    drop(pair.run(inbox.next()).unwrap().into_vec());
    assert_awake_until(&pair, || inbox.try_next().is_some());
}

#[test]
fn a_client_at_a_listener_keeps_a_loop_awake() {
    let pair = Pair::new(Transport::Shm);
    let listener = pair.b.worker.listen(loopback()).unwrap();
    let _clients = [(); 2].map(|()| pair.a.worker.connect_socket(listener.local_address()).unwrap());
    let _first = pair.run(listener.next()).unwrap();
    pair.until("the second client", || {
        (0..100).all(|_| pair.b.worker.progress() == 0 && !pair.b.worker.arm().unwrap())
    });
    assert_awake_until(&pair, || listener.try_next().is_some());
}

#[apply(everywhere)]
fn a_sleeper_is_woken_by_what_another_thread_leaves_for_it(transport: Transport) {
    let pair = Pair::<Multi>::with(config(transport));
    let Side { worker, endpoint } = &pair.b;
    let (queue, inbox) = (worker.completion_queue(), worker.inbox(AmId(1)).unwrap());
    let assert_wakes = |act: &(dyn Fn() + Sync)| {
        arm(worker);
        std::thread::scope(|scope| _ = scope.spawn(act));
        let mut fds =
            [rustix::event::PollFd::from_borrowed_fd(worker.fd().unwrap(), rustix::event::PollFlags::IN)];
        assert_eq!(rustix::event::poll(&mut fds, Some(&Default::default())), Ok(1));
    };
    assert_wakes(&|| queue.track(0, endpoint.flush()));
    assert_eq!(pair.run(async { queue.wait(&mut [Entry::default()]) }).unwrap(), 1);
    assert_wakes(&|| endpoint.send_sync(TAG, "x").detach().unwrap());

    pair.a.endpoint.send_active(AmId(1), "x").detach().unwrap();
    let unread = std::sync::Mutex::new(Some(pair.run(inbox.next()).unwrap().into_vec()));
    assert_wakes(&|| drop(unread.lock().unwrap().take()));
    let start = Instant::now();
    worker.wait(Some(wait::DEADLINE)).unwrap();
    assert!(start.elapsed() < wait::DEADLINE && inbox.try_next().is_some());
}
