//! The program or shared library that this code was loaded from.
#![allow(unsafe_code)]

use std::path::PathBuf;

/// The file that holds this code.
pub(crate) fn path() -> Option<PathBuf> {
    let here = path as fn() -> _ as usize;
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().find_map(|line| {
        let (start, end) = line.split_once(' ')?.0.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&here).then(|| Some(line[line.find('/')?..].into()))?
    })
}

/// Whether the program has rights that its user lacks, and so must not trust the user's files.
pub(crate) fn is_privileged() -> bool {
    // SAFETY: `getauxval` only reads what the kernel gave the process.
    unsafe { libc::getauxval(libc::AT_SECURE) != 0 }
}
