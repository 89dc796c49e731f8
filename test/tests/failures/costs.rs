//! What things cost, in units that do not depend on the machine's load: instructions, bytes and calls.

use std::process::{self, Command};
use std::{env, fs, io, thread};

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};
use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::{Child, host, usage};
use ucp::raw::{CloseMode, EndpointId, Engine, Notice, Posted, Span};
use ucp::{Context, Transport};

use crate::drive::{sink, source};
use crate::rig::{A, B, Fabric, Node, Rig, config, op};
use crate::{KIB, on_each_transport};

/// Callgrind counts only inside this, and writes a file each time that it returns.
#[inline(never)]
#[unsafe(no_mangle)]
fn counted_by_callgrind(part: &mut dyn FnMut()) {
    part();
    std::hint::black_box(());
}

/// Runs the calling test again under callgrind, where `workload` has to count two parts. Returns their instructions.
fn instructions(workload: impl FnOnce()) -> [u64; 2] {
    const INSIDE: &str = "RUCX_TEST_CALLGRIND";
    if env::var_os(INSIDE).is_some() {
        workload();
        process::exit(0);
    }
    host::allow_many_descriptors();
    let test = thread::current().name().unwrap().to_owned();
    let file = format!("{}/{}.{test}", env!("CARGO_TARGET_TMPDIR"), process::id());
    let output = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--fair-sched=yes", &format!("--callgrind-out-file={file}")])
        .args(["--toggle-collect=counted_by_callgrind", "--dump-after=counted_by_callgrind"])
        .arg(env::current_exe().unwrap())
        .args(["--exact", &test, "--nocapture"])
        .env(INSIDE, "1")
        .output()
        .expect("valgrind is installed");
    let [first, second, _] = [".1", ".2", ""].map(|part| {
        let profile = fs::read_to_string(format!("{file}{part}")).unwrap_or_default();
        _ = fs::remove_file(format!("{file}{part}"));
        profile.lines().find_map(|line| line.strip_prefix("totals: ")?.parse().ok()).unwrap_or(0)
    });
    assert!(
        output.status.success() && first > 0 && second > 0,
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    [first, second]
}

#[test]
fn the_cost_of_a_match_does_not_grow_with_the_unexpected_messages() {
    const COUNTS: [u64; 2] = [12_500, 100_000];
    let [few, many] = instructions(|| {
        for count in COUNTS {
            let mut node = Node::on(Transport::Loopback, &[]);
            let endpoint = node.engine.connect(&node.address()).unwrap();
            for number in 0..count {
                let send = node.engine.tag_send(endpoint, number << 8, source(Span::EMPTY), 0);
                node.finish(send);
            }
            node.until("the messages", |node| node.engine.load().messages as u64 == count);
            counted_by_callgrind(&mut || {
                for tag in (0..count).rev().map(|number| number << 8) {
                    let mask = if tag >> 8 & 1 == 0 { !0 } else { !0xff };
                    let receive = node.engine.tag_receive(tag, mask, sink(Span::EMPTY), 0);
                    assert!(matches!(receive, Posted::Done(it) if it.tag == tag));
                }
            });
        }
    });
    let (few, many) = (few / COUNTS[0], many / COUNTS[1]);
    println!("instructions a match: {few} among {}, {many} among {}", COUNTS[0], COUNTS[1]);
    assert!(many < few * 5 / 4);
}

/// Calls that are made once an operation, or once an endpoint.
#[derive(Clone, Copy, Debug)]
enum Call {
    CancelOldestFirst,
    CancelNewestFirst,
    Close,
    Connect,
    FenceAndFlushAll,
}

#[rstest]
fn a_call_costs_no_more_beside_many_operations_and_endpoints(
    #[values(
        Call::CancelOldestFirst,
        Call::CancelNewestFirst,
        Call::Close,
        Call::Connect,
        Call::FenceAndFlushAll
    )]
    call: Call,
) {
    const CALLS: usize = 50;
    let [alone, beside] = instructions(|| {
        for others in [0, 2000] {
            // Only the first node ever makes progress, so its sends stay queued.
            let (mut rig, busy) = Rig::connected(Fabric::SimStream, &[]);
            let (address, engine) = (rig.node(B).address(), rig.engine(A));
            let send =
                |engine: &mut Engine, to| op(engine.tag_send_sync(to, 0, source(Span::EMPTY), 0).unwrap());
            let mut sends = Vec::new();
            if let Call::Connect | Call::FenceAndFlushAll = call {
                (0..others).for_each(|_| _ = engine.connect(&address).unwrap());
            } else {
                sends.extend((0..others + 4 * CALLS).map(|_| send(engine, busy)));
            }
            let mut doomed = Vec::new();
            if let Call::Close = call {
                // Progress is counted too, so the others first go as far as they can.
                for _ in 0..1000 {
                    rig.network.advance(std::time::Duration::from_micros(100));
                    rig.node(A).turn();
                }
                let engine = rig.engine(A);
                doomed.extend((0..CALLS).map(|_| engine.connect(&address).unwrap()));
                doomed.iter().for_each(|&to| _ = send(engine, to));
            }
            counted_by_callgrind(&mut || {
                for index in 0..CALLS {
                    let engine = rig.engine(A);
                    match call {
                        Call::CancelOldestFirst => engine.cancel(sends[index]),
                        Call::CancelNewestFirst => engine.cancel(sends[sends.len() - 1 - index]),
                        Call::Connect => _ = engine.connect(&address).unwrap(),
                        Call::FenceAndFlushAll => {
                            engine.fence();
                            assert!(matches!(engine.flush_all(0), Posted::Done(_)));
                        }
                        Call::Close => {
                            let close = engine.close(doomed[index], CloseMode::Force, 0);
                            rig.node(A).finish(close);
                        }
                    }
                }
            });
        }
    });
    println!("instructions a call: {} alone, {} beside others", alone / CALLS as u64, beside / CALLS as u64);
    assert!(beside < 2 * alone);
}

#[rstest]
fn idle_progress_with_a_thousand_endpoints_costs_at_most_twice_that_with_one(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
) {
    const CALLS: u64 = 10_000;
    let [one, thousand] = instructions(|| {
        let (mut rig, _) = Rig::on(transport, &[("PEER_TIMEOUT", "1000s")]);
        for more in [0, 999] {
            let endpoints: Vec<_> = (0..more).map(|_| rig.connect(A, B)).collect();
            let send = |to| rig.engine(A).tag_send(to, 1, source(Span::EMPTY), 0);
            let sends: Vec<_> = endpoints.into_iter().map(send).collect();
            sends.into_iter().for_each(|send| _ = rig.finish(A, send));
            rig.until("the messages", |rig| rig.engine(B).load().messages == more);
            let mut idle =
                || (0..CALLS).for_each(|_| rig.nodes.iter_mut().for_each(|it| _ = it.engine.progress()));
            // Long enough for endpoints that have had traffic to count as quiet.
            (0..5).for_each(|_| idle());
            counted_by_callgrind(&mut idle);
        }
    });
    println!("instructions a call: {} with one, {} with a thousand", one / CALLS / 2, thousand / CALLS / 2);
    assert!(thousand <= 2 * one);
}

#[apply(on_each_transport)]
fn an_endpoint_with_no_traffic_costs_under_a_kibibyte_at_each_end(transport: Transport) {
    /// Just short of a power of two, as the tables are. Each queue pair takes the guest milliseconds.
    fn count(transport: Transport) -> usize {
        if transport == Transport::Rc { 250 } else { 1000 }
    }
    /// They are made a few at a time, since a backlog of hellos would touch more of a queue whose size is fixed.
    const BATCHES: usize = 25;
    fn patient(transport: Transport) -> Node {
        Node::on(transport, &[("PEER_TIMEOUT", "1000s")])
    }
    /// The heap and the shared pages that `node` gains for each endpoint, from before `start` until it has them all.
    /// On RC that leaves out libibverbs's record of the queue pair, as on TCP it does the kernel's of the socket.
    fn cost(transport: Transport, node: &mut Node, start: impl FnOnce(&mut Node)) -> usize {
        let heap = if transport == Transport::Rc { usage::held } else { host::heap };
        let memory = || heap() + host::size("RssShmem");
        let before = memory();
        start(node);
        node.until("the endpoints", |node| node.engine.load().endpoints == 1 + count(transport));
        (0..100).for_each(|_| _ = node.turn());
        // Handshakes that are not over yet hold more.
        node.get("the cost to be under 1 KiB", |_| {
            Some((memory() - before) / count(transport)).filter(|&bytes| bytes < KIB)
        })
    }
    host::allow_many_descriptors();
    let mut child = Child::spawn(transport, |transport, parent| {
        let (mut node, mut peer) = (
            patient(transport),
            Child::spawn(transport, |transport, parent| {
                let mut node = patient(transport);
                parent.send(&node.address());
                node.expect(0, 8);
                let cost = cost(transport, &mut node, |node| {
                    for batch in 1..=BATCHES {
                        parent.send(&());
                        let expected = 1 + batch * count(transport) / BATCHES;
                        node.until("a batch", |node| node.engine.load().endpoints == expected);
                    }
                });
                parent.send(&cost);
                node.hear::<()>(parent);
            }),
        );
        let address: Vec<u8> = peer.recv();
        let first = node.engine.connect(&address).unwrap();
        node.send(first, 0, 8);
        let mut theirs = 0_usize;
        let ours = cost(transport, &mut node, |node| {
            for number in 0..count(transport) {
                if number % (count(transport) / BATCHES) == 0 {
                    node.hear::<()>(&mut peer);
                }
                let endpoint = node.engine.connect(&address).unwrap();
                node.engine.watch_peer(endpoint);
            }
            theirs = node.hear(&mut peer);
        });
        parent.send(&(ours, theirs));
    });
    let (ours, theirs): (usize, usize) = child.recv();
    println!("bytes an endpoint: {ours} where it was made, {theirs} at the peer");
    assert!([ours, theirs].iter().all(|bytes| (100..KIB).contains(bytes)), "{ours} and {theirs} bytes");
}

#[apply(on_each_transport)]
fn unused_endpoints_hold_no_descriptors_and_under_half_a_kibibyte_each(transport: Transport) {
    /// Just short of a power of two, as the tables are.
    const COUNT: usize = 131_000;
    Child::spawn(transport, |transport, _| {
        let (mut node, peer) = (Node::on(transport, &[]), Node::on(transport, &[]));
        let held = || (fs::read_dir("/proc/self/fd").unwrap().count(), usage::held());
        let (address, (descriptors, memory)) = (peer.address(), held());
        (0..COUNT).for_each(|_| _ = node.engine.connect(&address).unwrap());
        node.turn();
        let bytes = (held().1 - memory) / COUNT;
        assert!(
            held().0 == descriptors && (100..KIB / 2).contains(&bytes),
            "{:?}, {bytes} bytes each",
            held()
        );
    })
    .join();
}

/// Sends `count` small messages, with their receives posted first, using nothing but the engines.
fn small_messages(rig: &mut Rig, endpoint: EndpointId, count: u64, mut idle: impl FnMut()) {
    for number in 0..count {
        let (out, mut room) = (number.to_ne_bytes(), [0xff; 8]);
        let receive = rig.engine(B).tag_receive(1, !0, sink(Span::of_mut(&mut room)), 0);
        let send = rig.engine(A).tag_send(endpoint, 1, source(Span::of(&out)), 0).unwrap();
        let mut pending = [receive, send].iter().filter(|it| matches!(it, Posted::Pending(_))).count();
        while pending > 0 {
            for Node { engine, .. } in &mut rig.nodes {
                engine.progress();
                while let Some(notice) = engine.next_notice() {
                    assert!(matches!(notice, Notice::Completed(it) if it.result.is_ok()));
                    pending -= 1;
                }
            }
            idle();
        }
        assert_eq!(room, out);
    }
}

#[apply(on_each_transport)]
fn a_small_message_allocates_nothing(transport: Transport) {
    let (mut rig, endpoint) = Rig::on(transport, &[]);
    // Queues and pools grow to their working size in the first rounds.
    let round = |_| usage::allocations(|| small_messages(&mut rig, endpoint, 200, thread::yield_now));
    assert!((0..8).map(round).any(|allocations| allocations == 0));
}

/// From now on, any system call of this thread's but the one that ends the process kills it.
fn forbid_system_calls() {
    let step =
        |code: u32, k: u32, skip_if_false| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_exit_group as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_KILL_PROCESS, 0),
    ];
    let program = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads the program, which outlives the call.
    let failed =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, 0, &raw const program) };
    assert_eq!(failed, 0, "{}", io::Error::last_os_error());
}

#[rstest]
fn a_small_message_on_shared_memory_makes_no_system_call(#[values(false, true)] may_sleep: bool) {
    Child::spawn(may_sleep, |may_sleep, _| {
        let spinning = || Node::new(&Context::builder().config(config(Transport::Shm, &[])).build().unwrap());
        let (mut rig, endpoint) =
            if may_sleep { Rig::on(Transport::Shm, &[]) } else { Rig::of([spinning(), spinning()]) };
        small_messages(&mut rig, endpoint, 1000, thread::yield_now);
        rucx_test::wait::keep(std::time::Duration::from_millis(50), || {
            small_messages(&mut rig, endpoint, 1, || {})
        });
        forbid_system_calls();
        small_messages(&mut rig, endpoint, 100_000, || {});
        host::exit_now(0);
    })
    .join();
}

#[test]
fn tcp_peers_that_have_all_sent_at_once_and_fallen_silent_keep_no_buffers() {
    const PEERS: usize = 300;
    Child::spawn((), |(), _| {
        host::allow_many_descriptors();
        let (mut rig, _) = Rig::on(Transport::Tcp, &[("STAND_IN", "n")]);
        let (endpoints, before) = (Vec::from_iter((0..PEERS).map(|_| rig.connect(A, B))), usage::rss());
        for round in 1..=3 {
            let send = |&to| rig.engine(A).tag_send(to, 1, source(Span::EMPTY), 0);
            Vec::from_iter(endpoints.iter().map(send)).into_iter().for_each(|send| _ = rig.finish(A, send));
            rig.until("the messages", |rig| rig.engine(B).load().messages == round * PEERS);
        }
        let bytes = usage::rss().saturating_sub(before) / PEERS;
        assert!(bytes < 12 * KIB, "{bytes} bytes for each connection's two ends");
    })
    .join();
}
