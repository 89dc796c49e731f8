//! What an endpoint has sent and received.
//!
//! An endpoint that has sent only short messages keeps no totals for the other protocols.

use std::fmt;

/// A way for bytes to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// One message, written straight into the transport.
    Short,
    /// One or more fragments, sent without waiting for the receive.
    Eager,
    /// The receiver reads the sender's memory.
    RendezvousGet,
    /// The sender writes the receiver's memory.
    RendezvousPut,
    /// Fragments, sent once the receive has asked for them.
    RendezvousCopy,
    /// Parts, each by one of the three ways above, on several devices at once.
    RendezvousStriped,
    /// Bytes of a stream.
    Stream,
    /// A load, store or atomic operation on a peer's region that is mapped here.
    DirectAccess,
    /// A put or a get that the kernel does by cross-memory attach, for a peer on this host that is not polling.
    AttachedAccess,
    /// A put, get or atomic operation that a device does.
    DeviceAccess,
    /// A put, get or atomic operation that the peer's worker does.
    EmulatedAccess,
    /// One copy between the GPU buffers of two workers on one host, for a message, a put or a get.
    CudaIpc,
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
        Self::AttachedAccess,
        Self::DeviceAccess,
        Self::EmulatedAccess,
        Self::CudaIpc,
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
            Self::AttachedAccess => "attached access",
            Self::DeviceAccess => "device access",
            Self::EmulatedAccess => "emulated access",
            Self::CudaIpc => "cuda ipc",
        })
    }
}

type ByProtocol = [Traffic; Protocol::ALL.len()];

/// Messages, and their payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many.
    pub messages: u64,
    /// Their payload together.
    pub bytes: u64,
}

impl Traffic {
    #[inline]
    pub(crate) fn add(&mut self, len: usize) {
        self.messages += 1;
        self.bytes += len as u64;
    }
}

/// An endpoint's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EndpointCounters {
    sent: ByProtocol,
    received: Traffic,
    served: Traffic,
}

impl EndpointCounters {
    /// What this side has started with `protocol`. A batch counts in parts, each once its bytes have moved.
    pub fn sent_by(&self, protocol: Protocol) -> Traffic {
        self.sent[protocol as usize]
    }

    /// What this side has started with any protocol.
    pub fn sent(&self) -> Traffic {
        let sum = |field: fn(&Traffic) -> u64| self.sent.iter().map(field).sum();
        Traffic { messages: sum(|traffic| traffic.messages), bytes: sum(|traffic| traffic.bytes) }
    }

    /// What has come from the peer through this worker. An access that it has refused does not count.
    pub fn received(&self) -> Traffic {
        self.received
    }

    /// The peer's gets that this worker has served in full. It does not see those that the peer's core or card does alone.
    pub fn served(&self) -> Traffic {
        self.served
    }
}

/// The totals as an endpoint keeps them. Two that grow together lie apart, since a vector addition would cost more.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Counters {
    short_messages: u64,
    pub received_messages: u64,
    short_bytes: u64,
    pub received_bytes: u64,
    others: Option<Box<Others>>,
}

#[derive(Clone, Copy, Default)]
struct Others {
    sent: ByProtocol,
    served: Traffic,
}

impl Counters {
    #[inline(always)]
    pub fn count(&mut self, protocol: Protocol, len: usize) {
        let (messages, bytes) = if protocol == Protocol::Short {
            (&mut self.short_messages, &mut self.short_bytes)
        } else {
            let traffic = &mut self.others.get_or_insert_default().sent[protocol as usize];
            (&mut traffic.messages, &mut traffic.bytes)
        };
        *messages += 1;
        *bytes += len as u64;
    }

    #[inline]
    pub fn count_received(&mut self, len: usize) {
        self.received_messages += 1;
        self.received_bytes = self.received_bytes.wrapping_add(len as u64);
    }

    pub fn count_served(&mut self, len: usize) {
        self.others.get_or_insert_default().served.add(len);
    }

    pub fn read(&self) -> EndpointCounters {
        let Others { mut sent, served } = self.others.as_deref().copied().unwrap_or_default();
        sent[Protocol::Short as usize] = Traffic { messages: self.short_messages, bytes: self.short_bytes };
        EndpointCounters {
            sent,
            served,
            received: Traffic { messages: self.received_messages, bytes: self.received_bytes },
        }
    }
}
