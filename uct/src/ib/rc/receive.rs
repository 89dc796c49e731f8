//! The shared receive queue, whose buffers serve nothing else.
//!
//! Every credit that a peer holds has a buffer behind it, so a packet lands whether or not the owner polls. Each peer
//! has a window of one for as long as it is connected, and the rest of each window comes from a reserve that all share.
//! A peer for which there are no buffers is not connected.
#![allow(unsafe_code)]

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ucs::{Error, Result, Status};

use super::credits::Credits;
use super::options::Sizes;
use super::packet::MAX_PACKET;
use crate::ib::buffers::{Buffer, Slab};
use crate::ib::verbs::{Device, Receive, Srq};

/// The most buffers in a slab.
const SLAB: usize = 64;
/// Buffers are posted again once one part in this many of a slab has been read.
const REFILL_FRACTION: usize = 4;
/// The buffers of a peer whose window is one.
pub(super) const LEAST_SHARE: u16 = 1 + Credits::UNCOUNTED;
/// A new peer's window takes one part in this many of what is left of the reserve.
const FIRST_SHARE: u32 = 3;

struct Growth {
    /// Slabs that are posted.
    slabs: usize,
    /// Buffers that peers have been promised, and those that can have been read and not yet posted again.
    promised: usize,
    /// How much windows can still grow.
    reserve: u32,
    peers: usize,
}

/// The queue. Growing takes a lock; finding and posting a buffer do not.
pub(super) struct ReceiveQueue {
    pub srq: Arc<Srq>,
    slabs: Box<[OnceLock<Slab>]>,
    /// A slab has 2 to this power buffers.
    slab_bits: u32,
    /// The largest that one peer's grows to.
    pub window: u16,
    growth: Mutex<Growth>,
    device: Arc<Device>,
}

impl ReceiveQueue {
    pub fn new(device: &Arc<Device>, sizes: &Sizes) -> Result<Self> {
        let slab_bits = sizes.receives.min(SLAB as u32).ilog2();
        let max_slabs = (sizes.receives >> slab_bits) as usize;
        let queue = Self {
            srq: Srq::new(device, sizes.receives)?,
            slabs: (0..max_slabs).map(|_| OnceLock::new()).collect(),
            slab_bits,
            window: sizes.window,
            growth: Mutex::new(Growth {
                slabs: 1,
                promised: (1 << slab_bits) / REFILL_FRACTION + 1,
                reserve: sizes.reserve,
                peers: 0,
            }),
            device: device.clone(),
        };
        queue.add_slab(0).map(|()| queue)
    }

    /// Makes room for one more peer, and returns its window.
    pub fn admit(&self) -> Result<u16> {
        let mut growth = self.growth.lock();
        self.promise(&mut growth, LEAST_SHARE)?;
        growth.peers += 1;
        let wanted = (growth.reserve / FIRST_SHARE).min(u32::from(self.window) - 1) as u16;
        drop(growth);
        Ok(1 + self.lend(wanted))
    }

    /// Takes up to `wanted` buffers from the reserve, and returns how many.
    pub fn lend(&self, wanted: u16) -> u16 {
        let mut growth = self.growth.lock();
        let count = growth.reserve.min(wanted.into()) as u16;
        if let Err(error) = self.promise(&mut growth, count) {
            ucs::debug!("windows stop growing: {error}");
            growth.reserve = 0;
            return 0;
        }
        growth.reserve -= u32::from(count);
        count
    }

    fn promise(&self, growth: &mut Growth, count: u16) -> Result<()> {
        while growth.slabs << self.slab_bits < growth.promised + usize::from(count) {
            if growth.slabs == self.slabs.len() {
                let message = "the receive queue has no room for another peer; add ud to UCX_TLS";
                return Err(Error::new(Status::ExceedsLimit, message));
            }
            self.add_slab(growth.slabs)?;
            growth.slabs += 1;
        }
        growth.promised += usize::from(count);
        Ok(())
    }

    /// Puts so many buffers of a window back in the reserve.
    pub fn take_back(&self, count: u16) {
        let mut growth = self.growth.lock();
        (growth.promised, growth.reserve) =
            (growth.promised - usize::from(count), growth.reserve + u32::from(count));
    }

    /// Takes back all of a peer's buffers, given its window.
    pub fn release(&self, window: u16) {
        self.take_back(window - 1);
        let mut growth = self.growth.lock();
        (growth.promised, growth.peers) = (growth.promised - usize::from(LEAST_SHARE), growth.peers - 1);
    }

    /// How many have been admitted and not released.
    pub fn peers(&self) -> usize {
        self.growth.lock().peers
    }

    /// How many buffers to post again at a time.
    #[inline]
    pub fn refill(&self) -> usize {
        (1 << self.slab_bits) / REFILL_FRACTION
    }

    /// How many buffers there are.
    pub fn len(&self) -> usize {
        self.growth.lock().slabs << self.slab_bits
    }

    fn add_slab(&self, index: usize) -> Result<()> {
        let slab = Slab::new(&self.device, MAX_PACKET, 1 << self.slab_bits)?;
        self.slabs[index].get_or_init(|| slab);
        let ids = index << self.slab_bits..(index + 1) << self.slab_bits;
        let mut chain: Vec<_> = ids.map(|id| self.request(id as u64)).collect();
        // SAFETY: the buffers are new.
        unsafe { self.post(&mut chain) }.map_err(|cause| Error::os("cannot post receive buffers", cause))
    }

    /// The buffer that a receive's completion names.
    #[inline]
    pub fn buffer(&self, id: u64) -> Buffer {
        let slab =
            self.slabs[(id >> self.slab_bits) as usize].get().expect("only a slab that exists is posted");
        slab.buffer(id as usize & ((1 << self.slab_bits) - 1))
    }

    /// What posts that buffer again.
    #[inline]
    pub fn request(&self, id: u64) -> Receive {
        Receive::new(id, self.buffer(id).sge(MAX_PACKET))
    }

    /// # Safety
    /// `chain` came from [`request`](Self::request), and nothing reads its buffers until they complete again.
    #[inline]
    pub unsafe fn post(&self, chain: &mut [Receive]) -> io::Result<()> {
        // SAFETY: the caller leaves these buffers alone until they complete. The device writes only through a slab's
        // registration, which ends before its memory is unmapped.
        unsafe { self.srq.post(chain) }
    }
}
