//! Copies that are tuned for messages.
#![allow(unsafe_code)]

use std::ptr;

/// Code that is known to [`copy`] no more than this stays short, and makes no call.
pub const TINY: usize = 32;
/// Up to this length it is longer, but still makes no call.
pub const SMALL: usize = 64;

/// A function that does what [`copy`] does.
pub type Copier = unsafe fn(*const u8, *mut u8, usize);

/// Up to this length, `memcpy` uses vector registers rather than the processor's string copy.
const VECTORISED: usize = 2048;

/// `memcpy`, with no call for the few bytes that most messages hold.
///
/// # Safety
/// As for [`ptr::copy_nonoverlapping`]; either pointer may be null if `len` is 0.
#[inline(always)]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// Copies the first and the last `T`, which between them cover `len` bytes.
    #[inline(always)]
    unsafe fn ends<T>(from: *const u8, to: *mut u8, len: usize) {
        let last = len - size_of::<T>();
        // SAFETY: `len` is at least one `T`, so both ends lie inside both ranges.
        unsafe {
            ptr::copy_nonoverlapping(from, to, size_of::<T>());
            ptr::copy_nonoverlapping(from.add(last), to.add(last), size_of::<T>());
        }
    }

    // SAFETY: the caller's promise; each arm's `T` is no longer than `len` and at least half of it.
    unsafe {
        match len {
            8..=16 => ends::<u64>(from, to, len),
            65.. if len > VECTORISED => copy_long(from, to, len),
            65.. => ptr::copy_nonoverlapping(from, to, len),
            33.. => ends::<[u128; 2]>(from, to, len),
            17.. => ends::<u128>(from, to, len),
            4..=7 => ends::<u32>(from, to, len),
            2..=3 => ends::<u16>(from, to, len),
            1 => to.write(from.read()),
            0 => {}
        }
    }
}

/// As [`copy`] for more than [`VECTORISED`] bytes, but keeps clear of AMD's string copy. That is slow to fill lines
/// that are not in the cache, can halve the speed at which a ring is written behind it, and is several times slower if
/// `to` lies a few bytes further into its page than `from`, as after a header.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    {
        /// Beyond this length `memcpy` does well, and knows when to go round the caches.
        const CACHED: usize = 2 << 20;
        static BY_VECTORS: std::sync::LazyLock<bool> =
            std::sync::LazyLock::new(|| super::cache::is_amd() && is_x86_feature_detected!("avx2"));
        if len <= CACHED && *BY_VECTORS {
            // SAFETY: the caller's promise, and the processor has the feature.
            return unsafe { copy_by_vectors(from, to, len) };
        }
    }
    // SAFETY: the caller's promise.
    unsafe { ptr::copy_nonoverlapping(from, to, len) }
}

/// Goes forwards through the lines of `to`, two at a time. There are at least two lines' worth of bytes.
#[cfg(all(target_arch = "x86_64", not(miri)))]
#[target_feature(enable = "avx2")]
unsafe fn copy_by_vectors(from: *const u8, to: *mut u8, len: usize) {
    use super::cache::LINE;

    let (mut at, last) = (to.addr().wrapping_neg() % LINE, len - 2 * LINE);
    // SAFETY: the caller's promise, and no step starts after `last`.
    unsafe {
        ptr::copy_nonoverlapping(from, to, LINE);
        while at < last {
            ptr::copy_nonoverlapping(from.add(at), to.add(at), 2 * LINE);
            at += 2 * LINE;
            // Keeps the compiler from turning the loop back into `memcpy`.
            std::arch::asm!("", options(nostack, preserves_flags));
        }
        ptr::copy_nonoverlapping(from.add(last), to.add(last), 2 * LINE);
    }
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
