//! Put, get and atomic operations in each form.

use crate::rig::*;

/// A zeroed region at `b`, and `a`'s key to it.
fn target(pair: &Pair, allocated: bool) -> (Region, RemoteKey) {
    let (context, options) = (pair.b.worker.context(), MapOptions::new());
    let region =
        if allocated { context.allocate(LONG, options) } else { context.map(vec![0; LONG], options) };
    let key = pair.a.endpoint.unpack_key(&region.as_ref().unwrap().pack_key().unwrap()).unwrap();
    (region.unwrap(), key)
}

#[apply(everywhere)]
fn each_form_reaches_the_region(transport: Transport, #[values(false, true)] allocated: bool) {
    let pair = Pair::new(transport);
    let ((region, key), endpoint) = (target(&pair, allocated), &pair.a.endpoint);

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

#[test]
fn the_failure_of_a_put_that_nobody_awaits_fails_the_next_flush() {
    struct Unreadable;

    impl Pack for Unreadable {
        fn packed_len(&self) -> usize {
            8
        }

        fn pack(&mut self, _: usize, _: &mut [u8]) -> Result<usize, Status> {
            Err(Status::NoElement)
        }
    }

    let pair = Pair::unaided(Transport::Shm);
    let ((_region, key), endpoint) = (target(&pair, false), &pair.a.endpoint);
    // It overlaps the get, and so is still waiting when its request goes.
    let get = endpoint.get(&key, 0, vec![0; 8]);
    endpoint.put(&key, 0, Packed::new(Unreadable)).detach().unwrap();
    pair.run(get).unwrap();
    pair.round_trip();
    assert_eq!(pair.run(endpoint.flush()).unwrap_err().status(), Status::NoElement);
    pair.run(endpoint.flush()).unwrap();
}

#[rstest]
fn a_get_that_fails_unwatched_fails_the_flush_that_ends_in_the_same_round(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values(false, true)] is_detached: bool,
    #[values(false, true)] is_flush_dropped: bool,
) {
    let pair = Pair::unaided(transport);
    let ((region, key), endpoint) = (target(&pair, false), &pair.a.endpoint);
    drop(region);
    let get = endpoint.get(&key, 0, vec![0; 8]);
    assert!(!get.is_finished());
    if is_detached {
        get.detach().unwrap()
    } else {
        drop(get)
    }
    let mut flush = endpoint.flush();
    // The owner answers both before this side looks.
    (0..1000).for_each(|_| _ = pair.b.worker.progress());
    if is_flush_dropped {
        drop(flush);
        pair.round_trip();
        flush = endpoint.flush();
    }
    assert_eq!(pair.run(flush).unwrap_err().status(), Status::InvalidAddress);
    pair.run(endpoint.flush()).unwrap();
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

/// A list of `count` parts of `len` bytes, which go backwards through two regions, and the bytes that it has.
fn scattered(context: &Context, count: usize, len: usize) -> (GatherList, Vec<u8>) {
    let sources = [3, 4].map(|seed| pattern::bytes(seed, count * len));
    let regions =
        sources.iter().map(|bytes| context.map_read_only(bytes.clone(), MapOptions::new()).unwrap());
    let (mut list, mut bytes) = (GatherList::new(regions.collect::<Vec<_>>().into()), Vec::new());
    for part in (0..count).rev() {
        list.push(part % 2, part * len, len).unwrap();
        bytes.extend(&sources[part % 2][part * len..][..len]);
    }
    (list, bytes)
}

#[apply(everywhere)]
fn a_gathering_put_lands_its_parts_in_order(transport: Transport, #[values(false, true)] allocated: bool) {
    let pair = Pair::new(transport);
    let ((region, key), endpoint) = (target(&pair, allocated), &pair.a.endpoint);
    for (count, len) in [(0, 1), (1, 5), (100, 3), (50, 1001), (3, 70_001)] {
        let (list, mut expected) = scattered(&pair.a.worker.context(), count, len);
        region.write(0, &vec![0; LONG]).unwrap();
        let list = pair.run(endpoint.put_gathered(&key, 1, list)).unwrap();
        pair.run(endpoint.flush()).unwrap();
        expected.insert(0, 0);
        expected.resize(LONG, 0);
        let mut landed = vec![1; LONG];
        region.read(0, &mut landed).unwrap();
        assert!(landed == expected, "{list:?}");

        let failed = endpoint.put_gathered(&key, LONG + 1 - list.len(), list).wait().unwrap_err();
        assert_eq!((failed.status(), failed.buffer.part_count()), (Status::OutOfRange, count));
    }
}

#[test]
fn a_gather_list_takes_only_readable_bytes_of_its_regions() {
    let context = context(config(Transport::Shm));
    let regions = [Access::LOCAL_READ, Access::LOCAL_WRITE]
        .map(|access| context.allocate(100, MapOptions::new().access(access)).unwrap());
    let mut list = GatherList::new(regions.to_vec().into());
    let refusals =
        [(0, 99), (1, 0), (2, 0)].map(|(region, at)| list.push(region, at, 2).unwrap_err().status());
    assert_eq!(refusals, [Status::OutOfRange, Status::InvalidAddress, Status::OutOfRange]);
    assert!(list.is_empty());
    assert_eq!(list.read(&mut [0]).unwrap_err().status(), Status::InvalidParam);
}

#[test]
fn in_the_guest_a_device_gathers_many_parts_in_each_work_request() {
    let pair = Pair::new(Transport::Rc);
    let ((_region, key), Side { worker, endpoint }) = (target(&pair, true), &pair.a);
    let work_requests = || -> u64 {
        let counters = worker.transport_counters().into_iter().flat_map(|(_, counters)| counters);
        counters.filter(|(name, _)| *name == "work_requests").map(|(_, count)| count).sum()
    };
    let (list, _) = scattered(&worker.context(), 100, 512);
    let before = work_requests();
    pair.run(endpoint.put_gathered(&key, 0, list)).unwrap();
    // The transport may have had something of its own to say meanwhile.
    let posted = work_requests() - before;
    assert!((9..100 / 4).contains(&posted), "{posted}");
    assert_eq!(endpoint.info().unwrap().counters.sent_by(Protocol::DeviceAccess).bytes, 100 * 512);
}
