//! `ucx_ps` from the command line.

use rstest::rstest;

use crate::{Cluster, map_of, ucx_ps};

fn output_of(transport: &str, arguments: &str) -> String {
    let output = ucx_ps(transport, arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn figure(output: &str, name: &str) -> u64 {
    let line = output.lines().find_map(|line| line.trim().strip_prefix(name));
    line.unwrap_or_else(|| panic!("no {name} in {output}")).trim().parse().unwrap()
}

fn bench_verifies_and_goes_by(transport: &str, size: &str, path: &str) {
    let output = output_of(transport, &format!("bench --local --verify {size}"));
    assert!(output.contains("keys/s") && output.contains("p99") && output.contains("verified"), "{output}");
    assert!(figure(&output, "direct_responses") > 0, "{output}");
    for name in ["mapped_bytes", "device_bytes", "message_bytes"] {
        assert_eq!(figure(&output, name) > 0, name == path, "{output}");
    }
}

#[rstest]
#[case("sm", "mapped_bytes")]
#[case("tcp", "message_bytes")]
fn the_local_benchmark_verifies_every_value(#[case] transport: &str, #[case] path: &str) {
    bench_verifies_and_goes_by(transport, "--seconds 0.4 --rows 2000", path);
}

#[test]
fn in_the_guest_the_device_sends_responses_straight_from_the_rows() {
    bench_verifies_and_goes_by("rc", "--seconds 0 --rows 100 --keys 50", "device_bytes");
}

#[test]
fn redis_gives_the_same_rows() {
    let output = output_of("sm", "bench --local --verify --redis --seconds 0.1 --rows 1000");
    assert!(output.contains("redis MGET") && output.contains("times the rate of Redis"), "{output}");
}

#[test]
fn stats_shows_a_shards_counters() {
    let cluster = Cluster::start("tcp", "");
    let (mut client, table) = cluster.client(2);
    client.put(&table, &cluster.keys_of(0, 3), &[1.0; 6]).unwrap();
    let output = output_of("tcp", &format!("stats --shards {}", map_of(&cluster.deployment)));
    assert_eq!((figure(&output, "rows"), figure(&output, "requests")), (3, 3));
    assert!(figure(&output, "handle_ns") > 0);
}

#[rstest]
#[case("--shards nonsense", "HOST:PORT")]
#[case("--shards 127.0.0.1:0 --shard 1", "no shard 1")]
#[case("--shards 127.0.0.1:0 --cores 3-1", "list of cores")]
#[case("--shards 127.0.0.1:0 --cores 1000", "core 1000")]
#[case("--shards 127.0.0.1:0 --numa-node 4000", "NUMA node 4000")]
#[case("--shards 127.0.0.1:0 --pollers 0", "polling thread")]
#[case("--shards 127.0.0.1:0 --memory-limit lots", "a size such as")]
fn a_bad_option_is_named(#[case] options: &str, #[case] cause: &str) {
    let output = ucx_ps("tcp", &format!("serve {options}")).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && message.contains(cause), "{message}");
}
