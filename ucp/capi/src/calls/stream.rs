//! Byte streams.

use std::ptr;

use ucp::raw::{Posted, Source};
use ucs::Status;

use crate::abi::*;
use crate::boundary::{Answer, guard};
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Started};
use crate::request::Kind;
use crate::worker::{Worker, post_buffer};

/// Appends to the endpoint's stream.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(Worker::of_endpoint(ep), send_short, send(ep, buffer, count, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn send_short(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::Send, Worker::of_endpoint(ep), param)
        .reading(buffer, count)
        .at_once(|engine, span| engine.stream_send_at_once(Endpoint::of(ep).id, Source::contiguous(span)))
        .unwrap_or_else(|| send(ep, buffer, count, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::Send, Worker::of_endpoint(ep), param).reading(buffer, count).run(|worker, post| {
        if post.must_end {
            return Started::if_done(worker.engine().try_stream_send(Endpoint::of(ep).id, post.source())?);
        }
        worker.engine().stream_send(Endpoint::of(ep).id, post.source(), post.cookie).map(Into::into)
    })
}

/// Receives at least one whole element from the endpoint's stream, or with `UCP_STREAM_RECV_FLAG_WAITALL` all
/// `count`. If it returns null, `length` holds the number of bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_recv_nbx(
    ep: ucp_ep_h,
    buffer: *mut c_void,
    count: usize,
    length: *mut usize,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let receive = Operation::new(Kind::StreamReceive, Worker::of_endpoint(ep), param);
    let unit = match receive.params.datatype() {
        _ if receive.params.flags() & UCP_STREAM_RECV_FLAG_WAITALL != 0 => usize::MAX,
        datatype if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG => {
            (datatype >> UCP_DATATYPE_SHIFT) as usize
        }
        _ => 1,
    };
    receive.writing(buffer, count).run(|worker, post| {
        post.check_at_hand(|| {
            worker.engine().stream_has(Endpoint::of(ep).id, unit.max(1).min(post.buffer.len()))
        })?;
        let posted = worker.engine().stream_receive(Endpoint::of(ep).id, post.sink(), unit, post.cookie)?;
        if let (Posted::Done(done), false) = (posted, length.is_null()) {
            length.write(done.len);
        }
        Ok(posted.into())
    })
}

/// Lends out the bytes that have arrived on the endpoint's stream, or returns null if there are none.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_recv_data_nb(
    ep: ucp_ep_h,
    length: *mut usize,
) -> ucs_status_ptr_t {
    guard(|| {
        let mut worker = Worker::of_endpoint(ep).enter();
        let room = if worker.loans().have_room() { Ok(()) } else { Err(Status::NoMemory) };
        match room.and_then(|()| worker.engine().stream_take(Endpoint::of(ep).id)) {
            Ok(bytes) if bytes.is_empty() => ptr::null_mut(),
            Ok(bytes) => {
                length.write(bytes.len());
                worker.loans().lend(bytes)
            }
            Err(status) => Answer::failure(status),
        }
    })
}

/// Gives those bytes back.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_data_release(ep: ucp_ep_h, data: *mut c_void) {
    super::am::ucp_am_data_release(Endpoint::of(ep).worker, data);
}

/// Lists up to `max_eps` endpoints whose streams have bytes to receive, and returns how many. One is listed again
/// only once more bytes have arrived, or a receive has taken some and left some.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_stream_worker_poll(
    worker: ucp_worker_h,
    poll_eps: *mut ucp_stream_poll_ep_t,
    max_eps: usize,
    _flags: c_uint,
) -> isize {
    guard(|| {
        let mut entered = Worker::of(worker).enter_quietly();
        for index in 0..max_eps {
            let Some(id) = entered.engine().next_readable_stream() else { return index as isize };
            let record = entered.record(id);
            let entry = ucp_stream_poll_ep_t {
                ep: record.handle(),
                user_data: record.arg,
                flags: 0,
                reserved: [0; 16],
            };
            poll_eps.add(index).write(entry);
        }
        max_eps as isize
    })
}
