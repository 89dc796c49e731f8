//! The bytes that workers exchange. All numbers are little-endian, and none is trusted on arrival.

pub(crate) mod address;
pub(crate) mod greeting;
mod header;

pub(crate) use header::{Encoded, Header, headers};
use ucs::Status;

/// The version of every format here. Workers whose versions differ refuse each other's addresses.
pub(crate) const VERSION: u16 = 5;

/// A value with a fixed size on the wire.
pub(crate) trait Field: Sized {
    const LEN: usize;

    /// Writes it at the front of `out`, and returns the room after it.
    fn put(self, out: &mut [u8]) -> &mut [u8];

    /// Takes it off the front of `bytes`.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

macro_rules! numbers {
    ($($number:ty),*) => {$(
        impl Field for $number {
            const LEN: usize = size_of::<Self>();

            #[inline]
            fn put(self, out: &mut [u8]) -> &mut [u8] {
                let (field, rest) = out.split_first_chunk_mut().expect("room for the field");
                *field = self.to_le_bytes();
                rest
            }

            #[inline]
            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (field, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*field))
            }
        }
    )*};
}

numbers!(i8, u8, u16, u32, u64);

/// Makes `$type` a [`Field`] that travels as a `$number`.
macro_rules! field_as {
    ($type:ty as $number:ty, $encode:expr, $decode:expr) => {
        impl $crate::wire::Field for $type {
            const LEN: usize = size_of::<$number>();

            #[inline]
            fn put(self, out: &mut [u8]) -> &mut [u8] {
                <$number>::put($encode(self), out)
            }

            #[inline]
            fn take(bytes: &mut &[u8]) -> Option<Self> {
                <$number>::take(bytes).map($decode)
            }
        }
    };
}

pub(crate) use field_as;

field_as!(usize as u64, |len| len as u64, |len| len as usize);
field_as!(bool as u8, u8::from, |byte| byte != 0);
field_as!(Result<(), Status> as i8, |result: Self| result.err().map_or(0, Status::code), |code| match code {
    0 => Ok(()),
    _ => Err(Status::from_code(code).unwrap_or(Status::Io)),
});

/// Appends a length byte and then `bytes`, cut to 255.
fn put_counted(out: &mut Vec<u8>, bytes: &[u8]) {
    let bytes = &bytes[..bytes.len().min(u8::MAX.into())];
    out.push(bytes.len() as u8);
    out.extend(bytes);
}

/// Takes what [`put_counted`] appended off the front of `bytes`.
fn take_counted<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = u8::take(bytes)?;
    bytes.split_off(..usize::from(len))
}
