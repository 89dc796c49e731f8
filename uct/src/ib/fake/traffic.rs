//! The fake's data path. Each verb is unsafe in the way that its namesake is.
//!
//! Memory is touched only through a key that covers it with the right that is needed. A send queue's slot is
//! free only once a completion for it, or for a later one, has been polled.
#![allow(unsafe_op_in_unsafe_fn)]

use std::cell::Cell;
use std::ffi::c_int;
use std::net::IpAddr;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};

use ucs::mem::Span;

use super::Gid;
use super::world::{Mr, Outcome, Qp, Request, World, code};
use crate::ib::verbs::abi::*;

const GRH_LEN: usize = 40;
/// What every failed completion has as its vendor code.
const VENDOR_CODE: u32 = 0x81;

thread_local! {
    pub(super) static POLLS: Cell<u64> = const { Cell::new(0) };
}

/// Why a request was not carried out.
enum Stop {
    /// The peer has no receive buffer.
    NotReady,
    /// It completes with this status.
    Failed(u32),
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, room: c_int, out: *mut ibv_wc) -> c_int {
    POLLS.set(POLLS.get() + 1);
    World::enter_queue((*cq).context, |world, card| {
        let Some(cq) = world.cqs.get_mut(&(cq as usize)).filter(|_| !world.unpollable.contains(&card)) else {
            return -1;
        };
        let count = cq.entries.len().min(room as usize);
        for (index, (entry, slots)) in cq.entries.drain(..count).enumerate() {
            world.qps.get_mut(&entry.qp_num).into_iter().for_each(|qp| qp.used -= slots);
            *out.add(index) = entry;
        }
        count as c_int
    })
}

pub(super) unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, _: c_int) -> c_int {
    code(World::enter_queue((*cq).context, |world, _| {
        world.cqs.get_mut(&(cq as usize)).map(|cq| cq.armed = true).ok_or(libc::EINVAL)
    }))
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    chain: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    code(World::enter_queue((*srq).context, |world, _| add_receives(world, srq as usize, chain)))
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    chain: *mut ibv_recv_wr,
    _: *mut *mut ibv_recv_wr,
) -> c_int {
    code(World::enter_queue((*qp).context, |world, _| add_receives(world, qp as usize, chain)))
}

unsafe fn add_receives(world: &mut World, queue: usize, mut chain: *mut ibv_recv_wr) -> Outcome {
    let was_empty = world.receive_queues.get(&queue).is_some_and(|queue| queue.buffers.is_empty());
    while let Some(request) = chain.as_ref() {
        let room = world.receive_queues.get(&queue).is_some_and(|queue| queue.buffers.len() < queue.depth);
        world.require(room && request.num_sge == 1, "a receive has one SGE, and its queue has room")?;
        world
            .receive_queues
            .get_mut(&queue)
            .ok_or(libc::EINVAL)?
            .buffers
            .push_back((request.wr_id, *request.sg_list));
        chain = request.next;
    }
    if was_empty {
        world.run_all();
    }
    Ok(())
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    mut chain: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    let number = (*qp).qp_num;
    code(World::enter_queue((*qp).context, |world, card| {
        while let Some(&raw) = chain.as_ref() {
            let Qp { attr: ibv_qp_attr { qp_state, cap, max_rd_atomic, .. }, used, .. } = world.qps[&number];
            world.require(
                matches!(qp_state, IBV_QPS_RTS | IBV_QPS_ERR),
                "a queue pair is ready before it sends",
            )?;
            world.require(used < cap.max_send_wr, "a send queue holds at most max_send_wr requests")?;
            world
                .require(raw.num_sge as u32 <= cap.max_send_sge, "a request has at most max_send_sge SGEs")?;
            let fetches = raw.opcode >= IBV_WR_RDMA_READ;
            world.require(!fetches || max_rd_atomic > 0, "reads and atomic operations need max_rd_atomic")?;
            let is_atomic = raw.opcode > IBV_WR_RDMA_READ;
            world.require(
                !is_atomic || world.cards[card].atomics,
                "atomic operations need a card that has them",
            )?;
            let sges = slice::from_raw_parts(raw.sg_list, raw.num_sge as usize).to_vec();
            world.require(sges.iter().all(|sge| sge.length > 0), "no SGE is empty")?;
            let mut inline = None;
            if raw.send_flags & IBV_SEND_INLINE != 0 {
                let bytes =
                    inline.insert(sges.iter().map(|&sge| span(sge).as_slice()).collect::<Vec<_>>().concat());
                world.require(
                    !fetches && bytes.len() <= cap.max_inline_data as usize,
                    "only short sends and writes are inline",
                )?;
            }
            let qp = world.qps.get_mut(&number).ok_or(libc::EINVAL)?;
            qp.used += 1;
            qp.pending.push_back(Request { raw, sges, inline });
            chain = raw.next;
        }
        world.run(number);
        Ok(())
    }))
}

fn span(sge: ibv_sge) -> Span {
    Span::new(sge.addr as *mut u8, sge.length as usize)
}

impl World {
    pub(super) fn run_all(&mut self) {
        let busy: Vec<_> =
            self.qps.iter().filter(|(_, qp)| !qp.pending.is_empty()).map(|(&number, _)| number).collect();
        busy.into_iter().for_each(|number| self.run(number));
    }

    /// Puts a queue pair in the error state.
    pub(super) fn halt(&mut self, number: u32) {
        let Some(qp) = self.qps.get_mut(&number).filter(|qp| qp.attr.qp_state != IBV_QPS_ERR) else { return };
        qp.attr.qp_state = IBV_QPS_ERR;
        let Qp { raw, receives, .. } = *qp;
        if receives != raw {
            self.raise(raw, IBV_EVENT_QP_LAST_WQE_REACHED);
        }
        while let Some((wr_id, _)) =
            self.receive_queues.get_mut(&raw).and_then(|queue| queue.buffers.pop_front())
        {
            self.complete(number, ibv_wc { wr_id, status: IBV_WC_WR_FLUSH_ERR, ..Default::default() }, 0);
        }
        self.run(number);
    }

    /// Carries out a queue pair's requests, until one has to wait.
    fn run(&mut self, number: u32) {
        while let Some(qp) = self.qps.get_mut(&number).filter(|qp| !self.dead.contains(&qp.card)) {
            let (halted, reliable) = (qp.attr.qp_state == IBV_QPS_ERR, qp.reliable);
            let card = &self.cards[qp.card];
            let (software, is_down) =
                (card.software, card.port(qp.attr.port_num).is_some_and(|port| !port.active));
            let Some(request) = qp.pending.pop_front_if(|_| halted || !reliable || !self.held) else {
                return;
            };
            // SAFETY: whoever posted the request, and whoever registered the memory, allowed this.
            let outcome = unsafe {
                match (halted, reliable) {
                    (true, _) => Err(Stop::Failed(IBV_WC_WR_FLUSH_ERR)),
                    _ if software && is_down => Err(Stop::Failed(IBV_WC_WR_FLUSH_ERR)),
                    (false, true) => self.carry_out(number, &request),
                    (false, false) => self.send_datagram(number, &request),
                }
            };
            let Some(qp) = self.qps.get_mut(&number) else { return };
            let status = match outcome {
                Ok(()) => IBV_WC_SUCCESS,
                Err(Stop::NotReady) if qp.attr.rnr_retry == 7 => return qp.pending.push_front(request),
                Err(Stop::NotReady) => IBV_WC_RNR_RETRY_EXC_ERR,
                Err(Stop::Failed(_)) if software && !reliable => IBV_WC_WR_FLUSH_ERR,
                Err(Stop::Failed(status)) => status,
            };
            qp.silent += 1;
            if status != IBV_WC_SUCCESS || request.raw.send_flags & IBV_SEND_SIGNALED != 0 {
                let slots = std::mem::take(&mut qp.silent);
                self.complete(
                    number,
                    ibv_wc { wr_id: request.raw.wr_id, status, ..Default::default() },
                    slots,
                );
            }
            if status != IBV_WC_SUCCESS && (reliable || software) {
                self.halt(number);
            }
        }
    }

    fn complete(&mut self, qp_num: u32, entry: ibv_wc, slots: u32) {
        let raw = self.qps[&qp_num].cq;
        let room = self.cqs[&raw].entries.len() < self.cqs[&raw].depth;
        let (Ok(()), Some(cq)) =
            (self.require(room, "a completion queue never overflows"), self.cqs.get_mut(&raw))
        else {
            return self.raise(raw, IBV_EVENT_CQ_ERR);
        };
        let vendor_err = if entry.status == IBV_WC_SUCCESS { 0 } else { VENDOR_CODE };
        cq.entries.push_back((ibv_wc { qp_num, vendor_err, ..entry }, slots));
        if std::mem::take(&mut cq.armed)
            && let Some(channel) = self.channels.get_mut(&cq.channel)
        {
            channel.push(raw);
        }
    }

    /// The bytes of `span`, if the region with local key `key` lets queue pair `number` touch them with `rights`.
    fn reach(&self, number: u32, key: u32, span: Span, rights: u32) -> Option<Span> {
        let allows = |region: &&Mr| region.pd == self.qps[&number].pd && region.flags & rights == rights;
        self.regions.get(&key).filter(allows)?.bytes(span)
    }

    /// The bytes that a send or write carries.
    unsafe fn gather(&self, number: u32, request: &Request) -> Result<Vec<u8>, Stop> {
        if let Some(bytes) = &request.inline {
            return Ok(bytes.clone());
        }
        let read = |&sge: &ibv_sge| self.reach(number, sge.lkey, span(sge), 0).map(|it| it.as_slice());
        let parts: Option<Vec<_>> = request.sges.iter().map(read).collect();
        parts.map(|parts| parts.concat()).ok_or(Stop::Failed(IBV_WC_LOC_PROT_ERR))
    }

    /// Whether a packet that `from` sends along `path` is taken by queue pair `to`.
    fn arrives(&self, from: &Qp, path: &ibv_ah_attr, to: u32) -> bool {
        let Some(to) = self.qps.get(&to).filter(|to| !self.dead.contains(&to.card)) else { return false };
        let (Some(source), Some(target)) =
            (self.cards[from.card].port(path.port_num), self.cards[to.card].port(to.attr.port_num))
        else {
            return false;
        };
        let kind = source
            .gids
            .get(usize::from(path.grh.sgid_index))
            .and_then(|gid| gid.entry())
            .map(|(kind, _)| kind);
        let by_gid = target.gids.iter().any(|gid| gid.entry() == kind.map(|kind| (kind, path.grh.dgid.0)));
        let addressed =
            path.dlid == target.lid && if path.is_global == 0 { !target.requires_grh } else { by_gid };
        let (ours, theirs) = (self.pkey(from), self.pkey(to));
        let admitted = (ours ^ theirs) & 0x7fff == 0 && (ours | theirs) & 0x8000 != 0;
        let ready = to.reliable == from.reliable && matches!(to.attr.qp_state, IBV_QPS_RTR | IBV_QPS_RTS);
        source.active && target.active && source.fabric == target.fabric && addressed && admitted && ready
    }

    /// Puts `bytes` in the next receive buffer of queue pair `to`.
    unsafe fn deliver(&mut self, to: u32, bytes: &[u8], entry: ibv_wc) -> Result<(), Stop> {
        let queue = self.receive_queues.get_mut(&self.qps[&to].receives);
        let (wr_id, sge) = queue.and_then(|queue| queue.buffers.pop_front()).ok_or(Stop::NotReady)?;
        let target = span(sge).get(0, bytes.len());
        let Some(target) = target.and_then(|target| self.reach(to, sge.lkey, target, IBV_ACCESS_LOCAL_WRITE))
        else {
            let _ = self.require(false, "a receive buffer is registered, writable and long enough");
            return Err(Stop::Failed(IBV_WC_REM_OP_ERR));
        };
        target.as_mut_slice().copy_from_slice(bytes);
        self.complete(to, ibv_wc { wr_id, byte_len: bytes.len() as u32, ..entry }, 0);
        Ok(())
    }

    /// The LID that a datagram comes from, and a route header with just its source filled in.
    fn origin(&self, from: &Qp, path: &ibv_ah_attr) -> (u16, [u8; GRH_LEN]) {
        let (port, mut header) = (&self.cards[from.card].ports[usize::from(path.port_num) - 1], [0; GRH_LEN]);
        match port.gids[usize::from(path.grh.sgid_index)] {
            _ if path.is_global == 0 => {}
            Gid::RoceV2(IpAddr::V4(ip)) => header[32..36].copy_from_slice(&ip.octets()),
            gid => header[8..24].copy_from_slice(&gid.entry().unwrap_or_default().1),
        }
        (port.lid, header)
    }

    unsafe fn send_datagram(&mut self, number: u32, request: &Request) -> Result<(), Stop> {
        let (bytes, DatagramTarget { ah, remote_qpn, remote_qkey }) =
            (self.gather(number, request)?, request.raw.wr.ud);
        let (path, Qp { card, .. }) = (self.routes.get(&(ah as usize)).copied(), &self.qps[&number]);
        let path = path
            .filter(|path| self.cards[*card].port(path.port_num).is_some_and(|port| bytes.len() <= port.mtu));
        let Some(path) = path else {
            let _ = self.require(false, "a datagram has a live address handle, and fits the port's MTU");
            return Err(Stop::Failed(IBV_WC_LOC_LEN_ERR));
        };
        let lost = self.loss.as_mut().is_some_and(|(share, random)| random.f64() < *share);
        if !lost && self.arrives(&self.qps[&number], &path, remote_qpn) {
            let to = &self.qps[&remote_qpn];
            let fits = self.cards[to.card].port(to.attr.port_num).is_some_and(|port| bytes.len() <= port.mtu);
            if fits && to.attr.qkey == remote_qkey {
                let (slid, header) = self.origin(&self.qps[&number], &path);
                let entry = ibv_wc { src_qp: number, slid, ..Default::default() };
                // Without a buffer it is dropped, and its sender is none the wiser.
                let _ = self.deliver(remote_qpn, &[&header[..], &bytes].concat(), entry);
            }
        }
        Ok(())
    }

    /// Runs one request of a reliable queue pair.
    unsafe fn carry_out(&mut self, number: u32, request: &Request) -> Result<(), Stop> {
        let (from, raw) = (&self.qps[&number], &request.raw);
        let (ours, peer) = (from.attr, from.attr.dest_qp_num);
        let len: usize = request.sges.iter().map(|sge| sge.length as usize).sum();
        if self.cards[from.card].port(ours.port_num).is_some_and(|port| len > port.max_message as usize) {
            return Err(Stop::Failed(IBV_WC_LOC_LEN_ERR));
        }
        let theirs = self.arrives(from, &ours.ah_attr, peer).then(|| self.qps[&peer].attr);
        let theirs = theirs.filter(|theirs| theirs.dest_qp_num == number && theirs.rq_psn == ours.sq_psn);
        let theirs = theirs.filter(|theirs| self.arrives(&self.qps[&peer], &theirs.ah_attr, number));
        let theirs = theirs.ok_or(Stop::Failed(IBV_WC_RETRY_EXC_ERR))?;
        let agreed = theirs.path_mtu == ours.path_mtu && theirs.max_dest_rd_atomic >= ours.max_rd_atomic;
        let _ = self.require(agreed, "the two ends agree on the MTU, and on how many reads are outstanding");

        let (address, key, right) = match raw.opcode {
            IBV_WR_SEND | IBV_WR_SEND_WITH_IMM => {
                let wc_flags = if raw.opcode == IBV_WR_SEND { 0 } else { IBV_WC_WITH_IMM };
                let entry = ibv_wc { wc_flags, imm_data: raw.imm_data, ..Default::default() };
                return self.deliver(peer, &self.gather(number, request)?, entry);
            }
            IBV_WR_RDMA_WRITE => (raw.wr.rdma.remote_addr, raw.wr.rdma.rkey, IBV_ACCESS_REMOTE_WRITE),
            IBV_WR_RDMA_READ => (raw.wr.rdma.remote_addr, raw.wr.rdma.rkey, IBV_ACCESS_REMOTE_READ),
            _ => (raw.wr.atomic.remote_addr, raw.wr.atomic.rkey, IBV_ACCESS_REMOTE_ATOMIC),
        };
        let remote = self.reach(peer, key.wrapping_sub(1), Span::new(address as *mut u8, len), right);
        let remote = remote.or((len == 0).then_some(Span::EMPTY));
        let Some(remote) = remote.filter(|_| theirs.qp_access_flags & right != 0) else {
            self.raise(self.qps[&peer].raw, IBV_EVENT_QP_ACCESS_ERR);
            self.halt(peer);
            return Err(Stop::Failed(IBV_WC_REM_ACCESS_ERR));
        };
        let fetched = match raw.opcode {
            IBV_WR_RDMA_WRITE => {
                let bytes = self.gather(number, request)?;
                remote.as_mut_slice().copy_from_slice(&bytes);
                return Ok(());
            }
            IBV_WR_RDMA_READ => remote.as_slice().to_vec(),
            _ if len != size_of::<u64>() || address % 8 != 0 => {
                return Err(Stop::Failed(IBV_WC_REM_INV_REQ_ERR));
            }
            opcode => {
                let (word, AtomicTarget { compare_add, swap, .. }) =
                    (AtomicU64::from_ptr(remote.as_ptr().cast()), raw.wr.atomic);
                let update = |old: u64| match opcode {
                    IBV_WR_ATOMIC_FETCH_AND_ADD => Some(old.wrapping_add(compare_add)),
                    _ => (old == compare_add).then_some(swap),
                };
                word.fetch_update(Ordering::SeqCst, Ordering::SeqCst, update)
                    .unwrap_or_else(|old| old)
                    .to_ne_bytes()
                    .to_vec()
            }
        };
        let mut rest = &fetched[..];
        for &sge in &request.sges {
            let room = self.reach(number, sge.lkey, span(sge), IBV_ACCESS_LOCAL_WRITE);
            let (part, later) = rest.split_at(sge.length as usize);
            room.ok_or(Stop::Failed(IBV_WC_LOC_PROT_ERR))?.as_mut_slice().copy_from_slice(part);
            rest = later;
        }
        Ok(())
    }
}
