//! Committing what was staged. A commit succeeds only if every shard has applied all that it was given.
//!
//! Staged gradients belong to a session, so the client notes which session of each shard holds some.

use super::{Client, at};
use crate::error::ensure;
use crate::rpc::{CallId, Outcome};
use crate::{Op, Result};

/// What has become of the gradients that were staged at one shard.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Staged {
    #[default]
    Nothing,
    /// They wait in this session, if it lasts.
    Held(u64),
    /// This request to commit them got no answer.
    InDoubt(CallId),
    Lost,
}

impl Staged {
    /// Notes that `session` has taken more. That does not make up for any that were lost.
    pub fn add(&mut self, session: u64) {
        if *self == Self::Nothing {
            *self = Self::Held(session);
        }
    }

    /// Learns what became of an unanswered request, whose session has ended.
    pub fn settle(&mut self, id: CallId, outcome: Outcome) {
        match outcome {
            Outcome::Applied if *self == Self::InDoubt(id) => *self = Self::Nothing,
            Outcome::NotApplied if *self == Self::InDoubt(id) => *self = Self::Lost,
            _ => {}
        }
    }
}

/// Staged gradients.
impl Client {
    /// Applies all that this client has staged, in order.
    ///
    /// Every shard first confirms that it has its gradients, so a commit that fails has as a rule changed nothing.
    /// If a shard fails just after that, the others apply theirs, and [`uncommitted`](Self::uncommitted) leaves them
    /// out. A commit can be repeated, after any [`rejoin`](Self::rejoin), and applies nothing twice.
    ///
    /// # Errors
    /// `Incomplete`, until a [`discard`](Self::discard), if a shard has lost its gradients; and if a staging failed
    /// part of the way, until that is repeated.
    pub fn commit(&mut self) -> Result<()> {
        ensure!(
            !self.retries.has_partial_staging(),
            Incomplete,
            "a call staged only some of its gradients: repeat it, or discard them all"
        );
        let holders = self.uncommitted();
        holders.iter().try_for_each(|&shard| self.check_held(shard).map_err(at(shard)))?;
        if holders.len() > 1 {
            self.broadcast(Op::Prepare, &holders).into_iter().collect::<Result<()>>()?;
        }
        let mut outcome = Ok(());
        for (&shard, result) in holders.iter().zip(self.broadcast(Op::Commit, &holders)) {
            self.staged[shard] = match result {
                Ok(()) => Staged::Nothing,
                Err(_) => self.shards[shard].unanswered().map_or(Staged::Lost, Staged::InDoubt),
            };
            outcome = outcome.and(result);
        }
        self.is_half_committed = outcome.is_err();
        outcome.map_err(|error| {
            error.context(format_args!(
                "shards {:?} of {holders:?} have not confirmed the commit",
                self.uncommitted()
            ))
        })
    }

    /// The shards that were given gradients since the last commit or discard, and are not known to have applied them.
    pub fn uncommitted(&self) -> Vec<usize> {
        (0..self.shards.len()).filter(|&shard| self.staged[shard] != Staged::Nothing).collect()
    }

    /// Drops all that this client has staged.
    ///
    /// # Errors
    /// If a shard cannot be told. What it has is never committed, all the same.
    pub fn discard(&mut self) -> Result<()> {
        self.staged.fill(Staged::Nothing);
        self.retries.forget(Op::Stage);
        self.is_half_committed = false;
        self.broadcast(Op::Discard, &Vec::from_iter(0..self.shards.len())).into_iter().collect()
    }

    fn check_held(&self, shard: usize) -> Result<()> {
        let (connection, staged) = (&self.shards[shard], self.staged[shard]);
        connection.check()?;
        ensure!(
            !matches!(staged, Staged::InDoubt(_)),
            Expired,
            "it no longer knows whether it applied the commit; discard to go on"
        );
        ensure!(
            staged == Staged::Held(connection.session()),
            Incomplete,
            "it has lost the staged gradients; discard, and stage again those of shards {:?}",
            self.uncommitted()
        );
        Ok(())
    }

    /// Has each of `shards` run `op` at once, and returns their results.
    fn broadcast(&mut self, op: Op, shards: &[usize]) -> Vec<Result<()>> {
        let calls: Vec<_> =
            shards.iter().map(|&shard| self.shards[shard].start(op as u32, 0, |_| ())).collect();
        let results = shards.iter().zip(calls).map(|(&shard, call)| {
            call.and_then(|call| self.shards[shard].finish(call).map(drop)).map_err(at(shard))
        });
        results.collect()
    }
}
