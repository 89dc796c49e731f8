//! Two workers that are joined by one transport, on one thread or on two.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{self, Poll, Waker};

pub use rstest::rstest;
pub use rstest_reuse::apply;
pub use rucx_test::pattern;
use rucx_test::{transport, wait};
pub use ucp::*;
use uct::sim::{Network, Profile};

pub(crate) use crate::{anywhere, everywhere};

/// Messages from this size wait for their receive.
pub const RENDEZVOUS_FROM: usize = 64 << 10;
/// A message that goes in one fragment, one that goes in several, and one that waits.
pub const SIZES: [usize; 3] = [8, RENDEZVOUS_FROM - 1, LONG];
pub const LONG: usize = 300_000;
pub const TAG: Tag = Tag(7);

pub fn config(transport: Transport) -> Config {
    let mut config = Config::default().with("RNDV_THRESH", &RENDEZVOUS_FROM.to_string()).unwrap();
    config.transports = transport::options(transport);
    config
}

pub fn context(config: Config) -> Context {
    Context::builder().config(config).features(Features::WAKEUP).build().unwrap()
}

pub fn simulated(network: &Network, config: Config) -> Context {
    Context::builder().config(config).domains(vec![network.domain(Profile::verbs())]).build().unwrap()
}

/// A worker whose blocking calls fail rather than hang.
pub fn worker<M: Mode>(context: &Context) -> Worker<M> {
    let worker = Worker::with_mode(context, M::default()).unwrap();
    worker.set_timeout(Some(wait::DEADLINE));
    worker
}

pub fn loopback() -> std::net::SocketAddr {
    (std::net::Ipv4Addr::LOCALHOST, 0).into()
}

pub struct Side<M: Mode = Single> {
    pub endpoint: Endpoint<M>,
    pub worker: Worker<M>,
}

pub struct Pair<M: Mode = Single> {
    pub a: Side<M>,
    pub b: Side<M>,
}

impl Pair {
    pub fn new(transport: Transport) -> Self {
        Self::with(config(transport))
    }

    /// A pair that needs both sides' calls for everything: it has no stand-ins, and no cross-memory attach.
    pub fn unaided(transport: Transport) -> Self {
        let config = config(transport).with("STAND_IN", "n").unwrap();
        Self::with(if transport == Transport::Shm { config.with("TLS", "posix").unwrap() } else { config })
    }
}

impl<M: Mode> Pair<M> {
    /// Each side has a context of its own, and has heard from the other. On `self` both are one worker.
    pub fn with(config: Config) -> Self {
        let is_on = |transport| config.transports.tls == [transport].into_iter().collect();
        if is_on(Transport::Loopback) {
            let worker = worker(&context(config));
            let endpoint = worker.connect(worker.address().unwrap()).unwrap();
            let b = Side { endpoint: worker.reply_endpoint(endpoint.id()), worker: worker.clone() };
            return Self { a: Side { endpoint, worker }, b };
        }
        let network = is_on(Transport::Sim).then(|| Network::new(7));
        let [a, b] = [config.clone(), config].map(|config| match &network {
            Some(network) => worker(&simulated(network, config)),
            None => worker(&context(config)),
        });
        let a_to_b = a.connect(b.address().unwrap()).unwrap();
        let sent = a_to_b.send(TAG, []);
        run(&[&a, &b], b.receive(TAG, Vec::new())).unwrap();
        run(&[&a, &b], sent).unwrap();
        let b_to_a = b.connect(a.address().unwrap()).unwrap();
        let pair = Self { a: Side { endpoint: a_to_b, worker: a }, b: Side { endpoint: b_to_a, worker: b } };
        pair.round_trip();
        pair
    }

    pub fn run<F: Future>(&self, future: F) -> F::Output {
        run(&[&self.a.worker, &self.b.worker], future)
    }

    pub fn progress(&self) {
        self.a.worker.progress();
        self.b.worker.progress();
    }

    #[track_caller]
    pub fn until(&self, what: &str, mut done: impl FnMut() -> bool) {
        wait::until(what, || {
            self.progress();
            done()
        });
    }

    /// Shows that both endpoints work, and lets what was sent before arrive.
    pub fn round_trip(&self) {
        for (from, to) in [(&self.a, &self.b), (&self.b, &self.a)] {
            let sent = from.endpoint.send(Tag(u64::MAX), "still here");
            let received = self.run(to.worker.receive(Tag(u64::MAX), vec![0; 16])).unwrap();
            assert_eq!(received.bytes(), b"still here");
            self.run(sent).unwrap();
        }
    }
}

/// Polls `future`, with progress on each of `workers` in between.
pub fn run<M: Mode, F: Future>(workers: &[&Worker<M>], future: F) -> F::Output {
    let (mut future, mut patience) = (pin!(future), wait::Patience::new("a future"));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut task::Context::from_waker(Waker::noop())) {
            return output;
        }
        match workers.iter().map(|worker| worker.progress()).sum() {
            0usize => patience.pause(),
            _ => patience.progressed(),
        }
    }
}

/// Runs `ours` here and `theirs` on another thread, on workers that are joined and last until both have returned.
pub fn on_two_threads(
    config: Config,
    ours: impl FnOnce(&Side<Serialized>),
    theirs: impl FnOnce(&Side<Serialized>) + Send,
) {
    let Pair { a, b } = Pair::with(config);
    std::thread::scope(|scope| {
        let peer = scope.spawn(move || {
            theirs(&b);
            b
        });
        ours(&a);
        wait::until("the other thread", || {
            a.worker.progress();
            peer.is_finished()
        });
    });
}

/// Counts how often the buffers that it makes have been released.
#[derive(Clone, Default)]
pub struct Releases(Arc<AtomicUsize>);

impl Releases {
    pub fn buffer(&self, bytes: Vec<u8>) -> Box<Foreign> {
        Box::new(Foreign { bytes, releases: self.clone() })
    }

    pub fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

/// Memory of someone else's. Its release spoils it, so that a transfer which goes on shows.
pub struct Foreign {
    bytes: Vec<u8>,
    releases: Releases,
}

impl AsRef<[u8]> for Foreign {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl AsMut<[u8]> for Foreign {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        std::hint::black_box(&mut self.bytes).fill(0xdd);
        self.releases.0.fetch_add(1, Ordering::SeqCst);
    }
}

impl std::fmt::Debug for Foreign {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Foreign({} bytes)", self.bytes.len())
    }
}
