//! `ucx_ps`: runs a sharded parameter server, shows its counters, and measures it.
#![forbid(unsafe_code)]

mod bench;
mod placement;
mod redis;
mod serve;

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser};
use rucx_ps::rpc::{Caller, Connection, ConnectionOptions};
use rucx_ps::{Code, Deployment, Error, Registration, Result};
use ucp::{Config, Context, Features};

/// A sharded parameter server. Tables live in memory, and do not outlive their server.
///
/// The UCX_* variables choose the transport, as in UCX_TLS=tcp.
#[derive(Parser)]
#[command(name = "ucx_ps", version)]
enum Cli {
    /// Runs one shard, until SIGTERM or SIGINT drains it
    Serve(serve::Shard),
    /// Keeps the roster that shards register with
    Coordinate(serve::Roster),
    /// Prints each shard's counters
    Stats(Stats),
    /// Measures batched gets
    Bench(bench::Bench),
}

#[derive(Args)]
struct Stats {
    /// Every shard's HOST:PORT, in order, with commas between
    #[arg(long)]
    shards: String,
    /// The deployment's id
    #[arg(long, default_value = "default")]
    deployment: String,
    /// Prints the roster of the coordinator at this HOST:PORT too
    #[arg(long, value_parser = address)]
    coordinator: Option<SocketAddr>,
}

impl Stats {
    /// Shows all that it can reach, and then fails if that was not everything.
    fn run(self) -> Result<()> {
        let deployment = deployment(&self.deployment, &self.shards)?;
        let (caller, options) = (Caller::new(&context(Config::from_env()?)?)?, impatient());
        let roster = |address| Registration::open(&caller, address, &deployment, options)?.roster();
        let roster = self.coordinator.map_or(Ok(Vec::new()), roster);
        let (mut out, mut outcome) = (io::stdout(), Ok(()));
        for (shard, &address) in deployment.shards().iter().enumerate() {
            writeln!(out, "shard {shard} at {address}")?;
            match roster.as_ref().ok().and_then(|roster| roster.get(shard)) {
                Some(Some((report, health))) => {
                    writeln!(
                        out,
                        "  {:20} {:?}, {health:?} in epoch {}",
                        "roster", report.phase, report.epoch
                    )?;
                }
                Some(None) => writeln!(out, "  {:20} not registered", "roster")?,
                None => {}
            }
            match Connection::open(&caller, address, deployment.identity(), options)
                .and_then(|mut it| it.stats())
            {
                Ok(stats) => {
                    writeln!(out, "  {:20} {}", "epoch", stats.epoch)?;
                    stats
                        .counters
                        .iter()
                        .try_for_each(|(name, value)| writeln!(out, "  {name:20} {value}"))?;
                }
                Err(error) => {
                    writeln!(out, "  {error}")?;
                    outcome = outcome.and(Err(error));
                }
            }
        }
        roster.and(outcome)
    }
}

fn main() -> ExitCode {
    let outcome = match Cli::parse() {
        Cli::Serve(shard) => shard.run(),
        Cli::Coordinate(roster) => roster.run(),
        Cli::Stats(stats) => stats.run(),
        Cli::Bench(bench) => bench.run(),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("ucx_ps: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn context(config: Config) -> Result<Context> {
    Ok(Context::builder().config(config).features(Features::WAKEUP).build()?)
}

/// For a connection that carries no rows, and whose user has other things to do.
fn impatient() -> ConnectionOptions {
    let mut options = ConnectionOptions::default();
    (options.shape.lanes, options.shape.slots, options.shape.capacity) = (1, 1, 4096);
    (options.timeout, options.reconnect) = (Duration::from_secs(10), Duration::ZERO);
    options
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::Invalid, message)
}

fn deployment(id: &str, shards: &str) -> Result<Deployment> {
    Deployment::new(id, shards.split(',').map(address).collect::<Result<_>>()?)
}

fn address(text: &str) -> Result<SocketAddr> {
    let found =
        text.trim().to_socket_addrs().map_err(|error| invalid(format!("{text:?} is no HOST:PORT: {error}")));
    // The least, so that every member picks the same of a name's addresses.
    found?.min().ok_or_else(|| invalid(format!("{text:?} has no address")))
}

fn seconds(text: &str) -> Result<Duration> {
    let duration = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    duration.ok_or_else(|| invalid("it takes a number of seconds"))
}

fn bytes(text: &str) -> Result<usize> {
    let (number, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit()).unwrap_or(text.len()));
    let power = ["", "k", "m", "g", "t"].iter().position(|it| it.eq_ignore_ascii_case(unit));
    let size = power.and_then(|power| number.parse::<usize>().ok()?.checked_mul(1 << (10 * power)));
    size.ok_or_else(|| invalid("it takes a size such as 512, 64m or 2g"))
}
