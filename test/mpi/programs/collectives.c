/* Verified collectives over a range of sizes. Rank 0 prints the bytes that it received from others. */
#include <mpi.h>

#include "check.h"

static const int counts[] = {1, 25, 1024, 20000, 1 << 19};
static int rank, ranks;

/* Element `i` of what `from` has for `to`. Sums of these do not overflow. */
static int element(int from, int to, int i)
{
    return pattern(from * 64 + to, i) + i;
}

static void check_blocks(const int *in, int count, int to)
{
    for (int from = 0; from < ranks; from++)
        for (int i = 0; i < count; i++) CHECK(in[from * count + i] == element(from, to, i));
}

static void check_sums(const int *in, int count)
{
    for (int i = 0; i < count; i++) {
        int sum = 0;
        for (int from = 0; from < ranks; from++) sum += element(from, 0, i);
        CHECK(in[i] == sum);
    }
}

int main(int argc, char **argv)
{
    size_t total = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    for (size_t c = 0; c < COUNT(counts); c++) {
        int count = counts[c];
        size_t block = count * sizeof(int);
        int *out = (int *)allocate(block * ranks), *in[6];
        MPI_Request request;

        for (size_t i = 0; i < COUNT(in); i++) in[i] = (int *)allocate(block * ranks);
        for (int to = 0; to < ranks; to++)
            for (int i = 0; i < count; i++) out[to * count + i] = element(rank, to, i);

        MPI_Ialltoall(out, count, MPI_INT, in[0], count, MPI_INT, MPI_COMM_WORLD, &request);
        MPI_Alltoall(out, count, MPI_INT, in[1], count, MPI_INT, MPI_COMM_WORLD);
        MPI_Allgather(out, count, MPI_INT, in[2], count, MPI_INT, MPI_COMM_WORLD);
        MPI_Allreduce(out, in[3], count, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        MPI_Reduce(out, in[4], count, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
        MPI_Bcast(rank == 1 ? out : in[5], count, MPI_INT, 1, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);

        check_blocks(in[0], count, rank);
        check_blocks(in[1], count, rank);
        check_blocks(in[2], count, 0);
        check_sums(in[3], count);
        if (rank == 0) check_sums(in[4], count);
        for (int i = 0; rank != 1 && i < count; i++) CHECK(in[5][i] == element(1, 0, i));

        total += (3 * (ranks - 1) + 3) * block;
        for (size_t i = 0; i < COUNT(in); i++) free(in[i]);
        free(out);
    }

    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) printf("verified %zu bytes\n", total);
    MPI_Finalize();
    return 0;
}
