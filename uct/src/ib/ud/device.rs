//! What the protocol asks of a datagram device, which may lose, repeat and reorder whatever it is given.
#![allow(unsafe_code)]

use ucs::Result;

use super::wire::Origin;
pub(super) use crate::ib::buffers::Buffer;
pub(super) use crate::ib::resolver::Purpose;

/// A device has finished reading a datagram's body once [`Device::finished`] has reached its ticket.
pub(super) type Ticket = u64;

pub(super) trait Device {
    /// How to reach one peer.
    type Route;
    /// A datagram that has arrived, which holds a receive buffer until it is released.
    type Datagram;

    /// The local port's name.
    fn name(&self) -> &str;

    /// Why no datagram gets through the local port now, if that is to blame.
    fn trouble(&self) -> Option<&'static str>;

    /// The way to `peer`, and the longest datagram on it.
    fn route(&mut self, peer: &Origin, purpose: Purpose) -> Result<(Self::Route, usize)>;

    /// The way to `peer`, if its port is one that a [`route`](Self::route) was lately made to.
    fn known_route(&self, peer: &Origin) -> Option<Self::Route>;

    /// Whether a route can be sent on, or why it never will be. `None` while it is being looked for.
    fn check(&self, _route: &Self::Route) -> Option<Result<()>> {
        Some(Ok(()))
    }

    /// Whether it takes another datagram.
    fn has_room(&self) -> bool;

    /// Queues a datagram of `head`, which is copied, and then `body`, which is not. It needs room.
    ///
    /// # Safety
    /// The body stays readable and registered until the ticket has finished, or the device is dropped.
    unsafe fn push(&mut self, to: &Self::Route, head: [&[u8]; 2], body: Option<Buffer>) -> Ticket;

    /// Queues a datagram of `head` and `body`, which are both copied. It needs room.
    fn push_copy(&mut self, to: &Self::Route, head: [&[u8]; 2], body: &[u8]);

    fn finished(&self) -> Ticket;

    /// A registered buffer of [`MAX_MESSAGE`](super::wire::MAX_MESSAGE) bytes, unless all are taken.
    fn take_buffer(&mut self) -> Option<Buffer>;

    fn give_buffer(&mut self, buffer: Buffer);

    fn bytes<'a>(&'a self, datagram: &'a Self::Datagram) -> &'a [u8];

    /// Whether the fabric says that `datagram` came from that port and queue pair.
    fn came_from(&self, datagram: &Self::Datagram, peer: &Origin) -> bool;

    fn release(&mut self, datagram: Self::Datagram);
}
