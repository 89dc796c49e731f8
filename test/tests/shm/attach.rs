//! Cross-memory attach that is refused or fails costs one operation, and never the endpoint.

use rstest::rstest;
use rucx_test::{Child, Node, pattern, seccomp};
use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::CapabilitySet;
use ucs::Status;
use ucs::mem::Span;
use ucs::sys::memfd::Memfd;
use uct::{EpId, Iface};

use crate::rig::{MIB, ShmNode, Way, host, offer, open, open_with};

pub fn refuse_attach(errno: i32) {
    seccomp::refuse(&[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev], errno);
}

fn assert_works(node: &mut Node, ep: EpId, address: u64) {
    let mut bytes = vec![0; MIB];
    assert_eq!(node.copy(ep, Way::Get, &mut bytes, address), Ok(0));
    pattern::check(1, MIB, &bytes);
}

fn assert_refused(node: &mut Node, ep: EpId, address: u64) {
    for (way, len) in [(Way::Get, MIB), (Way::Put, 8), (Way::Get, 8), (Way::Put, MIB)] {
        assert_eq!(
            node.copy(ep, way, &mut vec![0; len], address),
            Err(Status::Unsupported),
            "{way:?} of {len}"
        );
    }
    node.send(ep, 0, 100);
    assert!(node.ended.is_empty());
}

fn spawn_host(node: &mut Node) -> (Child, EpId, u64) {
    let (mut child, ep) = node.spawn(host);
    let address = child.recv();
    (child, ep, address)
}

#[rstest]
fn a_refusal_from_the_start_is_unsupported(#[values(libc::EPERM, libc::ENOSYS)] errno: i32) {
    Child::spawn(errno, |errno, _| {
        refuse_attach(errno);
        let mut node = open();
        let (_host, ep, address) = spawn_host(&mut node);
        assert_refused(&mut node, ep, address);
    })
    .join();
}

#[test]
fn a_refusal_that_starts_later_is_unsupported() {
    Child::spawn((), |(), _| {
        let mut node = open();
        let (_host, ep, address) = spawn_host(&mut node);
        assert_works(&mut node, ep, address);
        refuse_attach(libc::EPERM);
        assert_refused(&mut node, ep, address);
    })
    .join();
}

#[test]
fn a_refusal_for_one_peer_leaves_the_others_alone() {
    Child::spawn((), |(), _| {
        let mut node = open();
        let (mut open, open_ep) = node.spawn(|address, parent| {
            drop_privileges();
            host(address, parent);
        });
        let (mut guarded, guarded_ep) = node.spawn(|address, parent| {
            drop_privileges();
            set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
            host(address, parent);
        });
        let (open_address, guarded_address) = (open.recv(), guarded.recv());
        drop_privileges();
        assert_refused(&mut node, guarded_ep, guarded_address);
        assert_works(&mut node, open_ep, open_address);
    })
    .join();
}

/// Root may attach to anything. Without this capability it needs all of its target's, as any user does.
fn drop_privileges() {
    rucx_test::host::give_up(CapabilitySet::SYS_PTRACE);
}

#[test]
fn a_peer_that_has_it_turned_off_is_not_attached_to() {
    let mut node = open();
    let (_peer, _) = open_with(&[("TLS", "posix")], |_| {}).join(&node.iface.address());
    let ep = node.accept();
    let mut bytes = vec![0; MIB];
    assert_refused(&mut node, ep, offer(&mut bytes));
}

#[rstest]
fn a_bad_address_fails_that_operation_alone(
    #[values(Way::Get, Way::Put)] way: Way,
    #[values(8, MIB)] len: usize,
) {
    let mut node = open();
    let (_host, ep, address) = spawn_host(&mut node);
    let mut bytes = pattern::bytes(1, len);
    for bad in [0, u64::MAX - 3] {
        assert_eq!(node.copy(ep, way, &mut bytes, bad), Err(Status::InvalidAddress));
    }
    let token = node.start(ep, way, Span::new(std::ptr::null_mut(), len), address);
    assert_eq!(node.finish(token), Err(Status::InvalidAddress));
    assert_works(&mut node, ep, address);
}

#[test]
fn a_put_from_read_only_pages_arrives() {
    static READ_ONLY: [u8; MIB] = [7; MIB];
    let mut node = open();
    let (_host, ep, address) = spawn_host(&mut node);
    let token = node.start(ep, Way::Put, Span::of(&READ_ONLY), address);
    assert_eq!(node.finish(token), Ok(0));
    let mut bytes = vec![0; MIB];
    assert_eq!(node.copy(ep, Way::Get, &mut bytes, address), Ok(0));
    assert!(bytes == READ_ONLY);
}

#[test]
fn five_gibibytes_arrive() {
    const LEN: usize = 5 << 30;
    const WINDOW: usize = 16 * MIB;
    // The source is untouched but for its end. The target shows one window over and over, but for its end.
    let (source, target) = (sparse(LEN), sparse(LEN));
    let window = Memfd::new("test", WINDOW).unwrap();
    for offset in (0..LEN - WINDOW).step_by(WINDOW) {
        let (place, flags) = (target.slice(offset, WINDOW).as_ptr(), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: it replaces a part of our own mapping.
        unsafe { mm::mmap(place.cast(), WINDOW, READ_WRITE, flags | MapFlags::POPULATE, &window, 0) }
            .unwrap();
    }
    // SAFETY: the pages are ours, and nothing else touches them meanwhile.
    let end = |span: Span| unsafe { span.slice(LEN - MIB, MIB).as_mut_slice() };
    pattern::fill(2, end(source));

    let mut node = open();
    let (_peer, _) = open().join(&node.iface.address());
    let ep = node.accept();
    let token = node.start(ep, Way::Get, target, source.address() as u64);
    assert_eq!((node.finish(token), node.counter("copied_bytes")), (Ok(0), LEN as u64));
    pattern::check(2, MIB, end(target));
    for span in [source, target] {
        // SAFETY: nothing uses it any more.
        unsafe { mm::munmap(span.as_ptr().cast(), LEN) }.unwrap();
    }
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

fn sparse(len: usize) -> Span {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the kernel chooses the address.
    Span::new(
        unsafe { mm::mmap_anonymous(std::ptr::null_mut(), len, READ_WRITE, flags) }.unwrap().cast(),
        len,
    )
}
