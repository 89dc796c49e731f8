//! Atomic operations as messages, which the owner's worker checks and runs.
//!
//! Where the region is mapped they are [direct](super::rma::direct) instead, and a [device] may run them too.

pub(crate) mod device;

use ucs::Status;
use ucs::mem::Access;
use uct::Remote;

use super::fragments::Data;
use super::rma::emulated;
use super::rma::target::{self, Target};
use super::{Handler, Message, Payload, Proto, Receiver};
use crate::core::{
    Action, Awaits, Completion, Core, EndpointId, Ifaces, Operation, Owner, Paths, Posted, Protocol,
    RemoteAccess, Request, RequestId, Sender, Violation, send_control,
};
use crate::dt::{AnyAtomic, Cursor, Window};
use crate::wire::{Encoded, headers};

headers! {
    /// An atomic operation on a region. Unless `from` is none, the old value comes back as `Data`.
    16 => Atomic { from: RequestId, region: u64, offset: u64, code: u8, width: u8, operand: u64, expected: u64 },
}

pub(crate) struct EmulatedAtomic;

impl Proto for EmulatedAtomic {
    const MESSAGES: &[Handler] = &[Handler::of::<Atomic>()];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Access(access) = operation else { return Ok(false) };
        let Action::Atomic(atomic) = access.action else { return Ok(false) };
        let path = if access.runs_on_device() { Paths::RELAYED } else { Paths::MESSAGE };
        tx.request(id).awaits = if access.data_len == 0 { Awaits::Nothing } else { Awaits::Data };
        emulated::ask(tx, id, (access, path), Atomic::of(access, atomic, id));
        Ok(true)
    }
}

impl Atomic {
    #[inline]
    fn of(access: &RemoteAccess<'_>, atomic: AnyAtomic, id: RequestId) -> Encoded {
        let from = if access.data_len == 0 { RequestId::NONE } else { id };
        let ((code, operand, expected), width) = (atomic.to_fields(), atomic.width() as u8);
        Self { from, region: access.key.id(), offset: access.offset, code, width, operand, expected }.into()
    }
}

/// Posts one as a short send, if no other path could take it and it has nothing to wait for. Its request is made while
/// the message is on its way.
#[inline]
pub(crate) fn post_short(
    core: &mut Core,
    ifaces: &mut Ifaces,
    to: EndpointId,
    (access, atomic, old): (&RemoteAccess<'_>, AnyAtomic, Cursor),
    cookie: u64,
) -> Option<Posted> {
    core.make_room(to).ok()?;
    let (footprint, endpoint) = (access.footprint(Paths::MESSAGE), core.endpoints.get_mut(to)?);
    if access.key.0.view.is_some()
        || access.runs_on_device()
        || endpoint.accesses.need_barrier(&footprint)
        || !send_control(endpoint, &mut ifaces.open, &Atomic::of(access, atomic, core.requests.next_id()))
    {
        return None;
    }
    endpoint.counters.count(Protocol::EmulatedAccess, access.len());
    let is_noted = endpoint.accesses.insert(footprint);
    core.endpoints.touch(to);
    if access.data_len == 0 {
        return Some(Posted::Done(Completion::immediate(cookie, to, 0)));
    }
    let id = core.add(to, Request::new(Owner::User { cookie }, old));
    core.requests[id].awaits = Awaits::Data;
    if is_noted {
        core.requests[id].set_state(emulated::Fetching);
    }
    core.release(id, Ok(()));
    Some(Posted::Pending(id))
}

impl Message for Atomic {
    fn receive(self, rx: &mut Receiver<'_>, _: Payload<'_>) -> Result<(), Violation> {
        enum Outcome {
            Old(u64),
            ForDevice(u8, Remote),
        }

        let atomic = AnyAtomic::from_fields(self.code, self.width, self.operand, self.expected)
            .ok_or(Violation("an unknown atomic operation"))?;
        let width = atomic.width();
        let outcome = target::with_target(rx, self.region, |target| {
            let Target::Region(memory) = target else { return Err(Status::InvalidAddress) };
            let word = Window::local(memory, self.offset, width, Access::REMOTE_ATOMIC)?;
            let (address, Some((domain, key))) = (word.address(), memory.device_atomics.get()) else {
                return word.atomic(atomic).map(Outcome::Old);
            };
            if !address.is_multiple_of(width as u64) {
                return Err(Status::InvalidParam);
            }
            let (key, _) =
                key.at(address).filter(|_| width == size_of::<u64>()).ok_or(Status::Unsupported)?;
            Ok(Outcome::ForDevice(*domain, Remote { address, key }))
        });
        if outcome.is_ok() {
            rx.endpoint().counters.count_received(width);
        }
        match outcome {
            Ok(Outcome::Old(old)) => rx.answer = old_value(self.from, &old.to_le_bytes()[..width]),
            Ok(Outcome::ForDevice(domain, word)) => device::relay(rx, self.from, atomic, (domain, word)),
            Err(status) => target::refuse(rx.core, rx.from, self.from, status),
        }
        Ok(())
    }
}

/// The message that gives an atomic operation's old value to the peer's request `to`, unless that is none.
#[inline]
fn old_value(to: RequestId, old: &[u8]) -> Option<Encoded> {
    (to != RequestId::NONE).then(|| Encoded::with_payload(Data { to, is_last: true }, old))
}
