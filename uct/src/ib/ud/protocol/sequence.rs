//! Packet numbers, which are 64 bits here and 32 on the wire.

/// The most packets that a sender may be ahead of what its peer's owner has read.
pub(super) const WINDOW: u64 = 256;

/// The number of each connection's first packet. It lies just below where the wire's numbers wrap, so that
/// wrapping happens all the time rather than once in four billion packets.
pub(super) const FIRST: u64 = (1 << 32) - 50;

/// The number that `wire` stands for: the one with those low bits that is nearest to `near`.
#[inline]
pub(super) fn widen(wire: u32, near: u64) -> u64 {
    near.wrapping_add_signed((wire.wrapping_sub(near as u32) as i32).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_found_on_either_side_of_a_wrap() {
        for near in [FIRST, 1 << 32, (7 << 32) + 3] {
            for number in [near - 1000, near - 1, near, near + 49, near + 50, near + 1000] {
                assert_eq!(widen(number as u32, near), number);
            }
        }
    }
}
