//! Updates and stagings that failed part of the way, so that repeating one sends only what is missing.
//!
//! A call repeats a failed one if it has the same operation, table, keys and gradients. If the user meant it as a new
//! one, the effect is still one that the error allowed: the first applied nowhere, and the second once.

use std::collections::VecDeque;

use hashbrown::HashSet;
use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use super::exchange::{Request, Route};
use crate::Op;
use crate::rpc::{CallId, Connection, Outcome};

/// How many failed calls are remembered, and how many keys of theirs. The latest always is.
const MOST_CALLS: usize = 1024;
const MOST_KEYS: usize = 1 << 20;

/// Where a shard keeps what a call sent it. A restart or a reset changes it, and a new session does for a staging.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Target {
    incarnation: u64,
    table_id: u64,
    session: Option<u64>,
}

impl Target {
    fn of(request: &Request<'_>, shard: usize, connection: &Connection) -> Self {
        let (incarnation, table_id) = request.table.ids[shard];
        Self { incarnation, table_id, session: (request.op == Op::Stage).then(|| connection.session()) }
    }
}

/// What one shard has of a failed call, by positions in its keys.
#[derive(Debug)]
struct Share {
    target: Target,
    applied: Vec<usize>,
    /// A request that got no answer.
    doubt: Option<(CallId, Vec<usize>)>,
}

/// A call that has yet to succeed.
#[derive(Debug)]
pub(super) struct Failed {
    op: Op,
    table: String,
    keys: Vec<u64>,
    /// The first gradient, which tells most other calls from this one before they are hashed.
    sample: Vec<u8>,
    digest: [u8; 32],
    shares: Vec<Share>,
}

impl Failed {
    fn is_empty(&self) -> bool {
        self.shares.iter().all(|share| share.applied.is_empty() && share.doubt.is_none())
    }

    /// Takes what is applied already out of `routes`. A shard that may have applied more than that gets nothing,
    /// and the first such is returned.
    pub fn narrow(
        &mut self,
        request: &Request<'_>,
        shards: &[Connection],
        routes: &mut [Route],
    ) -> Option<usize> {
        let mut in_doubt = None;
        for (shard, (share, route)) in self.shares.iter_mut().zip(routes).enumerate() {
            let target = Target::of(request, shard, &shards[shard]);
            if share.target != target {
                *share = Share { target, applied: Vec::new(), doubt: None };
            } else if share.doubt.is_some() {
                route.positions.clear();
                in_doubt.get_or_insert(shard);
            }
            share.applied.sort_unstable();
            route.positions.retain(|position| share.applied.binary_search(position).is_err());
        }
        in_doubt
    }
}

#[derive(Debug, Default)]
pub(super) struct Retries {
    /// Oldest first.
    calls: VecDeque<Failed>,
    /// At least the keys of the updates among them, so that a put of other keys need not search.
    updated: HashSet<(Target, u64)>,
    /// Whether a staging was among the calls that were forgotten for want of room.
    has_dropped_staging: bool,
    has_warned: bool,
}

impl Retries {
    /// Takes out the failed call that `request` repeats, if any.
    #[inline]
    pub fn take(&mut self, request: &Request<'_>) -> Option<Failed> {
        let mut hashed = None;
        let at = self.calls.iter().position(|call| {
            (call.op, &call.keys[..], &call.table) == (request.op, request.keys, &request.table.spec.name)
                && call.sample == (request.row)(0).as_bytes()
                && call.digest == *hashed.get_or_insert_with(|| digest(request))
        })?;
        self.calls.remove(at)
    }

    /// Remembers how far `request` has got, in this attempt and the `earlier` ones.
    #[cold]
    pub fn keep(
        &mut self,
        earlier: Option<Failed>,
        request: &Request<'_>,
        shards: &[Connection],
        routes: &[Route],
    ) {
        let share =
            |(shard, it)| Share { target: Target::of(request, shard, it), applied: Vec::new(), doubt: None };
        let mut call = earlier.unwrap_or_else(|| Failed {
            op: request.op,
            table: request.table.spec.name.clone(),
            keys: request.keys.to_vec(),
            sample: (request.row)(0).as_bytes().to_vec(),
            digest: digest(request),
            shares: shards.iter().enumerate().map(share).collect(),
        });
        for (share, route) in call.shares.iter_mut().zip(routes) {
            let (applied, rest) = route.positions.split_at(route.done);
            share.applied.extend(applied);
            if let Some((id, len)) = route.unanswered {
                share.doubt = Some((id, rest[..len].to_vec()));
            }
        }
        if call.is_empty() {
            return;
        }
        let mut keys = call.keys.len() + self.calls.iter().map(|call| call.keys.len()).sum::<usize>();
        while (self.calls.len() >= MOST_CALLS || keys > MOST_KEYS)
            && let Some(oldest) = self.calls.pop_front()
        {
            keys -= oldest.keys.len();
            self.has_dropped_staging |= oldest.op == Op::Stage;
            if !std::mem::replace(&mut self.has_warned, true) {
                ucs::warn!(
                    "too many failed updates to remember: repeating the oldest ones would apply them twice"
                );
            }
        }
        if self.calls.is_empty() || self.updated.len() > 2 * MOST_KEYS {
            self.updated = self.calls.iter().flat_map(updated_keys).collect();
        }
        self.updated.extend(updated_keys(&call));
        self.calls.push_back(call);
    }

    /// Learns what became of an unanswered request.
    pub fn settle(&mut self, shard: usize, id: CallId, outcome: Outcome) {
        for share in self.calls.iter_mut().map(|call| &mut call.shares[shard]) {
            let doubt = share.doubt.take_if(|(doubtful, _)| *doubtful == id && outcome != Outcome::Unknown);
            share
                .applied
                .extend(doubt.filter(|_| outcome == Outcome::Applied).into_iter().flat_map(|it| it.1));
        }
    }

    /// Notes the rows that a `put` has overwritten. They no longer have any failed update's gradient.
    pub fn overwrite(&mut self, put: &Request<'_>, shards: &[Connection], routes: &[Route]) {
        if self.calls.is_empty() {
            return;
        }
        for (shard, route) in routes.iter().enumerate() {
            let target = Target::of(put, shard, &shards[shard]);
            let written = route.positions[..route.done].iter().map(|&position| put.keys[position]);
            let hits: HashSet<_> = written.filter(|&key| self.updated.remove(&(target, key))).collect();
            for call in
                self.calls.iter_mut().filter(|call| !hits.is_empty() && call.shares[shard].target == target)
            {
                call.shares[shard].applied.retain(|&position| !hits.contains(&call.keys[position]));
            }
        }
    }

    /// Whether a staging has failed part of the way, and has not been repeated with success.
    pub fn has_partial_staging(&self) -> bool {
        self.has_dropped_staging || self.calls.iter().any(|call| call.op == Op::Stage)
    }

    pub fn forget(&mut self, op: Op) {
        self.calls.retain(|call| call.op != op);
        self.has_dropped_staging &= op != Op::Stage;
    }
}

fn updated_keys(call: &Failed) -> impl Iterator<Item = (Target, u64)> {
    call.shares.iter().filter(|_| call.op == Op::Update).flat_map(|share| {
        let doubtful = share.doubt.iter().flat_map(|(_, positions)| positions);
        share.applied.iter().chain(doubtful).map(|&position| (share.target, call.keys[position]))
    })
}

fn digest(request: &Request<'_>) -> [u8; 32] {
    let rows = (0..request.keys.len()).map(|position| (request.row)(position).as_bytes());
    rows.fold(Sha256::new(), Digest::chain_update).finalize().into()
}
