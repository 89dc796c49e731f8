//! Two processes that run one function, each with an engine and a GPU. Buffers are located as the C ABI does it.

use std::collections::HashMap;

use rucx_test::cuda::{self, Kind, Memory};
use rucx_test::wait::Patience;
use rucx_test::{Channel, Child, Wire, pattern, transport};
use ucp::raw::{
    ActiveMessage, Attended, Completion, DeviceSpans, EndpointId, Engine, Entered, Notice, Posted, RequestId,
    Sink, Source, Span,
};
use ucp::{Config, Context, MapOptions, Protocol, Region, RemoteKey, Status, Transport};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Shm,
    ShmStaged,
    Tcp,
    TcpIpc,
    Rc,
    Ud,
}

impl Way {
    const ALL: [Self; 6] = [Self::Shm, Self::ShmStaged, Self::Tcp, Self::TcpIpc, Self::Rc, Self::Ud];

    pub fn config(self) -> Config {
        let (transport, tls) = match self {
            Self::Shm => (Transport::Shm, "sm,cuda"),
            Self::ShmStaged => (Transport::Shm, "sm,cuda_copy"),
            Self::Tcp => (Transport::Tcp, "tcp,cuda_copy"),
            Self::TcpIpc => (Transport::Tcp, "tcp,cuda_copy,cuda_ipc"),
            Self::Rc => (Transport::Rc, "rc,cuda_copy"),
            Self::Ud => (Transport::Ud, "ud,cuda_copy"),
        };
        let mut config = Config::default();
        config.transports = transport::options(transport);
        config.with("TLS", tls).unwrap()
    }

    /// Whether it runs in the emulated guest, where tests do less.
    pub fn is_emulated(self) -> bool {
        matches!(self, Self::Rc | Self::Ud)
    }
}

/// Spans of memory as the library has located them.
pub struct Buffer {
    memories: Vec<Memory>,
    spans: Vec<Span>,
    located: Option<DeviceSpans>,
}

impl Buffer {
    /// What follows each span, and fills a buffer before anything has landed.
    pub const UNTOUCHED: u8 = 0xee;
    const GUARD: usize = 64;

    /// `bytes`, cut into a span for each of `kinds`.
    pub fn of(context: &Context, kinds: &[Kind], bytes: &[u8]) -> Self {
        let part = |index| &bytes[bytes.len() * index / kinds.len()..bytes.len() * (index + 1) / kinds.len()];
        let guarded =
            |(index, &kind)| Memory::of(kind, &[part(index), &[Self::UNTOUCHED; Self::GUARD]].concat());
        let memories = Vec::from_iter(kinds.iter().enumerate().map(guarded));
        let spans =
            Vec::from_iter(memories.iter().map(|it| it.span().slice(0, it.span().len() - Self::GUARD)));
        Self { located: context.locate(&spans, None).unwrap(), memories, spans }
    }

    /// From now on it is sent as only its first `len` bytes.
    pub fn shorten(&mut self, context: &Context, len: usize) {
        self.located = context.locate(&[self.span().slice(0, len)], None).unwrap();
    }

    pub fn span(&self) -> Span {
        self.spans[0]
    }

    pub fn write(&self, bytes: &[u8]) {
        self.memories[0].write(bytes);
    }

    /// Its bytes. Nothing may have been written past any span.
    pub fn read(&self) -> Vec<u8> {
        let mut parts = self.memories.iter().map(|memory| {
            let mut bytes = memory.read();
            assert_eq!(bytes.split_off(bytes.len() - Self::GUARD), [Self::UNTOUCHED; Self::GUARD]);
            bytes
        });
        let first = parts.next().unwrap();
        parts.fold(first, |all, part| [all, part].concat())
    }

    pub fn source(&self) -> Source<'static> {
        // SAFETY: each test keeps its buffers until their operations are over.
        unsafe {
            self.located.as_ref().map_or_else(|| Source::scattered(&self.spans), |it| Source::on_device(it))
        }
    }

    pub fn sink(&self) -> Sink<'static> {
        // SAFETY: each test keeps its buffers until their operations are over, and reads them only then.
        unsafe {
            self.located.as_ref().map_or_else(|| Sink::scattered(&self.spans), |it| Sink::on_device(it))
        }
    }
}

/// An engine, and what it has had to tell.
pub struct Node {
    attended: Attended,
    pub context: Context,
    pub endpoint: EndpointId,
    completions: HashMap<RequestId, Completion>,
    pub messages: Vec<ActiveMessage>,
}

impl Node {
    pub fn new(context: Context) -> Self {
        let attended = Attended::new(Engine::new(&context).unwrap()).unwrap();
        Self {
            attended,
            context,
            endpoint: EndpointId::NONE,
            completions: HashMap::new(),
            messages: Vec::new(),
        }
    }

    pub fn engine(&mut self) -> Entered<'_> {
        self.attended.enter()
    }

    pub fn address(&mut self) -> Vec<u8> {
        self.engine().address(false).unwrap()
    }

    pub fn connect(&mut self, address: &[u8]) {
        let endpoint = self.engine().connect(address).unwrap();
        self.endpoint = endpoint;
    }

    /// Makes progress once, and says whether anything happened.
    pub fn turn(&mut self) -> bool {
        let mut engine = self.attended.enter();
        let events = engine.progress();
        while let Some(notice) = engine.next_notice() {
            match notice {
                Notice::Completed(it) => assert_eq!(self.completions.insert(it.request, it), None),
                Notice::ActiveMessage(message) => self.messages.push(message),
                _ => {}
            }
        }
        events > 0
    }

    /// Makes progress until `attempt` gives a value.
    #[track_caller]
    pub fn get<T>(&mut self, what: &str, mut attempt: impl FnMut(&mut Self) -> Option<T>) -> T {
        let mut patience = Patience::new(what);
        loop {
            if let Some(value) = attempt(self) {
                return value;
            } else if self.turn() {
                patience.progressed();
            }
            patience.pause();
        }
    }

    /// How an operation has ended, if it has.
    pub fn outcome(&self, posted: Result<Posted, Status>) -> Option<Result<(), Status>> {
        match posted {
            Ok(Posted::Pending(id)) => self.completions.get(&id).map(|it| it.result),
            Ok(Posted::Done(completion)) => Some(completion.result),
            Err(status) => Some(Err(status)),
        }
    }

    #[track_caller]
    pub fn wait(&mut self, posted: Result<Posted, Status>) -> Result<(), Status> {
        self.get("a completion", |node| node.outcome(posted))
    }

    /// Posts an operation on its endpoint.
    pub fn post(
        &mut self,
        post: impl FnOnce(&mut Engine, EndpointId) -> Result<Posted, Status>,
    ) -> Result<Posted, Status> {
        let endpoint = self.endpoint;
        post(&mut self.engine(), endpoint)
    }

    /// The same, and waits for its end.
    #[track_caller]
    pub fn run(
        &mut self,
        post: impl FnOnce(&mut Engine, EndpointId) -> Result<Posted, Status>,
    ) -> Result<(), Status> {
        let posted = self.post(post);
        self.wait(posted)
    }

    pub fn post_send(&mut self, data: &Buffer) -> Result<Posted, Status> {
        self.post(|engine, to| engine.tag_send(to, 1, data.source(), 0))
    }

    pub fn post_receive(&mut self, room: &Buffer) -> Result<Posted, Status> {
        Ok(self.engine().tag_receive(1, !0, room.sink(), 0))
    }

    #[track_caller]
    pub fn send(&mut self, data: &Buffer) -> Result<(), Status> {
        let posted = self.post_send(data);
        self.wait(posted)
    }

    #[track_caller]
    pub fn receive(&mut self, room: &Buffer) -> Result<(), Status> {
        let posted = self.post_receive(room);
        self.wait(posted)
    }

    /// Waits until a message, or its envelope, has arrived.
    #[track_caller]
    pub fn await_message(&mut self) {
        self.get("a message", |node| node.engine().tag_probe(1, !0, false));
    }

    #[track_caller]
    pub fn flush(&mut self) -> Result<(), Status> {
        self.run(|engine, to| engine.flush(to, 0))
    }

    pub fn pattern(&self, kinds: &[Kind], seed: u64, len: usize) -> Buffer {
        Buffer::of(&self.context, kinds, &pattern::bytes(seed, len))
    }

    pub fn room(&self, kinds: &[Kind], len: usize) -> Buffer {
        Buffer::of(&self.context, kinds, &vec![Buffer::UNTOUCHED; len])
    }

    /// A region over the first span of `buffer`, which has to outlive it.
    pub fn map(&self, buffer: &Buffer, options: MapOptions) -> Region {
        // SAFETY: each test drops its regions before their buffers.
        unsafe { self.context.map_raw(buffer.span(), options) }.unwrap()
    }

    pub fn unpack(&mut self, key: &[u8]) -> RemoteKey {
        let endpoint = self.endpoint;
        self.engine().unpack_key(endpoint, key).unwrap()
    }

    /// How many of its operations have gone by `protocol`.
    pub fn sent_by(&mut self, protocol: Protocol) -> u64 {
        let endpoint = self.endpoint;
        self.engine().endpoint_info(endpoint).unwrap().counters.sent_by(protocol).messages
    }
}

/// One of the two processes. It derefs to its node.
pub struct Side<'a> {
    node: Node,
    pub way: Way,
    /// For the first, its peer, which is killed when this is dropped.
    pub child: Option<Child>,
    parent: &'a mut Channel,
}

impl std::ops::Deref for Side<'_> {
    type Target = Node;

    fn deref(&self) -> &Node {
        &self.node
    }
}

impl std::ops::DerefMut for Side<'_> {
    fn deref_mut(&mut self) -> &mut Node {
        &mut self.node
    }
}

impl Side<'_> {
    pub fn is_first(&self) -> bool {
        self.child.is_some()
    }

    /// To the other process, past the library.
    pub fn channel(&mut self) -> &mut Channel {
        self.child.as_deref_mut().unwrap_or(self.parent)
    }

    /// Gives the other process a value for its own, and makes progress meanwhile.
    #[track_caller]
    pub fn swap<T: Wire>(&mut self, value: T) -> T {
        self.channel().send(&value);
        let channel = self.child.as_deref_mut().unwrap_or(self.parent);
        self.node.get("the other process", |_| channel.try_recv())
    }

    #[track_caller]
    pub fn meet(&mut self) {
        self.swap(());
    }

    /// The same with no call of the library's, so that only the stand-in makes progress.
    #[track_caller]
    pub fn meet_away(&mut self) {
        self.channel().send(&());
        self.channel().recv::<()>();
    }

    /// Gives the first process a key to the region that the second passes.
    pub fn share(&mut self, region: Option<&Region>) -> Option<RemoteKey> {
        let packed = self.swap(region.map_or(Vec::new(), |region| region.pack_key().unwrap()));
        self.is_first().then(|| self.unpack(&packed))
    }
}

type Script = fn(&mut Side<'_>);

/// Runs `script` in two new processes, whose endpoints are connected. Only the first may outlast the other.
pub fn in_pair(way: Way, script: Script) {
    fn side((way, offset, is_first): (usize, usize, bool), parent: &mut Channel) {
        // SAFETY: each process runs the same binary, and `in_pair` has said where a script is in it.
        let script = unsafe { std::mem::transmute::<usize, Script>(origin().wrapping_add(offset)) };
        let child = is_first.then(|| Child::spawn((way, offset, false), side));
        cuda::start();
        let way = Way::ALL[way];
        let node = Node::new(Context::builder().config(way.config()).build().unwrap());
        let mut side = Side { node, way, child, parent };
        let address = side.address();
        let address = side.swap(address);
        side.connect(&address);
        script(&mut side);
        if side.child.as_ref().is_none_or(|child| !child.has_ended()) {
            side.meet();
            side.child.take().into_iter().for_each(Child::join);
        }
    }

    fn origin() -> usize {
        in_pair as *const () as usize
    }

    let offset = (script as *const () as usize).wrapping_sub(origin());
    Child::spawn((way as usize, offset, true), side).join_when_done();
}

/// Runs `body` in a process of its own, which has not loaded the driver.
pub fn alone(body: fn((), &mut Channel)) {
    Child::spawn((), body).join();
}
