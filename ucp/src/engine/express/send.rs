//! The short send: a whole message, written straight into a transport's slot.

use ucs::Status;
use uct::{Ep, Post, Slot, Token};

use crate::Protocol;
use crate::am::{AmFlags, Envelope};
use crate::data::{Cursor, Source};
use crate::engine::counters::Tally;
use crate::engine::endpoint::Endpoint;
use crate::engine::port::Port;
use crate::engine::{EndpointId, Engine};
use crate::proto::credit::{Cost, Credit};
use crate::proto::replay::LaneSlot;
use crate::wire::Header;

/// A message that may be short enough to go straight into the transport.
#[derive(Clone, Copy)]
pub(crate) struct Short<'a> {
    pub header: Header,
    /// Bytes between the header and the data.
    pub prefix: &'a [u8],
    pub data: Cursor,
    pub cost: Cost,
    /// What to count it as, unless it has been counted.
    pub protocol: Option<Protocol>,
}

/// How a short send may complete.
#[derive(Clone, Copy)]
pub(crate) enum Completes {
    /// With `Done`, and in a few instructions. Otherwise it answers `Full`, and no event follows.
    AtOnce,
    /// As any post with this token does.
    As(Token),
}

impl Short<'_> {
    #[inline(always)]
    pub fn tagged(tag: u64, data: Cursor) -> Self {
        let (cost, protocol) = (Cost::tagged(data.len()), Some(Protocol::Short));
        Self { header: Header::Tag { tag }, prefix: &[], data, cost, protocol }
    }

    /// Whether its data is contiguous, and it is shorter than `limit`, header and all.
    #[inline(always)]
    pub fn is_below(self, limit: usize) -> bool {
        self.data
            .rest()
            .is_some_and(|data| data.len().saturating_add(self.header.len() + self.prefix.len()) < limit)
    }

    /// Sends it on the endpoint's lane, pays for it and counts it. It answers `Full` without credit, too.
    /// It [is below](Self::is_below) the lane's limit, and overtakes nothing.
    #[inline(always)]
    pub fn send(
        self,
        endpoint: &mut Endpoint,
        ports: &mut [Port],
        completes: Completes,
    ) -> Result<Post, Status> {
        let Endpoint { lane, credit, counters, healing, .. } = endpoint;
        if !credit.covers(self.cost) {
            std::hint::cold_path();
            return Ok(Post::Full);
        }
        let Some(lane) = *lane else { return Ok(Post::Full) };
        let len = self.header.len() + self.prefix.len() + self.data.remaining();
        Ok(match completes {
            Completes::AtOnce => {
                let Some(slot) = lane.open(ports).reserve_ready(len) else { return Ok(Post::Full) };
                self.commit(slot, len, credit, counters)
            }
            Completes::As(token) => {
                let replay = healing.as_mut().map(|healing| &mut healing.replay);
                let Some(slot) = LaneSlot::reserve(lane.open(ports), replay, len, token)? else {
                    return Ok(Post::Full);
                };
                self.commit(slot, len, credit, counters)
            }
        })
    }

    /// Sends it if the endpoint's way is clear and the send is over at once, and says whether it did.
    #[inline(always)]
    pub fn send_at_once(self, endpoint: &mut Endpoint, ports: &mut [Port]) -> bool {
        self.is_below(endpoint.short_below)
            && matches!(self.send(endpoint, ports, Completes::AtOnce), Ok(Post::Done))
    }

    #[inline(always)]
    fn commit(self, mut slot: impl Slot, len: usize, credit: &mut Credit, counters: &mut Tally) -> Post {
        // First, so that no register has to keep them.
        credit.pay(self.cost);
        if let Some(protocol) = self.protocol {
            counters.count(protocol, self.data.len());
        }
        self.data.fill_slot(
            &mut slot,
            self.header.len(),
            #[inline(always)]
            |out| _ = self.header.write(out),
            self.prefix,
        );
        slot.commit(len)
    }
}

/// Each of these stands for the post that it is named after, if that is over at once and with success. Otherwise
/// it does nothing, and says so.
impl Engine {
    /// For [`tag_send`](Self::tag_send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn tag_send_at_once(&mut self, to: EndpointId, tag: u64, source: Source<'_>) -> bool {
        self.send_at_once(to, Short::tagged(tag, source.cursor))
    }

    /// For [`am_send`](Self::am_send).
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn am_send_at_once(
        &mut self,
        to: EndpointId,
        id: u16,
        header: &[u8],
        source: Source<'_>,
        flags: AmFlags,
    ) -> bool {
        let Some(short) = (Envelope { id, header, flags }).short(source.cursor) else { return false };
        // Compiled twice, since with no header every offset is a constant.
        match header {
            [] => self.send_at_once(to, Short { prefix: &[], ..short }),
            _ => self.send_at_once(to, short),
        }
    }

    #[inline(always)]
    fn send_at_once(&mut self, to: EndpointId, short: Short<'_>) -> bool {
        let Some(endpoint) = self.driver.ledger.endpoints.get_mut(to) else { return false };
        short.send_at_once(endpoint, &mut self.driver.ports)
    }
}
