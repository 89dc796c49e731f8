//! Tagged messages.

use std::ptr;

use ucp::raw::{MessageId, Sink, Source};
use ucs::mem::TINY;

use crate::abi::*;
use crate::boundary::catching;
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Started};
use crate::request::Kind;
use crate::worker::{Worker, post_buffer};

/// Sends a message. Like every `_nbx` call it returns null if it is over, a failure, or a request to be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_send_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(Worker::of_endpoint(ep), send_short, send(ep, buffer, count, tag, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn send_short(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let to = Endpoint::of(ep).id;
    Operation::new(Kind::Send, Worker::of_endpoint(ep), param)
        .reading(buffer, count)
        .at_once(|engine, span| {
            span.len() <= TINY && engine.tag_send_at_once(to, tag, Source::contiguous(span))
        })
        .unwrap_or_else(|| if count > TINY { send_longer } else { send }(ep, buffer, count, tag, param))
}

/// The same for a message whose copy takes a call, and so a stack frame.
#[inline(never)]
unsafe extern "C-unwind" fn send_longer(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let to = Endpoint::of(ep).id;
    Operation::new(Kind::Send, Worker::of_endpoint(ep), param)
        .reading(buffer, count)
        .at_once(|engine, span| engine.tag_send_at_once(to, tag, Source::contiguous(span)))
        .unwrap_or_else(|| send(ep, buffer, count, tag, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn send(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let to = Endpoint::of(ep).id;
    let operation = Operation::new(Kind::Send, Worker::of_endpoint(ep), param);
    operation.reading(buffer, count).run(|worker, post| {
        let mut engine = worker.engine();
        if post.must_end {
            Started::if_done(engine.try_tag_send(to, tag, post.source())?)
        } else if operation.params.has(UCP_OP_ATTR_FLAG_FAST_CMPL) {
            engine.tag_send_buffered(to, tag, post.source(), post.cookie).map(Into::into)
        } else {
            engine.tag_send(to, tag, post.source(), post.cookie).map(Into::into)
        }
    })
}

/// Sends a message, and completes only once a receive has matched it.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_send_sync_nbx(
    ep: ucp_ep_h,
    buffer: *const c_void,
    count: usize,
    tag: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::Send, Worker::of_endpoint(ep), param).reading(buffer, count).run(|worker, post| {
        worker.engine().tag_send_sync(Endpoint::of(ep).id, tag, post.source(), post.cookie).map(Into::into)
    })
}

/// Receives the first message, from any peer, whose tag equals `tag` in the bits of `tag_mask`. One that is too
/// long fills the buffer and ends with `UCS_ERR_MESSAGE_TRUNCATED`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    post_buffer!(Worker::of(worker), receive_short, receive(worker, buffer, count, tag, tag_mask, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn receive_short(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::TagReceive, Worker::of(worker), param)
        .writing(buffer, count)
        .ahead(|engine, span, cookie| engine.tag_receive_ahead(tag, tag_mask, Sink::contiguous(span), cookie))
        .unwrap_or_else(|| receive_late(worker, buffer, count, tag, tag_mask, param))
}

/// The same for a receive whose message has come.
#[inline(never)]
unsafe extern "C-unwind" fn receive_late(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::TagReceive, Worker::of(worker), param)
        .writing(buffer, count)
        .at_once_with(|engine, span| engine.tag_receive_at_once(tag, tag_mask, Sink::contiguous(span)))
        .unwrap_or_else(|| receive(worker, buffer, count, tag, tag_mask, param))
}

#[inline(never)]
unsafe extern "C-unwind" fn receive(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    Operation::new(Kind::TagReceive, Worker::of(worker), param).writing(buffer, count).run(|worker, post| {
        let mut engine = worker.engine();
        post.check_at_hand(|| {
            engine.tag_probe(tag, tag_mask, false).is_some_and(|it| engine.is_at_hand(it.message))
        })?;
        Ok(engine.tag_receive(tag, tag_mask, post.sink(), post.cookie).into())
    })
}

/// Finds the message that a receive would get now, or returns null. With `remove`, only `ucp_tag_msg_recv_nbx`
/// can receive it. It makes no progress.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_probe_nb(
    worker: ucp_worker_h,
    tag: ucp_tag_t,
    tag_mask: ucp_tag_t,
    remove: c_int,
    info: *mut ucp_tag_recv_info_t,
) -> ucp_tag_message_h {
    catching(|| {
        let Some(found) = Worker::of(worker).enter_quietly().engine().tag_probe(tag, tag_mask, remove != 0)
        else {
            return ptr::null_mut();
        };
        if !info.is_null() {
            info.write(ucp_tag_recv_info_t { sender_tag: found.tag, length: found.len });
        }
        ptr::without_provenance_mut(found.message.to_bits() as usize)
    })
}

/// Receives a message that a probe has removed.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_tag_msg_recv_nbx(
    worker: ucp_worker_h,
    buffer: *mut c_void,
    count: usize,
    message: ucp_tag_message_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let message = MessageId::from_bits(message.addr() as u64);
    Operation::new(Kind::TagReceive, Worker::of(worker), param).writing(buffer, count).run(|worker, post| {
        post.check_at_hand(|| worker.engine().is_at_hand(message))?;
        worker.engine().receive_message(message, post.sink(), post.cookie).map(Into::into)
    })
}
