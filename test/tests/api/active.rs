//! Active messages: handlers, inboxes and replies.

use std::cell::RefCell;
use std::rc::Rc;

use crate::rig::*;

const ID: AmId = AmId(3);

#[apply(everywhere)]
fn messages_can_be_kept_past_their_handler_and_received_later(transport: Transport) {
    let (pair, kept) = (Pair::new(transport), Rc::new(RefCell::new(Vec::new())));
    let keeper = kept.clone();
    pair.b.worker.on_active(ID, move |message| keeper.borrow_mut().push(message)).unwrap();
    let plain = Envelope::new(ID).header(b"head");
    let cases =
        [(plain, 8, true), (plain, LONG, false), (plain.eager(), LONG, true), (plain.rendezvous(), 8, false)];
    let sends = cases.map(|(envelope, len, _)| pair.a.endpoint.send_active(envelope, pattern::bytes(1, len)));
    pair.until("every message", || kept.borrow().len() == cases.len());
    for ((message, send), (_, len, has_arrived)) in kept.take().into_iter().zip(sends).zip(cases) {
        assert_eq!((message.id(), message.header(), message.len()), (ID, &b"head"[..], len));
        assert_eq!(message.data().is_some(), has_arrived);
        assert!(message.reply_endpoint().is_none());
        pattern::check(1, len, pair.run(message.receive(vec![0; LONG])).unwrap().bytes());
        pair.run(send).unwrap();
    }
}

#[apply(everywhere)]
fn a_server_that_never_connected_replies_from_its_handler(transport: Transport) {
    let (client, server) =
        (worker::<Single>(&context(config(transport))), worker(&context(config(transport))));
    let echo = |request: ActiveMessage| {
        let data = request.data().unwrap().to_vec();
        request.reply_endpoint().unwrap().send_active(AmId(4), data).detach().unwrap();
    };
    server.on_active(ID, echo).unwrap();
    let (replies, endpoint) =
        (client.inbox(AmId(4)).unwrap(), client.connect(server.address().unwrap()).unwrap());
    (0..3).for_each(|n| endpoint.send_active(Envelope::new(ID).with_reply(), [n]).detach().unwrap());
    for n in 0..3 {
        let reply = run(&[&client, &server], replies.next()).unwrap();
        assert_eq!((reply.sender(), reply.data()), (endpoint.id(), Some(&[n][..])));
    }
}

/// Sends messages of 4 KiB until one has to wait, and returns that and how many went before it.
fn flood(pair: &Pair) -> (usize, Request<Vec<u8>>) {
    for count in 0..1 << 14 {
        let send = pair.a.endpoint.send_active(Envelope::new(ID).eager(), pattern::bytes(count as u64, 4096));
        let held_up = std::time::Instant::now() + std::time::Duration::from_millis(500);
        pair.until("a send", || send.is_finished() || std::time::Instant::now() > held_up);
        if !send.is_finished() {
            return (count, send);
        }
    }
    panic!("64 MiB went into an inbox");
}

#[apply(everywhere)]
fn a_flood_of_an_inbox_waits_at_its_sender_until_messages_are_taken_or_others_are_awaited(
    transport: Transport,
) {
    let pair = Pair::with(config(transport).with("UNEXPECTED_BUDGET", "1m").unwrap());
    let [inbox, other] = [ID, AmId(4)].map(|id| pair.b.worker.inbox(id).unwrap());
    let (count, held_up) = flood(&pair);
    pair.a.endpoint.send_active(AmId(4), "behind the flood").detach().unwrap();
    assert_eq!(pair.run(other.next()).unwrap().data(), Some(&b"behind the flood"[..]));
    for seed in 0..=count as u64 {
        pattern::check(seed, 4096, pair.run(inbox.next()).unwrap().data().unwrap());
    }
    pair.run(held_up).unwrap();
}

#[test]
fn a_handler_that_makes_progress_is_not_entered_again_and_may_replace_itself() {
    let (pair, log) = (Pair::new(Transport::Shm), Rc::new(RefCell::new(Vec::new())));
    let (worker, first_log) = (pair.b.worker.clone(), log.clone());
    let first = move |message: ActiveMessage| {
        worker.receive_blocking(TAG, Vec::new()).unwrap();
        first_log.borrow_mut().push(("first", message.data().unwrap()[0]));
        let log = first_log.clone();
        worker
            .on_active(ID, move |message| log.borrow_mut().push(("second", message.data().unwrap()[0])))
            .unwrap();
    };
    pair.b.worker.on_active(ID, first).unwrap();
    pair.a.endpoint.send_active_blocking(ID, [1]).unwrap();
    pair.a.endpoint.send_active_blocking(ID, [2]).unwrap();
    pair.a.endpoint.send_blocking(TAG, []).unwrap();
    pair.until("both messages", || log.borrow().len() == 2);
    assert_eq!(*log.borrow(), [("first", 1), ("second", 2)]);
}

#[apply(everywhere)]
fn a_sender_that_waits_hears_what_became_of_its_message(transport: Transport) {
    let pair = Pair::new(transport);
    let unheard = pair.run(pair.a.endpoint.send_active(ID, vec![0; LONG])).unwrap_err();
    assert!(unheard.to_string().contains("no handler or inbox"), "{unheard}");

    let inbox = pair.b.worker.inbox(ID).unwrap();
    assert_eq!(pair.b.worker.inbox(ID).unwrap_err().status(), Status::AlreadyExists);
    let ignored = pair.a.endpoint.send_active(ID, vec![0; LONG]);
    drop(pair.run(inbox.next()).unwrap());
    pair.run(ignored).unwrap();

    pair.a.endpoint.send_active(ID, "too long").detach().unwrap();
    let failed = pair.run(inbox.next()).unwrap().receive(vec![0; 3]).wait().unwrap_err();
    assert_eq!((failed.status(), failed.len, &failed.buffer[..]), (Status::Truncated, 8, &b"too"[..]));

    let header = vec![0; pair.a.worker.max_active_header() + 1];
    let refused = pair.a.endpoint.send_active_blocking(Envelope::new(ID).header(&header), []).unwrap_err();
    assert!(refused.to_string().contains("header is longer"), "{refused}");
}
