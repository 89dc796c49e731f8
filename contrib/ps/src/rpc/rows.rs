//! Rows in registered memory, which responses are gathered from.
//!
//! A row never moves, and carries the time of its last write. So a transfer needs no lock while it is under way:
//! when it is over, the stamps tell whether what it read can have been torn.

use std::sync::Arc;

use parking_lot::RwLock;
use ucp::{Access, Context, MapOptions, Region};

use crate::Result;
use crate::error::ensure;

/// [`Rows`] that handlers and responses share.
pub type SharedRows = Arc<RwLock<Rows>>;

/// A growing array of rows of one length, which no peer can reach by itself.
#[derive(Debug)]
pub struct Rows {
    context: Context,
    row_len: usize,
    /// A chunk has 2 to the power of this many rows.
    chunk_shift: u32,
    chunks: Vec<Region>,
    /// Read-only, and as long as a whole number of rows.
    zeros: Region,
    /// Counts writes.
    clock: u64,
    /// For each row, the clock at its last write.
    stamps: Vec<u64>,
}

impl Rows {
    /// The most memory that is registered at a time, and so the longest row.
    pub const CHUNK: usize = 2 << 20;

    /// No rows yet, of `row_len` bytes each.
    ///
    /// # Errors
    /// `Invalid` for a length of 0, or over [`CHUNK`](Self::CHUNK).
    pub fn new(context: &Context, row_len: usize) -> Result<Self> {
        ensure!((1..=Self::CHUNK).contains(&row_len), Invalid, "a row cannot have {row_len} bytes");
        let zeros = vec![0u8; (64usize << 10).next_multiple_of(row_len)];
        Ok(Self {
            zeros: context.map_read_only(zeros, MapOptions::new().access(Access::LOCAL_READ))?,
            context: context.clone(),
            row_len,
            chunk_shift: (Self::CHUNK / row_len).ilog2(),
            chunks: Vec::new(),
            clock: 0,
            stamps: Vec::new(),
        })
    }

    /// Adds zeroed rows until there are `count`.
    ///
    /// # Errors
    /// If the memory cannot be had.
    pub fn grow(&mut self, count: usize) -> Result<()> {
        let options = MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE);
        while self.chunks.len() << self.chunk_shift < count {
            self.chunks.push(self.context.allocate(self.row_len << self.chunk_shift, options)?);
        }
        self.stamps.resize(count.max(self.stamps.len()), 0);
        Ok(())
    }

    /// Copies a row out.
    ///
    /// # Panics
    /// If there is no such row, or `out` has another length.
    pub fn read(&self, row: usize, out: &mut [u8]) {
        assert!(row < self.stamps.len() && out.len() == self.row_len);
        let (chunk, offset) = self.place(row);
        chunk.read(offset, out).expect("a row lies inside its chunk");
    }

    /// Overwrites a row.
    ///
    /// # Panics
    /// If there is no such row, or `bytes` has another length.
    pub fn write(&mut self, row: usize, bytes: &[u8]) {
        assert_eq!(bytes.len(), self.row_len);
        self.clock += 1;
        self.stamps[row] = self.clock;
        let (chunk, offset) = self.place(row);
        chunk.write(offset, bytes).expect("a row lies inside its chunk");
    }

    #[inline]
    fn place(&self, row: usize) -> (&Region, usize) {
        (&self.chunks[row >> self.chunk_shift], (row & ((1 << self.chunk_shift) - 1)) * self.row_len)
    }

    pub(super) fn clock(&self) -> u64 {
        self.clock
    }
}

/// Rows that lie side by side.
#[derive(Clone, Copy, Debug)]
struct Run {
    /// `None` for rows of zeros.
    first: Option<usize>,
    count: usize,
}

/// The rows that make up a response, with neighbours coalesced.
#[derive(Debug)]
pub struct Gather {
    pub(super) rows: SharedRows,
    runs: Vec<Run>,
    pub(super) len: usize,
}

impl Gather {
    /// The `wanted` rows in order, with zeros for each `None`.
    ///
    /// # Panics
    /// If one of them does not exist.
    pub fn new(shared: &SharedRows, wanted: impl ExactSizeIterator<Item = Option<usize>>) -> Self {
        let rows = shared.read();
        let (len, zero_rows) = (wanted.len() * rows.row_len, rows.zeros.len() / rows.row_len);
        let mut runs = Vec::<Run>::with_capacity(wanted.len());
        for row in wanted {
            assert!(row.is_none_or(|row| row < rows.stamps.len()), "row {row:?} does not exist");
            let continues = |run: &&mut Run| match (run.first, row) {
                (Some(first), Some(row)) => {
                    first + run.count == row && (first ^ row) >> rows.chunk_shift == 0
                }
                (None, None) => run.count < zero_rows,
                _ => false,
            };
            match runs.last_mut().filter(continues) {
                Some(run) => run.count += 1,
                None => runs.push(Run { first: row, count: 1 }),
            }
        }
        Self { rows: shared.clone(), runs, len }
    }

    pub(super) fn mean_run(&self) -> usize {
        self.len / self.runs.len().max(1)
    }

    /// Each run's region, offset there, and length.
    pub(super) fn pieces<'a>(&'a self, rows: &'a Rows) -> impl Iterator<Item = (&'a Region, usize, usize)> {
        self.runs.iter().map(|run| {
            let (region, offset) = run.first.map_or((&rows.zeros, 0), |row| rows.place(row));
            (region, offset, run.count * rows.row_len)
        })
    }

    pub(super) fn copy_to(&self, out: &mut [u8]) {
        let (rows, mut at) = (self.rows.read(), 0);
        for (region, offset, len) in self.pieces(&rows) {
            region.read(offset, &mut out[at..at + len]).expect("a run lies inside its region");
            at += len;
        }
    }

    /// Whether any of its rows has been written since the [`Rows::clock`] was `then`.
    pub(super) fn written_since(&self, then: u64) -> bool {
        let rows = self.rows.read();
        let stamps = |run: &Run| run.first.map_or(&[][..], |first| &rows.stamps[first..][..run.count]);
        rows.clock != then && self.runs.iter().flat_map(stamps).any(|&stamp| stamp > then)
    }
}
