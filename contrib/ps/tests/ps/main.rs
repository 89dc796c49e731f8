//! The parameter server and its RPC layer, as their users see them.

mod catalog;
mod command;
mod failures;
mod hosts;
#[path = "../../examples/train/model.rs"]
mod model;
mod repairs;
mod retries;
mod rig;
mod rpc;
mod save_files;
mod saves;
mod secrets;
mod starts;
mod tables;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{self, Command, Output};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rucx_ps::rpc::{ConnectionOptions, Secret};
use rucx_ps::{Client, Deployment, LocalShard, Optimizer, Table, TableSpec};
use ucp::{Config, Context, Features};

const ANY_PORT: &str = "127.0.0.1:0";

fn context(transport: &str) -> Context {
    let config = Config::default().with("TLS", transport).unwrap().with("NET_DEVICES", "lo").unwrap();
    Context::builder().config(config).features(Features::WAKEUP).build().unwrap()
}

fn ucx_ps(transport: &str, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ucx_ps"));
    command.args(arguments.split_whitespace()).env("UCX_TLS", transport).env_remove(Secret::VARIABLE);
    command.env("UCX_NET_DEVICES", if transport == "rc" { "rxe0:1" } else { "lo" });
    command
}

/// What a command that has to succeed prints.
#[track_caller]
fn output_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// What a command that has to fail says.
#[track_caller]
fn complaint_of(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert_eq!(status.code(), Some(1));
    String::from_utf8([stdout, stderr].concat()).unwrap()
}

/// A file that is removed with its handle.
struct Scratch(PathBuf);

impl Scratch {
    fn new(contents: impl AsRef<[u8]>) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("rucx-ps-{}-{}", process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let path = std::env::temp_dir().join(name);
        fs::write(&path, contents).unwrap();
        fs::set_permissions(&path, PermissionsExt::from_mode(0o600)).unwrap();
        Self(path)
    }

    /// Sends what `command` logs here.
    fn catch(&self, mut command: Command) -> Command {
        command.stderr(File::options().append(true).open(&self.0).unwrap());
        command
    }

    fn text(&self) -> String {
        fs::read_to_string(&self.0).unwrap()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = fs::remove_file(&self.0);
    }
}

fn spec(dimension: usize) -> TableSpec {
    TableSpec::new("counts", dimension, Optimizer::Sgd { rate: 1.0 })
}

/// From a fresh row, a gradient of 3 adds 9 to the sum and takes 0.375 from the weight.
fn adagrad(name: &str, dimension: usize) -> TableSpec {
    TableSpec::new(name, dimension, Optimizer::Adagrad { rate: 0.5, epsilon: 1.0 })
}

/// Shards, each a process.
struct Cluster {
    transport: String,
    options: String,
    /// What all of them have logged.
    log: Scratch,
    context: Context,
    deployment: Deployment,
    shards: Vec<LocalShard>,
}

impl Cluster {
    /// Two shards.
    fn start(transport: &str, options: &str) -> Self {
        Self::of(2, transport, options)
    }

    fn of(count: usize, transport: &str, options: &str) -> Self {
        let log = Scratch::new("");
        let serve = |shard| {
            log.catch(ucx_ps(
                transport,
                &format!("serve --shards - --listen {ANY_PORT} --shard {shard} {options}"),
            ))
        };
        let (deployment, shards) = LocalShard::deploy("default", count, serve).unwrap();
        Self {
            context: context(transport),
            transport: transport.into(),
            options: options.into(),
            log,
            deployment,
            shards,
        }
    }

    /// Kills a shard, and starts it again as it was.
    fn restart(&mut self, shard: usize) {
        self.shards.remove(shard);
        let serve = format!("serve --shards {} --shard {shard} {}", map_of(&self.deployment), self.options);
        self.shards
            .insert(shard, LocalShard::spawn(self.log.catch(ucx_ps(&self.transport, &serve))).unwrap());
    }

    fn connect(&self) -> Client {
        let mut options = ConnectionOptions::default();
        options.reconnect = Duration::from_millis(300);
        Client::connect(&self.context, &self.deployment, options).unwrap()
    }

    /// `ucx_ps` with a subcommand that works on this cluster.
    fn command(&self, arguments: &str) -> Command {
        ucx_ps(&self.transport, &format!("{arguments} --shards {}", map_of(&self.deployment)))
    }

    /// A client, and a table in which a gradient of -1 adds 1.
    fn client(&self, dimension: usize) -> (Client, Table) {
        let mut client = self.connect();
        let table = client.create_table(&spec(dimension)).unwrap();
        (client, table)
    }

    /// A key of each shard.
    fn pair(&self) -> [u64; 2] {
        [0, 1].map(|shard| self.keys_of(shard, 1)[0])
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

/// The bits of each row of a table, followed by those of its optimizer's state.
fn dump(client: &mut Client, name: &str) -> BTreeMap<u64, Vec<u32>> {
    let (table, mut all) = (client.open_table(name).unwrap(), BTreeMap::new());
    let (dimension, state_len) = (table.spec().dimension, table.spec().state_len());
    for page in client.scan(&table).unwrap().map(Result::unwrap) {
        for (position, &key) in page.keys.iter().enumerate() {
            let row = &page.rows[position * dimension..][..dimension];
            let state = &page.state[position * state_len..][..state_len];
            assert!(all.insert(key, bits(&[row, state].concat())).is_none(), "{key} came twice");
        }
    }
    all
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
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
