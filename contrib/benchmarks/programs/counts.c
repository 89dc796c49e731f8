/* Usage: counts BURSTS LENGTH
 *
 * Passes bursts of LENGTH 8-byte messages between two workers of one thread, so that no count
 * depends on scheduling. The steady state is marked for both callgrind and strace. */
#include "peer.h"
#include <valgrind/callgrind.h>

enum { MAX_LENGTH = 64, WARM_UP_MESSAGES = 4096 };

static struct peer sender, receiver;

static void burst(int length)
{
    static uint64_t serial;
    uint64_t outgoing[MAX_LENGTH], incoming[MAX_LENGTH] = {0};
    void *sends[MAX_LENGTH], *receives[MAX_LENGTH];
    for (int i = 0; i < length; i++)
        receives[i] = post_receive(&receiver, &incoming[i], 8, 0);
    for (int i = 0; i < length; i++) {
        outgoing[i] = ++serial;
        sends[i] = post_send(&sender, &outgoing[i], 8, 0);
    }
    for (int i = 0; i < length; i++) {
        /* The sender gets a turn only when it needs one. */
        for (int turn = 0; is_pending(sends[i]) || is_pending(receives[i]); turn++) {
            if (turn > 0 || is_pending(sends[i]))
                ucp_worker_progress(sender.worker);
            ucp_worker_progress(receiver.worker);
        }
        finish(&sender, sends[i]);
        finish(&receiver, receives[i]);
        require(incoming[i] == outgoing[i], "a message arrived with the wrong bytes");
    }
}

int main(int argc, char **argv)
{
    require(argc == 3, "usage: counts BURSTS LENGTH");
    int bursts = atoi(argv[1]), length = atoi(argv[2]);
    require(length > 0 && length <= MAX_LENGTH, "the length must be from 1 to 64");
    sender = open_peer();
    receiver = open_peer();
    connect_peer(&sender, receiver.address);
    connect_peer(&receiver, sender.address);
    for (int i = 0; i < WARM_UP_MESSAGES; i += length)
        burst(length);

    mark("steady state");
    CALLGRIND_ZERO_STATS;
    for (int i = 0; i < bursts; i++)
        burst(length);
    CALLGRIND_DUMP_STATS;
    mark("steady state");
    report_library();
}
