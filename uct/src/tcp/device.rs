//! A network device: its addresses, its speed, and sockets that listen on it and nowhere else.

use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use if_addrs::IfAddr;
use ucs::config::Value;
use ucs::{Error, Result, Status};

use super::address::{MAX_SOCKETS, Socket};
use super::gateways;
use super::net::Link;
use super::{Family, Options};
use crate::Costs;

/// One address of a device, and its subnet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Net {
    pub ip: IpAddr,
    pub prefix_len: u8,
    /// Whether the main routing table has a way from it to other subnets.
    pub has_gateway: bool,
}

impl Net {
    pub fn contains(self, ip: IpAddr) -> bool {
        let shared_bits = match (self.ip, ip) {
            (IpAddr::V4(ours), IpAddr::V4(other)) => (ours.to_bits() ^ other.to_bits()).leading_zeros(),
            (IpAddr::V6(ours), IpAddr::V6(other)) => (ours.to_bits() ^ other.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared_bits >= self.prefix_len.into()
    }

    fn listen(self, options: &Options) -> Result<Link> {
        for port in options.ports.0.clone() {
            match Link::listen((self.ip, port).into(), options.tuning()) {
                Err(error) if error.status() == Status::Busy && port != 0 => {}
                result => return result,
            }
        }
        let message =
            format!("no port of UCX_TCP_PORT_RANGE={} is free on {}", options.ports.print(), self.ip);
        Err(Error::new(Status::Busy, message))
    }
}

/// What a device is, the likeliest to lead to a peer first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Loopback,
    Routed,
    Physical,
    Virtual,
    Bridge,
}

/// The device that an alias such as `eth0:1` stands for.
fn unaliased(name: &str) -> &str {
    name.split(':').next().unwrap_or_default()
}

pub(super) struct Listening {
    pub listeners: Vec<Link>,
    pub sockets: Vec<Socket>,
    /// With only the addresses that are usable.
    pub device: Device,
}

#[derive(Clone, Debug)]
pub(super) struct Device {
    pub name: String,
    /// The preferred first.
    pub nets: Vec<Net>,
}

impl Device {
    /// The devices that are up and have an address of one of `families`. Link-local IPv6 does not count.
    /// The most useful come first.
    pub fn all(families: &[Family]) -> Result<Vec<Self>> {
        let mut addresses =
            if_addrs::get_if_addrs().map_err(|cause| Error::os("cannot list the network devices", cause))?;
        let rank = |ip| families.iter().position(|&family| family == Family::of(ip));
        addresses.retain(|address| address.is_oper_up() && rank(address.ip()).is_some());
        addresses.sort_by_key(|address| (address.index, rank(address.ip())));

        let (mut devices, gateways) = (Vec::<Self>::new(), gateways::all());
        for address in addresses {
            let (ip, prefix_len) = match address.addr {
                IfAddr::V4(v4) => (v4.ip.into(), v4.prefixlen),
                IfAddr::V6(v6) if v6.ip.is_unicast_link_local() => continue,
                IfAddr::V6(v6) => (v6.ip.into(), v6.prefixlen),
            };
            let mut net = Net { ip, prefix_len, has_gateway: false };
            net.has_gateway = gateways.iter().any(|gateway| gateway.serves(unaliased(&address.name), net));
            match devices.iter_mut().find(|device| device.name == address.name) {
                Some(device) => device.nets.push(net),
                None => devices.push(Self { name: address.name, nets: vec![net] }),
            }
        }
        devices.sort_by_cached_key(Self::kind);
        Ok(devices)
    }

    fn kind(&self) -> Kind {
        if self.nets.iter().any(|net| net.ip.is_loopback()) {
            Kind::Loopback
        } else if self.nets.iter().any(|net| net.has_gateway) {
            Kind::Routed
        } else if self.sysfs("device").exists() {
            Kind::Physical
        } else if self.sysfs("bridge").exists() {
            Kind::Bridge
        } else {
            Kind::Virtual
        }
    }

    fn sysfs(&self, attribute: &str) -> PathBuf {
        ["/sys/class/net", unaliased(&self.name), attribute].iter().collect()
    }

    /// Listens on as many of its addresses as it can.
    pub fn listen(&self, options: &Options) -> Result<Listening> {
        let (mut listeners, mut sockets, mut failure) = (Vec::new(), Vec::<Socket>::new(), None);
        let mut nets = Vec::new();
        for &net in &self.nets {
            // Half of the room is each family's. The rest can still connect.
            if sockets.iter().filter(|other| other.at.is_ipv4() == net.ip.is_ipv4()).count() < MAX_SOCKETS / 2
            {
                match net.listen(options) {
                    Ok(listener) => {
                        sockets.push(Socket { at: listener.address, has_gateway: net.has_gateway });
                        listeners.push(listener);
                    }
                    // An address can be listed before it is usable, or after it has gone.
                    Err(error) if error.status() == Status::InvalidAddress => {
                        failure = Some(error);
                        continue;
                    }
                    Err(error) => return Err(error),
                }
            }
            nets.push(net);
        }
        match failure {
            Some(error) if listeners.is_empty() => Err(error),
            _ => Ok(Listening { listeners, sockets, device: Self { name: self.name.clone(), nets } }),
        }
    }

    /// Estimates: the kernel's work for each call and each byte, and on a real link its speed.
    pub fn costs(&self) -> Costs {
        /// What is left of a link for payload, after the headers of each packet.
        const EFFICIENCY: f64 = 0.94;
        const KERNEL: Costs = Costs {
            latency: 4000.0,
            overhead: 2000.0,
            copy_bandwidth: 3.0,
            zcopy_overhead: 2500.0,
            zcopy_bandwidth: 5.0,
        };
        if self.nets.iter().any(|net| net.ip.is_loopback()) {
            return KERNEL;
        }
        let link = self.megabits() * EFFICIENCY / 8000.0;
        // Near the slower of the two, yet a faster link always costs less.
        let through = |kernel: f64| 1.0 / (1.0 / link).hypot(1.0 / kernel);
        Costs {
            latency: 15_000.0,
            copy_bandwidth: through(KERNEL.copy_bandwidth),
            zcopy_bandwidth: through(KERNEL.zcopy_bandwidth),
            ..KERNEL
        }
    }

    fn megabits(&self) -> f64 {
        /// For a device that states no speed, as most virtual ones do.
        const ASSUMED: f64 = 1000.0;
        let stated = fs::read_to_string(self.sysfs("speed")).ok();
        stated.and_then(|text| text.trim().parse().ok()).filter(|&speed| speed > 0.0).unwrap_or(ASSUMED)
    }
}
