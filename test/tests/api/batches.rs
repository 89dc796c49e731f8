//! Lists of puts and of gets with one completion.

use rucx_test::{assert_says, usage};

use crate::rig::*;

/// A region of `side`'s with `bytes`.
pub fn region_of(side: &Side, bytes: &[u8], is_allocated: bool) -> Region {
    let (context, options) = (side.worker.context(), MapOptions::new());
    let region = if is_allocated {
        context.allocate(bytes.len(), options)
    } else {
        context.map(vec![0; bytes.len()], options)
    };
    region.inspect(|region| region.write(0, bytes).unwrap()).unwrap()
}

pub fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

/// A region at each side with the patterns 1 and 2, and `a`'s key to `b`'s.
fn regions(pair: &Pair, len: usize, is_allocated: bool) -> (Region, Region, RemoteKey) {
    let [ours, theirs] = [(&pair.a, 1), (&pair.b, 2)]
        .map(|(side, seed)| region_of(side, &pattern::bytes(seed, len), is_allocated));
    let key = pair.a.endpoint.unpack_key(&theirs.pack_key().unwrap()).unwrap();
    (ours, theirs, key)
}

/// `count` segments of about `len` bytes that do not overlap, with runs of neighbours, gaps and empty ones.
fn scattered(count: usize, len: usize) -> Vec<Segment> {
    let mut random = fastrand::Rng::with_seed(len as u64);
    let [local, remote] = [(); 2].map(|()| {
        let mut pages = Vec::from_iter(0..count);
        random.shuffle(&mut pages[count / 4..]);
        pages
    });
    let len_of = |index: usize| if index % 7 == 6 { index % len } else { len };
    (0..count)
        .map(|index| Segment { local: local[index] * len, remote: remote[index] * len, len: len_of(index) })
        .collect()
}

fn after_put(segments: &[Segment], from: &[u8], mut to: Vec<u8>) -> Vec<u8> {
    segments.iter().for_each(|it| to[it.remote..][..it.len].copy_from_slice(&from[it.local..][..it.len]));
    to
}

fn after_get(segments: &[Segment], mut to: Vec<u8>, from: &[u8]) -> Vec<u8> {
    segments.iter().for_each(|it| to[it.local..][..it.len].copy_from_slice(&from[it.remote..][..it.len]));
    to
}

#[apply(anywhere)]
fn a_batch_moves_just_its_segments_and_its_notification_follows_them(
    transport: Transport,
    #[values(false, true)] is_allocated: bool,
) {
    let pair = Pair::new(transport);
    for (count, len) in
        [(0, 1), (1, 5), (2000, 30), (100, 4096), (20, 70_000), (2, (1 << 20) + 3), (100, 4096)]
    {
        let ((ours, theirs, key), segments) =
            (regions(&pair, count * len, is_allocated), scattered(count, len));
        let batch = Batch::new(&ours, &key, &segments[..]).unwrap().notifying(TAG, "moved");
        assert_eq!((batch.len(), batch.byte_len()), (count, segments.iter().map(|it| it.len).sum()));

        let expected = after_put(&segments, &contents(&ours), contents(&theirs));
        let put = pair.a.endpoint.put_batch(batch);
        assert_eq!(pair.run(pair.b.worker.receive(TAG, vec![0; 8])).unwrap().bytes(), b"moved");
        assert!(contents(&theirs) == expected, "a put of {count} segments of {len}");
        let batch = pair.run(put).unwrap();

        theirs.write(0, &pattern::bytes(3, count * len)).unwrap();
        let expected = after_get(&segments, contents(&ours), &contents(&theirs));
        let get = pair.a.endpoint.get_batch(batch);
        pair.run(pair.b.worker.receive(TAG, vec![0; 8])).unwrap();
        theirs.write(0, &vec![0; count * len]).unwrap();
        pair.run(get).unwrap();
        assert!(contents(&ours) == expected, "a get of {count} segments of {len}");
    }
}

#[apply(anywhere)]
fn a_prepared_list_over_several_regions_is_used_by_index(transport: Transport) {
    let pair = Pair::new(transport);
    let (layers, segments) =
        ([false, true, false].map(|is_allocated| regions(&pair, 1000, is_allocated)), scattered(10, 100));
    let all = Batch::join(layers.iter().map(|(ours, _, key)| Batch::new(ours, key, &segments[..]).unwrap()));
    let queue = pair.a.worker.completion_queue();
    queue.track(1, pair.a.endpoint.put_batch(all.select([29, 0, 9, 20, 3]).unwrap()));
    let mut entries: [Entry; 2] = Default::default();
    pair.until("the batch", || queue.poll(&mut entries) == 1);
    assert_eq!(
        (entries[0].operation, entries[0].len, entries[0].take_buffer::<Batch>().unwrap().len()),
        (Operation::Put, 500, 5)
    );
    for ((_, theirs, _), chosen) in layers.iter().zip([&[0, 9, 3][..], &[], &[9, 0]]) {
        let chosen = Vec::from_iter(chosen.iter().map(|&index| segments[index]));
        assert_eq!(contents(theirs), after_put(&chosen, &pattern::bytes(1, 1000), pattern::bytes(2, 1000)));
    }
    assert_says(&all.select([1, 30]).unwrap_err(), &["index 1 of the selection is 30", "30 segments"]);
}

#[rstest]
#[case(Segment { local: 91, remote: 0, len: 10 }, "10 bytes at local offset 91")]
#[case(Segment { local: 0, remote: 101, len: 0 }, "0 bytes at remote offset 101")]
#[case(Segment { local: 1, remote: 1, len: usize::MAX }, "at local offset 1")]
#[case(Segment { local: 0, remote: usize::MAX, len: 2 }, "2 bytes at remote offset")]
fn one_bad_segment_refuses_its_list_by_name(#[case] bad: Segment, #[case] words: &str) {
    let pair = Pair::new(Transport::Loopback);
    let ((ours, _theirs, key), mut segments) =
        (regions(&pair, 100, false), vec![Segment { local: 0, remote: 90, len: 10 }; 40]);
    segments[17] = bad;
    let error = Batch::new(&ours, &key, segments).unwrap_err();
    assert_eq!(error.status(), Status::OutOfRange);
    assert_says(&error, &["segment 17 of the batch", words, "ends at 100"]);
}

#[test]
fn a_batch_without_a_right_or_for_another_peer_moves_nothing() {
    let (pair, other) = (Pair::new(Transport::Shm), Pair::new(Transport::Shm));
    let ((ours, theirs, key), (_, _foreign, foreign_key)) =
        (regions(&pair, 8, true), regions(&other, 8, true));
    let read_only = |side: &Side| side.worker.context().map_read_only([0; 8], MapOptions::new()).unwrap();
    let (our_read_only, their_read_only) = (read_only(&pair.a), read_only(&pair.b));
    let read_only_key = pair.a.endpoint.unpack_key(&their_read_only.pack_key().unwrap()).unwrap();
    let after_a_good_one = |region, other_key| {
        let whole =
            |(region, key)| Batch::new(region, key, [Segment { local: 0, remote: 0, len: 8 }]).unwrap();
        Batch::join([(&ours, &key), (region, other_key)].map(whole))
    };
    let endpoint = &pair.a.endpoint;
    assert_says(
        &endpoint.put_batch(after_a_good_one(&ours, &read_only_key)).wait().unwrap_err(),
        &["key", "no right to write"],
    );
    assert_says(
        &endpoint.get_batch(after_a_good_one(&our_read_only, &key)).wait().unwrap_err(),
        &["own region", "right to write"],
    );
    assert_says(
        &endpoint.put_batch(after_a_good_one(&ours, &foreign_key)).wait().unwrap_err(),
        &["another peer's"],
    );
    assert_eq!([contents(&ours), contents(&theirs)], [1, 2].map(|seed| pattern::bytes(seed, 8)));
}

#[rstest]
fn a_batch_that_the_owner_refuses_says_so_once_and_notifies_nobody(
    #[values(Transport::Shm, Transport::Tcp, Transport::Ud)] transport: Transport,
    #[values(false, true)] is_allocated: bool,
    #[values(Endpoint::put_batch, Endpoint::get_batch)] post: fn(&Endpoint, Batch) -> Request<Batch>,
) {
    let pair = Pair::new(transport);
    let ((ours, theirs, key), endpoint) = (regions(&pair, 1 << 20, is_allocated), &pair.a.endpoint);
    let batch = Batch::new(&ours, &key, scattered(256, 4096)).unwrap().notifying(TAG, "moved");
    let before = pair.b.endpoint.info().unwrap().counters;
    drop(theirs);
    let failed = pair.run(post(endpoint, batch)).unwrap_err();
    assert_eq!(failed.status(), Status::InvalidAddress);
    pair.run(endpoint.flush()).unwrap();

    let detached = post(endpoint, failed.buffer).detach();
    assert_eq!(detached.and(pair.run(endpoint.flush())).unwrap_err().status(), Status::InvalidAddress);
    pair.run(endpoint.flush()).unwrap();
    assert_eq!(pair.b.endpoint.info().unwrap().counters, before);
    pair.round_trip();
    assert!(pair.b.worker.probe(TAG).is_none() && contents(&ours) == pattern::bytes(1, 1 << 20));
}

#[apply(everywhere)]
fn a_batch_keeps_its_place_among_accesses_and_a_flush_covers_its_notification(
    transport: Transport,
    #[values(false, true)] is_allocated: bool,
) {
    let pair = Pair::new(transport);
    let ((ours, theirs, key), endpoint) = (regions(&pair, LONG, is_allocated), &pair.a.endpoint);
    let (seen, whole) =
        (region_of(&pair.a, &vec![0; LONG], false), [Segment { local: 0, remote: 0, len: LONG }]);
    for seed in 3..6 {
        endpoint.put(&key, 0, pattern::bytes(seed, LONG)).detach().unwrap();
        endpoint.get_batch(Batch::new(&seen, &key, whole).unwrap()).detach().unwrap();
        endpoint.put_batch(Batch::new(&ours, &key, whole).unwrap()).detach().unwrap();
        let get = endpoint.get(&key, 0, vec![0; LONG]);
        pattern::check(1, LONG, &pair.run(get).unwrap());
        pattern::check(seed, LONG, &contents(&seen));
    }

    theirs.write(0, &vec![0; LONG]).unwrap();
    endpoint
        .put_batch(Batch::new(&ours, &key, whole).unwrap().notifying(TAG, pattern::bytes(2, 200_000)))
        .detach()
        .unwrap();
    pair.run(endpoint.flush()).unwrap();
    pair.a.worker.shut_down();
    pattern::check(2, 200_000, pair.b.worker.receive_blocking(TAG, vec![0; 200_000]).unwrap().bytes());
    pattern::check(1, LONG, &contents(&theirs));
}

#[rstest]
fn a_million_segments_take_memory_in_proportion(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
    #[values(false, true)] is_allocated: bool,
) {
    rucx_test::Child::spawn((transport == Transport::Shm, is_allocated), |(is_shm, is_allocated), _| {
        const COUNT: usize = 1_000_000;
        let pair = Pair::new(if is_shm { Transport::Shm } else { Transport::Tcp });
        let (ours, theirs, key) = regions(&pair, 2 * COUNT, is_allocated);
        let segments = Vec::from_iter((0..COUNT).map(|index| Segment {
            local: 2 * index,
            remote: COUNT - index,
            len: 1,
        }));
        let (expected, before) = (after_put(&segments, &contents(&ours), contents(&theirs)), usage::held());
        let (put, mut most) = (pair.a.endpoint.put_batch(Batch::new(&ours, &key, segments).unwrap()), 0);
        pair.until("the batch", || {
            most = most.max(usage::held().saturating_sub(before));
            put.is_finished()
        });
        put.wait().unwrap();
        assert!(contents(&theirs) == expected && most < 2 * COUNT, "{most} bytes beside the list");
    })
    .join();
}

#[test]
fn an_owner_on_this_host_shares_the_copying_only_while_it_polls() {
    let pair = Pair::<Single>::with(config(Transport::Shm).with("STAND_IN", "n").unwrap());
    let ((ours, _theirs, key), endpoint) = (regions(&pair, 1 << 20, false), &pair.a.endpoint);
    let batch = Batch::new(
        &ours,
        &key,
        Vec::from_iter((0..256).rev().map(|page| Segment {
            local: page << 12,
            remote: page << 12,
            len: 4096,
        })),
    )
    .unwrap();
    let batch = endpoint.put_batch(batch).wait().unwrap();
    pair.round_trip();
    // It has said that it polls, and no longer does.
    endpoint.put_batch(batch.clone()).wait().unwrap();
    let pages_by = |protocol| endpoint.info().unwrap().counters.sent_by(protocol).bytes >> 12;
    assert_eq!(pages_by(Protocol::AttachedAccess), 512);
    pair.round_trip();
    // Behind an access that is under way it is not asked afresh.
    endpoint.put(&key, 1 << 12, vec![0; 8]).detach().unwrap();
    pair.run(endpoint.put_batch(batch)).unwrap();
    assert!((120..136).contains(&pages_by(Protocol::EmulatedAccess)));
}

#[apply(anywhere)]
fn a_batch_does_not_wait_for_its_notification_to_be_received(transport: Transport) {
    let pair = Pair::new(transport);
    let (ours, _theirs, key) = regions(&pair, 8, false);
    let batch = Batch::new(&ours, &key, [Segment { local: 0, remote: 0, len: 8 }]).unwrap();
    // One that is long, and then more than the peer has credit for.
    let lens = || std::iter::once(LONG).chain([4000; 2000]);
    for len in lens() {
        pair.run(pair.a.endpoint.put_batch(batch.clone().notifying(TAG, pattern::bytes(1, len)))).unwrap();
    }
    for len in lens() {
        pattern::check(1, len, pair.run(pair.b.worker.receive(TAG, vec![0; len])).unwrap().bytes());
    }
}

#[rstest]
fn a_batch_takes_few_system_calls_or_doorbells(
    #[values(Transport::Tcp, Transport::Rc)] transport: Transport,
) {
    let pair = Pair::new(transport);
    let (ours, _theirs, key) = regions(&pair, 512 * 2048, false);
    let segments = Vec::from_iter((0..512).rev().map(|page| Segment {
        local: page * 2048,
        remote: page * 2048,
        len: 2048,
    }));
    let calls = || -> u64 {
        let counters = pair.a.worker.transport_counters().into_iter().flat_map(|(_, counters)| counters);
        counters.filter(|(name, _)| ["send_calls", "doorbells"].contains(name)).map(|(_, count)| count).sum()
    };
    let before = calls();
    pair.run(pair.a.endpoint.put_batch(Batch::new(&ours, &key, segments).unwrap())).unwrap();
    assert!((1..=32).contains(&(calls() - before)), "{}", calls() - before);
}

#[rstest]
fn the_owner_counts_the_gets_that_it_serves_and_no_access_that_it_refuses(
    #[values(Transport::Shm, Transport::Tcp, Transport::Ud)] transport: Transport,
) {
    let pair = Pair::unaided(transport);
    let ((ours, theirs, key), endpoint) = (regions(&pair, LONG, false), &pair.a.endpoint);
    let counters = || pair.b.endpoint.info().unwrap().counters;
    let before = counters().received();
    pair.run(endpoint.get(&key, 0, vec![0; 8])).unwrap();
    pair.run(endpoint.get(&key, 0, vec![0; LONG])).unwrap();
    pair.run(
        endpoint.get_batch(Batch::new(&ours, &key, [Segment { local: 0, remote: 0, len: 100 }]).unwrap()),
    )
    .unwrap();
    drop(theirs);
    pair.run(endpoint.get(&key, 0, vec![0; 8])).unwrap_err();
    pair.run(endpoint.fetch_atomic(&key, 0, AtomicOp::Add(1u64))).unwrap_err();
    endpoint.put(&key, 0, vec![0; LONG]).detach().unwrap();
    pair.run(endpoint.flush()).unwrap_err();
    let served = counters().served();
    assert_eq!((served.messages, served.bytes, counters().received()), (3, LONG as u64 + 108, before));
}

#[test]
fn many_buffers_are_mapped_in_one_call_or_none_is() {
    let (context, releases) = (context(config(Transport::Shm)), Releases::default());
    let regions =
        context.map_all((0..5000).map(|len| pattern::bytes(len as u64, len)), MapOptions::new()).unwrap();
    regions.iter().enumerate().for_each(|(len, region)| pattern::check(len as u64, len, &contents(region)));

    let buffers = [8, 8].map(|len| *releases.buffer(vec![0; len]));
    let error = context.map_all(buffers, MapOptions::new().device_atomics(true)).unwrap_err();
    assert_says(&error, &["buffer 0 of the list", "device atomics"]);
    assert_eq!((regions.len(), releases.count()), (5000, 2));
}
