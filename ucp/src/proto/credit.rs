//! The bound on payload that waits for a receive.
//!
//! A sender starts with the receiver's budget, spends it on eager payload, and offers what it cannot afford.
//! Envelopes flow whether or not they are received, so a later message can always be matched before an earlier one.

use crate::engine::EndpointId;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::tag::INLINE_LEN;
use crate::wire::Header;
use crate::wireup::closing;

/// Credit goes back in lumps of one part in this many of the budget.
pub(crate) const RETURN_FRACTION: usize = 4;

/// Offers are allowed in lumps of this many, as they arrive and for as long as there is memory.
pub(crate) const OFFER_LUMP: u32 = 1024;

#[derive(Debug)]
pub(crate) struct Credit {
    /// What this side may still send.
    pub available: usize,
    /// What this side has received and not yet given back.
    pub owed: usize,
    /// It goes back once it is this much.
    lump: usize,
    /// What this side has in buffers.
    pub buffered: usize,
    /// How many more tagged offers this side may make.
    pub offers: u32,
    /// How many it has seen since it last allowed more.
    pub offers_seen: u32,
}

impl Credit {
    pub fn new(peer_budget: usize, own_budget: usize) -> Self {
        Self {
            available: peer_budget,
            owed: 0,
            lump: (own_budget / RETURN_FRACTION).max(1),
            buffered: 0,
            offers: 2 * OFFER_LUMP,
            offers_seen: 0,
        }
    }

    /// Notes a payload of `len` bytes that is received at once, unless credit would then have to go back.
    #[inline(always)]
    pub fn owe_quietly(&mut self, len: usize) -> bool {
        let is_quiet = price(len) == 0 || self.owed + len < self.lump;
        if is_quiet && price(len) > 0 {
            self.owed += len;
        }
        is_quiet
    }
}

/// What a tagged payload of `len` bytes costs.
#[inline(always)]
pub(crate) fn price(len: usize) -> usize {
    if len > INLINE_LEN { len } else { 0 }
}

/// Pays for a payload, if the endpoint can.
#[inline(always)]
pub(crate) fn spend(endpoint: &mut Endpoint, len: usize) -> bool {
    endpoint.credit.available.checked_sub(price(len)).map(|left| endpoint.credit.available = left).is_some()
}

/// Notes a payload that went straight to its receive.
#[inline(always)]
pub(crate) fn passed_through(ledger: &mut Ledger, from: EndpointId, len: usize) {
    let endpoint = &mut ledger.endpoints[from];
    endpoint.counters.count_received(len);
    if price(len) > 0 {
        owe(ledger, from, len);
    }
}

/// Notes a payload that has to wait in a buffer. A peer that overdraws loses its endpoint.
pub(crate) fn buffered(ledger: &mut Ledger, from: EndpointId, len: usize) {
    let endpoint = &mut ledger.endpoints[from];
    endpoint.counters.count_received(len);
    endpoint.credit.buffered = endpoint.credit.buffered.saturating_add(price(len));
    if endpoint.credit.buffered > ledger.context.config().unexpected_budget.0 {
        closing::violated(ledger, from, "more data than it had credit for");
    }
}

/// Notes that a buffered payload is gone.
pub(crate) fn released(ledger: &mut Ledger, from: EndpointId, len: usize) {
    if let Some(endpoint) = ledger.endpoints.get_mut(from).filter(|_| price(len) > 0) {
        endpoint.credit.buffered -= len;
        owe(ledger, from, len);
    }
}

#[inline]
fn owe(ledger: &mut Ledger, to: EndpointId, len: usize) {
    let credit = &mut ledger.endpoints[to].credit;
    credit.owed = credit.owed.saturating_add(len);
    if credit.owed >= credit.lump {
        let tag = std::mem::take(&mut credit.owed) as u64;
        ledger.reply(to, Header::Credit { tag, stream: 0, offers: 0 });
    }
}

pub(crate) fn returned(ledger: &mut Ledger, from: EndpointId, tag: usize, stream: usize, offers: u32) {
    let endpoint = &mut ledger.endpoints[from];
    endpoint.credit.available = endpoint.credit.available.saturating_add(tag);
    endpoint.credit.offers = endpoint.credit.offers.saturating_add(offers);
    if let Some(state) = &mut endpoint.stream {
        state.unreturned = state.unreturned.saturating_sub(stream);
    }
    ledger.endpoints.wake(from);
}
