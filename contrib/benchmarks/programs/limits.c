/* Usage: limits MILLISECONDS SIZE...
 *
 * Times what no transport can beat: a cache line going from one core to the other, 8 bytes going
 * one way over a polled loopback TCP socket, and memcpy on one core at each size. */
#include "measure.h"
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <sys/mman.h>

static struct pair pair;
static atomic_long *line;
static int connection;
static char *from, *to;
static size_t size;

static long agree(long count)
{
    ssize_t moved = pair.leads ? write(pair.socket, &count, sizeof count) : read(pair.socket, &count, sizeof count);
    require(moved == sizeof count, "the other process has gone");
    /* The follower slept, so the clock starts only when it is back on its core. */
    char awake = 0;
    moved = pair.leads ? read(pair.socket, &awake, 1) : write(pair.socket, &awake, 1);
    require(moved == 1, "the other process has gone");
    return count;
}

static long alone(long count)
{
    return count;
}

static void bounce_line(long count)
{
    static long serial;
    /* Relaxed: the counter is all that is passed. */
    for (long end = serial + 2 * count; serial < end; serial += 2) {
        while (atomic_load_explicit(line, memory_order_relaxed) != serial + !pair.leads)
            ;
        atomic_store_explicit(line, serial + !pair.leads + 1, memory_order_relaxed);
    }
}

static void bounce_socket(long count)
{
    for (long turn = 0, word; turn < 2 * count; turn++) {
        ssize_t moved;
        if (turn % 2 != pair.leads)
            moved = send(connection, &turn, sizeof turn, 0);
        else
            while ((moved = recv(connection, &word, sizeof word, MSG_DONTWAIT)) < 0 && errno == EAGAIN)
                ;
        require(moved == sizeof word, "the TCP connection failed");
    }
}

static void copy(long count)
{
    while (count-- > 0) {
        memcpy(to, from, size);
        __asm__ volatile("" ::: "memory");
    }
}

int main(int argc, char **argv)
{
    require(argc > 2, "usage: limits MILLISECONDS SIZE...");
    double millis = atof(argv[1]);
    line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(line != MAP_FAILED, "cannot map shared memory");
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    require(bind(listener, (void *)&address, length) == 0 && listen(listener, 1) == 0 &&
                getsockname(listener, (void *)&address, &length) == 0,
            "cannot listen on loopback");

    pair = fork_pair();
    connection = pair.leads ? accept(listener, NULL, NULL) : socket(AF_INET, SOCK_STREAM, 0);
    require(pair.leads || connect(connection, (void *)&address, length) == 0, "cannot connect on loopback");
    require(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) == 0, "cannot set TCP_NODELAY");
    double line_ns = measure(pair.leads, millis, agree, bounce_line);
    double socket_ns = measure(pair.leads, millis, agree, bounce_socket);
    join_pair(pair);
    if (!pair.leads)
        return 0;

    report("cache-line", 8, line_ns / 2, 0);
    report("socket", 8, socket_ns / 2, 0);
    from = allocate(largest(argv + 2));
    to = allocate(largest(argv + 2));
    for (char **sizes = argv + 2; *sizes; sizes++) {
        size = atol(*sizes);
        report("memcpy", size, measure(true, millis, alone, copy), 0);
    }
}
