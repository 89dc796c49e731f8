//! The cache as a guest: limits on mappings, memory that cannot be watched, seccomp, signals and `fork`.

use std::fs;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::replaced::{Way, replace};
use super::*;
use crate::support::{Pages, alone, page};

fn mappings() -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().count()
}

fn assert_works_uncached(cache: &Cache<Device>, memory: &Pages) {
    for round in 1..4 {
        memory.fill(round);
        assert_eq!(sent(cache, memory.0), vec![round; memory.0.len()]);
    }
}

#[test]
fn watching_100_000_regions_leaves_the_count_of_mappings_bounded() {
    alone(|| {
        // A page lies between any two, so watching just their pages would split the mapping at each.
        let (cache, memory) = (cache(), Pages::new(200_000));
        let spans = || (0..100_000).map(|index| memory.0.slice(2 * index * page(), 8));
        let before = mappings();
        spans().chain(spans()).for_each(|span| drop(get(&cache, span, READ)));
        assert_eq!((cache.counters().regions, hits_and_misses(&cache)), (100_000, (100_000, 100_000)));
        assert!(mappings() <= before + 2 * 256 + 8, "from {before} to {}", mappings());
    });
}

#[test]
fn watching_a_heap_as_it_grows_leaves_the_count_of_mappings_bounded() {
    alone(|| {
        let (cache, before) = (cache(), mappings());
        let allocate = |_| {
            let buffer = vec![1_u8; 200];
            get(&cache, Span::of(&buffer), READ);
            buffer
        };
        let buffers: Vec<_> = (0..100_000).map(allocate).collect();
        assert_eq!(cache.counters().regions, buffers.len());
        assert!(mappings() <= before + 2 * 256 + 16, "from {before} to {}", mappings());
    });
}

#[test]
fn files_and_shared_memory_work_uncached() {
    let cache = cache();
    let file = memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, page() as u64).unwrap();
    assert_works_uncached(&cache, &Pages::with(1, libc::MAP_SHARED, file.as_raw_fd()));
    assert_works_uncached(&cache, &Pages::with(1, libc::MAP_PRIVATE, file.as_raw_fd()));
    assert_works_uncached(&cache, &Pages::with(1, libc::MAP_SHARED | libc::MAP_ANONYMOUS, -1));
    assert_eq!((hits_and_misses(&cache), locked(&cache)), ((0, 9), 0));
}

/// Has another userfaultfd watch `pages`, and says whether it could.
fn is_free_to_watch(pages: Span) -> bool {
    // SAFETY: the arrays are `struct uffdio_api` and `struct uffdio_register`; nothing gets protected.
    unsafe {
        let other = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | 1) as i32;
        assert_eq!(libc::ioctl(other, 0xc018_aa3f, &mut [0xaa_usize, 0, 0]), 0);
        libc::ioctl(other, 0xc020_aa00, &mut [pages.address(), pages.len(), 2, 0]) == 0
    }
}

#[test]
fn memory_of_another_userfaultfd_works_uncached() {
    alone(|| {
        let (cache, memory) = (cache(), Pages::new(1));
        assert!(is_free_to_watch(memory.0));
        assert_works_uncached(&cache, &memory);
        assert_eq!((hits_and_misses(&cache), locked(&cache)), ((0, 3), 0));
    });
}

#[test]
fn only_the_pages_that_were_sent_are_watched_and_only_while_there_is_a_cache() {
    alone(|| {
        let (first, second, memory) = (cache(), cache(), Pages::new(3));
        [&first, &second].into_iter().for_each(|cache| drop(get(cache, memory.pages(1, 1), READ)));
        drop(first);
        assert_eq!([0, 1, 2].map(|page| is_free_to_watch(memory.pages(page, 1))), [true, false, true]);
        drop(second);
        assert!(is_free_to_watch(memory.pages(1, 1)));
    });
}

#[test]
fn where_userfaultfd_is_refused_a_program_that_reports_its_unmappings_gets_a_cache() {
    alone(|| {
        refuse_userfaultfd();
        ucs::rcache::unmappings_are_reported(true);
        let (cache, memory) = (cache(), Pages::new(1));
        for round in 1..4 {
            ucs::rcache::memory_unmapped(memory.0.address(), page());
            replace(memory.0, Way::MapFixed);
            memory.fill(round);
            assert_eq!([sent(&cache, memory.0)[0], sent(&cache, memory.0)[0]], [round; 2]);
        }
        assert_eq!(hits_and_misses(&cache), (3, 3));
        ucs::rcache::unmappings_are_reported(false);
        assert_works_uncached(&cache, &memory);
        ucs::rcache::unmappings_are_reported(true);
        assert_eq!(sent(&cache, memory.0)[0], 3);
        assert_eq!(hits_and_misses(&cache), (3, 7));
    });
}

/// Makes `userfaultfd` fail in this thread, as container runtimes do.
fn refuse_userfaultfd() {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_userfaultfd as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program is as long as it says.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as usize, &program) };
    assert_eq!(result, 0);
}

#[test]
fn where_userfaultfd_is_refused_it_works_uncached_unless_told_to_insist() {
    alone(|| {
        refuse_userfaultfd();
        assert_eq!(ucs::rcache::probe().unwrap_err().status(), Status::Unsupported);
        let cache = Cache::new(Device::default(), &Options::default()).unwrap();
        assert_works_uncached(&cache, &Pages::new(1));
        assert_eq!((cache.is_enabled(), hits_and_misses(&cache)), (false, (0, 3)));
        ucs::rcache::memory_unmapped(page(), page());

        let mut options = Options::default();
        options.set("RCACHE_ENABLE", "yes").unwrap();
        let error = Cache::new(Device::default(), &options).unwrap_err().to_string();
        assert!(error.starts_with("UCX_RCACHE_ENABLE=yes: cannot watch memory with userfaultfd"), "{error}");
    });
}

#[test]
fn the_monitor_takes_no_signal() {
    ucs::rcache::probe().unwrap();
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let monitors: Vec<_> = statuses.filter(|status| status.contains("rucx-unmap")).collect();
    assert_eq!(monitors.len(), 1);
    let blocked = monitors[0].lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
    let blocked = u64::from_str_radix(blocked.trim(), 16).unwrap();
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGCHLD, libc::SIGUSR1, libc::SIGRTMIN()]
    {
        assert_eq!(blocked >> (signal - 1) & 1, 1, "signal {signal}");
    }
}

#[test]
fn a_forked_child_gets_no_stale_hit_and_can_have_a_cache_of_its_own() {
    alone(|| {
        let (inherited, memory) = (cache(), Pages::new(1));
        get(&inherited, memory.0, READ);
        // SAFETY: the other threads hold no lock that the child needs, and it never returns.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let checks = std::panic::AssertUnwindSafe(|| {
                assert_works_uncached(&inherited, &memory);
                let own = cache();
                for round in 1..4 {
                    replace(memory.0, Way::MapFixed);
                    memory.fill(round);
                    assert_eq!([sent(&own, memory.0)[0], sent(&own, memory.0)[0]], [round; 2]);
                }
                assert_eq!(hits_and_misses(&own), (3, 3));
                let parents = Arc::clone(&inherited.backend().locked);
                drop(inherited);
                assert_eq!(parents.load(Relaxed), page(), "the child deregistered its parent's memory");
            });
            // SAFETY: it ends the child.
            unsafe { libc::_exit(std::panic::catch_unwind(checks).is_err().into()) };
        }
        let mut status = -1;
        // SAFETY: `status` is a local.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        get(&inherited, memory.0, READ);
        assert_eq!(hits_and_misses(&inherited), (1, 1));
    });
}
