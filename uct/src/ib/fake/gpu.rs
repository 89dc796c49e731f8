//! GPU pages that a fake card reaches, though the process has no mapping of them that it could touch.
//!
//! A dma-buf is a file of those pages here, which starts at its descriptor's position.

use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use ucs::mem::Span;

use super::world::Outcome;

/// How a card has come by GPU pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuDirect {
    /// By `ibv_reg_dmabuf_mr`.
    DmaBuf,
    /// By `ibv_reg_mr`, and a kernel module.
    PeerMemory,
}

pub(super) struct GpuPages {
    pub by: GpuDirect,
    mapping: Span,
    /// The registered bytes.
    pub span: Span,
}

impl GpuPages {
    pub fn map(by: GpuDirect, fd: BorrowedFd<'_>, offset: usize, len: usize) -> Outcome<Self> {
        let start = rustix::fs::tell(fd).map_err(|_| libc::EBADF)?;
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address.
        let at = unsafe { mmap(ptr::null_mut(), offset + len, rights, MapFlags::SHARED, fd, start) };
        let mapping = Span::new(at.map_err(|_| libc::EINVAL)?.cast(), offset + len);
        Ok(Self { by, mapping, span: mapping.slice(offset, len) })
    }
}

impl Drop for GpuPages {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's.
        _ = unsafe { munmap(self.mapping.as_ptr().cast(), self.mapping.len()) };
    }
}
