//! Page protection and the element pool.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ucs::Status;
use ucs::mem::protection::allowed;
use ucs::mem::{Access, Pool, PoolParams, Span};

use crate::support::{Pages, alone, page};

#[test]
fn a_span_allows_what_its_weakest_page_does() {
    let memory = Pages::new(4);
    memory.protect(1, 1, libc::PROT_READ);
    memory.protect(3, 1, libc::PROT_NONE);
    let reading = Access::LOCAL_READ | Access::REMOTE_READ;
    assert_eq!(allowed(memory.pages(0, 1)).unwrap(), Access::all());
    assert_eq!(allowed(memory.0.slice(0, page() + 1)).unwrap(), reading);
    assert_eq!(allowed(memory.pages(0, 3)).unwrap(), reading);
    assert_eq!(allowed(memory.0).unwrap(), Access::empty());
    assert_eq!(allowed(Span::of(b"a constant")).unwrap(), reading);
    assert_eq!(allowed(Span::EMPTY).unwrap(), Access::all());
}

#[test]
fn a_hole_is_an_error_that_gives_its_address() {
    alone(|| {
        let memory = Pages::new(3);
        let hole = memory.pages(1, 1);
        drop(Pages(hole));
        let error = allowed(memory.0).unwrap_err();
        assert_eq!(error.status(), Status::InvalidAddress);
        assert_eq!(error.to_string(), format!("no memory is mapped at {:#x}", hole.address()));
        assert!(allowed(Span::new(std::ptr::null_mut(), usize::MAX)).is_err());
    });
}

fn params(change: impl FnOnce(&mut PoolParams)) -> PoolParams {
    let mut params = PoolParams::default();
    change(&mut params);
    params
}

#[test]
fn an_element_is_initialised_once_comes_back_untouched_and_is_cleaned_up_once() {
    static INITS: AtomicUsize = AtomicUsize::new(0);
    static CLEANUPS: AtomicUsize = AtomicUsize::new(0);
    let shared = Arc::new(());
    let for_init = Arc::clone(&shared);
    let init = move |trailer: NonNull<u8>| {
        // SAFETY: the trailer has 5 bytes.
        unsafe { trailer.add(4).write(7) };
        INITS.fetch_add(1, Relaxed);
        Arc::clone(&for_init)
    };
    let params = params(|params| (params.trailer, params.chunk) = (5, 4));
    let mut pool = Pool::new(params, init, |_| _ = CLEANUPS.fetch_add(1, Relaxed)).unwrap();

    let next = pool.peek().unwrap();
    let element = pool.get().unwrap();
    assert_eq!(element, next);
    let trailer = Pool::trailer(element).cast::<[u8; 5]>();
    // SAFETY: the element is ours until it is put, and again after `get`.
    unsafe {
        assert_eq!(trailer.replace([1; 5]), [0, 0, 0, 0, 7]);
        pool.put(element);
        assert_eq!((pool.peek(), pool.get()), (Ok(element), Ok(element)));
        assert_eq!(trailer.read(), [1; 5]);
    }
    assert_eq!((INITS.load(Relaxed), CLEANUPS.load(Relaxed), pool.in_use()), (4, 0, 1));
    drop(pool);
    assert_eq!((CLEANUPS.load(Relaxed), Arc::strong_count(&shared)), (4, 1));
}

#[test]
fn elements_are_aligned_and_apart_up_to_the_limit() {
    let params =
        params(|params| (params.trailer, params.align, params.chunk, params.max) = (130, 128, 3, 10));
    let mut pool = Pool::new(params, |_| 0_u64, |_| ()).unwrap();
    let addresses: BTreeSet<_> = (0..10).map(|_| pool.get().unwrap().addr().get()).collect();
    assert_eq!((addresses.len(), pool.get()), (10, Err(Status::NoResource)));
    assert!(addresses.iter().all(|address| address % 128 == 0));
    assert!(addresses.iter().is_sorted_by(|&low, &high| low + 138 <= *high));
}

#[test]
fn a_pool_that_cannot_be_is_an_error() {
    for bad in [params(|p| p.align = 3), params(|p| p.chunk = 0), params(|p| p.trailer = usize::MAX)] {
        assert_eq!(Pool::new(bad, |_| 0, |_| ()).unwrap_err().status(), Status::InvalidParam);
    }
    let mut huge = Pool::new(params(|params| params.trailer = 1 << 60), |_| 0, |_| ()).unwrap();
    assert_eq!(huge.get(), Err(Status::NoMemory));
}

#[test]
fn a_shared_file_keeps_its_bytes_when_it_is_mapped_in_huge_pages() {
    use ucs::sys::memfd::{HUGE_PAGE, Memfd};

    let file = Memfd::new("huge", 3 * HUGE_PAGE).unwrap();
    file.write(HUGE_PAGE + 1, b"!").unwrap();
    let mapping = file.map_huge(HUGE_PAGE, HUGE_PAGE + 5).unwrap();
    // SAFETY: nothing else has the pages.
    assert_eq!(unsafe { &mapping.span().as_slice()[..3] }, b"\0!\0");
}
