//! What is found, merged and evicted.

use super::*;
use crate::support::{Pages, alone, page};

#[test]
fn an_interior_range_needs_no_new_registration() {
    alone(|| {
        let (cache, buffer) = (cache(), (0..16).collect::<Vec<u8>>());
        get(&cache, Span::of(&buffer), READ);
        for _ in 0..1000 {
            assert_eq!(sent(&cache, Span::of(&buffer[1..4])), [1, 2, 3]);
        }
        assert_eq!(hits_and_misses(&cache), (1000, 1));
    });
}

#[test]
fn a_merged_region_lives_until_its_last_user_lets_go() {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(1));
        let old = get(&cache, memory.0.slice(0, 100), READ);
        assert_eq!(get(&cache, memory.0.slice(50, 100), READ).span(), memory.0.slice(0, 150));
        assert_eq!((cache.counters().merges, cache.counters().regions, locked(&cache)), (1, 1, 250));
        drop(old);
        assert_eq!(locked(&cache), 150);
        drop(cache);
    });
}

#[test]
fn an_overlap_spreads_no_right() {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(1));
        for (offset, access) in [(0, WRITE), (50, OFFER), (120, READ)] {
            let region = get(&cache, memory.0.slice(offset, 100), access);
            assert_eq!((region.span(), region.access()), (memory.0.slice(offset, 100), access));
        }
        assert_eq!((cache.counters().merges, cache.counters().regions), (0, 3));
    });
}

#[test]
fn a_remotely_writable_key_is_exact_and_dies_with_its_user() {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(1));
        for right in [Access::REMOTE_WRITE, Access::REMOTE_ATOMIC] {
            let whole = get(&cache, memory.0, WRITE | right);
            assert_eq!(get(&cache, memory.0.slice(8, 8), WRITE | right).span(), memory.0.slice(8, 8));
            drop(whole);
            assert_eq!(locked(&cache), 0);
        }
    });
}

#[test]
fn a_neighbour_that_became_read_only_leaves_the_exact_range() {
    alone(|| {
        let (cache, memory) = (cache_on(Device { strict: true, ..Device::default() }, &[]), Pages::new(3));
        get(&cache, memory.pages(0, 2), WRITE);
        memory.protect(0, 1, libc::PROT_READ);
        assert_eq!(get(&cache, memory.pages(1, 2), WRITE).span(), memory.pages(1, 2));
        get(&cache, memory.pages(1, 2), WRITE);
        assert_eq!((cache.backend().refusals.load(Relaxed), hits_and_misses(&cache)), (1, (1, 2)));
    });
}

#[test]
fn read_only_pages_are_cached_for_reading_and_refused_for_writing() {
    alone(|| {
        let (cache, memory) = (cache_on(Device { strict: true, ..Device::default() }, &[]), Pages::new(2));
        memory.protect(0, 2, libc::PROT_READ);
        get(&cache, memory.0, OFFER);
        assert_eq!(try_get(&cache, memory.0, WRITE).unwrap_err().status(), Status::InvalidAddress);
        get(&cache, memory.0, OFFER);
        assert_eq!(hits_and_misses(&cache), (1, 2));
    });
}

#[test]
fn the_locked_memory_limit_evicts_idle_regions_and_fails_when_there_are_none() {
    alone(|| {
        let cache = cache_on(Device { limit: Some(3 * page()), ..Device::default() }, &[]);
        let memory = Pages::new(5);
        let one = |index| try_get(&cache, memory.pages(index, 1), READ);
        let oldest = one(0).unwrap();
        one(1).unwrap();
        one(2).unwrap();
        let newest = one(3).unwrap();
        assert_eq!((cache.backend().refusals.load(Relaxed), cache.counters().evictions), (1, 1));

        let survivor = one(2).unwrap();
        assert!(Arc::ptr_eq(&oldest, &one(0).unwrap()));
        assert_eq!(hits_and_misses(&cache), (2, 4));
        assert_eq!(one(4).unwrap_err().status(), Status::NoMemory);
        drop((newest, survivor));
        one(4).unwrap();
    });
}

#[test]
fn an_empty_or_wrapping_range_is_an_error() {
    let cache = cache();
    for span in [Span::EMPTY, Span::new(std::ptr::without_provenance_mut(usize::MAX - 1), 8)] {
        assert_eq!(try_get(&cache, span, READ).unwrap_err().status(), Status::InvalidParam);
    }
}

#[test]
fn a_cache_that_is_turned_off_keeps_nothing() {
    let (cache, memory) = (cache_on(Device::default(), &[("RCACHE_ENABLE", "n")]), Pages::new(1));
    get(&cache, memory.0, READ);
    get(&cache, memory.0, READ);
    assert_eq!((cache.is_enabled(), hits_and_misses(&cache), locked(&cache)), (false, (0, 2), 0));
}
