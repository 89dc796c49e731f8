//! A shard's tables, by name and by id. An id is never used twice, so a handle to a table that is gone finds none.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use ucp::Context;

use super::table::{Budget, TABLE_COST, Table, TableSpec};
use crate::error::ensure;
use crate::log::Throttle;
use crate::{Code, Error, Result};

/// One shard's part of a table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub id: u64,
    pub spec: TableSpec,
    /// A digest of the runs of all shards that held the table when it was made, or `None` while it is being filled.
    pub cohort: Option<u64>,
}

/// Asks for a table's part.
#[derive(Serialize, Deserialize)]
pub(crate) struct Lookup {
    pub name: String,
    /// The cohort that the client has joined.
    pub cohort: u64,
}

/// Asks for up to `count` parts in the order of their names, from the first that is not below `from`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub from: String,
    pub count: usize,
}

/// A part in a listing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Listed {
    pub part: Part,
    pub rows: usize,
    /// How many times a row has been written.
    pub writes: u64,
}

impl Listed {
    /// The most bytes that one takes in JSON, where a byte of its name may take six.
    pub const LONGEST: usize = 2048;
}

/// Asks to create, replace, publish or drop a table's part.
#[derive(Serialize, Deserialize)]
pub(crate) struct Change {
    pub spec: TableSpec,
    /// The cohort that the client has joined.
    pub cohort: u64,
    /// The part as the client last saw it. One that has changed since is left alone.
    pub seen: Option<Part>,
}

#[derive(Debug, Default)]
struct Index {
    parts: BTreeMap<String, Part>,
    tables: HashMap<u64, Arc<Table>>,
    next_id: u64,
}

#[derive(Debug)]
pub(super) struct Catalog {
    context: Context,
    budget: Arc<Budget>,
    index: RwLock<Index>,
    /// Warnings of tables that lack a part, and of parts that are replaced or dropped.
    losses: Throttle,
    repairs: Throttle,
}

impl Catalog {
    pub fn new(context: &Context, budget: &Arc<Budget>) -> Self {
        let (losses, repairs) = Default::default();
        Self { context: context.clone(), budget: budget.clone(), index: RwLock::default(), losses, repairs }
    }

    pub fn table(&self, id: u64) -> Result<Arc<Table>> {
        self.index.read().tables.get(&id).cloned().ok_or_else(|| {
            Error::new(
                Code::NoTable,
                format!("there is no table with id {id}; if it was reset or restored, and not dropped, open it again"),
            )
        })
    }

    pub fn tables(&self) -> Vec<Arc<Table>> {
        self.index.read().tables.values().cloned().collect()
    }

    pub fn look_up(&self, Lookup { name, cohort }: &Lookup) -> Option<Part> {
        let part = self.index.read().parts.get(name).cloned()?;
        if part.cohort.is_some_and(|ours| ours != *cohort) {
            self.losses.warn(format_args!("table {name:?} is incomplete: another shard has restarted"));
        }
        Some(part)
    }

    pub fn list(&self, Listing { from, count }: Listing) -> Vec<Listed> {
        let index = self.index.read();
        let listed = index.parts.range(from..).take(count).map(|(_, part)| {
            let table = &index.tables[&part.id];
            Listed { part: part.clone(), rows: table.row_count(), writes: table.write_count() }
        });
        listed.collect()
    }

    /// The part of this name, whatever it is like, or else a new one.
    pub fn create(&self, Change { spec, cohort, .. }: Change) -> Result<Part> {
        let mut index = self.index.write();
        match index.parts.get(&spec.name) {
            Some(part) => Ok(part.clone()),
            None => self.insert(&mut index, spec, Some(cohort)),
        }
    }

    pub fn replace(&self, change: Change) -> Result<Part> {
        let mut index = self.index.write();
        check_unchanged(&index, &change)?;
        let part = self.insert(&mut index, change.spec, None)?;
        let former = change.seen.and_then(|former| index.tables.remove(&former.id));
        drop(index);
        let (name, rows) = (&part.spec.name, former.map_or(0, |table| table.row_count()));
        self.repairs.warn(format_args!(
            "a client is resetting, restoring or dropping table {name:?}, which had {rows} rows here"
        ));
        Ok(part)
    }

    pub fn publish(&self, change: Change) -> Result<Part> {
        let mut index = self.index.write();
        check_unchanged(&index, &change)?;
        let Some(part) = index.parts.get_mut(&change.spec.name) else {
            return Err(Error::new(Code::NoTable, format!("there is no table {:?}", change.spec.name)));
        };
        part.cohort = Some(change.cohort);
        Ok(part.clone())
    }

    pub fn remove(&self, change: Change) -> Result<()> {
        let (mut index, name) = (self.index.write(), &change.spec.name);
        check_unchanged(&index, &change)?;
        if let Some(part) = index.parts.remove(name) {
            let _table = index.tables.remove(&part.id);
            drop(index);
            self.budget.refund(TABLE_COST);
            self.repairs.warn(format_args!("a client has dropped table {name:?}"));
        }
        Ok(())
    }

    fn insert(&self, index: &mut Index, spec: TableSpec, cohort: Option<u64>) -> Result<Part> {
        spec.validate()?;
        // A table that takes another's place takes over its charge.
        let cost = if index.parts.contains_key(&spec.name) { 0 } else { TABLE_COST };
        let table =
            self.budget.spend(cost, || Table::new(&self.context, spec.clone(), self.budget.clone()))?;
        let part = Part { id: index.next_id, spec, cohort };
        index.next_id += 1;
        index.tables.insert(part.id, Arc::new(table));
        index.parts.insert(part.spec.name.clone(), part.clone());
        Ok(part)
    }
}

fn check_unchanged(index: &Index, Change { spec, seen, .. }: &Change) -> Result<()> {
    let name = &spec.name;
    ensure!(
        index.parts.get(name) == seen.as_ref(),
        Conflict,
        "another client has created, reset, restored or dropped table {name:?} meanwhile"
    );
    Ok(())
}
