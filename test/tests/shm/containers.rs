//! Processes that share only some of their namespaces, and what they leave in `/dev/shm`.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, io};

use rstest::rstest;
use rucx_test::child::Body;
use rucx_test::{Channel, Child, Node, assert_says, host, wait};
use ucs::Status;
use uct::{EpId, Iface};

use crate::rig::{MIB, ShmNode, open, open_with, sleepy};

const ALL: i32 = libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;

/// A child with new namespaces of these kinds. Killing it kills whatever is in its PID namespace. It mounts its own
/// `/proc`, so call this only after [`host::private_folder`], which keeps mounts from spreading.
fn contained(namespaces: i32, address: Vec<u8>, body: Body<Vec<u8>>) -> Child {
    let confine = |command: &mut Command| {
        // SAFETY: the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                if libc::unshare(namespaces | if namespaces == 0 { 0 } else { libc::CLONE_NEWNS }) != 0 {
                    return Err(io::Error::last_os_error());
                }
                // Only a child enters a new PID namespace.
                let (inner, mut status) =
                    (if namespaces & libc::CLONE_NEWPID == 0 { 0 } else { libc::fork() }, -1);
                if inner != 0 {
                    libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0);
                    libc::waitpid(inner, &mut status, 0);
                    libc::_exit(i32::from(status != 0));
                }
                if namespaces & libc::CLONE_NEWPID != 0 {
                    libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                    libc::mount(c"proc".as_ptr(), c"/proc".as_ptr(), c"proc".as_ptr(), 0, std::ptr::null());
                }
                Ok(())
            });
        }
    };
    Child::spawn_with(confine, address, body)
}

fn len(seed: u64) -> usize {
    seed as usize * 997 % 30_000
}

/// Enough for both directions to move to rings.
const ROUNDS: u64 = 100;

/// Sleeps, and answers each message of the connection that it accepts.
fn server(_: Vec<u8>, parent: &mut Channel) {
    let mut node = sleepy();
    parent.send(&node.iface.address());
    let ep = node.accept();
    for seed in 0..ROUNDS {
        node.expect(ep, seed, len(seed));
        node.send(ep, seed, len(seed));
    }
    parent.recv::<()>();
}

fn converse(address: &[u8]) -> (Node, EpId) {
    let (mut node, ep) = sleepy().join(address);
    for seed in 0..ROUNDS {
        node.send(ep, seed, len(seed));
        node.expect(ep, seed, len(seed));
    }
    (node, ep)
}

fn names() -> usize {
    fs::read_dir("/dev/shm").unwrap().count()
}

#[rstest]
#[case::an_ipc_namespace(ALL & !libc::CLONE_NEWIPC)]
#[case::a_pid_namespace(ALL & !libc::CLONE_NEWPID)]
#[case::only_dev_shm(ALL)]
fn sleepers_meet_and_see_each_other_die_if_they_share(
    #[case] namespaces: i32,
    #[values(false, true)] client_is_contained: bool,
) {
    Child::spawn((namespaces, client_is_contained), |(namespaces, client_is_contained), _| {
        host::private_folder(c"/dev/shm", 64 * MIB);
        let mut server = contained(namespaces, Vec::new(), server);
        let mut client =
            contained(if client_is_contained { namespaces } else { 0 }, server.recv(), |address, parent| {
                let (mut node, ep) = converse(&address);
                assert_eq!(node.counter("rings_lent"), 1);
                parent.send(&());
                assert_says(&node.failure(ep), &["has exited or was killed"]);
                parent.send(&());
            });
        client.recv::<()>();
        server.kill();
        let killed = Instant::now();
        client.recv::<()>();
        assert!(killed.elapsed() < Duration::from_secs(5));
        client.join();
    })
    .join();
}

#[test]
fn a_name_goes_at_exit_and_that_of_a_killed_process_when_the_next_one_starts() {
    Child::spawn((), |(), _| {
        host::private_folder(c"/dev/shm", 64 * MIB);
        let start = || {
            let mut child = contained(ALL, Vec::new(), |_, parent| {
                std::mem::forget(open());
                parent.send(&());
                parent.recv::<()>();
            });
            child.recv::<()>();
            child
        };
        let (mut exiting, mut killed, _living) = (start(), start(), start());
        assert_eq!(names(), 3);
        exiting.send(&());
        exiting.join();
        killed.kill();
        assert_eq!(names(), 2);
        wait::until("the orphan to be removed", || {
            Child::spawn((), |(), _| drop(open())).join();
            names() == 1
        });
    })
    .join();
}

#[test]
fn a_process_of_the_host_has_a_name_only_if_it_is_asked_to_and_a_container_is_told_so() {
    Child::spawn((), |(), _| {
        host::private_folder(c"/dev/shm", 64 * MIB);
        let nameless = open_with(&[("SHM_NAMED", "n")], |_| {});
        assert_eq!(names(), 0);
        contained(ALL, nameless.iface.address(), |address, _| {
            let error = open().connect(&address, b"").unwrap_err();
            assert_eq!(error.status(), Status::Unreachable);
            assert_says(&error, &["UCX_SHM_NAMED=y"]);
        })
        .join();
        let mut named = open_with(&[("SHM_NAMED", "y")], |_| {});
        let client = contained(ALL, named.iface.address(), |address, _| {
            let (mut node, ep) = open().join(&address);
            node.send(ep, 1, 8);
        });
        let ep = named.accept();
        named.expect(ep, 1, 8);
        client.join();
        drop(named);
        assert_eq!(names(), 0);
    })
    .join();
}

#[rstest]
#[case::for_nothing(8 << 10, false)]
#[case::for_less_than_a_queue(MIB, false)]
#[case::for_the_queues_and_no_ring(4 * MIB, true)]
fn where_only_dev_shm_is_shared_it_gives_no_sigbus_though_it_has_room(
    #[case] bytes: usize,
    #[case] meets: bool,
) {
    Child::spawn((bytes, meets), |(bytes, meets), _| {
        host::private_folder(c"/dev/shm", bytes);
        let mut server = contained(ALL, Vec::new(), server);
        let address: Vec<u8> = server.recv();
        if meets {
            assert!(converse(&address).0.counter("queued_messages") == ROUNDS);
        } else {
            assert_says(&open().connect(&address, b"").unwrap_err(), &["/dev/shm"]);
        }
    })
    .join();
}

#[test]
fn another_user_can_attach_neither_kind_of_memory() {
    Child::spawn((), |(), _| {
        host::private_folder(c"/dev/shm", 64 * MIB);
        let _node = open_with(&[("SHM_NAMED", "y")], |_| {});
        let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
        let fields = segments.lines().map(|line| Vec::from_iter(line.split_whitespace()));
        let ours: Vec<i32> = fields
            .filter(|it| it[4] == std::process::id().to_string())
            .map(|it| it[1].parse().unwrap())
            .collect();
        let path = fs::read_dir("/dev/shm").unwrap().next().unwrap().unwrap().path();
        // SAFETY: the calls take no pointers, and the second maps nothing.
        unsafe {
            assert_eq!((libc::seteuid(65534), ours.len()), (0, 1));
            assert_eq!(libc::shmat(ours[0], std::ptr::null(), libc::SHM_RDONLY) as isize, -1);
        }
        assert_eq!(io::Error::last_os_error().kind(), io::ErrorKind::PermissionDenied);
        assert_eq!(fs::File::open(path).unwrap_err().kind(), io::ErrorKind::PermissionDenied);
    })
    .join();
}

#[test]
fn without_system_v_memory_the_processes_of_a_host_still_meet() {
    let mut server = Child::spawn(Vec::new(), |none, parent| {
        rucx_test::seccomp::refuse(&[libc::SYS_shmget], libc::ENOSPC);
        server(none, parent);
    });
    converse(&server.recv::<Vec<u8>>());
}
