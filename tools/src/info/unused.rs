//! `--unused`: the settings that have no effect on this host, and why.

use ucp::Config;
use ucp::Transport::{self, Rc, Shm, Tcp, Ud};
use ucs::config::{Origin, Report, Table};

use super::section::Section;

/// The transports that an option is for, by the start of its name.
const FAMILIES: [(&str, &[Transport]); 6] = [
    ("SHM_", &[Shm]),
    ("TCP_", &[Tcp]),
    ("IB_", &[Rc, Ud]),
    ("RCACHE_", &[Rc, Ud]),
    ("RC_", &[Rc]),
    ("UD_", &[Ud]),
];

pub fn list(config: &Config, report: &Report) -> Section {
    let item = |variable: &str, origin: &Origin, reason: String| {
        let section = Section { lines: vec![reason.clone()], ..Section::default() };
        section.value("variable", variable).value("origin", origin.to_string()).value("reason", reason)
    };
    let ignored = report.findings().iter().filter(|finding| finding.is_ignored());
    let ignored = ignored.map(|finding| item(&finding.variable, &finding.origin, finding.to_string()));

    let missing = uct::setup::discover(&config.transports).map(|found| found.missing).unwrap_or_default();
    let why_missing = |transport: &Transport| missing.iter().find(|it| it.0 == *transport).map(|it| &it.1);
    let idle = config.entries().into_iter().filter(|entry| entry.name != "SHM_DEVICES").filter_map(|entry| {
        let origin = Some(report.origin(&entry)).filter(|origin| *origin != Origin::Default)?;
        let (_, transports) = FAMILIES.iter().find(|(start, _)| entry.name.starts_with(start))?;
        let reasons: Vec<_> = transports.iter().map(why_missing).collect::<Option<_>>()?;
        let (variable, names) =
            (format!("UCX_{}", entry.name), Vec::from_iter(transports.iter().map(|it| it.name())));
        let place = if origin == Origin::Environment { String::new() } else { format!("{origin}: ") };
        let reason =
            format!("{place}{variable} is ignored: there is no {}: {}", names.join(" or "), reasons[0]);
        Some(item(&variable, &origin, reason))
    });
    Section::default().list("settings", ignored.chain(idle))
}
