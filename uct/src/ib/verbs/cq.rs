//! A completion queue, and the channel that lets its owner sleep.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{io, ptr};

use ucs::{Error, Result};

use super::Device;
use super::abi::*;
use super::events::nonblocking_duplicate;
use super::handle::{Handle, check};
use super::tap::Tap;

/// The outcome of one work request. After a failure only `id`, `qp`, `status` and `vendor_code` mean anything.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Completion(ibv_wc);

impl Completion {
    /// The id that the work request was posted with.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.wr_id
    }

    /// The number of the local queue pair.
    #[inline]
    pub fn qp(&self) -> u32 {
        self.0.qp_num
    }

    #[inline]
    pub fn succeeded(&self) -> bool {
        self.0.status == IBV_WC_SUCCESS
    }

    /// Whether it was given up because its queue pair had already failed.
    pub fn was_flushed(&self) -> bool {
        self.0.status == IBV_WC_WR_FLUSH_ERR
    }

    /// Whether the request's own memory or length was refused, so that posting it again cannot help.
    pub fn blames_request(&self) -> bool {
        matches!(self.0.status, IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR | IBV_WC_LOC_LEN_ERR)
    }

    /// An `IBV_WC_*` status.
    pub fn status(&self) -> u32 {
        self.0.status
    }

    pub fn vendor_code(&self) -> u32 {
        self.0.vendor_err
    }

    /// How many bytes were received.
    #[inline]
    pub fn received(&self) -> usize {
        self.0.byte_len as usize
    }

    /// The word that came beside a received message.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        (self.0.wc_flags & IBV_WC_WITH_IMM != 0).then(|| u32::from_be(self.0.imm_data))
    }

    /// The number of the queue pair that sent a received datagram.
    #[inline]
    pub fn source_qp(&self) -> u32 {
        self.0.src_qp
    }

    /// On InfiniBand, the LID that a received datagram came from.
    #[inline]
    pub fn source_lid(&self) -> u16 {
        self.0.slid
    }
}

struct Channel {
    fd: OwnedFd,
    handle: Handle<ibv_comp_channel>,
}

/// A completion queue. Whoever posts to it keeps it from overflowing.
pub(crate) struct Cq {
    pub(super) handle: Handle<ibv_cq>,
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    tap: Tap,
    channel: Option<Channel>,
    pub(super) device: Arc<Device>,
}

impl Cq {
    /// A queue with room for `depth` completions, and with `wakeup` a descriptor to sleep on.
    pub fn new(device: &Arc<Device>, depth: u32, wakeup: bool) -> Result<Arc<Self>> {
        let failed =
            |cause| Error::os(format_args!("cannot create a completion queue on {}", device.name), cause);
        let (library, context) = (device.library, device.context.raw());
        let poll = device.operations().poll_cq.ok_or_else(|| failed(io::ErrorKind::Unsupported.into()))?;
        // SAFETY: the context is open, and each object is paired with its destructor.
        unsafe {
            let mut channel = None;
            if wakeup {
                let raw = (library.ibv_create_comp_channel)(context);
                let handle = Handle::new(raw, library.ibv_destroy_comp_channel).map_err(failed)?;
                channel = Some(Channel { fd: nonblocking_duplicate((*raw).fd)?, handle });
            }
            let raw_channel = channel.as_ref().map_or(ptr::null_mut(), |channel| channel.handle.raw());
            let raw = (library.ibv_create_cq)(context, depth as c_int, ptr::null_mut(), raw_channel, 0);
            let handle = Handle::new(raw, library.ibv_destroy_cq).map_err(failed)?;
            Ok(Arc::new(Self { handle, poll, tap: Tap::default(), channel, device: device.clone() }))
        }
    }

    /// What [`AsyncEvent::QueueFailed`](super::AsyncEvent::QueueFailed) calls it.
    pub fn id(&self) -> usize {
        self.handle.raw() as usize
    }

    /// Fills the front of `batch`, and returns how much of it. `None` if the queue is broken.
    #[inline]
    pub fn poll(&self, batch: &mut [Completion]) -> Option<usize> {
        self.tap.poll(batch, |batch| self.poll_device(batch))
    }

    /// See [`Tap::open`].
    pub fn open_tap(&self) -> bool {
        self.tap.open()
    }

    /// See [`Tap::read`].
    pub fn read_tap(&self) -> Option<Vec<Completion>> {
        self.tap.read(|batch| self.poll_device(batch))
    }

    #[inline]
    fn poll_device(&self, batch: &mut [Completion]) -> Option<usize> {
        let _alone = self.device.exclude_threads();
        // SAFETY: a `Completion` is an `ibv_wc`, and the call is told how many there is room for.
        unsafe { (self.poll)(self.handle.raw(), batch.len() as c_int, batch.as_mut_ptr().cast()) }
            .try_into()
            .ok()
    }

    /// Readable once a completion has been added since [`arm`](Self::arm). `None` without `wakeup`.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.channel.as_ref().map(|channel| channel.fd.as_fd())
    }

    /// Quiets the descriptor until the next completion is added. Those already in the queue do not count.
    pub fn arm(&self) -> io::Result<()> {
        let library = self.device.library;
        let (Some(channel), Some(notify)) = (&self.channel, self.device.operations().req_notify_cq) else {
            return Err(io::Error::from_raw_os_error(libc::EOPNOTSUPP));
        };
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel serves only this queue, and each event is acknowledged once.
        unsafe {
            while (library.ibv_get_cq_event)(channel.handle.raw(), &mut cq, &mut context) == 0 {
                (library.ibv_ack_cq_events)(cq, 1);
            }
            let _alone = self.device.exclude_threads();
            check(notify(self.handle.raw(), 0))
        }
    }
}
