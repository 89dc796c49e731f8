//! The buffers of short unexpected messages, kept for the next ones. The allocator keeps only a few of each size at hand.

/// The most bytes that are kept, and the longest buffer.
const MOST_KEPT: usize = 256 << 10;
const LONGEST: usize = 4 << 10;

#[derive(Default)]
pub(crate) struct Payloads {
    spares: Vec<Vec<u8>>,
    kept: usize,
}

impl Payloads {
    /// A buffer that holds `bytes`, and has room for at most a quarter more.
    #[inline(always)]
    pub fn copy_of(&mut self, bytes: &[u8]) -> Vec<u8> {
        let spare = self.spares.pop().inspect(|spare| self.kept -= spare.capacity());
        let fits = |spare: &Vec<u8>| (bytes.len() + 1..=bytes.len() / 4 * 5).contains(&spare.capacity());
        let mut buffer = spare.filter(fits).unwrap_or_default();
        ucs::mem::refill(&mut buffer, bytes);
        buffer
    }

    /// Takes `buffer` if it is worth keeping.
    #[inline(always)]
    pub fn recycle(&mut self, buffer: &mut Vec<u8>) {
        if buffer.capacity() <= LONGEST && self.kept < MOST_KEPT && self.spares.try_reserve(1).is_ok() {
            self.kept += buffer.capacity();
            self.spares.push(std::mem::take(buffer));
        }
    }
}
