/* Addresses, and making, querying and closing endpoints. */
#include "harness.h"

static ucp_worker_attr_t address_of(side_t *side, uint32_t flags)
{
    ucp_worker_attr_t attr = {.field_mask =
                                  UCP_WORKER_ATTR_FIELD_ADDRESS | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS,
                              .address_flags = flags};
    OK(ucp_worker_query(side->worker, &attr));
    return attr;
}

static ucs_status_t create(side_t *side, ucp_ep_params_t params, const void *address)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
    params.address = address;
    return ucp_ep_create(side->worker, &params, &side->ep);
}

static uint64_t uid_in(ucp_address_t *address)
{
    ucp_worker_address_attr_t attr = {.field_mask = UCP_WORKER_ADDRESS_ATTR_FIELD_UID};
    OK(ucp_worker_address_query(address, &attr));
    return attr.worker_uid;
}

TEST(an_address_is_short_and_may_be_padded_and_freed_at_once)
{
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    ucp_worker_attr_t whole = address_of(&b, 0), net = address_of(&b, UCP_WORKER_ADDRESS_FLAG_NET_ONLY);
    CHECK(whole.address_length <= 4096 && net.address_length <= whole.address_length);
    CHECK_EQ(uid_in(whole.address), uid_in(net.address));

    char *padded = memcpy(memset(malloc(4096), 0x5a, 4096), whole.address, whole.address_length);
    ucp_worker_release_address(b.worker, whole.address);
    ucp_worker_release_address(b.worker, net.address);
    OK(create(&a, (ucp_ep_params_t){0}, padded));
    free(memset(padded, 0, 4096));
    ping(&a, &b);
}

RUCX_TEST(an_address_with_any_bit_flipped_is_refused)
{
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    ucp_worker_attr_t attr = address_of(&b, 0);
    unsigned char *bytes = (unsigned char *)attr.address;
    for (size_t i = 0; i < attr.address_length; i++) {
        bytes[i] ^= 1 << i % 8;
        CHECK_EQ(create(&a, (ucp_ep_params_t){0}, bytes), UCS_ERR_INVALID_ADDR);
        bytes[i] ^= 1 << i % 8;
    }
    ucp_worker_release_address(b.worker, attr.address);
}

TEST(things_answer_to_their_names)
{
    open_side(
        &a, &(ucp_params_t){UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_NAME, UCP_FEATURE_TAG, .name = "ctx"},
        &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_NAME,
                               .name = "a name that is longer than the room for it"});
    open_side(&b, NULL, NULL);
    ucp_context_attr_t context = {UCP_ATTR_FIELD_NAME | UCP_ATTR_FIELD_MEMORY_TYPES};
    ucp_worker_attr_t worker = {UCP_WORKER_ATTR_FIELD_NAME};
    OK(ucp_context_query(a.context, &context));
    OK(ucp_worker_query(a.worker, &worker));
    CHECK(!strcmp(context.name, "ctx") && context.memory_types & UCS_BIT(UCS_MEMORY_TYPE_HOST));
    CHECK(!strcmp(worker.name, "a name that is longer than the "));
    CHECK(strstr(PRINTED(ucp_worker_print_info(a.worker, stream)), "worker"));
}

RUCX_TEST(an_endpoint_tells_its_name_data_lanes_and_speed)
{
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    ucp_address_t *address = address_of(&b, 0).address;
    OK(create(&a,
              (ucp_ep_params_t){UCP_EP_PARAM_FIELD_NAME | UCP_EP_PARAM_FIELD_USER_DATA, .name = "ep",
                                .user_data = &b},
              address));
    ucp_worker_release_address(b.worker, address);
    ping(&a, &b);

    ucp_transport_entry_t lanes[4];
    ucp_ep_attr_t attr = {UCP_EP_ATTR_FIELD_NAME | UCP_EP_ATTR_FIELD_USER_DATA | UCP_EP_ATTR_FIELD_TRANSPORTS,
                          .transports = {lanes, 4, sizeof *lanes}};
    OK(ucp_ep_query(a.ep, &attr));
    CHECK(!strcmp(attr.name, "ep") && attr.user_data == &b && attr.transports.num_entries >= 1);
    const char *wanted = getenv("UCX_TLS");
    CHECK(strstr(strcmp(wanted, "sm") ? wanted : "shm", lanes[0].transport_name) && *lanes[0].device_name);
    CHECK(strstr(PRINTED(ucp_ep_print_info(a.ep, stream)), lanes[0].transport_name));
    attr.field_mask = UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR;
    CHECK_EQ(ucp_ep_query(a.ep, &attr), UCS_ERR_NOT_CONNECTED);

    ucp_ep_evaluate_perf_attr_t small = {UCP_EP_PERF_ATTR_FIELD_ESTIMATED_TIME}, large = small;
    OK(ucp_ep_evaluate_perf(a.ep, &(ucp_ep_evaluate_perf_param_t){UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, 8},
                            &small));
    OK(ucp_ep_evaluate_perf(
        a.ep, &(ucp_ep_evaluate_perf_param_t){UCP_EP_PERF_PARAM_FIELD_MESSAGE_SIZE, LARGE}, &large));
    CHECK(0 < small.estimated_time && small.estimated_time < large.estimated_time);
}

TEST(each_way_of_closing_first_delivers_what_was_sent)
{
    pair();
    for (int way = 0; way < 3; way++) {
        char *in = zeroes(3000);
        void *receive = ucp_tag_recv_nbx(b.worker, in, 3000, 1, EXACT, &PLAIN);
        void *send = ucp_tag_send_nbx(a.ep, pattern(3000, way), 3000, 1, &PLAIN);
        OK(finish(way == 0   ? ucp_ep_close_nbx(a.ep, &PLAIN)
                  : way == 1 ? ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FLUSH)
                             : ucp_disconnect_nb(a.ep)));
        OK(finish(send));
        OK(finish(receive));
        CHECK(has_pattern(in, 3000, way));
        connect_to(&a, b.worker);
    }
}

RUCX_TEST(the_blocking_close_needs_no_progress_from_the_peer)
{
    pair();
    char in[8];
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, &PLAIN)));
    ucp_ep_destroy(a.ep);
    OK(finish(ucp_tag_recv_nbx(b.worker, in, 8, 1, EXACT, &PLAIN)));
    CHECK(has_pattern(in, 8, 1));
}

RUCX_TEST(a_forced_close_cancels_what_waits)
{
    pair();
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    void *send = ucp_tag_send_sync_nb(a.ep, "x", 1, BYTES, 1, on_send);
    OK(finish(ucp_ep_close_nbx(a.ep, &force)));
    CHECK_EQ(finish(send), UCS_ERR_CANCELED);
    CHECK_EQ(seen.calls, 1);
}

RUCX_TEST(a_peer_that_goes_away_fails_the_endpoint_and_its_requests)
{
    open_side(&a, NULL, NULL);
    open_side(&b, NULL, NULL);
    ucp_address_t *address = address_of(&b, 0).address;
    OK(create(&a, (ucp_ep_params_t){0}, address));
    ucp_worker_release_address(b.worker, address);
    ucp_ep_params_t watched = watched_by(&a);
    OK(finish(ucp_ep_modify_nb(a.ep, &watched)));
    ping(&a, &b);

    void *send = ucp_tag_send_sync_nbx(a.ep, "x", 1, 1, &PLAIN);
    close_side(&b);
    UNTIL(a.failures);
    CHECK(UCS_STATUS_IS_ERR(a.failure) && finish(send) == a.failure);
    CHECK(UCS_STATUS_IS_ERR(finish(ucp_tag_send_nbx(a.ep, "x", 1, 1, &PLAIN))));
    finish(ucp_ep_close_nbx(a.ep, &PLAIN));
    CHECK_EQ(a.failures, 1);
}

RUCX_TEST(a_worker_is_destroyed_with_endpoints_open_and_work_outstanding)
{
    pair();
    ucp_tag_recv_nb(a.worker, zeroes(8), 8, BYTES, 1, EXACT, on_recv);
    ucp_tag_send_nb(a.ep, zeroes(LARGE), LARGE, BYTES, 2, on_send);
    OK(finish(ucp_tag_send_nbx(b.ep, "x", 1, 3, &PLAIN)));
    await_message(&a, 3);
    close_side(&a);
    settle();
    CHECK_EQ(seen.calls, 0);
}
