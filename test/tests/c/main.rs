//! The C ABI, as C programs see it: the tests in `test/c`, built against our headers and run on our libraries.
//!
//! `RUCX_PREFIX` names an installed tree to test; without it, the libraries are built and staged here.

mod build;
mod cuda;
mod linking;

use std::path::Path;
use std::process::Command;

use rstest::rstest;
use uct::Transport::{self, Rc, Shm, Tcp, Ud};

use build::{output, prefix, test_program, ucx_prefix};

/// Runs the tests `names` behind `command`, and checks that each of them ran and nothing else was printed.
fn run(mut command: Command, library: &str, transport: Transport, names: &[String]) {
    let (tls, devices) = match transport {
        Shm => ("sm", "lo"),
        Tcp => ("tcp", "lo"),
        Rc => ("rc_verbs,ud_verbs:aux", "rxe0:1"),
        Ud => ("ud_verbs", "rxe0:1"),
        other => panic!("{other} does not join two contexts"),
    };
    let root = if library == "rucx" { prefix().to_owned() } else { ucx_prefix() };
    command.arg(library).args(names).env("LD_LIBRARY_PATH", root.join("lib"));
    let printed = output(command.env("UCX_TLS", tls).env("UCX_NET_DEVICES", devices));
    let expected: Vec<_> = names.iter().map(|name| format!("ok {name}")).collect();
    assert_eq!(printed.lines().collect::<Vec<_>>(), expected);
}

/// The file whose tests limit their process's memory.
const NO_MEMORY: &str = "no_memory.c";
/// The file whose tests take userfaultfd away from their process.
const HOOKS: &str = "hooks.c";

/// The tests that hold for `library`, in the files of `test/c` that are `wanted`.
fn tests_in(library: &str, wanted: impl Fn(&Path) -> bool) -> Vec<String> {
    let mut names = Vec::new();
    for file in build::c_files().iter().filter(|file| wanted(file)) {
        for line in std::fs::read_to_string(file).unwrap().lines() {
            let line = if library == "rucx" { line.trim_start_matches("RUCX_") } else { line };
            names.extend(line.strip_prefix("TEST(").map(|name| name.trim_end_matches(')').to_owned()));
        }
    }
    assert!(!names.is_empty());
    names
}

/// Those that can share a process.
fn tests(library: &str) -> Vec<String> {
    tests_in(library, |file| !file.ends_with(NO_MEMORY) && !file.ends_with(HOOKS))
}

#[rstest]
fn the_c_tests_pass(#[values(Shm, Tcp, Rc, Ud)] transport: Transport) {
    run(Command::new(test_program()), "rucx", transport, &tests("rucx"));
}

#[rstest]
fn the_c_tests_are_clean_under_valgrind(#[values(Shm, Tcp)] transport: Transport) {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
    valgrind.args(["--show-leak-kinds=definite,indirect", "--errors-for-leak-kinds=definite,indirect"]);
    valgrind.arg(test_program());
    run(valgrind, "rucx", transport, &tests("rucx"));
}

#[rstest]
fn running_out_of_memory_is_an_error_or_a_wait(#[values(Shm, Tcp)] transport: Transport) {
    for name in tests_in("rucx", |file| file.ends_with(NO_MEMORY)) {
        let mut command = Command::new(test_program());
        // Or malloc would go on in the address space that it has set aside for other threads.
        command.env("MALLOC_ARENA_MAX", "1");
        run(command, "rucx", transport, &[name]);
    }
}

#[test]
fn guest_a_clients_hooks_stand_in_for_userfaultfd() {
    for name in tests_in("rucx", |file| file.ends_with(HOOKS)) {
        run(Command::new(test_program()), "rucx", Rc, &[name]);
    }
}

/// Shows that the portable tests ask for what UCX does, and that a program built on our headers runs on it.
#[test]
fn the_portable_c_tests_pass_on_ucx_too() {
    let mut command = Command::new(test_program());
    command.env("UCX_LOG_LEVEL", "fatal");
    run(command, "ucx", Tcp, &tests("ucx"));
}
