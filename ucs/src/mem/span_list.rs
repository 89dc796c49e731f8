//! Spans that are read or written one after another, as by a vectored system call.

use smallvec::SmallVec;

use super::Span;

/// None of its spans is empty, and none starts where the one before it ends.
#[derive(Clone, Debug, Default)]
pub struct SpanList {
    spans: SmallVec<[Span; 1]>,
    len: usize,
}

impl SpanList {
    /// Adds `span` at the end.
    #[inline]
    pub fn push(&mut self, span: Span) {
        self.len += span.len();
        match self.spans.last_mut() {
            _ if span.is_empty() => {}
            Some(last) if last.end() == span.address() => {
                *last = Span::new(last.as_ptr(), last.len() + span.len());
            }
            _ => self.spans.push(span),
        }
    }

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
        let count = count.min(self.len);
        let (mut left, mut whole) = (count, 0);
        for span in &mut self.spans {
            if left < span.len() {
                *span = span.slice(left, span.len() - left);
                break;
            }
            (left, whole) = (left - span.len(), whole + 1);
        }
        self.spans.drain(..whole);
        self.len -= count;
        count
    }
}

impl FromIterator<Span> for SpanList {
    #[inline]
    fn from_iter<I: IntoIterator<Item = Span>>(spans: I) -> Self {
        let spans = spans.into_iter();
        let mut list = Self { spans: SmallVec::with_capacity(spans.size_hint().0), len: 0 };
        spans.for_each(|span| list.push(span));
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_join_and_the_front_moves_through_them() {
        let bytes = [0; 20];
        let at = |start, end| Span::of(&bytes[start..end]);
        let mut list = SpanList::from_iter([at(0, 2), Span::EMPTY, at(2, 5), at(10, 12), at(6, 9)]);
        assert_eq!((list.spans(), list.len()), (&[at(0, 5), at(10, 12), at(6, 9)][..], 10));
        assert_eq!((list.advance(6), list.spans()), (6, &[at(11, 12), at(6, 9)][..]));
        assert_eq!((list.advance(9), list.spans()), (4, &[][..]));
    }
}
