//! Asking for [credit](crate::core::Credit), and giving it back.

use super::stall::{self, Budget};
use crate::core::{Core, Cost, Credit, EndpointId, Sender, Step, Violation};
use crate::matching::Matcher;
use crate::proto::{Message, Payload, Receiver, stream};
use crate::wire::headers;

headers! {
    /// These many more payload bytes, and lumps of envelopes, may be sent ahead of their receives.
    12 => Grant { tag: usize, stream: usize, lumps: u8 },
    /// Asks for a lump of envelope credit.
    28 => WantEnvelopes {},
}

impl Message for Grant {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let endpoint = rx.endpoint();
        endpoint.credit.available = endpoint.credit.available.saturating_add(self.tag);
        endpoint.credit.spare_lumps = endpoint.credit.spare_lumps.saturating_add(self.lumps);
        stream::credit_returned(endpoint, self.stream);
        rx.core.endpoints.wake(rx.from);
        Ok(())
    }
}

impl Message for WantEnvelopes {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        let credit = &mut rx.endpoint().credit;
        credit.withheld_lumps = (credit.withheld_lumps + 1).min(Credit::SPARE_LUMPS);
        owe_envelopes(rx.core, rx.matcher, rx.from);
        recover(rx.core, rx.matcher);
        Ok(())
    }
}

/// Has `send` post the first fragment of a message and pays for its envelope, unless the endpoint has no such credit left.
#[inline]
pub(in crate::proto) fn with_envelopes(
    tx: &mut Sender<'_>,
    cost: Cost,
    send: impl FnOnce(&mut Sender<'_>) -> Step,
) -> Step {
    if !refill(tx.core, tx.to, cost) {
        stall::watch(tx);
        return Step::Stuck;
    }
    let step = send(tx);
    if !matches!(step, Step::Stuck) {
        let credit = &mut tx.endpoint().credit;
        credit.envelopes = credit.envelopes.saturating_sub(cost.envelopes);
    }
    step
}

/// Starts on a spare lump and asks for another, if less is left than `cost` takes. It says whether any is left then.
#[inline]
pub(crate) fn refill(core: &mut Core, id: EndpointId, cost: Cost) -> bool {
    let credit = &mut core.endpoints[id].credit;
    if credit.envelopes >= cost.envelopes || credit.spare_lumps == 0 {
        return credit.envelopes > 0;
    }
    (credit.envelopes, credit.spare_lumps) = (credit.envelopes + Credit::LUMP, credit.spare_lumps - 1);
    core.reply(id, WantEnvelopes {});
    true
}

/// Owes the peer the lumps that it has asked for, unless too many of its active messages wait.
pub(super) fn owe_envelopes(core: &mut Core, matcher: &mut Matcher, to: EndpointId) {
    let credit = &core.endpoints[to].credit;
    if credit.withheld_lumps > 0 && !stall::exceeds(core, to, Budget::Active, credit.held_bytes()) {
        matcher.headroom.owe(to, std::mem::take(&mut core.endpoints[to].credit.withheld_lumps));
    }
}

/// Gives the lumps that are owed, if the worker has room for more messages.
pub(crate) fn recover(core: &mut Core, matcher: &mut Matcher) {
    let limit = core.context().config().max_unexpected_messages;
    for (to, lumps) in matcher.headroom.recover(&mut matcher.unexpected, limit) {
        core.reply(to, Grant { tag: 0, stream: 0, lumps });
    }
}

/// Notes that an active message of `len` bytes has to wait for the user.
pub(crate) fn hold(core: &mut Core, matcher: &mut Matcher, from: EndpointId, len: usize) {
    matcher.headroom.held += 1;
    matcher.headroom.spend(&mut matcher.unexpected, len);
    if let Some(endpoint) = core.endpoints.get_mut(from) {
        endpoint.credit.held = endpoint.credit.held.saturating_add(Cost::active(len).envelopes);
    }
}

/// Notes that the user has taken it. Credit that this frees goes out with the next progress.
pub(crate) fn unhold(core: &mut Core, matcher: &mut Matcher, from: EndpointId, len: usize) {
    matcher.headroom.held = matcher.headroom.held.saturating_sub(1);
    if let Some(credit) = core.endpoints.get_mut(from).map(|endpoint| &mut endpoint.credit) {
        (credit.held, credit.stalls) = (credit.held.saturating_sub(Cost::active(len).envelopes), 0);
        owe_envelopes(core, matcher, from);
    }
}

/// Notes a tagged payload that went straight to its receive.
#[inline]
pub(in crate::proto) fn passed_through(core: &mut Core, from: EndpointId, len: usize) {
    core.endpoints[from].counters.count_received(len);
    owe(core, from, len);
}

/// Notes one that has to wait in a buffer. A peer that overdraws loses its endpoint.
#[inline]
pub(in crate::proto) fn buffered(core: &mut Core, from: EndpointId, len: usize) {
    let endpoint = &mut core.endpoints[from];
    endpoint.counters.count_received(len);
    endpoint.credit.buffered = endpoint.credit.buffered.saturating_add(Cost::tagged(len).payload);
    if stall::exceeds(core, from, Budget::Tagged, core.endpoints[from].credit.buffered) {
        core.violated(from, Violation::NO_CREDIT);
    }
}

/// Notes that a buffered payload is gone.
#[inline]
pub(in crate::proto) fn released(core: &mut Core, from: EndpointId, len: usize) {
    if let Some(endpoint) = core.endpoints.get_mut(from).filter(|_| Cost::tagged(len).payload > 0) {
        (endpoint.credit.buffered, endpoint.credit.stalls) = (endpoint.credit.buffered - len, 0);
        owe(core, from, len);
    }
}

#[inline]
fn owe(core: &mut Core, to: EndpointId, len: usize) {
    if let Some(tag) = core.endpoints[to].credit.owe(len) {
        core.reply(to, Grant { tag, stream: 0, lumps: 0 });
    }
}
