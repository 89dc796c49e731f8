//! One epoch of a lane, at the server: finding its requests, and running each once.
//!
//! The client can write its slots at any time, so a request is copied out before it is looked at.

use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ucp::{Access, EndpointId, EndpointInfo, MapOptions, Multi, Protocol, Region, Worker};

use super::respond::{Job, Link, Outlet};
use super::sessions::{self, Record, Session};
use super::{Reply, Request, Shared};
use crate::error::ensure;
use crate::rpc::wire::{self, Descriptor, Hello, PAYLOAD_AT, Welcome};
use crate::{Code, Error, Result};

/// Request slots, which count against the server's limit for as long as they exist.
struct Slots {
    shared: Arc<Shared>,
    region: Region,
}

impl Slots {
    fn new(shared: &Arc<Shared>, worker: &Worker<Multi>, len: usize) -> Result<Self> {
        let limit = shared.options.slot_memory;
        let charge = |used: usize| used.checked_add(len).filter(|&sum| sum <= limit);
        ensure!(
            shared.slot_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, charge).is_ok(),
            MemoryLimit,
            "{len} more bytes of slots would pass the server's limit of {limit}: ask for fewer or smaller ones"
        );
        let options =
            MapOptions::new().access(Access::LOCAL_READ | Access::LOCAL_WRITE | Access::REMOTE_WRITE);
        let region = worker.context().allocate(len, options);
        let region = region.inspect_err(|_| _ = shared.slot_bytes.fetch_sub(len, Ordering::Relaxed))?;
        Ok(Self { shared: shared.clone(), region })
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        self.shared.slot_bytes.fetch_sub(self.region.len(), Ordering::Relaxed);
    }
}

pub(super) struct Lane {
    pub session: Arc<Session>,
    index: usize,
    link: Arc<Link>,
    requests: Slots,
    /// For each slot, the last commit word that was served, and the way back.
    slots: Vec<(u64, Arc<Outlet>)>,
    /// The slot to look at first: the one after the last that was served, unless the lane has been idle since.
    next: usize,
    /// The bytes on each path that the server's counters have already.
    counted: [u64; 3],
}

impl Lane {
    pub fn join(
        shared: &Arc<Shared>,
        worker: &Worker<Multi>,
        from: EndpointId,
        client: SocketAddr,
        hello: &Hello,
    ) -> Result<(Self, Welcome)> {
        let (endpoint, shape) = (worker.reply_endpoint(from), hello.shape);
        let key = endpoint.unpack_key(&hello.key)?;
        ensure!(
            key.len() >= shape.region_len() && key.access().contains(Access::REMOTE_WRITE),
            Malformed,
            "the key does not let the server write every response slot"
        );
        let requests = Slots::new(shared, worker, shape.region_len())?;
        let welcome = Welcome {
            server_epoch: shared.options.epoch,
            incarnation: shared.incarnation,
            heartbeat: shared.options.liveness.heartbeat(),
            key: requests.region.pack_key()?,
        };
        let session = sessions::admit(shared, client, hello)?;
        let link = Arc::new(Link::new(endpoint, key, hello, &shared.options));
        let slots = (0..shape.slots).map(|slot| (0, Outlet::new(&link, shape.slot_at(slot)))).collect();
        Ok((Self { session, index: hello.lane, link, requests, slots, next: 0, counted: [0; 3] }, welcome))
    }

    pub fn is_current(&self) -> bool {
        self.session.admits(self.index, self.link.epoch)
    }

    pub fn is_responding(&self) -> bool {
        self.slots.iter().any(|(_, outlet)| outlet.is_busy())
    }

    /// Adds the endpoint's traffic since the last call to the server's counters.
    pub fn count(&mut self, info: &EndpointInfo) {
        let counters = &self.requests.shared.counters;
        let paths = [
            (Protocol::DirectAccess, &counters.mapped_bytes),
            (Protocol::DeviceAccess, &counters.device_bytes),
            (Protocol::EmulatedAccess, &counters.message_bytes),
        ];
        for ((protocol, counter), counted) in paths.into_iter().zip(&mut self.counted) {
            let total = info.counters.sent_by(protocol).bytes;
            counter.add(total - std::mem::replace(counted, total));
        }
    }

    /// Runs the next request that is committed, and hands its answer to `respond`. Returns whether there was one.
    pub fn poll(&mut self, payload: &mut Vec<u8>, respond: impl FnOnce(Job)) -> bool {
        let first = std::mem::take(&mut self.next);
        for slot in (first..self.slots.len()).chain(0..first) {
            let (served, outlet) = &mut self.slots[slot];
            let word = self.requests.region.load(outlet.at).expect("a slot lies inside its region");
            if word == *served || word != wire::commit_word(word) || outlet.is_busy() {
                continue;
            }
            (*served, self.next) = (word, slot + 1);
            let outlet = outlet.clone();
            let descriptor = Descriptor::read(&self.requests.region, outlet.at).expect("as for the word");
            // A malformed request is answered under the number in its commit word.
            let sequence =
                Some(descriptor.sequence).filter(|&it| wire::commit_word(it) == word).unwrap_or(word);
            match self.serve(slot, word, descriptor, payload).transpose() {
                Some(answer) => respond(Job { outlet, sequence, answer }),
                None => self.requests.shared.counters.stale_drops.add(1),
            }
            return true;
        }
        false
    }

    /// The answer to a slot's request, or `None` if it is stale.
    fn serve(
        &self,
        slot: usize,
        word: u64,
        descriptor: Descriptor,
        payload: &mut Vec<u8>,
    ) -> Result<Option<Reply>> {
        let (Slots { shared, region }, at) = (&self.requests, self.slots[slot].1.at);
        let (counters, start) = (&shared.counters, Instant::now());
        descriptor.validate(word, self.session.shape.capacity).inspect_err(|_| counters.malformed.add(1))?;
        payload.resize(descriptor.len as usize, 0);
        region.read(at + PAYLOAD_AT, payload)?;
        if descriptor.code == wire::OUTCOME {
            // This locks another session's records, and so must hold none. Asking twice does no harm.
            return Reply::json(&sessions::outcome(shared, serde_json::from_slice(payload)?)).map(Some);
        }

        let mut record = self.session.record(self.index, slot).lock();
        if descriptor.epoch != self.link.epoch || !self.is_current() || descriptor.sequence < record.sequence
        {
            return Ok(None);
        } else if let Some(answer) = record.answer.as_ref().filter(|_| descriptor.sequence == record.sequence)
        {
            counters.replays.add(1);
            return answer.clone().map(|bytes| Some(Reply::Bytes(bytes)));
        }
        counters.requests.add(1);
        let start = counters.receive_ns.lap(start);
        let reply = handle(shared, Request { session: self.session.id, op: descriptor.code, payload });
        counters.handle_ns.lap(start);
        let answer = match &reply {
            Ok(Reply::Rows(_)) => None,
            Ok(Reply::Bytes(bytes)) => Some(Ok(bytes.clone())),
            Err(error) => Some(Err(error.clone())),
        };
        *record = Record { sequence: descriptor.sequence, has_succeeded: reply.is_ok(), answer };
        reply.map(Some)
    }
}

fn handle(shared: &Shared, request: Request<'_>) -> Result<Reply> {
    let run = || match request.op {
        wire::STATS => Reply::json(&shared.stats()),
        _ => shared.service.handle(request),
    };
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        shared.counters.panics.add(1);
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(Code::Panicked, format!("the handler panicked: {}", text.unwrap_or("no message"))))
    })
}
