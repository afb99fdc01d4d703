/* Helpers for the test programs. They use PMPI_* internally, which bypasses the layer. */
#define _GNU_SOURCE
#include <mpi.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#define REQUIRE(condition, ...)                                                \
    do {                                                                       \
        if (!(condition)) {                                                    \
            fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
            fprintf(stderr, " " __VA_ARGS__);                                  \
            PMPI_Abort(MPI_COMM_WORLD, 1), exit(1);                            \
        }                                                                      \
    } while (0)

/* The number of calls on a new communicator that fall back to the host. */
enum { WARM_UP_CALLS = 32 };

static int world_rank, world_size;

static void init_harness(void) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    PMPI_Comm_rank(MPI_COMM_WORLD, &world_rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &world_size);
}

/* Prints a row that the layer's report must have. All ranks call it with their own counts. */
static void expect_report_row(const char *collective, int accelerated, int host) {
    int local_counts[2] = {accelerated, host}, totals[2];
    PMPI_Reduce(local_counts, totals, 2, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (world_rank == 0 && totals[0] + totals[1] > 0) printf("MPI_%s %d %d\n", collective, totals[0], totals[1]);
}

struct test { const char *name; void (*run)(void); };
#define TEST(name) {#name, test_##name}

static inline void (*find_test(const struct test *tests, int test_count, const char *name))(void) {
    int index = 0;
    while (index < test_count && strcmp(name, tests[index].name)) index++;
    REQUIRE(index < test_count, "unknown test: %s\n", name);
    return tests[index].run;
}

/* Under a host that lacks the big-count forms, the layer supplies them. */
#if MPI_VERSION < 4
#define BIG(name, ...) __attribute__((weak)) int MPI_##name##_c(__VA_ARGS__, MPI_Comm)
#define PLAIN const void *, MPI_Count, MPI_Datatype
#define COUNTED const void *, const MPI_Count *, const MPI_Aint *
#define OPERANDS(count) const void *, void *, count, MPI_Datatype, MPI_Op
BIG(Bcast, PLAIN, int);
BIG(Gather, PLAIN, PLAIN, int);
BIG(Gatherv, PLAIN, COUNTED, MPI_Datatype, int);
BIG(Scatter, PLAIN, PLAIN, int);
BIG(Scatterv, COUNTED, MPI_Datatype, PLAIN, int);
BIG(Allgather, PLAIN, PLAIN);
BIG(Allgatherv, PLAIN, COUNTED, MPI_Datatype);
BIG(Alltoall, PLAIN, PLAIN);
BIG(Alltoallv, COUNTED, MPI_Datatype, COUNTED, MPI_Datatype);
BIG(Alltoallw, COUNTED, const MPI_Datatype *, COUNTED, const MPI_Datatype *);
BIG(Reduce, OPERANDS(MPI_Count), int);
BIG(Allreduce, OPERANDS(MPI_Count));
BIG(Reduce_scatter_block, OPERANDS(MPI_Count));
BIG(Reduce_scatter, OPERANDS(const MPI_Count *));
BIG(Scan, OPERANDS(MPI_Count));
BIG(Exscan, OPERANDS(MPI_Count));
#endif
