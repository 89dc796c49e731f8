//! One shard's part of a table, and the memory that all tables may use.
//!
//! A write first finds or makes all of its rows, which alone can fail, and then changes them under one lock. Rows are
//! numbered in the order in which they were made, and none is ever removed, so a scan can go by number.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hashbrown::{HashMap, HashSet};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use ucp::Context;
use zerocopy::IntoBytes;
use zerocopy::native_endian::{F32, U64};

use crate::error::ensure;
use crate::rpc::{Gather, Rows, SharedRows};
use crate::{Code, Error, Result};

/// What a row costs besides its values: its entry in the index, its key and its stamp.
const ROW_OVERHEAD: usize = 48;
const LARGEST_DIMENSION: usize = Rows::CHUNK / size_of::<f32>();
/// The most bytes in a page of a scan, unless one row has more. It bounds how long a scan holds up writes.
const LONGEST_PAGE: usize = 256 << 10;
/// What a table costs besides its rows. Its last chunk may be all but empty.
pub(crate) const TABLE_COST: usize = Rows::CHUNK;

/// How a gradient `g` changes a weight `w`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Optimizer {
    /// `w -= rate * g`.
    Sgd {
        /// The learning rate.
        rate: f32,
    },
    /// `sum += g * g; w -= rate * g / (sqrt(sum) + epsilon)`, with a sum for each weight.
    Adagrad {
        /// The learning rate.
        rate: f32,
        /// Above 0.
        epsilon: f32,
    },
}

/// What a table is created with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TableSpec {
    /// Its name, of 1 to 255 bytes.
    pub name: String,
    /// How many `f32`s a row has.
    pub dimension: usize,
    /// How gradients are applied.
    pub optimizer: Optimizer,
}

impl TableSpec {
    /// A table whose rows start as zeros.
    pub fn new(name: impl Into<String>, dimension: usize, optimizer: Optimizer) -> Self {
        Self { name: name.into(), dimension, optimizer }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let Self { name, dimension, optimizer } = self;
        ensure!((1..=255).contains(&name.len()), Invalid, "a table's name has 1 to 255 bytes");
        ensure!(
            (1..=LARGEST_DIMENSION).contains(dimension),
            Invalid,
            "a table's dimension is 1 to {LARGEST_DIMENSION}, not {dimension}"
        );
        let is_sound = match *optimizer {
            Optimizer::Sgd { rate } => rate.is_finite(),
            Optimizer::Adagrad { rate, epsilon } => rate.is_finite() && epsilon.is_finite() && epsilon > 0.0,
        };
        ensure!(is_sound, Invalid, "{optimizer:?} needs finite numbers, and any epsilon above 0");
        Ok(())
    }

    pub(crate) fn row_len(&self) -> usize {
        self.dimension * size_of::<f32>()
    }

    /// The bytes of a row and of its optimizer's state.
    pub(crate) fn full_row_len(&self) -> usize {
        self.row_len() + self.state_len() * size_of::<f32>()
    }

    pub(crate) fn row_cost(&self) -> usize {
        self.full_row_len() + ROW_OVERHEAD
    }

    /// The most rows in a page of a scan.
    pub(crate) fn page_rows(&self) -> usize {
        (LONGEST_PAGE / (size_of::<u64>() + self.full_row_len())).max(1)
    }

    /// How many numbers the optimizer keeps for a row: none for SGD, and a sum for each weight for Adagrad.
    pub fn state_len(&self) -> usize {
        if matches!(self.optimizer, Optimizer::Adagrad { .. }) { self.dimension } else { 0 }
    }
}

/// A limit on memory, and how much of it is used.
#[derive(Debug)]
pub(super) struct Budget {
    pub limit: usize,
    used: AtomicUsize,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    /// Charges `bytes` for what `make` makes, unless that fails.
    pub fn spend<T>(&self, bytes: usize, make: impl FnOnce() -> Result<T>) -> Result<T> {
        let charge = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= self.limit);
        self.used.try_update(Ordering::Relaxed, Ordering::Relaxed, charge).map_err(|used| {
            let message = format!(
                "the memory limit is reached: {used} of {} bytes are used, and this needs {bytes} more; \
                 raise --memory-limit or add shards",
                self.limit
            );
            Error::new(Code::MemoryLimit, message)
        })?;
        make().inspect_err(|_| self.refund(bytes))
    }

    pub fn refund(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Ordering::Relaxed);
    }
}

/// Its locks are taken in the order of its fields.
#[derive(Debug)]
pub(super) struct Table {
    pub spec: TableSpec,
    /// Its rows count against this until it is dropped.
    budget: Arc<Budget>,
    index: RwLock<HashMap<u64, usize>>,
    /// Each row's key.
    keys: Mutex<Vec<u64>>,
    /// The optimizer's, row after row.
    state: Mutex<Vec<f32>>,
    rows: SharedRows,
}

impl Table {
    pub fn new(context: &Context, spec: TableSpec, budget: Arc<Budget>) -> Result<Self> {
        let rows = Arc::new(RwLock::new(Rows::new(context, spec.row_len())?));
        let (index, keys, state) = Default::default();
        Ok(Self { spec, budget, index, keys, state, rows })
    }

    pub fn row_count(&self) -> usize {
        self.index.read().len()
    }

    /// How many times a row has been written.
    pub fn write_count(&self) -> u64 {
        self.rows.read().clock()
    }

    /// The keys of `count` rows from number `first` on, then their values, and then their optimizer's state.
    pub fn page(&self, first: usize, count: usize) -> Result<Vec<u8>> {
        let (keys, state, rows) = (self.keys.lock(), self.state.lock(), self.rows.read());
        let (total, most) = (keys.len(), self.spec.page_rows());
        ensure!(
            first <= total && count <= most.min(total - first),
            Malformed,
            "malformed scan: {count} rows from {first} on, of {total}, with at most {most} in a page"
        );
        let (row_len, state_len) = (self.spec.row_len(), self.spec.state_len());
        let mut page = vec![0; count * (size_of::<u64>() + self.spec.full_row_len())];
        let (key_room, room) = page.split_at_mut(count * size_of::<u64>());
        let (row_room, state_room) = room.split_at_mut(count * row_len);
        key_room.copy_from_slice(keys[first..][..count].as_bytes());
        (first..).zip(row_room.chunks_exact_mut(row_len)).for_each(|(row, room)| rows.read(row, room));
        state_room.copy_from_slice(state[first * state_len..][..count * state_len].as_bytes());
        Ok(page)
    }

    pub fn gather(&self, keys: &[U64]) -> Gather {
        Gather::new(&self.rows, self.find(keys))
    }

    /// A loop of look-ups alone lets their cache misses overlap.
    fn find(&self, keys: &[U64]) -> Vec<Option<usize>> {
        let index = self.index.read();
        keys.iter().map(|key| index.get(&key.get()).copied()).collect()
    }

    /// Each key's row. Those that are missing are made as zeros, all of them or none.
    pub fn resolve(&self, keys: &[U64]) -> Result<Vec<usize>> {
        if let Some(rows) = self.find(keys).into_iter().collect() {
            return Ok(rows);
        }
        let (mut index, mut row_keys) = (self.index.write(), self.keys.lock());
        let new: HashSet<_> =
            keys.iter().map(|key| key.get()).filter(|key| !index.contains_key(key)).collect();
        let (count, state_len) = (index.len() + new.len(), self.spec.state_len());
        self.budget.spend(new.len() * self.spec.row_cost(), || {
            let mut state = self.state.lock();
            let has_room = index.try_reserve(new.len()).is_ok()
                && row_keys.try_reserve(new.len()).is_ok()
                && state.try_reserve(new.len() * state_len).is_ok();
            ensure!(has_room, MemoryLimit, "the host is out of memory");
            self.rows.write().grow(count)?;
            state.resize(count * state_len, 0.0);
            Ok(())
        })?;
        let row_of = |key: &U64| {
            *index.entry(key.get()).or_insert_with(|| {
                row_keys.push(key.get());
                row_keys.len() - 1
            })
        };
        Ok(keys.iter().map(row_of).collect())
    }

    /// Overwrites rows, each with `width` of the `values`: its own, and then any state. With none, its optimizer
    /// starts afresh.
    pub fn put(&self, targets: &[usize], values: &[F32], width: usize) {
        let (mut state, mut rows, state_len) = (self.state.lock(), self.rows.write(), self.spec.state_len());
        for (&row, values) in targets.iter().zip(values.chunks_exact(width)) {
            let (values, given) = values.split_at(self.spec.dimension);
            rows.write(row, values.as_bytes());
            match &mut state[row * state_len..][..state_len] {
                state if given.is_empty() => state.fill(0.0),
                state => state.as_mut_bytes().copy_from_slice(given.as_bytes()),
            }
        }
    }

    pub fn update(&self, targets: &[usize], gradients: &[F32]) {
        let dimension = self.spec.dimension;
        let (mut state, mut rows, mut weights) =
            (self.state.lock(), self.rows.write(), vec![0f32; dimension]);
        for (&row, gradient) in targets.iter().zip(gradients.chunks_exact(dimension)) {
            rows.read(row, weights.as_mut_bytes());
            let pairs = weights.iter_mut().zip(gradient.iter().map(|it| it.get()));
            match self.spec.optimizer {
                Optimizer::Sgd { rate } => pairs.for_each(|(weight, slope)| *weight -= rate * slope),
                Optimizer::Adagrad { rate, epsilon } => {
                    for ((weight, slope), sum) in pairs.zip(&mut state[row * dimension..]) {
                        *sum += slope * slope;
                        *weight -= rate * slope / (sum.sqrt() + epsilon);
                    }
                }
            }
            rows.write(row, weights.as_bytes());
        }
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        self.budget.refund(self.row_count() * self.spec.row_cost());
    }
}
