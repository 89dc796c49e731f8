//! The wrapper round addresses, keys and handshakes: what they are, their version, length and checksum.
//!
//! C passes such blobs with no length, so the header has a checksum of its own, and the length is
//! believed only after that has been checked.

use ucs::{Error, Result, Status};
use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 2],
    version: U16,
    body_len: U16,
    /// Of the fields above.
    header_sum: U16,
    body_sum: U32,
}

impl Header {
    fn sum(&self) -> u16 {
        crc32fast::hash(&self.as_bytes()[..std::mem::offset_of!(Self, header_sum)]) as u16
    }
}

/// One kind of sealed blob.
#[derive(Clone, Copy, Debug)]
pub struct Seal {
    /// What messages call it, such as "worker address".
    pub name: &'static str,
    /// Tells it from the other kinds.
    pub magic: [u8; 2],
    /// The version of the body's format.
    pub version: u16,
    /// The longest body.
    pub max_body: u16,
}

impl Seal {
    /// The bytes that come before the body.
    pub const HEADER_LEN: usize = size_of::<Header>();

    /// Wraps `body`.
    ///
    /// # Errors
    /// `ExceedsLimit` if it is longer than `max_body`.
    pub fn close(&self, body: &[u8]) -> Result<Vec<u8>> {
        if body.len() > self.max_body.into() {
            let message =
                format!("a {} of {} bytes is over the limit of {}", self.name, body.len(), self.max_body);
            return Err(Error::new(Status::ExceedsLimit, message));
        }
        let mut header = Header {
            magic: self.magic,
            version: self.version.into(),
            body_len: (body.len() as u16).into(),
            header_sum: 0.into(),
            body_sum: crc32fast::hash(body).into(),
        };
        header.header_sum = header.sum().into();
        Ok([header.as_bytes(), body].concat())
    }

    /// The length of the whole blob, from its first [`HEADER_LEN`](Self::HEADER_LEN) bytes.
    ///
    /// # Errors
    /// `InvalidAddress` if they are not a header of this kind and version.
    pub fn stated_len(&self, bytes: &[u8]) -> Result<usize> {
        Ok(Self::HEADER_LEN + usize::from(self.header(bytes)?.body_len.get()))
    }

    /// The body. Bytes after the blob's stated end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` if it is of another kind or version, cut short or damaged.
    pub fn open<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8]> {
        let header = self.header(bytes)?;
        let body = bytes[Self::HEADER_LEN..].get(..header.body_len.get().into());
        let body = body.ok_or_else(|| self.invalid("it is cut short"))?;
        if crc32fast::hash(body) != header.body_sum.get() {
            return Err(self.invalid("it is damaged (wrong checksum)"));
        }
        Ok(body)
    }

    /// The error for a blob of this kind that cannot be used.
    pub fn invalid(&self, why: &str) -> Error {
        Error::new(Status::InvalidAddress, format!("invalid {}: {why}", self.name))
    }

    fn header<'a>(&self, bytes: &'a [u8]) -> Result<&'a Header> {
        let (header, _) = Header::ref_from_prefix(bytes).map_err(|_| self.invalid("it is cut short"))?;
        if header.magic != self.magic {
            Err(self.invalid("it is something else, or comes from another library (rucx cannot talk to UCX)"))
        } else if header.header_sum.get() != header.sum() {
            Err(self.invalid("its header is damaged"))
        } else if header.version.get() != self.version {
            Err(self
                .invalid(&format!("its format is version {}, and ours is {}", header.version, self.version)))
        } else if header.body_len.get() > self.max_body {
            Err(self.invalid("it is too long"))
        } else {
            Ok(header)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEAL: Seal = Seal { name: "sample", magic: *b"xs", version: 1, max_body: 64 };

    #[test]
    fn any_flipped_bit_or_missing_tail_is_an_error() {
        let sealed = SEAL.close(b"some body").unwrap();
        assert_eq!(SEAL.open(&sealed).unwrap(), b"some body");
        for bit in 0..sealed.len() * 8 {
            let mut damaged = sealed.clone();
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(SEAL.open(&damaged).unwrap_err().status(), Status::InvalidAddress);
            assert!(SEAL.open(&sealed[..bit / 8]).is_err());
        }
    }

    #[test]
    fn another_version_is_refused_by_number() {
        let sealed = Seal { version: 2, ..SEAL }.close(b"").unwrap();
        assert!(SEAL.open(&sealed).unwrap_err().to_string().contains("version 2"));
    }
}
