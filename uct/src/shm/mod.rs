//! Between processes of one host: the transport `shm`, on the device `memory`.
//!
//! Each interface has an inbox, which all its peers map. They write to its one queue, and the busiest are lent rings of
//! their own. So a peer costs no descriptor and next to no memory, and a message makes no system call. Puts and gets
//! use cross-memory attach, and a peer that is polling copies part of a long one.
//!
//! # Trust
//!
//! A peer is the same user's, and is trusted with all of this process's memory, though it may die at any
//! point. It can name any address for a put or a get, and [`poll`](crate::Iface::poll) then copies part of those bytes
//! for it. It can change a message under a slice that was lent out. A safe [`send`](crate::AnyEp::send) can likewise
//! hand any address to a peer whose protocol takes addresses from messages, as ucp's does. Like `/proc/self/mem`,
//! this is beyond what Rust's types guard: pass an address only to processes that could attach a debugger to this
//! one, and send a ucp worker nothing but what ucp itself wrote.

mod address;
mod channel;
mod direct;
mod doorbell;
mod ep;
mod iface;
mod inbox;
mod job;
mod lending;
mod link;
mod links;
mod location;
mod peers;
mod queue;
mod reader;
mod receive;
mod ring;
mod ring_memory;
mod ring_set;
mod shared;
mod slot;
mod tactics;
mod transfers;
mod wakeup;
mod words;

use std::sync::Arc;

pub(crate) use iface::ShmIface;
pub(crate) use slot::ShmSlot;
use ucs::Result;
use ucs::config::{Auto, Size, Value};
use ucs::mem::cache;

use self::ring_memory::RingMemory;
use crate::any::Kind;
use crate::{AnyIface, IfaceParams, Md, MdAttr, Resource, Transport};

/// The name of the only device.
const DEVICE: &str = "memory";

ucs::options! {
    /// The options of shared memory.
    pub struct Options {
        /// How many of a worker's busiest peers are lent a ring of their own. The others share its queue.
        pub max_rings: u8 = ("SHM_MAX_RINGS", "8"),
        /// Whether a worker's memory has a name in /dev/shm from the start, for peers that share only that folder with it.
        /// With auto, it has one in a container, and elsewhere once it has been given such a peer's address.
        pub named: Auto<bool> = ("SHM_NAMED", "auto"),
        /// The size of each ring that a worker lends, rounded up to a power of two.
        /// Only the pages that traffic has passed through take memory, and it stays within the first 256K,
        /// but for four rings that carry long messages to a near core from a worker with up to 16 peers on its host.
        pub ring_size: RingSize = ("SHM_RING_SIZE", "2M"),
        /// The length from which a peer that is polling copies part of a cross-memory transfer, so that two
        /// cores share the work. With "inf", the side that starts a transfer copies all of it.
        pub split_threshold: Size = ("SHM_SPLIT_THRESH", "64K"),
        /// Whether a stream to a distant core keeps out of the caches: its reader evicts what it has read, and long
        /// messages are written round them. With auto, that is done on AMD's processors.
        pub bypass_cache: Auto<bool> = ("SHM_BYPASS_CACHE", "auto"),
        /// Whether a progress call that finds nothing may yield the processor, while the last messages came from a peer
        /// on the same core.
        pub yields: bool = ("SHM_YIELD", "y"),
        /// Where Yama's ptrace_scope is 1, let the descendants of this process's launcher attach to it, which
        /// cross-memory transfers between siblings need. Other peers' data is copied through shared memory.
        pub allow_attach: bool = ("SHM_ALLOW_ATTACH", "y"),
        /// Widen SHM_ALLOW_ATTACH to all of the user's processes, debuggers included, for peers that were started apart.
        pub allow_any_attach: bool = ("SHM_ALLOW_ANY_ATTACH", "n"),
    }
}

/// The size of a ring: a power of two from 64 KiB to 1 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSize(usize);

impl RingSize {
    /// `bytes`, rounded up to a power of two, if they are within the limits.
    pub fn new(bytes: usize) -> Option<Self> {
        RingMemory::SIZES.contains(&bytes).then(|| Self(bytes.next_power_of_two()))
    }

    /// The number of bytes.
    pub fn bytes(self) -> usize {
        self.0
    }
}

impl Value for RingSize {
    fn parse(text: &str) -> Option<Self> {
        Self::new(Size::parse(text)?.0)
    }

    fn print(&self) -> String {
        Size(self.0).print()
    }

    fn syntax() -> String {
        format!("a size from {} to {}", Size(*RingMemory::SIZES.start()), Size(*RingMemory::SIZES.end()))
    }
}

/// What an interface needs of the options.
#[derive(Clone, Copy, Debug)]
struct Settings {
    max_rings: usize,
    is_named: Auto<bool>,
    ring_size: usize,
    split_threshold: usize,
    bypass_cache: bool,
    yields: bool,
    allow_attach: bool,
    allow_any_attach: bool,
    cma: bool,
}

/// The domain of shared memory, if it is wanted. Without `cma`, its interfaces have no put or get.
pub(crate) fn domains(
    options: &Options,
    wanted: &dyn Fn(Transport, &str) -> bool,
    cma: bool,
) -> Result<Vec<Arc<dyn Md>>> {
    if !wanted(Transport::Shm, DEVICE) {
        return Ok(Vec::new());
    }
    let settings = Settings {
        max_rings: options.max_rings.into(),
        is_named: options.named,
        ring_size: options.ring_size.0,
        split_threshold: options.split_threshold.0,
        bypass_cache: options
            .bypass_cache
            .fixed()
            .map_or_else(cache::reclaims_slowly, |wanted| wanted && cache::can_evict()),
        yields: options.yields,
        allow_attach: options.allow_attach,
        allow_any_attach: options.allow_any_attach,
        cma,
    };
    let details = vec![
        ("ring size", Size(settings.ring_size).to_string()),
        ("caches", if settings.bypass_cache { "bypassed" } else { "used" }.into()),
        ("cross-memory attach", if cma { "tried for each peer" } else { "off" }.into()),
    ];
    let attr =
        MdAttr { name: Transport::Shm.name().into(), allows_attach: cma, details, ..MdAttr::default() };
    Ok(vec![Arc::new(ShmMd { attr, settings })])
}

struct ShmMd {
    attr: MdAttr,
    settings: Settings,
}

impl Md for ShmMd {
    fn attr(&self) -> &MdAttr {
        &self.attr
    }

    fn resources(&self) -> Vec<Resource> {
        vec![Resource { transport: Transport::Shm, device: DEVICE.into() }]
    }

    fn open_iface(&self, resource: &Resource, params: &IfaceParams) -> Result<AnyIface> {
        if !self.resources().contains(resource) {
            return Err(resource.missing_from(self.attr()));
        }
        let iface = ShmIface::new(self.settings, params).map_err(|error| error.context("cannot open shm"))?;
        Ok(AnyIface::new(Kind::Shm(Box::new(iface))))
    }
}
