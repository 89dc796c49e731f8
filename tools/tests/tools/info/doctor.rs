//! Each finding of the doctor, provoked by really breaking what it checks.
//!
//! The one exception is a port that waits for a subnet manager. `test/routes` has the build without InfiniBand.

use std::net::TcpListener;
use std::process::Command;

use rstest::rstest;
use rucx_test::netns::Namespace;
use rucx_test::{Child, seccomp};
use serde_json::Value;

use crate::run::{Folder, INFO, Run, corrupting_network, info, items};

const FLAGS: &str = "--doctor --json";

struct Findings(Value);

impl Findings {
    /// Whatever it finds, its exit status has to agree, and all that is not well has to have a remedy.
    #[track_caller]
    fn of(run: Run) -> Self {
        let outcome = run.finish();
        let json: Value = serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{outcome:#?}"));
        let findings = items(&json["doctor"]["findings"]);
        let failed = findings.iter().any(|finding| finding["level"] == "failure");
        assert!(
            outcome.code == Some(failed.into()) && outcome.stderr.lines().count() == usize::from(failed),
            "{outcome:#?}"
        );
        assert!(findings.iter().all(|it| it["remedy"].is_string() == (it["level"] != "ok")), "{json:#}");
        Self(json["doctor"]["findings"].clone())
    }

    /// There has to be a finding with `part` in its summary or its remedy.
    #[track_caller]
    fn has(&self, check: &str, level: &str, part: &str) -> &Self {
        let fits = |it: &Value| it["check"] == check && it["level"] == level && it.to_string().contains(part);
        assert!(items(&self.0).iter().any(fits), "no {level} of {check} with {part:?} in {:#}", self.0);
        self
    }
}

/// The doctor, with one transport to try where the others do not matter.
fn brief() -> Run {
    info(FLAGS).env("UCX_TLS", "self")
}

/// The doctor, unable to lock more than 64 KiB.
fn with_little_locked_memory() -> Run {
    let arguments =
        format!("--memlock=65536 setpriv --bounding-set=-ipc_lock --inh-caps=-ipc_lock {INFO} {FLAGS}");
    Run::new("prlimit", &arguments).env("UCX_TLS", "self")
}

/// Runs a script that changes the machine. Asking for the guest's own device first keeps it from doing so elsewhere.
#[track_caller]
fn change_the_guest(script: &str) {
    let script = format!("test -e /sys/class/infiniband/rxe0; {script}");
    assert!(Command::new("sh").args(["-ec", &script]).status().unwrap().success());
}

#[test]
fn a_sound_host_passes_a_message_on_each_transport() {
    Findings::of(info(FLAGS))
        .has("configuration", "ok", "")
        .has("libibverbs", "ok", "")
        .has("userfaultfd", "ok", "")
        .has("cross-memory attach", "ok", "")
        .has("self/memory", "ok", "intact")
        .has("shm/memory", "ok", "peer process")
        .has("tcp/lo", "ok", "peer process");
    assert!(info("--doctor").text().ends_with("\nfailures: 0, warnings: 0\n"));
}

#[test]
fn having_no_rdma_device_is_information() {
    // This hides any devices that the host has.
    let script = format!("mount -t tmpfs none /sys/class && exec {INFO} {FLAGS}");
    let run = Run::new("unshare", &format!("--mount sh -c '{script}'")).env("UCX_TLS", "self");
    Findings::of(run).has("RDMA devices", "info", "has none");
}

#[test]
fn settings_that_do_nothing_are_found() {
    let folder = Folder::new()
        .with("ucx.conf", "UCX_PEER_TIMEOUT=1s\nUCX_PEER_TIMEOUT=9s\n[a]\nCPU model=Abacus\nUCX_TLS=sm");
    Findings::of(brief().within(&folder).env("UCX_RNDV_TRESH", "1k").env("UCX_MEMTYPE_CACHE", "n"))
        .has("configuration", "warning", "rename it to UCX_RNDV_THRESH")
        .has("configuration", "info", "UCX_MEMTYPE_CACHE")
        .has("configuration", "warning", "line 2 gives it another value")
        .has("configuration", "info", "out of its section");
}

#[test]
fn a_bad_value_is_a_failure() {
    Findings::of(brief().env("UCX_PEER_TIMEOUT", "long")).has("configuration", "failure", "UCX_PEER_TIMEOUT");
}

#[test]
fn a_broken_libibverbs_is_found() {
    let folder = Folder::new().with("libibverbs.so.1", "");
    Findings::of(brief().env("LD_LIBRARY_PATH", folder.path())).has(
        "libibverbs",
        "info",
        "ibverbs-providers",
    );
}

#[test]
fn a_low_limit_on_locked_memory_is_found() {
    Findings::of(with_little_locked_memory()).has("locked memory", "info", "only 64K");
}

#[test]
fn refused_system_calls_are_found_and_messages_still_flow() {
    Child::spawn((), |(), _| {
        seccomp::refuse(
            &[libc::SYS_process_vm_readv, libc::SYS_process_vm_writev, libc::SYS_userfaultfd],
            libc::EPERM,
        );
        Findings::of(info(FLAGS).env("UCX_TLS", "sm"))
            .has("cross-memory attach", "warning", "SYS_PTRACE")
            .has("userfaultfd", "info", "seccomp")
            .has("shm/memory", "ok", "intact");
    })
    .join();
}

#[test]
fn shared_memory_that_cannot_be_made_is_a_failure() {
    Child::spawn((), |(), _| {
        seccomp::refuse(
            &[libc::SYS_memfd_create, libc::SYS_shmget, libc::SYS_ftruncate, libc::SYS_fallocate],
            libc::EPERM,
        );
        Findings::of(info(FLAGS)).has("shm/memory", "failure", "not permitted").has("tcp/lo", "ok", "");
    })
    .join();
}

#[test]
fn attach_that_is_turned_off_is_information() {
    Findings::of(info(FLAGS).env("UCX_TLS", "posix")).has("cross-memory attach", "info", "add sm or cma");
}

#[test]
fn each_state_of_the_interfaces_is_found() {
    let (here, there) = (Namespace::new(), Namespace::new());
    Findings::of(brief().inside(&here)).has("interfaces", "info", "only lo is up");
    here.link(&there, "veth0", ["10.1.0.1/24", "10.1.0.2/24"]);
    Findings::of(info(FLAGS).env("UCX_TLS", "tcp").inside(&here)).has("interfaces", "ok", "lo, veth0").has(
        "tcp/veth0",
        "ok",
        "intact",
    );
    Findings::of(brief().inside(&here).env("UCX_NET_DEVICES", "lo,veth9"))
        .has("interfaces", "info", "these are up: lo, veth0")
        .has("interfaces", "warning", "names veth9");
    for device in ["lo", "veth0"] {
        here.ip(&format!("link set {device} down"));
    }
    Findings::of(info(FLAGS).env("UCX_TLS", "tcp").inside(&here))
        .has("interfaces", "warning", "no interface is up")
        .has("transports", "failure", "no transport can be used");
}

#[test]
fn tcp_that_is_blocked_taken_or_corrupted_is_a_failure() {
    let tcp = |network: &Namespace| info(FLAGS).env("UCX_TLS", "tcp").inside(network);
    let network = corrupting_network();
    Findings::of(tcp(&network)).has("tcp/lo", "failure", "bytes came back changed");

    let _taken = network.run(|| TcpListener::bind("127.0.0.1:7000")).unwrap();
    let one_port = tcp(&network).env("UCX_TCP_PORT_RANGE", "7000").env("UCX_TCP_AF_PRIO", "inet");
    Findings::of(one_port).has("tcp/lo", "failure", "no port of UCX_TCP_PORT_RANGE");

    network.exec("nft", "add rule inet noise out meta l4proto tcp drop");
    Findings::of(tcp(&network).env("UCX_PEER_TIMEOUT", "300ms")).has(
        "tcp/lo",
        "failure",
        "8 bytes did not come back",
    );
}

#[test]
fn in_the_guest_a_sound_port_passes_messages() {
    Findings::of(
        info(FLAGS).env("UCX_TLS", "ib").env("UCX_PEER_TIMEOUT", "5m").env("UCX_NET_DEVICES", "rxe0:1"),
    )
    .has("port rxe0:1", "ok", "GID index")
    .has("locked memory", "ok", "")
    .has("rc_verbs/rxe0:1", "ok", "intact")
    .has("ud_verbs/rxe0:1", "ok", "intact");
}

#[rstest]
#[case("UCX_IB_GID_INDEX", "200", "warning", "is 10.77.0.1 (RoCE v2)")]
#[case("UCX_IB_PKEY", "0x1234", "warning", "unset that variable")]
#[case("UCX_NET_DEVICES", "lo", "info", "leaves it out")]
fn in_the_guest_a_setting_that_rules_out_a_port_is_found(
    #[case] name: &str,
    #[case] value: &str,
    #[case] level: &str,
    #[case] part: &str,
) {
    Findings::of(brief().env("UCX_NET_DEVICES", "rxe0:1").env(name, value)).has("port rxe0:1", level, part);
}

#[test]
fn in_the_guest_what_a_device_lacks_is_a_warning() {
    Findings::of(with_little_locked_memory()).has("locked memory", "warning", "ulimit -l");
    let folder = Folder::new().with("libibverbs.so.1", "");
    Findings::of(brief().env("LD_LIBRARY_PATH", folder.path())).has("libibverbs", "warning", "not installed");
    let script = format!("mount -t tmpfs none /dev/infiniband && exec {INFO} {FLAGS}");
    let hidden = Run::new("unshare", &format!("--mount sh -c '{script}'")).env("UCX_TLS", "self");
    Findings::of(hidden.env("UCX_NET_DEVICES", "rxe0:1")).has("port rxe0:1", "warning", "/dev/infiniband");
    Child::spawn((), |(), _| {
        seccomp::refuse(&[libc::SYS_userfaultfd], libc::EPERM);
        Findings::of(brief()).has("userfaultfd", "warning", "seccomp");
    })
    .join();
}

#[test]
fn in_the_guest_a_port_that_is_down_is_found() {
    change_the_guest("ip link add cut0 type dummy; rdma link add rxecut type rxe netdev cut0");
    let findings = Findings::of(brief().env("UCX_NET_DEVICES", "rxecut:1"));
    change_the_guest("rdma link delete rxecut; ip link delete cut0");
    findings.has("port rxecut:1", "warning", "is down").has("port rxecut:1", "warning", "cable");
}

/// RoCE has no subnet manager, so no port of the guest's can wait for one. All is real but the state of the port.
#[test]
fn in_the_guest_a_port_that_is_said_to_wait_for_a_subnet_manager_is_found() {
    let folder = Folder::new().with("port.c", include_str!("../../fixtures/waiting-port.c"));
    Run::new("cc", "-shared -fPIC -Wall -o port.so port.c").within(&folder).text();
    let run = brief().env("UCX_NET_DEVICES", "rxe0:1").env("LD_AUDIT", folder.path().join("port.so"));
    Findings::of(run).has("port rxe0:1", "warning", "rxe0:1 is waiting for a subnet manager").has(
        "port rxe0:1",
        "warning",
        "opensm",
    );
}

#[test]
fn in_the_guest_a_device_that_cannot_lock_its_buffers_fails_each_message() {
    let run = with_little_locked_memory().env("UCX_TLS", "ib").env("UCX_NET_DEVICES", "rxe0:1");
    let findings = Findings::of(run.env("UCX_PEER_TIMEOUT", "5m"));
    for transport in ["rc_verbs", "ud_verbs"] {
        let check = format!("{transport}/rxe0:1");
        findings.has(&check, "failure", "cannot register").has(
            &check,
            "failure",
            &format!("UCX_TLS=^{transport}"),
        );
    }
    assert!(!findings.0.to_string().contains("left out by"), "{:#}", findings.0);
}

/// The other tests keep `CAP_SYS_PTRACE`, so these policies do not touch them.
#[test]
fn in_the_guest_each_policy_of_yama_has_its_remedy() {
    let set_scope = |scope| change_the_guest(&format!("echo {scope} >/proc/sys/kernel/yama/ptrace_scope"));
    let examine = |scope, allow| {
        set_scope(scope);
        let arguments = format!("--bounding-set=-sys_ptrace --inh-caps=-sys_ptrace {INFO} {FLAGS}");
        let run = Run::new("setpriv", &arguments).env("UCX_TLS", "sm").env("UCX_PEER_TIMEOUT", "5m");
        let findings = Findings::of(run.env("UCX_SHM_ALLOW_ATTACH", allow));
        set_scope(0);
        findings.has("shm/memory", "ok", "intact");
        findings
    };
    examine(1, "n").has("cross-memory attach", "warning", "set UCX_SHM_ALLOW_ATTACH=y");
    examine(1, "y").has("cross-memory attach", "ok", "");
    examine(2, "y").has("cross-memory attach", "warning", "kernel.yama.ptrace_scope");
}
