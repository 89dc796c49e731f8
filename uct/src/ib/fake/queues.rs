//! The fake's verbs that make, change and destroy queues and address handles.
//!
//! Each is unsafe in the way that its namesake is. A queue gets exactly the room that was asked for, and a change
//! of state must name exactly the attributes that `ibv_modify_qp(3)` requires.
#![allow(unsafe_op_in_unsafe_fn)]

use std::collections::VecDeque;
use std::ffi::{c_int, c_uint, c_void};

use super::TooMuchInline;
use super::devices::await_acknowledgements;
use super::world::{Cq, Feed, Outcome, Qp, ReceiveQueue, World, code, minus_one, pointer};
use crate::ib::verbs::abi::*;

pub(super) unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    pointer(World::enter(context, |world, _| {
        let feed = Feed::new()?;
        let raw = world.create(ibv_comp_channel { context, fd: feed.fd() }, &[context as usize]);
        world.channels.insert(raw as usize, feed);
        Ok(raw)
    }))
}

pub(super) unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    code(World::enter((*channel).context, |world, _| {
        world.destroy(channel).map(|()| _ = world.channels.remove(&(channel as usize)))
    }))
}

pub(super) unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    depth: c_int,
    _: *mut c_void,
    channel: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    pointer(World::enter(context, |world, card| {
        world.require(
            (1..=world.cards[card].max_cqe).contains(&(depth as u32)),
            "a completion queue has from 1 to max_cqe entries",
        )?;
        let (channel, depth) = (channel as usize, depth as usize);
        let raw = world.create(ibv_cq { context }, &[context as usize, channel]);
        world.cqs.insert(
            raw as usize,
            Cq { depth, entries: VecDeque::new(), channel, armed: false, unacknowledged: 0 },
        );
        Ok(raw)
    }))
}

pub(super) unsafe extern "C" fn ibv_destroy_cq(raw: *mut ibv_cq) -> c_int {
    code(World::enter((*raw).context, |world, _| {
        world.destroy(raw)?;
        let cq = world.cqs.remove(&(raw as usize)).ok_or(libc::EINVAL)?;
        world
            .channels
            .get_mut(&cq.channel)
            .into_iter()
            .for_each(|feed| feed.retain(|&cq| cq != raw as usize));
        world.require(
            cq.unacknowledged == 0,
            "a completion queue's events are acknowledged before it is destroyed",
        )
    }))
}

pub(super) unsafe extern "C" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    out: *mut *mut ibv_cq,
    _: *mut *mut c_void,
) -> c_int {
    minus_one(World::enter((*channel).context, |world, _| {
        let cq = world.channels.get_mut(&(channel as usize)).ok_or(libc::EBADF)?.pop()?;
        world.cqs.get_mut(&cq).ok_or(libc::EINVAL)?.unacknowledged += 1;
        *out = cq as *mut ibv_cq;
        Ok(())
    }))
}

pub(super) unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, count: c_uint) {
    World::enter((*cq).context, |world, _| {
        world.cqs.get_mut(&(cq as usize)).into_iter().for_each(|cq| cq.unacknowledged -= count)
    });
}

pub(super) unsafe extern "C" fn ibv_create_srq(
    pd: *mut ibv_pd,
    attributes: *mut ibv_srq_init_attr,
) -> *mut ibv_srq {
    let (context, depth) = ((*pd).context, (*attributes).attr.max_wr);
    pointer(World::enter(context, |world, card| {
        world.require(
            (1..=world.cards[card].max_srq_wr).contains(&depth),
            "a shared receive queue has from 1 to max_srq_wr entries",
        )?;
        let raw = world.create(ibv_srq { context }, &[context as usize, pd as usize]);
        world
            .receive_queues
            .insert(raw as usize, ReceiveQueue { depth: depth as usize, buffers: VecDeque::new() });
        Ok(raw)
    }))
}

pub(super) unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    code(World::enter((*srq).context, |world, _| {
        world.destroy(srq).map(|()| _ = world.receive_queues.remove(&(srq as usize)))
    }))
}

pub(super) unsafe extern "C" fn ibv_create_qp(
    pd: *mut ibv_pd,
    attributes: *mut ibv_qp_init_attr,
) -> *mut ibv_qp {
    let (context, ibv_qp_init_attr { send_cq, recv_cq, srq, cap, qp_type, .. }) =
        ((*pd).context, *attributes);
    pointer(World::enter(context, |world, card| {
        let limits = world.cards[card].clone();
        world.require(send_cq == recv_cq, "the fake knows only queue pairs with one completion queue")?;
        world.require(
            cap.max_send_wr.max(cap.max_recv_wr) <= limits.max_qp_wr,
            "a queue has at most max_qp_wr entries",
        )?;
        world.require(
            cap.max_send_sge.max(cap.max_recv_sge) <= limits.max_sge,
            "a request has at most max_sge SGEs",
        )?;
        let mut cap = cap;
        if cap.max_inline_data > limits.max_inline {
            match limits.too_much_inline {
                TooMuchInline::Refused => return Err(libc::EINVAL),
                TooMuchInline::RefusedWithoutErrno => return Err(0),
                TooMuchInline::Lowered => cap.max_inline_data = limits.max_inline,
            }
        }
        // One block of headers, and then the SGEs, or the inline bytes behind their length.
        let request_bytes = (64 + (4 + cap.max_inline_data).max(16 * cap.max_send_sge)).next_multiple_of(64);
        if limits.rounds_inline_up {
            cap.max_inline_data = request_bytes - 64 - 4;
        }
        (*attributes).cap = cap;
        if qp_type == IBV_QPT_UD && !limits.datagrams {
            return Err(libc::EOPNOTSUPP);
        } else if u64::from(cap.max_send_wr) * u64::from(request_bytes) > limits.max_send_queue_bytes
            || world.qps.values().filter(|qp| qp.card == card).count() >= limits.max_qp as usize
        {
            return Err(libc::ENOMEM);
        }
        let (qp_num, pd, cq) = (world.number(), pd as usize, send_cq as usize);
        let object = world.create(
            ibv_qp { context, qp_num, ..Default::default() },
            &[context as usize, pd, cq, srq as usize],
        );
        let raw = object as usize;
        let receives = if srq.is_null() { raw } else { srq as usize };
        world
            .receive_queues
            .entry(receives)
            .or_insert(ReceiveQueue { depth: cap.max_recv_wr as usize, buffers: VecDeque::new() });
        let (attr, reliable) = (ibv_qp_attr { cap, ..Default::default() }, qp_type == IBV_QPT_RC);
        world.qps.insert(
            qp_num,
            Qp { raw, card, pd, cq, receives, reliable, attr, pending: VecDeque::new(), used: 0, silent: 0 },
        );
        Ok(object)
    }))
}

pub(super) unsafe extern "C" fn ibv_modify_qp(
    qp: *mut ibv_qp,
    attributes: *mut ibv_qp_attr,
    mask: c_int,
) -> c_int {
    if mask as u32 & IBV_QP_AV != 0
        && let Err(errno) = super::neighbours::resolve((*qp).context, &(*attributes).ah_attr)
    {
        return errno;
    }
    code(World::enter((*qp).context, |world, _| modify(world, (*qp).qp_num, &*attributes, mask as u32)))
}

fn modify(world: &mut World, number: u32, new: &ibv_qp_attr, mask: u32) -> Outcome {
    let Qp { card, reliable, mut attr, .. } = world.qps[&number];
    let limits = world.cards[card].clone();
    let required = match (attr.qp_state, new.qp_state, reliable) {
        (_, IBV_QPS_ERR | IBV_QPS_RESET, _)
        | (IBV_QPS_INIT, IBV_QPS_RTR, false)
        | (IBV_QPS_RTS, IBV_QPS_RTS, _) => 0,
        // No verb tells this state from a stopped send queue, so to try is no violation.
        (IBV_QPS_ERR, IBV_QPS_RTS, false) => return Err(libc::EINVAL),
        (IBV_QPS_RESET, IBV_QPS_INIT, false) if world.unstartable.contains(&card) => return Err(libc::EIO),
        (IBV_QPS_RESET, IBV_QPS_INIT, _) => {
            let known =
                limits.port(new.port_num).is_some_and(|port| usize::from(new.pkey_index) < port.pkeys.len());
            world.require(known, "a queue pair's port and P_Key index exist")?;
            (attr.port_num, attr.pkey_index, attr.qkey) = (new.port_num, new.pkey_index, new.qkey);
            attr.qp_access_flags = new.qp_access_flags;
            IBV_QP_PKEY_INDEX | IBV_QP_PORT | if reliable { IBV_QP_ACCESS_FLAGS } else { IBV_QP_QKEY }
        }
        (IBV_QPS_INIT, IBV_QPS_RTR, true) => {
            check_path(world, card, &new.ah_attr)?;
            let fits = limits
                .port(attr.port_num)
                .is_some_and(|port| new.path_mtu >= 1 && 128 << new.path_mtu <= port.mtu);
            world.require(
                fits && new.ah_attr.port_num == attr.port_num,
                "a path leaves by its queue pair's port, within its MTU",
            )?;
            world.require(
                u32::from(new.max_dest_rd_atomic) <= limits.max_rd_atomic,
                "max_dest_rd_atomic is within the card's limit",
            )?;
            world.require(
                new.rq_psn >> 24 == 0 && new.min_rnr_timer < 32,
                "rq_psn has 24 bits, and min_rnr_timer 5",
            )?;
            (attr.ah_attr, attr.path_mtu, attr.dest_qp_num) = (new.ah_attr, new.path_mtu, new.dest_qp_num);
            attr.min_rnr_timer = new.min_rnr_timer;
            (attr.rq_psn, attr.max_dest_rd_atomic) = (new.rq_psn, new.max_dest_rd_atomic);
            IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER
        }
        (IBV_QPS_RTR, IBV_QPS_RTS, false) => IBV_QP_SQ_PSN,
        (IBV_QPS_RTR, IBV_QPS_RTS, true) => {
            world.require(
                u32::from(new.max_rd_atomic) <= limits.max_rd_atomic,
                "max_rd_atomic is within the card's limit",
            )?;
            let in_range = new.sq_psn >> 24 == 0 && new.timeout < 32 && new.retry_cnt.max(new.rnr_retry) < 8;
            world.require(in_range, "sq_psn has 24 bits, timeout 5, and the retry counts 3")?;
            (attr.sq_psn, attr.max_rd_atomic, attr.rnr_retry) =
                (new.sq_psn, new.max_rd_atomic, new.rnr_retry);
            (attr.timeout, attr.retry_cnt) = (new.timeout, new.retry_cnt);
            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT
        }
        _ => {
            return world.require(
                false,
                "a queue pair goes from reset to init, to ready to receive, to ready to send",
            );
        }
    };
    world.require(
        mask == required | IBV_QP_STATE,
        "a change of state names exactly the attributes that it requires",
    )?;
    if new.qp_state == IBV_QPS_ERR {
        world.halt(number);
    } else if let Some(qp) = world.qps.get_mut(&number) {
        qp.attr = ibv_qp_attr { qp_state: new.qp_state, ..attr };
        if new.qp_state == IBV_QPS_RESET {
            // As on Soft-RoCE, its completions stay in their queue.
            (qp.pending, qp.used, qp.silent) = Default::default();
            world.receive_queues.get_mut(&qp.raw).into_iter().for_each(|queue| queue.buffers.clear());
            let entries = world.cqs.get_mut(&qp.cq).into_iter().flat_map(|cq| &mut cq.entries);
            entries.filter(|(entry, _)| entry.qp_num == number).for_each(|(_, slots)| *slots = 0);
        }
    }
    Ok(())
}

/// As on mlx5, the queue pair's completions that have not been polled are lost.
pub(super) unsafe extern "C" fn ibv_destroy_qp(object: *mut ibv_qp) -> c_int {
    let (context, number, raw) = ((*object).context, (*object).qp_num, object as usize);
    World::enter_queue(context, |world, _| {
        world.qps.remove(&number);
        world.receive_queues.remove(&raw);
        world.cqs.values_mut().for_each(|cq| cq.entries.retain(|(entry, _)| entry.qp_num != number));
        world.contexts.values_mut().for_each(|(_, feed)| feed.retain(|event| event.element != raw));
        world.run_all();
    });
    await_acknowledgements(raw);
    code(World::enter(context, |world, _| world.destroy(object)))
}

pub(super) unsafe extern "C" fn ibv_create_ah(pd: *mut ibv_pd, path: *mut ibv_ah_attr) -> *mut ibv_ah {
    let context = (*pd).context;
    if World::enter(context, |world, card| !world.cards[card].datagrams) {
        return pointer(Err(libc::EOPNOTSUPP));
    }
    let resolved = super::neighbours::resolve(context, &*path);
    pointer(World::enter(context, |world, card| {
        check_path(world, card, &*path).and(resolved)?;
        let raw = world.create(ibv_ah { context }, &[context as usize, pd as usize]);
        world.routes.insert(raw as usize, *path);
        Ok(raw)
    }))
}

pub(super) unsafe extern "C" fn ibv_destroy_ah(ah: *mut ibv_ah) -> c_int {
    code(World::enter((*ah).context, |world, _| {
        world.destroy(ah).map(|()| _ = world.routes.remove(&(ah as usize)))
    }))
}

fn check_path(world: &mut World, card: usize, path: &ibv_ah_attr) -> Outcome {
    let Some(port) = world.cards[card].port(path.port_num).cloned() else {
        return world.require(false, "a path's port exists");
    };
    world.require(path.sl < 16, "a service level has 4 bits")?;
    if path.is_global == 0 {
        return world.require(
            port.lid != 0 && !port.requires_grh,
            "RoCE, and a port that says so, need a global route header",
        );
    }
    let source = port.gids.get(usize::from(path.grh.sgid_index)).and_then(|gid| gid.entry());
    // The table can change under its reader, so this is no violation.
    source.map(drop).ok_or(libc::ENODATA)
}
