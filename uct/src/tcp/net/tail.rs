//! The next bytes of a connection, where a close or an exit can write them without the owner's help.

use rustix::io::Errno;

use super::Link;

/// While any of it is unwritten, the socket is written only under its lock.
#[derive(Default)]
pub(crate) struct Tail {
    pub bytes: Vec<u8>,
    /// How many of them the socket has taken, from whoever wrote them.
    pub written: usize,
    /// Another process writes the rest, so this one must write nothing more.
    pub is_handed_over: bool,
}

impl Tail {
    pub fn is_written(&self) -> bool {
        self.written == self.bytes.len()
    }

    /// Writes what the socket takes, and says whether that was the last of it.
    pub fn write(&mut self, link: &Link) -> Result<bool, Errno> {
        if self.is_handed_over {
            return Err(Errno::SHUTDOWN);
        } else if !self.is_written() {
            self.written += link.write(&self.bytes[self.written..])?;
        }
        Ok(self.is_written())
    }
}
