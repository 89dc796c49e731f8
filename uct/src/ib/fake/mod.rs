//! A strict fake of libibverbs: cards on one fabric, all in this process's memory.
//!
//! It stands in at the library's C interface, so everything above that is the real code. A call that the manual
//! pages forbid fails, and is recorded as a [violation](Fabric::violations). It shows what Soft-RoCE cannot, but
//! it has no timing: a packet arrives during its post, and one that cannot arrive uses up its retries at once.
//!
//! ```
//! use uct::ib::Options;
//! use uct::ib::fake::{Card, Fabric};
//!
//! let fabric = Fabric::new();
//! let domains = fabric.host(&[Card::infiniband("mlx5_0", 7)], &Options::default())?;
//! assert_eq!(domains[0].resources()[0].device, "mlx5_0:1");
//! # Ok::<(), ucs::Error>(())
//! ```
#![allow(unsafe_code)]

mod card;
mod devices;
mod gpu;
mod neighbours;
mod queues;
mod traffic;
mod vendors;
mod world;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ucs::Result;
use ucs::mem::{Access, Span};

pub use self::card::{Card, CardPort, Gid, Paging, PeerMemory, TooMuchInline};
pub use self::gpu::GpuDirect;
pub use self::neighbours::Neighbour;
use self::world::World;
use super::verbs::abi::*;
use super::{Options, domain};
use crate::Md;

/// A registration that a card holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Region {
    /// What it covers.
    pub span: Span,
    /// The rights in its flags.
    pub access: Access,
    /// Whether it has relaxed ordering.
    pub relaxed_ordering: bool,
    /// Whether it is paged on demand.
    pub on_demand: bool,
    /// How it reaches its pages, if they are a GPU's.
    pub gpu_direct: Option<GpuDirect>,
}

/// The way from a reliable queue pair to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The local port, counted from 1.
    pub port: u8,
    /// The partition.
    pub pkey: u16,
    /// The peer's LID.
    pub lid: u16,
    /// The service level.
    pub service_level: u8,
    /// In bytes.
    pub mtu: usize,
    /// The global route header's source GID index, traffic class and hop limit, if there is one.
    pub global: Option<(u8, u8, u8)>,
    /// How long a real card would go on sending a packet that gets no answer.
    pub retry_time: Duration,
    /// How often it would send that packet again in that time.
    pub retries: u8,
    /// The code of the pause that the peer is told to make when there is no receive buffer.
    pub not_ready_pause: u8,
}

/// Cards that can reach each other.
#[derive(Clone, Default)]
pub struct Fabric(Arc<Mutex<World>>);

impl Fabric {
    /// A fabric with no cards.
    pub fn new() -> Self {
        Self::default()
    }

    /// Plugs `cards` in, and opens them as a host that has just those would.
    ///
    /// # Errors
    /// As for a real host: why none of them can be used.
    pub fn host(&self, cards: &[Card], options: &Options) -> Result<Vec<Arc<dyn Md>>> {
        domain::open_all(&devices::install(&self.0, cards), options, &|_, _| true)
    }

    /// The rules that have been broken so far.
    pub fn violations(&self) -> Vec<String> {
        self.0.lock().violations.clone()
    }

    /// How many objects of all kinds have been made and not destroyed.
    pub fn objects(&self) -> usize {
        self.0.lock().objects.len()
    }

    /// The registrations that exist, oldest first.
    pub fn regions(&self) -> Vec<Region> {
        self.0.lock().regions.values().map(|region| region.describe()).collect()
    }

    /// The paths of the connected queue pairs, oldest first.
    pub fn paths(&self) -> Vec<Path> {
        let world = self.0.lock();
        let connected = world.qps.values().filter(|qp| qp.reliable && qp.attr.qp_state == IBV_QPS_RTS);
        let describe = |qp: &world::Qp| {
            let ibv_qp_attr {
                ah_attr: ibv_ah_attr { grh, dlid, sl, is_global, .. }, port_num, path_mtu, ..
            } = qp.attr;
            let global = (is_global != 0).then_some((grh.sgid_index, grh.traffic_class, grh.hop_limit));
            Path {
                port: port_num,
                pkey: world.pkey(qp),
                lid: dlid,
                service_level: sl,
                mtu: 128 << path_mtu,
                global,
                retry_time: Duration::from_nanos(4096 << qp.attr.timeout)
                    * (u32::from(qp.attr.retry_cnt) + 1),
                retries: qp.attr.retry_cnt,
                not_ready_pause: qp.attr.min_rnr_timer,
            }
        };
        connected.map(describe).collect()
    }

    /// Loses this share of the datagrams from now on, the same ones in each run.
    pub fn lose_datagrams(&self, share: f64) {
        self.0.lock().loss = Some((share, fastrand::Rng::with_seed(1)));
    }

    /// While `held`, reliable queue pairs take requests and carry none out.
    pub fn hold(&self, held: bool) {
        let mut world = self.0.lock();
        world.held = held;
        world.run_all();
    }

    /// Refuses registrations that would pin more than `bytes` in all.
    pub fn limit_pinned(&self, bytes: usize) {
        self.0.lock().pin_limit = Some(bytes);
    }

    /// Takes port `number` of `card` up or down, with its asynchronous event.
    pub fn set_port(&self, card: &str, number: u8, up: bool) {
        let mut world = self.0.lock();
        let card = world.card_named(card);
        world.cards[card].ports[usize::from(number) - 1].active = up;
        if !up && world.cards[card].software {
            let on_port = world.qps.iter().filter(|(_, qp)| (qp.card, qp.attr.port_num) == (card, number));
            Vec::from_iter(on_port.map(|(&number, _)| number))
                .into_iter()
                .for_each(|number| world.halt(number));
        }
        world.announce(card, if up { IBV_EVENT_PORT_ACTIVE } else { IBV_EVENT_PORT_ERR }, number.into());
    }

    /// Lets `change` give port `number` of `card` another LID or other tables, with the asynchronous event of each.
    pub fn change_port(&self, card: &str, number: u8, change: impl FnOnce(&mut CardPort)) {
        let mut world = self.0.lock();
        let card = world.card_named(card);
        let port = &mut world.cards[card].ports[usize::from(number) - 1];
        let old = port.clone();
        change(port);
        let events = [
            (port.lid != old.lid, IBV_EVENT_LID_CHANGE),
            (port.gids != old.gids, IBV_EVENT_GID_CHANGE),
            (port.pkeys != old.pkeys, IBV_EVENT_PKEY_CHANGE),
        ];
        for (_, event) in events.into_iter().filter(|&(has_changed, _)| has_changed) {
            world.announce(card, event, number.into());
        }
        world.announce(card, IBV_EVENT_PORT_ACTIVE, number.into());
    }

    /// Whether every asynchronous event has been taken. After [`change_port`](Self::change_port), whose last event only
    /// says that the port is up, the change has then been acted on.
    pub fn is_quiet(&self) -> bool {
        self.0.lock().contexts.values().all(|(_, feed)| feed.is_empty())
    }

    /// How often this thread has polled the completion queues of any fake card.
    pub fn polls() -> u64 {
        traffic::POLLS.get()
    }

    /// Makes every poll of the completion queues of `card` fail from now on, with no event.
    pub fn refuse_polls(&self, card: &str) {
        let mut world = self.0.lock();
        let card = world.card_named(card);
        world.unpollable.push(card);
    }

    /// Breaks the oldest working reliable queue pair of `card`, with the event for a fatal error.
    ///
    /// # Panics
    /// If there is none.
    pub fn break_queue_pair(&self, card: &str) {
        assert!(self.break_oldest(card, true), "{card} has no connected queue pair");
    }

    /// The same for a datagram queue pair. False if none is working, as while one is started again.
    pub fn break_datagram_queue_pair(&self, card: &str) -> bool {
        self.break_oldest(card, false)
    }

    fn break_oldest(&self, card: &str, reliable: bool) -> bool {
        let mut world = self.0.lock();
        let card = world.card_named(card);
        let mut of_kind = world.qps.iter().filter(|(_, qp)| (qp.card, qp.reliable) == (card, reliable));
        let Some((&number, qp)) = of_kind.find(|(_, qp)| qp.attr.qp_state == IBV_QPS_RTS) else {
            return false;
        };
        let raw = qp.raw;
        world.raise(raw, IBV_EVENT_QP_FATAL);
        world.halt(number);
        true
    }

    /// While `refused`, no datagram queue pair of `card` leaves the reset state.
    pub fn refuse_starts(&self, card: &str, refused: bool) {
        let mut world = self.0.lock();
        let card = world.card_named(card);
        world.unstartable.retain(|&other| other != card);
        world.unstartable.extend(refused.then_some(card));
    }

    /// Makes `card` fail for good: it says so, and never completes anything again.
    pub fn break_card(&self, card: &str) {
        let mut world = self.0.lock();
        let card = world.card_named(card);
        world.dead.push(card);
        world.announce(card, IBV_EVENT_DEVICE_FATAL, 0);
    }
}

impl std::fmt::Debug for Fabric {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Fabric").field("objects", &self.objects()).finish_non_exhaustive()
    }
}
