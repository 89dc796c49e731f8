//! The library's configuration, as the tools load and narrow it.

use std::time::Duration;

use ucp::{Config, Transport};
use ucs::Result;
use ucs::config::{Report, Table, Value};

/// Reads `ucx.conf` files and `UCX_*` variables, and starts logging. The caller logs or shows the report.
pub fn load() -> Result<(Config, Report)> {
    let mut config = Config::default();
    let report = ucs::config::load(&mut config, None)?;
    ucs::log::init(config.log_level);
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

/// The one transport that `name` stands for in `UCX_TLS`, as `posix` does for shared memory.
pub fn transport_named(name: &str) -> Result<Transport, String> {
    let tls = uct::setup::Tls::parse(name);
    let allowed = |transport: &&Transport| tls.as_ref().is_some_and(|tls| tls.allows(**transport));
    match Transport::REAL.iter().filter(allowed).collect::<Vec<_>>()[..] {
        [&only] => Ok(only),
        _ => {
            let names: Vec<_> = Transport::REAL.iter().map(|transport| transport.name()).collect();
            Err(format!("it takes one transport: {}", names.join(", ")))
        }
    }
}

/// A number of bytes in the syntax of the library's options, such as `8k`.
pub fn bytes(text: &str) -> Result<usize, String> {
    let size = ucs::config::Size::parse(text.trim()).filter(|size| size.0 <= isize::MAX as usize);
    size.map(|size| size.0).ok_or_else(|| format!("{text:?} is not a size such as 512, 8k or 2m"))
}

/// Accepts the only type of memory that there is.
pub fn host_memory(text: &str) -> Result<(), String> {
    if text.trim().eq_ignore_ascii_case("host") { Ok(()) } else { Err("rucx has only host memory".into()) }
}
