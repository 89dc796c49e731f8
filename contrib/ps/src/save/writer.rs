//! Writing a save. It gets its name only when it is whole and on disk, so until then an earlier one stays as it was.

use std::io::ErrorKind;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use atomic_write_file::AtomicWriteFile;
use crc32fast::Hasher;

use super::Save;
use super::header::Manifest;
use crate::error::ensure;
use crate::{Page, Result, TableSpec};

/// A save under way. Dropping it discards it.
pub(crate) struct Writer {
    path: PathBuf,
    file: AtomicWriteFile,
    manifest: Manifest,
    header_len: usize,
}

impl Writer {
    /// Begins a save of tables that have these numbers of rows.
    pub fn create(path: &Path, tables: impl Iterator<Item = (TableSpec, usize)>) -> Result<Self> {
        // A rename would replace a link rather than the file that it names, and a device or a pipe as well.
        let target = match path.canonicalize() {
            Ok(target) => {
                ensure!(target.is_file(), Invalid, "it exists, and is not a regular file");
                target
            }
            Err(error) if error.kind() == ErrorKind::NotFound => {
                ensure!(!path.is_symlink(), Invalid, "it is a link to a file that does not exist");
                let is_directory = path.as_os_str().as_encoded_bytes().ends_with(b"/");
                ensure!(!is_directory, Invalid, "it names a directory, and a save is one file");
                path.to_owned()
            }
            Err(error) => return Err(error.into()),
        };
        let (manifest, header_len) = Manifest::lay_out(tables)?;
        let file = AtomicWriteFile::options().read(true).open(target)?;
        Ok(Self { path: path.to_owned(), file, manifest, header_len })
    }

    /// Writes all the rows of table number `index`.
    pub fn write(&mut self, index: usize, pages: impl Iterator<Item = Result<Page>>) -> Result<()> {
        let entry = &mut self.manifest.tables[index];
        let (mut offsets, mut hashers, mut rows) = (entry.offsets, <[Hasher; 3]>::default(), 0);
        for page in pages {
            let page = page?;
            for ((bytes, offset), hasher) in page.columns().into_iter().zip(&mut offsets).zip(&mut hashers) {
                self.file.write_all_at(bytes, *offset)?;
                hasher.update(bytes);
                *offset += bytes.len() as u64;
            }
            rows += page.keys.len();
        }
        assert_eq!(rows, entry.rows, "a table has as many rows as it was laid out with");
        entry.crc32 = hashers.map(Hasher::finalize);
        Ok(())
    }

    /// Puts the save in its place, once every table has been written.
    pub fn commit(mut self, is_snapshot: bool) -> Result<Save> {
        self.manifest.snapshot = is_snapshot;
        self.file.write_all_at(&self.manifest.to_header(self.header_len)?, 0)?;
        let file = self.file.try_clone()?;
        self.file.commit()?;
        Ok(Save { path: self.path, file, manifest: self.manifest })
    }
}
