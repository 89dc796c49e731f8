//! Where a port is on its fabric, and whether two ports can talk.
//!
//! Any bytes are an address: one that makes no sense merely reaches nothing.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use zerocopy::little_endian::U16;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// What a port's packets travel on. The numbers are those of `enum ibv_gid_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    InfiniBand = 0,
    RoceV1 = 1,
    RoceV2 = 2,
}

impl Link {
    pub fn from_number(number: u32) -> Option<Self> {
        [Self::InfiniBand, Self::RoceV1, Self::RoceV2].get(number as usize).copied()
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "InfiniBand",
            Self::RoceV1 => "RoCE v1",
            Self::RoceV2 => "RoCE v2",
        })
    }
}

/// A GID as RoCE v2 reads it.
pub(super) fn ip_of(gid: [u8; 16]) -> IpAddr {
    Ipv6Addr::from(gid).to_canonical()
}

/// A port's address, in the form in which it goes to peers: 23 bytes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct PortAddress {
    pub gid: [u8; 16],
    /// 0 on RoCE.
    pub lid: U16,
    pub pkey: U16,
    /// A [`Link`].
    pub link: u8,
    /// The MTU is 2 to this power.
    pub mtu_log2: u8,
    /// Not 0 if packets to and from it need a global route header.
    pub global: u8,
}

impl PortAddress {
    /// The bit of a P_Key that marks a full member of its partition.
    pub const FULL_MEMBER: u16 = 0x8000;

    pub fn link(&self) -> Option<Link> {
        Link::from_number(self.link.into())
    }

    /// The most payload in one packet: from 256 to 4096 bytes.
    pub fn mtu(&self) -> usize {
        1 << self.mtu_log2.clamp(8, 12)
    }

    /// The GID as RoCE v2 reads it.
    pub fn ip(&self) -> IpAddr {
        ip_of(self.gid)
    }

    /// Why no packet can pass between this port and `peer`, if that is certain.
    pub fn obstacle(&self, peer: &Self) -> Option<String> {
        let (ours, theirs) = (self.pkey.get(), peer.pkey.get());
        let (Some(link), Some(peers_link)) = (self.link(), peer.link()) else {
            return Some("the peer's port is of an unknown kind".into());
        };
        Some(if link != peers_link {
            format!("this port uses {link} and the peer's uses {peers_link}")
        } else if link == Link::InfiniBand && self.gid[..8] != peer.gid[..8] {
            "the peer is on another InfiniBand subnet".into()
        } else if link == Link::RoceV2 && self.ip().is_ipv4() != peer.ip().is_ipv4() {
            format!("{} and {} are of different IP versions (see UCX_IB_GID_INDEX)", self.ip(), peer.ip())
        } else if (ours ^ theirs) & !Self::FULL_MEMBER != 0 {
            format!("P_Keys {ours:#06x} and {theirs:#06x} name different partitions (see UCX_IB_PKEY)")
        } else if (ours | theirs) & Self::FULL_MEMBER == 0 {
            format!("both ports are limited members of partition {ours:#06x}")
        } else {
            return None;
        })
    }
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.link() {
            Some(Link::InfiniBand) => write!(f, "LID {}", self.lid),
            _ => write!(f, "GID {}", self.ip()),
        }
    }
}
