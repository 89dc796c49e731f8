//! Which protocol a message of each size uses on a transport, and why.
//!
//! Each protocol's time is a line over the message's size, and a threshold is where two lines cross.

use std::ops::RangeInclusive;

use uct::{Caps, Features, MdAttr};

use super::eager::Tag;
use super::rndv::{ipc, meter};
use crate::config::{Config, RendezvousScheme};
use crate::core::{IfaceInfo, Operation, Protocol, RequestId, SendMode, Sender, Thresholds};
use crate::wire::Header;

/// What one core copies, in bytes a nanosecond.
const MEMCPY_BANDWIDTH: f64 = 10.0;
/// The share of eager messages that come before their receives, and are copied once more for it.
const UNEXPECTED_SHARE: f64 = 0.25;
/// A copy through shared memory is cut into this many fragments, so that both sides copy at once.
const PIPELINE_DEPTH: usize = 4;
/// Shorter fragments cost more in handing over than the overlap gains.
const LEAST_FRAGMENT: usize = 8 << 10;
/// A message that would be only two such fragments gains nothing from being cut.
const LONGEST_UNCUT: usize = 2 * LEAST_FRAGMENT;

/// One copy by CUDA IPC beats two by staging at any size, but programs count on short sends not to wait for their receives.
const IPC_FROM: usize = 16 << 10;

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

pub(crate) fn thresholds(caps: &Caps, md: &MdAttr, config: &Config) -> Thresholds {
    let is_shared = caps.features.contains(Features::SHARED_MEMORY);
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
    let fragments = if zcopy_from == usize::MAX { copied } else { Line { fixed: leg, ..in_place } };
    let eager = Line { per_byte: fragments.per_byte + UNEXPECTED_SHARE / MEMCPY_BANDWIDTH, ..fragments };
    let asked_for = Line { fixed: 3.0 * leg, ..fragments };
    let one_sided = Line { fixed: 3.0 * leg + setup + md.registration_cost, ..in_place };

    let one_sided_from = match config.rendezvous_scheme {
        _ if !caps.features.contains(Features::RMA) => usize::MAX,
        RendezvousScheme::Copy => usize::MAX,
        RendezvousScheme::Get | RendezvousScheme::Put => 1,
        // The receiver of fragments copies each of them, which a device's read spares it.
        RendezvousScheme::Auto if !caps.transport.is_local() => 1,
        RendezvousScheme::Auto if is_shared => meter::LEAST,
        RendezvousScheme::Auto => one_sided.cheaper_from(asked_for).max(1),
    };
    let rendezvous_from = set_threshold(caps, config).unwrap_or_else(|| {
        let copied_out = Line { per_byte: eager.per_byte.max(copied.per_byte), ..eager };
        let by_device = one_sided.cheaper_from(copied_out).max(one_sided_from);
        let by_fragments = match one_sided_from {
            1 => usize::MAX,
            // A ring holds a shorter message whole, so it is seldom taken out before its receive is posted.
            _ if is_shared => meter::LEAST,
            _ => asked_for.cheaper_from(eager),
        };
        by_device.min(by_fragments).min(config.unexpected_budget.0 / 4).max(Caps::MIN_SEND)
    });
    let one_fragment = if is_shared { LONGEST_UNCUT + 1 } else { usize::MAX };
    let payload_below = one_fragment.min(zcopy_from).min(rendezvous_from);
    let is_measured = is_shared && config.rendezvous_scheme == RendezvousScheme::Auto;
    Thresholds {
        short_below: payload_below.saturating_add(Tag::LEN).min(caps.max_send + 1),
        zcopy_from,
        rendezvous_from,
        buffered_below: set_threshold(caps, config)
            .unwrap_or(config.buffered_threshold.0.min(config.unexpected_budget.0 / 4)),
        ipc_from: set_threshold(caps, config).unwrap_or(rendezvous_from.min(IPC_FROM)),
        one_sided_from,
        one_sided: match config.rendezvous_scheme {
            RendezvousScheme::Put => Protocol::RendezvousPut,
            _ => Protocol::RendezvousGet,
        },
        are_estimated: config.rendezvous_scheme == RendezvousScheme::Auto
            && config.zcopy_threshold.fixed().is_none(),
        measured_from: if is_measured { meter::LEAST } else { usize::MAX },
    }
}

/// The size from which the user has asked for rendezvous on such an interface.
fn set_threshold(caps: &Caps, config: &Config) -> Option<usize> {
    let threshold = config.rendezvous_threshold;
    Some(if caps.transport.is_local() { threshold.intra } else { threshold.inter }.fixed()?.0)
}

/// Whether a send is long enough to wait for its receive.
#[inline]
pub(super) fn is_long(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> bool {
    let (len, thresholds) = (tx.request(id).len, &tx.info.thresholds);
    if len >= thresholds.rendezvous_from {
        let is_buffered =
            matches!(operation, Operation::Tag(SendMode::Buffered)) && len < thresholds.buffered_below;
        return !is_buffered || tx.request(id).data.is_staged();
    }
    len >= thresholds.ipc_from && ipc::could_apply(tx, id)
}

/// The most that one copied fragment of a message of `len` bytes should hold.
#[inline]
pub(super) fn fragment_len(info: &IfaceInfo, len: usize) -> usize {
    if info.has(Features::SHARED_MEMORY) {
        len.div_ceil(PIPELINE_DEPTH.min(len / LEAST_FRAGMENT).max(1)).next_multiple_of(ucs::mem::cache::LINE)
    } else {
        usize::MAX
    }
}

/// How a rendezvous of `len` contiguous bytes moves, if its memory allows.
pub(super) fn rendezvous_protocol(info: &IfaceInfo, len: usize) -> Protocol {
    if len >= info.thresholds.one_sided_from { info.thresholds.one_sided } else { Protocol::RendezvousCopy }
}

/// The protocol of each size, with the reason.
pub(crate) fn ranges(info: &IfaceInfo, config: &Config) -> Vec<ProtocolRange> {
    let thresholds = &info.thresholds;
    let waits = match set_threshold(&info.caps, config) {
        Some(_) => "UCX_RNDV_THRESH asks for it",
        None => "it is too long to buffer cheaply",
    };
    let scheme = |chosen| {
        format!(
            "{waits}, and {}",
            if config.rendezvous_scheme != RendezvousScheme::Auto {
                "UCX_RNDV_SCHEME picks the way"
            } else {
                chosen
            }
        )
    };
    let copy = if thresholds.one_sided_from == usize::MAX {
        "the transport has no faster way"
    } else {
        "copying costs least"
    };
    let short_below = thresholds.short_below.saturating_sub(Tag::LEN);
    let one_sided_from = thresholds.rendezvous_from.max(thresholds.one_sided_from);
    let in_place = if one_sided_from >= thresholds.measured_from && thresholds.measured_from != usize::MAX {
        "the receiver times this against copying, and takes the faster"
    } else {
        "moving it in place costs least"
    };
    let steps = [
        (0, Protocol::Short, "it fits one message of the transport".to_owned()),
        (short_below, Protocol::Eager, "a handshake would cost more than buffering it".to_owned()),
        (thresholds.rendezvous_from, Protocol::RendezvousCopy, scheme(copy)),
        (one_sided_from, thresholds.one_sided, scheme(in_place)),
    ];
    let ends = steps.iter().skip(1).map(|step| step.0).chain([usize::MAX]).collect::<Vec<_>>();
    let ranges = steps.into_iter().zip(ends).filter(|((start, ..), end)| start < end);
    let last = |end| if end == usize::MAX { end } else { end - 1 };
    ranges
        .map(|((start, protocol, reason), end)| ProtocolRange { sizes: start..=last(end), protocol, reason })
        .collect()
}
