//! The library's configuration, as the tools load and narrow it.

use std::time::Duration;

use ucp::{Config, Transport};
use ucs::Result;
use ucs::config::{Report, Table, Value};

/// Reads `ucx.conf` files and `UCX_*` variables, and starts logging. The caller logs or shows the report.
pub fn load() -> Result<(Config, Report)> {
    let mut config = Config::default();
    let report = ucs::config::load(&mut config, None)?;
    config.start_log();
    Ok((config, report))
}

/// Keeps TCP to the loopback interface, unless the user has chosen devices. RDMA devices stay.
pub fn stay_on_host(config: &mut Config) -> Result<()> {
    let options = &mut config.transports;
    if options.net_devices.print() != "all" {
        return Ok(());
    }
    let found = uct::setup::discover(options)?;
    let resources = found.domains.iter().flat_map(|domain| domain.resources());
    let rdma = resources.filter(|resource| matches!(resource.transport, Transport::Rc | Transport::Ud));
    let devices: Vec<_> = rdma.map(|resource| resource.device).chain(["lo".to_owned()]).collect();
    options.set("NET_DEVICES", &devices.join(","))
}

/// How long to wait for a worker on this host: `UCX_PEER_TIMEOUT`, but not for ever.
pub fn patience(config: &Config) -> Duration {
    config.peer_timeout.min(Duration::from_secs(600))
}
