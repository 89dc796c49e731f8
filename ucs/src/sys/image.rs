//! The program or shared library that this code was loaded from.
#![allow(unsafe_code)]

use std::path::PathBuf;

/// The file that holds this code.
pub(crate) fn path() -> Option<PathBuf> {
    super::maps::file_at(path as fn() -> _ as usize)
}

/// Whether the program has rights that its user lacks, and so must not trust the user's files.
pub(crate) fn is_privileged() -> bool {
    // SAFETY: `getauxval` only reads what the kernel gave the process.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}
