//! Batches and leases on a GPU's memory.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::cuda::Kind::*;
use rucx_test::pattern;
use ucp::raw::{Direction, Source};
use ucp::{Access, Batch, MapOptions, Protocol, Segment, Status};

use crate::each_way;
use crate::rig::{Buffer, Way, in_pair};

const PAGE: usize = 20_000;
const PAGES: usize = 64;
const LEN: usize = PAGE * PAGES;

fn reversed(bytes: &[u8]) -> Vec<u8> {
    Vec::from_iter(bytes.rchunks(PAGE)).concat()
}

#[apply(each_way)]
fn a_batch_moves_pages_between_any_two_kinds_of_memory(way: Way) {
    in_pair(way, |side| {
        for kinds in [[Device, Device], [Device, Host], [Host, Device], [Managed, Pooled]] {
            let buffer = side.pattern(&[kinds[usize::from(!side.is_first())]], side.is_first().into(), LEN);
            let region = side.map(&buffer, MapOptions::new());
            if let Some(key) = side.share(Some(&region)) {
                let segment =
                    |page| Segment { local: page * PAGE, remote: (PAGES - 1 - page) * PAGE, len: PAGE };
                let batch = Batch::new(&region, &key, Vec::from_iter((0..PAGES).map(segment))).unwrap();
                let before = side.sent_by(Protocol::CudaIpc);
                side.run(|engine, to| engine.transfer_batch(to, &batch, Direction::Get, 0)).unwrap();
                pattern::check(0, LEN, &reversed(&buffer.read()));
                buffer.write(&pattern::bytes(2, LEN));
                side.run(|engine, to| engine.transfer_batch(to, &batch, Direction::Put, 0)).unwrap();
                if kinds == [Device, Device] {
                    assert_eq!(
                        side.sent_by(Protocol::CudaIpc) - before,
                        if side.way == Way::Shm { 2 } else { 0 }
                    );
                }
            }
            side.meet();
            let bytes = buffer.read();
            pattern::check(2, LEN, &if side.is_first() { bytes } else { reversed(&bytes) });
        }
    });
}

#[apply(each_way)]
fn leased_pages_are_reached_until_they_are_revoked(way: Way) {
    in_pair(way, |side| {
        let buffer =
            if side.is_first() { side.pattern(&[Device], 1, LEN) } else { side.room(&[Device], LEN) };
        let (region, endpoint) = (side.map(&buffer, MapOptions::new()), side.endpoint);
        let pages = Vec::from_iter((0..PAGES).rev().map(|page| page * PAGE..(page + 1) * PAGE));
        // SAFETY: the region outlives the lease.
        let memory = unsafe { Source::contiguous(region.span()) }.in_region(&region);
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        let (lease, key) = side.engine().grant(endpoint, memory, &pages, access).unwrap();
        let key = side.swap(key);
        let key = side.unpack(&key);
        let batch = Batch::new(&region, &key, [Segment { local: 0, remote: 0, len: LEN }]).unwrap();
        let transfer = |side: &mut crate::rig::Side<'_>, direction| {
            side.run(|engine, to| engine.transfer_batch(to, &batch, direction, 0))
        };

        if side.is_first() {
            transfer(side, Direction::Put).unwrap();
            buffer.write(&vec![0; LEN]);
            transfer(side, Direction::Get).unwrap();
        }
        side.meet();
        let bytes = buffer.read();
        pattern::check(1, LEN, &if side.is_first() { bytes } else { reversed(&bytes) });

        // This one meets the revocation somewhere on its way.
        let late = side
            .is_first()
            .then(|| side.post(|engine, to| engine.transfer_batch(to, &batch, Direction::Put, 0)));
        side.meet();
        side.run(|engine, of| Ok(engine.revoke_lease(of, lease, 0))).unwrap();
        if let Some(late) = late {
            assert!(matches!(side.wait(late), Ok(()) | Err(Status::InvalidAddress)));
        } else {
            buffer.write(&vec![Buffer::UNTOUCHED; LEN]);
        }
        side.meet();
        if side.is_first() {
            assert_eq!(
                [Direction::Put, Direction::Get].map(|it| transfer(side, it)),
                [Err(Status::InvalidAddress); 2]
            );
        }
        side.meet();
        assert!(side.is_first() || buffer.read() == vec![Buffer::UNTOUCHED; LEN]);
    });
}
