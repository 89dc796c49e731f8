//! The byte that peers read to flush their writes to regions with relaxed ordering.
//!
//! A card acknowledges a write before it has crossed the bus, where a later write can overtake it, but no read can. The
//! region itself would not do: it may allow no reads, or be unmapped as soon as its owner has seen the data.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::mem::{Access, Span};
use uct::{Key, Md, RegisterFlags, RegisterRequest, Registration, Remote};

use super::Context;
use super::packed::in_domain;

/// Where it is, and its key in each of its owner's domains that has it registered.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct FlushKey {
    pub address: u64,
    pub keys: Vec<(u8, Key)>,
}

impl FlushKey {
    /// The byte, for a read through the owner's domain at this position.
    pub fn in_domain(&self, domain: u8) -> Option<Remote> {
        let (key, _) = in_domain(&self.keys, domain)?.at(self.address)?;
        Some(Remote { address: self.address, key })
    }
}

pub(crate) struct FlushByte {
    pub(super) key: Arc<FlushKey>,
    _registrations: Vec<Registration>,
    _byte: Vec<u8>,
}

impl FlushByte {
    pub(super) fn new(context: &Context) -> Self {
        let (byte, request) = (vec![0], RegisterRequest::new(Access::REMOTE_READ, RegisterFlags::EXACT));
        let domains = (0..).zip(&context.0.domains).filter(|(_, md)| md.attr().needs_registration);
        // SAFETY: the byte outlives its registrations, and is never written.
        let register = |md: &dyn Md| unsafe { md.register(Span::of(&byte), request) }.ok();
        let registered = domains.filter_map(|(domain, md)| Some((domain, register(&**md)?)));
        let (keys, registrations) =
            registered.map(|(domain, it)| ((domain, it.remote_key.clone()), it)).unzip();
        let key = Arc::new(FlushKey { address: Span::of(&byte).address() as u64, keys });
        Self { key, _registrations: registrations, _byte: byte }
    }
}
