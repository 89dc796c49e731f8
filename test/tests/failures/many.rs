//! Several processes at once: adding to one counter, and all talking to all.

use rstest::rstest;
use rstest_reuse::apply;
use rucx_test::transport::is_emulated;
use rucx_test::{Channel, Child, pattern};
use ucp::{AtomicOp, MapOptions, Transport};

use crate::on_each_transport;
use crate::rig::{Buffer, Node};

/// Adds 1 to the first word of a region `2 * pairs` times, and returns the old values of those adds that fetch.
fn add(node: &mut Node, address: &[u8], key: &[u8], pairs: usize) -> Vec<u64> {
    let to = node.engine.connect(address).unwrap();
    let (key, mut old) = (node.engine.unpack_key(to, key).unwrap(), Buffer::room(8));
    let mut add_twice = |_| {
        let posting = node.engine.atomic(to, &key, 0, AtomicOp::Add(1u64), None, 0);
        let fetching = node.engine.atomic(to, &key, 0, AtomicOp::Add(1u64), Some(old.sink()), 0);
        [posting, fetching].into_iter().for_each(|posted| _ = node.finish(posted));
        u64::from_ne_bytes(old.bytes().try_into().unwrap())
    };
    let seen = (0..pairs).map(&mut add_twice).collect();
    let flush = node.engine.flush(to, 0);
    node.finish(flush);
    seen
}

/// Has a process on each of `transports` add to a counter of `owner`'s, whose own processor adds too if it may.
fn assert_no_update_is_lost(mut owner: Node, transports: [Transport; 2], allocated: bool, on_device: bool) {
    let (context, options) = (owner.engine.context(), MapOptions::new().device_atomics(on_device));
    let region =
        if allocated { context.allocate(8, options) } else { context.map(vec![0; 8], options) }.unwrap();
    let pairs = match transports {
        [Transport::Shm, Transport::Shm] if allocated => 100_000,
        _ if transports.into_iter().any(is_emulated) => 50,
        _ => 2000,
    };
    let mut adders = transports.map(|transport| {
        let argument = (transport, owner.address(), region.pack_key().unwrap(), pairs);
        Child::spawn(argument, |(transport, address, key, pairs), parent| {
            let mut node = Node::on(transport, &[]);
            parent.send(&());
            parent.recv::<()>();
            let seen = add(&mut node, &address, &key, pairs);
            parent.send(&seen);
        })
    });
    adders.iter_mut().for_each(|adder| adder.recv::<()>());
    adders.iter_mut().for_each(|adder| adder.send(&()));
    let (mut seen, mut own) = (Vec::new(), Vec::new());
    for adder in &mut adders {
        seen.extend(owner.get("an adder", |_| {
            own.extend((!on_device).then(|| region.atomic(0, AtomicOp::Add(1u64)).unwrap()));
            adder.try_recv::<Vec<u64>>()
        }));
    }
    assert_eq!(region.load(0).unwrap() as usize, 4 * pairs + own.len());
    seen.extend(own);
    seen.sort_unstable();
    assert!(seen.windows(2).all(|pair| pair[0] != pair[1]), "two adds saw the same value");
}

#[apply(on_each_transport)]
fn two_processes_that_add_to_one_counter_lose_no_update(
    transport: Transport,
    #[values(false, true)] allocated: bool,
) {
    assert_no_update_is_lost(Node::on(transport, &[]), [transport; 2], allocated, false);
}

#[rstest]
#[case::both_through_it([Transport::Rc; 2], true)]
#[case::one_of_them_local([Transport::Shm, Transport::Rc], true)]
#[case::left_to_processors([Transport::Shm, Transport::Rc], false)]
fn guest_no_update_is_lost_beside_a_device(#[case] transports: [Transport; 2], #[case] on_device: bool) {
    assert_no_update_is_lost(Node::on(Transport::Rc, &[("TLS", "sm,rc")]), transports, true, on_device);
}

fn rank((transport, me): (Transport, usize), parent: &mut Channel) {
    let mut node = Node::on(transport, &[("TLS", &format!("self,{transport}"))]);
    parent.send(&node.address());
    let addresses: Vec<Vec<u8>> = parent.recv();
    let endpoints: Vec<_> = addresses.iter().map(|address| node.engine.connect(address).unwrap()).collect();
    for len in [8, 3000, 70_000] {
        let seed = |from: usize, to: usize| (len << 16 | from << 8 | to) as u64;
        let (mut posts, mut buffers) = (Vec::new(), Vec::new());
        for (peer, &endpoint) in endpoints.iter().enumerate() {
            let (mut out, mut room) = (Buffer::pattern(seed(me, peer), len), Buffer::room(len));
            posts.push(node.engine.tag_send(endpoint, seed(me, peer), out.source(), 0));
            posts.push(Ok(node.engine.tag_receive(seed(peer, me), !0, room.sink(), 0)));
            buffers.push((out, room));
        }
        posts.into_iter().for_each(|posted| _ = node.finish(posted));
        for (peer, (_, room)) in buffers.iter().enumerate() {
            pattern::check(seed(peer, me), len, room.bytes());
        }
    }
    assert!(node.failures.is_empty(), "{:?}", node.failures);
    parent.send(&());
    parent.recv::<()>();
}

#[rstest]
fn sixty_four_processes_pass_a_verified_all_to_all(
    #[values(Transport::Shm, Transport::Tcp)] transport: Transport,
) {
    let mut ranks: Vec<_> = (0..64).map(|me| Child::spawn((transport, me), rank)).collect();
    let addresses: Vec<Vec<u8>> = ranks.iter_mut().map(|rank| rank.recv()).collect();
    ranks.iter_mut().for_each(|rank| rank.send(&addresses));
    ranks.iter_mut().for_each(|rank| rank.recv::<()>());
    ranks.iter_mut().for_each(|rank| rank.send(&()));
    ranks.into_iter().for_each(Child::join);
}
