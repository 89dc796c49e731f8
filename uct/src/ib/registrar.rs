//! Answers a request to register: from the whole-address-space keys, from the cache, or exactly.
//!
//! It gives up optional attributes and then desired rights, but never a required right. A key with which a peer
//! can write covers only the bytes asked for, and dies with its registration.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use ucs::config::Ternary;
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

pub(super) struct Registrar {
    cache: Cache<Pinner>,
    /// By whether it is writable, and whether ordering is relaxed. `None` if the device refused.
    everything: [[OnceLock<Option<Arc<Pinned>>>; 2]; 2],
    relaxed_ordering: bool,
    on_demand: OnDemand,
}

impl Registrar {
    pub fn new(device: &Arc<Device>, options: &Options) -> Result<Arc<Self>> {
        let registrar = Arc::new(Self {
            cache: Cache::new(Pinner::new(device, options), &options.rcache)?,
            everything: Default::default(),
            relaxed_ordering: options.relaxed_ordering != Ternary::No,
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
        self.on_demand == OnDemand::Auto && self.limits().implicit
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
        [
            ("registration cache", if self.cache.is_enabled() { "on" } else { "off" }.into()),
            ("on-demand paging", on_demand.into()),
            ("relaxed ordering", if self.relaxed_ordering { "on request" } else { "off" }.into()),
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
            relaxed_ordering: self.relaxed_ordering
                && request.flags.contains(RegisterFlags::RELAXED_ORDERING),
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
        let attempt = |(access, mode)| unsafe { self.attempt(span, access, mode, exact) };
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
    unsafe fn attempt(&self, span: Span, access: Access, mode: Mode, exact: bool) -> Result<Registration> {
        // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
        let region = unsafe {
            if exact { self.cache.get_exact(span, access, mode) } else { self.cache.get(span, access, mode) }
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
