/* The UCP API.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCP_H_
#define UCP_H_

#include <stdio.h>
#include <sys/types.h>
#include <ucp/api/ucp_compat.h>
#include <ucp/api/ucp_def.h>
#include <ucp/api/ucp_version.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Sets or removes the handler of an id up to 65,535. Messages with no handler are dropped with a warning. */
ucs_status_t ucp_worker_set_am_recv_handler(ucp_worker_h worker, const ucp_am_handler_param_t *param);

/* Sends an active message. The header is copied, and is no longer than the worker's `max_am_header`. */
ucs_status_ptr_t ucp_am_send_nbx(
        ucp_ep_h ep,
        unsigned id,
        const void *header,
        size_t header_length,
        const void *buffer,
        size_t count,
        const ucp_request_param_t *param);

/* Receives the data that a handler was given, inside it or after it has returned `UCS_INPROGRESS`.
 * That uses `data_desc` up, unless the call fails with `UCS_ERR_NO_MEMORY`. */
ucs_status_ptr_t ucp_am_recv_data_nbx(
        ucp_worker_h worker,
        void *data_desc,
        void *buffer,
        size_t count,
        const ucp_request_param_t *param);

/* Gives back data that a handler kept. Data that is still with its sender is dropped, and its send succeeds. */
void ucp_am_data_release(ucp_worker_h worker, void *data);

/* Reads settings from `ucx.conf` files, then from `filename` if it exists, then from `UCX_*` variables.
 * With the prefix `P`, `P_UCX_NAME` wins over `UCX_NAME`. Either string may be null. */
ucs_status_t ucp_config_read(const char *env_prefix, const char *filename, ucp_config_t **config_p);

/* Sets the option `UCX_name`. A name that neither rucx nor UCX has is an error, and so is a value that both refuse. */
ucs_status_t ucp_config_modify(ucp_config_t *config, const char *name, const char *value);

/* Writes the settings to `stream`. */
void ucp_config_print(
        const ucp_config_t *config,
        FILE *stream,
        const char *title,
        ucs_config_print_flags_t print_flags);

/* Frees settings. A context keeps its own copy. */
void ucp_config_release(ucp_config_t *config);

/* Gives the version of UCX whose API this is. */
void ucp_get_version(unsigned *major_version, unsigned *minor_version, unsigned *release_number);

/* The same, as text. */
const char *ucp_get_version_string(void);

/* Says what the library can do. */
ucs_status_t ucp_lib_query(ucp_lib_attr_t *attr);

/* Makes a context, with the process's settings if `config` is null. Call it through `ucp_init`. */
ucs_status_t ucp_init_version(
        unsigned api_major_version,
        unsigned api_minor_version,
        const ucp_params_t *params,
        const ucp_config_t *config,
        ucp_context_h *context_p);

/* Ends a context. Its devices close once its workers and mappings are gone too. */
void ucp_cleanup(ucp_context_h context);

/* Says what a context is like. */
ucs_status_t ucp_context_query(ucp_context_h context, ucp_context_attr_t *attr);

/* Lists a context's memory domains, and its transports with their devices. */
void ucp_context_print_info(ucp_context_h context, FILE *stream);

/* Makes a datatype whose bytes go through `ops`, which is copied. */
ucs_status_t ucp_dt_create_generic(
        const ucp_generic_dt_ops_t *ops,
        void *context,
        ucp_datatype_t *datatype_p);

/* Frees a datatype. Operations that use it go on. */
void ucp_dt_destroy(ucp_datatype_t datatype);

/* Gives the packed size of a buffer. */
ucs_status_t ucp_dt_query(ucp_datatype_t datatype, ucp_datatype_attr_t *attr);

/* Makes an endpoint, which takes operations at once: it never waits for the peer. A connection request is used
 * up even if this fails. */
ucs_status_t ucp_ep_create(ucp_worker_h worker, const ucp_ep_params_t *params, ucp_ep_h *ep_p);

/* Closes an endpoint, also one that has failed, after a flush unless `UCP_EP_CLOSE_FLAG_FORCE` is given.
 * Unless it is forced, it reports one-sided operations that failed with no request to say so.
 * The handle is void from this call on. */
ucs_status_ptr_t ucp_ep_close_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* Says what an endpoint is like. Asking for the socket addresses of one with none is `UCS_ERR_NOT_CONNECTED`. */
ucs_status_t ucp_ep_query(ucp_ep_h ep, ucp_ep_attr_t *attr);

/* Describes an endpoint: its transport, and the protocol for each size of message. */
void ucp_ep_print_info(ucp_ep_h ep, FILE *stream);

/* Estimates how long a message takes, from the transport's latency and bandwidth. */
ucs_status_t ucp_ep_evaluate_perf(
        ucp_ep_h ep,
        const ucp_ep_evaluate_perf_param_t *param,
        ucp_ep_evaluate_perf_attr_t *attr);

/* Listens at a socket address. Port 0 takes any free port, and one in use is `UCS_ERR_BUSY`. */
ucs_status_t ucp_listener_create(
        ucp_worker_h worker,
        const ucp_listener_params_t *params,
        ucp_listener_h *listener_p);

/* Stops listening. Endpoints go on, and requests that the handler was given must still be answered. */
void ucp_listener_destroy(ucp_listener_h listener);

/* Says where a listener listens. */
ucs_status_t ucp_listener_query(ucp_listener_h listener, ucp_listener_attr_t *attr);

/* Says which client a connection request is from. The id is 0 unless the client chose to send one. */
ucs_status_t ucp_conn_request_query(ucp_conn_request_h conn_request, ucp_conn_request_attr_t *attr);

/* Turns a client away, whose endpoint then fails with `UCS_ERR_REJECTED`. */
ucs_status_t ucp_listener_reject(ucp_listener_h listener, ucp_conn_request_h conn_request);

/* Maps the caller's memory, or allocates some, so that it is registered once and peers can be given its key. */
ucs_status_t ucp_mem_map(
        ucp_context_h context,
        const ucp_mem_map_params_t *params,
        ucp_mem_h *memh_p);

/* Ends a mapping. No peer touches the memory after this returns; the caller's own transfers go on. */
ucs_status_t ucp_mem_unmap(ucp_context_h context, ucp_mem_h memh);

/* Says where a mapping is. */
ucs_status_t ucp_mem_query(ucp_mem_h memh, ucp_mem_attr_t *attr);

/* Passes on to the kernel how part of a mapping will be used. */
ucs_status_t ucp_mem_advise(ucp_context_h context, ucp_mem_h memh, ucp_mem_advise_params_t *params);

/* Allocates memory of the size `mem_spec`, such as `64k` or `64k,cuda`, describes it and frees it. */
void ucp_mem_print_info(const char *mem_spec, ucp_context_h context, FILE *stream);

/* Packs a mapping's key for peers. Whoever has the bytes has the mapping's remote rights. */
ucs_status_t ucp_memh_pack(
        ucp_mem_h memh,
        const ucp_memh_pack_params_t *params,
        void **buffer_p,
        size_t *buffer_size_p);

/* Frees a packed key. */
void ucp_memh_buffer_release(void *buffer, const ucp_memh_buffer_release_params_t *params);

/* Reads a key that the peer of `ep` packed. A damaged one is `UCS_ERR_INVALID_ADDR`. */
ucs_status_t ucp_ep_rkey_unpack(ucp_ep_h ep, const void *rkey_buffer, ucp_rkey_h *rkey_p);

/* Gives a pointer to a peer's memory, if the library allocated that on this host, and else `UCS_ERR_UNREACHABLE`. */
ucs_status_t ucp_rkey_ptr(ucp_rkey_h rkey, uint64_t raddr, void **addr_p);

/* Orders two keys. They are equal only if they name the same mapping. */
ucs_status_t ucp_rkey_compare(
        ucp_worker_h worker,
        ucp_rkey_h rkey1,
        ucp_rkey_h rkey2,
        const ucp_rkey_compare_params_t *params,
        int *result);

/* Frees a key. Operations that use it go on. */
void ucp_rkey_destroy(ucp_rkey_h rkey);

/* Gives `UCS_INPROGRESS`, or how the operation ended. Any thread may call it, and it takes no lock. */
ucs_status_t ucp_request_check_status(void *request);

/* The same, and once a tag receive has ended, what it matched. */
ucs_status_t ucp_tag_recv_request_test(void *request, ucp_tag_recv_info_t *info);

/* The same, and once a stream receive has ended, how many bytes it got. */
ucs_status_t ucp_stream_recv_request_test(void *request, size_t *length_p);

/* Says what a request is, and how it stands. */
ucs_status_t ucp_request_query(void *request, ucp_request_attr_t *attr);

/* Ends a receive that has no message yet with `UCS_ERR_CANCELED`, and calls back before returning. Anything else,
 * a send included, goes on. The request must still be freed. */
void ucp_request_cancel(ucp_worker_h worker, void *request);

/* Gives a request back. If it is pending, its operation goes on but its callback is dropped. */
void ucp_request_free(void *request);

/* Writes to a peer's memory. It is complete once the buffer may be reused, and has landed after a flush. */
ucs_status_ptr_t ucp_put_nbx(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        const ucp_request_param_t *param);

/* Reads a peer's memory. */
ucs_status_ptr_t ucp_get_nbx(
        ucp_ep_h ep,
        void *buffer,
        size_t count,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        const ucp_request_param_t *param);

/* Runs an atomic operation on one aligned word of a peer's, whose width of 4 or 8 is the datatype's. `buffer` holds
 * the operand, and the old value goes to `reply_buffer` if there is one. `UCP_ATOMIC_OP_CSWAP` compares with
 * `buffer`, and takes the new value from `reply_buffer`. */
ucs_status_ptr_t ucp_atomic_op_nbx(
        ucp_ep_h ep,
        ucp_atomic_op_t opcode,
        const void *buffer,
        size_t count,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        const ucp_request_param_t *param);

/* Makes each endpoint's later operations, messages included, take effect after its earlier ones. */
ucs_status_t ucp_worker_fence(ucp_worker_h worker);

/* Completes once the endpoint's earlier one-sided operations are over at the peer. It fails if one of them did
 * with no request to say so. */
ucs_status_ptr_t ucp_ep_flush_nbx(ucp_ep_h ep, const ucp_request_param_t *param);

/* Flushes every endpoint. */
ucs_status_ptr_t ucp_worker_flush_nbx(ucp_worker_h worker, const ucp_request_param_t *param);

/* Appends to the endpoint's stream. */
ucs_status_ptr_t ucp_stream_send_nbx(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        const ucp_request_param_t *param);

/* Receives at least one whole element from the endpoint's stream, or with `UCP_STREAM_RECV_FLAG_WAITALL` all
 * `count`. If it returns null, `length` holds the number of bytes. */
ucs_status_ptr_t ucp_stream_recv_nbx(
        ucp_ep_h ep,
        void *buffer,
        size_t count,
        size_t *length,
        const ucp_request_param_t *param);

/* Lends out the bytes that have arrived on the endpoint's stream, or returns null if there are none. */
ucs_status_ptr_t ucp_stream_recv_data_nb(ucp_ep_h ep, size_t *length);

/* Gives those bytes back. */
void ucp_stream_data_release(ucp_ep_h ep, void *data);

/* Lists up to `max_eps` endpoints whose streams have bytes to receive, and returns how many. One is listed again
 * only once more bytes have arrived, or a receive has taken some and left some. */
ssize_t ucp_stream_worker_poll(
        ucp_worker_h worker,
        ucp_stream_poll_ep_t *poll_eps,
        size_t max_eps,
        unsigned flags);

/* Sends a message. Like every `_nbx` call it returns null if it is over, a failure, or a request to be freed. */
ucs_status_ptr_t ucp_tag_send_nbx(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        ucp_tag_t tag,
        const ucp_request_param_t *param);

/* Sends a message, and completes only once a receive has matched it. */
ucs_status_ptr_t ucp_tag_send_sync_nbx(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        ucp_tag_t tag,
        const ucp_request_param_t *param);

/* Receives the first message, from any peer, whose tag equals `tag` in the bits of `tag_mask`. One that is too
 * long fills the buffer and ends with `UCS_ERR_MESSAGE_TRUNCATED`. */
ucs_status_ptr_t ucp_tag_recv_nbx(
        ucp_worker_h worker,
        void *buffer,
        size_t count,
        ucp_tag_t tag,
        ucp_tag_t tag_mask,
        const ucp_request_param_t *param);

/* Finds the message that a receive would get now, or returns null. With `remove`, only `ucp_tag_msg_recv_nbx`
 * can receive it. It makes no progress. */
ucp_tag_message_h ucp_tag_probe_nb(
        ucp_worker_h worker,
        ucp_tag_t tag,
        ucp_tag_t tag_mask,
        int remove,
        ucp_tag_recv_info_t *info);

/* Receives a message that a probe has removed. */
ucs_status_ptr_t ucp_tag_msg_recv_nbx(
        ucp_worker_h worker,
        void *buffer,
        size_t count,
        ucp_tag_message_h message,
        const ucp_request_param_t *param);

/* Makes a worker, for one thread unless `params` says otherwise. */
ucs_status_t ucp_worker_create(
        ucp_context_h context,
        const ucp_worker_params_t *params,
        ucp_worker_h *worker_p);

/* Ends a worker, with its endpoints, listeners and requests. Nothing is called back. */
void ucp_worker_destroy(ucp_worker_h worker);

/* Says what a worker is like, and gives its address. Whoever has that can connect. */
ucs_status_t ucp_worker_query(ucp_worker_h worker, ucp_worker_attr_t *attr);

/* Describes a worker, and all that it is waiting for. */
void ucp_worker_print_info(ucp_worker_h worker, FILE *stream);

/* Frees an address. */
void ucp_worker_release_address(ucp_worker_h worker, ucp_address_t *address);

/* Says which worker an address is of. */
ucs_status_t ucp_worker_address_query(ucp_address_t *address, ucp_worker_address_attr_t *attr);

/* Moves data and runs the callbacks that are due. Returns 0 if nothing happened. */
unsigned ucp_worker_progress(ucp_worker_h worker);

/* Gives the descriptor to sleep on after `ucp_worker_arm`. Sleeping needs `UCP_FEATURE_WAKEUP`. A worker that
 * was given an `event_fd` answers `UCS_ERR_UNSUPPORTED`. */
ucs_status_t ucp_worker_get_efd(ucp_worker_h worker, int *fd);

/* Makes the descriptor readable at the next event or post. After `UCS_ERR_BUSY`, make progress and try again. */
ucs_status_t ucp_worker_arm(ucp_worker_h worker);

/* Sleeps until there may be progress to make. Other threads can use the worker meanwhile, and
 * whatever they post, cancel or complete wakes it. */
ucs_status_t ucp_worker_wait(ucp_worker_h worker);

/* Pauses for a moment in a loop that waits for memory to change. It may return before that has. */
void ucp_worker_wait_mem(ucp_worker_h worker, void *address);

/* Wakes a worker that sleeps or is about to. Any thread may call it, in any thread mode. */
ucs_status_t ucp_worker_signal(ucp_worker_h worker);

/* Makes a context for the version of the API that the caller was compiled with. */
static inline ucs_status_t ucp_init(const ucp_params_t *params, const ucp_config_t *config,
                                    ucp_context_h *context_p)
{
    return ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, params, config, context_p);
}

#ifdef __cplusplus
}
#endif

#endif
