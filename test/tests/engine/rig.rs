//! Engines that one thread drives in turn, and buffers that outlive their operations.
//!
//! The `failures` tests and the fuzz targets compile this file too.

use std::collections::{HashMap, VecDeque};
use std::ptr::NonNull;
use std::sync::Arc;

use rucx_test::wait::Patience;
use rucx_test::{pattern, transport};
use ucp::raw::{
    ActiveMessage, Completion, ConnectionRequest, DeviceSpans, EndpointId, Engine, Notice, Posted, RequestId,
    Sink, Source, Span,
};
use ucp::{Config, Context, Error, Features, MemoryType, Pack, Status, Transport, Unpack};
use uct::device::{CopyKind, DeviceCopy, DeviceMemory};
use uct::sim::{Domain, Network, Profile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Loopback,
    Shm,
    Tcp,
    Rc,
    Ud,
    SimStream,
    SimShared,
    SimVerbs,
}

impl Fabric {
    pub fn transport(self) -> Transport {
        match self {
            Self::Loopback => Transport::Loopback,
            Self::Shm => Transport::Shm,
            Self::Tcp => Transport::Tcp,
            Self::Rc => Transport::Rc,
            Self::Ud => Transport::Ud,
            _ => Transport::Sim,
        }
    }

    pub fn profile(self) -> Option<Profile> {
        match self {
            Self::SimStream => Some(Profile::stream()),
            Self::SimShared => Some(Profile::shared()),
            Self::SimVerbs => Some(Profile::verbs()),
            _ => None,
        }
    }

    /// Whether a worker can read and write its peer's memory.
    pub fn has_rma(self) -> bool {
        !matches!(self, Self::Tcp | Self::Ud | Self::SimStream)
    }
}

/// Settings for only `transport`, changed by `settings`.
pub fn config(transport: Transport, settings: &[(&str, &str)]) -> Config {
    let mut config = Config::default();
    config.transports = transport::options(transport);
    settings.iter().fold(config, |config, (name, value)| config.with(name, value).unwrap())
}

/// How the user's data is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Contiguous,
    Scattered,
    Callbacks,
    /// Behind copies that end some polls after they have started.
    Device,
}

/// Bytes that can be given to an engine in any shape. They never move.
pub struct Buffer(Box<Contents>);

struct Contents {
    bytes: Vec<u8>,
    shape: Shape,
    spans: Vec<Span>,
    /// The callbacks, or the device's copies, fail from this offset on.
    breaks_at: usize,
    on_device: DeviceSpans,
    /// How often it has packed or unpacked.
    calls: usize,
}

impl Buffer {
    /// What a receive buffer holds before anything has landed.
    pub const UNTOUCHED: u8 = 0xee;

    pub fn of(mut bytes: Vec<u8>, shape: Shape) -> Self {
        let (whole, len) = (Span::of_mut(&mut bytes), bytes.len());
        let cuts = [0, len / 7, len / 7, len / 2, len.saturating_sub(1).max(len / 2), len];
        let spans = cuts.windows(2).map(|cut| whole.slice(cut[0], cut[1] - cut[0])).collect();
        Self(Box::new(Contents {
            bytes,
            shape,
            spans,
            breaks_at: usize::MAX,
            on_device: DeviceSpans::default(),
            calls: 0,
        }))
    }

    pub fn pattern(seed: u64, len: usize) -> Self {
        Self::of(pattern::bytes(seed, len), Shape::Contiguous)
    }

    pub fn room(len: usize) -> Self {
        Self::of(vec![Self::UNTOUCHED; len], Shape::Contiguous)
    }

    pub fn shaped(mut self, shape: Shape) -> Self {
        self.0.shape = shape;
        self
    }

    pub fn breaking_at(mut self, offset: usize) -> Self {
        self.0.breaks_at = offset;
        self.shaped(Shape::Callbacks)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// How often its callbacks have run, if it has any.
    pub fn calls(&self) -> Option<usize> {
        (self.0.shape == Shape::Callbacks).then_some(self.0.calls)
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0.bytes
    }

    fn on_device(&mut self) -> &DeviceSpans {
        let Contents { bytes, breaks_at, on_device, .. } = &mut *self.0;
        if on_device.memory().is_none() {
            let span = Span::of_mut(bytes);
            on_device
                .push(span, Some(Arc::new(Device { breaks_at: span.address().saturating_add(*breaks_at) })));
        }
        on_device
    }

    pub fn source(&mut self) -> Source<'static> {
        // SAFETY: each test keeps its buffers until their operations are over, or their engine is gone.
        unsafe {
            match self.0.shape {
                Shape::Contiguous => Source::contiguous(Span::of(&self.0.bytes)),
                Shape::Scattered => Source::scattered(&self.0.spans),
                Shape::Callbacks => Source::packed(NonNull::from(&mut *self.0)),
                Shape::Device => Source::on_device(self.on_device()),
            }
        }
    }

    pub fn sink(&mut self) -> Sink<'static> {
        // SAFETY: each test keeps its buffers until their operations are over, and reads them only then.
        unsafe {
            match self.0.shape {
                Shape::Contiguous => Sink::contiguous(Span::of_mut(&mut self.0.bytes)),
                Shape::Scattered => Sink::scattered(&self.0.spans),
                Shape::Callbacks => Sink::unpacked(NonNull::from(&mut *self.0)),
                Shape::Device => Sink::on_device(self.on_device()),
            }
        }
    }
}

impl Pack for Contents {
    fn packed_len(&self) -> usize {
        self.bytes.len()
    }

    /// Stops short of what it is asked for, as Open MPI does rather than split an element.
    fn pack(&mut self, offset: usize, out: &mut [u8]) -> Result<usize, Status> {
        self.calls += 1;
        let len = if out.len() > 100 { out.len() - 3 } else { out.len() };
        if offset + len > self.breaks_at {
            return Err(Status::NoElement);
        }
        out[..len].copy_from_slice(&self.bytes[offset..offset + len]);
        Ok(len)
    }
}

impl Unpack for Contents {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<(), Status> {
        self.calls += 1;
        if offset + bytes.len() > self.breaks_at {
            return Err(Status::NoElement);
        }
        self.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }
}

/// Host memory that plays a device's. Its copies fail past an address.
struct Device {
    breaks_at: usize,
}

struct LateCopy {
    pairs: Vec<(Span, Span)>,
    polls_left: usize,
    result: Result<(), Status>,
}

impl DeviceMemory for Device {
    fn memory_type(&self) -> MemoryType {
        MemoryType::Cuda
    }

    unsafe fn start_copy(
        &self,
        kind: CopyKind,
        pairs: &[(Span, Span)],
    ) -> Result<Box<dyn DeviceCopy>, Status> {
        let works = pairs
            .iter()
            .all(|(to, from)| if kind == CopyKind::ToHost { from } else { to }.end() <= self.breaks_at);
        Ok(Box::new(LateCopy {
            pairs: pairs.into(),
            polls_left: 4,
            result: works.then_some(()).ok_or(Status::NoElement),
        }))
    }

    fn synchronize(&self) {
        unreachable!("no region is mapped on it")
    }
}

impl DeviceCopy for LateCopy {
    fn poll(&mut self) -> Option<Result<(), Status>> {
        if self.polls_left == 1 && self.result.is_ok() {
            for (to, from) in &self.pairs {
                // SAFETY: the spans are equally long, and the engine keeps both until this has been dropped.
                unsafe { to.as_ptr().copy_from(from.as_ptr(), from.len()) };
            }
        }
        self.polls_left = self.polls_left.saturating_sub(1);
        (self.polls_left == 0).then_some(self.result)
    }
}

impl Drop for LateCopy {
    fn drop(&mut self) {
        _ = self.wait();
    }
}

/// An engine, and what it has had to tell.
pub struct Node {
    pub engine: Engine,
    pub domain: Option<Arc<Domain>>,
    pub completions: HashMap<RequestId, Completion>,
    pub messages: VecDeque<ActiveMessage>,
    pub failures: Vec<(EndpointId, Error)>,
    pub gone: Vec<EndpointId>,
    pub requests: VecDeque<ConnectionRequest>,
}

impl Node {
    pub fn new(context: &Context) -> Self {
        Self {
            engine: Engine::new(context).unwrap(),
            domain: None,
            completions: HashMap::new(),
            messages: VecDeque::new(),
            failures: Vec::new(),
            gone: Vec::new(),
            requests: VecDeque::new(),
        }
    }

    pub fn on(transport: Transport, settings: &[(&str, &str)]) -> Self {
        Self::new(
            &Context::builder()
                .config(config(transport, settings))
                .features(Features::WAKEUP)
                .build()
                .unwrap(),
        )
    }

    pub fn simulated(network: &Network, profile: Profile, settings: &[(&str, &str)]) -> Self {
        let domain = network.domain(profile);
        let builder =
            Context::builder().config(config(Transport::Loopback, settings)).domains(vec![domain.clone()]);
        Self { domain: Some(domain), ..Self::new(&builder.build().unwrap()) }
    }

    pub fn address(&self) -> Vec<u8> {
        self.engine.address(false).unwrap()
    }

    /// Makes progress once, and says whether anything happened.
    pub fn turn(&mut self) -> bool {
        let events = self.engine.progress();
        while let Some(notice) = self.engine.next_notice() {
            match notice {
                Notice::Completed(completion) => {
                    assert_eq!(
                        self.completions.insert(completion.request, completion),
                        None,
                        "a second completion"
                    );
                }
                Notice::ActiveMessage(message) => self.messages.push_back(message),
                Notice::EndpointFailed { endpoint, error } => self.failures.push((endpoint, error)),
                Notice::EndpointGone { endpoint } => self.gone.push(endpoint),
                Notice::ConnectionRequest(request) => self.requests.push_back(*request),
                _ => {}
            }
        }
        events > 0
    }

    /// How an operation ended, if it has.
    pub fn outcome(&self, posted: Posted) -> Option<Completion> {
        match posted {
            Posted::Done(completion) => Some(completion),
            Posted::Pending(op) => self.completions.get(&op).copied(),
        }
    }
}

/// The first node of a rig.
pub const A: usize = 0;
/// The second, which on the `self` transport is the first again.
pub const B: usize = 1;

/// Two nodes on one fabric.
pub struct Rig {
    pub nodes: Vec<Node>,
    pub network: Network,
}

impl Rig {
    pub fn new(fabric: Fabric, settings: &[(&str, &str)]) -> Self {
        let network = Network::new(7);
        let node = |_| match fabric.profile() {
            Some(profile) => Node::simulated(&network, profile, settings),
            None => Node::on(fabric.transport(), settings),
        };
        Self { nodes: (0..if fabric == Fabric::Loopback { 1 } else { 2 }).map(node).collect(), network }
    }

    /// A rig, and the first node's endpoint to the second.
    pub fn connected(fabric: Fabric, settings: &[(&str, &str)]) -> (Self, EndpointId) {
        let mut rig = Self::new(fabric, settings);
        let endpoint = rig.connect(A, B);
        (rig, endpoint)
    }

    pub fn node(&mut self, index: usize) -> &mut Node {
        let index = index % self.nodes.len();
        &mut self.nodes[index]
    }

    pub fn engine(&mut self, index: usize) -> &mut Engine {
        &mut self.node(index).engine
    }

    pub fn connect(&mut self, from: usize, to: usize) -> EndpointId {
        let address = self.node(to).address();
        self.engine(from).connect(&address).unwrap()
    }

    /// Drives every node until `attempt` gives a value.
    #[track_caller]
    pub fn get<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = Patience::new(what);
        loop {
            if let Some(value) = attempt(self) {
                return value;
            }
            if self.nodes.iter_mut().fold(false, |busy, node| node.turn() | busy) {
                patience.progressed();
            } else {
                patience.pause();
            }
        }
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        self.get(what, |rig| done(rig).then_some(()));
    }

    /// How an operation of node `index` ends.
    #[track_caller]
    pub fn wait(&mut self, index: usize, posted: Posted) -> Completion {
        self.get("a completion", |rig| rig.node(index).outcome(posted))
    }

    /// Waits for an operation that has to work.
    #[track_caller]
    pub fn finish(&mut self, index: usize, posted: Result<Posted, Status>) -> Completion {
        let completion = self.wait(index, posted.unwrap());
        assert_eq!(completion.result, Ok(()));
        completion
    }

    /// Sends a marker from the first node and receives it, so that all before it has arrived.
    #[track_caller]
    pub fn catch_up(&mut self, endpoint: EndpointId) {
        const MARKER: u64 = 0xffff_0000_ffff_0000;
        let (mut out, mut room) = (Buffer::pattern(1, 8), Buffer::room(8));
        let send = self.engine(A).tag_send_sync(endpoint, MARKER, out.source(), 0);
        let receive = self.engine(B).tag_receive(MARKER, !0, room.sink(), 0);
        self.finish(B, Ok(receive));
        self.finish(A, send);
        assert_eq!(room.bytes(), out.bytes());
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.network.violations(), Vec::<String>::new());
        }
    }
}

pub fn op(posted: Posted) -> RequestId {
    match posted {
        Posted::Pending(op) => op,
        Posted::Done(completion) => panic!("it is over already: {completion:?}"),
    }
}
