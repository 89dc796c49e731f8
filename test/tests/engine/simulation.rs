//! Whole workers on the simulated network, doing random things while it breaks.
//!
//! Whatever happens, each operation completes exactly once, what is reported as received is what was sent and in
//! its order, and nothing is left over. With no fault, or with only broken links that heal, every operation
//! works. `RUCX_SEEDS=FROM..TO` picks the seeds.

use std::collections::HashMap;
use std::time::Duration;

use fastrand::Rng;
use rucx_test::pattern;
use ucp::raw::{AmFlags, AmPayload, CloseMode, Completion, EndpointId, Posted};
use ucp::{AtomicOp, MapOptions, Region, RemoteKey, Status};
use uct::sim::{Faults, Network, Profile};

use crate::rig::{Buffer, Node, Shape};

/// Seeds that have found a fault.
const KEPT_SEEDS: &[u64] = &[26, 53, 72, 76, 84, 114, 212, 263, 264, 384, 443, 927, 1293, 1919, 2459];
const WORKERS: usize = 3;
const STEPS: usize = 150;
const LONGEST: usize = 20_000;
/// A region is a counter, then bytes that are only read, then a part for each peer's puts.
const REGION_LEN: usize = 8 + LONGEST * (1 + WORKERS);

/// A message's tag says which link sent it, its place among that link's messages, and its length.
fn tag_of(link: usize, number: usize, len: usize) -> u64 {
    (link << 48 | number << 24 | len) as u64
}

fn parts(tag: u64) -> (usize, usize, usize) {
    ((tag >> 48) as usize, (tag >> 24 & 0xff_ffff) as usize, (tag & 0xff_ffff) as usize)
}

#[derive(Debug)]
enum What {
    Send { tag: u64 },
    Receive { mask: u64 },
    Offered { tag: u64 },
    Get,
    Add { owner: usize },
    Other,
}

struct Operation {
    node: usize,
    what: What,
    buffer: Buffer,
    posted: Posted,
    cancelled: bool,
}

/// An endpoint that a worker holds.
struct Link {
    node: usize,
    peer: usize,
    endpoint: EndpointId,
    key: Option<RemoteKey>,
    sent: usize,
    open: bool,
}

struct World {
    nodes: Vec<Node>,
    random: Rng,
    network: Network,
    regions: Vec<Region>,
    links: Vec<Link>,
    operations: Vec<Operation>,
    /// The tag of each active message, in the order of arrival.
    active: Vec<u64>,
    faulty: bool,
}

impl World {
    fn new(seed: u64) -> Self {
        let (mut random, network) = (Rng::with_seed(seed), Network::new(seed));
        let mut profile = [Profile::stream, Profile::shared, Profile::verbs][random.usize(..3)]();
        profile.window = [2, 32][random.usize(..2)];
        profile.key_chunk = [4096, usize::MAX][random.usize(..2)];
        let wants_device_atomics = profile.needs_registration && random.bool();
        let (faulty, heals) = [(false, false), (true, false), (false, true)][random.usize(..3)];
        let mut node = |_| {
            let mut pick = |choices: &[&'static str]| choices[random.usize(..choices.len())];
            let settings = [
                ("RNDV_THRESH", pick(&["auto", "0", "3000", "inf"])),
                ("RNDV_SCHEME", pick(&["auto", "get", "put", "am"])),
                ("HEAL", if heals { "y" } else { "n" }),
                ("HEAL_TIMEOUT", "2s"),
                ("ZCOPY_THRESH", pick(&["auto", "100"])),
                ("UNEXPECTED_BUDGET", pick(&["0", "30000", "16m"])),
            ];
            Node::simulated(&network, profile.clone(), &settings)
        };
        let nodes: Vec<_> = (0..WORKERS).map(&mut node).collect();
        // The owner's own lane to its device does not heal, and what it had under way would fail.
        let device_atomics = wants_device_atomics && !heals;
        let expose = |node: &Node| {
            let options = MapOptions::new().device_atomics(device_atomics);
            let region = node.engine.context().map(vec![0; REGION_LEN], options).unwrap();
            region.write(8, &pattern::bytes(0, LONGEST)).unwrap();
            region
        };
        let regions = nodes.iter().map(expose).collect();
        let mut faults = Faults::default();
        (faults.registration, faults.rma_refusal) =
            ([0.0, 0.3][random.usize(..2)], if profile.needs_registration { 0.0 } else { 0.2 });
        if faulty {
            (faults.link_break, faults.kill) = (0.004, 0.0004);
        }
        if heals {
            faults.link_break = 0.004;
        }
        network.set_faults(faults);
        Self {
            nodes,
            random,
            network,
            regions,
            links: Vec::new(),
            operations: Vec::new(),
            active: Vec::new(),
            faulty,
        }
    }

    fn len(&mut self) -> usize {
        let most = [40, 3000, LONGEST][self.random.usize(..3)];
        self.random.usize(..=most)
    }

    fn shape(&mut self) -> Shape {
        [Shape::Contiguous, Shape::Contiguous, Shape::Scattered, Shape::Callbacks][self.random.usize(..4)]
    }

    fn record(&mut self, node: usize, what: What, buffer: Buffer, posted: Result<Posted, Status>) {
        match posted {
            Ok(posted) => self.operations.push(Operation { node, what, buffer, posted, cancelled: false }),
            Err(status) => assert!(self.faulty, "{what:?} was refused with {status:?}"),
        }
    }

    fn step(&mut self) {
        let open: Vec<_> = (0..self.links.len()).filter(|&link| self.links[link].open).collect();
        let node = self.random.usize(..WORKERS);
        match (self.random.usize(..100), self.random.choice(open)) {
            (0..4, _) | (_, None) => self.connect(node),
            (4..6, Some(link)) => self.close(link),
            (6..36, Some(link)) => self.send(link),
            (36..52, Some(link)) => self.access(link),
            (52..70, _) => self.receive(node),
            (70..73, _) => self.cancel(),
            _ => (0..self.random.usize(1..30)).for_each(|_| self.turn_any()),
        }
    }

    fn connect(&mut self, node: usize) {
        let peer = self.random.usize(..WORKERS);
        // Often both at once, so that their lanes cross.
        for (node, peer) in [(node, peer), (peer, node)].into_iter().take(self.random.usize(1..=2)) {
            let address = self.nodes[peer].address();
            let engine = &mut self.nodes[node].engine;
            match engine.connect(&address) {
                Ok(endpoint) => {
                    let key = engine.unpack_key(endpoint, &self.regions[peer].pack_key().unwrap()).ok();
                    self.links.push(Link { node, peer, endpoint, key, sent: 0, open: true });
                }
                Err(error) => assert!(self.faulty, "{error}"),
            }
        }
    }

    fn close(&mut self, link: usize) {
        let mode = if self.faulty && self.random.bool() { CloseMode::Force } else { CloseMode::Flush };
        let Link { node, endpoint, ref mut open, .. } = self.links[link];
        *open = false;
        let posted = self.nodes[node].engine.close(endpoint, mode, 0).unwrap();
        self.record(node, What::Other, Buffer::room(0), Ok(posted));
    }

    fn send(&mut self, link: usize) {
        let (len, shape) = (self.len(), self.shape());
        let Link { node, endpoint, ref mut sent, .. } = self.links[link];
        *sent += 1;
        let tag = tag_of(link, *sent, len);
        let (engine, mut buffer) = (&mut self.nodes[node].engine, Buffer::pattern(tag, len).shaped(shape));
        let (what, posted) = match self.random.usize(..5) {
            0 => (
                What::Other,
                engine.am_send(endpoint, 1, &tag.to_le_bytes(), buffer.source(), AmFlags::empty(), 0),
            ),
            1 => (What::Send { tag }, engine.tag_send_sync(endpoint, tag, buffer.source(), 0)),
            _ => (What::Send { tag }, engine.tag_send(endpoint, tag, buffer.source(), 0)),
        };
        self.record(node, what, buffer, posted);
    }

    fn access(&mut self, link: usize) {
        let (len, shape) = (self.len(), self.shape());
        let Link { node, peer, endpoint, ref key, .. } = self.links[link];
        let (engine, key) = (&mut self.nodes[node].engine, key.as_ref().expect("a key of the peer's"));
        let mut buffer = Buffer::room(len).shaped(shape);
        let (what, posted) = match self.random.usize(..6) {
            0 => (
                What::Other,
                engine.put(endpoint, key, (8 + LONGEST * (1 + node)) as u64, buffer.source(), 0),
            ),
            1 => (What::Get, engine.get(endpoint, key, 8, buffer.sink(), 0)),
            2 => (What::Add { owner: peer }, engine.atomic(endpoint, key, 0, AtomicOp::Add(1u64), None, 0)),
            3 => (What::Other, engine.atomic(endpoint, key, 0, AtomicOp::Or(0u64), None, 0)),
            4 => return engine.fence(),
            _ if self.random.bool() => (What::Other, engine.flush(endpoint, 0)),
            _ => (What::Other, Ok(engine.flush_all(0))),
        };
        self.record(node, what, buffer, posted);
    }

    fn receive(&mut self, node: usize) {
        let (link, mask) = (self.random.usize(..=self.links.len()), [0, !0 << 48][self.random.usize(..2)]);
        let mut buffer =
            Buffer::room(if self.random.usize(..8) == 0 { self.len() } else { LONGEST }).shaped(self.shape());
        let posted = self.nodes[node].engine.tag_receive(tag_of(link, 0, 0), mask, buffer.sink(), 0);
        self.record(node, What::Receive { mask }, buffer, Ok(posted));
    }

    fn cancel(&mut self) {
        let recent = self.operations.len().saturating_sub(self.random.usize(1..8));
        if let Some(operation) = self.operations.get_mut(recent)
            && let Posted::Pending(op) = operation.posted
        {
            operation.cancelled = true;
            self.nodes[operation.node].engine.cancel(op);
        }
    }

    fn turn_any(&mut self) {
        let node = self.random.usize(..WORKERS);
        self.turn(node);
    }

    fn turn(&mut self, node: usize) -> bool {
        let busy = self.nodes[node].turn();
        while let Some(message) = self.nodes[node].messages.pop_front() {
            let tag = u64::from_le_bytes(message.header().try_into().unwrap());
            self.active.push(tag);
            match message.payload() {
                AmPayload::Arrived(data) => pattern::check(tag, parts(tag).2, data),
                AmPayload::Offered(offer) => {
                    let mut buffer = Buffer::room(message.len()).shaped(self.shape());
                    let posted = self.nodes[node].engine.receive_message(offer, buffer.sink(), 0).unwrap();
                    self.record(node, What::Offered { tag }, buffer, Ok(posted));
                }
            }
        }
        busy
    }

    /// Runs until nothing has happened for far longer than any delay, receiving whatever turns up.
    fn quiesce(&mut self) {
        let mut quiet = 0;
        while quiet < 100 {
            quiet += 1;
            for node in 0..WORKERS {
                let waiting = self.nodes[node].engine.tag_probe(0, 0, false).is_some();
                if quiet == 50 && self.nodes[node].engine.dump().contains("healing its lane") {
                    self.network.advance(Duration::from_millis(20));
                    quiet = 0;
                }
                if waiting {
                    self.receive(node);
                }
                if self.turn(node) || waiting {
                    quiet = 0;
                }
            }
        }
    }

    fn wind_down(&mut self) {
        (0..self.links.len())
            .filter(|&link| self.links[link].open)
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|link| self.close(link));
        self.quiesce();
        for operation in &mut self.operations {
            if let (What::Receive { .. }, Posted::Pending(op)) = (&operation.what, operation.posted) {
                operation.cancelled = true;
                self.nodes[operation.node].engine.cancel(op);
            }
        }
        self.quiesce();
    }

    fn outcome(&self, operation: &Operation) -> Completion {
        let node = &self.nodes[operation.node];
        node.outcome(operation.posted)
            .unwrap_or_else(|| panic!("{:?} never completed:\n{}", operation.what, node.engine.dump()))
    }

    fn judge(&self) {
        let (mut received, mut adds) = (Vec::new(), [(0, 0); WORKERS]);
        for operation in &self.operations {
            let (Completion { result, tag, len, .. }, bytes) =
                (self.outcome(operation), operation.buffer.bytes());
            let expected = match (&operation.what, result) {
                (What::Receive { .. }, Err(Status::Truncated)) => len > bytes.len(),
                (_, Err(Status::Canceled)) if operation.cancelled => true,
                (_, result) => result.is_ok(),
            };
            assert!(expected || self.faulty, "{:?} ended with {result:?}", operation.what);
            match (&operation.what, result) {
                (What::Receive { mask }, Ok(()) | Err(Status::Truncated)) => {
                    assert_eq!(len, parts(tag).2, "with mask {mask:#x}");
                    pattern::check(tag, len.min(bytes.len()), &bytes[..len.min(bytes.len())]);
                    received.push(tag);
                }
                (&What::Offered { tag }, Ok(())) => pattern::check(tag, parts(tag).2, bytes),
                (What::Get, Ok(())) => pattern::check(0, bytes.len(), bytes),
                (&What::Add { owner }, result) => {
                    adds[owner] = (adds[owner].0 + u64::from(result.is_ok()), adds[owner].1 + 1)
                }
                _ => {}
            }
        }
        for order in [&received, &self.active] {
            let mut latest = HashMap::new();
            for (link, number, _) in order.iter().copied().map(parts) {
                assert!(
                    latest.insert(link, number) < Some(number),
                    "message {number} of link {link} is out of order"
                );
            }
        }
        for operation in &self.operations {
            if let What::Send { tag } = operation.what {
                let (result, arrived) = (self.outcome(operation).result, received.contains(&tag));
                assert!(
                    self.faulty || result.is_ok() == arrived,
                    "a send ended with {result:?}, and arrived is {arrived}"
                );
            }
        }
        for (region, (worked, tried)) in self.regions.iter().zip(adds) {
            let count = region.load(0).unwrap();
            assert!(
                count <= tried && (self.faulty || count == worked),
                "{count} of {tried} adds, {worked} reported"
            );
        }
        for node in &self.nodes {
            // A worker keeps its endpoint to its own device.
            let load = node.engine.load();
            assert!(
                load.operations == 0 && load.messages == 0 && load.endpoints <= 1,
                "{load:?}\n{}",
                node.engine.dump()
            );
            assert!(self.faulty || node.failures.is_empty(), "{:?}", node.failures);
        }
        assert_eq!(self.network.violations(), Vec::<String>::new());
    }
}

fn run(seed: u64) {
    let mut world = World::new(seed);
    (0..STEPS).for_each(|_| world.step());
    world.wind_down();
    world.judge();
    world.regions.clear();
    assert!(world.nodes.iter().all(|node| node.domain.as_ref().unwrap().registered_bytes() == 0));
}

#[test]
fn random_work_under_faults_completes_once_and_in_order() {
    let seeds = std::env::var("RUCX_SEEDS").unwrap_or("0..500".into());
    let (from, to) = seeds.split_once("..").expect("FROM..TO");
    let seeds = (from.parse().unwrap()..to.parse().unwrap()).chain(KEPT_SEEDS.iter().copied());
    let failed: Vec<u64> =
        seeds.filter(|&seed| std::panic::catch_unwind(|| run(seed)).is_err()).take(5).collect();
    assert_eq!(failed, [], "these seeds fail");
}
