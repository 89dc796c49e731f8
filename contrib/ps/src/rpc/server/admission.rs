//! Who may join a server. A refusal tells the client what kind of thing is wrong, and nothing that the server knows.

use std::net::SocketAddr;

use ucp::ConnectionRequest;
use zerocopy::FromBytes;

use super::Shared;
use crate::error::ensure;
use crate::rpc::Secret;
use crate::rpc::secret::{Nonces, Purpose};
use crate::rpc::wire::{Challenge, Join};
use crate::{Code, Error, Result};

/// Whether `request` may be accepted. Dropping one that may not rejects it.
pub(super) fn has_ticket(shared: &Shared, request: &ConnectionRequest) -> bool {
    let is_good = shared.options.secret.is_none_or(|secret| secret.accepts_ticket(request.client_id()));
    if !is_good {
        note_refusal(shared, request.client_address(), &denial());
    }
    is_good
}

/// The epoch that tags the answer to a challenge, that answer, and the nonces that the join has to prove itself on.
pub(super) fn answer_challenge(shared: &Shared, bytes: &[u8]) -> Option<(u64, Vec<u8>, Nonces)> {
    let Challenge { epoch, nonce } = Challenge::read_from_bytes(bytes).ok()?;
    let nonces = Nonces { client: nonce, server: ucs::sys::host::secret() };
    let answer = |secret: Secret| [nonces.server, secret.prove(Purpose::Server(&nonces))].concat();
    Some((epoch, shared.options.secret.map_or_else(Vec::new, answer), nonces))
}

/// Checks the proof that came with the `bytes` of a join, and only then parses them.
pub(super) fn read_join(shared: &Shared, nonces: Option<Nonces>, proof: &[u8], bytes: &[u8]) -> Result<Join> {
    if let Some(secret) = &shared.options.secret
        && !nonces.is_some_and(|nonces| secret.accepts(Purpose::Client(&nonces, bytes), proof))
    {
        return Err(denial());
    }
    Ok(serde_json::from_slice(bytes).inspect_err(|_| shared.counters.malformed.add(1))?)
}

/// Checks that `join` is meant for this server.
pub(super) fn check(shared: &Shared, Join { hello, claim }: &Join) -> Result<()> {
    let (ours, theirs) = (&shared.identity, &hello.identity);
    ensure!(
        ours.deployment == theirs.deployment,
        Deployment,
        "deployment id mismatch: the server is not in {:?}",
        theirs.deployment
    );
    ensure!(
        ours.digest == theirs.digest,
        ShardMap,
        "shard map mismatch: list the same addresses in the same order as the server does"
    );
    if let Some(claim) = claim {
        let verdict = shared.guard(|service| service.check_claim(claim));
        verdict.unwrap_or_else(|| Err(Error::new(Code::Panicked, "the service panicked")))?;
    }
    let expected = hello.server_epoch.unwrap_or(shared.options.epoch);
    ensure!(
        expected == shared.options.epoch,
        Epoch,
        "epoch mismatch: the server is no longer in epoch {expected}; it has restarted and lost what it held"
    );
    hello.shape.validate()?;
    ensure!(hello.lane < hello.shape.lanes, Malformed, "there is no lane {}", hello.lane);
    Ok(())
}

pub(super) fn note_refusal(shared: &Shared, client: SocketAddr, error: &Error) {
    shared.counters.refused_joins.add(1);
    let throttle = if error.code() == Code::Denied { &shared.denials } else { &shared.refusals };
    throttle.warn(format_args!("refused a join from {client}: {}", ucs::log::escape(error.to_string())));
}

fn denial() -> Error {
    Error::new(Code::Denied, "the secret is missing or wrong")
}
