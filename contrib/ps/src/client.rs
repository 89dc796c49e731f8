//! The client: it routes keys to their shards, and merges the replies in the caller's order.
//!
//! Every call sees all of its requests out before it returns, also when one fails. A shard runs a call's writes one
//! after the other, so a key that is named twice is written in the caller's order.

use std::collections::VecDeque;

use ucp::Context;
use zerocopy::IntoBytes;

use crate::error::ensure;
use crate::rpc::{Call, Caller, Connection, ConnectionOptions, Path, Response};
use crate::{Deployment, Error, Op, Result, TableSpec};

/// A batch's table id and number of keys.
const BATCH_HEADER: usize = 2 * size_of::<u64>();
/// A get is cut into responses of this size, so that the client copies one out while the next is on its way. Where
/// messages carry them, each costs more in system calls than that saves, and so they are as large as a slot.
const MAPPED_PART: usize = 32 << 10;
const DEVICE_PART: usize = 128 << 10;

/// A table that exists on every shard.
#[derive(Clone, Debug)]
pub struct Table {
    spec: TableSpec,
    /// For each shard, its epoch and the table's id in that epoch.
    ids: Vec<(u64, u64)>,
}

impl Table {
    /// What it was created with.
    pub fn spec(&self) -> &TableSpec {
        &self.spec
    }
}

/// A connection to each shard of a deployment.
///
/// Each call waits for the shards' acknowledgements, and what they acknowledge has been applied exactly once. A call
/// that fails on one shard is still carried out on the others, and its error names the shard.
#[derive(Debug)]
pub struct Client {
    caller: Caller,
    deployment: Deployment,
    options: ConnectionOptions,
    shards: Vec<Connection>,
    /// For each shard, where its keys are in the current call.
    routes: Vec<Vec<usize>>,
}

impl Client {
    /// Joins every shard.
    ///
    /// # Errors
    /// As for [`Connection::open`].
    pub fn connect(context: &Context, deployment: &Deployment, options: ConnectionOptions) -> Result<Self> {
        let (caller, count) = (Caller::new(context)?, deployment.shards().len());
        let routes = vec![Vec::new(); count];
        let mut client = Self { caller, deployment: deployment.clone(), options, shards: Vec::new(), routes };
        client.shards = (0..count).map(|shard| client.join(shard)).collect::<Result<_>>()?;
        Ok(client)
    }

    /// Joins a shard afresh, in whichever epoch it is now. What was staged there is dropped. If it has restarted,
    /// its tables have to be created and filled again.
    ///
    /// # Errors
    /// As for [`Connection::open`].
    pub fn rejoin(&mut self, shard: usize) -> Result<()> {
        ensure!(shard < self.shards.len(), Invalid, "there is no shard {shard}");
        self.shards[shard] = self.join(shard)?;
        Ok(())
    }

    fn join(&self, shard: usize) -> Result<Connection> {
        let (address, identity) = (self.deployment.shards()[shard], self.deployment.identity());
        Connection::open(&self.caller, address, identity, self.options).map_err(at(shard))
    }

    /// The connection to each shard, which has its epoch and its [stats](Connection::stats).
    pub fn shards(&mut self) -> &mut [Connection] {
        &mut self.shards
    }

    /// Creates a table on each shard that lacks it.
    ///
    /// # Errors
    /// `Conflict` if it exists with another spec; `Invalid`; `MemoryLimit`.
    pub fn create_table(&mut self, spec: &TableSpec) -> Result<Table> {
        spec.validate()?;
        self.check_fit(spec)?;
        self.find_table(Op::Create, spec)
    }

    /// A table that exists.
    ///
    /// # Errors
    /// `NoTable` if a shard lacks it.
    pub fn open_table(&mut self, name: &str) -> Result<Table> {
        self.find_table(Op::Open, &name)
    }

    fn find_table(&mut self, op: Op, request: &impl serde::Serialize) -> Result<Table> {
        let (mut ids, mut specs) = (Vec::new(), Vec::<TableSpec>::new());
        for (shard, connection) in self.shards.iter_mut().enumerate() {
            let (id, spec) = connection.call_json(op as u32, request).map_err(at(shard))?;
            ids.push((connection.server_epoch(), id));
            specs.push(spec);
        }
        specs.dedup();
        ensure!(specs.len() == 1, Conflict, "the shards disagree about the table: {specs:?}");
        specs[0].validate()?;
        Ok(Table { spec: specs.remove(0), ids })
    }

    /// Fills `out` with each key's row, in the order of `keys`. A key that was never written has zeros.
    pub fn get(&mut self, table: &Table, keys: &[u64], out: &mut [f32]) -> Result<()> {
        check_len(table, keys.len(), out.len())?;
        let (row_len, out) = (table.spec.row_len(), out.as_mut_bytes());
        self.exchange(Op::Get, table, keys, &|_| &[], &mut |positions, response| {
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

    /// Applies all that this client has staged, in order. Each shard commits by itself.
    pub fn commit(&mut self) -> Result<()> {
        self.broadcast(Op::Commit)
    }

    /// Drops all that this client has staged.
    pub fn discard(&mut self) -> Result<()> {
        self.broadcast(Op::Discard)
    }

    fn broadcast(&mut self, op: Op) -> Result<()> {
        let calls: Vec<_> = self.shards.iter_mut().map(|shard| shard.start(op as u32, 0, |_| ())).collect();
        let mut outcome = Ok(());
        for (shard, call) in calls.into_iter().enumerate() {
            let result = call.and_then(|call| self.shards[shard].finish(call).map(drop));
            outcome = outcome.and(result.map_err(at(shard)));
        }
        outcome
    }

    fn write_flat(&mut self, op: Op, table: &Table, keys: &[u64], rows: &[f32]) -> Result<()> {
        check_len(table, keys.len(), rows.len())?;
        let dimension = table.spec.dimension;
        self.exchange(op, table, keys, &|position| &rows[position * dimension..][..dimension], &mut |_, _| {
            Ok(())
        })
    }

    fn write_keyed(&mut self, op: Op, table: &Table, rows: &[(u64, impl AsRef<[f32]>)]) -> Result<()> {
        rows.iter().try_for_each(|(_, row)| check_len(table, 1, row.as_ref().len()))?;
        let keys: Vec<_> = rows.iter().map(|(key, _)| *key).collect();
        self.exchange(op, table, &keys, &|position| rows[position].1.as_ref(), &mut |_, _| Ok(()))
    }

    /// How many keys with their rows fit a slot.
    fn check_fit(&self, spec: &TableSpec) -> Result<usize> {
        let (capacity, row_len) = (self.options.shape.capacity, spec.row_len());
        let count = (capacity - BATCH_HEADER) / (size_of::<u64>() + row_len);
        ensure!(count > 0, Invalid, "a row of {row_len} bytes and its key do not fit a slot of {capacity}");
        Ok(count)
    }

    /// Sends each shard its keys in batches, with the `row` for each position, and gives `take` the responses.
    fn exchange<'a>(
        &mut self,
        op: Op,
        table: &Table,
        keys: &[u64],
        row: &dyn Fn(usize) -> &'a [f32],
        take: &mut dyn FnMut(&[usize], Response<'_>) -> Result<()>,
    ) -> Result<()> {
        let (most, row_len, shape) = (self.check_fit(&table.spec)?, table.spec.row_len(), self.options.shape);
        ensure!(table.ids.len() == self.shards.len(), Invalid, "the table is another deployment's");
        self.routes.iter_mut().for_each(Vec::clear);
        for (position, &key) in keys.iter().enumerate() {
            self.routes[self.deployment.shard_of(key)].push(position);
        }
        let mut unsent: Vec<_> = (self.routes.iter().zip(&self.shards))
            .map(|(positions, connection)| {
                let part = match connection.path() {
                    Path::Mapped => MAPPED_PART,
                    Path::Device => DEVICE_PART,
                    Path::Messages => usize::MAX,
                };
                positions.chunks(if op == Op::Get { (part / row_len).clamp(1, most) } else { most })
            })
            .collect();
        let (window, sent_len) = if op == Op::Get { (shape.lanes * shape.slots, 0) } else { (1, row_len) };

        let start = |connection: &mut Connection, shard: usize, positions: &[usize]| -> Result<Call> {
            let (epoch, id) = table.ids[shard];
            ensure!(
                epoch == connection.server_epoch(),
                Epoch,
                "epoch mismatch: table {:?} went with epoch {epoch}; create it again",
                table.spec.name
            );
            let keys_len = positions.len() * size_of::<u64>();
            connection.start(op as u32, BATCH_HEADER + keys_len + positions.len() * sent_len, |room| {
                let (header, room) = room.split_at_mut(BATCH_HEADER);
                let (key_room, row_room) = room.split_at_mut(keys_len);
                header.copy_from_slice([id, positions.len() as u64].as_bytes());
                for (room, &position) in key_room.as_chunks_mut().0.iter_mut().zip(positions) {
                    *room = keys[position].to_ne_bytes();
                }
                for (room, &position) in row_room.chunks_exact_mut(row_len).zip(positions) {
                    room.copy_from_slice(row(position).as_bytes());
                }
            })
        };

        // Each entry is a place in a shard's window, with the batch that holds it.
        let mut places: VecDeque<(usize, Option<_>)> = VecDeque::new();
        for place in 0..window {
            places.extend(
                (0..unsent.len()).filter(|&shard| place < unsent[shard].len()).map(|shard| (shard, None)),
            );
        }
        let mut outcome = Ok(());
        while let Some((shard, held)) = places.pop_front() {
            let connection = &mut self.shards[shard];
            let next =
                held.map_or(Ok(()), |(call, positions)| take(positions, connection.finish(call)?)).and_then(
                    |()| unsent[shard].next().map(|it| Ok((start(connection, shard, it)?, it))).transpose(),
                );
            match next {
                Ok(None) => {}
                Ok(held) => places.push_back((shard, held)),
                Err(error) => {
                    unsent[shard] = [].chunks(1);
                    outcome = outcome.and(Err(at(shard)(error)));
                }
            }
        }
        outcome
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
