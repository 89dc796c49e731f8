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
