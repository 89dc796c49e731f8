//! The posts of one endpoint.
//!
//! A link that has no ring or cannot take messages keeps its producer stalled, so the one test that a send makes for room
//! also stands for every test of the link's state.
#![allow(unsafe_code)]

use ucs::Status;

use super::job::{self, Transfer};
use super::link::Link;
use super::links::Links;
use super::queue::Claim;
use super::ring::MAX_MESSAGE;
use super::slot::{QueueSlot, RingSlot, ShmSlot};
use crate::{Direction, Ep, EpId, Local, Permit, Post, Remote, Run, Token};

/// It [trusts its peer](super#trust) with any address, and is trusted likewise.
pub(crate) struct ShmEp<'a> {
    links: &'a mut Links,
    id: EpId,
}

impl<'a> ShmEp<'a> {
    #[inline]
    pub(super) fn new(links: &'a mut Links, id: EpId) -> Self {
        Self { links, id }
    }

    /// # Safety
    /// As for [`Ep::put`] or [`Ep::get`].
    unsafe fn transfer(
        &mut self,
        way: Direction,
        local: Local<'_>,
        remote: Remote,
        token: Token,
    ) -> Result<Post, Status> {
        let (local, len) = (local.span.as_ptr().expose_provenance() as u64, local.span.len());
        let transfer = Transfer { way, local, remote: remote.address, len };
        let post = self.links.with(self.id, |link, shared, _| match link.is_open()? {
            _ if link.channel.is_refused(way) => Err(Status::Unsupported),
            _ if len > job::MAX_LEN => Err(Status::InvalidParam),
            false => Ok(block(link, 0)),
            true if !link.transfers.get_or_insert_default().reserve(shared) => Ok(block(link, 0)),
            // SAFETY: the caller keeps the local bytes until the post completes, and the peer has offered its own.
            true => Ok(unsafe {
                link.transfers.get_or_insert_default().post(transfer, token, &mut link.channel, shared)
            }),
        });
        post.unwrap_or(Err(Status::NotConnected))
    }
}

/// Where a message can go now.
enum Room {
    Ring,
    Queue(Claim),
}

/// Finds room for `len` bytes on `id`. If there is none, the link owes a `Writable`.
#[cold]
#[inline(never)]
fn find_room(links: &mut Links, id: EpId, len: usize) -> Result<Option<Room>, Status> {
    let room = links.with(id, |link, shared, rings| {
        // A peer that refuses may have no way to ring.
        if link.channel.words.theirs().has_refused() {
            link.look(shared);
        }
        let takes_messages = link.is_open()? && !link.is_fenced();
        if len > MAX_MESSAGE {
            return Err(Status::InvalidParam);
        }
        let channel = &mut link.channel;
        let room = takes_messages.then(|| {
            channel.take_offer();
            channel.refresh(rings.set.position(channel.replies_on.unwrap_or(id)), shared);
            match channel.has_ring() {
                true => channel.producer.reserve(len).map(|_| Room::Ring),
                false => channel.claim(len).map(Room::Queue),
            }
        });
        Ok(room.flatten().or_else(|| {
            let _ = block(link, len);
            None
        }))
    });
    room.unwrap_or(Err(Status::NotConnected))
}

fn block(link: &mut Link, len: usize) -> Post {
    link.blocked = Some(link.blocked.map_or(len as u32, |earlier| earlier.min(len as u32)));
    Post::Full
}

impl<'a> Ep for ShmEp<'a> {
    type Slot = ShmSlot<'a>;

    #[inline]
    fn reserve(self, len: usize, _: Token) -> Result<Option<ShmSlot<'a>>, Status> {
        let link = self.links.table.get(self.id.0);
        if link.is_none_or(|link| link.channel.producer.reserve(len).is_none()) {
            match find_room(self.links, self.id, len)? {
                Some(Room::Ring) => {}
                Some(Room::Queue(claim)) => {
                    let channel = &mut self.links.table[self.id.0].channel;
                    return Ok(Some(ShmSlot::Queue(QueueSlot::new(channel, claim, len))));
                }
                None => return Ok(None),
            }
        }
        Ok(self.reserve_ready(len))
    }

    #[inline(always)]
    fn reserve_ready(self, len: usize) -> Option<ShmSlot<'a>> {
        let Links { table, rings, .. } = self.links;
        RingSlot::new(&mut table.get_mut(self.id.0)?.channel, &rings.set, self.id, len).map(ShmSlot::Ring)
    }

    fn is_connected(&mut self) -> bool {
        let is_up = self.links.with(self.id, |link, _, _| {
            let is_up = link.is_connected();
            if !is_up {
                let _ = block(link, 0);
            }
            is_up
        });
        is_up == Some(true)
    }

    fn permit(&mut self) -> Option<Permit> {
        Some(self.links.table.get(self.id.0)?.channel.words.permit())
    }

    fn revoke(&mut self) -> bool {
        self.links.table.get(self.id.0).is_none_or(|link| link.channel.words.revoke())
    }

    unsafe fn put(&mut self, source: Local<'_>, target: Remote, token: Token) -> Result<Post, Status> {
        // SAFETY: the caller keeps the source readable until the post completes, and the peer has offered the target.
        unsafe { self.transfer(Direction::Put, source, target, token) }
    }

    unsafe fn get(&mut self, target: Local<'_>, source: Remote, token: Token) -> Result<Post, Status> {
        // SAFETY: the caller keeps the target writable until the post completes, and the peer has offered the source.
        unsafe { self.transfer(Direction::Get, target, source, token) }
    }

    unsafe fn transfer_list(
        &mut self,
        direction: Direction,
        runs: &[Run],
        token: Token,
    ) -> Result<(Post, usize), Status> {
        let post = self.links.with(self.id, |link, shared, _| match link.is_open()? {
            _ if link.channel.is_refused(direction) => Err(Status::Unsupported),
            _ if runs.is_empty() => Err(Status::InvalidParam),
            true if !link.is_fenced() && shared.notices.reserve(1) => {
                let pairs = runs.iter().map(|run| (run.span, run.remote.address));
                // SAFETY: the caller keeps the local bytes during the call, and the peer has offered its own.
                let Err(status) = (unsafe { link.channel.copy(direction, pairs, &mut shared.counters) })
                else {
                    return Ok(Post::Done);
                };
                shared.notices.complete(token, Err(status));
                Ok(Post::InFlight)
            }
            _ => Ok(block(link, 0)),
        });
        Ok((post.unwrap_or(Err(Status::NotConnected))?, runs.len()))
    }

    fn expect_replies_on(&mut self, other: EpId) {
        self.links.with(self.id, |link, _, _| link.channel.replies_on = Some(other));
    }

    fn fence(&mut self) {
        self.links.with(self.id, |link, _, _| {
            if let Some(transfers) = link.transfers.as_mut().filter(|transfers| !transfers.is_idle()) {
                transfers.fence();
                link.channel.producer.stall();
            }
        });
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        let post = self.links.with(self.id, |link, shared, _| {
            Ok(match (link.is_open()?, &mut link.transfers) {
                (false, _) => block(link, 0),
                // A completion that is queued but not yet polled counts as still to come.
                (true, Some(transfers)) if !transfers.is_idle() || !shared.notices.is_empty() => {
                    if transfers.reserve(shared) { transfers.flush(token) } else { block(link, 0) }
                }
                (true, _) => Post::Done,
            })
        });
        post.unwrap_or(Err(Status::NotConnected))
    }

    fn close(&mut self) {
        self.links.with(self.id, Link::close);
    }
}
