//! Two processes that sleep on their descriptors lose no wake-up.

use rucx_test::Node;
use uct::Iface;

use crate::rig::{ShmNode, open_with, sleepy};

#[test]
fn twenty_thousand_round_trips_finish() {
    const TRIPS: u64 = 20_000;
    let mut node = sleepy();
    let (child, ep) = node.spawn(|address, _| {
        let (mut node, ep) = sleepy().join(&address);
        for seed in 0..TRIPS {
            node.expect(ep, seed, 8);
            node.send(ep, seed, 8);
        }
    });
    for seed in 0..TRIPS {
        node.send(ep, seed, 8);
        node.expect(ep, seed, 8);
    }
    child.join();
}

#[test]
fn a_stream_of_the_longest_messages_passes_through_the_smallest_ring() {
    const COUNT: u64 = 300;
    fn len(node: &Node, seed: u64) -> usize {
        node.iface.caps().max_send - seed as usize % 3 * 5000
    }
    let mut node = open_with(&[("SHM_RING_SIZE", "64k")], |params| params.wakeup = true);
    let (child, ep) = node.spawn(|address, _| {
        let (mut node, ep) = sleepy().join(&address);
        (0..COUNT).for_each(|seed| node.send(ep, seed, len(&node, seed)));
    });
    (0..COUNT).for_each(|seed| node.expect(ep, seed, len(&node, seed)));
    child.join();
}
