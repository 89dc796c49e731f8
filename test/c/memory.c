/* Mapping memory, and its keys. */
#include <sys/mman.h>
#include <ucm/api/ucm.h>
#include <unistd.h>

#include "harness.h"

#define RANGE (UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH)
#define ANONYMOUS (MAP_PRIVATE | MAP_ANONYMOUS)

TEST(an_empty_range_is_mapped_and_its_key_packed)
{
    pair();
    window_t window = expose_with(&(ucp_mem_map_params_t){RANGE, NULL, 0});
    OK(finish(ucp_put_nbx(a.ep, NULL, 0, 0, window.rkey, &PLAIN)));
    OK(finish(ucp_get_nbx(a.ep, NULL, 0, 0, window.rkey, &PLAIN)));
    withdraw(window);
}

TEST(memory_is_allocated_at_a_fixed_address)
{
    pair();
    size_t size = 4 << 20;
    char *hole = mmap(NULL, 64 * size, PROT_NONE, ANONYMOUS, -1, 0),
         *wanted = hole + size - (uintptr_t)hole % size;
    munmap(hole, 64 * size);
    window_t window = expose_with(&(ucp_mem_map_params_t){RANGE | UCP_MEM_MAP_PARAM_FIELD_FLAGS, wanted, size,
                                                          UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED});
    CHECK((char *)window.bytes == wanted);
    OK(finish(ucp_put_nbx(a.ep, "fixed", 6, window.address + size - 6, window.rkey, &PLAIN)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
    CHECK(!strcmp(wanted + size - 6, "fixed"));
    withdraw(window);
}

TEST(allocated_memory_is_reached_by_pointer_over_shared_memory)
{
    pair();
    window_t window = expose(4096, true);
    void *pointer;
    ucs_status_t status = ucp_rkey_ptr(window.rkey, window.address + 10, &pointer);
    if (strcmp(getenv("UCX_TLS"), "sm")) {
        CHECK(UCS_STATUS_IS_ERR(status));
    } else {
        OK(status);
        *(char *)pointer = 42;
        CHECK_EQ(window.bytes[10], 42);
    }
    withdraw(window);
}

RUCX_TEST(what_cannot_be_mapped_is_refused)
{
    open_side(&a, NULL, NULL);
    ucp_mem_h memh;
    char *page = mmap(NULL, 4096, PROT_READ, ANONYMOUS, -1, 0);
    const uint64_t flagged = RANGE | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
#define MAP(...) ucp_mem_map(a.context, &(ucp_mem_map_params_t){__VA_ARGS__}, &memh)
    CHECK_EQ(MAP(UCP_MEM_MAP_PARAM_FIELD_ADDRESS, page), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(MAP(RANGE, NULL, 8), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(MAP(flagged, page, 8, UCP_MEM_MAP_FIXED), UCS_ERR_INVALID_PARAM);
    CHECK(UCS_STATUS_IS_ERR(MAP(flagged, page, 8, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED)));
    CHECK_EQ(MAP(RANGE | UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, page, 8, .memory_type = UCS_MEMORY_TYPE_CUDA),
             UCS_ERR_UNSUPPORTED);
    CHECK(UCS_STATUS_IS_ERR(
        MAP(RANGE | UCP_MEM_MAP_PARAM_FIELD_PROT, page, 8, .prot = UCP_MEM_MAP_PROT_REMOTE_WRITE)));
    OK(MAP(RANGE, page, 8));
    OK(ucp_mem_unmap(a.context, memh));
    munmap(page, 4096);
}

RUCX_TEST(a_key_is_packed_compared_and_checked)
{
    pair();
    window_t one = expose(64, false), other = expose(64, false);
    unsigned char *packed;
    size_t length;
    ucp_rkey_h again;
    int order, reverse;
    OK(ucp_memh_pack(one.memh, &(ucp_memh_pack_params_t){0}, (void **)&packed, &length));
    for (size_t i = 0; i < length; i++) {
        packed[i] ^= 4;
        CHECK(UCS_STATUS_IS_ERR(ucp_ep_rkey_unpack(a.ep, packed, &again)));
        packed[i] ^= 4;
    }
    OK(ucp_ep_rkey_unpack(a.ep, packed, &again));
    ucp_memh_buffer_release(packed, &(ucp_memh_buffer_release_params_t){0});

    ucp_rkey_compare_params_t params = {0};
    OK(ucp_rkey_compare(a.worker, one.rkey, again, &params, &order));
    CHECK_EQ(order, 0);
    OK(ucp_rkey_compare(a.worker, one.rkey, other.rkey, &params, &order));
    OK(ucp_rkey_compare(a.worker, other.rkey, one.rkey, &params, &reverse));
    CHECK(order * reverse < 0);
    ucp_rkey_destroy(again);
    withdraw(one);
    withdraw(other);
}

TEST(advice_is_taken_only_inside_the_mapping)
{
    pair();
    window_t window = expose(8192, true);
    ucp_mem_advise_params_t params = {UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS | UCP_MEM_ADVISE_PARAM_FIELD_LENGTH |
                                          UCP_MEM_ADVISE_PARAM_FIELD_ADVICE,
                                      window.bytes + 100, 5000, UCP_MADV_WILLNEED};
    OK(ucp_mem_advise(b.context, window.memh, &params));
    params.length = 1 << 30;
    CHECK_EQ(ucp_mem_advise(b.context, window.memh, &params), UCS_ERR_INVALID_PARAM);
    CHECK(strstr(PRINTED(ucp_mem_print_info("8k", b.context, stream)), "#"));
    withdraw(window);
}

RUCX_TEST(a_buffer_that_a_hook_reported_unmapped_is_sent_with_its_new_bytes)
{
    ucm_set_external_event(UCM_EVENT_VM_UNMAPPED);
    OK(ucm_test_external_events(UCM_EVENT_VM_UNMAPPED));
    OK(ucm_test_events(UCM_EVENT_VM_UNMAPPED));
    pair();
    char *out = mmap(NULL, LARGE, PROT_READ | PROT_WRITE, ANONYMOUS, -1, 0), *in = zeroes(LARGE);
    for (int seed = 0; seed < 3; seed++) {
        void *receive = ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT, &PLAIN);
        OK(finish(ucp_tag_send_nbx(a.ep, memcpy(out, pattern(LARGE, seed), LARGE), LARGE, 1, &PLAIN)));
        OK(finish(receive));
        CHECK(has_pattern(in, LARGE, seed));
        ucm_vm_munmap(out, LARGE);
        CHECK(mmap(out, LARGE, PROT_READ | PROT_WRITE, ANONYMOUS | MAP_FIXED, -1, 0) == out);
    }
    munmap(out, LARGE);
}
