//! The bounds on what waits at a receiver.
//!
//! A sender starts with the receiver's budget, spends it on eager tagged payload, and offers what it cannot afford.
//! Envelopes flow whether or not they are received, so a later message can be matched before an earlier one. They have
//! a credit of their own, which the sender asks for a lump at a time, and which also pays for active messages.

use super::stall::{self, Budget};
use crate::engine::EndpointId;
use crate::engine::endpoint::Endpoint;
use crate::engine::ledger::Ledger;
use crate::engine::work::{Sender, Step};
use crate::tag::{INLINE_LEN, Matcher};
use crate::wire::Header;
use crate::wireup::closing;

/// Credit goes back in lumps of one part in this many of the budget.
pub(crate) const RETURN_FRACTION: usize = 4;

/// The memory that one unit of envelope credit stands for.
pub(crate) const ENVELOPE: usize = 128;
/// Envelope credit comes in lumps of so many units.
const LUMP: u32 = 32 << 10;
/// How many lumps a sender has or has asked for, besides the one that it is spending.
const SPARE_LUMPS: u8 = 2;
/// The units that an offer costs. Receiving one needs polling, so offers have to stop well before memory runs out.
pub(crate) const OFFER_COST: u32 = 32;

#[derive(Debug)]
pub(crate) struct Credit {
    /// What this side may still send.
    pub available: usize,
    /// What this side has received and not yet given back.
    pub owed: usize,
    /// What this side has in buffers.
    pub buffered: usize,
    /// `owed` goes back once it is this much.
    lump: u32,
    /// What is left of the lump of envelope credit that this side is spending.
    pub envelopes: u32,
    /// How many more lumps it has.
    spare_lumps: u8,
    /// How many the peer has asked for, and cannot have while so much is `held`.
    withheld_lumps: u8,
    /// How often the peer has said that it is stalled, since the user last took anything of its.
    pub stalls: u16,
    /// The units of the peer's active messages that wait here for the user.
    held: u32,
}

impl Credit {
    pub fn new(peer_budget: usize, own_budget: usize) -> Self {
        Self {
            available: peer_budget,
            owed: 0,
            buffered: 0,
            lump: (own_budget / RETURN_FRACTION).clamp(1, u32::MAX as usize) as u32,
            envelopes: LUMP,
            spare_lumps: SPARE_LUMPS,
            withheld_lumps: 0,
            stalls: 0,
            held: 0,
        }
    }

    /// Whether it can pay for a message, with no need to start on another lump.
    #[inline(always)]
    pub fn covers(&self, cost: Cost) -> bool {
        cost.payload <= self.available && cost.envelopes <= self.envelopes
    }

    /// Pays for a message that it [covers](Self::covers).
    #[inline(always)]
    pub fn pay(&mut self, cost: Cost) {
        self.available -= cost.payload;
        self.envelopes -= cost.envelopes;
    }

    /// Whether this side has to wait for envelope credit.
    pub fn lacks_envelopes(&self) -> bool {
        self.envelopes == 0 && self.spare_lumps == 0
    }

    /// What the peer's active messages that wait here count for.
    pub fn held_bytes(&self) -> usize {
        self.held as usize * ENVELOPE
    }

    /// Whether the peer is refused envelope credit until the user takes its active messages.
    pub fn withholds_envelopes(&self) -> bool {
        self.withheld_lumps > 0
    }

    /// Notes a payload of `len` bytes that is received at once, unless credit would then have to go back.
    #[inline(always)]
    pub fn owe_quietly(&mut self, len: usize) -> bool {
        let is_quiet = price(len) == 0 || self.owed + len < self.lump as usize;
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

/// The credit that a message takes.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    payload: usize,
    pub envelopes: u32,
}

impl Cost {
    /// Of what the receiver acts on as it arrives.
    pub const NOTHING: Self = Self { payload: 0, envelopes: 0 };

    /// Of an eager tagged message.
    #[inline(always)]
    pub fn tagged(len: usize) -> Self {
        Self { payload: price(len), envelopes: 1 }
    }

    /// Of an active message that brings `len` bytes, its header included.
    #[inline(always)]
    pub fn active(len: usize) -> Self {
        Self { payload: 0, envelopes: 1 + (len / ENVELOPE).min(LUMP as usize) as u32 }
    }
}

/// Has `send` post the first piece of a message that costs so many `envelopes`, unless the endpoint has none left.
pub(crate) fn with_envelopes(
    sender: &mut Sender<'_>,
    envelopes: u32,
    send: impl FnOnce(&mut Sender<'_>) -> Step,
) -> Step {
    if !refill(sender.ledger, sender.endpoint, envelopes) {
        stall::watch(sender.ledger, sender.ports, sender.endpoint);
        return Step::Stuck;
    }
    let step = send(sender);
    if !matches!(step, Step::Stuck) {
        let credit = &mut sender.ledger.endpoints[sender.endpoint].credit;
        credit.envelopes = credit.envelopes.saturating_sub(envelopes);
    }
    step
}

/// Starts on a spare lump and asks for another, if less than `wanted` is left. It says whether any is left then.
#[inline]
pub(crate) fn refill(ledger: &mut Ledger, id: EndpointId, wanted: u32) -> bool {
    let Some(credit) = ledger.endpoints.get_mut(id).map(|endpoint| &mut endpoint.credit) else {
        return false;
    };
    if credit.envelopes >= wanted || credit.spare_lumps == 0 {
        return credit.envelopes > 0;
    }
    (credit.envelopes, credit.spare_lumps) = (credit.envelopes + LUMP, credit.spare_lumps - 1);
    ledger.reply(id, Header::WantEnvelopes {});
    true
}

/// Takes the peer's request for a lump of envelope credit.
pub(crate) fn wanted(ledger: &mut Ledger, matcher: &mut Matcher, from: EndpointId) {
    let credit = &mut ledger.endpoints[from].credit;
    credit.withheld_lumps = (credit.withheld_lumps + 1).min(SPARE_LUMPS);
    grant_envelopes(ledger, matcher, from);
}

/// Answers those requests, unless too many of the peer's active messages wait or the worker has no room.
pub(crate) fn grant_envelopes(ledger: &mut Ledger, matcher: &mut Matcher, to: EndpointId) {
    owe_envelopes(ledger, matcher, to);
    matcher.headroom.recover(ledger, &mut matcher.unexpected);
}

fn owe_envelopes(ledger: &mut Ledger, matcher: &mut Matcher, to: EndpointId) {
    let credit = &ledger.endpoints[to].credit;
    if credit.withholds_envelopes() && credit.held_bytes() <= stall::allowance(ledger, to, Budget::Active) {
        let lumps = std::mem::take(&mut ledger.endpoints[to].credit.withheld_lumps);
        matcher.headroom.owe(to, lumps);
    }
}

/// Notes that an active message of `len` bytes has to wait for the user.
pub(crate) fn hold(ledger: &mut Ledger, matcher: &mut Matcher, from: EndpointId, len: usize) {
    matcher.headroom.held += 1;
    matcher.headroom.spend(&mut matcher.unexpected, len);
    if let Some(endpoint) = ledger.endpoints.get_mut(from) {
        endpoint.credit.held = endpoint.credit.held.saturating_add(Cost::active(len).envelopes);
    }
}

/// Notes that the user has taken it. Credit that this frees goes out with the next progress.
pub(crate) fn unhold(ledger: &mut Ledger, matcher: &mut Matcher, from: EndpointId, len: usize) {
    matcher.headroom.held = matcher.headroom.held.saturating_sub(1);
    if let Some(credit) = ledger.endpoints.get_mut(from).map(|endpoint| &mut endpoint.credit) {
        (credit.held, credit.stalls) = (credit.held.saturating_sub(Cost::active(len).envelopes), 0);
        owe_envelopes(ledger, matcher, from);
    }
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
    if stall::exceeds(ledger, from, Budget::Tagged, ledger.endpoints[from].credit.buffered) {
        closing::violated(ledger, from, "more data than it had credit for");
    }
}

/// Notes that a buffered payload is gone.
pub(crate) fn released(ledger: &mut Ledger, from: EndpointId, len: usize) {
    if let Some(endpoint) = ledger.endpoints.get_mut(from).filter(|_| price(len) > 0) {
        (endpoint.credit.buffered, endpoint.credit.stalls) = (endpoint.credit.buffered - len, 0);
        owe(ledger, from, len);
    }
}

#[inline]
fn owe(ledger: &mut Ledger, to: EndpointId, len: usize) {
    let credit = &mut ledger.endpoints[to].credit;
    credit.owed = credit.owed.saturating_add(len);
    if credit.owed >= credit.lump as usize {
        let tag = std::mem::take(&mut credit.owed) as u64;
        ledger.reply(to, Header::Credit { tag, stream: 0, lumps: 0 });
    }
}

pub(crate) fn returned(ledger: &mut Ledger, from: EndpointId, tag: usize, stream: usize, lumps: u8) {
    let endpoint = &mut ledger.endpoints[from];
    endpoint.credit.available = endpoint.credit.available.saturating_add(tag);
    endpoint.credit.spare_lumps = endpoint.credit.spare_lumps.saturating_add(lumps);
    if let Some(state) = &mut endpoint.stream {
        state.unreturned = state.unreturned.saturating_sub(stream);
    }
    ledger.endpoints.wake(from);
}
