//! However a buffer's pages are replaced, the new bytes are sent.

use std::sync::atomic::AtomicBool;
use std::{ptr, thread};

use rstest::rstest;
use ucs::rcache::memory_unmapped;

use super::*;
use crate::support::{ANONYMOUS, Pages, READ_WRITE, alone, page};

#[derive(Clone, Copy, Debug)]
pub enum Way {
    Munmap,
    MapFixed,
    RawMapFixed,
    RawMunmap,
    MremapAway,
    MremapAwayLeavingTheMapping,
    MremapOver,
    DontNeed,
    Free,
    Hook,
}

/// Puts other pages under `span`, which is part of a [`Pages`].
pub fn replace(span: Span, way: Way) {
    let (at, len) = (span.as_ptr().cast::<libc::c_void>(), span.len());
    let (fixed, moved) = (ANONYMOUS | libc::MAP_FIXED, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
    let other = Pages::new(len / page());
    // SAFETY: nothing borrows either range, and no other thread maps memory meanwhile.
    unsafe {
        let map = || assert_eq!(libc::mmap(at, len, READ_WRITE, fixed, -1, 0), at);
        let raw_map =
            || assert_eq!(libc::syscall(libc::SYS_mmap, at, len, READ_WRITE, fixed, -1, 0_usize), at as _);
        let remap =
            |from, flags, to: *mut libc::c_void| assert_eq!(libc::mremap(from, len, len, flags, to), to);
        match way {
            Way::Munmap => {
                assert_eq!(libc::munmap(at, len), 0);
                map();
            }
            Way::MapFixed => map(),
            Way::RawMapFixed => raw_map(),
            Way::RawMunmap => {
                assert_eq!(libc::syscall(libc::SYS_munmap, at, len), 0);
                raw_map();
            }
            Way::MremapAway => {
                remap(at, moved, other.0.as_ptr().cast());
                map();
            }
            Way::MremapAwayLeavingTheMapping => {
                remap(at, moved | libc::MREMAP_DONTUNMAP, other.0.as_ptr().cast())
            }
            Way::MremapOver => {
                remap(other.0.as_ptr().cast(), moved, at);
                std::mem::forget(other);
            }
            Way::DontNeed => assert_eq!(libc::madvise(at, len, libc::MADV_DONTNEED), 0),
            Way::Free => assert_eq!(libc::madvise(at, len, libc::MADV_FREE), 0),
            Way::Hook => memory_unmapped(span.address(), len),
        }
    }
}

#[rstest]
fn the_new_bytes_are_sent_and_the_neighbours_stay_cached(
    #[values(
        Way::Munmap,
        Way::MapFixed,
        Way::RawMapFixed,
        Way::RawMunmap,
        Way::MremapAway,
        Way::MremapAwayLeavingTheMapping,
        Way::MremapOver,
        Way::DontNeed,
        Way::Free,
        Way::Hook
    )]
    way: Way,
) {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(5));
        let spans = [memory.pages(0, 1), memory.pages(1, 3), memory.pages(4, 1)];
        // Several rounds, because the replacement has to be watched in its turn.
        for round in 0..4 {
            memory.fill(round);
            assert_eq!(sent(&cache, spans[1]), vec![round; 3 * page()]);
            spans.iter().for_each(|&span| drop(get(&cache, span, READ)));
            replace(memory.pages(2, 1), way);
        }
        assert_eq!(hits_and_misses(&cache), (4 + 2 * 3, 4 + 2));
    });
}

#[test]
fn the_new_bytes_are_sent_after_the_heap_shrinks_and_grows() {
    alone(|| {
        let cache = cache();
        let len = 2 * page();
        for round in 1..4 {
            // SAFETY: the bytes lie past all that the allocator has, and its main arena is idle.
            unsafe {
                let span = Span::new(libc::sbrk(len as _).cast(), len);
                span.as_mut_slice().fill(round);
                assert_eq!(sent(&cache, span), vec![round; len]);
                assert_eq!(sent(&cache, span), vec![round; len]);
                assert_eq!(libc::sbrk(-(len as isize)) as usize, span.end());
            }
        }
        assert_eq!(hits_and_misses(&cache), (3, 3));
    });
}

#[test]
fn freed_memory_is_unpinned_without_another_request() {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(1));
        get(&cache, memory.0, READ);
        drop(memory);
        while locked(&cache) > 0 {
            cache.release_stale();
            thread::yield_now();
        }
        assert_eq!((cache.counters().invalidations, cache.counters().regions), (1, 0));
    });
}

#[test]
fn a_change_that_the_journal_lost_still_counts() {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(1));
        get(&cache, memory.0, READ);
        replace(memory.0, Way::MapFixed);
        memory.fill(1);
        (0..10_000).for_each(|_| memory_unmapped(8, 8));
        assert_eq!(sent(&cache, memory.0), vec![1; page()]);
        assert_eq!(sent(&cache, memory.0), vec![1; page()]);
        assert_eq!(hits_and_misses(&cache), (1, 2));
    });
}

#[test]
fn a_neighbour_replaced_during_a_merge_is_not_cached() {
    alone(|| {
        static ARMED: AtomicBool = AtomicBool::new(false);
        let memory = Pages::new(3);
        let neighbour = memory.pages(0, 1);
        let meanwhile = move || {
            if ARMED.swap(false, Relaxed) {
                // The hook, because its change is in the journal by the time it returns.
                replace(neighbour, Way::Hook);
                // SAFETY: nothing borrows the page.
                unsafe { neighbour.as_mut_slice() }.fill(1);
            }
        };
        let cache = cache_on(Device { meanwhile: Some(Box::new(meanwhile)), ..Device::default() }, &[]);
        get(&cache, memory.pages(0, 2), READ);
        ARMED.store(true, Relaxed);
        assert_eq!(get(&cache, memory.pages(1, 2), READ).span(), memory.0);
        assert_eq!(sent(&cache, neighbour), vec![1; page()]);
    });
}

#[test]
fn threads_that_reuse_each_others_addresses_never_get_a_stale_hit() {
    const THREADS: usize = 4;
    const ROUNDS: usize = 2000;
    alone(|| {
        let cache = cache();
        let run = |thread: usize| {
            let round = |round: usize| {
                let memory = Pages::new(1);
                let (token, span) = (thread * ROUNDS + round, memory.0.slice(0, size_of::<usize>()));
                // SAFETY: the page is this thread's.
                unsafe { ptr::write(span.as_ptr().cast(), token) };
                assert_eq!(sent(&cache, span), token.to_ne_bytes());
                assert_eq!(sent(&cache, span), token.to_ne_bytes());
                span.address()
            };
            (0..ROUNDS).map(round).collect::<std::collections::BTreeSet<_>>()
        };
        let addresses = thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|thread| scope.spawn(move || run(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
        });
        assert!(
            addresses[1..].iter().any(|other| !other.is_disjoint(&addresses[0])),
            "no address was reused"
        );
        assert!(cache.counters().hits > (THREADS * ROUNDS / 2) as u64, "{:?}", cache.counters());
    });
}
