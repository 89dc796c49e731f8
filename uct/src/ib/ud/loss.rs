//! A device that wraps another and drops some of what it is asked to send, for `UCX_UD_DROP_RATE`.
#![allow(unsafe_code)]

use ucs::Result;

use super::device::{Buffer, Device, Purpose, Ticket};
use super::wire::Origin;

pub(super) struct Lossy<D> {
    pub inner: D,
    rate: f64,
    random: fastrand::Rng,
    offered: u64,
    pub dropped: u64,
}

impl<D> Lossy<D> {
    /// At a `rate` of 0 it changes nothing.
    pub fn new(inner: D, rate: f64, seed: u64) -> Self {
        Self { inner, rate, random: fastrand::Rng::with_seed(seed), offered: 0, dropped: 0 }
    }

    /// Whether to drop the next datagram.
    #[inline]
    fn drops(&mut self) -> bool {
        self.offered += 1;
        let drops = self.rate > 0.0 && self.random.f64() < self.rate;
        self.dropped += u64::from(drops);
        drops
    }
}

impl<D> Drop for Lossy<D> {
    fn drop(&mut self) {
        if self.rate > 0.0 {
            ucs::info!("ud_verbs: dropped {} of {} datagrams on purpose", self.dropped, self.offered);
        }
    }
}

impl<D: Device> Device for Lossy<D> {
    type Route = D::Route;
    type Datagram = D::Datagram;

    #[inline]
    unsafe fn push(&mut self, to: &D::Route, head: [&[u8]; 2], body: Option<Buffer>) -> Ticket {
        if self.drops() {
            return 0;
        }
        // SAFETY: the caller keeps the body readable and registered until the ticket has finished, or the device is
        // dropped.
        unsafe { self.inner.push(to, head, body) }
    }

    fn push_copy(&mut self, to: &D::Route, head: [&[u8]; 2], body: &[u8]) {
        if !self.drops() {
            self.inner.push_copy(to, head, body);
        }
    }

    fn known_route(&self, peer: &Origin) -> Option<D::Route> {
        self.inner.known_route(peer)
    }

    fn name(&self) -> &str {
        self.inner.name()
    }

    fn trouble(&self) -> Option<&'static str> {
        self.inner.trouble()
    }

    fn route(&mut self, peer: &Origin, purpose: Purpose) -> Result<(D::Route, usize)> {
        self.inner.route(peer, purpose)
    }

    fn check(&self, route: &D::Route) -> Option<Result<()>> {
        self.inner.check(route)
    }

    fn has_room(&self) -> bool {
        self.inner.has_room()
    }

    fn finished(&self) -> Ticket {
        self.inner.finished()
    }

    fn take_buffer(&mut self) -> Option<Buffer> {
        self.inner.take_buffer()
    }

    fn give_buffer(&mut self, buffer: Buffer) {
        self.inner.give_buffer(buffer);
    }

    fn bytes<'a>(&'a self, datagram: &'a D::Datagram) -> &'a [u8] {
        self.inner.bytes(datagram)
    }

    fn came_from(&self, datagram: &D::Datagram, peer: &Origin) -> bool {
        self.inner.came_from(datagram, peer)
    }

    fn release(&mut self, datagram: D::Datagram) {
        self.inner.release(datagram);
    }
}
