//! Which of a host's cards a worker prefers: the fastest, then the nearest to its GPU, then the nearest to its cores.
//!
//! A worker lists its interfaces in that order, so its address tells peers too which card to try first.

use std::cmp::Reverse;

use ucs::sys::topology::{PciDevice, PciDistance, Topology};
use uct::Transport;

use super::{Iface, IfaceInfo};
use crate::mem::Context;

/// A worker's ports that are on a PCI bus, if it has several.
pub(crate) struct Cards {
    topology: Topology,
    ports: Vec<Port>,
}

struct Port {
    name: String,
    device: PciDevice,
    /// In bytes a millisecond.
    speed: u64,
}

impl Cards {
    /// Puts the interfaces of such ports in the order of preference, behind the others.
    pub(super) fn arrange(context: &Context, ifaces: &mut [(Iface, IfaceInfo)]) -> Option<Self> {
        let mut cards = Self::find(context, ifaces)?;
        let Self { topology, ports } = &mut cards;
        let gpu = gpu_in_use(context, topology);
        let merit = |port: &Port| {
            let to_gpu = gpu.as_ref().map(|gpu| topology.between(gpu, &port.device));
            (Reverse(port.speed), to_gpu, topology.distance_to(&port.device))
        };
        ports.sort_by_key(merit);
        for equals in ports.chunk_by_mut(|one, other| merit(one) == merit(other)) {
            equals.rotate_left(topology.share_of(equals.len()));
        }
        ifaces.sort_by_key(|(_, info)| cards.position(info));
        Some(cards)
    }

    fn find(context: &Context, ifaces: &[(Iface, IfaceInfo)]) -> Option<Self> {
        let infos = ifaces.iter().map(|(_, info)| info).filter(|info| is_on_card(info));
        let infos = Vec::from_iter(infos);
        let by_port = infos.chunk_by(|one, other| one.caps.device == other.caps.device);
        by_port.clone().nth(1)?;
        let topology = context.0.topology.clone().unwrap_or_else(Topology::here);
        let port = |infos: &[&IfaceInfo]| {
            let device = topology.card(&context.0.domains[usize::from(infos[0].domain)].attr().name)?;
            let speed = infos.iter().map(|info| (info.caps.costs.zcopy_bandwidth * 1e6) as u64).max()?;
            Some(Port { name: infos[0].caps.device.clone(), device, speed })
        };
        let ports = Vec::from_iter(by_port.filter_map(port));
        (ports.len() > 1).then_some(Self { topology, ports })
    }

    fn position(&self, info: &IfaceInfo) -> Option<usize> {
        self.ports.iter().position(|port| is_on_card(info) && port.name == info.caps.device)
    }

    /// How far each interface is from the GPU that is in use now, which a program may choose after it has made its worker.
    pub fn distances_to_gpu(&self, context: &Context, infos: &[IfaceInfo]) -> Vec<Option<PciDistance>> {
        let gpu = gpu_in_use(context, &self.topology);
        let distance =
            |info| Some(self.topology.between(gpu.as_ref()?, &self.ports[self.position(info)?].device));
        infos.iter().map(distance).collect()
    }
}

fn is_on_card(info: &IfaceInfo) -> bool {
    matches!(info.caps.transport, Transport::Rc | Transport::Ud)
}

fn gpu_in_use(context: &Context, topology: &Topology) -> Option<PciDevice> {
    topology.at(&context.cuda().pci_address_in_use()?)
}
