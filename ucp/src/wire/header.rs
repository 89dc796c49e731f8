//! The header at the front of each message: one byte for its kind, and then its fields.
//!
//! Each protocol declares its own with [`headers!`]. In all of them `from` names a request of the message's sender,
//! and `to` one of its receiver.

use std::ops::Deref;

/// The header of one kind of message.
pub(crate) trait Header: Copy {
    /// No two kinds share a number.
    const KIND: u8;
    const LEN: usize;

    /// Writes the header at the front of `out`, and returns the room after it.
    fn write(self, out: &mut [u8]) -> &mut [u8];

    /// Splits a message of this kind into its header and its payload.
    fn read(message: &[u8]) -> Option<(Self, &[u8])>;
}

/// Declares a struct and its [`Header`] for each `KIND => Name { fields }`.
macro_rules! headers {
    ($($(#[$doc:meta])* $kind:literal => $name:ident { $($field:ident: $type:ty),* }),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) struct $name { $(pub $field: $type),* }

        impl $crate::wire::Header for $name {
            const KIND: u8 = $kind;
            const LEN: usize = 1 $(+ <$type as $crate::wire::Field>::LEN)*;

            #[inline]
            fn write(self, out: &mut [u8]) -> &mut [u8] {
                let (header, rest) = out.split_at_mut(Self::LEN);
                let _room = $crate::wire::Field::put(Self::KIND, header);
                $(let _room = $crate::wire::Field::put(self.$field, _room);)*
                rest
            }

            #[inline]
            fn read(message: &[u8]) -> Option<(Self, &[u8])> {
                let (header, payload) = message.split_at_checked(Self::LEN)?;
                let _fields = &mut header.strip_prefix(&[Self::KIND])?;
                Some((Self { $($field: $crate::wire::Field::take(_fields)?),* }, payload))
            }
        }

        const _: () = assert!(<$name as $crate::wire::Header>::LEN <= $crate::wire::Encoded::MAX_LEN);
    )*};
}

pub(crate) use headers;

/// A header of any kind as bytes, perhaps with a word of payload.
#[derive(Clone, Copy)]
pub(crate) struct Encoded {
    len: u8,
    bytes: [u8; Self::MAX_LEN],
}

const _: () = assert!(Encoded::MAX_LEN <= uct::Caps::MAX_HEADER);

impl Encoded {
    pub const MAX_LEN: usize = 54;

    #[inline]
    pub fn with_payload<H: Header>(header: H, payload: &[u8]) -> Self {
        let mut bytes = [0; Self::MAX_LEN];
        header.write(&mut bytes)[..payload.len()].copy_from_slice(payload);
        Self { len: (H::LEN + payload.len()) as u8, bytes }
    }
}

impl<H: Header> From<H> for Encoded {
    #[inline]
    fn from(header: H) -> Self {
        Self::with_payload(header, &[])
    }
}

impl Deref for Encoded {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use ucs::Status;

    use super::*;

    headers! {
        7 => Sample { small: u16, len: usize, flag: bool, result: Result<(), Status> },
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_header_reads_back_only_whole_and_under_its_own_kind(small: u16, len: usize, flag: bool, failed: bool) {
            let header = Sample { small, len, flag, result: if failed { Err(Status::Truncated) } else { Ok(()) } };
            let mut message = Encoded::with_payload(header, b"data").to_vec();
            prop_assert_eq!(Sample::read(&message), Some((header, &b"data"[..])));
            prop_assert_eq!(Sample::read(&message[..Sample::LEN - 1]), None);
            message[0] += 1;
            prop_assert_eq!(Sample::read(&message), None);
        }
    }

    #[test]
    fn a_failure_that_is_not_known_is_still_a_failure() {
        let message = [&[7][..], &[0; 11], &[100]].concat();
        assert_eq!(Sample::read(&message).unwrap().0.result, Err(Status::Io));
    }
}
