//! Tagged messages in each form.

use rucx_test::usage::allocations;

use crate::rig::*;

#[apply(everywhere)]
fn messages_arrive_in_the_order_of_the_calls_whatever_the_order_of_the_awaits(transport: Transport) {
    let pair = Pair::new(transport);
    let sizes = [LONG, 0, 8, RENDEZVOUS_FROM - 1, 8];
    let sends: Vec<_> =
        (0..).zip(sizes).map(|(seed, len)| pair.a.endpoint.send(TAG, pattern::bytes(seed, len))).collect();
    let receives: Vec<_> = sizes.iter().map(|_| pair.b.worker.receive(TAG, vec![0; LONG])).collect();
    for (seed, (send, receive)) in sends.into_iter().zip(receives).enumerate().rev() {
        let received = pair.run(receive).unwrap();
        pattern::check(seed as u64, sizes[seed], received.bytes());
        assert_eq!((received.tag, received.sender, received.buffer.len()), (TAG, pair.b.endpoint.id(), LONG));
        pattern::check(seed as u64, sizes[seed], &pair.run(send).unwrap());
    }
}

#[apply(everywhere)]
fn blocking_calls_carry_borrowed_memory_both_ways(transport: Transport) {
    on_two_threads(
        config(transport),
        |side| {
            for len in SIZES {
                side.endpoint.send_blocking(TAG, &pattern::bytes(1, len)[..]).unwrap();
                let mut echo = vec![0; len];
                assert_eq!(side.worker.receive_blocking(TAG, &mut echo).unwrap().len, len);
                pattern::check(1, len, &echo);
            }
        },
        |side| {
            let mut buffer = vec![0; LONG];
            for _ in SIZES {
                let message = side.worker.receive_blocking(TagPattern::ANY, &mut buffer[..]).unwrap();
                let back = side.worker.reply_endpoint(message.sender);
                back.send_blocking(message.tag, message.bytes()).unwrap();
            }
        },
    );
}

#[apply(everywhere)]
fn a_mask_picks_among_messages_and_a_claim_hides_one(transport: Transport) {
    let pair = Pair::new(transport);
    let Side { worker, .. } = &pair.b;
    let claiming = worker.claim(Tag(0x20).masked(0xf0));
    for (tag, len) in [(0x11, 1), (0x22, LONG), (0x23, 3), (0x24, LONG)] {
        pair.a.endpoint.send(Tag(tag), pattern::bytes(tag, len)).detach().unwrap();
    }
    let claimed = pair.run(claiming).unwrap();
    assert_eq!((claimed.info().tag, claimed.info().len), (Tag(0x22), LONG));
    pair.round_trip();
    assert_eq!(worker.probe(Tag(0x20).masked(0xf0)).map(|found| found.tag), Some(Tag(0x23)));
    pattern::check(0x22, LONG, &pair.run(claimed.into_vec()).unwrap());

    drop(worker.try_claim(Tag(0x24)).unwrap());
    let first = worker.try_claim(TagPattern::ANY).unwrap().receive(vec![0; 8]);
    pattern::check(0x11, 1, pair.run(first).unwrap().bytes());
    pair.until("the discarded message to be let go", || pair.a.worker.load().operations == 0);
    assert_eq!(worker.load().messages, 1);
}

#[apply(everywhere)]
fn a_synchronous_send_waits_for_its_receive(transport: Transport) {
    let pair = Pair::new(transport);
    let send = pair.a.endpoint.send_sync(TAG, "x");
    pair.round_trip();
    assert!(!send.is_finished());
    pair.run(pair.b.worker.receive(TAG, vec![0; 1])).unwrap();
    assert_eq!(pair.run(send).unwrap(), "x");
}

#[apply(everywhere)]
fn a_truncated_receive_gives_its_buffer_back_and_says_why(transport: Transport) {
    let pair = Pair::new(transport);
    for len in SIZES {
        pair.a.endpoint.send(TAG, pattern::bytes(3, len)).detach().unwrap();
        let failed = pair.run(pair.b.worker.receive(TAG, vec![0; 4])).unwrap_err();
        assert_eq!((failed.status(), failed.len), (Status::Truncated, len));
        assert!(failed.to_string().contains(&format!("has {len} bytes")), "{failed}");
        pattern::check(3, 4, &failed.buffer);
    }
    pair.round_trip();
}

#[apply(everywhere)]
fn what_has_not_been_matched_can_be_cancelled(transport: Transport) {
    let pair = Pair::new(transport);
    let receive = pair.b.worker.receive(TAG, vec![5; 8]);
    receive.cancel();
    let failed = receive.wait().unwrap_err();
    assert_eq!((failed.status(), failed.buffer), (Status::Canceled, vec![5; 8]));

    let send = pair.a.endpoint.send(TAG, pattern::bytes(1, LONG));
    pair.until("the RTS", || pair.b.worker.probe(TAG).is_some());
    send.cancel();
    let failed = pair.run(send).unwrap_err();
    assert_eq!(failed.status(), Status::Canceled);
    pattern::check(1, LONG, &failed.buffer);
    assert_eq!(pair.b.worker.probe(TAG), None);
}

#[apply(everywhere)]
fn try_send_copies_and_refuses_once_too_much_waits(transport: Transport) {
    let pair = Pair::new(transport);
    let (mut buffer, mut taken) = (vec![0; RENDEZVOUS_FROM], 0);
    let refusal = loop {
        pattern::fill(taken, &mut buffer);
        match pair.a.endpoint.try_send(TAG, &buffer) {
            Ok(()) => taken += 1,
            Err(error) => break error,
        }
    };
    assert_eq!((refusal.status(), taken), (Status::NoResource, 3));
    for seed in 0..taken {
        let received = pair.run(pair.b.worker.receive(TAG, vec![0; RENDEZVOUS_FROM])).unwrap();
        pattern::check(seed, RENDEZVOUS_FROM, received.bytes());
    }
    pair.until("room for another", || pair.a.endpoint.try_send(TAG, &buffer).is_ok());
    pattern::check(taken, RENDEZVOUS_FROM, pair.run(pair.b.worker.receive(TAG, buffer)).unwrap().bytes());
}

#[apply(everywhere)]
fn a_scope_moves_many_borrowed_slices_at_once(transport: Transport) {
    const CHUNK: usize = RENDEZVOUS_FROM + 1;
    let exchange = |ours, theirs| {
        move |side: &Side<Serialized>| {
            let (sent, mut received) = (pattern::bytes(ours, 4 * CHUNK + 5), vec![0; 4 * CHUNK + 5]);
            let scope = side.worker.scope(|scope| {
                for (from, to) in sent.chunks(CHUNK).zip(received.chunks_mut(CHUNK)) {
                    side.endpoint.send(TAG, scope.lend(from)).detach()?;
                    side.worker.receive(TAG, scope.lend(to)).detach()?;
                }
                Ok(())
            });
            scope.unwrap();
            pattern::check(theirs, sent.len(), &received);
        }
    };
    on_two_threads(config(transport), exchange(1, 2), exchange(2, 1));
}

#[rstest]
fn a_small_message_allocates_nothing_in_any_form<M: Mode>(#[values(Single, Serialized, Multi)] _mode: M) {
    // Coming back from a stand-in, as after losing the processor for a while, may allocate.
    let Pair::<M> { a, b } = Pair::with(config(Transport::Shm).with("STAND_IN", "n").unwrap());
    let (queue, pool) = (a.worker.completion_queue(), BlockPool::new(&a.worker.context()).unwrap());
    let mut owned = Some((vec![1; 8], Box::new([1; 8]), vec![0; 8]));
    let mut entries = [Entry::default()];
    let mut every_form = || {
        let (vector, boxed, mut room) = owned.take().unwrap();
        let mut borrowed = [1; 8];
        a.endpoint.send_blocking(TAG, &borrowed[..]).unwrap();
        a.endpoint.try_send(TAG, &borrowed).unwrap();
        a.endpoint.send(TAG, borrowed).detach().unwrap();
        a.endpoint.send(TAG, pool.allocate(8).unwrap()).wait().unwrap();
        a.worker.scope(|scope| a.endpoint.send(TAG, scope.lend(&borrowed)).detach()).unwrap();
        let vector = a.worker.block_on(async { a.endpoint.send(TAG, vector).await }).unwrap();
        queue.track(0, a.endpoint.send(TAG, boxed));
        assert_eq!(queue.poll(&mut entries), 1);
        b.worker.receive_blocking(TAG, &mut borrowed).unwrap();
        for _ in 0..6 {
            room = b.worker.block_on(b.worker.receive(TAG, room)).unwrap().buffer;
        }
        owned = Some((vector, entries[0].take_buffer().unwrap(), room));
    };
    (0..10).for_each(|_| every_form());
    assert_eq!(allocations(|| (0..100).for_each(|_| every_form())), 0);
}

#[test]
fn a_receive_that_polls_for_itself_loses_nothing_else_that_arrives() {
    let Pair { a, b } = Pair::new(Transport::Shm);
    let heard = std::rc::Rc::new(std::cell::Cell::new(0));
    let count = heard.clone();
    b.worker.on_active(AmId(1), move |_| count.set(count.get() + 1)).unwrap();
    let receive = |awaits: bool, tag| match awaits {
        true => b.worker.block_on(async { b.worker.receive(tag, vec![0; 8]).await }).map_err(Error::from),
        false => b.worker.receive_blocking(tag, vec![0; 8]),
    };
    for (round, awaits) in (1..).zip([false, true]) {
        a.endpoint.send_blocking(TAG, "first").unwrap();
        a.endpoint.send_active_blocking(AmId(1), []).unwrap();
        a.endpoint.send_blocking(Tag(8), "other").unwrap();
        a.endpoint.send_blocking(TAG, "far too long").unwrap();
        a.endpoint.send_blocking(TAG, "last").unwrap();
        assert_eq!(receive(awaits, TAG).unwrap().bytes(), b"first");
        assert_eq!(receive(awaits, TAG).unwrap_err().status(), Status::Truncated);
        assert_eq!(heard.get(), round);
        assert_eq!(receive(awaits, TAG).unwrap().bytes(), b"last");
        assert_eq!(receive(awaits, Tag(8)).unwrap().bytes(), b"other");
        assert_eq!(b.worker.load().operations, 0);
    }
}
