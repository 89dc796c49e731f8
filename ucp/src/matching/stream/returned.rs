//! Bytes that receives have given back, by their positions in the stream.
//!
//! Whatever the order in which receives are dropped, their bytes are read again in the order in which they were sent.

use std::collections::{BTreeMap, VecDeque};

#[derive(Default)]
pub(crate) struct Returned {
    runs: BTreeMap<u64, VecDeque<u8>>,
    len: usize,
    /// For a receive whose bytes are not neighbours in the stream, under the position of its first: where in its
    /// buffer each later run starts, and that run's position.
    jumps: BTreeMap<u64, Vec<(usize, u64)>>,
}

impl Returned {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn insert(&mut self, position: u64, bytes: VecDeque<u8>) {
        self.len += bytes.len();
        self.runs.insert(position, bytes);
    }

    /// Takes the earliest run.
    pub fn pop(&mut self) -> Option<(u64, VecDeque<u8>)> {
        self.runs.pop_first().inspect(|(_, bytes)| self.len -= bytes.len())
    }

    /// Notes that a receive which has `filled` bytes takes more from `position`. `first` is that of its first byte.
    pub fn note_run(&mut self, first: &mut u64, filled: usize, position: u64) {
        if filled == 0 {
            *first = position;
            return;
        }
        let (offset, start) =
            self.jumps.get(first).and_then(|jumps| jumps.last().copied()).unwrap_or((0, *first));
        if start + (filled - offset) as u64 != position {
            self.jumps.entry(*first).or_default().push((filled, position));
        }
    }

    /// Takes back all the `bytes` of the receive whose first was at `first`.
    pub fn restore(&mut self, first: u64, mut bytes: Vec<u8>) {
        for (offset, position) in self.jumps.remove(&first).into_iter().flatten().rev() {
            self.insert(position, bytes.split_off(offset).into());
        }
        self.insert(first, bytes.into());
    }
}
