//! Each flag gives true answers, as text and as JSON.

use rstest::rstest;
use serde_json::Value;
use uct::Transport::{self, Loopback, Rc, Shm, Tcp, Ud};
use uct::{Features, Iface, IfaceParams};

use crate::run::{Run, column, info, items};

#[rstest]
#[case("-v", concat!("# Implemented by rucx ", env!("CARGO_PKG_VERSION")), "/version/library")]
#[case("-b", "#define HAVE_IB ", "/build/have_ib")]
#[case("-y", "ucs::mem::Span: 16", "/types/ucs::Status")]
#[case("-s", "CPU vendor: ", "/system/page_bytes")]
#[case("-T", "# System topology", "/topology/nodes")]
#[case("-M", "64M: ", "/memory_copy/sizes/0/mib_s")]
#[case("-d", "Transport: shm", "/devices/domains/0/interfaces/0/max_send")]
#[case("-c", "\nUCX_TLS=all\n", "/config/options/0/origin")]
#[case("-a", "\nUCX_TLS=all\n", "/config/files/0/path")]
#[case("-p -u twe -n 8 -N 2", "wakeup: yes", "/context/resources/0/domain")]
#[case("-w -u arsm", "interface: tcp/lo", "/worker/address_bytes")]
#[case("-e -u t", "lane[0]: self/memory", "/endpoint/protocols/0/reason")]
#[case("-m 8k,host -u r", "allocated: 8K", "/memory/key_bytes")]
fn a_flag_answers_in_both_forms(#[case] flags: &str, #[case] part: &str, #[case] pointer: &str) {
    let text = info(flags).text();
    assert!(text.contains(part), "{text}");
    let json = info(&format!("{flags} --json")).json();
    assert!(json.as_object().unwrap().len() == 1 && json.pointer(pointer).is_some(), "{json}");
}

#[test]
fn the_version_lines_of_ucx_give_the_version_of_the_c_library() {
    let package = include_str!("../../../../ucp/capi/ucx.pc");
    let version = package.lines().find_map(|line| line.strip_prefix("Version: ")).unwrap();
    let text = info("-v").text();
    let lines = Vec::from_iter(text.lines());
    assert_eq!(lines[0], format!("# Library version: {version}"));
    assert_eq!(lines[2], format!("# API headers version: {version}"));
    let json = info("-v --json").json();
    assert!(
        json["version"]["api_version"] == version && json["version"]["version"] == env!("CARGO_PKG_VERSION")
    );
}

fn on_device(transport: Transport, run: Run) -> Run {
    if transport.is_local() {
        run
    } else {
        run.env("UCX_NET_DEVICES", rucx_test::transport::device(transport))
    }
}

#[rstest]
fn devices_have_the_capabilities_that_their_interfaces_report(
    #[values(Loopback, Shm, Tcp, Rc, Ud)] transport: Transport,
) {
    let (domain, resource) = rucx_test::transport::domain(&rucx_test::transport::options(transport));
    let caps = domain.open_iface(&resource, &IfaceParams::default()).unwrap().caps().clone();
    let json = on_device(transport, info(&format!("-d -t {transport} --json"))).json();
    assert_eq!(column(&json["devices"]["domains"], "name"), [domain.attr().name.as_str()]);
    let shown = &json["devices"]["domains"][0]["interfaces"];
    assert_eq!(column(shown, "device"), [caps.device]);
    assert!(shown[0]["max_send"] == caps.max_send && shown[0]["max_zcopy"] == caps.max_zcopy, "{shown}");
    assert_eq!(shown[0]["atomics"], caps.features.contains(Features::ATOMIC));
    assert_eq!(shown[0]["max_rma"] != 0, caps.features.contains(Features::RMA));
}

#[test]
fn a_missing_transport_comes_with_its_reason() {
    assert!(!info("-d -t tcp").env("UCX_TLS", "sm").text().contains("tcp"));
    let text = info("-d --missing").env("UCX_TLS", "sm").text();
    assert!(text.contains("# No tcp: left out by UCX_TLS=sm") && !text.contains("Transport: tcp"), "{text}");
}

#[rstest]
#[case("-P self", "self")]
#[case("-P intra", "shm")]
#[case("-P inter", "tcp")]
#[case("-D shm", "shm")]
#[case("-D net -P intra", "tcp")]
#[case("-A 127.0.0.1", "shm")]
#[case("-A ::1 -6 -D net", "tcp")]
fn an_endpoint_takes_the_lane_for_its_peers_place(#[case] flags: &str, #[case] transport: &str) {
    assert_eq!(
        column(&info(&format!("-e --json {flags}")).json()["endpoint"]["lanes"], "transport"),
        [transport]
    );
}

#[test]
fn in_the_guest_many_endpoints_mean_datagrams() {
    for (count, transport) in [(1, "rc_verbs"), (10_000, "ud_verbs")] {
        let json = on_device(Rc, info(&format!("-e -P inter -n {count} --json"))).json();
        assert_eq!(column(&json["endpoint"]["lanes"], "transport"), [transport]);
    }
}

#[test]
fn the_users_count_of_endpoints_wins_over_the_programs_in_the_guest() {
    let json = on_device(Rc, info("-e -P inter -n 1 --json")).env("UCX_NUM_EPS", "10000").json();
    assert_eq!(column(&json["endpoint"]["lanes"], "transport"), ["ud_verbs"]);
}

#[test]
fn an_endpoints_protocols_cover_every_size_and_follow_the_settings() {
    let json = info("-e -P intra --json").env("UCX_RNDV_THRESH", "5000").json();
    let ranges = items(&json["endpoint"]["protocols"]);
    assert!(ranges[0]["min_bytes"] == 0 && ranges.last().unwrap()["max_bytes"] == Value::Null);
    assert!(ranges.windows(2).all(|pair| pair[1]["min_bytes"] == pair[0]["max_bytes"].as_u64().unwrap() + 1));
    let first =
        ranges.iter().find(|range| range["protocol"].as_str().unwrap().starts_with("rendezvous")).unwrap();
    assert_eq!(first["min_bytes"], 5000);
}

#[test]
fn an_unreachable_peer_is_explained_for_each_transport() {
    let outcome = info("-e -P intra").env("UCX_TLS", "self").finish();
    assert!(outcome.code == Some(1) && outcome.stderr.contains("add tcp to allow it"), "{outcome:?}");
}

#[rstest]
#[case("--json", "nothing was asked for")]
#[case("-t tcp", "required arguments were not provided: -d")]
#[case("-d -t carrier_pigeon", "it takes one transport")]
#[case("-p -u tq", "it takes the letters")]
#[case("-p -u d", "no operations from accelerators")]
#[case("-m 1k,rocm", "host, cuda and cuda-managed memory")]
#[case("-F NOTHING", "no option has NOTHING in its name")]
#[case("-Z", "unexpected argument '-Z'")]
fn a_bad_command_line_is_one_line(#[case] arguments: &str, #[case] complaint: &str) {
    info(arguments).fails_with(complaint);
}

#[test]
fn without_arguments_it_shows_its_help_and_fails() {
    let outcome = info("").finish();
    assert!(outcome.code == Some(2) && outcome.stderr.contains("--doctor"), "{outcome:?}");
    assert!(info("--help").text().contains("Examples:"));
}

#[test]
fn a_closed_pipe_ends_it_quietly_and_a_full_disk_does_not() {
    let (mut piped, mut full) = (info("-f"), info("-f"));
    piped.0.stdout(std::io::pipe().unwrap().1);
    assert_eq!(piped.text(), "");
    full.0.stdout(std::fs::File::create("/dev/full").unwrap());
    full.fails_with("No space left on device");
}
