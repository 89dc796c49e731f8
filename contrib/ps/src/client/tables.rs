//! Creating, opening, resetting and restoring whole tables.
//!
//! Each shard's part of a table records a cohort: a digest of the runs of all shards at the time. A table is whole if
//! every part has the cohort that runs now. Clients that create a table together record the same, and so can finish
//! each other's work; once a shard has restarted, none can. A part that is being filled has no cohort.

use sha2::{Digest, Sha256};

use super::{Client, at};
use crate::error::ensure;
use crate::store::{Change, Lookup, Part};
use crate::{Code, Error, Op, Result, TableSpec};

/// A table that exists on every shard.
#[derive(Clone, Debug)]
pub struct Table {
    pub(super) spec: TableSpec,
    /// For each shard, its incarnation and the table's id there.
    pub(super) ids: Vec<(u64, u64)>,
}

impl Table {
    /// What it was created with.
    pub fn spec(&self) -> &TableSpec {
        &self.spec
    }
}

/// Fills a table that is being restored or reloaded. No client can open the table before it has
/// [finished](Self::finish), so one that is dropped leaves it incomplete.
#[derive(Debug)]
#[must_use = "the table is incomplete until `finish` is called"]
pub struct Loader<'a> {
    client: &'a mut Client,
    table: Table,
    parts: Vec<Part>,
    failure: Option<Error>,
}

impl Loader<'_> {
    /// Whether the row of `key` is on a shard that has to be filled.
    pub fn needs(&self, key: u64) -> bool {
        self.parts[self.client.deployment.shard_of(key)].cohort.is_none()
    }

    /// As [`Client::put`], for those of the keys that it [needs](Self::needs). It leaves the others as they are.
    ///
    /// # Errors
    /// After any, it cannot finish.
    pub fn put(&mut self, keys: &[u64], rows: &[f32]) -> Result<()> {
        let outcome = super::check_len(&self.table, keys.len(), rows.len()).and_then(|()| {
            let all = keys.iter().copied().zip(rows.chunks(self.table.spec.dimension));
            let needed: Vec<_> = all.filter(|&(key, _)| self.needs(key)).collect();
            self.client.write_keyed(Op::Put, &self.table, &needed)
        });
        outcome.inspect_err(|error| _ = self.failure.get_or_insert_with(|| error.clone()))
    }

    /// Declares the table whole, with zeros for every row that was needed and not given.
    ///
    /// # Errors
    /// That of an earlier put; `Conflict` if another client has begun to reset or restore the table.
    pub fn finish(self) -> Result<Table> {
        self.failure.map_or(Ok(()), Err)?;
        for (shard, part) in self.parts.into_iter().enumerate() {
            self.client.change(Op::Publish, shard, &self.table.spec, Some(part))?;
        }
        Ok(self.table)
    }
}

/// Whole tables.
impl Client {
    /// Opens a table, or creates it if no shard has it. Any number of clients may do so at once.
    ///
    /// # Errors
    /// `Incomplete` if it survives on only some shards; `Conflict` if it exists with another spec; `Invalid`;
    /// `MemoryLimit`.
    pub fn create_table(&mut self, spec: &TableSpec) -> Result<Table> {
        self.check_spec(spec)?;
        let seen = self.look_up(&spec.name)?;
        self.check_whole(&spec.name, &seen)?;
        seen.iter().flatten().try_for_each(|part| check_same(part, spec))?;
        let mut parts = Vec::new();
        for (shard, part) in seen.into_iter().enumerate() {
            let part = part.map_or_else(|| self.change(Op::Create, shard, spec, None), Ok)?;
            self.check_whole(&spec.name, &[Some(part.clone())])?;
            check_same(&part, spec)?;
            parts.push(part);
        }
        Ok(self.handle(spec, &parts))
    }

    /// A table that exists.
    ///
    /// # Errors
    /// `Incomplete` if it survives on only some shards; `NoTable` if it has not been created.
    pub fn open_table(&mut self, name: &str) -> Result<Table> {
        let seen = self.look_up(name)?;
        self.check_whole(name, &seen)?;
        let parts: Vec<_> = seen.into_iter().collect::<Option<_>>().ok_or_else(|| no_table(name))?;
        parts.iter().try_for_each(|part| check_same(part, &parts[0].spec))?;
        parts[0].spec.validate()?;
        Ok(self.handle(&parts[0].spec, &parts))
    }

    /// What a table was created with, even if it is incomplete.
    ///
    /// # Errors
    /// `NoTable` if no shard has it.
    pub fn table_spec(&mut self, name: &str) -> Result<TableSpec> {
        self.look_up(name)?.into_iter().flatten().next().map(|part| part.spec).ok_or_else(|| no_table(name))
    }

    /// Drops whatever the shards have of a table, and creates it empty. Other clients have to open it again.
    ///
    /// # Errors
    /// `Conflict` if another client resets or restores it at the same time; `Invalid`; `MemoryLimit`.
    pub fn reset_table(&mut self, spec: &TableSpec) -> Result<Table> {
        self.reload_table(spec)?.finish()
    }

    /// As [`reset_table`](Self::reset_table), but nobody can use the table until the loader has filled it.
    pub fn reload_table(&mut self, spec: &TableSpec) -> Result<Loader<'_>> {
        self.load(spec, |_| false)
    }

    /// Keeps the parts of a table that survive, and gives a loader for those that were lost.
    ///
    /// # Errors
    /// As for [`reset_table`](Self::reset_table); `Conflict` if what survives has another spec.
    pub fn restore_table(&mut self, spec: &TableSpec) -> Result<Loader<'_>> {
        self.load(spec, |part| part.cohort.is_some())
    }

    /// Empties each part that `keeps` does not choose.
    fn load(&mut self, spec: &TableSpec, keeps: fn(&Part) -> bool) -> Result<Loader<'_>> {
        self.check_spec(spec)?;
        let seen = self.look_up(&spec.name)?;
        seen.iter().flatten().filter(|part| keeps(part)).try_for_each(|part| check_same(part, spec))?;
        let parts = seen.into_iter().enumerate().map(|(shard, part)| match part {
            Some(part) if keeps(&part) => Ok(part),
            seen => self.change(Op::Replace, shard, spec, seen),
        });
        let parts = parts.collect::<Result<Vec<_>>>()?;
        Ok(Loader { table: self.handle(spec, &parts), client: self, parts, failure: None })
    }

    fn check_spec(&self, spec: &TableSpec) -> Result<()> {
        spec.validate()?;
        self.check_fit(spec).map(drop)
    }

    fn cohort(&self) -> u64 {
        let runs = self.shards.iter().map(|connection| connection.incarnation().to_le_bytes());
        let digest = runs.fold(Sha256::new(), Digest::chain_update).finalize();
        u64::from_le_bytes(*digest.first_chunk().expect("a digest is longer than a word"))
    }

    /// Each shard's part of a table.
    fn look_up(&mut self, name: &str) -> Result<Vec<Option<Part>>> {
        let lookup = Lookup { name: name.into(), cohort: self.cohort() };
        let shards = self.shards.iter_mut().enumerate();
        shards
            .map(|(shard, connection)| connection.call_json(Op::Open as u32, &lookup).map_err(at(shard)))
            .collect()
    }

    fn change(&mut self, op: Op, shard: usize, spec: &TableSpec, seen: Option<Part>) -> Result<Part> {
        let change = Change { spec: spec.clone(), cohort: self.cohort(), seen };
        self.shards[shard].call_json(op as u32, &change).map_err(at(shard))
    }

    /// Checks that the shards which run now made each of the `parts` that there are.
    fn check_whole(&self, name: &str, parts: &[Option<Part>]) -> Result<()> {
        let cohort = Some(self.cohort());
        if parts.iter().flatten().all(|part| part.cohort == cohort) {
            return Ok(());
        }
        let cause = match parts.iter().position(Option::is_none) {
            Some(shard) => format!("shard {shard} has lost its rows, as one does that restarts"),
            None => "a reset or restore of it has not finished".into(),
        };
        let remedy = "reset or restore it, with `ucx_ps` or with `Client::reset_table` or `restore_table`";
        Err(Error::new(Code::Incomplete, format!("table {name:?} is incomplete: {cause}; {remedy}")))
    }

    fn handle(&self, spec: &TableSpec, parts: &[Part]) -> Table {
        let ids = self.shards.iter().zip(parts).map(|(connection, part)| (connection.incarnation(), part.id));
        Table { spec: spec.clone(), ids: ids.collect() }
    }
}

fn check_same(part: &Part, spec: &TableSpec) -> Result<()> {
    let TableSpec { name, dimension, optimizer } = &part.spec;
    ensure!(
        part.spec == *spec,
        Conflict,
        "table {name:?} exists with dimension {dimension} and {optimizer:?}"
    );
    Ok(())
}

fn no_table(name: &str) -> Error {
    Error::new(Code::NoTable, format!("there is no table {name:?}"))
}
