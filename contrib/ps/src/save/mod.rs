//! A file of saved tables. It knows nothing of shards, and is read a page at a time.

mod header;
mod writer;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;

use self::header::{COLUMNS, Manifest};
pub(crate) use self::writer::Writer;
use crate::error::ensure;
use crate::{Code, Error, Page, Result, TableInfo};

/// Tables that [`Client::save`](crate::Client::save) has written, for [`restore`](crate::Client::restore).
///
/// It is a safetensors file, with the tensors `NAME/keys`, `NAME/rows` and, for Adagrad, `NAME/state`. The handle
/// keeps the file open, so a later save to the same path does not disturb it.
#[derive(Debug)]
pub struct Save {
    path: PathBuf,
    file: File,
    manifest: Manifest,
}

impl Save {
    /// Opens a save, and checks its header and its length. The rest is checked as it is restored or
    /// [verified](Self::verify).
    ///
    /// # Errors
    /// `Damaged`; `Invalid` for another version, or for what is not a regular file; `System` if it cannot be read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let open = || {
            ensure!(path.metadata()?.is_file(), Invalid, "it is not a regular file");
            let file = File::open(path)?;
            Ok(Self { path: path.to_owned(), manifest: Manifest::read(&file)?, file })
        };
        open().map_err(of(path))
    }

    /// Its tables.
    pub fn tables(&self) -> Vec<TableInfo> {
        let tables = self.manifest.tables.iter();
        tables.map(|entry| TableInfo { spec: entry.spec.clone(), rows: entry.rows, is_whole: true }).collect()
    }

    /// Whether nobody wrote to its tables while they were saved, so that all of its rows are of one moment.
    pub fn is_snapshot(&self) -> bool {
        self.manifest.snapshot
    }

    /// Narrows the handle to the tables that have these names. The file stays as it is.
    ///
    /// # Errors
    /// `NoTable` if it lacks one.
    pub fn select(mut self, names: &[impl AsRef<str>]) -> Result<Self> {
        let mut names: BTreeSet<_> = names.iter().map(AsRef::as_ref).collect();
        self.manifest.tables.retain(|entry| names.remove(entry.spec.name.as_str()));
        match names.first() {
            Some(name) => Err(of(&self.path)(Error::new(Code::NoTable, format!("it has no table {name:?}")))),
            None => Ok(self),
        }
    }

    /// Reads all of its tables, and checks them against their checksums.
    ///
    /// # Errors
    /// `Damaged`; `System` if it cannot be read.
    pub fn verify(&self) -> Result<()> {
        (0..self.manifest.tables.len()).try_for_each(|index| self.read(index, |_| Ok(())))
    }

    /// Gives `take` the pages of table number `index`. They are known to be right only once this has succeeded.
    pub(crate) fn read(&self, index: usize, mut take: impl FnMut(&Page) -> Result<()>) -> Result<()> {
        let (entry, of_file) = (&self.manifest.tables[index], of(&self.path));
        let (mut offsets, mut hashers, most) =
            (entry.offsets, <[Hasher; 3]>::default(), entry.spec.page_rows());
        for first in (0..entry.rows).step_by(most) {
            let mut page = Page::zeroed(&entry.spec, most.min(entry.rows - first));
            for ((bytes, offset), hasher) in
                page.columns_mut().into_iter().zip(&mut offsets).zip(&mut hashers)
            {
                self.file.read_exact_at(bytes, *offset).map_err(|error| of_file(error.into()))?;
                hasher.update(bytes);
                *offset += bytes.len() as u64;
            }
            take(&page)?;
        }
        for ((hasher, crc32), column) in hashers.into_iter().zip(entry.crc32).zip(COLUMNS) {
            if hasher.finalize() != crc32 {
                let name = &entry.spec.name;
                let message =
                    format!("it is damaged: the checksum of the {column} of table {name:?} does not match");
                return Err(of_file(Error::new(Code::Damaged, message)));
            }
        }
        Ok(())
    }
}

fn of(path: &Path) -> impl Fn(Error) -> Error {
    move |error| error.context(format_args!("{path:?}"))
}
