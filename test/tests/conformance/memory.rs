//! Registration, and the rights that it grants.

use std::ptr;

use rstest::rstest;
use rstest_reuse::apply;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
use ucs::mem::Span;
use uct::{Access, Md, RegisterFlags, RegisterRequest, Registration, Transport};

use crate::rig::Rig;
use crate::subject::*;

/// Pages that are never unmapped.
fn pages(protection: ProtFlags) -> Span {
    const LEN: usize = 1 << 16;
    // SAFETY: a new mapping, wherever the kernel likes.
    Span::new(
        unsafe { mmap_anonymous(ptr::null_mut(), LEN, protection, MapFlags::PRIVATE) }.unwrap().cast(),
        LEN,
    )
}

fn register(md: &dyn Md, span: Span, required: Access, desired: Access) -> ucs::Result<Registration> {
    let mut request = RegisterRequest::new(required, RegisterFlags::empty());
    request.desired = desired;
    // SAFETY: the pages stay mapped, and nothing is posted on them.
    unsafe { md.register(span, request) }
}

#[apply(every_transport)]
fn each_required_right_is_granted_with_a_key_for_every_byte(subject: Subject) {
    let (rig, node) = Rig::single(subject);
    let span = pages(ProtFlags::READ | ProtFlags::WRITE).slice(3, 10_000);
    for right in Access::all().iter().chain([Access::all()]) {
        let registration = register(&*rig.nodes[node].md, span, right, Access::empty()).unwrap();
        assert!(registration.granted.contains(right));
        for key in [registration.local_key, registration.remote_key] {
            assert!(key.at(span.address() as u64).is_some() && key.at(span.end() as u64 - 1).is_some());
        }
    }
}

#[apply(every_transport)]
fn on_read_only_pages_a_desired_right_to_write_is_dropped_and_a_required_one_fails(subject: Subject) {
    let (rig, node) = Rig::single(subject);
    let (md, span) = (&*rig.nodes[node].md, pages(ProtFlags::READ));
    let reading = Access::LOCAL_READ | Access::REMOTE_READ;
    let granted = register(md, span, reading, Access::WRITING).unwrap().granted;
    let writing = register(md, span, Access::LOCAL_WRITE, Access::empty());
    let verbs = matches!(subject.transport(), Transport::Rc | Transport::Ud) || subject == SimVerbs;
    assert_eq!(md.attr().needs_registration, verbs);
    if md.attr().needs_registration {
        assert_eq!(granted, reading);
        assert!(writing.is_err());
        assert!(md.counters().registrations > 0 && md.counters().failures > 0);
    } else {
        assert_eq!(granted, Access::all());
        assert!(writing.is_ok());
    }
}
