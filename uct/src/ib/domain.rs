//! One device as a memory domain, with a resource for each transport on each of its active ports.

use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::Options;
use super::port::Port;
use super::verbs::{Device, Installed};
use crate::{AnyIface, IfaceParams, Md, MdAttr, Resource, Transport};

const TRANSPORTS: [Transport; 2] = [Transport::Rc, Transport::Ud];

/// A domain for each of `installed` that has a wanted resource, or else why there is none.
pub(super) fn open_all(
    installed: &Installed,
    options: &Options,
    wanted: &dyn Fn(Transport, &str) -> bool,
) -> Result<Vec<Arc<dyn Md>>> {
    let (mut domains, mut obstacles) = (Vec::<Arc<dyn Md>>::new(), Vec::new());
    // A device's ports are known only once it is open, so this asks about more than any device has.
    let any_port =
        |name: &str| (1..=8).any(|port| TRANSPORTS.iter().any(|&t| wanted(t, &format!("{name}:{port}"))));
    for device in installed.open(any_port) {
        match device.and_then(|device| Domain::new(&device, options, wanted, &mut obstacles)) {
            Ok(Some(domain)) => domains.push(Arc::new(domain)),
            Ok(None) => {}
            Err(error) => obstacles.push(error.to_string()),
        }
    }
    obstacles.iter().for_each(|obstacle| tracing::debug!("{obstacle}"));
    match (&domains[..], &obstacles[..]) {
        ([], []) if installed.is_empty() => {
            Err(Error::new(Status::NoDevice, "there is no InfiniBand or RoCE device"))
        }
        ([], [_, ..]) => Err(Error::new(Status::NoDevice, obstacles.join("; "))),
        _ => Ok(domains),
    }
}

struct Domain {
    attr: MdAttr,
    resources: Vec<(Transport, Arc<Port>)>,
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
        let attr =
            MdAttr { name: device.name.clone(), needs_registration: true, registration_cost: 0.0, details };
        Ok(Some(Self { attr, resources, options: options.clone() }))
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
        let _ = (params, &self.options);
        Err(Error::new(Status::NoDevice, format!("{} has no {transport} on {device}", self.attr.name)))
    }
}
