//! The one way in which both transports read a completion queue, sleep on it, and explain its failures.
//!
//! Completions go from the device's queue into one fixed batch, and from there straight to their transport.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::{fmt, thread};

use ucs::{Error, Result, Status};

use super::port::Port;
use super::verbs::abi::*;
use super::verbs::{Completion, Cq, Device};
use crate::Arm;

/// Gives the processor to a software device, whose threads would otherwise have to take it from a poller that spins.
///
/// It does so only shortly after traffic, so that a worker's other transports do not pay for a device that is idle.
#[derive(Default)]
struct Courtesy {
    /// How many more empty polls count as shortly after.
    polls_left: u32,
    yields: u64,
}

impl Courtesy {
    const POLLS: u32 = 4096;
    const POLLS_PER_YIELD: u32 = 8;

    fn polled(&mut self, found: usize) {
        self.polls_left = if found > 0 { Self::POLLS } else { self.polls_left.saturating_sub(1) };
        if self.polls_left % Self::POLLS_PER_YIELD == 1 {
            self.yields += 1;
            thread::yield_now();
        }
    }
}

/// A completion queue, and the batch last taken from it.
pub(crate) struct Completions {
    cq: Arc<Cq>,
    batch: [Completion; Self::BATCH],
    next: usize,
    len: usize,
    /// `None` on a real card.
    courtesy: Option<Courtesy>,
}

impl Completions {
    /// The most completions that are taken at a time.
    pub const BATCH: usize = 16;
    /// The most batches in one round. They hold more than a receive queue of the default length.
    pub const ROUND: u32 = 128;

    /// Every work request that is posted to the queue can complete, signalled or not, so `depth` counts them all.
    pub fn new(device: &Arc<Device>, depth: u32, wakeup: bool) -> Result<Self> {
        let (cq, courtesy) =
            (Cq::new(device, depth, wakeup)?, device.limits.is_software.then(Courtesy::default));
        Ok(Self { cq, batch: Default::default(), next: 0, len: 0, courtesy })
    }

    pub fn cq(&self) -> &Arc<Cq> {
        &self.cq
    }

    /// Takes a new batch, unless some of the last is left. True if that has certainly emptied the queue.
    ///
    /// # Errors
    /// If the device refuses, which may have lost completions.
    #[inline]
    pub fn fill(&mut self) -> Result<bool> {
        if self.next < self.len {
            return Ok(false);
        }
        (self.next, self.len) = (0, self.cq.poll(&mut self.batch).ok_or_else(cannot_poll)?);
        if let Some(courtesy) = &mut self.courtesy {
            courtesy.polled(self.len);
        }
        Ok(self.len < Self::BATCH)
    }

    /// How often it has given way to a software device, as [`Iface::counters`](crate::Iface::counters) gives that.
    pub fn yields(&self) -> (&'static str, u64) {
        ("yields", self.courtesy.as_ref().map_or(0, |courtesy| courtesy.yields))
    }

    /// The next completion of the batch.
    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let completion = *self.batch[..self.len].get(self.next)?;
        self.next += 1;
        Some(completion)
    }

    /// The descriptor to sleep on. `None` without `wakeup`.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.cq.fd()
    }

    /// A copy of that descriptor, for the background thread to watch.
    pub fn duplicate_fd(&self) -> Result<OwnedFd> {
        let fd = self.fd().ok_or(Status::Unsupported)?.try_clone_to_owned();
        fd.map_err(|cause| Error::os("cannot duplicate a descriptor", cause))
    }

    /// Prepares to sleep. It is `Busy` if there is a completion to [`pop`](Self::pop) already.
    pub fn arm(&mut self) -> Result<Arm> {
        self.cq.arm().map_err(|cause| Error::os("cannot arm a completion queue", cause))?;
        // What was added before the queue was armed wakes nobody.
        self.fill()?;
        Ok(if self.next < self.len { Arm::Busy } else { Arm::Armed })
    }
}

#[cold]
fn cannot_poll() -> Error {
    Error::new(Status::Io, "the device cannot poll its completion queue; see the kernel's log")
}

/// The error of a completion that failed on `port`, in traffic with `peer` (its host and address).
#[cold]
pub(crate) fn transfer_error(port: &Port, peer: impl fmt::Display, completion: &Completion) -> Error {
    explain(port, completion).context(format_args!("{} to {peer}", port.name))
}

/// Why a completion failed on `port`.
#[cold]
pub(crate) fn explain(port: &Port, completion: &Completion) -> Error {
    let (status, what, cause) = match completion.status() {
        IBV_WC_RETRY_EXC_ERR => (
            Status::PeerTimeout,
            "transport retries exceeded",
            port.trouble().unwrap_or("the peer has exited or was killed, or the network drops its packets"),
        ),
        IBV_WC_RNR_RETRY_EXC_ERR => {
            (Status::PeerTimeout, "receiver-not-ready retries exceeded", "the peer has no receive buffers")
        }
        IBV_WC_REM_ACCESS_ERR => (
            Status::InvalidAddress,
            "remote access error",
            "the peer has unmapped that memory, or the key does not give this right over this range",
        ),
        IBV_WC_REM_INV_REQ_ERR => (
            Status::InvalidAddress,
            "remote invalid request",
            "the peer's device does not allow this operation, length or alignment",
        ),
        IBV_WC_REM_OP_ERR => {
            (Status::Io, "remote operation error", "the peer's device could not reach its own memory")
        }
        IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => (
            Status::InvalidAddress,
            "local protection error",
            "the local buffer is not registered with the right that this needs, or has been unmapped",
        ),
        IBV_WC_LOC_LEN_ERR => {
            (Status::Io, "local length error", "a message is longer than its buffer or the port allows")
        }
        IBV_WC_LOC_QP_OP_ERR => (
            Status::Io,
            "local operation error",
            port.trouble().unwrap_or("the device refused a work request, or has no route for it"),
        ),
        IBV_WC_BAD_RESP_ERR => {
            (Status::Io, "bad response", "the peer's device answered with the wrong kind of packet")
        }
        IBV_WC_WR_FLUSH_ERR => (
            Status::Io,
            "work request flushed",
            port.trouble().unwrap_or("the queue pair had already failed"),
        ),
        IBV_WC_FATAL_ERR => (Status::Io, "fatal error", "the device has failed; see the kernel's log"),
        _ => (Status::Io, "unexpected status", "a fault in the device or its driver"),
    };
    let (number, vendor) = (completion.status(), completion.vendor_code());
    let message = format!("{what} (status {number}, vendor code {vendor:#x}); likely cause: {cause}");
    Error::new(status, message).with_vendor_code(vendor)
}
