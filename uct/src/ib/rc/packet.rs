//! What one verbs send carries: a header in its immediate word, and [framed](crate::ib::framing) messages.

use super::credits::{MAX_WINDOW, Report};
use crate::Caps;
use crate::ib::framing::PREFIX;

/// The longest message: 8 KiB of payload, and a header.
pub(super) const MAX_MESSAGE: usize = 8192 + Caps::MAX_HEADER;
/// The longest packet, and so the size of every buffer.
pub(super) const MAX_PACKET: usize = PREFIX + MAX_MESSAGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Any number of messages. Only this kind costs a credit.
    Messages = 1,
    /// Nothing but its header.
    Credits = 2,
    /// The sender has closed, and nothing follows.
    Goodbye = 3,
    /// The sender's process is exiting, so nothing need wait for it.
    Exit = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Header {
    pub kind: Kind,
    pub credits: Report,
}

/// The width of each of a report's three counts. Its two flags follow, and then the kind.
const BITS: u32 = MAX_WINDOW.count_ones();

impl Header {
    #[inline]
    pub fn to_word(self) -> u32 {
        let Report { returned, bonus, given_back, is_last, asks_back } = self.credits;
        let top = (self.kind as u32) << 2 | u32::from(is_last) << 1 | u32::from(asks_back);
        [given_back, bonus, returned].into_iter().fold(top, |word, count| word << BITS | u32::from(count))
    }

    #[inline]
    pub fn from_word(word: u32) -> Option<Self> {
        let (top, count) = (word >> (3 * BITS), |position| (word >> (position * BITS)) as u16 & MAX_WINDOW);
        let kind = match top >> 2 {
            1 => Kind::Messages,
            2 => Kind::Credits,
            3 => Kind::Goodbye,
            4 => Kind::Exit,
            _ => return None,
        };
        let (is_last, asks_back) = (top & 2 != 0, top & 1 != 0);
        Some(Self {
            kind,
            credits: Report { returned: count(0), bonus: count(1), given_back: count(2), is_last, asks_back },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_kinds_are_headers() {
        for kind in [Kind::Messages, Kind::Credits, Kind::Goodbye, Kind::Exit] {
            let header = Header {
                kind,
                credits: Report {
                    returned: MAX_WINDOW,
                    bonus: 2,
                    given_back: 300,
                    is_last: true,
                    asks_back: false,
                },
            };
            assert_eq!(Header::from_word(header.to_word()), Some(header));
        }
        assert_eq!([0, 5 << 29, u32::MAX].map(Header::from_word), [None; 3]);
    }
}
