//! An interface's connections, and their passage from calling to gone.
//!
//! A connection stops being open exactly once. Its `Ended` is queued then, behind the completions of
//! its posts, and its slot is freed when the owner polls that event.

use std::mem;
use std::sync::Arc;

use ucs::slots::Slots;
use ucs::{Error, Result, Status};

use super::address::Address;
use super::desk::Desk;
use super::handshake::{Call, Mail, Switchboard};
use super::net::{Link, Unanswered};
use super::stream::Stream;
use crate::EpId;
use crate::common::Notice;

pub(super) enum Connection {
    Open(Stream),
    Calling(Box<Call>),
    Failed(Error),
    Closed,
}

// An endpoint with no traffic is this, its socket and its line in the roster.
const _: () = assert!(size_of::<Connection>() <= 128);

#[derive(Default)]
pub(super) struct Table {
    pub slots: Slots<Connection>,
}

impl Table {
    #[inline(always)]
    pub fn stream(&mut self, id: EpId) -> Option<&mut Stream> {
        match self.slots.get_mut(id.0) {
            Some(Connection::Open(stream)) => Some(stream),
            _ => None,
        }
    }

    pub fn call(&mut self, switchboard: &Switchboard, peer: &Address, greeting: &[u8]) -> Result<EpId> {
        self.reserve()?;
        let call = switchboard.call(EpId(self.slots.next_id()), peer, greeting)?;
        Ok(EpId(self.slots.insert(Connection::Calling(Box::new(call)))))
    }

    fn reserve(&mut self) -> Result<()> {
        let has_room = self.slots.try_reserve(1);
        has_room.then_some(()).ok_or_else(|| Error::new(Status::NoMemory, "no memory for another connection"))
    }

    #[cold]
    pub fn read_mail(&mut self, switchboard: &Switchboard, desk: &mut Desk) {
        let mailbox = &switchboard.mailbox;
        for mail in (0..mailbox.len()).map_while(|_| mailbox.take()) {
            match mail {
                Mail::Nudge => {}
                // The peer may have sent already, so its connection waits for memory.
                Mail::Arrived { .. } if self.reserve().is_err() || !desk.events.reserve(1) => {
                    mailbox.post(mail)
                }
                Mail::Arrived { link, greeting, is_welcomed } => {
                    if is_welcomed || switchboard.welcome(&link) {
                        self.accept(desk, link, greeting);
                    }
                }
                Mail::Answered { id, outcome: Ok(()) } => self.open(desk, id),
                Mail::Answered { id, outcome: Err(why) } => self.call_again(switchboard, desk, id, why),
            }
        }
    }

    fn accept(&mut self, desk: &mut Desk, link: Arc<Link>, greeting: Vec<u8>) {
        let id = EpId(self.slots.next_id());
        match Stream::new(id, link, desk) {
            Ok(stream) => {
                self.slots.insert(Connection::Open(stream));
                desk.events.push(Notice::Accepted(id, greeting.into()));
            }
            Err(error) => ucs::warn!("a peer's connection is dropped: {error}"),
        }
    }

    fn open(&mut self, desk: &mut Desk, id: EpId) {
        let Some(slot) = self.slots.get_mut(id.0) else { return };
        let Connection::Calling(call) = mem::replace(slot, Connection::Closed) else { return };
        if call.owes_writable {
            desk.events.push(Notice::Writable(id));
        }
        match Stream::new(id, call.into_link(), desk) {
            Ok(stream) => *slot = Connection::Open(stream),
            Err(error) => self.fail(desk, id, error),
        }
    }

    fn call_again(&mut self, switchboard: &Switchboard, desk: &mut Desk, id: EpId, why: Unanswered) {
        let Some(Connection::Calling(call)) = self.slots.get_mut(id.0) else { return };
        match switchboard.call_again(id, call, why) {
            Ok(next) => **call = next,
            Err(error) => self.fail(desk, id, error),
        }
    }

    /// Ends a connection that is open or calling.
    #[cold]
    pub fn fail(&mut self, desk: &mut Desk, id: EpId, error: Error) {
        let status = error.status();
        if let Connection::Open(stream) = mem::replace(&mut self.slots[id.0], Connection::Failed(error)) {
            stream.abandon(desk, status);
        }
        desk.events.push(Notice::Ended(id, None));
    }

    pub fn close(&mut self, desk: &mut Desk, id: EpId) {
        match self.slots.get_mut(id.0).map(|slot| mem::replace(slot, Connection::Closed)) {
            Some(Connection::Open(stream)) => stream.close(desk),
            Some(Connection::Calling(_)) => {}
            Some(Connection::Failed(_) | Connection::Closed) | None => return,
        }
        desk.events.push(Notice::Ended(id, None));
    }
}
