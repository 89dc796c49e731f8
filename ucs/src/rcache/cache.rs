//! Answers a request from the index, or registers and remembers.
//!
//! A lookup sees the index only after every earlier change to the address space has been applied to it.
//! No lock is held while the backend registers or deregisters.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, mem};

use parking_lot::RwLock;

use super::index::{Index, Kind, Removed};
use super::monitor::Monitor;
use super::{Backend, Counters, Options, Region, Watcher};
use crate::config::Ternary;
use crate::mem::{Access, Span};
use crate::sys::uffd::Change;
use crate::{Error, Result, Status};

/// A key with these rights must die with its operation.
pub const NEVER_CACHED: Access = Access::REMOTE_WRITE.union(Access::REMOTE_ATOMIC);

type Held<B> = Arc<Region<<B as Backend>::Registration>>;

/// A cache of one backend's registrations.
#[doc(alias = "ucs_rcache_t")]
pub struct Cache<B: Backend> {
    /// Before the backend, so that registrations are dropped first.
    state: RwLock<State<B>>,
    backend: B,
    watcher: Option<Watcher>,
    max_regions: usize,
    max_bytes: usize,
}

struct State<B: Backend> {
    index: Index<B::Registration, B::Mode>,
    /// The position in the journal up to which changes have been applied.
    applied: u64,
    counters: Counters,
}

impl<B: Backend> Cache<B> {
    /// An empty cache. Where memory cannot be watched, it registers anew for each request.
    ///
    /// # Errors
    /// If memory cannot be watched and `options` insist on caching.
    pub fn new(backend: B, options: &Options) -> Result<Self> {
        let watcher = match options.enable {
            Ternary::No => None,
            Ternary::Yes => Some(Watcher::new().map_err(|error| error.context("UCX_RCACHE_ENABLE=yes"))?),
            Ternary::Try => Watcher::new()
                .inspect_err(|error| crate::info!("registrations will not be cached: {error}"))
                .ok(),
        };
        let applied = watcher.as_ref().and_then(Watcher::monitor).map_or(0, |monitor| monitor.journal.head());
        Ok(Self {
            state: RwLock::new(State { index: Index::default(), applied, counters: Counters::default() }),
            backend,
            watcher,
            max_regions: options.max_regions.unwrap_or(usize::MAX),
            max_bytes: options.max_size.fixed().map_or(usize::MAX, |size| size.0),
        })
    }

    /// The backend.
    pub fn backend(&self) -> &B {
        &self.backend
    }

    /// Whether registrations are kept at all. A cache that a forked child inherited keeps none.
    pub fn is_enabled(&self) -> bool {
        self.monitor().is_some()
    }

    /// A region that holds `span` with at least the rights `access`, on the pages that are there now.
    ///
    /// Remote write and remote atomic rights are never cached: such a request is [`get_exact`](Self::get_exact).
    ///
    /// # Errors
    /// If `span` is empty, or the backend refuses just `span` even after eviction.
    ///
    /// # Safety
    /// While the region is used for `span`, the device may touch those bytes as `access` allows.
    #[inline]
    pub unsafe fn get(&self, span: Span, access: Access, mode: B::Mode) -> Result<Held<B>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.get_or(span, Kind { access, mode }, || self.get_exact(span, access, mode)) }
    }

    /// The same, but with no registration that could serve only once.
    ///
    /// # Errors
    /// Also `Unsupported`, if the region could not be kept.
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    #[inline]
    pub unsafe fn get_if_kept(&self, span: Span, access: Access, mode: B::Mode) -> Result<Held<B>> {
        let refusal = || Err(Error::new(Status::Unsupported, "its registration could not be cached"));
        // SAFETY: the caller's promise is passed on.
        unsafe { self.get_or(span, Kind { access, mode }, refusal) }
    }

    /// # Safety
    /// As for [`get`](Self::get).
    #[inline]
    unsafe fn get_or(
        &self,
        span: Span,
        kind: Kind<B::Mode>,
        uncached: impl Fn() -> Result<Held<B>>,
    ) -> Result<Held<B>> {
        let range = addresses(span)?;
        let monitor =
            self.monitor().filter(|monitor| !kind.access.intersects(NEVER_CACHED) && monitor.settle());
        let Some(monitor) = monitor else {
            self.state.write().counters.misses += 1;
            return uncached();
        };
        let state = self.state.read();
        if state.applied == monitor.journal.head()
            && let Some(region) = state.index.find(&range, kind)
        {
            return Ok(region);
        }
        drop(state);
        // SAFETY: the caller lets the device touch `span` as `access` allows, for as long as the region is used.
        unsafe { self.get_slowly(monitor, span, kind, &uncached) }
    }

    /// A new registration of just `span`, which ends when the region is dropped. If the backend is out of
    /// lockable memory, idle regions are evicted to make room.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    ///
    /// # Safety
    /// As for [`get`](Self::get).
    pub unsafe fn get_exact(&self, span: Span, access: Access, mode: B::Mode) -> Result<Held<B>> {
        addresses(span)?;
        let mut room = span.len();
        loop {
            // SAFETY: the caller lets the device touch `span` as `access` allows, for as long as the region is used.
            match unsafe { self.register(span, Kind { access, mode }) } {
                Err(error) if error.status() == Status::NoMemory && self.make_room(room) => {
                    room = room.saturating_mul(2);
                }
                result => return result,
            }
        }
    }

    /// Deregisters stale regions, or else about `bytes` of the least recently used idle ones, and says
    /// whether there were any.
    pub fn make_room(&self, bytes: usize) -> bool {
        self.is_enabled()
            && self.update(|state, removed| {
                if removed.is_empty() {
                    let left = state.index.bytes().saturating_sub(bytes);
                    state.index.evict(usize::MAX, left, true, removed);
                    state.counters.evictions += removed.len() as u64;
                }
                !removed.is_empty()
            })
    }

    /// Drops the regions whose memory has gone, which otherwise stay pinned until the next request.
    /// It is cheap when there are none.
    pub fn release_stale(&self) {
        if let Some(monitor) = self.monitor()
            && self.state.read().applied != monitor.journal.head()
        {
            self.update(|_, _| ());
        }
    }

    /// The totals so far, and what is cached now.
    pub fn counters(&self) -> Counters {
        let State { index, counters, .. } = &*self.state.read();
        Counters { hits: index.hits(), regions: index.len(), bytes: index.bytes(), ..*counters }
    }

    #[inline]
    fn monitor(&self) -> Option<&'static Monitor> {
        self.watcher.as_ref()?.monitor()
    }

    /// # Safety
    /// As for [`get`](Self::get).
    #[cold]
    unsafe fn get_slowly(
        &self,
        monitor: &Monitor,
        span: Span,
        kind: Kind<B::Mode>,
        uncached: &dyn Fn() -> Result<Held<B>>,
    ) -> Result<Held<B>> {
        let range = addresses(span)?;
        let (found, merged, since) = self.update(|state, _| {
            let found = state.index.find(&range, kind);
            state.counters.misses += u64::from(found.is_none());
            (found, state.index.merged(&range, kind), state.applied)
        });
        if let Some(region) = found {
            return Ok(region);
        }

        // SAFETY: the caller lets the device touch `span` with the rights in `kind`, for as long as the region is used.
        let exact = || unsafe { self.get_exact(span, kind.access, kind.mode) };
        if self.max_regions == 0 || range.len() > self.max_bytes {
            return uncached();
        }
        // Watch first, so that no change can fall between registering and watching.
        if let Some(Err(error)) = self.watcher.as_ref().map(|it| it.watch(&range)) {
            crate::debug!("the registration of {range:#x?} will not be cached: {error}");
            return uncached();
        }
        let region = if merged == range || merged.len() > self.max_bytes {
            exact()?
        } else {
            let wider = Span::new(span.as_ptr().with_addr(merged.start), merged.len());
            // SAFETY: the caller lets the device touch `span`, and the other bytes are registered like this already.
            unsafe { self.register(wider, kind) }.or_else(|_| exact())?
        };

        self.update(|state, removed| {
            // Another thread may have applied a change to these pages while they were being registered.
            let Range { start, end } = region.span.address()..region.span.end();
            let is_elsewhere = |change: Change| change.range.end <= start || end <= change.range.start;
            if (since..state.applied).all(|position| monitor.journal.read(position).is_some_and(is_elsewhere))
            {
                state.counters.merges += state.index.insert(Arc::clone(&region), kind, removed);
                let before = removed.len();
                state.index.evict(self.max_regions, self.max_bytes, false, removed);
                state.counters.evictions += (removed.len() - before) as u64;
            }
        });
        Ok(region)
    }

    /// # Safety
    /// As for [`Backend::register`].
    unsafe fn register(&self, span: Span, Kind { access, mode }: Kind<B::Mode>) -> Result<Held<B>> {
        // SAFETY: the caller has the device touch only bytes that a caller of `get` has vouched for.
        let registration = unsafe { self.backend.register(span, access, mode) }?;
        Ok(Arc::new(Region { registration, span, access, usage: Default::default() }))
    }

    /// Applies the journal and runs `change`, under the lock. Then drops the regions that either removed.
    fn update<T>(&self, change: impl FnOnce(&mut State<B>, &mut Removed<B::Registration>) -> T) -> T {
        let mut removed = Vec::new();
        let mut state = self.state.write();
        let State { applied, index, .. } = &mut *state;
        self.watcher.iter().for_each(|it| it.replay(applied, |range| index.invalidate(&range, &mut removed)));
        state.counters.invalidations += removed.len() as u64;
        let result = change(&mut state, &mut removed);
        drop(state);
        result
    }
}

#[inline]
fn addresses(span: Span) -> Result<Range<usize>> {
    match span.address().checked_add(span.len()) {
        Some(end) if !span.is_empty() => Ok(span.address()..end),
        _ => Err(Error::new(Status::InvalidParam, "cannot register a range that is empty or wraps round")),
    }
}

impl<B: Backend> Drop for Cache<B> {
    fn drop(&mut self) {
        if !self.is_enabled() {
            // A forked child shares the device with its parent, whose registrations these are.
            mem::forget(mem::take(&mut self.state.get_mut().index));
        }
    }
}

impl<B: Backend> fmt::Debug for Cache<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cache")
            .field("enabled", &self.is_enabled())
            .field("counters", &self.counters())
            .finish()
    }
}
