//! The one pass that checks a list. It has no branch, so that it takes several segments at a time.
#![allow(unsafe_code)]

use super::Segment;

/// Offsets and lengths are below this, so that no sum or difference of them wraps past the sign bit.
pub(super) const LIMIT: usize = 1 << (usize::BITS - 2);

pub(super) struct Survey {
    /// Whether every segment lies in both regions.
    pub is_inside: bool,
    /// Whether any is empty, or starts in both regions where the one before it ends.
    pub is_joinable: bool,
    /// The bits of all lengths. No length is above it.
    pub len_bits: usize,
    /// Their sum, which may have wrapped.
    pub bytes: usize,
}

impl Survey {
    /// `lens` are those of the two regions, and below [`LIMIT`].
    pub fn of(segments: &[Segment], lens: (usize, usize)) -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            #[target_feature(enable = "avx2")]
            fn by_long_vectors(segments: &[Segment], lens: (usize, usize)) -> Survey {
                survey(segments, lens)
            }
            // SAFETY: the processor has the feature.
            return unsafe { by_long_vectors(segments, lens) };
        }
        survey(segments, lens)
    }
}

#[inline(always)]
fn survey(segments: &[Segment], (local_len, remote_len): (usize, usize)) -> Survey {
    // Each of these two has its answer in its top bits.
    let (mut outside, mut joinable) = (0, 0);
    let (mut len_bits, mut bytes, mut earlier_ends) = (0, 0_usize, (LIMIT, LIMIT));
    for &Segment { local, remote, len } in segments {
        let ends = (local.wrapping_add(len), remote.wrapping_add(len));
        outside |= local | remote | local_len.wrapping_sub(ends.0) | remote_len.wrapping_sub(ends.1);
        joinable |=
            len.wrapping_sub(1) | ((local ^ earlier_ends.0) | (remote ^ earlier_ends.1)).wrapping_sub(1);
        (len_bits, bytes, earlier_ends) = (len_bits | len, bytes.wrapping_add(len), ends);
    }
    Survey { is_inside: outside | len_bits < LIMIT, is_joinable: joinable.cast_signed() < 0, len_bits, bytes }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn number() -> impl Strategy<Value = usize> {
        let near = |edge: usize| (0..8_usize).prop_map(move |step| edge.wrapping_add(step).wrapping_sub(4));
        prop_oneof![200 => 0..5_usize, 1 => near(0), 1 => near(LIMIT), 1 => near(2 * LIMIT), 1 => near(3 * LIMIT)]
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

        #[test]
        fn it_agrees_with_a_plain_check(list in prop::collection::vec((number(), number(), number()), 0..20)) {
            let segments = Vec::from_iter(list.into_iter().map(|(local, remote, len)| Segment { local, remote, len }));
            let fits = |offset: usize, len, end| offset.checked_add(len).is_some_and(|it| it <= end);
            let is_inside = segments.iter().all(|it| fits(it.local, it.len, 8) && fits(it.remote, it.len, 7));
            let found = Survey::of(&segments, (8, 7));
            prop_assert_eq!(found.is_inside, is_inside);
            if is_inside {
                let follows = |[a, b]: &[Segment; 2]| (a.local + a.len, a.remote + a.len) == (b.local, b.remote);
                let is_joinable = segments.iter().any(|it| it.len == 0) || segments.array_windows().any(follows);
                prop_assert_eq!((found.is_joinable, found.bytes), (is_joinable, segments.iter().map(|it| it.len).sum()));
            }
        }
    }
}
