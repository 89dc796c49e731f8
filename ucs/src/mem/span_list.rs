//! Spans that are read or written one after another, as by a vectored system call.

use smallvec::SmallVec;

use super::Span;

/// Such spans, with the count of their bytes. A single one takes no allocation.
#[derive(Clone, Debug, Default)]
pub struct SpanList {
    spans: SmallVec<[Span; 1]>,
    len: usize,
}

impl SpanList {
    /// Its spans.
    #[inline]
    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The bytes in all of them.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Takes up to `count` bytes off the front, and returns how many.
    pub fn advance(&mut self, count: usize) -> usize {
        if count >= self.len {
            self.spans.clear();
            return std::mem::take(&mut self.len);
        }
        let emptied = Span::advance_all(&mut self.spans, count);
        self.spans.drain(..emptied);
        self.len -= count;
        count
    }
}

impl FromIterator<Span> for SpanList {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let mut len = 0;
        let spans = spans.into_iter().inspect(|span| len += span.len()).collect();
        Self { spans, len }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_front_moves_through_the_spans() {
        let bytes = [0; 20];
        let at = |start, end| Span::of(&bytes[start..end]);
        let mut list = SpanList::from_iter([at(0, 2), Span::EMPTY, at(2, 5), at(10, 12), at(6, 9)]);
        assert_eq!(list.len(), 10);
        assert_eq!((list.advance(6), list.spans()), (6, &[at(11, 12), at(6, 9)][..]));
        assert_eq!((list.advance(9), list.spans()), (4, &[][..]));
    }
}
