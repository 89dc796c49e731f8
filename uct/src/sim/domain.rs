//! A simulated memory domain, and the faults that strike one.
#![allow(unsafe_code)]

use std::fmt;
use std::sync::Arc;

use ucs::mem::{Access, Span};
use ucs::{Error, Result, Status};

use super::keys::Keys;
use super::world::Device;
use super::{Faults, Network, Profile, SimIface};
use crate::any::Kind;
use crate::{
    AnyIface, Features, IfaceParams, Key, Md, MdAttr, MdCounters, RegisterFlags, RegisterRequest,
    Registration, Resource, Transport,
};

/// One simulated device of one simulated process.
pub struct Domain {
    network: Network,
    id: usize,
    attr: MdAttr,
    resources: Vec<Resource>,
}

impl Domain {
    pub(super) fn new(network: Network, profile: Profile) -> Self {
        let checks = profile.caps.features.intersects(Features::ATOMIC | Features::CHECKED_RMA);
        assert!(profile.needs_registration || !checks, "atomics and checked RMA need registration");
        let attr = MdAttr {
            name: profile.caps.device.clone(),
            needs_registration: profile.needs_registration,
            allows_attach: false,
            has_atomics: profile.caps.features.contains(Features::ATOMIC),
            registration_cost: if profile.needs_registration { 500.0 } else { 0.0 },
            details: Vec::new(),
        };
        let names = [Some(attr.name.clone()), profile.second.as_ref().map(|_| format!("{}/2", attr.name))];
        let resources = names
            .into_iter()
            .flatten()
            .map(|device| Resource { transport: Transport::Sim, device })
            .collect();
        let mut world = network.0.lock();
        let id = world.devices.len();
        let faults = world.faults;
        world.devices.push(Device::new(profile, faults));
        drop(world);
        Self { network, id, attr, resources }
    }

    pub(super) fn id(&self) -> usize {
        self.id
    }

    /// Kills its open interfaces, as if their process had died: their endpoints end, nobody reaches them again, and
    /// what is still on a wire may be lost. Interfaces opened later are alive.
    pub fn kill(&self) {
        self.network.0.lock().kill_device(self.id);
    }

    /// Stops or resumes its process. A stopped one's interfaces have no events, while its device goes on. Where the
    /// profile has [`probes`](Profile::probes), its peers find it silent after their timeout.
    pub fn stop(&self, stopped: bool) {
        self.network.0.lock().stop_device(self.id, stopped);
    }

    /// From now on, faults strike its posts and registrations at these rates.
    pub fn set_faults(&self, faults: Faults) {
        self.network.0.lock().devices[self.id].faults = faults;
    }

    /// Whether every registration fails from now on.
    pub fn fail_registrations(&self, fail: bool) {
        self.network.0.lock().devices[self.id].fails_registrations = fail;
    }

    /// Whether its puts and gets fail with `Unsupported` from now on.
    pub fn refuse_rma(&self, refuse: bool) {
        self.network.0.lock().devices[self.id].refuses_rma = refuse;
    }

    /// How many connections its first interfaces have. Those of a [card](Profile::card) stand for queue pairs.
    pub fn connections(&self) -> usize {
        let world = self.network.0.lock();
        let nodes = world.nodes.iter().filter(|(_, node)| node.device == self.id && !node.is_second);
        nodes.map(|(_, node)| node.eps.len()).sum()
    }

    /// How many bytes are registered now.
    pub fn registered_bytes(&self) -> usize {
        self.network.0.lock().devices[self.id].keys.bytes()
    }
}

/// Revokes its keys when it is dropped.
struct Pin {
    network: Network,
    device: usize,
    words: Vec<u32>,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let keys = &mut self.network.0.lock().devices[self.device].keys;
        self.words.iter().for_each(|&word| keys.revoke(word));
    }
}

/// The rights that the pages of `span` can bear, found as a card's driver does: by faulting them in.
fn possible_rights(span: Span) -> Access {
    let populates = |span: Span, advice| {
        let start = span.address() & !(rustix::param::page_size() - 1);
        // SAFETY: this advice changes no byte, and fails where nothing is mapped.
        unsafe { libc::madvise(start as *mut _, span.end() - start, advice) == 0 }
    };
    let kernel_can_tell = || populates(Span::of(b"readable"), libc::MADV_POPULATE_READ);
    if populates(span, libc::MADV_POPULATE_WRITE) || !kernel_can_tell() {
        Access::all()
    } else if populates(span, libc::MADV_POPULATE_READ) {
        Access::all() - Access::WRITING
    } else {
        Access::empty()
    }
}

impl Md for Domain {
    fn attr(&self) -> &MdAttr {
        &self.attr
    }

    fn resources(&self) -> Vec<Resource> {
        self.resources.clone()
    }

    fn open_iface(&self, resource: &Resource, params: &IfaceParams) -> Result<AnyIface> {
        if !self.resources().contains(resource) {
            let message = format!("{} has no {} on {}", self.attr.name, resource.transport, resource.device);
            return Err(Error::new(Status::NoDevice, message));
        }
        Ok(AnyIface::new(Kind::Sim(Box::new(SimIface::open(
            self.network.clone(),
            (self.id, *resource != self.resources[0]),
            params,
        )?))))
    }

    unsafe fn register(&self, span: Span, request: RegisterRequest) -> Result<Registration> {
        let mut registration = Registration {
            granted: request.required | request.desired,
            relaxed_ordering: self.attr.needs_registration
                && request.flags.contains(RegisterFlags::RELAXED_ORDERING),
            local_key: Key::whole(0),
            remote_key: Key::whole(0),
            owner: None,
        };
        if !self.attr.needs_registration {
            return Ok(registration);
        }
        registration.granted &= possible_rights(span);

        let mut world = self.network.0.lock();
        let rate = world.devices[self.id].faults.registration;
        let struck = world.chance(rate);
        let device = &mut world.devices[self.id];
        let over_limit = device.keys.bytes().saturating_add(span.len()) > device.profile.registration_limit;
        let refusal = if struck || device.fails_registrations || over_limit {
            Some((Status::NoMemory, "the simulated device refuses"))
        } else if span.is_empty() || !registration.granted.contains(request.required) {
            Some((Status::InvalidAddress, "the pages are not mapped, or lack the right"))
        } else {
            None
        };
        if let Some((status, why)) = refusal {
            device.counters.failures += 1;
            let message = format!("cannot register {} bytes with {}: {why}", span.len(), self.attr.name);
            return Err(Error::new(status, message));
        }
        device.counters.registrations += 1;

        let chunk_len = device.profile.key_chunk.max(span.len().div_ceil(Key::MAX_CHUNKS));
        let chunks =
            (0..span.len()).step_by(chunk_len).map(|at| span.slice(at, chunk_len.min(span.len() - at)));
        let words: Vec<_> = chunks
            .map(|chunk| device.keys.insert(chunk, registration.granted, registration.relaxed_ordering))
            .collect();
        let key = |words: &[u32]| match words {
            [word] => Key::whole(*word),
            _ => Key::chunked(span.address() as u64, chunk_len as u64, words).expect("few enough chunks"),
        };
        registration.local_key = key(&words);
        registration.remote_key = key(&Vec::from_iter(words.iter().copied().map(Keys::remote)));
        registration.owner = Some(Arc::new(Pin { network: self.network.clone(), device: self.id, words }));
        Ok(registration)
    }

    fn counters(&self) -> MdCounters {
        self.network.0.lock().devices[self.id].counters
    }
}

impl fmt::Debug for Domain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Domain").field("device", &self.attr.name).field("id", &self.id).finish()
    }
}
