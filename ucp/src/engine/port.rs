//! An open interface, with what the engine knows about it and its lanes.
#![allow(unsafe_code)]

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::time::Instant;

use ucs::mem::Access;
use ucs::{Error, Result, Status};
use uct::{
    AnyEp, AnyIface, Caps, EpId, Iface, IfaceParams, Md, RegisterFlags, RegisterRequest, Resource, Transport,
};

use super::EndpointId;
use super::op::Op;
use crate::proto::cost::Plan;
use crate::{Context, Features};

/// One connection of an endpoint. It is packed because each endpoint has room for four.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub(crate) struct Lane {
    pub port: u8,
    /// The position of the far end's domain in the peer's context.
    pub peer_domain: u8,
    /// Whether it stays within the host.
    pub nearby: bool,
    pub ep: EpId,
}

impl Lane {
    pub fn new(ports: &[Port], port: u8, peer_domain: u8, ep: EpId) -> Self {
        Self { port, peer_domain, nearby: ports[usize::from(port)].traits.caps.transport.is_local(), ep }
    }

    /// Whether the same keys are good on both.
    pub fn shares_domains(self, other: Self) -> bool {
        (self.port, self.peer_domain) == (other.port, other.peer_domain)
    }

    #[inline(always)]
    pub fn open(self, ports: &mut [Port]) -> AnyEp<'_> {
        ports[usize::from(self.port)].iface.ep(self.ep)
    }

    #[inline(always)]
    pub fn traits(self, ports: &[Port]) -> &Traits {
        &ports[usize::from(self.port)].traits
    }
}

/// Whose each of an interface's endpoints is.
#[derive(Default)]
pub(crate) struct Owners(Vec<Option<(EndpointId, Lane)>>);

impl Owners {
    #[inline(always)]
    pub fn get(&self, ep: EpId) -> Option<(EndpointId, Lane)> {
        *self.0.get(ep.index())?
    }

    pub fn insert(&mut self, owner: EndpointId, lane: Lane) {
        if lane.ep.index() >= self.0.len() {
            self.0.resize(lane.ep.index() + 1, None);
        }
        self.0[lane.ep.index()] = Some((owner, lane));
    }

    pub fn remove(&mut self, ep: EpId) -> Option<(EndpointId, Lane)> {
        self.0.get_mut(ep.index())?.take()
    }
}

/// What never changes about a port.
pub(crate) struct Traits {
    pub resource: Resource,
    pub caps: Caps,
    pub plan: Plan,
    /// The position of `md` in the context.
    pub domain: u8,
    md: Arc<dyn Md>,
}

impl Traits {
    pub fn has(&self, features: uct::Features) -> bool {
        self.caps.features.contains(features)
    }

    pub fn needs_keys(&self) -> bool {
        self.md.attr().needs_registration
    }

    /// Readies the rest of `op`'s data for zero-copy posts with `rights`, and says whether that worked.
    /// If it did not, the data can still be copied.
    pub fn register(&self, op: &mut Op, rights: Access, flags: RegisterFlags) -> bool {
        let Some(span) = op.data.rest().filter(|span| !span.is_empty()) else { return false };
        if !self.needs_keys() {
            return true;
        }
        let pinned = op.pinned.get_or_insert_default();
        let of_region =
            pinned.memory.as_ref().and_then(|memory| memory.local.get(usize::from(self.domain))?.as_ref());
        pinned.registration = match of_region.filter(|registration| registration.granted.contains(rights)) {
            Some(registration) => Some(registration.clone()),
            // SAFETY: the memory is promised for these rights until the operation ends, which drops the registration.
            None => unsafe { self.md.register(span, RegisterRequest::new(rights, flags)) }
                .inspect_err(|error| {
                    ucs::debug!("copying {} bytes that cannot be registered: {error}", span.len())
                })
                .ok(),
        };
        pinned.registration.is_some()
    }
}

/// Why a transport is of no use.
pub(crate) type Reason = (Transport, String);

pub(crate) struct Port {
    pub iface: AnyIface,
    pub owners: Owners,
    pub traits: Traits,
}

/// Opens an interface on each of the context's resources. One that fails is left out, and its reason returned.
pub(crate) fn open_all(context: &Context) -> Result<(Vec<Port>, Vec<Reason>)> {
    let shared = &context.0;
    let mut params = IfaceParams::default();
    params.wakeup = shared.features.contains(Features::WAKEUP);
    params.peer_timeout = shared.config.peer_timeout;
    let (mut ports, mut missing) = (Vec::new(), shared.missing.clone());
    for (domain, resource) in context.resources().into_iter().take(u8::MAX.into()) {
        let md = shared.domains[domain].clone();
        match md.open_iface(&resource, &params) {
            Ok(iface) => {
                let caps = iface.caps().clone();
                let plan = Plan::new(&caps, md.attr(), &shared.config);
                ports.push(Port {
                    iface,
                    owners: Owners::default(),
                    traits: Traits { resource, caps, plan, domain: domain as u8, md },
                });
            }
            Err(error) => {
                ucs::warn!("going on without {}/{}: {error}", resource.transport, resource.device);
                missing.push((resource.transport, error.to_string()));
            }
        }
    }
    if ports.is_empty() {
        return Err(Error::new(Status::NoDevice, format!("cannot open any transport:{}", reasons(&missing))));
    }
    // Ports are polled in this order, and each instruction shows in the rate of shared memory.
    ports.sort_by_key(|port| port.traits.caps.transport != Transport::Shm);
    Ok((ports, missing))
}

/// A number that no other set of ports has, since each address holds a random secret. It does not give those away,
/// and on a simulated network it follows from the seed.
pub(crate) fn fingerprint(ports: &[Port]) -> u64 {
    let mut hasher = DefaultHasher::new();
    ports.iter().for_each(|port| hasher.write(&port.iface.address()));
    hasher.finish()
}

/// The time that the ports go by.
pub(crate) fn now(ports: &[Port]) -> Instant {
    ports.first().map_or_else(Instant::now, |port| port.iface.now())
}

/// One indented line for each transport's reason.
pub(crate) fn reasons(reasons: &[Reason]) -> String {
    reasons.iter().map(|(transport, reason)| format!("\n  {transport:9} {reason}")).collect()
}
