/*
 * Two-sided and one-sided traffic from several threads at once, under MPI_THREAD_MULTIPLE.
 *
 * Ranks form a ring. Each thread has a tag and a slice of the window to itself, and all threads of
 * all ranks share one counter. Rank 0 prints the payload bytes that each rank moved.
 */
#include <mpi.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stddef.h>

#include "check.h"

enum { THREADS = 3, ROUNDS = 2, LARGEST = 300000 };
static const int sizes[] = {1, 90, 3000, 20000, LARGEST};
enum { STEPS = ROUNDS * COUNT(sizes) };

struct exposed {
    int64_t counter;
    uint8_t slices[THREADS][LARGEST];
};

static int rank, ranks, next, previous;
static MPI_Win window;
static atomic_size_t moved;
/* The sum of the values that this rank's threads drew from the counter. */
static _Atomic int64_t drawn;

static uint32_t seed(int from, int thread, int step)
{
    return (from * THREADS + thread) * STEPS + step;
}

/* Passes a message round the ring: to a posted receive on even steps, to a probe on odd ones. */
static void exchange(int thread, int step, const uint8_t *out, uint8_t *in, int size)
{
    MPI_Request send, receive;
    MPI_Message message;
    MPI_Status status;
    int received;

    if (step % 2 == 0) {
        MPI_Irecv(in, LARGEST, MPI_BYTE, previous, thread, MPI_COMM_WORLD, &receive);
        MPI_Issend(out, size, MPI_BYTE, next, thread, MPI_COMM_WORLD, &send);
    } else {
        MPI_Isend(out, size, MPI_BYTE, next, thread, MPI_COMM_WORLD, &send);
        MPI_Mprobe(MPI_ANY_SOURCE, thread, MPI_COMM_WORLD, &message, &status);
        MPI_Imrecv(in, LARGEST, MPI_BYTE, &message, &receive);
    }
    MPI_Wait(&receive, &status);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    MPI_Get_count(&status, MPI_BYTE, &received);
    CHECK(received == size && status.MPI_SOURCE == previous && status.MPI_TAG == thread);
    CHECK(holds(in, size, seed(previous, thread, step)));
    moved += size;
}

/* Writes this thread's slice on the next rank, reads it back, and draws from the counter. */
static void access_window(int thread, int step, const uint8_t *out, uint8_t *in, int size)
{
    MPI_Aint slice = offsetof(struct exposed, slices) + thread * LARGEST;
    int64_t one = 1, value;

    MPI_Put(out, size, MPI_BYTE, next, slice, size, MPI_BYTE, window);
    MPI_Win_flush(next, window);
    MPI_Get(in, size, MPI_BYTE, next, slice, size, MPI_BYTE, window);
    MPI_Win_flush(next, window);
    CHECK(holds(in, size, seed(rank, thread, step)));
    moved += 2 * size;

    MPI_Fetch_and_op(&one, &value, MPI_INT64_T, 0, offsetof(struct exposed, counter), MPI_SUM, window);
    MPI_Win_flush(0, window);
    drawn += value;
}

static void *work(void *argument)
{
    int thread = (intptr_t)argument;
    uint8_t *out = allocate(LARGEST), *in = allocate(LARGEST);

    for (int step = 0; step < STEPS; step++) {
        int size = sizes[step % COUNT(sizes)];

        fill(out, size, seed(rank, thread, step));
        exchange(thread, step, out, in, size);
        access_window(thread, step, out, in, size);
    }
    free(out);
    free(in);
    return NULL;
}

int main(int argc, char **argv)
{
    pthread_t threads[THREADS];
    struct exposed *exposed = (struct exposed *)allocate(sizeof(*exposed));
    int provided;

    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    CHECK(provided == MPI_THREAD_MULTIPLE);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    MPI_Win_create(exposed, sizeof(*exposed), 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);

    MPI_Win_lock_all(0, window);
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, work, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    MPI_Win_unlock_all(window);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_free(&window);

    /* The last puts are in our own memory, and the draws were 0, 1, 2 and so on, once each. */
    int64_t draws = ranks * THREADS * STEPS, ours = drawn, all;
    for (int i = 0; i < THREADS; i++)
        CHECK(holds(exposed->slices[i], LARGEST, seed(previous, i, STEPS - 1)));
    CHECK(exposed->counter == (rank == 0 ? draws : 0));
    MPI_Allreduce(&ours, &all, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    CHECK(all == draws * (draws - 1) / 2);

    if (rank == 0)
        printf("verified %zu bytes\n", (size_t)moved);
    MPI_Finalize();
    free(exposed);
    return 0;
}
