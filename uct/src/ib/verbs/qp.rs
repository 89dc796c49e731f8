//! Queue pairs, shared receive queues and address handles.
//!
//! Each change of state passes exactly the attributes that `ibv_modify_qp(3)` requires for it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::{io, ptr};

use ucs::{Error, Result};

use super::abi::*;
use super::handle::{Handle, check};
use super::{Cq, Device, QpSizes, Receive, Work};

const SMALLEST: QpSizes = QpSizes { sends: 1, receives: 1, sges: 1, inline: 0 };
/// The attributes that a reliable queue pair needs for its first two changes of state.
const RELIABLE_INIT: u32 = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS;
const RELIABLE_RTR: u32 = IBV_QP_AV
    | IBV_QP_PATH_MTU
    | IBV_QP_DEST_QPN
    | IBV_QP_RQ_PSN
    | IBV_QP_MAX_DEST_RD_ATOMIC
    | IBV_QP_MIN_RNR_TIMER;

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
    device: Arc<Device>,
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
        Ok(Arc::new(Self { handle: handle.map_err(failed)?, post, device: device.clone() }))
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
        let _alone = self.device.exclude_threads();
        // SAFETY: the caller lets the device write each buffer until its completion is polled. The chain is only read,
        // during the call.
        check(unsafe { (self.post)(self.handle.raw(), Receive::link(chain), &mut ptr::null_mut()) })
    }
}

/// When a reliable queue pair sends a packet again, in the codes that verbs takes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RetryPolicy {
    /// Without an answer, after 4.096 µs × 2 to this power.
    pub ack_timeout: u8,
    /// How often it does that before the connection fails.
    pub count: u8,
    /// The pause that a peer is told to make when there is no receive buffer.
    pub not_ready_pause: u8,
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
    pub retries: RetryPolicy,
}

impl Connection {
    /// As a count of retries while the receiver is not ready, 7 means for ever.
    const FOR_EVER: u8 = 7;
}

/// A queue pair, whose sends and receives complete in one queue.
pub(crate) struct Qp {
    pub number: u32,
    /// The most bytes that a post can copy.
    pub max_inline: usize,
    /// What it was made with.
    pub sizes: QpSizes,
    handle: ManuallyDrop<Handle<ibv_qp>>,
    post_send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    cq: Arc<Cq>,
    _srq: Option<Arc<Srq>>,
}

impl Drop for Qp {
    /// Destroying it takes its completions out of their queue.
    fn drop(&mut self) {
        // A forked child destroys nothing, and may have inherited the lock as held.
        let _alone = self.handle.is_ours().then(|| self.cq.device.exclude_threads());
        // SAFETY: nothing uses the handle after this.
        unsafe { ManuallyDrop::drop(&mut self.handle) };
    }
}

fn cannot_create(device: &Device, cause: io::Error) -> Error {
    Error::os(format_args!("cannot create a queue pair on {}", device.name), cause)
}

impl Qp {
    /// The nearest sizes to `wanted` that the device takes for a [`reliable`](Self::reliable) one.
    pub fn reliable_sizes(cq: &Arc<Cq>, srq: &Arc<Srq>, wanted: QpSizes) -> Result<QpSizes> {
        let created = wanted.negotiate(|sizes| Self::create(IBV_QPT_RC, cq, Some(srq), sizes));
        created.map(|qp| qp.sizes).map_err(|cause| cannot_create(&cq.device, cause))
    }

    /// Whether `device` refuses even the smallest datagram queue pair, and not for want of a resource.
    pub(super) fn refuses_datagrams(device: &Arc<Device>) -> bool {
        let Ok(cq) = Cq::new(device, 2, false) else { return false };
        Self::create(IBV_QPT_UD, &cq, None, SMALLEST)
            .is_err_and(|cause| matches!(cause.raw_os_error(), Some(libc::EOPNOTSUPP | libc::EINVAL)))
    }

    /// Has the kernel find the next hop of `path`, on a card that has no address handles to do that for. A queue pair is
    /// made ready to receive along it, and destroyed. That can take a second to fail.
    pub fn try_path(device: &Arc<Device>, path: ibv_ah_attr) -> Result<()> {
        /// The highest number that is not multicast's. Nothing is sent to it.
        const NOBODY: u32 = 0xff_fffe;
        let qp = Self::create(IBV_QPT_RC, &Cq::new(device, 2, false)?, None, SMALLEST)
            .map_err(|cause| cannot_create(device, cause))?;
        let attributes = ibv_qp_attr {
            port_num: path.port_num,
            ah_attr: path,
            path_mtu: 1,
            dest_qp_num: NOBODY,
            ..Default::default()
        };
        qp.modify(IBV_QPS_INIT, attributes, RELIABLE_INIT)?;
        qp.modify(IBV_QPS_RTR, attributes, RELIABLE_RTR)
    }

    /// One end of a reliable connection, ready for [`connect`](Self::connect).
    /// What a peer may do through it is limited by the keys that the peer has.
    pub fn reliable(cq: &Arc<Cq>, srq: &Arc<Srq>, sizes: QpSizes, port: u8, pkey_index: u16) -> Result<Self> {
        let qp = Self::create(IBV_QPT_RC, cq, Some(srq), sizes)
            .map_err(|cause| cannot_create(&cq.device, cause))?;
        let atomic = if cq.device.limits.atomics { IBV_ACCESS_REMOTE_ATOMIC } else { 0 };
        let qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomic;
        let attributes = ibv_qp_attr { port_num: port, pkey_index, qp_access_flags, ..Default::default() };
        qp.modify(IBV_QPS_INIT, attributes, RELIABLE_INIT)?;
        Ok(qp)
    }

    /// A datagram queue pair of the nearest sizes to `wanted` that the device takes, ready for [`start`](Self::start).
    pub fn datagram(cq: &Arc<Cq>, wanted: QpSizes) -> Result<Self> {
        let created = wanted.negotiate(|sizes| Self::create(IBV_QPT_UD, cq, None, sizes));
        created.map_err(|cause| cannot_create(&cq.device, cause))
    }

    /// Makes a datagram queue pair that is new, or was [`reset`](Self::reset), ready to send and receive.
    pub fn start(&self, port: u8, pkey_index: u16, qkey: u32) -> Result<()> {
        let attributes = ibv_qp_attr { port_num: port, pkey_index, qkey, ..Default::default() };
        self.modify(IBV_QPS_INIT, attributes, IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_QKEY)?;
        self.modify(IBV_QPS_RTR, attributes, 0)?;
        self.modify(IBV_QPS_RTS, attributes, IBV_QP_SQ_PSN)
    }

    fn create(qp_type: u32, cq: &Arc<Cq>, srq: Option<&Arc<Srq>>, sizes: QpSizes) -> io::Result<Self> {
        let (device, library) = (&cq.device, cq.device.library);
        let post_send = device.operations().post_send.ok_or(io::ErrorKind::Unsupported)?;
        let mut attributes = ibv_qp_init_attr {
            send_cq: cq.handle.raw(),
            recv_cq: cq.handle.raw(),
            srq: srq.map_or(ptr::null_mut(), |srq| srq.handle.raw()),
            cap: ibv_qp_cap {
                max_send_wr: sizes.sends,
                max_recv_wr: sizes.receives,
                max_send_sge: sizes.sges,
                max_recv_sge: srq.is_none().into(),
                max_inline_data: sizes.inline,
            },
            qp_type,
            ..Default::default()
        };
        // SAFETY: `errno` is this thread's. The queues live as long as the result, which is paired with its destructor.
        let handle = unsafe {
            // This is the cause where a provider refuses the attributes and sets none.
            libc::__errno_location().write(libc::EINVAL);
            Handle::new((library.ibv_create_qp)(device.pd.raw(), &mut attributes), library.ibv_destroy_qp)
        }?;
        Ok(Self {
            // SAFETY: it has just been made.
            number: unsafe { (*handle.raw()).qp_num },
            max_inline: attributes.cap.max_inline_data as usize,
            sizes,
            handle: ManuallyDrop::new(handle),
            post_send,
            cq: cq.clone(),
            _srq: srq.cloned(),
        })
    }

    /// Joins a reliable queue pair to its peer, and makes it ready to send and receive.
    pub fn connect(&self, connection: &Connection) -> Result<()> {
        let attributes = ibv_qp_attr {
            ah_attr: connection.path,
            path_mtu: connection.mtu.ilog2() - 7,
            dest_qp_num: connection.peer_qp,
            rq_psn: connection.peer_psn,
            max_dest_rd_atomic: connection.reads,
            min_rnr_timer: connection.retries.not_ready_pause,
            sq_psn: connection.own_psn,
            max_rd_atomic: connection.reads,
            timeout: connection.retries.ack_timeout,
            retry_cnt: connection.retries.count,
            rnr_retry: Connection::FOR_EVER,
            ..Default::default()
        };
        self.modify(IBV_QPS_RTR, attributes, RELIABLE_RTR)?;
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
        // Only these touch its queues. Others can take a second, to find the next hop.
        let _alone = matches!(qp_state, IBV_QPS_RESET | IBV_QPS_ERR).then(|| device.exclude_threads());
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
        let _alone = self.cq.device.exclude_threads();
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
        let _alone = self.cq.device.exclude_threads();
        // SAFETY: the caller lets the device write each buffer until its completion is polled. The chain is only read,
        // during the call.
        check(unsafe { post(self.handle.raw(), Receive::link(chain), &mut ptr::null_mut()) })
    }
}
