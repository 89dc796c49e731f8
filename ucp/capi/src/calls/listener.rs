//! Taking connections at a socket address.

use crate::abi::*;
use crate::boundary::{Handle, create, field, fill, guard, invalid, socket_address, socket_storage};
use crate::listener::{Listener, OnRequest};
use crate::worker::Worker;

/// Listens at a socket address. Port 0 takes any free port, and one in use is `UCS_ERR_BUSY`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_listener_create(
    worker: ucp_worker_h,
    params: *const ucp_listener_params_t,
    listener_p: *mut ucp_listener_h,
) -> ucs_status_t {
    create("ucp_listener_create", || {
        let address = field!(params.sockaddr if UCP_LISTENER_PARAM_FIELD_SOCK_ADDR)
            .ok_or_else(|| invalid("no socket address is given"))?;
        let accept = field!(params.accept_handler if UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
        let (on_request, arg) =
            match (accept, field!(params.conn_handler if UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)) {
                (Some(ucp_listener_accept_handler_t { cb: Some(cb), arg }), None) => {
                    (OnRequest::Accept(cb), arg)
                }
                (None, Some(ucp_listener_conn_handler_t { cb: Some(cb), arg })) => (OnRequest::Ask(cb), arg),
                _ => return Err(invalid("exactly one of accept_handler and conn_handler is needed")),
            };
        let mut entered = Worker::of(worker).enter();
        let (id, address) = entered.engine().listen(socket_address(address)?)?;
        let listener = Handle::new(Listener { worker, id, address, on_request, arg });
        *listener_p = entered.listeners().entry(id).or_insert(listener).as_ptr().cast();
        Ok(())
    })
}

/// Stops listening. Endpoints go on, and requests that the handler was given must still be answered.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_listener_destroy(listener: ucp_listener_h) {
    guard(|| {
        let Listener { worker, id, .. } = *listener.cast::<Listener>();
        let mut worker = Worker::of(worker).enter();
        worker.engine().unlisten(id);
        worker.listeners().remove(&id);
    })
}

/// Says where a listener listens.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_listener_query(
    listener: ucp_listener_h,
    attr: *mut ucp_listener_attr_t,
) -> ucs_status_t {
    fill!(attr.sockaddr if UCP_LISTENER_ATTR_FIELD_SOCKADDR => socket_storage((*listener.cast::<Listener>()).address));
    UCS_OK
}

/// Says which client a connection request is from. The id is 0 unless the client chose to send one.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_conn_request_query(
    conn_request: ucp_conn_request_h,
    attr: *mut ucp_conn_request_attr_t,
) -> ucs_status_t {
    let request = &*conn_request;
    fill!(attr.client_address if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR => socket_storage(request.client_address));
    fill!(attr.client_id if UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID => request.client_id);
    UCS_OK
}

/// Turns a client away, whose endpoint then fails with `UCS_ERR_REJECTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_listener_reject(
    _listener: ucp_listener_h,
    conn_request: ucp_conn_request_h,
) -> ucs_status_t {
    guard(|| {
        drop(Box::from_raw(conn_request));
        UCS_OK
    })
}
