/* A stream of tagged messages from the leader of a pair to the other process, one window at a time. */
#pragma once
#include "peer.h"

enum { DATA, COUNT, ACK };
enum { MAX_WINDOW = 64 };

/* Gives both processes the leader's count. */
static inline long share_count(struct peer *peer, bool leads, long count)
{
    finish(peer, leads ? post_send(peer, &count, sizeof count, COUNT)
                       : post_receive(peer, &count, sizeof count, COUNT));
    return count;
}

/* Keeps the leader until the other process has come this far. */
static inline void acknowledge(struct peer *peer, bool leads)
{
    finish(peer, leads ? post_receive(peer, NULL, 0, ACK) : post_send(peer, NULL, 0, ACK));
}

/* Sends `window` messages from `outgoing`, each into its own part of `incoming`. */
static inline void send_window(struct peer *peer, bool leads, const char *outgoing, char *incoming, size_t size,
                               size_t window)
{
    void *requests[MAX_WINDOW];
    for (size_t i = 0; i < window; i++)
        requests[i] = leads ? post_send(peer, outgoing, size, DATA)
                            : post_receive(peer, incoming + i * size, size, DATA);
    for (size_t i = 0; i < window; i++)
        finish(peer, requests[i]);
    acknowledge(peer, leads);
}
