/*
 * OpenSHMEM puts, gets, atomics, waits and a reduction, on the symmetric heap and on static data.
 *
 * Processing elements form a ring. Each one prints the payload bytes that it moved.
 */
#include <shmem.h>

#include "check.h"

enum { LARGEST = 1 << 20, DRAWS = 50 };
static const size_t sizes[] = {1, 8, 1000, 70000, LARGEST};

static uint8_t static_area[LARGEST];
static long static_words[2];

static int me, count, next, previous;
static size_t moved;

/* Puts into the next element's area and signals it, then checks both its area and our own. */
static void put_and_get(uint8_t *area, long *flag)
{
    uint8_t *local = allocate(LARGEST);

    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t size = sizes[i];

        fill(local, size, i * count + me);
        shmem_putmem(area, local, size, next);
        shmem_fence();
        shmem_long_p(flag, i + 1, next);
        shmem_long_wait_until(flag, SHMEM_CMP_EQ, i + 1);
        CHECK(holds(area, size, i * count + previous));

        shmem_barrier_all();
        fill(local, size, -1);
        shmem_getmem(local, area, size, next);
        CHECK(holds(local, size, i * count + me));
        shmem_barrier_all();
        moved += 2 * size;
    }
    free(local);
}

/* Every element draws from element 0's counter, and then exactly one wins a swap on it. */
static void contend(long *counter)
{
    static long ours[2], all[2], work[SHMEM_REDUCE_MIN_WRKDATA_SIZE + 2], sync[SHMEM_REDUCE_SYNC_SIZE];
    long draws = count * DRAWS;

    for (size_t i = 0; i < COUNT(sync); i++)
        sync[i] = SHMEM_SYNC_VALUE;
    ours[0] = 0;
    for (int i = 0; i < DRAWS; i++)
        ours[0] += shmem_long_atomic_fetch_add(counter, 1, 0);
    shmem_barrier_all();
    ours[1] = shmem_long_atomic_compare_swap(counter, draws, -1, 0) == draws;

    shmem_long_sum_to_all(all, ours, 2, 0, 0, count, work, sync);
    CHECK(all[0] == draws * (draws - 1) / 2);
    CHECK(all[1] == 1);
    CHECK(shmem_long_g(counter, 0) == -1);
    shmem_barrier_all();
}

int main(void)
{
    shmem_init();
    me = shmem_my_pe();
    count = shmem_n_pes();
    next = (me + 1) % count;
    previous = (me + count - 1) % count;

    uint8_t *heap_area = shmem_malloc(LARGEST);
    long *heap_words = shmem_calloc(2, sizeof(long));
    CHECK(heap_area && heap_words);
    /* Without this, a put can arrive while Open MPI 4's shmem_calloc is still zeroing. */
    shmem_barrier_all();

    put_and_get(heap_area, &heap_words[0]);
    contend(&heap_words[1]);
    put_and_get(static_area, &static_words[0]);
    contend(&static_words[1]);

    printf("verified %zu bytes\n", moved);
    fflush(stdout);
    shmem_free(heap_words);
    shmem_free(heap_area);
    shmem_finalize();
    return 0;
}
