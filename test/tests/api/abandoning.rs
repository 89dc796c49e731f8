//! Requests that are dropped or forgotten at each stage of each protocol.
//!
//! A stage is a number of turns, which alternate between the two workers. It grows until the operation is over by
//! then. Released buffers are spoilt, so bytes that arrive intact were read before the release.

use crate::rig::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum How {
    Drop,
    Forget,
}

/// How many stages are one turn apart, before each is twice the last.
pub const FINE_STAGES: usize = 8;

/// Calls `attempt` with ever more turns, until it says that its request was over.
fn at_each_stage(mut attempt: impl FnMut(usize, How) -> bool) {
    for how in [How::Drop, How::Forget] {
        let mut turns = 0;
        while !attempt(turns, how) {
            turns = if turns < FINE_STAGES { turns + 1 } else { turns * 2 };
        }
    }
}

/// Gives up `request` after `turns`, and says whether it was over.
fn abandon<T: Outcome>(pair: &Pair, request: Request<T>, turns: usize, how: How) -> bool {
    for side in [&pair.a, &pair.b].into_iter().cycle().take(turns) {
        side.worker.progress();
        if turns > FINE_STAGES && !request.is_finished() {
            std::thread::yield_now();
        }
    }
    let was_over = request.is_finished();
    match how {
        How::Drop => drop(request),
        How::Forget => std::mem::forget(request),
    }
    was_over
}

/// Waits until nothing is under way, and checks that only a dropped request's buffer was released, once.
fn settle(pair: &Pair, releases: &Releases, how: How) {
    pair.round_trip();
    pair.until("every operation to end", || {
        [&pair.a, &pair.b].iter().all(|it| it.worker.load().operations == 0)
    });
    assert_eq!(releases.count(), usize::from(how == How::Drop));
}

/// A pair and a size for each protocol of tagged and active messages.
pub fn each_protocol(transport: Transport, mut test: impl FnMut(&Pair, usize)) {
    let pair = Pair::new(transport);
    test(&pair, SIZES[0]);
    test(&pair, SIZES[1]);
    for scheme in ["get", "put", "copy"] {
        test(&Pair::with(config(transport).with("RNDV_SCHEME", scheme).unwrap()), LONG);
    }
}

#[apply(anywhere)]
fn an_abandoned_send_arrives_whole_or_not_at_all(transport: Transport) {
    each_protocol(transport, |pair, len| {
        for synchronous in [false, true] {
            at_each_stage(|turns, how| {
                let (releases, receive) = (Releases::default(), pair.b.worker.receive(TAG, vec![0; len]));
                let (endpoint, data) = (&pair.a.endpoint, releases.buffer(pattern::bytes(turns as u64, len)));
                let send = if synchronous { endpoint.send_sync(TAG, data) } else { endpoint.send(TAG, data) };
                let was_over = abandon(pair, send, turns, how);
                pair.round_trip();
                receive.cancel();
                match pair.run(receive) {
                    Ok(received) => pattern::check(turns as u64, len, received.bytes()),
                    Err(failed) => assert_eq!((failed.status(), how), (Status::Canceled, How::Drop)),
                }
                settle(pair, &releases, how);
                was_over
            });
        }
    });
}

#[apply(anywhere)]
fn an_abandoned_receive_lets_its_sender_finish(transport: Transport) {
    each_protocol(transport, |pair, len| {
        at_each_stage(|turns, how| {
            let releases = Releases::default();
            let receive = pair.b.worker.receive(TAG, releases.buffer(vec![0; len]));
            let send = pair.a.endpoint.send(TAG, pattern::bytes(1, len));
            let was_over = abandon(pair, receive, turns, how);
            pair.round_trip();
            match pair.b.worker.try_claim(TAG) {
                Some(unmatched) => pattern::check(1, len, &pair.run(unmatched.into_vec()).unwrap()),
                None => assert_eq!(how, How::Forget, "a dropped receive took a message"),
            }
            pair.run(send).unwrap();
            settle(pair, &releases, how);
            was_over
        });
    });
}

#[apply(anywhere)]
fn either_end_of_an_active_message_can_be_abandoned(transport: Transport) {
    each_protocol(transport, |pair, len| {
        let inbox = pair.b.worker.inbox(AmId(1)).unwrap();
        at_each_stage(|turns, how| {
            let releases = Releases::default();
            let send = pair.a.endpoint.send_active(AmId(1), releases.buffer(pattern::bytes(2, len)));
            // A long one is not over before it is received, and its RTS has gone by the last fine stage.
            let was_over = abandon(pair, send, turns, how) || turns > FINE_STAGES;
            pair.round_trip();
            match inbox.try_next() {
                Some(message) => pattern::check(2, len, &pair.run(message.into_vec()).unwrap()),
                None => assert_eq!(how, How::Drop),
            }
            settle(pair, &releases, how);
            was_over
        });
        at_each_stage(|turns, how| {
            let (releases, send) = (Releases::default(), pair.a.endpoint.send_active(AmId(1), vec![0; len]));
            let receive = pair.run(inbox.next()).unwrap().receive(releases.buffer(vec![0; len]));
            let was_over = abandon(pair, receive, turns, how);
            pair.run(send).unwrap();
            assert_eq!(inbox.try_next().is_some(), how == How::Drop);
            settle(pair, &releases, how);
            was_over
        });
    });
}

#[apply(anywhere)]
fn either_end_of_a_stream_can_be_abandoned(transport: Transport) {
    at_each_stage(|turns, how| {
        let (pair, releases) = (Pair::new(transport), Releases::default());
        let send = pair.a.endpoint.stream_send(releases.buffer(pattern::bytes(3, LONG)));
        let was_over = abandon(&pair, send, turns, how);
        let received = pair.run(pair.b.endpoint.stream_receive_exact(vec![0; LONG])).unwrap();
        pattern::check(3, LONG, received.bytes());
        settle(&pair, &releases, how);

        let (releases, send) = (Releases::default(), pair.a.endpoint.stream_send(received.buffer));
        let receive = pair.b.endpoint.stream_receive_exact(releases.buffer(vec![0; LONG]));
        let was_over = abandon(&pair, receive, turns, how) && was_over;
        pair.run(send).unwrap();
        settle(&pair, &releases, how);
        was_over
    });
}

#[apply(anywhere)]
fn abandoned_one_sided_operations_take_effect(transport: Transport) {
    let pair = Pair::new(transport);
    let context = pair.b.worker.context();
    let regions = [context.allocate(LONG, MapOptions::new()), context.map(vec![0; LONG], MapOptions::new())];
    for region in regions.map(Result::unwrap) {
        let (endpoint, mut landed) = (&pair.a.endpoint, vec![0; LONG]);
        let key = endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
        at_each_stage(|turns, how| {
            let releases = Releases::default();
            let put = endpoint.put(&key, 0, releases.buffer(pattern::bytes(turns as u64, LONG)));
            let mut was_over = abandon(&pair, put, turns, how);
            pair.run(endpoint.flush()).unwrap();
            region.read(0, &mut landed).unwrap();
            pattern::check(turns as u64, LONG, &landed);
            settle(&pair, &releases, how);

            let (releases, before) = (Releases::default(), region.load(0).unwrap());
            was_over &= abandon(&pair, endpoint.get(&key, 0, releases.buffer(vec![0; LONG])), turns, how);
            was_over &= abandon(&pair, endpoint.fetch_atomic(&key, 0, AtomicOp::Xor(1u64)), turns, how);
            was_over &= abandon(&pair, endpoint.flush(), turns, how);
            settle(&pair, &releases, how);
            assert_eq!(region.load(0).unwrap(), before ^ 1);
            was_over
        });
    }
}
