//! Several messages in one packet, each behind its length.
//!
//! No bytes from a peer can make the reader go outside the packet.

/// The bytes before each message.
pub(crate) const PREFIX: usize = size_of::<u16>();

/// What goes before a message of `len` bytes, which is shorter than 64 KiB.
#[inline]
pub(crate) fn prefix(len: usize) -> [u8; PREFIX] {
    (len as u16).to_le_bytes()
}

/// Makes a message of the `len` bytes that follow the prefix at the start of `room`. Returns the bytes used.
#[inline]
pub(crate) fn frame(room: &mut [u8], len: usize) -> usize {
    room[..PREFIX].copy_from_slice(&prefix(len));
    PREFIX + len
}

/// The first message of `packet` and what follows it, or `None` if it is cut short.
#[inline]
pub(crate) fn split(packet: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = packet.split_first_chunk()?;
    rest.split_at_checked(u16::from_le_bytes(*len).into())
}

/// Whether `packet` is one or more whole messages.
pub(crate) fn is_whole(packet: &[u8]) -> bool {
    std::iter::successors(split(packet), |(_, rest)| split(rest)).any(|(_, rest)| rest.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_that_is_cut_short_gives_no_message() {
        let packet = [&prefix(3)[..], b"abc", &prefix(0)].concat();
        assert_eq!(split(&packet), Some((&b"abc"[..], &prefix(0)[..])));
        assert!((0..5).all(|len| split(&packet[..len]).is_none()));
        assert!((0..=packet.len()).filter(|&len| is_whole(&packet[..len])).eq([5, 7]));
    }
}
