//! The routers in this network namespace's main routing table. They only rank routes, so none is known without `/proc`.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::device::Net;

pub(super) struct Gateway {
    device: String,
    ip: IpAddr,
}

impl Gateway {
    pub fn serves(&self, device: &str, net: Net) -> bool {
        // That of IPv6 has a link-local address as a rule, which is in none of the subnets.
        self.device == device && (net.contains(self.ip) || (self.ip.is_ipv6() && net.ip.is_ipv6()))
    }
}

pub(super) fn all() -> Vec<Gateway> {
    let ipv4 = |hex: &str| Some(Ipv4Addr::from(u32::from_str_radix(hex, 16).ok()?.to_ne_bytes()).into());
    let ipv6 = |hex: &str| Some(Ipv6Addr::from(u128::from_str_radix(hex, 16).ok()?).into());
    [read("route", (0, 2), ipv4), read("ipv6_route", (9, 4), ipv6)].into_iter().flatten().collect()
}

/// Reads a table, given the columns of the device and of the gateway.
fn read(table: &str, columns: (usize, usize), parse: fn(&str) -> Option<IpAddr>) -> Vec<Gateway> {
    let gateway = |line: &str| {
        let field = |column| line.split_whitespace().nth(column);
        let ip = parse(field(columns.1)?).filter(|ip| !ip.is_unspecified())?;
        Some(Gateway { device: field(columns.0)?.into(), ip })
    };
    let text = fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
    text.lines().filter_map(gateway).collect()
}
