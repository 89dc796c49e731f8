//! Which endpoint a lane of the peer's, or a new connect, belongs to.
//!
//! Both ends of a pair know it by the same number. A connect claims the oldest endpoint that the peer has made and nobody
//! here holds, unless a lower number has yet to be seen. Pairs that heal are numbered apart from those that do not.

use std::collections::{BTreeMap, BTreeSet};

use uct::{Ep, EpId, Features};

use super::closing::say_at_once;
use super::moves::Adopted;
use super::numbering::{Numbering, Series};
use super::{ACCEPTED, HEALING, UNNUMBERED, Wireup};
use crate::core::replay::Gone;
use crate::core::{EndpointId, Endpoints, Flags, Holder, Iface, Role, Sender};
use crate::wire::greeting::{Greeting, Purpose};

/// The peer's id, and the pair's number.
type Key = (u64, u64);

#[derive(Default)]
pub(super) struct Pairing {
    pairs: BTreeMap<Key, EndpointId>,
    /// Those that the peer has made, until a connect has looked at them.
    unclaimed: BTreeSet<Key>,
    pub numbering: Numbering,
}

/// The series that a pair is counted in, unless its number is random, or so high that no other could follow it.
fn series_of((worker, number): Key) -> Option<Series> {
    (number & UNNUMBERED == 0 && !(number + 1).is_multiple_of(HEALING)).then_some((worker, number & HEALING))
}

impl Pairing {
    /// The endpoint of the peer's making that the next connect in `series` gets, if there is one.
    pub fn claim(&mut self, series: Series, endpoints: &Endpoints) -> Option<EndpointId> {
        let is_free =
            |&id: &EndpointId| endpoints[id].holder == Holder::Nobody && endpoints[id].error.is_none();
        let seen = series..(series.0, self.numbering.next(series));
        self.unclaimed.extract_if(seen, |_| true).map(|key| self.pairs[&key]).find(is_free)
    }

    /// The lowest number that a pair in the same series as `key` has.
    pub fn lowest(&self, key: Key) -> u64 {
        series_of(key)
            .and_then(|series| self.pairs.range(series..=key).next())
            .map_or(key.1, |(lowest, _)| lowest.1)
    }

    /// The endpoint with the highest number of those to `worker`.
    pub fn latest(&self, worker: u64) -> Option<EndpointId> {
        self.pairs.range((worker, 0)..=(worker, u64::MAX)).next_back().map(|(_, &id)| id)
    }
}

impl Wireup<'_> {
    fn key(&self, id: EndpointId) -> Key {
        (self.core.endpoints[id].peer.worker, self.connections.wirings[id.index()].number)
    }

    /// Gives an endpoint its pair's number, by which the peer's lanes find it unless an older one has that.
    pub(super) fn register(&mut self, id: EndpointId, number: u64) {
        let wiring = self.wiring(id);
        (wiring.number, wiring.healing) = (number, (number & HEALING != 0).then(Box::default));
        let (key, endpoint) = (self.key(id), &mut self.core.endpoints[id]);
        endpoint.flags.set(Flags::HEALS, number & HEALING != 0);
        let Pairing { pairs, unclaimed, numbering } = &mut self.connections.pairing;
        let is_registered = *pairs.entry(key).or_insert(id) == id;
        let Some(series) = series_of(key).filter(|_| is_registered) else { return };
        numbering.add(series, number, |number| pairs.contains_key(&(key.0, number)));
        if endpoint.holder != Holder::Nobody {
            numbering.own(series, number);
        } else if numbering.has_passed(series, number) {
            // The user has closed this end before the peer came to use the other.
            endpoint.holder = Holder::Released;
            endpoint.flags.set(Flags::REVOKED, numbering.was_revoked(series, number));
        } else {
            unclaimed.insert(key);
        }
    }

    /// Notes that the peer's own lane for an endpoint must reach no region, if it has yet to come. The end of one that
    /// was never used means nothing to its peer, unless the user has revoked that.
    pub(super) fn revoke_later_lane(&mut self, id: EndpointId, is_forced: bool) {
        let (key, endpoint) = (self.key(id), &self.core.endpoints[id]);
        let revokes = endpoint.is(Flags::REVOKED) || !endpoint.is(Flags::UNUSED);
        if let Some(series) = series_of(key).filter(|_| revokes && self.may_be_accessed_unseen(id)) {
            self.connections.pairing.numbering.revoke(series, key.1, is_forced);
        }
    }

    /// Whether the peer may have a key, and has made no lane for an endpoint as far as this side has seen.
    pub fn may_be_accessed_unseen(&self, id: EndpointId) -> bool {
        self.core.context().has_packed_key() && self.core.endpoints[id].lanes.current(false).is_none()
    }

    /// Keeps new lanes and connects away from an endpoint.
    pub(super) fn unregister(&mut self, id: EndpointId) {
        let (key, pairing) = (self.key(id), &mut self.connections.pairing);
        if pairing.pairs.get(&key) == Some(&id) {
            pairing.pairs.remove(&key);
            pairing.unclaimed.remove(&key);
            if let Some(series) = series_of(key) {
                pairing.numbering.remove(series, self.core.endpoints.peak());
            }
        }
    }

    /// Finds or makes the endpoint of a lane that a peer has opened, or else closes the lane.
    pub fn accept_lane(&mut self, lane: (u8, EpId), greeting: Option<Greeting>) {
        if greeting.and_then(|greeting| self.adopt(lane, greeting)).is_none() {
            Iface::ep(&mut self.ifaces.open, lane).close();
        }
    }

    fn adopt(&mut self, transport: (u8, EpId), greeting: Greeting) -> Option<()> {
        if matches!(greeting.purpose, Purpose::Tentative | Purpose::Optional) {
            self.connections.tentative.try_reserve(1).ok()?;
            self.connections.tentative.insert(transport, greeting);
            return Some(());
        }
        let Greeting { from, number, lowest, epoch, domain, purpose } = greeting;
        let known = self.connections.pairing.pairs.get(&(from.worker, number)).copied();
        if purpose == Purpose::OnDemand {
            let id = known.filter(|&id| self.core.endpoints.open(id).is_ok())?;
            return self.admit_on_demand(id, transport, domain);
        }
        let known = known.and_then(|id| Some((id, self.core.endpoints.open(id).ok()?)));
        let id = match known {
            _ if purpose == Purpose::Rail => {
                let (id, _) = known.filter(|(_, endpoint)| !endpoint.lanes.is_empty())?;
                self.add_lane(id, transport, domain, false, Role::Rail);
                return Some(());
            }
            Some((id, endpoint)) if endpoint.lanes.current(false).is_none() || endpoint.is(Flags::HEALS) => {
                id
            }
            // What the pair had received is forgotten, or its server has closed it, so it cannot go on.
            _ if epoch > 0 || number & (UNNUMBERED | ACCEPTED) == UNNUMBERED | ACCEPTED => {
                if number & HEALING != 0 {
                    _ = say_at_once(Iface::ep(&mut self.ifaces.open, transport), Gone {});
                }
                return None;
            }
            _ => {
                if let Some(series) = series_of((from.worker, number)) {
                    let numbering = &mut self.connections.pairing.numbering;
                    // Only the end of its connection stops a device's accesses.
                    if self.ifaces.info(transport.0).has(Features::CHECKED_RMA)
                        && numbering.was_aborted(series, number)
                    {
                        Iface::ep(&mut self.ifaces.open, transport).sever();
                        return None;
                    }
                    numbering.resume(series, lowest.clamp(series.1, number));
                }
                let id = self.add(from, Holder::Nobody);
                self.register(id, number);
                id
            }
        };
        let is_first = self.core.endpoints[id].lanes.is_empty();
        let lane = if number & HEALING == 0 {
            self.add_lane(id, transport, domain, false, Role::Current)
        } else {
            self.admit_healed(id, (transport, domain), epoch)?
        };
        let endpoint = &mut self.core.endpoints[id];
        let shares_domains =
            (endpoint.lanes[0].iface, endpoint.lanes[0].peer_domain) == (transport.0, domain);
        if is_first {
            self.send_on(id, lane);
        } else if shares_domains && endpoint.is(Flags::NEARBY) {
            self.ifaces.ep(&endpoint.lanes[0]).expect_replies_on(transport.1);
        } else if !endpoint.flags.intersects(Flags::HEALS | Flags::NEARBY)
            && self.connections.me.worker < endpoint.peer.worker
        {
            self.core.reply(id, Adopted {});
        }
        if self.core.endpoints[id].is(Flags::REVOKED) {
            Sender::new(self.core, self.ifaces, id).shut_out();
        }
        self.disconnect(id);
        Some(())
    }
}
