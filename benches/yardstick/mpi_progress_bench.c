/* Times operations of rank 0 that need the host's progress on rank 1, which is waiting in a barrier.
 * `rma` is a locked fetch-and-add, `ssend` a synchronous send, and `strided` one of every second double.
 *
 *   mpi_progress_bench OPS SIZES      prints mpi_bench.c's lines, with no handoff. Sizes are multiples of 8.
 *
 * Open MPI needs a one-sided component that has MPI_Win_create, such as OMPI_MCA_osc=rdma.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

enum { RMA, SSEND, STRIDED, OPS };
static const char *const NAMES[OPS] = {"rma", "ssend", "strided"};
enum { MAX_SAMPLES = 51, LARGE_SAMPLES = 5, LARGE_BYTES = 1 << 20 };
/* Long enough for a waiting rank to have stopped spinning. */
static const double IDLE_SECONDS = 0.05;

static int rank;

static int compare_doubles(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void measure_cell(int op, int bytes) {
    int count = bytes / 8, sample_count = bytes < LARGE_BYTES ? MAX_SAMPLES : LARGE_SAMPLES;
    double *buffers = malloc(sample_count * 2L * bytes), *target = calloc(count, 8), seconds[MAX_SAMPLES];
    for (long index = 0; index < sample_count * 2L * count; index++) buffers[index] = 1;
    MPI_Datatype type;
    MPI_Type_vector(count, 1, op == STRIDED ? 2 : 1, MPI_DOUBLE, &type), MPI_Type_commit(&type);
    MPI_Win window;
    if (op == RMA) MPI_Win_create(target, bytes, 8, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    MPI_Request requests[MAX_SAMPLES];
    int request_count = rank == 1 && op != RMA ? sample_count : 0;
    for (int i = 0; i < request_count; i++) MPI_Irecv(buffers + 2L * count * i, 1, type, 0, 0, MPI_COMM_WORLD, &requests[i]);
    MPI_Barrier(MPI_COMM_WORLD);
    for (double deadline = MPI_Wtime() + IDLE_SECONDS; rank == 0 && MPI_Wtime() < deadline;) {
    }
    for (int i = 0; i < sample_count && rank == 0; i++) {
        double start = MPI_Wtime();
        if (op == RMA) {
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);
            MPI_Get_accumulate(buffers, count, MPI_DOUBLE, buffers + count, count, MPI_DOUBLE, 1, 0, count, MPI_DOUBLE,
                               MPI_SUM, window);
            MPI_Win_unlock(1, window);
        } else {
            MPI_Ssend(buffers, 1, type, 1, 0, MPI_COMM_WORLD);
        }
        seconds[i] = MPI_Wtime() - start;
    }
    MPI_Barrier(MPI_COMM_WORLD);
    for (int i = 0; i < request_count; i++) MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    if (op == RMA) MPI_Win_free(&window);
    if (rank == 0) {
        qsort(seconds, sample_count, sizeof *seconds, compare_doubles);
        printf("%s %d %.0f 0 0\n", NAMES[op], bytes, 1e9 * seconds[sample_count / 2]), fflush(stdout);
    }
    MPI_Type_free(&type), free(buffers), free(target);
}

int main(int argc, char **argv) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (argc < 3) return fprintf(stderr, "usage: mpi_progress_bench OPS SIZES\n"), MPI_Abort(MPI_COMM_WORLD, 2);
    for (char *ops = argv[1], *name; (name = strsep(&ops, ","));) {
        int op = 0;
        while (op < OPS && strcmp(name, NAMES[op])) op++;
        if (op == OPS) return fprintf(stderr, "unknown call: %s\n", name), MPI_Abort(MPI_COMM_WORLD, 2);
        for (char *s = argv[2]; *s; s += *s == ',') measure_cell(op, strtol(s, &s, 10));
    }
    return MPI_Finalize();
}
