//! Big jobs on verbs: every peer starts on UD, and a bounded number get a queue pair.

use std::time::Duration;

use rstest::rstest;
use rucx_test::{Child, host, pattern, usage};
use ucp::raw::{CloseMode, EndpointId};
use ucp::{MapOptions, Protocol, Transport};
use uct::ib::fake::Fabric;
use uct::sim::{Network, Profile};

use crate::drive::{Settings, Verbs};
use crate::rig::{A, B, Buffer, Node, Rig};
use crate::{KIB, MIB};

/// So many workers, each with room for so many queue pairs.
fn job(verbs: Verbs, workers: u16, room: &str) -> Rig {
    let (fabric, settings) =
        (Fabric::default(), [("TLS", "rc,ud"), ("RC_VERBS_MAX_NUM_EPS", "0"), ("RC_MAX_ON_DEMAND", room)]);
    let node = |lid| verbs.node(&fabric, lid, Transport::Ud, &settings);
    Rig { nodes: (1..=workers).map(node).collect(), network: Network::new(0) }
}

/// Sends numbered messages with one tag, all at once, and checks that they arrive in order.
#[track_caller]
fn stream(rig: &mut Rig, (from, endpoint, to): (usize, EndpointId, usize), count: u64, len: usize) {
    let mut outs = Vec::from_iter((0..count).map(|seed| Buffer::pattern(seed, len)));
    let sends =
        Vec::from_iter(outs.iter_mut().map(|out| rig.engine(from).tag_send(endpoint, 1, out.source(), 0)));
    for seed in 0..count {
        let mut room = Buffer::room(len);
        let receive = rig.engine(to).tag_receive(1, !0, room.sink(), 0);
        rig.finish(to, Ok(receive));
        pattern::check(seed, len, room.bytes());
    }
    sends.into_iter().for_each(|send| _ = rig.finish(from, send));
}

fn transport(rig: &mut Rig, node: usize, endpoint: EndpointId) -> Transport {
    rig.node(node).route(endpoint).0
}

#[rstest]
fn a_peer_stays_on_ud_until_it_is_busy_or_sends_long_messages_and_keeps_its_order(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
    #[values((600, 8), (3, 200 * KIB))] work: (u64, usize),
) {
    let mut rig = job(verbs, 2, "64");
    let endpoint = rig.connect(A, B);
    stream(&mut rig, (A, endpoint, B), 100, 8);
    assert_eq!(transport(&mut rig, A, endpoint), Transport::Ud);
    rig.until("a queue pair", |rig| {
        stream(rig, (A, endpoint, B), work.0, work.1);
        transport(rig, A, endpoint) == Transport::Rc
    });
    stream(&mut rig, (A, endpoint, B), work.0, work.1);
}

#[rstest]
fn accesses_with_a_key_from_before_the_queue_pair_pass_to_the_device(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let mut rig = job(verbs, 2, "64");
    let endpoint = rig.connect(A, B);
    let region = rig.engine(B).context().map(pattern::bytes(1, 64 * KIB), MapOptions::new()).unwrap();
    let key = rig.engine(A).unpack_key(endpoint, &region.pack_key().unwrap()).unwrap();
    let mut room = Buffer::room(64 * KIB);
    rig.until("a get by the device", |rig| {
        room.bytes_mut().fill(0);
        let get = rig.engine(A).get(endpoint, &key, 0, room.sink(), 0);
        rig.finish(A, get);
        pattern::check(1, 64 * KIB, room.bytes());
        rig.node(A).bytes_sent_by(endpoint, Protocol::DeviceAccess) > 0
    });
    assert_eq!(transport(&mut rig, A, endpoint), Transport::Rc);
}

#[rstest]
fn two_workers_that_turn_busy_at_once_share_one_queue_pair(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let mut rig = job(verbs, 2, "2");
    let ends = [(A, rig.connect(A, B), B), (B, rig.connect(B, A), A)];
    ends.into_iter().for_each(|end| stream(&mut rig, end, 1, 8));
    rig.until("both to move", |rig| {
        let mut outs = [(); 2].map(|()| Buffer::pattern(1, 100 * KIB));
        let mut rooms = [(); 2].map(|()| Buffer::room(100 * KIB));
        let sends = [A, B].map(|me| rig.engine(me).tag_send(ends[me].1, 1, outs[me].source(), 0));
        for me in [A, B] {
            let receive = rig.engine(me).tag_receive(1, !0, rooms[me].sink(), 0);
            rig.finish(me, Ok(receive));
            pattern::check(1, 100 * KIB, rooms[me].bytes());
        }
        [A, B].into_iter().for_each(|me| _ = rig.finish(me, sends[me]));
        ends.iter().all(|&(me, endpoint, _)| transport(rig, me, endpoint) == Transport::Rc)
    });
    for (me, endpoint, _) in ends {
        let close = rig.engine(me).close(endpoint, CloseMode::Flush, 0);
        rig.finish(me, close);
    }
    rig.until("both to end", |rig| rig.nodes.iter().all(|node| node.engine.load().endpoints == 0));
}

#[rstest]
fn the_one_queue_pair_passes_from_a_peer_that_has_gone_quiet_to_one_that_is_busy(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let mut rig = job(verbs, 3, "1");
    let ends = [1, 2].map(|peer| (A, rig.connect(A, peer), peer));
    for [busy, quiet] in [[0, 1], [1, 0], [0, 1]].map(|order| order.map(|index| ends[index])) {
        rig.until("the queue pair", |rig| {
            stream(rig, busy, 1, 100 * KIB);
            transport(rig, A, busy.1) == Transport::Rc
        });
        stream(&mut rig, quiet, 5, 8);
        assert_eq!(transport(&mut rig, A, quiet.1), Transport::Ud);
    }
}

#[rstest]
fn a_server_takes_only_so_many_clients_on_rc_and_the_rest_on_ud(
    #[values(Verbs::fake, Verbs::guest)] verbs: Verbs,
) {
    let fabric = Fabric::default();
    let node =
        |lid| verbs.node(&fabric, lid, Transport::Ud, &[("TLS", "rc,ud"), ("RC_VERBS_MAX_NUM_EPS", "2")]);
    let mut rig = Rig { nodes: (1..=7).map(node).collect(), network: Network::new(0) };
    let mut used = |client| {
        let endpoint = rig.connect(client, A);
        stream(&mut rig, (client, endpoint, A), 1, 8);
        transport(&mut rig, client, endpoint)
    };
    assert_eq!([1, 2, 3, 4].map(&mut used), [Transport::Rc; 4]);
    assert_eq!([5, 6].map(used), [Transport::Ud; 2]);
}

/// Each rank connects to every other before it polls.
fn rank((me, settings): (usize, Vec<(String, String)>), parent: &mut rucx_test::Channel) {
    let settings = Vec::from_iter(settings.iter().map(|(name, value)| (&**name, &**value)));
    let mut node = Node::on(Transport::Rc, &settings);
    parent.send(&node.address());
    let addresses: Vec<Vec<u8>> = parent.recv();
    let others = Vec::from_iter((0..addresses.len()).filter(|&other| other != me));
    let mut out = Buffer::pattern(me as u64, 70 * KIB);
    let sends = Vec::from_iter(others.iter().map(|&other| {
        let endpoint = node.engine.connect(&addresses[other]).unwrap();
        node.engine.tag_send(endpoint, me as u64, out.source(), 0)
    }));
    others.iter().for_each(|&other| node.expect(other as u64, 70 * KIB));
    sends.into_iter().for_each(|send| _ = node.finish(send));
    parent.send(&());
    node.hear::<()>(parent);
}

#[rstest]
#[case::rc_alone(&[("TLS", "rc")])]
#[case::few_queue_pairs(&[("TLS", "rc,ud"), ("RC_VERBS_MAX_NUM_EPS", "0"), ("RC_MAX_ON_DEMAND", "3")])]
fn guest_ranks_that_all_connect_to_each_other_at_once_all_get_through(#[case] settings: Settings<'_>) {
    let settings = Vec::from_iter(settings.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
    let mut ranks = Vec::from_iter((0..10).map(|me| Child::spawn((me, settings.clone()), rank)));
    let addresses = Vec::<Vec<u8>>::from_iter(ranks.iter_mut().map(|rank| rank.recv()));
    ranks.iter_mut().for_each(|rank| rank.send(&addresses));
    ranks.iter_mut().for_each(|rank| rank.recv::<()>());
    ranks.iter_mut().for_each(|rank| rank.send(&()));
    ranks.into_iter().for_each(Child::join);
}

/// Each peer is a whole worker, and all send to the first at once. A tenth of them then have work for its device.
#[rstest]
#[case::that_have_many_peers_too("0", 64)]
#[case::that_have_no_other_peer("256", 2 * 256 + 64)]
fn a_worker_has_few_queue_pairs_and_little_memory_for_each_of_ten_thousand_peers(
    #[case] most_on_rc: &str,
    #[case] queue_pairs: usize,
) {
    const PEERS: usize = 10_000;
    Child::spawn((most_on_rc.to_owned(), queue_pairs), |(most_on_rc, queue_pairs), _| {
        host::allow_many_descriptors();
        let network = Network::new(1);
        let node = |most| {
            Node::simulated(
                &network,
                Profile::card(),
                &[("RC_VERBS_MAX_NUM_EPS", most), ("STAND_IN", "n"), ("PEER_TIMEOUT", "1000s")],
            )
        };
        let (mut hub, first) = (node(&most_on_rc), node(&most_on_rc));
        let mut peers = Vec::from_iter((0..PEERS).map(|_| Node::new(first.engine.context())));
        let (address, mut held, mut most) = (hub.address(), 0, 0);
        let endpoints = Vec::from_iter(peers.iter_mut().map(|peer| peer.engine.connect(&address).unwrap()));
        for (len, step) in [(8, 1), (100 * KIB, 10)] {
            let mut out = Buffer::pattern(1, len);
            let mut rooms = Vec::from_iter((0..PEERS / step).map(|_| Buffer::room(len)));
            let mut sends = Vec::from_iter((0..PEERS).step_by(step).map(|peer| {
                (peer, peers[peer].engine.tag_send_sync(endpoints[peer], 1, out.source(), 0).unwrap())
            }));
            let senders = Vec::from_iter(sends.iter().map(|&(peer, _)| peer));
            let mut receives =
                Vec::from_iter(rooms.iter_mut().map(|room| hub.engine.tag_receive(1, !0, room.sink(), 0)));
            // Some more rounds, for lanes that are still being made.
            let mut rounds_left = 50;
            while rounds_left > 0 {
                rounds_left -= usize::from(sends.is_empty() && receives.is_empty());
                network.advance(Duration::from_millis(1));
                senders.iter().for_each(|&peer| _ = peers[peer].turn());
                hub.turn();
                sends
                    .retain(|&(peer, send)| peers[peer].outcome(send).map(|it| it.result.unwrap()).is_none());
                receives.retain(|&receive| hub.outcome(receive).map(|it| it.result.unwrap()).is_none());
                most = most.max(hub.domain.as_ref().unwrap().connections());
            }
            assert!(rooms.iter().all(|room| room.bytes() == out.bytes()));
        }
        assert_eq!((hub.engine.load().endpoints, hub.failures.len(), most), (PEERS, 0, queue_pairs));

        // What its end frees is what it had, with the simulator's share for its connections.
        let Node { engine, .. } = hub;
        held += usage::held();
        drop(engine);
        held -= usage::held();
        println!("{} bytes for each peer", held / PEERS);
        assert!((4 * MIB..PEERS * 5 * KIB / 2).contains(&held));
    })
    .join();
}
