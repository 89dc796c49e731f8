//! Epochs, which tell a connection from every earlier one in its slot or on its queue pair.
//!
//! A datagram without its receiver's epoch is dropped, so knowing one epoch must not give away another.

use std::hash::{DefaultHasher, Hash, Hasher};

pub(super) struct Epochs {
    key: u128,
    issued: u64,
}

impl Epochs {
    /// `key` is random, and goes to no peer.
    pub fn new(key: u128) -> Self {
        Self { key, issued: 0 }
    }

    pub fn issue(&mut self) -> u64 {
        self.issued += 1;
        let mut hasher = DefaultHasher::new();
        (self.key, self.issued).hash(&mut hasher);
        hasher.finish()
    }
}
