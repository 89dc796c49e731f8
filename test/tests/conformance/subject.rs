//! What the suite is run on, and which subjects have which optional parts.

use std::sync::Arc;

use rstest::rstest;
use rstest_reuse::{apply, template};
use rucx_test::{Wire, transport};
use ucs::config::Table;
use uct::sim::{Network, Profile};
use uct::{Caps, Features, Iface, Md, Resource, Transport};

use crate::rig::Rig;
pub use Subject::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Loopback,
    Shm,
    /// Shared memory without cross-memory attach.
    ShmCopying,
    Tcp,
    Rc,
    Ud,
    /// With 5% of datagrams dropped.
    UdLossy,
    SimStream,
    SimShared,
    SimVerbs,
}

impl Subject {
    const ALL: [Self; 10] = [Loopback, Shm, ShmCopying, Tcp, Rc, Ud, UdLossy, SimStream, SimShared, SimVerbs];

    pub fn transport(self) -> Transport {
        match self {
            Loopback => Transport::Loopback,
            Shm | ShmCopying => Transport::Shm,
            Tcp => Transport::Tcp,
            Rc => Transport::Rc,
            Ud | UdLossy => Transport::Ud,
            SimStream | SimShared | SimVerbs => Transport::Sim,
        }
    }

    /// A new domain, as a new process would open. A simulated one is on `network`.
    pub fn domain(self, network: &Network) -> (Arc<dyn Md>, Resource) {
        let profile = match self {
            SimStream => Profile::stream(),
            SimShared => Profile::shared(),
            SimVerbs => Profile::verbs(),
            _ => {
                let mut options = transport::options(self.transport());
                match self {
                    ShmCopying => options.set("TLS", "posix").unwrap(),
                    UdLossy => options.set("UD_DROP_RATE", "0.05").unwrap(),
                    _ => {}
                }
                return transport::domain(&options);
            }
        };
        let domain = network.domain(profile);
        let resource = domain.resources().remove(0);
        (domain, resource)
    }
}

impl Wire for Subject {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        Self::ALL[usize::from(u8::take(bytes))]
    }
}

#[template]
#[rstest]
fn every_transport(
    #[values(Loopback, Shm, ShmCopying, Tcp, Rc, Ud, UdLossy, SimStream, SimShared, SimVerbs)]
    subject: Subject,
) {
}

/// Those that join two interfaces.
#[template]
#[rstest]
fn between_interfaces(#[values(Shm, Tcp, Rc, Ud, UdLossy, SimStream, SimShared, SimVerbs)] subject: Subject) {
}

#[template]
#[rstest]
fn between_processes(#[values(Shm, Tcp, Rc, Ud, UdLossy)] subject: Subject) {}

#[template]
#[rstest]
fn with_zcopy(#[values(Tcp, Rc, Ud, UdLossy, SimStream, SimVerbs)] subject: Subject) {}

#[template]
#[rstest]
fn with_placement(#[values(Tcp, SimStream)] subject: Subject) {}

#[template]
#[rstest]
fn with_rma(#[values(Loopback, Shm, Rc, SimShared, SimVerbs)] subject: Subject) {}

/// These also have atomics.
#[template]
#[rstest]
fn with_checked_rma(#[values(Rc, SimVerbs)] subject: Subject) {}

#[apply(every_transport)]
fn the_caps_are_within_bounds_and_name_the_parts_that_this_suite_tests(subject: Subject) {
    let (rig, node) = Rig::single(subject);
    let caps = rig.nodes[node].iface.caps();
    let features = match subject {
        Loopback | Shm | SimShared => Features::RMA,
        Tcp | SimStream => Features::PLACEMENT,
        Rc | SimVerbs => Features::RMA | Features::CHECKED_RMA | Features::ATOMIC,
        ShmCopying | Ud | UdLossy => Features::empty(),
    };
    assert_eq!(caps.features, features);
    assert_eq!(caps.max_zcopy > 0, !matches!(subject, Loopback | Shm | ShmCopying | SimShared));
    assert!(caps.max_zcopy <= caps.max_send || features.contains(Features::PLACEMENT));
    assert!(caps.max_rma > 0 || !features.contains(Features::RMA));
    assert!(caps.max_send >= Caps::MIN_SEND);

    let resource = rig.nodes[node].md.resources().remove(0);
    assert_eq!((caps.transport, &caps.device), (subject.transport(), &resource.device));
    assert!(caps.costs.latency >= 0.0 && caps.costs.overhead > 0.0 && caps.costs.copy_bandwidth > 0.0);
    assert!(caps.costs.zcopy_bandwidth > 0.0 || (caps.max_zcopy == 0 && !features.contains(Features::RMA)));
}
