//! Completion queues and their counters.

use rucx_test::{transport, wait};

use crate::rig::*;

/// The tokens of the entries that one poll gives, with room for `room`.
fn tokens(queue: &CompletionQueue, room: usize) -> Vec<u64> {
    let mut entries: Vec<_> = std::iter::repeat_with(Entry::default).take(room).collect();
    let filled = queue.poll(&mut entries);
    entries[..filled].iter().map(|entry| entry.token).collect()
}

/// How `transport` names a peer in this process.
fn address_on(transport: Transport) -> String {
    match transport {
        Transport::Shm => format!("process {}", std::process::id()),
        Transport::Tcp => "127.0.0.1:".to_owned(),
        _ => "GID 10.77.0.1".to_owned(),
    }
}

#[apply(everywhere)]
fn an_entry_has_the_token_the_operation_the_length_and_the_sender(transport: Transport) {
    let pair = Pair::new(transport);
    let other = worker(&context(config(transport)));
    let from_other = other.connect(pair.b.worker.address().unwrap()).unwrap();
    let (queue, mut entries) = (pair.b.worker.completion_queue(), [Entry::default()]);
    let mut next = || {
        wait::until("an entry", || {
            other.progress() + pair.a.worker.progress() == 0 && queue.poll(&mut entries) == 1
        });
        std::mem::take(&mut entries[0])
    };
    for (token, len) in (0..).zip(SIZES) {
        for (from, sender) in [(&pair.a.endpoint, pair.a.worker.id()), (&from_other, other.id())] {
            queue.track(token, pair.b.worker.receive(TagPattern::ANY, vec![0; LONG]));
            from.send(TAG, pattern::bytes(token, len)).detach().unwrap();
            let mut entry = next();
            assert_eq!((entry.token, entry.operation, entry.len), (token, Operation::Receive, len));
            assert_eq!((entry.tag(), entry.error.is_none()), (Some(TAG), true));
            assert_eq!(pair.b.worker.reply_endpoint(entry.endpoint).info().unwrap().peer_id, sender);
            assert!(entry.take_buffer::<String>().is_none());
            pattern::check(token, len, &entry.take_buffer::<Vec<u8>>().unwrap()[..len]);
        }
    }

    let region = pair.a.worker.context().map(vec![1; 8], MapOptions::new()).unwrap();
    let key = pair.b.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
    queue.track(8, pair.b.endpoint.fetch_atomic(&key, 0, AtomicOp::Add(1u32)));
    assert_eq!(next().fetched(), Some(0x0101_0101));
    queue.track(9, pair.b.endpoint.send(TAG, "four"));
    let entry = next();
    assert_eq!((entry.operation, entry.len, entry.endpoint), (Operation::Send, 4, pair.b.endpoint.id()));
}

#[apply(everywhere)]
fn entries_with_no_room_wait_and_come_first(transport: Transport) {
    let pair = Pair::new(transport);
    let (queue, bystander) = (pair.b.worker.completion_queue(), pair.b.worker.completion_queue());
    (0..8).for_each(|token| queue.track(token, pair.b.worker.receive(TAG, Vec::new())));
    let send = |count| (0..count).for_each(|_| pair.run(pair.a.endpoint.send(TAG, [])).map(drop).unwrap());
    send(5);
    wait::until("five receives", || {
        assert_eq!((tokens(&queue, 0), tokens(&bystander, 4)), (vec![], vec![]));
        pair.a.worker.progress() == 0 && queue.counts().successes == 5
    });
    assert_eq!(tokens(&queue, 2), [0, 1]);
    send(3);
    let mut rest = tokens(&queue, 2);
    assert_eq!(rest, [2, 3]);
    wait::until("the rest", || {
        pair.a.worker.progress();
        rest.extend(tokens(&queue, 3));
        rest.len() == 6
    });
    assert_eq!(rest, [2, 3, 4, 5, 6, 7]);
}

#[apply(everywhere)]
fn quiet_sends_are_counted_and_waiting_on_the_counter_makes_progress(transport: Transport) {
    on_two_threads(
        config(transport),
        |side| {
            let (queue, releases) = (side.worker.completion_queue(), Releases::default());
            for len in SIZES {
                queue.track_quietly(0, side.endpoint.send(TAG, releases.buffer(vec![0; len])));
            }
            let counts = queue.wait_for(3).unwrap();
            assert_eq!((counts.successes, counts.errors, releases.count()), (3, 0, 3));
            assert_eq!(queue.poll(&mut [Entry::default()]), 0);
        },
        |side| {
            let (queue, mut entries) = (side.worker.completion_queue(), [Entry::default()]);
            for len in SIZES {
                queue.track(0, side.worker.receive(TAG, vec![0; len]));
                assert_eq!((queue.wait(&mut entries).unwrap(), entries[0].len), (1, len));
            }
        },
    );
}

#[apply(everywhere)]
fn a_quiet_send_that_fails_gives_an_entry_that_explains_it(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let (queue, peer) = (a.worker.completion_queue(), a.endpoint.info().unwrap());
    queue.track_quietly(1, a.endpoint.send(TAG, vec![3; LONG]));
    run(&[&b.worker], b.endpoint.abort()).unwrap();
    let cause = run(&[&a.worker, &b.worker], a.endpoint.failed());
    queue.track_quietly(2, a.endpoint.send(TAG, vec![3; 8]));

    let address = address_on(transport);
    let mut entries: [Entry; 4] = Default::default();
    // The second fails at once, and the first only when its lane has ended.
    let first = queue.wait(&mut entries).unwrap();
    assert_eq!(if first == 1 { 1 + queue.wait(&mut entries[1..]).unwrap() } else { first }, 2);
    entries[..2].sort_by_key(|entry| entry.token);
    for (token, entry) in (1..).zip(&mut entries[..2]) {
        let error = entry.error.clone().unwrap();
        assert_eq!(
            (entry.token, error.status(), error.vendor_code()),
            (token, cause.status(), cause.vendor_code())
        );
        for part in [transport::device(transport), &peer.peer_host, &address, &cause.to_string()] {
            assert!(error.to_string().contains(part), "{error:?} does not name {part:?}");
        }
        assert_eq!(entry.take_buffer::<Vec<u8>>().unwrap()[0], 3);
    }
    assert_eq!((queue.counts().successes, queue.counts().errors), (0, 2));
}

#[apply(everywhere)]
fn an_operation_that_fails_alone_names_the_device_and_the_peers_host_and_address(transport: Transport) {
    let pair = Pair::new(transport);
    let (queue, mut entries) = (pair.b.worker.completion_queue(), [Entry::default()]);
    let region = pair.a.worker.context().map(vec![1; 8], MapOptions::new()).unwrap();
    let key = pair.b.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
    queue.track(0, pair.b.endpoint.fetch_atomic(&key, 8, AtomicOp::Add(1u32)));
    queue.track(1, pair.b.worker.receive(TAG, vec![0; 4]));
    pair.a.endpoint.send(TAG, "too long").detach().unwrap();

    let host = pair.b.endpoint.info().unwrap().peer_host;
    for status in [Status::OutOfRange, Status::Truncated] {
        pair.until("an entry", || queue.poll(&mut entries) == 1);
        let error = entries[0].error.take().unwrap();
        assert_eq!(error.status(), status);
        for part in [transport::device(transport), &host, &address_on(transport)] {
            assert!(error.to_string().contains(part), "{error:?} does not name {part:?}");
        }
    }
    pair.round_trip();
}

#[test]
fn cancelling_a_token_gives_an_entry_and_dropping_the_queue_releases_the_rest() {
    let (pair, releases) = (Pair::new(Transport::Shm), Releases::default());
    let (queue, mut entries) = (pair.a.worker.completion_queue(), [Entry::default()]);
    (0..4).for_each(|token| queue.track(token, pair.a.worker.receive(TAG, releases.buffer(vec![0; 8]))));
    for (overwritten, token) in [2, 0].into_iter().enumerate() {
        queue.cancel(token);
        assert_eq!((queue.poll(&mut entries), entries[0].token, releases.count()), (1, token, overwritten));
        assert_eq!(entries[0].error.as_ref().map(Error::status), Some(Status::Canceled));
    }
    drop(queue);
    assert_eq!((releases.count(), pair.a.worker.load().operations), (3, 0));
}

#[apply(everywhere)]
fn a_queue_gives_the_clients_and_the_failures_that_it_watches(transport: Transport) {
    let [server, early, late] = [(); 3].map(|()| worker::<Single>(&context(config(transport))));
    let (listener, queue) = (server.listen(loopback()).unwrap(), server.completion_queue());
    let next = || {
        let mut entries = [Entry::default()];
        rucx_test::wait::until("an entry", || {
            _ = (early.progress(), late.progress());
            queue.poll(&mut entries) == 1
        });
        std::mem::take(&mut entries[0])
    };
    let connect = |worker: &Worker, id| {
        worker.connect_socket_with(listener.local_address(), ConnectOptions::new().client_id(id)).unwrap()
    };
    let accept = |id| {
        let mut entry = next();
        let client = entry.take_client().unwrap();
        assert_eq!((entry.token, entry.operation, client.client_id()), (9, Operation::Connect, id));
        client.accept(&server).unwrap()
    };

    // This one waits at the listener before that is watched.
    let first = connect(&early, 1);
    rucx_test::wait::until("the first client", || {
        early.progress() + server.progress() == 0 && !server.arm().unwrap()
    });
    queue.watch_listener(9, &listener);
    let to_first = accept(1);
    let (second, to_second) = (connect(&late, 2), accept(2));
    for (token, client, endpoint) in [(1, &first, &to_first), (2, &second, &to_second)] {
        queue.watch_endpoint(token, endpoint);
        client.send(TAG, "here").detach().unwrap();
        queue.track(token, server.receive(TAG, vec![0; 4]));
        assert_eq!(next().endpoint, endpoint.id());
    }

    queue.track(1, to_first.send_sync(TAG, "never received"));
    first.abort().detach().unwrap();
    let ends = [next(), next()].map(|it| (it.token, it.operation, it.endpoint, it.error.is_some()));
    assert_eq!(
        ends,
        [Operation::Send, Operation::Failure].map(|operation| (1, operation, to_first.id(), true))
    );
    queue.watch_endpoint(3, &to_first);
    assert_eq!((next().token, queue.counts().errors), (3, 1));

    run(&[&server, &late], to_second.abort()).unwrap();
    assert_eq!(queue.poll(&mut [Entry::default()]), 0);
}
