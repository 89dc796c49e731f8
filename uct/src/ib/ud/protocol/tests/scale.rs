//! What idle peers cost, as the allocator sees it.

use super::allocator::FREED;
use super::world::*;

#[test]
fn ten_thousand_peers_that_have_talked_cost_under_a_kibibyte_each_once_idle() {
    const PEERS: usize = 10_000;
    let mut world = World::new(1);
    let hub = world.add();
    world.engine(hub).device().max_buffers = 32;
    let clients: Vec<Side> = (0..PEERS)
        .map(|_| {
            let peer = world.add();
            world.connect(peer, hub, b"")
        })
        .collect();
    world.until(|world| world.nodes[hub].accepted.len() == PEERS);
    let servers: Vec<Side> = world.nodes[hub].accepted.iter().map(|&(id, _)| (hub, id)).collect();
    world.loss = 0.02;
    for (&client, &server) in clients.iter().zip(&servers) {
        world.stream(client, 2, 1500);
        world.stream(server, 2, 40);
        world.run(MICRO);
    }
    world.run(TIMEOUT / 3);
    for (&client, &server) in clients.iter().zip(&servers) {
        world.expect(server, 2, 1500);
        world.expect(client, 2, 40);
        assert!(world.log(server).ended.is_none());
    }

    let Node { engine, .. } = world.restart(hub);
    let before = FREED.get();
    drop(engine);
    let each = FREED.get().wrapping_sub(before) / PEERS;
    assert!((100..1024).contains(&each), "{each} bytes for each peer");
}
