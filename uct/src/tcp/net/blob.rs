//! One sealed blob on its way through a socket.
//!
//! A reader allocates only what a checked header states, and takes no byte past the blob's end.

use rustix::io::Errno;

use super::Link;
use crate::seal::Seal;

pub(super) struct Incoming {
    seal: &'static Seal,
    bytes: Vec<u8>,
    filled: usize,
}

impl Incoming {
    pub fn new(seal: &'static Seal) -> Self {
        Self { seal, bytes: vec![0; Seal::HEADER_LEN], filled: 0 }
    }

    /// The body, once it is all here. Anything but a sound blob is `EPROTO`.
    pub fn read(&mut self, link: &Link) -> Result<Option<&[u8]>, Errno> {
        let malformed = |error| {
            ucs::debug!("{} sent an {error}", link.address);
            Errno::PROTO
        };
        while self.filled < self.bytes.len() {
            match link.read(&mut self.bytes[self.filled..])? {
                0 => return Ok(None),
                len => self.filled += len,
            }
            if self.filled == Seal::HEADER_LEN {
                self.bytes.resize(self.seal.stated_len(&self.bytes).map_err(malformed)?, 0);
            }
        }
        self.seal.open(&self.bytes).map(Some).map_err(malformed)
    }

    pub fn has_begun(&self) -> bool {
        self.filled > 0
    }

    /// Gets ready for another blob.
    pub fn restart(&mut self) {
        *self = Self::new(self.seal);
    }
}

pub(crate) struct Outgoing {
    bytes: Vec<u8>,
    written: usize,
}

impl Outgoing {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self { bytes, written: 0 }
    }

    /// Writes what the socket takes, and says whether that was the last of it.
    pub fn write(&mut self, link: &Link) -> Result<bool, Errno> {
        if self.written < self.bytes.len() {
            self.written += link.write(&self.bytes[self.written..])?;
        }
        Ok(self.written == self.bytes.len())
    }

    pub fn has_begun(&self) -> bool {
        self.written > 0
    }

    pub fn rewind(&mut self) {
        self.written = 0;
    }
}
