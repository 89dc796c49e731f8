//! Accesses to a peer's region that is mapped into this process: plain loads, stores and atomic instructions, or
//! between GPU buffers one copy by CUDA IPC.
//!
//! One is over at once, unless a fence puts it behind accesses that took another path. The owner can
//! [revoke](super::revoke) them with no help from this side.

use ucs::Status;
use ucs::mem::Access;
use uct::Ep;
use uct::cuda::Import;

use crate::core::{
    Action, Core, EndpointId, Entry, Flags, Operation, Paths, Protocol, RemoteAccess, RequestId, Sender,
    State, Step, order_direct_accesses,
};
use crate::dt::{GatherList, Window};
use crate::mem::RemoteKey;
use crate::proto::{Proto, flush};

pub(crate) struct Direct;

impl Proto for Direct {
    #[inline]
    fn start(tx: &mut Sender<'_>, id: RequestId, operation: &Operation<'_>) -> Result<bool, Status> {
        let Operation::Access(access) = operation else { return Ok(false) };
        let is_contiguous = tx.request(id).data.rest().is_some();
        let is_mapped =
            access.key.0.view.is_some() && tx.endpoint().is(Flags::NEARBY) && !access.runs_on_device();
        let import = access.key.0.packed.ipc.as_ref().and_then(|_| import(tx, id, access));
        if import.is_none() && !(is_mapped && (is_contiguous || access.list.is_some())) {
            return Ok(false);
        }
        let protocol = if import.is_some() { Protocol::CudaIpc } else { Protocol::DirectAccess };
        flush::admit(tx, access.footprint(Paths::empty()));
        if tx.endpoint().accesses.barriers == 0 {
            run(
                tx,
                id,
                (&access.key, access.offset, access.action),
                access.list.as_deref(),
                import.as_ref(),
            )?;
        } else if is_contiguous || import.is_some() {
            tx.endpoint().accesses.barriers += 1;
            tx.request(id).set_state(Queued {
                key: RemoteKey::clone(&access.key),
                offset: access.offset,
                action: access.action,
                import,
            });
            tx.queue_entry(id, Entry::Step(id));
        } else {
            return Ok(false);
        }
        tx.endpoint().counters.count(protocol, access.len());
        Ok(true)
    }
}

/// The bytes of the region at addresses of this process, if a GPU can make the access.
#[cold]
fn import(tx: &mut Sender<'_>, id: RequestId, access: &RemoteAccess<'_>) -> Option<Import> {
    let is_copy = tx.endpoint().is(Flags::NEARBY) && !matches!(access.action, Action::Atomic(_));
    let (key, data) = (&access.key.0, &tx.core.requests[id].data);
    let ipc = key.packed.ipc.as_ref().filter(|_| is_copy && data.is_staged() && key.ipc_view().is_some())?;
    data.import(tx.core.context().cuda(), &ipc.export, access.address())
}

/// Counts an access to `len` bytes and runs it, if it is allowed and has nothing to wait for.
///
/// `access` also says whether it may have read the zeros that an unmap leaves.
#[inline(always)]
pub(crate) fn at_once<T>(
    core: &mut Core,
    to: EndpointId,
    (key, offset, len): (&RemoteKey, u64, usize),
    right: Access,
    access: impl FnOnce(Window<'_>) -> Option<(T, bool)>,
) -> Option<T> {
    let window = Window::remote(key, offset, len, right).ok().filter(|_| len > 0)?;
    // An endpoint that has a permit is open, and its peer is on this host.
    let endpoint = core.endpoints.get_mut(to)?;
    if endpoint.peer.context != key.0.packed.context || !endpoint.accesses.order_nothing() {
        return None;
    }
    let result = endpoint.permit.as_mut()?.access(
        #[inline(always)]
        || access(window),
    );
    let (result, _) = result?.filter(|&(_, may_be_late)| !may_be_late || key.0.was_in_time())?;
    endpoint.counters.count(Protocol::DirectAccess, len);
    Some(result)
}

/// An access that waits behind a barrier.
struct Queued {
    key: RemoteKey,
    offset: u64,
    action: Action,
    import: Option<Import>,
}

impl State for Queued {
    fn step(&mut self, tx: &mut Sender<'_>, id: RequestId) -> Step {
        tx.endpoint().accesses.barriers -= 1;
        let result = run(tx, id, (&self.key, self.offset, self.action), None, self.import.as_ref());
        order_direct_accesses();
        Step::Over(result)
    }
}

/// Runs `access` on the peer's memory, unless the peer has closed its end.
pub(in crate::proto) fn permitted<T>(tx: &mut Sender<'_>, access: impl FnOnce() -> T) -> Result<T, Status> {
    if tx.core.endpoints.open(tx.to)?.permit.is_none() {
        tx.endpoint().permit = tx.ep().permit();
    }
    tx.endpoint().permit.as_mut().and_then(|permit| permit.access(access)).ok_or(Status::ConnectionReset)
}

/// Does an access whose data is `list`, or else is contiguous, unless the peer has closed its end.
fn run(
    tx: &mut Sender<'_>,
    id: RequestId,
    (key, offset, action): (&RemoteKey, u64, Action),
    list: Option<&GatherList>,
    import: Option<&Import>,
) -> Result<(), Status> {
    let mut data = *tx.request(id).data;
    if let Some((import, view)) = import.and_then(|import| Some((import, key.0.ipc_view()?))) {
        let copy = || view.visit(&key.0.packed, || data.copy_by_ipc(import, matches!(action, Action::Put)));
        return permitted(tx, copy)?;
    }
    let window = Window::remote(key, offset, action.len(data.len()), action.right())?;
    let access = || match (action, list) {
        (_, Some(list)) => {
            list.put(window);
            Ok(false)
        }
        (Action::Put, _) => window.put(&data).map(|()| false).ok_or(Status::InvalidParam),
        (Action::Get, _) => window.get(&data).map(|()| true).ok_or(Status::InvalidParam),
        (Action::Atomic(atomic), _) => {
            let (fetches, old) = (data.len() > 0, window.atomic(atomic)?);
            data.write(&old.to_le_bytes()[..atomic.width()]).map(|()| fetches && old == 0)
        }
    };
    let may_be_late = permitted(tx, access)??;
    if !may_be_late || key.0.was_in_time() { Ok(()) } else { Err(Status::InvalidAddress) }
}
