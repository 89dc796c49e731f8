/* Usage: paths MESSAGES plain|listener|multi
 *
 * Passes 8-byte messages, one at a time, between two workers of one thread: single-threaded ones, the same after the
 * receiver has listened on loopback, or ones that threads could share. The steady state is marked for callgrind, and
 * holds nothing but the calls and the checks that any program would make. */
#include "peer.h"
#include <netinet/in.h>
#include <valgrind/callgrind.h>

enum { WARM_UP_MESSAGES = 4096 };

static struct peer sender, receiver;

static void pass(uint64_t outgoing)
{
    uint64_t incoming = 0;
    void *receive = post_receive(&receiver, &incoming, 8, 0), *send = post_send(&sender, &outgoing, 8, 0);
    if (send) {
        while (is_pending(send))
            ucp_worker_progress(sender.worker), ucp_worker_progress(receiver.worker);
        finish(&sender, send);
    }
    finish(&receiver, receive);
    require(incoming == outgoing, "a message arrived with the wrong bytes");
}

static void unexpected_client(ucp_conn_request_h request, void *arg)
{
    (void)request, (void)arg;
    require(false, "a client connected to the idle listener");
}

static void listen_briefly(struct peer *peer)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    ucp_listener_params_t params = {
        .field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR | UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
        .sockaddr = {(struct sockaddr *)&address, sizeof address},
        .conn_handler.cb = unexpected_client};
    ucp_listener_h listener;
    require_ok(ucp_listener_create(peer->worker, &params, &listener));
    ucp_listener_destroy(listener);
}

int main(int argc, char **argv)
{
    require(argc == 3, "usage: paths MESSAGES plain|listener|multi");
    int messages = atoi(argv[1]);
    bool listens = !strcmp(argv[2], "listener"), is_shared = !strcmp(argv[2], "multi");
    require(listens || is_shared || !strcmp(argv[2], "plain"), "the case must be plain, listener or multi");
    sender = open_peer_in(is_shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE);
    receiver = open_peer_in(is_shared ? UCS_THREAD_MODE_MULTI : UCS_THREAD_MODE_SINGLE);
    if (listens)
        listen_briefly(&receiver);
    connect_peer(&sender, receiver.address);
    connect_peer(&receiver, sender.address);
    for (int i = 1; i <= WARM_UP_MESSAGES; i++) {
        pass(i);
        ucp_worker_progress(sender.worker);
    }

    CALLGRIND_ZERO_STATS;
    for (int i = 1; i <= messages; i++)
        pass(i);
    CALLGRIND_DUMP_STATS;
    report_library();
}
