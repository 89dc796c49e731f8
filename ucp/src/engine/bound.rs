//! The operations that are bound to one endpoint, so that its end costs no look at any other's.
//!
//! They form a ring through the table of operations, in the order in which they were bound.

use ucs::slots::Slots;

use super::OpId;
use super::op::Op;

/// An operation's neighbours in its ring, as positions in the table.
#[derive(Clone, Copy, Default)]
pub(crate) struct Neighbours {
    previous: u32,
    next: u32,
}

#[derive(Default)]
pub(crate) struct BoundOps {
    len: u32,
    /// Meaningless while the ring is empty.
    first: u32,
}

#[inline]
fn id_at(ops: &Slots<Op>, position: u32) -> OpId {
    OpId(ops.id_at(position as usize).expect("a bound operation"))
}

#[inline]
fn neighbours(ops: &mut Slots<Op>, position: u32) -> &mut Neighbours {
    let id = id_at(ops, position);
    &mut ops[id.0].neighbours
}

impl BoundOps {
    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn push(&mut self, ops: &mut Slots<Op>, id: OpId) {
        let position = id.index() as u32;
        let mut previous = position;
        if self.is_empty() {
            self.first = position;
        } else {
            previous = std::mem::replace(&mut neighbours(ops, self.first).previous, position);
            neighbours(ops, previous).next = position;
        }
        ops[id.0].neighbours = Neighbours { previous, next: self.first };
        self.len += 1;
    }

    #[inline]
    pub fn remove(&mut self, ops: &mut Slots<Op>, id: OpId) {
        self.len -= 1;
        if !self.is_empty() {
            let Neighbours { previous, next } = ops[id.0].neighbours;
            neighbours(ops, previous).next = next;
            neighbours(ops, next).previous = previous;
            if self.first == id.index() as u32 {
                self.first = next;
            }
        }
    }

    /// Makes the first operation the last, and returns it.
    pub fn rotate(&mut self, ops: &Slots<Op>) -> Option<OpId> {
        let id = (!self.is_empty()).then(|| id_at(ops, self.first))?;
        self.first = ops[id.0].neighbours.next;
        Some(id)
    }
}
