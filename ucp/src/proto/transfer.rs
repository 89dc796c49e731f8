//! A request's data as puts or gets of a transport, split wherever a limit or a key demands.

use std::num::NonZeroU64;

use ucs::Status;
use ucs::mem::Access;
use uct::{Ep, Features, Key, RegisterFlags, Remote};

use crate::core::{IfaceInfo, LaneId, Request, RequestId, Sender, Step, Violation};
use crate::dt::Direction;

/// Memory of the peer's that a transport can reach.
pub(super) struct RemoteBuffer {
    /// The lane in whose domain the key is good.
    pub lane: LaneId,
    address: NonZeroU64,
    /// Where the domain needs one.
    key: Option<Box<Key>>,
}

/// Opens a request's data to the peer, if it can be, and returns its address and packed key. The address is 0 if not.
pub(super) fn expose(info: &IfaceInfo, request: &mut Request, rights: Access) -> (u64, Vec<u8>) {
    let (data, mut key) = (&mut request.data, Vec::new());
    if data.registration().is_none() && !info.register_message(data, rights, RegisterFlags::RELAXED_ORDERING)
    {
        return (0, key);
    }
    if let Some(registration) = data.registration() {
        registration.remote_key.pack(&mut key);
    }
    (data.addresses().map_or(0, |span| span.address() as u64), key)
}

impl RemoteBuffer {
    pub fn new(lane: LaneId, address: u64, key: Option<Key>) -> Option<Self> {
        Some(Self { lane, address: NonZeroU64::new(address)?, key: key.map(Box::new) })
    }

    /// Reads what a message that came on `lane` has [exposed](expose).
    pub fn parse(lane: LaneId, address: u64, mut key: &[u8]) -> Result<Option<Self>, Violation> {
        let key = (!key.is_empty()).then(|| Key::unpack(&mut key).ok_or(Violation("a malformed key")));
        Ok(Self::new(lane, address, key.transpose()?))
    }

    /// Readies a request's data for puts or gets on its lane, if that has them with `features`. Says whether it could.
    pub fn prepare(
        &self,
        tx: &mut Sender<'_>,
        id: RequestId,
        direction: Direction,
        features: Features,
    ) -> bool {
        let infos = tx.infos;
        let Some(info) = tx.endpoint().lanes.get(self.lane).map(|lane| &infos[usize::from(lane.iface)])
        else {
            return false;
        };
        let Request { data, is_one_sided, .. } = tx.request(id);
        let rights = if direction == Direction::Get { Access::LOCAL_WRITE } else { Access::LOCAL_READ };
        let is_bounced =
            data.rest().is_some_and(|rest| (1..=info.caps.max_unregistered).contains(&rest.len()));
        let mut register = || match features.contains(Features::CHECKED_RMA) {
            true => info.register(data, rights, RegisterFlags::empty()),
            false => info.register_message(data, rights, RegisterFlags::RELAXED_ORDERING),
        };
        *is_one_sided = info.has(features) && (is_bounced || register());
        *is_one_sided
    }

    /// Posts the next part of the data. It fails with `Unsupported` if that has to go another way.
    pub fn transfer(&self, tx: &mut Sender<'_>, id: RequestId, direction: Direction) -> Step {
        let (is_on_its_lane, most) = (tx.is_on(self.lane), tx.info.caps.max_rma);
        let request = tx.request(id);
        if request.data.remaining() == 0 || request.result.is_err() {
            return Step::Over(Ok(()));
        } else if !is_on_its_lane {
            return Step::Over(Err(Status::Unsupported));
        }
        let address = self.address.get().wrapping_add(request.data.offset() as u64);
        let remote = self.key.as_ref().map_or(Some((0, usize::MAX)), |key| key.at(address));
        let Some(((key, remote_run), (local_run, _))) = remote.zip(request.data.next_run()) else {
            return Step::Over(Err(Status::InvalidAddress));
        };
        let (target, len) = ((direction, Remote { address, key }), most.min(remote_run).min(local_run));
        match tx.post(id, |ep, data, token| data.transfer(ep, target, len, token)) {
            Step::Over(Ok(())) => Step::More,
            step => step,
        }
    }

    /// As [`transfer`](Self::transfer) for a put, whose request then lasts until the bytes are in the peer's memory.
    pub fn put_and_flush(&self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        match self.transfer(tx, id, Direction::Put) {
            Step::Over(Ok(())) if tx.is_on(self.lane) => tx.post(id, |mut ep, _, token| ep.flush(token)),
            Step::Over(Ok(())) => Step::Over(Err(Status::Unsupported)),
            step => step,
        }
    }
}

/// Starts a request's data afresh if its transport could not reach the peer's memory, and says whether that is so.
pub(super) fn has_to_fall_back(request: &mut Request) -> bool {
    let has_to = request.is_one_sided && request.result == Err(Status::Unsupported);
    if has_to {
        (request.result, request.is_one_sided) = (Ok(()), false);
        request.data.restart();
    }
    has_to
}
