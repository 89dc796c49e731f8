//! `UCX_NET_DEVICES`: which network devices may be used. It has no say over shared memory.

use std::collections::BTreeSet;
use std::{fmt, fs};

use ucs::config::Value;

/// The value of `UCX_NET_DEVICES`. Make one with [`Value::parse`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetDevices {
    excluded: bool,
    names: Vec<String>,
}

/// Whether `name` stands for `device`. A card's name stands for each of its ports.
fn covers(name: &str, device: &str) -> bool {
    name.eq_ignore_ascii_case("all")
        || name == device
        || device.split_once(':').is_some_and(|(card, _)| card == name)
}

impl NetDevices {
    /// Whether `device`, such as `eth0` or `mlx5_0:1`, may be used.
    pub fn allows(&self, device: &str) -> bool {
        self.names.iter().any(|name| covers(name, device)) != self.excluded
    }

    /// A sentence about the devices that it asks for and that are not among `existing`, if there are any.
    pub(super) fn complaint(&self, existing: impl FnOnce() -> BTreeSet<String>) -> Option<String> {
        let mut names: Vec<_> =
            self.names.iter().map(String::as_str).filter(|name| !covers(name, "")).collect();
        if self.excluded || names.is_empty() {
            return None;
        }
        let existing = Vec::from_iter(existing());
        names.retain(|name| !existing.iter().any(|device| covers(name, device)));
        let (unknown, existing) = (names.join(", "), existing.join(", "));
        (!names.is_empty())
            .then(|| format!("UCX_NET_DEVICES names {unknown}, which this host lacks; it has {existing}"))
    }
}

/// Every network interface with an address, and every port of every RDMA card, without opening any.
pub(super) fn existing() -> BTreeSet<String> {
    let list = |path: &str| -> Vec<String> {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
    };
    let mut devices: BTreeSet<_> =
        if_addrs::get_if_addrs().into_iter().flatten().map(|found| found.name).collect();
    for card in list("/sys/class/infiniband") {
        let ports = list(&format!("/sys/class/infiniband/{card}/ports"));
        devices.extend(ports.iter().map(|port| format!("{card}:{port}")));
    }
    devices
}

impl Value for NetDevices {
    fn parse(text: &str) -> Option<Self> {
        let (excluded, names) = super::split_list(text)?;
        let plain = |name: &&str| !name.contains(|c: char| c == '^' || c.is_whitespace());
        names.iter().all(plain).then(|| Self { excluded, names: names.into_iter().map(Into::into).collect() })
    }

    fn print(&self) -> String {
        super::join_list(self.excluded, &self.names)
    }

    fn syntax() -> String {
        "all, or a list of devices such as eth0,mlx5_0:1; a ^ before the list excludes them".into()
    }
}

impl fmt::Display for NetDevices {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.print())
    }
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    const DEVICES: [&str; 4] = ["eth0", "eth01", "mlx5_0:1", "mlx5_0:2"];

    #[rstest]
    #[case("all", "eth0 eth01 mlx5_0:1 mlx5_0:2")]
    #[case("eth0, mlx5_0:2", "eth0 mlx5_0:2")]
    #[case("mlx5_0", "mlx5_0:1 mlx5_0:2")]
    #[case("^eth0,mlx5_0:1,docker0", "eth01 mlx5_0:2")]
    fn a_list_selects_devices_by_whole_name(#[case] text: &str, #[case] expected: &str) {
        let devices = NetDevices::parse(text).unwrap();
        let allowed: Vec<_> = DEVICES.into_iter().filter(|device| devices.allows(device)).collect();
        assert_eq!(allowed.join(" "), expected);
        assert_eq!(devices.complaint(|| DEVICES.map(Into::into).into()), None);
    }

    #[test]
    fn a_device_that_does_not_exist_is_named_beside_those_that_do() {
        let complaint = NetDevices::parse("eth0,eht1").unwrap().complaint(|| DEVICES.map(Into::into).into());
        assert_eq!(
            complaint.unwrap(),
            "UCX_NET_DEVICES names eht1, which this host lacks; it has eth0, eth01, mlx5_0:1, mlx5_0:2"
        );
    }
}
