//! One registration with the device. Its keys stop working when it is dropped.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use ucs::mem::Span;

use super::Device;
use super::abi::ibv_mr;
use super::handle::Handle;

/// A memory region.
pub(crate) struct Mr {
    pub local_key: u32,
    pub remote_key: u32,
    _handle: Handle<ibv_mr>,
    _device: Arc<Device>,
}

impl Mr {
    /// Registers `span` with `IBV_ACCESS_*` flags.
    ///
    /// # Safety
    /// While the region lives, whoever has a key may read and write the memory as `flags` allow.
    pub unsafe fn new(device: &Arc<Device>, span: Span, flags: u32) -> io::Result<Self> {
        let (library, start) = (device.library, span.as_ptr().cast());
        // SAFETY: the caller lets the holder of a key touch `span` as `flags` allow, and the kernel checks the range.
        // This verb, unlike `ibv_reg_mr`, leaves out the optional flags where the kernel is too old for them.
        unsafe {
            Self::made(
                device,
                (library.ibv_reg_mr_iova2)(device.pd.raw(), start, span.len(), start as u64, flags),
            )
        }
    }

    /// The same for the bytes at `offset` in a dma-buf, which posts name by the addresses of `span`.
    ///
    /// # Safety
    /// As for [`new`](Self::new).
    pub unsafe fn of_dma_buf(
        device: &Arc<Device>,
        (fd, offset): (&OwnedFd, usize),
        span: Span,
        flags: u32,
    ) -> io::Result<Self> {
        let (register, address) = (device.library.ibv_reg_dmabuf_mr, span.address() as u64);
        // SAFETY: the caller lets the holder of a key touch the bytes as `flags` allow, and the kernel checks the range.
        unsafe {
            Self::made(
                device,
                register(device.pd.raw(), offset as u64, span.len(), address, fd.as_raw_fd(), flags as i32),
            )
        }
    }

    /// # Safety
    /// `raw` is what a verb has just returned for a new region of `device`.
    unsafe fn made(device: &Arc<Device>, raw: *mut ibv_mr) -> io::Result<Self> {
        // SAFETY: the handle refuses null, and owns any other.
        unsafe {
            let handle = Handle::new(raw, device.library.ibv_dereg_mr)?;
            Ok(Self {
                local_key: (*raw).lkey,
                remote_key: (*raw).rkey,
                _handle: handle,
                _device: device.clone(),
            })
        }
    }
}
