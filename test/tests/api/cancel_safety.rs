//! A receive that is dropped unread leaves its message for the next one: whole, and in its old place.

use std::time::Duration;

use futures_lite::future::poll_once;

use crate::abandoning::{FINE_STAGES, each_protocol};
use crate::rig::*;

/// Takes what it is given, in order.
struct Collector(Vec<u8>);

impl Unpack for Collector {
    fn capacity(&self) -> usize {
        LONG
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        assert_eq!(offset, self.0.len());
        self.0.extend(bytes);
        Ok(())
    }
}

struct Refuser;

impl Unpack for Refuser {
    fn capacity(&self) -> usize {
        LONG
    }

    fn unpack(&mut self, _: usize, _: &[u8]) -> Result<(), Status> {
        Err(Status::Rejected)
    }
}

/// Drops `request` after `turns` that alternate between the workers, and says whether it was over.
fn drop_after<T: Outcome>(pair: &Pair, turns: usize, request: Request<T>) -> bool {
    if turns > FINE_STAGES {
        pair.until("the receive", || request.is_finished());
    }
    [&pair.a, &pair.b].into_iter().cycle().take(turns).for_each(|side| _ = side.worker.progress());
    request.is_finished()
}

/// Runs `$attempt` for each kind of `$buffer` and ever more `$turns`, until it says that its request was over.
macro_rules! with_each_buffer {
    ($pair:expr, $len:expr, |$buffer:ident, $turns:ident| $attempt:expr) => {
        let region = $pair.b.worker.context().allocate($len, MapOptions::new()).unwrap();
        with_each_buffer!(@ $buffer, $turns, $attempt;
            vec![0; $len],
            vec![0; $len / 2],
            Vectored::new(vec![vec![0; 3], vec![], vec![0; $len]]),
            region.clone(),
            Packed::new(Collector(Vec::new())),
            Packed::new(Refuser)
        );
    };
    (@ $buffer:ident, $turns:ident, $attempt:expr; $($make:expr),*) => {$(
        for $turns in [0, 1, 2, 3, 4, 6, FINE_STAGES + 1] {
            let $buffer = $make;
            if $attempt {
                break;
            }
        }
    )*};
}

/// Sends a long or short message, and then a short one that must not overtake it.
fn send_two(pair: &Pair, len: usize) -> [Request<Vec<u8>>; 2] {
    [pattern::bytes(1, len), b"second".to_vec()].map(|bytes| pair.a.endpoint.send(TAG, bytes))
}

fn receive_two(pair: &Pair, len: usize, sends: [Request<Vec<u8>>; 2]) {
    let [first, second] = [len, len].map(|len| pair.b.worker.receive(TAG, vec![0; len]));
    let first = pair.run(first).unwrap();
    assert_eq!((first.tag, first.sender), (TAG, pair.b.endpoint.id()));
    pattern::check(1, len, first.bytes());
    assert_eq!(pair.run(second).unwrap().bytes(), b"second");
    sends.into_iter().for_each(|send| _ = pair.run(send).unwrap());
}

#[apply(anywhere)]
fn a_tagged_message_outlives_a_receive_into_any_buffer(transport: Transport) {
    each_protocol(transport, |pair, len| {
        with_each_buffer!(pair, len, |buffer, turns| {
            let receive = pair.b.worker.receive(TAG, buffer);
            let sends = send_two(pair, len);
            let was_over = drop_after(pair, turns, receive);
            receive_two(pair, len, sends);
            was_over
        });
        assert_eq!(pair.b.worker.load().messages, 0);
    });
}

#[apply(anywhere)]
fn a_message_that_came_first_outlives_one_receive_after_another(transport: Transport) {
    each_protocol(transport, |pair, len| {
        let (sends, worker, releases) = (send_two(pair, len), &pair.b.worker, Releases::default());
        pair.round_trip();
        drop(worker.try_claim(TAG).unwrap().into_vec());
        for turns in 0..FINE_STAGES {
            drop_after(pair, turns / 2, worker.receive(TAG, releases.buffer(vec![0; len])));
            assert_eq!(worker.probe(TAG).map(|info| info.len), Some(len));
            drop_after(pair, turns / 2, worker.try_claim(TAG).unwrap().receive(Packed::new(Refuser)));
            assert!(releases.count() >= turns, "buffers pile up behind one transfer");
        }
        let mut lent = vec![0; len];
        worker
            .scope(|scope| {
                drop_after(pair, FINE_STAGES + 1, worker.receive(TAG, scope.lend(&mut lent)));
                Ok(())
            })
            .unwrap();
        drop(lent);
        receive_two(pair, len, sends);
    });
}

#[apply(anywhere)]
fn a_receive_that_is_posted_already_gets_the_message(transport: Transport) {
    each_protocol(transport, |pair, len| {
        for turns in [1, 2, 3, 4, FINE_STAGES + 1] {
            let [loser, next] = [len, len].map(|len| pair.b.worker.receive(TAG, vec![0; len]));
            let send = pair.a.endpoint.send_sync(TAG, pattern::bytes(2, len));
            drop_after(pair, turns, loser);
            pattern::check(2, len, pair.run(next).unwrap().bytes());
            pair.run(send).unwrap();
        }
    });
}

#[apply(anywhere)]
fn messages_keep_their_order_however_their_receives_are_dropped(transport: Transport) {
    const COUNT: u64 = 60;
    let pair = Pair::new(transport);
    // Every third message finds no receive, and the others find theirs before or after they arrive.
    let post =
        |rest| (0..COUNT).filter(move |n| n % 3 == rest).map(|n| pair.b.worker.receive(Tag(n), vec![0; 99]));
    let mut receives: Vec<_> = post(0).collect();
    (0..COUNT).for_each(|n| pair.a.endpoint.try_send(Tag(n), &pattern::bytes(n, n as usize)).unwrap());
    pair.round_trip();
    receives.extend(post(1));
    fastrand::Rng::with_seed(1).shuffle(&mut receives);
    drop(receives);
    for n in 0..COUNT {
        let received = pair.b.worker.receive(TagPattern::ANY, vec![0; 99]).wait().unwrap();
        assert_eq!(received.tag, Tag(n));
        pattern::check(n, n as usize, received.bytes());
    }
}

#[apply(anywhere)]
fn a_receive_that_keeps_a_copy_ends_as_it_would_without(transport: Transport) {
    each_protocol(transport, |pair, len| {
        let sends = [1, 2, 3].map(|seed| pair.a.endpoint.send(TAG, pattern::bytes(seed, len)));
        let worker = &pair.b.worker;
        let short = pair.run(worker.receive(TAG, vec![0; 5])).unwrap_err();
        assert_eq!((short.status(), short.len), (Status::Truncated, len));
        assert_eq!(short.buffer, pattern::bytes(1, len)[..5]);
        assert_eq!(
            pair.run(worker.receive(TAG, Packed::new(Refuser))).err().unwrap().status(),
            Status::Rejected
        );
        pattern::check(
            3,
            len,
            &pair.run(worker.receive(TAG, Packed::new(Collector(Vec::new())))).unwrap().buffer.0,
        );
        sends.into_iter().for_each(|send| _ = pair.run(send).unwrap());
        assert_eq!(worker.load().messages, 0);
    });
}

#[test]
fn a_truncated_message_that_is_too_long_to_keep_fails_the_next_receive() {
    const LEN: usize = (64 << 20) + 1;
    let pair = Pair::new(Transport::Loopback);
    pair.a.endpoint.send(TAG, vec![0; LEN]).detach().unwrap();
    drop_after(&pair, FINE_STAGES + 1, pair.b.worker.receive(TAG, vec![0; 8]));
    let failed = pair.run(pair.b.worker.receive(TAG, vec![0; LEN])).unwrap_err();
    assert_eq!((failed.status(), failed.len), (Status::Truncated, LEN));
}

#[apply(everywhere)]
fn a_receive_that_waits_for_a_returned_message_fails_with_its_sender(transport: Transport) {
    // A stand-in could finish the transfer before the abort.
    let config = config(transport).with("RNDV_SCHEME", "copy").and_then(|it| it.with("STAND_IN", "n"));
    let Pair::<Single> { a, b } = Pair::with(config.unwrap());
    let (workers, _send) = ([&a.worker, &b.worker], a.endpoint.send(TAG, vec![0; LONG]));
    drop(run(&workers, b.worker.claim(TAG)).unwrap().receive(vec![0; LONG]));
    let next = b.worker.receive(TAG, vec![0; LONG]);
    run(&workers, a.endpoint.abort()).unwrap();
    assert!(run(&workers, next).is_err());
    assert_eq!((b.worker.load().messages, b.worker.load().operations), (0, 0));
}

#[test]
fn a_timeout_in_the_middle_of_a_transfer_loses_nothing() {
    let pair = Pair::unaided(Transport::Shm);
    let (sends, worker) = (send_two(&pair, LONG), &pair.b.worker);
    let receive = async { worker.claim(TAG).await?.into_vec().await };
    assert!(worker.block_on_timeout(Duration::from_millis(5), receive).is_err());
    receive_two(&pair, LONG, sends);
}

#[apply(anywhere)]
fn an_active_message_goes_back_to_its_inbox(transport: Transport) {
    each_protocol(transport, |pair, len| {
        let (inbox, envelope) =
            (pair.b.worker.inbox(AmId(1)).unwrap(), Envelope::new(AmId(1)).header(b"head"));
        with_each_buffer!(pair, len, |buffer, turns| {
            let sends = [len, 1].map(|len| pair.a.endpoint.send_active(envelope, pattern::bytes(3, len)));
            let receive = pair.run(inbox.next()).unwrap().receive(buffer);
            let second = pair.run(inbox.next()).unwrap().into_vec();
            let was_over = drop_after(pair, turns, receive);
            drop(second);
            drop(inbox.try_next().unwrap().into_vec());
            for (len, send) in [len, 1].into_iter().zip(sends) {
                let message = inbox.try_next().unwrap();
                assert_eq!(message.header(), b"head");
                pattern::check(3, len, &pair.run(message.into_vec()).unwrap());
                pair.run(send).unwrap();
            }
            was_over
        });
        assert!(inbox.try_next().is_none() && pair.b.worker.load().messages == 0);
    });
}

#[apply(anywhere)]
fn bytes_go_back_to_the_front_of_their_stream(transport: Transport) {
    let (pair, len) =
        (Pair::<Single>::with(config(transport).with("UNEXPECTED_BUDGET", "16k").unwrap()), 50_000);
    for is_exact in [false, true] {
        with_each_buffer!(pair, len, |buffer, turns| {
            let reader = &pair.b.endpoint;
            let receive =
                if is_exact { reader.stream_receive_exact(buffer) } else { reader.stream_receive(buffer) };
            let send = pair.a.endpoint.stream_send(pattern::bytes(4, LONG));
            let was_over = drop_after(&pair, turns, receive);
            pattern::check(4, LONG, pair.run(reader.stream_receive_exact(vec![0; LONG])).unwrap().bytes());
            pair.run(send).unwrap();
            was_over
        });
    }
}

#[apply(anywhere)]
fn a_stream_keeps_its_order_however_its_receives_are_dropped(transport: Transport) {
    let pair = Pair::new(transport);
    let reader = &pair.b.endpoint;
    for seed in 0..20 {
        // The bytes run out in the middle of the fourth.
        let mut receives =
            Vec::from([5, 7, 3, 11, 4, 9].map(|len| reader.stream_receive_exact(vec![0; len])));
        pair.run(pair.a.endpoint.stream_send(pattern::bytes(seed, 20))).unwrap();
        pair.round_trip();
        fastrand::Rng::with_seed(seed).shuffle(&mut receives);
        drop(receives);
        pattern::check(seed, 20, pair.run(reader.stream_receive_exact(vec![0; 20])).unwrap().bytes());
    }
    let [loser, partial] = [3, 6].map(|len| reader.stream_receive_exact(vec![0; len]));
    pair.run(pair.a.endpoint.stream_send("abcdef")).unwrap();
    drop_after(&pair, FINE_STAGES + 1, loser);
    assert_eq!(pair.run(partial).unwrap().bytes(), b"abcdef");
}

#[apply(everywhere)]
fn an_accept_that_is_given_up_leaves_its_client(transport: Transport) {
    let [client, server] = [(); 2].map(|()| worker::<Single>(&context(config(transport))));
    let listener = server.listen(loopback()).unwrap();
    let mut loser = Box::pin(listener.accept());
    assert!(server.block_on(poll_once(&mut loser)).is_none());
    let _endpoint = client.connect_socket(listener.local_address()).unwrap();
    rucx_test::wait::until("the client", || {
        client.progress() + server.progress() == 0 && !server.arm().unwrap()
    });
    drop(loser);
    run(&[&client, &server], listener.accept()).unwrap();
}
