/* Tagged messages. */
#include "harness.h"

TEST(messages_arrive_whether_the_receive_comes_before_or_after)
{
    pair();
    EACH_SIZE(size)
        for (int early = 0; early < 2; early++) {
            char *in = zeroes(size + 5);
            void *receive = early ? NULL : ucp_tag_recv_nb(b.worker, in, size + 5, BYTES, 9, EXACT, on_recv);
            seen_t sent = {0};
            ucp_request_param_t param = send_into(&sent);
            void *send = ucp_tag_send_nbx(a.ep, pattern(size, 3), size, 9, &param);
            if (early)
                await_message(&b, 9),
                    receive = ucp_tag_recv_nb(b.worker, in, size + 5, BYTES, 9, EXACT, on_recv);
            OK(finish(receive));
            OK(finish(send));
            CHECK(seen.info.length == size && has_pattern(in, size, 3) && !in[size]);
            CHECK_EQ(sent.calls, send != NULL);
        }
}

TEST(each_length_of_a_few_lines_arrives_whole_in_bytes_and_in_words)
{
    pair();
    for (size_t width = 1; width <= 4; width *= 4)
        for (size_t size = 0; size <= 300; size += width) {
            ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE,
                                         .datatype = ucp_dt_make_contig(width)};
            char *in = zeroes(size + 1);
            void *receive = ucp_tag_recv_nb(b.worker, in, size + 1, BYTES, 9, EXACT, on_recv);
            OK(finish(ucp_tag_send_nbx(a.ep, pattern(size, 7), size / width, 9, &param)));
            OK(finish(receive));
            CHECK(seen.info.length == size && has_pattern(in, size, 7) && !in[size]);
        }
}

TEST(the_receive_posted_first_wins_whatever_its_mask)
{
    pair();
    int in[3], out[3] = {10, 11, 12};
    ucp_tag_t masks[3] = {0xff00, EXACT, 0};
    void *requests[6];
    for (int i = 0; i < 3; i++)
        requests[i] = ucp_tag_recv_nbx(b.worker, in + i, sizeof *in, 0x1234, masks[i], &PLAIN);
    for (int i = 0; i < 3; i++)
        requests[3 + i] = ucp_tag_send_nb(a.ep, out + i, 1, ucp_dt_make_contig(4), 0x1234, on_send);
    for (int i = 0; i < 6; i++) OK(finish(requests[i]));
    CHECK(!memcmp(in, out, sizeof in));
}

TEST(a_synchronous_send_waits_for_its_receive)
{
    pair();
    EACH_SIZE(size) {
        char *in = zeroes(size);
        seen.calls = 0;
        void *older = ucp_tag_send_sync_nb(a.ep, pattern(size, 1), size, BYTES, 1, on_send);
        void *newer = ucp_tag_send_sync_nbx(a.ep, pattern(size, 2), size, 2, &PLAIN);
        await_message(&b, 2);
        settle();
        CHECK(!ucp_request_is_completed(older) && !ucp_request_is_completed(newer));
        for (int tag = 1; tag <= 2; tag++) {
            OK(finish(ucp_tag_recv_nbx(b.worker, in, size, tag, EXACT, &PLAIN)));
            OK(finish(tag == 1 ? older : newer));
            CHECK(has_pattern(in, size, tag) && seen.calls == 1);
        }
    }
}

TEST(a_message_that_a_probe_removed_goes_only_to_its_own_receive)
{
    pair();
    EACH_SIZE(size)
        for (int older = 0; older < 2; older++) {
            ucp_tag_recv_info_t info;
            ucp_tag_message_h message;
            char *in = zeroes(size);
            void *send = ucp_tag_send_nbx(a.ep, pattern(size, 4), size, 0x71, &PLAIN);
            UNTIL((message = ucp_tag_probe_nb(b.worker, 1, 0xf, 1, &info)));
            CHECK(info.sender_tag == 0x71 && info.length == size);
            CHECK(!ucp_tag_probe_nb(b.worker, 0, 0, 0, &info));
            seen.calls = 0;
            OK(finish(older ? ucp_tag_msg_recv_nb(b.worker, in, size, BYTES, message, on_recv)
                            : ucp_tag_msg_recv_nbx(b.worker, in, size, message, &PLAIN)));
            OK(finish(send));
            CHECK(has_pattern(in, size, 4) && seen.calls == older);
        }
}

RUCX_TEST(a_worker_sends_to_itself)
{
    open_side(&a, NULL, NULL);
    connect_to(&a, a.worker);
    ping(&a, &a);
}

TEST(a_flood_arrives_in_order)
{
    enum { COUNT = 3000 };
    pair();
    int *out = zeroes(COUNT * sizeof(int)), in;
    void **sends = zeroes(COUNT * sizeof *sends);
    for (int i = 0; i < COUNT; i++)
        out[i] = i, sends[i] = ucp_tag_send_nbx(a.ep, out + i, sizeof *out, 1, &PLAIN);
    for (int i = 0; i < COUNT; i++) {
        OK(finish(ucp_tag_recv_nbx(b.worker, &in, sizeof in, 1, EXACT, &PLAIN)));
        CHECK_EQ(in, i);
    }
    for (int i = 0; i < COUNT; i++) OK(finish(sends[i]));
}

TEST(a_buffer_is_sent_from_the_middle_of_its_mapping)
{
    pair();
    window_t window = expose(LARGE + 9, false);
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMH, .memh = window.memh};
    EACH_SIZE(size) {
        char *in = zeroes(size);
        void *receive = ucp_tag_recv_nbx(a.worker, in, size, 1, EXACT, &PLAIN);
        OK(finish(ucp_tag_send_nbx(b.ep, memcpy(window.bytes + 1, pattern(size, 6), size), size, 1, &param)));
        OK(finish(receive));
        CHECK(has_pattern(in, size, 6));
    }
    withdraw(window);
}
