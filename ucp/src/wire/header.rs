//! The header at the front of each message: one byte for its kind, and then its fields.
//!
//! `op` names an operation of the message's sender, and `to` one of its receiver; 0 is none.
//! The pieces of an eager message follow each other on the lane, with no other eager message between them.

use super::Field;

/// The length of a [`Header::Tag`].
pub(crate) const SHORT_TAG_LEN: usize = Header::Tag { tag: 0 }.len();

macro_rules! headers {
    ($($(#[$doc:meta])* $kind:literal => $name:ident { $($field:ident: $type:ty),* }),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Header {
            $($(#[$doc])* $name { $($field: $type),* }),*
        }

        impl Header {
            #[inline(always)]
            pub const fn len(&self) -> usize {
                match self {
                    $(Self::$name { .. } => 1 $(+ size_of::<$type>())*),*
                }
            }

            /// Writes the header at the front of `out`, and returns the room after it.
            #[inline(always)]
            pub fn write<'a>(&self, out: &'a mut [u8]) -> &'a mut [u8] {
                match *self {
                    $(Self::$name { $($field),* } => {
                        let (out, rest) = out.split_at_mut(self.len());
                        let _out = put(out, [$kind]);
                        $(let _out = put(_out, $field.to_le_bytes());)*
                        rest
                    })*
                }
            }

            /// Splits a message into its header and its payload.
            #[inline(always)]
            pub fn read(mut message: &[u8]) -> Option<(Self, &[u8])> {
                let header = match u8::take(&mut message)? {
                    $($kind => Self::$name { $($field: Field::take(&mut message)?),* },)*
                    _ => return None,
                };
                Some((header, message))
            }
        }

        $(const _: () = assert!(Header::$name { $($field: 0),* }.len() <= uct::Caps::MAX_HEADER);)*
    };
}

headers! {
    /// A whole tagged message.
    1 => Tag { tag: u64 },
    /// The first piece of an eager tagged message. With an `op`, the sender waits for `Done`.
    2 => TagFirst { tag: u64, len: u64, op: u64 },
    /// A tagged message that waits for its receive. With an `address` it can be read there; a key may follow.
    3 => TagOffer { tag: u64, len: u64, op: u64, address: u64 },
    /// The first piece of an eager active message: the user's header, and then data.
    4 => AmFirst { id: u16, reply: u8, header_len: u32, len: u64 },
    /// An active message whose data waits to be asked for. The user's header follows, and then perhaps a key.
    5 => AmOffer { id: u16, reply: u8, header_len: u32, len: u64, op: u64, address: u64 },
    /// The next piece of an eager message.
    6 => More {},
    /// The eager message under way will not be finished.
    7 => Abandon { status: i8 },
    /// Asks for the first `len` bytes of an offer. With `parts` they may come as `PartOffer`s,
    /// and with an `address` they can be written there; a key may follow.
    8 => Accept { to: u64, op: u64, len: u64, parts: u8, address: u64 },
    /// The next piece of what an operation asked for. Unless one is `last`, `Done` follows them.
    9 => Data { to: u64, last: u8 },
    /// The peer's part in an operation is over.
    10 => Done { to: u64, status: i8 },
    /// Takes back a tagged message, if no receive has matched it.
    11 => Withdraw { tag: u64, op: u64 },
    /// These many more payload bytes, and lumps of envelopes, may be sent ahead of their receives.
    12 => Credit { tag: u64, stream: u64, lumps: u8 },
    /// The next bytes of the stream.
    13 => Stream {},
    /// Bytes for a region.
    14 => Put { region: u64, offset: u64 },
    /// Asks for bytes of a region. With an `address` they can be written there.
    15 => Get { op: u64, region: u64, offset: u64, len: u64, address: u64 },
    /// An atomic operation on a region. With an `op`, the old value comes back as `Data`.
    16 => Atomic { op: u64, region: u64, offset: u64, code: u8, width: u8, operand: u64, expected: u64 },
    /// Asks for `Done` once all earlier accesses to regions are over, with the first failure among them.
    17 => Flush { op: u64 },
    /// The sender's user has closed the endpoint, and all its operations are over.
    18 => Bye {},
    /// The sender's last message on this lane. It goes on after `Joining` on the lane that the receiver made.
    19 => Leaving {},
    /// What follows on this lane comes after `Leaving` on the other.
    20 => Joining {},
    /// As `TagOffer`, for the bytes at `offset` of the send `whole`, which the receive `to` has asked for on any
    /// endpoint to this peer. `PartDone` answers it in the end, however its bytes move.
    21 => PartOffer { to: u64, whole: u64, offset: u64, len: u64, op: u64, address: u64 },
    /// On an endpoint that heals, comes before each of the headers above.
    22 => Numbered { number: u32 },
    /// All numbered messages before `expected` have arrived.
    23 => Ack { expected: u32 },
    /// The endpoint is gone, so this lane will not heal.
    24 => Gone {},
    /// The stream has no more bytes. With a `status`, it was cut off in the middle of a send.
    25 => StreamEnd { status: i8 },
    /// The receiver has no more need of the part at `offset` of the send `to`.
    26 => PartDone { to: u64, offset: u64, status: i8 },
    /// As `TagOffer`, for a message that would have been eager if its sender had had the credit.
    27 => TagDeferred { tag: u64, len: u64, op: u64 },
    /// Asks for a lump of envelope credit.
    28 => WantEnvelopes {},
    /// The sender is out of credit, and has been since its last such report if this is `again`. It has `deferred` bytes
    /// on offer, and gives up `paid` of its credit for them.
    29 => Stalled { deferred: u64, paid: u64, again: u8 },
    /// Answers `Stalled` with credit for tagged payload, and with how much wider the stream's window has become.
    30 => StallAnswer { tag: u64, stream: u64, stretched: u8 },
}

#[inline(always)]
fn put<const N: usize>(out: &mut [u8], bytes: [u8; N]) -> &mut [u8] {
    let (field, rest) = out.split_first_chunk_mut().expect("room for the header");
    *field = bytes;
    rest
}

impl Header {
    /// As [`read`](Self::read), for a `Tag` only.
    #[inline(always)]
    pub fn read_short_tag(message: &[u8]) -> Option<(u64, &[u8])> {
        let (&[1, ref tag @ ..], payload) = message.split_first_chunk::<SHORT_TAG_LEN>()? else {
            return None;
        };
        Some((u64::from_le_bytes(*tag), payload))
    }

    /// As [`read`](Self::read), for a `Data` that is the last only. It gives the operation that it is for.
    #[inline(always)]
    pub fn read_last_data(message: &[u8]) -> Option<(u64, &[u8])> {
        let (&[9, ref to @ .., 1], payload) = message.split_first_chunk::<10>()? else { return None };
        Some((u64::from_le_bytes(*to), payload))
    }

    /// The answer that ends the peer's operation `to`.
    pub fn done(to: u64, result: Result<(), ucs::Status>) -> Self {
        Self::Done { to, status: Self::status(result) }
    }

    /// The `status` field that says `result`.
    pub fn status(result: Result<(), ucs::Status>) -> i8 {
        result.err().map_or(0, ucs::Status::code)
    }

    /// What a `status` field means. A failure that we do not know is still a failure.
    pub fn verdict(status: i8) -> Result<(), ucs::Status> {
        if status == 0 { Ok(()) } else { Err(ucs::Status::from_code(status).unwrap_or(ucs::Status::Io)) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn whatever_reads_as_a_header_writes_back_the_same(kind in 0u8..34, rest in prop::collection::vec(any::<u8>(), 0..70)) {
            let message = [&[kind][..], &rest].concat();
            match Header::read(&message) {
                Some((header, payload)) => {
                    let mut again = vec![0; message.len()];
                    header.write(&mut again).copy_from_slice(payload);
                    let short_tag = if let Header::Tag { tag } = header { Some((tag, payload)) } else { None };
                    let last_data = if let Header::Data { to, last: 1 } = header { Some((to, payload)) } else { None };
                    prop_assert_eq!(Header::read_short_tag(&message), short_tag);
                    prop_assert_eq!(Header::read_last_data(&message), last_data);
                    prop_assert_eq!(again, message);
                }
                None => prop_assert!(!(1..=30).contains(&kind) || message.len() < uct::Caps::MAX_HEADER),
            }
        }
    }
}
