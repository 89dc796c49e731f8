//! Shards as child processes, for benchmarks, examples and tests. None outlives its handle or its parent.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Code, Deployment, Error, Result};

/// A process that behaves as `ucx_ps serve --shards -` does: it prints a line that ends with its address, reads the
/// shard map as a line, and serves until its input ends. Dropping the handle kills it.
#[derive(Debug)]
pub struct LocalShard {
    child: Child,
    address: SocketAddr,
}

impl LocalShard {
    /// Starts `count` shards of the deployment `id`, each with the command for its index.
    ///
    /// # Errors
    /// If one does not start.
    pub fn deploy(
        id: &str,
        count: usize,
        command: impl Fn(usize) -> Command,
    ) -> Result<(Deployment, Vec<Self>)> {
        let mut shards = (0..count).map(|index| Self::spawn(command(index))).collect::<Result<Vec<_>>>()?;
        let deployment = Deployment::new(id, shards.iter().map(|shard| shard.address).collect())?;
        shards.iter_mut().try_for_each(|shard| shard.assign(&deployment))?;
        Ok((deployment, shards))
    }

    /// Starts one shard, which then waits to be [assigned](Self::assign).
    ///
    /// # Errors
    /// If it does not start.
    pub fn spawn(mut command: Command) -> Result<Self> {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let line = child.stdout.as_mut().and_then(|output| BufReader::new(output).lines().next()?.ok());
        if let Some(address) = line.and_then(|line| line.rsplit(' ').next()?.parse().ok()) {
            return Ok(Self { child, address });
        }
        child.kill()?;
        Err(Error::new(Code::System, format!("a shard did not start ({})", child.wait()?)))
    }

    /// Gives it the shard map.
    ///
    /// # Errors
    /// If it has ended.
    pub fn assign(&mut self, deployment: &Deployment) -> Result<()> {
        let map: Vec<_> = deployment.shards().iter().map(ToString::to_string).collect();
        Ok(self.child.stdin.iter_mut().try_for_each(|input| writeln!(input, "{}", map.join(",")))?)
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends it `SIGTERM`, and waits for it.
    ///
    /// # Errors
    /// If it cannot be signalled.
    pub fn terminate(mut self) -> Result<ExitStatus> {
        // `wait` would close its input, which is another reason for it to stop.
        let _input = self.child.stdin.take();
        kill_process(Pid::from_child(&self.child), Signal::TERM).map_err(std::io::Error::from)?;
        Ok(self.child.wait()?)
    }
}

impl Drop for LocalShard {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
