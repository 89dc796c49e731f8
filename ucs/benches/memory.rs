//! What a registration cache hit and a pool block cost: `cargo bench -p ucs`.
//!
//! The two sides of each row are timed turn about, and each figure is the median of its turns.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::Instant;

use ucs::Result;
use ucs::config::{Size, Ternary};
use ucs::mem::{Access, BlockOptions, BlockPool, RegionSource, Span};
use ucs::rcache::{Backend, Cache, Options};

const TURNS: usize = 21;
const CALLS: usize = 100_000;
const REGION: usize = 64;

/// Registers for nothing, so that only our own work is timed.
struct Free;

impl Backend for Free {
    type Registration = ();
    type Mode = ();

    unsafe fn register(&self, _: Span, _: Access, (): ()) -> Result<()> {
        Ok(())
    }
}

// SAFETY: the region owns the bytes, and never touches them.
unsafe impl RegionSource for Free {
    type Region = Vec<u8>;

    fn allocate(&self, len: usize) -> Result<(Span, Vec<u8>)> {
        let mut bytes = vec![0; len];
        Ok((Span::new(bytes.as_mut_ptr(), len), bytes))
    }
}

/// Nanoseconds for each of [`CALLS`] calls.
fn time(call: &mut impl FnMut(usize)) -> f64 {
    let start = Instant::now();
    (0..CALLS).for_each(call);
    start.elapsed().as_secs_f64() * 1e9 / CALLS as f64
}

fn compare(row: &str, mut first: impl FnMut(usize), mut second: impl FnMut(usize)) {
    let turns: (Vec<_>, Vec<_>) = (0..TURNS).map(|_| (time(&mut first), time(&mut second))).unzip();
    let [first, second] = [turns.0, turns.1].map(|mut times| {
        times.sort_by(f64::total_cmp);
        times[TURNS / 2]
    });
    println!("{row:<24} {first:>10.1} {second:>10.1} {:>7.2}", second / first);
}

fn heading(what: &str, first: &str, second: &str) {
    println!("\n{what:<24} {first:>10} {second:>10} {:>7}", "ratio");
}

/// A cache of `count` regions.
struct Filled {
    cache: Cache<Free>,
    memory: Vec<u8>,
    count: usize,
}

impl Filled {
    fn new(count: usize) -> Result<Self> {
        let mut options = Options::default();
        options.enable = Ternary::Yes;
        let filled = Self { cache: Cache::new(Free, &options)?, memory: vec![0; count * REGION], count };
        (0..count).for_each(|index| filled.get(index));
        Ok(filled)
    }

    fn get(&self, index: usize) {
        let span = Span::of(&self.memory[index * REGION..][..REGION]);
        // SAFETY: nothing touches the bytes.
        black_box(unsafe { self.cache.get(span, Access::LOCAL_READ, ()) }.expect("a region"));
    }

    /// Hits 100 regions in turn, spread evenly over the cache.
    fn rotating(&self) -> impl FnMut(usize) {
        let stride = self.count / 100;
        move |call| self.get(call % 100 * stride)
    }

    fn random(&self) -> impl FnMut(usize) {
        let mut state = 1_u64;
        move |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            self.get((((state >> 32) * self.count as u64) >> 32) as usize);
        }
    }
}

fn hits() -> Result<()> {
    let (small, large) = (Filled::new(100)?, Filled::new(100_000)?);
    heading("ns a hit, in a cache of", "100", "100,000");
    compare("rotating over 100", small.rotating(), large.rotating());
    compare("random", small.random(), large.random());
    for Filled { cache, count, .. } in [small, large] {
        assert_eq!(cache.counters().misses, count as u64, "every timed request is a hit");
    }
    Ok(())
}

fn blocks() -> Result<()> {
    let options = BlockOptions::default();
    let pool = BlockPool::new(Free, &options)?;
    heading("ns to allocate and free", "malloc", "pool");
    for &Size(len) in &options.sizes {
        // SAFETY: it frees what it has just allocated.
        let malloc = |_| unsafe { libc::free(black_box(libc::malloc(black_box(len)))) };
        compare(&Size(len).to_string(), malloc, |_| {
            black_box(pool.allocate(black_box(len)).expect("a block").as_ptr());
        });
    }
    Ok(())
}

fn main() -> Result<()> {
    // Blocks first: once the cache has started its thread, `malloc` takes a lock, which would flatter us.
    blocks()?;
    hits()
}
