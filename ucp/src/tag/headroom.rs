//! Making sure that there is memory for messages before they are taken from a transport.
//!
//! A message that has been polled cannot be given back, so memory is looked for ahead, a lump at a time. Without
//! it, senders are first allowed no more offers, and then polling stops until receives have freed some.

use ucs::mem::can_allocate;

use super::unexpected::Unexpected;
use crate::engine::EndpointId;
use crate::engine::ledger::Ledger;
use crate::proto::credit::OFFER_LUMP;
use crate::wire::Header;

/// How much is buffered between looks.
const LUMP: usize = 256 << 10;
/// What a message costs besides its payload.
const ENVELOPE: usize = 128;

pub(crate) struct Headroom {
    /// What may still be buffered before the next look.
    left: usize,
    /// The most that one message can need.
    largest: usize,
    /// Whether polling has to wait.
    pub starved: bool,
    /// Endpoints that are each owed a lump of offers.
    owed: Vec<EndpointId>,
    warned: bool,
}

impl Headroom {
    pub fn new(largest: usize) -> Self {
        Self { left: LUMP, largest, starved: false, owed: Vec::new(), warned: false }
    }

    /// Whether [`recover`](Self::recover) has something to do.
    #[inline(always)]
    pub fn is_short(&self) -> bool {
        self.starved || !self.owed.is_empty()
    }

    /// Notes that `len` bytes of payload have been buffered.
    pub fn spend(&mut self, unexpected: &mut Unexpected, len: usize) {
        match self.left.checked_sub(len + ENVELOPE) {
            Some(left) => self.left = left,
            None => (self.left, self.starved) = (LUMP, !self.has_room(unexpected, 1)),
        }
    }

    /// Notes an offer, and lets its sender make more if there is room for them.
    pub fn offered(&mut self, ledger: &mut Ledger, unexpected: &mut Unexpected, from: EndpointId) {
        let seen = &mut ledger.endpoints[from].credit.offers_seen;
        *seen = (*seen + 1) % OFFER_LUMP;
        if *seen == 0 {
            self.owed.push(from);
            self.recover(ledger, unexpected);
        }
    }

    /// Goes on with whatever there is memory for now.
    #[cold]
    pub fn recover(&mut self, ledger: &mut Ledger, unexpected: &mut Unexpected) {
        // With nothing buffered, no receive could free anything.
        let idle = unexpected.is_empty();
        self.starved = self.starved && !idle && !self.has_room(unexpected, 1);
        // Offers stop well before polling does, since receiving one needs polling.
        if !self.owed.is_empty() && (idle || self.has_room(unexpected, 4)) {
            for to in self.owed.drain(..) {
                ledger.reply(to, Header::Credit { tag: 0, stream: 0, offers: OFFER_LUMP });
            }
        }
    }

    fn has_room(&mut self, unexpected: &mut Unexpected, lumps: usize) -> bool {
        let found = unexpected.try_reserve(lumps * LUMP / ENVELOPE + 1)
            && can_allocate(2 * lumps * LUMP + self.largest);
        if !found && !std::mem::replace(&mut self.warned, true) {
            ucs::warn!(
                "memory is short, so senders will wait until more receives are posted (see `ulimit -v`)"
            );
        }
        found
    }
}
