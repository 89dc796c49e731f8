//! The lane of protocol-level tests: a worker's engine and one endpoint.
//!
//! It uses [`ucp::raw`], which posts on borrowed memory as UCX's tool does, so that the two tools' figures compare.
//! The engine is dropped before the memory that it was lent.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucp::raw::{ActiveMessage, AmFlags, AmPayload, Arm, Completion, EndpointId, Engine, Notice, Posted};
use ucp::{
    AtomicOp, Config, Context, Features, MapOptions, MemoryType, Protocol, Region, RemoteKey, Transport, Word,
};
use ucs::{Error, Result, Status};

use super::buffer::{Buffer, Shape};
use super::lane::{Card, Lane, Route};
use super::lock::Lock;
use super::stock::{Stock, Ticket, corrupt};
use crate::console::refuse;
use crate::perftest::catalog::Op;
use crate::perftest::cli::{Layout, StreamMode};
use crate::perftest::spec::Spec;

const TAG: u64 = 0x7065_7266;
const AM_ID: u16 = 1;
/// The longest sleep, after which the driver looks at its signals.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 20_000_000 };

pub struct ProtocolLane {
    engine: Engine,
    lock: Lock,
    endpoint: EndpointId,
    key: Option<RemoteKey>,
    stock: Stock,
    outbox: Region,
    inbox: Region,
    spec: Spec,
    header: Vec<u8>,
    /// Active messages that have come and have no receive yet.
    unread: VecDeque<ActiveMessage>,
    /// With `-r recv_data`: the bytes last taken from the stream, and how many of them have been used.
    taken: (Vec<u8>, usize),
    /// With `-r recv_data`: how much of the next message has come.
    partial: usize,
}

impl ProtocolLane {
    /// A lane for each thread, all in one context.
    pub fn open_all(config: &Config, spec: &Spec) -> Result<Vec<Self>> {
        let features = if spec.wakeup { Features::WAKEUP } else { Features::empty() };
        let context = Context::builder().config(config.clone()).features(features).build()?;
        (0..spec.threads).map(|_| Self::open(&context, spec)).collect()
    }

    fn open(context: &Context, spec: &Spec) -> Result<Self> {
        let (engine, op) = (Engine::new(context)?, spec.test.op);
        if op == Op::ActiveMessage && spec.header > engine.max_am_header() {
            refuse!("-H {} is more than the longest header, {} bytes", spec.header, engine.max_am_header());
        }
        let allocate = |scattered, memory_type, options: MapOptions| -> Result<_> {
            let shape = Shape::new(spec, scattered);
            let region = context.allocate(
                shape.len(),
                if memory_type == MemoryType::Host {
                    options
                } else {
                    options.memory_type(memory_type).gpu(0)
                },
            )?;
            // SAFETY: the region is new, and the lane keeps it for as long as the buffer.
            Ok((unsafe { Buffer::in_region(&shape, context, &region) }?, region))
        };
        let options = || MapOptions::new().on_demand(spec.on_demand);
        let has_device = context.has_device_atomics();
        let device_atomics = spec.idle_target && op.is_atomic() && spec.size() == 8 && has_device;
        let [sent_from, received_into] = spec.memory_types();
        let (sent, outbox) = allocate(spec.send_layout == Some(Layout::Iov), sent_from, options())?;
        let scattered = op.is_message() && spec.receive_layout == Some(Layout::Iov);
        let (received, inbox) = allocate(scattered, received_into, options().device_atomics(device_atomics))?;
        Ok(Self {
            engine,
            lock: Lock::new(spec.thread_level),
            endpoint: EndpointId::NONE,
            key: None,
            stock: Stock::new(spec, sent, received),
            outbox,
            inbox,
            spec: spec.clone(),
            header: (1..=255).cycle().take(if op == Op::ActiveMessage { spec.header } else { 0 }).collect(),
            unread: VecDeque::new(),
            taken: (Vec::new(), 0),
            partial: 0,
        })
    }

    /// Books a post, and its end if that has come already.
    #[inline]
    fn track(&mut self, ticket: Ticket, posted: Result<Posted, Status>) -> Result<()> {
        let posted = posted.map_err(|status| self.explain(status))?;
        self.stock.begin(ticket);
        match posted {
            Posted::Done(completion) => self.complete(&completion),
            Posted::Pending(_) => Ok(()),
        }
    }

    #[inline]
    fn complete(&mut self, completion: &Completion) -> Result<()> {
        let ticket = Ticket(completion.cookie);
        completion.result.map_err(|status| self.explain(status))?;
        if ticket.is_receive() {
            self.stock.check_len(completion.len)?;
        }
        self.stock.end(ticket)
    }

    #[cold]
    fn explain(&self, status: Status) -> Error {
        let error = self.engine.endpoint_error(self.endpoint).cloned();
        error.unwrap_or_else(|| Error::from(status).context("an operation failed"))
    }

    /// Posts the next receive, unless it needs a message that has not come.
    #[inline]
    fn receive(&mut self, ticket: Ticket) -> Result<bool> {
        let Self { engine, lock, stock, spec, .. } = self;
        // SAFETY: the inbox and its list of spans outlive the engine, and are read only once a receive is over.
        let sink = unsafe { stock.inbox.sink(stock.awaited) };
        let sink = if spec.pass_region { sink.in_region(&self.inbox) } else { sink };
        let mask = if spec.wildcard { 0 } else { u64::MAX };
        let posted = match spec.test.op {
            Op::ActiveMessage => {
                let Some(message) = self.unread.pop_front() else { return Ok(false) };
                if spec.verify && message.header() != self.header {
                    return Err(corrupt(format!("the header of message {} has changed", stock.awaited)));
                }
                let posted = match message.payload() {
                    AmPayload::Rendezvous(data) => {
                        Some(lock.around(|| engine.receive_message(data, sink, ticket.0)))
                    }
                    AmPayload::Arrived(data) => {
                        stock.check_len(data.len())?;
                        if spec.copy_out || spec.verify || self.inbox.memory_type() != MemoryType::Host {
                            stock.inbox.write(stock.awaited, 0, data);
                        }
                        None
                    }
                };
                engine.recycle(message);
                let Some(posted) = posted else { return self.received(ticket) };
                posted
            }
            Op::Stream if spec.stream_mode == StreamMode::RecvData => return self.take_from_stream(ticket),
            Op::Stream => lock.around(|| engine.stream_receive(self.endpoint, sink, usize::MAX, ticket.0)),
            _ if spec.unexpected => match lock.around(|| engine.tag_probe(TAG, mask, true)) {
                Some(probed) => lock.around(|| engine.receive_message(probed.message, sink, ticket.0)),
                None => return Ok(false),
            },
            _ => Ok(lock.around(|| engine.tag_receive(TAG, mask, sink, ticket.0))),
        };
        self.track(ticket, posted).map(|()| true)
    }

    /// Counts a message that needed no receive.
    fn received(&mut self, ticket: Ticket) -> Result<bool> {
        self.stock.begin(ticket);
        self.stock.end(ticket).map(|()| true)
    }

    fn take_from_stream(&mut self, ticket: Ticket) -> Result<bool> {
        while self.partial < self.stock.size {
            if self.taken.1 == self.taken.0.len() {
                let taken = self.lock.around(|| self.engine.stream_take(self.endpoint));
                self.taken = (taken.map_err(|status| self.explain(status))?, 0);
            }
            let (bytes, used) = &mut self.taken;
            let count = (bytes.len() - *used).min(self.stock.size - self.partial);
            if count == 0 {
                return Ok(false);
            } else if self.spec.verify {
                self.stock.inbox.write(self.stock.awaited, self.partial, &bytes[*used..][..count]);
            }
            (*used, self.partial) = (*used + count, self.partial + count);
        }
        self.partial = 0;
        self.received(ticket)
    }
}

/// The operation that takes the word from `sequence` to the next number.
#[inline]
fn step<W: Word>(op: Op, sequence: u64, word: fn(u64) -> W) -> AtomicOp<W> {
    match op {
        Op::Swap => AtomicOp::Swap(word(sequence + 1)),
        Op::CompareSwap => AtomicOp::CompareSwap { expected: word(sequence), new: word(sequence + 1) },
        _ => AtomicOp::Add(word(1)),
    }
}

impl Lane for ProtocolLane {
    fn card(&self) -> Result<Card> {
        let key = if self.spec.test.op.is_message() { Vec::new() } else { self.inbox.pack_key()? };
        Ok(Card { address: self.engine.address(false)?, key })
    }

    fn connect(&mut self, card: &Card) -> Result<()> {
        self.endpoint = self.engine.connect(&card.address)?;
        if self.spec.test.op.is_message() {
            return Ok(());
        }
        let key = self.key.insert(self.engine.unpack_key(self.endpoint, &card.key)?);
        if let Some((transport, _)) = self.engine.endpoint_info(self.endpoint).and_then(|info| info.route) {
            let by_device =
                transport == Transport::Rc && (!self.spec.test.op.is_atomic() || self.stock.size == 8);
            if self.spec.idle_target && key.mapped().is_none() && !by_device {
                refuse!(
                    "-o cannot work over {transport}, where the target's worker carries out each operation"
                );
            }
        }
        Ok(())
    }

    #[inline]
    fn stock(&mut self) -> &mut Stock {
        &mut self.stock
    }

    #[inline]
    fn start(&mut self, op: Op, sequence: u64) -> Result<bool> {
        let Self { engine, lock, stock, outbox, spec, .. } = self;
        let (ticket, to, buffer) = (Ticket::of(op, sequence), self.endpoint, &stock.outbox);
        // SAFETY: the outbox and its list of spans outlive the engine. A slot is written or read by us only
        // while no operation uses it.
        let (source, sink) = (|| unsafe { buffer.source(sequence) }, || unsafe { buffer.sink(sequence) });
        let source = || if spec.pass_region { source().in_region(outbox) } else { source() };
        let sink = || if spec.pass_region { sink().in_region(outbox) } else { sink() };
        let key = || self.key.as_ref().expect("one-sided tests unpack a key when they connect");
        let posted = lock.around(|| match op {
            Op::Tag => engine.tag_send(to, TAG, source(), ticket.0),
            Op::TagSync => engine.tag_send_sync(to, TAG, source(), ticket.0),
            Op::Stream => engine.stream_send(to, source(), ticket.0),
            Op::ActiveMessage => {
                engine.am_send(to, AM_ID, &self.header, source(), AmFlags::empty(), ticket.0)
            }
            Op::Put => engine.put(to, key(), stock.inbox.offset(sequence), source(), ticket.0),
            Op::Get => engine.get(to, key(), stock.inbox.offset(sequence), sink(), ticket.0),
            Op::Add | Op::FetchAdd | Op::Swap | Op::CompareSwap => {
                let old = op.fetches().then(sink);
                match stock.size {
                    4 => engine.atomic(to, key(), 0, step(op, sequence, |word| word as u32), old, ticket.0),
                    _ => engine.atomic(to, key(), 0, step(op, sequence, |word| word), old, ticket.0),
                }
            }
        });
        self.track(ticket, posted).map(|()| true)
    }

    fn flush(&mut self) -> Result<bool> {
        let posted = self.lock.around(|| self.engine.flush(self.endpoint, Ticket::FLUSH.0));
        self.track(Ticket::FLUSH, posted).map(|()| true)
    }

    #[inline]
    fn expect(&mut self, count: u64) -> Result<()> {
        while let Some(ticket) = self.stock.next_receive(count)
            && self.receive(ticket)?
        {}
        Ok(())
    }

    #[inline]
    fn progress(&mut self) -> Result<bool> {
        let busy = self.lock.around(|| self.engine.progress()) > 0 || self.engine.has_notices();
        while let Some(notice) = self.engine.next_notice() {
            match notice {
                Notice::Completed(completion) => self.complete(&completion)?,
                Notice::ActiveMessage(message) => self.unread.push_back(message),
                Notice::EndpointFailed { error, .. } => return Err(error),
                _ => {}
            }
        }
        self.stock.outbox.check().and_then(|()| self.stock.inbox.check()).map(|()| busy)
    }

    fn sleep(&mut self) -> Result<()> {
        if self.lock.around(|| self.engine.arm())? == Arm::Armed {
            // Whatever ends the sleep, the caller polls next.
            _ = poll(&mut [PollFd::new(&self.engine.fd()?, PollFlags::IN)], Some(&NAP));
        }
        Ok(())
    }

    fn route(&self) -> Route {
        let info = self.engine.endpoint_info(self.endpoint);
        let counters = info.as_ref().map(|info| info.counters).unwrap_or_default();
        let busiest = Protocol::ALL.iter().max_by_key(|&&protocol| counters.sent_by(protocol).messages);
        let (transport, device) = info.and_then(|info| info.route).unzip();
        Route {
            transport: transport.map_or("", Transport::name).to_owned(),
            device: device.unwrap_or_default(),
            protocol: busiest.map(Protocol::to_string).unwrap_or_default(),
            locked_calls: self.lock.count(),
        }
    }
}
