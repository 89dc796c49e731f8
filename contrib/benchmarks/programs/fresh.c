/* Usage: mpirun -np 2 fresh [--distances] MILLISECONDS SIZE...
 *
 * Times MPI ping-pong (half a round trip) and two-way exchange as an application would see them:
 * every message is written just before it is sent, and read in full once it is received.
 * --distances says how far apart the cores were, and needs a core for each rank. */
#include "measure.h"
#include <fcntl.h>
#include <mpi.h>

static int rank, size;
static char *outgoing, *incoming;
static uint64_t serial;

static long agree(long count)
{
    MPI_Bcast(&count, 1, MPI_LONG, 0, MPI_COMM_WORLD);
    return count;
}

static void ping_pong(long count)
{
    for (long turn = 0; turn < 2 * count; turn++) {
        if (turn % 2 == rank) {
            fill(outgoing, size, ++serial);
            MPI_Send(outgoing, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(incoming, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            verify(incoming, size, ++serial);
        }
    }
}

static void exchange(long count)
{
    for (; count > 0; count--, serial += 2) {
        fill(outgoing, size, serial + 1 + rank);
        MPI_Sendrecv(outgoing, size, MPI_BYTE, !rank, 0, incoming, size, MPI_BYTE, !rank, 0, MPI_COMM_WORLD,
                     MPI_STATUS_IGNORE);
        verify(incoming, size, serial + 1 + !rank);
    }
}

static void meet_beacons(void)
{
    char path[64];
    int fd = memfd_create("beacons", 0);
    require(fd >= 0 && ftruncate(fd, 2 * sizeof *beacons) == 0, "cannot make a page to share");
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getpid(), fd);
    MPI_Bcast(path, sizeof path, MPI_CHAR, 0, MPI_COMM_WORLD);
    require((fd = open(path, O_RDWR)) >= 0, "cannot open the other rank's page");
    share_beacons(fd);
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
    bool distances = argc > 1 && strcmp(argv[1], "--distances") == 0;
    int first = 1 + distances;
    require(argc > first + 1, "usage: mpirun -np 2 fresh [--distances] MILLISECONDS SIZE...");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (distances)
        meet_beacons();
    double millis = atof(argv[first]);
    outgoing = allocate(largest(argv + first + 1));
    incoming = allocate(largest(argv + first + 1));
    /* Connecting and first-use costs stay out of the first size. */
    measure(rank == 0, millis, agree, ping_pong);
    for (char **sizes = argv + first + 1; *sizes; sizes++) {
        size = atoi(*sizes);
        double round_trip = measure(rank == 0, millis, agree, ping_pong);
        if (rank == 0)
            report("ping-pong", size, round_trip / 2, distance);
        double both_ways = measure(rank == 0, millis, agree, exchange);
        if (rank == 0)
            report("exchange", size, both_ways, distance);
    }
    MPI_Finalize();
}
