//! Which protocol a message of each size uses on a transport, and why.
//!
//! Each protocol's time is a line over the message's size, and a threshold is where two lines cross.

use std::fmt;
use std::ops::RangeInclusive;

use uct::{Caps, Features, MdAttr, Transport};

use super::meter;
use crate::wire::SHORT_TAG_LEN;
use crate::{Config, RendezvousScheme};

/// What one core copies, in bytes a nanosecond.
const MEMCPY_BANDWIDTH: f64 = 10.0;
/// The share of eager messages that come before their receives, and are copied once more for it.
const UNEXPECTED_SHARE: f64 = 0.25;
/// A copy through shared memory is cut into this many pieces, so that both sides copy at once.
const PIPELINE_DEPTH: usize = 4;
/// Shorter pieces cost more in handing over than the overlap gains.
const LEAST_PIECE: usize = 8 << 10;
/// A message that would be only two such pieces gains nothing from being cut.
const LONGEST_UNCUT: usize = 2 * LEAST_PIECE;

/// A way for bytes to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// One message, written straight into the transport.
    Short,
    /// One or more pieces, sent without waiting for the receive.
    Eager,
    /// The receiver reads the sender's memory.
    RendezvousGet,
    /// The sender writes the receiver's memory.
    RendezvousPut,
    /// Pieces, sent once the receive has asked for them.
    RendezvousCopy,
    /// Parts, each by one of the three ways above, on several devices at once.
    RendezvousStriped,
    /// Bytes of a stream.
    Stream,
    /// A load, store or atomic operation on a peer's region that is mapped here.
    DirectAccess,
    /// A put, get or atomic operation that a device does.
    DeviceAccess,
    /// A put, get or atomic operation that the peer's worker does.
    EmulatedAccess,
}

impl Protocol {
    /// All of them.
    pub const ALL: &[Self] = &[
        Self::Short,
        Self::Eager,
        Self::RendezvousGet,
        Self::RendezvousPut,
        Self::RendezvousCopy,
        Self::RendezvousStriped,
        Self::Stream,
        Self::DirectAccess,
        Self::DeviceAccess,
        Self::EmulatedAccess,
    ];
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Short => "short",
            Self::Eager => "eager",
            Self::RendezvousGet => "rendezvous get",
            Self::RendezvousPut => "rendezvous put",
            Self::RendezvousCopy => "rendezvous copy",
            Self::RendezvousStriped => "striped",
            Self::Stream => "stream",
            Self::DirectAccess => "direct access",
            Self::DeviceAccess => "device access",
            Self::EmulatedAccess => "emulated access",
        })
    }
}

/// The protocol for contiguous tagged messages of some sizes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProtocolRange {
    /// The sizes, in bytes.
    pub sizes: RangeInclusive<usize>,
    /// Their protocol.
    pub protocol: Protocol,
    /// Why, for people.
    pub reason: String,
}

/// Nanoseconds as a function of bytes.
#[derive(Clone, Copy)]
struct Line {
    fixed: f64,
    per_byte: f64,
}

impl Line {
    /// The size from which this costs less than `other`, for good.
    fn cheaper_from(self, other: Self) -> usize {
        let gain = other.per_byte - self.per_byte;
        if gain > 0.0 { ((self.fixed - other.fixed) / gain).max(0.0).ceil() as usize } else { usize::MAX }
    }
}

/// The thresholds of one port.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// A message shorter than this, header and all, is sent in one go.
    pub short_below: usize,
    /// Pieces are sent in place while this much data is left.
    pub zcopy_from: usize,
    pub rendezvous_from: usize,
    /// A rendezvous of this size and more uses `one_sided`; a shorter one is copied.
    one_sided_from: usize,
    one_sided: Protocol,
    /// Whether pieces should be short enough for the two sides to overlap.
    pipelined: bool,
    threshold_is_set: bool,
    scheme_is_set: bool,
}

impl Plan {
    /// For an endpoint whose transport is not known yet.
    pub const UNCONNECTED: Self = Self {
        short_below: 0,
        zcopy_from: usize::MAX,
        rendezvous_from: 64 << 10,
        one_sided_from: usize::MAX,
        one_sided: Protocol::RendezvousGet,
        pipelined: false,
        threshold_is_set: false,
        scheme_is_set: false,
    };

    pub fn new(caps: &Caps, md: &MdAttr, config: &Config) -> Self {
        let costs = caps.costs;
        let (leg, setup) = (costs.latency + costs.overhead, costs.zcopy_overhead + md.registration_cost);
        let copied =
            Line { fixed: leg, per_byte: 1.0 / costs.copy_bandwidth + costs.overhead / caps.max_send as f64 };
        let in_place = Line { fixed: leg + setup, per_byte: 1.0 / costs.zcopy_bandwidth };
        let zcopy_from = match config.zcopy_threshold.fixed() {
            _ if caps.max_zcopy <= Caps::MAX_HEADER => usize::MAX,
            Some(size) => size.0.max(1),
            None => in_place.cheaper_from(copied).max(Caps::MIN_SEND),
        };
        let pieces = if zcopy_from == usize::MAX { copied } else { Line { fixed: leg, ..in_place } };
        let eager = Line { per_byte: pieces.per_byte + UNEXPECTED_SHARE / MEMCPY_BANDWIDTH, ..pieces };
        let asked_for = Line { fixed: 3.0 * leg, ..pieces };
        let one_sided = Line { fixed: 3.0 * leg + setup + md.registration_cost, ..in_place };

        let one_sided_from = match config.rendezvous_scheme {
            _ if !caps.features.contains(Features::RMA) => usize::MAX,
            RendezvousScheme::Copy => usize::MAX,
            RendezvousScheme::Get | RendezvousScheme::Put => 1,
            // The receiver of pieces copies each of them, which a device's read spares it.
            RendezvousScheme::Auto if !caps.transport.is_local() => 1,
            RendezvousScheme::Auto if caps.transport == Transport::Shm => meter::LEAST,
            RendezvousScheme::Auto => one_sided.cheaper_from(asked_for).max(1),
        };
        let threshold = config.rendezvous_threshold;
        let threshold = if caps.transport.is_local() { threshold.intra } else { threshold.inter }.fixed();
        let rendezvous_from = threshold.map(|size| size.0).unwrap_or_else(|| {
            let copied_out = Line { per_byte: eager.per_byte.max(copied.per_byte), ..eager };
            let by_device = one_sided.cheaper_from(copied_out).max(one_sided_from);
            let by_pieces = match one_sided_from {
                1 => usize::MAX,
                // A ring holds a shorter message whole, so it is seldom taken out before its receive is posted.
                _ if caps.transport == Transport::Shm => meter::LEAST,
                _ => asked_for.cheaper_from(eager),
            };
            by_device.min(by_pieces).min(config.unexpected_budget.0 / 4).max(Caps::MIN_SEND)
        });
        let mut plan = Self {
            short_below: 0,
            zcopy_from,
            rendezvous_from,
            one_sided_from,
            one_sided: match config.rendezvous_scheme {
                RendezvousScheme::Put => Protocol::RendezvousPut,
                _ => Protocol::RendezvousGet,
            },
            pipelined: caps.transport == Transport::Shm,
            threshold_is_set: threshold.is_some(),
            scheme_is_set: config.rendezvous_scheme != RendezvousScheme::Auto,
        };
        let one_piece = if plan.pipelined { LONGEST_UNCUT + 1 } else { usize::MAX };
        let payload_below = one_piece.min(zcopy_from).min(rendezvous_from);
        plan.short_below = payload_below.saturating_add(SHORT_TAG_LEN).min(caps.max_send + 1);
        plan
    }

    /// The most that one copied piece of a message of `len` bytes should hold.
    #[inline]
    pub fn piece_len(&self, len: usize) -> usize {
        if self.pipelined {
            len.div_ceil(PIPELINE_DEPTH.min(len / LEAST_PIECE).max(1)).next_multiple_of(ucs::mem::cache::LINE)
        } else {
            usize::MAX
        }
    }

    /// Whether the receiver of `len` offered bytes goes by its own measurements.
    pub fn is_measured(&self, len: usize) -> bool {
        self.pipelined && !self.scheme_is_set && len >= meter::LEAST
    }

    /// How a rendezvous of `len` contiguous bytes moves, if its memory allows.
    pub fn rendezvous_protocol(&self, len: usize) -> Protocol {
        if len >= self.one_sided_from { self.one_sided } else { Protocol::RendezvousCopy }
    }

    /// The protocol of each size, with the reason.
    pub fn ranges(&self) -> Vec<ProtocolRange> {
        let waits = if self.threshold_is_set {
            "UCX_RNDV_THRESH asks for it"
        } else {
            "it is too long to buffer cheaply"
        };
        let scheme = |chosen| {
            format!(
                "{waits}, and {}",
                if self.scheme_is_set { "UCX_RNDV_SCHEME picks the way" } else { chosen }
            )
        };
        let copy = if self.one_sided_from == usize::MAX {
            "the transport has no faster way"
        } else {
            "copying costs least"
        };
        let short_below = self.short_below.saturating_sub(SHORT_TAG_LEN);
        let one_sided_from = self.rendezvous_from.max(self.one_sided_from);
        let in_place = if self.is_measured(one_sided_from) {
            "the receiver times this against copying, and takes the faster"
        } else {
            "moving it in place costs least"
        };
        let steps = [
            (0, Protocol::Short, "it fits one message of the transport".to_owned()),
            (short_below, Protocol::Eager, "a handshake would cost more than buffering it".to_owned()),
            (self.rendezvous_from, Protocol::RendezvousCopy, scheme(copy)),
            (one_sided_from, self.one_sided, scheme(in_place)),
        ];
        let ends = steps.iter().skip(1).map(|step| step.0).chain([usize::MAX]).collect::<Vec<_>>();
        let ranges = steps.into_iter().zip(ends).filter(|((start, ..), end)| start < end);
        let last = |end| if end == usize::MAX { end } else { end - 1 };
        ranges
            .map(|((start, protocol, reason), end)| ProtocolRange {
                sizes: start..=last(end),
                protocol,
                reason,
            })
            .collect()
    }
}
