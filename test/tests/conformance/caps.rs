//! What each subject claims to have, which the templates in `subject` must follow.

use rstest::rstest;
use rstest_reuse::apply;
use uct::{Caps, Features, Iface};

use crate::rig::Rig;
use crate::subject::*;

#[apply(every_transport)]
fn the_caps_are_within_bounds_and_name_the_parts_that_this_suite_tests(subject: Subject) {
    let (rig, node) = Rig::single(subject);
    let caps = rig.nodes[node].iface.caps();
    let features = match subject {
        Loopback | SimShared => Features::RMA,
        Shm => Features::SHARED_MEMORY | Features::RMA | Features::KERNEL_RMA,
        ShmCopying => Features::SHARED_MEMORY,
        Tcp | SimStream => Features::PLACEMENT,
        Rc | FakeRc | QedrRc | HnsRc | SimVerbs => Features::RMA | Features::CHECKED_RMA | Features::ATOMIC,
        BnxtRc => Features::RMA | Features::CHECKED_RMA,
        Ud | UdLossy | FakeUd | FakeUdLossy | BnxtUd | IrdmaUd => Features::DATAGRAMS,
    };
    assert_eq!(caps.features, features);
    assert_eq!(caps.max_zcopy > 0, !matches!(subject, Loopback | Shm | ShmCopying | SimShared));
    assert!(caps.max_zcopy <= caps.max_send || features.contains(Features::PLACEMENT));
    assert!(caps.max_rma > 0 || !features.contains(Features::RMA));
    assert!(caps.max_send >= Caps::MIN_SEND);

    assert_eq!(caps.transport, subject.transport());
    assert!(rig.nodes[node].md.resources().iter().any(|resource| resource.device == caps.device));
    assert!(caps.costs.latency >= 0.0 && caps.costs.overhead > 0.0 && caps.costs.copy_bandwidth > 0.0);
    assert!(caps.costs.zcopy_bandwidth > 0.0 || (caps.max_zcopy == 0 && !features.contains(Features::RMA)));
}
