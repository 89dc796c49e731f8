//! Sending responses, straight from the rows or as a copy. Nothing here waits for a client.
//!
//! A direct response is committed only once its puts are over and none of its rows has been written meanwhile.
//! Otherwise a copy, made under the rows' lock, overwrites it first.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use parking_lot::Mutex;
use ucp::{Endpoint, Multi, RegionSlice, RemoteKey, Request, Transport, Waker};

use super::{Reply, ServerOptions, Shared};
use crate::rpc::Gather;
use crate::rpc::wire::{self, Descriptor, Frame, Hello, MAGIC, PAYLOAD_AT};
use crate::{Code, Error, Result};

/// The mean run from which a put for each costs less than copying them all and putting that: as a store to mapped
/// memory, as a work request, and as a message.
const DIRECT_MAPPED: usize = 128;
const DIRECT_DEVICE: usize = 4 << 10;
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
        let direct_from = options.direct_from.unwrap_or(match endpoint.info().and_then(|info| info.route) {
            _ if key.mapped().is_some() => DIRECT_MAPPED,
            Some((Transport::Rc, _)) => DIRECT_DEVICE,
            _ => DIRECT_MESSAGE,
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
        // This fails only if the lane has gone, and then the client asks again.
        _ = frame.publish(descriptor, endpoint, key, self.at);
    }

    fn send_bytes(&self, code: u32, sequence: u64, bytes: &[u8]) {
        let mut frame = self.frame.lock();
        frame.payload(bytes.len()).copy_from_slice(bytes);
        self.commit(&mut frame, code, sequence, bytes.len());
    }

    fn send_copy(&self, shared: &Shared, sequence: u64, gather: &Gather) {
        shared.counters.copied_responses.add(1);
        let mut frame = self.frame.lock();
        gather.copy_to(frame.payload(gather.len));
        self.commit(&mut frame, wire::OK, sequence, gather.len);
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
            Ok(Reply::Rows(gather)) if gather.mean_run() < outlet.link.direct_from => {
                outlet.send_copy(shared, sequence, &gather);
            }
            Ok(Reply::Rows(gather)) => {
                let mut direct = Direct::post(outlet, sequence, gather);
                pending = (!direct.advance(shared)).then_some(direct);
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

/// A response that is put from the rows themselves, with one put for each run.
pub(super) struct Direct {
    outlet: Arc<Outlet>,
    sequence: u64,
    gather: Gather,
    puts: Vec<Request<RegionSlice, Multi>>,
    /// The rows' clock, if any put outlasted their lock.
    unlocked_at: Option<u64>,
    has_failed: bool,
}

impl Direct {
    fn post(outlet: Arc<Outlet>, sequence: u64, gather: Gather) -> Self {
        let (rows, link) = (gather.rows.read(), &outlet.link);
        let (mut at, mut puts, mut has_failed) = (outlet.at + PAYLOAD_AT, Vec::new(), false);
        for (region, offset, len) in gather.pieces(&rows) {
            let run = region.slice(offset..offset + len).expect("a run lies inside its region");
            match link.endpoint.put(&link.key, at, run) {
                put if put.is_finished() => has_failed |= put.wait().is_err(),
                put => puts.push(put),
            }
            at += len;
        }
        let unlocked_at = (!puts.is_empty()).then(|| rows.clock());
        drop(rows);
        Self { outlet, sequence, gather, puts, unlocked_at, has_failed }
    }

    /// Commits it if its puts are over, and returns whether they were.
    pub fn advance(&mut self, shared: &Shared) -> bool {
        while let Some(put) = self.puts.pop_if(|put| put.is_finished()) {
            self.has_failed |= put.wait().is_err();
        }
        if !self.puts.is_empty() {
            return false;
        }
        if self.has_failed || self.unlocked_at.is_some_and(|then| self.gather.written_since(then)) {
            shared.counters.direct_fallbacks.add(1);
            self.outlet.link.endpoint.fence();
            self.outlet.send_copy(shared, self.sequence, &self.gather);
        } else {
            shared.counters.direct_responses.add(1);
            let mut frame = self.outlet.frame.lock();
            frame.payload(0);
            self.outlet.commit(&mut frame, wire::OK, self.sequence, self.gather.len);
        }
        true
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
