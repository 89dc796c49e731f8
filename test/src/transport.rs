//! The device that each transport is tested on. Test traffic never leaves the host or the guest.

use std::env;
use std::sync::{Arc, LazyLock};

use ucs::config::Value;
use uct::setup::{self, NetDevices, Options};
use uct::{Md, Resource, Transport};

/// The device to test `transport` on, as `UCX_NET_DEVICES` names it. `contrib/card-check` names a card's port in
/// `RUCX_TEST_PORT`.
pub fn device(transport: Transport) -> &'static str {
    static PORT: LazyLock<String> = LazyLock::new(|| env::var("RUCX_TEST_PORT").unwrap_or("rxe0:1".into()));
    match transport {
        Transport::Tcp => "lo",
        Transport::Rc | Transport::Ud => &PORT,
        _ => "memory",
    }
}

/// Default options, but for allowing only `transport` on its [`device`].
pub fn options(transport: Transport) -> Options {
    let mut options = Options::default();
    options.tls = [transport].into_iter().collect();
    options.net_devices = NetDevices::parse(if transport.is_local() { "lo" } else { device(transport) })
        .expect("the name of a device");
    options
}

/// The first domain that `options` allow, and its first resource.
///
/// # Panics
/// If there is none: a missing device fails a test.
pub fn domain(options: &Options) -> (Arc<dyn Md>, Resource) {
    let domain = setup::discover(options).unwrap_or_else(|error| panic!("{error}")).domains.remove(0);
    let resource = domain.resources().remove(0);
    (domain, resource)
}

/// Whether `transport` runs in the emulated guest, where tests do less.
pub fn is_emulated(transport: Transport) -> bool {
    matches!(transport, Transport::Rc | Transport::Ud)
}
