//! A shard: the service that holds tables. A request that fails changes no value.

mod table;

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};
use ucp::Context;
use zerocopy::FromBytes;
use zerocopy::native_endian::{F32, U64};

use self::table::{Budget, Table};
pub use self::table::{Optimizer, TableSpec};
use crate::error::ensure;
use crate::rpc::{Reply, Request, Rows, Service};
use crate::{Code, Deployment, Error, Result};

/// A shard's operations.
///
/// A batch is the table's id, the number of keys, and the keys, all as `u64`; then, except for a get, a row of `f32`
/// for each key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// From a [`TableSpec`] to the table's id and spec, in JSON.
    Create = 1,
    /// From a name to the table's id and spec, in JSON.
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
}

impl Op {
    const ALL: [Self; 8] = [
        Self::Create,
        Self::Open,
        Self::Get,
        Self::Put,
        Self::Update,
        Self::Stage,
        Self::Commit,
        Self::Discard,
    ];
}

/// Gradients whose rows exist already, so that applying them cannot fail.
#[derive(Debug)]
struct Staged {
    table: Arc<Table>,
    rows: Vec<usize>,
    gradients: Vec<F32>,
    cost: usize,
}

/// The tables of one shard. They live in memory, and go with it.
#[derive(Debug)]
pub struct Store {
    context: Context,
    deployment: Deployment,
    shard: usize,
    budget: Budget,
    tables: RwLock<Vec<Arc<Table>>>,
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
        Ok(Self {
            context: context.clone(),
            deployment: deployment.clone(),
            shard,
            budget: Budget::new(memory_limit),
            tables: RwLock::default(),
            staged: Mutex::default(),
        })
    }

    fn create(&self, spec: TableSpec) -> Result<Reply> {
        spec.validate()?;
        let mut tables = self.tables.write();
        let id = tables.iter().position(|table| table.spec.name == spec.name).unwrap_or(tables.len());
        if id == tables.len() {
            // Its last chunk may be all but empty.
            tables
                .push(Arc::new(self.budget.spend(Rows::CHUNK, || Table::new(&self.context, spec.clone()))?));
        }
        let TableSpec { name, dimension, optimizer } = &tables[id].spec;
        ensure!(
            tables[id].spec == spec,
            Conflict,
            "table {name:?} exists with dimension {dimension} and {optimizer:?}"
        );
        Reply::json(&(id, spec))
    }

    fn open(&self, name: &str) -> Result<Reply> {
        match self.tables.read().iter().enumerate().find(|(_, table)| table.spec.name == name) {
            Some((id, table)) => Reply::json(&(id, &table.spec)),
            None => Err(Error::new(Code::NoTable, format!("there is no table {name:?}"))),
        }
    }

    /// Checks a batch, and takes it apart.
    fn batch<'a>(&self, payload: &'a [u8], has_rows: bool) -> Result<(Arc<Table>, &'a [U64], &'a [F32])> {
        let malformed = || Error::new(Code::Malformed, "malformed batch: its length does not fit its keys");
        let ([id, count], rest) = <[u64; 2]>::read_from_prefix(payload).map_err(|_| malformed())?;
        let Some(table) = self.tables.read().get(id as usize).cloned() else {
            return Err(Error::new(Code::NoTable, format!("there is no table with id {id}")));
        };
        let (keys, rest) =
            <[U64]>::ref_from_prefix_with_elems(rest, count as usize).map_err(|_| malformed())?;
        let value_count = if has_rows { keys.len() * table.spec.dimension } else { 0 };
        let values = <[F32]>::ref_from_bytes_with_elems(rest, value_count).map_err(|_| malformed())?;
        for key in keys {
            let (owner, shard) = (self.deployment.shard_of(key.get()), self.shard);
            ensure!(
                owner == shard,
                WrongShard,
                "wrong shard: key {key} belongs to shard {owner}, not {shard}"
            );
        }
        Ok((table, keys, values))
    }

    fn write(&self, op: Op, request: Request<'_>) -> Result<()> {
        let (table, keys, values) = self.batch(request.payload, true)?;
        let resolve = || table.resolve(keys, &self.budget);
        match op {
            Op::Put => table.put(&resolve()?, values),
            Op::Update => table.update(&resolve()?, values),
            _ => {
                let cost = request.payload.len() + size_of::<Staged>();
                let rows = self.budget.spend(cost, resolve)?;
                let staged = Staged { table, rows, gradients: values.to_vec(), cost };
                self.staged.lock().entry(request.session).or_default().push(staged);
            }
        }
        Ok(())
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
            Op::Create => return self.create(serde_json::from_slice(request.payload)?),
            Op::Open => return self.open(&serde_json::from_slice::<String>(request.payload)?),
            Op::Get => {
                let (table, keys, _) = self.batch(request.payload, false)?;
                return Ok(Reply::Rows(table.gather(keys)));
            }
            Op::Put | Op::Update | Op::Stage => self.write(op, request)?,
            Op::Commit => {
                self.unstage(request.session).iter().for_each(|it| it.table.update(&it.rows, &it.gradients));
            }
            Op::Discard => self.forget(request.session),
        }
        Ok(Reply::EMPTY)
    }

    fn forget(&self, session: u64) {
        self.unstage(session);
    }

    fn gauges(&self) -> Vec<(&'static str, u64)> {
        let tables = self.tables.read();
        vec![
            ("tables", tables.len() as u64),
            ("rows", tables.iter().map(|table| table.row_count() as u64).sum()),
            ("memory_bytes", self.budget.used() as u64),
            ("memory_limit", self.budget.limit as u64),
        ]
    }
}
