//! The registered block pool.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, mpsc};
use std::thread;

use rstest::rstest;
use ucs::config::Table;
use ucs::mem::{Block, BlockOptions, BlockPool, RegionSource, Span};
use ucs::{Error, Result, Status};

use crate::support::{Pages, page};

#[derive(Default)]
struct Counts {
    made: AtomicUsize,
    live: AtomicUsize,
    refuse: AtomicBool,
}

struct Source(Arc<Counts>);

struct Region {
    key: usize,
    memory: Pages,
    counts: Arc<Counts>,
}

// SAFETY: each region is a fresh private mapping.
unsafe impl RegionSource for Source {
    type Region = Region;

    fn allocate(&self, len: usize) -> Result<(Span, Region)> {
        if self.0.refuse.load(Relaxed) {
            return Err(Error::new(Status::NoMemory, "refused"));
        }
        self.0.live.fetch_add(1, Relaxed);
        let memory = Pages::new(len.div_ceil(page()));
        Ok((memory.0, Region { key: self.0.made.fetch_add(1, Relaxed), memory, counts: Arc::clone(&self.0) }))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.counts.live.fetch_sub(1, Relaxed);
    }
}

fn options(settings: &[(&str, &str)]) -> BlockOptions {
    let mut options = BlockOptions::default();
    settings.iter().for_each(|(name, text)| options.set(&format!("BLOCK_POOL_{name}"), text).unwrap());
    options
}

fn pool(settings: &[(&str, &str)]) -> (BlockPool<Source>, Arc<Counts>) {
    let counts = Arc::default();
    (BlockPool::new(Source(Arc::clone(&counts)), &options(settings)).unwrap(), counts)
}

/// Regions of 16 blocks, two at most, and 8 blocks for each thread.
const SMALL: [(&str, &str); 4] =
    [("SIZES", "4k"), ("REGION_SIZE", "64k"), ("MAX_SIZE", "128k"), ("THREAD_CACHE", "32k")];

fn take(pool: &BlockPool<Source>, count: usize) -> Vec<Block<Region>> {
    (0..count).map(|_| pool.allocate(4096).unwrap()).collect()
}

/// Blocks of the first size: in use, cached and free.
fn counts(pool: &BlockPool<Source>) -> [usize; 3] {
    let state = pool.state()[0];
    [state.in_use, state.cached, state.free]
}

#[test]
fn a_block_comes_from_the_smallest_size_that_holds_it() {
    let (pool, counts) = pool(&[]);
    for (len, capacity) in
        [(0, 8 << 10), (8192, 8 << 10), (8193, 64 << 10), (65537, 2 << 20), (2 << 20, 2 << 20)]
    {
        let mut block = pool.allocate(len).unwrap();
        assert_eq!((block.len(), block.capacity()), (len, capacity));
        block.resize(capacity);
        block[capacity - 1] = 1;
    }
    assert_eq!(counts.made.load(Relaxed), 3);
    let error = pool.allocate((2 << 20) + 1).unwrap_err();
    assert_eq!(error.to_string(), "no block holds 2097153 bytes: the largest in UCX_BLOCK_POOL_SIZES is 2M");
}

#[test]
fn any_address_maps_to_its_regions_key_and_a_foreign_one_is_an_error() {
    let (pool, _) = pool(&SMALL);
    for (index, block) in take(&pool, 32).iter().enumerate() {
        let inside = Span::of(&block[100..]);
        let (region, offset) = pool.region_of(inside).unwrap();
        assert_eq!((region.key, block.region().key), (index / 16, index / 16));
        assert_eq!(region.memory.0.address() + offset, inside.address());
        assert!(pool.region_of(Span::new(inside.as_ptr(), 64 << 10)).is_err());
    }
    let error = pool.region_of(Span::of(&[0; 8])).err().unwrap();
    assert_eq!(error.status(), Status::InvalidAddress);
    assert!(error.to_string().ends_with("are not from this block pool"));
}

#[test]
fn exhaustion_and_a_refused_region_are_errors_that_pass() {
    let (pool, counts) = pool(&SMALL);
    counts.refuse.store(true, Relaxed);
    assert_eq!(pool.allocate(1).unwrap_err().to_string(), "cannot add 64K to the block pool: refused");
    counts.refuse.store(false, Relaxed);

    let mut blocks = take(&pool, 32);
    let error = pool.allocate(1).unwrap_err();
    assert_eq!(error.status(), Status::NoResource);
    assert!(
        error.to_string().contains("32 are in use") && error.to_string().contains("UCX_BLOCK_POOL_MAX_SIZE")
    );
    let address = blocks.pop().unwrap().as_ptr();
    assert_eq!(pool.allocate(1).unwrap().as_ptr(), address);
    assert_eq!(counts.made.load(Relaxed), 2);
    assert_eq!(
        pool.to_string(),
        "    size  regions   in use   cached     free\n      4K        2       31        1        0\n\
         registered 128K of at most 128K"
    );
}

#[rstest]
#[case("SIZES", "", "SIZES is empty")]
#[case("SIZES", "0,8k", "SIZES is 0,8K: each size must be a multiple of 64")]
#[case("SIZES", "100", "SIZES is 100: each size must be a multiple of 64")]
#[case("SIZES", "64k,8k", "SIZES is 64K,8K: each size must be larger")]
#[case("SIZES", "8k,8k", "SIZES is 8K,8K: each size must be larger")]
#[case("REGION_SIZE", "1m", "REGION_SIZE is 1M")]
#[case("REGION_SIZE", "inf", "REGION_SIZE is inf")]
#[case("MAX_SIZE", "1m", "MAX_SIZE is 1M")]
#[case("BUCKETS", "0", "BUCKETS is 0")]
fn a_bad_setting_is_an_error_that_names_it(#[case] name: &str, #[case] text: &str, #[case] message: &str) {
    let error = BlockPool::new(Source(Arc::default()), &options(&[(name, text)])).unwrap_err();
    assert!(error.to_string().starts_with(&format!("UCX_BLOCK_POOL_{message}")), "{error}");
}

#[test]
fn a_thread_gives_back_half_when_full_and_all_when_it_ends() {
    let (pool, _) = pool(&SMALL);
    thread::scope(|scope| {
        let work = scope.spawn(|| {
            let mut blocks = take(&pool, 16);
            blocks.truncate(8);
            assert_eq!(counts(&pool), [8, 8, 0]);
            blocks.pop();
            assert_eq!(counts(&pool), [7, 5, 4]);
        });
        work.join().unwrap();
    });
    assert_eq!(counts(&pool), [0, 0, 16]);
    assert_eq!((take(&pool, 16).len(), pool.state()[0].regions), (16, 1));
}

/// Two regions, for blocks of two sizes.
const MIXED: [(&str, &str); 3] = [("SIZES", "4k,32k"), ("REGION_SIZE", "64k"), ("MAX_SIZE", "128k")];

fn exhaust(pool: &BlockPool<Source>, len: usize) -> Vec<Block<Region>> {
    std::iter::from_fn(|| pool.allocate(len).ok()).collect()
}

#[test]
fn all_memory_passes_from_size_to_size_whichever_thread_has_cached_it() {
    let (pool, counts) = pool(&MIXED);
    let (to_idler, work) = mpsc::sync_channel::<Vec<Block<Region>>>(0);
    let idler = thread::spawn(move || work.into_iter().for_each(drop));
    for is_freed_here in [true, false, false] {
        for (len, count) in [(4 << 10, 32), (4 << 10, 32), (32 << 10, 4)] {
            let blocks = exhaust(&pool, len);
            assert_eq!((blocks.len(), counts.live.load(Relaxed)), (count, 2));
            if !is_freed_here {
                to_idler.send(blocks).unwrap();
                to_idler.send(Vec::new()).unwrap();
            }
        }
    }
    drop((pool, to_idler));
    idler.join().unwrap();
    assert_eq!(counts.live.load(Relaxed), 0);
}

#[test]
fn a_region_with_one_block_in_use_keeps_its_size_and_its_bytes() {
    let (pool, _) = pool(&MIXED);
    let mut kept = exhaust(&pool, 4096).swap_remove(0);
    kept.fill(1);
    let mut large = exhaust(&pool, 32 << 10);
    let mut small = exhaust(&pool, 4096);
    large.iter_mut().chain(&mut small).for_each(|block| block.fill(2));
    assert_eq!((large.len(), small.len(), &kept[..]), (2, 15, &[1; 4096][..]));
}

#[test]
fn idle_regions_are_released_when_the_source_refuses_another() {
    let (pool, counts) = pool(&MIXED);
    drop(pool.allocate(4096));
    counts.refuse.store(true, Relaxed);
    assert_eq!(pool.allocate(32 << 10).unwrap_err().status(), Status::NoMemory);
    assert_eq!(counts.live.load(Relaxed), 0);
}

#[test]
fn threads_that_take_the_pool_from_each_other_never_share_a_block() {
    let (pool, counts) = pool(&MIXED);
    thread::scope(|scope| {
        let threads = [(1, 8), (2, 8), (3, 8192), (4, 8192)].map(|(mark, len)| {
            let pool = &pool;
            scope.spawn(move || {
                for round in 0..2000 {
                    let mut blocks = Vec::from_iter((0..round % 20).map_while(|_| pool.allocate(len).ok()));
                    blocks.iter_mut().for_each(|block| block[..8].fill(mark));
                    assert!(blocks.iter().all(|block| block[..8] == [mark; 8]));
                }
            })
        });
        // Only a join waits until a thread has given its cache back.
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
    assert_eq!(exhaust(&pool, 4096).len(), 32);
    assert_eq!(exhaust(&pool, 8192).len(), 4);
    assert_eq!(counts.live.load(Relaxed), 2);
}

#[test]
fn regions_outlive_the_pool_for_a_block_but_not_for_an_idle_threads_cache() {
    let (pool, counts) = pool(&SMALL);
    let (to_idler, work) = mpsc::sync_channel::<Vec<Block<Region>>>(0);
    let idler = thread::spawn(move || work.into_iter().for_each(drop));
    to_idler.send(take(&pool, 4)).unwrap();
    to_idler.send(Vec::new()).unwrap();
    let mut last = pool.allocate(8).unwrap();
    drop(pool);
    last.copy_from_slice(b"still ok");
    assert_eq!(counts.live.load(Relaxed), 1);
    drop(last);
    assert_eq!(counts.live.load(Relaxed), 0);
    drop(to_idler);
    idler.join().unwrap();
}

#[rstest]
fn threads_that_trade_blocks_never_share_one_and_leave_nothing(#[values("0", "4k", "32k")] cache: &str) {
    for _ in 0..20 {
        let (pool, counts) = pool(&[("SIZES", "4k,8k"), ("REGION_SIZE", "64k"), ("THREAD_CACHE", cache)]);
        let pool = Arc::new(pool);
        let spawn_pair = |pair: usize| {
            let (pool, (sender, receiver)) = (Arc::clone(&pool), mpsc::sync_channel(50));
            let producer = thread::spawn(move || {
                for token in pair * 1000..pair * 1000 + 300 {
                    let mut block = pool.allocate(if token % 3 == 0 { 8192 } else { 8 }).unwrap();
                    block[..8].copy_from_slice(&token.to_ne_bytes());
                    drop(pool.allocate(8).unwrap());
                    sender.send((token, block)).unwrap();
                }
            });
            let check = |(token, block): (usize, Block<Region>)| assert_eq!(block[..8], token.to_ne_bytes());
            [producer, thread::spawn(move || receiver.into_iter().for_each(check))]
        };
        let threads: Vec<_> = (0..3).flat_map(spawn_pair).collect();
        // The last producer closes the pool while the consumers still free blocks.
        drop(pool);
        threads.into_iter().for_each(|thread| thread.join().unwrap());
        assert_eq!(counts.live.load(Relaxed), 0);
    }
}
