//! The program and its shared libraries.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ops::Range;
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

/// Whether the program itself has a segment among `pages`.
pub(crate) fn program_has(pages: &Range<usize>) -> bool {
    /// The program comes first, so either answer ends the search.
    unsafe extern "C" fn look(object: *mut libc::dl_phdr_info, _: usize, pages: *mut c_void) -> c_int {
        // SAFETY: the linker gives an object with so many headers, and the range from below.
        let (base, headers, pages) = unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            ((*object).dlpi_addr as usize, headers, &*pages.cast::<Range<usize>>())
        };
        let is_found = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).any(|header| {
            let start = base.wrapping_add(header.p_vaddr as usize);
            start < pages.end && pages.start < start + header.p_memsz as usize
        });
        if is_found { 1 } else { -1 }
    }

    // SAFETY: the callback gets what it expects, and only reads it.
    unsafe { libc::dl_iterate_phdr(Some(look), std::ptr::from_ref(pages).cast_mut().cast()) == 1 }
}
