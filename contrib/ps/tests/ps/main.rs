//! The parameter server and its RPC layer, as their users see them.

mod command;
mod failures;
#[path = "../../examples/train/model.rs"]
mod model;
mod rpc;
mod tables;

use std::net::SocketAddr;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rucx_ps::rpc::ConnectionOptions;
use rucx_ps::{Client, Deployment, LocalShard, Optimizer, Table, TableSpec};
use ucp::{Config, Context, Features};

const ANY_PORT: &str = "127.0.0.1:0";

fn context(transport: &str) -> Context {
    let config = Config::default().with("TLS", transport).unwrap().with("NET_DEVICES", "lo").unwrap();
    Context::builder().config(config).features(Features::WAKEUP).build().unwrap()
}

fn ucx_ps(transport: &str, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucx_ps"));
    command.args(arguments.split_whitespace()).env("UCX_TLS", transport);
    command.env("UCX_NET_DEVICES", if transport == "rc" { "rxe0:1" } else { "lo" });
    command
}

/// Two shards, each a process.
struct Cluster {
    context: Context,
    deployment: Deployment,
    shards: Vec<LocalShard>,
}

impl Cluster {
    fn start(transport: &str, options: &str) -> Self {
        let serve = |shard| {
            ucx_ps(transport, &format!("serve --shards - --listen {ANY_PORT} --shard {shard} {options}"))
        };
        let (deployment, shards) = LocalShard::deploy("default", 2, serve).unwrap();
        Self { context: context(transport), deployment, shards }
    }

    /// A client, and a table in which a gradient of -1 adds 1.
    fn client(&self, dimension: usize) -> (Client, Table) {
        let mut options = ConnectionOptions::default();
        options.reconnect = Duration::from_millis(300);
        let mut client = Client::connect(&self.context, &self.deployment, options).unwrap();
        let table =
            client.create_table(&TableSpec::new("counts", dimension, Optimizer::Sgd { rate: 1.0 })).unwrap();
        (client, table)
    }

    fn keys_of(&self, shard: usize, count: usize) -> Vec<u64> {
        (0..).filter(|&key| self.deployment.shard_of(key) == shard).take(count).collect()
    }
}

fn map_of(deployment: &Deployment) -> String {
    deployment.shards().iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(",")
}

fn get(client: &mut Client, table: &Table, keys: &[u64]) -> Vec<f32> {
    let mut rows = vec![f32::NAN; keys.len() * table.spec().dimension];
    client.get(table, keys, &mut rows).unwrap();
    rows
}

/// A counter's sum over the shards.
fn counter(client: &mut Client, name: &str) -> u64 {
    client.shards().iter_mut().map(|shard| shard.stats().unwrap().counters[name]).sum()
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(30), "it never came true");
        thread::sleep(Duration::from_millis(5));
    }
}
