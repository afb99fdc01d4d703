/* startup accelerated|host [late]: after set-up, no message of the layer's is pending, and a collective takes the
 * given path. With `late`, set-up happens inside that collective, while a wildcard receive is posted. */
#include "harness.h"

int main(int argc, char **argv) {
    int accelerated = !strcmp(argv[1], "accelerated"), late = argc > 2, sum, found;
    MPI_Request request;
    (late ? PMPI_Init : MPI_Init)(NULL, NULL);
    init_harness();
    MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    MPI_Allreduce(&(int){1}, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    REQUIRE(sum == world_size);
    PMPI_Barrier(MPI_COMM_WORLD);
    MPI_Test(&request, &found, MPI_STATUS_IGNORE);
    REQUIRE(!found, "the program received a message of the layer's\n");
    MPI_Cancel(&request), MPI_Wait(&request, MPI_STATUS_IGNORE);
    expect_report_row("Allreduce", accelerated, !accelerated);
    return MPI_Finalize();
}
