//! What a simulated device is like, and how often things go wrong.

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::{Caps, Costs, Features, Transport};

/// What a simulated device can do, and how it behaves. Start from one of the kinds and change fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Profile {
    /// What its interfaces report, and hold their callers to.
    pub caps: Caps,
    /// Whether zero-copy operations need keys, which are then checked.
    pub needs_registration: bool,
    /// A registration longer than this gets a key word for each chunk.
    pub key_chunk: usize,
    /// The most bytes that can be registered at once.
    pub registration_limit: usize,
    /// How long each step takes. A round of polling takes a microsecond.
    pub delay: RangeInclusive<Duration>,
    /// The longest that the wire adds to that. Each direction of each connection draws a pace of its own up to this,
    /// so one lane overtakes another. With zero there is no wire, and a break is noticed at once.
    pub transit: Duration,
    /// The chance that a message or a put completes before it crosses the wire, where it can still be lost.
    pub early_rate: f64,
    /// Whether peers' software answers probes, so that a [stopped](super::Domain::stop) one falls silent.
    pub probes: bool,
    /// How many posts of an endpoint can be on their way or unread before it answers `Full`.
    pub window: usize,
    /// The chance that a post answers `Full` though there is room.
    pub full_rate: f64,
    /// The chance that a post which could answer `Done` answers `InFlight`.
    pub in_flight_rate: f64,
    /// What a second interface on the same device is like. It shares the first one's name and registrations.
    pub second: Option<Box<Profile>>,
}

impl Profile {
    /// Like TCP: long zero-copy messages whose bodies the receiver places, gates, and no RMA.
    pub fn stream() -> Self {
        let mut profile = Self::basic("stream", Features::PLACEMENT, 5000.0, 3.0);
        profile.caps.max_zcopy = 1 << 30;
        Self { early_rate: 1.0, ..profile }
    }

    /// Like shared memory: copied messages, and puts and gets that need no keys and are not checked.
    pub fn shared() -> Self {
        let mut profile = Self::basic("shared", Features::RMA, 100.0, 8.0);
        (profile.caps.max_rma, profile.caps.max_unregistered) = (1 << 30, 1 << 30);
        Self { in_flight_rate: 0.2, transit: Duration::ZERO, early_rate: 0.0, ..profile }
    }

    /// Like InfiniBand RC: registration, atomics, and an access error that breaks the connection.
    pub fn verbs() -> Self {
        let features = Features::RMA | Features::CHECKED_RMA | Features::ATOMIC;
        let mut profile = Self::basic("verbs", features, 1000.0, 12.0);
        profile.caps.max_zcopy = profile.caps.max_send;
        (profile.caps.max_rma, profile.caps.max_unregistered) = (1 << 20, 64);
        Self { needs_registration: true, ..profile }
    }

    /// Like InfiniBand UD made reliable: short messages, registration, no RMA, and probes.
    pub fn datagram() -> Self {
        let mut profile = Self::basic("datagram", Features::DATAGRAMS, 1500.0, 6.0);
        profile.caps.max_zcopy = profile.caps.max_send;
        Self { needs_registration: true, probes: true, ..profile }
    }

    /// Like an InfiniBand port, with an interface of each of those two kinds.
    pub fn card() -> Self {
        let mut datagrams = Self::datagram();
        (datagrams.caps.max_send, datagrams.caps.max_zcopy) = (1500, 1500);
        Self { second: Some(datagrams.into()), ..Self::verbs() }
    }

    /// That of the device's first interface, or of its second.
    pub(super) fn of(&self, is_second: bool) -> &Self {
        self.second.as_deref().filter(|_| is_second).unwrap_or(self)
    }

    fn basic(device: &str, features: Features, latency: f64, bandwidth: f64) -> Self {
        let costs = Costs {
            latency,
            overhead: latency / 10.0,
            copy_bandwidth: bandwidth / 2.0,
            zcopy_overhead: 1000.0,
            zcopy_bandwidth: bandwidth,
        };
        let caps = Caps {
            transport: Transport::Sim,
            device: device.into(),
            features,
            max_send: 2048,
            max_zcopy: 0,
            max_rma: 0,
            max_unregistered: 0,
            costs,
        };
        Self {
            caps,
            needs_registration: false,
            key_chunk: usize::MAX,
            registration_limit: usize::MAX,
            delay: Duration::from_micros(1)..=Duration::from_micros(8),
            transit: Duration::from_micros(40),
            early_rate: 0.5,
            probes: false,
            window: 32,
            full_rate: 0.05,
            in_flight_rate: 0.5,
            second: None,
        }
    }
}

/// How often each fault strikes, as a chance from 0 to 1. By default none does.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Faults {
    /// That a post's connection breaks instead of carrying it, even if the post has completed.
    pub link_break: f64,
    /// That a post's interface dies instead.
    pub kill: f64,
    /// That a registration fails.
    pub registration: f64,
    /// That a put or get fails with `Unsupported`.
    pub rma_refusal: f64,
}
