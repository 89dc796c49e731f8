//! The fake's verbs for devices, ports, events and memory.
//!
//! Each is unsafe in the way that its namesake is: its pointers are live objects of the fake's, or have room for
//! its results.
#![allow(unsafe_op_in_unsafe_fn)]

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;

use parking_lot::{Condvar, Mutex};
use ucs::mem::Span;

use super::gpu::{GpuDirect, GpuPages};
use super::queues::*;
use super::traffic::{poll_cq, post_recv, post_send, post_srq_recv, req_notify_cq};
use super::world::{Device, Feed, Mr, Outcome, World, code, minus_one, pointer};
use super::{Card, Paging};
use crate::ib::verbs::abi::*;
use crate::ib::verbs::library::Library;
use crate::ib::verbs::{Installed, SOFT_ROCE_VENDOR};

static LIBRARY: Library = Library {
    ibv_free_device_list,
    ibv_open_device,
    ibv_close_device,
    ibv_query_device,
    ibv_query_port,
    _ibv_query_gid_ex,
    ibv_query_pkey,
    ibv_get_async_event,
    ibv_ack_async_event,
    ibv_alloc_pd,
    ibv_dealloc_pd,
    ibv_reg_mr_iova2,
    ibv_reg_dmabuf_mr,
    ibv_dereg_mr,
    ibv_create_comp_channel,
    ibv_destroy_comp_channel,
    ibv_create_cq,
    ibv_destroy_cq,
    ibv_get_cq_event,
    ibv_ack_cq_events,
    ibv_create_srq,
    ibv_destroy_srq,
    ibv_create_qp,
    ibv_modify_qp,
    ibv_destroy_qp,
    ibv_create_ah,
    ibv_destroy_ah,
};

/// Adds `cards` to `world`, and lists them.
pub(super) fn install(world: &Arc<Mutex<World>>, cards: &[Card]) -> Installed {
    let device = |card: &Card| {
        let mut raw = ibv_device { transport_type: card.transport, ..Default::default() };
        raw.name[..63].iter_mut().zip(card.name.bytes()).for_each(|(to, byte)| *to = byte as _);
        let folder = card.folder.as_os_str().as_encoded_bytes();
        raw.ibdev_path[..255].iter_mut().zip(folder).for_each(|(to, &byte)| *to = byte as _);
        let is_entered =
            std::env::var("MLX5_SINGLE_THREADED").is_ok_and(|it| it == "1").then(Default::default);
        let mut locked = world.lock();
        locked.cards.push(card.clone());
        Arc::into_raw(Arc::new(Device {
            raw,
            world: world.clone(),
            card: locked.cards.len() - 1,
            is_entered,
        }))
        .cast_mut()
        .cast()
    };
    let list: Box<[*mut ibv_device]> = cards.iter().map(device).chain([ptr::null_mut()]).collect();
    // SAFETY: the list ends with null, and is what the fake's verbs expect.
    unsafe { Installed::new(&LIBRARY, Box::into_raw(list).cast()) }
}

unsafe extern "C" fn ibv_free_device_list(list: *mut *mut ibv_device) {
    let len = (0..).take_while(|&index| !(*list.add(index)).is_null()).count();
    let list = Box::from_raw(ptr::slice_from_raw_parts_mut(list, len + 1));
    list[..len].iter().for_each(|device| Arc::decrement_strong_count(device.cast::<Device>()));
}

unsafe extern "C" fn ibv_open_device(device: *mut ibv_device) -> *mut ibv_context {
    let Device { world, card, .. } = &*device.cast::<Device>();
    pointer(Feed::new().map(|feed| {
        Arc::increment_strong_count(device.cast::<Device>());
        let ops = ibv_context_ops {
            poll_cq: Some(poll_cq),
            req_notify_cq: Some(req_notify_cq),
            post_srq_recv: Some(post_srq_recv),
            post_send: Some(post_send),
            post_recv: Some(post_recv),
            ..Default::default()
        };
        let context = ibv_context {
            device,
            ops,
            cmd_fd: -1,
            async_fd: feed.fd(),
            abi_compat: EXTENDED,
            ..Default::default()
        };
        let sz = size_of::<ExtendedContext>();
        let extended = Box::into_raw(Box::new(ExtendedContext {
            ops: ExtendedOps {
                query_port: Some(query_port),
                query_device_ex: Some(query_device_ex),
                ..Default::default()
            },
            _a: [0; 11],
            sz,
            context,
        }));
        let (context, mut world) = (&raw mut (*extended).context, world.lock());
        world.objects.insert(context as usize, Vec::new());
        world.contexts.insert(context as usize, (*card, feed));
        context
    }))
}

unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    let closed = World::enter(context, |world, _| {
        world.forget(context as usize).map(|()| _ = world.contexts.remove(&(context as usize)))
    });
    code(closed.map(|()| {
        Arc::decrement_strong_count((*context).device.cast::<Device>());
        drop(Box::from_raw(context.byte_sub(offset_of!(ExtendedContext, context)).cast::<ExtendedContext>()));
    }))
}

unsafe extern "C" fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    let card = World::enter(context, |world, card| world.cards[card].clone());
    *out = ibv_device_attr {
        max_mr_size: card.max_mr_size,
        vendor_id: if card.software { SOFT_ROCE_VENDOR } else { 0 },
        max_qp: card.max_qp,
        max_qp_wr: card.max_qp_wr,
        max_sge: card.max_sge,
        max_cqe: card.max_cqe,
        max_qp_rd_atom: card.max_rd_atomic,
        max_qp_init_rd_atom: card.max_rd_atomic,
        atomic_cap: card.atomics.into(),
        max_srq: card.max_srq_wr.min(1000),
        max_srq_wr: card.max_srq_wr,
        phys_port_cnt: card.ports.len() as u8,
        ..Default::default()
    };
    0
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _: *const c_void,
    out: *mut ibv_device_attr_ex,
    _: usize,
) -> c_int {
    let general_caps = match World::enter(context, |world, card| world.cards[card].paging) {
        Paging::Pinned => return libc::EOPNOTSUPP,
        Paging::Ranges => IBV_ODP_SUPPORT,
        Paging::Refused | Paging::Everything => IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT,
    };
    let rc = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_WRITE | IBV_ODP_SUPPORT_READ;
    (*out).odp_caps =
        ibv_odp_caps { general_caps: general_caps.into(), per_transport_caps: [rc, 0, IBV_ODP_SUPPORT_SEND] };
    ibv_query_device(context, &raw mut (*out).orig_attr)
}

unsafe extern "C" fn ibv_query_port(context: *mut ibv_context, number: u8, out: *mut ibv_port_attr) -> c_int {
    let code = query_port(context, number, out, size_of::<ibv_port_attr>());
    (*out).active_speed_ex = 0;
    code
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    number: u8,
    out: *mut ibv_port_attr,
    _: usize,
) -> c_int {
    code(World::enter(context, |world, card| {
        let port = world.cards[card].port(number).ok_or(libc::EINVAL)?;
        *out = ibv_port_attr {
            state: if port.active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            active_mtu: port.mtu.ilog2() - 7,
            gid_tbl_len: port.gids.len() as u32,
            max_msg_sz: port.max_message,
            pkey_tbl_len: port.pkeys.len() as u16,
            lid: port.lid,
            // Four lanes.
            active_width: 2,
            active_speed: port.speed.min(128) as u8,
            active_speed_ex: port.speed,
            link_layer: if port.lid == 0 { IBV_LINK_LAYER_ETHERNET } else { IBV_LINK_LAYER_INFINIBAND } as u8,
            flags: port.requires_grh.into(),
            ..Default::default()
        };
        Ok(())
    }))
}

unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port_num: u32,
    gid_index: u32,
    out: *mut ibv_gid_entry,
    _: u32,
    _: usize,
) -> c_int {
    code(World::enter(context, |world, card| {
        let gid = world.cards[card].port(port_num as u8).and_then(|port| port.gids.get(gid_index as usize));
        let (gid_type, bytes) = gid.ok_or(libc::EINVAL)?.entry().ok_or(libc::ENODATA)?;
        *out = ibv_gid_entry { gid: ibv_gid(bytes), gid_index, port_num, gid_type, ndev_ifindex: 0 };
        Ok(())
    }))
}

unsafe extern "C" fn ibv_query_pkey(
    context: *mut ibv_context,
    port: u8,
    index: c_int,
    out: *mut u16,
) -> c_int {
    minus_one(World::enter(context, |world, card| {
        let pkey = world.cards[card].port(port).and_then(|port| port.pkeys.get(index as usize));
        pkey.map(|pkey| *out = pkey.to_be()).ok_or(libc::EINVAL)
    }))
}

/// The elements of the events that have been taken and not acknowledged. An acknowledgement names no context.
static UNACKNOWLEDGED: (Mutex<Vec<usize>>, Condvar) = (Mutex::new(Vec::new()), Condvar::new());

/// Waits, as destroying `object` does, until its events have been acknowledged.
pub(super) fn await_acknowledgements(object: usize) {
    UNACKNOWLEDGED.1.wait_while(&mut UNACKNOWLEDGED.0.lock(), |elements| elements.contains(&object));
}

unsafe extern "C" fn ibv_get_async_event(context: *mut ibv_context, out: *mut ibv_async_event) -> c_int {
    minus_one(World::enter(context, |world, _| {
        *out = world.contexts.get_mut(&(context as usize)).ok_or(libc::EBADF)?.1.pop()?;
        UNACKNOWLEDGED.0.lock().push((*out).element);
        Ok(())
    }))
}

unsafe extern "C" fn ibv_ack_async_event(event: *mut ibv_async_event) {
    let mut elements = UNACKNOWLEDGED.0.lock();
    let taken = elements.iter().position(|&element| element == (*event).element);
    elements.swap_remove(taken.expect("only an event that was taken is acknowledged"));
    UNACKNOWLEDGED.1.notify_all();
}

unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    World::enter(context, |world, _| world.create(ibv_pd { context }, &[context as usize]))
}

unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    code(World::enter((*pd).context, |world, _| world.destroy(pd)))
}

unsafe extern "C" fn ibv_reg_mr_iova2(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: c_uint,
) -> *mut ibv_mr {
    let (context, span) = ((*pd).context, Span::new(addr.cast(), length));
    pointer(World::enter(context, |world, card| {
        world.require(
            iova == addr as u64,
            "the fake knows only regions that are addressed as the process sees them",
        )?;
        let on_gpu = world.cards[card].peer_memory.and_then(|find| find(span));
        let pages =
            on_gpu.map(|(fd, offset)| GpuPages::map(GpuDirect::PeerMemory, fd.as_fd(), offset, length));
        register(world, (pd, card), span, flags, pages.transpose()?)
    }))
}

unsafe extern "C" fn ibv_reg_dmabuf_mr(
    pd: *mut ibv_pd,
    offset: u64,
    length: usize,
    iova: u64,
    fd: c_int,
    flags: c_int,
) -> *mut ibv_mr {
    pointer(World::enter((*pd).context, |world, card| {
        if !world.cards[card].dma_buf {
            return Err(libc::EOPNOTSUPP);
        }
        let is_aligned = (offset ^ iova).is_multiple_of(rustix::param::page_size() as u64);
        world.require(is_aligned, "a dma-buf's iova has the page offset of its offset")?;
        let pages = GpuPages::map(GpuDirect::DmaBuf, BorrowedFd::borrow_raw(fd), offset as usize, length)?;
        register(world, (pd, card), Span::new(iova as *mut u8, length), flags as u32, Some(pages))
    }))
}

unsafe fn register(
    world: &mut World,
    (pd, card): (*mut ibv_pd, usize),
    span: Span,
    flags: u32,
    gpu_pages: Option<GpuPages>,
) -> Outcome<*mut ibv_mr> {
    world.require(gpu_pages.is_none() || flags & IBV_ACCESS_ON_DEMAND == 0, "GPU pages are pinned")?;
    admit(world, card, gpu_pages.as_ref().map_or(span, |pages| pages.span), flags)?;
    let (context, lkey) = ((*pd).context, world.number());
    let mr = ibv_mr {
        context,
        pd,
        addr: span.as_ptr().cast(),
        length: span.len(),
        handle: 0,
        lkey,
        rkey: lkey + 1,
    };
    let raw = world.create(mr, &[context as usize, pd as usize]);
    world.regions.insert(lkey, Mr { pd: pd as usize, span, flags, gpu_pages });
    Ok(raw)
}

/// Checks a registration, and touches the pages that it would pin.
unsafe fn admit(world: &mut World, card: usize, span: Span, flags: u32) -> Outcome {
    let Card { paging, max_mr_size, .. } = world.cards[card];
    let has = |flag| flags & flag != 0;
    let remote_writes = has(IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
    world.require(
        has(IBV_ACCESS_LOCAL_WRITE) || !remote_writes,
        "remote write and atomic rights need local write",
    )?;
    if has(IBV_ACCESS_ON_DEMAND) {
        world.require(paging != Paging::Pinned, "on-demand paging needs a card that has it")?;
        world.require(!has(IBV_ACCESS_REMOTE_ATOMIC), "atomic operations need pinned pages on this card")?;
        if span.len() == usize::MAX {
            world.require(
                paging != Paging::Ranges,
                "the whole address space needs implicit on-demand paging",
            )?;
            world.require(
                !remote_writes && !has(IBV_ACCESS_REMOTE_READ),
                "no peer may reach the whole address space",
            )?;
        }
        return if paging == Paging::Refused { Err(libc::EOPNOTSUPP) } else { Ok(()) };
    }
    world.require(
        !span.is_empty() && span.len() as u64 <= max_mr_size,
        "a region is from 1 to max_mr_size bytes",
    )?;
    let pinned = world.regions.values().filter(|region| region.flags & IBV_ACCESS_ON_DEMAND == 0);
    if world
        .pin_limit
        .is_some_and(|limit| pinned.map(|region| region.span.len()).sum::<usize>() + span.len() > limit)
    {
        return Err(libc::ENOMEM);
    }
    let start = span.address() & !(rustix::param::page_size() - 1);
    let advice =
        if has(IBV_ACCESS_LOCAL_WRITE) { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    if libc::madvise(start as *mut c_void, span.end() - start, advice) == 0 {
        Ok(())
    } else {
        Err(libc::EFAULT)
    }
}

unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    code(World::enter((*mr).context, |world, _| {
        world.regions.remove(&(*mr).lkey);
        world.destroy(mr)
    }))
}
