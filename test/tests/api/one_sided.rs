//! Put, get and atomic operations in each form.

use crate::rig::*;

#[apply(everywhere)]
fn each_form_reaches_the_region(transport: Transport, #[values(false, true)] allocated: bool) {
    let pair = Pair::new(transport);
    let (context, options) = (pair.b.worker.context(), MapOptions::new());
    let region =
        if allocated { context.allocate(LONG, options) } else { context.map(vec![0; LONG], options) };
    let (region, endpoint) = (region.unwrap(), &pair.a.endpoint);
    let key = endpoint.unpack_key(&region.pack_key().unwrap()).unwrap();

    endpoint.put(&key, 16, pattern::bytes(1, LONG - 16)).detach().unwrap();
    endpoint.put(&key, 0, 40u64.to_ne_bytes()).detach().unwrap();
    endpoint.fence();
    endpoint.atomic(&key, 0, AtomicOp::Add(2u64)).detach().unwrap();
    pair.a.worker.fence();
    let swaps = [5u32, 6, 7].map(|new| endpoint.fetch_atomic(&key, 8, AtomicOp::Swap(new)));
    let sum = endpoint.fetch_atomic(&key, 0, AtomicOp::CompareSwap { expected: 42, new: u64::MAX });
    let get = endpoint.get(&key, 16, vec![0; LONG - 16]);
    assert_eq!((swaps.map(|swap| pair.run(swap).unwrap()), pair.run(sum).unwrap()), ([0, 5, 6], 42));
    pattern::check(1, LONG - 16, &pair.run(get).unwrap());
    pair.run(pair.a.worker.flush()).unwrap();
    assert_eq!(region.load(0).unwrap(), u64::MAX);

    let failed = endpoint.put(&key, LONG - 1, vec![9; 2]).wait().unwrap_err();
    assert_eq!((failed.status(), &failed.buffer[..]), (Status::OutOfRange, &[9; 2][..]));
    assert!(failed.to_string().contains("past the end"), "{failed}");
    assert_eq!(
        endpoint.atomic(&key, 1, AtomicOp::Or(1u32)).detach().unwrap_err().status(),
        Status::InvalidParam
    );
}

#[apply(everywhere)]
fn blocking_accesses_are_served_by_a_peer_that_sleeps(transport: Transport) {
    on_two_threads(
        config(transport),
        |side| {
            let packed = side.worker.block_on(side.worker.claim(TAG)).unwrap().into_vec();
            let key = side.endpoint.unpack_key(&side.worker.block_on(packed).unwrap()).unwrap();
            let mut copy = vec![0; LONG];
            side.endpoint.put_blocking(&key, 0, &pattern::bytes(2, LONG)[..]).unwrap();
            side.endpoint.flush().wait().unwrap();
            side.endpoint.get_blocking(&key, 0, &mut copy).unwrap();
            pattern::check(2, LONG, &copy);
            side.endpoint.send_blocking(TAG, []).unwrap();
        },
        |side| {
            let region = side.worker.context().map(vec![0; LONG], MapOptions::new()).unwrap();
            side.endpoint.send_blocking(TAG, region.pack_key().unwrap()).unwrap();
            side.worker.receive_blocking(TAG, Vec::new()).unwrap();
        },
    );
}
