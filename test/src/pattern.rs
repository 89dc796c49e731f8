//! Seeded payloads, in which a byte that is stale, moved or from another message shows.
//!
//! A shorter pattern is the start of a longer one with the same seed.

/// The pattern is this many random bytes, over and over. A prime, so that no block size divides it.
const PERIOD: usize = 65_521;

/// Fills `buffer` with the pattern of `seed`.
pub fn fill(seed: u64, buffer: &mut [u8]) {
    let (first, rest) = buffer.split_at_mut(buffer.len().min(PERIOD));
    let mut random = fastrand::Rng::with_seed(seed);
    for word in first.chunks_mut(size_of::<u64>()) {
        word.copy_from_slice(&random.u64(..).to_le_bytes()[..word.len()]);
    }
    for period in rest.chunks_mut(PERIOD) {
        period.copy_from_slice(&first[..period.len()]);
    }
}

/// The first `len` bytes of the pattern of `seed`.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut buffer = vec![0; len];
    fill(seed, &mut buffer);
    buffer
}

/// Asserts that `buffer` is the first `len` bytes of the pattern of `seed`.
#[track_caller]
pub fn check(seed: u64, len: usize, buffer: &[u8]) {
    assert_eq!(buffer.len(), len, "the length of the payload with seed {seed}");
    let expected = bytes(seed, len.min(PERIOD));
    for (index, period) in buffer.chunks(PERIOD).enumerate() {
        if *period != expected[..period.len()] {
            let at = period.iter().zip(&expected).take_while(|(got, wanted)| got == wanted).count();
            let (offset, got, wanted) = (index * PERIOD + at, period[at], expected[at]);
            panic!("byte {offset} of {len} with seed {seed} is {got:#04x}, and should be {wanted:#04x}");
        }
    }
}
