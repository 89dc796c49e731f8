//! What idle peers cost, as the allocator sees it.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use super::world::*;

thread_local! {
    static FREED: Cell<usize> = const { Cell::new(0) };
}

/// The system's allocator, counting the bytes that each thread frees.
struct Counting;

// SAFETY: every call goes to `System` unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        FREED.set(FREED.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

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
