/* CUDA memory through the C ABI. It is built on NVIDIA's own header, and runs on the double or on a GPU. */
#include "../harness.h"
#include <cuda.h>

#define CUDA(call) CHECK_EQ(call, CUDA_SUCCESS)

/* The first use of the driver comes after the contexts have been made, as it does after MPI_Init. */
static void pair_on_gpu(void)
{
    CUcontext context;
    pair();
    CUDA(cuInit(0));
    CUDA(cuDevicePrimaryCtxRetain(&context, 0));
    CUDA(cuCtxSetCurrent(context));
}

static void copy(void *to, const void *from, size_t size)
{
    if (size > 0) CUDA(cuMemcpy((CUdeviceptr)to, (CUdeviceptr)from, size));
    CUDA(cuStreamSynchronize(NULL));
}

static void *on_gpu(const void *bytes, size_t size)
{
    CUdeviceptr address;
    CUDA(cuMemAlloc(&address, size + 1));
    copy((void *)address, bytes, size);
    return (void *)address;
}

/* Frees the memory, and gives what it held. */
static void *off_gpu(void *address, size_t size)
{
    void *bytes = zeroes(size);
    copy(bytes, address, size);
    CUDA(cuMemFree((CUdeviceptr)address));
    return bytes;
}

static ucp_request_param_t in_memory(ucs_memory_type_t type)
{
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = type};
}

static ucs_memory_type_t type_of(ucp_mem_h memh, void **address)
{
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE | UCP_MEM_ATTR_FIELD_ADDRESS};
    OK(ucp_mem_query(memh, &attr));
    *address = attr.address;
    return attr.mem_type;
}

TEST(a_context_has_the_memory_types_of_cuda)
{
    pair();
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    OK(ucp_context_query(a.context, &attr));
    CHECK_EQ(attr.memory_types,
             1 << UCS_MEMORY_TYPE_HOST | 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED);
}

TEST(a_device_pointer_is_found_or_named)
{
    pair_on_gpu();
    ucp_request_param_t ways[] = {PLAIN, in_memory(UCS_MEMORY_TYPE_UNKNOWN), in_memory(UCS_MEMORY_TYPE_CUDA)};
    for (int way = 0; way < 3; way++) {
        EACH_SIZE (size) {
            void *data = on_gpu(pattern(size, way), size), *room = on_gpu(zeroes(size), size);
            void *receive = ucp_tag_recv_nbx(b.worker, room, size, 1, EXACT, &ways[way]);
            ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_MEM_TYPE};
            OK(ucp_request_query(receive, &attr));
            CHECK(size == 0 || attr.mem_type == UCS_MEMORY_TYPE_CUDA);
            OK(finish(ucp_tag_send_nbx(a.ep, data, size, 1, &ways[way])));
            OK(finish(receive));
            CHECK(has_pattern(off_gpu(room, size), size, way));
            off_gpu(data, 0);
        }
    }
}

RUCX_TEST(an_iov_may_mix_the_hosts_memory_and_a_gpus)
{
    pair_on_gpu();
    char *bytes = pattern(LARGE, 1);
    ucp_dt_iov_t parts[] = {{bytes, 100}, {NULL, 0}, {on_gpu(bytes + 100, LARGE - 100), LARGE - 100}};
    ucp_request_param_t iov = with_datatype(ucp_dt_make_iov()), all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    void *room = on_gpu(zeroes(LARGE), LARGE), *send = ucp_stream_send_nbx(a.ep, parts, 3, &iov);
    size_t length;
    OK(finish(ucp_stream_recv_nbx(b.ep, room, LARGE, &length, &all)));
    OK(finish(send));
    CHECK(has_pattern(off_gpu(room, LARGE), LARGE, 1));
    off_gpu(parts[2].buffer, 0);
}

static ucs_status_t keep(void *kept, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    *(void **)kept = data;
    return UCS_INPROGRESS;
}

TEST(an_active_message_goes_from_gpu_to_gpu)
{
    pair_on_gpu();
    void *kept;
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG |
                                                    UCP_AM_HANDLER_PARAM_FIELD_FLAGS,
                                      .id = 1, .cb = keep, .arg = &kept, .flags = UCP_AM_FLAG_PERSISTENT_DATA};
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    for (size_t size = 100; size <= LARGE; size *= 100) {
        void *data = on_gpu(pattern(size, 2), size), *room = on_gpu(zeroes(size), size);
        kept = NULL;
        void *send = ucp_am_send_nbx(a.ep, 1, "head", 4, data, size, &PLAIN);
        UNTIL(kept);
        OK(finish(ucp_am_recv_data_nbx(b.worker, kept, room, size, &PLAIN)));
        OK(finish(send));
        CHECK(has_pattern(off_gpu(room, size), size, 2));
        off_gpu(data, 0);
    }
}

TEST(a_mapping_has_its_memorys_type_and_takes_puts_and_gets)
{
    pair_on_gpu();
    void *own = on_gpu(zeroes(LARGE), LARGE), *address;
    uint64_t range = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
    uint64_t typed = range | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    ucp_mem_map_params_t ways[] = {
        {.field_mask = range, .address = own, .memory_type = UCS_MEMORY_TYPE_CUDA},
        {.field_mask = typed, .flags = UCP_MEM_MAP_ALLOCATE, .memory_type = UCS_MEMORY_TYPE_CUDA},
        {.field_mask = typed, .flags = UCP_MEM_MAP_ALLOCATE, .memory_type = UCS_MEMORY_TYPE_CUDA_MANAGED},
    };
    for (int way = 0; way < 3; way++) {
        ways[way].length = LARGE;
        window_t window = expose_with(&ways[way]);
        CHECK_EQ(type_of(window.memh, &address), ways[way].memory_type);
        void *data = on_gpu(pattern(LARGE, way), LARGE), *back = zeroes(LARGE);
        OK(finish(ucp_put_nbx(a.ep, data, LARGE, window.address, window.rkey, &PLAIN)));
        OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
        OK(finish(ucp_get_nbx(a.ep, back, LARGE, window.address, window.rkey, &PLAIN)));
        CHECK(has_pattern(back, LARGE, way));

        /* A handle says whose memory a buffer is. */
        ucp_request_param_t with_handle = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = window.memh};
        void *receive = ucp_tag_recv_nbx(a.worker, back, 8, 1, EXACT, &PLAIN);
        OK(finish(ucp_tag_send_nbx(b.ep, (char *)address + 5, 8, 1, &with_handle)));
        OK(finish(receive));
        CHECK(has_pattern(back, 8, way + 5));
        withdraw(window);
        off_gpu(data, 0);
    }
    CHECK(has_pattern(off_gpu(own, LARGE), LARGE, 0));
}

RUCX_TEST(an_atomic_operation_takes_its_words_from_a_gpu_and_is_refused_on_one)
{
    pair_on_gpu();
    uint64_t expected = 0, replacement = 7;
    void *operand = on_gpu(&expected, 8), *reply = on_gpu(&replacement, 8);
    ucp_request_param_t fetch = with_datatype(ucp_dt_make_contig(8));
    fetch.op_attr_mask |= UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    fetch.reply_buffer = reply;
    window_t host = expose(8, true);
    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_CSWAP, operand, 1, host.address, host.rkey, &fetch)));
    CHECK_EQ(*(uint64_t *)host.bytes, 7);
    CHECK_EQ(*(uint64_t *)off_gpu(reply, 8), 0);
    withdraw(host);

    window_t device = expose_with(&(ucp_mem_map_params_t){
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, .address = operand, .length = 8});
    CHECK_EQ(ucp_atomic_add64(a.ep, 1, device.address, device.rkey), UCS_ERR_UNSUPPORTED);
    withdraw(device);
    CHECK_EQ(*(uint64_t *)off_gpu(operand, 8), 0);
}

RUCX_TEST(another_vendors_memory_type_is_refused)
{
    pair_on_gpu();
    ucp_request_param_t rocm = in_memory(UCS_MEMORY_TYPE_ROCM);
    CHECK_EQ(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &rocm)), UCS_ERR_UNSUPPORTED);
    ping(&a, &b);
}
