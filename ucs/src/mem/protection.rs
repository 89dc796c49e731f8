//! What the pages under a span allow.

use super::{Access, Span};
use crate::Result;
use crate::sys::maps;

/// The rights that every page of `span` can give, at this moment. An empty span allows everything.
///
/// # Errors
/// [`Status::InvalidAddress`](crate::Status::InvalidAddress) if any byte is not mapped. It needs `/proc`.
pub fn allowed(span: Span) -> Result<Access> {
    let mut rights = Access::all();
    for mapping in maps::covering(span.address()..span.end())? {
        if !mapping.writable {
            rights -= Access::WRITING;
            if !mapping.readable {
                rights = Access::empty();
            }
        }
    }
    Ok(rights)
}
