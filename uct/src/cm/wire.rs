//! What a client and a listener say: a sealed request, and a sealed answer whose first byte is the verdict.

use std::net::SocketAddr;

use rustix::io::Errno;
use ucs::{Error, Result, Status};

use super::MAX_BLOB;
use crate::seal::Seal;
use crate::tcp::net::{Link, Refusal, Unanswered};

pub(super) const REQUEST: Seal =
    Seal { name: "connection request", magic: *b"cq", version: 1, max_body: MAX_BLOB as u16 };
pub(super) const ANSWER: Seal =
    Seal { name: "connection reply", magic: *b"ca", version: 1, max_body: MAX_BLOB as u16 + 1 };

const REJECTED: u8 = 0;
const ACCEPTED: u8 = 1;
const NO_DESCRIPTORS: u8 = 2;

pub(super) fn acceptance(reply: &[u8]) -> Result<Vec<u8>> {
    ANSWER.close(&[&[ACCEPTED], reply].concat())
}

pub(super) fn lack_of_descriptors() -> Result<Vec<u8>> {
    ANSWER.close(&[NO_DESCRIPTORS])
}

/// Nothing was written before, so the socket has room; and a client that has gone needs no answer.
pub(super) fn reject(link: &Link) {
    if let Ok(rejection) = ANSWER.close(&[REJECTED]) {
        let _ = link.write(&rejection);
    }
}

/// The server's reply, or why there is none.
pub(super) fn reply(link: &Link, answer: Result<Vec<u8>, Unanswered>) -> Result<Vec<u8>> {
    let server = link.address;
    match answer.as_deref() {
        Ok([ACCEPTED, reply @ ..]) => Ok(reply.to_vec()),
        Ok([REJECTED]) => Err(Error::new(Status::Rejected, format!("{server} rejected the connection"))),
        Ok([NO_DESCRIPTORS]) => Err(Error::new(
            Status::Rejected,
            format!("{server} rejected the connection: {}", Refusal::REASON),
        )),
        Ok(_) | Err(Unanswered::Dropped(Errno::PROTO)) => {
            Err(Error::new(Status::NotConnected, format!("what listens at {server} is not a rucx listener")))
        }
        Err(&Unanswered::Dropped(cause)) => Err(link.explain(cause)),
        Err(&Unanswered::Unconnected(cause)) => Err(unconnected(server, cause)),
    }
}

fn unconnected(server: SocketAddr, cause: Errno) -> Error {
    let status = if cause == Errno::CONNREFUSED { Status::NotConnected } else { Status::Unreachable };
    Error::os(format_args!("cannot connect to a listener at {server}"), cause).with_status(status)
}
