//! The shared receive queue, whose buffers serve nothing else.
//!
//! It grows so as to hold every peer's window at once, and so a packet that was sent on credit lands whether or
//! not the owner polls. Once it can grow no more, the windows overlap: a packet that finds no buffer waits at its
//! sender, whose device retries for as long as it takes.
#![allow(unsafe_code)]

use std::io;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use ucs::{Error, Result};

use super::credits::Credits;
use super::options::Sizes;
use super::packet::MAX_PACKET;
use crate::ib::buffers::{Buffer, Slab};
use crate::ib::completions::Completions;
use crate::ib::verbs::{Device, Receive, Srq};

/// The most buffers in a slab.
const SLAB: usize = 64;
/// Buffers are posted again once one part in this many of a slab has been read.
const REFILL_FRACTION: usize = 4;
/// Buffers that have been read and are not yet posted again, though their credits may have gone back.
const IN_HAND: usize = SLAB / REFILL_FRACTION + Completions::BATCH;

struct Growth {
    /// Slabs that are posted, and the most that there can be.
    slabs: usize,
    max_slabs: usize,
    /// Buffers that peers have been promised.
    promised: usize,
}

/// The queue. Growing takes a lock; finding and posting a buffer do not.
pub(super) struct ReceiveQueue {
    pub srq: Arc<Srq>,
    slabs: Box<[OnceLock<Slab>]>,
    /// A slab has 2 to this power buffers.
    slab_bits: u32,
    window: u16,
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
            growth: Mutex::new(Growth { slabs: 1, max_slabs, promised: IN_HAND }),
            device: device.clone(),
        };
        queue.add_slab(0).map(|()| queue)
    }

    /// Makes room for one more peer, and returns its window.
    pub fn promise(&self) -> u16 {
        let mut growth = self.growth.lock();
        let window =
            |growth: &Growth| usize::from(self.window).clamp(1, (growth.max_slabs << self.slab_bits) / 4);
        let needed = |growth: &Growth| growth.promised + window(growth) + usize::from(Credits::UNCOUNTED);
        while growth.slabs < growth.max_slabs && growth.slabs << self.slab_bits < needed(&growth) {
            match self.add_slab(growth.slabs) {
                Ok(()) => growth.slabs += 1,
                Err(error) => {
                    ucs::debug!("the receive queue stops growing: {error}");
                    growth.max_slabs = growth.slabs;
                }
            }
        }
        growth.promised = needed(&growth);
        window(&growth) as u16
    }

    /// Takes back a window, whose buffers then serve the next peer.
    pub fn release(&self, window: u16) {
        self.growth.lock().promised -= usize::from(window) + usize::from(Credits::UNCOUNTED);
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

    /// Whether it may have no buffer left, if the owner has posted none since `received` packets arrived.
    pub fn may_be_empty(&self, received: usize) -> bool {
        received > 0 && received + IN_HAND >= self.len()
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
