/* Sleeping on a worker, and sharing one between threads. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "harness.h"

static const ucp_params_t SLEEPY = {UCP_PARAM_FIELD_FEATURES, UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
static const ucp_worker_params_t SHARED = {UCP_WORKER_PARAM_FIELD_THREAD_MODE, UCS_THREAD_MODE_MULTI};

static void arm(side_t *side)
{
    settle();
    UNTIL(ucp_worker_arm(side->worker) != UCS_ERR_BUSY);
}

static bool is_readable(int fd, int milliseconds)
{
    return poll(&(struct pollfd){fd, POLLIN, 0}, 1, milliseconds) == 1;
}

TEST(a_message_or_a_signal_makes_an_armed_descriptor_readable)
{
    pair_with(&SLEEPY, NULL);
    int fd;
    OK(ucp_worker_get_efd(b.worker, &fd));
    ping(&a, &b);
    UNTIL((arm(&b), !is_readable(fd, 0)));
    void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 1, &PLAIN);
    while (UCS_PTR_IS_PTR(send) && !ucp_request_is_completed(send)) ucp_worker_progress(a.worker);
    CHECK(is_readable(fd, 60000));
    OK(finish(send));
    OK(finish(ucp_tag_recv_nbx(b.worker, NULL, 0, 1, EXACT, &PLAIN)));

    UNTIL((arm(&b), !is_readable(fd, 0)));
    OK(ucp_worker_signal(b.worker));
    CHECK(is_readable(fd, 60000));
    CHECK_EQ(ucp_worker_arm(b.worker), UCS_ERR_BUSY);
}

TEST(a_worker_joins_the_clients_epoll_set)
{
    int set = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event;
    open_side(&a, &SLEEPY,
              &(ucp_worker_params_t){UCP_WORKER_PARAM_FIELD_EVENT_FD | UCP_WORKER_PARAM_FIELD_USER_DATA,
                                     .event_fd = set, .user_data = &a});
    arm(&a);
    OK(ucp_worker_signal(a.worker));
    CHECK(epoll_wait(set, &event, 1, 60000) == 1 && event.data.ptr == &a);
    close_side(&a);
    close(set);
}

static void sleep_until_done(ucp_worker_h worker, void *request)
{
    if (!request) return;
    CHECK(UCS_PTR_IS_PTR(request));
    while (!ucp_request_is_completed(request))
        if (!ucp_worker_progress(worker) && !ucp_request_is_completed(request)) OK(ucp_worker_wait(worker));
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void *volley(void *opaque)
{
    side_t *side = opaque;
    for (int i = 0, got; i < 200; i++) {
        void *receive = ucp_tag_recv_nbx(side->worker, &got, sizeof got, 1, EXACT, &PLAIN);
        if (side == &b) sleep_until_done(side->worker, receive);
        sleep_until_done(side->worker, ucp_tag_send_nbx(side->ep, &i, sizeof i, 1, &PLAIN));
        if (side == &a) sleep_until_done(side->worker, receive);
        CHECK_EQ(got, i);
    }
    return NULL;
}

TEST(two_sleeping_workers_miss_no_wake_up)
{
    pair_with(&SLEEPY, NULL);
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, volley, &b));
    volley(&a);
    CHECK(!pthread_join(other, NULL));
}

static void *wait_for_signal(void *worker)
{
    OK(ucp_worker_wait(worker));
    return NULL;
}

TEST(a_thread_that_waits_does_not_hold_the_worker)
{
    open_side(&a, &SLEEPY, &SHARED);
    pthread_t sleeper;
    ucp_tag_recv_info_t info;
    settle();
    CHECK(!pthread_create(&sleeper, NULL, wait_for_signal, a.worker));
    usleep(20000);
    CHECK(!ucp_tag_probe_nb(a.worker, 0, 0, 0, &info));
    OK(ucp_worker_signal(a.worker));
    CHECK(!pthread_join(sleeper, NULL));
}

static const ucp_params_t ALL_SLEEPY = {UCP_PARAM_FIELD_FEATURES, ALL_FEATURES | UCP_FEATURE_WAKEUP};

/* A thread that makes progress on a worker, or sleeps, until it is stopped or `request` has ended. */
typedef struct {
    ucp_worker_h worker;
    void *request;
    bool uses_descriptor;
    atomic_bool stop, is_over;
    atomic_int sleeps;
    pthread_t thread;
} sleeper_t;

static void *sleep_and_progress(void *opaque)
{
    sleeper_t *it = opaque;
    int fd;
    OK(ucp_worker_get_efd(it->worker, &fd));
    while (!it->stop && !(it->request && ucp_request_is_completed(it->request))) {
        if (ucp_worker_progress(it->worker)) continue;
        it->sleeps++;
        if (!it->uses_descriptor)
            OK(ucp_worker_wait(it->worker));
        else if (ucp_worker_arm(it->worker) == UCS_OK)
            is_readable(fd, -1);
    }
    it->is_over = true;
    return NULL;
}

/* Waits for `condition` with no progress from this thread. */
#define UNAIDED(condition) \
    for (double deadline_ = now() + 60; !(condition); usleep(200)) \
        if (now() > deadline_) fail(__FILE__, __LINE__, "timed out waiting for %s", #condition)

/* Whether the thread has tried to sleep, and has not woken for a while. */
static bool is_asleep(sleeper_t *it)
{
    int before = it->sleeps;
    usleep(10000);
    return before && before == it->sleeps;
}

static void start(sleeper_t *it)
{
    CHECK(!pthread_create(&it->thread, NULL, sleep_and_progress, it));
    UNAIDED(is_asleep(it));
}

static void stop(sleeper_t *it)
{
    it->stop = true;
    UNAIDED(it->is_over || (ucp_worker_signal(it->worker), false));
    CHECK(!pthread_join(it->thread, NULL));
}

static void finish_unaided(void *request)
{
    if (UCS_PTR_IS_PTR(request)) UNAIDED(ucp_request_is_completed(request));
    OK(finish(request));
}

static ucs_status_t keep(void *arg, const void *header, size_t header_length, void *data, size_t length,
                         const ucp_am_recv_param_t *param)
{
    *(void *_Atomic *)arg = data;
    return UCS_INPROGRESS;
}

/* Posts each kind of operation from `a` to `to` while their threads sleep, and leaves it to them. */
static void post_to_sleepers(side_t *to, sleeper_t *sleeper)
{
    EACH_SIZE(size) {
        char *in = zeroes(size);
        void *receive = ucp_tag_recv_nbx(to->worker, in, size, 1, EXACT, &PLAIN);
        UNAIDED(is_asleep(sleeper));
        finish_unaided(ucp_tag_send_nbx(a.ep, pattern(size, 1), size, 1, &PLAIN));
        finish_unaided(receive);
        CHECK(has_pattern(in, size, 1));
    }

    static void *_Atomic kept;
    OK(ucp_worker_set_am_recv_handler(
        to->worker, &(ucp_am_handler_param_t){UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                                                  UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                              1, UCP_AM_FLAG_PERSISTENT_DATA, keep, &kept}));
    for (size_t size = 8; size; size = size == 8 ? LARGE : 0) {
        char *in = zeroes(size);
        kept = NULL;
        void *send = ucp_am_send_nbx(a.ep, 1, NULL, 0, pattern(size, 2), size, &PLAIN);
        UNAIDED(kept && is_asleep(sleeper));
        finish_unaided(ucp_am_recv_data_nbx(to->worker, kept, in, size,
                                            &(ucp_request_param_t){UCP_OP_ATTR_FLAG_NO_IMM_CMPL}));
        finish_unaided(send);
        CHECK(has_pattern(in, size, 2));
    }
    UNAIDED(is_asleep(sleeper));
    finish_unaided(ucp_worker_flush_nbx(a.worker, &PLAIN));
    UNAIDED(is_asleep(sleeper));
    ucp_request_param_t force = with_flags(UCP_EP_CLOSE_FLAG_FORCE);
    finish_unaided(ucp_ep_close_nbx(a.ep, &force));
}

RUCX_TEST(what_one_thread_posts_is_finished_by_another_that_was_asleep)
{
    for (int uses_descriptor = 0; uses_descriptor < 2; uses_descriptor++) {
        pair_with(&ALL_SLEEPY, &SHARED);
        sleeper_t near = {a.worker, NULL, uses_descriptor}, far = {b.worker, NULL, uses_descriptor};
        start(&near);
        start(&far);
        post_to_sleepers(&b, &far);
        stop(&near);
        stop(&far);
        close_side(&a);
        close_side(&b);
    }
}

static void open_alone(const ucp_worker_params_t *worker_params)
{
    ucp_config_t *config;
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", "self"));
    OK(ucp_init(&ALL_SLEEPY, config, &a.context));
    ucp_config_release(config);
    OK(ucp_worker_create(a.context, worker_params, &a.worker));
    connect_to(&a, a.worker);
}

RUCX_TEST(so_is_what_it_posts_to_its_own_worker)
{
    for (int uses_descriptor = 0; uses_descriptor < 2; uses_descriptor++) {
        open_alone(&SHARED);
        sleeper_t sleeper = {a.worker, NULL, uses_descriptor};
        start(&sleeper);
        post_to_sleepers(&a, &sleeper);
        stop(&sleeper);
        close_side(&a);
    }
}

RUCX_TEST(a_post_after_arming_makes_the_descriptor_readable_and_a_query_does_not)
{
    open_alone(&(ucp_worker_params_t){0});
    int fd;
    ucp_tag_recv_info_t info;
    void *receive = ucp_tag_recv_nbx(a.worker, NULL, 0, 1, EXACT, &PLAIN);
    arm(&a);
    OK(ucp_worker_get_efd(a.worker, &fd));
    CHECK(!ucp_tag_probe_nb(a.worker, 1, EXACT, 0, &info) && !is_readable(fd, 0));
    void *send = ucp_tag_send_nbx(a.ep, NULL, 0, 1, &PLAIN);
    CHECK(is_readable(fd, 0));
    OK(finish(send));
    OK(finish(receive));
}

RUCX_TEST(threads_that_sleep_on_one_worker_stay_asleep_and_each_hears_of_its_own_request)
{
    pair_with(&SLEEPY, &SHARED);
    sleeper_t sleepers[4];
    for (int i = 0; i < 4; i++) {
        sleepers[i] = (sleeper_t){b.worker, ucp_tag_recv_nbx(b.worker, NULL, 0, i, EXACT, &PLAIN)};
        start(sleepers + i);
    }
    for (int i = 0; i < 4; i++) {
        for (int other = i; other < 4; other++) UNAIDED(is_asleep(sleepers + other));
        if (i % 2) {
            ucp_request_cancel(b.worker, sleepers[i].request);
        } else {
            /* This thread makes progress too, and so may take the event that would have woken the others. */
            settle();
            OK(finish(ucp_tag_send_nbx(a.ep, NULL, 0, i, &PLAIN)));
            UNTIL(ucp_request_is_completed(sleepers[i].request));
        }
        UNAIDED(sleepers[i].is_over);
        stop(sleepers + i);
        CHECK_EQ(finish(sleepers[i].request), i % 2 ? UCS_ERR_CANCELED : UCS_OK);
    }
}

static void *cancel(void *request)
{
    ucp_request_cancel(a.worker, request);
    return NULL;
}

RUCX_TEST(a_request_that_another_thread_has_just_ended_keeps_this_one_from_sleeping)
{
    open_side(&a, &SLEEPY, &SHARED);
    arm(&a);
    ucp_worker_progress(a.worker);
    void *receive = ucp_tag_recv_nbx(a.worker, NULL, 0, 1, EXACT, &PLAIN);
    pthread_t other;
    CHECK(!pthread_create(&other, NULL, cancel, receive) && !pthread_join(other, NULL));
    settle();
    CHECK_EQ(ucp_worker_arm(a.worker), UCS_ERR_BUSY);
    CHECK_EQ(finish(receive), UCS_ERR_CANCELED);
}

static void spin_until_done(void *request)
{
    if (!request) return;
    CHECK(UCS_PTR_IS_PTR(request));
    while (!ucp_request_is_completed(request))
        if (!(ucp_worker_progress(a.worker) + ucp_worker_progress(b.worker))) sched_yield();
    OK(ucp_request_check_status(request));
    ucp_request_free(request);
}

static void *exchange(void *tag)
{
    enum { MOST = 40000 };
    char *out = malloc(MOST), *in = malloc(MOST);
    for (int i = 0; i < 150; i++) {
        size_t size = i % 10 ? 8 : MOST;
        seen_t mine = {0};
        ucp_request_param_t param = recv_into(&mine);
        void *send =
            ucp_tag_send_nbx(a.ep, memset(out, i + (intptr_t)tag, size), size, (uintptr_t)tag, &PLAIN);
        void *receive = ucp_tag_recv_nbx(b.worker, in, size, (uintptr_t)tag, EXACT, &param);
        spin_until_done(receive);
        spin_until_done(send);
        CHECK(!memcmp(in, out, size) && mine.calls == !!receive);
    }
    free(out);
    free(in);
    return NULL;
}

TEST(threads_share_workers)
{
    pair_with(NULL, &SHARED);
    pthread_t threads[4];
    for (intptr_t i = 0; i < 4; i++) CHECK(!pthread_create(threads + i, NULL, exchange, (void *)i));
    for (int i = 0; i < 4; i++) CHECK(!pthread_join(threads[i], NULL));
}
