//! Trains an embedding model through two shards, and again in this process alone. The losses are the same.
//!
//! `cargo run -p rucx-ps --example train`

mod model;

use std::error::Error;
use std::process::Command;
use std::{env, io};

use rucx_ps::rpc::{ConnectionOptions, Server, ServerOptions};
use rucx_ps::{Client, Deployment, LocalShard, Store};
use ucp::{Config, Context};

const DEPLOYMENT: &str = "example";

fn main() -> Result<(), Box<dyn Error>> {
    let context = Context::builder().config(Config::from_env()?.with("NET_DEVICES", "lo")?).build()?;
    if let Some(shard) = env::args().nth(1) {
        return serve(&context, shard.parse()?);
    }
    let program = env::current_exe()?;
    let (deployment, _shards) = LocalShard::deploy(DEPLOYMENT, 2, |shard| {
        let mut command = Command::new(&program);
        command.arg(shard.to_string());
        command
    })?;

    let client = Client::connect(&context, &deployment, ConnectionOptions::default())?;
    let sharded = model::train(&mut model::Sharded::new(client)?)?;
    let alone = model::train(&mut model::InProcess::default())?;
    println!("pass  two shards  one process");
    for (pass, (sharded, alone)) in sharded.iter().zip(&alone).enumerate() {
        println!("{pass:4}  {sharded:10.8}  {alone:11.8}");
    }
    if sharded == alone { Ok(()) } else { Err("the losses differ".into()) }
}

/// A shard in a few lines. `ucx_ps serve` is this with options.
fn serve(context: &Context, shard: usize) -> Result<(), Box<dyn Error>> {
    let bound = Server::bind(context, "127.0.0.1:0".parse()?)?;
    println!("listening at {}", bound.address());
    let map = io::stdin().lines().next().ok_or("no shard map")??;
    let deployment = Deployment::new(DEPLOYMENT, map.split(',').map(str::parse).collect::<Result<_, _>>()?)?;
    let store = Store::new(context, &deployment, shard, 64 << 20)?;
    let _server = bound.serve(deployment.identity(), store, ServerOptions::default())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}
