//! The checks of what RDMA needs. They warn only where the kernel has a device that could be used.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use ucs::config::{Size, Value};
use uct::Transport;
use uct::setup::{self, Discovery, NetDevices, Options};

use super::finding::{Finding, Level};
use crate::info::sysfs::{RDMA_DEVICES, names, read};

/// Less than this is soon used up by receive buffers and a few large messages.
const ENOUGH_LOCKED: u64 = 256 << 20;

/// Each port that the kernel has, as `UCX_NET_DEVICES` names it.
pub fn ports() -> Vec<String> {
    let ports = |card: String| {
        names(format!("{RDMA_DEVICES}/{card}/ports")).into_iter().map(move |port| format!("{card}:{port}"))
    };
    names(RDMA_DEVICES).into_iter().flat_map(ports).collect()
}

pub fn examine(options: &Options) -> Vec<Finding> {
    let ports = ports();
    let (level, aside) = match ports.is_empty() {
        true => (Level::Info, "; that matters only with an RDMA device"),
        false => (Level::Warning, ""),
    };
    let library = library(options, level);
    let has_library = library.level == Level::Ok;
    let mut findings = vec![library];
    if ports.is_empty() {
        findings.push(
            Finding::new(
                "RDMA devices",
                Level::Info,
                "this host has none, so other hosts are reached over TCP",
            )
            .remedy("none is needed, unless it has a card: then load its driver, such as mlx5_ib"),
        );
    }
    findings.extend(ports.iter().filter(|_| has_library).map(|name| port(options, name)));
    findings.extend([locked_memory(level, aside), watching(level, aside)]);
    findings
}

/// What the library makes of the ports that `devices` names: the description of the first, or why there is none.
fn open(options: &Options, devices: &str) -> Result<String, String> {
    let mut options = options.clone();
    // With `self` among them, finding no device is no error, and comes with its reason.
    options.tls = [Transport::Loopback, Transport::Rc, Transport::Ud].into_iter().collect();
    options.net_devices = NetDevices::parse(devices).ok_or("its name cannot be put in UCX_NET_DEVICES")?;
    let Discovery { domains, missing } = setup::discover(&options).map_err(|error| error.to_string())?;
    let mut details = domains.iter().flat_map(|domain| &domain.attr().details);
    details.find(|(name, _)| *name == "port").map(|(_, description)| description.clone()).ok_or_else(|| {
        missing
            .into_iter()
            .find(|(transport, _)| *transport == Transport::Rc)
            .map(|(_, why)| why)
            .unwrap_or_default()
    })
}

fn library(options: &Options, level: Level) -> Finding {
    const CHECK: &str = "libibverbs";
    match open(options, "all") {
        Err(why) if !cfg!(feature = "ib") => {
            Finding::new(CHECK, level, why).remedy("for RDMA, build rucx with its default features")
        }
        Err(why) if why.starts_with(CHECK) => Finding::new(CHECK, level, why)
            .remedy("for RDMA, install rdma-core 35 or later; on Debian, libibverbs1 and ibverbs-providers"),
        _ => Finding::new(CHECK, Level::Ok, "it loads, and has every function that is needed"),
    }
}

fn port(options: &Options, name: &str) -> Finding {
    let check = format!("port {name}");
    if !options.net_devices.allows(name) {
        return Finding::new(
            check,
            Level::Info,
            format_args!("UCX_NET_DEVICES={} leaves it out", options.net_devices),
        )
        .remedy(format_args!("to use it, allow {name} there"));
    }
    let why = match open(options, name) {
        Ok(description) => return Finding::new(check, Level::Ok, description),
        Err(why) => why,
    };
    let remedy = if why.contains("subnet manager") {
        "start a subnet manager, such as opensm, on one host or switch of the fabric".to_owned()
    } else if why.contains("is down") {
        "check its cable and switch port; for RoCE, bring its network interface up".to_owned()
    } else if why.contains("GID") {
        format!("unset UCX_IB_GID_INDEX and UCX_IB_ROCE_VERSION, or choose among its GIDs: {}", gids(name))
    } else if why.contains("UCX_") {
        "unset that variable, or give it a value that the port has".to_owned()
    } else {
        "install the card's provider (on Debian, ibverbs-providers), and allow access to /dev/infiniband"
            .to_owned()
    };
    Finding::new(check, Level::Warning, why).remedy(remedy)
}

/// The entries of a port's GID table that are in use.
fn gids(port: &str) -> String {
    let folder = format!("{RDMA_DEVICES}/{}", port.replace(':', "/ports/"));
    let entries = names(format!("{folder}/gids")).into_iter().filter_map(|index| {
        let gid: std::net::Ipv6Addr = read(format!("{folder}/gids/{index}"))?.parse().ok()?;
        let kind = read(format!("{folder}/gid_attrs/types/{index}"))?;
        Some(format!("{index} is {} ({kind})", gid.to_canonical()))
    });
    let entries = Vec::from_iter(entries);
    if entries.is_empty() {
        "it has none until its network interface has an address".into()
    } else {
        entries.join(", ")
    }
}

fn locked_memory(level: Level, aside: &str) -> Finding {
    const CHECK: &str = "locked memory";
    let is_exempt = capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current.filter(|_| !is_exempt) {
        None => Finding::new(CHECK, Level::Ok, "no limit applies"),
        Some(limit) => {
            let summary = format!("{} may be locked", Size(limit as usize));
            if limit >= ENOUGH_LOCKED {
                return Finding::new(CHECK, Level::Ok, summary);
            }
            Finding::new(CHECK, level, format_args!("only {summary}, so registering memory will fail{aside}")).remedy(
                "run `ulimit -l unlimited`; allow it with memlock in limits.conf, or LimitMEMLOCK in a systemd unit",
            )
        }
    }
}

fn watching(level: Level, aside: &str) -> Finding {
    const CHECK: &str = "userfaultfd";
    match ucs::rcache::probe() {
        Ok(()) => Finding::new(CHECK, Level::Ok, "memory can be watched, so registrations are cached"),
        Err(error) => Finding::new(
            CHECK,
            level,
            format_args!("{error}, so transfers are copied or register their memory each time, unless the client reports its unmappings as Open MPI does{aside}"),
        )
        .remedy(
            "add userfaultfd to the container's seccomp profile (docker run --security-opt seccomp=FILE), or send from memory that ucp_mem_map has allocated",
        ),
    }
}
