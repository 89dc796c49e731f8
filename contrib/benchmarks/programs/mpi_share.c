/* Preloaded into an MPI program, it prints the share of each rank's time that went on communication calls. */
#include <mpi.h>
#include <stdio.h>

static double started, inside;

#define TIMED(name, parameters, arguments)   \
    int name parameters {                    \
        double start = PMPI_Wtime();         \
        int result = P##name arguments;      \
        inside += PMPI_Wtime() - start;      \
        return result;                       \
    }
#define DATA(x) void *x, int x##_count, MPI_Datatype x##_type
#define PASS(x) x, x##_count, x##_type
#define ROUTE int peer, int tag, MPI_Comm comm

TIMED(MPI_Send, (const DATA(out), ROUTE), (PASS(out), peer, tag, comm))
TIMED(MPI_Ssend, (const DATA(out), ROUTE), (PASS(out), peer, tag, comm))
TIMED(MPI_Isend, (const DATA(out), ROUTE, MPI_Request *request), (PASS(out), peer, tag, comm, request))
TIMED(MPI_Issend, (const DATA(out), ROUTE, MPI_Request *request), (PASS(out), peer, tag, comm, request))
TIMED(MPI_Recv, (DATA(in), ROUTE, MPI_Status *status), (PASS(in), peer, tag, comm, status))
TIMED(MPI_Irecv, (DATA(in), ROUTE, MPI_Request *request), (PASS(in), peer, tag, comm, request))
TIMED(MPI_Sendrecv, (const DATA(out), int to, int out_tag, DATA(in), ROUTE, MPI_Status *status),
      (PASS(out), to, out_tag, PASS(in), peer, tag, comm, status))
TIMED(MPI_Iprobe, (ROUTE, int *found, MPI_Status *status), (peer, tag, comm, found, status))
TIMED(MPI_Test, (MPI_Request *request, int *done, MPI_Status *status), (request, done, status))
TIMED(MPI_Testany, (int count, MPI_Request requests[], int *index, int *done, MPI_Status *status),
      (count, requests, index, done, status))
TIMED(MPI_Wait, (MPI_Request *request, MPI_Status *status), (request, status))
TIMED(MPI_Waitany, (int count, MPI_Request requests[], int *index, MPI_Status *status), (count, requests, index, status))
TIMED(MPI_Waitall, (int count, MPI_Request requests[], MPI_Status *statuses), (count, requests, statuses))
TIMED(MPI_Barrier, (MPI_Comm comm), (comm))
TIMED(MPI_Bcast, (DATA(data), int root, MPI_Comm comm), (PASS(data), root, comm))
TIMED(MPI_Reduce, (const void *out, DATA(in), MPI_Op op, int root, MPI_Comm comm), (out, PASS(in), op, root, comm))
TIMED(MPI_Allreduce, (const void *out, DATA(in), MPI_Op op, MPI_Comm comm), (out, PASS(in), op, comm))
TIMED(MPI_Gather, (const DATA(out), DATA(in), int root, MPI_Comm comm), (PASS(out), PASS(in), root, comm))
TIMED(MPI_Alltoall, (const DATA(out), DATA(in), MPI_Comm comm), (PASS(out), PASS(in), comm))

int MPI_Init(int *argc, char ***argv) {
    int result = PMPI_Init(argc, argv);
    started = PMPI_Wtime();
    return result;
}

int MPI_Finalize(void) {
    fprintf(stderr, "share %f\n", inside / (PMPI_Wtime() - started));
    return PMPI_Finalize();
}
