//! From a worker to itself: the transport `self`, on the device `memory`.
//!
//! Posts fill one batch while the other is being polled, so a round ends however much is sent during it.
#![allow(unsafe_code)]

use std::mem;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ucs::slots::Slots;
use ucs::sys::host;
use ucs::{Error, Result, Status};

use crate::any::Kind;
use crate::common::{EventQueue, Notice, no_wakeup};
use crate::iface::check_greeting;
use crate::slot::check_commit;
use crate::{
    AnyIface, Arm, Caps, Costs, Distance, Ep, EpId, Event, Features, Iface, IfaceParams, Local, Lull, Md,
    MdAttr, Permit, Post, Remote, Resource, Slot, Token, Transport,
};

/// The name of the only device.
pub(crate) const DEVICE: &str = "memory";
const MAX_SEND: usize = 8192;
const BATCH_BYTES: usize = 16 * MAX_SEND;
const BATCH_MESSAGES: usize = 4096;
const SECRET_LEN: usize = 16;

/// The domain of the `self` transport. It needs no registration.
pub fn domain() -> Arc<dyn Md> {
    Arc::new(LoopbackMd(MdAttr { name: Transport::Loopback.name().into(), ..MdAttr::default() }))
}

struct LoopbackMd(MdAttr);

impl Md for LoopbackMd {
    fn attr(&self) -> &MdAttr {
        &self.0
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource { transport: Transport::Loopback, device: DEVICE.into() }]
    }

    fn open_iface(&self, resource: &Resource, params: &IfaceParams) -> Result<AnyIface> {
        if !self.resources().contains(resource) {
            return Err(resource.missing_from(self.attr()));
        }
        Ok(AnyIface::new(Kind::Loopback(Box::new(LoopbackIface::new(params)))))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    PeerClosed,
    Closed,
}

/// One end of a connection.
struct End {
    peer: EpId,
    state: State,
    /// It answered `Full`, and is owed a `Writable`.
    blocked: bool,
}

/// The bytes of one round's messages.
struct Batch {
    bytes: Box<[u8]>,
    used: usize,
}

impl Batch {
    fn new() -> Self {
        Self { bytes: vec![0; BATCH_BYTES].into(), used: 0 }
    }
}

pub(crate) struct LoopbackIface {
    caps: Caps,
    secret: [u8; SECRET_LEN],
    wakeup: bool,
    ends: Slots<End>,
    filling: Batch,
    draining: Batch,
    /// A message is a range of `draining` if it is of this round, and otherwise of `filling`.
    events: EventQueue<Range<usize>>,
    /// How many more events this round has; `None` between rounds.
    due: Option<usize>,
    reset: Error,
}

impl LoopbackIface {
    fn new(params: &IfaceParams) -> Self {
        let costs = Costs {
            latency: 0.0,
            overhead: 5.0,
            copy_bandwidth: 10.0,
            zcopy_overhead: 5.0,
            zcopy_bandwidth: 20.0,
        };
        let caps = Caps {
            transport: Transport::Loopback,
            device: DEVICE.into(),
            features: Features::RMA,
            max_send: MAX_SEND,
            max_zcopy: 0,
            max_rma: usize::MAX,
            max_unregistered: usize::MAX,
            costs,
        };
        let message = "self on memory: the peer, which is this worker, closed its end of the connection";
        Self {
            caps,
            secret: host::secret(),
            wakeup: params.may_arm(),
            ends: Slots::default(),
            filling: Batch::new(),
            draining: Batch::new(),
            events: EventQueue::default(),
            due: None,
            reset: Error::new(Status::ConnectionReset, message),
        }
    }

    /// Starts a round, unless there would be nothing in it.
    #[inline]
    fn start_round(&mut self) -> Option<usize> {
        if self.events.is_empty() {
            return None;
        }
        self.draining.used = 0;
        mem::swap(&mut self.filling, &mut self.draining);
        Some(self.events.len())
    }
}

impl Iface for LoopbackIface {
    type Ep<'a> = LoopbackEp<'a>;

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn address(&self) -> Vec<u8> {
        self.secret.to_vec()
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        if address.len() != SECRET_LEN {
            Err(Error::new(Status::InvalidAddress, "not an address of the self transport"))
        } else if address != self.secret {
            Err(Error::new(Status::Unreachable, "another worker"))
        } else {
            Ok(Distance::Host)
        }
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        self.reach(address)?;
        check_greeting(greeting)?;
        let end = |peer| End { peer, state: State::Open, blocked: false };
        let connecting = EpId(self.ends.insert(end(EpId(self.ends.next_id()))));
        let accepted = EpId(self.ends.insert(end(connecting)));
        self.ends[connecting.0].peer = accepted;
        self.events.push(Notice::Accepted(accepted, greeting.into()));
        Ok(connecting)
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> LoopbackEp<'_> {
        LoopbackEp { iface: self, id }
    }

    #[inline]
    fn poll(&mut self) -> Option<Event<'_>> {
        let mut due = self.due.take().or_else(|| self.start_round())?;
        loop {
            due = due.checked_sub(1)?;
            let is_closed = |ep: EpId| self.ends.get(ep.0).is_none_or(|end| end.state == State::Closed);
            let notice = match self.events.pop()? {
                Notice::Message(ep, _) | Notice::Writable(ep) if is_closed(ep) => continue,
                Notice::Message(ep, at) => {
                    self.due = Some(due);
                    return Some(Event::Message { ep, data: &self.draining.bytes[at], rest: 0 });
                }
                Notice::Writable(ep) => {
                    self.ends[ep.0].blocked = false;
                    Notice::Writable(ep)
                }
                Notice::Ended(ep, _) => {
                    let error = (!is_closed(ep)).then(|| self.reset.clone());
                    self.ends.remove(ep.0);
                    Notice::Ended(ep, error)
                }
                notice => notice,
            };
            self.due = Some(due);
            return Some(self.events.lend(notice));
        }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.due.is_none() && self.events.is_empty()
    }

    fn lull(&mut self, _: &mut Lull) -> bool {
        self.is_idle()
    }

    fn peer(&self, _: EpId) -> Option<String> {
        Some("this worker".into())
    }

    fn arm(&mut self) -> Result<Arm> {
        if !self.wakeup {
            return Err(no_wakeup());
        }
        Ok(if self.events.is_empty() { Arm::Armed } else { Arm::Busy })
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

pub(crate) struct LoopbackEp<'a> {
    iface: &'a mut LoopbackIface,
    id: EpId,
}

impl LoopbackEp<'_> {
    /// The other end, or `None` if it has closed.
    #[inline]
    fn peer(&self) -> Result<Option<EpId>, Status> {
        match self.iface.ends.get(self.id.0) {
            Some(End { state: State::Open, peer, .. }) => Ok(Some(*peer)),
            Some(End { state: State::PeerClosed, .. }) => Ok(None),
            _ => Err(Status::NotConnected),
        }
    }

    #[cold]
    fn block(&mut self) {
        if !mem::replace(&mut self.iface.ends[self.id.0].blocked, true) {
            self.iface.events.push(Notice::Writable(self.id));
        }
    }

    /// # Safety
    /// As for [`ucs::mem::copy_overlapping`].
    unsafe fn copy(&self, from: *const u8, to: *mut u8, len: usize) -> Result<Post, Status> {
        if self.peer()?.is_none() {
            return Ok(Post::Full);
        }
        // SAFETY: the caller has `len` bytes readable at `from` and writable at `to`.
        unsafe { ucs::mem::copy_overlapping(from, to, len) };
        Ok(Post::Done)
    }
}

pub(crate) struct LoopbackSlot<'a> {
    batch: &'a mut Batch,
    events: &'a mut EventQueue<Range<usize>>,
    peer: EpId,
    len: usize,
}

impl Slot for LoopbackSlot<'_> {
    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        &mut self.batch.bytes[self.batch.used..][..self.len]
    }

    #[inline]
    fn commit(self, len: usize) -> Post {
        check_commit(len, self.len);
        let start = self.batch.used;
        self.batch.used = (start + len).next_multiple_of(size_of::<u64>());
        self.events.push(Notice::Message(self.peer, start..start + len));
        Post::Done
    }
}

impl<'a> Ep for LoopbackEp<'a> {
    type Slot = LoopbackSlot<'a>;

    #[inline]
    fn reserve(mut self, len: usize, _: Token) -> Result<Option<LoopbackSlot<'a>>, Status> {
        let peer = self.peer()?;
        if len > MAX_SEND {
            return Err(Status::InvalidParam);
        }
        let Some(peer) = peer else { return Ok(None) };
        let LoopbackIface { filling, events, due, .. } = &self.iface;
        if filling.used + len > BATCH_BYTES || events.len() - due.unwrap_or(0) >= BATCH_MESSAGES {
            self.block();
            return Ok(None);
        }
        Ok(Some(LoopbackSlot { batch: &mut self.iface.filling, events: &mut self.iface.events, peer, len }))
    }

    fn is_connected(&mut self) -> bool {
        self.peer().is_ok()
    }

    /// The peer is this worker, which does not shut itself out.
    fn permit(&mut self) -> Option<Permit> {
        Some(Permit::irrevocable())
    }

    unsafe fn put(&mut self, source: Local<'_>, target: Remote, _: Token) -> Result<Post, Status> {
        // SAFETY: the source is readable, and the peer, which is this process, has offered the target.
        unsafe { self.copy(source.span.as_ptr(), target.address as *mut u8, source.span.len()) }
    }

    unsafe fn get(&mut self, target: Local<'_>, source: Remote, _: Token) -> Result<Post, Status> {
        // SAFETY: the target is writable, and the peer, which is this process, has offered the source.
        unsafe { self.copy(source.address as *const u8, target.span.as_ptr(), target.span.len()) }
    }

    fn flush(&mut self, _: Token) -> Result<Post, Status> {
        Ok(if self.peer()?.is_some() { Post::Done } else { Post::Full })
    }

    fn close(&mut self) {
        let LoopbackIface { ends, events, .. } = self.iface;
        let Some(end) = ends.get_mut(self.id.0) else { return };
        let peer = end.peer;
        if mem::replace(&mut end.state, State::Closed) == State::Open {
            ends[peer.0].state = State::PeerClosed;
            [self.id, peer].into_iter().for_each(|ep| events.push(Notice::Ended(ep, None)));
        }
    }
}
