/* Usage: startup NANOSECONDS
 *
 * Prints the time from the given reading of the monotonic clock, taken just before this program was
 * started, until it has a message from its peer, and how much of it is resident by then. */
#include "peer.h"

static long resident_bytes(void)
{
    char line[256];
    long kib = 0;
    FILE *file = fopen("/proc/self/smaps_rollup", "r");
    while (file && kib == 0 && fgets(line, sizeof line, file))
        sscanf(line, "Rss: %ld", &kib);
    require(kib > 0, "cannot read /proc/self/smaps_rollup");
    fclose(file);
    return kib * 1024;
}

int main(int argc, char **argv)
{
    require(argc == 2, "usage: startup NANOSECONDS");
    char outgoing[8], incoming[8] = {0};
    struct pair pair = fork_pair();
    struct peer peer = meet(pair);
    fill(outgoing, sizeof outgoing, 1);
    void *send = post_send(&peer, outgoing, sizeof outgoing, 0);
    finish(&peer, post_receive(&peer, incoming, sizeof incoming, 0));
    double elapsed = now_ns() - atof(argv[1]);
    finish(&peer, send);
    verify(incoming, sizeof incoming, 1);
    if (pair.leads) {
        printf("elapsed=%.0f resident=%ld\n", elapsed, resident_bytes());
        report_library();
    }
    part(pair, &peer);
}
