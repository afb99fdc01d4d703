/* progress NAME: a rank whose collectives complete at once must still drive the host. */
#include "harness.h"
#include <dlfcn.h>
#include <unistd.h>

#ifndef MPIX_STREAM_NULL
#define MPIX_STREAM_NULL 0
#endif

enum { PROGRESS_INTERVAL = 64 };

static int barrier_count;

static void call_self_barrier(void) { MPI_Barrier(MPI_COMM_SELF), barrier_count++; }

/* Rank 0 calls only barriers until `value` arrives. Rank 1 returns once rank 0 has left the world's barrier. */
static void wait_for_value(volatile int *value) {
    MPI_Barrier(MPI_COMM_WORLD), barrier_count++;
    if (world_rank == 1) usleep(100000);
    while (world_rank == 0 && !*value) call_self_barrier();
}

static void test_incoming_send(void) {
    static int value;
    MPI_Request request = MPI_REQUEST_NULL;
    if (world_rank == 0) MPI_Irecv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
    wait_for_value(&value);
    if (world_rank == 1) MPI_Ssend(&(int){1}, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void test_incoming_accumulate(void) {
    static _Alignas(64) int value;
    MPI_Win window;
    MPI_Win_create(&value, sizeof value, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    wait_for_value(&value);
    if (world_rank == 1) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Accumulate(&(int){1}, 1, MPI_INT, 0, 0, 1, MPI_INT, MPI_SUM, window);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_free(&window);
}

static int engine_run_count, hook_done;

/* For MPICH, 1 removes the hook. Open MPI takes the result for a count of events. */
static int count_engine_run(void *unused) { return engine_run_count++, hook_done; }

/* Each of the layer's calls for progress must run the host's engine, which a hook counts. */
static void test_engine_runs(void) {
    enum { EXPECTED_RUNS = 200 };
    int (*register_hook)(int (*)(void *)) = dlsym(RTLD_DEFAULT, "opal_progress_register");
    int (*unregister_hook)(int (*)(void *)) = dlsym(RTLD_DEFAULT, "opal_progress_unregister");
    int (*start_async)(int (*)(void *), void *, int) = dlsym(RTLD_DEFAULT, "MPIX_Async_start");
    REQUIRE(register_hook || start_async, "the host has no progress hook\n");
    if (register_hook) register_hook(count_engine_run);
    else start_async(count_engine_run, NULL, MPIX_STREAM_NULL);
    for (int call = 0; call < EXPECTED_RUNS * PROGRESS_INTERVAL; call++) call_self_barrier();
    REQUIRE(engine_run_count >= EXPECTED_RUNS, "the engine ran %d times\n", engine_run_count);
    if (register_hook) unregister_hook(count_engine_run);
    else hook_done = 1, call_self_barrier();
}

int main(int argc, char **argv) {
    const struct test tests[] = {TEST(incoming_send), TEST(incoming_accumulate), TEST(engine_runs)};
    MPI_Init(&argc, &argv);
    init_harness();
    while (barrier_count <= WARM_UP_CALLS) call_self_barrier();
    find_test(tests, LENGTH(tests), argv[1])();
    expect_report_row("Barrier", barrier_count - WARM_UP_CALLS, WARM_UP_CALLS);
    return MPI_Finalize();
}
