//! Reading a whole table, a page at a time.
//!
//! A shard numbers its rows as it makes them, so a scan is a range of numbers for each shard, and the shard keeps
//! nothing for it.

use std::ops::Range;

use zerocopy::IntoBytes;

use super::{Client, Table, at};
use crate::{Code, Error, Op, Result, TableSpec};

/// Some of a table's rows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Page {
    /// The keys.
    pub keys: Vec<u64>,
    /// A row for each key.
    pub rows: Vec<f32>,
    /// The optimizer's [state](TableSpec::state_len) for each key: Adagrad's sums, and nothing for SGD.
    pub state: Vec<f32>,
}

impl Page {
    pub(crate) fn zeroed(spec: &TableSpec, count: usize) -> Self {
        let [rows, state] = [spec.dimension, spec.state_len()].map(|len| vec![0.0; count * len]);
        Self { keys: vec![0; count], rows, state }
    }

    /// The bytes of its keys, rows and state.
    pub(crate) fn columns(&self) -> [&[u8]; 3] {
        [self.keys.as_bytes(), self.rows.as_bytes(), self.state.as_bytes()]
    }

    pub(crate) fn columns_mut(&mut self) -> [&mut [u8]; 3] {
        [self.keys.as_mut_bytes(), self.rows.as_mut_bytes(), self.state.as_mut_bytes()]
    }
}

/// The [pages](Page) of a table, from [`Client::scan`]. It ends after an error.
#[derive(Debug)]
#[must_use = "it reads nothing until it is iterated"]
pub struct Scan<'a> {
    client: &'a mut Client,
    table: &'a Table,
    page_rows: usize,
    /// For each shard, the numbers of the rows that are still to come.
    unread: Vec<Range<usize>>,
}

impl<'a> Scan<'a> {
    /// A scan of the first rows of each shard, as many as `counts` says.
    pub(super) fn new(client: &'a mut Client, table: &'a Table, counts: &[usize]) -> Result<Self> {
        let page_rows = client.check_page_fit(&table.spec)?;
        Ok(Self { client, table, page_rows, unread: counts.iter().map(|&count| 0..count).collect() })
    }

    fn read(&mut self, shard: usize) -> Result<Page> {
        let (connection, unread) = (&mut self.client.shards[shard], &mut self.unread[shard]);
        let count = unread.len().min(self.page_rows);
        let request = [self.table.id_at(shard, connection)?, unread.start as u64, count as u64];
        let response = connection.call(Op::Scan as u32, request.as_bytes())?;
        let (mut page, mut offset) = (Page::zeroed(&self.table.spec, count), 0);
        for column in page.columns_mut() {
            response.read(offset, column)?;
            offset += column.len();
        }
        unread.start += count;
        Ok(page)
    }
}

impl Iterator for Scan<'_> {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Result<Page>> {
        let shard = self.unread.iter().position(|rows| !rows.is_empty())?;
        Some(self.read(shard).map_err(at(shard)).inspect_err(|_| self.unread.clear()))
    }
}

/// Scanning.
impl Client {
    /// Reads every row that a table has now, once, with its optimizer's state, and in no order of keys.
    ///
    /// Other clients may go on writing. Each row is then whole, and as it was when its page was read.
    ///
    /// # Errors
    /// `NoTable`, here or for a page, if the table has been reset, restored or dropped; `Invalid` if a row and its
    /// state do not fit a slot.
    pub fn scan<'a>(&'a mut self, table: &'a Table) -> Result<Scan<'a>> {
        table.check_shard_count(self.shards.len())?;
        let name = &table.spec.name;
        let counts = (0..self.shards.len()).map(|shard| {
            let id = table.id_at(shard, &self.shards[shard]).map_err(at(shard))?;
            let listed = self.list(shard, name.clone(), 1)?.pop().filter(|listed| listed.part.id == id);
            listed.map(|listed| listed.rows).ok_or_else(|| {
                let message =
                    format!("table {name:?} has been reset, restored or dropped since it was opened");
                Error::new(Code::NoTable, message)
            })
        });
        let counts = counts.collect::<Result<Vec<_>>>()?;
        Scan::new(self, table, &counts)
    }

    /// How many rows with their state a page has, so that it fits a slot.
    pub(super) fn check_page_fit(&self, spec: &TableSpec) -> Result<usize> {
        let most = self.check_fit(spec.full_row_len()).map_err(|error| {
            error.context(format_args!("table {:?}, with its optimizer's state", spec.name))
        })?;
        Ok(most.min(spec.page_rows()))
    }
}
