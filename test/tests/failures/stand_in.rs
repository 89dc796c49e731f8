//! The stand-in's thread keeps out of the application's way.

use std::fs;
use std::sync::Mutex;
use std::time::Duration;

use rucx_test::{Child, host, wait};
use ucp::{Context, Serialized, Tag, Transport, Worker};

use crate::rig::config;

/// Sends a message that needs an answer to a worker that makes no call.
fn need_a_stand_in() -> [Worker; 2] {
    let context = Context::builder().config(config(Transport::Tcp, &[])).build().unwrap();
    let [a, b] = [(); 2].map(|()| Worker::new(&context).unwrap());
    let _receive = b.receive(Tag(1), vec![0; 8]);
    a.set_timeout(Some(wait::DEADLINE));
    a.connect(b.address().unwrap()).unwrap().send_sync(Tag(1), [1; 8]).wait().unwrap();
    [a, b]
}

/// A field of the status of each thread with that name.
fn field_of(name: &str, field: &str) -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let statuses = tasks.map(|task| fs::read_to_string(task.unwrap().path().join("status")).unwrap());
    let value = |status: &str, field| {
        Some(status.lines().find_map(|line| line.strip_prefix(field))?.trim().to_owned())
    };
    statuses
        .filter(|status| value(status, "Name:").unwrap() == name)
        .map(|it| value(&it, field).unwrap())
        .collect()
}

#[test]
fn one_thread_serves_all_workers_and_blocks_signals() {
    Child::spawn((), |(), _| {
        let _workers = [need_a_stand_in(), need_a_stand_in()];
        let [blocked] = &field_of("rucx-stand-in", "SigBlk:")[..] else { panic!("not one thread") };
        let blocked = u64::from_str_radix(blocked, 16).unwrap();
        for signal in
            [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGCHLD, libc::SIGPROF, libc::SIGRTMAX()]
        {
            assert_ne!(blocked & 1 << (signal - 1), 0, "signal {signal}");
        }
    })
    .join();
}

#[test]
fn it_follows_the_process_to_other_cpus() {
    Child::spawn((), |(), _| {
        let _before = need_a_stand_in();
        let (process, mut one) = (rustix::process::getpid(), rustix::thread::CpuSet::new());
        one.set(rustix::thread::sched_getcpu());
        rustix::thread::sched_setaffinity(Some(process), &one).unwrap();
        let _after = need_a_stand_in();
        let cpu = (0..rustix::thread::CpuSet::MAX_CPU).find(|&cpu| one.is_set(cpu)).unwrap();
        assert_eq!(field_of("rucx-stand-in", "Cpus_allowed_list:"), [cpu.to_string()]);
    })
    .join();
}

#[test]
fn a_forked_child_gets_one_of_its_own_and_the_parent_keeps_its() {
    Child::spawn((), |(), _| {
        for _ in 0..10 {
            let _inherited = need_a_stand_in();
            // SAFETY: the only other threads are the library's, which allow for forks.
            unsafe { host::in_fork(|| _ = need_a_stand_in()) };
        }
    })
    .join();
}

#[test]
fn it_sleeps_when_there_is_nothing_to_do() {
    Child::spawn((), |(), _| {
        let [a, b] = need_a_stand_in();
        // What it has done for a worker, however much, gives it no reason to stay up.
        let endpoint = a.connect(b.address().unwrap()).unwrap();
        (0..20_000).for_each(|_| endpoint.send(Tag(2), [1; 8]).detach().unwrap());
        wait::until("a second with no wake-up", || {
            let before = field_of("rucx-stand-in", "voluntary_ctxt_switches:");
            std::thread::sleep(Duration::from_secs(1));
            before.len() == 1 && before == field_of("rucx-stand-in", "voluntary_ctxt_switches:")
        });
    })
    .join();
}

#[test]
fn it_touches_no_buffer_once_the_process_has_begun_to_exit() {
    static WORKERS: Mutex<Option<[Worker<Serialized>; 2]>> = Mutex::new(None);
    extern "C" fn send_late() {
        let [a, b] = WORKERS.lock().unwrap().take().unwrap();
        let _receive = b.receive(Tag(1), vec![0; 8]);
        let send = a.connect(b.address().unwrap()).unwrap().send_sync(Tag(1), [1; 8]);
        wait::keep(Duration::from_millis(100), || _ = a.progress());
        host::exit_now(send.is_finished().into());
    }
    Child::spawn((), |(), _| {
        let start = || {
            let context = Context::builder().config(config(Transport::Tcp, &[])).build().unwrap();
            *WORKERS.lock().unwrap() =
                Some([(); 2].map(|()| Worker::with_mode(&context, Serialized).unwrap()));
            // SAFETY: the handler is a C function with no arguments.
            unsafe { libc::atexit(send_late) };
        };
        // SAFETY: there is no other thread that takes a lock. In the copy, this one is the main thread.
        unsafe { host::in_fork(start) };
    })
    .join();
}
