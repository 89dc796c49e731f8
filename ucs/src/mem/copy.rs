//! Copies that are tuned for messages.
#![allow(unsafe_code)]

use std::ptr;

/// Code that is known to [`copy`] no more than this stays short, and makes no call.
pub const TINY: usize = 32;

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
            65.. if len > VECTORISED && (1..64).contains(&(to.addr().wrapping_sub(from.addr()) % 4096)) => {
                copy_in_steps(from, to, len)
            }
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

/// As [`copy`], but keeps clear of the string copy. On AMD's processors that is slow to fill lines that are not in the
/// cache, and several times slower if `to` lies a few bytes further into its page than `from`, as after a header.
///
/// # Safety
/// As for `copy`.
#[inline(never)]
pub unsafe fn copy_in_steps(from: *const u8, to: *mut u8, len: usize) {
    for offset in (0..len).step_by(VECTORISED) {
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from.add(offset), to.add(offset), VECTORISED.min(len - offset)) };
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
    fn a_long_copy_to_a_few_bytes_further_into_a_page_is_whole() {
        let mut pages: Vec<u8> = (0..=250).cycle().take(5 * 4096).collect();
        let (to, len) = (2 * 4096 + 13, 2 * VECTORISED + 7);
        let mut expected = pages.clone();
        expected.copy_within(..len, to);
        let start = pages.as_mut_ptr();
        // SAFETY: the two ranges lie apart in the vector.
        unsafe { copy(start, start.add(to), len) };
        assert_eq!(pages, expected);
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
