/* The older calls of the UCP API.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCP_COMPAT_H_
#define UCP_COMPAT_H_

#include <ucp/api/ucp_def.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Whether an operation has ended. */
int ucp_request_is_completed(void *request);

/* As `ucp_tag_recv_request_test`, for any request. `info` is written only for a tag receive. */
ucs_status_t ucp_request_test(void *request, ucp_tag_recv_info_t *info);

/* As `ucp_request_free`, but a pending request still calls back. */
void ucp_request_release(void *request);

/* Returns null, as it does in UCX. `UCP_OP_ATTR_FIELD_REQUEST` takes the caller's own memory. */
void *ucp_request_alloc(ucp_worker_h worker);

/* Gives a worker's address, as `ucp_worker_query` does. */
ucs_status_t ucp_worker_get_address(
        ucp_worker_h worker,
        ucp_address_t **address_p,
        size_t *address_length_p);

/* As `ucp_memh_pack`. */
ucs_status_t ucp_rkey_pack(
        ucp_context_h context,
        ucp_mem_h memh,
        void **rkey_buffer_p,
        size_t *size_p);

/* Frees a packed key. */
void ucp_rkey_buffer_release(void *rkey_buffer);

/* Changes an endpoint's error handler, user data or name, at once. Its peer cannot be changed. */
ucs_status_ptr_t ucp_ep_modify_nb(ucp_ep_h ep, const ucp_ep_params_t *params);

/* As `ucp_ep_close_nbx`, with a `ucp_ep_close_mode`. */
ucs_status_ptr_t ucp_ep_close_nb(ucp_ep_h ep, unsigned mode);

/* Closes an endpoint after a flush. */
ucs_status_ptr_t ucp_disconnect_nb(ucp_ep_h ep);

/* The same, and waits for it. */
void ucp_ep_destroy(ucp_ep_h ep);

/* As `ucp_tag_send_nbx`. */
ucs_status_ptr_t ucp_tag_send_nb(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_tag_t tag,
        ucp_send_callback_t cb);

/* The same, with the caller's memory for the request, which is to be polled after `UCS_INPROGRESS`. */
ucs_status_t ucp_tag_send_nbr(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_tag_t tag,
        void *req);

/* As `ucp_tag_send_sync_nbx`. */
ucs_status_ptr_t ucp_tag_send_sync_nb(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_tag_t tag,
        ucp_send_callback_t cb);

/* As `ucp_tag_recv_nbx`, but it always returns a request and calls back, perhaps before it returns. */
ucs_status_ptr_t ucp_tag_recv_nb(
        ucp_worker_h worker,
        void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_tag_t tag,
        ucp_tag_t tag_mask,
        ucp_tag_recv_callback_t cb);

/* The same, with the caller's memory for the request, which is to be polled after `UCS_OK`. */
ucs_status_t ucp_tag_recv_nbr(
        ucp_worker_h worker,
        void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_tag_t tag,
        ucp_tag_t tag_mask,
        void *req);

/* As `ucp_tag_msg_recv_nbx`, but it always returns a request and calls back, perhaps before it returns. */
ucs_status_ptr_t ucp_tag_msg_recv_nb(
        ucp_worker_h worker,
        void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_tag_message_h message,
        ucp_tag_recv_callback_t cb);

/* Sets or removes a handler that takes whole eager messages, and sees no header. */
ucs_status_t ucp_worker_set_am_handler(
        ucp_worker_h worker,
        uint16_t id,
        ucp_am_callback_t cb,
        void *arg,
        uint32_t flags);

/* Sends an eager active message with no header. */
ucs_status_ptr_t ucp_am_send_nb(
        ucp_ep_h ep,
        uint16_t id,
        const void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_send_callback_t cb,
        unsigned flags);

/* As `ucp_stream_send_nbx`. */
ucs_status_ptr_t ucp_stream_send_nb(
        ucp_ep_h ep,
        const void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_send_callback_t cb,
        unsigned flags);

/* As `ucp_stream_recv_nbx`. */
ucs_status_ptr_t ucp_stream_recv_nb(
        ucp_ep_h ep,
        void *buffer,
        size_t count,
        ucp_datatype_t datatype,
        ucp_stream_recv_callback_t cb,
        size_t *length,
        unsigned flags);

/* As `ucp_put_nbx`. */
ucs_status_ptr_t ucp_put_nb(
        ucp_ep_h ep,
        const void *buffer,
        size_t length,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        ucp_send_callback_t cb);

/* The same, with no request: after `UCS_INPROGRESS` it is complete by the next flush. */
ucs_status_t ucp_put_nbi(
        ucp_ep_h ep,
        const void *buffer,
        size_t length,
        uint64_t remote_addr,
        ucp_rkey_h rkey);

/* The same, and waits until it is complete. */
ucs_status_t ucp_put(
        ucp_ep_h ep,
        const void *buffer,
        size_t length,
        uint64_t remote_addr,
        ucp_rkey_h rkey);

/* As `ucp_get_nbx`. */
ucs_status_ptr_t ucp_get_nb(
        ucp_ep_h ep,
        void *buffer,
        size_t length,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        ucp_send_callback_t cb);

/* The same, with no request: after `UCS_INPROGRESS` it is complete by the next flush. */
ucs_status_t ucp_get_nbi(
        ucp_ep_h ep,
        void *buffer,
        size_t length,
        uint64_t remote_addr,
        ucp_rkey_h rkey);

/* The same, and waits until it is complete. */
ucs_status_t ucp_get(ucp_ep_h ep, void *buffer, size_t length, uint64_t remote_addr, ucp_rkey_h rkey);

/* As `ucp_ep_flush_nbx`. */
ucs_status_ptr_t ucp_ep_flush_nb(ucp_ep_h ep, unsigned flags, ucp_send_callback_t cb);

/* The same, and waits until it is complete. */
ucs_status_t ucp_ep_flush(ucp_ep_h ep);

/* As `ucp_worker_flush_nbx`. */
ucs_status_ptr_t ucp_worker_flush_nb(ucp_worker_h worker, unsigned flags, ucp_send_callback_t cb);

/* The same, and waits until it is complete. */
ucs_status_t ucp_worker_flush(ucp_worker_h worker);

/* Starts an atomic operation on a word of `op_size` bytes, which is complete by the next flush. */
ucs_status_t ucp_atomic_post(
        ucp_ep_h ep,
        ucp_atomic_post_op_t opcode,
        uint64_t value,
        size_t op_size,
        uint64_t remote_addr,
        ucp_rkey_h rkey);

/* As `ucp_atomic_op_nbx`, with `result` for the reply buffer. */
ucs_status_ptr_t ucp_atomic_fetch_nb(
        ucp_ep_h ep,
        ucp_atomic_fetch_op_t opcode,
        uint64_t value,
        void *result,
        size_t op_size,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        ucp_send_callback_t cb);

/* Adds to a 32-bit word, by the next flush. */
ucs_status_t ucp_atomic_add32(ucp_ep_h ep, uint32_t add, uint64_t remote_addr, ucp_rkey_h rkey);

/* Adds to a 32-bit word, and waits for its old value. */
ucs_status_t ucp_atomic_fadd32(
        ucp_ep_h ep,
        uint32_t add,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        uint32_t *result);

/* Replaces a 32-bit word, and waits for its old value. */
ucs_status_t ucp_atomic_swap32(
        ucp_ep_h ep,
        uint32_t swap,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        uint32_t *result);

/* Replaces a 32-bit word if it equals `compare`, and waits for its old value. */
ucs_status_t ucp_atomic_cswap32(
        ucp_ep_h ep,
        uint32_t compare,
        uint32_t swap,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        uint32_t *result);

/* Adds to a 64-bit word, by the next flush. */
ucs_status_t ucp_atomic_add64(ucp_ep_h ep, uint64_t add, uint64_t remote_addr, ucp_rkey_h rkey);

/* Adds to a 64-bit word, and waits for its old value. */
ucs_status_t ucp_atomic_fadd64(
        ucp_ep_h ep,
        uint64_t add,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        uint64_t *result);

/* Replaces a 64-bit word, and waits for its old value. */
ucs_status_t ucp_atomic_swap64(
        ucp_ep_h ep,
        uint64_t swap,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        uint64_t *result);

/* Replaces a 64-bit word if it equals `compare`, and waits for its old value. */
ucs_status_t ucp_atomic_cswap64(
        ucp_ep_h ep,
        uint64_t compare,
        uint64_t swap,
        uint64_t remote_addr,
        ucp_rkey_h rkey,
        uint64_t *result);

#ifdef __cplusplus
}
#endif

#endif
