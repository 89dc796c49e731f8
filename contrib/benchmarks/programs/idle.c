/* Usage: idle sleeps|polls SPELLS MILLISECONDS
 *
 * Connects two processes, and leaves each with a posted receive that nothing matches yet. For each spell the leader
 * either makes no call, and prints how often its other threads woke, or polls, between marks for strace. */
#include "peer.h"
#include <sys/resource.h>

static struct peer peer;

/* Each wake-up ends in a voluntary switch. The involuntary ones depend on what else the machine runs. */
static long wake_ups_of_other_threads(void)
{
    struct rusage process, thread;
    require(getrusage(RUSAGE_SELF, &process) == 0 && getrusage(RUSAGE_THREAD, &thread) == 0, "cannot count switches");
    return process.ru_nvcsw - thread.ru_nvcsw;
}

static void sleep_for(int millis)
{
    long before = wake_ups_of_other_threads();
    require(usleep(millis * 1000) == 0, "cannot sleep");
    printf("woke %ld\n", wake_ups_of_other_threads() - before);
}

static void poll_for(int millis)
{
    mark("spell");
    for (double end = now_ns() + millis * 1e6; now_ns() < end;)
        for (int i = 0; i < 100; i++)
            ucp_worker_progress(peer.worker);
    mark("spell");
}

static void send_serial(uint64_t serial)
{
    finish(&peer, post_send(&peer, &serial, sizeof serial, 0));
}

int main(int argc, char **argv)
{
    require(argc == 4, "usage: idle sleeps|polls SPELLS MILLISECONDS");
    bool polls = !strcmp(argv[1], "polls");
    require(polls || !strcmp(argv[1], "sleeps"), "the leader either sleeps or polls");
    struct pair pair = fork_unpinned_pair();
    peer = meet(pair);
    uint64_t incoming = 0;
    char byte = 0;
    void *receive = post_receive(&peer, &incoming, sizeof incoming, 0);
    send_serial(1);
    finish(&peer, receive);
    finish(&peer, ucp_worker_flush_nbx(peer.worker, &plain));

    receive = post_receive(&peer, &incoming, sizeof incoming, 0);
    require(write(pair.socket, &byte, 1) == 1, "the other process has gone");
    while (recv(pair.socket, &byte, 1, MSG_DONTWAIT) < 0)
        ucp_worker_progress(peer.worker);
    for (int spell = 0; pair.leads && spell < atoi(argv[2]); spell++)
        (polls ? poll_for : sleep_for)(atoi(argv[3]));
    require((pair.leads ? write(pair.socket, &byte, 1) : read(pair.socket, &byte, 1)) == 1, "the other process has gone");

    send_serial(2);
    finish(&peer, receive);
    require(incoming == 2, "a message arrived with the wrong bytes");
    if (pair.leads)
        report_library();
    part(pair, &peer);
}
