//! From options to the memory domains that they allow.
//!
//! Each transport ends up either with a resource or with a reason why it has none.

mod devices;
mod host;
mod tls;

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

pub use devices::NetDevices;
pub use host::devices_at;
pub use tls::Tls;
use ucs::{Error, Result, Status};

use crate::{Md, Transport, loopback, shm, tcp};

ucs::options! {
    /// Which transports and devices to use, and how.
    pub struct Options {
        /// The transports to use: self, sm (shared memory), tcp, rc, ud, or ib for both of those.
        /// GPU memory needs cuda, which stands for cuda_copy (staging) and cuda_ipc (between processes of a host).
        /// A ^ before the list means all but these. UCX's other names select the nearest transport,
        /// or none: dc stands for ib, and srd for ud. posix, sysv or mm without cma is shared memory without
        /// cross-memory attach.
        pub tls: Tls = ("TLS", "all"),
        /// The network devices to use, such as eth0, mlx5_0:1, mlx5_[0-3] or ib*. A ^ before the list means all but these.
        pub net_devices: NetDevices = ("NET_DEVICES", "all"),
        /// The devices of shared memory to use. Its one device is called memory, so an empty list turns it off.
        pub shm_devices: NetDevices = ("SHM_DEVICES", "all"),
        /// The same, for the transport self.
        pub self_devices: NetDevices = ("SELF_DEVICES", "all"),
        /// Whether to warn of transports and devices that are asked for and are not there.
        pub warns: bool = ("WARN_INVALID_CONFIG", "y"),
        /// Shared memory.
        pub shm: shm::Options,
        /// TCP.
        pub tcp: tcp::Options,
        /// InfiniBand and RoCE.
        #[cfg(feature = "ib")]
        pub ib: crate::ib::Options,
    }
}

/// What [`discover`] found.
#[derive(Clone)]
pub struct Discovery {
    /// The domains, each with at least one resource.
    pub domains: Vec<Arc<dyn Md>>,
    /// Each transport that has no resource, with why, and what to change.
    pub missing: Vec<(Transport, String)>,
}

impl fmt::Debug for Discovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let resources: Vec<_> = self.domains.iter().flat_map(|domain| domain.resources()).collect();
        f.debug_struct("Discovery").field("resources", &resources).field("missing", &self.missing).finish()
    }
}

/// Opens every domain that `options` allow. A device or transport that they name and that is not there is logged as a
/// warning, once.
///
/// # Errors
/// `NoDevice` if that leaves nothing, with the reason for each transport.
pub fn discover(options: &Options) -> Result<Discovery> {
    let mut search = Search { options, found: Discovery { domains: Vec::new(), missing: Vec::new() } };
    search.family(&[Transport::Loopback], |wanted| {
        let domain = loopback::domain();
        Ok(Vec::from_iter(
            domain.resources().iter().any(|it| wanted(it.transport, &it.device)).then_some(domain),
        ))
    });
    search.family(&[Transport::Shm], |wanted| shm::domains(&options.shm, wanted, options.tls.allows_cma()));
    search.family(&[Transport::Tcp], |wanted| tcp::domains(&options.tcp, wanted));
    #[cfg(feature = "ib")]
    search.family(&[Transport::Rc, Transport::Ud], |wanted| {
        crate::ib::domains(&attainable(&options.ib), wanted)
    });
    #[cfg(not(feature = "ib"))]
    search.family(&[Transport::Rc, Transport::Ud], |_| {
        Err(Error::new(Status::NoDevice, "this build lacks InfiniBand (turn on the ib feature)"))
    });

    let complaints =
        [options.tls.complaint(), options.net_devices.complaint(host::devices)].into_iter().flatten();
    if search.found.domains.is_empty() {
        let reasons = search.found.missing.iter().map(|(transport, why)| format!("\n  {transport:9} {why}"));
        let reasons: String = reasons.chain(complaints.map(|complaint| format!("\n{complaint}"))).collect();
        return Err(Error::new(Status::NoDevice, format!("no transport can be used:{reasons}")));
    }
    complaints.filter(|_| options.warns).for_each(|complaint| warn_once(&complaint));
    Ok(search.found)
}

fn warn_once(warning: &str) {
    if ucs::log::is_new(warning) {
        ucs::warn!("{warning}");
    }
}

/// `options`, without insisting on a registration cache where there can be none. UCX's needs no userfaultfd.
#[cfg(feature = "ib")]
fn attainable(options: &crate::ib::Options) -> crate::ib::Options {
    use ucs::config::Ternary;
    let mut options = options.clone();
    if options.rcache.enable == Ternary::Yes
        && let Err(error) = ucs::rcache::probe()
    {
        warn_once(&format!("UCX_RCACHE_ENABLE=yes is ignored: {error}"));
        options.rcache.enable = Ternary::No;
    }
    options
}

type Wanted<'a> = &'a dyn Fn(Transport, &str) -> bool;

struct Search<'a> {
    options: &'a Options,
    found: Discovery,
}

impl Search<'_> {
    /// Looks for `transports`, which share their domains. `open` runs only if one of them is allowed.
    fn family(
        &mut self,
        transports: &[Transport],
        open: impl FnOnce(Wanted<'_>) -> Result<Vec<Arc<dyn Md>>>,
    ) {
        let tls = &self.options.tls;
        let (variable, devices) = match transports {
            [Transport::Loopback] => ("UCX_SELF_DEVICES", &self.options.self_devices),
            [Transport::Shm] => ("UCX_SHM_DEVICES", &self.options.shm_devices),
            _ => ("UCX_NET_DEVICES", &self.options.net_devices),
        };
        let offered = RefCell::new(BTreeSet::new());
        let wanted = |transport: Transport, device: &str| {
            offered.borrow_mut().insert(device.to_owned());
            tls.allows(transport) && devices.allows(device)
        };
        let any_allowed = transports.iter().any(|&transport| tls.allows(transport));
        let opened = if any_allowed { open(&wanted) } else { Ok(Vec::new()) };
        let offered = Vec::from_iter(offered.into_inner());
        let resources: Vec<_> = opened.iter().flatten().flat_map(|domain| domain.resources()).collect();

        for &transport in transports {
            let why = if resources.iter().any(|resource| resource.transport == transport) {
                continue;
            } else if !tls.allows(transport) {
                tls.why_not(transport)
            } else if !offered.is_empty() && !offered.iter().any(|device| devices.allows(device)) {
                format!("left out by {variable}={devices} (it could use {})", offered.join(", "))
            } else {
                opened.as_ref().map_or_else(Error::to_string, |_| "no device has it".into())
            };
            self.found.missing.push((transport, why));
        }
        self.found
            .domains
            .extend(opened.into_iter().flatten().filter(|domain| !domain.resources().is_empty()));
    }
}

/// Whether a list starts with `^`, and its items.
fn split_list(text: &str) -> (bool, Vec<&str>) {
    let rest = text.strip_prefix('^');
    let items: Vec<_> =
        rest.unwrap_or(text).split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
    (rest.is_some(), items)
}

fn join_list(excluded: bool, items: &[impl Borrow<str>]) -> String {
    format!("{}{}", if excluded { "^" } else { "" }, items.join(","))
}

#[cfg(test)]
mod tests {
    use ucs::config::Table;

    use super::*;

    fn discover_with(tls: &str, devices: &str) -> Result<Discovery> {
        let mut options = Options::default();
        options.set("TLS", tls)?;
        options.set("NET_DEVICES", devices)?;
        discover(&options)
    }

    #[test]
    fn each_transport_has_a_resource_or_a_reason() {
        let Discovery { domains, missing } = discover_with("self,rc", "lo").unwrap();
        let resources: Vec<_> = domains.iter().flat_map(|domain| domain.resources()).collect();
        assert_eq!(resources, loopback::domain().resources());
        assert_eq!(Vec::from_iter(missing.iter().map(|(transport, _)| *transport)), Transport::REAL[1..]);
        assert_eq!(missing[1].1, "left out by UCX_TLS=self,rc (add tcp to allow it)");
    }

    #[test]
    fn the_devices_of_local_transports_have_lists_of_their_own() {
        let mut options = Options::default();
        for (name, value) in [("TLS", "self,sm"), ("NET_DEVICES", ""), ("SHM_DEVICES", "")] {
            options.set(name, value).unwrap();
        }
        let why = "left out by UCX_SHM_DEVICES= (it could use memory)";
        assert_eq!(discover(&options).unwrap().missing[0], (Transport::Shm, why.into()));
        options.set("SELF_DEVICES", "^memory").unwrap();
        assert_eq!(discover(&options).unwrap_err().status(), Status::NoDevice);
    }

    #[test]
    fn no_resource_at_all_is_an_error_that_says_what_to_change() {
        let error = discover_with("tcp", "nothing0").unwrap_err();
        assert_eq!(error.status(), Status::NoDevice);
        for part in ["(add sm to allow it)", "left out by UCX_NET_DEVICES=nothing0", "which this host lacks"]
        {
            assert!(error.to_string().contains(part), "{error}");
        }
    }
}
