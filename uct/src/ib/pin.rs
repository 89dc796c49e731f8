//! One attempt to register a range with a device: rights become verbs flags, and a huge range becomes chunks.
//!
//! Nothing is dropped or retried here, and no flag is set that the rights do not need.
#![allow(unsafe_code)]

use std::num::NonZero;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, thread};

use smallvec::SmallVec;
use ucs::mem::{Access, Span};
use ucs::rcache::Backend;
use ucs::{Error, Result};

use super::Options;
use super::verbs::abi::*;
use super::verbs::{Device, Mr};
use crate::Key;

/// The attributes that a registration can do without.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mode {
    pub relaxed_ordering: bool,
    pub on_demand: bool,
}

/// `access`, and the rights that come with it in verbs.
pub(super) fn implied(access: Access) -> Access {
    let local_write = if access.intersects(Access::WRITING) { Access::LOCAL_WRITE } else { Access::empty() };
    access | Access::LOCAL_READ | local_write
}

fn flags(access: Access, mode: Mode) -> u32 {
    let table = [
        (access.intersects(Access::WRITING), IBV_ACCESS_LOCAL_WRITE),
        (access.contains(Access::REMOTE_READ), IBV_ACCESS_REMOTE_READ),
        (access.contains(Access::REMOTE_WRITE), IBV_ACCESS_REMOTE_WRITE),
        (access.contains(Access::REMOTE_ATOMIC), IBV_ACCESS_REMOTE_ATOMIC),
        (mode.relaxed_ordering, IBV_ACCESS_RELAXED_ORDERING),
        (mode.on_demand, IBV_ACCESS_ON_DEMAND),
    ];
    table.into_iter().filter(|&(wanted, _)| wanted).map(|(_, flag)| flag).sum()
}

/// A registered range.
pub(super) struct Pinned {
    pub local_key: Key,
    pub remote_key: Key,
    _chunks: SmallVec<[Mr; 1]>,
}

impl From<Mr> for Pinned {
    fn from(mr: Mr) -> Self {
        Self {
            local_key: Key::whole(mr.local_key),
            remote_key: Key::whole(mr.remote_key),
            _chunks: [mr].into(),
        }
    }
}

/// Registers ranges with one device.
pub(super) struct Pinner {
    pub device: Arc<Device>,
    chunk_threshold: usize,
    chunk_len: usize,
    pub registrations: AtomicU64,
    pub failures: AtomicU64,
}

impl Pinner {
    pub fn new(device: &Arc<Device>, options: &Options) -> Self {
        let page = rustix::param::page_size();
        let largest = usize::try_from(device.limits.region_len).unwrap_or(usize::MAX);
        Self {
            device: device.clone(),
            chunk_threshold: options.chunk_threshold.0.min(largest.saturating_add(1)),
            chunk_len: (options.chunk_len.0.min(largest) / page).max(1) * page,
            registrations: 0.into(),
            failures: 0.into(),
        }
    }

    /// Registers all addresses, present and future, to be paged on demand.
    ///
    /// # Safety
    /// The key is used only for memory that may be touched as `access` allows, which has no remote right.
    pub unsafe fn everything(&self, access: Access, mode: Mode) -> io::Result<Pinned> {
        let (all, flags) =
            (Span::new(std::ptr::null_mut(), usize::MAX), flags(access, Mode { on_demand: true, ..mode }));
        // SAFETY: the key has no remote right, and the caller uses it only for memory that may be touched as `access`
        // allows.
        self.count(unsafe { self.whole(all, flags) })
    }

    fn count(&self, result: io::Result<Pinned>) -> io::Result<Pinned> {
        // Relaxed: they are only totals.
        if result.is_ok() { &self.registrations } else { &self.failures }.fetch_add(1, Ordering::Relaxed);
        result
    }

    /// # Safety
    /// As for [`Mr::new`].
    unsafe fn whole(&self, span: Span, flags: u32) -> io::Result<Pinned> {
        // SAFETY: the caller lets the holder of a key touch `span` as `flags` allow, while the region lives.
        unsafe { Mr::new(&self.device, span, flags) }.map(Pinned::from)
    }

    /// Registers GPU memory at `span` by its dma-buf, and its offset in that.
    ///
    /// # Safety
    /// As for [`Mr::new`].
    pub unsafe fn dma_buf(&self, dma_buf: (&OwnedFd, usize), span: Span, access: Access) -> Result<Pinned> {
        // SAFETY: the caller lets the holder of a key touch `span` as `access` allows, while the region lives.
        let mr = unsafe { Mr::of_dma_buf(&self.device, dma_buf, span, flags(access, Mode::default())) };
        self.count(mr.map(Pinned::from))
            .map_err(|cause| Error::os(format_args!("{} does not take a dma-buf", self.device.name), cause))
    }

    /// Chunks meet at page boundaries, so that no aligned word lies in two.
    ///
    /// # Safety
    /// As for [`Mr::new`].
    unsafe fn in_chunks(&self, span: Span, flags: u32) -> io::Result<Pinned> {
        let page = rustix::param::page_size();
        let base = span.address() / page * page;
        let chunk_len =
            self.chunk_len.max((span.end() - base).div_ceil(Key::MAX_CHUNKS).next_multiple_of(page));
        let chunk = |start: usize| {
            let (from, to) = (start.max(span.address()), start.saturating_add(chunk_len).min(span.end()));
            span.slice(from - span.address(), to - from)
        };
        let spans: Vec<_> = (base..span.end()).step_by(chunk_len).map(chunk).collect();
        let register = |spans: &[Span]| -> Vec<_> {
            // SAFETY: each is a part of the span that the caller lets the holder of a key touch as `flags` allow.
            spans.iter().map(|&span| unsafe { Mr::new(&self.device, span, flags) }).collect()
        };
        let threads = thread::available_parallelism().map_or(1, NonZero::get);
        let mut shares = spans.chunks(spans.len().div_ceil(threads));
        let results = thread::scope(|scope| {
            let ours = shares.next().unwrap_or_default();
            let spawn = |share| (share, thread::Builder::new().spawn_scoped(scope, move || register(share)));
            let others: Vec<_> = shares.map(spawn).collect();
            let mut results = register(ours);
            for (share, thread) in others {
                results.extend(
                    thread.ok().and_then(|thread| thread.join().ok()).unwrap_or_else(|| register(share)),
                );
            }
            results
        });
        let chunks: SmallVec<[Mr; 1]> = results.into_iter().collect::<io::Result<_>>()?;
        let key = |word: fn(&Mr) -> u32| {
            let words: Vec<_> = chunks.iter().map(word).collect();
            Key::chunked(base as u64, chunk_len as u64, &words).expect("the chunks were made few enough")
        };
        Ok(Pinned { local_key: key(|mr| mr.local_key), remote_key: key(|mr| mr.remote_key), _chunks: chunks })
    }
}

impl Backend for Pinner {
    type Registration = Pinned;
    type Mode = Mode;

    unsafe fn register(&self, span: Span, access: Access, mode: Mode) -> Result<Pinned> {
        // Paging on demand pins nothing, so threads would not speed it up.
        let fits = span.len() < self.chunk_threshold
            || mode.on_demand && span.len() as u64 <= self.device.limits.region_len;
        let flags = flags(access, mode);
        // SAFETY: the caller has the device touch only bytes that a user of the cache has vouched for.
        let result = unsafe { if fits { self.whole(span, flags) } else { self.in_chunks(span, flags) } };
        self.count(result).map_err(|cause| {
            let pages = if access.intersects(Access::WRITING) { "writable" } else { "readable" };
            let faulty = cause.raw_os_error() == Some(libc::EFAULT);
            let hint = if faulty {
                format!(", since not all of them are mapped and {pages}")
            } else {
                String::new()
            };
            let (len, start, device) = (span.len(), span.address(), &self.device.name);
            let error = Error::os(
                format_args!("cannot register {len} bytes at {start:#x} with {device}{hint}"),
                cause,
            );
            ucs::debug!("{error}");
            error
        })
    }
}
