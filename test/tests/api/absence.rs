//! Posted work finishes while one side, or each, makes no call at all.

use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::Duration;

use rucx_test::transport::is_emulated;
use rucx_test::{Child, seccomp, wait};

use crate::rig::*;

/// Which side makes no call once it has posted. `A` sends, or makes the accesses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Away {
    A,
    B,
}

fn sizes(transport: Transport) -> [usize; 4] {
    let is_slow = is_emulated(transport) || cfg!(atomic_copies);
    [8, 5000, LONG, if is_slow { 2 << 20 } else { 64 << 20 }]
}

/// On default settings. Unless it `has_met`, neither worker has ever made progress.
fn pair(transport: Transport, has_met: bool) -> Pair {
    let config = config(transport).with("RNDV_THRESH", "auto").unwrap();
    if has_met {
        return Pair::with(config);
    }
    let [a, b] = [config.clone(), config].map(|config| worker(&context(config)));
    let (a_to_b, b_to_a) =
        (a.connect(b.address().unwrap()).unwrap(), b.connect(a.address().unwrap()).unwrap());
    Pair { a: Side { endpoint: a_to_b, worker: a }, b: Side { endpoint: b_to_a, worker: b } }
}

/// Waits for the side that is there, alone, and then for the other. Gives what was received.
fn finish<S: Future, R: Future>(pair: &Pair, away: Away, send: S, receive: R) -> (S::Output, R::Output) {
    match away {
        Away::A => {
            let received = run(&[&pair.b.worker], receive);
            (run(&[&pair.a.worker], send), received)
        }
        Away::B => (run(&[&pair.a.worker], send), run(&[&pair.b.worker], receive)),
    }
}

fn messages_finish(transport: Transport, away: Away, has_met: bool) {
    let pair = pair(transport, has_met);
    let (a, b) = (&pair.a.endpoint, &pair.b);
    let inbox = b.worker.inbox(AmId(3)).unwrap();
    for len in sizes(transport) {
        let (mut data, mut room) = (pattern::bytes(1, len), vec![0; len]);
        for kind in ["tag", "sync", "stream", "active"] {
            let (sent, received) = match kind {
                "tag" => finish(&pair, away, a.send(TAG, data), b.worker.receive(TAG, room)),
                "sync" => {
                    let receive = b.worker.receive(TAG, room);
                    finish(&pair, away, a.send_sync(TAG, data), receive)
                }
                "stream" => finish(&pair, away, a.stream_send(data), b.endpoint.stream_receive_exact(room)),
                _ => {
                    // Only the receiver's user can post the second half.
                    let send = a.send_active(AmId(3), data);
                    let message = run(&[&b.worker], inbox.next()).unwrap();
                    finish(&pair, away, send, message.receive(room))
                }
            };
            (data, room) = (sent.unwrap(), received.unwrap().buffer);
            assert!(room == data, "{kind} of {len} bytes");
            room.fill(0);
        }
    }
}

/// A put, a get and an atomic operation of each size. A last put shows the owner that those before it are over.
fn accesses_finish(transport: Transport, away: Away, has_met: bool) -> EndpointCounters {
    let pair = pair(transport, has_met);
    let (a, context) = (&pair.a.endpoint, pair.b.worker.context());
    for (len, is_heap) in sizes(transport).into_iter().flat_map(|len| [(len, true), (len, false)]) {
        let options = MapOptions::new();
        let region = if is_heap {
            context.map(vec![0; 16 + len], options)
        } else {
            context.allocate(16 + len, options)
        };
        let region = region.unwrap();
        let key = a.unpack_key(&region.pack_key().unwrap()).unwrap();
        let put = a.put(&key, 16, pattern::bytes(2, len));
        a.fence();
        let (get, sum) = (a.get(&key, 16, vec![0; len]), a.fetch_atomic(&key, 8, AtomicOp::Add(5u64)));
        a.fence();
        let (last, flush) = (a.put(&key, 0, 1u64.to_ne_bytes()), a.flush());
        if away == Away::A {
            wait::until("the last put", || {
                pair.b.worker.progress();
                region.load(0).unwrap() == 1
            });
            run(&[&pair.a.worker, &pair.b.worker], flush).unwrap();
        } else {
            run(&[&pair.a.worker], flush).unwrap();
        }
        let mut bytes = vec![0; len];
        region.read(16, &mut bytes).unwrap();
        let (data, got) = (run(&[&pair.a.worker], put).unwrap(), run(&[&pair.a.worker], get).unwrap());
        assert!(bytes == data && got == data, "{len} bytes");
        assert_eq!((run(&[&pair.a.worker], sum).unwrap(), region.load(8).unwrap()), (0, 5));
        run(&[&pair.a.worker], last).unwrap();
    }
    a.info().unwrap().counters
}

#[apply(everywhere)]
fn each_message_finishes(
    transport: Transport,
    #[values(Away::A, Away::B)] away: Away,
    #[values(false, true)] has_met: bool,
) {
    messages_finish(transport, away, has_met);
}

#[apply(everywhere)]
fn each_access_finishes(
    transport: Transport,
    #[values(Away::A, Away::B)] away: Away,
    #[values(false, true)] has_met: bool,
) {
    accesses_finish(transport, away, has_met);
}

#[rstest]
fn each_operation_finishes_where_cross_memory_attach_is_refused(#[values(false, true)] is_a_away: bool) {
    Child::spawn(is_a_away, |is_a_away, _| {
        seccomp::refuse(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], libc::EPERM);
        let away = if is_a_away { Away::A } else { Away::B };
        messages_finish(Transport::Shm, away, true);
        assert_eq!(accesses_finish(Transport::Shm, away, true).sent_by(Protocol::AttachedAccess).bytes, 0);
    })
    .join();
}

#[test]
fn work_finishes_where_the_kernel_refuses_membarrier() {
    Child::spawn((), |(), _| {
        seccomp::refuse(&[libc::SYS_membarrier], libc::EPERM);
        let pair = Pair::new(Transport::Tcp);
        let _receive = pair.b.worker.receive(TAG, vec![0; LONG]);
        run(&[&pair.a.worker], pair.a.endpoint.send_sync(TAG, vec![1; LONG])).unwrap();
    })
    .join();
}

#[apply(everywhere)]
fn a_burst_of_puts_lands_with_both_sides_away(transport: Transport) {
    let pair = Pair::new(transport);
    let region = pair.b.worker.context().map(vec![0; 800], MapOptions::new()).unwrap();
    let key = pair.a.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
    for round in 1..=3u64 {
        (0..100).for_each(|word| pair.a.endpoint.put(&key, 8 * word, round.to_ne_bytes()).detach().unwrap());
        wait::until("the puts", || (0..100).all(|word| region.load(8 * word).unwrap() == round));
        pair.round_trip();
    }
}

#[apply(everywhere)]
fn a_flush_and_a_close_need_no_call_of_the_peers(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    (0..100u8).for_each(|number| a.endpoint.send(TAG, [number]).detach().unwrap());
    run(&[&a.worker], a.endpoint.flush()).unwrap();
    run(&[&a.worker], a.endpoint.close()).unwrap();
    for number in 0..100 {
        assert_eq!(run(&[&b.worker], b.worker.receive(TAG, vec![0])).unwrap().bytes(), [number]);
    }
}

fn without_stand_in(transport: Transport) -> Pair {
    Pair::with(config(transport).with("STAND_IN", "n").unwrap())
}

#[test]
fn on_one_host_the_heap_is_reached_with_no_stand_in() {
    let pair = without_stand_in(Transport::Shm);
    let region = pair.b.worker.context().map(vec![0; 3 << 20], MapOptions::new()).unwrap();
    let (a, data) = (&pair.a.endpoint, pattern::bytes(1, 3 << 20));
    let key = a.unpack_key(&region.pack_key().unwrap()).unwrap();
    a.put_blocking(&key, 0, &data).unwrap();
    assert!(a.get(&key, 0, vec![0; 3 << 20]).wait().unwrap() == data);
    assert_eq!(a.info().unwrap().counters.sent_by(Protocol::AttachedAccess).bytes, 6 << 20);
}

#[test]
fn on_one_host_a_receiver_finishes_alone_whichever_way_it_has_chosen() {
    let pair = without_stand_in(Transport::Shm);
    for round in 0..40 {
        let send = pair.a.endpoint.send(TAG, pattern::bytes(round, 1 << 20));
        let received = run(&[&pair.b.worker], pair.b.worker.receive(TAG, vec![0; 1 << 20]));
        pattern::check(round, 1 << 20, received.unwrap().bytes());
        pair.run(send).unwrap();
    }
    let counters = pair.a.endpoint.info().unwrap().counters;
    assert!(counters.sent_by(Protocol::RendezvousCopy).bytes > 0, "it never asked for fragments");
}

#[test]
fn with_the_stand_in_turned_off_nothing_moves_between_calls() {
    let pair = without_stand_in(Transport::Tcp);
    let region = pair.b.worker.context().map(vec![0; 8], MapOptions::new()).unwrap();
    let key = pair.a.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
    let put = pair.a.endpoint.put(&key, 0, [1; 8]);
    wait::keep(Duration::from_millis(50), || _ = pair.a.worker.progress());
    assert_eq!(region.load(0).unwrap(), 0);
    pair.run(put).unwrap();
}

/// Bytes behind callbacks, which note the threads that run them.
struct Watched(Vec<u8>, Arc<Mutex<Vec<ThreadId>>>);

impl Pack for Watched {
    fn packed_len(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        self.1.lock().unwrap().push(thread::current().id());
        out.copy_from_slice(&self.0[offset..][..out.len()]);
        Ok(out.len())
    }
}

impl Unpack for Watched {
    fn capacity(&self) -> usize {
        self.0.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.1.lock().unwrap().push(thread::current().id());
        self.0[offset..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

#[apply(everywhere)]
fn the_users_code_runs_only_on_the_users_thread(transport: Transport) {
    let (pair, threads) = (Pair::new(transport), Arc::new(Mutex::new(Vec::new())));
    let (a, b, noted) = (&pair.a, &pair.b, Arc::clone(&threads));
    b.worker.on_active(AmId(3), move |_| noted.lock().unwrap().push(thread::current().id())).unwrap();
    a.endpoint.send_active(AmId(3), [1]).detach().unwrap();
    for len in SIZES {
        let receive = b.worker.receive(TAG, Packed::new(Watched(vec![0; len], threads.clone())));
        run(&[&a.worker], a.endpoint.send_sync(TAG, pattern::bytes(1, len))).unwrap();
        pattern::check(1, len, &run(&[&b.worker], receive).unwrap().buffer.into_inner().0);

        let send = a.endpoint.send(TAG, Packed::new(Watched(pattern::bytes(2, len), threads.clone())));
        let receive = b.worker.receive(TAG, vec![0; len]);
        wait::keep(Duration::from_millis(30), || _ = b.worker.progress());
        pattern::check(2, len, pair.run(receive).unwrap().bytes());
        pair.run(send).unwrap();
    }
    let threads = threads.lock().unwrap();
    assert!(threads.len() > 6 && threads.iter().all(|&id| id == thread::current().id()));
}

#[apply(everywhere)]
fn a_worker_that_comes_and_goes_on_another_thread_loses_nothing(transport: Transport) {
    let play = |side: &Side<Serialized>, seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 0..if is_emulated(transport) { 30 } else { 300 } {
            let len = SIZES[round as usize % 3];
            let receive = side.worker.receive(TAG, vec![0; len]);
            let send = side.endpoint.send(TAG, pattern::bytes(round, len));
            thread::sleep(Duration::from_micros(random.u64(..300) * random.u64(..20)));
            pattern::check(round, len, receive.wait().unwrap().bytes());
            send.wait().unwrap();
        }
    };
    on_two_threads(config(transport), |side| play(side, 1), |side| play(side, 2));
}

#[test]
fn an_abort_waits_for_a_put_that_another_thread_has_attached_for() {
    const LEN: usize = 8 << 20;
    for _ in 0..4 {
        let config = config(Transport::Shm).with("STAND_IN", "n").unwrap();
        let Pair::<Serialized> { a, b } = Pair::with(config);
        let region = b.worker.context().map(vec![0; LEN], MapOptions::new()).unwrap();
        let key = a.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
        let (ones, mut bytes) = (vec![1; LEN], vec![0; LEN]);
        thread::scope(|scope| {
            scope.spawn(|| while a.endpoint.put_blocking(&key, 0, &ones).is_ok() {});
            wait::until("a put", || region.load(0).unwrap() != 0);
            b.endpoint.abort().wait().unwrap();
            region.write(0, &bytes).unwrap();
        });
        region.read(0, &mut bytes).unwrap();
        assert!(bytes == vec![0; LEN]);
    }
}

#[apply(everywhere)]
fn a_sleeper_is_woken_even_if_its_stand_in_has_taken_the_event(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    for len in SIZES {
        let receive = b.worker.receive(TAG, vec![0; len]);
        wait::until("arming", || b.worker.progress() == 0 && b.worker.arm().unwrap());
        // This is over only once the stand-in has taken the message, and so cleared what made the transport readable.
        run(&[&a.worker], a.endpoint.send_sync(TAG, pattern::bytes(1, len))).unwrap();
        thread::sleep(Duration::from_millis(10));
        assert!(wait::is_readable(b.worker.fd().unwrap(), wait::DEADLINE));
        pattern::check(1, len, run(&[&b.worker], receive).unwrap().bytes());
    }
}

#[apply(everywhere)]
fn a_message_that_the_stand_in_took_in_shows_only_after_those_before_it(transport: Transport) {
    let pair = Pair::new(transport);
    let (a, b) = (&pair.a, &pair.b.worker);
    let inbox = b.inbox(AmId(3)).unwrap();
    a.endpoint.send(Tag(1), [1]).detach().unwrap();
    pair.until("the first message", || b.probe(Tag(1)).is_some());
    let last = b.receive(Tag(3), vec![0]);
    a.endpoint.send_active(AmId(3), [0]).detach().unwrap();
    a.endpoint.send(Tag(2), [2]).detach().unwrap();
    run(&[&a.worker], a.endpoint.send_sync(Tag(3), [3])).unwrap();

    assert!(b.probe(Tag(1)).is_some() && b.probe(Tag(2)).is_none());
    assert_eq!(run(&[b], b.receive(Tag(2), vec![0])).unwrap().bytes(), [2]);
    assert!(inbox.try_next().is_some() && last.is_finished());
}

#[test]
fn the_stand_in_connects_from_its_workers_network_namespace() {
    Child::spawn((), |(), _| {
        let _first_of_this_process = Pair::new(Transport::Shm);
        rucx_test::netns::Namespace::new().run(|| {
            let [client, server] = [(); 2].map(|()| worker::<Single>(&context(config(Transport::Tcp))));
            let listener = server.listen(loopback()).unwrap();
            // Its lane is made once the listener has answered, by when it is away.
            let endpoint = client.connect_socket(listener.local_address()).unwrap();
            let _send = endpoint.send(TAG, "hello");
            let _accepted = run(&[&server], listener.accept()).unwrap();
            assert_eq!(run(&[&server], server.receive(TAG, vec![0; 8])).unwrap().bytes(), b"hello");
        });
    })
    .join();
}
