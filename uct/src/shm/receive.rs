//! What comes through an interface's queues: new connections, messages, and word of a move to a ring.
//!
//! It also takes back the blocks and slots that dead peers have left taken.
#![allow(unsafe_code)]

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use ucs::mem::Span;
use ucs::slots::SlotId;
use ucs::sys::segment::Handle;
use ucs::{Error, Status};
use zerocopy::FromBytes;

use super::address::{Address, Hello};
use super::channel::{Channel, kind};
use super::direct::{CLOSED, REFUSED};
use super::inbox::Inbox;
use super::link::Link;
use super::links::Links;
use super::peers::GRACE;
use super::peers::Peers;
use super::queue::{self, Reader};
use super::shared::{Own, Shared};
use super::words::Words;
use crate::EpId;
use crate::common::Notice;

/// The least time between two searches for what dead peers have left.
const RECLAIM_EVERY: Duration = Duration::from_millis(100);

impl Links {
    /// The next event of the passes that have been started. A message's bytes stay until the next call.
    pub(super) fn receive(&mut self) -> Option<Notice<Span>> {
        (0..self.shared.inboxes.len()).find_map(|position| self.receive_from(position))
    }

    fn receive_from(&mut self, position: usize) -> Option<Notice<Span>> {
        loop {
            let Own { inbox, reader, accepted } = &mut self.shared.inboxes[position];
            let record = reader.front(&**inbox)?;
            let (label, bytes) = (record.label, inbox.payload(record.offset, record.label.len));
            // A connector's key has 32 bits and ends with its slot. An acceptor's is our endpoint's id, which has more.
            let ep = match u32::try_from(label.key) {
                Ok(key) => accepted
                    .get(usize::from(key as u16))
                    .copied()
                    .flatten()
                    .filter(|it| it.0 == key)
                    .map(|it| it.1),
                Err(_) => Some(EpId(SlotId::from_bits(label.key))),
            };
            let ep = ep.filter(|ep| {
                label.kind != kind::HELLO && self.table.get(ep.0).is_some_and(Link::is_connected)
            });
            // What is left in a ring that has been given back was sent before this.
            match ep.and_then(|ep| Some((ep, self.rings.set.take(ep)?))) {
                Some((ep, Ok(bytes))) => return Some(Notice::Message(ep, bytes)),
                Some((ep, Err(need))) => {
                    self.meet(ep, need);
                    continue;
                }
                None => reader.skip(record),
            }
            match (label.kind, ep) {
                (kind::HELLO, _) => {
                    // SAFETY: the record is published, and only the next call on the reader gives it back.
                    let notice = self.accept(position, label.key as u32, unsafe { bytes.as_slice() });
                    if notice.is_some() {
                        return notice;
                    }
                }
                (_, None) => {}
                (kind::MESSAGE, Some(ep)) => {
                    self.count(ep, label.len);
                    return Some(Notice::Message(ep, bytes));
                }
                (kind::MOVED, Some(ep)) if self.rings.start_reading(ep) => {}
                (_, Some(ep)) => _ = self.with(ep, Link::fail_damaged),
            }
        }
    }

    /// Counts a message of `len` bytes from `ep`'s peer, which may earn that a ring.
    fn count(&mut self, ep: EpId, len: usize) {
        let (link, queued) = (&mut self.table[ep.0], &mut self.shared.counters.queued);
        if link.share.count(*queued) && link.is_open() == Ok(true) {
            self.rings.offer(ep, &link.channel);
        }
        link.channel.consume(len);
        (*queued, self.last_sender) = (*queued + 1, Some(ep));
    }

    /// Makes the link that a hello asks for. Its maker may have sent messages and exited long ago.
    fn accept(&mut self, position: usize, key: u32, hello: &[u8]) -> Option<Notice<Span>> {
        let (Hello { from, key: their_key }, greeting) = Hello::read_from_prefix(hello).ok()?;
        let slot = usize::from(key as u16);
        let words = Words::acceptor(&self.shared.inboxes[position].inbox, key as u16);
        let accepted = &mut self.shared.inboxes[position].accepted;
        let more = (slot + 1).saturating_sub(accepted.len());
        let room =
            accepted.try_reserve(more).map_err(|_| Status::NoMemory.into()).and_then(|()| self.reserve());
        if let Err(error) = room {
            self.shared.refuse(position, &words, &from, &error);
            return None;
        }
        let Shared { address, inboxes, peers, .. } = &mut self.shared;
        let (peer, failure) = match peers.find(address, &inboxes[position].inbox, &from) {
            Ok(peer) => (Some(peer), None),
            Err(error) if error.status() == Status::NotConnected => {
                self.shared.shut_out(position, &words, &from, CLOSED);
                (None, None)
            }
            Err(error) => {
                self.shared.refuse(position, &words, &from, &error);
                (None, Some(error.context(format_args!("shm on memory: cannot accept process {}", from.pid))))
            }
        };
        let (ep, accepted) = (EpId(self.table.next_id()), &mut self.shared.inboxes[position].accepted);
        accepted.resize(accepted.len() + more, None);
        accepted[slot] = Some((key, ep));
        let channel = Channel::new(words, peer, their_key.get(), self.shared.settings);
        self.table.insert(Link::new(ep, position, channel, None));
        self.with(ep, |link, shared, _| {
            link.channel.wake_waiter();
            match failure {
                Some(error) => link.drain(error, shared),
                None => link.look(shared),
            }
        });
        Some(Notice::Accepted(ep, greeting.into()))
    }

    pub(super) fn reclaim(&mut self) {
        self.reclaiming = (Instant::now() + RECLAIM_EVERY, false);
        for Own { inbox, .. } in &self.shared.inboxes {
            if inbox.header().is_crowded.swap(false, SeqCst) {
                reclaim(inbox, &self.shared.peers);
            }
        }
    }
}

fn reclaim(own: &Inbox, peers: &Peers) {
    let mut verdicts = HashMap::new();
    let mut has_gone =
        |number| *verdicts.entry(number).or_insert_with(|| peers.has_gone(Handle { number, ..own.handle }));
    let blocks: Vec<_> = queue::holders(own).filter(|&(_, writer)| has_gone(writer)).collect();
    let slots = own.taken_slots().filter_map(|index| Some((index, own.slot(index).ok()?)));
    let slots: Vec<_> = slots
        .filter_map(|(index, slot)| Some((index, slot, slot.depends_on().filter(|&it| has_gone(it))?)))
        .collect();
    if !blocks.is_empty() || !slots.is_empty() {
        thread::sleep(GRACE);
    }
    blocks.into_iter().for_each(|(block, writer)| queue::reclaim(own, block, writer));
    // A record that was never rung for then comes before the hello of its slot's next holder, and the blocks are emptied.
    Reader::now(own);
    for (index, slot, connector) in slots {
        if slot.depends_on() == Some(connector) {
            slot.free(own, index);
        }
    }
}

impl Shared {
    fn refuse(&self, position: usize, words: &Words, from: &Address, why: &Error) {
        ucs::warn!("the shm connection from process {} is refused: {why}", from.pid);
        self.shut_out(position, words, from, CLOSED | REFUSED);
    }

    /// Closes a connection whose maker's inbox is out of reach, and tells that as far as can be done without it.
    fn shut_out(&self, position: usize, words: &Words, from: &Address, flags: u64) {
        words.shut_out(flags);
        if !words.theirs().is_closed() {
            self.inboxes[position].inbox.header().refusals.fetch_add(1, SeqCst);
            self.wakeup.send(self.address.shares_sockets(from).then(|| from.socket_name()).as_deref());
        }
    }
}
