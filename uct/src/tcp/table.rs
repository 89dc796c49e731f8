//! An interface's connections, and their states from connecting to closed.
//!
//! A connection stops being open exactly once. Its `Ended` is queued then, behind the completions of
//! its posts, and its slot is freed when the owner polls that event.

use std::mem;
use std::sync::Arc;

use ucs::slots::Slots;
use ucs::{Error, Result, Status};

use super::address::Address;
use super::handshake::{Attempt, Handshaker, Mail};
use super::net::{Link, Unanswered};
use super::shared::Shared;
use super::stream::Stream;
use crate::EpId;
use crate::common::Notice;

pub(super) enum Connection {
    Open(Stream),
    Connecting(Box<Attempt>),
    Failed(Error),
    Closed,
}

// An endpoint with no traffic is this, its socket and its entry in the liveness monitor.
const _: () = assert!(size_of::<Connection>() <= 128);

#[derive(Default)]
pub(super) struct Table {
    pub slots: Slots<Connection>,
}

impl Table {
    #[inline]
    pub fn stream(&mut self, id: EpId) -> Option<&mut Stream> {
        match self.slots.get_mut(id.0) {
            Some(Connection::Open(stream)) => Some(stream),
            _ => None,
        }
    }

    pub fn connect(&mut self, handshaker: &Handshaker, peer: &Address, greeting: &[u8]) -> Result<EpId> {
        self.reserve()?;
        let attempt = handshaker.connect(EpId(self.slots.next_id()), peer, greeting)?;
        Ok(EpId(self.slots.insert(Connection::Connecting(Box::new(attempt)))))
    }

    fn reserve(&mut self) -> Result<()> {
        let has_room = self.slots.try_reserve(1);
        has_room.then_some(()).ok_or_else(|| Error::new(Status::NoMemory, "no memory for another connection"))
    }

    #[cold]
    pub fn read_mail(&mut self, handshaker: &Handshaker, shared: &mut Shared) {
        let mailbox = &handshaker.mailbox;
        for mail in (0..mailbox.len()).map_while(|_| mailbox.take()) {
            match mail {
                Mail::Wake => {}
                // The peer may have sent already, so its connection waits for memory.
                Mail::Arrived { .. } if self.reserve().is_err() || !shared.events.reserve(1) => {
                    mailbox.post(mail)
                }
                Mail::Arrived { link, greeting, is_welcomed } => {
                    if is_welcomed || handshaker.welcome(&link) {
                        self.accept(shared, link, greeting);
                    }
                }
                Mail::Answered { id, outcome: Ok(()) } => self.open(shared, id),
                Mail::Answered { id, outcome: Err(why) } => self.try_next_route(handshaker, shared, id, why),
            }
        }
    }

    fn accept(&mut self, shared: &mut Shared, link: Arc<Link>, greeting: Vec<u8>) {
        let id = EpId(self.slots.next_id());
        match Stream::new(id, link, shared) {
            Ok(stream) => {
                self.slots.insert(Connection::Open(stream));
                shared.events.push(Notice::Accepted(id, greeting.into()));
            }
            Err(error) => ucs::warn!("a peer's connection is dropped: {error}"),
        }
    }

    fn open(&mut self, shared: &mut Shared, id: EpId) {
        let Some(slot) = self.slots.get_mut(id.0) else { return };
        let Connection::Connecting(attempt) = mem::replace(slot, Connection::Closed) else { return };
        if attempt.owes_writable {
            shared.events.push(Notice::Writable(id));
        }
        match Stream::new(id, attempt.into_link(), shared) {
            Ok(stream) => *slot = Connection::Open(stream),
            Err(error) => self.fail(shared, id, error),
        }
    }

    fn try_next_route(&mut self, handshaker: &Handshaker, shared: &mut Shared, id: EpId, why: Unanswered) {
        let Some(Connection::Connecting(attempt)) = self.slots.get_mut(id.0) else { return };
        match handshaker.try_next_route(id, attempt, why) {
            Ok(next) => **attempt = next,
            Err(error) => self.fail(shared, id, error),
        }
    }

    /// Ends a connection that is open or connecting.
    #[cold]
    pub fn fail(&mut self, shared: &mut Shared, id: EpId, error: Error) {
        let status = error.status();
        if let Connection::Open(stream) = mem::replace(&mut self.slots[id.0], Connection::Failed(error)) {
            stream.abandon(shared, status);
        }
        shared.events.push(Notice::Ended(id, None));
    }

    pub fn close(&mut self, shared: &mut Shared, id: EpId) {
        match self.slots.get_mut(id.0).map(|slot| mem::replace(slot, Connection::Closed)) {
            Some(Connection::Open(stream)) => stream.close(shared),
            Some(Connection::Connecting(_)) => {}
            Some(Connection::Failed(_) | Connection::Closed) | None => return,
        }
        shared.events.push(Notice::Ended(id, None));
    }
}
