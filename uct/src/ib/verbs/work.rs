//! Work requests, laid out as the device's library reads them. Making one touches no memory.

use ucs::mem::Span;

use super::Ah;
use super::abi::*;
use crate::{Atomic, Remote};

/// A scatter/gather entry (SGE): a range of registered memory.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Sge(ibv_sge);

impl Sge {
    /// `span`, which is shorter than 4 GiB, under its local `key`.
    #[inline]
    pub fn new(span: Span, key: u32) -> Self {
        Self(ibv_sge { addr: span.address() as u64, length: span.len() as u32, lkey: key })
    }
}

/// A request for a send queue.
#[derive(Clone, Copy)]
pub(crate) struct Work {
    raw: ibv_send_wr,
    sges: [Sge; 2],
    is_on_device: bool,
}

// SAFETY: its pointers are followed only in `Qp::post`, whose caller answers for them.
#[allow(unsafe_code)]
unsafe impl Send for Work {}

impl Work {
    #[inline]
    fn new(opcode: u32) -> Self {
        Self {
            raw: ibv_send_wr { opcode, ..Default::default() },
            sges: Default::default(),
            is_on_device: false,
        }
    }

    /// A message on a reliable connection, with a word beside it.
    #[inline]
    pub fn send(immediate: u32) -> Self {
        let mut work = Self::new(IBV_WR_SEND_WITH_IMM);
        work.raw.imm_data = immediate.to_be();
        work
    }

    /// A datagram to queue pair `qp` of the port that `ah` leads to.
    #[inline]
    pub fn datagram(ah: &Ah, qp: u32, qkey: u32) -> Self {
        let mut work = Self::new(IBV_WR_SEND);
        work.raw.wr.ud = DatagramTarget { ah: ah.handle.raw(), remote_qpn: qp, remote_qkey: qkey };
        work
    }

    #[inline]
    pub fn write(target: Remote) -> Self {
        let mut work = Self::new(IBV_WR_RDMA_WRITE);
        work.raw.wr.rdma = RdmaTarget { remote_addr: target.address, rkey: target.key };
        work
    }

    #[inline]
    pub fn read(source: Remote) -> Self {
        let mut work = Self::write(source);
        work.raw.opcode = IBV_WR_RDMA_READ;
        work
    }

    #[inline]
    pub fn atomic(operation: Atomic, target: Remote) -> Self {
        let (opcode, compare_add, swap) = match operation {
            Atomic::Add(amount) => (IBV_WR_ATOMIC_FETCH_AND_ADD, amount, 0),
            Atomic::CompareSwap { expected, new } => (IBV_WR_ATOMIC_CMP_AND_SWP, expected, new),
        };
        let mut work = Self::new(opcode);
        work.raw.wr.atomic =
            AtomicTarget { remote_addr: target.address, compare_add, swap, rkey: target.key };
        work
    }

    /// Adds one of at most two SGEs. An empty one is left out, since some devices read a length of 0 as 2 GiB.
    #[inline]
    pub fn with(mut self, sge: Sge) -> Self {
        if sge.0.length != 0 {
            self.sges[self.raw.num_sge as usize] = sge;
            self.raw.num_sge += 1;
        }
        self
    }

    /// Has it gather `sges`, in place of any from [`with`](Self::with), and lists them in `room`. It is never inline.
    ///
    /// # Safety
    /// `room` is writable, is aligned to 8 bytes, and is otherwise left alone until the request has been posted.
    #[allow(unsafe_code)]
    pub unsafe fn with_list(mut self, sges: impl Iterator<Item = Sge>, room: Span) -> Self {
        (self.raw.sg_list, self.raw.num_sge, self.sges) = (room.as_ptr().cast(), 0, Default::default());
        for sge in sges.filter(|sge| sge.0.length != 0) {
            let entry = room.slice(self.raw.num_sge as usize * size_of::<Sge>(), size_of::<Sge>());
            // SAFETY: the entry lies inside `room`.
            unsafe { entry.as_ptr().cast::<Sge>().write(sge) };
            self.raw.num_sge += 1;
        }
        self
    }

    /// Says whether its bytes are a GPU's. The post copies inline bytes with the CPU, so those are never inline.
    #[inline]
    pub fn on_device(self, is_on_device: bool) -> Self {
        Self { is_on_device, ..self }
    }

    /// Makes the first SGE `more` bytes longer.
    #[inline]
    pub fn extend(&mut self, more: usize) {
        self.sges[0].0.length += more as u32;
    }

    /// The bytes in its SGEs.
    #[inline]
    pub fn len(&self) -> usize {
        self.sges.iter().map(|sge| sge.0.length as usize).sum()
    }

    /// Sets what its completion is called.
    #[inline]
    pub fn set_id(&mut self, id: u64) {
        self.raw.wr_id = id;
    }

    /// Asks for a completion even if it succeeds.
    #[inline]
    pub fn signal(&mut self) {
        self.raw.send_flags |= IBV_SEND_SIGNALED;
    }

    /// Holds it back until earlier reads and atomic operations are complete.
    #[inline]
    pub fn fence(&mut self) {
        self.raw.send_flags |= IBV_SEND_FENCE;
    }

    /// If it sends or writes at most `limit` bytes, has the post itself copy them. Says whether it does.
    #[inline]
    pub fn inline_up_to(&mut self, limit: usize) -> bool {
        let inline =
            self.raw.opcode < IBV_WR_RDMA_READ && (1..=limit).contains(&self.len()) && !self.is_on_device;
        if inline {
            self.raw.send_flags |= IBV_SEND_INLINE;
        }
        inline
    }

    /// Links `chain`, which must then stay where it is, and returns its head.
    #[inline]
    pub(super) fn link(chain: &mut [Self]) -> *mut ibv_send_wr {
        chain.iter_mut().rev().fold(std::ptr::null_mut(), |next, work| {
            work.raw.next = next;
            // Only a request with a list of its own has entries but no first SGE.
            if work.raw.num_sge == 0 || work.sges[0].0.length != 0 {
                work.raw.sg_list = work.sges.as_mut_ptr().cast();
            }
            &raw mut work.raw
        })
    }
}

/// A request for a receive queue.
#[derive(Clone, Copy)]
pub(crate) struct Receive {
    raw: ibv_recv_wr,
    sge: Sge,
}

// SAFETY: its pointers are followed only when it is posted, and whoever posts it answers for them.
#[allow(unsafe_code)]
unsafe impl Send for Receive {}

impl Receive {
    /// A receive into `sge`, whose completion is called `id`.
    #[inline]
    pub fn new(id: u64, sge: Sge) -> Self {
        Self { raw: ibv_recv_wr { wr_id: id, num_sge: 1, ..Default::default() }, sge }
    }

    /// As [`Work::link`].
    #[inline]
    pub(super) fn link(chain: &mut [Self]) -> *mut ibv_recv_wr {
        chain.iter_mut().rev().fold(std::ptr::null_mut(), |next, receive| {
            (receive.raw.next, receive.raw.sg_list) = (next, &raw mut receive.sge.0);
            &raw mut receive.raw
        })
    }
}
