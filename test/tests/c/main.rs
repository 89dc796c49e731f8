//! The C ABI, as C programs see it: the tests in `test/c`, built against our headers and run on our libraries.
//!
//! `RUCX_PREFIX` names an installed tree to test; without it, the libraries are built and staged here.

mod build;
mod linking;

use std::path::Path;
use std::process::Command;

use rstest::rstest;
use uct::Transport::{self, Rc, Shm, Tcp, Ud};

use build::{output, prefix, sources, test_program, ucx_prefix};

/// Runs the tests of `files` behind `command`, and checks that each of them ran and nothing else was printed.
fn run(mut command: Command, library: &str, transport: Transport, files: &[&str]) {
    let (tls, devices) = match transport {
        Shm => ("sm", "lo"),
        Tcp => ("tcp", "lo"),
        Rc => ("rc_verbs,ud_verbs:aux", "rxe0:1"),
        Ud => ("ud_verbs", "rxe0:1"),
        other => panic!("{other} does not join two contexts"),
    };
    let root = if library == "rucx" { prefix().to_owned() } else { ucx_prefix() };
    command.arg(library).args(files).env("LD_LIBRARY_PATH", root.join("lib"));
    let printed = output(command.env("UCX_TLS", tls).env("UCX_NET_DEVICES", devices));

    let mut expected = Vec::new();
    for file in files {
        for line in std::fs::read_to_string(sources().join(file)).unwrap().lines() {
            let line = if library == "rucx" { line.trim_start_matches("RUCX_") } else { line };
            expected
                .extend(line.strip_prefix("TEST(").map(|name| format!("ok {}", name.trim_end_matches(')'))));
        }
    }
    let mut printed: Vec<_> = printed.lines().collect();
    printed.sort_unstable();
    expected.sort_unstable();
    assert!(!expected.is_empty());
    assert_eq!(printed, expected);
}

/// Every file of `test/c` that holds tests.
fn files() -> Vec<&'static str> {
    let name = |path: &'static Path| path.file_name().unwrap().to_str().unwrap();
    build::c_files()
        .iter()
        .map(|path| name(path))
        .filter(|name| !["main.c", "harness.c"].contains(name))
        .collect()
}

#[rstest]
fn the_c_tests_pass(#[values(Shm, Tcp, Rc, Ud)] transport: Transport) {
    run(Command::new(test_program()), "rucx", transport, &files());
}

#[rstest]
fn the_c_tests_are_clean_under_valgrind(#[values(Shm, Tcp)] transport: Transport) {
    let mut valgrind = Command::new("valgrind");
    valgrind.args(["--quiet", "--error-exitcode=9", "--fair-sched=yes", "--leak-check=full"]);
    valgrind.args(["--show-leak-kinds=definite,indirect", "--errors-for-leak-kinds=definite,indirect"]);
    valgrind.arg(test_program());
    run(valgrind, "rucx", transport, &files());
}

/// Shows that the portable tests ask for what UCX does, and that a program built on our headers runs on it.
#[test]
fn the_portable_c_tests_pass_on_ucx_too() {
    let mut command = Command::new(test_program());
    command.env("UCX_LOG_LEVEL", "fatal");
    run(command, "ucx", Tcp, &files());
}
