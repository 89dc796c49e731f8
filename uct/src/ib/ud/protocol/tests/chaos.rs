//! A thousand seeded histories of loss, repeats, reordering, wrapping numbers, closes and restarts.
//!
//! In each, an end receives the messages of its own peer once and in order: all of them, or it hears of a failure.

use std::collections::BTreeMap;

use ucs::Status;

use super::world::*;
use crate::ib::ud::protocol::sequence::FIRST;

const NODES: usize = 3;
/// How many messages each end wants to send: enough to cross the wrap of the packet numbers.
const MESSAGES: u64 = 60;
const _: () = assert!(FIRST < 1 << 32 && FIRST + MESSAGES > 1 << 32);

/// One end's share of the traffic. A connection's two ends are `2 * n` and `2 * n + 1`.
#[derive(Default)]
struct Talker {
    /// `None` once its process has gone.
    side: Option<Side>,
    sent: u64,
    received: u64,
    /// It closed, or its process was replaced.
    left: bool,
    closed: bool,
    end: Option<Option<Status>>,
}

fn nth(end: usize, number: u64) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed((end as u64) << 32 | number);
    let longest = if random.u8(..6) == 0 { 4096 } else { 90 };
    message(random.u64(..), random.usize(..=longest))
}

struct History {
    world: World,
    talkers: BTreeMap<usize, Talker>,
    connections: usize,
}

impl History {
    fn connect(&mut self) {
        let [from, to] = [(); 2].map(|()| self.world.random.usize(..NODES));
        let side = self.world.connect(from, to, &[self.connections as u8]);
        self.talkers.insert(2 * self.connections, Talker { side: Some(side), ..Talker::default() });
        self.connections += 1;
    }

    /// Lets each end read, check and send. Returns whether all have finished.
    fn talk(&mut self) -> bool {
        for (number, node) in self.world.nodes.iter_mut().enumerate() {
            for (id, greeting) in node.accepted.drain(..) {
                let talker = Talker { side: Some((number, id)), ..Talker::default() };
                assert!(
                    self.talkers.insert(2 * usize::from(greeting[0]) + 1, talker).is_none(),
                    "accepted twice"
                );
            }
        }
        let mut finished = true;
        for (&end, talker) in &mut self.talkers {
            let Some(side) = talker.side else { continue };
            let log = self.world.nodes[side.0].logs.get_mut(&side.1).unwrap();
            for bytes in log.messages.drain(..) {
                assert!(bytes == nth(end ^ 1, talker.received), "message {} of end {end}", talker.received);
                talker.received += 1;
            }
            talker.end = log.ended.as_ref().map(|(_, error)| error.as_ref().map(ucs::Error::status));
            // An end that still waits for messages gives a silent peer up, as a worker would.
            if !log.silences.is_empty() {
                talker.end = Some(Some(Status::PeerTimeout));
            }
            let burst = if talker.end.is_some() || talker.left { 0 } else { self.world.random.u64(1..12) };
            for _ in 0..burst.min(MESSAGES - talker.sent) {
                let send = if self.world.random.bool() { World::send } else { World::send_zcopy };
                if !self.world.log(side).blocked {
                    talker.sent += u64::from(send(&mut self.world, side, &nth(end, talker.sent)).is_some());
                }
            }
            finished &= talker.end.is_some() || (talker.sent, talker.received) == (MESSAGES, MESSAGES);
        }
        finished
    }

    fn upset(&mut self) {
        let node = self.world.random.usize(..NODES);
        let restart = self.world.random.bool();
        for talker in self.talkers.values_mut() {
            match talker.side.filter(|side| side.0 == node) {
                Some(_) if restart => (talker.side, talker.left) = (None, true),
                Some((_, id)) if talker.end.is_none() && self.world.random.bool() => {
                    self.world.engine(node).close(id);
                    (talker.left, talker.closed) = (true, true);
                }
                _ => {}
            }
        }
        if restart {
            self.world.restart(node);
        }
        self.connect();
    }
}

/// Returns how many ends got everything, and how many heard of a failure.
fn run(seed: u64) -> (usize, usize) {
    let mut world = World::new(seed);
    let mut random = world.random.fork();
    [world.loss, world.duplication, world.reordering] =
        [(); 3].map(|()| if seed.is_multiple_of(10) { 0.3 } else { random.f64() * 0.3 });
    (world.mtu, world.sloth) = (256 << random.u32(..5), random.f64() * 0.5);
    for _ in 0..NODES {
        let node = world.add();
        let nic = world.engine(node).device();
        (nic.depth, nic.max_buffers) = (random.usize(2..100), random.usize(1..40));
    }
    let mut history = History { world, talkers: BTreeMap::new(), connections: 0 };
    (0..2).for_each(|_| history.connect());
    let upsets: Vec<_> = (0..random.u32(..3)).map(|_| random.u32(1..150)).collect();
    for turn in 0.. {
        if history.talk() && turn > 150 {
            break;
        } else if upsets.contains(&turn) {
            history.upset();
        }
        assert!(history.world.now < 30 * TIMEOUT, "it has stalled");
        history.world.run(20 * MICRO + history.world.now / 16);
    }

    let (mut whole, mut failed) = (0, 0);
    for (&end, talker) in history.talkers.iter().filter(|(_, talker)| !talker.left) {
        let peer = history.talkers.get(&(end ^ 1));
        match talker.end {
            None => whole += 1,
            Some(Some(Status::ConnectionReset)) if peer.is_some_and(|peer| peer.side.is_some()) => {
                assert!(
                    peer.is_some_and(|peer| peer.closed && peer.sent == talker.received),
                    "a close lost data"
                );
                whole += 1;
            }
            Some(status) => {
                assert!(matches!(
                    status,
                    Some(Status::PeerTimeout | Status::Unreachable | Status::ConnectionReset)
                ));
                assert!(peer.map_or(!upsets.is_empty(), |peer| peer.left), "a live peer was given up");
                failed += 1;
            }
        }
    }
    (whole, failed)
}

#[test]
fn each_message_arrives_once_and_in_order_or_the_peers_failure_is_reported() {
    let outcome =
        |seed| std::panic::catch_unwind(|| run(seed)).unwrap_or_else(|_| panic!("with seed {seed}"));
    let (whole, failed) = (0..1000).map(outcome).fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    assert!(whole > 3000 && failed > 100, "{whole} ends got everything, and {failed} heard of a failure");
}
