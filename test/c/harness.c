/* Workers, waiting and recording callbacks for the C tests. */
#include "harness.h"

#include <time.h>
#include <unistd.h>

const size_t SIZES[5] = {0, 8, 3000, 70001, LARGE};
const ucp_request_param_t PLAIN;
side_t a, b;
seen_t seen;

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

void turn(void)
{
    static int idle;
    unsigned events = a.worker ? ucp_worker_progress(a.worker) : 0;
    events += b.worker ? ucp_worker_progress(b.worker) : 0;
    idle = events ? 0 : idle + 1;
    if (idle > 100) usleep(100);
}

void settle(void)
{
    for (int i = 0; i < 150; i++) turn();
}

void open_side(side_t *side, const ucp_params_t *params, const ucp_worker_params_t *worker_params)
{
    ucp_params_t all = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = ALL_FEATURES};
    ucp_worker_params_t single = {0};
    *side = (side_t){0};
    OK(ucp_init(params ? params : &all, NULL, &side->context));
    OK(ucp_worker_create(side->context, worker_params ? worker_params : &single, &side->worker));
}

void connect_to(side_t *side, ucp_worker_h peer)
{
    ucp_address_t *address;
    size_t length;
    OK(ucp_worker_get_address(peer, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(side->worker, &params, &side->ep));
    ucp_worker_release_address(peer, address);
}

void pair_with(const ucp_params_t *params, const ucp_worker_params_t *worker_params)
{
    open_side(&a, params, worker_params);
    open_side(&b, params, worker_params);
    connect_to(&a, b.worker);
    connect_to(&b, a.worker);
    OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
    OK(finish(ucp_ep_flush_nbx(b.ep, &PLAIN)));
}

void pair(void)
{
    pair_with(NULL, NULL);
}

void pair_by_messages(void)
{
    bool may_attach = !strcmp(getenv("UCX_TLS"), "sm");
    CHECK(!setenv("UCX_STAND_IN", "n", 1) && !(may_attach && setenv("UCX_TLS", "posix", 1)));
    pair();
    CHECK(!unsetenv("UCX_STAND_IN") && !(may_attach && setenv("UCX_TLS", "sm", 1)));
}

void close_side(side_t *side)
{
    if (side->worker) ucp_worker_destroy(side->worker);
    if (side->context) ucp_cleanup(side->context);
    *side = (side_t){0};
}

static void count_failure(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    side_t *side = arg;
    CHECK(ep == side->ep);
    side->failures++;
    side->failure = status;
}

ucp_ep_params_t watched_by(side_t *side)
{
    return (ucp_ep_params_t){
        .field_mask = UCP_EP_PARAM_FIELD_ERR_HANDLER | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {count_failure, side},
    };
}

ucs_status_t finish(ucs_status_ptr_t result)
{
    if (!UCS_PTR_IS_PTR(result)) return UCS_PTR_STATUS(result);
    UNTIL(ucp_request_check_status(result) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(result);
    ucp_request_free(result);
    return status;
}

void ping(side_t *from, side_t *to)
{
    uint64_t sent = 0x70696e67, got = 0;
    void *receive = ucp_tag_recv_nbx(to->worker, &got, sizeof got, sent, EXACT, &PLAIN);
    OK(finish(ucp_tag_send_nbx(from->ep, &sent, sizeof sent, sent, &PLAIN)));
    OK(finish(receive));
    CHECK_EQ(got, sent);
}

void await_message(side_t *side, ucp_tag_t tag)
{
    ucp_tag_recv_info_t info;
    UNTIL(ucp_tag_probe_nb(side->worker, tag, EXACT, 0, &info));
}

static void record_send(void *request, ucs_status_t status, void *user_data)
{
    seen_t *into = user_data;
    into->calls++;
    into->request = request;
    into->status = status;
}

static void record_recv(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user_data)
{
    CHECK(info);
    record_send(request, status, user_data);
    ((seen_t *)user_data)->info = *info;
}

static void record_length(void *request, ucs_status_t status, size_t length, void *user_data)
{
    record_send(request, status, user_data);
    ((seen_t *)user_data)->info.length = length;
}

void on_send(void *request, ucs_status_t status)
{
    record_send(request, status, &seen);
}

void on_recv(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    record_recv(request, status, info, &seen);
}

#define RECORDING .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA, .user_data = into

ucp_request_param_t send_into(seen_t *into)
{
    return (ucp_request_param_t){RECORDING, .cb.send = record_send};
}

ucp_request_param_t recv_into(seen_t *into)
{
    return (ucp_request_param_t){RECORDING, .cb.recv = record_recv};
}

ucp_request_param_t length_into(seen_t *into)
{
    return (ucp_request_param_t){RECORDING, .cb.recv_stream = record_length};
}

ucp_request_param_t with_flags(uint32_t flags)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags};
}

ucp_request_param_t with_datatype(ucp_datatype_t datatype)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = datatype};
}

window_t expose_with(const ucp_mem_map_params_t *params)
{
    window_t window;
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    void *packed;
    size_t length;
    OK(ucp_mem_map(b.context, params, &window.memh));
    OK(ucp_mem_query(window.memh, &attr));
    CHECK(attr.length >= params->length);
    window.bytes = attr.address;
    window.address = (uintptr_t)attr.address;
    OK(ucp_rkey_pack(b.context, window.memh, &packed, &length));
    OK(ucp_ep_rkey_unpack(a.ep, memcpy(zeroes(length), packed, length), &window.rkey));
    ucp_rkey_buffer_release(packed);
    return window;
}

window_t expose(size_t size, bool allocated)
{
    window_t window = expose_with(&(ucp_mem_map_params_t){
        .field_mask =
            UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = allocated ? NULL : zeroes(size),
        .length = size,
        .flags = allocated ? UCP_MEM_MAP_ALLOCATE : 0,
    });
    memset(window.bytes, 0, size);
    return window;
}

void withdraw(window_t window)
{
    ucp_rkey_destroy(window.rkey);
    OK(ucp_mem_unmap(b.context, window.memh));
}
