/* Connecting by socket address. */
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>

#include "harness.h"

static ucp_listener_h listener;
static ucp_conn_request_h waiting;
static struct sockaddr_in bound;

static void on_connection(ucp_conn_request_h request, void *arg)
{
    *(ucp_conn_request_h *)arg = request;
}

static void on_accept(ucp_ep_h ep, void *arg)
{
    *(ucp_ep_h *)arg = ep;
}

static ucp_listener_params_t listening(uint64_t handlers)
{
    return (ucp_listener_params_t){UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | handlers,
                                   {(struct sockaddr *)&bound, sizeof bound},
                                   {on_accept, &b.ep},
                                   {on_connection, &waiting}};
}

/* Opens both sides, with `b` listening on a free port of the loopback address. */
static void serve(uint64_t handler)
{
    open_side(&a, NULL,
              &(ucp_worker_params_t){.field_mask = UCP_WORKER_PARAM_FIELD_CLIENT_ID, .client_id = 0xc11e47});
    open_side(&b, NULL, NULL);
    waiting = NULL;
    bound = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    ucp_listener_params_t params = listening(handler);
    ucp_listener_attr_t attr = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    OK(ucp_listener_create(b.worker, &params, &listener));
    OK(ucp_listener_query(listener, &attr));
    memcpy(&bound, &attr.sockaddr, sizeof bound);
    CHECK(bound.sin_port && bound.sin_addr.s_addr == htonl(INADDR_LOOPBACK));
}

static void dial_with(ucp_ep_params_t params)
{
    params.field_mask |= UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_FLAGS;
    params.flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER | UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID;
    params.sockaddr = (ucs_sock_addr_t){(struct sockaddr *)&bound, sizeof bound};
    OK(ucp_ep_create(a.worker, &params, &a.ep));
}

static void connect_client(void)
{
    dial_with(watched_by(&a));
}

static void admit_with(ucp_ep_params_t params)
{
    UNTIL(waiting);
    params.field_mask |= UCP_EP_PARAM_FIELD_CONN_REQUEST;
    params.conn_request = waiting;
    OK(ucp_ep_create(b.worker, &params, &b.ep));
}

static void admit(void)
{
    admit_with(watched_by(&b));
}

static in_port_t port_of(const struct sockaddr_storage *address)
{
    return ((const struct sockaddr_in *)address)->sin_port;
}

TEST(a_client_sends_before_it_is_accepted_and_both_ends_know_each_other)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    connect_client();
    void *early = ucp_stream_send_nbx(a.ep, "early", 6, &PLAIN);
    UNTIL(waiting);
    ucp_conn_request_attr_t client = {UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ADDR |
                                      UCP_CONN_REQUEST_ATTR_FIELD_CLIENT_ID};
    OK(ucp_conn_request_query(waiting, &client));
    CHECK(client.client_id == 0xc11e47 && client.client_address.ss_family == AF_INET);
    admit();
    ucp_listener_destroy(listener);

    char in[6];
    size_t length;
    ucp_request_param_t all = with_flags(UCP_STREAM_RECV_FLAG_WAITALL);
    OK(finish(ucp_stream_recv_nbx(b.ep, in, 6, &length, &all)));
    OK(finish(early));
    CHECK(!strcmp(in, "early"));
    ping(&a, &b);
    ping(&b, &a);

    ucp_ep_attr_t near = {UCP_EP_ATTR_FIELD_LOCAL_SOCKADDR | UCP_EP_ATTR_FIELD_REMOTE_SOCKADDR}, far = near;
    OK(ucp_ep_query(a.ep, &near));
    OK(ucp_ep_query(b.ep, &far));
    CHECK(port_of(&near.remote_sockaddr) == bound.sin_port && port_of(&far.local_sockaddr) == bound.sin_port);
    CHECK_EQ(port_of(&near.local_sockaddr), port_of(&far.remote_sockaddr));
}

static void *accept_and_receive(void *request)
{
    side_t own;
    char in[8];
    open_side(&own, NULL, NULL);
    OK(ucp_ep_create(own.worker, &(ucp_ep_params_t){UCP_EP_PARAM_FIELD_CONN_REQUEST, .conn_request = request},
                     &own.ep));
    void *receive = ucp_tag_recv_nb(own.worker, in, 8, BYTES, 1, EXACT, NULL);
    while (!ucp_request_is_completed(receive))
        if (!ucp_worker_progress(own.worker)) sched_yield();
    OK(ucp_request_check_status(receive));
    ucp_request_free(receive);
    CHECK(has_pattern(in, 8, 1));
    close_side(&own);
    return NULL;
}

RUCX_TEST(another_thread_accepts_on_its_own_worker_while_the_listeners_makes_progress)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    connect_client();
    UNTIL(waiting);
    pthread_t thread;
    CHECK(!pthread_create(&thread, NULL, accept_and_receive, waiting));
    OK(finish(ucp_tag_send_nbx(a.ep, pattern(8, 1), 8, 1, &PLAIN)));
    UNTIL(a.failures);
    CHECK(!pthread_join(thread, NULL));
    ucp_listener_destroy(listener);
}

TEST(an_accept_handler_is_given_the_endpoint)
{
    serve(UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    connect_client();
    UNTIL(b.ep);
    ping(&b, &a);
    ucp_listener_destroy(listener);
}

TEST(a_rejected_client_hears_so)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    connect_client();
    void *send = ucp_tag_send_nbx(a.ep, zeroes(LARGE), LARGE, 1, &PLAIN);
    UNTIL(waiting);
    OK(ucp_listener_reject(listener, waiting));
    UNTIL(a.failures);
    CHECK_EQ(a.failure, UCS_ERR_REJECTED);
    CHECK_EQ(finish(send), UCS_ERR_REJECTED);
    finish(ucp_ep_close_nb(a.ep, UCP_EP_CLOSE_MODE_FORCE));
    CHECK_EQ(a.failures, 1);
    ucp_listener_destroy(listener);
}

TEST(closing_one_end_tells_the_other)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    connect_client();
    admit();
    ping(&a, &b);
    void *closing = ucp_ep_close_nbx(a.ep, &PLAIN);
    UNTIL(b.failures);
    CHECK_EQ(b.failure, UCS_ERR_CONNECTION_RESET);
    finish(ucp_ep_close_nb(b.ep, UCP_EP_CLOSE_MODE_FORCE));
    OK(finish(closing));
    CHECK_EQ(a.failures, 0);
    ucp_listener_destroy(listener);
}

static void *handed;

static void note_arg(void *arg, ucp_ep_h ep, ucs_status_t status)
{
    handed = arg;
}

static void *queried(ucp_ep_h ep)
{
    ucp_ep_attr_t attr = {.field_mask = UCP_EP_ATTR_FIELD_USER_DATA};
    OK(ucp_ep_query(ep, &attr));
    return attr.user_data;
}

enum way { BY_ADDRESS, BY_SOCKET, BY_REQUEST, BY_MODIFYING, WAYS };

/* Makes an endpoint with `params` that the other side can send on, and gives the side that has it. */
static side_t *make_endpoint(enum way way, ucp_ep_params_t params)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    if (way == BY_ADDRESS) {
        side_t *sides[] = {&a, &b};
        for (int i = 0; i < 2; i++) {
            ucp_address_t *address;
            size_t length;
            OK(ucp_worker_get_address(sides[!i]->worker, &address, &length));
            params.field_mask |= UCP_EP_PARAM_FIELD_REMOTE_ADDRESS;
            params.address = address;
            OK(ucp_ep_create(sides[i]->worker, &params, &sides[i]->ep));
            ucp_worker_release_address(sides[!i]->worker, address);
        }
    } else if (way == BY_SOCKET) {
        dial_with(params);
        admit();
    } else if (way == BY_REQUEST) {
        connect_client();
        admit_with(params);
    } else {
        connect_client();
        admit();
        params.field_mask &= ~UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE;
        OK(finish(ucp_ep_modify_nb(a.ep, &params)));
    }
    ucp_listener_destroy(listener);
    return way == BY_REQUEST ? &b : &a;
}

TEST(user_data_overrides_the_error_handlers_arg_however_the_endpoint_is_made)
{
    static char arg, user_data;
    for (enum way way = 0; way < WAYS; way++)
        for (int given = 0; given < 2; given++) {
            ucp_ep_params_t params = watched_by(NULL);
            params.field_mask |= given ? UCP_EP_PARAM_FIELD_USER_DATA : 0;
            params.err_handler = (ucp_err_handler_t){note_arg, &arg};
            params.user_data = &user_data;
            side_t *side = make_endpoint(way, params), *other = side == &a ? &b : &a;
            void *expected = given ? &user_data : &arg;
            CHECK(queried(side->ep) == (given ? &user_data : NULL));

            ucp_stream_poll_ep_t ready;
            OK(finish(ucp_stream_send_nbx(other->ep, "x", 1, &PLAIN)));
            UNTIL(ucp_stream_worker_poll(side->worker, &ready, 1, 0) == 1);
            CHECK(ready.user_data == expected);

            handed = NULL;
            close_side(other);
            UNTIL(handed || (finish(ucp_tag_send_nbx(side->ep, "x", 1, 1, &PLAIN)), false));
            CHECK(handed == expected);
            close_side(side);
        }
}

TEST(a_port_in_use_is_busy_and_a_listener_needs_one_handler)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    ucp_listener_h second;
    ucp_listener_params_t params = listening(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    CHECK_EQ(ucp_listener_create(a.worker, &params, &second), UCS_ERR_BUSY);
    params = listening(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER | UCP_LISTENER_PARAM_FIELD_ACCEPT_HANDLER);
    CHECK_EQ(ucp_listener_create(a.worker, &params, &second), UCS_ERR_INVALID_PARAM);
    ucp_listener_destroy(listener);
}

RUCX_TEST(a_request_outlives_its_listener_and_worker)
{
    serve(UCP_LISTENER_PARAM_FIELD_CONN_HANDLER);
    connect_client();
    UNTIL(waiting);
    close_side(&b);
    open_side(&b, NULL, NULL);
    admit();
    ping(&a, &b);
}
