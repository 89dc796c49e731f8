//! The one domain that holds every selected network device. It registers no memory.

use std::sync::Arc;

use ucs::config::Value;
use ucs::{Error, Result, Status};

use super::device::Device;
use super::{Options, TcpIface};
use crate::any::Kind;
use crate::{AnyIface, IfaceParams, Md, MdAttr, Resource, Transport};

/// The most devices that are used. Each costs every worker five descriptors, and a place in its address.
const MAX_DEVICES: usize = 64;

struct TcpMd {
    attr: MdAttr,
    devices: Vec<Device>,
    options: Options,
}

pub(crate) fn domains(
    options: &Options,
    wanted: &dyn Fn(Transport, &str) -> bool,
) -> Result<Vec<Arc<dyn Md>>> {
    let mut devices = Device::all(&options.families)?;
    if devices.is_empty() {
        let message = format!(
            "no network device is up with an address of UCX_TCP_AF_PRIO={}",
            options.families.print()
        );
        return Err(Error::new(Status::NoDevice, message));
    }
    devices.retain(|device| wanted(Transport::Tcp, &device.name));
    devices.truncate(MAX_DEVICES);
    if devices.is_empty() {
        return Ok(Vec::new());
    }
    let describe = |device: &Device| {
        let nets: Vec<_> = device.nets.iter().map(|net| format!("{}/{}", net.ip, net.prefix_len)).collect();
        ("addresses", format!("{} on {}", nets.join(", "), device.name))
    };
    let attr =
        MdAttr { name: "tcp".into(), details: devices.iter().map(describe).collect(), ..MdAttr::default() };
    Ok(vec![Arc::new(TcpMd { attr, devices, options: options.clone() })])
}

impl Md for TcpMd {
    fn attr(&self) -> &MdAttr {
        &self.attr
    }

    fn resources(&self) -> Vec<Resource> {
        let resource = |device: &Device| Resource { transport: Transport::Tcp, device: device.name.clone() };
        self.devices.iter().map(resource).collect()
    }

    fn open_iface(&self, resource: &Resource, params: &IfaceParams) -> Result<AnyIface> {
        let Resource { transport, device: name } = resource;
        let device = self.devices.iter().find(|device| *transport == Transport::Tcp && device.name == *name);
        let device = device.ok_or_else(|| resource.missing_from(&self.attr))?;
        let iface = TcpIface::open(device, &self.options, params);
        let iface = iface.map_err(|error| error.context(format_args!("cannot open tcp on {name}")))?;
        Ok(AnyIface::new(Kind::Tcp(Box::new(iface))))
    }
}
