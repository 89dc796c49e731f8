/* Put, get, atomics, fence and flush, on heap memory and on the library's own. */
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "harness.h"

#define EACH_WINDOW(window, size) \
    for (int allocated = 0; allocated < 2; allocated++) \
        for (window_t window = expose(size, allocated); window.memh; withdraw(window), window.memh = NULL)

static void flush(void)
{
    OK(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)));
}

TEST(a_put_lands_by_the_flush_and_a_get_reads_it_back)
{
    pair();
    EACH_WINDOW(window, LARGE + 4)
        EACH_SIZE(size) {
            char *in = zeroes(size);
            OK(finish(ucp_put_nbx(a.ep, pattern(size, 1), size, window.address + 3, window.rkey, &PLAIN)));
            OK(finish(ucp_worker_flush_nbx(a.worker, &PLAIN)));
            CHECK(has_pattern(window.bytes + 3, size, 1) && !window.bytes[2] && !window.bytes[size + 3]);
            OK(finish(ucp_get_nbx(a.ep, in, size, window.address + 3, window.rkey, &PLAIN)));
            CHECK(has_pattern(in, size, 1));
        }
}

TEST(the_older_puts_and_gets_end_by_callback_or_by_flush)
{
    pair();
    EACH_WINDOW(window, LARGE)
        EACH_SIZE(size) {
            char *in = zeroes(size);
            CHECK(!UCS_STATUS_IS_ERR(ucp_put_nbi(a.ep, pattern(size, 2), size, window.address, window.rkey)));
            OK(finish(ucp_ep_flush_nb(a.ep, 0, on_send)));
            CHECK(!UCS_STATUS_IS_ERR(ucp_get_nbi(a.ep, in, size, window.address, window.rkey)));
            OK(finish(ucp_worker_flush_nb(a.worker, 0, on_send)));
            CHECK(has_pattern(in, size, 2));

            seen.calls = 0;
            void *put = ucp_put_nb(a.ep, pattern(size, 3), size, window.address, window.rkey, on_send);
            OK(finish(put));
            flush();
            void *get = ucp_get_nb(a.ep, in, size, window.address, window.rkey, on_send);
            OK(finish(get));
            CHECK(has_pattern(in, size, 3) && seen.calls == !!put + !!get);
        }
}

RUCX_TEST(a_put_gathers_pieces_and_scatters_a_list)
{
    pair();
    EACH_WINDOW(window, LARGE + 8) {
        char *out = pattern(LARGE, 4);
        ucp_request_param_t param = with_datatype(ucp_dt_make_iov());
        ucp_dt_iov_t iov[2] = {{out, 5}, {out + 5, 95}};
        OK(finish(ucp_put_nbx(a.ep, iov, 2, window.address, window.rkey, &param)));
        flush();
        CHECK(has_pattern(window.bytes, 100, 4));

        size_t lengths[2] = {LARGE, 8};
        ucp_dt_local_sgl_t local = {UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS,
                                    (void *[]){out, pattern(8, 5)}, lengths};
        ucp_dt_remote_sgl_t remote = {UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_LENGTHS |
                                          UCP_DT_REMOTE_SGL_FIELD_RKEYS,
                                      (uint64_t[]){window.address + 8, window.address}, lengths,
                                      (ucp_rkey_h[]){window.rkey, window.rkey}};
        param.op_attr_mask |=
            UCP_OP_ATTR_FIELD_REMOTE_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE | UCP_OP_ATTR_FIELD_REMOTE_COUNT;
        param.datatype = param.remote_datatype = ucp_dt_make_sgl();
        param.remote = &remote;
        param.remote_count = 2;
        OK(finish(ucp_put_nbx(a.ep, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &param)));
        flush();
        CHECK(has_pattern(window.bytes, 8, 5) && has_pattern(window.bytes + 8, LARGE, 4));
    }
}

static ucs_status_t put_and_flush(uint64_t address, ucp_rkey_h rkey)
{
    ucs_status_t status = finish(ucp_put_nbx(a.ep, "12345678", 8, address, rkey, &PLAIN));
    return status == UCS_OK ? finish(ucp_ep_flush_nbx(a.ep, &PLAIN)) : status;
}

RUCX_TEST(a_put_out_of_range_without_the_right_or_after_unmapping_fails_and_writes_nothing)
{
    pair();
    char *bytes = zeroes(64);
    ucp_mem_map_params_t params = {UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   bytes + 16, 16};
    window_t open = expose_with(&params);
    params.field_mask |= UCP_MEM_MAP_PARAM_FIELD_PROT;
    params.prot = UCP_MEM_MAP_PROT_LOCAL_READ | UCP_MEM_MAP_PROT_REMOTE_READ;
    window_t readable = expose_with(&params);

    CHECK(UCS_STATUS_IS_ERR(put_and_flush(open.address + 9, open.rkey)));
    CHECK(UCS_STATUS_IS_ERR(put_and_flush(open.address - 1, open.rkey)));
    CHECK(UCS_STATUS_IS_ERR(put_and_flush(readable.address, readable.rkey)));
    ping(&a, &b);
    OK(ucp_mem_unmap(b.context, open.memh));
    CHECK(UCS_STATUS_IS_ERR(put_and_flush(open.address, open.rkey)));
    CHECK(!memcmp(bytes, zeroes(64), 64));
    ucp_rkey_destroy(open.rkey);
    withdraw(readable);
}

RUCX_TEST(the_failure_of_a_get_with_no_request_is_reported_by_the_flush)
{
    pair_by_messages();
    window_t window = expose(8, false);
    OK(ucp_mem_unmap(b.context, window.memh));
    CHECK_EQ(ucp_get_nbi(a.ep, zeroes(8), 8, window.address, window.rkey), UCS_INPROGRESS);
    settle();
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_worker_flush_nbx(a.worker, &PLAIN))));
    ucp_rkey_destroy(window.rkey);
}

RUCX_TEST(so_is_it_if_both_end_in_one_round_or_an_earlier_flush_was_freed)
{
    pair_by_messages();
    ping(&a, &b);
    window_t window = expose(8, false);
    OK(ucp_mem_unmap(b.context, window.memh));
    /* On RC the refusal ends the endpoint. */
    bool goes_on = !strstr(getenv("UCX_TLS"), "rc_verbs");
    for (int frees_flush = 0; frees_flush <= goes_on; frees_flush++) {
        CHECK_EQ(ucp_get_nbi(a.ep, zeroes(8), 8, window.address, window.rkey), UCS_INPROGRESS);
        void *flush = ucp_ep_flush_nbx(a.ep, &PLAIN);
        for (int i = 0; i < 1000; i++) ucp_worker_progress(b.worker);
        if (frees_flush) {
            CHECK(UCS_PTR_IS_PTR(flush));
            ucp_request_free(flush);
            settle();
            flush = ucp_ep_flush_nbx(a.ep, &PLAIN);
        }
        CHECK(UCS_STATUS_IS_ERR(finish(flush)));
        settle();
        /* It is reported once. */
        CHECK_EQ(finish(ucp_ep_flush_nbx(a.ep, &PLAIN)) == UCS_OK, goes_on);
    }
    ucp_rkey_destroy(window.rkey);
}

RUCX_TEST(a_workers_flush_that_was_freed_leaves_its_failure_to_the_next)
{
    pair_by_messages();
    ping(&a, &b);
    window_t window = expose(8, false);
    OK(ucp_mem_unmap(b.context, window.memh));
    CHECK_EQ(ucp_get_nbi(a.ep, zeroes(8), 8, window.address, window.rkey), UCS_INPROGRESS);
    void *flush = ucp_worker_flush_nbx(a.worker, &PLAIN);
    CHECK(UCS_PTR_IS_PTR(flush));
    ucp_request_free(flush);
    settle();
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_worker_flush_nbx(a.worker, &PLAIN))));
    ucp_rkey_destroy(window.rkey);
}

RUCX_TEST(an_older_get_with_no_callback_that_was_released_fails_the_flush)
{
    pair_by_messages();
    ping(&a, &b);
    window_t window = expose(8, false);
    OK(ucp_mem_unmap(b.context, window.memh));
    void *get = ucp_get_nb(a.ep, zeroes(8), 8, window.address, window.rkey, NULL);
    CHECK(UCS_PTR_IS_PTR(get));
    ucp_request_release(get);
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_worker_flush_nbx(a.worker, &PLAIN))));
    ucp_rkey_destroy(window.rkey);
}

RUCX_TEST(a_close_reports_an_access_that_failed_with_no_request)
{
    pair_by_messages();
    window_t window = expose(8, false);
    OK(ucp_mem_unmap(b.context, window.memh));
    CHECK_EQ(ucp_get_nbi(a.ep, zeroes(8), 8, window.address, window.rkey), UCS_INPROGRESS);
    settle();
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_ep_close_nbx(a.ep, &PLAIN))));
    ucp_rkey_destroy(window.rkey);
}

TEST(a_fence_orders_puts)
{
    pair();
    EACH_WINDOW(window, LARGE) {
        void *first = ucp_put_nbx(a.ep, pattern(LARGE, 1), LARGE, window.address, window.rkey, &PLAIN);
        OK(finish(first));
        OK(ucp_worker_fence(a.worker));
        OK(finish(ucp_put_nbx(a.ep, "last", 5, window.address + LARGE - 5, window.rkey, &PLAIN)));
        flush();
        CHECK(!strcmp((char *)window.bytes + LARGE - 5, "last"));
    }
}

/* Each operation, on a word that holds 12, with the operand 10. */
static const struct {
    ucp_atomic_op_t op;
    ucp_atomic_fetch_op_t fetch;
    int post;
    uint64_t after;
} OPERATIONS[] = {
    {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_FETCH_OP_FADD, UCP_ATOMIC_POST_OP_ADD, 22},
    {UCP_ATOMIC_OP_AND, UCP_ATOMIC_FETCH_OP_FAND, UCP_ATOMIC_POST_OP_AND, 8},
    {UCP_ATOMIC_OP_OR, UCP_ATOMIC_FETCH_OP_FOR, UCP_ATOMIC_POST_OP_OR, 14},
    {UCP_ATOMIC_OP_XOR, UCP_ATOMIC_FETCH_OP_FXOR, UCP_ATOMIC_POST_OP_XOR, 6},
    {UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_FETCH_OP_SWAP, -1, 10},
    {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, -1, 12},
};

static ucs_status_t atomic(window_t window, ucp_atomic_op_t op, size_t width, uint64_t operand,
                           uint64_t *reply)
{
    ucp_request_param_t param = with_datatype(ucp_dt_make_contig(width));
    param.op_attr_mask |= reply ? UCP_OP_ATTR_FIELD_REPLY_BUFFER : 0;
    param.reply_buffer = reply;
    return finish(ucp_atomic_op_nbx(a.ep, op, &operand, 1, window.address, window.rkey, &param));
}

TEST(every_atomic_works_in_both_widths_and_every_form)
{
    enum { FETCH, OLDER_FETCH, POST, OLDER_POST };
    pair();
    EACH_WINDOW(window, 8)
        for (size_t width = 4; width <= 8; width += 4) {
            /* What lies past a 32-bit word must stay as it is. */
            uint64_t *word = (uint64_t *)window.bytes, high = width == 4 ? 0xabcdULL << 32 : 0;
            for (int i = 0; i < 6; i++)
                for (int form = FETCH; form <= (OPERATIONS[i].post < 0 ? OLDER_FETCH : OLDER_POST); form++) {
                    uint64_t old = high | 99;
                    *word = high | 12;
                    if (form == OLDER_FETCH)
                        OK(finish(ucp_atomic_fetch_nb(a.ep, OPERATIONS[i].fetch, 10, &old, width,
                                                      window.address, window.rkey, on_send)));
                    else if (form == OLDER_POST)
                        OK(ucp_atomic_post(a.ep, OPERATIONS[i].post, 10, width, window.address, window.rkey));
                    else
                        OK(atomic(window, OPERATIONS[i].op, width, 10, form == FETCH ? &old : NULL));
                    flush();
                    CHECK_EQ(*word, high | OPERATIONS[i].after);
                    CHECK_EQ(old, high | (form < POST ? 12 : 99));
                }
            uint64_t swap = 77;
            OK(atomic(window, UCP_ATOMIC_OP_CSWAP, width, 12, &swap));
            CHECK(swap == 12 && *word == (high | 77));
        }
}

RUCX_TEST(a_malformed_atomic_is_refused)
{
    pair();
    window_t window = expose(16, false);
    uint64_t old;
    CHECK_EQ(atomic(window, UCP_ATOMIC_OP_ADD, 2, 1, &old), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(atomic(window, UCP_ATOMIC_OP_LAST, 8, 1, &old), UCS_ERR_INVALID_PARAM);
    CHECK_EQ(atomic(window, UCP_ATOMIC_OP_CSWAP, 8, 1, NULL), UCS_ERR_INVALID_PARAM);
    window.address += 3;
    CHECK(UCS_STATUS_IS_ERR(atomic(window, UCP_ATOMIC_OP_ADD, 8, 1, &old)));
    CHECK(!memcmp(window.bytes, zeroes(16), 16));
    withdraw(window);
}

static atomic_bool serving;

static void *serve(void *worker)
{
    while (serving)
        if (!ucp_worker_progress(worker)) sched_yield();
    return NULL;
}

TEST(the_blocking_calls_return_when_done)
{
    pair();
    EACH_WINDOW(window, 70001) {
        pthread_t target;
        char *in = zeroes(70001);
        uint64_t at = window.address, old;
        uint32_t half;
        serving = true;
        CHECK(!pthread_create(&target, NULL, serve, b.worker));

        OK(ucp_atomic_add64(a.ep, 1ULL << 40, at, window.rkey));
        OK(ucp_atomic_add32(a.ep, 1, at + 8, window.rkey));
        OK(ucp_worker_flush(a.worker));
        CHECK(!ucp_atomic_fadd64(a.ep, 2, at, window.rkey, &old) && old == 1ULL << 40);
        CHECK(!ucp_atomic_swap64(a.ep, 5, at, window.rkey, &old) && old == (1ULL << 40) + 2);
        CHECK(!ucp_atomic_cswap64(a.ep, 5, 6, at, window.rkey, &old) && old == 5);
        CHECK(!ucp_atomic_fadd32(a.ep, 2, at + 8, window.rkey, &half) && half == 1);
        CHECK(!ucp_atomic_swap32(a.ep, 7, at + 8, window.rkey, &half) && half == 3);
        CHECK(!ucp_atomic_cswap32(a.ep, 7, 8, at + 8, window.rkey, &half) && half == 7);
        CHECK(*(uint64_t *)window.bytes == 6 && *(uint32_t *)(window.bytes + 8) == 8);

        OK(ucp_put(a.ep, pattern(70001, 1), 70001, at, window.rkey));
        OK(ucp_ep_flush(a.ep));
        OK(ucp_get(a.ep, in, 70001, at, window.rkey));
        CHECK(has_pattern(in, 70001, 1));
        serving = false;
        CHECK(!pthread_join(target, NULL));
    }
}
