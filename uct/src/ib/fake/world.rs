//! Everything on a fake fabric, under one lock. An object is known by the address of its C struct.
//!
//! Each object records what it was made from, and none can be destroyed while another needs it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, thread};

use parking_lot::Mutex;
use ucs::mem::{Access, Span};
use ucs::sys::poller::Signal;

use super::{Card, Region};
use crate::ib::verbs::abi::*;

/// An error number.
pub(super) type Outcome<T = ()> = Result<T, c_int>;

/// What an `ibv_device` pointer points to.
#[repr(C)]
pub(super) struct Device {
    pub raw: ibv_device,
    pub world: Arc<Mutex<World>>,
    pub card: usize,
    /// With `MLX5_SINGLE_THREADED=1`, whether a thread is in a verb that touches a queue.
    pub is_entered: Option<AtomicBool>,
}

/// A queue of events behind a descriptor.
pub(super) struct Feed<T> {
    events: VecDeque<T>,
    signal: Signal,
}

impl<T> Feed<T> {
    pub fn new() -> Outcome<Self> {
        Ok(Self { events: VecDeque::new(), signal: Signal::new().map_err(|_| libc::EMFILE)? })
    }

    pub fn fd(&self) -> c_int {
        self.signal.as_fd().as_raw_fd()
    }

    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    pub fn push(&mut self, event: T) {
        self.events.push_back(event);
        self.signal.raise();
    }

    pub fn pop(&mut self) -> Outcome<T> {
        if self.events.len() <= 1 {
            self.signal.clear();
        }
        self.events.pop_front().ok_or(libc::EAGAIN)
    }

    pub fn retain(&mut self, keep: impl FnMut(&T) -> bool) {
        self.events.retain(keep);
    }
}

pub(super) struct Mr {
    pub pd: usize,
    pub span: Span,
    pub flags: u32,
    pub gpu_pages: Option<super::gpu::GpuPages>,
}

impl Mr {
    /// Where the fake finds the bytes that a request names by `span`, if they are inside.
    pub fn bytes(&self, span: Span) -> Option<Span> {
        let offset = span.address().checked_sub(self.span.address())?;
        self.gpu_pages.as_ref().map_or(self.span, |pages| pages.span).get(offset, span.len())
    }

    pub fn describe(&self) -> Region {
        let has = |flag| self.flags & flag != 0;
        let mut access = Access::LOCAL_READ;
        access.set(Access::LOCAL_WRITE, has(IBV_ACCESS_LOCAL_WRITE));
        access.set(Access::REMOTE_READ, has(IBV_ACCESS_REMOTE_READ));
        access.set(Access::REMOTE_WRITE, has(IBV_ACCESS_REMOTE_WRITE));
        access.set(Access::REMOTE_ATOMIC, has(IBV_ACCESS_REMOTE_ATOMIC));
        Region {
            span: self.span,
            access,
            relaxed_ordering: has(IBV_ACCESS_RELAXED_ORDERING),
            on_demand: has(IBV_ACCESS_ON_DEMAND),
            gpu_direct: self.gpu_pages.as_ref().map(|pages| pages.by),
        }
    }
}

pub(super) struct Cq {
    pub depth: usize,
    /// Each with the number of send-queue slots that polling it frees.
    pub entries: VecDeque<(ibv_wc, u32)>,
    pub channel: usize,
    pub armed: bool,
    pub unacknowledged: u32,
}

pub(super) struct ReceiveQueue {
    pub depth: usize,
    pub buffers: VecDeque<(u64, ibv_sge)>,
}

/// A request that has been posted and not carried out.
pub(super) struct Request {
    pub raw: ibv_send_wr,
    pub sges: Vec<ibv_sge>,
    pub inline: Option<Vec<u8>>,
}

pub(super) struct Qp {
    pub raw: usize,
    pub card: usize,
    pub pd: usize,
    pub cq: usize,
    /// Its shared receive queue, or itself.
    pub receives: usize,
    pub reliable: bool,
    /// Every attribute that has been set.
    pub attr: ibv_qp_attr,
    pub pending: VecDeque<Request>,
    /// Slots of the send queue that are in use, and those among them that are over but have no completion.
    pub used: u32,
    pub silent: u32,
}

#[derive(Default)]
pub(super) struct World {
    pub cards: Vec<Card>,
    pub dead: Vec<usize>,
    pub unpollable: Vec<usize>,
    pub unstartable: Vec<usize>,
    pub violations: Vec<String>,
    /// What each object was made from, its context first.
    pub objects: HashMap<usize, Vec<usize>>,
    pub contexts: HashMap<usize, (usize, Feed<ibv_async_event>)>,
    pub channels: HashMap<usize, Feed<usize>>,
    pub cqs: HashMap<usize, Cq>,
    pub receive_queues: HashMap<usize, ReceiveQueue>,
    pub routes: HashMap<usize, ibv_ah_attr>,
    /// By local key. The remote key is the next number.
    pub regions: BTreeMap<u32, Mr>,
    pub qps: BTreeMap<u32, Qp>,
    last_number: u32,
    pub loss: Option<(f64, fastrand::Rng)>,
    pub held: bool,
    pub neighbours: HashMap<std::net::IpAddr, super::Neighbour>,
    /// How often the kernel has been asked for each.
    pub searches: HashMap<std::net::IpAddr, usize>,
    pub pin_limit: Option<usize>,
}

// SAFETY: the pointers in its requests are followed only under its lock, and as a device would follow them.
unsafe impl Send for World {}

impl World {
    /// Runs a verb on the world of `context`, whose card it is told.
    ///
    /// # Safety
    /// `context` is an open context of the fake's.
    pub unsafe fn enter<T>(context: *mut ibv_context, verb: impl FnOnce(&mut Self, usize) -> T) -> T {
        // SAFETY: a context keeps its device, and closing it does not use these afterwards.
        let (world, card) = unsafe {
            let device = &*(*context).device.cast::<Device>();
            (device.world.clone(), device.card)
        };
        verb(&mut world.lock(), card)
    }

    /// The same, for a verb that touches a queue. A provider that takes no locks is in only one of those at a time.
    ///
    /// # Safety
    /// As for [`enter`](Self::enter).
    pub unsafe fn enter_queue<T>(context: *mut ibv_context, verb: impl FnOnce(&mut Self, usize) -> T) -> T {
        // SAFETY: the context is open throughout, and keeps its device.
        unsafe {
            let Some(is_entered) = &(*(*context).device.cast::<Device>()).is_entered else {
                return Self::enter(context, verb);
            };
            let is_alone = !is_entered.swap(true, Ordering::SeqCst);
            // Gives a thread that would overlap this one its chance.
            thread::yield_now();
            Self::enter(context, |world, card| {
                let _ = world
                    .require(is_alone, "a provider without locks has one thread in its queues at a time");
                let outcome = verb(world, card);
                is_entered.store(false, Ordering::SeqCst);
                outcome
            })
        }
    }

    /// Fails with `EINVAL` and records a violation, unless `rule` is `kept`.
    pub fn require(&mut self, kept: bool, rule: &str) -> Outcome {
        if !kept {
            self.violations.push(rule.into());
        }
        if kept { Ok(()) } else { Err(libc::EINVAL) }
    }

    /// A new even number, for a key or a queue pair.
    pub fn number(&mut self) -> u32 {
        self.last_number += 2;
        self.last_number
    }

    /// Puts `object` on the heap, and records that it needs `parents`, of which some may be null.
    pub fn create<T>(&mut self, object: T, parents: &[usize]) -> *mut T {
        let raw = Box::into_raw(Box::new(object));
        self.objects.insert(raw as usize, parents.to_vec());
        raw
    }

    /// Forgets an object, unless another needs it.
    pub fn forget(&mut self, object: usize) -> Outcome {
        let needed = self.objects.values().any(|parents| parents.contains(&object));
        self.require(!needed, "an object is destroyed only after all that use it")
            .map_err(|_| libc::EBUSY)?;
        self.objects.remove(&object);
        Ok(())
    }

    /// Forgets and frees an object, unless another needs it.
    ///
    /// # Safety
    /// It came from [`create`](Self::create).
    pub unsafe fn destroy<T>(&mut self, object: *mut T) -> Outcome {
        // SAFETY: the caller got `object` from `create`, which boxed it, and `forget` succeeds for it only once.
        self.forget(object as usize).map(|()| drop(unsafe { Box::from_raw(object) }))
    }

    pub fn card_named(&self, name: &str) -> usize {
        self.cards.iter().position(|card| card.name == name).expect("a card of this fabric")
    }

    pub fn pkey(&self, qp: &Qp) -> u16 {
        self.cards[qp.card]
            .port(qp.attr.port_num)
            .map_or(0, |port| port.pkeys[usize::from(qp.attr.pkey_index)])
    }

    /// Gives an event to each context of `card`.
    pub fn announce(&mut self, card: usize, event_type: u32, element: usize) {
        for (_, feed) in self.contexts.values_mut().filter(|(owner, _)| *owner == card) {
            feed.push(ibv_async_event { element, event_type });
        }
    }

    /// Gives an event about `object` to its context.
    pub fn raise(&mut self, object: usize, event_type: u32) {
        if let Some((_, feed)) = self.contexts.get_mut(&self.objects[&object][0]) {
            feed.push(ibv_async_event { element: object, event_type });
        }
    }
}

/// The result of a verb that makes an object. The error number 0 leaves `errno` alone.
pub(super) fn pointer<T>(outcome: Outcome<*mut T>) -> *mut T {
    outcome.unwrap_or_else(|errno| {
        if errno != 0 {
            minus_one(Err(errno));
        }
        ptr::null_mut()
    })
}

/// The result of a verb that returns its error number.
pub(super) fn code(outcome: Outcome) -> c_int {
    outcome.err().unwrap_or(0)
}

/// The result of a verb that returns -1 and sets `errno`.
pub(super) fn minus_one(outcome: Outcome) -> c_int {
    outcome.map_or_else(
        |errno| {
            // SAFETY: it is this thread's `errno`.
            unsafe { libc::__errno_location().write(errno) };
            -1
        },
        |()| 0,
    )
}
