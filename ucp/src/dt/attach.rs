//! Copies to and from a region in another process of this host, which the kernel makes.
//!
//! Each one first reads the region's mark in its owner. That shows that the process is the owner, that the region is
//! still mapped, and that the key has its true bounds and rights.
#![allow(unsafe_code)]

use ucs::mem::Span;
use ucs::sys::cma::{self, Fault};
use ucs::sys::visitors::Visitors;

use super::{Cursor, Direction};
use crate::mem::RemoteKey;

/// The most that one copy moves, and so that an unmap or an abort waits for.
const CHUNK: usize = 1 << 20;

/// Moves the next chunk of contiguous `data`, which starts at `offset` in the key's region and has been checked against the
/// key. `None` if the owner has too many visitors, or the kernel cannot reach those pages. A region that is not mapped
/// gives `BadAddress`.
pub(crate) fn copy_next(
    visitors: &Visitors,
    (key, offset): (&RemoteKey, u64),
    data: &mut Cursor,
    direction: Direction,
) -> Option<Result<(), Fault>> {
    let (packed, rest) = (&key.0.packed, data.rest()?);
    let (pid, local) = (packed.shared?.pid, rest.slice(0, rest.len().min(CHUNK)));
    let remote = packed.base + offset + data.offset() as u64;
    data.skip(local.len());
    let copy = || {
        let mut mark = [0; size_of::<u64>()];
        // SAFETY: the mark's room is ours, and the data is promised. The owner has offered the range, and once it has
        // shown the mark it waits for this visit before it takes that back.
        let copied = unsafe {
            cma::read(pid, packed.mark, Span::of_mut(&mut mark))?;
            match direction {
                _ if u64::from_ne_bytes(mark) != packed.mark_value() => return Err(Fault::BadAddress),
                Direction::Put => cma::write(pid, local, remote),
                Direction::Get => cma::read(pid, remote, local),
            }
        };
        // Pages that cannot be pinned, such as a driver's, are good all the same.
        if copied == Err(Fault::BadAddress) { Ok(None) } else { copied.map(Some) }
    };
    visitors.visit(packed.region, copy)?.transpose()
}
