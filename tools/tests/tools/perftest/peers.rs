//! Clients and servers, and what each says when the other is missing, foreign or gone.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::wait;
use rustix::process::{Pid, Signal, kill_process};

use super::results;
use crate::run::{Folder, Run, Running, perftest};

/// A run that goes on until it is ended.
const ENDLESS: &str = "-t tag_lat -E sleep -n 1000000000 -w 0";

/// A server on the loopback interface, and its port.
fn server(address: &str, arguments: &str) -> (Running, String) {
    let mut server = perftest(&format!("--bind {address} -p 0 {arguments}")).start();
    let port = server.line().rsplit(':').next().unwrap().to_owned();
    (server, port)
}

#[rstest]
#[case::ipv4("127.0.0.1", "")]
#[case::ipv6("::1", "-6")]
fn a_server_runs_what_its_client_sends_and_exits(#[case] address: &str, #[case] flag: &str) {
    let (server, port) = server(address, &format!("{flag} -t ucp_get"));
    let folder = Folder::new().with("tests", "a -t tag_lat\nb -t am_bw -x posix -d memory -s 64");
    let client = perftest(&format!("{address} -p {port} {flag} -n 20 --verify --json -b tests"));
    assert_eq!(results(client.within(&folder))[1]["size"], 64);
    let said = server.finish().text();
    assert!(said.contains("latency of tagged messages") && said.contains("Message size: 64 "), "{said}");
}

#[test]
fn a_missing_server_is_one_line() {
    let client = perftest("127.0.0.1 -t tag_lat").inside(&Namespace::new());
    client.fails_with("no server answers at 127.0.0.1, port 13337: Connection refused");
}

#[test]
fn a_port_that_is_taken_is_one_line() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    perftest(&format!("--bind 127.0.0.1 -p {port}")).fails_with("Address already in use");
}

#[rstest]
#[case::other_program(b"SSH-2.0-OpenSSH_9.2\r\n", "does not answer as rucx's tools do")]
#[case::binary(&[0; 200], "does not answer as rucx's tools do")]
#[case::other_version(b"rucx-tools control 99\n", "speaks version 99")]
#[case::nonsense(b"rucx-tools control 3\n[1, 2]\n", "sent a message that makes no sense")]
fn a_mismatched_peer_is_one_line_on_either_side(#[case] bytes: &[u8], #[case] complaint: &str) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client =
        perftest(&format!("127.0.0.1 -p {} -t tag_lat", listener.local_addr().unwrap().port())).start();
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(bytes).unwrap();
    client.finish().fails_with(complaint);

    let (server, port) = server("127.0.0.1", "");
    let mut stream = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    stream.write_all(bytes).unwrap();
    server.finish().fails_with(complaint);
}

#[rstest]
#[case(r#""window":1,"#, r#""window":0,"#, "-O and -W take from 1")]
#[case(r#""fragments":[8]"#, r#""fragments":[1099511627776]"#, "of which a server gives a client half")]
#[case(r#""threads":1,"#, r#""threads":1024,"#, "-T 1024 is more than")]
fn a_server_checks_what_it_is_asked_to_run(
    #[case] usual: &str,
    #[case] asked: &str,
    #[case] complaint: &str,
) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let _client =
        perftest(&format!("127.0.0.1 -p {} -t tag_lat", listener.local_addr().unwrap().port())).start();
    let (mut stream, _) = listener.accept().unwrap();
    stream.write_all(b"rucx-tools control 3\n").unwrap();
    let said = Vec::from_iter(BufReader::new(&stream).lines().take(2).map(Result::unwrap)).join("\n");

    let (server, port) = server("127.0.0.1", &one_cpu());
    let mut stream = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    writeln!(stream, "{}\n{{\"Ok\":[]}}", said.replace(usual, asked)).unwrap();
    server.finish().fails_with(complaint);
}

fn one_cpu() -> String {
    format!("-c {}", rustix::thread::sched_getcpu())
}

#[test]
fn a_server_runs_more_threads_than_it_has_cpus_for_only_if_told_to() {
    let client = |port| perftest(&format!("127.0.0.1 -p {port} -t tag_bw -n 5 -T 5 --json"));
    let (refusing, port) = server("127.0.0.1", &one_cpu());
    client(port).fails_with("failed: -T 5 is more than the 4 threads");
    refusing.finish().fails_with("start it with -T 5");
    let (_willing, port) = server("127.0.0.1", &format!("{} -T 5", one_cpu()));
    assert_eq!(results(client(port))[0]["threads"], 5);
}

/// Shows a process files such as those of a control group with 60 MiB left.
const IN_A_CGROUP: &str = "mount -t tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory && \
    echo 1073741824 | tee memory.max >memory/memory.limit_in_bytes && \
    echo 1010827264 | tee memory.current >memory/memory.usage_in_bytes";

#[rstest]
#[case::address_space("ulimit -v 262144", "left under `ulimit -v`")]
#[case::data("ulimit -d 262144", "left under `ulimit -d`")]
#[case::cgroup(IN_A_CGROUP, "has 60 MiB left in its control group")]
fn a_server_keeps_within_its_limits_and_tells_both_sides(#[case] limit: &str, #[case] complaint: &str) {
    let script = format!("{limit} && exec {} --bind 127.0.0.1 -p 0", env!("CARGO_BIN_EXE_ucx_perftest"));
    let mut server =
        Run::new("unshare", &format!("--mount sh -c '{script}'")).env("MALLOC_ARENA_MAX", "1").start();
    let port = server.line().rsplit(':').next().unwrap().to_owned();
    let client = format!("127.0.0.1 -p {port} -t tag_bw -n 2 -b tests");
    let folder = Folder::new().with("tests", "small -s 1m\nlarge -s 64m");
    let outcome = perftest(&client).within(&folder).finish();
    assert!(outcome.stderr.contains("skipping large at 67108864 bytes"), "{outcome:?}");
    for side in [outcome, server.finish()] {
        assert!(side.code == Some(0) && side.stderr.contains(complaint), "{side:?}");
    }
}

#[test]
fn a_failure_on_the_server_reaches_the_client() {
    let (server, port) = server("127.0.0.1", "-d nothing0");
    let client = perftest(&format!("127.0.0.1 -p {port} -t am_lat -x tcp -d lo"));
    client.fails_with("failed: tcp cannot be used on nothing0");
    server.finish().fails_with("tcp cannot be used on nothing0");
}

#[rstest]
fn the_death_of_one_side_ends_the_other(
    #[values(true, false)] server_dies: bool,
    #[values("", "-e")] flag: &str,
) {
    let (mut server, port) = server("127.0.0.1", "");
    let client = perftest(&format!("127.0.0.1 -p {port} {ENDLESS} {flag}")).start();
    while !server.line().contains("Window size") {}
    wait::until("the measurement to start", || threads_named(server.0.id(), "measure") == 1);
    let (dying, surviving) = if server_dies { (server, client) } else { (client, server) };
    drop(dying);
    // A death before the lane is up is told with a line for each transport.
    let outcome = surviving.finish();
    assert!(outcome.code == Some(1) && outcome.stderr.starts_with("ucx_perftest: "), "{outcome:#?}");
}

fn threads_named(pid: u32, name: &str) -> usize {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    tasks
        .filter(|task| fs::read_to_string(task.path().join("comm")).is_ok_and(|it| it.trim() == name))
        .count()
}

#[rstest]
#[case::interrupt(Signal::INT)]
#[case::kill(Signal::KILL)]
fn a_signal_leaves_no_process_behind(#[case] signal: Signal) {
    let mut run = perftest(&format!("--local {ENDLESS}"));
    // A shell starts its background jobs with interrupts ignored, which would be handed down.
    // SAFETY: the closure makes one call, which is allowed between fork and exec.
    #[allow(unsafe_code)]
    unsafe {
        std::os::unix::process::CommandExt::pre_exec(&mut run.0, || {
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        })
    };
    let parent = run.start();
    let pid = parent.0.id();
    wait::until("the measurement to start", || threads_named(pid, "measure") == 1);
    let peer = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    let peer: u32 = peer.trim().parse().unwrap();
    kill_process(Pid::from_child(&parent.0), signal).unwrap();
    assert_eq!(parent.finish().code, None);
    let state = || fs::read_to_string(format!("/proc/{peer}/status")).unwrap_or_default();
    wait::until("the peer to end", || state().is_empty() || state().contains("zombie"));
}

#[test]
fn a_local_run_keeps_to_the_loopback_interface() {
    let (here, there) = (Namespace::new(), Namespace::new());
    here.link(&there, "veth0", ["10.1.0.1/24", "10.1.0.2/24"]);
    let run = || perftest("--local --json -t tag_lat -n 5").env("UCX_TLS", "tcp").inside(&here);
    assert_eq!(results(run())[0]["device"], "lo");
    assert_eq!(results(run().env("UCX_NET_DEVICES", "veth0"))[0]["device"], "veth0");
}
