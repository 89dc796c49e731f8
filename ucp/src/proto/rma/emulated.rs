//! Puts and gets as messages, which the owner's worker [checks and carries out](super::target).

use ucs::Status;
use uct::Features;

use crate::core::{
    Action, Awaits, Core, Cost, EndpointId, Entry, Flags, Ifaces, Operation, Paths, Posted, Protocol,
    RemoteAccess, RequestId, Sender, Short, State, Step,
};
use crate::dt::Cursor;
use crate::proto::flow::credit::Grant;
use crate::proto::fragments::{self, Framing};
use crate::proto::{Handler, Proto, flush};
use crate::wire::{Encoded, headers};

headers! {
    /// Bytes for a region.
    14 => Put { region: u64, offset: u64 },
    /// Asks for bytes of a region. Unless `address` is 0 they can be written there. If it `is_staged` they go to a
    /// device's buffer.
    15 => Get { from: RequestId, region: u64, offset: u64, len: usize, is_staged: bool, address: u64 },
}

/// From this length, a get is faster as a copy by the kernel than in fragments.
const LEAST_KERNEL_COPY: usize = 128 << 10;

pub(crate) struct EmulatedAccess;

impl Proto for EmulatedAccess {
    const MESSAGES: &[Handler] = &[Handler::of::<Put>(), Handler::of::<Get>()];

    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Access(access) = operation else { return Ok(false) };
        let (region, offset, len) = (access.key.id(), access.offset, access.len());
        match access.action {
            Action::Put => {
                flush::admit(tx, access.footprint(access.message_path()));
                tx.endpoint().counters.count(Protocol::EmulatedAccess, len);
                tx.submit(id, Putting { region, offset, is_staged: access.message_path() == Paths::RELAYED });
            }
            Action::Get => {
                let is_written = len >= LEAST_KERNEL_COPY && tx.info.has(Features::KERNEL_RMA);
                let address =
                    tx.request(id).data.rest().filter(|_| is_written).map_or(0, |room| room.address() as u64);
                tx.request(id).awaits = if address == 0 { Awaits::Data } else { Awaits::DataOrFin };
                let is_staged = tx.request(id).data.is_staged();
                ask(
                    tx,
                    id,
                    (access, Paths::MESSAGE_GET),
                    Get { from: id, region, offset, len, is_staged, address }.into(),
                );
            }
            Action::Atomic(_) => return Ok(false),
        }
        Ok(true)
    }
}

/// An access that later ones may have to wait for, until it has its answer.
pub(in crate::proto) struct Fetching;

impl State for Fetching {
    fn finish(&mut self, core: &mut Core, id: RequestId) {
        flush::fetched(core, id);
    }
}

/// Submits an access that is one `message`, and takes `path`.
#[inline]
pub(in crate::proto) fn ask(
    tx: &mut Sender<'_>,
    id: RequestId,
    (access, path): (&RemoteAccess<'_>, Paths),
    message: Encoded,
) {
    if flush::admit(tx, access.footprint(path)) {
        tx.request(id).set_state(Fetching);
    }
    tx.endpoint().counters.count(Protocol::EmulatedAccess, access.len());
    tx.submit_entry(id, Entry::Message(message, id));
}

impl Put {
    #[inline]
    pub fn short(access: &RemoteAccess<'_>, data: Cursor) -> Short<'static, Self> {
        let header = Self { region: access.key.id(), offset: access.offset };
        Short { header, prefix: &[], data, cost: Cost::NOTHING, protocol: Protocol::EmulatedAccess }
    }
}

/// Posts a put as a short send, if no other path could take it and it has nothing to wait for.
#[inline]
pub(crate) fn post_short(
    core: &mut Core,
    ifaces: &mut Ifaces,
    to: EndpointId,
    (access, data): (&RemoteAccess<'_>, Cursor),
    cookie: u64,
) -> Option<Posted> {
    let (key, footprint) = (&access.key.0, access.footprint(access.message_path()));
    let endpoint = core.endpoints.get_mut(to).filter(|endpoint| data.len() < endpoint.short_below)?;
    let has_other_path = if endpoint.is(Flags::NEARBY) {
        key.view.is_some()
            || (key.may_attach && !endpoint.is(Flags::NO_ATTACH) && endpoint.accesses.order_nothing())
    } else {
        !key.packed.keys.is_empty() && ifaces.info(endpoint.lanes[0].iface).has(Features::CHECKED_RMA)
    };
    if has_other_path || endpoint.accesses.need_barrier(&footprint) {
        return None;
    }
    Put::short(access, data)
        .post(core, ifaces, to, cookie)
        .inspect(|_| _ = core.endpoints[to].accesses.insert(footprint))
}

struct Putting {
    region: u64,
    offset: u64,
    is_staged: bool,
}

impl State for Putting {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        send_put(tx, id, (self.region, self.offset), self.is_staged)
    }
}

/// Sends the next fragment of a put that starts at `offset` of a region, which `is_staged` if it is a device's.
pub(super) fn send_put(
    tx: &mut Sender<'_>,
    id: RequestId,
    (region, offset): (u64, u64),
    is_staged: bool,
) -> Step {
    let offset = offset + tx.request(id).data.offset() as u64;
    // The slot is taken by the time that the data fails, so a message that does nothing fills it.
    fragments::send(
        tx,
        id,
        Framing::new(|_| Put { region, offset }, |_| Grant { tag: 0, stream: 0, lumps: 0 })
            .for_sink(is_staged),
    )
}
