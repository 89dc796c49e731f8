//! Queue pairs, shared receive queues and address handles.
//!
//! Each change of state passes exactly the attributes that `ibv_modify_qp(3)` requires for it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, ptr};

use ucs::{Error, Result};

use super::abi::*;
use super::handle::{Handle, check};
use super::{Cq, Device, Receive, Work};

/// The way to a port, for datagrams. It must outlive the work requests that name it.
pub(crate) struct Ah {
    pub(super) handle: Handle<ibv_ah>,
    _device: Arc<Device>,
}

impl Ah {
    /// On RoCE this asks the kernel for the next hop's Ethernet address, and can take a second to fail.
    pub fn new(device: &Arc<Device>, mut path: ibv_ah_attr) -> io::Result<Self> {
        let library = device.library;
        // SAFETY: the domain lives, and the object is paired with its destructor.
        let handle = unsafe {
            Handle::new((library.ibv_create_ah)(device.pd.raw(), &mut path), library.ibv_destroy_ah)
        }?;
        Ok(Self { handle, _device: device.clone() })
    }
}

/// A receive queue that many queue pairs take buffers from.
pub(crate) struct Srq {
    handle: Handle<ibv_srq>,
    post: unsafe extern "C" fn(*mut ibv_srq, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
    _device: Arc<Device>,
}

impl Srq {
    pub fn new(device: &Arc<Device>, depth: u32) -> Result<Arc<Self>> {
        let failed =
            |cause| Error::os(format_args!("cannot create a shared receive queue on {}", device.name), cause);
        let post =
            device.operations().post_srq_recv.ok_or_else(|| failed(io::ErrorKind::Unsupported.into()))?;
        let attr = ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
        let (library, mut attributes) = (device.library, ibv_srq_init_attr { attr, ..Default::default() });
        // SAFETY: the domain lives, and the object is paired with its destructor.
        let handle = unsafe {
            Handle::new((library.ibv_create_srq)(device.pd.raw(), &mut attributes), library.ibv_destroy_srq)
        };
        Ok(Arc::new(Self { handle: handle.map_err(failed)?, post, _device: device.clone() }))
    }

    /// What [`AsyncEvent::QueueFailed`](super::AsyncEvent::QueueFailed) calls it.
    pub fn id(&self) -> usize {
        self.handle.raw() as usize
    }

    /// Posts `chain`, which is not empty.
    ///
    /// # Safety
    /// The device may write each buffer until its completion has been polled.
    #[inline]
    pub unsafe fn post(&self, chain: &mut [Receive]) -> io::Result<()> {
        // SAFETY: the caller lets the device write each buffer until its completion is polled. The chain is only read,
        // during the call.
        check(unsafe { (self.post)(self.handle.raw(), Receive::link(chain), &mut ptr::null_mut()) })
    }
}

/// How large a queue pair's queues are.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QpSizes {
    pub sends: u32,
    /// 0 with a shared receive queue.
    pub receives: u32,
    /// Bytes that a post should be able to copy. A device that refuses is asked for fewer.
    pub inline: u32,
}

/// What one end of a reliable connection must know.
#[derive(Clone, Copy)]
pub(crate) struct Connection {
    pub path: ibv_ah_attr,
    /// In bytes.
    pub mtu: usize,
    pub peer_qp: u32,
    pub peer_psn: u32,
    pub own_psn: u32,
    /// Reads and atomic operations outstanding in each direction.
    pub reads: u8,
    /// A packet is sent again after 4.096 µs × 2 to this power.
    pub ack_timeout: u8,
}

impl Connection {
    /// How often a packet is sent before its connection fails. The field allows one more, but Soft-RoCE takes
    /// that to mean for ever.
    pub const TRIES: u8 = 7;
    /// As a count of retries while the receiver is not ready, 7 means for ever.
    const FOR_EVER: u8 = 7;
    /// The code for a pause of 0.64 ms between those retries.
    const NOT_READY_PAUSE: u8 = 12;
}

/// A queue pair, whose sends and receives complete in one queue.
pub(crate) struct Qp {
    pub number: u32,
    /// The most bytes that a post can copy.
    pub max_inline: usize,
    /// The most SGEs that a send or a write can gather.
    pub max_sge: u32,
    handle: Handle<ibv_qp>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    cq: Arc<Cq>,
    _srq: Option<Arc<Srq>>,
}

impl Qp {
    /// One end of a reliable connection, ready for [`connect`](Self::connect).
    /// What a peer may do through it is limited by the keys that the peer has.
    pub fn reliable(cq: &Arc<Cq>, srq: &Arc<Srq>, sizes: QpSizes, port: u8, pkey_index: u16) -> Result<Self> {
        let qp = Self::create(IBV_QPT_RC, cq, Some(srq), sizes)?;
        let atomic = if cq.device.limits.atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomic;
        let attributes = ibv_qp_attr { port_num: port, pkey_index, qp_access_flags, ..Default::default() };
        qp.modify(IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS)?;
        Ok(qp)
    }

    /// A datagram queue pair, ready to send and receive.
    pub fn datagram(cq: &Arc<Cq>, sizes: QpSizes, port: u8, pkey_index: u16, qkey: u32) -> Result<Self> {
        let qp = Self::create(IBV_QPT_UD, cq, None, sizes)?;
        let attributes = ibv_qp_attr { port_num: port, pkey_index, qkey, ..Default::default() };
        qp.modify(IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY)?;
        qp.modify(IBV_QPS_RTR, attributes, 0)?;
        qp.modify(IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN)?;
        Ok(qp)
    }

    fn create(qp_type: u32, cq: &Arc<Cq>, srq: Option<&Arc<Srq>>, sizes: QpSizes) -> Result<Self> {
        let (device, library) = (&cq.device, cq.device.library);
        let failed = |cause| Error::os(format_args!("cannot create a queue pair on {}", device.name), cause);
        let post_send =
            device.operations().post_send.ok_or_else(|| failed(io::ErrorKind::Unsupported.into()))?;
        // Each SGE takes 16 bytes of every request in the queue, and with 12 a request still fits in 256.
        let sges = device.limits.max_sge.min(if qp_type == IBV_QPT_RC { 12 } else { 2 });
        let mut inline = sizes.inline;
        loop {
            let mut attributes = ibv_qp_init_attr {
                send_cq: cq.handle.raw(),
                recv_cq: cq.handle.raw(),
                srq: srq.map_or(ptr::null_mut(), |srq| srq.handle.raw()),
                cap: ibv_qp_cap {
                    max_send_wr: sizes.sends,
                    max_recv_wr: sizes.receives,
                    max_send_sge: sges,
                    max_recv_sge: srq.is_none().into(),
                    max_inline_data: inline,
                },
                qp_type,
                ..Default::default()
            };
            // SAFETY: the queues live as long as the result, which is paired with its destructor.
            match unsafe {
                Handle::new((library.ibv_create_qp)(device.pd.raw(), &mut attributes), library.ibv_destroy_qp)
            } {
                Ok(handle) => {
                    // SAFETY: it has just been made.
                    let number = unsafe { (*handle.raw()).qp_num };
                    let max_inline = attributes.cap.max_inline_data as usize;
                    return Ok(Self {
                        number,
                        max_inline,
                        max_sge: sges,
                        handle,
                        post_send,
                        cq: cq.clone(),
                        _srq: srq.cloned(),
                    });
                }
                // No query tells the limit on inline data.
                Err(cause) if cause.raw_os_error() == Some(libc::EINVAL) && inline > 0 => inline /= 2,
                Err(cause) => return Err(failed(cause)),
            }
        }
    }

    /// Joins a reliable queue pair to its peer, and makes it ready to send and receive.
    pub fn connect(&self, connection: &Connection) -> Result<()> {
        let attributes = ibv_qp_attr {
            ah_attr: connection.path,
            path_mtu: connection.mtu.ilog2() - 7,
            dest_qp_num: connection.peer_qp,
            rq_psn: connection.peer_psn,
            max_dest_rd_atomic: connection.reads,
            min_rnr_timer: Connection::NOT_READY_PAUSE,
            sq_psn: connection.own_psn,
            max_rd_atomic: connection.reads,
            timeout: connection.ack_timeout,
            retry_cnt: Connection::TRIES - 1,
            rnr_retry: Connection::FOR_EVER,
            ..Default::default()
        };
        let path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
        self.modify(
            IBV_QPS_RTR,
            attributes,
            path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        )?;
        let retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
        self.modify(IBV_QPS_RTS, attributes, retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC)
    }

    /// Stops all traffic. Work that is outstanding, or is posted later, completes as flushed.
    pub fn halt(&self) -> Result<()> {
        self.modify(IBV_QPS_ERR, ibv_qp_attr::default(), 0)
    }

    /// Stops all traffic and forgets all work, without completions.
    pub fn reset(&self) -> Result<()> {
        self.modify(IBV_QPS_RESET, ibv_qp_attr::default(), 0)
    }

    /// Lets a datagram queue pair send again after a failed send.
    pub fn resume(&self) -> Result<()> {
        self.modify(IBV_QPS_RTS, ibv_qp_attr::default(), 0)
    }

    fn modify(&self, qp_state: u32, attributes: ibv_qp_attr, mask: u32) -> Result<()> {
        let (device, mut attributes) = (&self.cq.device, ibv_qp_attr { qp_state, ..attributes });
        // SAFETY: the queue pair lives, and the attributes hold no pointers.
        let code = unsafe {
            (device.library.ibv_modify_qp)(self.handle.raw(), &mut attributes, (mask | IBV_QP_STATE) as c_int)
        };
        check(code).map_err(|cause| {
            let state = match qp_state {
                IBV_QPS_INIT => "bind a queue pair to its port",
                IBV_QPS_RTR => "make a queue pair ready to receive",
                IBV_QPS_RTS => "make a queue pair ready to send",
                _ => "stop a queue pair",
            };
            Error::os(format_args!("cannot {state} on {}", device.name), cause)
        })
    }

    /// Posts `chain`, which is not empty, with one doorbell. After an error, a front part may have been taken.
    ///
    /// # Safety
    /// The device may use the memory of each SGE and each address handle until that request or a later one has
    /// completed, or the queue pair is dropped. Inline SGEs are read only during the call.
    #[inline]
    pub unsafe fn post(&self, chain: &mut [Work]) -> io::Result<()> {
        // SAFETY: the caller keeps each request's memory and address handle until it has completed. The chain itself is
        // only read, during the call.
        check(unsafe { (self.post_send)(self.handle.raw(), Work::link(chain), &mut ptr::null_mut()) })
    }

    /// Posts `chain`, which is not empty, to the queue pair's own receive queue.
    ///
    /// # Safety
    /// The device may write each buffer until its completion has been polled, or the queue pair is dropped.
    #[inline]
    pub unsafe fn post_receives(&self, chain: &mut [Receive]) -> io::Result<()> {
        let post = self.cq.device.operations().post_recv.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the caller lets the device write each buffer until its completion is polled. The chain is only read,
        // during the call.
        check(unsafe { post(self.handle.raw(), Receive::link(chain), &mut ptr::null_mut()) })
    }
}
