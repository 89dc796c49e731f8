/* Sleeping on a worker, and sharing one between threads. */
#include <poll.h>
#include <pthread.h>
#include <sched.h>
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
