//! When the background thread runs callbacks, and what a drop or a fork does to them.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use super::*;
use crate::sys::poller::Signal;

const PATIENCE: Duration = Duration::from_secs(60);

fn eventually(condition: impl Fn() -> bool) -> bool {
    let deadline = Instant::now() + PATIENCE;
    while !condition() && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(1));
    }
    condition()
}

#[test]
fn attention_goes_up_again_only_while_the_descriptor_is_readable() {
    let signal = Signal::new().unwrap();
    let attention = Attention::new(&signal).unwrap();
    assert!(!attention.is_raised());
    signal.raise();
    assert!(eventually(|| attention.is_raised()));
    attention.rearm();
    assert!(eventually(|| attention.is_raised()));
    signal.clear();
    attention.rearm();
    assert!(!attention.is_raised());
}

#[test]
fn dropping_a_watch_waits_for_its_callback_and_frees_it() {
    let (sender, steps) = mpsc::channel();
    let watch = Watch::timer(Wait::until(Instant::now()), move || {
        sender.send("in").unwrap();
        thread::sleep(Duration::from_millis(20));
        sender.send("out").unwrap();
        Some(Wait::until(Instant::now() + PATIENCE))
    });
    assert_eq!(steps.recv_timeout(PATIENCE), Ok("in"));
    drop(watch);
    assert_eq!((steps.try_recv(), steps.try_recv()), (Ok("out"), Err(mpsc::TryRecvError::Disconnected)));
}

#[test]
fn a_detached_callback_runs_until_it_retires() {
    let (sender, runs) = mpsc::channel();
    let mut left = 3;
    let callback = move || {
        left -= 1;
        sender.send(left).unwrap();
        (left > 0).then(|| Wait::until(Instant::now()))
    };
    Watch::timer(Wait::until(Instant::now()), callback).unwrap().detach();
    assert_eq!(runs.iter().collect::<Vec<_>>(), [2, 1, 0]);
}

#[test]
fn a_callback_can_drop_its_own_watch() {
    let (give, take) = mpsc::channel::<Watch>();
    let (alive, gone) = mpsc::channel::<()>();
    let signal = Arc::new(Signal::new().unwrap());
    let callback = move |_| {
        let _ = (&alive, take.recv().map(drop));
        Some(Wait::READABLE)
    };
    give.send(Watch::new(signal.clone(), Wait::READABLE, callback).unwrap()).unwrap();
    signal.raise();
    assert_eq!(gone.recv_timeout(PATIENCE), Err(RecvTimeoutError::Disconnected));
}

#[test]
fn callbacks_run_with_signals_blocked() {
    let (sender, masks) = mpsc::channel();
    let _watch = Watch::timer(Wait::until(Instant::now()), move || {
        sender.send(std::fs::read_to_string("/proc/thread-self/status").unwrap()).unwrap();
        None
    });
    let status = masks.recv_timeout(PATIENCE).unwrap();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
    let mask = u64::from_str_radix(mask.trim(), 16).unwrap();
    assert!([libc::SIGINT, libc::SIGALRM, libc::SIGCHLD].iter().all(|signal| mask >> (signal - 1) & 1 == 1));
}

#[test]
fn a_forked_child_gets_its_own_thread_and_leaves_the_parents_alone() {
    let signal = Signal::new().unwrap();
    let attention = Attention::new(&signal).unwrap();
    // SAFETY: the child uses only the allocator, which glibc keeps usable, and this module, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        drop(attention);
        let works = Signal::new().is_ok_and(|own| {
            own.raise();
            Attention::new(&own).is_ok_and(|attention| eventually(|| attention.is_raised()))
        });
        // SAFETY: it takes no pointers.
        unsafe { libc::_exit((!works).into()) };
    }
    let mut status = -1;
    // SAFETY: `status` is writable.
    assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
    signal.raise();
    assert!(eventually(|| attention.is_raised()));
}
