/* A verified all-to-all over a range of sizes, up to the argument if there is one. Rank 0 prints
 * the bytes that each pair exchanged. */
#include <mpi.h>

#include "check.h"

static const int sizes[] = {0, 1, 100, 4096, 9000, 70000, 1 << 20, 4 << 20};

static uint32_t seed(int from, int to, int size)
{
    return size * 4096u + from * 64 + to;
}

int main(int argc, char **argv)
{
    int rank, ranks;
    size_t total = 0;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);

    for (size_t i = 0; i < COUNT(sizes) && (argc < 2 || sizes[i] <= atoi(argv[1])); i++) {
        size_t size = sizes[i];
        uint8_t *out = allocate(size * ranks), *in = allocate(size * ranks);

        for (int peer = 0; peer < ranks; peer++)
            fill(out + peer * size, size, seed(rank, peer, size));
        MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
        for (int peer = 0; peer < ranks; peer++)
            CHECK(holds(in + peer * size, size, seed(peer, rank, size)));

        total += size;
        free(out);
        free(in);
    }

    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0)
        printf("verified %zu bytes\n", total);
    MPI_Finalize();
    return 0;
}
