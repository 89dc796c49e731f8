//! Sending messages of every kind, and receiving tagged and active ones.
//!
//! Each message carries its number, from which its bytes follow. Those of one link are numbered in the order sent.

use ucp::Status;
use ucp::raw::{ActiveMessage, AmFlags, AmPayload};

use super::operations::{Kind, assert_same, payload};
use super::scenario;
use super::world::World;

/// The bits of a tag that name the link.
const LINK_MASK: u64 = !0 << 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carrier {
    Tag,
    Active,
    Stream,
    /// A tagged message that follows a batch of this pool's pages.
    Notification {
        pool: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub link: usize,
    pub carrier: Carrier,
    pub len: usize,
    /// The operation that sent it.
    pub send: usize,
    /// How many fences its link had had, and how many accesses before the last of them.
    fences: usize,
    fenced_accesses: usize,
    /// Its receiver has seen something of it.
    pub has_shown: bool,
    pub is_received: bool,
}

/// A receive's own tag has no message's number.
fn tag_of(link: usize, message: Option<usize>) -> u64 {
    (link << 32 | message.map_or(0, |message| message + 1)) as u64
}

fn message_of(tag: u64) -> Option<usize> {
    ((tag & !LINK_MASK) as usize).checked_sub(1)
}

impl World {
    /// Notes the message that the next operation sends on a link, and returns its tag and number.
    pub fn add_message(&mut self, index: usize, carrier: Carrier, len: usize) -> (u64, usize) {
        let (number, link) = (self.messages.len(), &self.links[index]);
        self.messages.push(Message {
            link: index,
            carrier,
            len,
            send: self.operations.len(),
            fences: link.fences,
            fenced_accesses: link.window.fenced(),
            has_shown: false,
            is_received: false,
        });
        (tag_of(index, Some(number)), number)
    }

    pub fn send(&mut self, index: usize) {
        let link = &self.links[index];
        let (carrier, len) = match self.random.usize(..4) {
            0 if self.causes.mate(link).is_some() => (Carrier::Stream, scenario::short_len(&mut self.random)),
            1 => (Carrier::Active, self.scenario.message_len(&mut self.random)),
            _ => (Carrier::Tag, self.scenario.message_len(&mut self.random)),
        };
        let (worker, to) = (link.from, link.endpoint);
        let ((tag, number), way) = (self.add_message(index, carrier, len), self.random.usize(..4));
        let (header, flags) = (number.to_le_bytes(), [AmFlags::EAGER, AmFlags::RENDEZVOUS].get(way).copied());
        let prefix = if carrier == Carrier::Stream { &header[..] } else { &[] };
        let buffer = self.source([prefix, payload(number, len)].concat());
        self.note(format_args!("message {number} goes by {carrier:?}, in way {way}"));
        self.post((worker, Some(index)), Kind::Send, buffer, |engine, buffer, cookie| match carrier {
            Carrier::Tag if way == 0 => engine.tag_send_sync(to, tag, buffer.source(), cookie),
            Carrier::Tag | Carrier::Notification { .. } => engine.tag_send(to, tag, buffer.source(), cookie),
            Carrier::Active => {
                engine.am_send(to, 1, &header, buffer.source(), flags.unwrap_or_default(), cookie)
            }
            Carrier::Stream => engine.stream_send(to, buffer.source(), cookie),
        });
    }

    /// Asks for the data of an active message, or posts a tagged receive, with or without a probe first.
    pub fn receive(&mut self, worker: usize) {
        match self.random.usize(..4) {
            0 if self.receive_rendezvous(worker) => {}
            1 if self.receive_probed(worker) => {}
            _ => {
                let link = self.random.usize(..=self.links.len());
                let mask =
                    if self.links.get(link).is_some_and(|link| link.to == worker) { LINK_MASK } else { 0 };
                let is_short = self.random.usize(..8) == 0;
                let len = if is_short {
                    self.scenario.message_len(&mut self.random)
                } else {
                    self.scenario.longest_message()
                };
                let room = self.room(len);
                self.post(
                    (worker, None),
                    Kind::TagReceive { message: None },
                    room,
                    |engine, room, cookie| {
                        Ok(engine.tag_receive(tag_of(link, None), mask, room.sink(), cookie))
                    },
                );
            }
        }
    }

    /// Receives all that waits at a worker, and says whether there was anything.
    pub fn receive_everything(&mut self, worker: usize) -> bool {
        let mut found = self.take_streams(worker);
        while self.receive_rendezvous(worker) || self.receive_probed(worker) {
            found = true;
        }
        found
    }

    fn receive_probed(&mut self, worker: usize) -> bool {
        let Some(probed) = self.workers[worker].engine.tag_probe(0, 0, true) else { return false };
        let message = message_of(probed.tag).expect("a tag that was sent");
        self.show(message, worker);
        let room = self.room(probed.len);
        self.post(
            (worker, None),
            Kind::TagReceive { message: Some(message) },
            room,
            |engine, room, cookie| engine.receive_message(probed.message, room.sink(), cookie),
        );
        true
    }

    fn receive_rendezvous(&mut self, worker: usize) -> bool {
        let Some((message, remote)) = self.workers[worker].rendezvous.pop() else { return false };
        let room = self.room(self.messages[message].len);
        self.post((worker, None), Kind::DataReceive { message }, room, |engine, room, cookie| {
            engine.receive_message(remote, room.sink(), cookie)
        });
        true
    }

    pub fn active_message_arrived(&mut self, worker: usize, message: &ActiveMessage) {
        let number = usize::from_le_bytes(message.header().try_into().expect("the header that was sent"));
        let Message { link, len, .. } = self.messages[number];
        let last = self.links[link].last_active.replace(number);
        assert!(last < Some(number), "active message {number} came after {last:?}");
        self.show(number, worker);
        match message.payload() {
            AmPayload::Arrived(data) => {
                assert_same(data, payload(number, len), format_args!("active message {number}"));
                self.mark_received(number);
            }
            AmPayload::Rendezvous(remote) => self.workers[worker].rendezvous.push((number, remote)),
        }
    }

    /// Checks a tagged receive, and says whether it had a cause to fail.
    pub fn tag_receive_ended(&mut self, index: usize, tag: u64, len: usize) -> bool {
        let operation = &mut self.operations[index];
        let Kind::TagReceive { message } = &mut operation.kind else { unreachable!("a tagged receive") };
        *message = message.or(message_of(tag));
        let Some(message) = *message else {
            assert!(operation.result != Some(Ok(())), "operation {index} received no message");
            return false;
        };
        self.receive_ended(index, message, len)
    }

    /// Checks the receive of a message, and says whether it had a cause to fail.
    pub fn receive_ended(&mut self, index: usize, number: usize, len: usize) -> bool {
        let (operation, message) = (&self.operations[index], self.messages[number]);
        let (worker, room) = (operation.worker, operation.bytes());
        let whole = if message.len <= room.len() { Ok(()) } else { Err(Status::Truncated) };
        if !matches!(operation.result, Some(Ok(()) | Err(Status::Truncated))) {
            return self.causes.may_fail(&self.links[message.link]);
        }
        assert_eq!((operation.result, len), (Some(whole), message.len), "the receive of message {number}");
        let (filled, rest) = room.split_at(len.min(room.len()));
        assert_same(
            filled,
            payload(number, filled.len()),
            format_args!("message {number}, received with {whole:?}"),
        );
        assert!(
            rest.first().is_none_or(|&byte| byte == crate::rig::Buffer::UNTOUCHED),
            "a write past message {number}"
        );
        self.show(number, worker);
        self.mark_received(number);
        true
    }

    pub fn mark_received(&mut self, number: usize) {
        assert!(
            !std::mem::replace(&mut self.messages[number].is_received, true),
            "message {number} came twice"
        );
    }

    /// Notes that `worker` has seen something of a message. The accesses before its fence must be over.
    pub fn show(&mut self, number: usize, worker: usize) {
        if std::mem::replace(&mut self.messages[number].has_shown, true) {
            return;
        }
        self.note(format_args!("message {number} shows"));
        let Message { link, fenced_accesses, carrier, .. } = self.messages[number];
        if let Carrier::Notification { pool } = carrier {
            self.pools[pool].check_moved(format_args!("notification {number}"));
        }
        assert_eq!(self.links[link].to, worker, "message {number} went astray");
        self.links[link]
            .window
            .check_over(fenced_accesses, format_args!("message {number}, sent after a fence,"));
        self.just_shown.push(number);
    }

    /// Checks that a message which has just shown has not overtaken one from before its fence, where one of the two is
    /// in a stream. The earlier one may wait for credit, which it never lacks with a large budget that it knew of.
    pub fn check_order_across_fences(&mut self, number: usize) {
        let (message, link) = (self.messages[number], &self.links[self.messages[number].link]);
        let (receiver, Some(mate)) = (link.to, self.causes.mate(link)) else { return };
        let budget = self.workers[receiver].engine.context().config().unexpected_budget.0;
        if link.is_accepted || budget < 16 << 20 || !self.links[mate].is_open {
            return;
        }
        for earlier in 0..number {
            let Message { link, carrier, send, fences, has_shown, .. } = self.messages[earlier];
            let crosses = (carrier == Carrier::Stream) != (message.carrier == Carrier::Stream);
            if link != message.link
                || fences == message.fences
                || !crosses
                || has_shown
                || self.operations[send].is_cancelled
            {
                continue;
            }
            let has_come = match carrier {
                Carrier::Active => false,
                // Its batch may have failed.
                Carrier::Notification { .. } => true,
                // A receive that is pending may have matched it, or hold its bytes.
                Carrier::Tag => {
                    self.workers[receiver].engine.tag_probe(tag_of(link, Some(earlier)), !0, false).is_some()
                        || self.operations.iter().any(|it| match it.kind {
                            Kind::TagReceive { message } => {
                                message == Some(earlier) || (it.worker, it.result) == (receiver, None)
                            }
                            _ => false,
                        })
                }
                Carrier::Stream => {
                    self.take_stream(mate);
                    self.messages[earlier].has_shown || self.links[mate].reader.is_waiting()
                }
            };
            assert!(has_come, "message {number} overtook message {earlier} across a fence");
        }
    }
}
