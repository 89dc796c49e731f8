//! From options to the memory domains that they allow.
//!
//! Each transport ends up either with a resource or with a reason why it has none.

mod devices;
mod tls;

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

pub use devices::NetDevices;
pub use tls::Tls;
use ucs::{Error, Result, Status};

use crate::{Md, Transport, loopback, shm, tcp};

ucs::options! {
    /// Which transports and devices to use, and how.
    pub struct Options {
        /// The transports to use: self, sm (shared memory), tcp, rc, ud, or ib for both of those.
        /// GPU memory needs cuda, which stands for cuda_copy (staging) and cuda_ipc (between processes of a host).
        /// A ^ before the list means all but these. UCX's other names select the nearest transport,
        /// or none; posix, sysv or mm without cma is shared memory without cross-memory attach.
        pub tls: Tls = ("TLS", "all"),
        /// The network devices to use, such as eth0 or mlx5_0:1. A ^ before the list means all but these.
        pub net_devices: NetDevices = ("NET_DEVICES", "all"),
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

/// Opens every domain that `options` allow. A device that they name and the host lacks is logged as a warning.
///
/// # Errors
/// `NoDevice` if that leaves nothing, with the reason for each transport.
pub fn discover(options: &Options) -> Result<Discovery> {
    let mut search = Search { options, found: Discovery { domains: Vec::new(), missing: Vec::new() } };
    search.family(&[Transport::Loopback], |_| Ok(vec![loopback::domain()]));
    search.family(&[Transport::Shm], |wanted| shm::domains(&options.shm, wanted, options.tls.allows_cma()));
    search.family(&[Transport::Tcp], |wanted| tcp::domains(&options.tcp, wanted));
    #[cfg(feature = "ib")]
    search.family(&[Transport::Rc, Transport::Ud], |wanted| crate::ib::domains(&options.ib, wanted));
    #[cfg(not(feature = "ib"))]
    search.family(&[Transport::Rc, Transport::Ud], |_| {
        Err(Error::new(Status::NoDevice, "this build lacks InfiniBand (turn on the ib feature)"))
    });

    let complaint = options.net_devices.complaint(devices::existing);
    if search.found.domains.is_empty() {
        let reasons = search.found.missing.iter().map(|(transport, why)| format!("\n  {transport:9} {why}"));
        let reasons: String = reasons.chain(complaint.map(|complaint| format!("\n{complaint}"))).collect();
        return Err(Error::new(Status::NoDevice, format!("no transport can be used:{reasons}")));
    }
    if let Some(complaint) = complaint {
        ucs::warn!("{complaint}");
    }
    Ok(search.found)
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
        let Options { tls, net_devices, .. } = self.options;
        let offered = RefCell::new(BTreeSet::new());
        let wanted = |transport: Transport, device: &str| {
            if !transport.is_local() {
                offered.borrow_mut().insert(device.to_owned());
            }
            tls.allows(transport) && (transport.is_local() || net_devices.allows(device))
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
            } else if !offered.is_empty() && !offered.iter().any(|device| net_devices.allows(device)) {
                format!("left out by UCX_NET_DEVICES={net_devices} (it could use {})", offered.join(", "))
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

/// Whether a list starts with `^`, and its items, of which there is at least one.
fn split_list(text: &str) -> Option<(bool, Vec<&str>)> {
    let rest = text.strip_prefix('^');
    let items: Vec<_> =
        rest.unwrap_or(text).split(',').map(str::trim).filter(|item| !item.is_empty()).collect();
    (!items.is_empty()).then_some((rest.is_some(), items))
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
    fn no_resource_at_all_is_an_error_that_says_what_to_change() {
        let error = discover_with("tcp", "nothing0").unwrap_err();
        assert_eq!(error.status(), Status::NoDevice);
        for part in ["(add sm to allow it)", "left out by UCX_NET_DEVICES=nothing0", "which this host lacks"]
        {
            assert!(error.to_string().contains(part), "{error}");
        }
    }
}
