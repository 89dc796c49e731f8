//! Batch files combine as UCX's do, and read the same however they were saved.

use rstest::rstest;

use super::results;
use crate::run::{Folder, column, corrupting_network, perftest};

const CLEAN: &str = "small -t tag_lat -s 8\nlarge -t tag_bw -s 2048 -D iov,contig -n 7\n";

/// The name, test, size and iterations of each result.
fn run(folder: &Folder, arguments: &str) -> Vec<String> {
    let results = results(perftest(&format!("-l --json -n 5 {arguments}")).within(folder));
    let line =
        |it: &serde_json::Value| format!("{} {} {} {}", it["name"], it["test"], it["size"], it["iterations"]);
    results.iter().map(|result| line(result).replace('"', "")).collect()
}

fn utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[rstest]
#[case::clean(CLEAN.into())]
#[case::windows(format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into())]
#[case::old_mac(CLEAN.replace('\n', "\r").into())]
#[case::utf16(utf16(CLEAN))]
#[case::comments(format!("# it's a title\n\n  \t\n{}", CLEAN.replace('\n', "  # don't mind\n\n")).into())]
#[case::spacing("  small\t-t = tag_lat\u{a0}-s= 8\nlarge -ttag_bw -s 2 KB -D iov, contig -n =7".into())]
#[case::quotes("\"small\" -t 'tag_lat' -s “8”\nlarge –t tag_bw -s \"2048\" -D 'iov,contig' -n 7".into())]
#[case::capitals("small -t TAG_LAT -s 8B\nlarge -t Tag_Bw -s 2KiB -D IOV,Contig -n 7 -m HOST".into())]
fn a_file_reads_the_same_however_it_was_saved(#[case] bytes: Vec<u8>) {
    assert_eq!(
        run(&Folder::new().with("tests", bytes), "-b tests"),
        ["small tag_lat 8 5", "large tag_bw 2048 7"]
    );
}

#[test]
fn several_files_run_every_combination_and_later_options_win() {
    let folder = Folder::new().with("tests", CLEAN).with("sizes", "1 -s 1\n2 -s 2 -n 3");
    let expected = ["small/1 tag_lat 1 5", "small/2 tag_lat 2 3", "large/1 tag_bw 1 7", "large/2 tag_bw 2 3"];
    assert_eq!(run(&folder, "-b tests -b sizes"), expected);
}

#[rstest]
#[case("-t tag_lat", "tests:3: a line starts with the test's name")]
#[case("b -t tag_lat -s", "tests:3: a value is required for '-s")]
#[case("b -t tag_lat -p 99", "tests:3: unexpected argument '-p'")]
#[case("b c -t tag_lat", "tests:3: unexpected argument 'c'")]
#[case("b -t 'tag_lat", "tests:3: a quote is not closed")]
#[case("b -t tag_lat \\", "tests:3: the line ends in a backslash")]
#[case("b -t tag_lat -s many", "tests:3: invalid value 'many'")]
#[case("b -s 8", "tests:3: no test was chosen")]
fn a_bad_line_is_named_before_anything_runs(#[case] line: &str, #[case] complaint: &str) {
    let folder = Folder::new().with("tests", format!("a -t tag_lat\r\n\r\n{line}\r\n"));
    let outcome = perftest("-l -b tests").within(&folder).finish();
    outcome.fails_with(complaint);
    assert_eq!(outcome.stdout, "");
}

#[test]
fn a_missing_or_empty_file_is_one_line() {
    let folder = Folder::new().with("empty", "# nothing\n");
    perftest("-l -b empty").within(&folder).fails_with("empty has no tests");
    perftest("-l -b absent").within(&folder).fails_with("cannot read absent");
}

#[rstest]
fn a_line_that_cannot_run_here_is_skipped_with_its_reason(#[values("-l", "--local")] peer: &str) {
    let lines = [
        ("memory -t tag_lat -m rocm", "skipping memory: tests:2: invalid value 'rocm'"),
        ("warp -t tag_lat -L warp", "skipping warp: tests:3: invalid value 'warp'"),
        ("daemon -t tag_lat -g 127.0.0.1", "skipping daemon: tests:4: invalid value"),
        ("word -t ucp_add -s 3", "skipping word: tests:5: ucp_add works on words"),
        ("atomic -t fadd -x shm", "skipping atomic at 8 bytes: shm has no atomic operations"),
        ("card -t am_lat -x rc_mlx5", "skipping card at 8 bytes: rc_verbs cannot be used"),
    ];
    let folder = Folder::new()
        .with("tests", format!("a -t tag_lat\n{}\nz -t tag_bw", lines.map(|it| it.0).join("\n")));
    let outcome = perftest(&format!("{peer} --json -n 5 -b tests")).within(&folder).finish();
    assert_eq!((outcome.code, outcome.stderr.lines().count()), (Some(0), lines.len()), "{outcome:#?}");
    assert!(outcome.stderr.lines().zip(lines).all(|(said, (_, why))| said.contains(why)), "{outcome:#?}");
    let json: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(column(&json["results"], "name"), ["a", "z"]);
}

#[rstest]
fn a_batch_of_which_nothing_can_run_fails(#[values("a -t tag_lat -m rocm", "a -t fadd -x shm")] line: &str) {
    let outcome = perftest("--local -b tests").within(&Folder::new().with("tests", line)).finish();
    assert!(outcome.code == Some(1) && outcome.stderr.ends_with("tests can run here\n"), "{outcome:?}");
}

#[test]
fn a_failure_ends_the_batch_and_the_results_before_it_are_kept() {
    let folder = Folder::new().with("tests", "good -t tag_lat\nbad -t tag_lat -s 4k\nlate -t tag_lat");
    let run = perftest("--local --verify --json -n 5 -b tests").within(&folder).env("UCX_TLS", "tcp");
    let outcome = run.inside(&corrupting_network()).finish();
    outcome.fails_with("bad at 4096 bytes: ");
    let json: serde_json::Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(column(&json["results"], "name"), ["good"]);
}
