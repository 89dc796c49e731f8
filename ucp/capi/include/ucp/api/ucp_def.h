/* The types of the UCP API. In a struct with a field mask, only the fields that it names count.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCP_DEF_H_
#define UCP_DEF_H_

#include <stddef.h>
#include <stdint.h>
#include <ucs/config/types.h>
#include <ucs/memory/memory_type.h>
#include <ucs/type/cpu_set.h>
#include <ucs/type/status.h>
#include <ucs/type/thread_mode.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The room for a name, its final zero included. */
#define UCP_ENTITY_NAME_MAX 32

/* Settings for a context. */
typedef struct ucp_config ucp_config_t;

/* Devices and registered memory, which workers share. */
typedef struct ucp_context *ucp_context_h;

/* A progress engine, with its own queues and address. */
typedef struct ucp_worker *ucp_worker_h;

/* A worker's address: bytes that may be copied to any peer. */
typedef struct ucp_address ucp_address_t;

/* A connection from a worker to a peer. */
typedef struct ucp_ep *ucp_ep_h;

/* A socket address that takes connections. */
typedef struct ucp_listener *ucp_listener_h;

/* A client that waits to be accepted or rejected. */
typedef struct ucp_conn_request *ucp_conn_request_h;

/* Mapped memory. */
typedef struct ucp_mem *ucp_mem_h;

/* The key to a peer's mapped memory. */
typedef struct ucp_rkey *ucp_rkey_h;

/* A message that a probe found. */
typedef struct ucp_recv_desc *ucp_tag_message_h;

/* Which fields of `ucp_params_t` count. */
enum ucp_params_field {
    UCP_PARAM_FIELD_FEATURES = 1 << 0,
    UCP_PARAM_FIELD_REQUEST_SIZE = 1 << 1,
    UCP_PARAM_FIELD_REQUEST_INIT = 1 << 2,
    UCP_PARAM_FIELD_REQUEST_CLEANUP = 1 << 3,
    UCP_PARAM_FIELD_TAG_SENDER_MASK = 1 << 4,
    UCP_PARAM_FIELD_MT_WORKERS_SHARED = 1 << 5,
    UCP_PARAM_FIELD_ESTIMATED_NUM_EPS = 1 << 6,
    UCP_PARAM_FIELD_ESTIMATED_NUM_PPN = 1 << 7,
    UCP_PARAM_FIELD_NAME = 1 << 8,
    UCP_PARAM_FIELD_NODE_LOCAL_ID = 1 << 9
};

/* What a context will be used for. */
enum ucp_feature {
    UCP_FEATURE_TAG = 1 << 0,
    UCP_FEATURE_RMA = 1 << 1,
    UCP_FEATURE_AMO32 = 1 << 2,
    UCP_FEATURE_AMO64 = 1 << 3,
    UCP_FEATURE_WAKEUP = 1 << 4,
    UCP_FEATURE_STREAM = 1 << 5,
    UCP_FEATURE_AM = 1 << 6,
    UCP_FEATURE_EXPORTED_MEMH = 1 << 7,
    UCP_FEATURE_DEVICE = 1 << 8
};

/* Which fields of `ucp_lib_attr_t` count. */
enum ucp_lib_attr_field {
    UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL = 1 << 0
};

/* Which fields of `ucp_context_attr_t` count. */
enum ucp_context_attr_field {
    UCP_ATTR_FIELD_REQUEST_SIZE = 1 << 0,
    UCP_ATTR_FIELD_THREAD_MODE = 1 << 1,
    UCP_ATTR_FIELD_MEMORY_TYPES = 1 << 2,
    UCP_ATTR_FIELD_NAME = 1 << 3,
    UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE = 1 << 4
};

/* Prepares the client's part of a request, once, when the pool grows. */
typedef void (*ucp_request_init_callback_t)(void *request);

/* Undoes that, when the worker is destroyed. */
typedef void (*ucp_request_cleanup_callback_t)(void *request);

/* What `ucp_init` takes. */
typedef struct ucp_params {
    uint64_t field_mask;
    /* Bits of `ucp_feature`. */
    uint64_t features;
    /* Bytes at the start of each request that are the client's own. */
    size_t request_size;
    ucp_request_init_callback_t request_init;
    ucp_request_cleanup_callback_t request_cleanup;
    /* A hint that is not needed. */
    uint64_t tag_sender_mask;
    /* Whether threads share the context, which they always may. */
    int mt_workers_shared;
    /* A hint that is not needed. */
    size_t estimated_num_eps;
    /* A hint that is not needed. */
    size_t estimated_num_ppn;
    const char *name;
    /* A hint that is not needed. */
    size_t node_local_id;
} ucp_params_t;

/* What `ucp_lib_query` fills in. */
typedef struct ucp_lib_attr {
    uint64_t field_mask;
    ucs_thread_mode_t max_thread_level;
} ucp_lib_attr_t;

/* What `ucp_context_query` fills in. */
typedef struct ucp_context_attr {
    uint64_t field_mask;
    /* Bytes that must lie before a request that the client allocates. */
    size_t request_size;
    ucs_thread_mode_t thread_mode;
    /* One bit for each `ucs_memory_type_t` that is supported. */
    uint64_t memory_types;
    char name[UCP_ENTITY_NAME_MAX];
    size_t device_counter_size;
} ucp_context_attr_t;

/* Which fields of `ucp_worker_params_t` count. */
enum ucp_worker_params_field {
    UCP_WORKER_PARAM_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_PARAM_FIELD_CPU_MASK = 1 << 1,
    UCP_WORKER_PARAM_FIELD_EVENTS = 1 << 2,
    UCP_WORKER_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_WORKER_PARAM_FIELD_EVENT_FD = 1 << 4,
    UCP_WORKER_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_WORKER_PARAM_FIELD_NAME = 1 << 6,
    UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT = 1 << 7,
    UCP_WORKER_PARAM_FIELD_CLIENT_ID = 1 << 8
};

/* Flags of a worker. */
typedef enum ucp_worker_flags {
    UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK = 1 << 0
} ucp_worker_flags_t;

/* What should wake a worker. Everything does, whatever is asked; `EDGE` applies to `event_fd`. */
typedef enum ucp_wakeup_event {
    UCP_WAKEUP_RMA = 1 << 0,
    UCP_WAKEUP_AMO = 1 << 1,
    UCP_WAKEUP_TAG_SEND = 1 << 2,
    UCP_WAKEUP_TAG_RECV = 1 << 3,
    UCP_WAKEUP_TX = 1 << 10,
    UCP_WAKEUP_RX = 1 << 11,
    UCP_WAKEUP_EDGE = 1 << 16
} ucp_wakeup_event_t;

/* Which fields of `ucp_worker_attr_t` count. */
enum ucp_worker_attr_field {
    UCP_WORKER_ATTR_FIELD_THREAD_MODE = 1 << 0,
    UCP_WORKER_ATTR_FIELD_ADDRESS = 1 << 1,
    UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS = 1 << 2,
    UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER = 1 << 3,
    UCP_WORKER_ATTR_FIELD_NAME = 1 << 4,
    UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING = 1 << 5
};

/* Which address is wanted. */
typedef enum ucp_worker_address_flags {
    /* One for peers on other hosts only. */
    UCP_WORKER_ADDRESS_FLAG_NET_ONLY = 1 << 0
} ucp_worker_address_flags_t;

/* Which fields of `ucp_worker_address_attr_t` count. */
enum ucp_worker_address_attr_field {
    UCP_WORKER_ADDRESS_ATTR_FIELD_UID = 1 << 0
};

/* What `ucp_worker_create` takes. */
typedef struct ucp_worker_params {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    /* A hint that is not used. */
    ucs_cpu_set_t cpu_mask;
    /* Bits of `ucp_wakeup_event_t`. */
    unsigned events;
    /* What `event_fd` reports for this worker. */
    void *user_data;
    /* The client's own epoll descriptor, which the worker joins. */
    int event_fd;
    uint64_t flags;
    const char *name;
    /* A power of two that the data of active messages is aligned to. */
    size_t am_alignment;
    /* What listeners see with `UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID`. */
    uint64_t client_id;
} ucp_worker_params_t;

/* What `ucp_worker_query` fills in. */
typedef struct ucp_worker_attr {
    uint64_t field_mask;
    ucs_thread_mode_t thread_mode;
    /* Set by the caller: bits of `ucp_worker_address_flags_t`. */
    uint32_t address_flags;
    /* To be given back with `ucp_worker_release_address`. */
    ucp_address_t *address;
    size_t address_length;
    size_t max_am_header;
    char name[UCP_ENTITY_NAME_MAX];
    /* Room enough for the text of `ucp_request_query`. */
    size_t max_debug_string;
} ucp_worker_attr_t;

/* What `ucp_worker_address_query` fills in. */
typedef struct ucp_worker_address_attr {
    uint64_t field_mask;
    uint64_t worker_uid;
} ucp_worker_address_attr_t;

/* What a client asks for when a peer fails. In every mode its requests fail and its handler is called. */
typedef enum ucp_err_handling_mode {
    UCP_ERR_HANDLING_MODE_NONE = 0,
    UCP_ERR_HANDLING_MODE_PEER = 1,
    UCP_ERR_HANDLING_MODE_FAILOVER = 2
} ucp_err_handling_mode_t;

/* Which fields of `ucp_ep_params_t` count. */
enum ucp_ep_params_field {
    UCP_EP_PARAM_FIELD_REMOTE_ADDRESS = 1 << 0,
    UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE = 1 << 1,
    UCP_EP_PARAM_FIELD_ERR_HANDLER = 1 << 2,
    UCP_EP_PARAM_FIELD_USER_DATA = 1 << 3,
    UCP_EP_PARAM_FIELD_SOCK_ADDR = 1 << 4,
    UCP_EP_PARAM_FIELD_FLAGS = 1 << 5,
    UCP_EP_PARAM_FIELD_CONN_REQUEST = 1 << 6,
    UCP_EP_PARAM_FIELD_NAME = 1 << 7,
    UCP_EP_PARAM_FIELD_LOCAL_SOCK_ADDR = 1 << 8
};

/* Flags of an endpoint. */
enum ucp_ep_params_flags_field {
    /* Connect to the listener at `sockaddr`. */
    UCP_EP_PARAMS_FLAGS_CLIENT_SERVER = 1 << 0,
    /* No effect. */
    UCP_EP_PARAMS_FLAGS_NO_LOOPBACK = 1 << 1,
    /* Tell the listener the worker's `client_id`. */
    UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID = 1 << 2
};

/* Flags of `ucp_ep_close_nbx`. */
typedef enum ucp_ep_close_flags {
    /* Cancel what is outstanding instead of waiting for it. */
    UCP_EP_CLOSE_FLAG_FORCE = 1 << 0
} ucp_ep_close_flags_t;

/* Modes of `ucp_ep_close_nb`. */
enum ucp_ep_close_mode {
    UCP_EP_CLOSE_MODE_FORCE = 0,
    UCP_EP_CLOSE_MODE_FLUSH = 1
};

/* Which fields of `ucp_ep_attr_t` count. */
enum ucp_ep_attr_field {
    UCP_EP_ATTR_FIELD_NAME = 1 << 0,
    UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR = 1 << 1,
    UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR = 1 << 2,
    UCP_EP_ATTR_FIELD_TRANSPORTS = 1 << 3,
    UCP_EP_ATTR_FIELD_USER_DATA = 1 << 4
};

/* Which fields of `ucp_ep_evaluate_perf_param_t` count. */
typedef enum ucp_ep_perf_param_field {
    UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE = 1 << 0
} ucp_ep_perf_param_field_t;

/* Which fields of `ucp_ep_evaluate_perf_attr_t` count. */
typedef enum ucp_ep_perf_attr_field {
    UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME = 1 << 0
} ucp_ep_perf_attr_field_t;

/* Hears, once, that an endpoint has failed. The endpoint must still be closed. */
typedef void (*ucp_err_handler_cb_t)(void *arg, ucp_ep_h ep, ucs_status_t status);

/* An error callback and its argument. */
typedef struct ucp_err_handler {
    ucp_err_handler_cb_t cb;
    void *arg;
} ucp_err_handler_t;

/* What `ucp_ep_create` takes. One of `conn_request`, `sockaddr` and `address` names the peer. */
typedef struct ucp_ep_params {
    uint64_t field_mask;
    const ucp_address_t *address;
    ucp_err_handling_mode_t err_mode;
    ucp_err_handler_t err_handler;
    void *user_data;
    /* Bits of `ucp_ep_params_flags_field`. */
    unsigned flags;
    ucs_sock_addr_t sockaddr;
    ucp_conn_request_h conn_request;
    const char *name;
    /* Where the connection to a listener starts from. */
    ucs_sock_addr_t local_sockaddr;
} ucp_ep_params_t;

/* One lane of an endpoint. The names live as long as the context. */
typedef struct ucp_transport_entry {
    const char *transport_name;
    const char *device_name;
} ucp_transport_entry_t;

/* The caller's array for an endpoint's lanes. */
typedef struct ucp_transports {
    ucp_transport_entry_t *entries;
    /* The room in the array; afterwards, how much was filled. */
    unsigned num_entries;
    /* The size of an entry as the caller was compiled. */
    size_t entry_size;
} ucp_transports_t;

/* What `ucp_ep_query` fills in. */
typedef struct ucp_ep_attr {
    uint64_t field_mask;
    char name[UCP_ENTITY_NAME_MAX];
    /* Only for an endpoint made through a listener. */
    struct sockaddr_storage local_sockaddr;
    /* Only for an endpoint made through a listener. */
    struct sockaddr_storage remote_sockaddr;
    ucp_transports_t transports;
    void *user_data;
} ucp_ep_attr_t;

/* What `ucp_ep_evaluate_perf` takes. */
typedef struct ucp_ep_evaluate_perf_param {
    uint64_t field_mask;
    size_t message_size;
} ucp_ep_evaluate_perf_param_t;

/* What `ucp_ep_evaluate_perf` fills in. */
typedef struct ucp_ep_evaluate_perf_attr {
    uint64_t field_mask;
    /* In seconds. */
    double estimated_time;
} ucp_ep_evaluate_perf_attr_t;

/* An endpoint with stream data to read. */
typedef struct ucp_stream_poll_ep {
    ucp_ep_h ep;
    void *user_data;
    unsigned flags;
    uint8_t reserved[16];
} ucp_stream_poll_ep_t;

/* Which fields of `ucp_listener_params_t` count. */
enum ucp_listener_params_field {
    UCP_LISTENER_PARAM_FIELD_SOCK_ADDR = 1 << 0,
    UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER = 1 << 1,
    UCP_LISTENER_PARAM_FIELD_CONN_HANDLER = 1 << 2
};

/* Which fields of `ucp_listener_attr_t` count. */
enum ucp_listener_attr_field {
    UCP_LISTENER_ATTR_FIELD_SOCKADDR = 1 << 0
};

/* Which fields of `ucp_conn_request_attr_t` count. */
enum ucp_conn_request_attr_field {
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR = 1 << 0,
    UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID = 1 << 1
};

/* Takes the endpoint of a client that was accepted without asking. */
typedef void (*ucp_listener_accept_callback_t)(ucp_ep_h ep, void *arg);

/* Takes a client, to pass to `ucp_ep_create` or `ucp_listener_reject`, now or later. */
typedef void (*ucp_listener_conn_callback_t)(ucp_conn_request_h conn_request, void *arg);

/* An accept callback and its argument. */
typedef struct ucp_listener_accept_handler {
    ucp_listener_accept_callback_t cb;
    void *arg;
} ucp_listener_accept_handler_t;

/* A connection callback and its argument. */
typedef struct ucp_listener_conn_handler {
    ucp_listener_conn_callback_t cb;
    void *arg;
} ucp_listener_conn_handler_t;

/* What `ucp_listener_create` takes: an address and exactly one of the handlers. */
typedef struct ucp_listener_params {
    uint64_t field_mask;
    ucs_sock_addr_t sockaddr;
    ucp_listener_accept_handler_t accept_handler;
    ucp_listener_conn_handler_t conn_handler;
} ucp_listener_params_t;

/* What `ucp_listener_query` fills in. */
typedef struct ucp_listener_attr {
    uint64_t field_mask;
    struct sockaddr_storage sockaddr;
} ucp_listener_attr_t;

/* What `ucp_conn_request_query` fills in. */
typedef struct ucp_conn_request_attr {
    uint64_t field_mask;
    struct sockaddr_storage client_address;
    uint64_t client_id;
} ucp_conn_request_attr_t;

/* Which fields of `ucp_mem_map_params_t` count. */
enum ucp_mem_map_params_field {
    UCP_MEM_MAP_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_MAP_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_MAP_PARAM_FIELD_FLAGS = 1 << 2,
    UCP_MEM_MAP_PARAM_FIELD_PROT = 1 << 3,
    UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE = 1 << 4,
    UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER = 1 << 5
};

/* How memory is mapped. */
enum ucp_mem_map_flags {
    UCP_MEM_MAP_NONBLOCK = 1 << 0,
    /* The library allocates it, so that local peers reach it directly. */
    UCP_MEM_MAP_ALLOCATE = 1 << 1,
    /* With `ALLOCATE`: at exactly `address`. */
    UCP_MEM_MAP_FIXED = 1 << 2,
    UCP_MEM_MAP_SYMMETRIC_RKEY = 1 << 3,
    UCP_MEM_MAP_LOCK = 1 << 4
};

/* Who may do what to mapped memory. With an atomics feature, remote write allows atomics. */
enum ucp_mem_map_prot {
    UCP_MEM_MAP_PROT_LOCAL_READ = 1 << 0,
    UCP_MEM_MAP_PROT_LOCAL_WRITE = 1 << 1,
    UCP_MEM_MAP_PROT_REMOTE_READ = 1 << 8,
    UCP_MEM_MAP_PROT_REMOTE_WRITE = 1 << 9
};

/* Which fields of `ucp_mem_attr_t` count. */
enum ucp_mem_attr_field {
    UCP_MEM_ATTR_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ATTR_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ATTR_FIELD_MEM_TYPE = 1 << 2
};

/* Which fields of `ucp_mem_advise_params_t` count. */
enum ucp_mem_advise_params_field {
    UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS = 1 << 0,
    UCP_MEM_ADVISE_PARAM_FIELD_LENGTH = 1 << 1,
    UCP_MEM_ADVISE_PARAM_FIELD_ADVICE = 1 << 2
};

/* How memory will be used. */
typedef enum ucp_mem_advice {
    UCP_MADV_NORMAL = 0,
    UCP_MADV_WILLNEED = 1
} ucp_mem_advice_t;

/* Which fields of `ucp_memh_pack_params_t` count. */
enum ucp_memh_pack_params_field {
    UCP_MEMH_PACK_PARAM_FIELD_FLAGS = 1 << 0
};

/* Flags of `ucp_memh_pack`. */
enum ucp_memh_pack_flags {
    /* Not supported. */
    UCP_MEMH_PACK_FLAG_EXPORT = 1 << 0
};

/* What `ucp_mem_map` takes. Only `length` is required. */
typedef struct ucp_mem_map_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    /* Bits of `ucp_mem_map_flags`. */
    unsigned flags;
    /* Bits of `ucp_mem_map_prot`. If left out, whatever the pages allow. */
    unsigned prot;
    ucs_memory_type_t memory_type;
    /* Not supported. */
    const void *exported_memh_buffer;
} ucp_mem_map_params_t;

/* What `ucp_mem_query` fills in. */
typedef struct ucp_mem_attr {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucs_memory_type_t mem_type;
} ucp_mem_attr_t;

/* What `ucp_mem_advise` takes. Every field is required. */
typedef struct ucp_mem_advise_params {
    uint64_t field_mask;
    void *address;
    size_t length;
    ucp_mem_advice_t advice;
} ucp_mem_advise_params_t;

/* What `ucp_memh_pack` takes. */
typedef struct ucp_memh_pack_params {
    uint64_t field_mask;
    uint64_t flags;
} ucp_memh_pack_params_t;

/* What `ucp_memh_buffer_release` takes. */
typedef struct ucp_memh_buffer_release_params {
    uint64_t field_mask;
} ucp_memh_buffer_release_params_t;

/* What `ucp_rkey_compare` takes. */
typedef struct ucp_rkey_compare_params {
    uint64_t field_mask;
} ucp_rkey_compare_params_t;

/* The class of a datatype, which its low bits hold. */
enum ucp_dt_type {
    UCP_DATATYPE_CONTIG = 0,
    /* Not supported. */
    UCP_DATATYPE_STRIDED = 1,
    UCP_DATATYPE_IOV = 2,
    /* Lists of segments, for `ucp_put_nbx`. */
    UCP_DATATYPE_SGL = 4,
    UCP_DATATYPE_GENERIC = 7,
    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = 7
};

/* Which fields of `ucp_datatype_attr_t` count. */
enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
    UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2
};

/* Which fields of `ucp_dt_local_sgl_t` count. */
enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4
};

/* Which fields of `ucp_dt_remote_sgl_t` count. */
enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2
};

/* From `ucp_dt_make_contig`, `ucp_dt_make_iov` or `ucp_dt_create_generic`. */
typedef uint64_t ucp_datatype_t;

/* One segment of a buffer. */
typedef struct ucp_dt_iov {
    void *buffer;
    size_t length;
} ucp_dt_iov_t;

/* The local segments of a put, as parallel arrays. */
typedef struct ucp_dt_local_sgl {
    uint64_t field_mask;
    void *const *buffers;
    const size_t *lengths;
    const ucp_mem_h *memhs;
    const size_t *counts;
    const size_t *strides;
} ucp_dt_local_sgl_t;

/* The remote segments of a put, as parallel arrays. */
typedef struct ucp_dt_remote_sgl {
    uint64_t field_mask;
    const uint64_t *remote_addrs;
    const size_t *lengths;
    const ucp_rkey_h *rkeys;
} ucp_dt_remote_sgl_t;

/* The callbacks of a generic datatype. They may not call into the worker that runs them. */
typedef struct ucp_generic_dt_ops {
    /* Makes the state of one send. */
    void *(*start_pack)(void *context, const void *buffer, size_t count);
    /* Makes the state of one receive. */
    void *(*start_unpack)(void *context, void *buffer, size_t count);
    /* The length of the whole buffer once packed. */
    size_t (*packed_size)(void *state);
    /* Writes packed bytes from `offset` on, and says how many. */
    size_t (*pack)(void *state, size_t offset, void *dest, size_t max_length);
    /* Takes the packed bytes at `offset`. */
    ucs_status_t (*unpack)(void *state, size_t offset, const void *src, size_t length);
    /* Ends a state, exactly once, however the operation ended. */
    void (*finish)(void *state);
} ucp_generic_dt_ops_t;

/* What `ucp_dt_query` takes and fills in. */
typedef struct ucp_datatype_attr {
    uint64_t field_mask;
    size_t packed_size;
    /* Set by the caller, for an iov or generic datatype. */
    const void *buffer;
    /* Set by the caller; 1 if left out. */
    size_t count;
} ucp_datatype_attr_t;

/* Which fields of `ucp_request_param_t` count, and how the operation may complete. */
typedef enum ucp_op_attr {
    UCP_OP_ATTR_FIELD_REQUEST = 1 << 0,
    UCP_OP_ATTR_FIELD_CALLBACK = 1 << 1,
    UCP_OP_ATTR_FIELD_USER_DATA = 1 << 2,
    UCP_OP_ATTR_FIELD_DATATYPE = 1 << 3,
    UCP_OP_ATTR_FIELD_FLAGS = 1 << 4,
    UCP_OP_ATTR_FIELD_REPLY_BUFFER = 1 << 5,
    UCP_OP_ATTR_FIELD_MEMORY_TYPE = 1 << 6,
    UCP_OP_ATTR_FIELD_RECV_INFO = 1 << 7,
    UCP_OP_ATTR_FIELD_MEMH = 1 << 8,
    UCP_OP_ATTR_FIELD_REMOTE_DATATYPE = 1 << 9,
    UCP_OP_ATTR_FIELD_REMOTE = 1 << 10,
    UCP_OP_ATTR_FIELD_REMOTE_COUNT = 1 << 11,
    /* Return a request and call back even if the operation ends at once. */
    UCP_OP_ATTR_FLAG_NO_IMM_CMPL = 1 << 16,
    /* A hint. */
    UCP_OP_ATTR_FLAG_FAST_CMPL = 1 << 17,
    /* Fail with `UCS_ERR_NO_RESOURCE` unless the operation can end at once. */
    UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL = 1 << 18,
    /* A hint. */
    UCP_OP_ATTR_FLAG_MULTI_SEND = 1 << 19
} ucp_op_attr_t;

/* Flags of a stream receive. */
typedef enum ucp_stream_recv_flags {
    /* Complete only when the buffer is full. */
    UCP_STREAM_RECV_FLAG_WAITALL = 1 << 0
} ucp_stream_recv_flags_t;

/* Which fields of `ucp_request_attr_t` count. */
typedef enum ucp_req_attr_field {
    UCP_REQUEST_ATTR_FIELD_INFO_STRING = 1 << 0,
    UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE = 1 << 1,
    UCP_REQUEST_ATTR_FIELD_STATUS = 1 << 2,
    UCP_REQUEST_ATTR_FIELD_MEM_TYPE = 1 << 3
} ucp_req_attr_field;

/* What a receive matches a message by. */
typedef uint64_t ucp_tag_t;

/* A message's tag, and its whole length even if it was truncated. */
typedef struct ucp_tag_recv_info {
    ucp_tag_t sender_tag;
    size_t length;
} ucp_tag_recv_info_t;

/* Hears that a send or other operation of the older API has ended. */
typedef void (*ucp_send_callback_t)(void *request, ucs_status_t status);

/* Hears that a send, one-sided operation, flush or close has ended. */
typedef void (*ucp_send_nbx_callback_t)(void *request, ucs_status_t status, void *user_data);

/* Hears that a tag receive of the older API has ended. */
typedef void (*ucp_tag_recv_callback_t)(void *request, ucs_status_t status, ucp_tag_recv_info_t *info);

/* Hears that a tag receive has ended. */
typedef void (*ucp_tag_recv_nbx_callback_t)(
        void *request,
        ucs_status_t status,
        const ucp_tag_recv_info_t *tag_info,
        void *user_data);

/* Hears that a stream receive of the older API has ended. */
typedef void (*ucp_stream_recv_callback_t)(void *request, ucs_status_t status, size_t length);

/* Hears that a stream receive has ended. */
typedef void (*ucp_stream_recv_nbx_callback_t)(
        void *request,
        ucs_status_t status,
        size_t length,
        void *user_data);

/* Hears that the data of an active message has been fetched. */
typedef void (*ucp_am_recv_data_nbx_callback_t)(
        void *request,
        ucs_status_t status,
        size_t length,
        void *user_data);

/* The callback of an operation, by its kind. */
typedef union ucp_request_callback {
    ucp_send_nbx_callback_t send;
    ucp_tag_recv_nbx_callback_t recv;
    ucp_stream_recv_nbx_callback_t recv_stream;
    ucp_am_recv_data_nbx_callback_t recv_am;
} ucp_request_callback_t;

/* Where a receive that ends at once says what it got. */
typedef union ucp_request_recv_info {
    size_t *length;
    ucp_tag_recv_info_t *tag_info;
} ucp_request_recv_info_t;

/* What every `_nbx` call takes. */
typedef struct ucp_request_param {
    /* Bits of `ucp_op_attr_t`. */
    uint32_t op_attr_mask;
    /* The operation's own flags. */
    uint32_t flags;
    /* The client's memory for the request, after the room that `ucp_context_query` asks for. */
    void *request;
    ucp_request_callback_t cb;
    /* Bytes, if left out. */
    ucp_datatype_t datatype;
    void *user_data;
    /* Where an atomic operation puts the old value. */
    void *reply_buffer;
    ucs_memory_type_t memory_type;
    ucp_request_recv_info_t recv_info;
    /* The mapping that holds the buffer, which saves looking it up. */
    ucp_mem_h memh;
    ucp_datatype_t remote_datatype;
    /* A `ucp_dt_remote_sgl_t`. */
    const void *remote;
    size_t remote_count;
} ucp_request_param_t;

/* What `ucp_request_query` fills in. */
typedef struct ucp_request_attr {
    uint64_t field_mask;
    /* The caller's room for a description. */
    char *debug_string;
    size_t debug_string_size;
    ucs_status_t status;
    ucs_memory_type_t mem_type;
} ucp_request_attr_t;

/* Which fields of `ucp_am_handler_param_t` count. */
enum ucp_am_handler_param_field {
    UCP_AM_HANDLER_PARAM_FIELD_ID = 1 << 0,
    UCP_AM_HANDLER_PARAM_FIELD_FLAGS = 1 << 1,
    UCP_AM_HANDLER_PARAM_FIELD_CB = 1 << 2,
    UCP_AM_HANDLER_PARAM_FIELD_ARG = 1 << 3
};

/* Flags of a handler. */
enum ucp_am_cb_flags {
    /* Messages come whole, as they always do. */
    UCP_AM_FLAG_WHOLE_MSG = 1 << 0,
    /* The handler may always keep the data. */
    UCP_AM_FLAG_PERSISTENT_DATA = 1 << 1
};

/* Flags of a send. */
enum ucp_send_am_flags {
    /* The handler gets an endpoint to the sender. */
    UCP_AM_SEND_FLAG_REPLY = 1 << 0,
    /* Send the data with the header. */
    UCP_AM_SEND_FLAG_EAGER = 1 << 1,
    /* Let the receiver fetch the data. */
    UCP_AM_SEND_FLAG_RNDV = 1 << 2,
    /* The header may be reused on return, as it always may. */
    UCP_AM_SEND_FLAG_COPY_HEADER = 1 << 3,
    UCP_AM_SEND_REPLY = UCP_AM_SEND_FLAG_REPLY
};

/* Flags given to a handler of the older API. */
enum ucp_cb_param_flags {
    /* It may keep the data by returning `UCS_INPROGRESS`. */
    UCP_CB_PARAM_FLAG_DATA = 1 << 0
};

/* What a handler is given. */
typedef enum ucp_am_recv_attr {
    UCP_AM_RECV_ATTR_FIELD_REPLY_EP = 1 << 0,
    /* It may keep the data by returning `UCS_INPROGRESS`. */
    UCP_AM_RECV_ATTR_FLAG_DATA = 1 << 16,
    /* `data` is a descriptor for `ucp_am_recv_data_nbx`. */
    UCP_AM_RECV_ATTR_FLAG_RNDV = 1 << 17
} ucp_am_recv_attr_t;

/* What comes with an active message. */
typedef struct ucp_am_recv_param {
    /* Bits of `ucp_am_recv_attr_t`. */
    uint64_t recv_attr;
    ucp_ep_h reply_ep;
} ucp_am_recv_param_t;

/* A handler of the older API. */
typedef ucs_status_t (*ucp_am_callback_t)(
        void *arg,
        void *data,
        size_t length,
        ucp_ep_h reply_ep,
        unsigned flags);

/* A handler. The header is valid only until it returns. */
typedef ucs_status_t (*ucp_am_recv_callback_t)(
        void *arg,
        const void *header,
        size_t header_length,
        void *data,
        size_t length,
        const ucp_am_recv_param_t *param);

/* What `ucp_worker_set_am_recv_handler` takes. A null `cb` removes the handler. */
typedef struct ucp_am_handler_param {
    uint64_t field_mask;
    unsigned id;
    uint32_t flags;
    ucp_am_recv_callback_t cb;
    void *arg;
} ucp_am_handler_param_t;

/* Operations of `ucp_atomic_op_nbx`. */
typedef enum ucp_atomic_op {
    UCP_ATOMIC_OP_ADD = 0,
    UCP_ATOMIC_OP_SWAP = 1,
    UCP_ATOMIC_OP_CSWAP = 2,
    UCP_ATOMIC_OP_AND = 3,
    UCP_ATOMIC_OP_OR = 4,
    UCP_ATOMIC_OP_XOR = 5,
    UCP_ATOMIC_OP_LAST = 6
} ucp_atomic_op_t;

/* Operations of `ucp_atomic_post`. */
typedef enum ucp_atomic_post_op {
    UCP_ATOMIC_POST_OP_ADD = 0,
    UCP_ATOMIC_POST_OP_AND = 1,
    UCP_ATOMIC_POST_OP_OR = 2,
    UCP_ATOMIC_POST_OP_XOR = 3,
    UCP_ATOMIC_POST_OP_LAST = 4
} ucp_atomic_post_op_t;

/* Operations of `ucp_atomic_fetch_nb`. */
typedef enum ucp_atomic_fetch_op {
    UCP_ATOMIC_FETCH_OP_FADD = 0,
    UCP_ATOMIC_FETCH_OP_SWAP = 1,
    UCP_ATOMIC_FETCH_OP_CSWAP = 2,
    UCP_ATOMIC_FETCH_OP_FAND = 3,
    UCP_ATOMIC_FETCH_OP_FOR = 4,
    UCP_ATOMIC_FETCH_OP_FXOR = 5,
    UCP_ATOMIC_FETCH_OP_LAST = 6
} ucp_atomic_fetch_op_t;

/* Elements of `size` bytes side by side; an array of `ucp_dt_iov_t`; a `ucp_dt_local_sgl_t`. */
#define ucp_dt_make_contig(size) ((ucp_datatype_t)(size) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG)
#define ucp_dt_make_iov() ((ucp_datatype_t)UCP_DATATYPE_IOV)
#define ucp_dt_make_sgl() ((ucp_datatype_t)UCP_DATATYPE_SGL)

/* What a put is given for its address and key when `remote` lists them. */
#define UCP_REMOTE_ADDR_INVALID UINT64_MAX
#define UCP_RKEY_INVALID NULL

#ifdef __cplusplus
}
#endif

#endif
