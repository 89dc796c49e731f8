//! The client: it routes keys to their shards, and merges the replies in the caller's order.

mod exchange;
mod listing;
mod loader;
mod retries;
mod saves;
mod scan;
mod staging;
mod tables;

use ucp::Context;
use zerocopy::IntoBytes;

use self::exchange::{Request, Route};
pub use self::listing::TableInfo;
pub use self::loader::Loader;
use self::retries::Retries;
pub use self::scan::{Page, Scan};
use self::staging::Staged;
pub use self::tables::Table;
use crate::error::ensure;
use crate::rpc::{Caller, Connection, ConnectionOptions};
use crate::{Code, Deployment, Error, Op, Result, TableSpec};

/// A connection to each shard of a deployment.
///
/// Each call waits for the shards' acknowledgements, and what they acknowledge has been applied exactly once. A call
/// that fails on one shard is still carried out on the others, and its error names the shard. Repeating a failed
/// [`update`](Self::update) or [`stage`](Self::stage) sends only what is missing.
#[derive(Debug)]
pub struct Client {
    caller: Caller,
    deployment: Deployment,
    options: ConnectionOptions,
    shards: Vec<Connection>,
    routes: Vec<Route>,
    retries: Retries,
    staged: Vec<Staged>,
    /// Whether a commit has failed that some shards may have applied.
    is_half_committed: bool,
}

impl Client {
    /// Joins every shard.
    ///
    /// # Errors
    /// As for [`Connection::open`].
    pub fn connect(context: &Context, deployment: &Deployment, options: ConnectionOptions) -> Result<Self> {
        let (caller, count) = (Caller::new(context)?, deployment.shards().len());
        let shards = (0..count).map(|shard| deployment.join(&caller, shard, options).map_err(at(shard)));
        Ok(Self {
            shards: shards.collect::<Result<_>>()?,
            caller,
            deployment: deployment.clone(),
            options,
            routes: vec![Route::default(); count],
            retries: Retries::default(),
            staged: vec![Staged::Nothing; count],
            is_half_committed: false,
        })
    }

    /// Joins a shard afresh, in whichever epoch it is now, and learns whether it applied a request that it never
    /// answered. What was staged there is lost. If it has restarted, its tables have to be
    /// [restored](Self::restore_table) or [reset](Self::reset_table), and opened again.
    ///
    /// # Errors
    /// As for [`Connection::open`].
    pub fn rejoin(&mut self, shard: usize) -> Result<()> {
        let mut new = self.deployment.join(&self.caller, shard, self.options).map_err(at(shard))?;
        let old = &self.shards[shard];
        // Asking also keeps that request from running late, over what this client writes next.
        if let Some(id) = old.unanswered() {
            let outcome = new.outcome(id).map_err(at(shard))?;
            self.retries.settle(shard, id, outcome);
            self.staged[shard].settle(id, outcome);
        }
        if new.incarnation() != old.incarnation() {
            ucs::warn!("shard {shard} has restarted in epoch {}, without what it held", new.server_epoch());
        }
        self.shards[shard] = new;
        Ok(())
    }

    /// The connection to each shard, which has its epoch and its [stats](Connection::stats).
    pub fn shards(&mut self) -> &mut [Connection] {
        &mut self.shards
    }

    /// Fills `out` with each key's row, in the order of `keys`. A key that was never written has zeros.
    pub fn get(&mut self, table: &Table, keys: &[u64], out: &mut [f32]) -> Result<()> {
        check_len(table, keys.len(), out.len())?;
        let (row_len, out) = (table.spec.row_len(), out.as_mut_bytes());
        let request = Request { op: Op::Get, table, keys, row: &|_| &[] };
        self.route(&request)?;
        self.exchange(&request, &mut |positions, response| {
            let mut offset = 0;
            positions.chunk_by(|left, right| left + 1 == *right).try_for_each(|run| {
                let rows = &mut out[run[0] * row_len..][..run.len() * row_len];
                offset += rows.len();
                response.read(offset - rows.len(), rows)
            })
        })
    }

    /// Overwrites each key's row with its part of `rows`, and resets its optimizer's state.
    pub fn put(&mut self, table: &Table, keys: &[u64], rows: &[f32]) -> Result<()> {
        self.write_flat(Op::Put, table, keys, rows)
    }

    /// Applies gradients in the flat layout: one matrix, with a row for each key.
    ///
    /// If it fails, call it again with the same keys and gradients, after any [`rejoin`](Self::rejoin): each gradient
    /// then applies once in all. The client remembers its last 1,024 failed calls for that, up to 2^20 keys together.
    pub fn update(&mut self, table: &Table, keys: &[u64], gradients: &[f32]) -> Result<()> {
        self.write_flat(Op::Update, table, keys, gradients)
    }

    /// Applies gradients in the keyed layout: each with its key.
    pub fn update_keyed(&mut self, table: &Table, gradients: &[(u64, impl AsRef<[f32]>)]) -> Result<()> {
        self.write_keyed(Op::Update, table, gradients)
    }

    /// As [`update`](Self::update), but nothing changes until this client [commits](Self::commit).
    pub fn stage(&mut self, table: &Table, keys: &[u64], gradients: &[f32]) -> Result<()> {
        self.write_flat(Op::Stage, table, keys, gradients)
    }

    /// As [`stage`](Self::stage), in the keyed layout.
    pub fn stage_keyed(&mut self, table: &Table, gradients: &[(u64, impl AsRef<[f32]>)]) -> Result<()> {
        self.write_keyed(Op::Stage, table, gradients)
    }

    /// Gives up on the updates that have failed, so that one with the same keys and gradients applies in full.
    pub fn forget_failed_updates(&mut self) {
        self.retries.forget(Op::Update);
    }

    fn write_flat(&mut self, op: Op, table: &Table, keys: &[u64], rows: &[f32]) -> Result<()> {
        check_len(table, keys.len(), rows.len())?;
        let dimension = table.spec.dimension;
        self.write(&Request { op, table, keys, row: &|position| &rows[position * dimension..][..dimension] })
    }

    fn write_keyed(&mut self, op: Op, table: &Table, rows: &[(u64, impl AsRef<[f32]>)]) -> Result<()> {
        rows.iter().try_for_each(|(_, row)| check_len(table, 1, row.as_ref().len()))?;
        let keys: Vec<_> = rows.iter().map(|(key, _)| *key).collect();
        self.write(&Request { op, table, keys: &keys, row: &|position| rows[position].1.as_ref() })
    }

    fn write(&mut self, request: &Request<'_>) -> Result<()> {
        if request.keys.is_empty() {
            return Ok(());
        }
        self.route(request)?;
        match request.op {
            Op::Put | Op::Load => {
                let outcome = self.exchange(request, &mut |_, _| Ok(()));
                self.retries.overwrite(request, &self.shards, &self.routes);
                outcome
            }
            Op::Stage => {
                ensure!(
                    !self.is_half_committed,
                    Incomplete,
                    "shards {:?} have not confirmed the last commit: commit again, or discard",
                    self.uncommitted()
                );
                let holders =
                    (0..self.routes.len()).filter(|&shard| !self.routes[shard].positions.is_empty());
                let holders: Vec<_> = holders.collect();
                self.write_once(request)?;
                holders.into_iter().for_each(|shard| self.staged[shard].add(self.shards[shard].session()));
                Ok(())
            }
            _ => self.write_once(request),
        }
    }

    /// Sends what the shards lack of a call that has been routed.
    fn write_once(&mut self, request: &Request<'_>) -> Result<()> {
        let mut earlier = self.retries.take(request);
        let in_doubt = earlier.as_mut().and_then(|call| call.narrow(request, &self.shards, &mut self.routes));
        let mut outcome = self.exchange(request, &mut |_, _| Ok(()));
        if let Some(shard) = in_doubt {
            let unknown = Error::new(Code::Expired, "it no longer knows whether it applied this update");
            outcome = self.shards[shard].check().and(Err(unknown)).map_err(at(shard));
        }
        outcome.inspect_err(|_| self.retries.keep(earlier, request, &self.shards, &self.routes))
    }
}

fn at(shard: usize) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("shard {shard}"))
}

fn check_len(table: &Table, keys: usize, len: usize) -> Result<()> {
    let TableSpec { name, dimension, .. } = &table.spec;
    ensure!(
        len == keys * dimension,
        Invalid,
        "{keys} rows of {name:?} have {} values, not {len}",
        keys * dimension
    );
    Ok(())
}
