//! Any transport's interface, as a closed enum, so that the short paths are inlined.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::time::Instant;

use ucs::mem::Copier;
use ucs::{Result, Status};

#[cfg(not(feature = "sim"))]
use crate::absent::Absent as SimIface;
#[cfg(not(feature = "ib"))]
use crate::absent::{Absent as RcIface, Absent as UdIface};
#[cfg(feature = "ib")]
use crate::ib::{rc::RcIface, ud::UdIface};
use crate::loopback::LoopbackIface;
use crate::shm::{ShmIface, ShmSlot};
#[cfg(feature = "sim")]
use crate::sim::SimIface;
use crate::slot::{Parked, Parking};
use crate::tcp::TcpIface;
use crate::{
    Arm, Atomic, Caps, Direction, Distance, Ep, EpId, Event, Features, Iface, Local, Lull, Messages, Peek,
    Permit, Post, Remote, Run, Slot, Token,
};

/// An interface of whichever transport [`Md::open_iface`](crate::Md::open_iface) opened.
pub struct AnyIface(Kind, Box<Parking>);

impl AnyIface {
    pub(crate) fn new(kind: Kind) -> Self {
        Self(kind, Box::default())
    }
}

pub(crate) enum Kind {
    Loopback(Box<LoopbackIface>),
    Shm(Box<ShmIface>),
    Tcp(Box<TcpIface>),
    #[cfg_attr(not(feature = "ib"), expect(dead_code))]
    Rc(Box<RcIface>),
    #[cfg_attr(not(feature = "ib"), expect(dead_code))]
    Ud(Box<UdIface>),
    #[cfg_attr(not(feature = "sim"), expect(dead_code))]
    Sim(Box<SimIface>),
}

/// An endpoint of an [`AnyIface`].
pub struct AnyEp<'a> {
    iface: &'a mut Kind,
    parking: &'a mut Parking,
    id: EpId,
}

/// A slot of an [`AnyEp`].
pub struct AnySlot<'a>(SlotKind<'a>);

enum SlotKind<'a> {
    Shm(ShmSlot<'a>),
    Parked(Parked<'a>),
}

macro_rules! dispatch {
    ($kind:expr, $iface:ident => $call:expr) => {
        match $kind {
            Kind::Shm($iface) => $call,
            Kind::Loopback($iface) => $call,
            Kind::Tcp($iface) => $call,
            Kind::Rc($iface) => $call,
            Kind::Ud($iface) => $call,
            Kind::Sim($iface) => $call,
        }
    };
}

impl Iface for AnyIface {
    type Ep<'a> = AnyEp<'a>;

    #[inline]
    fn caps(&self) -> &Caps {
        dispatch!(&self.0, iface => iface.caps())
    }

    fn address(&self) -> Vec<u8> {
        dispatch!(&self.0, iface => iface.address())
    }

    fn reach(&self, address: &[u8]) -> Result<Distance> {
        dispatch!(&self.0, iface => iface.reach(address))
    }

    fn connect(&mut self, address: &[u8], greeting: &[u8]) -> Result<EpId> {
        dispatch!(&mut self.0, iface => iface.connect(address, greeting))
    }

    #[inline]
    fn ep(&mut self, id: EpId) -> AnyEp<'_> {
        AnyEp { iface: &mut self.0, parking: &mut self.1, id }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        dispatch!(&mut self.0, iface => iface.poll())
    }

    #[inline(always)]
    fn peek(&mut self) -> Peek<impl Messages> {
        match self.0 {
            Kind::Shm(ref mut iface) => iface.peek(),
            _ if self.is_idle() => Peek::Idle,
            _ => Peek::Unknown,
        }
    }

    /// Only these two can tell, and tests cost less than a jump through a table.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        matches!(&self.0, Kind::Loopback(iface) if iface.is_idle())
            || matches!(&self.0, Kind::Tcp(iface) if iface.is_idle())
    }

    fn sense(&mut self) -> Option<bool> {
        dispatch!(&mut self.0, iface => iface.sense())
    }

    fn lull(&mut self, lull: &mut Lull) -> bool {
        dispatch!(&mut self.0, iface => iface.lull(lull))
    }

    #[inline]
    fn give_way(&mut self) -> bool {
        dispatch!(&mut self.0, iface => iface.give_way())
    }

    fn look_for_connections(&mut self) {
        dispatch!(&mut self.0, iface => iface.look_for_connections());
    }

    fn spare_core(&mut self, is_spared: bool) {
        dispatch!(&mut self.0, iface => iface.spare_core(is_spared));
    }

    fn peer(&self, id: EpId) -> Option<String> {
        dispatch!(&self.0, iface => iface.peer(id))
    }

    fn arm(&mut self) -> Result<Arm> {
        dispatch!(&mut self.0, iface => iface.arm())
    }

    fn fd(&self) -> Option<BorrowedFd<'_>> {
        dispatch!(&self.0, iface => iface.fd())
    }

    fn deadline(&self) -> Option<Instant> {
        dispatch!(&self.0, iface => iface.deadline())
    }

    fn now(&self) -> Instant {
        dispatch!(&self.0, iface => iface.now())
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        dispatch!(&self.0, iface => iface.counters())
    }
}

impl AnyEp<'_> {
    /// [Reserves](Ep::reserve) `max_len` bytes, has `pack` fill them, and commits as many as it returns.
    /// It runs once, unless the answer is `Full` or an error.
    #[inline]
    pub fn send(
        &mut self,
        max_len: usize,
        token: Token,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<Post, Status> {
        let ep = AnyEp { iface: &mut *self.iface, parking: &mut *self.parking, id: self.id };
        let Some(mut slot) = ep.reserve(max_len, token)? else { return Ok(Post::Full) };
        let len = pack(slot.bytes());
        Ok(slot.commit(len))
    }
}

impl<'a> Ep for AnyEp<'a> {
    type Slot = AnySlot<'a>;

    #[inline]
    fn reserve(self, len: usize, token: Token) -> Result<Option<AnySlot<'a>>, Status> {
        let Self { iface, parking, id } = self;
        let parked = match iface {
            Kind::Shm(iface) => return Ok(iface.ep(id).reserve(len, token)?.map(SlotKind::Shm).map(AnySlot)),
            Kind::Loopback(iface) => parking.reserve(iface.ep(id), len, token),
            Kind::Tcp(iface) => parking.reserve(iface.ep(id), len, token),
            Kind::Rc(iface) => parking.reserve(iface.ep(id), len, token),
            Kind::Ud(iface) => parking.reserve(iface.ep(id), len, token),
            Kind::Sim(iface) => parking.reserve(iface.ep(id), len, token),
        };
        Ok(parked?.map(SlotKind::Parked).map(AnySlot))
    }

    /// With one kind of slot to give, the caller's later calls on it need no dispatch.
    #[inline(always)]
    fn reserve_ready(self, len: usize) -> Option<AnySlot<'a>> {
        let Kind::Shm(iface) = self.iface else { return None };
        Some(AnySlot(SlotKind::Shm(iface.ep(self.id).reserve_ready(len)?)))
    }

    fn is_connected(&mut self) -> bool {
        dispatch!(self.iface, iface => iface.ep(self.id).is_connected())
    }

    fn permit(&mut self) -> Option<Permit> {
        dispatch!(self.iface, iface => iface.ep(self.id).permit())
    }

    fn revoke(&mut self) -> bool {
        dispatch!(self.iface, iface => iface.ep(self.id).revoke())
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        if !payload.more.is_empty()
            && !dispatch!(self.iface, it => it.caps()).features.contains(Features::PLACEMENT)
        {
            return Err(Status::Unsupported);
        }
        // SAFETY: the caller keeps the payload unchanged and registered until the post completes, as the transport
        // asks.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).send_zcopy(header, payload, token)) }
    }

    unsafe fn receive_rest(&mut self, target: Local<'_>, token: Token) -> Result<Post, Status> {
        // SAFETY: the caller keeps the target writable and untouched until the post completes, as the transport asks.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).receive_rest(target, token)) }
    }

    unsafe fn put(&mut self, source: Local<'_>, target: Remote, token: Token) -> Result<Post, Status> {
        // SAFETY: the caller keeps the source until the post completes and has the peer's offer, as the transport asks.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).put(source, target, token)) }
    }

    unsafe fn put_gathered(
        &mut self,
        sources: &[Local<'_>],
        target: Remote,
        token: Token,
    ) -> Result<(Post, usize), Status> {
        // SAFETY: the caller keeps the sources until the post completes and has the peer's offer, as the transport
        // asks.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).put_gathered(sources, target, token)) }
    }

    unsafe fn get(&mut self, target: Local<'_>, source: Remote, token: Token) -> Result<Post, Status> {
        // SAFETY: the caller keeps the target until the post completes and has the peer's offer, as the transport asks.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).get(target, source, token)) }
    }

    unsafe fn transfer_list(
        &mut self,
        direction: Direction,
        runs: &[Run],
        token: Token,
    ) -> Result<(Post, usize), Status> {
        // SAFETY: the caller keeps each run until the post completes and has the peer's offer, as the transport asks.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).transfer_list(direction, runs, token)) }
    }

    fn atomic(&mut self, operation: Atomic, target: Remote, token: Token) -> Result<Post, Status> {
        dispatch!(self.iface, iface => iface.ep(self.id).atomic(operation, target, token))
    }

    fn fence(&mut self) {
        dispatch!(self.iface, iface => iface.ep(self.id).fence());
    }

    fn flush(&mut self, token: Token) -> Result<Post, Status> {
        dispatch!(self.iface, iface => iface.ep(self.id).flush(token))
    }

    fn close(&mut self) {
        dispatch!(self.iface, iface => iface.ep(self.id).close());
    }

    fn expect_replies_on(&mut self, other: EpId) {
        dispatch!(self.iface, iface => iface.ep(self.id).expect_replies_on(other));
    }

    fn sever(&mut self) {
        dispatch!(self.iface, iface => iface.ep(self.id).sever());
    }
}

impl Slot for AnySlot<'_> {
    #[inline(always)]
    fn bytes(&mut self) -> &mut [u8] {
        match &mut self.0 {
            SlotKind::Shm(slot) => slot.bytes(),
            SlotKind::Parked(slot) => slot.bytes(),
        }
    }

    #[inline(always)]
    fn copier(&self) -> Option<Copier> {
        match &self.0 {
            SlotKind::Shm(slot) => slot.copier(),
            SlotKind::Parked(slot) => slot.copier(),
        }
    }

    #[inline(always)]
    fn polled_len(&self) -> usize {
        match &self.0 {
            SlotKind::Shm(slot) => slot.polled_len(),
            SlotKind::Parked(slot) => slot.polled_len(),
        }
    }

    #[inline(always)]
    fn commit(self, len: usize) -> Post {
        match self.0 {
            SlotKind::Shm(slot) => slot.commit(len),
            SlotKind::Parked(slot) => slot.commit(len),
        }
    }
}
