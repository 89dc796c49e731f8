//! A shard: the service that holds tables. A request that fails changes no value.

mod catalog;
mod table;

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use ucp::Context;
use zerocopy::FromBytes;
use zerocopy::native_endian::{F32, U64};

use self::catalog::Catalog;
pub(crate) use self::catalog::{Change, Listed, Listing, Lookup, Part};
pub(crate) use self::table::TABLE_COST;
use self::table::{Budget, Table};
pub use self::table::{Optimizer, TableSpec};
use crate::error::ensure;
use crate::rpc::{Reply, Request, Service};
use crate::{Code, Deployment, Error, Result};

/// A shard's operations.
///
/// A batch is the table's id, the number of keys, and the keys, all as `u64`; then, except for a get, a row of `f32`
/// for each key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// Makes the shard's part of a table, unless it has one. This and the other operations on whole tables use JSON.
    Create = 1,
    /// Describes the shard's part of a table, if it has one.
    Open,
    /// From a batch to its rows.
    Get,
    /// Overwrites a batch's rows.
    Put,
    /// Applies a batch of gradients.
    Update,
    /// Keeps a batch of gradients for this session.
    Stage,
    /// Applies the session's staged gradients, in order.
    Commit,
    /// Drops them.
    Discard,
    /// Fails if a commit would, and changes nothing.
    Prepare,
    /// Puts an empty part in the place of a table's, for the caller alone to fill.
    Replace,
    /// Makes a part one that every client may use.
    Publish,
    /// Describes some of the shard's parts, in the order of their names.
    List,
    /// From a table's id, the number of a row and a count, all as `u64`, to that many keys, then their rows, and
    /// then their optimizer's state.
    Scan,
    /// As a put, with each row followed by its optimizer's state.
    Load,
    /// Removes the shard's part of a table.
    Drop,
}

impl Op {
    const ALL: [Self; 15] = [
        Self::Create,
        Self::Open,
        Self::Get,
        Self::Put,
        Self::Update,
        Self::Stage,
        Self::Commit,
        Self::Discard,
        Self::Prepare,
        Self::Replace,
        Self::Publish,
        Self::List,
        Self::Scan,
        Self::Load,
        Self::Drop,
    ];

    /// How many `f32`s a batch has for each key.
    pub(crate) fn width(self, spec: &TableSpec) -> usize {
        match self {
            Self::Get => 0,
            Self::Load => spec.dimension + spec.state_len(),
            _ => spec.dimension,
        }
    }
}

/// Gradients whose rows exist already, so that applying them cannot fail while their table lasts.
#[derive(Debug)]
struct Staged {
    table_id: u64,
    rows: Vec<usize>,
    gradients: Vec<F32>,
    cost: usize,
}

/// A batch that has been checked.
struct Batch<'a> {
    table_id: u64,
    table: Arc<Table>,
    keys: &'a [U64],
    values: &'a [F32],
}

/// The tables of one shard. They live in memory, and go with it.
#[derive(Debug)]
pub struct Store {
    deployment: Deployment,
    shard: usize,
    budget: Arc<Budget>,
    catalog: Catalog,
    /// By session.
    staged: Mutex<HashMap<u64, Vec<Staged>>>,
}

impl Store {
    /// Shard number `shard`, whose tables and staged gradients may take `memory_limit` bytes. `context` has to be
    /// its server's.
    ///
    /// # Errors
    /// `Invalid` if the deployment has no such shard.
    pub fn new(
        context: &Context,
        deployment: &Deployment,
        shard: usize,
        memory_limit: usize,
    ) -> Result<Self> {
        let count = deployment.shards().len();
        ensure!(shard < count, Invalid, "there is no shard {shard} in a map of {count}; they count from 0");
        let budget = Arc::new(Budget::new(memory_limit));
        Ok(Self {
            deployment: deployment.clone(),
            shard,
            catalog: Catalog::new(context, &budget),
            budget,
            staged: Mutex::default(),
        })
    }

    /// Checks a batch, and takes it apart.
    fn batch<'a>(&self, op: Op, payload: &'a [u8]) -> Result<Batch<'a>> {
        let malformed = || Error::new(Code::Malformed, "malformed batch: its length does not fit its keys");
        let ([id, count], rest) = <[u64; 2]>::read_from_prefix(payload).map_err(|_| malformed())?;
        let table = self.catalog.table(id)?;
        let (keys, rest) =
            <[U64]>::ref_from_prefix_with_elems(rest, count as usize).map_err(|_| malformed())?;
        let value_count = keys.len() * op.width(&table.spec);
        let values = <[F32]>::ref_from_bytes_with_elems(rest, value_count).map_err(|_| malformed())?;
        for key in keys {
            let (owner, shard) = (self.deployment.shard_of(key.get()), self.shard);
            ensure!(
                owner == shard,
                WrongShard,
                "wrong shard: key {key} belongs to shard {owner}, not {shard}"
            );
        }
        Ok(Batch { table_id: id, table, keys, values })
    }

    fn write(&self, op: Op, request: Request<'_>) -> Result<()> {
        let Batch { table_id, table, keys, values } = self.batch(op, request.payload)?;
        let resolve = || table.resolve(keys);
        match op {
            Op::Put | Op::Load => table.put(&resolve()?, values, op.width(&table.spec)),
            Op::Update => table.update(&resolve()?, values),
            _ => {
                let cost = request.payload.len() + size_of::<Staged>();
                let rows = self.budget.spend(cost, resolve)?;
                let staged = Staged { table_id, rows, gradients: values.to_vec(), cost };
                self.staged.lock().entry(request.session).or_default().push(staged);
            }
        }
        Ok(())
    }

    /// The table of each of a session's staged batches.
    fn tables_of(&self, staged: &[Staged]) -> Result<Vec<Arc<Table>>> {
        ensure!(!staged.is_empty(), Incomplete, "the shard has none of the staged gradients");
        let reset = |_| {
            Error::new(
                Code::Incomplete,
                "a table has been reset, restored or dropped since its gradients were staged",
            )
        };
        staged.iter().map(|batch| self.catalog.table(batch.table_id).map_err(reset)).collect()
    }

    fn unstage(&self, session: u64) -> Vec<Staged> {
        let staged = self.staged.lock().remove(&session).unwrap_or_default();
        self.budget.refund(staged.iter().map(|it| it.cost).sum());
        staged
    }
}

impl Service for Store {
    fn handle(&self, request: Request<'_>) -> Result<Reply> {
        let Some(op) = Op::ALL.into_iter().find(|&op| op as u32 == request.op) else {
            return Err(Error::new(Code::Malformed, format!("a shard has no operation {}", request.op)));
        };
        match op {
            Op::Create => {
                return Reply::json(&self.catalog.create(serde_json::from_slice(request.payload)?)?);
            }
            Op::Open => return Reply::json(&self.catalog.look_up(&serde_json::from_slice(request.payload)?)),
            Op::Replace => {
                return Reply::json(&self.catalog.replace(serde_json::from_slice(request.payload)?)?);
            }
            Op::Publish => {
                return Reply::json(&self.catalog.publish(serde_json::from_slice(request.payload)?)?);
            }
            Op::List => return Reply::json(&self.catalog.list(serde_json::from_slice(request.payload)?)),
            Op::Drop => return Reply::json(&self.catalog.remove(serde_json::from_slice(request.payload)?)?),
            Op::Scan => {
                let [id, first, count] = <[u64; 3]>::read_from_bytes(request.payload)
                    .map_err(|_| Error::new(Code::Malformed, "malformed scan: it is not three numbers"))?;
                return self.catalog.table(id)?.page(first as usize, count as usize).map(Reply::Bytes);
            }
            Op::Get => {
                let Batch { table, keys, .. } = self.batch(op, request.payload)?;
                return Ok(Reply::Rows(table.gather(keys)));
            }
            Op::Put | Op::Load | Op::Update | Op::Stage => self.write(op, request)?,
            Op::Prepare => {
                _ = self.tables_of(self.staged.lock().get(&request.session).map_or(&[], Vec::as_slice))?
            }
            Op::Commit => {
                let staged = self.unstage(request.session);
                for (table, batch) in self.tables_of(&staged)?.iter().zip(&staged) {
                    table.update(&batch.rows, &batch.gradients);
                }
            }
            Op::Discard => self.forget(request.session),
        }
        Ok(Reply::EMPTY)
    }

    fn forget(&self, session: u64) {
        self.unstage(session);
    }

    fn check_claim(&self, claim: &str) -> Result<()> {
        self.deployment.check_claim(claim, Some(self.shard))
    }

    fn gauges(&self) -> Vec<(&'static str, u64)> {
        let tables = self.catalog.tables();
        vec![
            ("tables", tables.len() as u64),
            ("rows", tables.iter().map(|table| table.row_count() as u64).sum()),
            ("memory_bytes", self.budget.used() as u64),
            ("memory_limit", self.budget.limit as u64),
        ]
    }
}
