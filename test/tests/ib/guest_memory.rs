//! Registration on the kernel's own verbs.

use std::io::{Read, Seek};
use std::process::Stdio;

use rstest::rstest;
use rucx_test::{Child, Node, assert_says, pattern};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use ucs::Status;
use ucs::mem::{Access, Span};
use uct::{Ep, Local, RegisterFlags};

use crate::pages::Pages;
use crate::rig::{RcNode, local, open, register, remote, soft_roce};

const PLAIN: RegisterFlags = RegisterFlags::empty();
const MIB: usize = 1 << 20;

fn pair() -> (Node, Node) {
    (open(soft_roce()), open(soft_roce()))
}

/// Registers `span` as a sender would, and sends it with no copy.
fn send_in_place(node: &mut Node, ep: uct::EpId, span: Span) {
    let registration = register(&*node.md, span, Access::LOCAL_READ, PLAIN).unwrap();
    // SAFETY: the span outlives the post.
    node.run(ep, |ep, token| unsafe { ep.send_zcopy(b"", local(span, &registration), token) }).unwrap();
}

#[test]
fn read_only_pages_are_sent_and_read_in_place_but_never_made_writable() {
    let ((mut a, mut b), pages) = (pair(), Pages::read_only(1, MIB));
    let (ours, theirs) = a.link(&mut b);
    send_in_place(&mut a, ours, pages.0.slice(0, 8192));
    b.expect(theirs, 1, 8192);
    let offer = register(&*a.md, pages.0, Access::REMOTE_READ, PLAIN).unwrap();
    pattern::check(1, MIB, &b.read(theirs, remote(pages.0, &offer), MIB).unwrap());
    assert_eq!((a.md.counters().registrations, a.md.counters().failures), (2, 0));
    assert_says(
        &register(&*a.md, pages.0, Access::LOCAL_WRITE, PLAIN).unwrap_err(),
        &["mapped and writable"],
    );
}

/// Hits are counted in a process of their own: the cache is bypassed while another thread is slow to unmap.
#[test]
fn a_thousand_sends_from_one_buffer_and_its_parts_register_it_once() {
    Child::spawn((), |(), _| {
        let ((mut a, mut b), pages) = (pair(), Pages::new(1, 4096));
        let (ours, theirs) = a.link(&mut b);
        // In batches, since each round trip costs an emulated guest several context switches.
        for lens in Vec::from_iter((25..1025).rev()).chunks(100) {
            let mut post = |len| {
                let span = pages.0.slice(0, len);
                let registration = register(&*a.md, span, Access::LOCAL_READ, PLAIN).unwrap();
                // Only the receiver's polling gives credit back.
                let token = a.get("room to post", |a| {
                    b.round();
                    // SAFETY: the pages and the registration outlive the post.
                    a.post_if_room(ours, |ep, token| unsafe {
                        ep.send_zcopy(b"", local(span, &registration), token)
                    })
                });
                (token, registration)
            };
            for (token, _registration) in Vec::from_iter(lens.iter().map(|&len| post(len))) {
                assert_eq!(a.finish(token), Ok(0));
            }
            lens.iter().for_each(|&len| b.expect(theirs, 1, len));
            b.round();
        }
        assert_eq!((a.md.counters().registrations, a.md.counters().hits), (1, 999));
    })
    .join();
}

#[rstest]
#[case::mapped_over(true)]
#[case::discarded(false)]
fn the_new_bytes_arrive_from_a_buffer_that_was(#[case] mapped_over: bool) {
    Child::spawn(mapped_over, |mapped_over, _| {
        let ((mut a, mut b), pages) = (pair(), Pages::new(0, 8192));
        let (ours, theirs) = a.link(&mut b);
        for seed in 1..=5 {
            if mapped_over {
                pages.replace()
            } else {
                pages.discard()
            }
            pages.fill(seed);
            for _ in 0..2 {
                send_in_place(&mut a, ours, pages.0);
                b.expect(theirs, seed, 8192);
            }
        }
        assert_eq!((a.md.counters().registrations, a.md.counters().hits), (5, 5));
    })
    .join();
}

#[test]
fn private_huge_pages_are_cached_until_they_are_discarded() {
    Child::spawn((), |(), _| {
        let ((mut a, mut b), pages) = (pair(), Pages::huge(0, 2 * MIB));
        let (ours, theirs) = a.link(&mut b);
        for seed in 1..=3 {
            pages.discard();
            pages.fill(seed);
            for _ in 0..2 {
                send_in_place(&mut a, ours, pages.0.slice(0, 8192));
                b.expect(theirs, seed, 8192);
            }
        }
        assert_eq!((a.md.counters().registrations, a.md.counters().hits), (3, 3));
    })
    .join();
}

#[test]
fn a_key_stops_working_when_its_registration_is_dropped() {
    let ((mut a, mut b), pages) = (pair(), Pages::new(1, 4096));
    let (ep, _) = a.link(&mut b);
    let target = remote(pages.0, &register(&*b.md, pages.0, Access::REMOTE_WRITE, PLAIN).unwrap());
    let source = Pages::new(2, 4096);
    let key = register(&*a.md, source.0, Access::LOCAL_READ, PLAIN).unwrap();
    let source: Local<'_> = local(source.0, &key);
    // SAFETY: the source outlives the post.
    assert_eq!(a.run(ep, |ep, token| unsafe { ep.put(source, target, token) }), Err(Status::InvalidAddress));
    assert_says(&a.failure(ep), &["rxe0:1 to", "GID 10.", "remote access error"]);
    pages.check(1);
}

#[test]
fn at_the_locked_memory_limit_the_cache_evicts_and_then_one_warning_names_ulimit() {
    let mut log = std::fs::File::from(memfd_create("log", MemfdFlags::CLOEXEC).unwrap());
    let stderr = Stdio::from(log.try_clone().unwrap());
    let mut child = Child::spawn_with(
        |command| _ = command.stderr(stderr),
        (),
        |(), _| {
            ucs::log::init(ucs::log::Level::Warn);
            let mut sets = capabilities(None).unwrap();
            sets.effective.remove(CapabilitySet::IPC_LOCK);
            set_capabilities(None, sets).unwrap();
            let limit = Some(16 * MIB as u64);
            setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();

            let (mut a, mut b) = pair();
            let (ours, theirs) = a.link(&mut b);
            let buffers = [1, 2, 3].map(|seed| Pages::new(seed, 6 * MIB));
            buffers
                .iter()
                .for_each(|pages| _ = register(&*a.md, pages.0, Access::LOCAL_READ, PLAIN).unwrap());
            assert!(a.md.counters().failures > 0 && a.md.counters().evictions > 0, "{:?}", a.md.counters());

            let huge = Pages::new(4, 17 * MIB);
            for _ in 0..3 {
                let error = register(&*a.md, huge.0, Access::LOCAL_READ, PLAIN).unwrap_err();
                assert_eq!(error.status(), Status::NoMemory);
                assert_says(&error, &["16384 KiB", "ulimit -l"]);
            }
            a.send(ours, 5, 8000);
            b.expect(theirs, 5, 8000);
        },
    );
    let finished = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        rucx_test::wait::until("the child to finish", || child.is_finished());
    }));
    let mut text = String::new();
    log.rewind().and_then(|()| log.read_to_string(&mut text)).unwrap();
    assert!(finished.is_ok() && text.lines().count() == 1 && text.contains("ulimit -l"), "{text}");
}
