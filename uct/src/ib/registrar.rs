//! Answers a request to register: from the whole-address-space keys, from the cache, or exactly.
//!
//! It gives up optional attributes and then desired rights, but never a required right. A key with which a peer
//! can write covers only the bytes asked for, and dies with its registration.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use ucs::config::Ternary;
use ucs::mem::cache::is_amd;
use ucs::mem::{Access, Span};
use ucs::rcache::Cache;
use ucs::{Error, Result, Status};

use super::memlock::{self, Hoard};
use super::pin::{Mode, Pinned, Pinner, implied};
use super::verbs::{Device, Limits};
use super::{OnDemand, Options};
use crate::{MdCounters, RegisterFlags, RegisterRequest, Registration};

/// Nanoseconds to find a cached region, and to register and deregister one of middling size.
const LOOKUP_COST: f64 = 100.0;
const PIN_COST: f64 = 30_000.0;
/// Below this, a registration that serves once costs more than a copy: each end pins for 0.06 ns a byte and `PIN_COST`
/// before the wire starts, while copies of 0.17 ns a byte overlap with it.
const LEAST_UNCACHED: usize = 2 << 20;

pub(super) struct Registrar {
    cache: Cache<Pinner>,
    /// By whether it is writable, and whether ordering is relaxed. `None` if the device refused.
    everything: [[OnceLock<Option<Arc<Pinned>>>; 2]; 2],
    /// The flags that get it.
    relaxed_ordering: RegisterFlags,
    on_demand: OnDemand,
}

impl Registrar {
    pub fn new(device: &Arc<Device>, options: &Options) -> Result<Arc<Self>> {
        let registrar = Arc::new(Self {
            cache: Cache::new(Pinner::new(device, options), &options.rcache)?,
            everything: Default::default(),
            relaxed_ordering: match options.relaxed_ordering {
                Ternary::No => RegisterFlags::empty(),
                // AMD's processors take ordered writes from a card much more slowly than relaxed ones.
                Ternary::Try if device.limits.is_software || !is_amd() => RegisterFlags::RELAXED_ORDERING,
                _ => RegisterFlags::RELAXED_ORDERING | RegisterFlags::RELAXED_IF_CONFIGURED,
            },
            on_demand: if device.limits.on_demand { options.on_demand } else { OnDemand::No },
        });
        memlock::enlist(Arc::<Self>::downgrade(&registrar));
        Ok(registrar)
    }

    pub fn pinner(&self) -> &Pinner {
        self.cache.backend()
    }

    fn limits(&self) -> &Limits {
        &self.pinner().device.limits
    }

    fn covers_everything(&self) -> bool {
        self.on_demand == OnDemand::Yes && self.limits().implicit
    }

    pub fn caches(&self) -> bool {
        self.cache.is_enabled()
    }

    /// For [`MdAttr::registration_cost`](crate::MdAttr::registration_cost).
    pub fn cost(&self) -> f64 {
        if self.cache.is_enabled() { LOOKUP_COST } else { PIN_COST }
    }

    /// For [`MdAttr::details`](crate::MdAttr::details).
    pub fn details(&self) -> [(&'static str, String); 3] {
        let on_demand = match self.on_demand {
            _ if !self.limits().on_demand => "not on this device",
            _ if self.covers_everything() => "on request, and for all memory that needs only local rights",
            OnDemand::No => "off",
            _ => "on request",
        };
        let relaxed = match self.relaxed_ordering {
            flags if flags.is_empty() => "off",
            RegisterFlags::RELAXED_ORDERING => "on request",
            _ => "on request, and for mappings from C",
        };
        [
            ("registration cache", if self.cache.is_enabled() { "on" } else { "off" }.into()),
            ("on-demand paging", on_demand.into()),
            ("relaxed ordering", relaxed.into()),
        ]
    }

    pub fn counters(&self) -> MdCounters {
        let (cache, pinner) = (self.cache.counters(), self.cache.backend());
        MdCounters {
            registrations: pinner.registrations.load(Ordering::Relaxed),
            failures: pinner.failures.load(Ordering::Relaxed),
            hits: cache.hits,
            misses: cache.misses,
            merges: cache.merges,
            evictions: cache.evictions,
        }
    }

    /// # Safety
    /// As for [`Md::register`](crate::Md::register).
    pub unsafe fn register(&self, span: Span, request: RegisterRequest) -> Result<Registration> {
        if span.is_empty() {
            return Err(Error::new(Status::InvalidParam, "cannot register an empty range"));
        }
        let (required, all) = (implied(request.required), implied(request.required | request.desired));
        let exact = request.flags.contains(RegisterFlags::EXACT);
        let mode = Mode {
            relaxed_ordering: self.relaxed_ordering.intersects(request.flags),
            on_demand: self.on_demand != OnDemand::No
                && request.flags.contains(RegisterFlags::ON_DEMAND)
                && (self.limits().on_demand_atomics || !all.contains(Access::REMOTE_ATOMIC)),
        };
        // It looks at no pages, so it could not tell whether a right that is only desired can be had.
        if !exact
            && all == required
            && let Some(registration) = self.without_pinning(required, mode)
        {
            return Ok(registration);
        }
        // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
        let attempt = |(access, mode)| unsafe { self.attempt(span, access, mode, request.flags) };
        let last = (required, Mode::default());
        let mut tried = last;
        for step in [(all, mode), (all, Mode::default())] {
            if step != last
                && step != std::mem::replace(&mut tried, step)
                && let Ok(registration) = attempt(step)
            {
                return Ok(registration);
            }
        }
        memlock::persist(span.len(), || attempt(last))
    }

    /// The keys of the whole address space, if `access` is only local and the device has such a thing.
    fn without_pinning(&self, access: Access, mode: Mode) -> Option<Registration> {
        if access.intersects(Access::REMOTE) || !self.covers_everything() {
            return None;
        }
        let slot = &self.everything[usize::from(access.contains(Access::LOCAL_WRITE))]
            [usize::from(mode.relaxed_ordering)];
        // SAFETY: the key goes only to callers of `register`, each for the memory that it vouches for.
        let pinned =
            slot.get_or_init(|| unsafe { self.cache.backend().everything(access, mode) }.ok().map(Arc::new));
        pinned.as_ref().map(|pinned| registration(pinned, access, mode, pinned.clone()))
    }

    /// The cache narrows a merged range and evicts before it fails.
    ///
    /// # Safety
    /// As for [`Md::register`](crate::Md::register).
    #[inline]
    unsafe fn attempt(
        &self,
        span: Span,
        access: Access,
        mode: Mode,
        flags: RegisterFlags,
    ) -> Result<Registration> {
        // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
        let region = unsafe {
            if flags.contains(RegisterFlags::EXACT) {
                self.cache.get_exact(span, access, mode)
            } else if flags.contains(RegisterFlags::UNLESS_COPYING_IS_CHEAPER) && span.len() < LEAST_UNCACHED
            {
                self.cache.get_if_kept(span, access, mode)
            } else {
                self.cache.get(span, access, mode)
            }
        }?;
        Ok(registration(&region, region.access(), mode, region.clone()))
    }
}

#[inline]
pub(super) fn registration(
    keys: &Pinned,
    granted: Access,
    mode: Mode,
    owner: Arc<impl Send + Sync + 'static>,
) -> Registration {
    Registration {
        granted,
        relaxed_ordering: mode.relaxed_ordering,
        local_key: keys.local_key.clone(),
        remote_key: keys.remote_key.clone(),
        owner: Some(owner),
    }
}

impl Hoard for Registrar {
    fn make_room(&self, bytes: usize) -> bool {
        self.cache.make_room(bytes)
    }

    fn release_stale(&self) {
        self.cache.release_stale();
    }
}
