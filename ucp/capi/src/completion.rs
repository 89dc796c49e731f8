//! The end of a request: its completion, and its return to the pool, in either order.

use std::ptr::NonNull;

use crate::abi::*;
use crate::conditions::Condition;
use crate::request::{Callback, Kind, Outcome, Owner, Request};
use crate::worker::Entered;

/// Ends a request, and calls back.
///
/// # Safety
/// `this` is a pending request of the worker's, which the engine is done with. The promise about callbacks.
#[inline(always)]
pub unsafe fn complete(worker: &mut Entered<'_>, this: NonNull<Request>, outcome: Outcome) {
    // SAFETY: the header is valid until `finish` stores its status. After that only one that is the pool's is used.
    unsafe {
        if Request::finish(this, outcome) == Owner::Pool {
            worker.requests().put(this);
        }
    }
}

/// Takes a request back from the client. A pending one goes on, and calls back only if `keep_callback`.
/// If nobody would hear of a one-sided operation's failure, the next flush reports it.
///
/// # Safety
/// The promise about handles: `this` is a request of the worker's that the client holds until this call.
#[inline(always)]
pub unsafe fn release(worker: &mut Entered<'_>, this: NonNull<Request>, keep_callback: bool) {
    // SAFETY: the header is valid while the client holds it, and a lent one is from this worker's pool.
    unsafe {
        let request = this.as_ref();
        let is_pending = request.status() == UCS_INPROGRESS;
        if is_pending && !keep_callback {
            request.callback.set(Callback::NONE);
        }
        if is_pending
            && matches!(request.kind, Kind::OneSided | Kind::Flush)
            && request.callback.get().function.send.is_none()
        {
            match worker.worker.is(Condition::Packing) {
                true => {
                    worker.abandoned().push(request.op);
                    worker.worker.conditions.set(Condition::HasAbandoned, true);
                }
                false => worker.engine().abandon(request.op),
            }
        }
        if request.owner.get() == Owner::Lent {
            request.owner.set(Owner::Pool);
            match (is_pending, worker.worker.is(Condition::Packing)) {
                (true, _) => {}
                // The post that is packing may have been promised the pool's next request.
                (false, true) => worker.requests().put_second(this),
                (false, false) => worker.requests().put(this),
            }
        }
    }
}
