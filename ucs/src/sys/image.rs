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

/// The position of the loaded object that has a segment among `pages`. The program, which is never unloaded, is at 0.
pub(crate) fn object_at(pages: &Range<usize>) -> Option<usize> {
    unsafe extern "C" fn look(object: *mut libc::dl_phdr_info, _: usize, search: *mut c_void) -> c_int {
        // SAFETY: the linker gives an object with so many headers, and the pair from below.
        let (base, headers, (pages, position)) = unsafe {
            let headers = std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            ((*object).dlpi_addr as usize, headers, &mut *search.cast::<(&Range<usize>, usize)>())
        };
        let is_found = headers.iter().filter(|header| header.p_type == libc::PT_LOAD).any(|header| {
            let start = base.wrapping_add(header.p_vaddr as usize);
            start < pages.end && pages.start < start + header.p_memsz as usize
        });
        *position += usize::from(!is_found);
        is_found.into()
    }

    let mut search = (pages, 0_usize);
    // SAFETY: the callback gets what it expects.
    (unsafe { libc::dl_iterate_phdr(Some(look), (&raw mut search).cast()) } != 0).then_some(search.1)
}
