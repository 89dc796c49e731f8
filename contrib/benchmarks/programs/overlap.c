/* Usage: overlap polls|sleeps REPEATS SIZE
 *
 * Times a transfer alone, a computation alone, and both together, each until both processes have finished. The leader
 * computes between its post and its wait: as the sender, as the receiver, and as the target of a get. The follower only
 * waits, by polling or asleep on its worker's descriptor.
 *
 * The computation is a fixed amount of work, so any time that the library takes from its core counts against it. */
#include "peer.h"
#include <poll.h>

enum role { SENDER, RECEIVER, TARGET, ROLES };
static const char *const role_names[] = {"sender", "receiver", "target"};

enum { WARM_UP = 4, MAX_REPEATS = 10000 };
/* The same for every library, and about twice the slowest transfer. */
enum { COMPUTATION_NS = 3000000 };

static struct pair pair;
static struct peer peer;
static bool sleeps;
static int repeats, worker_fd;
static size_t size;
/* It is at the same address in both processes. */
static char *buffer;
static ucp_rkey_h key;

/* One turn of waiting for the worker or the other process. */
static void idle(bool may_sleep)
{
    if (ucp_worker_progress(peer.worker) > 0 || !may_sleep)
        return;
    ucs_status_t status = ucp_worker_arm(peer.worker);
    if (status == UCS_ERR_BUSY)
        return;
    require_ok(status);
    struct pollfd events[] = {{.fd = worker_fd, .events = POLLIN}, {.fd = pair.socket, .events = POLLIN}};
    require(poll(events, 2, -1) > 0, "cannot sleep");
}

/* The processes keep in step over their socket, so that no library can delay that. */
static void tell(void)
{
    require(write(pair.socket, "", 1) == 1, "the other process has gone");
}

static void hear(bool may_sleep)
{
    char byte;
    ssize_t length;
    while ((length = recv(pair.socket, &byte, 1, MSG_DONTWAIT)) < 0)
        idle(may_sleep);
    require(length == 1, "the other process has gone");
}

static void compute(long steps)
{
    uint64_t state = 1;
    while (steps-- > 0) {
        state = state * state + 1;
        __asm__ volatile("" : "+r"(state));
    }
}

static bool has_source(enum role role)
{
    return pair.leads == (role != RECEIVER);
}

static void *post(enum role role)
{
    if (role == TARGET)
        return pair.leads ? NULL : ucp_get_nbx(peer.endpoint, buffer, size, (uintptr_t)buffer, key, &plain);
    return has_source(role) ? post_send(&peer, buffer, size, 0) : post_receive(&peer, buffer, size, 0);
}

static double lead(enum role role, bool transfers, long steps)
{
    tell();
    hear(false);
    double start = now_ns();
    void *request = transfers ? post(role) : NULL;
    tell();
    compute(steps);
    finish(&peer, request);
    hear(false);
    return now_ns() - start;
}

static double follow(enum role role, bool transfers)
{
    /* It is awake before the clock starts. */
    hear(sleeps);
    tell();
    hear(false);
    void *request = transfers ? post(role) : NULL;
    while (is_pending(request))
        idle(sleeps);
    finish(&peer, request);
    tell();
    return 0;
}

/* Gives the leader the median time. Each transfer has a serial number at both ends, and the last is checked in full. */
static double series(enum role role, bool transfers, long steps)
{
    static uint64_t seed, serial;
    static double samples[WARM_UP + MAX_REPEATS];
    char *first = buffer, *body = buffer + 8, *last = buffer + size - 8;
    seed++;
    if (has_source(role))
        fill(body, last - body, seed);
    for (int i = 0; i < WARM_UP + repeats; i++) {
        serial++;
        if (has_source(role))
            fill(first, 8, serial), fill(last, 8, serial);
        samples[i] = pair.leads ? lead(role, transfers, steps) : follow(role, transfers);
        if (transfers)
            verify(first, 8, serial), verify(last, 8, serial);
    }
    /* The follower may still have to make progress for the leader's last transfer, which is timed. */
    if (pair.leads)
        tell();
    else
        hear(sleeps);
    if (transfers)
        verify(body, last - body, seed);
    qsort(samples + WARM_UP, repeats, sizeof *samples, ascending);
    return samples[WARM_UP + repeats / 2];
}

static double ns_per_step(void)
{
    enum { TRIES = 20, STEPS = 100000 };
    double least = 0;
    for (int try = 0; try < TRIES; try++) {
        double start = now_ns();
        compute(STEPS);
        double each = (now_ns() - start) / STEPS;
        least = try == 0 || each < least ? each : least;
    }
    return least;
}

static void conclude(enum role role, const char *what, double ns)
{
    char pattern[32];
    snprintf(pattern, sizeof pattern, "%s:%s", role_names[role], what);
    if (pair.leads)
        report(pattern, size, ns, 0);
}

/* Maps the buffer, and takes the other process's key to its own. */
static ucp_mem_h exchange_keys(void)
{
    static char theirs[1 << 16];
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = buffer,
                                   .length = size};
    ucp_mem_h region;
    void *ours;
    size_t length;
    require_ok(ucp_mem_map(peer.context, &params, &region));
    require_ok(ucp_rkey_pack(peer.context, region, &ours, &length));
    require(write(pair.socket, ours, length) > 0, "cannot send the key");
    ucp_rkey_buffer_release(ours);
    require(read(pair.socket, theirs, sizeof theirs) > 0, "the other process gave no key");
    require_ok(ucp_ep_rkey_unpack(peer.endpoint, theirs, &key));
    return region;
}

int main(int argc, char **argv)
{
    require(argc == 4, "usage: overlap polls|sleeps REPEATS SIZE");
    sleeps = !strcmp(argv[1], "sleeps"), repeats = atoi(argv[2]), size = atol(argv[3]);
    require(sleeps || !strcmp(argv[1], "polls"), "the follower either polls or sleeps");
    require(repeats > 0 && repeats <= MAX_REPEATS, "the repeats must be from 1 to 10000");
    require(size >= 16, "the size must be at least 16");
    double step_ns = ns_per_step();
    buffer = allocate(size);
    pair = fork_unpinned_pair();
    /* Each process has pages of its own before they are mapped. */
    memset(buffer, 0, size);
    uint64_t features = UCP_FEATURE_TAG | UCP_FEATURE_RMA | (sleeps ? UCP_FEATURE_WAKEUP : 0);
    peer = introduce(pair, open_peer_with(features, UCS_THREAD_MODE_SINGLE));
    if (sleeps)
        require_ok(ucp_worker_get_efd(peer.worker, &worker_fd));
    ucp_mem_h region = exchange_keys();

    for (enum role role = 0; role < ROLES; role++) {
        long steps = COMPUTATION_NS / step_ns;
        conclude(role, "transfer", series(role, true, 0));
        conclude(role, "computation", series(role, false, steps));
        conclude(role, "both", series(role, true, steps));
    }
    if (pair.leads)
        report_library();
    ucp_rkey_destroy(key);
    require_ok(ucp_mem_unmap(peer.context, region));
    part(pair, &peer);
}
