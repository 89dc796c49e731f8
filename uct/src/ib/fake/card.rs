//! What a fake card is like. Start from one of the two usual kinds, and change its fields.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use ucs::mem::Span;

use crate::ib::verbs::abi::IBV_TRANSPORT_IB;

/// An entry of a GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Gid {
    /// A hole in the table.
    Empty,
    /// A subnet prefix and a port's GUID.
    InfiniBand(u64, u64),
    /// The GID of an IP address, for RoCE v1.
    RoceV1(IpAddr),
    /// The same, for RoCE v2.
    RoceV2(IpAddr),
}

impl Gid {
    /// Its `enum ibv_gid_type`, and its bytes.
    pub(super) fn entry(self) -> Option<(u32, [u8; 16])> {
        let bytes = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        match self {
            Self::Empty => None,
            Self::InfiniBand(prefix, guid) => {
                Some((0, (u128::from(prefix) << 64 | u128::from(guid)).to_be_bytes()))
            }
            Self::RoceV1(ip) => Some((1, bytes(ip))),
            Self::RoceV2(ip) => Some((2, bytes(ip))),
        }
    }
}

/// A port of a fake card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CardPort {
    /// Whether it is up.
    pub active: bool,
    /// Its LID, or 0 if it is an Ethernet port.
    pub lid: u16,
    /// Its GID table.
    pub gids: Vec<Gid>,
    /// Its P_Key table.
    pub pkeys: Vec<u16>,
    /// Its active MTU, in bytes.
    pub mtu: usize,
    /// The speed of each of its four lanes, as the bit that verbs has for it.
    pub speed: u32,
    /// The longest message.
    pub max_message: u32,
    /// Whether every packet needs a global route header, as on a virtual function.
    pub requires_grh: bool,
    /// Which fabric it is plugged into. No packet passes between ports that differ in this.
    pub fabric: u8,
}

impl CardPort {
    /// An active InfiniBand port on the default subnet and partition.
    pub fn infiniband(lid: u16) -> Self {
        let gids = vec![Gid::InfiniBand(0xfe80 << 48, lid.into())];
        Self {
            active: true,
            lid,
            gids,
            pkeys: vec![0xffff],
            mtu: 4096,
            // 25 Gb/s.
            speed: 32,
            max_message: 1 << 30,
            requires_grh: false,
            fabric: 0,
        }
    }

    /// An active Ethernet port with the usual table: link-local v1 and v2, then `ip` as v1 and v2.
    pub fn roce(ip: Ipv4Addr) -> Self {
        let link_local = IpAddr::V6(Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(ip.to_bits())));
        let gids = vec![
            Gid::RoceV1(link_local),
            Gid::RoceV2(link_local),
            Gid::RoceV1(ip.into()),
            Gid::RoceV2(ip.into()),
        ];
        Self { gids, mtu: 1024, ..Self::infiniband(0) }
    }
}

/// How much on-demand paging a card has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Paging {
    /// None.
    Pinned,
    /// It claims to have all of it, and refuses every such registration.
    Refused,
    /// For a given range, and not for atomic operations.
    Ranges,
    /// Also for the whole address space.
    Everything,
}

/// What a card does when a queue pair asks for more inline bytes than it has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TooMuchInline {
    /// It refuses with `EINVAL`.
    Refused,
    /// It refuses, and leaves `errno` alone.
    RefusedWithoutErrno,
    /// It makes one with as many as it has, and says how many.
    Lowered,
}

/// A fake card.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Card {
    /// Its name, which no other card on the fabric has.
    pub name: String,
    /// Its ports.
    pub ports: Vec<CardPort>,
    /// Its `enum ibv_transport_type`.
    pub transport: u32,
    /// Its folder in sysfs.
    pub folder: PathBuf,
    /// Whether it is like Soft-RoCE. There, a port that is taken down fails its queue pairs, and so does any send that
    /// fails, as all do while it is down. A datagram that fails is reported as flushed.
    pub software: bool,
    /// Whether it has datagram queue pairs and address handles.
    pub datagrams: bool,
    /// The most queue pairs.
    pub max_qp: u32,
    /// The most requests in one queue of a queue pair.
    pub max_qp_wr: u32,
    /// The most entries in a completion queue.
    pub max_cqe: u32,
    /// The most requests in a shared receive queue, or 0 without those.
    pub max_srq_wr: u32,
    /// The most SGEs in a request.
    pub max_sge: u32,
    /// The most inline bytes, which no query reveals.
    pub max_inline: u32,
    /// What it does when asked for more.
    pub too_much_inline: TooMuchInline,
    /// Whether a queue pair gets all the inline bytes that its requests have room for, though it asked for fewer.
    pub rounds_inline_up: bool,
    /// The most bytes in a send queue, which no query reveals. Each request takes blocks of 64 for its SGEs or its
    /// inline bytes.
    pub max_send_queue_bytes: u64,
    /// The most outstanding reads and atomic operations of a queue pair.
    pub max_rd_atomic: u32,
    /// The longest registration.
    pub max_mr_size: u64,
    /// Whether it has atomic operations.
    pub atomics: bool,
    /// Its on-demand paging.
    pub paging: Paging,
    /// Whether it takes dma-bufs.
    pub dma_buf: bool,
    /// What stands for `nvidia_peermem`, if that is loaded.
    pub peer_memory: Option<PeerMemory>,
}

/// Gives a dma-buf of a span, and where that starts in it, if it is a GPU's memory.
pub type PeerMemory = fn(Span) -> Option<(OwnedFd, usize)>;

impl Card {
    /// A roomy card with these ports.
    pub fn new(name: &str, ports: Vec<CardPort>) -> Self {
        Self {
            name: name.into(),
            ports,
            transport: IBV_TRANSPORT_IB,
            folder: "/nonexistent".into(),
            software: false,
            datagrams: true,
            max_qp: 1 << 17,
            max_qp_wr: 1 << 15,
            max_cqe: (1 << 22) - 1,
            max_srq_wr: (1 << 15) - 1,
            max_sge: 30,
            max_inline: 512,
            too_much_inline: TooMuchInline::Refused,
            rounds_inline_up: false,
            max_send_queue_bytes: u64::MAX,
            max_rd_atomic: 16,
            max_mr_size: u64::MAX,
            atomics: true,
            paging: Paging::Pinned,
            dma_buf: true,
            peer_memory: None,
        }
    }

    /// One with a single InfiniBand port.
    pub fn infiniband(name: &str, lid: u16) -> Self {
        Self::new(name, vec![CardPort::infiniband(lid)])
    }

    /// One with a single Ethernet port.
    pub fn roce(name: &str, ip: Ipv4Addr) -> Self {
        Self::new(name, vec![CardPort::roce(ip)])
    }

    pub(super) fn port(&self, number: u8) -> Option<&CardPort> {
        self.ports.get(usize::from(number).checked_sub(1)?)
    }
}
