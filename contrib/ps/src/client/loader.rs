//! Resetting and refilling tables. From the moment that a part is emptied until it is published, no client can open
//! its table.

use super::exchange::Request;
use super::tables::check_same;
use super::{Client, Page, Table, check_len};
use crate::error::ensure;
use crate::store::Part;
use crate::{Error, Op, Result, TableSpec};

/// Which parts of a table are emptied and filled.
#[derive(Clone, Copy, Debug)]
pub(super) enum Scope {
    All,
    Lost,
}

impl Scope {
    pub fn keeps(self, part: &Part) -> bool {
        matches!(self, Self::Lost) && part.cohort.is_some()
    }
}

/// A table that is being filled.
#[derive(Debug)]
pub(super) struct Filling {
    table: Table,
    parts: Vec<Part>,
}

impl Filling {
    /// Empties each part in `scope`.
    pub fn begin(client: &mut Client, spec: &TableSpec, scope: Scope) -> Result<Self> {
        client.check_spec(spec)?;
        let seen = client.look_up(&spec.name)?;
        seen.iter().flatten().filter(|part| scope.keeps(part)).try_for_each(|part| check_same(part, spec))?;
        let parts = seen.into_iter().enumerate().map(|(shard, part)| match part {
            Some(part) if scope.keeps(&part) => Ok(part),
            seen => client.change(Op::Replace, shard, spec, seen),
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Ok(Self { table: client.handle(spec, &parts), parts })
    }

    fn needs(&self, client: &Client, key: u64) -> bool {
        self.parts[client.deployment.shard_of(key)].cohort.is_none()
    }

    /// Writes the rows that are needed, with their optimizer's `state` if that is not empty, and counts them.
    pub fn put(&self, client: &mut Client, keys: &[u64], rows: &[f32], state: &[f32]) -> Result<usize> {
        check_len(&self.table, keys.len(), rows.len())?;
        let op = if state.is_empty() { Op::Put } else { Op::Load };
        let (dimension, width) = (self.table.spec.dimension, op.width(&self.table.spec));
        let (mut needed, mut values, state_len) = (Vec::new(), Vec::new(), width - dimension);
        for (position, &key) in keys.iter().enumerate().filter(|&(_, &key)| self.needs(client, key)) {
            needed.push(key);
            values.extend_from_slice(&rows[position * dimension..][..dimension]);
            values.extend_from_slice(&state[position * state_len..][..state_len]);
        }
        let row = &|position| &values[position * width..][..width];
        client.write(&Request { op, table: &self.table, keys: &needed, row })?;
        Ok(needed.len())
    }

    pub fn publish(self, client: &mut Client) -> Result<Table> {
        for (shard, part) in self.parts.into_iter().enumerate() {
            client.change::<Part>(Op::Publish, shard, &self.table.spec, Some(part))?;
        }
        Ok(self.table)
    }
}

/// Fills a table that is being restored or reloaded. No client can open the table before it has
/// [finished](Self::finish), so one that is dropped leaves it incomplete.
#[derive(Debug)]
#[must_use = "the table is incomplete until `finish` is called"]
pub struct Loader<'a> {
    client: &'a mut Client,
    filling: Filling,
    failure: Option<Error>,
}

impl Loader<'_> {
    /// Whether the row of `key` is on a shard that has to be filled.
    pub fn needs(&self, key: u64) -> bool {
        self.filling.needs(self.client, key)
    }

    /// As [`Client::put`], for those of the keys that it [needs](Self::needs). It leaves the others as they are.
    ///
    /// # Errors
    /// After any, it cannot finish.
    pub fn put(&mut self, keys: &[u64], rows: &[f32]) -> Result<()> {
        let outcome = self.filling.put(self.client, keys, rows, &[]);
        self.note(outcome)
    }

    /// As [`put`](Self::put), but each row gets its optimizer's state too.
    pub fn put_page(&mut self, page: &Page) -> Result<()> {
        let outcome = check_state(&self.filling.table.spec, page)
            .and_then(|()| self.filling.put(self.client, &page.keys, &page.rows, &page.state));
        self.note(outcome)
    }

    /// Declares the table whole, with zeros for every row that was needed and not given.
    ///
    /// # Errors
    /// That of an earlier put; `Conflict` if another client has begun to reset, restore or drop the table.
    pub fn finish(self) -> Result<Table> {
        self.failure.map_or(Ok(()), Err)?;
        self.filling.publish(self.client)
    }

    fn note(&mut self, outcome: Result<usize>) -> Result<()> {
        outcome.map(drop).inspect_err(|error| _ = self.failure.get_or_insert_with(|| error.clone()))
    }
}

/// Resetting and refilling.
impl Client {
    /// Drops whatever the shards have of a table, and creates it empty. Other clients have to open it again.
    ///
    /// # Errors
    /// `Conflict` if another client resets or restores it at the same time; `Invalid`; `MemoryLimit`.
    pub fn reset_table(&mut self, spec: &TableSpec) -> Result<Table> {
        self.reload_table(spec)?.finish()
    }

    /// As [`reset_table`](Self::reset_table), but nobody can use the table until the loader has filled it.
    pub fn reload_table(&mut self, spec: &TableSpec) -> Result<Loader<'_>> {
        self.loader(spec, Scope::All)
    }

    /// Keeps the parts of a table that survive, and gives a loader for those that were lost.
    ///
    /// # Errors
    /// As for [`reset_table`](Self::reset_table); `Conflict` if what survives has another spec.
    pub fn restore_table(&mut self, spec: &TableSpec) -> Result<Loader<'_>> {
        self.loader(spec, Scope::Lost)
    }

    fn loader(&mut self, spec: &TableSpec, scope: Scope) -> Result<Loader<'_>> {
        Ok(Loader { filling: Filling::begin(self, spec, scope)?, client: self, failure: None })
    }
}

fn check_state(spec: &TableSpec, page: &Page) -> Result<()> {
    let (name, count, len) = (&spec.name, page.keys.len(), page.state.len());
    let wanted = count * spec.state_len();
    ensure!(len == wanted, Invalid, "{count} rows of {name:?} have {wanted} values of state, not {len}");
    Ok(())
}
