/* The life of a request: its memory, its callback, and how it is freed. */
#include <alloca.h>
#include <pthread.h>
#include <sched.h>

#include "harness.h"

typedef struct {
    uint64_t mark, uses;
    char rest[300];
} area_t;
static int initialised, cleaned;

static void init_area(void *request)
{
    *(area_t *)request = (area_t){.mark = (uintptr_t)request};
    initialised++;
}

static void clean_area(void *request)
{
    CHECK_EQ(((area_t *)request)->mark, (uintptr_t)request);
    cleaned++;
}

TEST(the_clients_area_is_initialised_once_and_survives_reuse)
{
    initialised = cleaned = 0;
    pair_with(&(ucp_params_t){.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                                            UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
                              .features = UCP_FEATURE_TAG,
                              .request_size = sizeof(area_t),
                              .request_init = init_area,
                              .request_cleanup = clean_area},
              NULL);
    uint64_t most_uses = 0;
    for (int round = 0; round < 3; round++) {
        enum { COUNT = 700 };
        area_t *areas[COUNT];
        int before = initialised;
        for (int i = 0; i < COUNT; i++) {
            area_t *area = areas[i] = ucp_tag_recv_nbx(b.worker, NULL, 0, i, EXACT, &PLAIN);
            CHECK_EQ(area->mark, (uintptr_t)area);
            CHECK_EQ(area->rest[299], area->uses);
            memset(area->rest, ++area->uses, sizeof area->rest);
            if (area->uses > most_uses) most_uses = area->uses;
        }
        for (int i = 0; i < COUNT; i++) {
            OK(finish(ucp_tag_send_nbx(a.ep, NULL, 0, i, &PLAIN)));
            OK(finish(areas[i]));
        }
        CHECK(round < 2 || initialised == before);
    }
    CHECK(most_uses > 1);
    close_side(&a);
    close_side(&b);
    CHECK_EQ(cleaned, initialised);
}

static size_t header_size(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(a.context, &attr));
    return attr.request_size;
}

RUCX_TEST(the_room_before_a_request_is_small_and_aligned)
{
    pair();
    CHECK(header_size() <= 128 && header_size() % 16 == 0);
}

TEST(a_request_in_dirty_client_memory_reports_even_an_immediate_end)
{
    pair();
    size_t room = header_size();
    EACH_SIZE(size)
        for (int early = 0; early < 2; early++) {
            char *send = memset(malloc(room), 0xa5, room), *receive = memset(malloc(room), 0xff, room);
            char *in = zeroes(size);
            ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST,
                                         .request = receive + room};
            ucp_tag_recv_info_t info;
            if (!early) ucp_tag_recv_nbx(b.worker, in, size, 5, 0xf, &param);
            ucs_status_t sent = ucp_tag_send_nbr(a.ep, pattern(size, 1), size, BYTES, 0x35, send + room);
            if (early) await_message(&b, 0x35), ucp_tag_recv_nbx(b.worker, in, size, 5, 0xf, &param);

            UNTIL(ucp_request_test(receive + room, &info) != UCS_INPROGRESS);
            OK(ucp_tag_recv_request_test(receive + room, &info));
            free(receive);
            CHECK(info.sender_tag == 0x35 && info.length == size && has_pattern(in, size, 1));
            UNTIL(sent != UCS_INPROGRESS || (sent = ucp_request_check_status(send + room)) != UCS_INPROGRESS);
            free(send);
            OK(sent);
        }
}

TEST(the_older_receive_into_client_memory_is_polled)
{
    pair();
    char *request = (char *)alloca(header_size()) + header_size(), in[8];
    ucp_tag_recv_info_t info;
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, &PLAIN)));
    await_message(&b, 1);
    CHECK(!UCS_STATUS_IS_ERR(ucp_tag_recv_nbr(b.worker, in, 8, BYTES, 1, EXACT, request)));
    OK(ucp_tag_recv_request_test(request, &info));
    CHECK(info.length == 8 && has_pattern(in, 8, 1));
}

TEST(freeing_a_pending_request_drops_its_callback_but_releasing_keeps_it)
{
    pair();
    char *freed = zeroes(8), *released = zeroes(8);
    ucp_request_free(ucp_tag_recv_nb(b.worker, freed, 8, BYTES, 1, EXACT, on_recv));
    ucp_request_release(ucp_tag_recv_nb(b.worker, released, 8, BYTES, 2, EXACT, on_recv));
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, &PLAIN)));
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 2), 8, 2, &PLAIN)));
    ping(&a, &b);
    CHECK(has_pattern(freed, 8, 1) && has_pattern(released, 8, 2));
    CHECK(seen.calls == 1 && seen.info.sender_tag == 2);
}

static uint64_t relayed;

static void relay(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    OK(status);
    ucp_request_free(request);
    CHECK(info->length == sizeof relayed && relayed == (uint64_t)seen.calls++);
    void *answer = ucp_tag_send_nbx(b.ep, NULL, 0, 2, &PLAIN);
    if (answer) ucp_request_free(answer);
    if (seen.calls < 50) ucp_tag_recv_nb(b.worker, &relayed, sizeof relayed, BYTES, 1, EXACT, relay);
}

TEST(a_callback_frees_its_request_and_posts_more)
{
    pair();
    for (uint64_t i = 0; i < 50; i++) {
        if (i == 25) {
            ping(&a, &b);
            ucp_tag_recv_nb(b.worker, &relayed, sizeof relayed, BYTES, 1, EXACT, relay);
            CHECK_EQ(seen.calls, 25);
        }
        OK(finish(ucp_tag_send_nbx(a.ep, &i, sizeof i, 1, &PLAIN)));
    }
    for (int i = 0; i < 50; i++) OK(finish(ucp_tag_recv_nbx(a.worker, NULL, 0, 2, EXACT, &PLAIN)));
    CHECK_EQ(seen.calls, 50);
}

TEST(each_form_of_receive_ends_in_its_own_way_when_the_message_has_arrived)
{
    pair();
    char in[8];
    for (int tag = 1; tag <= 3; tag++) OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, tag), 8, tag, &PLAIN)));
    await_message(&b, 3);

    void *request = ucp_tag_recv_nb(b.worker, in, 8, BYTES, 1, EXACT, on_recv);
    CHECK(seen.calls == 1 && seen.request == request && seen.info.length == 8 && has_pattern(in, 8, 1));
    CHECK(ucp_request_is_completed(request));
    ucp_request_free(request);

    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t param = recv_into(&seen);
    param.op_attr_mask |= UCP_OP_ATTR_FIELD_RECV_INFO;
    param.recv_info.tag_info = &info;
    CHECK(!ucp_tag_recv_nbx(b.worker, in, 8, 2, EXACT, &param));
    CHECK(seen.calls == 1 && info.sender_tag == 2 && info.length == 8 && has_pattern(in, 8, 2));

    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    request = ucp_tag_recv_nbx(b.worker, in, 8, 3, EXACT, &param);
    CHECK(seen.calls == 2 && seen.request == request && seen.info.sender_tag == 3 && has_pattern(in, 8, 3));
    OK(finish(request));
}

TEST(a_send_that_may_not_end_at_once_returns_a_request_and_calls_back)
{
    pair();
    ucp_request_param_t param = send_into(&seen);
    param.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
    void *request = ucp_tag_send_nbx(a.ep, "x", 1, 1, &param);
    CHECK(UCS_PTR_IS_PTR(request));
    OK(finish(request));
    CHECK(seen.calls == 1 && seen.request == request && seen.status == UCS_OK);
    OK(finish(ucp_tag_recv_nbx(b.worker, zeroes(1), 1, 1, EXACT, &PLAIN)));
}

TEST(a_send_that_must_end_at_once_and_cannot_sends_nothing)
{
    pair();
    ucp_tag_recv_info_t info;
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    CHECK_EQ(UCS_PTR_STATUS(ucp_tag_send_nbx(a.ep, zeroes(LARGE), LARGE, 1, &param)), UCS_ERR_NO_RESOURCE);
    ping(&a, &b);
    CHECK(!ucp_tag_probe_nb(b.worker, 1, EXACT, 0, &info));
}

RUCX_TEST(a_short_send_that_must_end_at_once_does)
{
    pair();
    char *out = pattern(8, 1), in[8];
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL};
    void *answer;
    UNTIL((answer = ucp_tag_send_nbx(a.ep, out, 8, 1, &param)) != UCS_STATUS_PTR(UCS_ERR_NO_RESOURCE));
    CHECK(!answer);
    OK(finish(ucp_tag_recv_nbx(b.worker, in, 8, 1, EXACT, &PLAIN)));
    CHECK(has_pattern(in, 8, 1));
}

TEST(cancelling_a_receive_calls_back_at_once)
{
    pair();
    char in[8];
    void *request = ucp_tag_recv_nb(b.worker, in, 8, BYTES, 1, EXACT, on_recv);
    ucp_request_cancel(b.worker, request);
    CHECK(seen.calls == 1 && seen.status == UCS_ERR_CANCELED);
    ucp_request_cancel(b.worker, request);
    CHECK_EQ(finish(request), UCS_ERR_CANCELED);
    CHECK_EQ(seen.calls, 1);
}

TEST(cancelling_a_send_leaves_its_message_to_be_received)
{
    pair();
    void *send = ucp_tag_send_sync_nbx(a.ep, "x", 1, 1, &PLAIN);
    await_message(&b, 1);
    ucp_request_cancel(a.worker, send);
    settle();
    OK(finish(ucp_tag_recv_nbx(b.worker, zeroes(1), 1, 1, EXACT, &PLAIN)));
    OK(finish(send));
}

static void cancel_the_other(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *other)
{
    ucp_request_cancel(b.worker, other);
    CHECK(seen.calls == 1 && seen.request == other);
}

TEST(cancelling_runs_no_other_callback)
{
    pair();
    ucp_request_param_t param = recv_into(ucp_tag_recv_nb(b.worker, NULL, 0, BYTES, 9, EXACT, on_recv));
    param.cb.recv = cancel_the_other;
    void *first = ucp_tag_recv_nbx(b.worker, NULL, 0, 1, EXACT, &param);
    void *second = ucp_tag_recv_nb(b.worker, NULL, 0, BYTES, 2, EXACT, on_recv);
    void *sends[2] = {ucp_tag_send_nbx(a.ep, NULL, 0, 1, &PLAIN), ucp_tag_send_nbx(a.ep, NULL, 0, 2, &PLAIN)};
    OK(finish(sends[0]));
    OK(finish(sends[1]));
    OK(finish(first));
    OK(finish(second));
    CHECK_EQ(finish(param.user_data), UCS_ERR_CANCELED);
}

TEST(truncation_reports_the_senders_tag_and_whole_length)
{
    pair();
    EACH_SIZE(size)
        for (int early = 0; size && early < 2; early++) {
            char *in = zeroes(size);
            void *receive = early ? NULL : ucp_tag_recv_nb(b.worker, in, size - 1, BYTES, 0, 0, on_recv);
            void *send = ucp_tag_send_nbx(a.ep, pattern(size, 1), size, 77, &PLAIN);
            if (early)
                await_message(&b, 77),
                    receive = ucp_tag_recv_nb(b.worker, in, size - 1, BYTES, 0, 0, on_recv);
            CHECK_EQ(finish(receive), UCS_ERR_MESSAGE_TRUNCATED);
            CHECK(seen.status == UCS_ERR_MESSAGE_TRUNCATED && seen.info.sender_tag == 77 && !in[size - 1]);
            CHECK_EQ(seen.info.length, size);
            OK(finish(send));
            ping(&a, &b);
        }
}

static void *watch(void *request)
{
    while (ucp_request_check_status(request) == UCS_INPROGRESS) sched_yield();
    return UCS_STATUS_PTR(ucp_request_check_status(request));
}

static void *check_once(void *request)
{
    return UCS_STATUS_PTR(ucp_request_check_status(request));
}

static void check_from_another_thread(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    /* The worker's lock is held here, so a check that took it would never return. */
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, check_once, request) && !pthread_join(thread, NULL));
    on_recv(request, status, info);
}

TEST(a_status_is_checked_from_any_thread_without_a_lock)
{
    pair_with(NULL, &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                           .thread_mode = UCS_THREAD_MODE_MULTI});
    char in[8];
    void *request = ucp_tag_recv_nb(b.worker, in, 8, BYTES, 1, EXACT, check_from_another_thread), *status;
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, watch, request));
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, &PLAIN)));
    UNTIL(seen.calls);
    CHECK(!pthread_join(thread, &status) && !status && has_pattern(in, 8, 1));
    ucp_request_free(request);
}

RUCX_TEST(a_request_describes_itself)
{
    pair();
    char text[256] = "", tiny[4];
    void *request = ucp_tag_recv_nbx(b.worker, NULL, 0, 1, EXACT, &PLAIN);
    ucp_request_attr_t attr = {.field_mask = UCP_REQUEST_ATTR_FIELD_INFO_STRING, .debug_string = text};
    CHECK_EQ(ucp_request_query(request, &attr), UCS_ERR_INVALID_PARAM);
    attr.field_mask |= UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE | UCP_REQUEST_ATTR_FIELD_STATUS;
    attr.debug_string_size = sizeof text;
    OK(ucp_request_query(request, &attr));
    CHECK(attr.status == UCS_INPROGRESS && strstr(text, "tag receive"));
    attr.debug_string = tiny;
    attr.debug_string_size = sizeof tiny;
    OK(ucp_request_query(request, &attr));
    CHECK_EQ(strlen(tiny), 3);
    ucp_request_cancel(b.worker, request);
    ucp_request_free(request);
}

/* Long runs of idle calls take a path of their own, whose stages repeat within so many. */
RUCX_TEST(progress_finds_a_message_at_once_after_any_number_of_idle_ones)
{
    enum { MOST_IDLE = 700 };
    char *transports = strcpy(zeroes(64), getenv("UCX_TLS"));
    CHECK(!setenv("UCX_TLS", "sm", 1));
    pair_by_messages();
    CHECK(!setenv("UCX_TLS", transports, 1));
    ping(&a, &b);
    settle();
    /* The first messages come through the queue, and the rest through a ring. */
    for (int idle = MOST_IDLE; idle >= 0; idle--) {
        int found = -1;
        void *request = ucp_tag_recv_nbx(b.worker, &found, sizeof found, 1, EXACT, &PLAIN);
        for (int call = 0; call < idle; call++) ucp_worker_progress(b.worker);
        CHECK(ucp_tag_send_nbx(a.ep, &idle, sizeof idle, 1, &PLAIN) == NULL);
        /* A change of ring can take one of its own. */
        for (int call = 0; call < 2 && found != idle; call++) ucp_worker_progress(b.worker);
        CHECK_EQ(found, idle);
        OK(finish(request));
        ucp_worker_progress(a.worker);
    }
}
