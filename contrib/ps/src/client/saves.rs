//! Saving tables to a file, and restoring them from one.
//!
//! A restore checks all that it can before it changes any shard. It then empties all of its tables before it fills
//! any, and fills all before it publishes any, so one that fails never leaves a restored table open beside a stale one.

use std::collections::BTreeSet;
use std::path::Path;

use super::listing::Inventory;
use super::loader::{Filling, Scope};
use super::tables::{check_same, no_table};
use super::{Client, Scan, at};
use crate::error::ensure;
use crate::save::Writer;
use crate::store::TABLE_COST;
use crate::{Code, Error, Result, Save};

/// Saves.
impl Client {
    /// Writes every table to the file `path`, with its optimizer's state. An earlier file there is replaced only
    /// once the new one is whole and on disk. Gradients that are only staged are left out.
    ///
    /// Other clients may go on writing. Each table is then saved as a [scan](Self::scan) reads it, and the save is
    /// no [snapshot](Save::is_snapshot).
    ///
    /// # Errors
    /// `Incomplete` if a table is; `NoTable` if there is none, as after all shards have restarted; `Invalid` if
    /// `path` is there and is not a regular file; `System` if it cannot be written; and as for a scan.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<Save> {
        self.save_chosen(path.as_ref(), Ok)
    }

    /// As [`save`](Self::save), for the tables that have these names.
    pub fn save_tables(&mut self, path: impl AsRef<Path>, names: &[impl AsRef<str>]) -> Result<Save> {
        let names: BTreeSet<_> = names.iter().map(AsRef::as_ref).collect();
        self.save_chosen(path.as_ref(), |mut all| {
            names.iter().map(|&name| all.remove_entry(name).ok_or_else(|| no_table(name))).collect()
        })
    }

    /// Takes each table of `save` back to it, on every shard, and creates those that are missing. Returns how many
    /// rows of each were written. Other tables stay as they are, and every client has to open these again.
    ///
    /// # Errors
    /// These change nothing: `Damaged`; `Conflict` if a table exists with another spec; `MemoryLimit` if a shard has
    /// no room; `Invalid` if a row and its state do not fit a slot. If it fails later, as when a shard dies, its
    /// tables are incomplete until it is repeated.
    pub fn restore(&mut self, save: &Save) -> Result<Vec<usize>> {
        self.restore_scope(save, Scope::All)
    }

    /// As [`restore`](Self::restore), but only on the shards that have lost their part of a table. The others keep
    /// their newer rows.
    pub fn restore_lost(&mut self, save: &Save) -> Result<Vec<usize>> {
        self.restore_scope(save, Scope::Lost)
    }

    fn save_chosen(
        &mut self,
        path: &Path,
        choose: impl FnOnce(Inventory) -> Result<Inventory>,
    ) -> Result<Save> {
        let saved = self.inventory().and_then(choose).and_then(|chosen| self.write_save(path, &chosen));
        saved.map_err(|error| error.context(format_args!("cannot save to {path:?}")))
    }

    fn write_save(&mut self, path: &Path, chosen: &Inventory) -> Result<Save> {
        ensure!(!chosen.is_empty(), NoTable, "there are no tables to save");
        let tables = chosen.iter().map(|(name, parts)| {
            let counts: Vec<_> = parts.iter().flatten().map(|listed| listed.rows).collect();
            Ok((self.open_listed(name, parts)?, counts))
        });
        let tables = tables.collect::<Result<Vec<_>>>()?;
        let sizes = tables.iter().map(|(table, counts)| (table.spec.clone(), counts.iter().sum()));
        let mut writer = Writer::create(path, sizes)?;
        for (index, (table, counts)) in tables.iter().enumerate() {
            let pages = Scan::new(self, table, counts)?;
            writer
                .write(index, pages)
                .map_err(|error| error.context(format_args!("table {:?}", table.spec.name)))?;
        }
        let now = self.inventory()?;
        writer.commit(chosen.iter().all(|(name, parts)| now.get(name) == Some(parts)))
    }

    fn restore_scope(&mut self, save: &Save, scope: Scope) -> Result<Vec<usize>> {
        self.check_restore(save, scope).map_err(|error| error.context("nothing was restored"))?;
        self.fill_from(save, scope).map_err(|error| {
            error.context(
                "the restore has not finished, and its tables may be incomplete until it is repeated",
            )
        })
    }

    /// Reads all of the save, and checks that the shards can take it.
    fn check_restore(&mut self, save: &Save, scope: Scope) -> Result<()> {
        let (tables, shards) = (save.tables(), self.shards.len());
        // For each table, how many of its rows belong to each shard.
        let mut shares = vec![vec![0; shards]; tables.len()];
        for (index, (table, shares)) in tables.iter().zip(&mut shares).enumerate() {
            self.check_page_fit(&table.spec)?;
            save.read(index, |page| {
                page.keys.iter().for_each(|&key| shares[self.deployment.shard_of(key)] += 1);
                Ok(())
            })?;
        }
        let inventory = self.inventory()?;
        for shard in 0..shards {
            let (mut for_tables, mut for_rows, mut freed) = (0, 0, 0);
            for (table, shares) in tables.iter().zip(&shares) {
                let spec = &table.spec;
                if let Some(listed) = inventory.get(&spec.name).and_then(|parts| parts[shard].as_ref()) {
                    check_same(&listed.part, spec).map_err(|error| {
                        let (dimension, optimizer) = (spec.dimension, spec.optimizer);
                        let message = format!(
                            "{error}, and the save has {dimension} and {optimizer:?}; to replace it, drop it first"
                        );
                        Error::new(error.code(), message)
                    })?;
                    if scope.keeps(&listed.part) {
                        continue;
                    }
                    freed += listed.rows * spec.row_cost();
                } else {
                    for_tables += TABLE_COST;
                }
                for_rows += shares[shard] * spec.row_cost();
            }
            // A new table may be made before any rows are freed.
            self.check_room(shard, for_tables + for_rows.saturating_sub(freed)).map_err(at(shard))?;
        }
        Ok(())
    }

    fn check_room(&mut self, shard: usize, more: usize) -> Result<()> {
        let counters = self.shards[shard].stats()?.counters;
        let (Some(used), Some(limit)) = (counters.get("memory_bytes"), counters.get("memory_limit")) else {
            return Err(Error::new(Code::Malformed, "it does not say how much memory it has"));
        };
        ensure!(
            more as u64 <= limit.saturating_sub(*used),
            MemoryLimit,
            "{used} of {limit} bytes are used, and the save needs {more} more; raise --memory-limit or add shards"
        );
        Ok(())
    }

    fn fill_from(&mut self, save: &Save, scope: Scope) -> Result<Vec<usize>> {
        let fillings = save.tables().into_iter().map(|table| Filling::begin(self, &table.spec, scope));
        let fillings = fillings.collect::<Result<Vec<_>>>()?;
        let mut counts = vec![0; fillings.len()];
        for (index, (filling, count)) in fillings.iter().zip(&mut counts).enumerate() {
            // This checks the checksums again, in case the file has been overwritten in place.
            save.read(index, |page| {
                *count += filling.put(self, &page.keys, &page.rows, &page.state)?;
                Ok(())
            })?;
        }
        fillings.into_iter().try_for_each(|filling| filling.publish(self).map(drop))?;
        Ok(counts)
    }
}
