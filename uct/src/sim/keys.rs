//! The registrations of one simulated device. A key is never reused, so a revoked one finds nothing.

use hashbrown::HashMap;
use ucs::mem::{Access, Span};

struct Region {
    span: Span,
    rights: Access,
    /// Whether writes to it may overtake each other.
    relaxed: bool,
}

#[derive(Default)]
pub(super) struct Keys {
    regions: HashMap<u32, Region>,
    last: u32,
    bytes: usize,
}

impl Keys {
    /// The key that peers use for the region with this local one. They differ, so that a mix-up shows.
    pub fn remote(local: u32) -> u32 {
        !local
    }

    /// How many bytes are registered.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Registers `span`, and returns its local key.
    pub fn insert(&mut self, span: Span, rights: Access, relaxed: bool) -> u32 {
        self.last += 1;
        self.bytes += span.len();
        self.regions.insert(self.last, Region { span, rights, relaxed });
        self.last
    }

    pub fn revoke(&mut self, local: u32) {
        self.bytes -= self.regions.remove(&local).map_or(0, |region| region.span.len());
    }

    /// Whether writes with this remote key may overtake each other.
    pub fn is_relaxed(&self, key: u32) -> bool {
        self.regions.get(&Self::remote(key)).is_some_and(|region| region.relaxed)
    }

    /// Whether `key`, which is a remote one for a remote right, gives `right` over all of `span`.
    pub fn grants(&self, key: u32, span: Span, right: Access) -> bool {
        let local = if Access::REMOTE.contains(right) { Self::remote(key) } else { key };
        let covers = |region: &Region| region.span.contains(span) && region.rights.contains(right);
        span.is_empty() || self.regions.get(&local).is_some_and(covers)
    }
}
