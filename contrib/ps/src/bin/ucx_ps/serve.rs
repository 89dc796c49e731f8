//! `serve` and `coordinate`: a server's life, from binding its address to draining.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use clap::Args;
use rucx_ps::rpc::{Caller, Liveness, ServerOptions};
use rucx_ps::{Coordinator, Deployment, Phase, Report, Result, Store, resolve};
use signal_hook::consts::{SIGINT, SIGTERM};
use ucp::Config;

use crate::listen::{self, HostPort};
use crate::reporter::Reporter;
use crate::{Credentials, bytes, impatient, invalid, placement, seconds};

#[derive(Args)]
struct Member {
    /// Every shard's HOST:PORT, in order, with commas between. With "-" they are read as a line of input, after
    /// the address has been printed, and the server drains when its input ends
    #[arg(long)]
    shards: String,
    #[command(flatten)]
    credentials: Credentials,
    /// The seconds of silence after which a member is stale
    #[arg(long, value_parser = seconds, default_value = "5")]
    stale_after: Duration,
    /// The seconds of silence after which a member is dead
    #[arg(long, value_parser = seconds, default_value = "30")]
    dead_after: Duration,
}

impl Member {
    fn options(&self) -> Result<ServerOptions> {
        let mut options = ServerOptions::default();
        options.secret = self.credentials.secret()?;
        options.liveness = Liveness { stale_after: self.stale_after, dead_after: self.dead_after };
        Ok(options)
    }

    /// The deployment, unless its map comes only after the address has been announced.
    fn early_deployment(&self) -> Result<Option<Deployment>> {
        (self.shards != "-").then(|| self.credentials.deployment(&self.shards)).transpose()
    }

    /// Says where the server listens, and learns the shard map if it is not `known`.
    fn announce(&self, address: SocketAddr, known: Option<Deployment>, stop: &Stop) -> Result<Deployment> {
        writeln!(io::stdout(), "listening at {address}")?;
        if let Some(deployment) = known {
            return Ok(deployment);
        }
        let (line, flag) = (io::stdin().lines().next().transpose()?.unwrap_or_default(), stop.0.clone());
        thread::spawn(move || {
            _ = io::copy(&mut io::stdin(), &mut io::sink());
            flag.store(true, Ordering::Relaxed);
        });
        self.credentials.deployment(&line)
    }
}

/// Whether the process has been asked to end.
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    fn on_signals() -> Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGTERM, SIGINT] {
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn comes_within(&self, time: Duration) -> bool {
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
    #[arg(long, value_parser = HostPort::parse)]
    listen: HostPort,
}

impl Roster {
    pub fn run(self) -> Result<()> {
        let (stop, options) = (Stop::on_signals()?, self.member.options()?);
        let (context, known) = (crate::context(Config::from_env()?)?, self.member.early_deployment()?);
        let bound = self.listen.bind(&context, known.as_ref(), &options)?;
        let deployment = self.member.announce(bound.address(), known, &stop)?;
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
    #[arg(long, value_parser = HostPort::parse, required_if_eq("shards", "-"))]
    listen: Option<HostPort>,
    /// The HOST:PORT of a coordinator to register with
    #[arg(long, value_parser = resolve)]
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
        let (context, known) = (crate::context(Config::from_env()?)?, self.member.early_deployment()?);
        let in_map = known.as_ref().map(|deployment| self.entry(deployment)).transpose()?;
        let listen =
            self.listen.as_ref().or(in_map.as_ref()).expect("--listen is required where the map comes later");
        let cannot_start = |error: rucx_ps::Error| error.context(format_args!("cannot start shard {shard}"));
        let mut bound = listen.bind(&context, known.as_ref(), &options).map_err(cannot_start)?;
        let deployment = self.member.announce(bound.address(), known, &stop)?;
        let holds_address =
            self.listen.is_none() || self.entry(&deployment)?.hold(&mut bound).map_err(cannot_start)?;
        let patience = impatient(options.secret);
        if !holds_address {
            listen::check_vacant(&Caller::new(&context)?, &deployment, shard, patience)
                .map_err(cannot_start)?;
        }
        let store = Store::new(&context, &deployment, shard, self.memory_limit)?;
        let Some(coordinator) = self.coordinator else {
            let _server = bound.serve(deployment.identity(), store, options)?;
            stop.comes_within(Duration::MAX);
            return Ok(());
        };

        let first = Report { shard, epoch: options.epoch, phase: Phase::Registered };
        let mut reporter = Reporter::new(Caller::new(&context)?, coordinator, &deployment, patience, first);
        reporter.register(holds_address, options.liveness, &stop).map_err(cannot_start)?;
        let server = bound.serve(deployment.identity(), store, options)?;
        while !stop.comes_within(reporter.report(Phase::Ready)) {}
        drop(server);
        reporter.report(Phase::Stopped);
        Ok(())
    }

    /// This shard's entry in the map.
    fn entry(&self, deployment: &Deployment) -> Result<HostPort> {
        let missing = || invalid(format!("there is no shard {} in the map; they count from 0", self.shard));
        let name = deployment.names().get(self.shard).ok_or_else(missing)?;
        Ok(HostPort::new(name, deployment.shards()[self.shard]))
    }

    /// The server's options. This binds the calling thread, and so all later ones, to the NUMA node.
    fn options(&self) -> Result<ServerOptions> {
        let mut options = self.member.options()?;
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
