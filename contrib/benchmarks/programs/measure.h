/* What the benchmark programs share: failure, checked payloads, pinned pairs and time-boxed loops.
 *
 * A result is a line "time PATTERN BYTES NANOSECONDS DISTANCE", printed only once its data has been checked. */
#pragma once
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static inline void require(bool holds, const char *failure)
{
    if (!holds) {
        fprintf(stderr, "%s\n", failure);
        exit(1);
    }
}

static inline double now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

/* A host can move a virtual machine's cores nearer or further apart, which changes times severalfold.
 * So two processes that share `beacons` also time a cache line's way between them. */
static struct beacon {
    _Alignas(128) atomic_long count;
} *beacons;
/* Its nanoseconds during the last measurement, or 0 if they changed or are not known. */
static double distance;

static inline void share_beacons(int fd)
{
    int flags = MAP_SHARED | (fd < 0 ? MAP_ANONYMOUS : 0);
    beacons = mmap(NULL, 2 * sizeof *beacons, PROT_READ | PROT_WRITE, flags, fd, 0);
    require(beacons != MAP_FAILED, "cannot share a page");
}

static inline double sound_distance(bool leads)
{
    enum { TRIES = 4, TRIPS = 100 };
    double least = 0;
    for (int try = 0; beacons && try < TRIES; try++) {
        double start = now_ns();
        for (int trip = 0; trip < TRIPS; trip++) {
            long count = beacons[leads].count + 1;
            if (leads)
                atomic_store_explicit(&beacons[1].count, count, memory_order_release);
            while (beacons[!leads].count < count)
                continue;
            if (!leads)
                atomic_store_explicit(&beacons[0].count, count, memory_order_release);
        }
        double each = (now_ns() - start) / TRIPS / 2;
        least = try == 0 || each < least ? each : least;
    }
    return least;
}

static inline void report(const char *pattern, size_t size, double ns, double distance)
{
    printf("time %s %zu %.3f %.0f\n", pattern, size, ns, distance);
}

/* A system call that does nothing but show its text in a trace. */
static inline void mark(const char *text)
{
    require(write(-1, text, strlen(text)) < 0, "descriptor -1 took a write");
}

/* Page-aligned memory that is already resident. */
static inline char *allocate(size_t size)
{
    void *memory;
    require(posix_memalign(&memory, 4096, size) == 0, "out of memory");
    return memset(memory, 0xff, size);
}

/* The largest of the sizes on a command line. */
static inline size_t largest(char **sizes)
{
    size_t most = 1;
    for (; *sizes; sizes++)
        if ((size_t)atol(*sizes) > most)
            most = atol(*sizes);
    return most;
}

/* Writes a payload that depends on the seed and the offset, so stale or misplaced bytes show. */
static inline void fill(char *data, size_t size, uint64_t seed)
{
    uint64_t word = seed * 0x9e3779b97f4a7c15;
    size_t at = 0;
    for (; at + 8 <= size; at += 8, word++)
        memcpy(data + at, &word, 8);
    for (; at < size; at++)
        data[at] = (char)(word + at);
}

static inline void verify(const char *data, size_t size, uint64_t seed)
{
    uint64_t word = seed * 0x9e3779b97f4a7c15, wrong = 0, found;
    size_t at = 0;
    for (; at + 8 <= size; at += 8, word++) {
        memcpy(&found, data + at, 8);
        wrong |= found ^ word;
    }
    for (; at < size; at++)
        wrong |= data[at] != (char)(word + at);
    require(wrong == 0, "a message arrived with the wrong bytes");
}

/* One of two processes, with a socket between them. */
struct pair {
    bool leads;
    int socket;
};

static inline struct pair fork_unpinned_pair(void)
{
    int sockets[2];
    require(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets) == 0, "cannot make a socket pair");
    pid_t child = fork();
    require(child >= 0, "cannot fork");
    bool leads = child > 0;
    if (!leads)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    close(sockets[!leads]);
    return (struct pair){leads, sockets[leads]};
}

/* Each process gets a core of its own. */
static inline struct pair fork_pair(void)
{
    int core = -1;
    cpu_set_t cores;
    require(sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) >= 2, "two cores are needed");
    struct pair pair = fork_unpinned_pair();
    for (int wanted = pair.leads ? 1 : 2; wanted > 0;)
        wanted -= CPU_ISSET(++core, &cores) != 0;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    require(sched_setaffinity(0, sizeof cores, &cores) == 0, "cannot pin to a core");
    return pair;
}

/* Has the leader wait for the follower to end well. */
static inline void join_pair(struct pair pair)
{
    int status;
    require(!pair.leads || (wait(&status) > 0 && status == 0), "the other process failed");
}

static inline int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Gives the leader the median time of one repeat, over batches that take about `millis` in all.
 * Both sides call it. `agree` returns the leader's count on both, and `run` repeats that often. */
static inline double measure(bool leads, double millis, long (*agree)(long), void (*run)(long))
{
    enum { BATCHES = 5 };
    double budget = millis * 1e6, samples[BATCHES], spent = 0;
    long count = 1;
    int taken = 0;
    double before = sound_distance(leads);
    if (!leads) {
        while ((count = agree(0)) > 0)
            run(count);
        sound_distance(leads);
        return 0;
    }
    /* The batches that find the count are also the warm-up. The first may include connecting. */
    run(agree(count));
    while (taken < BATCHES && (taken < 2 || spent < budget)) {
        agree(count);
        double start = now_ns();
        run(count);
        double elapsed = now_ns() - start;
        /* A far shorter batch shows that a stall, not the count, made the earlier ones long. */
        if (elapsed < budget / BATCHES / (taken == 0 ? 2 : 8)) {
            count *= 2;
            taken = spent = 0;
        } else {
            samples[taken++] = elapsed / count;
            spent += elapsed;
        }
    }
    agree(0);
    double after = sound_distance(leads);
    distance = after < 1.5 * before && before < 1.5 * after ? after : 0;
    qsort(samples, taken, sizeof *samples, ascending);
    return samples[(taken - 1) / 2];
}
