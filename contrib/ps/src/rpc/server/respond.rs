//! Sending responses, straight from the rows or as a copy. Nothing here waits for a client.
//!
//! A direct response is committed only once its put is over and none of its rows has been written meanwhile.
//! Otherwise a copy, made under the rows' lock, overwrites it first.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use ucp::{Endpoint, GatherList, Multi, RemoteKey, Request, Waker};

use super::{Reply, ServerOptions, Shared};
use crate::rpc::wire::{self, Descriptor, Frame, Hello, MAGIC, PAYLOAD_AT};
use crate::rpc::{Gather, Path};
use crate::{Code, Error, Result};

/// The mean run of adjacent rows from which sending them in place costs less than copying them all and sending that:
/// as a device's scatter entries, and as a message each. To mapped memory it always does.
const DIRECT_DEVICE: usize = 256;
const DIRECT_MESSAGE: usize = 16 << 10;
/// The characters of an error that fit the smallest slot, however they are escaped.
const LONGEST_MESSAGE: usize = 600;

/// The way to a lane's response slots.
pub(super) struct Link {
    endpoint: Endpoint<Multi>,
    key: RemoteKey,
    pub epoch: u64,
    capacity: usize,
    direct_from: usize,
}

impl Link {
    pub fn new(endpoint: Endpoint<Multi>, key: RemoteKey, hello: &Hello, options: &ServerOptions) -> Self {
        let direct_from = options.direct_from.unwrap_or(match Path::of(&endpoint, &key) {
            Path::Mapped => 0,
            Path::Device => DIRECT_DEVICE,
            Path::Messages => DIRECT_MESSAGE,
        });
        Self { endpoint, key, epoch: hello.epoch, capacity: hello.shape.capacity, direct_from }
    }
}

/// The way to one response slot. Its lane holds it, and so does a response until that has been committed.
pub(super) struct Outlet {
    link: Arc<Link>,
    pub at: usize,
    frame: Mutex<Frame>,
}

impl Outlet {
    pub fn new(link: &Arc<Link>, at: usize) -> Arc<Self> {
        Arc::new(Self { link: link.clone(), at, frame: Mutex::default() })
    }

    /// Whether a response is still on its way out. The slot's next request waits for that, which bounds what a
    /// client that does not read can make the server hold.
    pub fn is_busy(self: &Arc<Self>) -> bool {
        Arc::strong_count(self) > 1 || self.frame.lock().is_in_transit()
    }

    /// Commits a response of `len` bytes, which are in `frame` or else have been put already.
    fn commit(&self, frame: &mut Frame, code: u32, sequence: u64, len: usize) {
        let Link { endpoint, key, epoch, .. } = &*self.link;
        let descriptor = Descriptor { magic: MAGIC, code, epoch: *epoch, sequence, len: len as u64 };
        frame.publish(descriptor, endpoint, key, self.at);
    }

    fn send_bytes(&self, code: u32, sequence: u64, bytes: &[u8]) {
        let mut frame = self.frame.lock();
        frame.payload(bytes.len()).copy_from_slice(bytes);
        self.commit(&mut frame, code, sequence, bytes.len());
    }

    fn send_copy(&self, shared: &Shared, sequence: u64, gather: &Gather, list: &GatherList) {
        shared.counters.copied_responses.add(1);
        let mut frame = self.frame.lock();
        let (room, rows) = (frame.payload(list.len()), gather.rows.read());
        list.read(room).expect("the room is as long as the list");
        drop(rows);
        self.commit(&mut frame, wire::OK, sequence, list.len());
    }
}

/// An answer that has yet to be sent.
pub(super) struct Job {
    pub outlet: Arc<Outlet>,
    pub sequence: u64,
    pub answer: Result<Reply>,
}

impl Job {
    pub fn size(&self) -> usize {
        match &self.answer {
            Ok(Reply::Bytes(bytes)) => bytes.len(),
            Ok(Reply::Rows(gather)) => gather.len,
            Err(_) => 0,
        }
    }

    /// Sends it, or returns the transfer that its commit waits for.
    pub fn start(mut self, shared: &Shared) -> Option<Direct> {
        let (start, size, capacity) = (Instant::now(), self.size(), self.outlet.link.capacity);
        if size > capacity {
            let message = format!("a response of {size} bytes does not fit a slot of {capacity}");
            self.answer = Err(Error::new(Code::Invalid, message));
        }
        let (Self { outlet, sequence, answer }, mut pending) = (self, None);
        match answer {
            Ok(Reply::Bytes(bytes)) => outlet.send_bytes(wire::OK, sequence, &bytes),
            Ok(Reply::Rows(gather)) => {
                let list = gather.list();
                if list.len() / list.part_count().max(1) < outlet.link.direct_from {
                    outlet.send_copy(shared, sequence, &gather, &list);
                } else {
                    pending = Direct::post(outlet, sequence, gather, list).advance(shared);
                }
            }
            Err(error) => {
                shared.counters.errors.add(1);
                let message: String = error.to_string().chars().take(LONGEST_MESSAGE).collect();
                let bytes =
                    serde_json::to_vec(&Error::new(error.code(), message)).expect("an error is plain data");
                outlet.send_bytes(wire::FAILED, sequence, &bytes);
            }
        }
        shared.counters.respond_ns.lap(start);
        pending
    }
}

/// A response that is put from the rows themselves.
pub(super) struct Direct {
    outlet: Arc<Outlet>,
    sequence: u64,
    gather: Gather,
    put: Request<GatherList, Multi>,
    /// The rows' clock, if the put outlasted their lock.
    unlocked_at: Option<u64>,
}

impl Direct {
    fn post(outlet: Arc<Outlet>, sequence: u64, gather: Gather, list: GatherList) -> Self {
        let (rows, link) = (gather.rows.read(), &outlet.link);
        let put = link.endpoint.put_gathered(&link.key, outlet.at + PAYLOAD_AT, list);
        let unlocked_at = (!put.is_finished()).then(|| rows.clock());
        drop(rows);
        Self { outlet, sequence, gather, put, unlocked_at }
    }

    /// Commits it if its put is over, and otherwise gives it back.
    pub fn advance(self, shared: &Shared) -> Option<Self> {
        if !self.put.is_finished() {
            return Some(self);
        }
        let Self { outlet, sequence, gather, put, unlocked_at } = self;
        match put.wait().map_err(|failed| failed.buffer) {
            Ok(_) if !unlocked_at.is_some_and(|then| gather.written_since(then)) => {
                shared.counters.direct_responses.add(1);
                let mut frame = outlet.frame.lock();
                frame.payload(0);
                outlet.commit(&mut frame, wire::OK, sequence, gather.len);
            }
            Ok(list) | Err(list) => {
                shared.counters.direct_fallbacks.add(1);
                outlet.link.endpoint.fence();
                outlet.send_copy(shared, sequence, &gather, &list);
            }
        }
        None
    }
}

/// A job for a payload worker, and the polling thread that sees its transfer out.
pub(super) struct Offloaded {
    pub job: Job,
    pub back: mpsc::Sender<Direct>,
    pub waker: Option<Waker>,
}

/// A payload worker's life, which ends with the last polling thread's.
pub(super) fn work(shared: &Shared, jobs: &Mutex<mpsc::Receiver<Offloaded>>) {
    let next = || jobs.lock().recv();
    while let Ok(Offloaded { job, back, waker }) = next() {
        if let Some(direct) = job.start(shared) {
            _ = back.send(direct);
        }
        waker.iter().for_each(Waker::wake);
    }
}
