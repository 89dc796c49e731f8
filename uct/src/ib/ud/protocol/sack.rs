//! Selective acknowledgement: which packets past the first missing one have arrived.

use super::sequence::WINDOW;

/// One bit for each packet of the window, counted from the acknowledgement that it comes with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::ib::ud) struct Sack([u8; WINDOW as usize / 8]);

impl Sack {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let mut sack = Self::default();
        sack.0.get_mut(..bytes.len())?.copy_from_slice(bytes);
        Some(sack)
    }

    /// Its form on the wire, which leaves off trailing zeros.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0[..self.0.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1)]
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn has(&self, offset: usize) -> bool {
        self.0.get(offset / 8).is_some_and(|byte| byte & (1 << (offset % 8)) != 0)
    }
}

impl FromIterator<u64> for Sack {
    /// From offsets within the window.
    fn from_iter<I: IntoIterator<Item = u64>>(offsets: I) -> Self {
        let mut sack = Self::default();
        offsets.into_iter().for_each(|offset| sack.0[offset as usize / 8] |= 1 << (offset % 8));
        sack
    }
}
