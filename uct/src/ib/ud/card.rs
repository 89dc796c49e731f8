//! The protocol's device on real verbs: one datagram queue pair and its send buffers.
//!
//! A chain with a body in it ends in a signalled send, so a ticket that someone waits for always finishes.
#![allow(unsafe_code)]

use std::mem;
use std::sync::Arc;

use ucs::{Error, Result, Status};

use super::Options;
use super::device::{Buffer, Device, Ticket};
use super::wire::{MAX_MESSAGE, MIN_MTU, Origin};
use crate::ib::buffers::{BufferPool, Slab};
use crate::ib::completions::Completions;
use crate::ib::datagram::{Datagram, DatagramQp, DatagramSizes, Destination};
use crate::ib::port::Port;
use crate::ib::resolver::Purpose;
use crate::ib::verbs::Sge;

/// How many datagrams with a copied body can wait for the device.
const COPIES: usize = 8;

/// The queue pair comes first, so that it is destroyed before what it reads.
pub(super) struct Card {
    pub qp: DatagramQp,
    pub completions: Completions,
    pool: BufferPool,
    /// Buffers for bodies that are not registered, each with the ticket of its last use, and the next one's index.
    copies: Slab,
    copy_tickets: [Ticket; COPIES],
    next_copy: usize,
    pub port: Arc<Port>,
    /// Something with a body was pushed since the last doorbell.
    signal: bool,
}

impl Card {
    pub fn open(port: &Arc<Port>, options: &Options) -> Result<Self> {
        let limits = &port.device.limits;
        if limits.max_sge < 2 {
            let message = format!("{} cannot send a header and a payload from two places", port.name);
            return Err(Error::new(Status::Unsupported, message));
        }
        // A round's messages hold their receive buffers, and as many again should stay posted.
        let least = 2 * Completions::BATCH as u32;
        let depth = |wanted: u32| wanted.max(least).min(limits.queue_depth).min(limits.cq_depth / 2);
        let (sends, receives) = (depth(options.send_queue), depth(options.receive_queue));
        let completions = Completions::new(&port.device, sends + receives, true)?;
        Ok(Self {
            qp: DatagramQp::new(
                port,
                completions.cq(),
                DatagramSizes { sends, receives, head_len: MIN_MTU },
            )?,
            completions,
            pool: BufferPool::new(&port.device, MAX_MESSAGE, options.send_buffers)?,
            copies: Slab::new(&port.device, port.address.mtu(), COPIES)?,
            copy_tickets: [0; COPIES],
            next_copy: 0,
            port: port.clone(),
            signal: false,
        })
    }

    /// Posts what was pushed, with one doorbell.
    #[inline]
    pub fn ring(&mut self) -> Result<()> {
        self.qp.ring(mem::take(&mut self.signal))
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        [
            self.qp.counts.named(),
            vec![
                ("address_handles", self.port.routes_made()),
                ("restarts", self.qp.restarts),
                self.completions.yields(),
            ],
        ]
        .concat()
    }
}

impl Device for Card {
    type Route = Destination;
    type Datagram = Datagram;

    fn name(&self) -> &str {
        &self.port.name
    }

    fn trouble(&self) -> Option<&'static str> {
        self.port.trouble()
    }

    fn route(&mut self, peer: &Origin, purpose: Purpose) -> Result<(Destination, usize)> {
        if let Some(obstacle) = self.port.address.obstacle(&peer.port) {
            return Err(Error::new(Status::Unreachable, obstacle));
        }
        self.port.check_address()?;
        let route = self.port.route(&peer.port, purpose)?;
        Ok((Destination { route, qp: peer.qp.get() }, self.port.path_mtu(&peer.port)))
    }

    fn known_route(&self, peer: &Origin) -> Option<Destination> {
        Some(Destination { route: self.port.known_route(&peer.port)?, qp: peer.qp.get() })
    }

    #[inline]
    fn check(&self, to: &Destination) -> Option<Result<()>> {
        to.route.outcome().map(|outcome| outcome.map_err(Error::clone))
    }

    #[inline]
    fn has_room(&self) -> bool {
        self.qp.room() > 0 && self.copy_tickets[self.next_copy % COPIES] <= self.qp.finished()
    }

    #[inline]
    unsafe fn push(&mut self, to: &Destination, head: [&[u8]; 2], body: Option<Buffer>) -> Ticket {
        let Some(body) = body else {
            self.qp.push(to, &head);
            return 0;
        };
        self.signal = true;
        // SAFETY: the caller keeps the body readable and registered until the ticket has finished, or the device is
        // dropped.
        unsafe { self.qp.push_with(to, &head, Sge::new(body.span, body.key)) }.map_or(0, |ticket| ticket + 1)
    }

    fn push_copy(&mut self, to: &Destination, head: [&[u8]; 2], body: &[u8]) {
        let buffer = self.copies.buffer(self.next_copy);
        let copy = Buffer { span: buffer.span.slice(0, body.len()), ..buffer };
        // SAFETY: there is room only once the buffer's last ticket has finished, and the slab outlives the queue pair.
        self.copy_tickets[self.next_copy] = unsafe {
            copy.span.as_mut_slice().copy_from_slice(body);
            self.push(to, head, Some(copy))
        };
        self.next_copy = (self.next_copy + 1) % COPIES;
    }

    #[inline]
    fn finished(&self) -> Ticket {
        self.qp.finished()
    }

    #[inline]
    fn take_buffer(&mut self) -> Option<Buffer> {
        self.pool.take()
    }

    #[inline]
    fn give_buffer(&mut self, buffer: Buffer) {
        self.pool.give(buffer);
    }

    #[inline]
    fn bytes<'a>(&'a self, datagram: &'a Datagram) -> &'a [u8] {
        self.qp.bytes(datagram)
    }

    #[inline]
    fn came_from(&self, datagram: &Datagram, peer: &Origin) -> bool {
        datagram.source_qp == peer.qp.get() && self.qp.came_from(datagram, &peer.port)
    }

    #[inline]
    fn release(&mut self, datagram: Datagram) {
        self.qp.release(datagram);
    }
}
