//! What one verbs send carries: a header in its immediate word, and [framed](crate::ib::framing) messages.

use crate::Caps;
use crate::ib::framing::PREFIX;

/// The longest message: 8 KiB of payload, and a header.
pub(super) const MAX_MESSAGE: usize = 8192 + Caps::MAX_HEADER;
/// The longest packet, and so the size of every buffer.
pub(super) const MAX_PACKET: usize = PREFIX + MAX_MESSAGE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// One or more messages. Only this kind costs a credit.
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
    /// Credits that go back to the packet's receiver.
    pub credits: u16,
}

impl Header {
    #[inline]
    pub fn to_word(self) -> u32 {
        (self.kind as u32) << 16 | u32::from(self.credits)
    }

    #[inline]
    pub fn from_word(word: u32) -> Option<Self> {
        let kind = match word >> 16 {
            1 => Kind::Messages,
            2 => Kind::Credits,
            3 => Kind::Goodbye,
            4 => Kind::Exit,
            _ => return None,
        };
        Some(Self { kind, credits: word as u16 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_known_kinds_are_headers() {
        for kind in [Kind::Messages, Kind::Credits, Kind::Goodbye, Kind::Exit] {
            let header = Header { kind, credits: 0xfffe };
            assert_eq!(Header::from_word(header.to_word()), Some(header));
        }
        assert_eq!([0, 5 << 16, u32::MAX].map(Header::from_word), [None; 3]);
    }
}
