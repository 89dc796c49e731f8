//! Lists of the devices that may be used, such as `UCX_NET_DEVICES`.

use std::collections::BTreeSet;
use std::fmt;

use glob::Pattern;
use ucs::config::Value;

/// The value of `UCX_NET_DEVICES`. Make one with [`Value::parse`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetDevices {
    excluded: bool,
    names: Vec<String>,
}

/// Whether `name` stands for `device`. A card's name stands for each of its ports.
fn covers(name: &str, device: &str) -> bool {
    is_all(name) || fits(name, device) || device.split_once(':').is_some_and(|(card, _)| fits(name, card))
}

fn is_all(name: &str) -> bool {
    name.eq_ignore_ascii_case("all")
}

/// Whether `text` fits a glob in which `[8-11]` is a range of numbers.
fn fits(pattern: &str, text: &str) -> bool {
    let range = || {
        let (prefix, rest) = pattern.split_once('[')?;
        let (bounds, suffix) = rest.split_once(']')?;
        let (first, last) = bounds.split_once('-')?;
        Some((prefix, first.parse::<u64>().ok()?..=last.parse().ok()?, suffix))
    };
    let Some((prefix, range, suffix)) = range() else {
        return pattern == text || Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(text));
    };
    let mut cuts = (0..text.len()).flat_map(|start| (start + 1..=text.len()).map(move |end| (start, end)));
    cuts.any(|(start, end)| {
        let is_in_range =
            |digits: &str| digits.parse().is_ok_and(|n: u64| range.contains(&n) && n.to_string() == digits);
        text.get(start..end).is_some_and(is_in_range)
            && fits(prefix, &text[..start])
            && fits(suffix, &text[end..])
    })
}

/// Whether `name` can be a device's.
fn is_plain(name: &&str) -> bool {
    !name.contains(|c: char| c == '^' || c.is_whitespace())
}

impl NetDevices {
    /// Whether `device`, such as `eth0` or `mlx5_0:1`, may be used.
    pub fn allows(&self, device: &str) -> bool {
        self.names.iter().any(|name| covers(name, device)) != self.excluded
    }

    /// A sentence about the devices that it asks for and that are not among `existing`, if there are any.
    pub(super) fn complaint(&self, existing: impl FnOnce() -> BTreeSet<String>) -> Option<String> {
        let mut names: Vec<_> = self.names.iter().map(String::as_str).filter(|name| !is_all(name)).collect();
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

impl Value for NetDevices {
    fn parse(text: &str) -> Option<Self> {
        Self::nearest(text).filter(|_| super::split_list(text).1.iter().all(is_plain))
    }

    fn nearest(text: &str) -> Option<Self> {
        let (excluded, names) = super::split_list(text);
        Some(Self { excluded, names: names.into_iter().filter(is_plain).map(Into::into).collect() })
    }

    fn print(&self) -> String {
        super::join_list(self.excluded, &self.names)
    }

    fn syntax() -> String {
        "all, or a list of names, ranges and globs of devices; a ^ before the list excludes them".into()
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
    #[case("eth[0-1],mlx5_[0-3]:2", "eth0 mlx5_0:2")]
    #[case("mlx5_[0-11]", "mlx5_0:1 mlx5_0:2")]
    #[case("*_[0-1]:[2-10]", "mlx5_0:2")]
    #[case("eth?,mlx*:1", "eth0 mlx5_0:1")]
    #[case("^eth*", "mlx5_0:1 mlx5_0:2")]
    #[case("^", "eth0 eth01 mlx5_0:1 mlx5_0:2")]
    #[case("", "")]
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
