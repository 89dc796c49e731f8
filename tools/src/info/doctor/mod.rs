//! `--doctor`: checks what rucx depends on, tries each transport, and says what to change.
//!
//! Only what stops messages is a failure. Having no RDMA device is information.

mod finding;
mod gpu;
mod rdma;
mod trial;

use ucp::{Config, Transport};
use ucs::Result;
use ucs::config::{Problem, Report, Value};
use uct::setup::{self, Discovery, NetDevices};

use self::finding::{Finding, Level};
pub use self::trial::serve;
use super::section::Section;
use super::sysfs;

/// The findings, and whether none is a failure.
pub fn examine(loaded: &Result<(Config, Report)>) -> (Section, bool) {
    // Without the user's settings, the checks might use devices that the user has ruled out.
    let findings = match loaded {
        Ok((config, report)) => [settings(report), surroundings(config)].into_iter().flatten().collect(),
        Err(error) => vec![
            Finding::new("configuration", Level::Failure, error)
                .remedy("correct that setting, and run this again for the other checks"),
        ],
    };
    let count = |level| findings.iter().filter(|finding| finding.level == level).count();
    let (failures, warnings) = (count(Level::Failure), count(Level::Warning));
    let mut section = Section::default().list("findings", findings.iter().map(Finding::section));
    section.lines.push(format!("\nfailures: {failures}, warnings: {warnings}"));
    (section.value("failures", failures).value("warnings", warnings), failures == 0)
}

fn settings(report: &Report) -> Vec<Finding> {
    const CHECK: &str = "configuration";
    let ignored = report.findings().iter().map(|finding| {
        let level = if finding.is_warning() { Level::Warning } else { Level::Info };
        Finding::new(CHECK, level, finding).remedy(match &finding.problem {
            Problem::Unknown { nearest: Some(name) } => format!("rename it to UCX_{name}, or remove it"),
            Problem::OnlyInUcx => "none is needed; keep it if UCX runs here too".to_owned(),
            Problem::Malformed { .. } | Problem::BadValue { .. } | Problem::NearestValue { .. } => {
                "correct it".to_owned()
            }
            Problem::NearestOption { option } => format!("rename it to UCX_{option}"),
            Problem::Conditional { .. } => "move the line out of its section if it should apply".to_owned(),
            Problem::FileSkipped { .. } => {
                "if it should apply, make it a file that only you can write".to_owned()
            }
            _ => "remove it".to_owned(),
        })
    });
    let mut findings = Vec::from_iter(ignored);
    if findings.is_empty() {
        findings.push(Finding::new(CHECK, Level::Ok, "every setting is understood"));
    }
    findings
}

fn surroundings(config: &Config) -> Vec<Finding> {
    // The findings say all that the library would log.
    ucs::log::init(ucs::log::Level::Error);
    let mut findings = rdma::examine(&config.transports);
    findings.extend(config.transports.tls.complaint().map(|complaint| {
        Finding::new("transports", Level::Warning, complaint)
            .remedy("name only transports that `ucx_info -d` shows")
    }));
    findings.extend(interfaces(config));
    findings.push(attach(config));
    findings.extend(gpu::examine(&config.transports));
    match setup::discover(&config.transports) {
        Ok(Discovery { domains, .. }) => {
            let resources = domains.iter().flat_map(|domain| domain.resources());
            findings.extend(resources.map(|resource| message(config, resource.transport, &resource.device)));
        }
        Err(error) => findings.push(
            Finding::new("transports", Level::Failure, error)
                .remedy("widen or unset UCX_TLS and UCX_NET_DEVICES"),
        ),
    }
    findings
}

fn interfaces(config: &Config) -> Vec<Finding> {
    const CHECK: &str = "interfaces";
    let (chosen, mut any) = (&config.transports.net_devices, config.transports.clone());
    (any.tls, any.net_devices) =
        ([Transport::Tcp].into_iter().collect(), setup::Options::default().net_devices);
    let domains = setup::discover(&any).map(|found| found.domains).unwrap_or_default();
    let up = Vec::from_iter(domains.iter().flat_map(|domain| domain.resources()).map(|it| it.device));
    let allowed = Vec::from_iter(up.iter().map(String::as_str).filter(|device| chosen.allows(device)));

    let mut findings = vec![match (&up[..], &allowed[..]) {
        ([], _) => {
            Finding::new(CHECK, Level::Warning, "no interface is up with an address, so there is no TCP")
                .remedy("bring one up, if only with `ip link set lo up`")
        }
        ([only], [_]) if only == "lo" => {
            Finding::new(CHECK, Level::Info, "only lo is up, so TCP reaches no other host")
                .remedy("for jobs that span hosts, bring up an interface and give it an address")
        }
        (_, [] | ["lo"]) => Finding::new(
            CHECK,
            Level::Info,
            format_args!("with UCX_NET_DEVICES={chosen}, TCP reaches no other host"),
        )
        .remedy(format_args!("for TCP between hosts, add an interface; these are up: {}", up.join(", "))),
        _ => Finding::new(CHECK, Level::Ok, format_args!("TCP can use {}", allowed.join(", "))),
    }];

    let (known, list) = ([up, rdma::ports()].concat(), chosen.print());
    let is_known =
        |name: &str| NetDevices::parse(name).is_some_and(|name| known.iter().any(|it| name.allows(it)));
    let names = list.split_terminator(',').filter(|_| list != "all" && !list.starts_with('^'));
    findings.extend(names.filter(|name| !is_known(name)).map(|name| {
        Finding::new(
            CHECK,
            Level::Warning,
            format_args!("UCX_NET_DEVICES names {name}, which is absent or down"),
        )
        .remedy(format_args!("bring it up, or choose among these: {}", known.join(", ")))
    }));
    findings
}

fn attach(config: &Config) -> Finding {
    const CHECK: &str = "cross-memory attach";
    const COST: &str = "large messages within this host are copied twice";
    let options = &config.transports;
    if !options.tls.allows(Transport::Shm) || !options.tls.allows_cma() {
        return Finding::new(
            CHECK,
            Level::Info,
            format_args!("UCX_TLS={} leaves it out", options.tls.print()),
        )
        .remedy("to use it, add sm or cma to UCX_TLS");
    }
    let Err(error) = trial::attach(options.shm.allow_attach) else {
        return Finding::new(CHECK, Level::Ok, "a peer process has read this one's memory");
    };
    let remedy = match sysfs::read("/proc/sys/kernel/yama/ptrace_scope").as_deref() {
        Some("1") if !options.shm.allow_attach => "set UCX_SHM_ALLOW_ATTACH=y",
        Some("2" | "3") => "set the sysctl kernel.yama.ptrace_scope to 1 or 0",
        _ => "allow process_vm_readv and process_vm_writev; in a container, add the capability SYS_PTRACE",
    };
    Finding::new(CHECK, Level::Warning, format_args!("{error}, so {COST}")).remedy(remedy)
}

fn message(config: &Config, transport: Transport, device: &str) -> Finding {
    let check = format!("{transport}/{device}");
    match trial::exchange(config, transport, device) {
        Ok(summary) => Finding::new(check, Level::Ok, summary),
        Err(error) => {
            let advice = match transport {
                Transport::Tcp => {
                    "let the firewall pass the ports of UCX_TCP_PORT_RANGE, and see that some are free"
                }
                Transport::Rc | Transport::Ud => {
                    "check `ulimit -l` and UCX_IB_GID_INDEX, and try `ibv_rc_pingpong`"
                }
                _ => "allow memfd_create and Unix sockets, and check `ulimit -n`",
            };
            // It is the trial that leaves the other transports out, and no setting of the user's.
            let message = error.to_string();
            let lines = Vec::from_iter(message.lines().filter(|line| !line.contains("left out by UCX_TLS")));
            Finding::new(check, Level::Failure, lines.join("\n"))
                .remedy(format_args!("{advice}; or do without it, with UCX_TLS=^{transport}"))
        }
    }
}
