//! `ucx_ps` from the command line.

use std::fs::{self, DirEntry};

use rstest::rstest;
use rucx_ps::rpc::Caller;
use rucx_ps::{LocalShard, Phase, Registration};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{ANY_PORT, Cluster, eventually, map_of, ucx_ps};

fn output_of(transport: &str, arguments: &str) -> String {
    crate::output_of(&mut ucx_ps(transport, arguments))
}

fn figure(output: &str, name: &str) -> u64 {
    let line = output.lines().find_map(|line| line.trim().strip_prefix(name));
    line.unwrap_or_else(|| panic!("no {name} in {output}")).trim().parse().unwrap()
}

/// Returns what it printed.
fn bench_verifies_and_goes_by(transport: &str, size: &str, path: &str) -> String {
    let output = output_of(transport, &format!("bench --local --verify {size}"));
    assert!(output.contains("keys/s") && output.contains("p99") && output.contains("verified"), "{output}");
    assert!(figure(&output, "direct_responses") > 0, "{output}");
    for name in ["mapped_bytes", "device_bytes", "message_bytes"] {
        assert_eq!(figure(&output, name) > 0, name == path, "{output}");
    }
    output
}

#[rstest]
#[case("sm", "mapped_bytes")]
#[case("tcp", "message_bytes")]
fn the_local_benchmark_verifies_every_value(#[case] transport: &str, #[case] path: &str) {
    bench_verifies_and_goes_by(transport, "--seconds 0.4 --rows 2000", path);
}

#[test]
fn in_the_guest_the_device_sends_responses_straight_from_the_rows() {
    let output = bench_verifies_and_goes_by("rc", "--seconds 0 --rows 100 --keys 50", "device_bytes");
    assert_eq!(figure(&output, "copied_responses"), 0, "{output}");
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
    assert_eq!((figure(&output, "rows"), figure(&output, "requests")), (3, 4));
    assert!(figure(&output, "handle_ns") > 0);
}

#[test]
fn a_shard_binds_its_pollers_to_cores_and_its_tables_to_a_node() {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).rfind(|&core| allowed.is_set(core)).unwrap();
    let links = fs::read_dir(format!("/sys/devices/system/cpu/cpu{core}")).unwrap();
    let node =
        links.flatten().find_map(|link| Some(link.file_name().to_str()?.strip_prefix("node")?.to_owned()));
    let node = node.expect("a kernel with NUMA");
    let cluster = Cluster::start("sm", &format!("--pollers 2 --cores {core} --numa-node {node}"));
    let (mut client, table) = cluster.client(256);
    client.put(&table, &cluster.keys_of(0, 1024), &vec![1.0; 1024 * 256]).unwrap();

    let threads = fs::read_dir(format!("/proc/{}/task", cluster.shards[0].id())).unwrap().flatten();
    let read = |thread: &DirEntry, file| fs::read_to_string(thread.path().join(file)).unwrap_or_default();
    let pollers: Vec<_> = threads.filter(|thread| read(thread, "comm") == "ps-poller\n").collect();
    assert_eq!(pollers.len(), 2);
    for poller in &pollers {
        assert!(read(poller, "status").contains(&format!("Cpus_allowed_list:\t{core}\n")));
        // A poller is what first touches a table's pages.
        let maps = read(poller, "numa_maps");
        let is_bound = |line: &str| line.contains(&format!(" bind:{node}"));
        assert!(!maps.is_empty() && maps.lines().all(is_bound), "{maps}");
    }
}

#[test]
fn stats_shows_the_roster_that_coordinate_keeps() {
    let coordinate = format!("coordinate --shards - --listen {ANY_PORT}");
    let mut coordinator = LocalShard::spawn(ucx_ps("tcp", &coordinate)).unwrap();
    let option = format!("--coordinator {}", coordinator.address());
    let mut cluster = Cluster::start("tcp", &format!("{option} --epoch 7"));
    coordinator.assign(&cluster.deployment).unwrap();
    let stats = format!("stats --shards {} {option}", map_of(&cluster.deployment));
    eventually(|| output_of("tcp", &stats).matches("Ready, Alive in epoch 7").count() == 2);

    for shard in cluster.shards.drain(..) {
        assert!(shard.terminate().unwrap().success());
    }
    let caller = Caller::new(&cluster.context).unwrap();
    let watcher = Registration::open(&caller, coordinator.address(), &cluster.deployment, Default::default());
    let roster = watcher.unwrap().roster().unwrap();
    assert!(roster.iter().all(|entry| entry.unwrap().0.phase == Phase::Stopped), "{roster:?}");
    assert!(coordinator.terminate().unwrap().success());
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
