//! Copies to and from a region in another process of this host, which the kernel makes.
//!
//! Each one first reads the region's mark in its owner. That shows that the process is the owner, that the region is
//! still mapped, and that the key has its true bounds and rights.
#![allow(unsafe_code)]

use std::ops::Range;

use ucs::mem::Span;
use ucs::sys::cma::{self, Fault};
use ucs::sys::visitors::Visitors;

use super::{Cursor, Direction, Section};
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
    let (rest, remote) = (data.rest()?, key.address() + offset + data.offset() as u64);
    let local = rest.slice(0, rest.len().min(CHUNK));
    data.skip(local.len());
    copy(visitors, key, [(local, remote)], direction)
}

/// The same for `runs` of a batch whose rights have been checked, and whose region is the host's.
pub(crate) fn copy_runs(
    visitors: &Visitors,
    section: &Section,
    runs: Range<usize>,
    direction: Direction,
) -> Option<Result<(), Fault>> {
    copy(visitors, &section.key, section.pairs(runs), direction)
}

/// Each of `pairs` has promised bytes, and their address in the key's region.
fn copy(
    visitors: &Visitors,
    key: &RemoteKey,
    pairs: impl IntoIterator<Item = (Span, u64)>,
    direction: Direction,
) -> Option<Result<(), Fault>> {
    let packed = &key.0.packed;
    let pid = packed.shared?.pid;
    let copy = || {
        let mut mark = [0; size_of::<u64>()];
        // SAFETY: the mark's room is ours, and the data is promised. The owner has offered the range, and once it has
        // shown the mark it waits for this visit before it takes that back.
        let copied = unsafe {
            cma::read(pid, [(Span::of_mut(&mut mark), packed.mark)])?;
            match direction {
                _ if u64::from_ne_bytes(mark) != packed.mark_value() => return Err(Fault::BadAddress),
                Direction::Put => cma::write(pid, pairs),
                Direction::Get => cma::read(pid, pairs),
            }
        };
        // Pages that cannot be pinned, such as a driver's, are good all the same.
        if copied == Err(Fault::BadAddress) { Ok(None) } else { copied.map(Some) }
    };
    visitors.visit(packed.region, copy)?.transpose()
}
