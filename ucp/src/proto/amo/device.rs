//! Atomic operations that a device runs.
//!
//! A device has only add and compare-and-swap, so the others are a loop of the latter. A device's operations are
//! not atomic with a CPU's, so the owner passes those that come as messages through its own device too.

use ucs::Status;
use uct::{Atomic, Ep, Features, Remote};

use crate::core::{
    Action, Core, Deferred, EndpointId, Entry, Flags, LaneId, Operation, Owner, Paths, Protocol, Queue,
    Request, RequestId, Sender, State, Step,
};
use crate::dt::{AnyAtomic, AtomicOp, Cursor};
use crate::proto::rma::target;
use crate::proto::{Proto, Receiver, flush};

pub(crate) struct DeviceAtomic;

impl Proto for DeviceAtomic {
    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Access(access) = operation else { return Ok(false) };
        let (Action::Atomic(atomic), Some(domain)) = (access.action, access.key.0.packed.atomic_domain)
        else {
            return Ok(false);
        };
        // What a device had done when its lane broke cannot be known, while a message takes effect exactly once.
        let is_usable = tx.info.has(Features::CHECKED_RMA | Features::ATOMIC)
            && tx.lane().peer_domain == domain
            && !tx.endpoint().is(Flags::HEALS);
        let key = access.key.0.device_key(domain).and_then(|key| key.at(access.address()));
        let Some((key, _)) = key.filter(|_| is_usable) else { return Ok(false) };
        flush::admit(tx, access.footprint(Paths::DEVICE_OTHER));
        tx.endpoint().counters.count(Protocol::DeviceAccess, size_of::<u64>());
        let tries = Tries { atomic, word: Remote { address: access.address(), key }, guess: 0, asker: None };
        let is_loop = tries.is_loop();
        tx.submit(id, tries);
        if is_loop {
            // Nothing passes a loop, so that a flush of the lane covers it.
            tx.core.queue(tx.to, Queue::Ordered, Entry::Await(id));
        }
        Ok(true)
    }
}

/// Has this worker's device in `domain` run the peer's operation `to`, which may be none.
pub(super) fn relay(rx: &mut Receiver<'_>, to: RequestId, atomic: AnyAtomic, (domain, word): (u8, Remote)) {
    let request = rx.core.requests.insert(Request::empty(Owner::Nobody));
    rx.core.requests[request].set_state(Tries { atomic, word, guess: 0, asker: Some((rx.from, to)) });
    rx.endpoint().accesses.serve(request, true);
    rx.core.defer(Deferred::Relay { request, domain });
}

/// Starts such a request on an endpoint to this worker. Nothing passes it, so that peers' operations keep their order.
pub(crate) fn start_relayed(core: &mut Core, id: RequestId, endpoint: EndpointId) {
    core.bind(id, endpoint);
    core.queue_step(id, LaneId::MESSAGES, Queue::Ordered);
    core.queue(endpoint, Queue::Ordered, Entry::Await(id));
    core.release(id, Ok(()));
}

struct Tries {
    atomic: AnyAtomic,
    word: Remote,
    /// What a loop takes the word to hold.
    guess: u64,
    /// The peer that it is done for, and that peer's request.
    asker: Option<(EndpointId, RequestId)>,
}

impl Tries {
    fn is_loop(&self) -> bool {
        !matches!(self.atomic.op, AtomicOp::Add(_) | AtomicOp::CompareSwap { .. })
    }
}

impl State for Tries {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        let operation = match self.atomic.op {
            AtomicOp::Add(operand) => Atomic::Add(operand),
            AtomicOp::CompareSwap { expected, new } => Atomic::CompareSwap { expected, new },
            _ => Atomic::CompareSwap { expected: self.guess, new: self.atomic.applied_to(self.guess) },
        };
        tx.post(id, |mut ep, _, token| ep.atomic(operation, self.word, token))
    }

    /// Tries again, or hands on the old value.
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        let request = &mut core.requests[id];
        let old = std::mem::take(&mut request.tag);
        if request.result.is_ok() && self.is_loop() && old != self.guess {
            self.guess = old;
            core.queue_step(id, LaneId::MESSAGES, Queue::Control);
            if core.requests[id].result.is_ok() {
                return;
            }
        }
        let request = &mut core.requests[id];
        match (self.asker, request.result) {
            // Through the cursor, which waits for a device's copy.
            (None, result) => {
                request.result = result.and_then(|()| Cursor::write(&mut request.data, &old.to_le_bytes()))
            }
            (Some((peer, to)), Ok(())) => super::old_value(to, &old.to_le_bytes())
                .into_iter()
                .for_each(|answer| core.reply(peer, answer)),
            (Some((peer, to)), Err(status)) => target::refuse(core, peer, to, status),
        }
        // The answer to the peer's flush may wait for this.
        self.asker.into_iter().for_each(|(peer, _)| core.endpoints.wake(peer));
    }
}
