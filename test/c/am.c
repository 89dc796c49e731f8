/* Active messages, in the newer and the older form. */
#include "harness.h"

enum { ID = 7 };

/* The last message. Its data is kept if the library allows it and `answer` asks for it. */
static struct {
    int calls;
    char header[16];
    size_t header_length, length;
    void *data, *copy;
    uint64_t attr;
    ucp_ep_h reply_ep;
    ucs_status_t answer;
} got;

static ucs_status_t take(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    CHECK(arg == &got && header_length <= sizeof got.header);
    got.calls++;
    got.header_length = header_length;
    if (header_length) memcpy(got.header, header, header_length);
    got.data = data;
    got.length = length;
    got.attr = param->recv_attr;
    got.reply_ep = got.attr & UCP_AM_RECV_ATTR_FIELD_REPLY_EP ? param->reply_ep : NULL;
    if (length && !(got.attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) got.copy = memcpy(zeroes(length), data, length);
    return got.attr & (UCP_AM_RECV_ATTR_FLAG_DATA | UCP_AM_RECV_ATTR_FLAG_RNDV) ? got.answer : UCS_OK;
}

static void handle(side_t *side, ucp_am_recv_callback_t handler, uint32_t flags, ucs_status_t answer)
{
    got = (typeof(got)){.answer = answer};
    OK(ucp_worker_set_am_recv_handler(
        side->worker,
        &(ucp_am_handler_param_t){UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                  ID, flags | UCP_AM_FLAG_WHOLE_MSG, handler, &got}));
}

/* Sends from `a`, and returns once the handler has run. */
static void *deliver(size_t size, int seed, uint32_t flags)
{
    int before = got.calls;
    ucp_request_param_t param = with_flags(flags);
    void *send = ucp_am_send_nbx(a.ep, ID, "head", 5, pattern(size, seed), size, &param);
    CHECK(!UCS_PTR_IS_ERR(send));
    UNTIL(got.calls > before);
    CHECK(got.header_length == 5 && !strcmp(got.header, "head") && got.length == size);
    return send;
}

TEST(an_eager_message_brings_its_header_and_data)
{
    pair();
    handle(&b, take, 0, UCS_OK);
    EACH_SIZE(size) {
        OK(finish(deliver(size, 1, UCP_AM_SEND_FLAG_EAGER)));
        CHECK(!(got.attr & UCP_AM_RECV_ATTR_FLAG_RNDV) && !got.reply_ep && has_pattern(got.copy, size, 1));
    }
}

TEST(data_is_kept_past_its_callback)
{
    pair();
    handle(&b, take, UCP_AM_FLAG_PERSISTENT_DATA, UCS_INPROGRESS);
    void *kept[5];
    for (int i = 1; i < 5; i++) {
        OK(finish(deliver(SIZES[i], i, UCP_AM_SEND_FLAG_EAGER)));
        CHECK(got.attr & UCP_AM_RECV_ATTR_FLAG_DATA);
        kept[i] = got.data;
    }
    for (int i = 0; i < 300; i++) ping(&a, &b);
    for (int i = 1; i < 5; i++) CHECK(has_pattern(kept[i], SIZES[i], i));
    for (int i = 1; i < 4; i++) ucp_am_data_release(b.worker, kept[i]);

    char *in = zeroes(LARGE);
    OK(finish(ucp_am_recv_data_nbx(b.worker, kept[4], in, LARGE, &PLAIN)));
    CHECK(has_pattern(in, LARGE, 4));
}

TEST(rendezvous_data_is_fetched_after_the_callback)
{
    pair();
    handle(&b, take, 0, UCS_INPROGRESS);
    EACH_SIZE(size)
        if (size) {
            void *send = deliver(size, 2, UCP_AM_SEND_FLAG_RNDV);
            CHECK(got.attr & UCP_AM_RECV_ATTR_FLAG_RNDV);
            char *in = zeroes(size);
            ucp_request_param_t param = length_into(&seen);
            param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
            seen.calls = 0;
            void *receive = ucp_am_recv_data_nbx(b.worker, got.data, in, size, &param);
            CHECK_EQ(seen.calls, 0);
            OK(finish(receive));
            OK(finish(send));
            CHECK(seen.info.length == size && has_pattern(in, size, 2));
        }
}

static ucs_status_t fetch_at_once(void *arg, const void *header, size_t header_length, void *data,
                                  size_t length, const ucp_am_recv_param_t *param)
{
    take(arg, header, header_length, data, length, param);
    seen.request = ucp_am_recv_data_nbx(b.worker, data, got.copy = zeroes(length), length, &PLAIN);
    return got.answer;
}

TEST(rendezvous_data_is_fetched_inside_the_callback_whatever_it_then_returns)
{
    pair();
    for (ucs_status_t answer = UCS_OK; answer <= UCS_INPROGRESS; answer++) {
        handle(&b, fetch_at_once, 0, answer);
        OK(finish(deliver(LARGE, 3, UCP_AM_SEND_FLAG_RNDV)));
        OK(finish(seen.request));
        CHECK(has_pattern(got.copy, LARGE, 3));
    }
}

TEST(the_sender_hears_when_rendezvous_data_is_dropped_or_refused)
{
    pair();
    handle(&b, take, 0, UCS_OK);
    OK(finish(deliver(LARGE, 1, UCP_AM_SEND_FLAG_RNDV)));
    got.answer = UCS_ERR_REJECTED;
    CHECK_EQ(finish(deliver(LARGE, 1, UCP_AM_SEND_FLAG_RNDV)), UCS_ERR_REJECTED);
    got.answer = UCS_INPROGRESS;
    void *send = deliver(LARGE, 1, UCP_AM_SEND_FLAG_RNDV);
    ucp_am_data_release(b.worker, got.data);
    OK(finish(send));
}

TEST(the_reply_endpoint_is_the_receivers_own_if_it_made_one)
{
    pair();
    handle(&b, take, 0, UCS_OK);
    OK(finish(deliver(8, 1, UCP_AM_SEND_FLAG_REPLY)));
    CHECK(got.reply_ep == b.ep);
}

TEST(a_receiver_with_no_endpoint_can_reply)
{
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    connect_to(&a, b.worker);
    handle(&b, take, 0, UCS_OK);
    OK(finish(deliver(8, 1, UCP_AM_SEND_FLAG_REPLY)));
    CHECK((b.ep = got.reply_ep));
    ping(&b, &a);
    OK(finish(deliver(8, 1, UCP_AM_SEND_FLAG_REPLY)));
    CHECK(got.reply_ep == b.ep);
}

RUCX_TEST(data_has_the_alignment_that_the_worker_asked_for)
{
    pair_with(NULL,
              &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_AM_ALIGNMENT, .am_alignment = 64});
    handle(&b, take, 0, UCS_OK);
    for (size_t size = 3000; size < 3004; size++) {
        OK(finish(deliver(size, 1, UCP_AM_SEND_FLAG_EAGER)));
        CHECK((uintptr_t)got.data % 64 == 0 && has_pattern(got.copy, size, 1));
    }
}

RUCX_TEST(a_message_with_no_handler_is_dropped_and_a_long_header_refused)
{
    pair();
    handle(&b, take, 0, UCS_OK);
    handle(&b, NULL, 0, UCS_OK);
    ucp_request_param_t rendezvous = with_flags(UCP_AM_SEND_FLAG_RNDV);
    OK(finish(ucp_am_send_nbx(a.ep, ID, NULL, 0, "x", 1, &PLAIN)));
    CHECK(finish(ucp_am_send_nbx(a.ep, ID + 900, NULL, 0, zeroes(LARGE), LARGE, &rendezvous)) !=
          UCS_INPROGRESS);
    ping(&a, &b);
    CHECK_EQ(got.calls, 0);

    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER};
    OK(ucp_worker_query(a.worker, &attr));
    size_t length = attr.max_am_header + 1;
    CHECK_EQ(finish(ucp_am_send_nbx(a.ep, ID, zeroes(length), length, NULL, 0, &PLAIN)),
             UCS_ERR_INVALID_PARAM);
    CHECK_EQ(finish(ucp_am_send_nbx(a.ep, 1 << 16, NULL, 0, NULL, 0, &PLAIN)), UCS_ERR_INVALID_PARAM);
}

static ucs_status_t take_older(void *arg, void *data, size_t length, ucp_ep_h reply_ep, unsigned flags)
{
    ucp_am_recv_param_t param = {UCP_AM_RECV_ATTR_FIELD_REPLY_EP, reply_ep};
    if (flags & UCP_CB_PARAM_FLAG_DATA) param.recv_attr |= UCP_AM_RECV_ATTR_FLAG_DATA;
    return take(arg, NULL, 0, data, length, &param);
}

TEST(the_older_calls_carry_pieces_of_any_size_whole)
{
    pair();
    got = (typeof(got)){.answer = UCS_INPROGRESS};
    OK(ucp_worker_set_am_handler(b.worker, ID, take_older, &got, UCP_AM_FLAG_WHOLE_MSG));
    EACH_SIZE(size)
        if (size) {
            char *out = pattern(size, 5);
            ucp_dt_iov_t iov[2] = {{out, 3}, {out + 3, size - 3}};
            got.calls = 0;
            OK(finish(ucp_am_send_nb(a.ep, ID, iov, 2, ucp_dt_make_iov(), on_send, UCP_AM_SEND_REPLY)));
            UNTIL(got.calls);
            CHECK(got.length == size && got.reply_ep == b.ep && has_pattern(got.copy, size, 5));
            if (got.attr & UCP_AM_RECV_ATTR_FLAG_DATA) {
                CHECK(has_pattern(got.data, size, 5));
                ucp_am_data_release(b.worker, got.data);
            }
        }
}
