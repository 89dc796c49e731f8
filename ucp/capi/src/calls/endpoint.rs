//! Making, querying and closing an endpoint.

use std::mem::offset_of;
use std::ptr::{self, NonNull};

use ucp::EndpointInfo;
use ucp::raw::{self, CloseMode, EndpointId};
use ucs::{Result, Status};

use crate::abi::*;
use crate::boundary::{
    code, entity_name, explain, field, fill, guard, invalid, print, sealed, socket_address, socket_storage,
    text,
};
use crate::endpoint::Endpoint;
use crate::operation::{Operation, Params};
use crate::request::Kind;
use crate::reserve;
use crate::worker::{Entered, Worker};

unsafe fn connect(worker: &mut Entered<'_>, params: *const ucp_ep_params_t) -> Result<EndpointId> {
    let flags = field!(params.flags if UCP_EP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let address = field!(params.address if UCP_EP_PARAM_FIELD_REMOTE_ADDRESS);
    let server = field!(params.sockaddr if UCP_EP_PARAM_FIELD_SOCK_ADDR)
        .filter(|_| flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 || address.is_none());
    if let (None, Some(request)) = (server, field!(params.conn_request if UCP_EP_PARAM_FIELD_CONN_REQUEST)) {
        let request = NonNull::new(request).ok_or_else(|| invalid("conn_request is null"))?;
        return worker.accept(*Box::from_raw(request.as_ptr()));
    }
    reserve::check().and_then(|()| worker.endpoints().make_room())?;
    if let Some(server) = server {
        let from = field!(params.local_sockaddr if UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR)
            .map(|from| socket_address(from))
            .transpose()?;
        let client_id = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 {
            worker.worker.settings.client_id
        } else {
            0
        };
        worker.engine().connect_socket(socket_address(server)?, from, client_id)
    } else {
        let address = address.ok_or_else(|| invalid("there is no address, sockaddr or conn_request"))?;
        let options =
            raw::EndpointOptions::default().no_loopback(flags & UCP_EP_PARAMS_FLAGS_NO_LOOPBACK != 0);
        worker.engine().connect_with(sealed(address.cast(), raw::address_len)?, options)
    }
}

/// Takes what `params` says of an endpoint's name, user data and error handler, and returns its handle.
pub unsafe fn describe(worker: &Worker, id: EndpointId, params: *const ucp_ep_params_t) -> ucp_ep_h {
    let mut entered = worker.enter();
    let mode = field!(params.err_mode if UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE);
    if mode.is_some_and(|mode| mode != UCP_ERR_HANDLING_MODE_NONE)
        || field!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER).is_some_and(|it| it.cb.is_some())
    {
        entered.engine().watch_peer(id);
    }
    let record = entered.record(id);
    if let Some(handler) = field!(params.err_handler if UCP_EP_PARAM_FIELD_ERR_HANDLER) {
        (record.on_error, record.arg) = (handler.cb, handler.arg);
    }
    if let Some(user_data) = field!(params.user_data if UCP_EP_PARAM_FIELD_USER_DATA) {
        (record.arg, record.has_user_data) = (user_data, true);
    }
    if let Some(name) = field!(params.name if UCP_EP_PARAM_FIELD_NAME).and_then(|name| text(name)) {
        record.name = Some(name.into());
    }
    record.handle()
}

/// Makes an endpoint, which takes operations at once: it never waits for the peer. A connection request is used
/// up even if this fails.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_create(
    worker: ucp_worker_h,
    params: *const ucp_ep_params_t,
    ep_p: *mut ucp_ep_h,
) -> ucs_status_t {
    explain("ucp_ep_create", || {
        // No other thread may hear of a failure before the handler is in place.
        let mut entered = Worker::of(worker).enter();
        *ep_p = describe(Worker::of(worker), connect(&mut entered, params)?, params);
        Ok(())
    })
}

/// Closes an endpoint, also one that has failed, after a flush unless `UCP_EP_CLOSE_FLAG_FORCE` is given.
/// Unless it is forced, it reports one-sided operations that failed with no request to say so.
/// The handle is void from this call on.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_close_nbx(
    ep: ucp_ep_h,
    param: *const ucp_request_param_t,
) -> ucs_status_ptr_t {
    let (id, is_forced) = (Endpoint::of(ep).id, Params::new(param).flags() & UCP_EP_CLOSE_FLAG_FORCE != 0);
    let mode = if is_forced { CloseMode::Force } else { CloseMode::Flush };
    Operation::new(Kind::Close, Worker::of_endpoint(ep), param).run(|worker, post| {
        let posted = worker.engine().close(id, mode, post.cookie);
        worker.endpoints().remove(id);
        posted.map(Into::into)
    })
}

unsafe fn info(ep: Endpoint) -> Result<EndpointInfo, Status> {
    Worker::of(ep.worker).enter_quietly().engine().endpoint_info(ep.id).ok_or(Status::NotConnected)
}

/// Fills in as many lanes as there are and fit, each only as far as the client's entries go.
unsafe fn list_lanes(ep: Endpoint, list: *mut ucp_transports_t) -> Result<(), Status> {
    let lane = info(ep)?.route.filter(|_| (*list).num_entries > 0);
    (*list).num_entries = lane.is_some().into();
    let Some((transport, device)) = lane else { return Ok(()) };
    let (names, entry_size) = (&Worker::of(ep.worker).context.names, (*list).entry_size);
    let fits = |offset: usize| offset + size_of::<*const c_char>() <= entry_size;
    if fits(offset_of!(ucp_transport_entry_t, transport_name)) {
        (*(*list).entries).transport_name = names.intern(&transport.to_string());
    }
    if fits(offset_of!(ucp_transport_entry_t, device_name)) {
        (*(*list).entries).device_name = names.intern(&device);
    }
    Ok(())
}

/// Says what an endpoint is like. Asking for the socket addresses of one with none is `UCS_ERR_NOT_CONNECTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_query(ep: ucp_ep_h, attr: *mut ucp_ep_attr_t) -> ucs_status_t {
    let query = |ep: Endpoint| {
        let mut worker = Worker::of(ep.worker).enter_quietly();
        let record = worker.record(ep.id);
        let name = record.name.clone().unwrap_or_else(|| format!("endpoint {}", ep.id.index()));
        fill!(attr.name if UCP_EP_ATTR_FIELD_NAME => entity_name(&name));
        fill!(attr.user_data if UCP_EP_ATTR_FIELD_USER_DATA => if record.has_user_data { record.arg } else { ptr::null_mut() });
        let sockets = || info(ep)?.sockets.ok_or(Status::NotConnected);
        fill!(attr.local_sockaddr if UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR => socket_storage(sockets()?.0));
        fill!(attr.remote_sockaddr if UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR => socket_storage(sockets()?.1));
        if (*attr).field_mask & UCP_EP_ATTR_FIELD_TRANSPORTS != 0 {
            list_lanes(ep, &raw mut (*attr).transports)
        } else {
            Ok(())
        }
    };
    guard(|| code(query(Endpoint::of(ep))))
}

/// Describes an endpoint: its transport, and the protocol for each size of message.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_print_info(ep: ucp_ep_h, stream: *mut FILE) {
    guard(|| {
        let state = info(Endpoint::of(ep)).map_or_else(|status| status.to_string(), |info| info.to_string());
        print(stream, &format!("#\n# UCP {}\n#\n", state.replace('\n', "\n# ")));
    })
}

/// Estimates how long a message takes, from the transport's latency and bandwidth.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ucp_ep_evaluate_perf(
    ep: ucp_ep_h,
    param: *const ucp_ep_evaluate_perf_param_t,
    attr: *mut ucp_ep_evaluate_perf_attr_t,
) -> ucs_status_t {
    explain("ucp_ep_evaluate_perf", || {
        let size = field!(param.message_size if UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE)
            .ok_or_else(|| invalid("no message size is given"))?;
        let info = info(Endpoint::of(ep))?;
        info.route.ok_or(Status::NotConnected)?;
        fill!(attr.estimated_time if UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME => (info.latency + size as f64 / info.bandwidth) * 1e-9);
        Ok(())
    })
}
