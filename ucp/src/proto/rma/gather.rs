//! Puts that gather many parts of regions into one range of the peer's.
//!
//! No part is copied anywhere but to its target. A list for which that cannot be done is put as any scattered data is.

use ucs::Status;
use uct::{Features, Key, Remote};

use super::emulated;
use crate::core::{Flags, Operation, Protocol, RequestId, Sender, State, Step};
use crate::dt::{Cursor, Parts};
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
        if info.has(Features::CHECKED_RMA) && info.needs_keys() {
            let parts = Parts::with_keys(list, tx.core.context(), info.domain);
            let Some((parts, device_key)) = parts.zip(key.device_key(tx.lane().peer_domain)) else {
                return Ok(false);
            };
            let path = flush::write_path(tx, access);
            flush::admit(tx, access.footprint(path));
            tx.endpoint().counters.count(Protocol::DeviceAccess, list.len());
            tx.submit(id, Writing { parts, address: access.address(), key: device_key.clone() });
        } else if !info.needs_keys() && list.len() / list.part_count() >= info.thresholds.zcopy_from {
            flush::admit(tx, access.footprint(access.message_path()));
            tx.endpoint().counters.count(Protocol::EmulatedAccess, list.len());
            let whole = std::mem::replace(&mut *tx.request(id).data, Cursor::EMPTY);
            tx.submit(
                id,
                Sending {
                    parts: Parts::without_keys(list),
                    region: access.key.id(),
                    offset: access.offset,
                    whole,
                },
            );
        } else {
            return Ok(false);
        }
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

/// Parts that are sent from where they lie, each as the request's data in turn.
struct Sending {
    parts: Parts,
    region: u64,
    /// Of the part that is being sent.
    offset: u64,
    /// All of the list, which is the request's data again in the end.
    whole: Cursor,
}

impl State for Sending {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let request = tx.request(id);
        if request.data.remaining() == 0 || request.result.is_err() {
            self.offset += request.data.len() as u64;
            let part = self.parts.pop().filter(|_| request.result.is_ok());
            *request.data = part.unwrap_or(self.whole);
            if part.is_none() {
                return Step::Over(Ok(()));
            }
        }
        match emulated::send_put(tx, id, (self.region, self.offset), false) {
            Step::Over(Ok(())) => Step::More,
            step => step,
        }
    }
}
