//! An endpoint's credit, which bounds what waits at each side for the user.
//!
//! A sender starts with the receiver's budget, spends it on eager tagged payload, and uses rendezvous for what it cannot
//! afford. Envelopes flow whether or not they are received, so a later message can be matched before an earlier one. They
//! have a credit of their own, which the sender asks for a lump at a time, and which also pays for active messages.

/// Credit goes back in lumps of one part in this many of the budget.
pub(crate) const RETURN_FRACTION: usize = 4;
/// A payload up to this long is kept in its envelope, and takes no credit.
pub(crate) const INLINE_LEN: usize = 32;
/// The memory that one unit of envelope credit stands for.
pub(crate) const ENVELOPE: usize = 128;

/// The credit that a message takes.
#[derive(Clone, Copy)]
pub(crate) struct Cost {
    pub payload: usize,
    pub envelopes: u32,
}

impl Cost {
    /// Of what the receiver acts on as it arrives.
    pub const NOTHING: Self = Self { payload: 0, envelopes: 0 };
    /// Of an RTS. Receiving one needs polling, so they have to stop well before memory runs out.
    pub const RTS: Self = Self { payload: 0, envelopes: 32 };

    /// Of an eager tagged message.
    #[inline]
    pub fn tagged(len: usize) -> Self {
        Self { payload: if len > INLINE_LEN { len } else { 0 }, envelopes: 1 }
    }

    /// Of an active message that brings `len` bytes, its header included.
    #[inline]
    pub fn active(len: usize) -> Self {
        Self { payload: 0, envelopes: 1 + (len / ENVELOPE).min(Credit::LUMP as usize) as u32 }
    }
}

#[derive(Debug)]
pub(crate) struct Credit {
    /// The payload that this side may still send.
    pub available: usize,
    /// What this side has received and not yet given back.
    owed: usize,
    /// What this side has in buffers.
    pub buffered: usize,
    /// `owed` goes back once it is this much.
    return_at: u32,
    /// What is left of the lump of envelope credit that this side is spending.
    pub envelopes: u32,
    /// How many more lumps it has.
    pub spare_lumps: u8,
    /// How many the peer has asked for, and cannot have while so much is `held`.
    pub withheld_lumps: u8,
    /// How often the peer has said that it is stalled, since the user last took anything of its.
    pub stalls: u16,
    /// The units of the peer's active messages that wait here for the user.
    pub held: u32,
}

impl Credit {
    /// Envelope credit comes in lumps of so many units.
    pub const LUMP: u32 = 32 << 10;
    /// How many lumps a sender has or has asked for, besides the one that it is spending.
    pub const SPARE_LUMPS: u8 = 2;

    pub fn new(peer_budget: usize, own_budget: usize) -> Self {
        Self {
            available: peer_budget,
            owed: 0,
            buffered: 0,
            return_at: (own_budget / RETURN_FRACTION).clamp(1, u32::MAX as usize) as u32,
            envelopes: Self::LUMP,
            spare_lumps: Self::SPARE_LUMPS,
            withheld_lumps: 0,
            stalls: 0,
            held: 0,
        }
    }

    /// Whether it can pay for a message, with no need to start on another lump.
    #[inline]
    pub fn covers(&self, cost: Cost) -> bool {
        cost.payload <= self.available && cost.envelopes <= self.envelopes
    }

    /// Pays for a message that it [covers](Self::covers).
    #[inline]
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

    /// Notes that the user has had a tagged payload of `len` bytes, unless credit would then have to go back.
    #[inline]
    pub fn owe_quietly(&mut self, len: usize) -> bool {
        let is_quiet = len <= INLINE_LEN || self.owed.saturating_add(len) < self.return_at as usize;
        if is_quiet && len > INLINE_LEN {
            self.owed += len;
        }
        is_quiet
    }

    /// The same for one that has been buffered.
    #[inline]
    pub fn release_quietly(&mut self, len: usize) -> bool {
        let is_quiet = self.owe_quietly(len);
        if is_quiet && len > INLINE_LEN {
            (self.buffered, self.stalls) = (self.buffered - len, 0);
        }
        is_quiet
    }

    /// Notes that the user has had one in any case, and returns the credit that has to go back now.
    #[inline]
    pub fn owe(&mut self, len: usize) -> Option<usize> {
        (!self.owe_quietly(len)).then(|| std::mem::take(&mut self.owed).saturating_add(len))
    }
}
