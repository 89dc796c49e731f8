//! Sending a call's keys to their shards in batches.
//!
//! Every request is seen out before the call returns, also when one fails. A shard runs a call's writes one after the
//! other, so a key that is named twice is written in the caller's order, and at most one batch is ever in doubt.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::{Client, Table, at};
use crate::error::ensure;
use crate::rpc::{Call, CallId, Connection, Path, Response};
use crate::{Op, Result};

/// A batch's table id and number of keys.
const BATCH_HEADER: usize = 2 * size_of::<u64>();
/// A get is cut into responses of this size, so that the client copies one out while the next is on its way. Where
/// messages carry them, each costs more in system calls than that saves, and so they are as large as a slot.
const MAPPED_PART: usize = 32 << 10;
const DEVICE_PART: usize = 128 << 10;

/// One call of the user's.
pub(super) struct Request<'a> {
    pub op: Op,
    pub table: &'a Table,
    pub keys: &'a [u64],
    /// The values that go with the key at each position.
    pub row: &'a dyn Fn(usize) -> &'a [f32],
}

/// One shard's part of the current call.
#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    /// Where the keys to send it are in the call.
    pub positions: Vec<usize>,
    /// How many of them it has acknowledged.
    pub done: usize,
    /// The request for the next of them, and how many, if its answer never came.
    pub unanswered: Option<(CallId, usize)>,
}

impl Client {
    /// How many keys fit a slot, with `row_len` bytes for each.
    pub(super) fn check_fit(&self, row_len: usize) -> Result<usize> {
        let capacity = self.options.shape.capacity;
        let count = (capacity - BATCH_HEADER) / (size_of::<u64>() + row_len);
        ensure!(
            count > 0,
            Invalid,
            "a row of {row_len} bytes and its key do not fit a slot of {capacity}; raise `shape.capacity`"
        );
        Ok(count)
    }

    /// Deals the keys of `request` out to the routes.
    pub(super) fn route(&mut self, &Request { table, keys, .. }: &Request<'_>) -> Result<()> {
        table.check_shard_count(self.shards.len())?;
        for route in &mut self.routes {
            route.positions.clear();
            (route.done, route.unanswered) = (0, None);
        }
        for (position, &key) in keys.iter().enumerate() {
            self.routes[self.deployment.shard_of(key)].positions.push(position);
        }
        Ok(())
    }

    /// Sends each shard the keys of its route, gives `take` the responses, and notes how far each route has got.
    pub(super) fn exchange(
        &mut self,
        &Request { op, table, keys, row }: &Request<'_>,
        take: &mut dyn FnMut(&[usize], Response<'_>) -> Result<()>,
    ) -> Result<()> {
        let sent_len = op.width(&table.spec) * size_of::<f32>();
        let row_len = sent_len.max(table.spec.row_len());
        let (most, shape) = (self.check_fit(row_len)?, self.options.shape);
        let mut unsent: Vec<_> = (self.routes.iter_mut().zip(&self.shards))
            .map(|(Route { positions, done, unanswered }, connection)| {
                let part = match connection.path() {
                    Path::Mapped => MAPPED_PART,
                    Path::Device => DEVICE_PART,
                    Path::Messages => usize::MAX,
                };
                let len = if op == Op::Get { (part / row_len).clamp(1, most) } else { most };
                (positions.chunks(len), done, unanswered)
            })
            .collect();
        let window = if op == Op::Get { shape.lanes * shape.slots } else { 1 };

        let start = |connection: &mut Connection, shard: usize, positions: &[usize]| -> Result<Call> {
            let id = table.id_at(shard, connection)?;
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
                (0..unsent.len()).filter(|&shard| place < unsent[shard].0.len()).map(|shard| (shard, None)),
            );
        }
        let mut outcome = Ok(());
        while let Some((shard, held)) = places.pop_front() {
            let (connection, (batches, done, unanswered)) = (&mut self.shards[shard], &mut unsent[shard]);
            let finished = held.map_or(Ok(()), |(call, positions): (Call, &[usize])| {
                let taken = connection.finish(call).and_then(|response| take(positions, response));
                match taken {
                    Ok(()) => **done += positions.len(),
                    Err(_) => **unanswered = connection.unanswered().map(|id| (id, positions.len())),
                }
                taken
            });
            let next = finished
                .and_then(|()| batches.next().map(|it| Ok((start(connection, shard, it)?, it))).transpose());
            match next {
                Ok(None) => {}
                Ok(held) => places.push_back((shard, held)),
                Err(error) => {
                    *batches = [].chunks(1);
                    outcome = outcome.and(Err(at(shard)(error)));
                }
            }
        }
        outcome
    }
}
