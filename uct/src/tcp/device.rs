//! A network device: its addresses, its speed, and sockets that listen on it and nowhere else.

use std::fs;
use std::net::IpAddr;

use if_addrs::IfAddr;
use ucs::config::Value;
use ucs::{Error, Result, Status};

use super::address::MAX_SOCKETS;
use super::net::Link;
use super::{Family, Options};
use crate::Costs;

/// One address of a device, and its subnet.
#[derive(Clone, Copy, Debug)]
pub(super) struct Net {
    pub ip: IpAddr,
    pub prefix_len: u8,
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

#[derive(Clone, Debug)]
pub(super) struct Device {
    pub name: String,
    /// The preferred first.
    pub nets: Vec<Net>,
}

impl Device {
    /// The devices that are up and have an address of one of `families`. Link-local IPv6 does not count.
    pub fn all(families: &[Family]) -> Result<Vec<Self>> {
        let mut addresses =
            if_addrs::get_if_addrs().map_err(|cause| Error::os("cannot list the network devices", cause))?;
        let rank = |ip| families.iter().position(|&family| family == Family::of(ip));
        addresses.retain(|address| address.is_oper_up() && rank(address.ip()).is_some());
        addresses.sort_by_key(|address| (address.index, rank(address.ip())));

        let mut devices = Vec::<Self>::new();
        for address in addresses {
            let net = match address.addr {
                IfAddr::V4(v4) => Net { ip: v4.ip.into(), prefix_len: v4.prefixlen },
                IfAddr::V6(v6) if v6.ip.is_unicast_link_local() => continue,
                IfAddr::V6(v6) => Net { ip: v6.ip.into(), prefix_len: v6.prefixlen },
            };
            match devices.iter_mut().find(|device| device.name == address.name) {
                Some(device) => device.nets.push(net),
                None => devices.push(Self { name: address.name, nets: vec![net] }),
            }
        }
        Ok(devices)
    }

    /// Listens on as many of its addresses as it can, and gives the device with just those.
    pub fn listen(&self, options: &Options) -> Result<(Vec<Link>, Self)> {
        let (mut listeners, mut nets, mut failure) = (Vec::new(), Vec::<Net>::new(), None);
        for &net in &self.nets {
            // Half of the room is each family's.
            if nets.iter().filter(|other| other.ip.is_ipv4() == net.ip.is_ipv4()).count() == MAX_SOCKETS / 2 {
                continue;
            }
            match net.listen(options) {
                Ok(listener) => {
                    listeners.push(listener);
                    nets.push(net);
                }
                // An address can be listed before it is usable, or after it has gone.
                Err(error) if error.status() == Status::InvalidAddress => failure = Some(error),
                Err(error) => return Err(error),
            }
        }
        match failure {
            Some(error) if listeners.is_empty() => Err(error),
            _ => Ok((listeners, Self { name: self.name.clone(), nets })),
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
        let base = self.name.split(':').next().unwrap_or_default();
        let stated = fs::read_to_string(format!("/sys/class/net/{base}/speed")).ok();
        stated.and_then(|text| text.trim().parse().ok()).filter(|&speed| speed > 0.0).unwrap_or(ASSUMED)
    }
}
