/*
 * Usage: absent send|receive|flush|lock
 *
 * Rank 0 finishes transfers while rank 1 computes and makes no MPI call. Files in the working folder say
 * when rank 1 has left and when it may come back, so no timing can make the program pass.
 *
 *   send     rank 1 has posted a large send
 *   receive  rank 1 has posted a large receive
 *   flush    rank 0 gets, puts and flushes, under a lock that it took while rank 1 was there
 *   lock     rank 0 locks, gets, puts, adds and unlocks
 *
 * Rank 0 prints the payload bytes that it moved.
 */
#include <fcntl.h>
#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "check.h"

enum { ACTIVE, ABSENT };
/* The largest is more than any socket or ring can buffer. */
enum { LARGEST = 16 << 20, PATIENCE_SECONDS = 60 };
static const int sizes[] = {8, 3000, 300000, LARGEST};
/* The seed of what rank 1 starts with. Each put has its size for a seed. */
enum { ORIGINAL = 1 };

struct exposed {
    int64_t counter;
    uint8_t bytes[LARGEST];
};

static int rank;
static size_t moved;

static void announce(const char *file)
{
    CHECK(close(creat(file, 0600)) == 0);
}

static void compute_until(const char *file)
{
    time_t deadline = time(NULL) + PATIENCE_SECONDS;

    while (unlink(file) != 0) {
        for (volatile int i = 0; i < 100000; i++)
            continue;
        if (time(NULL) > deadline) {
            fprintf(stderr, "rank %d has waited %d s for '%s'\n", rank, PATIENCE_SECONDS, file);
            exit(1);
        }
    }
}

static void be_absent(void)
{
    announce("left");
    compute_until("finished");
}

/* Keeps MPI going, since rank 1 may need that to leave its last call. */
static void await_absence(void)
{
    int found;

    while (unlink("left") != 0)
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &found, MPI_STATUS_IGNORE);
}

static void pass_message(int sender)
{
    uint8_t *bytes = allocate(LARGEST);
    MPI_Request request;

    if (rank == sender)
        fill(bytes, LARGEST, ORIGINAL);
    if (rank == ACTIVE)
        await_absence();
    if (rank == sender)
        MPI_Isend(bytes, LARGEST, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &request);
    else
        MPI_Irecv(bytes, LARGEST, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &request);
    if (rank == ABSENT)
        be_absent();
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK(holds(bytes, LARGEST, ORIGINAL));
    if (rank == ACTIVE)
        announce("finished");
    moved += LARGEST;
    free(bytes);
}

/* A put or a get, which has finished at both ends on return. */
static void transfer(MPI_Win window, bool locks, bool puts, uint8_t *bytes, int size)
{
    MPI_Aint at = offsetof(struct exposed, bytes);

    if (locks)
        MPI_Win_lock(puts ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, ABSENT, 0, window);
    if (puts)
        MPI_Put(bytes, size, MPI_BYTE, ABSENT, at, size, MPI_BYTE, window);
    else
        MPI_Get(bytes, size, MPI_BYTE, ABSENT, at, size, MPI_BYTE, window);
    if (locks)
        MPI_Win_unlock(ABSENT, window);
    else
        MPI_Win_flush(ABSENT, window);
    moved += size;
}

static void expect(MPI_Win window, bool locks, int size, uint32_t seed)
{
    uint8_t *bytes = allocate(size);

    transfer(window, locks, false, bytes, size);
    CHECK(holds(bytes, size, seed));
    free(bytes);
}

static int64_t increment(MPI_Win window)
{
    int64_t one = 1, before = -1;

    MPI_Win_lock(MPI_LOCK_SHARED, ABSENT, 0, window);
    MPI_Fetch_and_op(&one, &before, MPI_INT64_T, ABSENT, offsetof(struct exposed, counter), MPI_SUM, window);
    MPI_Win_unlock(ABSENT, window);
    return before;
}

static void access_window(MPI_Win window, bool locks)
{
    uint8_t *bytes = allocate(LARGEST);

    for (size_t i = 0; i < COUNT(sizes); i++)
        expect(window, locks, sizes[i], ORIGINAL);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        fill(bytes, sizes[i], sizes[i]);
        transfer(window, locks, true, bytes, sizes[i]);
        expect(window, locks, sizes[i], sizes[i]);
        if (locks)
            CHECK(increment(window) == (int64_t)i);
    }
    free(bytes);
}

static void use_window(MPI_Win window, struct exposed *exposed, bool locks)
{
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window);
    exposed->counter = 0;
    fill(exposed->bytes, LARGEST, ORIGINAL);
    MPI_Win_unlock(rank, window);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == ACTIVE && !locks) {
        MPI_Win_lock(MPI_LOCK_SHARED, ABSENT, 0, window);
        /* MPI may put off taking a lock until an access needs it. */
        expect(window, false, 1, ORIGINAL);
    }
    MPI_Barrier(MPI_COMM_WORLD);

    if (rank == ACTIVE) {
        await_absence();
        access_window(window, locks);
        announce("finished");
        if (!locks)
            MPI_Win_unlock(ABSENT, window);
    } else {
        be_absent();
        MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window);
        CHECK(holds(exposed->bytes, LARGEST, LARGEST));
        CHECK(exposed->counter == (locks ? (int64_t)COUNT(sizes) : 0));
        MPI_Win_unlock(rank, window);
    }
    MPI_Win_free(&window);
}

/* On the heap, and then on memory that MPI allocates. */
static void use_windows(bool locks)
{
    struct exposed *exposed = (struct exposed *)allocate(sizeof(*exposed));
    MPI_Win window;

    MPI_Win_create(exposed, sizeof(*exposed), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    use_window(window, exposed, locks);
    free(exposed);
    MPI_Win_allocate(sizeof(*exposed), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
    use_window(window, exposed, locks);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    CHECK(argc == 2);
    if (strcmp(argv[1], "send") == 0)
        pass_message(ABSENT);
    else if (strcmp(argv[1], "receive") == 0)
        pass_message(ACTIVE);
    else if (strcmp(argv[1], "flush") == 0)
        use_windows(false);
    else if (strcmp(argv[1], "lock") == 0)
        use_windows(true);
    else
        CHECK(!"the case is send, receive, flush or lock");

    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == ACTIVE)
        printf("verified %zu bytes\n", moved);
    MPI_Finalize();
    return 0;
}
