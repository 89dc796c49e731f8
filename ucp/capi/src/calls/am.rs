//! Active messages.

use ucp::raw::{AmFlags, Source};
use ucs::Status;
use ucs::mem::TINY;

use crate::abi::*;
use crate::boundary::{explain, field, guard, invalid, refuse};
use crate::datatype::array;
use crate::endpoint::Endpoint;
use crate::handlers::Handler;
use crate::loans::Lent;
use crate::operation::{Operation, Started};
use crate::request::{Kind, Outcome};
use crate::worker::{Worker, post_buffer};

/// Sets or removes the handler of an id up to 65,535. Messages with no handler are dropped with a warning.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_worker_set_am_recv_handler(
    worker: ucp_worker_h,
    param: *const ucp_am_handler_param_t,
) -> ucs_status_t {
    explain("ucp_worker_set_am_recv_handler", || {
        let id = field!(param.id if UCP_AM_HANDLER_PARAM_FIELD_ID).and_then(|id| u16::try_from(id).ok());
        let id = id.ok_or_else(|| invalid("an id up to 65535 is needed"))?;
        let handler =
            field!(param.cb if UCP_AM_HANDLER_PARAM_FIELD_CB).ok_or_else(|| invalid("no cb is given"))?;
        let arg = field!(param.arg if UCP_AM_HANDLER_PARAM_FIELD_ARG).unwrap_or(std::ptr::null_mut());
        Ok(Worker::of(worker).enter_quietly().handlers().set(id, handler.map(Handler::Newer), arg)?)
    })
}

fn send_flags(flags: u32) -> AmFlags {
    const _: () = assert!(
        UCP_AM_SEND_FLAG_REPLY == AmFlags::REPLY.bits() as u32
            && UCP_AM_SEND_FLAG_EAGER == AmFlags::EAGER.bits() as u32
            && UCP_AM_SEND_FLAG_RNDV == AmFlags::RENDEZVOUS.bits() as u32
    );
    let (flags, both) = (AmFlags::from_bits_truncate(flags as u8), AmFlags::EAGER | AmFlags::RENDEZVOUS);
    if flags.contains(both) { flags - both } else { flags }
}

/// Logs why the engine refused a send, unless it is that the endpoint has failed.
#[cold]
fn refused(status: Status) -> Status {
    match status {
        Status::InvalidParam => refuse("its header is over max_am_header"),
        _ => status,
    }
}

/// Sends an active message. The header is copied, and is no longer than the worker's `max_am_header`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_am_send_nbx(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(
        Worker::of_endpoint(ep),
        send_short,
        send(ep, id, header, header_length, buffer, count, param)
    )
}

#[inline(never)]
unsafe extern "C-unwind" fn send_short(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (to, operation) = (Endpoint::of(ep).id, Operation::new(Kind::Send, Worker::of_endpoint(ep), param));
    let flags = send_flags(operation.params.flags());
    operation
        .reading(buffer, count)
        .at_once(|engine, span| {
            let (header, source) = (array(header.cast(), header_length), Source::contiguous(span));
            span.len() <= TINY
                && header.len() <= TINY
                && u16::try_from(id).is_ok_and(|id| engine.am_send_at_once(to, id, header, source, flags))
        })
        .unwrap_or_else(|| send(ep, id, header, header_length, buffer, count, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn send(
    ep: ucp_ep_h,
    id: c_uint,
    header: *const c_void,
    header_length: usize,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (to, operation) = (Endpoint::of(ep).id, Operation::new(Kind::Send, Worker::of_endpoint(ep), param));
    let flags = send_flags(operation.params.flags());
    operation.reading(buffer, count).run(|worker, post| {
        let id = u16::try_from(id).map_err(|_| refuse("the id of an active message is over 65535"))?;
        let (mut engine, header) = (worker.engine(), array(header.cast(), header_length));
        if post.must_end {
            return Started::if_done(engine.try_am_send(to, id, header, post.source(), flags)?);
        }
        engine.am_send(to, id, header, post.source(), flags, post.cookie).map(Into::into).map_err(refused)
    })
}

/// Receives the data that a handler was given, inside it or after it has returned `UCS_INPROGRESS`.
/// That uses `data_desc` up, unless the call fails with `UCS_ERR_NO_MEMORY`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_am_recv_data_nbx(
    worker: ucp_worker_h,
    data_desc: *mut c_void,
    buffer: *mut c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::AmReceive, Worker::of(worker), param).writing(buffer, count).run(|worker, post| {
        let lent = worker
            .loans()
            .get(data_desc)
            .ok_or_else(|| refuse("its descriptor is not one that is on loan"))?;
        post.check_at_hand(|| matches!(lent, Lent::Bytes(_)))?;
        let started = match lent {
            Lent::Bytes(bytes) => {
                Ok(Started::Done(Outcome::local(post.sink().fill(bytes.as_slice()), bytes.len())))
            }
            Lent::Rendezvous(remote) => {
                worker.engine().receive_message(remote, post.sink(), post.cookie).map(Into::into)
            }
        };
        if !matches!(started, Err(Status::NoMemory)) {
            worker.loans().end(data_desc);
        }
        started
    })
}

/// Gives back data that a handler kept. Data that is still with its sender is dropped, and its send succeeds.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_am_data_release(worker: ucp_worker_h, data: *mut c_void) {
    guard(|| {
        let mut worker = Worker::of(worker).enter();
        match worker.loans().end(data) {
            Some(Lent::Rendezvous(remote)) => worker.engine().discard(remote, Ok(())),
            Some(Lent::Bytes(_)) => {}
            None => ucs::error!("the data at {data:p} is released, but is not on loan from this worker"),
        }
    })
}
