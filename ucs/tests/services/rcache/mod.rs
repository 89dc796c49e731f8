//! The registration cache, on a device that copies what a real one would pin.

mod model;
mod policy;
mod replaced;
mod surroundings;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ucs::config::Table;
use ucs::mem::{Access, Span, protection};
use ucs::rcache::{Backend, Cache, Options, Region};
use ucs::{Error, Result, Status};

const READ: Access = Access::LOCAL_READ;
const WRITE: Access = Access::LOCAL_READ.union(Access::LOCAL_WRITE);
const OFFER: Access = Access::LOCAL_READ.union(Access::REMOTE_READ);

#[derive(Default)]
struct Device {
    /// Its locked-memory limit, if it has one.
    limit: Option<usize>,
    /// Whether it refuses rights that the pages lack.
    strict: bool,
    /// Runs after the bytes are pinned.
    meanwhile: Option<Box<dyn Fn() + Send + Sync>>,
    locked: Arc<AtomicUsize>,
    refusals: AtomicUsize,
}

/// The bytes as they were when registered, which is what a device sends once their pages are replaced.
#[derive(Debug)]
struct Pinned {
    bytes: Vec<u8>,
    locked: Arc<AtomicUsize>,
}

impl Backend for Device {
    type Registration = Pinned;
    type Mode = bool;

    unsafe fn register(&self, span: Span, access: Access, _: bool) -> Result<Pinned> {
        let refuse = |status| {
            self.refusals.fetch_add(1, Relaxed);
            Err(Error::from(status))
        };
        if self.strict && !protection::allowed(span).is_ok_and(|allowed| allowed.contains(access)) {
            return refuse(Status::InvalidAddress);
        }
        if self.limit.is_some_and(|limit| self.locked.load(Relaxed) + span.len() > limit) {
            return refuse(Status::NoMemory);
        }
        self.locked.fetch_add(span.len(), Relaxed);
        // SAFETY: the tests keep readable whatever a lenient device may be asked for.
        let bytes = unsafe { span.as_slice() }.to_vec();
        self.meanwhile.iter().for_each(|action| action());
        Ok(Pinned { bytes, locked: Arc::clone(&self.locked) })
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.locked.fetch_sub(self.bytes.len(), Relaxed);
    }
}

fn cache_on(device: Device, settings: &[(&str, &str)]) -> Cache<Device> {
    let mut options = Options::default();
    options.set("RCACHE_ENABLE", "yes").unwrap();
    settings.iter().for_each(|(name, text)| options.set(name, text).unwrap());
    Cache::new(device, &options).unwrap()
}

fn cache() -> Cache<Device> {
    cache_on(Device::default(), &[])
}

fn try_get(cache: &Cache<Device>, span: Span, access: Access) -> Result<Arc<Region<Pinned>>> {
    // SAFETY: the device only reads.
    unsafe { cache.get(span, access, false) }
}

fn get(cache: &Cache<Device>, span: Span, access: Access) -> Arc<Region<Pinned>> {
    try_get(cache, span, access).unwrap()
}

/// What the device would send from `span`.
fn sent(cache: &Cache<Device>, span: Span) -> Vec<u8> {
    let region = get(cache, span, READ);
    region.bytes[span.address() - region.span().address()..][..span.len()].to_vec()
}

fn hits_and_misses(cache: &Cache<Device>) -> (u64, u64) {
    (cache.counters().hits, cache.counters().misses)
}

fn locked(cache: &Cache<Device>) -> usize {
    cache.backend().locked.load(Relaxed)
}
