//! The bytes that workers exchange. All numbers are little-endian, and none is trusted on arrival.

pub(crate) mod address;
pub(crate) mod greeting;
mod header;

pub(crate) use header::{Header, SHORT_TAG_LEN};

/// The version of every format here. Workers whose versions differ refuse each other's addresses.
pub(crate) const VERSION: u16 = 2;

/// A number with a fixed size on the wire.
pub(crate) trait Field: Sized {
    /// Takes it off the front of `bytes`.
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

macro_rules! fields {
    ($($number:ty),*) => {$(
        impl Field for $number {
            #[inline(always)]
            fn take(bytes: &mut &[u8]) -> Option<Self> {
                let (field, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self::from_le_bytes(*field))
            }
        }
    )*};
}

fields!(i8, u8, u16, u32, u64);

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
