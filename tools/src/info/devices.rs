//! `-d`: each memory domain, what its interfaces say of themselves once opened, and why any transport is missing.
//!
//! Scripts learn that a host has a transport by finding its name in this text. So the text names each by UCX's names too,
//! and names a missing one only to a person.

use std::io::IsTerminal;

use ucp::Config;
use ucs::Result;
use ucs::config::Size;
use uct::setup::{self, Discovery};
use uct::{Caps, Features, Iface, IfaceParams, Md, Resource, Transport};

use super::cli::Cli;
use super::section::Section;

/// The transports of UCX that shared memory stands for. The last is cross-memory attach.
pub const SHM_NAMES: [&str; 3] = ["sysv", "posix", "cma"];

/// The one transport to show, or none if it is one of UCX's that rucx lacks.
#[derive(Clone, Copy)]
pub struct Only(pub Option<Transport>);

pub fn list(config: &Config, cli: &Cli) -> Result<Section> {
    let Discovery { domains, missing } = setup::discover(&config.transports)?;
    let is_shown = |transport: Transport| cli.transport.is_none_or(|only| only.0 == Some(transport));
    let domains = domains.iter().filter_map(|md| {
        let resources = Vec::from_iter(md.resources().into_iter().filter(|it| is_shown(it.transport)));
        (!resources.is_empty()).then(|| domain(&**md, &resources))
    });
    let explains = cli.missing || std::io::stdout().is_terminal();
    let missing =
        missing.into_iter().filter(|(transport, _)| is_shown(*transport)).map(|(transport, why)| {
            let section = match explains {
                true => Section::default().comment("").comment(format_args!("No {transport}: {why}")),
                false => Section::default(),
            };
            section.value("transport", transport.name()).value("reason", why)
        });
    let mut section = Section::default().list("domains", domains);
    if cli.transport.is_none() {
        section = section
            .list("cuda", [super::gpus::list(&config.transports.tls)])
            .comment("")
            .comment("Connection manager: tcp");
    }
    Ok(section.list("missing", missing))
}

fn domain(md: &dyn Md, resources: &[Resource]) -> Section {
    let attr = md.attr();
    let cost = attr.needs_registration.then_some(attr.registration_cost);
    let registration =
        cost.map_or("not needed".into(), |cost| format!("needed, about {cost:.0} ns a transfer"));
    let details = attr
        .details
        .iter()
        .map(|(name, value)| Section::default().value("name", *name).fact("value", name, value.as_str()));
    Section::default()
        .comment("")
        .comment(format_args!("Memory domain: {}", attr.name))
        .comment(format_args!("    Component: {}", component(resources[0].transport)))
        .value("name", attr.name.as_str())
        .value("needs_registration", attr.needs_registration)
        .shown("registration_cost_ns", cost, "registration", registration)
        .fact("memory_types", "memory types", "host")
        .list("details", details)
        .list("interfaces", resources.iter().map(|resource| interface(md, resource)))
}

fn component(transport: Transport) -> &'static str {
    if matches!(transport, Transport::Rc | Transport::Ud) { "ib" } else { transport.name() }
}

fn interface(md: &dyn Md, resource: &Resource) -> Section {
    let kind = match resource.transport {
        Transport::Loopback => "loopback",
        Transport::Shm => "intra-node",
        _ => "network",
    };
    // With UCX's own spacing, which scripts cut at.
    let heading = |section: Section, transport: &str| {
        let lines = [("Transport", transport), ("Device", &resource.device), ("Type", kind)];
        lines.iter().fold(section.comment(""), |section, (label, text)| {
            section.comment(format_args!("{label:>14}: {text}"))
        })
    };
    let section = heading(Section::default(), resource.transport.name())
        .value("transport", resource.transport.name())
        .value("device", resource.device.as_str())
        .value("type", kind);
    let section = match md.open_iface(resource, &IfaceParams::default()) {
        Ok(iface) => {
            let len = iface.address().len();
            capabilities(section, iface.caps()).shown(
                "address_bytes",
                len,
                "address",
                format_args!("{len} bytes"),
            )
        }
        Err(error) => section.fact("error", "cannot be opened", error.to_string()),
    };
    let names = SHM_NAMES
        .iter()
        .filter(|&&name| resource.transport == Transport::Shm && (name != "cma" || md.attr().allows_attach));
    names.fold(section, |section, name| heading(section, name).comment("       Part of: shm"))
}

fn capabilities(mut section: Section, caps: &Caps) -> Section {
    let has = |feature| caps.features.contains(feature);
    let rma = |limit| if has(Features::RMA) { limit } else { 0 };
    let limits = [
        ("max_send", "copied send", caps.max_send),
        ("max_zcopy", "zero-copy send", caps.max_zcopy),
        ("max_rma", "put and get", rma(caps.max_rma)),
        ("max_unregistered", "unregistered put and get", rma(caps.max_unregistered)),
    ];
    for (key, label, limit) in limits {
        section = match limit {
            0 => section.shown(key, 0, label, "no"),
            _ if limit >= isize::MAX as usize => section.shown(key, limit, label, "any size"),
            _ => section.shown(key, limit, label, format_args!("<= {}", Size(limit))),
        };
    }
    let features = [
        ("checked_rma", "device checks keys", Features::CHECKED_RMA),
        ("atomics", "64-bit add and cswap", Features::ATOMIC),
        ("placement", "receives in place", Features::PLACEMENT),
    ];
    for (key, label, feature) in features {
        section = section.shown(key, has(feature), label, if has(feature) { "yes" } else { "no" });
    }
    let (costs, mib_s) =
        (caps.costs, |bytes_a_nanosecond: f64| bytes_a_nanosecond * 1e9 / f64::from(1 << 20));
    let mut estimates = vec![
        ("latency_ns", "latency", costs.latency, "ns"),
        ("overhead_ns", "overhead", costs.overhead, "ns"),
        ("copy_bandwidth_mib_s", "copied bandwidth", mib_s(costs.copy_bandwidth), "MiB/s"),
    ];
    if caps.max_zcopy > 0 || has(Features::RMA) {
        estimates.push(("zcopy_overhead_ns", "zero-copy overhead", costs.zcopy_overhead, "ns"));
        estimates.push((
            "zcopy_bandwidth_mib_s",
            "zero-copy bandwidth",
            mib_s(costs.zcopy_bandwidth),
            "MiB/s",
        ));
    }
    estimates.into_iter().fold(section, |section, (key, label, value, unit)| {
        section.shown(key, value, label, format_args!("{value:.0} {unit}, estimated"))
    })
}
