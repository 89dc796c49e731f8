//! Tables, CSV, sweeps, plots and comparisons.

use std::fs;

use rstest::rstest;
use serde_json::Value;

use super::{local, results};
use crate::run::{Folder, perftest};

/// What `--json` printed in version 1 of its format. It has to stay readable.
const VERSION_1: &str = include_str!("../../fixtures/results-v1.json");

fn numbers<'a>(cells: impl IntoIterator<Item = &'a str>) -> Vec<f64> {
    cells.into_iter().map(|cell| cell.parse().unwrap()).collect()
}

#[test]
fn the_table_has_the_columns_of_ucx() {
    let text = local("-t tag_lat -s 1k -R 99").text();
    let lines = Vec::from_iter(text.lines());
    let titles = Vec::from_iter(lines[3].split('|').map(str::trim).filter(|title| !title.is_empty()));
    assert_eq!(
        titles.join(","),
        "Stage,# iterations,99.0%ile,average,overall,average,overall,average,overall"
    );
    assert!(lines[1].contains("latency (usec)") && lines[..5].iter().all(|line| line.len() == 108), "{text}");
    let row = numbers(lines.last().unwrap().strip_prefix("Final:").unwrap().split_whitespace());
    assert_eq!((row.len(), row[0]), (8, 40.0));
    assert!((row[3] * row[7] / 1e6 - 1.0).abs() < 0.05 && (row[7] / 1024.0 - row[5]).abs() < 0.01, "{text}");
}

#[test]
fn a_long_run_shows_a_row_each_second() {
    let mut run = perftest("--local -t tag_lat -E sleep -w 0 -n 1000000000").start();
    let row = std::iter::repeat_with(|| run.line()).nth(5).unwrap();
    assert_eq!(numbers(row.strip_prefix("[thread 0]").unwrap().split_whitespace()).len(), 8);
}

#[test]
fn batches_name_their_rows() {
    let folder = Folder::new().with("tests", "'a,b' -t tag_bw -n 1200").with("sizes", "8 -s 8");
    let run = |flags| perftest(&format!("-l -b tests -b sizes {flags}")).within(&folder).text();
    assert!(run("").contains("\n+a,b/8---------+--------------+"));
    let table = run("-f -N -X");
    let row = Vec::from_iter(table.lines().last().unwrap().split_whitespace());
    assert_eq!([&row[..2], &row[9..]].concat(), ["a,b/8", "1,200", "self/memory,", "short"]);

    let csv = run("-v -f");
    let (heading, row) = csv.trim_end().split_once('\n').unwrap();
    assert_eq!(
        heading,
        "tests,sizes,iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
    );
    assert_eq!(numbers(row.strip_prefix("\"a,b\",8,1200,").unwrap().split(',')).len(), 7);
    let threaded = run("-v -f -T 2");
    assert_eq!(
        numbers(threaded.lines().last().unwrap().strip_prefix("\"a,b\",8,").unwrap().split(',')).len(),
        4
    );
}

#[test]
fn a_sweep_doubles_the_size_in_every_form() {
    let run = |flags| local(&format!("-t tag_bw --sweep 1k:5000 {flags}"));
    let expected = [1024.0, 2048.0, 4096.0, 5000.0];
    assert_eq!(
        Vec::from_iter(results(run("--json")).iter().map(|it| it["size"].as_f64().unwrap())),
        expected
    );
    for (flags, separator, title) in [("", ' ', "p99.9 (us)"), ("-v", ',', ",p50_lat,p99_lat,p99.9_lat")] {
        let text = run(flags).text();
        assert!(text.lines().next().unwrap().contains(title), "{text}");
        assert_eq!(
            numbers(text.lines().skip(1).map(|row| row.trim().split(separator).next().unwrap())),
            expected
        );
    }
}

#[test]
fn a_sweep_shows_a_progress_bar_on_a_terminal() {
    let command = format!("{} -l -t tag_lat -n 5 --sweep 8:32", crate::run::PERFTEST);
    let screen =
        crate::run::Run::new("script", &format!("-qec '{command}' /dev/null")).env("TERM", "xterm").text();
    assert!(screen.contains("0/3 tag_lat, 8 bytes"), "{screen:?}");
}

#[rstest]
#[case::sweep("--sweep 8:32", 3)]
#[case::one_size("", 1)]
fn a_plot_has_a_point_for_each_result_in_each_panel(#[case] flags: &str, #[case] count: usize) {
    let folder = Folder::new();
    local(&format!("-t tag_lat --plot plot.svg {flags}")).within(&folder).text();
    let svg = fs::read_to_string(folder.path().join("plot.svg")).unwrap();
    assert_eq!((svg.matches("<circle").count(), svg.matches("tag_lat over shm").count()), (2 * count, 1));
    assert!(
        ["MiB/s", "time (log scale)", "message size", "\n8\n"].iter().all(|label| svg.contains(label)),
        "{svg}"
    );
}

#[test]
fn results_are_compared_with_those_of_version_1() {
    let folder = Folder::new().with("old.json", VERSION_1);
    let outcome =
        local("-t tag_lat --sweep 8:64 --json --compare old.json --plot plot.svg").within(&folder).finish();
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    let [was, now] = [VERSION_1, &outcome.stdout].map(|json| serde_json::from_str::<Value>(json).unwrap());
    let [was, now] = [was, now].map(|json| json["results"][1]["latency_us"]["p50"].as_f64().unwrap());
    let rows =
        Vec::from_iter(outcome.stderr.lines().map(|row| Vec::from_iter(row.split_whitespace()).join(" ")));
    let expected = format!("tag_lat 16 {was:.3} {now:.3} {:+.1}% ", (now / was - 1.0) * 100.0);
    assert!(
        rows[3].starts_with(&expected) && rows[3].ends_with("(was over tcp) (was not verified)"),
        "{rows:#?}"
    );
    assert_eq!(rows[5], "tag_lat 64 not in the file");
    assert!(fs::read_to_string(folder.path().join("plot.svg")).unwrap().contains("tag_lat over tcp, saved"));
}

#[test]
fn json_keeps_every_field_of_version_1() {
    fn covers(now: &Value, then: &Value) -> bool {
        match then {
            Value::Object(fields) => fields.iter().all(|(key, value)| covers(&now[key], value)),
            Value::Array(items) => covers(&now[0], &items[0]),
            _ => std::mem::discriminant(now) == std::mem::discriminant(then),
        }
    }
    let now = local("-t tag_lat --json").json();
    assert!(covers(&now, &serde_json::from_str(VERSION_1).unwrap()), "{now}");
    let folder = Folder::new().with("new.json", now.to_string());
    assert!(local("-t tag_lat --compare new.json").within(&folder).text().contains("Compared with new.json"));
}

#[rstest]
#[case("iterations,avg_lat".into(), "old.json is not a result of `ucx_perftest --json`")]
#[case("[1]".into(), "it lacks \"format\"")]
#[case(VERSION_1.replace("\"version\": 1", "\"version\": 2"), "has version 2 of the format")]
#[case(VERSION_1.replace("\"p50\"", "\"median\""), "missing field `p50`")]
#[case(VERSION_1.replace("tag_lat", "tag_bw"), "has no result with the name, test, size and threads")]
fn a_file_that_cannot_be_compared_is_one_line(#[case] contents: String, #[case] complaint: &str) {
    local("-t tag_lat --compare old.json")
        .within(&Folder::new().with("old.json", contents))
        .fails_with(complaint);
}

#[test]
fn help_lists_the_tests_and_shows_examples() {
    let help = perftest("--help").text();
    assert!(
        ["ucp_cswap", "--sweep", "Examples:", "latency of a stream"].iter().all(|part| help.contains(part)),
        "{help}"
    );
}

#[rstest]
fn a_closed_pipe_ends_it_quietly(#[values("--help", "--local -t tag_lat -n 5")] arguments: &str) {
    let mut run = perftest(arguments);
    run.0.stdout(std::io::pipe().unwrap().1);
    assert_eq!(run.text(), "");
}
