//! Puts for which a device gathers many parts of regions into one range of the peer's.
//!
//! A list that it has no keys for is put as any scattered data is.

use ucs::Status;
use uct::{Features, Key, Remote};

use crate::core::{Flags, Operation, Protocol, RequestId, Sender, State, Step};
use crate::dt::Parts;
use crate::proto::{Proto, flush};

pub(crate) struct Gather;

impl Proto for Gather {
    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Access(access) = operation else { return Ok(false) };
        let Some(list) = access.list.as_deref().filter(|_| !tx.endpoint().is(Flags::HEALS)) else {
            return Ok(false);
        };
        let (info, key) = (tx.info, &access.key.0);
        let is_for_device = info.has(Features::CHECKED_RMA) && info.needs_keys();
        let parts = is_for_device.then(|| Parts::new(list, tx.core.context(), info.domain)).flatten();
        let Some((parts, device_key)) = parts.zip(key.device_key(tx.lane().peer_domain)) else {
            return Ok(false);
        };
        let path = flush::write_path(tx, access);
        flush::admit(tx, access.footprint(path));
        tx.endpoint().counters.count(Protocol::DeviceAccess, list.len());
        tx.submit(id, Writing { parts, address: access.address(), key: device_key.clone() });
        Ok(true)
    }
}

/// Parts that a device writes, several to a post, from `address` on.
struct Writing {
    parts: Parts,
    address: u64,
    key: Key,
}

impl State for Writing {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        if self.parts.is_empty() || tx.request(id).result.is_err() {
            return Step::Over(Ok(()));
        }
        let Some((key, run)) = self.key.at(self.address) else {
            return Step::Over(Err(Status::InvalidAddress));
        };
        let (target, most) = (Remote { address: self.address, key }, run.min(tx.info.caps.max_rma));
        let step = tx.post(id, |ep, _, token| {
            let (post, len) = self.parts.put(ep, target, most, token)?;
            self.address += len as u64;
            Ok(post)
        });
        if let Step::Over(Ok(())) = step { Step::More } else { step }
    }
}
