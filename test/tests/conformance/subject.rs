//! What the suite is run on, and which subjects have which optional parts.

use std::sync::Arc;

use rstest_reuse::template;
use rucx_test::{Wire, transport};
use ucs::config::Table;
use uct::ib::fake::{Card, CardPort, Fabric};
use uct::sim::{Network, Profile};
use uct::{Md, Resource, Transport, ib};

pub use Subject::*;

/// Declares the enum, and a list of its values.
macro_rules! subjects {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Subject {
            $($(#[$doc])* $name,)*
        }

        const ALL: &[Subject] = &[$($name),*];
    };
}

subjects! {
    Loopback,
    Shm,
    /// Shared memory without cross-memory attach.
    ShmCopying,
    Tcp,
    Rc,
    Ud,
    /// With 5% of datagrams dropped.
    UdLossy,
    /// RC and UD on the strict fake of verbs, with the limits of mlx5 over InfiniBand.
    FakeRc,
    FakeUd,
    /// Over RoCE with an MTU of 1024, and 5% of datagrams dropped.
    FakeUdLossy,
    /// The fake with other vendors' limits, on each transport that their cards have.
    BnxtRc,
    BnxtUd,
    IrdmaUd,
    QedrRc,
    HnsRc,
    SimStream,
    SimShared,
    SimVerbs,
}

/// What joins the subjects that are not real.
pub struct Fabrics {
    network: Network,
    fake: Fabric,
    cards: u8,
}

impl Fabrics {
    pub fn new() -> Self {
        Self { network: Network::new(1), fake: Fabric::new(), cards: 0 }
    }

    /// The rules of either that have been broken.
    pub fn violations(&self) -> Vec<String> {
        [self.network.violations(), self.fake.violations()].concat()
    }

    fn plug(&mut self, subject: Subject) -> Arc<dyn Md> {
        self.cards += 1;
        let (name, mut options) = (format!("fake{}", self.cards), ib::Options::default());
        options.ud.drop_rate = if subject == FakeUdLossy { 0.05 } else { 0.0 };
        // Cards without UD connect over UDP, on this address.
        let ip = [127, 0, 0, self.cards].into();
        let card = match subject {
            FakeUdLossy => Card::roce(&name, ip),
            BnxtRc | BnxtUd => Card::bnxt_re(&name, ip),
            IrdmaUd => Card::irdma(&name, ip),
            QedrRc => Card::qedr(&name, ip),
            HnsRc => Card::hns(&name, ip),
            _ => Card::mlx5(&name, CardPort::infiniband(self.cards.into())),
        };
        self.fake.host(&[card], &options).unwrap().remove(0)
    }
}

impl Subject {
    pub fn transport(self) -> Transport {
        match self {
            Loopback => Transport::Loopback,
            Shm | ShmCopying => Transport::Shm,
            Tcp => Transport::Tcp,
            Rc | FakeRc | BnxtRc | QedrRc | HnsRc => Transport::Rc,
            Ud | UdLossy | FakeUd | FakeUdLossy | BnxtUd | IrdmaUd => Transport::Ud,
            SimStream | SimShared | SimVerbs => Transport::Sim,
        }
    }

    /// A new domain, as a new process would open.
    pub fn domain(self, fabrics: &mut Fabrics) -> (Arc<dyn Md>, Resource) {
        let domain = match self {
            SimStream => fabrics.network.domain(Profile::stream()),
            SimShared => fabrics.network.domain(Profile::shared()),
            SimVerbs => fabrics.network.domain(Profile::verbs()),
            FakeRc | FakeUd | FakeUdLossy | BnxtRc | BnxtUd | IrdmaUd | QedrRc | HnsRc => fabrics.plug(self),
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
        let resource = domain.resources().into_iter().find(|resource| resource.transport == self.transport());
        (domain, resource.unwrap())
    }
}

impl Wire for Subject {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self as u8);
    }

    fn take(bytes: &mut &[u8]) -> Self {
        ALL[usize::from(u8::take(bytes))]
    }
}

#[template]
#[rstest]
fn every_transport(
    #[values(
        Loopback,
        Shm,
        ShmCopying,
        Tcp,
        Rc,
        Ud,
        UdLossy,
        FakeRc,
        FakeUd,
        FakeUdLossy,
        BnxtRc,
        BnxtUd,
        IrdmaUd,
        QedrRc,
        HnsRc,
        SimStream,
        SimShared,
        SimVerbs
    )]
    subject: Subject,
) {
}

/// Those that join two interfaces.
#[template]
#[rstest]
fn between_interfaces(
    #[values(
        Shm,
        Tcp,
        Rc,
        Ud,
        UdLossy,
        FakeRc,
        FakeUd,
        FakeUdLossy,
        BnxtRc,
        BnxtUd,
        IrdmaUd,
        QedrRc,
        HnsRc,
        SimStream,
        SimShared,
        SimVerbs
    )]
    subject: Subject,
) {
}

#[template]
#[rstest]
fn between_processes(#[values(Shm, Tcp, Rc, Ud, UdLossy)] subject: Subject) {}

#[template]
#[rstest]
fn with_zcopy(
    #[values(
        Tcp,
        Rc,
        Ud,
        UdLossy,
        FakeRc,
        FakeUd,
        FakeUdLossy,
        BnxtRc,
        BnxtUd,
        IrdmaUd,
        QedrRc,
        HnsRc,
        SimStream,
        SimVerbs
    )]
    subject: Subject,
) {
}

#[template]
#[rstest]
fn with_placement(#[values(Tcp, SimStream)] subject: Subject) {}

#[template]
#[rstest]
fn with_rma(
    #[values(Loopback, Shm, Rc, FakeRc, BnxtRc, QedrRc, HnsRc, SimShared, SimVerbs)] subject: Subject,
) {
}

#[template]
#[rstest]
fn with_checked_rma(#[values(Rc, FakeRc, BnxtRc, QedrRc, HnsRc, SimVerbs)] subject: Subject) {}

#[template]
#[rstest]
fn with_atomics(#[values(Rc, FakeRc, QedrRc, HnsRc, SimVerbs)] subject: Subject) {}
