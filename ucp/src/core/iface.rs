//! A worker's open interfaces, and what it knows about each.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;
use std::time::Instant;

use ucs::mem::Access;
use ucs::{Error, Result, Status};
use uct::{
    AnyEp, AnyIface, Caps, EpId, Iface as _, IfaceParams, Md, MdAttr, Rationing, RegisterFlags, Resource,
    Transport,
};

use super::cards::Cards;
use super::{EndpointId, Lane, LaneId, Protocol};
use crate::dt::Buffer;
use crate::mem::{ByAddress, Context, Features};
use crate::wire::greeting::{Greeting, Purpose};

/// A server cannot tell how many clients it will have. This is about what a card's receive queue can serve.
const UNANNOUNCED_PEERS: usize = 8192;

/// The sizes at which an interface's protocols change.
#[derive(Clone, Debug)]
pub(crate) struct Thresholds {
    /// A message shorter than this, header and all, is sent in one go.
    pub short_below: usize,
    /// Fragments are sent in place while this much data is left.
    pub zcopy_from: usize,
    pub rendezvous_from: usize,
    /// A [buffered](super::SendMode::Buffered) send of the host's memory that is shorter than this is eager all the same.
    pub buffered_below: usize,
    /// As `rendezvous_from`, for a GPU's buffer whose receiver could copy it by CUDA IPC.
    pub ipc_from: usize,
    /// A rendezvous of this size and more uses `one_sided`; a shorter one is copied.
    pub one_sided_from: usize,
    pub one_sided: Protocol,
    /// From this size the receiver of a rendezvous goes by its own measurements.
    pub measured_from: usize,
    /// Whether the user has left it to us when to move a message in place.
    pub are_estimated: bool,
}

/// What never changes about an interface.
pub(crate) struct IfaceInfo {
    pub resource: Resource,
    pub caps: Caps,
    pub thresholds: Thresholds,
    /// The position of `md` in the context.
    pub domain: u8,
    md: Arc<dyn Md>,
    regions: Arc<ByAddress>,
}

impl IfaceInfo {
    #[inline]
    pub fn has(&self, features: uct::Features) -> bool {
        self.caps.features.contains(features)
    }

    /// Whether it reaches only this host.
    #[inline]
    pub fn is_local(&self) -> bool {
        self.caps.transport.is_local()
    }

    pub fn needs_keys(&self) -> bool {
        self.md.attr().needs_registration
    }

    /// As [`Buffer::register`], in its domain.
    pub fn register(&self, data: &mut Buffer, rights: Access, flags: RegisterFlags) -> bool {
        data.register((&*self.md, self.domain), &self.regions, rights, flags)
    }

    /// The same for a message, which can be copied instead.
    pub fn register_message(&self, data: &mut Buffer, rights: Access, mut flags: RegisterFlags) -> bool {
        flags.set(RegisterFlags::UNLESS_COPYING_IS_CHEAPER, self.thresholds.are_estimated);
        self.register(data, rights, flags)
    }
}

/// Whose lane each of an interface's endpoints is.
#[derive(Default)]
pub(crate) struct Owners(Vec<Option<(EndpointId, LaneId)>>);

impl Owners {
    #[inline]
    pub fn get(&self, ep: EpId) -> Option<(EndpointId, LaneId)> {
        *self.0.get(ep.index())?
    }

    pub fn insert(&mut self, ep: EpId, owner: EndpointId, lane: LaneId) {
        self.0.resize(self.0.len().max(ep.index() + 1), None);
        self.0[ep.index()] = Some((owner, lane));
    }

    pub fn remove(&mut self, ep: EpId) -> Option<(EndpointId, LaneId)> {
        self.0.get_mut(ep.index())?.take()
    }
}

pub(crate) struct Iface {
    pub transport: AnyIface,
    pub owners: Owners,
}

impl Iface {
    /// The endpoint `ep` of the interface at a position.
    #[inline]
    pub fn ep(all: &mut [Self], (position, ep): (u8, EpId)) -> AnyEp<'_> {
        all[usize::from(position)].transport.ep(ep)
    }
}

/// Why a transport is of no use.
pub(crate) type Reason = (Transport, String);

/// One indented line for each transport's reason.
pub(crate) fn list_reasons(reasons: &[Reason]) -> String {
    reasons.iter().map(|(transport, reason)| format!("\n  {transport:9} {reason}")).collect()
}

/// Two lists in the same order, so that one can be read while a transport is borrowed.
pub(crate) struct Ifaces {
    /// Empty once the worker has shut down.
    pub open: Vec<Iface>,
    pub infos: Vec<IfaceInfo>,
    /// Why each transport with no interface has none.
    pub missing: Vec<Reason>,
    pub cards: Option<Cards>,
}

impl Ifaces {
    /// Opens an interface on each of the context's resources. One that fails is left out.
    pub fn open(context: &Context, thresholds: impl Fn(&Caps, &MdAttr) -> Thresholds) -> Result<Self> {
        let shared = &context.0;
        let mut params = IfaceParams::default();
        params.wakeup = shared.features.contains(Features::WAKEUP);
        params.stand_in = shared.config.stand_in;
        params.peer_timeout = shared.config.peer_timeout;
        let resources = context.resources();
        // With datagrams to start on, connections stay few however many peers there are.
        if resources.iter().all(|(_, resource)| resource.transport != Transport::Ud) {
            params.expected_peers = shared.expected_endpoints.max(UNANNOUNCED_PEERS);
        }
        // Two workers that connect to each other at once have two lanes for a while.
        params.rationing = Some(Rationing {
            connections: shared.config.rc_max_endpoints.saturating_mul(2),
            is_optional: |greeting| {
                Greeting::parse(greeting).is_some_and(|it| it.purpose == Purpose::Optional)
            },
        });
        let (mut opened, mut missing) = (Vec::new(), shared.missing.clone());
        for (domain, resource) in resources.into_iter().take(u8::MAX.into()) {
            let md = shared.domains[domain].clone();
            match md.open_iface(&resource, &params) {
                Ok(transport) => {
                    let caps = transport.caps().clone();
                    let thresholds = thresholds(&caps, md.attr());
                    let info = IfaceInfo {
                        resource,
                        caps,
                        thresholds,
                        domain: domain as u8,
                        md,
                        regions: shared.by_address.clone(),
                    };
                    opened.push((Iface { transport, owners: Owners::default() }, info));
                }
                Err(error) => {
                    ucs::warn!("going on without {}/{}: {error}", resource.transport, resource.device);
                    missing.push((resource.transport, error.to_string()));
                }
            }
        }
        if opened.is_empty() {
            return Err(Error::new(
                Status::NoDevice,
                format!("cannot open any transport:{}", list_reasons(&missing)),
            ));
        }
        let cards = Cards::arrange(context, &mut opened);
        // They are polled in this order, and each instruction shows in the rate of shared memory.
        opened.sort_by_key(|(_, info)| !info.has(uct::Features::SHARED_MEMORY));
        let (open, infos) = opened.into_iter().unzip();
        Ok(Self { open, infos, missing, cards })
    }

    /// The transport's end of a lane.
    pub fn ep(&mut self, lane: &Lane) -> AnyEp<'_> {
        Iface::ep(&mut self.open, (lane.iface, lane.ep))
    }

    pub fn info(&self, position: u8) -> &IfaceInfo {
        &self.infos[usize::from(position)]
    }

    /// Those that are open, each after its position.
    pub fn iter(&self) -> impl Iterator<Item = (u8, &AnyIface, &IfaceInfo)> {
        (0..)
            .zip(&self.open)
            .zip(&self.infos)
            .map(|((position, iface), info)| (position, &iface.transport, info))
    }

    /// A number that no other set of interfaces has, since each address holds a random secret. It does not give those
    /// away, and on a simulated network it follows from the seed.
    pub fn fingerprint(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.open.iter().for_each(|iface| hasher.write(&iface.transport.address()));
        hasher.finish()
    }

    /// The time that they go by.
    pub fn now(&self) -> Instant {
        self.open.first().map_or_else(Instant::now, |iface| iface.transport.now())
    }
}
