//! The words that a device wants before it touches registered memory.

use smallvec::SmallVec;

/// A registration's keys: one word, or one for each chunk where it was registered in chunks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key {
    /// Where the first chunk starts.
    base: u64,
    chunk_len: u64,
    words: SmallVec<[u32; 2]>,
}

impl Key {
    /// The most chunks that a key has.
    pub const MAX_CHUNKS: usize = 64;

    /// One word for all addresses.
    pub fn whole(word: u32) -> Self {
        Self { base: 0, chunk_len: u64::MAX, words: SmallVec::from_slice(&[word]) }
    }

    /// One word for each `chunk_len` bytes from `base`. `None` for empty chunks, or none, or too many.
    pub fn chunked(base: u64, chunk_len: u64, words: &[u32]) -> Option<Self> {
        (chunk_len > 0 && (1..=Self::MAX_CHUNKS).contains(&words.len())).then(|| Self {
            base,
            chunk_len,
            words: SmallVec::from_slice(words),
        })
    }

    /// The word for `address`, and how many bytes from there it covers at most.
    #[inline]
    pub fn at(&self, address: u64) -> Option<(u32, usize)> {
        let offset = address.checked_sub(self.base)?;
        let (chunk, within) = if offset < self.chunk_len {
            (0, offset)
        } else {
            (offset / self.chunk_len, offset % self.chunk_len)
        };
        Some((*self.words.get(chunk as usize)?, (self.chunk_len - within) as usize))
    }

    /// Appends the key to `out`.
    pub fn pack(&self, out: &mut Vec<u8>) {
        out.push(self.words.len() as u8);
        out.extend(self.base.to_le_bytes());
        out.extend(self.chunk_len.to_le_bytes());
        out.extend(self.words.iter().flat_map(|word| word.to_le_bytes()));
    }

    /// Takes a packed key off the front of `bytes`.
    pub fn unpack(bytes: &mut &[u8]) -> Option<Self> {
        let (&count, rest) = bytes.split_first()?;
        let (base, rest) = rest.split_first_chunk()?;
        let (chunk_len, rest) = rest.split_first_chunk()?;
        let (words, rest) = rest.split_at_checked(usize::from(count) * size_of::<u32>())?;
        let words: SmallVec<[u32; 2]> = words.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
        *bytes = rest;
        Self::chunked(u64::from_le_bytes(*base), u64::from_le_bytes(*chunk_len), &words)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unpacked_key_gives_each_address_its_chunks_word() {
        let mut packed = Vec::new();
        Key::chunked(1000, 100, &[7, 8]).unwrap().pack(&mut packed);
        let key = Key::unpack(&mut &packed[..]).unwrap();
        assert_eq!([999, 1000, 1199, 1200].map(|at| key.at(at)), [None, Some((7, 100)), Some((8, 1)), None]);
        assert_eq!(Key::unpack(&mut &packed[..packed.len() - 1]), None);
    }
}
