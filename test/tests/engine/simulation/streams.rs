//! Reading streams. Each send is a record, which is its message's number and then its bytes.

use ucp::Status;

use super::messages::Message;
use super::operations::{Kind, assert_same, payload};
use super::scenario;
use super::world::World;

const HEADER_LEN: usize = size_of::<usize>();

/// How far a link's incoming stream has been read.
#[derive(Default)]
pub struct Reader {
    /// Whether a receive is pending. There is one at a time, so bytes are checked in order.
    is_waiting: bool,
    header: Vec<u8>,
    /// The latest record's number, and how many of its bytes have been read.
    record: Option<(usize, usize)>,
}

impl Reader {
    pub fn is_waiting(&self) -> bool {
        self.is_waiting
    }
}

impl World {
    fn can_read(&self, link: usize) -> bool {
        let link = &self.links[link];
        link.is_open && !link.reader.is_waiting && self.causes.mate(link).is_some()
    }

    /// Posts a receive that takes what there is, or one that waits for all.
    pub fn read_stream(&mut self, link: usize) {
        if !self.can_read(link) {
            return;
        }
        let (len, unit) =
            (1 + scenario::short_len(&mut self.random), [1, usize::MAX][self.random.usize(..2)]);
        let (room, worker, from) = (self.room(len), self.links[link].from, self.links[link].endpoint);
        self.links[link].reader.is_waiting = true;
        self.post((worker, Some(link)), Kind::StreamReceive, room, |engine, room, cookie| {
            engine.stream_receive(from, room.sink(), unit, cookie)
        });
    }

    /// Checks the bytes that a receive got, even if it failed, and says whether it had a cause to.
    pub fn stream_receive_ended(&mut self, index: usize, len: usize) -> bool {
        let operation = &self.operations[index];
        let (link, result, bytes) =
            (operation.link.expect("its link"), operation.result, operation.bytes()[..len].to_vec());
        self.links[link].reader.is_waiting = false;
        self.check_stream(link, &bytes);
        match result {
            Some(Err(Status::Canceled)) => !self.links[link].is_open,
            Some(Err(Status::ConnectionReset)) => {
                self.links[link].mate.is_some_and(|mate| !self.links[mate].is_open)
            }
            _ => false,
        }
    }

    /// Takes what has arrived on each of a worker's streams, and says whether there was anything.
    pub fn take_streams(&mut self, worker: usize) -> bool {
        (0..self.links.len())
            .fold(false, |found, link| found | (self.links[link].from == worker && self.take_stream(link)))
    }

    pub fn take_stream(&mut self, index: usize) -> bool {
        if !self.can_read(index) {
            return false;
        }
        let (link, worker) = (&self.links[index], self.links[index].from);
        let taken = self.workers[worker].engine.stream_take(link.endpoint);
        let has_cause = self.causes.may_fail(link) || link.mate.is_some_and(|mate| !self.links[mate].is_open);
        assert!(taken.is_ok() || has_cause, "the stream of link {index} had no cause to end with {taken:?}");
        let bytes = taken.unwrap_or_default();
        self.check_stream(index, &bytes);
        self.take_notices(worker) || !bytes.is_empty()
    }

    fn check_stream(&mut self, link: usize, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let reader = &mut self.links[link].reader;
            let (number, offset) = match reader.record {
                Some((number, offset)) if offset < self.messages[number].len => (number, offset),
                last => {
                    reader.header.extend(
                        bytes.split_off(..bytes.len().min(HEADER_LEN - reader.header.len())).unwrap(),
                    );
                    let Ok(header) = reader.header[..].try_into() else { return };
                    reader.header.clear();
                    (self.start_record(link, usize::from_le_bytes(header), last.map(|(last, _)| last)), 0)
                }
            };
            let rest = &payload(number, self.messages[number].len)[offset..];
            let part = bytes.split_off(..bytes.len().min(rest.len())).unwrap();
            assert_same(part, &rest[..part.len()], format_args!("record {number} from byte {offset}"));
            self.links[link].reader.record = Some((number, offset + part.len()));
            if part.len() == rest.len() {
                self.mark_received(number);
            }
        }
    }

    fn start_record(&mut self, link: usize, number: usize, last: Option<usize>) -> usize {
        let is_its = |message: &Message| Some(message.link) == self.links[link].mate;
        assert!(
            self.messages.get(number).is_some_and(is_its),
            "link {link} read a record {number:#x} after {last:?}"
        );
        assert!(last < Some(number), "record {number} came after {last:?}");
        self.show(number, self.links[link].from);
        number
    }
}
