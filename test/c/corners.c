/* Corners that ucp.h leaves in doubt. What runs on UCX too shows that both libraries answer alike. */
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

#include "harness.h"

static const ucp_request_param_t AT_ONCE = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
#define REFUSED UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE)
#define RANGE (UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH)

TEST(a_receive_that_must_end_at_once_takes_only_what_has_arrived)
{
    pair();
    char in[8];
    size_t length;
    CHECK(ucp_tag_recv_nbx(b.worker, in, 8, 1, EXACT, &AT_ONCE) == REFUSED);
    CHECK(ucp_stream_recv_nbx(b.ep, in, 8, &length, &AT_ONCE) == REFUSED);

    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, &PLAIN)));
    await_message(&b, 1);
    CHECK(!ucp_tag_recv_nbx(b.worker, in, 8, 1, EXACT, &AT_ONCE) && has_pattern(in, 8, 1));
    OK(finish(ucp_stream_send_nbx(a.ep, pattern(8, 2), 8, &PLAIN)));
    UNTIL(!ucp_stream_recv_nbx(b.ep, in, 8, &length, &AT_ONCE));
    CHECK(length == 8 && has_pattern(in, 8, 2));
}

RUCX_TEST(a_long_message_that_cannot_be_received_at_once_is_not_lost)
{
    pair();
    char *in = zeroes(LARGE);
    void *send = ucp_tag_send_sync_nbx(a.ep, pattern(LARGE, 1), LARGE, 1, &PLAIN);
    await_message(&b, 1);
    CHECK(ucp_tag_recv_nbx(b.worker, in, LARGE, 1, EXACT, &AT_ONCE) == REFUSED);
    ucp_tag_message_h message = ucp_tag_probe_nb(b.worker, 1, EXACT, 1, &(ucp_tag_recv_info_t){});
    CHECK(ucp_tag_msg_recv_nbx(b.worker, in, LARGE, message, &AT_ONCE) == REFUSED);
    OK(finish(ucp_tag_msg_recv_nbx(b.worker, in, LARGE, message, &PLAIN)));
    OK(finish(send));
    CHECK(has_pattern(in, LARGE, 1));
}

RUCX_TEST(short_puts_and_stream_sends_that_must_end_at_once_do_in_order)
{
    pair();
    for (int allocated = 0; allocated < 2; allocated++) {
        window_t window = expose(8, allocated);
        for (uint64_t word = 1, in; word <= 50; word++) {
            UNTIL(!ucp_put_nbx(a.ep, &word, 8, window.address, window.rkey, &AT_ONCE));
            OK(ucp_worker_fence(a.worker));
            UNTIL(!ucp_stream_send_nbx(a.ep, &word, 8, &AT_ONCE));
            ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
            OK(finish(ucp_stream_recv_nbx(b.ep, &in, 8, &(size_t){0}, &all)));
            CHECK(in == word && !memcmp(window.bytes, &word, 8));
        }
        CHECK_EQ(finish(ucp_put_nbx(a.ep, "x", 1, window.address + 8, window.rkey, &AT_ONCE)),
                 UCS_ERR_OUT_OF_RANGE);
        withdraw(window);
    }
}

TEST(synchronous_sends_atomics_and_flushes_need_not_end_at_once)
{
    pair();
    window_t window = expose(8, false);
    ucp_request_param_t add = with_datatype(ucp_dt_make_contig(8));
    add.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    uint64_t three = 3, in;
    OK(finish(ucp_atomic_op_nbx(a.ep, UCP_ATOMIC_OP_ADD, &three, 1, window.address, window.rkey, &add)));
    OK(finish(ucp_ep_flush_nbx(a.ep, &AT_ONCE)));
    CHECK(!memcmp(window.bytes, &three, 8));
    void *receive = ucp_tag_recv_nbx(b.worker, &in, 8, 1, EXACT, &PLAIN);
    OK(finish(ucp_tag_send_sync_nbx(a.ep, &three, 8, 1, &AT_ONCE)));
    OK(finish(receive));
    withdraw(window);
}

TEST(a_send_for_fast_completion_ends_before_its_receive_is_posted)
{
    pair();
    const size_t size = 255 << 10;
    char *in = zeroes(size);
    ucp_request_param_t fast = {.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL};
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(size, 1), size, 1, &fast)));
    OK(finish(ucp_tag_recv_nbx(b.worker, in, size, 1, EXACT, &PLAIN)));
    CHECK(has_pattern(in, size, 1));
}

RUCX_TEST(what_older_headers_call_an_unknown_memory_type_is_one)
{
    pair();
    for (int type = 5; type <= 10; type++) {
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = type};
        size_t size = type == UCS_MEMORY_TYPE_ZE_DEVICE ? 0 : 8;
        char in[8];
        OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, type), size, 1, &param)));
        OK(finish(ucp_tag_recv_nbx(b.worker, in, size, 1, EXACT, &param)));
        CHECK(has_pattern(in, size, type));
    }
}

#define HEAP ((size_t)1 << 20)

static window_t reserve_heap(void)
{
    void *heap = mmap(NULL, HEAP, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return expose_with(
        &(ucp_mem_map_params_t){RANGE | UCP_MEM_MAP_PARAM_FIELD_FLAGS, heap, HEAP, UCP_MEM_MAP_NONBLOCK});
}

static ucs_status_t put_and_flush(window_t window, size_t offset)
{
    ucs_status_t put = finish(ucp_put_nbx(a.ep, pattern(8, 1), 8, window.address + offset, window.rkey, &PLAIN));
    ucs_status_t flush = finish(ucp_ep_flush_nbx(a.ep, &PLAIN));
    return put ? put : flush;
}

TEST(a_heap_can_be_mapped_before_it_is_committed)
{
    pair();
    window_t window = reserve_heap();
    CHECK(!mprotect(window.bytes, HEAP, PROT_READ | PROT_WRITE));
    OK(put_and_flush(window, 0));
    CHECK(has_pattern(window.bytes, 8, 1));
    withdraw(window);
}

RUCX_TEST(a_put_to_pages_that_are_not_yet_committed_fails)
{
    pair_by_messages();
    window_t window = reserve_heap();
    for (size_t end = HEAP / 4; end < HEAP; end *= 2) {
        CHECK(!mprotect(window.bytes, end, PROT_READ | PROT_WRITE));
        OK(put_and_flush(window, end - 8));
        CHECK_EQ(put_and_flush(window, end - 4), UCS_ERR_INVALID_ADDR);
        CHECK(has_pattern(window.bytes + end - 8, 8, 1));
    }
    withdraw(window);
}

TEST(a_heap_can_be_mapped_without_blocking_before_all_of_it_is_there)
{
    pair();
    char *heap = mmap(NULL, HEAP, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!munmap(heap + HEAP / 2, getpagesize()));
    window_t window = expose_with(
        &(ucp_mem_map_params_t){RANGE | UCP_MEM_MAP_PARAM_FIELD_FLAGS, heap, HEAP, UCP_MEM_MAP_NONBLOCK});
    OK(put_and_flush(window, HEAP - 8));
    CHECK(has_pattern(heap + HEAP - 8, 8, 1));
    withdraw(window);
}

TEST(a_null_exported_handle_is_none_and_locking_excludes_not_blocking)
{
    pair();
    ucp_mem_map_params_t params = {RANGE | UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER, zeroes(8), 8};
    withdraw(expose_with(&params));
    params.field_mask = RANGE | UCP_MEM_MAP_PARAM_FIELD_FLAGS;
    params.flags = UCP_MEM_MAP_LOCK | UCP_MEM_MAP_NONBLOCK;
    CHECK_EQ(ucp_mem_map(a.context, &params, &(ucp_mem_h){0}), UCS_ERR_INVALID_PARAM);
}

static const ucp_params_t SLEEPY = {UCP_PARAM_FIELD_FEATURES, ALL_FEATURES | UCP_FEATURE_WAKEUP};

TEST(a_worker_in_the_clients_epoll_set_has_no_descriptor_of_its_own)
{
    open_side(&a, &SLEEPY, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_EVENT_FD, .event_fd = epoll_create1(0)});
    CHECK_EQ(ucp_worker_get_efd(a.worker, &(int){0}), UCS_ERR_UNSUPPORTED);
}

/* Runs `body` on a thread, which is to end inside a call. */
static void end_thread_in(void *(*body)(void *))
{
    pthread_t thread;
    void *result;
    CHECK(!pthread_create(&thread, NULL, body, NULL) && !pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
}

static void exit_on_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *arg)
{
    seen.request = request;
    pthread_exit(PTHREAD_CANCELED);
}

static const ucp_request_param_t EXITS = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                          .cb.recv = exit_on_receive};

static void *exit_in_progress(void *unused)
{
    ucp_tag_recv_nbx(b.worker, NULL, 0, 1, EXACT, &EXITS);
    finish(ucp_tag_send_nbx(a.ep, NULL, 0, 1, &PLAIN));
    UNTIL(false);
    return NULL;
}

static void *exit_in_post(void *unused)
{
    finish(ucp_tag_send_nbx(a.ep, NULL, 0, 1, &PLAIN));
    await_message(&b, 1);
    return ucp_tag_recv_nbx(b.worker, NULL, 0, 1, EXACT, &EXITS);
}

static void *exit_in_cancel(void *unused)
{
    ucp_request_cancel(b.worker, ucp_tag_recv_nbx(b.worker, NULL, 0, 1, EXACT, &EXITS));
    return NULL;
}

static ucs_status_t be_cancelled(void *arg, const void *header, size_t header_length, void *data, size_t length,
                                 const ucp_am_recv_param_t *param)
{
    pthread_cancel(pthread_self());
    pthread_testcancel();
    return UCS_OK;
}

static void *cancel_in_handler(void *unused)
{
    ucp_am_handler_param_t handler = {UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .cb = be_cancelled};
    OK(ucp_worker_set_am_recv_handler(b.worker, &handler));
    UNTIL((ucp_am_send_nbx(a.ep, 0, NULL, 0, NULL, 0, &AT_ONCE) != REFUSED));
    UNTIL(false);
    return NULL;
}

static void *cancel_in_wait(void *unused)
{
    for (;;) {
        while (ucp_worker_progress(b.worker)) continue;
        pthread_cancel(pthread_self());
        ucp_worker_wait(b.worker);
    }
    return NULL;
}

static void *cancel_in_other_calls(void *unused)
{
    pthread_cancel(pthread_self());
    ucp_context_h context;
    OK(ucp_init(&SLEEPY, NULL, &context));
    ucp_cleanup(context);
    ucp_worker_arm(b.worker);
    for (;;) ucp_worker_progress(b.worker);
    return NULL;
}

RUCX_TEST(a_thread_that_ends_inside_a_call_leaves_its_worker_usable)
{
    pair_with(&SLEEPY, &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI});
    void *(*const bodies[])(void *) = {exit_in_progress, exit_in_post, exit_in_cancel};
    for (int i = 0; i < 3; i++) {
        ping(&a, &b);
        end_thread_in(bodies[i]);
        ucp_request_free(seen.request);
    }
    end_thread_in(cancel_in_handler);
    ping(&a, &b);
    end_thread_in(cancel_in_other_calls);
    end_thread_in(cancel_in_wait);
    ping(&a, &b);
    UNTIL(ucp_worker_arm(b.worker) == UCS_OK);
}

TEST(transports_that_do_not_exist_are_refused_only_when_a_context_is_made)
{
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", "abcd"));
    CHECK_EQ(ucp_init(&SLEEPY, config, &(ucp_context_h){0}), UCS_ERR_NO_DEVICE);
    ucp_config_release(config);
}

TEST(endpoints_to_their_own_worker_without_loopback_pair_up)
{
    open_side(&a, NULL, NULL);
    ucp_worker_attr_t attr = {UCP_WORKER_ATTR_FIELD_ADDRESS};
    OK(ucp_worker_query(a.worker, &attr));
    ucp_ep_params_t params = {UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_FLAGS, attr.address,
                              .flags = UCP_EP_PARAMS_FLAGS_NO_LOOPBACK};
    ucp_ep_h eps[4];
    for (int i = 0; i < 4; i++) OK(ucp_ep_create(a.worker, &params, &eps[i]));
    ucp_worker_release_address(a.worker, attr.address);
    for (int i = 0; i < 4; i++) OK(finish(ucp_stream_send_nbx(eps[i], &"0123"[i], 1, &PLAIN)));
    char in[5] = "";
    for (int i = 0; i < 4; i++) OK(finish(ucp_stream_recv_nbx(eps[i], &in[i], 1, &(size_t){0}, &PLAIN)));
    CHECK(!strcmp(in, "1032"));
    for (int i = 0; i < 4; i++) OK(finish(ucp_ep_close_nbx(eps[i], &PLAIN)));
}
