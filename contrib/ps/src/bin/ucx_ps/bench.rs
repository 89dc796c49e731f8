//! `bench`: batched gets of random keys, alone or turn about with Redis.
//!
//! Only the calls are timed. Each ends with the rows in the caller's array, in the caller's order.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::process::Command;
use std::sync::Barrier;
use std::time::{Duration, Instant};
use std::{env, thread};

use clap::Args;
use hdrhistogram::Histogram;
use rucx_ps::rpc::{ConnectionOptions, Secret};
use rucx_ps::{Client, Code, Deployment, Error, LocalShard, Optimizer, Result, Table, TableSpec};
use ucp::Config;

use crate::redis::{RedisClient, RedisServer};

/// How many turns each contender gets.
const ROUNDS: u32 = 4;

#[derive(Args)]
pub struct Bench {
    /// Starts shards of its own, on this host
    #[arg(long, conflicts_with = "shards", required_unless_present = "shards")]
    local: bool,
    /// How many shards --local starts
    #[arg(long, default_value = "2")]
    local_shards: NonZeroUsize,
    /// Every shard's HOST:PORT, in order, with commas between. It fills a table named bench-DIMENSION there
    #[arg(long)]
    shards: Option<String>,
    #[command(flatten)]
    credentials: crate::Credentials,
    /// Checks every value of every get, and then that updates apply once
    #[arg(long)]
    verify: bool,
    /// Starts redis-server on 127.0.0.1, and measures MGET of the same rows turn about
    #[arg(long)]
    redis: bool,
    /// Clients, each on a thread of its own
    #[arg(long, default_value = "2")]
    clients: NonZeroUsize,
    /// Keys in each get
    #[arg(long, default_value = "500")]
    keys: NonZeroUsize,
    /// Values of 4 bytes in each row
    #[arg(long, default_value = "128")]
    dimension: NonZeroUsize,
    /// Rows in the table
    #[arg(long, default_value = "10000")]
    rows: NonZeroUsize,
    /// How long each contender is measured
    #[arg(long, value_parser = crate::seconds, default_value = "2")]
    seconds: Duration,
}

/// Something that answers a batched get.
trait Contender: Send {
    fn get(&mut self, keys: &[u64], out: &mut [f32]) -> Result<()>;
}

impl Contender for (Client, Table) {
    fn get(&mut self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        self.0.get(&self.1, keys, out)
    }
}

impl Contender for RedisClient {
    fn get(&mut self, keys: &[u64], out: &mut [f32]) -> Result<()> {
        Ok(self.mget(keys, out)?)
    }
}

/// One client's measurements, and where it is in its random keys.
struct Tally {
    nanoseconds: Histogram<u64>,
    busy: Duration,
    random: u64,
}

impl Bench {
    pub fn run(self) -> Result<()> {
        let stays_on_loopback = self.local && env::var_os("UCX_NET_DEVICES").is_none();
        let (deployment, shards) = self.deploy(stays_on_loopback)?;
        let config = Config::from_env()?;
        let context =
            crate::context(if stays_on_loopback { config.with("NET_DEVICES", "lo")? } else { config })?;
        let (dimension, optimizer) = (self.dimension.get(), Optimizer::Sgd { rate: 1.0 });
        let spec = TableSpec::new(format!("bench-{dimension}"), dimension, optimizer);
        let mut options = ConnectionOptions::default();
        options.secret = self.credentials.secret()?;
        options.shape.capacity =
            options.shape.capacity.max((dimension.min(1 << 20) * 8).next_multiple_of(64));
        let connect = |_| -> Result<_> {
            let mut client = Client::connect(&context, &deployment, options)?;
            let table = client.create_table(&spec)?;
            Ok((client, table))
        };
        let mut ours = (0..self.clients.get()).map(connect).collect::<Result<Vec<_>>>()?;
        let redis = self.redis.then(RedisServer::start).transpose()?;
        let mut theirs = Vec::new();
        for server in redis.iter().flat_map(|server| std::iter::repeat_n(server, ours.len())) {
            theirs.push(server.connect()?);
        }

        let all: Vec<_> = (0..self.rows.get() as u64).collect();
        for keys in all.chunks(1000) {
            let (rows, (client, table)) = (self.rows_of(keys, 0.0), &mut ours[0]);
            client.put(table, keys, &rows)?;
            theirs.first_mut().map_or(Ok(()), |redis| redis.mset(keys, &rows))?;
        }

        let (mut our_tallies, mut their_tallies) = (tallies(ours.len()), tallies(theirs.len()));
        for _ in 0..ROUNDS {
            self.round(&mut ours, &mut our_tallies)?;
            self.round(&mut theirs, &mut their_tallies)?;
        }

        let mut out = io::stdout();
        let route = ours[0].0.shards()[0].endpoints().find_map(|endpoint| endpoint.info()?.route);
        let route = route
            .map_or("a lane that has failed".into(), |(transport, device)| format!("{transport}/{device}"));
        let (keys, count, len) = (self.keys, deployment.shards().len(), dimension * size_of::<f32>());
        writeln!(
            out,
            "{keys} keys a get, {len} bytes a row, shards: {count}, clients: {}, on {route}",
            ours.len()
        )?;
        let rate = self.print("ucx_ps get", &our_tallies)?;
        if self.redis {
            let ratio = rate / self.print("redis MGET", &their_tallies)?;
            writeln!(out, "ucx_ps has {ratio:.2} times the rate of Redis")?;
        }
        if self.verify {
            self.verify_updates(&mut ours, &all)?;
            writeln!(out, "verified every value")?;
        }
        print_paths(&mut ours[0].0)?;
        drop(ours);
        for status in shards.into_iter().map(LocalShard::terminate).collect::<Result<Vec<_>>>()? {
            if !status.success() {
                return Err(Error::new(Code::System, format!("a shard did not drain: {status}")));
            }
        }
        Ok(())
    }

    fn deploy(&self, stays_on_loopback: bool) -> Result<(Deployment, Vec<LocalShard>)> {
        if let Some(shards) = &self.shards {
            return Ok((self.credentials.deployment(shards)?, Vec::new()));
        }
        let program = env::current_exe()?;
        LocalShard::deploy(&self.credentials.deployment, self.local_shards.get(), |shard| {
            let mut command = Command::new(&program);
            command.args(["serve", "--shards", "-", "--listen", "127.0.0.1:0", "--memory-limit", "16g"]);
            command.args(["--deployment", &self.credentials.deployment, "--shard", &shard.to_string()]);
            command.envs(self.credentials.secret_file.iter().map(|path| (Secret::VARIABLE, path)));
            command.envs(stays_on_loopback.then_some(("UCX_NET_DEVICES", "lo")));
            command
        })
    }

    /// Whole numbers, which `f32` adds exactly. A key past the table has zeros.
    fn rows_of(&self, keys: &[u64], added: f32) -> Vec<f32> {
        let dimension = self.dimension.get() as u64;
        let value = |key: u64, column| match key < self.rows.get() as u64 {
            true => ((key * dimension + column) % 8_000_009 + 1) as f32 + added,
            false => 0.0,
        };
        keys.iter().flat_map(|&key| (0..dimension).map(move |column| value(key, column))).collect()
    }

    fn check(&self, keys: &[u64], rows: &[f32], added: f32) -> Result<()> {
        let expected = self.rows_of(keys, added);
        let Some(at) = rows.iter().zip(&expected).position(|(got, expected)| got != expected) else {
            return Ok(());
        };
        let (key, column) = (keys[at / self.dimension], at % self.dimension);
        Err(Error::new(
            Code::Malformed,
            format!("key {key} has {} at {column}, not {}", rows[at], expected[at]),
        ))
    }

    fn round(&self, clients: &mut [impl Contender], tallies: &mut [Tally]) -> Result<()> {
        let start = &Barrier::new(clients.len());
        thread::scope(|scope| {
            let threads: Vec<_> = (clients.iter_mut().zip(tallies))
                .map(|(client, tally)| scope.spawn(move || self.measure(client, tally, start)))
                .collect();
            threads.into_iter().try_for_each(|thread| thread.join().expect("a client does not panic"))
        })
    }

    fn measure(&self, client: &mut impl Contender, tally: &mut Tally, start: &Barrier) -> Result<()> {
        let (mut keys, mut rows) =
            (vec![0; self.keys.get()], vec![0.0; self.keys.get() * self.dimension.get()]);
        start.wait();
        // This one is not timed: it wakes the server, and touches the buffers.
        client.get(&keys, &mut rows)?;
        let round = Instant::now();
        loop {
            keys.fill_with(|| {
                tally.random = tally.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                ((u128::from(tally.random) * self.rows.get() as u128) >> 64) as u64
            });
            let call = Instant::now();
            client.get(&keys, &mut rows)?;
            let took = call.elapsed();
            tally.busy += took;
            tally.nanoseconds.saturating_record(took.as_nanos() as u64);
            if self.verify {
                self.check(&keys, &rows, 0.0)?;
            }
            if round.elapsed() >= self.seconds / ROUNDS {
                return Ok(());
            }
        }
    }

    /// Has each client add 1 to every value, and reads the table in order and past its end.
    fn verify_updates(&self, clients: &mut [(Client, Table)], all: &[u64]) -> Result<()> {
        let (batch, dimension) = (self.keys.get(), self.dimension.get());
        let mut rows = vec![-1.0; batch * dimension];
        for (client, table) in &mut *clients {
            all.chunks(batch)
                .try_for_each(|keys| client.update(table, keys, &rows[..keys.len() * dimension]))?;
        }
        for first in (0..all.len() + batch).step_by(batch) {
            let keys: Vec<_> = (first as u64..).take(batch).collect();
            clients[0].get(&keys, &mut rows)?;
            self.check(&keys, &rows, clients.len() as f32)?;
        }
        Ok(())
    }

    /// Prints a contender's line, and returns its keys a second.
    fn print(&self, name: &str, tallies: &[Tally]) -> Result<f64> {
        let calls: f64 = tallies.iter().map(|it| it.nanoseconds.len() as f64 / it.busy.as_secs_f64()).sum();
        let (rate, mut all) = (calls * self.keys.get() as f64, histogram());
        tallies.iter().for_each(|tally| all += &tally.nanoseconds);
        let [p50, p90, p99, p999] =
            [0.5, 0.9, 0.99, 0.999].map(|share| all.value_at_quantile(share) as f64 / 1e3);
        let latency = format!("p50 {p50:.1}  p90 {p90:.1}  p99 {p99:.1}  p99.9 {p999:.1}");
        writeln!(io::stdout(), "{name}  {rate:>10.0} keys/s  latency (us): {latency}")?;
        Ok(rate)
    }
}

fn histogram() -> Histogram<u64> {
    Histogram::new_with_max(60_000_000_000, 3).expect("bounds that a histogram takes")
}

fn tallies(count: usize) -> Vec<Tally> {
    (1..=count as u64)
        .map(|random| Tally { nanoseconds: histogram(), busy: Duration::ZERO, random })
        .collect()
}

/// Prints which way the shards' responses went.
fn print_paths(client: &mut Client) -> Result<()> {
    let stats = client.shards().iter_mut().map(|shard| shard.stats()).collect::<Result<Vec<_>>>()?;
    for name in ["direct_responses", "copied_responses", "mapped_bytes", "device_bytes", "message_bytes"] {
        let total: u64 = stats.iter().filter_map(|stats| stats.counters.get(name)).sum();
        writeln!(io::stdout(), "{name:20} {total}")?;
    }
    Ok(())
}
