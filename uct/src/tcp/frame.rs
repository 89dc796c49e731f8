//! Cutting a byte stream into messages, with no I/O.
//!
//! A frame is a 24-bit little-endian length, a byte that counts padding, that padding, and the message. One of up to
//! [`MAX_SEND`] bytes comes out
//! whole; a longer one comes out as soon as its header is here, and the rest is placed elsewhere or dropped.
//! Padding is zeros, but for that of [`ACK_REQUEST`].

use std::ops::Range;

use super::buffer::{BUFFER, Buffer};
use crate::Caps;

/// The longest message that always arrives whole.
pub(super) const MAX_SEND: usize = (16 << 10) + Caps::MAX_HEADER;
/// The longest message.
pub(super) const MAX_FRAME: usize = (8 << 20) + Caps::MAX_HEADER;
/// The bytes before each message.
pub(super) const PREFIX: usize = size_of::<u32>();
/// The most bytes between a prefix and its message.
pub(super) const MAX_PADDING: usize = 63;

const _: () =
    assert!(PREFIX + MAX_PADDING + MAX_SEND < BUFFER && MAX_FRAME < 1 << 24 && Caps::MIN_SEND <= MAX_SEND);

/// An empty frame that is no message. It asks the receiver not to delay its kernel's acknowledgement.
pub(super) const ACK_REQUEST: [u8; PREFIX + 1] = [0, 0, 0, 1, 1];

#[inline]
pub(super) fn prefix(len: usize, padding: usize) -> [u8; PREFIX] {
    ((padding << 24 | len) as u32).to_le_bytes()
}

/// A message, or the head of one.
#[derive(Debug)]
pub(super) struct Frame {
    /// Where [`Decoder::bytes`] has it.
    pub data: Range<usize>,
    /// How many of its bytes have yet to come.
    pub rest: usize,
}

/// The stream states a length above [`MAX_FRAME`], or padding above [`MAX_PADDING`].
#[derive(Debug, PartialEq, Eq)]
pub(super) struct TooLong;

pub(super) struct Decoder {
    buffer: Buffer,
    /// What has come and has not been given out. It is empty while `rest` is not 0.
    start: usize,
    end: usize,
    rest: usize,
}

impl Decoder {
    /// `None` if there is no memory for it.
    pub fn new() -> Option<Self> {
        Some(Self { buffer: Buffer::new()?, start: 0, end: 0, rest: 0 })
    }

    /// Whether it is between frames, and holds nothing.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.start == self.end && self.rest == 0
    }

    pub fn clear(&mut self) {
        (self.start, self.end, self.rest) = (0, 0, 0);
    }

    /// How many bytes of the last frame have yet to come.
    pub fn rest(&self) -> usize {
        self.rest
    }

    /// Where the stream's next bytes go: at most `limit` of them. There is room once `next` has said `None`.
    #[inline]
    pub fn room(&mut self, limit: usize) -> &mut [u8] {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let room = &mut self.buffer[self.end..];
        let len = room.len().min(limit);
        &mut room[..len]
    }

    /// `len` bytes were put in the room. Those that belong to the last frame's rest are dropped.
    #[inline]
    pub fn filled(&mut self, len: usize) {
        let dropped = len.min(self.rest);
        self.rest -= dropped;
        self.start += dropped;
        self.end += len;
    }

    /// `len` bytes of the last frame's rest went somewhere else.
    pub fn placed(&mut self, len: usize) {
        self.rest -= len;
    }

    #[inline]
    pub fn next(&mut self) -> Result<Option<Frame>, TooLong> {
        let Some((&[low, middle, high, padding], padded)) =
            self.buffer[self.start..self.end].split_first_chunk()
        else {
            return Ok(None);
        };
        let (len, padding) = (u32::from_le_bytes([low, middle, high, 0]) as usize, usize::from(padding));
        if len > MAX_FRAME || padding > MAX_PADDING {
            return Err(TooLong);
        }
        let Some(body) = padded.get(padding..) else { return Ok(None) };
        if body.len() < len {
            if len <= MAX_SEND || body.len() < Caps::MAX_HEADER {
                return Ok(None);
            }
            self.rest = len - body.len();
        }
        let from = self.start + PREFIX + padding;
        self.start = from + len - self.rest;
        Ok(Some(Frame { data: from..self.start, rest: self.rest }))
    }

    /// Whether `frame`, which `next` has just given, is an [`ACK_REQUEST`].
    #[inline]
    pub fn is_ack_request(&self, frame: &Frame) -> bool {
        frame.data.is_empty() && self.buffer[..frame.data.start].ends_with(&ACK_REQUEST)
    }

    #[inline]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.buffer[range]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds `stream` in random fragments. The rest of each long frame is placed in part, and then dropped.
    /// Returns what came of each frame, with its stated length.
    fn decode(mut stream: &[u8], random: &mut fastrand::Rng) -> Result<Vec<(Vec<u8>, usize)>, TooLong> {
        let (mut decoder, mut messages) = (Decoder::new().unwrap(), Vec::new());
        while !stream.is_empty() {
            let scale = random.u32(0..19);
            let room = decoder.room(random.usize(1..=1 << scale));
            let len = room.len().min(stream.len());
            assert_ne!(len, 0);
            room[..len].copy_from_slice(stream.split_off(..len).unwrap());
            decoder.filled(len);
            while let Some(Frame { data, rest }) = decoder.next()? {
                let placed = if random.bool() { rest } else { random.usize(..=rest) }.min(stream.len());
                let message = [decoder.bytes(data.clone()), stream.split_off(..placed).unwrap()].concat();
                decoder.placed(placed);
                assert!(rest == 0 || (data.len() >= Caps::MAX_HEADER && data.len() + rest > MAX_SEND));
                messages.push((message, data.len() + rest));
            }
        }
        Ok(messages)
    }

    #[test]
    fn messages_come_out_as_they_went_in_however_the_stream_is_cut() {
        let lengths = [0, 1, 8, 63, 64, 1000, MAX_SEND - 1, MAX_SEND, MAX_SEND + 1, BUFFER, BUFFER * 2];
        let mut noise = vec![0; BUFFER * 3];
        fastrand::Rng::with_seed(0).fill(&mut noise);
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let sent: Vec<&[u8]> = (0..20)
                .map(|_| &noise[random.usize(..BUFFER)..][..random.choice(lengths).unwrap()])
                .collect();
            let frame = |bytes: &&[u8]| {
                let padding = random.choice([0, 0, 1, 35, MAX_PADDING]).unwrap();
                [&prefix(bytes.len(), padding)[..], &noise[..padding], bytes].concat()
            };
            let frames: Vec<_> = sent.iter().map(frame).collect();
            let received = decode(&frames.concat(), &mut random).unwrap();
            assert_eq!(received.len(), sent.len(), "seed {seed}");
            for (sent, (bytes, len)) in sent.iter().zip(received) {
                assert!(sent.len() == len && sent.starts_with(&bytes), "seed {seed}");
            }
        }
    }

    #[test]
    fn any_bytes_give_no_more_than_went_in_or_an_error() {
        for seed in 0..300 {
            let mut random = fastrand::Rng::with_seed(seed);
            let stream: Vec<u8> =
                (0..2000).map(|_| if random.u8(..8) == 0 { random.u8(..) } else { 0 }).collect();
            if let Ok(messages) = decode(&stream, &mut random) {
                assert!(
                    messages.iter().map(|(bytes, _)| PREFIX + bytes.len()).sum::<usize>() <= stream.len()
                );
                assert!(messages.iter().all(|&(_, len)| len <= MAX_FRAME));
            }
        }
    }

    #[test]
    fn a_length_past_the_limit_is_refused_from_its_prefix_alone() {
        let mut random = fastrand::Rng::with_seed(0);
        assert_eq!(decode(&prefix(MAX_FRAME, MAX_PADDING), &mut random), Ok(vec![]));
        assert_eq!(decode(&prefix(MAX_FRAME + 1, 0), &mut random), Err(TooLong));
        assert_eq!(decode(&prefix(0, MAX_PADDING + 1), &mut random), Err(TooLong));
    }
}
