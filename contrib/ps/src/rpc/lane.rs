//! One epoch of a lane, at the client.
//!
//! Its response slots are its own and are unmapped with it, so a response to an earlier epoch has nowhere to land.

use std::net::SocketAddr;
use std::time::Instant;

use ucp::{Access, Endpoint, Envelope, MapOptions, Multi, Region, RemoteKey, Tag};

use super::pace::Pace;
use super::wire::{Hello, JOIN, Welcome};
use super::{Caller, Path};
use crate::error::ensure;
use crate::{Code, Error, Result};

/// Room for a welcome with the longest key.
const LONGEST_ANSWER: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Lane {
    caller: Caller,
    pub endpoint: Endpoint<Multi>,
    pub path: Path,
    pub epoch: u64,
    pub server_epoch: u64,
    pub requests: RemoteKey,
    pub responses: Region,
}

impl Lane {
    /// Makes one attempt to join, with `hello` under a new epoch and with new slots.
    pub fn join(caller: &Caller, server: SocketAddr, hello: &Hello, deadline: Instant) -> Result<Self> {
        let unreachable = |error: ucp::Error| Error::new(Code::Unreachable, error.to_string());
        let (worker, epoch) = (caller.worker(), caller.next_epoch());
        let options =
            MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let responses = worker.context().allocate(hello.shape.region_len(), options)?;
        let hello = serde_json::to_vec(&Hello { epoch, key: responses.pack_key()?, ..hello.clone() })?;

        let endpoint = worker.connect_socket(server).map_err(unreachable)?;
        let answer = worker.receive(Tag(epoch), vec![0u8; LONGEST_ANSWER]);
        endpoint.send_active(Envelope::new(JOIN).eager(), hello).detach().map_err(unreachable)?;
        let mut pace = Pace::default();
        while !answer.is_finished() {
            endpoint.error().map_or(Ok(()), Err).map_err(unreachable)?;
            ensure!(Instant::now() < deadline, TimedOut, "the server does not answer");
            pace.turn(worker, worker.progress() > 0);
        }
        let answer = answer.wait().map_err(|failed| unreachable(failed.error))?;
        let welcome = serde_json::from_slice::<Result<Welcome>>(answer.bytes())??;

        let requests = endpoint.unpack_key(&welcome.key).map_err(unreachable)?;
        ensure!(requests.len() == responses.len(), Malformed, "the server granted slots of another size");
        caller.start_heartbeats(endpoint.id(), welcome.heartbeat);
        let (server_epoch, path) = (welcome.server_epoch, Path::of(&endpoint, &requests));
        Ok(Self { caller: caller.clone(), endpoint, path, epoch, server_epoch, requests, responses })
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.caller.stop_heartbeats(self.endpoint.id());
    }
}
