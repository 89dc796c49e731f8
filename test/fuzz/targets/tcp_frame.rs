//! TCP's framing, held against a plain reading of the same stream, however that is cut.
//!
//! The decoder is private to `uct`, so its source is compiled in here.
#![no_main]

#[path = "../../../uct/src/tcp/buffer.rs"]
mod buffer;
#[allow(dead_code, reason = "the sending side is not fuzzed")]
#[path = "../../../uct/src/tcp/frame.rs"]
mod frame;

use frame::{Decoder, Frame, MAX_FRAME, MAX_PADDING, MAX_SEND, PREFIX};
use uct::Caps;

libfuzzer_sys::fuzz_target!(|input: (Vec<u16>, Vec<(&[u8], u16)>)| {
    // Runs of one byte let a short input make long frames.
    let (cuts, runs) = input;
    let run = |&(bytes, more): &(&[u8], u16)| [bytes, &vec![more as u8; more.into()]].concat();
    let stream = runs.iter().take(8).map(run).collect::<Vec<_>>().concat();
    let mut cuts = cuts.iter().map(|&cut| usize::from(cut) + 1).chain(std::iter::repeat(usize::MAX));
    let stated = |at: usize| {
        let word = u32::from_le_bytes(*stream.get(at..)?.first_chunk()?) as usize;
        Some((word % (1 << 24), word >> 24))
    };
    let is_allowed = |(len, padding)| len <= MAX_FRAME && padding <= MAX_PADDING;

    let (mut decoder, mut read, mut next_frame) = (Decoder::new().unwrap(), 0, 0);
    while read < stream.len() {
        let room = decoder.room(cuts.next().unwrap());
        let len = room.len().min(stream.len() - read);
        assert_ne!(len, 0);
        room[..len].copy_from_slice(&stream[read..read + len]);
        decoder.filled(len);
        read += len;
        loop {
            let Ok(frame) = decoder.next() else { return assert!(!is_allowed(stated(next_frame).unwrap())) };
            let Some(Frame { data, rest }) = frame else { break };
            let (len, padding) = stated(next_frame).unwrap();
            assert!(data.len() + rest == len && is_allowed((len, padding)));
            assert!(rest == 0 || (len > MAX_SEND && data.len() >= Caps::MAX_HEADER));
            assert!(stream[next_frame + PREFIX + padding..].starts_with(decoder.bytes(data)));
            next_frame += PREFIX + padding + len;
            if rest > 0 {
                let placed = rest.min(cuts.next().unwrap() - 1).min(stream.len() - read);
                decoder.placed(placed);
                read += placed;
            }
        }
    }
    assert!(
        stated(next_frame).is_none_or(|(len, padding)| next_frame + PREFIX + padding + len > read),
        "a whole frame was kept back"
    );
});
