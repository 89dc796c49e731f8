/* Running out of address space. Each test needs a process of its own, and cannot run under valgrind. */
#include <sys/resource.h>
#include <unistd.h>

#include "harness.h"

/* More than fits in what `limit_memory` leaves. */
enum { MOST = 1 << 21 };
static void *held[MOST];
static size_t count;
static char bytes[1024];

static void set_limit(rlim_t limit)
{
    struct rlimit now;
    CHECK(!getrlimit(RLIMIT_AS, &now));
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){limit ? limit : now.rlim_max, now.rlim_max}));
}

/* Leaves the process about 3 MiB. */
static void limit_memory(void)
{
    long pages;
    /* A connection may take memory until it has been used. */
    ping(&a, &b);
    ping(&b, &a);
    FILE *statm = fopen("/proc/self/statm", "r");
    CHECK(statm && fscanf(statm, "%ld", &pages) == 1);
    fclose(statm);
    set_limit(pages * getpagesize() + (3 << 20));
}

/* Runs `call`, which makes `held[count]` or gives a status, until it is refused for want of memory. */
#define EXHAUST(call) \
    do { \
        limit_memory(); \
        ucs_status_t status_; \
        while (!UCS_STATUS_IS_ERR(status_ = (call))) CHECK(++count < MOST); \
        CHECK_EQ(status_, UCS_ERR_NO_MEMORY); \
        CHECK(count > 0); \
    } while (0)

static ucs_status_t hold(ucs_status_ptr_t result)
{
    return UCS_PTR_STATUS(held[count] = result);
}

/* Lifts the limit, and checks that each operation that was taken succeeds. */
static void finish_all(void)
{
    set_limit(0);
    for (size_t i = 0; i < count; i++) OK(finish(held[i]));
    ping(&a, &b);
}

RUCX_TEST(receives_are_refused_until_some_are_freed)
{
    pair();
    EXHAUST(hold(ucp_tag_recv_nbx(a.worker, bytes, 8, count, EXACT, &PLAIN)));
    for (size_t i = 0; i < count; i++) {
        ucp_request_cancel(a.worker, held[i]);
        CHECK_EQ(finish(held[i]), UCS_ERR_CANCELED);
    }
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(a.worker, bytes, 8, 1, EXACT, &PLAIN)));
}

RUCX_TEST(receives_of_messages_that_wait_are_refused_and_leave_them_waiting)
{
    enum { LONG_SENDS = 40000 };
    static char longer[1 << 22];
    /* So that no receive can end without the sender. */
    CHECK(!setenv("UCX_RNDV_SCHEME", "am", 1));
    pair();
    for (size_t i = 0; i < LONG_SENDS; i++) ucp_request_free(ucp_tag_send_nbx(a.ep, longer, sizeof longer, 7, &PLAIN));
    ping(&a, &b);
    EXHAUST(hold(ucp_tag_recv_nbx(b.worker, longer, 8, 7, EXACT, &PLAIN)));
    set_limit(0);
    CHECK(count < LONG_SENDS);
    for (size_t i = 0; i < LONG_SENDS; i++) {
        void *receive = i < count ? held[i] : ucp_tag_recv_nbx(b.worker, longer, 8, 7, EXACT, &PLAIN);
        CHECK_EQ(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
    }
}

RUCX_TEST(sends_are_refused_and_those_that_were_taken_arrive)
{
    pair();
    EXHAUST(hold(ucp_tag_send_nbx(a.ep, bytes, 64, 1, &PLAIN)));
    set_limit(0);
    for (size_t i = 0; i < count; i++) OK(finish(ucp_tag_recv_nbx(b.worker, bytes, 64, 1, EXACT, &PLAIN)));
    finish_all();
}

RUCX_TEST(stream_sends_are_refused_and_those_that_were_taken_arrive)
{
    pair();
    EXHAUST(hold(ucp_stream_send_nbx(a.ep, bytes, 64, &PLAIN)));
    set_limit(0);
    size_t length;
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    OK(finish(ucp_stream_recv_nbx(b.ep, zeroes(64 * count), 64 * count, &length, &all)));
    finish_all();
}

RUCX_TEST(gets_are_refused_and_those_that_were_taken_succeed)
{
    pair_by_messages();
    window_t window = expose(8, false);
    EXHAUST(hold(ucp_get_nbx(a.ep, bytes, 8, window.address, window.rkey, &PLAIN)));
    finish_all();
}

RUCX_TEST(mappings_are_refused_until_some_are_freed)
{
    pair();
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH, bytes, 8};
    EXHAUST(ucp_mem_map(a.context, &params, (ucp_mem_h *)held + count));
    for (size_t i = 0; i < count; i++) OK(ucp_mem_unmap(a.context, held[i]));
    OK(ucp_mem_map(a.context, &params, (ucp_mem_h *)held));
}

RUCX_TEST(keys_are_refused_until_some_are_freed)
{
    pair();
    void *packed;
    size_t length;
    OK(ucp_rkey_pack(b.context, expose(8, false).memh, &packed, &length));
    EXHAUST(ucp_ep_rkey_unpack(a.ep, packed, (ucp_rkey_h *)held + count));
    for (size_t i = 0; i < count; i++) ucp_rkey_destroy(held[i]);
    OK(ucp_ep_rkey_unpack(a.ep, packed, (ucp_rkey_h *)held));
}

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    CHECK(count < MOST && !memcmp(data, &count, sizeof count));
    held[count++] = data;
    return UCS_INPROGRESS;
}

static void flood_a_handler_that_keeps_its_data(size_t alignment)
{
    pair_with(NULL, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = alignment});
    OK(ucp_worker_set_am_recv_handler(
        b.worker, &(ucp_am_handler_param_t){UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                UCP_AM_HANDLER_PARAM_FIELD_CB,
                                            1, UCP_AM_FLAG_PERSISTENT_DATA, keep}));
    ucp_request_param_t eager = with_flags(UCP_AM_SEND_FLAG_EAGER);
    size_t sent = 0;
    limit_memory();
    for (bool is_stalled = false; !is_stalled;) {
        OK(finish(ucp_am_send_nbx(a.ep, 1, NULL, 0, memcpy(bytes, &sent, sizeof sent), sizeof bytes, &eager)));
        sent++;
        for (double end = now() + 0.5; count < sent && !(is_stalled = now() > end);) turn();
    }
    for (size_t i = 0, kept = count; i < kept; i++) ucp_am_data_release(b.worker, held[i]);
    UNTIL(count == sent);
}

RUCX_TEST(active_messages_wait_while_a_handler_holds_all_the_memory)
{
    flood_a_handler_that_keeps_its_data(1);
}

RUCX_TEST(so_do_those_that_are_copied_for_alignment)
{
    flood_a_handler_that_keeps_its_data(4096);
}
