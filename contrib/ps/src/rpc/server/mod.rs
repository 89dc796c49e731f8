//! A server: its threads, what they share, and the service that they run.

mod admission;
mod lane;
mod poller;
mod respond;
mod sessions;

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::SystemTime;

use parking_lot::Mutex;
use rustix::thread::{CpuSet, sched_setaffinity};
use serde::Serialize;
use ucp::{Context, Listener, Multi, Status, Worker};

use self::poller::Poller;
use self::respond::Offloaded;
use self::sessions::Sessions;
use super::stats::Counters;
use super::{Gather, Identity, Liveness, Secret, Stats};
use crate::error::ensure;
use crate::log::Throttle;
use crate::{Code, Error, Result};

/// What a server does with requests. Each polling thread calls it.
pub trait Service: Send + Sync + 'static {
    /// Answers a request. An error or a panic fails that request alone.
    fn handle(&self, request: Request<'_>) -> Result<Reply>;

    /// Drops what it keeps for a session whose client has left or died. No request of that session follows.
    fn forget(&self, _session: u64) {}

    /// Checks the claim of a client that joins [with one](super::Connection::open_with_claim). An error refuses it.
    fn check_claim(&self, _claim: &str) -> Result<()> {
        Ok(())
    }

    /// Does what depends on time alone. It is called about 20 times a second.
    fn tick(&self) {}

    /// Figures to add to the server's [`Stats`].
    fn gauges(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

/// A request whose descriptor has been validated.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request<'a> {
    /// The client's session.
    pub session: u64,
    /// The operation, which is never [`STATS`](super::wire::STATS) or [`OUTCOME`](super::wire::OUTCOME).
    pub op: u32,
    /// A copy of the payload, which the client cannot change any more.
    pub payload: &'a [u8],
}

/// A handler's answer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reply {
    /// Bytes, which a retry of the request gets again without the handler being run.
    Bytes(Vec<u8>),
    /// Rows, none of which arrives half-written. A retry runs the handler again, so it must have changed nothing.
    Rows(Gather),
}

impl Reply {
    /// No bytes.
    pub const EMPTY: Self = Self::Bytes(Vec::new());

    /// `value` in JSON.
    pub fn json(value: &impl Serialize) -> Result<Self> {
        Ok(Self::Bytes(serde_json::to_vec(value)?))
    }
}

/// How to run a server.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ServerOptions {
    /// Tells this run from earlier ones, and has to be above theirs: by default the time in microseconds.
    pub epoch: u64,
    /// Polling threads, among which the lanes are dealt out: by default 1.
    pub pollers: usize,
    /// The cores that polling threads are bound to, in turn: by default none.
    pub cores: Vec<usize>,
    /// Threads that send large responses: by default none.
    pub payload_workers: usize,
    /// The size from which a response goes to a payload worker: by default 64 KiB.
    pub offload_from: usize,
    /// The mean length of a run of adjacent rows from which they are not copied: by default the transport's.
    pub direct_from: Option<usize>,
    /// The most bytes of request slots that all clients may have: by default 4 GiB.
    pub slot_memory: usize,
    /// When a silent client is stale, and dead.
    pub liveness: Liveness,
    /// What clients need in order to join: by default the one that [`Secret::VARIABLE`] names, if any.
    /// Without one, a server listens only on loopback.
    pub secret: Option<Secret>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            epoch: SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_micros() as u64),
            pollers: 1,
            cores: Vec::new(),
            payload_workers: 0,
            offload_from: 64 << 10,
            direct_from: None,
            slot_memory: 4 << 30,
            liveness: Liveness::default(),
            secret: None,
        }
    }
}

impl ServerOptions {
    /// Checks that a server may listen at `address` with these options.
    ///
    /// # Errors
    /// `Invalid` if other hosts could reach it, and there is no secret.
    pub fn check_exposure(&self, address: SocketAddr) -> Result<()> {
        ensure!(
            address.ip().to_canonical().is_loopback() || Secret::or_from_env(self.secret)?.is_some(),
            Invalid,
            "other hosts can reach {address}, so a server there needs a shared secret: make one with \
             `(umask 077; head -c 32 /dev/urandom | base64 >FILE)`, copy it to every member, \
             and name it in {} or with --secret-file",
            Secret::VARIABLE
        );
        Ok(())
    }
}

/// What a server's threads share.
struct Shared {
    identity: Identity,
    incarnation: u64,
    options: ServerOptions,
    service: Box<dyn Service>,
    sessions: Sessions,
    counters: Counters,
    slot_bytes: AtomicUsize,
    is_draining: AtomicBool,
    /// Warnings of joins that lack the secret, of other refused joins, and of dead clients.
    denials: Throttle,
    refusals: Throttle,
    deaths: Throttle,
}

impl Shared {
    /// Runs a part of the service that answers no request, and stops its panic.
    fn guard<T>(&self, call: impl FnOnce(&dyn Service) -> T) -> Option<T> {
        catch_unwind(AssertUnwindSafe(|| call(&*self.service)))
            .inspect_err(|_| self.counters.panics.add(1))
            .ok()
    }

    fn stats(&self) -> Stats {
        let (clients, stale) = self.sessions.census(self.options.liveness);
        let slot_bytes = self.slot_bytes.load(Ordering::Relaxed) as u64;
        let load = vec![("clients", clients), ("stale_clients", stale), ("slot_bytes", slot_bytes)];
        let all = [self.counters.read(), load, self.service.gauges()].into_iter().flatten();
        Stats { epoch: self.options.epoch, counters: all.map(|(name, value)| (name.into(), value)).collect() }
    }
}

/// A server that has its address, and does not answer yet.
#[derive(Debug)]
pub struct Bound {
    worker: Worker<Multi>,
    listeners: Vec<Listener<Multi>>,
}

impl Bound {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.listeners[0].local_address()
    }

    /// Listens at one more address.
    ///
    /// # Errors
    /// As for [`Server::bind`].
    pub fn also_listen(&mut self, address: SocketAddr) -> Result<()> {
        self.listeners.push(self.worker.listen(address).map_err(|error| match error.status() {
            Status::Busy => {
                Error::new(Code::Duplicate, format!("another server listens at {address} already"))
            }
            _ => error.into(),
        })?);
        Ok(())
    }

    /// Starts to run `service` for clients that have the same `identity`.
    ///
    /// # Errors
    /// `Invalid` options, as with no secret beyond loopback, or a thread that cannot be started or bound to its core.
    pub fn serve(
        self,
        identity: Identity,
        service: impl Service,
        mut options: ServerOptions,
    ) -> Result<Server> {
        options.secret = Secret::or_from_env(options.secret)?;
        self.listeners.iter().try_for_each(|listener| options.check_exposure(listener.local_address()))?;
        let Liveness { stale_after, dead_after } = options.liveness;
        ensure!(options.pollers > 0, Invalid, "a server needs at least one polling thread");
        ensure!(
            !stale_after.is_zero() && stale_after <= dead_after,
            Invalid,
            "a member cannot be stale after {stale_after:?} and dead after {dead_after:?}"
        );
        let shared = Arc::new(Shared {
            identity,
            incarnation: super::random(),
            options: options.clone(),
            service: Box::new(service),
            sessions: Sessions::default(),
            counters: Counters::default(),
            slot_bytes: AtomicUsize::new(0),
            is_draining: AtomicBool::new(false),
            denials: Throttle::default(),
            refusals: Throttle::default(),
            deaths: Throttle::default(),
        });
        let mut server = Server { shared: shared.clone(), address: self.address(), threads: Vec::new() };

        let (offload, jobs) = mpsc::channel::<Offloaded>();
        let jobs = Arc::new(Mutex::new(jobs));
        for _ in 0..options.payload_workers {
            let (shared, jobs) = (shared.clone(), jobs.clone());
            server.spawn("ps-payload", None, move || respond::work(&shared, &jobs))?;
        }

        let (doors, arrivals): (Vec<_>, Vec<_>) = (0..options.pollers).map(|_| mpsc::channel()).unzip();
        let (context, mut first) = (self.worker.context(), Some((self.worker, (self.listeners, doors))));
        let mut cores = options.cores.iter().copied().cycle();
        for arrivals in arrivals {
            let (worker, reception) = first.take().unzip();
            let worker = worker.map_or_else(|| Worker::with_mode(&context, Multi), Ok)?;
            let poller = Poller::new(shared.clone(), worker, reception, arrivals, offload.clone())?;
            server.spawn("ps-poller", cores.next(), move || poller.run())?;
        }
        Ok(server)
    }
}

/// A running server. Dropping it drains it: it answers the requests that are committed, and then disconnects.
pub struct Server {
    shared: Arc<Shared>,
    address: SocketAddr,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Listens at `address`. With [`ucp::Features::WAKEUP`], an idle server answers sooner on TCP.
    ///
    /// # Errors
    /// `Duplicate` if the address is in use; `System` if it is not this host's.
    pub fn bind(context: &Context, address: SocketAddr) -> Result<Bound> {
        let mut bound = Bound { worker: Worker::with_mode(context, Multi)?, listeners: Vec::new() };
        bound.also_listen(address).map(|()| bound)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its counters.
    pub fn stats(&self) -> Stats {
        self.shared.stats()
    }

    fn spawn(&mut self, name: &str, core: Option<usize>, body: impl FnOnce() + Send + 'static) -> Result<()> {
        let (report, bound) = mpsc::channel();
        self.threads.push(thread::Builder::new().name(name.into()).spawn(move || {
            _ = report.send(core.map_or(Ok(()), bind_to));
            body();
        })?);
        bound.recv().expect("a new thread reports before it does anything else")
    }
}

fn bind_to(core: usize) -> Result<()> {
    ensure!(core < CpuSet::MAX_CPU, Invalid, "there is no core {core}");
    let mut set = CpuSet::new();
    set.set(core);
    sched_setaffinity(None, &set).map_err(|errno| {
        Error::from(std::io::Error::from(errno)).context(format_args!("cannot bind a thread to core {core}"))
    })
}

impl Drop for Server {
    fn drop(&mut self) {
        self.shared.is_draining.store(true, Ordering::Relaxed);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Server").field(&self.address).finish()
    }
}
