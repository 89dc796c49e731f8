//! What the pages under a span allow.

use std::ops::Range;

use parking_lot::Mutex;
use rangemap::RangeMap;

use super::{Access, Span};
use crate::Result;
use crate::sys::maps;

/// The rights that every page of `span` can give, at this moment. An empty span allows everything.
///
/// # Errors
/// [`Status::InvalidAddress`](crate::Status::InvalidAddress) if any byte is not mapped. It needs `/proc`.
pub fn allowed(span: Span) -> Result<Access> {
    Ok(by_mapping(span)?.into_iter().fold(Access::all(), |rights, (_, access)| rights & access))
}

/// The same for its pages that can be touched at all. If others are only reserved, there is also a way to check those.
///
/// # Errors
/// As for [`allowed`].
pub fn allowed_once_committed(span: Span) -> Result<(Access, Option<Reserved>)> {
    let (reserved, committed): (Vec<_>, _) =
        by_mapping(span)?.into_iter().map(|it| it.1).partition(Access::is_empty);
    Ok((
        committed.into_iter().fold(Access::all(), Access::intersection),
        reserved.first().map(|_| Reserved::default()),
    ))
}

fn by_mapping(span: Span) -> Result<Vec<(Range<usize>, Access)>> {
    let range = span.address()..span.end();
    if maps::is_plainly_writable(&range) {
        return Ok(vec![(range, Access::all())]);
    }
    let access = |mapping: &maps::Mapping| match (mapping.writable, mapping.readable) {
        (true, _) => Access::all(),
        (false, true) => Access::WRITING.complement(),
        (false, false) => Access::empty(),
    };
    Ok(maps::covering(range)?.into_iter().map(|it| (it.range.clone(), access(&it))).collect())
}

/// Addresses that were reserved, and the rights that they were last seen with.
#[derive(Default)]
pub struct Reserved(Mutex<RangeMap<usize, Access>>);

impl Reserved {
    /// Whether `span` has been committed with `right`. Pages are taken to keep a right that they were seen with.
    #[cold]
    pub fn allows(&self, span: Span, right: Access) -> bool {
        let (mut known, range) = (self.0.lock(), span.address()..span.end());
        let allows = |known: &RangeMap<usize, Access>| {
            known.gaps(&range).next().is_none() && known.overlapping(&range).all(|(_, it)| it.contains(right))
        };
        allows(&known)
            || by_mapping(span).is_ok_and(|mappings| {
                known.extend(mappings);
                allows(&known)
            })
    }
}
