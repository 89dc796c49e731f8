//! One device as a memory domain, with a resource for each transport on each of its active ports.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::config::Ternary;
use ucs::mem::Span;
use ucs::{Error, Result, Status};

use super::port::Port;
use super::rc::RcIface;
use super::registrar::Registrar;
use super::ud::UdIface;
use super::verbs::{Device, Installed};
use super::{Options, gpu_direct};
use crate::any::Kind;
use crate::device::DeviceMemory;
use crate::{
    AnyIface, IfaceParams, Md, MdAttr, MdCounters, RegisterRequest, Registration, Resource, Transport,
};

const TRANSPORTS: [Transport; 2] = [Transport::Rc, Transport::Ud];

/// A domain for each of `installed` that has a wanted resource, or else why there is none.
pub(super) fn open_all(
    installed: &Installed,
    options: &Options,
    wanted: &dyn Fn(Transport, &str) -> bool,
) -> Result<Vec<Arc<dyn Md>>> {
    let (mut domains, mut obstacles) = (Vec::<Arc<dyn Md>>::new(), Vec::new());
    let mut found = false;
    for device in installed.open() {
        found = true;
        match device.and_then(|device| Domain::new(&device, options, wanted, &mut obstacles)) {
            Ok(Some(domain)) => domains.push(Arc::new(domain)),
            Ok(None) => {}
            Err(error) => obstacles.push(error.to_string()),
        }
    }
    obstacles.iter().for_each(|obstacle| ucs::debug!("{obstacle}"));
    match (found, &domains[..], &obstacles[..]) {
        (false, ..) => Err(Error::new(Status::NoDevice, "there is no InfiniBand or RoCE device")),
        (_, [], [_, ..]) => Err(Error::new(Status::NoDevice, obstacles.join("; "))),
        _ => Ok(domains),
    }
}

struct Domain {
    attr: MdAttr,
    resources: Vec<(Transport, Arc<Port>)>,
    registrar: Arc<Registrar>,
    options: Options,
}

impl Domain {
    /// `None` if it would have no resources. Why a wanted one is missing goes into `obstacles`.
    fn new(
        device: &Arc<Device>,
        options: &Options,
        wanted: &dyn Fn(Transport, &str) -> bool,
        obstacles: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let (mut resources, mut details) = (Vec::new(), Vec::new());
        for number in 1..=device.limits.ports {
            let name = format!("{}:{number}", device.name);
            let mut transports: Vec<_> =
                TRANSPORTS.into_iter().filter(|&transport| wanted(transport, &name)).collect();
            if device.limits.srq_depth == 0 && transports.contains(&Transport::Rc) {
                obstacles.push(format!("{name} has no shared receive queues, which rc_verbs needs"));
                transports.retain(|&transport| transport != Transport::Rc);
            }
            if transports.contains(&Transport::Ud) && !device.has_datagrams() {
                obstacles.push(format!("{name} has no datagram queue pairs, which ud_verbs needs"));
                transports.retain(|&transport| transport != Transport::Ud);
            }
            if transports.is_empty() {
                continue;
            }
            match Port::open(device, number, options).map(Arc::new) {
                Ok(port) => {
                    details.push(("port", port.describe()));
                    resources.extend(transports.into_iter().map(|transport| (transport, port.clone())));
                }
                Err(error) => obstacles.push(error.to_string()),
            }
        }
        if resources.is_empty() {
            return Ok(None);
        }
        let (registrar, limits) = (Registrar::new(device, options)?, &device.limits);
        details.extend([
            ("firmware", limits.firmware.clone()),
            (
                "queue pairs",
                format!("up to {}, of up to {} requests", limits.queue_pairs, limits.queue_depth),
            ),
            ("device atomics", if limits.atomics { "64-bit" } else { "none" }.into()),
        ]);
        details.extend(registrar.details());
        let attr = MdAttr {
            name: device.name.clone(),
            needs_registration: true,
            allows_attach: false,
            has_atomics: limits.atomics && resources.iter().any(|(transport, _)| *transport == Transport::Rc),
            registration_cost: registrar.cost(),
            details,
        };
        Ok(Some(Self { attr, resources, registrar, options: options.clone() }))
    }
}

impl Md for Domain {
    fn attr(&self) -> &MdAttr {
        &self.attr
    }

    fn resources(&self) -> Vec<Resource> {
        self.resources
            .iter()
            .map(|(transport, port)| Resource { transport: *transport, device: port.name.clone() })
            .collect()
    }

    fn open_iface(&self, resource: &Resource, params: &IfaceParams) -> Result<AnyIface> {
        let Resource { transport, device } = resource;
        let found = self.resources.iter().find(|(has, port)| has == transport && port.name == *device);
        Ok(AnyIface::new(match &found.map(|(transport, port)| (*transport, port.renewed(&self.options))) {
            Some((Transport::Rc, port)) => Kind::Rc(Box::new(RcIface::open(port, &self.options.rc, params)?)),
            Some((Transport::Ud, port)) => Kind::Ud(Box::new(UdIface::open(port, &self.options.ud, params)?)),
            _ => {
                return Err(Error::new(
                    Status::NoDevice,
                    format!("{} has no {transport} on {device}", self.attr.name),
                ));
            }
        }))
    }

    unsafe fn register(&self, span: Span, request: RegisterRequest) -> Result<Registration> {
        // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
        unsafe { self.registrar.register(span, request) }
    }

    unsafe fn register_device(
        &self,
        memory: &dyn DeviceMemory,
        span: Span,
        request: RegisterRequest,
    ) -> Result<Registration> {
        let allocation = memory.as_cuda().filter(|_| self.options.gpu_direct != Ternary::No);
        let allocation =
            allocation.ok_or_else(|| Error::new(Status::Unsupported, "GPUDirect RDMA is off"))?;
        // SAFETY: the caller lets `span` be read and written as the rights allow, while the registration lives.
        unsafe { gpu_direct::register(self.registrar.pinner(), (allocation, span), request) }
    }

    fn caches(&self) -> bool {
        self.registrar.caches()
    }

    fn counters(&self) -> MdCounters {
        self.registrar.counters()
    }
}
