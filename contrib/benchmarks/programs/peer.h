/* A UCP worker with one endpoint, and tagged messages over it. Any error ends the process. */
#pragma once
#include "measure.h"
#include <dlfcn.h>
#include <ucp/api/ucp.h>

struct peer {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_length;
    ucp_ep_h endpoint;
};

static const ucp_request_param_t plain;

static inline void require_ok(ucs_status_t status)
{
    if (status != UCS_OK)
        require(false, ucs_status_string(status));
}

static inline struct peer open_peer_with(uint64_t features, ucs_thread_mode_t mode)
{
    struct peer peer = {0};
    ucp_params_t context = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    require_ok(ucp_init(&context, NULL, &peer.context));
    require_ok(ucp_worker_create(peer.context, &worker, &peer.worker));
    require_ok(ucp_worker_get_address(peer.worker, &peer.address, &peer.address_length));
    return peer;
}

static inline struct peer open_peer_in(ucs_thread_mode_t mode)
{
    return open_peer_with(UCP_FEATURE_TAG, mode);
}

static inline struct peer open_peer(void)
{
    return open_peer_in(UCS_THREAD_MODE_SINGLE);
}

static inline void connect_peer(struct peer *peer, const void *address)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    require_ok(ucp_ep_create(peer->worker, &params, &peer->endpoint));
}

/* Connects a peer to the other process of the pair. */
static inline struct peer introduce(struct pair pair, struct peer peer)
{
    static char address[1 << 16];
    require(write(pair.socket, peer.address, peer.address_length) > 0, "cannot send the address");
    require(read(pair.socket, address, sizeof address) > 0, "the other process gave no address");
    connect_peer(&peer, address);
    return peer;
}

static inline struct peer meet(struct pair pair)
{
    return introduce(pair, open_peer());
}

/* Makes progress until the other process is done too, and then frees the peer. */
static inline void part(struct pair pair, struct peer *peer)
{
    char done = 0;
    require(write(pair.socket, &done, 1) == 1, "the other process has gone");
    while (recv(pair.socket, &done, 1, MSG_DONTWAIT) < 0)
        ucp_worker_progress(peer->worker);
    ucp_worker_release_address(peer->worker, peer->address);
    ucp_worker_destroy(peer->worker);
    ucp_cleanup(peer->context);
    join_pair(pair);
}

static inline void *post_send(struct peer *peer, const void *data, size_t size, ucp_tag_t tag)
{
    return ucp_tag_send_nbx(peer->endpoint, data, size, tag, &plain);
}

static inline void *post_receive(struct peer *peer, void *data, size_t size, ucp_tag_t tag)
{
    return ucp_tag_recv_nbx(peer->worker, data, size, tag, ~(ucp_tag_t)0, &plain);
}

static inline bool is_pending(void *request)
{
    return UCS_PTR_IS_PTR(request) && ucp_request_check_status(request) == UCS_INPROGRESS;
}

static inline void finish(struct peer *peer, void *request)
{
    if (!UCS_PTR_IS_PTR(request)) {
        require_ok(UCS_PTR_STATUS(request));
        return;
    }
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(peer->worker);
    require_ok(status);
    ucp_request_free(request);
}

/* Says which file the UCP calls went to, so that a figure is never credited to the wrong library. */
static inline void report_library(void)
{
    Dl_info info;
    require(dladdr(dlsym(RTLD_DEFAULT, "ucp_tag_send_nbx"), &info), "cannot tell which libucp is loaded");
    printf("library %s\n", info.dli_fname);
}
