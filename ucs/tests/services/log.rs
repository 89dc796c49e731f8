//! Logging to standard error.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use ucs::log::{self, Level};

use crate::support::in_child;

#[test]
fn our_events_up_to_the_level_are_one_line_each() {
    let body = || {
        for level in [Level::Fatal, Level::Warn, Level::Info] {
            log::init(level);
            tracing::info!(target: "uct::tcp", port = 7, "first\n  second\x1b");
            tracing::warn!(target: "ucp", "{level:?}");
            tracing::error!(target: "hyper", "not ours");
        }
    };
    let Some(output) = in_child(|_| (), body) else { return };
    let text = String::from_utf8(output.stderr).unwrap();
    let lines: Vec<_> = text.lines().map(|line| line.split_once("] rucx ").unwrap().1).collect();
    assert_eq!(lines, ["WARN  ucp: Warn", "INFO  uct::tcp: first | second\\u{1b} port=7", "WARN  ucp: Info"]);
}

#[test]
fn a_programs_own_subscriber_is_not_displaced() {
    let body = || {
        tracing::subscriber::set_global_default(tracing::subscriber::NoSubscriber::new()).unwrap();
        log::init(Level::Debug);
        tracing::error!(target: "ucp", "for the program's subscriber");
    };
    let Some(output) = in_child(|_| (), body) else { return };
    assert_eq!(output.stderr, b"");
}

#[test]
fn a_closed_pipe_does_not_kill_the_program() {
    let closed_pipe = |command: &mut Command| _ = command.stderr(std::io::pipe().unwrap().1);
    in_child(closed_pipe, || {
        // SAFETY: it restores what a C program starts with.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        log::init(Level::Warn);
        tracing::warn!(target: "ucp", "nobody reads this");
    });
}

/// Features add up over a whole program, and some of `tracing`'s compile events out, in release builds only.
#[test]
fn no_crate_lowers_the_level_of_the_programs_own_events() {
    let mut tree = Command::new(env!("CARGO"));
    tree.args("tree --locked --workspace --all-features --edges features --invert tracing".split(' '));
    let features = String::from_utf8(tree.output().unwrap().stdout).unwrap();
    assert!(features.contains("tracing feature \"std\"") && !features.contains("max_level"), "{features}");
}

fn files_under(path: PathBuf) -> Vec<PathBuf> {
    match fs::read_dir(&path) {
        Ok(entries) => entries.flat_map(|entry| files_under(entry.unwrap().path())).collect(),
        Err(_) => vec![path],
    }
}

/// `tracing`'s own would let a subscriber's panic unwind through a post.
#[test]
fn the_libraries_log_only_through_our_macros() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut users = Vec::from_iter(
        ["ucs/src", "uct/src", "ucp/src", "ucp/capi/src"].iter().flat_map(|it| files_under(root.join(it))),
    );
    users.retain(|file| {
        let text = fs::read_to_string(file).unwrap();
        text.lines().any(|line| line.split("//").next().is_some_and(|code| code.contains("tracing")))
    });
    assert_eq!(users, [root.join("ucs/src/log.rs")]);
}

#[test]
fn a_peers_text_cannot_forge_a_line_or_steer_the_terminal() {
    assert_eq!(log::escape("nœud-1 \"a\""), "nœud-1 \"a\"");
    assert_eq!(log::escape(b"a\nb\x1b[2J\xff"), "a\\nb\\u{1b}[2J\u{fffd}");
    assert_eq!(log::escape("\u{202e}"), "\\u{202e}");
    assert_eq!(log::escape("x".repeat(513)), "x".repeat(512) + "...");
}
