//! The header of a save, which is a safetensors file.
//!
//! A table has the tensors `NAME/keys`, `NAME/rows` and, if its optimizer keeps any, `NAME/state`. The metadata has a
//! manifest in JSON, with each table's spec and each tensor's CRC-32, and the manifest's own CRC-32. A header is
//! accepted only if its tensors are just those that the manifest describes.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::fs::File;
use std::os::unix::fs::FileExt;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use serde::{Deserialize, Serialize};

use crate::error::ensure;
use crate::{Code, Error, Result, TableSpec};

const FORMAT: &str = "rucx-ps";
const VERSION: &str = "1";
/// The longest JSON that safetensors reads.
const LONGEST_JSON: usize = 100_000_000;
/// The JSON follows its length.
const JSON_AT: usize = size_of::<u64>();
/// The tensors of a table, in the order of a page's columns.
pub(super) const COLUMNS: [&str; 3] = ["keys", "rows", "state"];

const _: () = assert!(cfg!(target_endian = "little"), "tensors are written as they lie in memory");

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub snapshot: bool,
    pub tables: Vec<Entry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Entry {
    #[serde(flatten)]
    pub spec: TableSpec,
    pub rows: usize,
    /// For each column.
    pub crc32: [u32; 3],
    /// Where each column starts in the file.
    #[serde(skip)]
    pub offsets: [u64; 3],
}

impl Entry {
    /// The name, type and shape of a column's tensor, if it has one.
    fn tensor(&self, column: usize) -> Option<(String, Dtype, Vec<usize>)> {
        let (dtype, shape) = match (column, self.spec.state_len()) {
            (0, _) => (Dtype::U64, vec![self.rows]),
            (1, _) => (Dtype::F32, vec![self.rows, self.spec.dimension]),
            (_, 0) => return None,
            (_, len) => (Dtype::F32, vec![self.rows, len]),
        };
        Some((format!("{}/{}", self.spec.name, COLUMNS[column]), dtype, shape))
    }
}

impl Manifest {
    /// Gives each column its place, behind a header that has room for any checksums. Returns the header's length.
    pub fn lay_out(tables: impl Iterator<Item = (TableSpec, usize)>) -> Result<(Self, usize)> {
        let tables = tables.map(|(spec, rows)| Entry { spec, rows, crc32: [u32::MAX; 3], offsets: [0; 3] });
        let mut manifest = Self { snapshot: false, tables: tables.collect() };
        let metadata = manifest.metadata()?;
        let json_len = serde_json::to_vec(&metadata)?.len().next_multiple_of(size_of::<u64>());
        ensure!(json_len <= LONGEST_JSON, Invalid, "there are too many tables for one file");
        manifest.locate(&metadata, JSON_AT + json_len)?;
        Ok((manifest, JSON_AT + json_len))
    }

    /// The header, padded to the `len` that it was [laid out](Self::lay_out) with.
    pub fn to_header(&self, len: usize) -> Result<Vec<u8>> {
        let mut header = ((len - JSON_AT) as u64).to_le_bytes().to_vec();
        serde_json::to_writer(&mut header, &self.metadata()?)?;
        assert!(header.len() <= len, "the header was laid out with the longest values");
        header.resize(len, b' ');
        Ok(header)
    }

    /// Reads a file's header, and checks all but the tensors' bytes.
    pub fn read(file: &File) -> Result<Self> {
        let (file_len, mut start) = (file.metadata()?.len(), [0; JSON_AT + 1]);
        ensure!(
            file_len >= start.len() as u64,
            Damaged,
            "it has only {file_len} bytes, and so is not a save"
        );
        file.read_exact_at(&mut start, 0)?;
        let [json_len @ .., first] = start;
        let json_len = u64::from_le_bytes(json_len) as usize;
        ensure!(
            first == b'{' && json_len <= LONGEST_JSON,
            Damaged,
            "it is damaged or not a save: it does not start as a safetensors file does"
        );
        let header_len = JSON_AT + json_len;
        ensure!(header_len as u64 <= file_len, Damaged, "it is damaged: it ends within its header");
        let mut json = vec![0; json_len];
        file.read_exact_at(&mut json, JSON_AT as u64)?;
        let metadata: Metadata = serde_json::from_slice(&json).map_err(bad_header)?;

        let field = |name| metadata.metadata().as_ref()?.get(name).map(String::as_str);
        ensure!(
            field("format") == Some(FORMAT),
            Damaged,
            "it is a safetensors file, but not a save of tables"
        );
        let version = field("version").ok_or_else(|| bad_header("it has no version"))?;
        ensure!(
            version == VERSION,
            Invalid,
            "it has version {:?}, and this release reads version {VERSION}; use the release that wrote it",
            ucs::log::escape(version)
        );
        let text = field("manifest").filter(|&text| field("manifest_crc32") == Some(&checksum(text)));
        let text = text.ok_or_else(|| bad_header("the manifest does not match its checksum"))?;
        let mut manifest: Self = serde_json::from_str(text).map_err(bad_header)?;
        manifest.tables.iter().try_for_each(|entry| entry.spec.validate()).map_err(bad_header)?;
        manifest.locate(&metadata, header_len)?;
        let len = header_len.saturating_add(metadata.data_len());
        ensure!(
            file_len == len as u64,
            Damaged,
            "it is damaged: it has {file_len} bytes, and should have {len}"
        );
        Ok(manifest)
    }

    fn metadata(&self) -> Result<Metadata> {
        // All keys come first, so that every tensor is aligned.
        let columns =
            (0..COLUMNS.len()).flat_map(|column| self.tables.iter().filter_map(move |it| it.tensor(column)));
        let mut end = 0;
        let tensors = columns.map(|(name, dtype, shape)| {
            let start = end;
            end += shape.iter().product::<usize>() * (dtype.bitsize() / 8);
            (name, TensorInfo { dtype, shape, data_offsets: (start, end) })
        });
        let text = serde_json::to_string(self)?;
        let fields = [
            ("format", FORMAT),
            ("version", VERSION),
            ("manifest", &text),
            ("manifest_crc32", &checksum(&text)),
        ];
        let fields = HashMap::from(fields.map(|(name, value)| (name.to_owned(), value.to_owned())));
        Metadata::new(Some(fields), tensors.collect())
            .map_err(|error| Error::new(Code::Invalid, error.to_string()))
    }

    /// Finds each column among the tensors, which follow a header of `header_len` bytes.
    fn locate(&mut self, metadata: &Metadata, header_len: usize) -> Result<()> {
        let mut unclaimed: HashSet<_> = metadata.offset_keys().into_iter().collect();
        for entry in &mut self.tables {
            for column in 0..COLUMNS.len() {
                let Some((name, dtype, shape)) = entry.tensor(column) else { continue };
                let info = metadata.info(&name).filter(|it| it.dtype == dtype && it.shape == shape);
                let Some(info) = info.filter(|_| unclaimed.remove(&name)) else {
                    return Err(bad_header(format_args!("the tensor {name} is not as the manifest says")));
                };
                entry.offsets[column] = header_len.saturating_add(info.data_offsets.0) as u64;
            }
        }
        let stray = unclaimed.into_iter().min();
        stray.map_or(Ok(()), |name| Err(bad_header(format_args!("the tensor {name} is not in the manifest"))))
    }
}

fn checksum(manifest: &str) -> String {
    format!("{:08x}", crc32fast::hash(manifest.as_bytes()))
}

fn bad_header(cause: impl Display) -> Error {
    Error::new(Code::Damaged, format!("its header is damaged: {}", ucs::log::escape(cause.to_string())))
}
