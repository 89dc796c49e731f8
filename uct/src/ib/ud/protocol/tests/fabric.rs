//! A datagram device that reads bodies as late as it may, and that poisons the buffers it gets back.
#![allow(unsafe_code)]

use std::collections::{BTreeSet, VecDeque};

use ucs::Result;
use ucs::mem::Span;
use zerocopy::FromZeros;

use super::allocator::refusing;
use crate::ib::ud::device::{Buffer, Device, Purpose, Ticket};
use crate::ib::ud::wire::{MAX_MESSAGE, Origin};

/// The queue pair of the node with this number.
pub fn origin(node: usize) -> Origin {
    Origin { qp: (node as u32).into(), ..Origin::new_zeroed() }
}

#[derive(Clone, Debug)]
pub struct Datagram {
    pub from: usize,
    pub to: usize,
    pub bytes: Vec<u8>,
}

pub struct Nic {
    node: usize,
    pub mtu: usize,
    pub depth: usize,
    pub max_buffers: usize,
    queue: VecDeque<(Datagram, Option<Buffer>)>,
    finished: Ticket,
    buffers: Vec<Vec<u8>>,
    free: Vec<Buffer>,
    routes: BTreeSet<usize>,
}

impl Nic {
    pub fn new(node: usize, mtu: usize) -> Self {
        let (queue, buffers, free, routes) = Default::default();
        Self { node, mtu, depth: 512, max_buffers: 512, queue, finished: 0, buffers, free, routes }
    }

    /// Sends the oldest datagram in its queue.
    pub fn emit(&mut self) -> Option<Datagram> {
        let (mut datagram, body) = self.queue.pop_front()?;
        // SAFETY: the ticket has not finished.
        datagram.bytes.extend_from_slice(body.map_or(&[], |body| unsafe { body.span.as_slice() }));
        assert!(datagram.bytes.len() <= self.mtu);
        self.finished += 1;
        Some(datagram)
    }

    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }

    /// Whether it has yet to read some of `memory`.
    pub fn reads(&self, memory: Span) -> bool {
        self.queue.iter().filter_map(|(_, body)| *body).any(|body| memory.contains(body.span))
    }

    pub fn buffers_out(&self) -> usize {
        self.buffers.len() - self.free.len()
    }
}

impl Device for Nic {
    type Route = usize;
    type Datagram = Datagram;

    fn name(&self) -> &str {
        "virtual0:1"
    }

    fn trouble(&self) -> Option<&'static str> {
        None
    }

    fn route(&mut self, peer: &Origin, _: Purpose) -> Result<(usize, usize)> {
        self.routes.insert(peer.qp.get() as usize);
        Ok((peer.qp.get() as usize, self.mtu))
    }

    fn known_route(&self, peer: &Origin) -> Option<usize> {
        self.routes.get(&(peer.qp.get() as usize)).copied()
    }

    fn has_room(&self) -> bool {
        self.queue.len() < self.depth
    }

    unsafe fn push(&mut self, &to: &usize, head: [&[u8]; 2], body: Option<Buffer>) -> Ticket {
        assert!(self.has_room());
        refusing(false, || {
            self.queue.push_back((Datagram { from: self.node, to, bytes: head.concat() }, body))
        });
        body.map_or(0, |_| self.finished + self.queue.len() as u64)
    }

    fn push_copy(&mut self, to: &usize, head: [&[u8]; 2], body: &[u8]) {
        // SAFETY: there is no body.
        unsafe { self.push(to, [&refusing(false, || head.concat()), body], None) };
    }

    fn finished(&self) -> Ticket {
        self.finished
    }

    fn take_buffer(&mut self) -> Option<Buffer> {
        if self.free.is_empty() && self.buffers.len() < self.max_buffers {
            refusing(false, || {
                self.buffers.push(vec![0; MAX_MESSAGE]);
                self.free.reserve(self.buffers.len());
            });
            self.free.push(Buffer { span: Span::of_mut(self.buffers.last_mut()?), key: 0 });
        }
        self.free.pop()
    }

    fn give_buffer(&mut self, buffer: Buffer) {
        assert!(!self.reads(buffer.span));
        // SAFETY: the buffer is ours again.
        unsafe { buffer.span.as_mut_slice() }.fill(0xee);
        self.free.push(buffer);
    }

    fn bytes<'a>(&'a self, datagram: &'a Datagram) -> &'a [u8] {
        &datagram.bytes
    }

    fn came_from(&self, datagram: &Datagram, peer: &Origin) -> bool {
        origin(datagram.from) == *peer
    }

    fn release(&mut self, _: Datagram) {}
}
