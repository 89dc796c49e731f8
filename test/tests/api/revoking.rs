//! Once an endpoint has been closed, its peer reaches no region through it.

use std::sync::atomic::{AtomicBool, Ordering};

use rucx_test::wait;

use crate::rig::*;

/// A pair whose `a` has called a listener of `b`'s.
fn through_a_listener(transport: Transport) -> Pair {
    let [a, b] = [(); 2].map(|()| worker::<Single>(&context(config(transport))));
    let listener = b.listen(loopback()).unwrap();
    let a_to_b = a.connect_socket(listener.local_address()).unwrap();
    let b_to_a = run(&[&a, &b], listener.accept()).unwrap();
    let pair = Pair { a: Side { endpoint: a_to_b, worker: a }, b: Side { endpoint: b_to_a, worker: b } };
    pair.round_trip();
    pair
}

/// A pair whose sides have connected at the same time, so that each has a lane of its own.
fn crossing(transport: Transport) -> Pair {
    let [a, b] = [(); 2].map(|()| worker::<Single>(&context(config(transport))));
    let (a_to_b, b_to_a) = (a.connect(b.address().unwrap()), b.connect(a.address().unwrap()));
    let (a, b) =
        (Side { endpoint: a_to_b.unwrap(), worker: a }, Side { endpoint: b_to_a.unwrap(), worker: b });
    let pair = Pair { a, b };
    pair.round_trip();
    pair
}

#[rstest]
fn a_peer_whose_lane_has_not_been_accepted_yet_is_shut_out_too(
    #[values(Endpoint::abort, Endpoint::close)] end: fn(Endpoint) -> Request<()>,
) {
    let [a, b] = [(); 2].map(|()| worker::<Single>(&context(config(Transport::Shm))));
    let (a_to_b, b_to_a) =
        (a.connect(b.address().unwrap()).unwrap(), b.connect(a.address().unwrap()).unwrap());
    let region = a.context().allocate(64, MapOptions::new()).unwrap();
    let key = b_to_a.unpack_key(&region.pack_key().unwrap()).unwrap();
    b_to_a.put_blocking(&key, 0, [1; 8]).unwrap();
    run(&[&a], end(a_to_b)).unwrap();
    assert!(b_to_a.put(&key, 0, [2; 8]).detach().is_err());
    assert_eq!(region.load(0).unwrap().to_ne_bytes(), [1; 8]);
}

/// Ends `a`'s endpoint by `end`, with no progress from `b`, whose accesses must then all fail.
fn assert_revokes(transport: Transport, end: fn(Endpoint) -> Request<()>) {
    for make in [Pair::new, crossing, through_a_listener] {
        for is_shared in [true, false] {
            let Pair { a, b } = make(transport);
            let (context, workers) = (a.worker.context(), [&a.worker, &b.worker]);
            let region = match is_shared {
                true => context.allocate(64, MapOptions::new()).unwrap(),
                false => context.map(vec![0; 64], MapOptions::new()).unwrap(),
            };
            let key = b.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
            b.endpoint.put(&key, 0, [1; 64]).detach().unwrap();
            run(&workers, b.endpoint.flush()).unwrap();
            run(&workers, a.endpoint.flush()).unwrap();
            let ending = end(a.endpoint);
            run(if transport == Transport::Shm { &workers[..1] } else { &workers }, ending).unwrap();

            let source = b.worker.context().map(vec![2; 8], MapOptions::new()).unwrap();
            let mut list = GatherList::new(vec![source].into());
            list.push(0, 0, 8).unwrap();
            let put = b.endpoint.put(&key, 0, [2; 8]).detach();
            _ = b.endpoint.put_gathered(&key, 8, list).detach();
            _ = b.endpoint.atomic(&key, 16, AtomicOp::Add(1u64)).detach();
            let fetch = b.endpoint.fetch_atomic(&key, 24, AtomicOp::Swap(2u64));
            let (get, flush) = (b.endpoint.get(&key, 0, vec![0; 8]), b.endpoint.flush());
            assert!(put.and(run(&workers, flush)).is_err());
            assert!(run(&workers, fetch).is_err() && run(&workers, get).is_err());
            let mut bytes = [0; 64];
            region.read(0, &mut bytes).unwrap();
            assert_eq!(bytes, [1; 64]);
        }
    }
}

#[apply(everywhere)]
fn an_abort_revokes_the_peer(transport: Transport) {
    assert_revokes(transport, Endpoint::abort);
}

#[rstest]
fn a_close_revokes_the_peer(#[values(Transport::Shm, Transport::Tcp, Transport::Ud)] transport: Transport) {
    assert_revokes(transport, Endpoint::close);
}

#[apply(everywhere)]
fn a_peer_that_connected_by_address_goes_on_after_a_drop(transport: Transport) {
    let Pair { a, b } = Pair::new(transport);
    let region = a.worker.context().allocate(8, MapOptions::new()).unwrap();
    let key = b.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
    drop(a.endpoint);
    b.endpoint.put(&key, 0, 7u64.to_ne_bytes()).detach().unwrap();
    run(&[&a.worker, &b.worker], b.endpoint.flush()).unwrap();
    assert_eq!(region.load(0).unwrap(), 7);
}

#[rstest]
fn a_put_that_is_under_way_ends_before_the_close_does(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values(Endpoint::abort, Endpoint::close)] end: fn(Endpoint<Serialized>) -> Request<(), Serialized>,
) {
    const LEN: usize = 8 << 20;
    for _ in 0..4 {
        let Pair::<Serialized> { a, b } = Pair::with(config(transport));
        let region = a.worker.context().allocate(LEN, MapOptions::new()).unwrap();
        let key = b.endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();
        let (ones, mut bytes, is_late) = (vec![1; LEN], vec![0; LEN], AtomicBool::new(false));
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| {
                while b.endpoint.put_blocking(&key, 0, &ones).is_ok() {
                    if is_late.load(Ordering::SeqCst) {
                        break;
                    }
                }
            });
            let until = |what, done: &dyn Fn() -> bool| {
                wait::until(what, || {
                    a.worker.progress();
                    done()
                })
            };
            until("a put", &|| region.load(0).unwrap() != 0);
            end(a.endpoint).wait().unwrap();
            region.write(0, &bytes).unwrap();
            is_late.store(true, Ordering::SeqCst);
            until("the writer", &|| writer.is_finished());
        });
        region.read(0, &mut bytes).unwrap();
        assert!(bytes == vec![0; LEN]);
    }
}
