//! The host's network devices, by the names that `UCX_NET_DEVICES` has for them. None is opened.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::Path;

const CLASSES: &str = "/sys/class";

fn list(path: &Path) -> Vec<String> {
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

/// Each RDMA card's name, with the number of each of its ports.
fn ports(classes: &Path) -> impl Iterator<Item = (String, String)> {
    let cards = classes.join("infiniband");
    list(&cards).into_iter().flat_map(move |card| {
        list(&cards.join(&card).join("ports")).into_iter().map(move |port| (card.clone(), port))
    })
}

/// Every network interface with an address, and every port of every RDMA card.
pub(super) fn devices() -> BTreeSet<String> {
    let interfaces = if_addrs::get_if_addrs().into_iter().flatten().map(|found| found.name);
    interfaces.chain(ports(CLASSES.as_ref()).map(|(card, port)| format!("{card}:{port}"))).collect()
}

/// The network interfaces that have the address `ip`, and the RDMA ports that are on the same links.
pub fn devices_at(ip: IpAddr) -> Vec<String> {
    let ip = ip.to_canonical();
    let mut found = if_addrs::get_if_addrs().unwrap_or_default();
    found.retain(|found| found.ip() == ip || found.is_loopback() && ip.is_loopback());
    let rdma = Vec::from_iter(found.iter().flat_map(|found| ports_under(CLASSES.as_ref(), &found.name)));
    found.into_iter().map(|found| found.name).chain(rdma).collect()
}

/// The RDMA ports that carry `interface`.
fn ports_under(classes: &Path, interface: &str) -> Vec<String> {
    let interface = interface.split(':').next().unwrap_or_default();
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default().trim().to_owned();
    let net = classes.join("net").join(interface);
    let carries = |(card, port): &(String, String)| {
        // RoCE names the interface of each GID. IPoIB shares the card's device, and counts its ports from 0.
        let names = classes.join(format!("infiniband/{card}/ports/{port}/gid_attrs/ndevs"));
        list(&names).iter().any(|index| read(&names.join(index)) == interface)
            || net.join("device/infiniband").join(card).exists()
                && read(&net.join("dev_port"))
                    .parse()
                    .is_ok_and(|index: u8| (u16::from(index) + 1).to_string() == *port)
    };
    ports(classes).filter(carries).map(|(card, port)| format!("{card}:{port}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_is_traced_to_its_port_on_roce_and_on_infiniband() {
        let classes = std::env::temp_dir().join(format!("rucx-classes-{}", std::process::id()));
        let files = [
            ("infiniband/roce/ports/1/gid_attrs/ndevs/3", "eth1.7\n"),
            ("infiniband/ib/ports/1/state", ""),
            ("infiniband/ib/ports/2/state", ""),
            ("net/ib1/device/infiniband/ib/name", ""),
            ("net/ib1/dev_port", "1\n"),
        ];
        for (path, contents) in files.map(|(path, contents)| (classes.join(path), contents)) {
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        let found =
            ["eth1.7", "ib1:alias", "eth1"].map(|interface| ports_under(&classes, interface).join(" "));
        fs::remove_dir_all(classes).unwrap();
        assert_eq!(found, ["roce:1", "ib:2", ""]);
    }
}
