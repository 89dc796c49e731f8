//! Large messages and batches over two devices, one of which breaks or lags, on endpoints that do not heal.

use std::sync::Arc;

use rstest::rstest;
use rucx_test::cable::Cable;
use rucx_test::netns::Namespace;
use rucx_test::{Child, pattern};
use ucp::raw::{CloseMode, Direction, EndpointId};
use ucp::{Batch, Context, MapOptions, Region, Segment, Transport};
use uct::sim::{Domain, Profile};

use crate::healing::raise_rail;
use crate::rig::{A, B, Buffer, Fabric, Node, Rig, config};

/// Sends `len` bytes, and has `disturb` act after `turns` turns of each node.
fn send_through(rig: &mut Rig, near: EndpointId, len: usize, turns: usize, disturb: impl FnOnce(&mut Rig)) {
    let (mut out, mut room) = (Buffer::pattern(5, len), Buffer::room(len));
    let receive = rig.engine(B).tag_receive(2, !0, room.sink(), 0);
    let send = rig.engine(A).tag_send(near, 2, out.source(), 0);
    (0..2 * turns).for_each(|turn| _ = rig.node(turn).turn());
    disturb(rig);
    rig.finish(A, send);
    // Whatever reads the sender's buffer after its completion reads this.
    out.bytes_mut().fill(0);
    rig.finish(B, Ok(receive));
    pattern::check(5, len, room.bytes());
}

/// Two nodes with two such simulated devices each, of which the latter is named `second`.
fn on_two_devices(first: Profile, settings: &[(&str, &str)]) -> (Rig, [[Arc<Domain>; 2]; 2]) {
    let (mut second, settings) = (first.clone(), config(Transport::Loopback, settings));
    second.caps.device = "second".into();
    let mut rig = Rig::new(Fabric::SimStream, &[]);
    let devices = [A, B].map(|_| [&first, &second].map(|profile| rig.network.domain(profile.clone())));
    rig.nodes = Vec::from(devices.clone().map(|[first, second]| {
        Node::new(&Context::builder().config(settings.clone()).domains(vec![first, second]).build().unwrap())
    }));
    (rig, devices)
}

#[rstest]
fn a_rail_that_breaks_at_any_step_of_a_message_costs_it_no_byte(
    #[values(Profile::stream(), Profile::verbs())] first: Profile,
    #[values("auto", "put_zcopy", "am")] scheme: &str,
) {
    for turns in (0..40).chain((40..200).step_by(16)) {
        let (mut rig, devices) =
            on_two_devices(first.clone(), &[("RNDV_THRESH", "60000"), ("RNDV_SCHEME", scheme)]);
        let near = rig.connect(A, B);
        raise_rail(&mut rig, near);
        let rail = usize::from(rig.engine(A).endpoint_info(near).unwrap().rails[0].0 == "second");
        send_through(&mut rig, near, 300_000, turns, |rig| {
            rig.network.partition(&devices[A][rail], &devices[B][rail])
        });
        rig.until("the parts to end", |rig| rig.nodes.iter().all(|node| node.engine.load().operations == 0));
    }
}

/// Two nodes on two veth pairs, of which the first is to connect from its namespace.
fn on_two_links(hosts: &[Namespace; 2], subnet: u8) -> Rig {
    for rail in 0..2 {
        let [near, far] = [1, 2].map(|host| format!("10.{subnet}.{rail}.{host}/24"));
        hosts[0].link(&hosts[1], &format!("rail{rail}"), [&near, &far]);
    }
    let settings = [("NET_DEVICES", "rail0,rail1"), ("PEER_TIMEOUT", "3s"), ("RNDV_THRESH", "60000")];
    let mut rig = Rig::new(Fabric::Loopback, &[]);
    rig.nodes = hosts.iter().map(|host| host.run(|| Node::on(Transport::Tcp, &settings))).collect();
    rig
}

fn rail_device(rig: &mut Rig, near: EndpointId) -> String {
    raise_rail(rig, near);
    rig.engine(A).endpoint_info(near).unwrap().rails[0].0.clone()
}

/// Makes a device of the first host's so slow that its socket takes a part long before that has arrived.
fn slow_down(host: &Namespace, device: &str) {
    let arguments =
        ["qdisc", "add", "dev", device, "root", "tbf", "rate", "4mbit", "burst", "16k", "limit", "4m"];
    assert!(host.run(|| std::process::Command::new("tc").args(arguments).status()).unwrap().success());
}

#[test]
fn a_part_that_a_socket_has_taken_is_sent_again_if_its_rail_goes_down() {
    let hosts = [Namespace::new(), Namespace::new()];
    let mut rig = on_two_links(&hosts, 62);
    hosts[0].run(|| {
        let near = rig.connect(A, B);
        let rail = rail_device(&mut rig, near);
        slow_down(&hosts[0], &rail);
        send_through(&mut rig, near, 300_000, 0, |rig| {
            let sent = |rig: &mut Rig| rig.engine(A).endpoint_info(near).unwrap().rails[0].1.bytes;
            let before = sent(rig);
            rig.until("the part to leave", |rig| sent(rig) > before);
            hosts[0].ip(&format!("link set {rail} down"));
        });
    });
}

#[rstest]
fn the_end_of_an_endpoint_does_not_overtake_a_slow_rail(#[values(A, B)] leaver: usize) {
    const LEN: usize = 300_000;
    let hosts = [Namespace::new(), Namespace::new()];
    let mut rig = on_two_links(&hosts, 63);
    hosts[0].run(|| {
        let near = rig.connect(A, B);
        let rail = rail_device(&mut rig, near);
        slow_down(&hosts[0], &rail);
        let (mut out, mut room) = (Buffer::pattern(5, LEN), Buffer::room(LEN));
        let receive = rig.engine(B).tag_receive(2, !0, room.sink(), 0);
        let posts = [rig.engine(A).tag_send(near, 2, out.source(), 0), Ok(receive)];
        rig.finish(leaver, posts[leaver]);
        if leaver == A {
            let close = rig.engine(A).close(near, CloseMode::Flush, 0);
            rig.finish(A, close);
        }
        rig.engine(leaver).shut_down();
        rig.finish(1 - leaver, posts[1 - leaver]);
        pattern::check(5, LEN, room.bytes());
    });
}

#[rstest]
fn a_rail_that_is_cut_in_mid_message_costs_it_no_byte_in_the_guest(
    #[values((10, "auto"), (12, "put_zcopy"), (14, "am"))] case: (u8, &str),
) {
    let _cables = [case.0, case.0 + 1].map(Cable::new);
    Child::spawn((case.0, case.1.to_owned()), |(first, scheme), _| {
        let node = |end: usize| {
            let ports = [first, first + 1].map(|number| Cable::ports(number)[end].clone()).join(",");
            Node::on(
                Transport::Rc,
                &[
                    ("NET_DEVICES", &ports),
                    ("PEER_TIMEOUT", "3s"),
                    ("RNDV_THRESH", "60000"),
                    ("RNDV_SCHEME", &scheme),
                ],
            )
        };
        let mut rig = Rig::new(Fabric::Loopback, &[]);
        rig.nodes = [A, B].map(node).into();
        let near = rig.connect(A, B);
        let rail = first + u8::from(rail_device(&mut rig, near) != Cable::ports(first)[A]);
        send_through(&mut rig, near, 1 << 20, 3, |_| Cable::cut(rail));
    })
    .join();
}

/// A batch of 300 pages in reverse, between new regions of the two nodes, and the one that it fills.
fn pages(rig: &mut Rig, near: EndpointId, direction: Direction) -> (Batch, [Region; 2]) {
    const PAGE: usize = 4096;
    let (from, to) = if direction == Direction::Put { (A, B) } else { (B, A) };
    let regions = [A, B].map(|node| {
        let bytes = if node == from { pattern::bytes(5, 300 * PAGE) } else { vec![0; 300 * PAGE] };
        rig.engine(node).context().map(bytes, MapOptions::new()).unwrap()
    });
    let key = rig.engine(A).unpack_key(near, &regions[B].pack_key().unwrap()).unwrap();
    let segments = (0..300).rev().map(|page| Segment { local: page * PAGE, remote: page * PAGE, len: PAGE });
    (
        Batch::new(&regions[A], &key, Vec::from_iter(segments)).unwrap(),
        [to, from].map(|node| regions[node].clone()),
    )
}

#[rstest]
fn a_batch_is_shared_with_a_rail_and_loses_no_byte_when_that_breaks(
    #[values(Profile::stream(), Profile::verbs())] first: Profile,
    #[values(Direction::Put, Direction::Get)] direction: Direction,
) {
    for turns in [None, Some(0), Some(1), Some(2), Some(5), Some(10), Some(30), Some(100)] {
        let (mut rig, devices) = on_two_devices(first.clone(), &[]);
        let near = rig.connect(A, B);
        let on_rail = |rig: &mut Rig| rig.engine(A).endpoint_info(near).unwrap().rails.pop();
        let run = |rig: &mut Rig, disturb: &dyn Fn(&mut Rig)| {
            let (batch, [filled, _source]) = pages(rig, near, direction);
            let posted = rig.engine(A).transfer_batch(near, &batch, direction, 0);
            disturb(rig);
            rig.finish(A, posted);
            let mut bytes = vec![0; filled.len()];
            filled.read(0, &mut bytes).unwrap();
            pattern::check(5, filled.len(), &bytes);
        };
        while on_rail(&mut rig).is_none() {
            run(&mut rig, &|_| {});
        }
        let (device, before) = on_rail(&mut rig).unwrap();
        let rail = usize::from(device == "second");
        run(&mut rig, &|rig| {
            let Some(turns) = turns else { return };
            (0..2 * turns).for_each(|turn| _ = rig.node(turn).turn());
            rig.network.partition(&devices[A][rail], &devices[B][rail]);
        });
        if turns.is_none() {
            let pages = (on_rail(&mut rig).unwrap().1.bytes - before.bytes) / 4096;
            assert!((110..190).contains(&pages), "{pages} of 300 pages on the rail");
        }
        rig.until("the parts to end", |rig| rig.nodes.iter().all(|node| node.engine.load().operations == 0));
    }
}
