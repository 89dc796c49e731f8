//! Rights to some pages that one peer has until they are revoked.

use std::ops::Range;

use rucx_test::{Channel, Child, assert_says, wait};

use crate::batches::{contents, region_of};
use crate::rig::*;

const BOTH: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// A zeroed pool that no key opens.
fn pool(worker: &Worker, len: usize) -> Region {
    worker
        .context()
        .allocate(len, MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE))
        .unwrap()
}

/// Every other page of `len` bytes, from the last to the first.
fn pages(count: usize, len: usize) -> Vec<Range<usize>> {
    (0..count).rev().map(|page| 2 * page * len..(2 * page + 1) * len).collect()
}

fn whole(region: &Region, key: &RemoteKey) -> Batch {
    Batch::new(region, key, [Segment { local: 0, remote: 0, len: key.len() }]).unwrap()
}

#[apply(anywhere)]
fn a_peer_sees_leased_pages_one_after_another_until_they_are_revoked(transport: Transport) {
    let pair = Pair::new(transport);
    for (count, len) in [(1, 9), (5000, 20), (64, 4096), (2, LONG)] {
        let (pool, pages, total) = (pool(&pair.b.worker, 2 * count * len), pages(count, len), count * len);
        let registrations = pair.b.worker.context().domains();
        let lease = pair.b.endpoint.grant_pages(pool.clone(), pages.clone(), BOTH).unwrap();
        let (endpoint, ours) = (&pair.a.endpoint, region_of(&pair.a, &pattern::bytes(1, total), false));
        let key = endpoint.unpack_key(lease.key()).unwrap();
        let holding = |seed| {
            let (mut all, bytes) = (vec![0; 2 * total], pattern::bytes(seed, total));
            pages
                .iter()
                .zip(bytes.chunks(len))
                .for_each(|(page, bytes)| all[page.clone()].copy_from_slice(bytes));
            all
        };

        pair.run(endpoint.put_batch(whole(&ours, &key))).unwrap();
        assert!(key.len() == total && contents(&pool) == holding(1), "{count} pages of {len}");
        assert!(
            pair.run(endpoint.get(&key, 1, vec![0; total - 2])).unwrap() == pattern::bytes(1, total - 1)[1..]
        );
        endpoint.put(&key, 0, pattern::bytes(2, total)).detach().unwrap();
        pair.run(endpoint.get_batch(whole(&ours, &key))).unwrap();
        pattern::check(2, total, &contents(&ours));
        assert_eq!(endpoint.put(&key, total, [1]).wait().unwrap_err().status(), Status::OutOfRange);
        assert!(transport == Transport::Loopback || pair.b.worker.context().domains() == registrations);

        lease.revoke().wait().unwrap();
        ours.write(0, &vec![7; total]).unwrap();
        let refusals = [
            pair.run(endpoint.put_batch(whole(&ours, &key))).unwrap_err().error,
            pair.run(endpoint.get_batch(whole(&ours, &key))).unwrap_err().error,
            pair.run(endpoint.get(&key, 0, vec![0; total])).unwrap_err().error,
            endpoint.put(&key, 0, vec![7; total]).detach().and(pair.run(endpoint.flush())).unwrap_err(),
        ];
        refusals.iter().for_each(|error| assert_says(error, &["lease revoked"]));
        assert!(contents(&pool) == holding(2) && contents(&ours) == vec![7; total]);
        pair.round_trip();
    }
}

#[apply(everywhere)]
fn a_server_puts_into_a_block_or_a_slice_that_its_client_has_granted(transport: Transport) {
    let pair = Pair::new(transport);
    let put = |key: &[u8], bytes: &'static [u8]| {
        let key = pair.a.endpoint.unpack_key(key).unwrap();
        assert_eq!(
            pair.a.endpoint.get(&key, 0, vec![0]).wait().unwrap_err().status(),
            Status::InvalidAddress
        );
        pair.a.endpoint.put(&key, 0, bytes).detach().and(pair.run(pair.a.endpoint.flush()))
    };
    let block = BlockPool::new(&pair.b.worker.context()).unwrap().allocate(5).unwrap();
    let lease = pair.b.endpoint.grant(block, Access::REMOTE_WRITE).unwrap();
    put(lease.key(), b"block").unwrap();
    assert_eq!(&lease.revoke().wait().unwrap()[..], b"block");

    let region = pool(&pair.b.worker, 7);
    let lease = pair.b.endpoint.grant(region.slice(1..6).unwrap(), Access::REMOTE_WRITE).unwrap();
    let key = lease.key().to_vec();
    put(&key, b"slice").unwrap();
    drop(lease);
    assert_eq!(put(&key, b"later").unwrap_err().status(), Status::InvalidAddress);
    assert_eq!(contents(&region), b"\0slice\0");
}

#[apply(everywhere)]
fn a_lease_is_of_no_use_to_any_other_peer(transport: Transport) {
    let (pair, stranger) = (Pair::new(transport), worker::<Single>(&context(config(transport))));
    let pool = pool(&pair.b.worker, 8);
    let lease = pair.b.endpoint.grant(pool.clone(), BOTH).unwrap();
    let endpoint = stranger.connect(pair.b.worker.address().unwrap()).unwrap();
    let (key, source) = (
        endpoint.unpack_key(lease.key()).unwrap(),
        stranger.context().map([1; 8], MapOptions::new()).unwrap(),
    );
    let put = run(&[&stranger, &pair.b.worker], endpoint.put_batch(whole(&source, &key)));
    assert_eq!((put.unwrap_err().status(), contents(&pool)), (Status::InvalidAddress, vec![0; 8]));
}

#[test]
fn a_grant_that_cannot_be_made_says_why_and_gives_its_buffer_back() {
    let pair = Pair::new(Transport::Tcp);
    let (endpoint, pool) = (&pair.b.endpoint, pool(&pair.b.worker, 100));
    let read_only = pair.b.worker.context().map_read_only([0; 8], MapOptions::new()).unwrap();
    let refusals = [
        (
            endpoint.grant_pages(pool.clone(), [0..10, 95..101], BOTH),
            "page 1 of the lease, 95..101, is not within 100",
        ),
        (endpoint.grant(pool.clone(), Access::REMOTE_ATOMIC), "REMOTE_READ, REMOTE_WRITE or both"),
        (endpoint.grant(read_only, BOTH), "lacks"),
        (pair.a.endpoint.grant(pool.clone(), BOTH), "this worker's context"),
    ];
    for (refused, words) in refusals {
        let failed = refused.unwrap_err();
        assert_says(&failed, &[words]);
        assert!(!failed.buffer.is_empty());
    }
}

const PAGE: usize = 64 << 10;
const TRANSPORTS: [Transport; 4] = [Transport::Shm, Transport::Tcp, Transport::Rc, Transport::Ud];

/// Puts ones into each lease that it is sent, or gets from it, until it is refused. What it gets is never a 3.
fn use_leases((transport, address): (usize, Vec<u8>), parent: &mut Channel) {
    let worker = worker::<Single>(&context(config(TRANSPORTS[transport])));
    let endpoint = worker.connect(address).unwrap();
    endpoint.send_blocking(TAG, []).unwrap();
    loop {
        let (packed, is_put, is_batch): (Vec<u8>, bool, bool) = parent.recv();
        let key = endpoint.unpack_key(&packed).unwrap();
        let ours = worker.context().map(vec![1; key.len()], MapOptions::new()).unwrap();
        let access = || match (is_put, is_batch) {
            (true, true) => endpoint.put_batch(whole(&ours, &key)).wait().map(drop).map_err(Error::from),
            (false, true) => endpoint.get_batch(whole(&ours, &key)).wait().map(drop).map_err(Error::from),
            (true, false) => endpoint.put_blocking(&key, 0, &ours).and_then(|()| endpoint.flush().wait()),
            (false, false) => endpoint.get_blocking(&key, 0, ours.clone()),
        };
        access().unwrap();
        parent.send(&());
        let refusal = std::iter::repeat_with(access).find_map(Result::err).unwrap();
        assert_eq!(refusal.status(), Status::InvalidAddress);
        parent.send(&contents(&ours).contains(&3));
    }
}

#[apply(everywhere)]
fn pages_that_are_revoked_from_a_stopped_peer_stay_intact_when_it_goes_on(transport: Transport) {
    let (count, rounds) = if rucx_test::transport::is_emulated(transport) { (16, 4) } else { (128, 16) };
    let owner = worker::<Single>(&context(config(transport)));
    let index = TRANSPORTS.iter().position(|&it| it == transport).unwrap();
    let mut peer = Child::spawn((index, Vec::from(owner.address().unwrap())), use_leases);
    let endpoint = owner.reply_endpoint(owner.receive_blocking(TAG, Vec::new()).unwrap().sender);
    let (pool, reused) = (pool(&owner, 2 * count * PAGE), vec![3; 2 * count * PAGE]);
    for round in 0..rounds {
        pool.write(0, &vec![2; pool.len()]).unwrap();
        let lease = endpoint.grant_pages(pool.clone(), pages(count, PAGE), BOTH).unwrap();
        peer.send(&(lease.key().to_vec(), round & 1 == 0, round & 2 == 0));
        wait::get("a first access", || (owner.progress(), peer.try_recv::<()>()).1);
        // It is then somewhere in the middle of the next.
        (0..=round / 4).for_each(|_| wait::until("more of the peer", || owner.progress() > 0));
        peer.stop();
        lease.revoke().wait().unwrap();
        pool.write(0, &reused).unwrap();
        peer.resume();
        let has_seen_reuse: bool = wait::get("the peer's refusal", || (owner.progress(), peer.try_recv()).1);
        assert!(!has_seen_reuse && contents(&pool) == reused, "round {round}");
    }
}

#[apply(anywhere)]
fn a_later_get_by_any_key_sees_what_was_put_through_a_lease(transport: Transport) {
    let pair = Pair::unaided(transport);
    let (ours, pool) = (region_of(&pair.a, &[1; 16], false), region_of(&pair.b, &[0; 800], true));
    let write = pair.b.endpoint.grant_pages(pool.clone(), [400..408, 0..8], Access::REMOTE_WRITE).unwrap();
    let read = pair.b.endpoint.grant_pages(pool.clone(), [0..4, 4..8], Access::REMOTE_READ).unwrap();
    let endpoint = &pair.a.endpoint;
    let leased = endpoint.unpack_key(write.key()).unwrap();
    for packed in [&pool.pack_key().unwrap()[..], read.key()] {
        let key = endpoint.unpack_key(packed).unwrap();
        endpoint.put_batch(whole(&ours, &leased)).detach().unwrap();
        assert_eq!(pair.run(endpoint.get(&key, 0, vec![9; 8])).unwrap(), [1; 8]);
        endpoint.put(&leased, 0, vec![2; 16]).detach().unwrap();
        assert_eq!(pair.run(endpoint.get(&key, 0, vec![9; 8])).unwrap(), [2; 8]);
    }
}
