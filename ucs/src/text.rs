//! Text files as editors save them.
//!
//! Whatever the file had, the text has no byte-order mark, and each of its lines ends in a line feed alone.

use std::fs;
use std::path::Path;

use crate::{Error, Result};

/// The text of the file at `path`.
///
/// # Errors
/// If it cannot be read.
pub fn read(path: &Path) -> Result<String> {
    let unreadable = |cause| Error::os(format_args!("cannot read {}", path.display()), cause);
    fs::read(path).map(|bytes| decode(&bytes)).map_err(unreadable)
}

/// Reads UTF-16 if it has that byte-order mark, and otherwise UTF-8. Any other bytes become U+FFFD.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&Vec::from_iter(bytes.as_chunks().0.iter().copied().map(unit)))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n")
}
