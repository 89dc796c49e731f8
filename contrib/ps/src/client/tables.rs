//! Creating, opening and dropping whole tables.
//!
//! Each shard's part of a table records a cohort: a digest of the runs of all shards at the time. A table is whole if
//! every part has the cohort that runs now. Clients that create a table together record the same, and so can finish
//! each other's work; once a shard has restarted, none can. A part that is being filled has no cohort.

use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::{Client, at};
use crate::error::ensure;
use crate::rpc::Connection;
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

    pub(super) fn check_shard_count(&self, count: usize) -> Result<()> {
        ensure!(self.ids.len() == count, Invalid, "the table is another deployment's");
        Ok(())
    }

    /// Its id at a shard, unless that has restarted.
    pub(super) fn id_at(&self, shard: usize, connection: &Connection) -> Result<u64> {
        let (incarnation, id) = self.ids[shard];
        ensure!(
            incarnation == connection.incarnation(),
            Epoch,
            "epoch mismatch: the shard has restarted since table {:?} was opened; open it again",
            self.spec.name
        );
        Ok(id)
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
        self.open_parts(name, seen)
    }

    /// The table that has these parts, if it is whole.
    pub(super) fn open_parts(&self, name: &str, seen: Vec<Option<Part>>) -> Result<Table> {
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

    /// Removes whatever the shards have of a table, and frees its memory. If it fails half-way, call it again.
    ///
    /// # Errors
    /// `NoTable` if no shard has it; `Conflict` if another client resets or restores it at the same time.
    pub fn drop_table(&mut self, name: &str) -> Result<()> {
        let parts = self.look_up(name)?.into_iter().enumerate();
        // Every part is emptied before any is removed. Otherwise a drop that failed would look like a creation under
        // way, and `create_table` would finish it around the rows that are left.
        let emptied = parts.filter_map(|(shard, part)| Some((shard, part?))).map(|(shard, part)| {
            Ok((shard, self.change(Op::Replace, shard, &part.spec.clone(), Some(part))?))
        });
        let emptied: Vec<(usize, Part)> = emptied.collect::<Result<_>>()?;
        if emptied.is_empty() {
            return Err(no_table(name));
        }
        emptied
            .into_iter()
            .try_for_each(|(shard, part)| self.change(Op::Drop, shard, &part.spec.clone(), Some(part)))
    }

    pub(super) fn check_spec(&self, spec: &TableSpec) -> Result<()> {
        spec.validate()?;
        self.check_fit(spec.row_len()).map(drop)
    }

    fn cohort(&self) -> u64 {
        let runs = self.shards.iter().map(|connection| connection.incarnation().to_le_bytes());
        let digest = runs.fold(Sha256::new(), Digest::chain_update).finalize();
        u64::from_le_bytes(*digest.first_chunk().expect("a digest is longer than a word"))
    }

    /// Each shard's part of a table.
    pub(super) fn look_up(&mut self, name: &str) -> Result<Vec<Option<Part>>> {
        let lookup = Lookup { name: name.into(), cohort: self.cohort() };
        let shards = self.shards.iter_mut().enumerate();
        shards
            .map(|(shard, connection)| connection.call_json(Op::Open as u32, &lookup).map_err(at(shard)))
            .collect()
    }

    pub(super) fn change<T: DeserializeOwned>(
        &mut self,
        op: Op,
        shard: usize,
        spec: &TableSpec,
        seen: Option<Part>,
    ) -> Result<T> {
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
            Some(shard) if parts.iter().flatten().all(|part| part.cohort.is_some()) => {
                format!("shard {shard} has lost its rows, as one does that restarts")
            }
            _ => "a reset, restore or drop of it has not finished".into(),
        };
        let remedy = "restore, reset or drop it, with `ucx_ps` or with `Client`";
        Err(Error::new(Code::Incomplete, format!("table {name:?} is incomplete: {cause}; {remedy}")))
    }

    pub(super) fn handle(&self, spec: &TableSpec, parts: &[Part]) -> Table {
        let ids = self.shards.iter().zip(parts).map(|(connection, part)| (connection.incarnation(), part.id));
        Table { spec: spec.clone(), ids: ids.collect() }
    }
}

pub(super) fn check_same(part: &Part, spec: &TableSpec) -> Result<()> {
    let TableSpec { name, dimension, optimizer } = &part.spec;
    ensure!(
        part.spec == *spec,
        Conflict,
        "table {name:?} exists with dimension {dimension} and {optimizer:?}"
    );
    Ok(())
}

pub(super) fn no_table(name: &str) -> Error {
    Error::new(Code::NoTable, format!("there is no table {name:?}"))
}
