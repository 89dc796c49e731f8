//! One epoch of a lane, at the client.
//!
//! Its response slots are its own and are unmapped with it, so a response to an earlier epoch has nowhere to land.

use std::net::SocketAddr;
use std::time::Instant;

use ucp::{Access, ConnectOptions, Endpoint, Envelope, MapOptions, Multi, Region, RemoteKey, Status, Tag};
use zerocopy::IntoBytes;

use super::pace::Pace;
use super::secret::{Nonces, Proof, Purpose};
use super::wire::{CHALLENGE, Challenge, JOIN, Join, Welcome};
use super::{Caller, Path, Secret};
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
    pub incarnation: u64,
    pub requests: RemoteKey,
    pub responses: Region,
}

impl Lane {
    /// Makes one attempt to join, with `join` under a new epoch and with new slots.
    pub fn join(
        caller: &Caller,
        server: SocketAddr,
        mut join: Join,
        secret: Option<&Secret>,
        deadline: Instant,
    ) -> Result<Self> {
        let (worker, epoch) = (caller.worker(), caller.next_epoch());
        let options =
            MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let responses = worker.context().allocate(join.hello.shape.region_len(), options)?;
        (join.hello.epoch, join.hello.key) = (epoch, responses.pack_key()?);
        let join = serde_json::to_vec(&join)?;

        let options = ConnectOptions::new().client_id(secret.map_or(0, Secret::ticket));
        let endpoint = worker.connect_socket_with(server, options).map_err(unreachable)?;
        let handshake = Handshake { caller, endpoint: &endpoint, epoch, deadline };
        let proof = secret.map(|secret| handshake.authenticate(secret, &join)).transpose()?;
        let envelope = Envelope::new(JOIN).header(proof.as_ref().map_or(&[], |proof| proof));
        let welcome = serde_json::from_slice::<Result<Welcome>>(&handshake.ask(envelope, join)?)??;

        let requests = endpoint.unpack_key(&welcome.key).map_err(unreachable)?;
        ensure!(requests.len() == responses.len(), Malformed, "the server granted slots of another size");
        caller.start_heartbeats(endpoint.id(), welcome.heartbeat);
        let (Welcome { server_epoch, incarnation, .. }, path) = (welcome, Path::of(&endpoint, &requests));
        Ok(Self {
            caller: caller.clone(),
            endpoint,
            path,
            epoch,
            server_epoch,
            incarnation,
            requests,
            responses,
        })
    }
}

/// The questions and answers that set a lane up.
struct Handshake<'a> {
    caller: &'a Caller,
    endpoint: &'a Endpoint<Multi>,
    epoch: u64,
    deadline: Instant,
}

impl Handshake<'_> {
    /// Has the server prove that it has the secret, and returns our proof for the bytes of `join`.
    fn authenticate(&self, secret: &Secret, join: &[u8]) -> Result<Proof> {
        let challenge = Challenge { epoch: self.epoch, nonce: ucs::sys::host::secret() };
        let answer = self.ask(Envelope::new(CHALLENGE), challenge.as_bytes().to_vec())?;
        let Some((&server, proof)) = answer.split_first_chunk() else {
            return Err(Error::new(Code::Denied, "the server has no secret, and this client has one"));
        };
        let nonces = Nonces { client: challenge.nonce, server };
        ensure!(secret.accepts(Purpose::Server(&nonces), proof), Denied, "the server has another secret");
        Ok(secret.prove(Purpose::Client(&nonces, join)))
    }

    fn ask(&self, envelope: Envelope<'_>, question: Vec<u8>) -> Result<Vec<u8>> {
        let worker = self.caller.worker();
        let answer = worker.receive(Tag(self.epoch), vec![0u8; LONGEST_ANSWER]);
        self.endpoint.send_active(envelope.eager(), question).detach().map_err(unreachable)?;
        let mut pace = Pace::default();
        while !answer.is_finished() {
            self.endpoint.error().map_or(Ok(()), Err).map_err(unreachable)?;
            ensure!(Instant::now() < self.deadline, TimedOut, "the server does not answer");
            pace.turn(worker, worker.progress() > 0);
        }
        Ok(answer.wait().map_err(|failed| unreachable(failed.error))?.bytes().to_vec())
    }
}

fn unreachable(error: ucp::Error) -> Error {
    if error.status() == Status::Rejected {
        let message =
            format!("the secret is missing or wrong; name the server's secret file in {}", Secret::VARIABLE);
        return Error::new(Code::Denied, message);
    }
    Error::new(Code::Unreachable, error.to_string())
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.caller.stop_heartbeats(self.endpoint.id());
    }
}
