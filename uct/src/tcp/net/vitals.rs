//! What the kernel knows of a connection: whether the peer is heard from, and whether written bytes have arrived.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};

use super::Link;

/// A peer that still offers this much room is not dropping segments for want of memory.
const AMPLE_WINDOW: u32 = 16 << 10;

/// Linux's `struct tcp_info`, as far as is needed. What an older kernel lacks stays zero.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Vitals {
    state: u8,
    _ca_state: u8,
    retransmits: u8,
    probes: u8,
    _to_unacked: [u32; 5],
    unacked: u32,
    _to_bytes_acked: [u32; 23],
    bytes_acked: u64,
    _to_segs_in: [u32; 3],
    segs_in: u32,
    notsent_bytes: u32,
    _to_snd_wnd: [u32; 20],
    snd_wnd: u32,
}

const _: () = assert!(std::mem::offset_of!(Vitals, snd_wnd) == 228);

impl Vitals {
    const SYN_SENT: u8 = 2;
    const CLOSE: u8 = 7;

    /// Segments of any kind from the peer, modulo 2^32. Always 0 on a kernel that does not count.
    pub fn heard(&self) -> u32 {
        self.segs_in
    }

    /// Whether the kernel's last segment or probe has gone unanswered, so that it is backing off.
    pub fn is_retrying(&self) -> bool {
        self.retransmits > 0 || self.probes > 0
    }

    /// Whether written bytes are still on their way to the peer's kernel.
    pub fn is_delivering(&self) -> bool {
        self.is_connected() && (self.unacked > 0 || self.notsent_bytes > 0)
    }

    fn is_connected(&self) -> bool {
        !matches!(self.state, Self::SYN_SENT | Self::CLOSE)
    }
}

/// A place in a connection's outgoing stream.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Offset(u64);

impl Link {
    pub fn vitals(&self) -> Vitals {
        let (mut vitals, mut len) = (Vitals::default(), size_of::<Vitals>() as libc::socklen_t);
        let fd = self.as_fd().as_raw_fd();
        // SAFETY: `vitals` has `len` bytes, and any bytes are valid for it. A failure leaves it zero.
        unsafe {
            libc::getsockopt(fd, libc::IPPROTO_TCP, libc::TCP_INFO, (&raw mut vitals).cast(), &mut len)
        };
        vitals
    }

    /// Whether written bytes are still on their way to a peer that may yet take them.
    pub fn is_delivering(&self) -> bool {
        self.vitals().is_delivering() && !self.is_given_up()
    }

    /// The end of what has been written, unless the peer's kernel has all of it.
    pub fn undelivered(&self) -> Option<Offset> {
        let mut vitals = self.vitals();
        while !self.has_delivered_all(&vitals) {
            let (before, mut queued) = (vitals.bytes_acked, 0 as c_int);
            // SAFETY: the request writes one `int`. A failure leaves it zero.
            unsafe { libc::ioctl(self.as_fd().as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
            vitals = self.vitals();
            // The two counts add up only if no acknowledgement came between them.
            if vitals.bytes_acked == before {
                return (queued > 0).then_some(Offset(before + queued as u64));
            }
        }
        None
    }

    /// Whether the peer's kernel has everything before `end`. It keeps that for its owner even through a reset.
    pub fn has_delivered(&self, vitals: &Vitals, Offset(end): Offset) -> bool {
        vitals.bytes_acked >= end || self.has_delivered_all(vitals)
    }

    /// Within one kernel, a segment that was sent has arrived, and its delayed acknowledgement is not worth waiting for.
    fn has_delivered_all(&self, vitals: &Vitals) -> bool {
        let is_flowing = !vitals.is_retrying() && vitals.snd_wnd >= AMPLE_WINDOW;
        vitals.is_connected()
            && vitals.notsent_bytes == 0
            && (vitals.unacked == 0 || (is_flowing && self.is_local()))
    }
}
