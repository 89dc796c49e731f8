//! A worker's engine: the entry points, each of which hands over to the protocol that it belongs to.

mod cancel;
mod driver;
pub(crate) mod endpoint;
pub(crate) mod express;
pub(crate) mod inbound;
pub(crate) mod ledger;
pub(crate) mod notice;
pub(crate) mod op;
pub(crate) mod port;
mod queues;
pub(crate) mod report;
pub(crate) mod sleep;
pub(crate) mod timers;
pub(crate) mod work;

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use driver::Driver;
pub use endpoint::EndpointId;
use ledger::Ledger;
use notice::{Completion, Notice, Posted};
pub use op::OpId;
use op::Waiter;
use report::Load;
use sleep::{Sleep, Waker};
use ucs::{Error, Result, Status};
use uct::cm::{Cm, ListenerId};
use uct::{Arm, Iface, Post, Resource};

use crate::am::{self, ActiveMessage, AmFlags, Envelope};
use crate::data::{Cursor, Sink, Source};
use crate::mem::AtomicRequest;
use crate::proto::eager::{self, Short};
use crate::rma::flush;
use crate::rma::initiator::{self, Action, Request};
use crate::tag::{self, Matcher, MessageId, Probed};
use crate::wire::address::Address;
use crate::wire::greeting::Identity;
use crate::wireup::calls::{self, ConnectionRequest};
use crate::wireup::pairing::Pairing;
use crate::{AtomicOp, Context, EndpointInfo, Features, RemoteKey, Word, stream};

/// How to close an endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CloseMode {
    /// Completes as a flush does. Sends that wait for their receives go on after that.
    Flush,
    /// Breaks the connection, which the peer sees as a failure. Completes after all of the endpoint's operations,
    /// which fail with `Canceled`.
    Force,
}

/// How to make an endpoint.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct EndpointOptions {
    heal: Option<bool>,
}

impl EndpointOptions {
    /// Whether to rebuild a network lane that breaks, and go on with nothing lost, doubled or reordered.
    /// The default is [`Config::heal`](crate::Config::heal). It pairs only with an endpoint that heals too.
    pub fn heal(self, heal: bool) -> Self {
        Self { heal: Some(heal) }
    }
}

/// The state of one worker. See the [module](crate::raw) for how it is driven.
///
/// A post that returns an error did nothing. It fails with `NotConnected` on an endpoint that is gone, and with the
/// failure's status on one that has failed.
pub struct Engine {
    driver: Driver,
    sleep: Option<Sleep>,
    is_shut_down: bool,
}

/// Its life, and being driven.
impl Engine {
    /// Opens an interface on each of the context's resources.
    ///
    /// # Errors
    /// If none can be opened.
    #[doc(alias = "ucp_worker_create")]
    pub fn new(context: &Context) -> Result<Self> {
        let (ports, missing) = port::open_all(context)?;
        let sleep = context.features().contains(Features::WAKEUP).then(|| Sleep::new(&ports)).transpose()?;
        let me = Identity {
            worker: port::fingerprint(&ports),
            context: context.0.id,
            budget: context.config().unexpected_budget.0 as u64,
            host: ucs::sys::host::name().into(),
        };
        let budget = context.config().unexpected_budget.0;
        let largest = ports.iter().map(|port| port.traits.plan.rendezvous_from.min(budget)).max();
        let driver = Driver {
            ports,
            ledger: Ledger::new(context.clone()),
            matcher: Matcher::new(largest.unwrap_or(0)),
            inbox: Default::default(),
            pairing: Pairing::new(me, missing),
            calls: Default::default(),
            totals: Default::default(),
            held_back: false,
            has_chores: false,
        };
        Ok(Self { driver, sleep, is_shut_down: false })
    }

    /// Its context.
    pub fn context(&self) -> &Context {
        &self.driver.ledger.context
    }

    /// A random number that tells it from all other workers.
    pub fn id(&self) -> u64 {
        self.driver.pairing.me.worker
    }

    /// What a peer needs to connect, and so a secret. With `network_only` it leaves out `self` and `shm`.
    ///
    /// # Errors
    /// `ExceedsLimit` with so many devices that it would be over 4,096 bytes.
    pub fn address(&self, network_only: bool) -> Result<Vec<u8>> {
        self.driver.pairing.address(&self.driver.ports, network_only).to_bytes()
    }

    /// Polls each transport once, and returns how many events there were. Notices may wait even if that is 0.
    #[inline(always)]
    pub fn progress(&mut self) -> usize {
        express::progress(&mut self.driver)
    }

    /// The oldest thing that has happened. Any call that takes `&mut self` can add some.
    #[inline(always)]
    pub fn next_notice(&mut self) -> Option<Notice> {
        self.driver.ledger.notices.pop_front()
    }

    /// Takes the completion of `op` out of turn, if it waits among the notices.
    pub fn take_completion(&mut self, op: OpId) -> Option<Completion> {
        self.driver.ledger.take_completion(op)
    }

    /// Whether [`next_notice`](Self::next_notice) has one.
    #[inline(always)]
    pub fn has_notices(&self) -> bool {
        !self.driver.ledger.notices.is_empty()
    }

    /// Prepares to sleep on [`fd`](Self::fd). After `Busy`, make progress and try again.
    ///
    /// # Errors
    /// `Unsupported` without [`Features::WAKEUP`], as for the next two.
    pub fn arm(&mut self) -> Result<Arm> {
        let Driver { ports, calls, ledger, .. } = &mut self.driver;
        let sleep = self.sleep.as_mut().ok_or_else(Sleep::missing)?;
        if ledger.notices.is_empty() {
            sleep.arm(ports, calls, ledger.timers.deadline())
        } else {
            Ok(Arm::Busy)
        }
    }

    /// The descriptor that becomes readable once the engine is armed and has something to do. It never changes.
    pub fn fd(&self) -> Result<BorrowedFd<'_>> {
        self.sleep.as_ref().map(Sleep::fd).ok_or_else(Sleep::missing)
    }

    /// What other threads wake it with.
    pub fn waker(&self) -> Result<Waker> {
        self.sleep.as_ref().map(Sleep::waker).ok_or_else(Sleep::missing)
    }

    /// Asks for `op` to complete with `Canceled`. That works at once for a receive that has no message yet and for a
    /// send of which nothing has left; and for a tagged send that waits for its receive, once the peer has made
    /// progress, if it is still unmatched then. Any other operation goes on.
    pub fn cancel(&mut self, op: OpId) {
        cancel::cancel(&mut self.driver.ledger, &mut self.driver.matcher, op);
        self.driver.settle();
    }

    /// Fails the endpoint that `op` is waiting on, if there is one, with `error`. The operation then completes
    /// whatever the peer does, unless that is stopped in the middle of writing to its memory.
    pub fn abort(&mut self, op: OpId, error: Error) {
        if let Some(endpoint) = self.driver.ledger.ops.get(op.0).map(|op| op.endpoint) {
            self.driver.closer().abort(endpoint, error);
            self.driver.settle();
        }
    }

    /// Closes every transport, and completes every operation with `Canceled`; the notices remain to be taken.
    /// Sends that were complete still arrive. Dropping the engine does the same.
    pub fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            self.driver.shut_down();
        }
    }

    /// What it is waiting for, as text from which to tell why a job hangs.
    pub fn dump(&self) -> String {
        report::dump(&self.driver.ledger, &self.driver.matcher, &self.driver.ports)
    }

    /// Each open interface's transport and device, and its named totals.
    pub fn transport_counters(&self) -> Vec<(Resource, Vec<(&'static str, u64)>)> {
        self.driver.ports.iter().map(|port| (port.traits.resource.clone(), port.iface.counters())).collect()
    }

    /// How much it holds.
    pub fn load(&self) -> Load {
        let Driver { ledger, matcher, .. } = &self.driver;
        Load {
            operations: ledger.ops.len(),
            endpoints: ledger.endpoints.len(),
            messages: matcher.unexpected.iter().count(),
        }
    }

    /// Does what a post has queued, and says whether that has ended its operation.
    #[inline(always)]
    fn finish(&mut self, posted: Posted) -> Posted {
        self.driver.settle();
        match posted {
            Posted::Pending(op) => self.driver.ledger.outcome(op),
            done => done,
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shut_down();
    }
}

/// Endpoints and listeners.
impl Engine {
    /// An endpoint to the worker with this address, on the best transport that reaches it. It never waits for the
    /// peer. Bytes after the address's own end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged address; `Unreachable`, with the reason for each transport.
    pub fn connect(&mut self, address: &[u8]) -> Result<EndpointId> {
        self.connect_with(address, EndpointOptions::default())
    }

    /// As [`connect`](Self::connect), with options.
    pub fn connect_with(&mut self, address: &[u8], options: EndpointOptions) -> Result<EndpointId> {
        let heal = options.heal.unwrap_or(self.context().config().heal);
        let Driver { ledger, ports, pairing, .. } = &mut self.driver;
        let endpoint = pairing.connect(ledger, ports, &Address::parse(address)?, heal);
        self.driver.settle();
        endpoint
    }

    /// An endpoint to whichever worker accepts at the listener `server`, calling from `from` if that is given.
    /// It takes operations at once, and fails with `Rejected` or `NotConnected` if none does.
    ///
    /// # Errors
    /// If no socket can be made.
    pub fn call(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
    ) -> Result<EndpointId> {
        self.call_with(server, from, client_id, EndpointOptions::default())
    }

    /// As [`call`](Self::call), with options, which then hold for both ends.
    pub fn call_with(
        &mut self,
        server: SocketAddr,
        from: Option<SocketAddr>,
        client_id: u64,
        options: EndpointOptions,
    ) -> Result<EndpointId> {
        let heal = options.heal.unwrap_or(self.context().config().heal);
        self.cm()?;
        calls::call(&mut self.driver.closer(), server, from, client_id, heal)
    }

    /// Listens at `address`, and returns the listener and the address that it got.
    ///
    /// # Errors
    /// `Busy` if the address is in use; `InvalidAddress` if it is not this host's.
    pub fn listen(&mut self, address: SocketAddr) -> Result<(ListenerId, SocketAddr)> {
        let cm = self.cm()?;
        let listener = cm.listen(address)?;
        Ok((listener, cm.local_addr(listener).unwrap_or(address)))
    }

    /// Stops listening. Requests that have been noticed can still be accepted.
    pub fn unlisten(&mut self, listener: ListenerId) {
        if let Some(cm) = &mut self.driver.calls.cm {
            cm.unlisten(listener);
        }
    }

    /// An endpoint to a client that has called this engine's listener, or any other engine's.
    ///
    /// # Errors
    /// If the process is out of descriptors. If the client has gone, the endpoint fails.
    pub fn accept(&mut self, request: ConnectionRequest) -> Result<EndpointId> {
        self.cm()?;
        calls::accept(&mut self.driver.closer(), request)
    }

    fn cm(&mut self) -> Result<&mut Cm> {
        let timeout = self.context().config().peer_timeout;
        self.driver.has_chores = true;
        let slot = &mut self.driver.calls.cm;
        match slot {
            _ if self.is_shut_down => Err(Error::new(Status::NotConnected, "the worker has been shut down")),
            Some(cm) => Ok(cm),
            None => {
                let cm = Cm::new(timeout)?;
                self.sleep.as_ref().map_or(Ok(()), |sleep| sleep.watch(cm.fd()))?;
                Ok(slot.insert(cm))
            }
        }
    }

    /// Gives an endpoint up, also one that has failed. Its stream receives complete with `Canceled`.
    /// A flushing close can still be followed by a forced one.
    pub fn close(&mut self, endpoint: EndpointId, mode: CloseMode, cookie: u64) -> Result<Posted, Status> {
        let posted = self.driver.closer().close(endpoint, mode, cookie)?;
        Ok(self.finish(posted))
    }

    /// Drops an endpoint's connections as a fault would, to try out what a program does then. It heals, or fails.
    pub fn break_lanes(&mut self, endpoint: EndpointId) {
        self.driver.closer().break_lanes(endpoint);
        self.driver.settle();
    }

    /// The state of an endpoint, unless it is gone.
    pub fn endpoint_info(&self, endpoint: EndpointId) -> Option<EndpointInfo> {
        let Driver { ledger, ports, .. } = &self.driver;
        ledger.endpoints.get(endpoint).map(|_| report::endpoint_info(&ledger.endpoints, endpoint, ports))
    }

    /// Why an endpoint has failed, if it has.
    pub fn endpoint_error(&self, endpoint: EndpointId) -> Option<&Error> {
        self.driver.ledger.endpoints.get(endpoint)?.error.as_ref()
    }
}

/// Messages.
impl Engine {
    /// Sends a tagged message. It is complete once `source` may be reused.
    #[inline(always)]
    pub fn tag_send(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if self.tag_send_at_once(to, tag, source) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, source.cursor.len())));
        }
        self.send_tagged(to, tag, source, cookie)
    }

    #[inline(never)]
    fn send_tagged(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let short = Short::tagged(tag, source.cursor);
        match eager::try_short(&mut self.driver.ledger, &mut self.driver.ports, to, short, cookie) {
            Some(posted) => Ok(posted),
            None => self.queue_tagged(to, (tag, false), source, cookie),
        }
    }

    /// Sends a short contiguous message whole, if that can be done now, and says whether it was. No notice follows.
    pub fn try_tag_send(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> Result<bool, Status> {
        self.try_send(to, Short::tagged(tag, source.cursor))
    }

    /// As [`try_tag_send`](Self::try_tag_send), for an active message.
    pub fn try_am_send(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> Result<bool, Status> {
        Envelope { id, header, flags }
            .short(source.cursor)
            .map_or(Ok(false), |short| self.try_send(to, short))
    }

    fn try_send(&mut self, to: EndpointId, short: Short<'_>) -> Result<bool, Status> {
        let Driver { ledger, ports, .. } = &mut self.driver;
        Ok(match eager::try_copy(ledger, ports, to, short)? {
            Some((lane, Post::InFlight)) => {
                self.driver.poll_again(lane.port.into());
                true
            }
            taken => taken.is_some(),
        })
    }

    /// Sends a tagged message. It is complete only once a receive has matched it.
    pub fn tag_send_sync(
        &mut self,
        to: EndpointId,
        tag: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.queue_tagged(to, (tag, true), source, cookie)
    }

    #[inline(never)]
    fn queue_tagged(
        &mut self,
        to: EndpointId,
        how: (u64, bool),
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let op = tag::send::queue(&mut self.driver.ledger, &self.driver.ports, to, how, source, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Receives the first message, from any endpoint, whose tag equals `tag` in the bits of `mask`.
    /// A message that is too long fills `sink` and completes with `Truncated`.
    #[inline(always)]
    pub fn tag_receive(&mut self, tag: u64, mask: u64, sink: Sink<'_>, cookie: u64) -> Posted {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        if !matcher.unexpected.is_empty()
            && let Some(message) = matcher.unexpected.find(tag, mask)
        {
            return self.receive_message(message, sink, cookie).expect("a message that has just been found");
        }
        Posted::Pending(matcher.post(ledger, tag, mask, sink, cookie))
    }

    /// As [`tag_receive`](Self::tag_receive), if no message at all waits. Otherwise it does nothing.
    #[inline(always)]
    pub fn tag_receive_ahead(&mut self, tag: u64, mask: u64, sink: Sink<'_>, cookie: u64) -> Option<OpId> {
        let Driver { ledger, matcher, .. } = &mut self.driver;
        matcher.unexpected.is_empty().then(|| matcher.post(ledger, tag, mask, sink, cookie))
    }

    /// The message that [`tag_receive`](Self::tag_receive) would get now. With `claim`, no other receive or probe
    /// finds it, and it has to be given to [`receive_message`](Self::receive_message) or [`discard`](Self::discard).
    pub fn tag_probe(&mut self, tag: u64, mask: u64, claim: bool) -> Option<Probed> {
        self.driver.matcher.probe(tag, mask, claim)
    }

    /// Receives a message that a probe has claimed, or the data that an active message offers.
    ///
    /// # Errors
    /// `InvalidParam` if it has been received or discarded before.
    #[inline(never)]
    pub fn receive_message(
        &mut self,
        message: MessageId,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let arrival = self.driver.matcher.unexpected.take(message).ok_or(Status::InvalidParam)?;
        let posted = tag::receive(&mut self.driver.ledger, arrival, sink, cookie);
        Ok(self.finish(posted))
    }

    /// Drops such a message unread. Its sender, if it waits, completes with `verdict`.
    pub fn discard(&mut self, message: MessageId, verdict: Result<(), Status>) {
        self.driver.matcher.discard(&mut self.driver.ledger, message, verdict);
        self.driver.settle();
    }

    /// Sends an active message. `header` is copied, and is at most [`max_am_header`](Self::max_am_header) long.
    #[inline(always)]
    pub fn am_send(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if self.am_send_at_once(to, id, header, source, flags) {
            return Ok(Posted::Done(Completion::immediate(cookie, to, source.cursor.len())));
        }
        self.send_active(to, Envelope { id, header, flags }, source, cookie)
    }

    #[inline(never)]
    fn send_active(
        &mut self,
        to: EndpointId,
        envelope: Envelope<'_>,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        if let Some(short) = envelope.short(source.cursor)
            && let Some(posted) =
                eager::try_short(&mut self.driver.ledger, &mut self.driver.ports, to, short, cookie)
        {
            return Ok(posted);
        }
        let op = am::queue(&mut self.driver.ledger, &self.driver.ports, to, envelope, source, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// The longest header of an active message.
    pub fn max_am_header(&self) -> usize {
        am::max_header(&self.driver.ports)
    }

    /// Takes back an active message that has been dealt with, to reuse its memory.
    #[inline]
    pub fn recycle(&mut self, message: ActiveMessage) {
        self.driver.inbox.recycle(message);
    }

    /// Appends to the endpoint's stream.
    pub fn stream_send(&mut self, to: EndpointId, source: Source<'_>, cookie: u64) -> Result<Posted, Status> {
        let op = stream::queue_send(&mut self.driver.ledger, to, source, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Receives from the endpoint's stream until `sink` is full, or holds a whole number of `unit` bytes and no more
    /// have arrived. So a `unit` of 1 takes what there is, and `usize::MAX` waits for all. What arrived before the
    /// endpoint failed, or the peer closed it, can still be received; after that the result is the failure, or
    /// `ConnectionReset`.
    pub fn stream_receive(
        &mut self,
        from: EndpointId,
        sink: Sink<'_>,
        unit: usize,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let op = stream::receive(&mut self.driver.ledger, from, sink, unit, cookie)?;
        Ok(self.finish(Posted::Pending(op)))
    }

    /// All bytes of the endpoint's stream that have arrived and not been received, which may be none.
    pub fn stream_take(&mut self, from: EndpointId) -> Result<Vec<u8>, Status> {
        let bytes = stream::take(&mut self.driver.ledger, from);
        self.driver.settle();
        bytes
    }

    /// The user's endpoints whose streams have such bytes.
    pub fn readable_streams(&self) -> impl Iterator<Item = EndpointId> {
        let endpoints = self.driver.ledger.endpoints.iter();
        endpoints
            .filter(|(_, it)| it.holder == endpoint::Holder::User && stream::backlog(it) > 0)
            .map(|(id, _)| id)
    }
}

/// One-sided operations. A post fails with `OutOfRange` past the region's end, with `InvalidAddress` without the
/// right, and with `InvalidParam` for a key of another peer. What only the owner can refuse, such as a put after an
/// unmap, fails the operation or the next flush.
impl Engine {
    /// Reads a key that the peer of `endpoint` has packed. It works on any endpoint to that peer's context.
    /// Bytes after the key's own end are ignored.
    ///
    /// # Errors
    /// `InvalidAddress` for a damaged key; `Unreachable` for one of another context.
    pub fn unpack_key(&self, endpoint: EndpointId, packed: &[u8]) -> Result<RemoteKey> {
        let endpoint = self.driver.ledger.endpoints.get(endpoint).ok_or(Status::NotConnected)?;
        let key = RemoteKey::unpack(packed, endpoint.nearby)?;
        if endpoint.lane.is_some() && key.0.packed.context != endpoint.peer.context {
            return Err(Error::new(
                Status::Unreachable,
                format!("the key was not packed by the context of {}", endpoint.peer),
            ));
        }
        Ok(key)
    }

    /// Writes `source` at `offset` in the key's region. It is complete once `source` may be reused.
    #[inline(always)]
    pub fn put(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        source: Source<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.access(Request {
            to,
            key,
            offset,
            action: Action::Put,
            data: source.cursor,
            region: source.region,
            cookie,
        })
    }

    /// Fills `sink` from `offset` in the key's region.
    #[inline(always)]
    pub fn get(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        sink: Sink<'_>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        self.access(Request {
            to,
            key,
            offset,
            action: Action::Get,
            data: sink.cursor,
            region: sink.region,
            cookie,
        })
    }

    /// Runs `op` on the aligned word at `offset` in the key's region, and writes the value before it to `old`,
    /// which is as long as the word.
    #[inline(always)]
    pub fn atomic<W: Word>(
        &mut self,
        to: EndpointId,
        key: &RemoteKey,
        offset: u64,
        op: AtomicOp<W>,
        old: Option<Sink<'_>>,
        cookie: u64,
    ) -> Result<Posted, Status> {
        let (action, data) =
            (Action::Atomic(AtomicRequest::new(op)), old.map_or(Cursor::EMPTY, |sink| sink.cursor));
        self.access(Request { to, key, offset, action, data, region: None, cookie })
    }

    #[inline(always)]
    fn access(&mut self, request: Request<'_>) -> Result<Posted, Status> {
        match initiator::post(&mut self.driver.ledger, &mut self.driver.ports, request)? {
            done @ Posted::Done(_) => Ok(done),
            pending => Ok(self.finish(pending)),
        }
    }

    /// Makes each endpoint's later one-sided operations take effect after its earlier ones.
    #[inline]
    pub fn fence(&mut self) {
        flush::fence_all(&mut self.driver.ledger);
    }

    /// Completes once the endpoint's earlier one-sided operations are over at the peer, and its earlier messages,
    /// apart from data that waits for a receive, are on their way.
    #[inline(always)]
    pub fn flush(&mut self, endpoint: EndpointId, cookie: u64) -> Result<Posted, Status> {
        flush::order_direct_accesses();
        if flush::is_flushed(self.driver.ledger.endpoints.open(endpoint)?) {
            return Ok(Posted::Done(Completion::immediate(cookie, endpoint, 0)));
        }
        let op = flush::start(&mut self.driver.ledger, endpoint, Waiter::User, cookie);
        Ok(self.finish(Posted::Pending(op)))
    }

    /// Flushes every endpoint.
    pub fn flush_all(&mut self, cookie: u64) -> Posted {
        flush::order_direct_accesses();
        let op = flush::start_all(&mut self.driver.ledger, cookie);
        self.finish(Posted::Pending(op))
    }
}
