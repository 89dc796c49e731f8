//! The requests that are bound to one endpoint, so that its end costs no look at any other's.
//!
//! They form a ring through the request table, in the order in which they were bound.

use super::{RequestId, Requests};

/// A request's neighbours in its ring, as positions in the table.
#[derive(Clone, Copy, Default)]
pub(super) struct Neighbours {
    previous: u32,
    next: u32,
}

#[derive(Default)]
pub(crate) struct BoundRequests {
    len: u32,
    /// Meaningless while the ring is empty.
    first: u32,
}

#[inline]
fn neighbours(requests: &mut Requests, position: u32) -> &mut Neighbours {
    let id = requests.id_at(position);
    &mut requests[id].neighbours
}

impl BoundRequests {
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn push(&mut self, requests: &mut Requests, id: RequestId) {
        let position = id.index() as u32;
        let mut previous = position;
        if self.is_empty() {
            self.first = position;
        } else {
            previous = std::mem::replace(&mut neighbours(requests, self.first).previous, position);
            neighbours(requests, previous).next = position;
        }
        requests[id].neighbours = Neighbours { previous, next: self.first };
        self.len += 1;
    }

    #[inline]
    pub(super) fn remove(&mut self, requests: &mut Requests, id: RequestId) {
        self.len -= 1;
        if !self.is_empty() {
            let Neighbours { previous, next } = requests[id].neighbours;
            neighbours(requests, previous).next = next;
            neighbours(requests, next).previous = previous;
            if self.first == id.index() as u32 {
                self.first = next;
            }
        }
    }

    pub fn iter<'a>(&self, requests: &'a Requests) -> impl Iterator<Item = RequestId> + use<'a> {
        let positions =
            std::iter::successors(Some(self.first), |&at| Some(requests[requests.id_at(at)].neighbours.next));
        let positions = (!self.is_empty()).then_some(positions).into_iter().flatten();
        positions.take(self.len()).map(|position| requests.id_at(position))
    }
}
