//! Listing tables. A shard lists its parts a slot-full at a time, so there may be any number of them.

use std::collections::BTreeMap;

use super::{Client, Table, at};
use crate::store::{Listed, Listing};
use crate::{Op, Result, TableSpec};

/// A table, as the shards or a [`Save`](crate::Save) have it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TableInfo {
    /// What it was created with.
    pub spec: TableSpec,
    /// How many keys have a row.
    pub rows: usize,
    /// Whether it can be opened. If not, `rows` counts what is left of it.
    pub is_whole: bool,
}

/// For each table's name, each shard's part.
pub(super) type Inventory = BTreeMap<String, Vec<Option<Listed>>>;

/// Listing.
impl Client {
    /// Every table that any shard has a part of, in the order of their names.
    pub fn list_tables(&mut self) -> Result<Vec<TableInfo>> {
        let describe = |client: &Self, (name, parts): (String, Vec<Option<Listed>>)| {
            Some(TableInfo {
                spec: parts.iter().flatten().next()?.part.spec.clone(),
                rows: parts.iter().flatten().map(|listed| listed.rows).sum(),
                is_whole: client.open_listed(&name, &parts).is_ok(),
            })
        };
        Ok(self.inventory()?.into_iter().filter_map(|table| describe(self, table)).collect())
    }

    pub(super) fn inventory(&mut self) -> Result<Inventory> {
        let (shards, count) = (self.shards.len(), self.options.shape.capacity / Listed::LONGEST);
        let mut inventory = Inventory::new();
        for shard in 0..shards {
            let mut next = Some(String::new());
            while let Some(from) = next {
                let some = self.list(shard, from, count)?;
                // No name lies between another and that with a zero byte added.
                next = some.get(count - 1).map(|last| format!("{}\0", last.part.spec.name));
                for listed in some {
                    let parts = inventory.entry(listed.part.spec.name.clone());
                    parts.or_insert_with(|| vec![None; shards])[shard] = Some(listed);
                }
            }
        }
        Ok(inventory)
    }

    pub(super) fn list(&mut self, shard: usize, from: String, count: usize) -> Result<Vec<Listed>> {
        self.shards[shard].call_json(Op::List as u32, &Listing { from, count }).map_err(at(shard))
    }

    pub(super) fn open_listed(&self, name: &str, parts: &[Option<Listed>]) -> Result<Table> {
        self.open_parts(name, parts.iter().map(|listed| Some(listed.as_ref()?.part.clone())).collect())
    }
}
