//! Peers that are killed, stopped, restarted or forked.

mod absences;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::netns::Namespace;
use rucx_test::transport::is_emulated;
use rucx_test::{Channel, Child, host, wait};
use ucp::raw::{Sink, Source};
use ucp::{MapOptions, Pack, Status, Transport, Unpack};
use uct::Arm;

use crate::drive::{Settings, spawn_echo};
use crate::rig::{A, B, Buffer, Node, Rig, Shape};
use crate::{MIB, on_each_transport};

pub const TIMEOUT: Duration = Duration::from_secs(3);
pub const IMPATIENT: Settings<'_> = &[("PEER_TIMEOUT", "3s")];
/// What a loaded machine may add to a bound. The bounds themselves are held without a clock: UD's on virtual time, and
/// RC's on the timers that it sets.
pub const SLACK: Duration = Duration::from_secs(15);

/// Where the kernel tells of a death, the timeout is out of reach, so that it cannot be what noticed.
fn watchful(transport: Transport) -> Node {
    let timeout = if is_emulated(transport) { "3s" } else { "1000s" };
    Node::on(transport, &[("PEER_TIMEOUT", timeout), ("RNDV_THRESH", "32k")])
}

/// Data whose process is killed once the start of it has moved.
struct Fatal;

impl Fatal {
    /// More than any transport's buffers hold, so that the send cannot be complete before the death.
    const LEN: usize = 32 * MIB;
    const TAG: u64 = 1;

    fn reach(offset: usize) {
        if offset >= MIB / 4 {
            rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL).unwrap();
        }
    }
}

impl Pack for Fatal {
    fn packed_len(&self) -> usize {
        Self::LEN
    }

    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        Self::reach(offset);
        out.fill(0);
        Ok(out.len())
    }
}

impl Unpack for Fatal {
    fn capacity(&self) -> usize {
        Self::LEN
    }

    fn unpack(&mut self, offset: usize, _: &[u8]) -> Result<(), Status> {
        Self::reach(offset);
        Ok(())
    }
}

const IDLE: u8 = 0;
const SENDING: u8 = 1;
const RECEIVING: u8 = 2;
/// Of a message that the victim sends and that nobody asks for while it lives.
const UNASKED: u64 = 2;

fn victim((transport, state): (Transport, u8), parent: &mut Channel) {
    let (mut node, mut remote) = (watchful(transport), Buffer::pattern(1, MIB));
    let endpoint = node.meet(parent);
    let _ = node.engine.tag_send(endpoint, UNASKED + u64::from(state), remote.source(), 0).unwrap();
    let (engine, fatal) = (&mut node.engine, NonNull::<Fatal>::dangling());
    // SAFETY: the value has no bytes.
    let (source, sink) = unsafe { (Source::packed(fatal), Sink::unpacked(fatal)) };
    match state {
        SENDING => _ = engine.tag_send(endpoint, Fatal::TAG, source, 0).unwrap(),
        RECEIVING => _ = engine.tag_receive(Fatal::TAG, !0, sink, 0),
        _ => {}
    }
    node.until("death", |_| false);
}

#[apply(on_each_transport)]
fn a_killed_peer_fails_its_endpoint_and_each_request_and_others_go_on(transport: Transport) {
    let mut node = watchful(transport);
    let mut bystander = spawn_echo(transport, &[]);
    let others = node.meet(&mut bystander);
    let [mut out, mut room] = [(); 2].map(|()| Buffer::of(vec![0; Fatal::LEN], Shape::Contiguous));
    let [mut small, mut long, mut stream] = [8, MIB, 8].map(Buffer::room);
    for state in [IDLE, SENDING, RECEIVING] {
        let (mut child, waiting) = (Child::spawn((transport, state), victim), UNASKED + u64::from(state));
        let endpoint = node.meet(&mut child);
        node.until("the RTS", |node| node.engine.tag_probe(waiting, !0, false).is_some());
        let (engine, start) = (&mut node.engine, Instant::now());
        let mut requests = vec![
            engine.tag_send_sync(endpoint, 9, small.source(), 0).unwrap(),
            engine.tag_send(endpoint, 9, long.source(), 0).unwrap(),
            engine.stream_receive(endpoint, stream.sink(), 1, 0).unwrap(),
        ];
        match state {
            SENDING => requests.push(engine.tag_receive(Fatal::TAG, !0, room.sink(), 0)),
            RECEIVING => requests.push(engine.tag_send(endpoint, Fatal::TAG, out.source(), 0).unwrap()),
            _ => child.kill(),
        }
        let (failed, error) = node.get("the failure", |node| node.failures.pop());
        let bound = if is_emulated(transport) { TIMEOUT } else { Duration::from_secs(1) };
        assert!(failed == endpoint && start.elapsed() < bound + SLACK, "{error}");
        for request in requests {
            assert_eq!(node.outcome(request).unwrap().result, Err(error.status()), "{state}: {error}");
        }
        assert_eq!(node.engine.tag_send(endpoint, 9, small.source(), 0), Err(error.status()));
        let stale = node.engine.tag_receive(waiting, !0, room.sink(), 0);
        assert!(node.wait(stale).result.is_err());
        node.converse(others);
        assert_eq!((node.failures.len(), node.engine.load().operations), (0, 0));
    }
}

/// The bound of a second, without a clock: the kernel wakes the worker, which then needs no timer.
#[rstest]
fn a_death_that_wakes_a_worker_is_reported_before_it_sleeps_again(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
) {
    let (mut node, mut child) = (watchful(transport), spawn_echo(transport, &[]));
    let endpoint = node.meet(&mut child);
    node.converse(endpoint);
    node.until("sleep", |node| node.engine.arm().unwrap() == Arm::Armed);
    child.kill();
    assert!(wait::is_readable(node.engine.fd().unwrap(), wait::DEADLINE));
    node.turn();
    node.until("the failure", |node| {
        !node.failures.is_empty() || {
            assert_eq!(node.engine.arm().unwrap(), Arm::Busy);
            false
        }
    });
    assert_eq!(node.failures[0].0, endpoint);
}

#[apply(on_each_transport)]
fn a_peer_that_is_stopped_or_busy_is_not_dead(transport: Transport) {
    const BACKLOG: usize = 300;
    let mut node = Node::on(transport, IMPATIENT);
    let [mut stopped, mut busy] = [(); 2].map(|()| {
        Child::spawn(transport, |transport, parent| {
            let mut node = Node::on(transport, IMPATIENT);
            node.meet(parent);
            node.expect(0, 8);
            parent.send(&());
            parent.recv::<()>();
            (0..BACKLOG).for_each(|_| node.expect(1, 4000));
            node.echo(parent);
        })
    });
    let endpoints = [&mut stopped, &mut busy].map(|child| {
        let endpoint = node.meet(child);
        node.send(endpoint, 0, 8);
        node.hear::<()>(child);
        endpoint
    });
    stopped.stop();
    let mut out = Buffer::pattern(1, 4000);
    for endpoint in endpoints {
        (0..BACKLOG).for_each(|_| _ = node.engine.tag_send(endpoint, 1, out.source(), 0).unwrap());
    }
    wait::keep(TIMEOUT * 3 / 2, || _ = node.turn());
    let mut living = vec![(endpoints[1], &mut busy)];
    if transport == Transport::Ud {
        let (failed, error) = node.get("the failure", |node| node.failures.pop());
        assert_eq!((failed, error.status()), (endpoints[0], Status::PeerTimeout));
    } else {
        stopped.resume();
        living.push((endpoints[0], &mut stopped));
    }
    for (endpoint, child) in living {
        child.send(&());
        node.converse(endpoint);
    }
    assert!(node.failures.is_empty(), "{:?}", node.failures);
}

/// Connects to a peer that is gone, and returns why nothing could be sent.
fn knock(node: &mut Node, address: &[u8]) -> Status {
    let mut out = Buffer::pattern(1, 8);
    let endpoint = match node.engine.connect(address) {
        Ok(endpoint) => endpoint,
        Err(error) => return error.status(),
    };
    let send = node.engine.tag_send_sync(endpoint, 1, out.source(), 0).unwrap();
    node.wait(send).result.unwrap_err()
}

#[apply(on_each_transport)]
fn a_restarted_peer_is_reached_by_its_new_address_and_never_by_its_old(transport: Transport) {
    fn incarnation(transport: Transport, parent: &mut Channel) {
        let mut node = Node::on(transport, &[("TCP_PORT_RANGE", "7000")]);
        parent.send(&node.address());
        node.echo(parent);
        parent.send(&node.engine.load().endpoints);
    }
    let body = |transport, _: &mut Channel| {
        let (mut node, mut first) = (Node::on(transport, IMPATIENT), Child::spawn(transport, incarnation));
        let stale: Vec<u8> = first.recv();
        let old = node.engine.connect(&stale).unwrap();
        node.converse(old);
        first.kill();
        let mut second = Child::spawn(transport, incarnation);
        let (fresh, mut out) = (second.recv::<Vec<u8>>(), Buffer::pattern(1, 8));
        let late = node.engine.tag_send_sync(old, 1, out.source(), 0).unwrap();
        assert_eq!(knock(&mut node, &stale), Status::Unreachable);
        assert!(node.wait(late).result.is_err());
        let new = node.engine.connect(&fresh).unwrap();
        node.converse(new);
        second.send(&());
        assert_eq!((node.hear::<usize>(&mut second), node.engine.load().messages), (1, 0));
    };
    match transport {
        Transport::Tcp => Child::spawn_in(&Namespace::new(), transport, body),
        _ => Child::spawn(transport, body),
    }
    .join();
}

#[test]
fn a_call_works_after_the_first_one_found_no_listener() {
    Child::spawn_in(&Namespace::new(), (), |(), _| {
        let ((mut rig, _), server) = (Rig::on(Transport::Tcp, &[]), "127.0.0.1:7000".parse().unwrap());
        let early = rig.engine(A).connect_socket(server, None, 0).unwrap();
        let (failed, error) = rig.get("the failure", |rig| rig.node(A).failures.pop());
        assert_eq!((failed, error.status()), (early, Status::NotConnected));
        rig.engine(B).listen(server).unwrap();
        let endpoint = rig.engine(A).connect_socket(server, None, 0).unwrap();
        let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
        rig.engine(B).accept(request).unwrap();
        rig.catch_up(endpoint);
    })
    .join();
}

#[apply(on_each_transport)]
fn killing_both_sides_leaves_nothing_behind(transport: Transport) {
    let mut children = [true, false].map(|leads| {
        Child::spawn((transport, leads), |(transport, leads), parent| {
            [c"/dev/shm", c"/tmp"].into_iter().for_each(|folder| host::private_folder(folder, 64 * MIB));
            let mut node = Node::on(transport, &[]);
            let _region = node.engine.context().allocate(MIB, MapOptions::new()).unwrap();
            let endpoint = node.meet(parent);
            if leads {
                node.converse(endpoint);
                parent.send(&());
            }
            node.echo(parent);
        })
    });
    let addresses = children.each_mut().map(|child| child.recv::<Vec<u8>>());
    children.iter_mut().rev().zip(&addresses).for_each(|(child, address)| child.send(address));
    children[0].recv::<()>();
    let pids = children.each_ref().map(|child| child.pid().to_string());
    // An open folder keeps its file system after the last process of its namespace has gone.
    let open =
        |pid| ["dev/shm", "tmp"].map(|folder| File::open(format!("/proc/{pid}/root/{folder}")).unwrap());
    let folders = pids.each_ref().map(open);
    children.iter().for_each(Child::stop);
    drop(children);
    for folder in folders.as_flattened() {
        let left: Vec<_> = fs::read_dir(format!("/proc/self/fd/{}", folder.as_raw_fd())).unwrap().collect();
        assert!(left.is_empty(), "{left:?}");
    }
    let segments = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let mut creators = segments.lines().filter_map(|segment| segment.split_whitespace().nth(4));
    assert!(!creators.any(|creator| pids.iter().any(|pid| pid == creator)), "{segments}");
}

#[apply(on_each_transport)]
fn after_a_fork_the_parent_goes_on_and_the_child_makes_its_own_context(transport: Transport) {
    fn forked(transport: Transport, inherited: Node) {
        let address = inherited.address();
        drop(inherited);
        let mut node = Node::on(transport, &[]);
        let endpoint = node.engine.connect(&address).unwrap();
        node.send(endpoint, 1, MIB);
        node.expect(2, 8);
    }
    Child::spawn(transport, |transport, _| {
        let (mut node, mut peer) = (Node::on(transport, &[]), spawn_echo(transport, &[]));
        let endpoint = node.meet(&mut peer);
        node.converse(endpoint);
        // SAFETY: the library's own threads are the only others, and it has to cope with those.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| forked(transport, node)));
            host::exit_now(outcome.is_err().into());
        }
        let mut room = Buffer::room(MIB);
        let receive = node.engine.tag_receive(1, !0, room.sink(), 0);
        let back = node.finish(Ok(receive)).endpoint;
        rucx_test::pattern::check(1, MIB, room.bytes());
        node.send(back, 2, 8);
        let mut status = -1;
        // SAFETY: it is our own child.
        node.until(
            "the forked child",
            |_| unsafe { libc::waitpid(child, &mut status, libc::WNOHANG) } == child,
        );
        assert_eq!(status, 0);
        node.converse(endpoint);
    })
    .join();
}
