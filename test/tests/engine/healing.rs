//! Lanes that heal, and large messages on several rails.

use std::net::{Shutdown, TcpStream};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use rstest::rstest;
use rucx_test::cable::Cable;
use rucx_test::netns::Namespace;
use rucx_test::{Child, pattern};
use ucp::raw::{CloseMode, EndpointId};
use ucp::{AtomicOp, Context, MapOptions, Protocol, Status, Transport};
use uct::sim::Profile;

use crate::one_sided::{Kind, contents, expose};
use crate::rig::{A, B, Buffer, Fabric, Node, Rig, Shape, config};

const HEAL: &[(&str, &str)] = &[("HEAL", "y"), ("RNDV_THRESH", "60000")];

/// Sends batches of every protocol, stream bytes and atomic adds, and calls `disturb` while each is under way.
fn verified_stream(rig: &mut Rig, near: EndpointId, batches: u64, mut disturb: impl FnMut(&mut Rig, u64)) {
    const SIZES: [usize; 6] = [8, 30_000, 300_000, 0, 1000, 70_000];
    let far = rig.connect(B, A);
    let (counter, key) = expose(rig, near, Kind::Heap, 8, MapOptions::new());
    for batch in 0..batches {
        let mut outs = SIZES.map(|len| Buffer::pattern(batch + len as u64, len));
        let (mut rooms, mut streamed) =
            (SIZES.map(Buffer::room), [Buffer::pattern(batch, 5000), Buffer::room(5000)]);
        let mut posts = Vec::new();
        for (out, room) in outs.iter_mut().zip(&mut rooms) {
            posts.push((A, rig.engine(A).tag_send(near, 1, out.source(), 0)));
            posts.push((B, Ok(rig.engine(B).tag_receive(1, !0, room.sink(), 0))));
            posts.push((A, rig.engine(A).atomic(near, &key, 0, AtomicOp::Add(1u64), None, 0)));
        }
        posts.push((B, rig.engine(B).stream_send(far, streamed[0].source(), 0)));
        posts.push((A, rig.engine(A).stream_receive(near, streamed[1].sink(), usize::MAX, 0)));
        (0..batch % 7).for_each(|turn| _ = rig.node(turn as usize).turn());
        disturb(rig, batch);
        posts.push((A, rig.engine(A).flush(near, 0)));
        posts.into_iter().for_each(|(node, posted)| _ = rig.finish(node, posted));
        assert!(outs.iter().zip(&rooms).all(|(out, room)| out.bytes() == room.bytes()), "batch {batch}");
        assert!(streamed[0].bytes() == streamed[1].bytes(), "batch {batch}");
        assert_eq!(counter.load(0).unwrap(), (batch + 1) * SIZES.len() as u64);
    }
    assert_eq!(rig.engine(B).tag_probe(0, 0, false), None);
    assert!(rig.nodes.iter().all(|node| node.failures.is_empty()));
}

fn rebuilds(rig: &mut Rig, endpoint: EndpointId) -> u64 {
    rig.engine(A).endpoint_info(endpoint).unwrap().healing.unwrap().rebuilds
}

#[rstest]
#[case::guest_rc(Fabric::Rc, 20)]
#[case::guest_ud(Fabric::Ud, 5)]
#[case::tcp(Fabric::Tcp, 100)]
#[case::stream(Fabric::SimStream, 100)]
#[case::verbs(Fabric::SimVerbs, 100)]
fn nothing_is_lost_doubled_or_reordered_when_lanes_are_dropped(#[case] fabric: Fabric, #[case] breaks: u64) {
    let (mut rig, near) = Rig::connected(fabric, HEAL);
    rig.catch_up(near);
    verified_stream(&mut rig, near, breaks, |rig, _| rig.engine(A).break_lanes(near));
    let healing = rig.engine(A).endpoint_info(near).unwrap().healing.unwrap();
    assert!(healing.rebuilds >= breaks && healing.retransmits > 0, "{healing:?}");
    if fabric == Fabric::Rc {
        // Each break was a queue pair that the device reported to be in the error state.
        let (_, counters) = rig.engine(A).transport_counters().remove(0);
        assert!(counters.contains(&("failed_queue_pairs", breaks)), "{counters:?}");
    }
}

#[rstest]
#[case::guest_rc(Fabric::Rc)]
#[case::verbs(Fabric::SimVerbs)]
fn an_endpoint_that_heals_puts_and_gets_while_the_owner_computes(#[case] fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, HEAL);
    let (region, key) = expose(&mut rig, near, Kind::Heap, 100_000, MapOptions::new());
    let owner = rig.nodes.pop();
    let (mut out, mut room) = (Buffer::pattern(1, 100_000), Buffer::room(100_000));
    let put = rig.engine(A).put(near, &key, 0, out.source(), 0);
    let flush = rig.engine(A).flush(near, 0);
    rig.finish(A, flush);
    pattern::check(1, 100_000, &contents(&region));
    let get = rig.engine(A).get(near, &key, 0, room.sink(), 0);
    [put, get].into_iter().for_each(|posted| _ = rig.finish(A, posted));
    pattern::check(1, 100_000, room.bytes());
    let counters = rig.engine(A).endpoint_info(near).unwrap().counters;
    assert_eq!(counters.sent_by(Protocol::DeviceAccess).messages, 2);
    drop(owner);
}

#[rstest]
#[case::guest_rc(Fabric::Rc, 8)]
#[case::verbs(Fabric::SimVerbs, 60)]
fn a_devices_accesses_keep_their_order_through_a_break_and_a_flag_is_set_once(
    #[case] fabric: Fabric,
    #[case] breaks: u64,
) {
    const LEN: usize = 200_000;
    let (mut rig, near) = Rig::connected(fabric, HEAL);
    let (region, key) = expose(&mut rig, near, Kind::Heap, 8 + LEN, MapOptions::new());
    rig.catch_up(near);
    for round in 0..breaks {
        let (mut stale, mut out) = (Buffer::pattern(!round, LEN), Buffer::pattern(round, LEN));
        let (mut flag, mut room) = (Buffer::of(vec![1; 8], Shape::Contiguous), Buffer::room(LEN));
        let engine = rig.engine(A);
        let mut posts =
            vec![engine.put(near, &key, 8, stale.source(), 0), engine.put(near, &key, 8, out.source(), 0)];
        engine.fence();
        posts.push(engine.put(near, &key, 0, flag.source(), 0));
        posts.push(engine.get(near, &key, 8, room.sink(), 0));
        posts.push(engine.flush(near, 0));
        let mut raised = 0;
        let mut take_flag = || {
            if region.atomic(0, AtomicOp::Swap(0u64)).unwrap() != 0 {
                raised += 1;
                pattern::check(round, LEN, &contents(&region)[8..]);
            }
        };
        for turn in 0..round {
            rig.node(turn as usize).turn();
            take_flag();
        }
        rig.engine(A).break_lanes(near);
        rig.until("the flush", |rig| {
            take_flag();
            posts.iter().all(|posted| rig.node(A).outcome(posted.unwrap()).is_some())
        });
        posts.into_iter().for_each(|posted| _ = rig.finish(A, posted));
        assert_eq!(raised, 1, "round {round}");
        pattern::check(round, LEN, room.bytes());
        rig.catch_up(near);
    }
    let info = rig.engine(A).endpoint_info(near).unwrap();
    assert_eq!(info.counters.sent_by(Protocol::DeviceAccess).messages, 3 * breaks);
    assert_eq!(info.healing.unwrap().rebuilds, breaks);
}

/// Shuts down every TCP connection of this process behind its owner's back.
fn cut_connections() {
    for fd in std::fs::read_dir("/proc/self/fd").unwrap().flatten() {
        let fd: RawFd = fd.file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: it is only duplicated, which fails harmlessly if it has been closed meanwhile.
        if let Ok(socket) = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned().map(TcpStream::from)
            && socket.peer_addr().is_ok()
        {
            _ = socket.shutdown(Shutdown::Both);
        }
    }
}

#[test]
fn a_stream_survives_a_hundred_cut_sockets() {
    Child::spawn((), |(), _| {
        let (mut rig, near) = Rig::connected(Fabric::Tcp, HEAL);
        rig.catch_up(near);
        verified_stream(&mut rig, near, 100, |_, _| cut_connections());
        assert!(rebuilds(&mut rig, near) >= 100);
    })
    .join();
}

#[test]
fn a_listeners_client_heals_both_ends() {
    let mut rig = Rig::new(Fabric::Tcp, &[]);
    let (_, address) = rig.engine(B).listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let near = rig
        .engine(A)
        .connect_socket_with(address, None, 0, ucp::raw::EndpointOptions::default().heal(true))
        .unwrap();
    let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
    let far = rig.engine(B).accept(request).unwrap();
    for (node, endpoint) in [(A, near), (B, far), (A, near)] {
        rig.catch_up(near);
        rig.engine(node).break_lanes(endpoint);
    }
    rig.catch_up(near);
    let close = rig.engine(A).close(near, CloseMode::Flush, 0);
    rig.finish(A, close);
    assert_eq!(
        rig.get("word of the close", |rig| rig.node(B).failures.pop()).1.status(),
        Status::ConnectionReset
    );
}

#[test]
fn healing_outlasts_a_partition_but_not_its_deadline() {
    let (mut rig, near) = Rig::connected(Fabric::SimStream, &[("HEAL", "y"), ("HEAL_TIMEOUT", "1s")]);
    let domains = [A, B].map(|node| rig.node(node).domain.clone().unwrap());
    rig.catch_up(near);
    rig.network.partition(&domains[0], &domains[1]);
    let after_a_while = |rig: &mut Rig, done: &dyn Fn(&mut Rig) -> bool| {
        rig.until("time to pass", |rig| {
            rig.network.advance(Duration::from_millis(1));
            done(rig)
        });
    };
    after_a_while(&mut rig, &|rig| rebuilds(rig, near) >= 3);
    rig.network.heal();
    rig.network.advance(Duration::from_millis(100));
    rig.catch_up(near);

    let before = rebuilds(&mut rig, near);
    rig.network.partition(&domains[0], &domains[1]);
    let mut out = Buffer::pattern(1, 8);
    let send = rig.engine(A).tag_send_sync(near, 1, out.source(), 0).unwrap();
    after_a_while(&mut rig, &|rig| rig.engine(B).load().endpoints == 0 && !rig.node(A).failures.is_empty());
    assert_eq!(rig.wait(A, send).result, Err(Status::PeerTimeout));
    assert!(rig.node(A).failures[0].1.to_string().contains("UCX_HEAL_TIMEOUT"));
    // Pauses that double from a millisecond leave room for eleven tries in a second.
    assert!(rebuilds(&mut rig, near) - before <= 12);
}

#[rstest]
fn a_peer_that_closes_or_goes_is_not_waited_for(#[values(true, false)] destroyed: bool) {
    let (mut rig, near) = Rig::connected(Fabric::Tcp, &[("HEAL", "y"), ("HEAL_TIMEOUT", "1000s")]);
    rig.catch_up(near);
    let far = rig.connect(B, A);
    if destroyed {
        rig.nodes.pop();
    } else {
        _ = rig.engine(B).close(far, CloseMode::Force, 0);
    }
    assert_eq!(rig.get("the failure", |rig| rig.node(A).failures.pop()).1.status(), Status::ConnectionReset);
}

/// Sends large messages until a second rail is up.
pub fn raise_rail(rig: &mut Rig, near: EndpointId) {
    while rig.engine(A).endpoint_info(near).unwrap().rails.is_empty() {
        large_message(rig, near, 300_000, |_| {});
    }
}

pub fn large_message(rig: &mut Rig, near: EndpointId, len: usize, meanwhile: impl FnOnce(&mut Rig)) {
    let (mut out, mut room) = (Buffer::pattern(len as u64, len), Buffer::room(len));
    let receive = rig.engine(B).tag_receive(2, !0, room.sink(), 0);
    let send = rig.engine(A).tag_send(near, 2, out.source(), 0);
    meanwhile(rig);
    rig.finish(B, Ok(receive));
    rig.finish(A, send);
    pattern::check(len as u64, len, room.bytes());
}

#[rstest]
fn rails_share_a_message_by_their_speed_and_a_lost_ones_part_is_sent_again(
    #[values(Profile::stream(), Profile::verbs())] fast: Profile,
    #[values("auto", "put_zcopy")] scheme: &str,
    #[values(0, 3, 10, 30)] turns_before_the_loss: usize,
) {
    const LEN: usize = 4 << 20;
    let mut slow = fast.clone();
    slow.caps.device = "slow".into();
    slow.caps.costs.zcopy_bandwidth /= 3.0;
    slow.caps.costs.copy_bandwidth /= 3.0;
    let mut rig = Rig::new(Fabric::SimStream, &[]);
    let devices = [A, B].map(|_| [&fast, &slow].map(|profile| rig.network.domain(profile.clone())));
    let settings = config(Transport::Loopback, &[("RNDV_THRESH", "60000"), ("RNDV_SCHEME", scheme)]);
    rig.nodes = Vec::from(devices.clone().map(|[fast, slow]| {
        Node::new(&Context::builder().config(settings.clone()).domains(vec![fast, slow]).build().unwrap())
    }));
    let near = rig.connect(A, B);
    raise_rail(&mut rig, near);
    let before = rig.engine(A).endpoint_info(near).unwrap();
    large_message(&mut rig, near, LEN, |_| {});
    let after = rig.engine(A).endpoint_info(near).unwrap();
    let striped = [&before, &after].map(|info| info.counters.sent_by(Protocol::RendezvousStriped).bytes);
    assert_eq!((striped[1] - striped[0], &after.rails[0].0[..]), (LEN as u64, "slow"));
    assert!(
        (after.rails[0].1.bytes - before.rails[0].1.bytes).abs_diff(LEN as u64 / 4) <= 4096,
        "{:?}",
        after.rails
    );

    large_message(&mut rig, near, LEN, |rig| {
        (0..turns_before_the_loss * 2).for_each(|turn| _ = rig.node(turn).turn());
        rig.network.partition(&devices[A][1], &devices[B][1]);
    });
    rig.until("the rail to go", |rig| rig.network.connection_ends() == 2);
    assert!(rig.nodes.iter().all(|node| node.failures.is_empty() && node.engine.load().operations == 0));
}

#[rstest]
fn a_stream_survives_the_loss_of_either_of_two_veth_rails(#[values(true, false)] its_own: bool) {
    let hosts = [Namespace::new(), Namespace::new()];
    hosts[0].link(&hosts[1], "rail0", ["10.61.0.1/24", "10.61.0.2/24"]);
    hosts[0].link(&hosts[1], "rail1", ["10.61.1.1/24", "10.61.1.2/24"]);
    let settings = [HEAL, &[("NET_DEVICES", "rail0,rail1"), ("PEER_TIMEOUT", "3s")]].concat();
    // A socket is made in its maker's namespace, so all that connects runs in the first; the second only listens.
    let mut rig = Rig::new(Fabric::Loopback, &[]);
    rig.nodes = hosts.iter().map(|host| host.run(|| Node::on(Transport::Tcp, &settings))).collect();
    hosts[0].run(|| lose_a_rail(&mut rig, its_own, |lost| _ = hosts[0].ip(&format!("link set {lost} down"))));
}

#[rstest]
fn a_stream_survives_the_loss_of_either_of_two_rails_in_the_guest(#[values(true, false)] its_own: bool) {
    let numbers = Vec::from_iter((0..2).map(|rail| 2 * u8::from(its_own) + rail));
    let _cables = Vec::from_iter(numbers.iter().copied().map(Cable::new));
    Child::spawn((its_own, numbers), |(its_own, numbers), _| {
        let node = |end: usize| {
            let ports =
                Vec::from_iter(numbers.iter().map(|&number| Cable::ports(number)[end].clone())).join(",");
            Node::on(Transport::Rc, &[HEAL, &[("NET_DEVICES", &ports), ("PEER_TIMEOUT", "3s")]].concat())
        };
        let mut rig = Rig::new(Fabric::Loopback, &[]);
        rig.nodes = [A, B].map(node).into();
        lose_a_rail(&mut rig, its_own, |lost| {
            Cable::cut(*numbers.iter().find(|&&number| Cable::ports(number)[A] == lost).unwrap());
        });
    })
    .join();
}

/// Has `cut` take a device from the first node in the middle of a stream: that of its own lane, or that of its rail.
fn lose_a_rail(rig: &mut Rig, its_own: bool, cut: impl Fn(&str)) {
    let near = rig.connect(A, B);
    raise_rail(rig, near);
    let info = rig.engine(A).endpoint_info(near).unwrap();
    let lost = if its_own { info.route.unwrap().1 } else { info.rails[0].0.clone() };
    verified_stream(rig, near, 6, |_, batch| {
        if batch == 3 {
            cut(&lost);
        }
    });
    let info = rig.engine(A).endpoint_info(near).unwrap();
    assert!(info.counters.sent_by(Protocol::RendezvousStriped).messages >= 3);
    assert!(info.route.unwrap().1 != lost && info.rails.is_empty());
}
