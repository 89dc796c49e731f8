/* Statuses, and pointers that may be statuses.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_TYPES_STATUS_H_
#define UCS_TYPES_STATUS_H_

#include <stdint.h>
#include <ucs/sys/compiler_def.h>

#ifdef __cplusplus
extern "C" {
#endif

/* How a call ended. Every failure is negative. */
typedef enum ucs_status {
    UCS_OK = 0,
    UCS_INPROGRESS = 1,
    UCS_ERR_NO_MESSAGE = -1,
    UCS_ERR_NO_RESOURCE = -2,
    UCS_ERR_IO_ERROR = -3,
    UCS_ERR_NO_MEMORY = -4,
    UCS_ERR_INVALID_PARAM = -5,
    UCS_ERR_UNREACHABLE = -6,
    UCS_ERR_INVALID_ADDR = -7,
    UCS_ERR_NOT_IMPLEMENTED = -8,
    UCS_ERR_MESSAGE_TRUNCATED = -9,
    UCS_ERR_NO_PROGRESS = -10,
    UCS_ERR_BUFFER_TOO_SMALL = -11,
    UCS_ERR_NO_ELEM = -12,
    UCS_ERR_SOME_CONNECTS_FAILED = -13,
    UCS_ERR_NO_DEVICE = -14,
    UCS_ERR_BUSY = -15,
    UCS_ERR_CANCELED = -16,
    UCS_ERR_SHMEM_SEGMENT = -17,
    UCS_ERR_ALREADY_EXISTS = -18,
    UCS_ERR_OUT_OF_RANGE = -19,
    UCS_ERR_TIMED_OUT = -20,
    UCS_ERR_EXCEEDS_LIMIT = -21,
    UCS_ERR_UNSUPPORTED = -22,
    UCS_ERR_REJECTED = -23,
    UCS_ERR_NOT_CONNECTED = -24,
    UCS_ERR_CONNECTION_RESET = -25,
    UCS_ERR_FIRST_LINK_FAILURE = -40,
    UCS_ERR_LAST_LINK_FAILURE = -59,
    UCS_ERR_FIRST_ENDPOINT_FAILURE = -60,
    UCS_ERR_ENDPOINT_TIMEOUT = -80,
    UCS_ERR_LAST_ENDPOINT_FAILURE = -89,
    UCS_ERR_LAST = -100
} __attribute__((packed)) ucs_status_t;

/* Null for success, a failure's status as an address, or else a request. */
typedef void *ucs_status_ptr_t;

/* A few words for `status`, which stay valid for ever. */
const char *ucs_status_string(ucs_status_t status);

/* Which kind of status this is. */
#define UCS_STATUS_IS_ERR(status) ((status) < UCS_OK)
#define UCS_IS_LINK_ERROR(status) \
    (UCS_ERR_LAST_LINK_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_LINK_FAILURE)
#define UCS_IS_ENDPOINT_ERROR(status) \
    (UCS_ERR_LAST_ENDPOINT_FAILURE <= (status) && (status) <= UCS_ERR_FIRST_ENDPOINT_FAILURE)

/* Whether a `ucs_status_ptr_t` is a failure, and whether it is a request. Null is neither. */
#define UCS_PTR_IS_ERR(result) ((uintptr_t)(result) >= (uintptr_t)UCS_ERR_LAST)
#define UCS_PTR_IS_PTR(result) ((uintptr_t)(result) - 1 < (uintptr_t)UCS_ERR_LAST - 1)

/* From a `ucs_status_ptr_t` to a status and back. A request stands for `UCS_INPROGRESS`. */
#define UCS_PTR_RAW_STATUS(result) ((ucs_status_t)(intptr_t)(result))
#define UCS_PTR_STATUS(result) (UCS_PTR_IS_PTR(result) ? UCS_INPROGRESS : UCS_PTR_RAW_STATUS(result))
#define UCS_STATUS_PTR(status) ((ucs_status_ptr_t)(intptr_t)(status))

#ifdef __cplusplus
}
#endif

#endif
