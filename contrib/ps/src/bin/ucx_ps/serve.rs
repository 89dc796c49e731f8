//! `serve` and `coordinate`: a server's life, from binding its address to draining.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use rucx_ps::rpc::{Caller, Liveness, Server, ServerOptions};
use rucx_ps::{Code, Coordinator, Deployment, Phase, Registration, Report, Result, Store};
use signal_hook::consts::{SIGINT, SIGTERM};
use ucp::Config;

use crate::{address, bytes, invalid, placement, seconds};

const PAUSE_WITHOUT_COORDINATOR: Duration = Duration::from_secs(1);

#[derive(Args)]
struct Member {
    /// Every shard's HOST:PORT, in order, with commas between. With "-" they are read as a line of input, after
    /// the address has been printed, and the server drains when its input ends
    #[arg(long)]
    shards: String,
    /// The deployment's id
    #[arg(long, default_value = "default")]
    deployment: String,
    /// The seconds of silence after which a member is stale
    #[arg(long, value_parser = seconds, default_value = "5")]
    stale_after: Duration,
    /// The seconds of silence after which a member is dead
    #[arg(long, value_parser = seconds, default_value = "30")]
    dead_after: Duration,
}

impl Member {
    fn options(&self) -> ServerOptions {
        let mut options = ServerOptions::default();
        options.liveness = Liveness { stale_after: self.stale_after, dead_after: self.dead_after };
        options
    }

    /// Says where the server listens, and learns the shard map.
    fn announce(&self, address: SocketAddr, stop: &Stop) -> Result<Deployment> {
        writeln!(io::stdout(), "listening at {address}")?;
        if self.shards != "-" {
            return crate::deployment(&self.deployment, &self.shards);
        }
        let (line, flag) = (io::stdin().lines().next().transpose()?.unwrap_or_default(), stop.0.clone());
        thread::spawn(move || {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            flag.store(true, Ordering::Relaxed);
        });
        crate::deployment(&self.deployment, &line)
    }
}

/// Whether the process has been asked to end.
struct Stop(Arc<AtomicBool>);

impl Stop {
    fn on_signals() -> Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    fn comes_within(&self, time: Duration) -> bool {
        let start = Instant::now();
        while !self.0.load(Ordering::Relaxed) && start.elapsed() < time {
            thread::sleep(time.min(Duration::from_millis(20)));
        }
        self.0.load(Ordering::Relaxed)
    }
}

#[derive(Args)]
pub struct Roster {
    #[command(flatten)]
    member: Member,
    /// The HOST:PORT to listen at
    #[arg(long, value_parser = address)]
    listen: SocketAddr,
}

impl Roster {
    pub fn run(self) -> Result<()> {
        let (stop, options) = (Stop::on_signals()?, self.member.options());
        let bound = Server::bind(&crate::context(Config::from_env()?)?, self.listen)?;
        let deployment = self.member.announce(bound.address(), &stop)?;
        let _server =
            bound.serve(deployment.identity(), Coordinator::new(&deployment, options.liveness), options)?;
        stop.comes_within(Duration::MAX);
        Ok(())
    }
}

#[derive(Args)]
pub struct Shard {
    #[command(flatten)]
    member: Member,
    /// This shard's place in the map, from 0
    #[arg(long, default_value_t = 0)]
    shard: usize,
    /// The HOST:PORT to listen at [default: this shard's in the map]
    #[arg(long, value_parser = address, required_if_eq("shards", "-"))]
    listen: Option<SocketAddr>,
    /// The HOST:PORT of a coordinator to register with
    #[arg(long, value_parser = address)]
    coordinator: Option<SocketAddr>,
    /// A number above that of every earlier run of this shard [default: the time in microseconds]
    #[arg(long)]
    epoch: Option<u64>,
    /// The most memory for tables and staged gradients
    #[arg(long, value_parser = bytes, default_value = "1g")]
    memory_limit: usize,
    /// The most memory for all clients' request slots
    #[arg(long, value_parser = bytes, default_value = "4g")]
    slot_memory: usize,
    /// Polling threads
    #[arg(long, default_value_t = 1)]
    pollers: usize,
    /// Threads that send large responses
    #[arg(long, default_value_t = 0)]
    payload_workers: usize,
    /// The mean length of adjacent rows from which they are sent with no copy [default: by transport]
    #[arg(long, value_parser = bytes)]
    direct_from: Option<usize>,
    /// Binds the polling threads to these cores in turn, as in 2,4-6
    #[arg(long)]
    cores: Option<String>,
    /// Binds every thread to this NUMA node's cores, and the tables to its memory
    #[arg(long)]
    numa_node: Option<usize>,
}

impl Shard {
    pub fn run(self) -> Result<()> {
        let (stop, shard, options) = (Stop::on_signals()?, self.shard, self.options()?);
        let listen = self.listen.map_or_else(|| self.address_in_map(), Ok)?;
        let context = crate::context(Config::from_env()?)?;
        let bound = Server::bind(&context, listen)?;
        let deployment = self.member.announce(bound.address(), &stop)?;
        let store = Store::new(&context, &deployment, shard, self.memory_limit)?;
        let Some(coordinator) = self.coordinator else {
            let _server = bound.serve(deployment.identity(), store, options)?;
            stop.comes_within(Duration::MAX);
            return Ok(());
        };

        let (caller, epoch, mut joined, mut has_warned) =
            (Caller::new(&context)?, options.epoch, None, false);
        // A refusal ends the shard. An absent coordinator does not, since clients can do without it.
        let mut report = |phase| {
            let open = || Registration::open(&caller, coordinator, &deployment, crate::impatient());
            let outcome = joined.take().map_or_else(open, Ok).and_then(|mut registration| {
                let pause = registration.report(Report { shard, epoch, phase })?;
                (joined, has_warned) = (Some(registration), false);
                Ok(pause)
            });
            outcome.or_else(|error| match error.code() {
                Code::Deployment | Code::ShardMap | Code::Replaced | Code::Malformed => Err(error),
                _ => {
                    if !std::mem::replace(&mut has_warned, true) {
                        eprintln!("ucx_ps: will keep trying the coordinator: {error}");
                    }
                    Ok(PAUSE_WITHOUT_COORDINATOR)
                }
            })
        };
        report(Phase::Registered)?;
        let server = bound.serve(deployment.identity(), store, options)?;
        while !stop.comes_within(report(Phase::Ready)?) {}
        drop(server);
        report(Phase::Stopped).map(drop)
    }

    fn address_in_map(&self) -> Result<SocketAddr> {
        let deployment = crate::deployment(&self.member.deployment, &self.member.shards)?;
        let missing = || invalid(format!("there is no shard {} in the map; they count from 0", self.shard));
        deployment.shards().get(self.shard).copied().ok_or_else(missing)
    }

    /// The server's options. This binds the calling thread, and so all later ones, to the NUMA node.
    fn options(&self) -> Result<ServerOptions> {
        let mut options = self.member.options();
        options.epoch = self.epoch.unwrap_or(options.epoch);
        options.cores = self.cores.as_deref().map_or(Ok(Vec::new()), placement::core_list)?;
        (options.pollers, options.payload_workers) = (self.pollers, self.payload_workers);
        (options.slot_memory, options.direct_from) = (self.slot_memory, self.direct_from);
        if let Some(node) = self.numa_node {
            placement::bind_to_node(node, &options.cores)?;
        }
        Ok(options)
    }
}
