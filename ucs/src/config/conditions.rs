//! The facts about this host on which a section of `ucx.conf` can depend, in UCX's words.

use std::fs;

use glob::{MatchOptions, Pattern};

/// The names that UCX has for x86 processors, by vendor, family and model. No models means all of a family.
const X86_MODELS: [(&str, u32, &[u32], &str); 17] = [
    ("Intel", 6, &[0x1a, 0x1e, 0x1f, 0x2e], "Nehalem"),
    ("Intel", 6, &[0x25, 0x2c, 0x2f], "Westmere"),
    ("Intel", 6, &[0x2a, 0x2d], "SandyBridge"),
    ("Intel", 6, &[0x3a, 0x3e], "IvyBridge"),
    ("Intel", 6, &[0x3c, 0x3f, 0x45, 0x46], "Haswell"),
    ("Intel", 6, &[0x3d, 0x47, 0x4f, 0x56], "Broadwell"),
    ("Intel", 6, &[0x4e, 0x55, 0x5e], "Skylake"),
    ("Intel", 6, &[0x6a, 0x6c, 0x7e], "Icelake"),
    ("Intel", 6, &[0xcf], "Emerald Rapids"),
    ("AMD", 0x17, &[0x29], "Naples"),
    ("AMD", 0x17, &[0x31], "Rome"),
    ("AMD", 0x19, &[0x00, 0x01], "Milan"),
    ("AMD", 0x19, &[0x11, 0x90], "Genoa"),
    ("AMD", 0x1a, &[], "Turin"),
    ("Zhaoxin", 6, &[0x0f], "Zhangjiang"),
    ("Zhaoxin", 7, &[0x1b], "Wudaokou"),
    ("Zhaoxin", 7, &[0x3b], "Lujiazui"),
];

const UNKNOWN: &str = "unknown";

/// Whether this host's `fact`, such as `CPU model`, fits the glob `pattern`. `None` if there is no such fact.
pub(super) fn holds(fact: &str, pattern: &str) -> Option<bool> {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_else(|_| UNKNOWN.into());
    let actual = match fact.to_ascii_lowercase().as_str() {
        "cpu vendor" => processor(&read("/proc/cpuinfo")).0.into(),
        "cpu model" => processor(&read("/proc/cpuinfo")).1.into(),
        "sys vendor" => read("/sys/devices/virtual/dmi/id/sys_vendor"),
        "product name" => read("/sys/devices/virtual/dmi/id/product_name"),
        _ => return None,
    };
    let options = MatchOptions { case_sensitive: false, ..MatchOptions::new() };
    Some(Pattern::new(pattern).is_ok_and(|pattern| pattern.matches_with(actual.trim(), options)))
}

/// The vendor and model of the first processor in `/proc/cpuinfo`.
fn processor(cpuinfo: &str) -> (&'static str, &'static str) {
    let field = |name: &str| {
        let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    };
    let vendor = match (field("vendor_id"), field("CPU implementer"), field("CPU part")) {
        ("GenuineIntel", ..) => "Intel",
        ("AuthenticAMD", ..) => "AMD",
        ("CentaurHauls" | "Shanghai", ..) => "Zhaoxin",
        (_, "", _) => UNKNOWN,
        (_, "0x41", "0xd4f") => return ("Nvidia", "Grace"),
        (_, "0x4e", "0x010") => return ("Nvidia", "Vera"),
        (_, "0x46", "0x001") => return ("Fujitsu ARM", "FUJITSU-A64FX"),
        (_, "0x46", "0x003") => return ("Fujitsu ARM", "FUJITSU-MONAKA"),
        _ => return ("Generic ARM", "ARM 64-bit"),
    };
    let [family, model] = ["cpu family", "model"].map(|name| field(name).parse().unwrap_or(u32::MAX));
    let has_model = |models: &[u32]| models.is_empty() || models.contains(&model);
    let known = X86_MODELS.iter().find(|it| (it.0, it.1) == (vendor, family) && has_model(it.2));
    (vendor, known.map_or(UNKNOWN, |it| it.3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_processor_is_named_by_its_numbers() {
        let x86 = |vendor, family, model| {
            processor(&format!(
                "vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel name\t: x\nmodel\t\t: {model}"
            ))
        };
        assert_eq!(x86("AuthenticAMD", 23, 49), ("AMD", "Rome"));
        assert_eq!(x86("AuthenticAMD", 23, 1), ("AMD", UNKNOWN));
        assert_eq!(x86("AuthenticAMD", 25, 144), ("AMD", "Genoa"));
        assert_eq!(x86("AuthenticAMD", 26, 68), ("AMD", "Turin"));
        assert_eq!(x86("GenuineIntel", 6, 85), ("Intel", "Skylake"));
        assert_eq!(x86("GenuineIntel", 6, 1), ("Intel", UNKNOWN));
        assert_eq!(processor("CPU implementer\t: 0x41\nCPU part\t: 0xd4f"), ("Nvidia", "Grace"));
        assert_eq!(processor(""), (UNKNOWN, UNKNOWN));
    }
}
