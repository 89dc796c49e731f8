//! Any transport's interface, as a closed enum, so that packing a message inlines into the transport.
#![allow(unsafe_code)]

use std::os::fd::BorrowedFd;
use std::time::Instant;

use ucs::{Result, Status};

#[cfg(not(feature = "sim"))]
use crate::absent::Absent as SimIface;
#[cfg(not(feature = "ib"))]
use crate::absent::{Absent as RcIface, Absent as UdIface};
#[cfg(feature = "ib")]
use crate::ib::{rc::RcIface, ud::UdIface};
use crate::loopback::LoopbackIface;
use crate::shm::{Outlet, ShmIface};
#[cfg(feature = "sim")]
use crate::sim::SimIface;
use crate::tcp::TcpIface;
use crate::{Arm, Atomic, Caps, Distance, Ep, EpId, Event, Glance, Iface, Local, Post, Remote, Token};

/// An interface of whichever transport [`Md::open_iface`](crate::Md::open_iface) opened.
pub struct AnyIface(pub(crate) Kind);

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
    id: EpId,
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

    #[inline(always)]
    fn ep(&mut self, id: EpId) -> AnyEp<'_> {
        AnyEp { iface: &mut self.0, id }
    }

    #[inline(always)]
    fn poll(&mut self) -> Option<Event<'_>> {
        dispatch!(&mut self.0, iface => iface.poll())
    }

    #[inline(always)]
    fn glance(&mut self) -> Glance<'_> {
        match self.0 {
            Kind::Shm(ref mut iface) => iface.glance(),
            _ if self.is_idle() => Glance::Nothing,
            _ => Glance::Unknown,
        }
    }

    /// Only these two can tell, and tests cost less than a jump through a table.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        matches!(&self.0, Kind::Loopback(iface) if iface.is_idle())
            || matches!(&self.0, Kind::Tcp(iface) if iface.is_idle())
    }

    #[inline]
    fn give_way(&mut self) -> bool {
        dispatch!(&mut self.0, iface => iface.give_way())
    }

    fn look_for_connections(&mut self) {
        dispatch!(&mut self.0, iface => iface.look_for_connections());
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

impl Ep for AnyEp<'_> {
    #[inline(always)]
    fn send(
        &mut self,
        max_len: usize,
        token: Token,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<Post, Status> {
        dispatch!(self.iface, iface => iface.ep(self.id).send(max_len, token, pack))
    }

    fn outlet(&mut self) -> Option<Outlet> {
        dispatch!(self.iface, iface => iface.ep(self.id).outlet())
    }

    unsafe fn send_zcopy(&mut self, header: &[u8], payload: Local<'_>, token: Token) -> Result<Post, Status> {
        // SAFETY: the caller's promise is the one that the transport asks for.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).send_zcopy(header, payload, token)) }
    }

    unsafe fn receive_rest(&mut self, target: Local<'_>, token: Token) -> Result<Post, Status> {
        // SAFETY: as above.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).receive_rest(target, token)) }
    }

    unsafe fn put(&mut self, source: Local<'_>, target: Remote, token: Token) -> Result<Post, Status> {
        // SAFETY: as above.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).put(source, target, token)) }
    }

    unsafe fn put_gathered(
        &mut self,
        sources: &[Local<'_>],
        target: Remote,
        token: Token,
    ) -> Result<(Post, usize), Status> {
        // SAFETY: as above.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).put_gathered(sources, target, token)) }
    }

    unsafe fn get(&mut self, target: Local<'_>, source: Remote, token: Token) -> Result<Post, Status> {
        // SAFETY: as above.
        unsafe { dispatch!(self.iface, iface => iface.ep(self.id).get(target, source, token)) }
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

    fn sever(&mut self) {
        dispatch!(self.iface, iface => iface.ep(self.id).sever());
    }
}
