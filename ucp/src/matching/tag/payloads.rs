//! The buffers of unexpected messages, kept for the next ones.
//!
//! The allocator keeps only a few of each size at hand, and gives the pages of a burst back to the kernel, which has to clear
//! them for the next.

/// The most bytes that are kept while messages come, and once they have stopped.
const MOST_KEPT: (usize, usize) = (16 << 20, 256 << 10);
const LONGEST: usize = 1 << 20;

#[derive(Default)]
pub(crate) struct Payloads {
    spares: Vec<Vec<u8>>,
    kept: usize,
}

impl Payloads {
    /// A buffer that holds `bytes`.
    #[inline(always)]
    pub fn copy_of(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut buffer = self.spare(bytes.len());
        ucs::mem::refill(&mut buffer, bytes);
        buffer
    }

    /// An empty buffer. If it has any room, that is for `len` bytes and at most a quarter more.
    #[inline(always)]
    pub fn spare(&mut self, len: usize) -> Vec<u8> {
        self.pop().filter(|spare| (len..=len / 4 * 5).contains(&spare.capacity())).unwrap_or_default()
    }

    /// Takes `buffer` if it is worth keeping.
    #[inline(always)]
    pub fn recycle(&mut self, buffer: &mut Vec<u8>) {
        if buffer.capacity() <= LONGEST && self.kept < MOST_KEPT.0 && self.spares.try_reserve(1).is_ok() {
            self.kept += buffer.capacity();
            buffer.clear();
            self.spares.push(std::mem::take(buffer));
        }
    }

    /// Frees all but a few, since messages have stopped or memory is short.
    #[cold]
    pub fn shrink(&mut self) {
        if self.kept > MOST_KEPT.1 {
            while self.kept > MOST_KEPT.1 && self.pop().is_some() {}
            self.spares.shrink_to_fit();
        }
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<Vec<u8>> {
        self.spares.pop().inspect(|spare| self.kept -= spare.capacity())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_kept_within_bounds_and_freed_later() {
        let mut payloads = Payloads::default();
        (0..1000).for_each(|_| payloads.recycle(&mut vec![1; 1 << 16]));
        assert_eq!(payloads.kept, MOST_KEPT.0);
        let spare = payloads.spare(60_000);
        assert_eq!((spare.len(), spare.capacity()), (0, 1 << 16));
        assert_eq!(payloads.spare(1000).capacity(), 0);
        payloads.shrink();
        assert_eq!(payloads.kept, MOST_KEPT.1);
    }
}
