//! Hints to the processor's caches, and a copy that goes round them.
//!
//! None changes what any thread reads. On processors other than x86-64 the hints do nothing.
#![allow(unsafe_code)]

#[cfg(all(target_arch = "x86_64", not(miri)))]
use x86_64 as arch;

/// The bytes that move between caches as one.
pub const LINE: usize = 64;

/// Whether this processor is AMD's.
pub fn is_amd() -> bool {
    arch::is_amd()
}

/// Whether this processor takes a line back from another core's cache far more slowly than it reaches memory.
///
/// AMD's do, a line at a time. A writer then gains if its reader [evicts](evict) what it has read, or by [`stream`].
pub fn reclaims_slowly() -> bool {
    is_amd() && can_evict()
}

/// Whether [`evict`] may be called.
pub fn can_evict() -> bool {
    arch::can_evict()
}

/// Starts to fetch the line at `place`, which may be any address.
#[inline(always)]
pub fn prefetch(place: *const u8) {
    arch::prefetch(place);
}

/// The same, for the line `AHEAD` bytes past `place`, which is about to be written.
#[inline(always)]
pub fn claim<const AHEAD: usize>(place: *const u8) {
    arch::claim::<AHEAD>(place);
}

/// Ends a load of memory that another core is about to write, so that a polling loop has only one under way.
/// Several would take the line from the writer in mid-write, and all but the first would then be undone.
#[inline(always)]
pub fn end_look() {
    arch::end_look();
}

/// Starts to put the line at `place` out of every cache.
///
/// # Safety
/// It is mapped, and [`can_evict`] holds.
#[inline(always)]
pub unsafe fn evict(place: *const u8) {
    // SAFETY: the caller knows that `place` is mapped, and that the processor can evict.
    unsafe { arch::evict(place) }
}

/// As `copy`, but whole lines go straight to memory. They are there before any later store.
///
/// # Safety
/// As for `copy`.
pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let head = len.min(to.addr().wrapping_neg() % LINE);
    let tail = len - (len - head) % LINE;
    // SAFETY: the three parts make up the range, and the middle one is whole lines of `to`.
    unsafe {
        arch::stream_lines(from.add(head), to.add(head), tail - head);
        super::copy(from.add(tail), to.add(tail), len - tail);
        super::copy(from, to, head);
    }
}

#[cfg(all(target_arch = "x86_64", not(miri)))]
mod x86_64 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    pub fn is_amd() -> bool {
        __cpuid(0).ebx.to_le_bytes() == *b"Auth"
    }

    pub fn can_evict() -> bool {
        const CLFLUSHOPT: u32 = 1 << 23;
        __cpuid(0).eax >= 7 && __cpuid_count(7, 0).ebx & CLFLUSHOPT != 0
    }

    #[inline(always)]
    pub fn prefetch(place: *const u8) {
        // SAFETY: a prefetch never faults, and every x86-64 has SSE.
        unsafe { _mm_prefetch(place.cast(), _MM_HINT_T0) }
    }

    #[inline(always)]
    pub fn claim<const AHEAD: usize>(place: *const u8) {
        // SAFETY: it never faults, and a processor that lacks it does nothing.
        unsafe {
            asm!("prefetchw [{} + {}]", in(reg) place, const AHEAD, options(nostack, readonly, preserves_flags))
        }
    }

    #[inline(always)]
    pub fn end_look() {
        // SAFETY: every x86-64 has SSE2.
        unsafe { _mm_lfence() }
    }

    #[inline(always)]
    pub unsafe fn evict(place: *const u8) {
        // SAFETY: the caller knows that `place` is mapped, and that the processor has the instruction.
        unsafe { asm!("clflushopt [{}]", in(reg) place, options(nostack, readonly, preserves_flags)) }
    }

    #[inline(always)]
    pub unsafe fn stream_lines(from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: both hold `len` bytes, and `to` is aligned; the fence ends the weak order of the stores. The loads
        // are assembly because another thread may write the source meanwhile.
        unsafe {
            for offset in (0..len).step_by(super::LINE) {
                asm!(
                    "movups {a}, [{from}]",
                    "movups {b}, [{from} + 16]",
                    "movups {c}, [{from} + 32]",
                    "movups {d}, [{from} + 48]",
                    "movntps [{to}], {a}",
                    "movntps [{to} + 16], {b}",
                    "movntps [{to} + 32], {c}",
                    "movntps [{to} + 48], {d}",
                    from = in(reg) from.add(offset),
                    to = in(reg) to.add(offset),
                    a = out(xmm_reg) _,
                    b = out(xmm_reg) _,
                    c = out(xmm_reg) _,
                    d = out(xmm_reg) _,
                    options(nostack, preserves_flags),
                );
            }
            _mm_sfence();
        }
    }
}

#[cfg(not(all(target_arch = "x86_64", not(miri))))]
mod arch {
    pub use crate::mem::copy as stream_lines;

    pub fn is_amd() -> bool {
        false
    }

    pub fn can_evict() -> bool {
        false
    }

    pub fn prefetch(_: *const u8) {}

    pub fn claim<const AHEAD: usize>(_: *const u8) {}

    pub fn end_look() {}

    pub unsafe fn evict(_: *const u8) {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_streamed_copy_at_any_alignment_moves_those_bytes_and_no_more() {
        let from: Vec<u8> = (1..=255).cycle().take(400).collect();
        for (start, len) in
            (0..=LINE).flat_map(|start| [0, 1, 63, 64, 65, 127, 128, 300].map(|len| (start, len)))
        {
            let (mut to, mut expected) = ([0; 400], [0; 400]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            // SAFETY: both are longer than that.
            unsafe { stream(from[3..].as_ptr(), to[start..].as_mut_ptr(), len) };
            assert_eq!(to, expected);
        }
    }
}
