//! An interface's address, and the routes from one interface to another.
//!
//! A loopback address means something only inside its own kernel and network namespace, and an address that
//! is also our own never leads to another host.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ucs::sys::host::Locality;
use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U16, U64, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::device::Device;
use crate::Distance;
use crate::seal::Seal;

/// The most addresses of one device that an interface listens on.
pub(super) const MAX_SOCKETS: usize = 64;

const SEAL: Seal = Seal {
    name: "TCP address",
    magic: *b"ta",
    version: 2,
    max_body: (size_of::<Identity>() + MAX_SOCKETS * (size_of::<Prefix>() + size_of::<Ipv6Addr>())) as u16,
};

pub(super) type Secret = [u8; 16];

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Identity {
    secret: Secret,
    boot: U128,
    net_namespace: U64,
    probe_period: U16,
}

/// What comes before a socket's IP address.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Prefix {
    flags: u8,
    port: U16,
}

const IS_IPV6: u8 = 1;
const HAS_GATEWAY: u8 = 2;

/// Where an interface listens.
#[derive(Clone, Copy)]
pub(super) struct Socket {
    pub at: SocketAddr,
    pub has_gateway: bool,
}

impl Socket {
    fn put(self, out: &mut Vec<u8>) {
        let flags = u8::from(self.at.is_ipv6()) * IS_IPV6 + u8::from(self.has_gateway) * HAS_GATEWAY;
        out.extend(Prefix { flags, port: self.at.port().into() }.as_bytes());
        match self.at.ip() {
            IpAddr::V4(ip) => out.extend(ip.octets()),
            IpAddr::V6(ip) => out.extend(ip.octets()),
        }
    }

    fn take(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (Prefix { flags, port }, bytes) = Prefix::read_from_prefix(bytes).ok()?;
        let (ip, rest) = match flags & IS_IPV6 {
            0 => bytes.split_first_chunk::<4>().map(|(&ip, rest)| (IpAddr::from(ip), rest))?,
            _ => bytes.split_first_chunk::<16>().map(|(&ip, rest)| (IpAddr::from(ip), rest))?,
        };
        Some((Self { at: (ip, port.get()).into(), has_gateway: flags & HAS_GATEWAY != 0 }, rest))
    }
}

pub(super) struct Address {
    identity: Identity,
    sockets: Vec<Socket>,
}

/// One way to try.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub distance: Distance,
    pub from: IpAddr,
    pub to: SocketAddr,
}

impl Address {
    pub fn new(secret: Secret, place: Locality, probe_period: u16, sockets: Vec<Socket>) -> Self {
        let (boot, net_namespace) = (place.boot.into(), place.net_namespace.into());
        Self {
            identity: Identity { secret, boot, net_namespace, probe_period: probe_period.into() },
            sockets,
        }
    }

    pub fn secret(&self) -> Secret {
        self.identity.secret
    }

    pub fn probe_period(&self) -> u16 {
        self.identity.probe_period.get()
    }

    pub fn pack(&self) -> Vec<u8> {
        let mut body = self.identity.as_bytes().to_vec();
        self.sockets.iter().for_each(|socket| socket.put(&mut body));
        SEAL.close(&body).expect("no more than MAX_SOCKETS sockets")
    }

    pub fn unpack(bytes: &[u8]) -> Result<Self> {
        let malformed = || SEAL.invalid("it has the wrong length");
        let (identity, mut rest) = Identity::read_from_prefix(SEAL.open(bytes)?).map_err(|_| malformed())?;
        let mut sockets = Vec::new();
        while !rest.is_empty() {
            let socket;
            (socket, rest) = Socket::take(rest).ok_or_else(malformed)?;
            sockets.push(socket);
        }
        Ok(Self { identity, sockets })
    }

    /// The ways to `peer` from this address, which is on `device`: at least one, the best first.
    pub fn routes(&self, device: &Device, peer: &Self) -> Result<Vec<Route>> {
        let same_kernel = self.identity.boot == peer.identity.boot;
        let same_stack = same_kernel && self.identity.net_namespace == peer.identity.net_namespace;
        let mut routes = Vec::new();
        let mut obstacle = "no address family in common (see UCX_TCP_AF_PRIO)";
        let mut nets = device.nets.clone();
        nets.sort_by_key(|net| (net.ip.is_ipv4() != device.nets[0].ip.is_ipv4(), !net.has_gateway));
        for (net, socket) in nets.iter().flat_map(|net| peer.sockets.iter().map(move |to| (net, to))) {
            let (from, to, ip) = (net.ip, socket.at, socket.at.ip());
            if from.is_ipv4() != ip.is_ipv4() {
                continue;
            } else if from.is_loopback() != ip.is_loopback() {
                obstacle = "loopback connects only to loopback";
            } else if same_stack {
                routes.push(Route { distance: Distance::Host, from, to });
            } else if ip.is_loopback() {
                obstacle = if same_kernel { "different network namespace" } else { "different host" };
            } else if device.nets.iter().any(|net| net.ip == ip) {
                obstacle = "the peer's IP address is also this device's own";
            } else {
                let distance = match net.has_gateway && socket.has_gateway {
                    _ if net.contains(ip) => Distance::Subnet,
                    true => Distance::Routed,
                    false => Distance::Doubtful,
                };
                routes.push(Route { distance, from, to });
            }
        }
        // The sort is stable, so the order of families breaks ties.
        routes.sort_by_key(|route| route.distance);
        let mut seen = HashSet::new();
        routes.retain(|route| seen.insert(route.to));
        if routes.is_empty() { Err(Error::new(Status::Unreachable, obstacle)) } else { Ok(routes) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tcp::device::Net;

    /// Only addresses in 172/8 lack a gateway.
    fn net(ip: &str) -> Net {
        Net { ip: ip.parse().unwrap(), prefix_len: 24, has_gateway: !ip.starts_with("172.") }
    }

    fn address(boot: u128, net_namespace: u64, ips: &[&str]) -> Address {
        let sockets = ips
            .iter()
            .map(|ip| net(ip))
            .map(|net| Socket { at: (net.ip, 7).into(), has_gateway: net.has_gateway })
            .collect();
        let address = Address::new([1; 16], Locality { boot, pid_namespace: 0, net_namespace }, 1, sockets);
        Address::unpack(&address.pack()).unwrap()
    }

    fn routes(ours: &[&str], peer: &Address) -> Result<Vec<(Distance, String)>, String> {
        let nets = ours.iter().map(|ip| net(ip)).collect();
        let routes = address(1, 1, ours).routes(&Device { name: "any".into(), nets }, peer);
        let routes = routes.map_err(|error| error.to_string())?;
        Ok(routes.iter().map(|route| (route.distance, route.to.ip().to_string())).collect())
    }

    #[test]
    fn loopback_is_reached_only_from_the_same_kernel_and_namespace() {
        let from_lo = |boot, namespace| routes(&["127.0.0.1"], &address(boot, namespace, &["127.0.0.1"]));
        assert_eq!(from_lo(1, 1), Ok(vec![(Distance::Host, "127.0.0.1".into())]));
        assert_eq!(from_lo(1, 2), Err("different network namespace".into()));
        assert_eq!(from_lo(2, 1), Err("different host".into()));
    }

    #[test]
    fn a_shared_subnet_comes_before_the_preferred_family() {
        let found = routes(&["10.0.0.1", "10.0.1.1", "fd00::1"], &address(2, 1, &["10.9.0.2", "fd00::2"]));
        assert_eq!(
            found,
            Ok(vec![(Distance::Subnet, "fd00::2".into()), (Distance::Routed, "10.9.0.2".into())])
        );
    }

    #[test]
    fn another_subnet_is_tried_from_the_address_that_has_a_gateway_and_to_one_that_has() {
        let device = Device { name: "any".into(), nets: vec![net("172.16.0.1"), net("10.0.0.1")] };
        let routes = address(1, 1, &[]).routes(&device, &address(2, 1, &["172.20.0.2", "10.9.0.2"])).unwrap();
        let found = routes.iter().map(|route| (route.distance, route.to.ip().to_string()));
        assert!(found.eq([(Distance::Routed, "10.9.0.2".into()), (Distance::Doubtful, "172.20.0.2".into())]));
        assert_eq!(routes[0].from.to_string(), "10.0.0.1");
    }

    #[test]
    fn a_bridge_with_the_same_address_on_both_hosts_is_no_route() {
        assert!(routes(&["172.17.0.1"], &address(2, 1, &["172.17.0.1"])).unwrap_err().contains("own"));
    }
}
