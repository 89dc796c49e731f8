//! Running out of memory, which loses nothing and aborts nothing.

use rstest::rstest;

use super::world::*;
use crate::ib::ud::wire::Kind;

#[rstest]
fn a_receiver_without_memory_keeps_its_sender_waiting_past_the_timeout(
    #[values(8, 3000)] len: usize,
    #[values(false, true)] reordered: bool,
) {
    let (mut world, client, server) = World::pair();
    world.stream(client, 1, 8);
    world.stream(server, 1, 8);
    world.run(MILLI);
    let receiver = &mut world.nodes[server.0];
    receiver.logs.get_mut(&server.1).unwrap().messages.clear();
    (receiver.reading, receiver.out_of_memory) = (false, true);
    let mut losses = 0..usize::from(reordered);
    world.drops = Box::new(move |datagram| datagram.is(Kind::Data) && losses.next().is_some());
    world.stream(client, 15, len);
    let flush = world.flush(client).unwrap();
    world.run(3 * TIMEOUT);
    assert!(world.log(client).ended.is_none() && !world.nodes[client.0].results.contains_key(&flush));

    (world.nodes[server.0].reading, world.nodes[server.0].out_of_memory) = (true, false);
    world.expect(server, 15, len);
}

#[test]
fn memory_that_comes_and_goes_on_both_sides_loses_no_message() {
    for seed in 0..30 {
        let (mut world, client, server) = World::pair();
        (world.random, world.loss, world.reordering) = (fastrand::Rng::with_seed(seed), 0.05, 0.1);
        world.engine(client.0).device().max_buffers = 4;
        let (mut sent, len) = (0, [8, 200, 3000][seed as usize % 3]);
        while world.log(server).messages.len() < 200 {
            for node in [client.0, server.0] {
                world.nodes[node].out_of_memory = world.random.u8(..3) == 0;
            }
            while sent < 200 && !world.log(client).blocked {
                let send = if world.random.bool() { World::send } else { World::send_zcopy };
                sent += u64::from(send(&mut world, client, &message(sent, len)).is_some());
            }
            world.run(50 * MICRO);
            assert!(world.now < 10 * TIMEOUT, "seed {seed} has stalled");
        }
        world.expect(server, 200, len);
    }
}
