//! Listeners, failures, closing, and the end of a worker.

use std::cell::RefCell;
use std::rc::Rc;

use futures_lite::future::zip;
use rucx_test::Child;

use crate::rig::*;

#[apply(everywhere)]
fn a_listener_accepts_on_any_worker_or_rejects(transport: Transport) {
    let context = context(config(transport));
    let [client, server, helper] = [(); 3].map(|()| worker::<Single>(&context));
    let (workers, listener) = ([&client, &server, &helper], server.listen(loopback()).unwrap());
    let call = |id| {
        let options = ConnectOptions::new().client_id(id).local_address(loopback());
        let endpoint = client.connect_socket_with(listener.local_address(), options).unwrap();
        let request = run(&workers, listener.next()).unwrap();
        assert!(request.client_id() == id && request.client_address().ip().is_loopback());
        (endpoint, request)
    };

    let (endpoint, request) = call(1);
    let (_send, accepted) = (endpoint.send(TAG, "early"), request.accept(&helper).unwrap());
    let received = run(&workers, helper.receive(TAG, vec![0; 8])).unwrap();
    assert_eq!((received.bytes(), received.sender), (&b"early"[..], accepted.id()));
    assert_eq!(endpoint.info().unwrap().route.unwrap().0, transport);

    let (endpoint, request) = call(2);
    request.reject();
    let failed = run(&workers, endpoint.send(TAG, "in vain")).unwrap_err();
    assert_eq!(failed.status(), Status::Rejected);
    assert!(failed.to_string().contains(&listener.local_address().to_string()), "{failed}");
}

#[apply(everywhere)]
fn a_peers_death_reaches_the_handler_the_future_and_each_request(transport: Transport) {
    let mut child = Child::spawn(transport, |transport, parent| {
        let worker = worker::<Single>(&context(config(transport)));
        parent.send(&Vec::from(worker.address().unwrap()));
        _ = worker.progress_until(|| false);
    });
    let worker = worker::<Single>(&context(config(transport).with("PEER_TIMEOUT", "3s").unwrap()));
    let endpoint = worker.connect(child.recv::<Vec<u8>>()).unwrap();
    endpoint.send_blocking(TAG, "connected").unwrap();
    let heard = Rc::new(RefCell::new(Vec::new()));
    let listen = || {
        let heard = heard.clone();
        endpoint.on_error(move |error| heard.borrow_mut().push(error.status()));
    };
    listen();
    let send = endpoint.send(TAG, vec![1; LONG]);
    assert!(endpoint.error().is_none());
    child.kill();

    let (error, sent) = worker.block_on(zip(endpoint.failed(), send));
    assert_eq!(sent.unwrap_err().status(), error.status());
    worker.progress_until(|| !heard.borrow().is_empty()).unwrap();
    listen();
    worker.progress();
    assert_eq!(*heard.borrow(), [error.status(); 2]);
    assert_eq!(endpoint.try_send(TAG, b"").unwrap_err().status(), error.status());
}

#[apply(everywhere)]
fn a_dropped_endpoint_still_delivers_and_then_goes(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let (workers, send) = ([&a.worker, &b.worker], a.endpoint.send(TAG, pattern::bytes(1, LONG)));
    drop((a.endpoint, b.endpoint));
    pattern::check(1, LONG, run(&workers, b.worker.receive(TAG, vec![0; LONG])).unwrap().bytes());
    run(&workers, send).unwrap();
    rucx_test::wait::until("both endpoints to go", || {
        workers.iter().map(|worker| worker.progress() + worker.load().endpoints).sum::<usize>() == 0
    });
}

#[apply(everywhere)]
fn aborting_cancels_what_is_under_way(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let send = a.endpoint.send(TAG, vec![0; LONG]);
    assert!(a.worker.dump().contains(&format!("{LONG} bytes")), "{}", a.worker.dump());
    a.endpoint.abort().wait().unwrap();
    assert!(send.is_finished());
    assert_eq!(send.wait().unwrap_err().status(), Status::Canceled);
    assert_eq!(run(&[&a.worker, &b.worker], b.endpoint.failed()).status(), Status::ConnectionReset);
}

#[rstest]
fn a_broken_connection_heals_only_if_that_was_asked_for(
    #[values(Transport::Tcp, Transport::Rc)] transport: Transport,
    #[values(false, true)] by_listener: bool,
) {
    let [client, server] = [(); 2].map(|()| worker::<Single>(&context(config(transport))));
    let (workers, listener) = ([&client, &server], server.listen(loopback()).unwrap());
    for heal in [true, false] {
        let options = ConnectOptions::new().heal(heal);
        let (endpoint, _accepted) = if by_listener {
            let endpoint = client.connect_socket_with(listener.local_address(), options).unwrap();
            (endpoint, Some(run(&workers, listener.accept()).unwrap()))
        } else {
            (client.connect_with(server.address().unwrap(), options).unwrap(), None)
        };
        run(&workers, zip(endpoint.send(TAG, []), server.receive(TAG, Vec::new()))).0.unwrap();
        let send = endpoint.send(TAG, pattern::bytes(1, LONG));
        endpoint.break_lanes();
        if heal {
            pattern::check(1, LONG, run(&workers, server.receive(TAG, vec![0; LONG])).unwrap().bytes());
        }
        assert_eq!(run(&workers, send).is_ok(), heal);
    }
}

#[test]
fn every_handle_outlives_its_worker_and_says_so() {
    let Pair { a, b: _b } = Pair::new(Transport::Shm);
    let (listener, inbox) = (a.worker.listen(loopback()).unwrap(), a.worker.inbox(AmId(1)).unwrap());
    let (queue, witness) = (a.worker.completion_queue(), Rc::new(()));
    let held = (a.worker.reply_endpoint(a.endpoint.id()), witness.clone());
    a.worker.on_active(AmId(2), move |_| _ = &held).unwrap();
    let clone = a.worker.clone();
    drop(a.worker);
    let receive = clone.receive(TAG, Vec::new());
    assert!(!receive.is_finished());
    drop(clone);

    assert_eq!(Rc::strong_count(&witness), 1);
    assert_eq!(receive.wait().unwrap_err().status(), Status::Canceled);
    assert_eq!(a.endpoint.send_blocking(TAG, "x").unwrap_err().status(), Status::NotConnected);
    assert_eq!(run::<Single, _>(&[], a.endpoint.failed()).status(), Status::NotConnected);
    assert_eq!(run::<Single, _>(&[], listener.accept()).unwrap_err().status(), Status::Canceled);
    assert_eq!(run::<Single, _>(&[], inbox.next()).unwrap_err().status(), Status::Canceled);
    assert_eq!(queue.wait_for(1).unwrap_err().status(), Status::Canceled);
}

#[test]
fn a_worker_that_was_shut_down_starts_nothing() {
    let Pair { a, b } = Pair::new(Transport::Shm);
    a.worker.shut_down();
    assert_eq!(a.worker.receive_blocking(TAG, Vec::new()).unwrap_err().status(), Status::Canceled);
    assert!(a.worker.connect(b.worker.address().unwrap()).is_err() && a.worker.listen(loopback()).is_err());
    assert!(a.worker.inbox(AmId(1)).is_err());
}
