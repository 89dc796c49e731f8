/* Usage: sweep [--counters | --distances] MILLISECONDS SIZE...
 *
 * Times tagged messages between two processes at each size: half a ping-pong's round trip, and one
 * message of a windowed stream. --counters prints the sender's worker after each measurement, and
 * --distances says how far apart the cores were. */
#include "window.h"

/* A window holds about WINDOW_BYTES, and each of its messages has a receive buffer of its own. */
enum { MIN_WINDOW = 2, WINDOW_BYTES = 4 << 20 };

static struct pair pair;
static struct peer peer;
static char *outgoing, *incoming;
static size_t size, window;
static long sent, counts_sent;

static long agree(long count)
{
    counts_sent++;
    return share_count(&peer, pair.leads, count);
}

static void ping_pong(long count)
{
    sent += count;
    if (!pair.leads)
        finish(&peer, post_receive(&peer, incoming, size, DATA));
    while (count-- > 0) {
        finish(&peer, post_send(&peer, outgoing, size, DATA));
        if (pair.leads || count > 0)
            finish(&peer, post_receive(&peer, incoming, size, DATA));
    }
}

static void stream(long count)
{
    sent += count * window;
    while (count-- > 0)
        send_window(&peer, pair.leads, outgoing, incoming, size, window);
}

static void conclude(const char *pattern, double ns, bool counters)
{
    if (!pair.leads)
        return;
    report(pattern, size, ns, distance);
    if (counters) {
        printf("messages=%ld counts=%ld\n", sent, counts_sent);
        ucp_worker_print_info(peer.worker, stdout);
    }
}

int main(int argc, char **argv)
{
    bool counters = argc > 1 && strcmp(argv[1], "--counters") == 0;
    bool distances = argc > 1 && strcmp(argv[1], "--distances") == 0;
    int first = 1 + counters + distances;
    require(argc > first + 1, "usage: sweep [--counters | --distances] MILLISECONDS SIZE...");
    double millis = atof(argv[first]);
    char **sizes = argv + first + 1;
    uint64_t seed = 0;

    if (distances)
        share_beacons(-1);
    pair = fork_pair();
    peer = meet(pair);
    outgoing = allocate(largest(sizes));
    incoming = allocate(pair.leads ? largest(sizes) : MIN_WINDOW * largest(sizes) + WINDOW_BYTES);
    /* Connecting and first-use costs stay out of the first size. */
    size = 1;
    measure(pair.leads, millis, agree, ping_pong);
    conclude("warm-up", 0, counters);

    for (; *sizes; sizes++) {
        size = atol(*sizes);
        require(size > 0, "a size must be a positive number");
        fill(outgoing, size, ++seed);
        double ns = measure(pair.leads, millis, agree, ping_pong);
        verify(incoming, size, seed);
        conclude("ping-pong", ns / 2, counters);

        window = WINDOW_BYTES / size;
        window = window < MIN_WINDOW ? MIN_WINDOW : window > MAX_WINDOW ? MAX_WINDOW : window;
        fill(outgoing, size, ++seed);
        ns = measure(pair.leads, millis, agree, stream);
        for (size_t i = 0; !pair.leads && i < window; i++)
            verify(incoming + i * size, size, seed);
        conclude("stream", ns / window, counters);
    }
    if (pair.leads)
        report_library();
    part(pair, &peer);
}
