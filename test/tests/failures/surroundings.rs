//! Hosts that refuse cross-memory attach or have no room in `/dev/shm`, and listeners with no network transport.

use std::fs;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::{Channel, Child, host, seccomp};
use rustix::thread::CapabilitySet;
use ucp::raw::EndpointId;
use ucp::{MapOptions, Transport};

use crate::drive::spawn_echo;
use crate::rig::{Buffer, Node};
use crate::{KIB, MIB, on_each_transport};

/// Each side does all the copying for its own gets or puts, so that its counter tells whether it could attach.
fn attaching(scheme: &str) -> [(&str, &str); 3] {
    [("RNDV_THRESH", "32k"), ("RNDV_SCHEME", scheme), ("SHM_SPLIT_THRESH", "inf")]
}

/// Converses twice, and says whether this side copied across.
fn attaches(node: &mut Node, endpoint: EndpointId) -> bool {
    let before = node.counter(Transport::Shm, "copied_bytes");
    (0..2).for_each(|_| node.converse(endpoint));
    node.counter(Transport::Shm, "copied_bytes") > before
}

#[rstest]
fn attach_that_is_refused_from_the_start_falls_back_to_copying(
    #[values("get", "put")] scheme: &str,
    #[values(libc::EPERM, libc::ENOSYS)] errno: i32,
) {
    Child::spawn((scheme.to_owned(), errno), |(scheme, errno), _| {
        seccomp::refuse(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], errno);
        let mut peer = spawn_echo(Transport::Shm, &attaching(&scheme));
        let mut node = Node::on(Transport::Shm, &attaching(&scheme));
        let endpoint = node.meet(&mut peer);
        assert!(!attaches(&mut node, endpoint));
    })
    .join();
}

#[rstest]
fn attach_that_is_refused_for_one_peer_goes_on_for_another(#[values("get", "put")] scheme: &str) {
    fn unprivileged(scheme: String, parent: &mut Channel) {
        host::give_up(CapabilitySet::SYS_PTRACE);
        let mut node = Node::on(Transport::Shm, &attaching(&scheme));
        node.meet(parent);
        node.echo(parent);
    }
    Child::spawn(scheme.to_owned(), |scheme, _| {
        // A process may attach only to those that have no capability which it lacks.
        let mut peers =
            [spawn_echo(Transport::Shm, &attaching(&scheme)), Child::spawn(scheme.clone(), unprivileged)];
        host::give_up(CapabilitySet::SYS_PTRACE);
        let mut node = Node::on(Transport::Shm, &attaching(&scheme));
        let endpoints = peers.each_mut().map(|peer| node.meet(peer));
        assert_eq!(endpoints.map(|endpoint| attaches(&mut node, endpoint)), [false, true]);
    })
    .join();
}

#[rstest]
fn attach_that_is_refused_once_privileges_are_dropped_falls_back_to_copying(
    #[values("get", "put")] scheme: &str,
    #[values("inf", "64k")] split: &str,
) {
    let settings = (scheme.to_owned(), split.to_owned());
    let mut subject = Child::spawn(settings, |(scheme, split), parent| {
        const NOBODY: u32 = 65_534;
        let mut node =
            Node::on(Transport::Shm, &[&attaching(&scheme)[..], &[("SHM_SPLIT_THRESH", &split)]].concat());
        let endpoint = node.meet(parent);
        let before = attaches(&mut node, endpoint);
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
        let after = attaches(&mut node, endpoint);
        assert!((before || split != "inf") && !after);
        parent.send(&());
    });
    let mut node =
        Node::on(Transport::Shm, &[&attaching(scheme)[..], &[("SHM_SPLIT_THRESH", split)]].concat());
    node.meet(&mut subject);
    node.echo(&mut subject);
    subject.join();
}

#[apply(on_each_transport)]
fn a_full_dev_shm_changes_nothing(transport: Transport) {
    Child::spawn(transport, |transport, _| {
        host::private_folder(c"/dev/shm", 64 * KIB);
        let full = fs::write("/dev/shm/hog", vec![1; MIB]).unwrap_err();
        assert_eq!(full.raw_os_error(), Some(libc::ENOSPC));
        let (mut node, mut peer) = (Node::on(transport, &[]), spawn_echo(transport, &[]));
        let endpoint = node.meet(&mut peer);
        (0..3).for_each(|_| node.converse(endpoint));
        let region = node.engine.context().allocate(MIB, MapOptions::new()).unwrap();
        region.write(0, Buffer::room(MIB).bytes()).unwrap();
    })
    .join();
}

#[test]
fn a_listener_works_with_only_shared_memory_for_the_data() {
    const LOCAL: [(&str, &str); 1] = [("TLS", "sm,self")];
    let mut node = Node::on(Transport::Shm, &LOCAL);
    let (_, address) = node.engine.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut client = Child::spawn(address.to_string(), |address, parent| {
        let mut node = Node::on(Transport::Shm, &LOCAL);
        node.engine.connect_socket(address.parse().unwrap(), None, 0).unwrap();
        node.echo(parent);
    });
    let request = node.get("the request", |node| node.requests.pop_front());
    let endpoint = node.engine.accept(request).unwrap();
    node.converse(endpoint);
    assert_eq!(node.route(endpoint).0, Transport::Shm);
    client.send(&());
    client.join();
}
