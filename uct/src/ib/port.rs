//! One active port, with the GID, partition and MTU that were chosen for it.
//!
//! Every choice is read from the port's own tables. A setting that the port cannot honour is an error.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use if_addrs::IfAddr;
use ucs::{Error, Result, Status};

use super::address::{Link, PortAddress, ip_of};
use super::options::{Options, RoceVersion};
use super::resolver::{Purpose, Resolver, Route};
use super::verbs::abi::*;
use super::verbs::{Ah, Device};
use crate::Distance;

/// DSCP 26 with ECN, which is the class that RoCE switches are usually set to keep lossless.
const ROCE_V2_TRAFFIC_CLASS: u8 = 106;

/// A port that interfaces can be opened on.
pub(crate) struct Port {
    pub device: Arc<Device>,
    /// Such as `mlx5_0:1`.
    pub name: String,
    pub number: u8,
    pub address: PortAddress,
    pub gid_index: u8,
    pub pkey_index: u16,
    /// The largest datagram that can arrive, whatever MTU was chosen.
    pub link_mtu: usize,
    /// The longest put or get.
    pub max_transfer: usize,
    /// In bytes a nanosecond.
    pub bandwidth: f64,
    service_level: u8,
    traffic_class: u8,
    hop_limit: u8,
    /// That of the network interface that has the GID's address, if this process can see one.
    subnet: Option<IfAddr>,
    resolver: Resolver,
}

impl Port {
    /// Port `number` of `device`, or why it cannot be used.
    pub fn open(device: &Arc<Device>, number: u8, options: &Options) -> Result<Self> {
        let name = format!("{}:{number}", device.name);
        let unusable = |why: String| Error::new(Status::NoDevice, format!("{name} {why}"));
        let state =
            device.port(number).map_err(|cause| Error::os(format_args!("cannot query {name}"), cause))?;
        match state.state {
            IBV_PORT_ACTIVE => {}
            IBV_PORT_INIT | IBV_PORT_ARMED => return Err(unusable("is waiting for a subnet manager".into())),
            _ => return Err(unusable("is down".into())),
        }
        let subnets = subnets(&state);
        let (gid_index, gid, link) =
            choose_gid(device, number, (&state, &subnets), options).map_err(unusable)?;
        let (pkey_index, pkey) = choose_pkey(device, number, &state, options).map_err(unusable)?;
        let link_mtu = 128 << state.active_mtu.clamp(1, 5);
        let mtu = options.path_mtu.bytes().unwrap_or(link_mtu);
        if mtu > link_mtu {
            return Err(unusable(format!("has an MTU of {link_mtu}, below UCX_IB_PATH_MTU={mtu}")));
        }
        let service_level = options.service_level.unwrap_or(0);
        if service_level > 15 {
            return Err(unusable(format!("has service levels 0 to 15, and UCX_IB_SL is {service_level}")));
        }
        let global =
            link != Link::InfiniBand || options.global || u32::from(state.flags) & IBV_QPF_GRH_REQUIRED != 0;
        Ok(Self {
            device: device.clone(),
            name,
            number,
            address: PortAddress {
                gid,
                lid: state.lid.into(),
                pkey: pkey.into(),
                link: link as u8,
                mtu_log2: mtu.ilog2() as u8,
                global: global.into(),
            },
            gid_index,
            pkey_index,
            link_mtu,
            max_transfer: state.max_msg_sz.min(1 << 30) as usize,
            bandwidth: bandwidth(&state),
            service_level,
            traffic_class: options.traffic_class.unwrap_or(if link == Link::RoceV2 {
                device.traffic_class(number).unwrap_or(ROCE_V2_TRAFFIC_CLASS)
            } else {
                0
            }),
            hop_limit: options.hop_limit,
            subnet: subnets.into_iter().find(|subnet| subnet.ip() == ip_of(gid)),
            resolver: Resolver::default(),
        })
    }

    /// Whether the port is active now. It asks the device.
    pub fn is_up(&self) -> bool {
        self.device.port(self.number).is_ok_and(|state| state.state == IBV_PORT_ACTIVE)
    }

    /// How near `peer` is, or `Unreachable` with the reason.
    pub fn reach(&self, peer: &PortAddress) -> Result<Distance> {
        if let Some(obstacle) = self.address.obstacle(peer) {
            Err(Error::new(Status::Unreachable, obstacle))
        } else if (peer.gid, peer.lid) == (self.address.gid, self.address.lid) {
            Ok(Distance::Host)
        } else if peer.link() != Some(Link::RoceV2)
            || self.subnet.as_ref().is_some_and(|it| holds(it, peer.ip()))
        {
            Ok(Distance::Subnet)
        } else {
            Ok(Distance::Routed)
        }
    }

    /// The most payload in a packet between this port and `peer`.
    pub fn path_mtu(&self, peer: &PortAddress) -> usize {
        self.address.mtu().min(peer.mtu())
    }

    /// How packets get to `peer`.
    pub fn path(&self, peer: &PortAddress) -> ibv_ah_attr {
        let mut path = ibv_ah_attr {
            dlid: peer.lid.get(),
            sl: self.service_level,
            port_num: self.number,
            ..Default::default()
        };
        if self.address.global != 0 || peer.global != 0 {
            path.is_global = 1;
            path.grh = ibv_global_route {
                dgid: ibv_gid(peer.gid),
                flow_label: 0,
                sgid_index: self.present_gid_index(),
                hop_limit: self.hop_limit,
                traffic_class: self.traffic_class,
            };
        }
        path
    }

    /// The way to `peer`. It does not wait for the network.
    pub fn route(&self, peer: &PortAddress, purpose: Purpose) -> Result<Arc<Route>> {
        self.resolver.route(&self.device, (peer, self.path(peer)), purpose)
    }

    /// The way to `peer`, if one was lately found.
    pub fn known_route(&self, peer: &PortAddress) -> Option<Arc<Route>> {
        self.resolver.known(peer, &self.path(peer))
    }

    /// How many routes have been made, for all of its interfaces.
    pub fn routes_made(&self) -> u64 {
        self.resolver.made()
    }

    /// What was chosen, for people.
    pub fn describe(&self) -> String {
        let Self { name, address, gid_index, service_level, .. } = self;
        let (link, pkey, mtu) =
            (address.link().unwrap_or(Link::InfiniBand), address.pkey.get(), address.mtu());
        format!(
            "{name}, {link}, {address}, GID index {gid_index}, P_Key {pkey:#06x}, SL {service_level}, \
             MTU {mtu}, {} Gb/s",
            self.bandwidth * 8.0
        )
    }
}

/// The GID that the options name, or else the one that is likeliest to reach other hosts, of those that can be sent from.
fn choose_gid(
    device: &Arc<Device>,
    port: u8,
    (state, subnets): (&ibv_port_attr, &[IfAddr]),
    options: &Options,
) -> Result<(u8, [u8; 16], Link), String> {
    let entry = |index| {
        let entry = device.gid(port, index).filter(|_| u32::from(index) < state.gid_tbl_len)?;
        Some((index, entry.gid.0, Link::from_number(entry.gid_type)?))
    };
    if let Some(index) = options.gid_index.fixed() {
        return entry(index).ok_or_else(|| format!("has no GID at UCX_IB_GID_INDEX={index}"));
    }
    if u32::from(state.link_layer) != IBV_LINK_LAYER_ETHERNET {
        return entry(0).ok_or_else(|| "has no GID".into());
    }
    let version = match options.roce_version {
        RoceVersion::Auto => None,
        RoceVersion::V1 => Some(Link::RoceV1),
        RoceVersion::V2 => Some(Link::RoceV2),
    };
    let entries = (0..=u8::MAX).take(state.gid_tbl_len as usize).filter_map(entry);
    let mut entries = Vec::from_iter(entries.filter(|&(_, _, link)| version.is_none_or(|it| it == link)));
    entries.sort_by_key(|&(_, gid, link)| {
        let (link_local, v6) = match ip_of(gid) {
            IpAddr::V4(ip) => (ip.is_link_local(), false),
            IpAddr::V6(ip) => (ip.is_unicast_link_local(), true),
        };
        // A container may be shown the addresses of other network namespaces too.
        let is_foreign = subnets.iter().all(|subnet| subnet.ip() != ip_of(gid));
        (link != Link::RoceV2, link_local, is_foreign, v6)
    });
    let mut refusal = None;
    for (index, gid, link) in entries {
        match probe(device, port, index, gid) {
            Ok(()) => return Ok((index, gid, link)),
            Err(cause) => _ = refusal.get_or_insert((index, ip_of(gid), cause)),
        }
    }
    Err(match (refusal, version) {
        (Some((index, ip, cause)), _) => {
            format!("has no GID that can be sent from; for {ip}, at UCX_IB_GID_INDEX={index}: {cause}")
        }
        (None, Some(version)) => format!("has no {version} GID, which UCX_IB_ROCE_VERSION asks for"),
        (None, None) => "has no GID; give its network interface an IP address".into(),
    })
}

/// Asks for an address handle from a GID to itself, which needs no answer from the network.
fn probe(device: &Arc<Device>, port: u8, sgid_index: u8, gid: [u8; 16]) -> io::Result<()> {
    // A card without datagrams may have no handles either.
    if !device.has_datagrams() {
        return Ok(());
    }
    let grh =
        ibv_global_route { dgid: ibv_gid(gid), flow_label: 0, sgid_index, hop_limit: 1, traffic_class: 0 };
    Ah::new(device, ibv_ah_attr { grh, is_global: 1, port_num: port, ..Default::default() }).map(drop)
}

/// The first P_Key that fits the options, full members before limited ones.
fn choose_pkey(
    device: &Device,
    port: u8,
    state: &ibv_port_attr,
    options: &Options,
) -> Result<(u16, u16), String> {
    let wanted = options.pkey.fixed();
    let fits = |pkey: u16| wanted.is_none_or(|wanted| (wanted ^ pkey) & !PortAddress::FULL_MEMBER == 0);
    let entries = || (0..state.pkey_tbl_len).filter_map(|index| Some((index, device.pkey(port, index)?)));
    let full = entries().find(|&(_, pkey)| fits(pkey) && pkey & PortAddress::FULL_MEMBER != 0);
    full.or_else(|| entries().find(|&(_, pkey)| fits(pkey))).ok_or_else(|| match wanted {
        Some(wanted) => format!("is not a member of the partition UCX_IB_PKEY={wanted:#06x}"),
        None => "is not a member of any partition".into(),
    })
}

/// In bytes a nanosecond. Widths and speeds are each one bit, in the order of these tables.
fn bandwidth(state: &ibv_port_attr) -> f64 {
    const LANES: [f64; 5] = [1.0, 4.0, 8.0, 12.0, 2.0];
    const GIGABITS: [f64; 9] = [2.0, 4.0, 8.0, 10.0, 13.6, 25.0, 50.0, 100.0, 200.0];
    let pick = |table: &[f64], bit: u32| table.get(bit.trailing_zeros() as usize).copied();
    pick(&LANES, state.active_width.into()).unwrap_or(1.0)
        * pick(&GIGABITS, state.active_speed_ex).unwrap_or(100.0)
        / 8.0
}

/// The addresses of this network namespace, if they matter to a port in `state`.
fn subnets(state: &ibv_port_attr) -> Vec<IfAddr> {
    let interfaces = (u32::from(state.link_layer) == IBV_LINK_LAYER_ETHERNET).then(if_addrs::get_if_addrs);
    interfaces.into_iter().flatten().flatten().map(|interface| interface.addr).collect()
}

fn holds(subnet: &IfAddr, ip: IpAddr) -> bool {
    match (subnet, ip) {
        (IfAddr::V4(net), IpAddr::V4(ip)) => net.ip & net.netmask == ip & net.netmask,
        (IfAddr::V6(net), IpAddr::V6(ip)) => net.ip & net.netmask == ip & net.netmask,
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ib::verbs::{Installed, Qp};

    #[test]
    fn guest_the_kernel_takes_the_queue_pair_that_tries_a_path_and_checks_that_path() {
        let options = Options::default();
        let installed = Installed::system(options.fork_init).unwrap();
        let device = installed.open().flatten().find(|device| device.name == "rxe0").unwrap();
        let port = Port::open(&device, 1, &options).unwrap();
        Qp::try_path(&device, port.path(&port.address)).unwrap();
        let mut path = port.path(&port.address);
        path.grh.sgid_index = u8::MAX;
        let error = Qp::try_path(&device, path).unwrap_err().to_string();
        assert!(error.contains("ready to receive"), "{error}");
    }
}
