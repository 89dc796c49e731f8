/* Byte streams. */
#include "harness.h"

static void put(const void *bytes, size_t size)
{
    OK(finish(ucp_stream_send_nbx(a.ep, bytes, size, &PLAIN)));
}

/* Receives on `b`, and gives the length that came. */
static size_t get(void *into, size_t count, ucp_datatype_t datatype, uint32_t flags)
{
    size_t length = 0;
    ucp_request_param_t param = length_into(&seen);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_FLAGS;
    param.datatype = datatype;
    param.flags = flags;
    void *request = ucp_stream_recv_nbx(b.ep, into, count, &length, &param);
    if (!request) return length;
    CHECK(UCS_PTR_IS_PTR(request));
    UNTIL(ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
    OK(finish(request));
    CHECK_EQ(seen.info.length, length);
    return length;
}

TEST(bytes_arrive_in_order_however_they_are_cut)
{
    pair();
    char *out = pattern(LARGE, 1), *in = zeroes(LARGE);
    void *first = ucp_stream_send_nbx(a.ep, out, 5, &PLAIN);
    void *second = ucp_stream_send_nb(a.ep, out + 5, LARGE - 5, BYTES, on_send, 0);
    CHECK_EQ(get(in, 70001, BYTES, UCP_STREAM_RECV_FLAG_WAITALL), 70001);
    for (size_t have = 70001; have < LARGE;) have += get(in + have, LARGE - have, BYTES, 0);
    OK(finish(first));
    OK(finish(second));
    CHECK(has_pattern(in, LARGE, 1));
}

TEST(a_receive_takes_whole_elements)
{
    pair();
    char *out = pattern(16, 1), in[32];
    put(out, 11);
    settle();
    CHECK_EQ(get(in, 4, ucp_dt_make_contig(8), 0), 8);
    put(out + 11, 5);
    CHECK_EQ(get(in + 8, 3, ucp_dt_make_contig(8), 0), 8);
    CHECK(has_pattern(in, 16, 1));
}

static void on_stream(void *request, ucs_status_t status, size_t length)
{
    on_send(request, status);
    seen.info.length = length;
}

TEST(the_older_receive_waits_for_all_if_asked)
{
    pair();
    char *out = pattern(10, 2), in[10];
    size_t length;
    ucp_dt_iov_t iov[2] = {{in, 3}, {in + 3, 7}};
    void *request =
        ucp_stream_recv_nb(b.ep, iov, 2, ucp_dt_make_iov(), on_stream, &length, UCP_STREAM_RECV_FLAG_WAITALL);
    put(out, 6);
    ping(&a, &b);
    CHECK_EQ(seen.calls, 0);
    put(out + 6, 4);
    OK(finish(request));
    CHECK(seen.calls == 1 && seen.info.length == 10 && has_pattern(in, 10, 2));
}

TEST(polling_finds_the_endpoint_and_its_data_is_lent)
{
    pair();
    ucp_stream_poll_ep_t ready[2];
    size_t length, have = 0;
    char in[100];
    CHECK(!ucp_stream_worker_poll(b.worker, ready, 2, 0) && !ucp_stream_recv_data_nb(b.ep, &length));
    put(pattern(100, 3), 100);
    UNTIL(ucp_stream_worker_poll(b.worker, ready, 2, 0) == 1);
    CHECK(ready[0].ep == b.ep);
    while (have < 100) {
        void *data;
        UNTIL((data = ucp_stream_recv_data_nb(b.ep, &length)));
        CHECK(UCS_PTR_IS_PTR(data) && have + length <= 100);
        memcpy(in + have, data, length);
        have += length;
        ucp_stream_data_release(b.ep, data);
    }
    CHECK(has_pattern(in, 100, 3) && !ucp_stream_worker_poll(b.worker, ready, 2, 0));
}

/* The one endpoint that a poll names, or null. */
static ucp_ep_h polled(void)
{
    ucp_stream_poll_ep_t ready;
    return ucp_stream_worker_poll(b.worker, &ready, 1, 0) == 1 ? ready.ep : NULL;
}

TEST(polling_names_each_endpoint_once_for_what_has_arrived)
{
    ucp_ep_h senders[3], receivers[3];
    pair();
    for (int i = 0; i < 3; i++) {
        connect_to(&a, b.worker);
        connect_to(&b, a.worker);
        senders[i] = a.ep;
        receivers[i] = b.ep;
    }
    for (int round = 0; round < 2; round++) {
        for (int i = 2; i >= 0; i--) {
            a.ep = senders[i];
            put("ab", 2);
            put("cd", 2);
            ping(&a, &b);
        }
        for (int i = 2; i >= 0; i--) CHECK(polled() == receivers[i]);
        CHECK(!polled());
    }
}

TEST(polling_names_an_endpoint_whose_bytes_came_before_it_was_made)
{
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    connect_to(&a, b.worker);
    put("ab", 2);
    ping(&a, &b);
    CHECK(!polled());
    connect_to(&b, a.worker);
    CHECK(polled() == b.ep && !polled());
}

RUCX_TEST(polling_names_an_endpoint_again_after_a_receive_that_left_bytes_and_never_a_closed_one)
{
    pair();
    put("abc", 3);
    UNTIL(polled() == b.ep);
    CHECK_EQ(get(zeroes(1), 1, BYTES, 0), 1);
    CHECK(polled() == b.ep && !polled());
    CHECK_EQ(get(zeroes(1), 1, BYTES, 0), 1);
    OK(finish(ucp_ep_close_nbx(b.ep, &PLAIN)));
    CHECK(!polled());
}

TEST(closing_an_endpoint_ends_its_receives)
{
    pair();
    size_t length;
    void *request = ucp_stream_recv_nb(b.ep, zeroes(8), 8, BYTES, on_stream, &length, 0);
    OK(finish(ucp_ep_close_nbx(b.ep, &PLAIN)));
    CHECK_EQ(finish(request), UCS_ERR_CANCELED);
    CHECK_EQ(seen.calls, 1);
}

TEST(no_receive_is_written_once_its_endpoint_is_closed)
{
    enum { SIZE = 3000000 };
    pair_by_messages();
    ping(&a, &b);
    OK(finish(ucp_ep_flush_nbx(b.ep, &PLAIN)));
    char *in = zeroes(SIZE), *out = memset(zeroes(SIZE), 7, SIZE);
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    void *receive = ucp_stream_recv_nbx(b.ep, in, SIZE, &(size_t){0}, &all);
    void *send = ucp_stream_send_nbx(a.ep, out, SIZE, &PLAIN);
    UNTIL(in[0]);
    OK(finish(ucp_ep_close_nbx(b.ep, &PLAIN)));
    memset(in, 0, SIZE);
    finish(receive);
    finish(send);
    CHECK(!memchr(in, 7, SIZE));
}

/* Has `a` alone see a send through. */
static void put_unseen(const void *bytes, size_t size)
{
    void *send = ucp_stream_send_nbx(a.ep, bytes, size, &PLAIN);
    while (UCS_PTR_IS_PTR(send) && ucp_request_check_status(send) == UCS_INPROGRESS) ucp_worker_progress(a.worker);
    if (UCS_PTR_IS_PTR(send)) ucp_request_free(send);
}

RUCX_TEST(receives_end_in_order_though_the_first_was_filled_between_calls)
{
    pair();
    ping(&a, &b);
    volatile char *first = zeroes(4);
    seen_t earlier = {0};
    ucp_request_param_t param = length_into(&earlier);
    void *request = ucp_stream_recv_nbx(b.ep, (char *)first, 4, &(size_t){0}, &param);
    put_unseen("abcdefghi", 9);
    for (double deadline = now() + 60; !first[3];) CHECK(now() < deadline);
    char *second = zeroes(4);
    CHECK_EQ(get(second, 4, BYTES, 0), 4);
    CHECK_EQ(earlier.calls, 1);
    CHECK(!memcmp(second, "efgh", 4));
    OK(finish(request));
}

RUCX_TEST(arming_takes_no_bytes_in)
{
    CHECK(!setenv("UCX_STAND_IN", "n", 1));
    pair_with(&(ucp_params_t){UCP_PARAM_FIELD_FEATURES, ALL_FEATURES | UCP_FEATURE_WAKEUP}, NULL);
    CHECK(!unsetenv("UCX_STAND_IN"));
    ping(&a, &b);
    for (int round = 0; round < 20; round++) {
        char *in = zeroes(4);
        void *request = ucp_stream_recv_nbx(b.ep, in, 4, &(size_t){0}, &PLAIN);
        put_unseen("abcd", 4);
        OK(ucp_worker_wait(b.worker));
        CHECK(!in[0]);
        OK(finish(request));
        CHECK(!memcmp(in, "abcd", 4));
    }
}
