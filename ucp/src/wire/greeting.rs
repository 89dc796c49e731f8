//! Who a worker is, and what it says as it opens a lane.

use std::fmt;

use super::{Field, put_counted, take_counted};

/// The longest host name that travels.
const MAX_HOST: usize = 64;

/// What one worker knows of another.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Identity {
    pub worker: u64,
    /// The context whose keys are good for this worker.
    pub context: u64,
    /// How many payload bytes it buffers for an endpoint.
    pub budget: u64,
    /// Safe to print.
    pub host: Box<str>,
}

impl Identity {
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        out.extend([self.worker, self.context, self.budget].into_iter().flat_map(u64::to_le_bytes));
        put_counted(out, &self.host.as_bytes()[..self.host.len().min(MAX_HOST)]);
    }

    pub(super) fn take(bytes: &mut &[u8]) -> Option<Self> {
        Some(Self {
            worker: Field::take(bytes)?,
            context: Field::take(bytes)?,
            budget: Field::take(bytes)?,
            host: ucs::log::escape(take_counted(bytes)?).into(),
        })
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {:04x} on {}", self.worker >> 48, self.host)
    }
}

/// What a new lane is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Messages,
    /// Messages, if an empty one comes first to say that it has been chosen.
    Tentative,
    /// The same, from a side that can do with datagrams instead.
    Optional,
    /// Parts of large messages.
    Rail,
    /// To stand in for a lane of datagrams while the endpoint is busy.
    OnDemand,
}

/// Tells the accepting side which endpoint a new lane belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Greeting {
    pub from: Identity,
    /// The two ends of an endpoint pair have the same number.
    pub number: u64,
    /// The lowest number for which the sender has a pair with the receiver, who may have forgotten the count.
    pub lowest: u64,
    /// Counts the lanes that the pair has had to rebuild.
    pub epoch: u32,
    /// The sender's domain that the lane is in, which picks the key to use from a region's.
    pub domain: u8,
    pub purpose: Purpose,
}

impl Greeting {
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut out = Vec::with_capacity(uct::MAX_GREETING);
        self.from.put(&mut out);
        out.extend([self.number, self.lowest].into_iter().flat_map(u64::to_le_bytes));
        out.extend(self.epoch.to_le_bytes());
        out.extend([self.domain, self.purpose as u8]);
        out
    }

    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        Some(Self {
            from: Identity::take(bytes)?,
            number: Field::take(bytes)?,
            lowest: Field::take(bytes)?,
            epoch: Field::take(bytes)?,
            domain: Field::take(bytes)?,
            purpose: *[
                Purpose::Messages,
                Purpose::Tentative,
                Purpose::Optional,
                Purpose::Rail,
                Purpose::OnDemand,
            ]
            .get(usize::from(u8::take(bytes)?))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_fits_its_limit_and_its_host_is_safe_to_print() {
        let from = Identity { host: "\n".repeat(300).into(), ..Identity::default() };
        let bytes =
            Greeting { from, number: 7, lowest: 0, epoch: 0, domain: 1, purpose: Purpose::Rail }.to_bytes();
        assert!(bytes.len() <= uct::MAX_GREETING);
        let parsed = Greeting::parse(&bytes).unwrap();
        assert_eq!((parsed.number, parsed.domain, parsed.from.host.contains('\n')), (7, 1, false));
        assert_eq!(parsed.purpose, Purpose::Rail);
        assert_eq!(Greeting::parse(&bytes[..bytes.len() - 1]), None);
    }
}
