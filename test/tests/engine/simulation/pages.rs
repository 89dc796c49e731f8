//! Batches of scattered pages with a notification, through a region's key or a lease that may be revoked at any time.
//!
//! Each has a pool of its own. The owner overwrites that as soon as it may, so a late read shows as wrong bytes, and a late
//! write shows at the end.

use std::ops::Range;

use ucp::raw::{Direction, LeaseId, Source, Span};
use ucp::{Access, Batch, MapOptions, Region, Segment};

use super::messages::Carrier;
use super::operations::{Kind, assert_same, payload};
use super::world::{Life, World};
use crate::rig::{Buffer, Shape};

const REUSED: u8 = 0xcc;

pub struct Pool {
    region: Region,
    /// The link of its owner's that has granted it, and the lease until that is revoked.
    lease: Option<(usize, Option<LeaseId>)>,
    direction: Direction,
    /// Where the initiator's bytes belong, in order.
    pages: Vec<Range<usize>>,
    bytes: Vec<u8>,
    /// What it held when its owner took it back.
    last: Option<Vec<u8>>,
}

impl Pool {
    fn read(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.region.len()];
        self.region.read(0, &mut bytes).unwrap();
        bytes
    }

    fn reuse(&mut self) {
        if self.last.is_none() {
            self.last = Some(self.read());
            self.region.write(0, &vec![REUSED; self.region.len()]).unwrap();
        }
    }

    /// Acts as an owner that has heard that the batch has worked.
    pub fn check_moved(&mut self, witness: std::fmt::Arguments<'_>) {
        self.reuse();
        let last = self.last.as_ref().expect("a pool that has been reused");
        assert_same(
            &self.pages.iter().map(|page| &last[page.clone()]).collect::<Vec<_>>().concat(),
            &self.bytes,
            witness,
        );
    }

    pub fn is_untouched_since_its_reuse(&self) -> bool {
        self.last.is_none() || self.read().iter().all(|&byte| byte == REUSED)
    }
}

impl World {
    /// `0..len` cut into ranges, in order.
    pub fn cut(&mut self, len: usize) -> Vec<Range<usize>> {
        let count = self.random.choice([1, 5, 100]).expect("a count");
        let mut cuts = Vec::from_iter((1..count).map(|_| self.random.usize(..=len)).chain([0, len]));
        cuts.sort_unstable();
        cuts.windows(2).map(|cut| cut[0]..cut[1]).collect()
    }

    /// Posts a batch on the bytes of `buffer`, which `batch` makes for the region over those.
    pub fn post_batch(
        &mut self,
        (link, kind): (usize, Kind),
        (mut buffer, direction): (Buffer, Direction),
        batch: impl FnOnce(&Region) -> Batch,
    ) {
        let (worker, to) = (self.links[link].from, self.links[link].endpoint);
        let context = self.workers[worker].engine.context();
        // SAFETY: the buffer stays until the end, and the region is dropped when its operation is over.
        let batch =
            batch(&unsafe { context.map_raw(Span::of_mut(buffer.bytes_mut()), MapOptions::new()) }.unwrap());
        self.batches.insert(self.operations.len(), batch.clone());
        self.post((worker, Some(link)), kind, buffer, |engine, _, cookie| {
            engine.transfer_batch(to, &batch, direction, cookie)
        });
    }

    pub fn move_pages(&mut self, link: usize) {
        let (len, owner) = (self.scenario.message_len(&mut self.random), self.links[link].to);
        let (local, bytes) = (self.cut(len), payload(self.operations.len(), len).to_vec());
        let direction = if self.random.bool() { Direction::Put } else { Direction::Get };
        // Backwards, some with a gap after them.
        let mut end = len + local.len();
        let pages = Vec::from_iter(local.iter().map(|part| {
            end -= part.len() + self.random.usize(..2);
            end..end + part.len()
        }));
        let options = MapOptions::new().relaxed_ordering(self.random.bool());
        let region = self.workers[owner].engine.context().map(vec![0; len + local.len()], options).unwrap();
        for (part, page) in local.iter().zip(&pages).filter(|_| direction == Direction::Get) {
            region.write(page.start, &bytes[part.clone()]).unwrap();
        }

        let mate = self.causes.mate(&self.links[link]).filter(|_| self.random.bool());
        let mate = mate.filter(|&mate| self.links[mate].is_open && self.workers[owner].life == Life::Running);
        let lease = mate.and_then(|mate| {
            // SAFETY: the pool keeps the region until every lease has been revoked.
            let memory = unsafe { Source::contiguous(region.span()) }.in_region(&region);
            let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
            Some((
                mate,
                self.workers[owner].engine.grant(self.links[mate].endpoint, memory, &pages, access).ok()?,
            ))
        });
        let key = lease.as_ref().map_or_else(|| region.pack_key().unwrap(), |(_, (_, key))| key.clone());
        let key =
            self.workers[self.links[link].from].engine.unpack_key(self.links[link].endpoint, &key).unwrap();
        let mut segments = match lease {
            // These are cut in other places than the pages.
            Some(_) => Vec::from_iter(self.cut(len).into_iter().map(|it| (it.clone(), it.start))),
            None => local.into_iter().zip(pages.iter().map(|page| page.start)).collect(),
        };
        self.random.shuffle(&mut segments);
        let segments =
            segments.into_iter().map(|(part, remote)| Segment { local: part.start, remote, len: part.len() });

        let (pool, lease) = (self.pools.len(), lease.map(|(mate, (id, _))| (mate, Some(id))));
        self.note(format_args!(
            "{direction:?} of {} pages of pool {pool}, leased: {}",
            pages.len(),
            lease.is_some()
        ));
        let buffer = if direction == Direction::Put {
            Buffer::of(bytes.clone(), Shape::Contiguous)
        } else {
            Buffer::room(len)
        };
        self.pools.push(Pool { region, lease, direction, pages, bytes, last: None });
        let note_len = self.random.choice([0, 10, 4000]).expect("a length");
        let (tag, note) = self.add_message(link, Carrier::Notification { pool }, note_len);
        self.post_batch((link, Kind::Pages { pool }), (buffer, direction), |region| {
            Batch::new(region, &key, Vec::from_iter(segments))
                .unwrap()
                .notifying(ucp::Tag(tag), payload(note, note_len))
        });
    }

    /// Checks a batch of pages, and says whether it had a cause to fail.
    pub fn pages_ended(&mut self, index: usize, pool: usize) -> bool {
        let (operation, pool) = (&self.operations[index], &mut self.pools[pool]);
        if operation.result == Some(Ok(())) {
            if pool.direction == Direction::Get {
                assert_same(operation.bytes(), &pool.bytes, format_args!("operation {index}"));
            }
            pool.check_moved(format_args!("operation {index}"));
        }
        matches!(pool.lease, Some((_, None))) && operation.result == Some(Err(ucp::Status::InvalidAddress))
    }

    /// Revokes one of the latest leases, and says whether there was one.
    pub fn revoke(&mut self) -> bool {
        let may = |pool: &Pool| matches!(pool.lease, Some((link, Some(_))) if matches!(self.workers[self.links[link].from].life, Life::Running | Life::Gone));
        let leased = (0..self.pools.len()).rev().filter(|&pool| may(&self.pools[pool]));
        let Some(pool) = self.random.choice(Vec::from_iter(leased.take(2))) else { return false };
        let (link, lease) = self.pools[pool].lease.as_mut().expect("a lease");
        let (link, lease) = (&self.links[*link], lease.take().expect("one that stands"));
        let (owner, endpoint) = (link.from, link.endpoint);
        self.post((owner, None), Kind::Revocation { pool }, Buffer::room(0), |engine, _, cookie| {
            Ok(engine.revoke_lease(endpoint, lease, cookie))
        });
        true
    }

    pub fn revocation_ended(&mut self, pool: usize) -> bool {
        self.pools[pool].reuse();
        false
    }
}
