//! GPUDirect RDMA: registering CUDA memory with a card, by dma-buf or else through `nvidia_peermem`.
//!
//! Registrations are cached with their allocation, and so end when that is found to have been freed. A key for peers covers
//! only the bytes that were asked for, and one with which they can write is never cached.
#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ucs::mem::{Access, Span};
use ucs::rcache::{Backend, NEVER_CACHED};
use ucs::{Error, Result, Status};

use super::pin::{Mode, Pinner, implied};
use super::registrar::registration;
use super::verbs::Device;
use crate::cuda::Allocation;
use crate::device::DeviceMemory;
use crate::{RegisterFlags, RegisterRequest, Registration};

/// An allocation keeps no more registrations than this.
const MOST_CACHED: usize = 256;
/// Staging a shorter message costs less than a registration that serves it alone.
const LEAST_UNCACHED: usize = 1 << 20;
/// A refusal is kept for so long, since its cause may pass.
const REFUSAL_HOLDS: Duration = Duration::from_secs(1);

/// One allocation's registrations, oldest first.
#[derive(Default)]
pub(crate) struct Registrations(Mutex<VecDeque<Cached>>);

struct Cached {
    card: Weak<Device>,
    span: Span,
    access: Access,
    result: Result<Registration>,
    made: Instant,
}

impl Cached {
    fn holds(&self) -> bool {
        self.result.is_ok() || self.made.elapsed() < REFUSAL_HOLDS
    }
}

/// # Safety
/// As for [`Md::register`](crate::Md::register).
pub(super) unsafe fn register(
    pinner: &Pinner,
    (allocation, span): (&Allocation, Span),
    request: RegisterRequest,
) -> Result<Registration> {
    let (access, is_exact) =
        (implied(request.required | request.desired), request.flags.contains(RegisterFlags::EXACT));
    let can_be_cached =
        allocation.has_fixed_pages() && allocation.span().contains(span) && !access.intersects(NEVER_CACHED);
    // SAFETY: only the caller's bytes have a remote right, and it posts on no others.
    let pin = |span, access| unsafe { pin(pinner, allocation, span, access) };
    if allocation.is_host_accessible() {
        return Err(Error::new(Status::Unsupported, "managed memory moves, and so cannot be pinned"));
    } else if is_exact || (!can_be_cached && span.len() >= LEAST_UNCACHED) {
        return pin(span, access);
    } else if !can_be_cached {
        return Err(Error::new(Status::Unsupported, "staging it costs less"));
    }
    let (card, mut cache) = (Arc::downgrade(&pinner.device), allocation.registrations.0.lock());
    let local = Access::LOCAL_READ | Access::LOCAL_WRITE;
    let fits = |it: &&Cached| {
        let covers = if local.contains(access) { it.span.contains(span) } else { it.span == span };
        covers && it.card.ptr_eq(&card) && it.access.contains(access) && it.holds()
    };
    if let Some(cached) = cache.iter().rfind(fits) {
        return cached.result.clone();
    }
    let whole = local.contains(access).then(|| pin(allocation.span(), local).ok()).flatten();
    let (span, access, result) = match whole {
        Some(whole) => (allocation.span(), local, Ok(whole)),
        None => (span, access, pin(span, access)),
    };
    cache.retain(Cached::holds);
    if cache.len() == MOST_CACHED {
        cache.pop_front();
    }
    cache.push_back(Cached { card, span, access, result: result.clone(), made: Instant::now() });
    result
}

/// # Safety
/// As for [`Md::register`](crate::Md::register).
unsafe fn pin(pinner: &Pinner, allocation: &Allocation, span: Span, access: Access) -> Result<Registration> {
    // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
    let pinned = unsafe {
        let by_dma_buf =
            allocation.dma_buf(span).and_then(|(fd, offset)| pinner.dma_buf((&fd, offset), span, access));
        // Without that module the kernel finds no pages there, and refuses.
        by_dma_buf.or_else(|first| {
            pinner.register(span, access, Mode::default()).map_err(|_| {
                Error::new(
                    Status::Unsupported,
                    format!("{first}, and nvidia_peermem does not take the memory"),
                )
            })
        })
    };
    let pinned = Arc::new(pinned?);
    Ok(registration(&pinned, access, Mode::default(), pinned.clone()))
}
