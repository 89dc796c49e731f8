//! Copies that are tuned for messages, and that may race.
//!
//! Other threads and processes can write a region while it is copied, which would make a plain copy undefined. These
//! are made by machine code that the compiler cannot see into, and so count as relaxed atomic accesses to each byte.
//! Under `--cfg atomic_copies` they are just that, so that a sanitizer sees each one and knows that it may race.
#![allow(unsafe_code)]

use std::arch::asm;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU8, Ordering};

/// Code that is known to [`copy`] no more than this stays short, and makes no call.
pub const TINY: usize = 32;
/// Up to this length it is longer, but still makes no call.
pub const SMALL: usize = 64;

/// A function that does what [`copy`] does.
pub type Copier = unsafe fn(*const u8, *mut u8, usize);

/// Up to this length, `memcpy` uses vector registers rather than the processor's string copy.
const VECTORISED: usize = 2048;

/// `memcpy`, with no call for the few bytes that most messages hold. A byte that is written meanwhile is copied
/// either old or new.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`, and the two ranges do not overlap. Either pointer may be
/// null if `len` is 0.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first and the last `$width` bytes, which between them cover all `$len`.
    #[cfg(target_arch = "x86_64")]
    macro_rules! ends {
        ($from:expr, $to:expr, $len:expr, $width:literal, $class:ident, $move:literal, $size:literal) => {
            asm!(
                concat!($move, " {first", $size, "}, [{from}]"),
                concat!($move, " {last", $size, "}, [{from} + {len} - ", $width, "]"),
                concat!($move, " [{to}], {first", $size, "}"),
                concat!($move, " [{to} + {len} - ", $width, "], {last", $size, "}"),
                from = in(reg) $from,
                to = in(reg) $to,
                len = in(reg) $len,
                first = out($class) _,
                last = out($class) _,
                options(nostack, preserves_flags),
            )
        };
    }

    if cfg!(atomic_copies) {
        // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`.
        return unsafe { copy_atomically(from, to, len) };
    }
    // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`, with no overlap. Each arm is long
    // enough for what it moves at either end.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match len {
            8..=16 => ends!(from, to, len, 8, reg, "mov", ""),
            65.. if len > VECTORISED => copy_long(from, to, len),
            65.. => call_unseen(libc::memcpy, from, to, len),
            33.. => {
                ends!(from, to, len, 16, xmm_reg, "movups", "");
                ends!(from.add(16), to.add(16), len - 32, 16, xmm_reg, "movups", "");
            }
            17.. => ends!(from, to, len, 16, xmm_reg, "movups", ""),
            4..=7 => ends!(from, to, len, 4, reg, "mov", ":e"),
            2..=3 => ends!(from, to, len, 2, reg, "mov", ":x"),
            1 => ends!(from, to, len, 1, reg, "mov", ":l"),
            0 => {}
        }
        #[cfg(not(target_arch = "x86_64"))]
        match len {
            0 => {}
            1..=VECTORISED => call_unseen(libc::memcpy, from, to, len),
            _ => copy_long(from, to, len),
        }
    }
}

/// As [`copy`], for ranges that may overlap.
///
/// # Safety
/// `len` bytes are readable at `from` and writable at `to`. Either pointer may be null if `len` is 0.
#[inline]
pub unsafe fn copy_overlapping(from: *const u8, to: *mut u8, len: usize) {
    if cfg!(atomic_copies) {
        // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`.
        unsafe { copy_atomically(from, to, len) }
    } else if len > 0 {
        // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`, and `memmove` allows an overlap.
        unsafe { call_unseen(libc::memmove, from, to, len) }
    }
}

/// # Safety
/// As for [`copy_overlapping`].
unsafe fn copy_atomically(from: *const u8, to: *mut u8, len: usize) {
    for step in 0..len {
        let at = if to.cast_const() < from { step } else { len - 1 - step };
        // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`, and a relaxed load is allowed on
        // read-only pages.
        unsafe {
            let byte = AtomicU8::from_ptr(from.add(at).cast_mut()).load(Ordering::Relaxed);
            AtomicU8::from_ptr(to.add(at)).store(byte, Ordering::Relaxed);
        }
    }
}

/// Calls the C library's `memcpy` or `memmove` as foreign code, which the compiler cannot turn into its own copy.
///
/// # Safety
/// The ranges are as `function` needs them.
#[inline(always)]
unsafe fn call_unseen(
    mut function: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void,
    from: *const u8,
    to: *mut u8,
    len: usize,
) {
    // SAFETY: the empty assembly leaves the address as it is, and the caller's ranges are as `function` needs them.
    unsafe {
        #[expect(clippy::pointers_in_nomem_asm_block, reason = "the address is only hidden")]
        {
            asm!("/* {} */", inout(reg) function, options(pure, nomem, nostack, preserves_flags));
        }
        function(to.cast(), from.cast(), len);
    }
}

/// As [`copy`] for more than [`VECTORISED`] bytes, but keeps clear of AMD's string copy. That is slow to fill lines
/// that are not in the cache, can halve the speed at which a ring is written behind it, and is several times slower if
/// `to` lies a few bytes further into its page than `from`, as after a header.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`, with no overlap.
    unsafe { copier_for(len)(from, to, len) }
}

/// What [`copy`] comes to for this length, for a caller that has many such to make. It takes no other.
#[inline]
pub fn copier_for(len: usize) -> Copier {
    #[cfg(target_arch = "x86_64")]
    {
        /// Beyond this length `memcpy` does well, and knows when to go round the caches.
        const CACHED: usize = 2 << 20;
        static BY_VECTORS: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| super::cache::is_amd() && is_x86_feature_detected!("avx2"));
        if !cfg!(atomic_copies) && (VECTORISED + 1..=CACHED).contains(&len) && *BY_VECTORS {
            return copy_by_vectors;
        }
    }
    match len {
        _ if cfg!(atomic_copies) => copy,
        ..=SMALL => copy,
        // SAFETY: the ranges are as `copy` needs them.
        _ => |from, to, len| unsafe { call_unseen(libc::memcpy, from, to, len) },
    }
}

/// Goes forwards through the lines of `to`, two at a time. There are at least two lines' worth of bytes.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_by_vectors(from: *const u8, to: *mut u8, len: usize) {
    use super::cache::LINE;

    let copy_two_lines = |at: usize| {
        // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`, with no overlap, and no step
        // starts after `last`.
        unsafe {
            asm!(
                "vmovups {0}, [{from}]",
                "vmovups {1}, [{from} + 32]",
                "vmovups {2}, [{from} + 64]",
                "vmovups {3}, [{from} + 96]",
                "vmovups [{to}], {0}",
                "vmovups [{to} + 32], {1}",
                "vmovups [{to} + 64], {2}",
                "vmovups [{to} + 96], {3}",
                out(ymm_reg) _,
                out(ymm_reg) _,
                out(ymm_reg) _,
                out(ymm_reg) _,
                from = in(reg) from.add(at),
                to = in(reg) to.add(at),
                options(nostack, preserves_flags),
            );
        }
    };
    let (mut at, last) = (to.addr().wrapping_neg() % LINE, len - 2 * LINE);
    copy_two_lines(0);
    while at < last {
        copy_two_lines(at);
        at += 2 * LINE;
    }
    copy_two_lines(last);
    std::arch::x86_64::_mm256_zeroupper();
}

/// Makes `buffer`, which keeps its allocation or gets one even for no bytes, hold just `bytes`.
#[inline(always)]
pub fn refill(buffer: &mut Vec<u8>, bytes: &[u8]) {
    buffer.clear();
    if bytes.len() >= buffer.capacity() {
        std::hint::cold_path();
        buffer.reserve_exact(bytes.len() + 1);
    }
    // SAFETY: the buffer has room for the bytes, and is not where they are.
    unsafe {
        copy(bytes.as_ptr(), buffer.as_mut_ptr(), bytes.len());
        buffer.set_len(bytes.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_copy_at_any_alignment_moves_those_bytes_and_no_more() {
        let from: Vec<u8> = (1..=251).cycle().take(2 * VECTORISED).collect();
        for (start, extra) in
            (0..=64).flat_map(|start| [1, 63, 64, 127, 128, 129].map(|extra| (start, extra)))
        {
            let (len, mut to) = (VECTORISED + extra, vec![0; 2 * VECTORISED]);
            let mut expected = to.clone();
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            // SAFETY: both are longer than that.
            unsafe { copy(from[3..].as_ptr(), to[start..].as_mut_ptr(), len) };
            assert_eq!(to, expected);
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[test]
    fn a_copy_by_vectors_moves_those_bytes_and_no_more() {
        let from: Vec<u8> = (1..=251).cycle().take(700).collect();
        let copier: Copier = if is_x86_feature_detected!("avx2") { copy_by_vectors } else { copy };
        for (start, len) in (0..=64).flat_map(|start| [128, 129, 255, 600].map(|len| (start, len))) {
            let (mut to, mut expected) = ([0; 700], [0; 700]);
            expected[start..][..len].copy_from_slice(&from[..len]);
            // SAFETY: both are longer than that.
            unsafe { copier(from.as_ptr(), to[start..].as_mut_ptr(), len) };
            assert_eq!(to, expected);
        }
    }

    #[test]
    fn a_copy_of_any_small_length_moves_those_bytes_and_no_more() {
        let from: Vec<u8> = (1..=80).collect();
        for len in 0..=70 {
            let mut to = [0; 80];
            // SAFETY: both arrays are longer than `len`.
            unsafe { copy(from.as_ptr(), to.as_mut_ptr(), len) };
            assert_eq!(to[..len], from[..len]);
            assert!(to[len..].iter().all(|&byte| byte == 0));
        }
    }
}
