//! Rows in registered memory, which responses are gathered from.
//!
//! A row never moves, and carries the time of its last write. So a transfer needs no lock while it is under way:
//! when it is over, the stamps tell whether what it read can have been torn.

use std::sync::Arc;

use parking_lot::RwLock;
use ucp::{Access, Context, GatherList, MapOptions, Region};

use crate::Result;
use crate::error::ensure;

/// Positions among the regions of [`Rows`].
const ZEROS: usize = 0;
const FIRST_CHUNK: usize = 1;

/// [`Rows`] that handlers and responses share.
pub type SharedRows = Arc<RwLock<Rows>>;

/// A growing array of rows of one length, which no peer can reach by itself.
#[derive(Debug)]
pub struct Rows {
    context: Context,
    row_len: usize,
    /// A chunk has 2 to the power of this many rows.
    chunk_shift: u32,
    /// The zeros, which are read-only and as long as a whole number of rows, and then each chunk.
    regions: Arc<Vec<Region>>,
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
        let zeros = context.map_read_only(zeros, MapOptions::new().access(Access::LOCAL_READ))?;
        Ok(Self {
            context: context.clone(),
            row_len,
            chunk_shift: (Self::CHUNK / row_len).ilog2(),
            regions: Arc::new(vec![zeros]),
            clock: 0,
            stamps: Vec::new(),
        })
    }

    /// Adds zeroed rows until there are `count`.
    ///
    /// # Errors
    /// If the memory cannot be had.
    pub fn grow(&mut self, count: usize) -> Result<()> {
        let options = MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE).huge_pages(true);
        while (self.regions.len() - FIRST_CHUNK) << self.chunk_shift < count {
            let chunk = self.context.allocate(self.row_len << self.chunk_shift, options)?;
            Arc::make_mut(&mut self.regions).push(chunk);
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
        self.regions[chunk].read(offset, out).expect("a row lies inside its chunk");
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
        self.regions[chunk].write(offset, bytes).expect("a row lies inside its chunk");
    }

    /// A row's region, and its offset there.
    #[inline]
    fn place(&self, row: usize) -> (usize, usize) {
        (FIRST_CHUNK + (row >> self.chunk_shift), (row & ((1 << self.chunk_shift) - 1)) * self.row_len)
    }

    /// Where the `wanted` rows lie, with neighbours coalesced.
    fn list(&self, wanted: &[Option<usize>]) -> GatherList {
        let mut list = GatherList::with_capacity(self.regions.clone(), wanted.len());
        let (zeros_len, mut zeros_at) = (self.regions[ZEROS].len(), 0);
        for &row in wanted {
            let (region, offset) = row.map_or((ZEROS, zeros_at), |row| self.place(row));
            list.push(region, offset, self.row_len).expect("a row lies inside its region");
            zeros_at = if row.is_none() { (zeros_at + self.row_len) % zeros_len } else { 0 };
        }
        list
    }

    /// How many writes there have been.
    pub(crate) fn clock(&self) -> u64 {
        self.clock
    }
}

/// The rows that make up a response.
#[derive(Debug)]
pub struct Gather {
    pub(super) rows: SharedRows,
    wanted: Vec<Option<usize>>,
    pub(super) len: usize,
}

impl Gather {
    /// The `wanted` rows in order, with zeros for each `None`.
    ///
    /// # Panics
    /// If one of them does not exist.
    pub fn new(shared: &SharedRows, wanted: Vec<Option<usize>>) -> Self {
        let rows = shared.read();
        let missing = wanted.iter().flatten().find(|&&row| row >= rows.stamps.len());
        assert!(missing.is_none(), "row {missing:?} does not exist");
        Self { rows: shared.clone(), len: wanted.len() * rows.row_len, wanted }
    }

    pub(super) fn list(&self) -> GatherList {
        self.rows.read().list(&self.wanted)
    }

    /// Whether any of its rows has been written since the [`Rows::clock`] was `then`.
    pub(super) fn written_since(&self, then: u64) -> bool {
        let rows = self.rows.read();
        rows.clock != then && self.wanted.iter().flatten().any(|&row| rows.stamps[row] > then)
    }
}
