//! One registration with the device. Its keys stop working when it is dropped.
#![allow(unsafe_code)]

use std::io;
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
            let raw = (library.ibv_reg_mr_iova2)(device.pd.raw(), start, span.len(), start as u64, flags);
            let handle = Handle::new(raw, library.ibv_dereg_mr)?;
            Ok(Self {
                local_key: (*raw).lkey,
                remote_key: (*raw).rkey,
                _handle: handle,
                _device: device.clone(),
            })
        }
    }
}
