//! Endpoints that connect when they are first used, and requests that are posted before there is a lane.

use std::time::Duration;

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::pattern;
use ucp::raw::CloseMode;
use ucp::{Context, MapOptions, Protocol, Status, Transport};
use uct::sim::Profile;

use crate::between_workers;
use crate::one_sided::{Kind, contents, expose};
use crate::rig::{A, B, Buffer, Fabric, Node, Rig, config, op};

#[rstest]
fn an_endpoint_has_no_connection_until_it_is_used(
    #[values(CloseMode::Flush, CloseMode::Force)] mode: CloseMode,
) {
    let mut rig = Rig::new(Fabric::SimVerbs, &[]);
    let [unused, sends, reads, watched] = [(); 4].map(|()| rig.connect(A, B));
    let (_region, _key) = expose(&mut rig, unused, Kind::Heap, 8, MapOptions::new());
    rig.engine(A).fence();
    for flush in
        [rig.engine(A).flush(unused, 0), Ok(rig.engine(A).flush_all(0)), rig.engine(A).close(unused, mode, 0)]
    {
        rig.finish(A, flush);
    }
    assert_eq!(rig.engine(A).endpoint_info(sends).unwrap().route.unwrap().0, Transport::Sim);
    assert_eq!((rig.network.connection_ends(), rig.engine(A).load().endpoints), (0, 3));

    let mut room = Buffer::room(1);
    rig.catch_up(sends);
    _ = rig.engine(A).stream_receive(reads, room.sink(), 1, 0).unwrap();
    rig.engine(A).watch_peer(watched);
    rig.until("the lanes", |rig| rig.engine(B).load().endpoints == 3);
    assert_eq!(rig.network.connection_ends(), 6);
}

#[rstest]
fn a_peers_end_fails_a_watched_endpoint_at_once_and_another_when_it_is_used(
    #[values(Fabric::Shm, Fabric::Tcp, Fabric::SimStream, Fabric::SimVerbs)] fabric: Fabric,
) {
    let mut rig = Rig::new(fabric, &[]);
    let [unused, watched] = [(); 2].map(|()| rig.connect(A, B));
    rig.engine(A).watch_peer(watched);
    rig.until("the lane", |rig| rig.engine(B).load().endpoints == 1);
    rig.nodes.pop();
    assert_eq!(rig.get("the failure", |rig| rig.node(A).failures.pop()).0, watched);
    assert!(rig.engine(A).endpoint_error(unused).is_none());

    let mut out = Buffer::pattern(1, 8);
    let send = rig.engine(A).tag_send(unused, 1, out.source(), 0).unwrap();
    assert_eq!(rig.wait(A, send).result, Err(Status::Unreachable));
    let (failed, error) = rig.get("the failure", |rig| rig.node(A).failures.pop());
    assert!(failed == unused && error.to_string().contains("cannot reach"), "{error}");
}

#[apply(between_workers)]
fn a_stream_ends_for_a_reader_whose_peer_closed_its_end_unused(fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let far = rig.connect(B, A);
    let close = rig.engine(B).close(far, CloseMode::Flush, 0);
    rig.finish(B, close);
    let mut room = Buffer::room(1);
    let receive = rig.engine(A).stream_receive(near, room.sink(), 1, 0).unwrap();
    assert_eq!(rig.wait(A, receive).result, Err(Status::ConnectionReset));
    assert!(rig.engine(A).stream_is_finished(near));
}

#[rstest]
fn a_peer_that_is_revoked_before_either_side_has_connected_reaches_no_region(
    #[values(Fabric::Shm, Fabric::Tcp)] fabric: Fabric,
    #[values(CloseMode::Flush, CloseMode::Force)] mode: CloseMode,
    #[values(Kind::Heap, Kind::Allocated)] kind: Kind,
) {
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let far = rig.connect(B, A);
    let (region, key) = expose(&mut rig, near, kind, 8, MapOptions::new());
    rig.engine(B).revoke(far);
    let close = rig.engine(B).close(far, mode, 0);
    while rig.node(B).outcome(close.unwrap()).is_none() {
        rig.node(B).turn();
    }
    let mut out = Buffer::pattern(1, 8);
    let posts = [rig.engine(A).put(near, &key, 0, out.source(), 0), rig.engine(A).flush(near, 0)];
    let results = posts.map(|posted| posted.and_then(|posted| rig.wait(A, posted).result));
    assert!(results.contains(&Err(Status::ConnectionReset)), "{results:?}");
    assert_eq!(contents(&region), [0; 8]);
}

#[apply(between_workers)]
fn a_forced_close_of_an_end_that_was_never_used_leaves_the_other_as_good_as_new(fabric: Fabric) {
    let mut rig = Rig::new(fabric, &[]);
    let region = rig.engine(B).context().allocate(8, MapOptions::new()).unwrap();
    let (packed, far) = (region.pack_key().unwrap(), rig.connect(B, A));
    let close = rig.engine(B).close(far, CloseMode::Force, 0);
    rig.finish(B, close);
    let near = rig.connect(A, B);
    let (key, mut out) = (rig.engine(A).unpack_key(near, &packed).unwrap(), Buffer::pattern(1, 8));
    for posted in [rig.engine(A).put(near, &key, 0, out.source(), 0), rig.engine(A).flush(near, 0)] {
        rig.finish(A, posted);
    }
    rig.catch_up(near);
    assert_eq!(contents(&region), out.bytes());
}

#[rstest]
#[case::mapped(Fabric::Shm, Protocol::DirectAccess)]
#[case::guest_rc(Fabric::Rc, Protocol::DeviceAccess)]
#[case::device(Fabric::SimVerbs, Protocol::DeviceAccess)]
#[case::messages(Fabric::Tcp, Protocol::EmulatedAccess)]
fn what_is_posted_before_a_listener_has_answered_takes_the_best_path_in_order(
    #[case] fabric: Fabric,
    #[case] protocol: Protocol,
) {
    const LEN: usize = 50_000;
    let mut rig = Rig::new(fabric, &[]);
    let (_, address) = rig.engine(B).listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let near = rig.engine(A).connect_socket(address, None, 0).unwrap();
    let (region, key) = expose(&mut rig, near, Kind::Allocated, LEN, MapOptions::new());
    assert_eq!(key.mapped().is_some(), fabric == Fabric::Shm);
    let [mut stale, mut out, mut withdrawn] = [1, 2, 3].map(|seed| Buffer::pattern(seed, LEN));
    let (engine, mut room) = (rig.engine(A), Buffer::room(LEN));
    let first = engine.put(near, &key, 0, stale.source(), 0);
    let cancelled = engine.tag_send(near, 1, withdrawn.source(), 0).unwrap();
    engine.fence();
    let second = engine.put(near, &key, 0, out.source(), 0);
    engine.fence();
    let (get, flush) = (engine.get(near, &key, 0, room.sink(), 0), engine.flush(near, 0));
    engine.cancel(op(cancelled));
    assert_eq!(rig.wait(A, cancelled).result, Err(Status::Canceled));

    let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
    rig.engine(B).accept(request).unwrap();
    rig.finish(A, flush);
    for posted in [first, second, get] {
        assert_eq!(rig.node(A).outcome(posted.unwrap()).unwrap().result, Ok(()));
    }
    assert!(contents(&region) == out.bytes() && room.bytes() == out.bytes());
    assert_eq!(rig.engine(A).endpoint_info(near).unwrap().counters.sent_by(protocol).messages, 3);
    assert_eq!(rig.engine(B).tag_probe(0, 0, false), None);
}

#[test]
fn an_early_key_of_another_context_fails_its_access_once_the_peer_is_known() {
    let mut rig = Rig::new(Fabric::Tcp, &[]);
    let (_, address) = rig.engine(B).listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let near = rig.engine(A).connect_socket(address, None, 0).unwrap();
    let own = rig.engine(A).context().allocate(8, MapOptions::new()).unwrap();
    let (key, mut out) =
        (rig.engine(A).unpack_key(near, &own.pack_key().unwrap()).unwrap(), Buffer::pattern(1, 8));
    let put = rig.engine(A).put(near, &key, 0, out.source(), 0).unwrap();
    let request = rig.get("the request", |rig| rig.node(B).requests.pop_front());
    rig.engine(B).accept(request).unwrap();
    assert_eq!(rig.wait(A, put).result, Err(Status::InvalidParam));
    rig.catch_up(near);
}

#[test]
fn a_devices_access_takes_the_route_that_works_when_the_best_leads_nowhere() {
    let (fast, mut slow) = (Profile::verbs(), Profile::verbs());
    slow.caps.device = "slow".into();
    slow.caps.costs.zcopy_bandwidth /= 3.0;
    slow.caps.costs.copy_bandwidth /= 3.0;
    let mut rig = Rig::new(Fabric::SimVerbs, &[]);
    let devices = [A, B].map(|_| [&fast, &slow].map(|profile| rig.network.domain(profile.clone())));
    rig.nodes = Vec::from(devices.clone().map(|[fast, slow]| {
        Node::new(
            &Context::builder()
                .config(config(Transport::Loopback, &[]))
                .domains(vec![fast, slow])
                .build()
                .unwrap(),
        )
    }));
    devices[B].iter().for_each(|theirs| rig.network.partition(&devices[A][0], theirs));
    let near = rig.connect(A, B);
    let (region, key) = expose(&mut rig, near, Kind::Heap, 50_000, MapOptions::new());
    let mut out = Buffer::pattern(1, 50_000);
    let (put, flush) = (rig.engine(A).put(near, &key, 0, out.source(), 0), rig.engine(A).flush(near, 0));
    rig.until("the flush", |rig| {
        rig.network.advance(Duration::from_millis(10));
        rig.node(A).outcome(flush.unwrap()).is_some()
    });
    [put, flush].into_iter().for_each(|posted| _ = rig.finish(A, posted));
    pattern::check(1, 50_000, &contents(&region));
    let info = rig.engine(A).endpoint_info(near).unwrap();
    assert_eq!(
        (&info.route.unwrap().1[..], info.counters.sent_by(Protocol::DeviceAccess).messages),
        ("slow", 1)
    );
}

#[rstest]
#[case::simulated(Fabric::SimVerbs)]
#[case::guest_rc(Fabric::Rc)]
fn an_abort_of_an_end_that_was_never_used_ends_the_peers_later_device_lane(#[case] fabric: Fabric) {
    let (mut rig, near) = Rig::connected(fabric, &[]);
    let (region, key) = expose(&mut rig, near, Kind::Heap, 8, MapOptions::new());
    let far = rig.connect(B, A);
    rig.engine(B).revoke(far);
    let close = rig.engine(B).close(far, CloseMode::Force, 0);
    rig.finish(B, close);
    rig.engine(A).watch_peer(near);
    assert_eq!(rig.get("the failure", |rig| rig.node(A).failures.pop()).0, near);
    assert!(rig.engine(A).put(near, &key, 0, Buffer::pattern(1, 8).source(), 0).is_err());
    assert_eq!(contents(&region), [0; 8]);
}

#[test]
fn what_a_first_post_has_polled_counts_at_the_next_progress() {
    let (mut rig, near) = Rig::connected(Fabric::Shm, &[]);
    rig.catch_up(near);
    let [_far, unused] = [(); 2].map(|()| rig.connect(B, A));
    let mut out = Buffer::pattern(1, 8);
    _ = rig.engine(A).tag_send(near, 1, out.source(), 0).unwrap();
    _ = rig.engine(B).tag_send(unused, 2, out.source(), 0).unwrap();
    assert!(rig.engine(B).tag_probe(1, !0, false).is_some());
    assert!(rig.engine(B).progress() > 0);
}

#[rstest]
fn sends_arrive_though_a_lane_that_crossed_them_is_told_of_the_close_first(
    #[values(Fabric::Shm, Fabric::Tcp)] fabric: Fabric,
) {
    const COUNT: u64 = 500;
    let mut rig = Rig::new(fabric, &[]);
    let (near, far, mut out) = (rig.connect(A, B), rig.connect(B, A), Buffer::pattern(1, 200));
    let alone = |rig: &mut Rig, posted| {
        rucx_test::wait::until("the first node", || {
            rig.node(A).turn();
            rig.node(A).outcome(posted).is_some()
        })
    };
    for tag in 0..COUNT {
        let send = rig.engine(A).tag_send(near, tag, out.source(), 0).unwrap();
        alone(&mut rig, send);
    }
    let close = rig.engine(A).close(near, CloseMode::Force, 0).unwrap();
    alone(&mut rig, close);
    rig.engine(B).watch_peer(far);
    _ = rig.engine(B).close(far, CloseMode::Flush, 0).unwrap();
    rucx_test::wait::keep(Duration::from_millis(20), || _ = rig.node(A).turn());
    rig.until("every message", |rig| rig.engine(B).load().messages == COUNT as usize);
}
