//! `ucx_ps`: runs a sharded parameter server, manages its tables, shows its counters, and measures it.
#![forbid(unsafe_code)]

mod bench;
mod listen;
mod placement;
mod redis;
mod repair;
mod reporter;
mod serve;
mod tables;

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Args, Parser};
use rucx_ps::rpc::{Caller, ConnectionOptions, Rows, Secret};
use rucx_ps::{Client, Code, Deployment, Error, Registration, Result, resolve};
use ucp::{Config, Context, Features};

/// A sharded parameter server. Tables live in memory, and outlive their server only in a save.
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
    /// Prints each table, with its number of rows
    List(tables::List),
    /// Prints a table's rows, a line for each: its key and its values
    Scan(tables::Scan),
    /// Removes a table from every shard
    Drop(tables::DropTable),
    /// Writes tables to a safetensors file, with their optimizers' state
    Save(tables::SaveTo),
    /// Checks a save against its checksums, and prints its tables
    Verify(tables::Verify),
    /// Empties a table on every shard, and fills it with any rows that are given
    Reset(repair::Reset),
    /// Takes tables back to a save, or fills the shards that have lost their part of one
    Restore(repair::Restore),
    /// Measures batched gets
    Bench(bench::Bench),
}

/// What every member needs in order to join.
#[derive(Args)]
struct Credentials {
    /// The deployment's id
    #[arg(long, default_value = "default")]
    deployment: String,
    /// A file with the secret that all members share, which a server needs beyond loopback
    /// [default: $RUCX_PS_SECRET_FILE]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
}

impl Credentials {
    fn secret(&self) -> Result<Option<Secret>> {
        self.secret_file.as_ref().map_or_else(Secret::from_env, |path| Secret::from_file(path).map(Some))
    }

    fn deployment(&self, map: &str) -> Result<Deployment> {
        Deployment::from_map(&self.deployment, map)
    }
}

/// The deployment that a command works on.
#[derive(Args)]
struct Cluster {
    /// Every shard's HOST:PORT, in order, with commas between
    #[arg(long)]
    shards: String,
    #[command(flatten)]
    credentials: Credentials,
}

impl Cluster {
    /// A slot that takes the longest row, with its key and its optimizer's state.
    const SLOT_CAPACITY: usize = 2 * Rows::CHUNK + 64;

    fn connect(&self) -> Result<Client> {
        let mut options = ConnectionOptions::default();
        (options.shape.lanes, options.shape.slots, options.shape.capacity) = (1, 1, Self::SLOT_CAPACITY);
        options.secret = self.credentials.secret()?;
        let deployment = self.credentials.deployment(&self.shards)?;
        Client::connect(&context(Config::from_env()?)?, &deployment, options)
    }
}

#[derive(Args)]
struct Stats {
    #[command(flatten)]
    cluster: Cluster,
    /// Prints the roster of the coordinator at this HOST:PORT too
    #[arg(long, value_parser = resolve)]
    coordinator: Option<SocketAddr>,
}

impl Stats {
    /// Shows all that it can reach, and then fails if that was not everything.
    fn run(self) -> Result<()> {
        let Cluster { shards, credentials } = &self.cluster;
        let deployment = credentials.deployment(shards)?;
        let (caller, options) =
            (Caller::new(&context(Config::from_env()?)?)?, impatient(credentials.secret()?));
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
            match deployment.join(&caller, shard, options).and_then(|mut it| it.stats()) {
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
    ucs::log::init(Default::default());
    let outcome = match Cli::parse() {
        Cli::Serve(shard) => shard.run(),
        Cli::Coordinate(roster) => roster.run(),
        Cli::Stats(stats) => stats.run(),
        Cli::List(list) => list.run(),
        Cli::Scan(scan) => scan.run(),
        Cli::Drop(drop) => drop.run(),
        Cli::Save(save) => save.run(),
        Cli::Verify(verify) => verify.run(),
        Cli::Reset(reset) => reset.run(),
        Cli::Restore(restore) => restore.run(),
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
    config.start_log();
    Ok(Context::builder().config(config).features(Features::WAKEUP).build()?)
}

/// For a connection that carries no rows, and whose user has other things to do.
fn impatient(secret: Option<Secret>) -> ConnectionOptions {
    let mut options = ConnectionOptions::default();
    (options.shape.lanes, options.shape.slots, options.shape.capacity) = (1, 1, 4096);
    (options.timeout, options.reconnect) = (Duration::from_secs(10), Duration::ZERO);
    options.secret = secret;
    options
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(Code::Invalid, message)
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
