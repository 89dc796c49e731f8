//! Memory domains: where memory is registered and interfaces are opened.
#![allow(unsafe_code)]

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use ucs::mem::{Access, Span};
use ucs::{Error, Result, Status};

use crate::device::DeviceMemory;
use crate::{AnyIface, IfaceParams, Key, Transport};

/// A transport on a device: what an interface is opened on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Resource {
    /// The transport.
    pub transport: Transport,
    /// The device, as `UCX_NET_DEVICES` names it, or `memory`.
    pub device: String,
}

impl Resource {
    /// The error for opening it in a domain that does not have it.
    pub(crate) fn missing_from(&self, domain: &MdAttr) -> Error {
        let Self { transport, device } = self;
        Error::new(Status::NoDevice, format!("the domain {} has no {transport} on {device}", domain.name))
    }
}

/// What a domain is like. It never changes.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct MdAttr {
    /// Its name, such as `tcp` or `mlx5_0`.
    pub name: String,
    /// Whether zero-copy operations need keys.
    pub needs_registration: bool,
    /// Nanoseconds that a registration is expected to cost each operation, given the cache.
    pub registration_cost: f64,
    /// Whether peers on this host may reach the process's memory by cross-memory attach.
    pub allows_attach: bool,
    /// Whether one of its transports runs atomic operations on the device.
    pub has_atomics: bool,
    /// More about it, for people: names and values.
    pub details: Vec<(&'static str, String)>,
}

/// Totals since a domain was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MdCounters {
    /// Registrations of users' memory that the device made.
    pub registrations: u64,
    /// Attempts that the device refused, retried or not.
    pub failures: u64,
    /// Requests that the cache answered.
    pub hits: u64,
    /// Requests that it could not.
    pub misses: u64,
    /// Cached regions that were folded into a larger one.
    pub merges: u64,
    /// Cached regions that were dropped to make room.
    pub evictions: u64,
}

bitflags::bitflags! {
    /// How to register.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct RegisterFlags: u8 {
        /// Cover just these bytes, bypass the cache, and revoke the keys when the registration is dropped.
        /// Remote write and remote atomic rights imply it.
        const EXACT = 1;
        /// Writes may land out of order, if that is faster.
        const RELAXED_ORDERING = 1 << 1;
        /// Pin no pages until they are touched, if the device can.
        const ON_DEMAND = 1 << 2;
        /// As `RELAXED_ORDERING`, if the settings want that wherever it is allowed.
        const RELAXED_IF_CONFIGURED = 1 << 3;
        /// Fail with `Unsupported` if copying the bytes costs less.
        const UNLESS_COPYING_IS_CHEAPER = 1 << 4;
    }
}

/// What to register for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RegisterRequest {
    /// Rights without which the registration fails.
    pub required: Access,
    /// Further rights, which are dropped if they cannot be had.
    pub desired: Access,
    /// How to register.
    pub flags: RegisterFlags,
}

impl RegisterRequest {
    /// A request for `required` and no more.
    pub const fn new(required: Access, flags: RegisterFlags) -> Self {
        Self { required, desired: Access::empty(), flags }
    }
}

/// Memory that a domain's device may touch, for as long as this value or a clone of it lives.
#[derive(Clone)]
#[non_exhaustive]
pub struct Registration {
    /// The rights that were granted: all that were required, and perhaps more.
    pub granted: Access,
    /// Whether writes may land out of order.
    pub relaxed_ordering: bool,
    /// For this process's posts.
    pub local_key: Key,
    /// For peers.
    pub remote_key: Key,
    /// Whatever keeps the keys valid.
    pub(crate) owner: Option<Arc<dyn Any + Send + Sync>>,
}

impl fmt::Debug for Registration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pinned = self.owner.is_some();
        f.debug_struct("Registration").field("granted", &self.granted).field("pinned", &pinned).finish()
    }
}

/// A memory domain.
pub trait Md: Send + Sync {
    /// What it is like.
    fn attr(&self) -> &MdAttr;

    /// The transports and devices in it.
    fn resources(&self) -> Vec<Resource>;

    /// Opens an interface on one of its resources.
    ///
    /// # Errors
    /// If the device or the kernel refuses.
    fn open_iface(&self, resource: &Resource, params: &IfaceParams) -> Result<AnyIface>;

    /// Lets the device touch `span`, which is not empty. A domain that needs no registration grants everything.
    ///
    /// # Errors
    /// If a required right cannot be had, after every fallback. Nothing is logged above debug level,
    /// except once for the locked-memory limit.
    ///
    /// # Safety
    /// While the registration lives, the memory may be read and written as its rights allow.
    unsafe fn register(&self, span: Span, request: RegisterRequest) -> Result<Registration> {
        let _ = span;
        Ok(Registration {
            granted: request.required | request.desired,
            relaxed_ordering: false,
            local_key: Key::whole(0),
            remote_key: Key::whole(0),
            owner: None,
        })
    }

    /// As [`register`](Self::register), for a `span` of `memory`. Posts on it have to say [so](crate::Local::is_on_device).
    ///
    /// # Errors
    /// If its device cannot reach that memory, which then has to be staged.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    unsafe fn register_device(
        &self,
        memory: &dyn DeviceMemory,
        span: Span,
        request: RegisterRequest,
    ) -> Result<Registration> {
        let _ = (memory, span, request);
        Err(Status::Unsupported.into())
    }

    /// Whether it keeps registrations for reuse, and so has memory watched.
    fn caches(&self) -> bool {
        false
    }

    /// Its totals so far.
    fn counters(&self) -> MdCounters {
        MdCounters::default()
    }
}
