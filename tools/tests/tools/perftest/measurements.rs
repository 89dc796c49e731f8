//! Every test runs on every transport that can carry it, with each of its flags, and `--verify` can fail.

use rstest::rstest;
use serde_json::Value;
use uct::Transport::{self, Loopback, Rc, Shm, Tcp, Ud};

use super::{local, results};
use crate::run::{Folder, Run, corrupting_network, perftest};

const MESSAGES: [&str; 8] = [
    "tag_lat",
    "tag_bw",
    "tag_sync_lat",
    "tag_sync_bw",
    "stream_lat",
    "stream_bw",
    "ucp_am_lat",
    "ucp_am_bw",
];
const TRANSFERS: [&str; 3] = ["ucp_put_lat", "ucp_put_bw", "ucp_get"];
const ATOMICS: [&str; 4] = ["ucp_add", "ucp_fadd", "ucp_swap", "ucp_cswap"];
const LARGE: &str = "-s 100001 -n 4 -O 2";

/// Runs a batch with each of `lines` over `transport`, and checks that each gave a verified result from there.
#[track_caller]
fn run_all(transport: Transport, lines: impl IntoIterator<Item = String>) -> Vec<Value> {
    let lines = Vec::from_iter(lines.into_iter().map(|line| format!("'({line})' {line}\n")));
    let folder = Folder::new().with("tests", lines.concat());
    let peer = if transport == Loopback { "-l" } else { "--local" };
    // More than a window, except in the guest, which is slow.
    let count = if matches!(transport, Rc | Ud) { 4 } else { 36 };
    let run = perftest(&format!("{peer} --verify --json -n {count} -b tests")).within(&folder);
    let results = results(over(transport, run));
    assert_eq!(results.len(), lines.len());
    for result in &results {
        assert!(result["transport"] == transport.name() && result["verified"] == true, "{result}");
    }
    results
}

fn over(transport: Transport, run: Run) -> Run {
    let device = if transport.is_local() { "lo" } else { rucx_test::transport::device(transport) };
    run.env("UCX_TLS", transport.name()).env("UCX_NET_DEVICES", device)
}

fn each(tests: &[&str], flags: &[&str]) -> Vec<String> {
    tests.iter().flat_map(|test| flags.iter().map(move |flags| format!("-t {test} {flags}"))).collect()
}

#[rstest]
fn every_protocol_level_test_runs(#[values(Loopback, Shm, Tcp, Rc, Ud)] transport: Transport) {
    let mut lines = [each(&MESSAGES, &["-s 8", LARGE]), each(&TRANSFERS, &["-s 8", LARGE])].concat();
    lines.extend(each(&ATOMICS, &["-s 4", "-s 8"]));
    if matches!(transport, Rc | Ud) {
        // Each test at one of its two sizes.
        lines = lines.chunks(2).enumerate().map(|(index, sizes)| sizes[index % 2].clone()).collect();
    }
    run_all(transport, lines);
}

#[rstest]
fn every_protocol_level_flag_runs(#[values(Shm, Tcp)] transport: Transport) {
    let layouts = [
        "-D iov,iov -s 1,0,300,5000",
        "-D iov,contig -s 1k:40 -i 2k -n 5",
        "-D contig,iov -s 7,9",
        "-D zcopy -A signal",
        "-D bcopy,short -A thread_spinlock",
        "-z -B -s 20k",
    ];
    let lines = [
        each(&["tag_bw", "stream_bw", "ucp_am_bw", "ucp_put_lat", "ucp_get"], &layouts),
        each(
            &["tag_lat", "tag_bw"],
            &["-s 0", "-C", "-U", "-U -s 100k -n 5", "-I -e -M multi -m host,host", "-w 0 -n 1"],
        ),
        each(&["tag_lat", "ucp_am_bw", "ucp_put_lat", "ucp_fadd"], &["-E sleep -n 5"]),
        each(&["stream_lat", "stream_bw"], &["-r recv_data", "-r recv_data -s 50001 -n 5"]),
        each(&["ucp_am_lat", "ucp_am_bw"], &["-H 100 -y"]),
        each(&["ucp_put_bw", "ucp_get"], &["-O 5"]),
    ];
    run_all(transport, lines.concat());
}

#[rstest]
fn every_transport_level_test_runs(#[values(Loopback, Shm, Tcp, Rc, Ud)] transport: Transport) {
    let mut lines = each(
        &["am_lat", "am_bw"],
        &["", "-D short -s 0", "-D bcopy -s 1k -W 3", "-D shortiov -s 8,24 -i 64"],
    );
    if matches!(transport, Tcp | Rc | Ud) {
        lines.extend(each(&["am_lat", "am_bw"], &["-D zcopy -s 1000 -H 16"]));
    }
    if transport == Tcp {
        lines.extend(each(&["am_lat", "am_bw"], &["-s 300k -n 5"]));
    }
    if matches!(transport, Loopback | Shm | Rc) {
        lines.extend(each(&["put_lat", "put_bw", "get", "get_bw"], &["", "-D zcopy -s 100001 -n 4"]));
    }
    if transport == Rc {
        lines.extend(each(&["add_lat", "add_mr", "fadd", "swap", "cswap"], &[""]));
    }
    let device = rucx_test::transport::device(transport);
    run_all(
        transport,
        lines.into_iter().map(|line| format!("{line} -x {transport} -d {device} -A thread_mutex")),
    );
}

#[rstest]
fn an_idle_target_is_reached_where_it_need_not_help(#[values(Shm, Rc)] transport: Transport) {
    let direct = format!("put_bw -x {transport}");
    run_all(transport, each(&["ucp_put_bw", "ucp_get", "ucp_fadd", &direct], &["-o"]));
}

#[test]
fn an_idle_target_is_refused_where_it_would_have_to_help() {
    over(Tcp, local("-t ucp_get -o")).fails_with("-o cannot work over tcp");
}

#[rstest]
fn threads_add_up(#[values(Shm, Tcp)] transport: Transport) {
    for result in run_all(transport, each(&["tag_lat", "tag_bw", "ucp_put_bw"], &["-T 3"])) {
        assert!(result["threads"] == 3 && result["iterations"] == 36, "{result}");
        let one_thread = 1e6 / result["latency_us"]["mean"].as_f64().unwrap();
        assert!(result["messages_per_s"].as_f64().unwrap() >= 2.99 * one_thread, "{result}");
    }
}

#[rstest]
#[case("single", false)]
#[case("serialized", false)]
#[case("multi", true)]
fn only_a_worker_that_any_thread_may_use_is_locked(#[case] level: &str, #[case] locks: bool) {
    let tests = ["tag_lat", "stream_bw", "ucp_am_lat", "ucp_put_bw"];
    for result in run_all(Shm, each(&tests, &[&format!("-M {level}")])) {
        let calls = result["locked_calls"].as_u64().unwrap();
        assert!(result["thread_level"] == level && if locks { calls > 36 } else { calls == 0 }, "{result}");
    }
}

#[rstest]
fn a_protocol_level_test_says_that_it_ignores_a_transport(#[values("-x tcp", "-d lo")] flag: &str) {
    let outcome = local(&format!("-t tag_lat -X {flag}")).finish();
    assert!(outcome.code == Some(0) && outcome.stdout.contains("shm/memory"), "{outcome:?}");
    assert!(outcome.stderr.contains("tag_lat ignores -x and -d; set UCX_TLS"), "{outcome:?}");
}

#[test]
fn without_verifying_a_window_shares_one_buffer() {
    let folder =
        Folder::new().with("tests", "a -t tag_bw\nb -t ucp_am_bw\nc -t ucp_put_lat\nd -t get_bw -x shm");
    let results = results(perftest("--local --json -n 70 -s 100k -b tests").within(&folder));
    let windows = Vec::from_iter(results.iter().map(|result| result["window"].as_u64().unwrap()));
    assert_eq!(windows, [32, 32, 1, 32]);
    assert!(results.iter().all(|result| result["verified"] == false && result["iterations"] == 70));
}

#[test]
fn processes_that_share_a_cpu_finish() {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..).find(|&cpu| cpus.is_set(cpu)).unwrap();
    assert_eq!(results(local(&format!("--json -t tag_lat -n 200 -c {cpu}")))[0]["iterations"], 200);
}

#[test]
fn the_result_names_the_protocol_that_was_used() {
    let run = local("--json -t tag_lat -n 3 -s 4k")
        .env("UCX_RNDV_THRESH", "1k")
        .env("UCX_RNDV_SCHEME", "put_zcopy");
    assert_eq!(results(run)[0]["protocol"], "rendezvous put");
}

#[rstest]
fn verifying_catches_what_the_network_has_changed(
    #[values(
        "tag_lat",
        "tag_bw",
        "stream_bw -r recv_data",
        "ucp_am_lat",
        "ucp_put_lat",
        "ucp_put_bw",
        "ucp_get",
        "am_bw -x tcp"
    )]
    test: &str,
) {
    let network = corrupting_network();
    let run = |flags| {
        perftest(&format!("--local -s 2k -n 1 -w 0 -t {test} {flags}")).env("UCX_TLS", "tcp").inside(&network)
    };
    run("").text();
    run("--verify").fails_with("of 2048 in payload 0 is 0x");
}
