/* scenarios NAME: runs one edge case of the MPI layer, and prints the expected report. */
#include "harness.h"
#include <pthread.h>

#define WORLD MPI_COMM_WORLD

/* Adds up `rank + salt`, which distinguishes the calls on different communicators. */
static void check_allreduce(MPI_Comm comm, int salt) {
    int rank, size, sum;
    MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &size);
    MPI_Allreduce(&(int){rank + salt}, &sum, 1, MPI_INT, MPI_SUM, comm);
    REQUIRE(sum == size * (size - 1) / 2 + size * salt);
}

/* Rank 1 reaches the barrier only if rank 0, inside it, progresses the host's receive. */
static void host_not_starved(void) {
    enum { MAX_COUNT = 1 << 20 };
    static int data[MAX_COUNT];
    for (int count = 1; count <= MAX_COUNT; count <<= 10) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (world_rank == 0) MPI_Irecv(data, count, MPI_INT, 1, 0, WORLD, &request);
        MPI_Barrier(WORLD);
        if (world_rank == 1) data[count - 1] = count, MPI_Ssend(data, count, MPI_INT, 0, 0, WORLD);
        MPI_Barrier(WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        REQUIRE(world_rank > 1 || data[count - 1] == count);
    }
    expect_report_row("Barrier", 6, 0);
}

static void same_data_different_types(void) {
    enum { COUNT = 10007 };
    static int data[3 * COUNT];
    MPI_Datatype strided;
    MPI_Type_vector(COUNT, 1, 3, MPI_INT, &strided), MPI_Type_commit(&strided);
    for (int i = 0; i < 3 * COUNT; i++) data[i] = world_rank == 1 ? i : -1;
    if (world_rank == 1) MPI_Bcast(data, 1, strided, 1, WORLD);
    else MPI_Bcast(data, COUNT, MPI_INT, 1, WORLD);
    for (int i = 0; i < 3 * COUNT; i++) REQUIRE(data[i] == (world_rank == 1 ? i : i < COUNT ? 3 * i : -1));
    MPI_Type_free(&strided);
    expect_report_row("Bcast", 1, 0);
}

static void same_bits_on_all_ranks(void) {
    double sum, sums[16], terms[] = {1e16, 1, -1e16, 1};
    MPI_Allreduce(&terms[world_rank % 4], &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
    PMPI_Allgather(&sum, 1, MPI_DOUBLE, sums, 1, MPI_DOUBLE, WORLD);
    for (int rank = 0; rank < world_size; rank++) REQUIRE(sums[rank] == sum);
    expect_report_row("Allreduce", 1, 0);
}

enum { THREADS = 4, COMMS_PER_THREAD = 5, CALLS = WARM_UP_CALLS + 22 };

static void *use_comms(void *argument) {
    MPI_Comm *comms = argument;
    for (int i = 0; i < COMMS_PER_THREAD; i++) {
        for (int call = 0; call < CALLS; call++) check_allreduce(comms[i], call + 100 * i);
        MPI_Comm_free(&comms[i]);
    }
    return NULL;
}

/* Threads set up, use and free communicators with overlapping members, in no common order. */
static void threads(void) {
    MPI_Comm comms[THREADS][COMMS_PER_THREAD];
    pthread_t ids[THREADS];
    for (int t = 0; t < THREADS; t++)
        for (int i = 0; i < COMMS_PER_THREAD; i++) MPI_Comm_split(WORLD, world_rank == t + i, t % 2 * -world_rank, &comms[t][i]);
    for (int t = 0; t < THREADS; t++) pthread_create(&ids[t], NULL, use_comms, comms[(t + world_rank) % THREADS]);
    for (int t = 0; t < THREADS; t++) pthread_join(ids[t], NULL);
    expect_report_row("Allreduce", THREADS * COMMS_PER_THREAD * (CALLS - WARM_UP_CALLS), THREADS * COMMS_PER_THREAD * WARM_UP_CALLS);
}

/* More live communicators than the layer's table has slots, then handles that are reused with other members. */
static void many_communicators(void) {
    enum { LIVE = 1200, REUSED = 12, CALLS_PER_COMM = WARM_UP_CALLS + 2 };
    static MPI_Comm comms[LIVE];
    for (int i = 0; i < LIVE; i++) MPI_Comm_dup(i ? comms[i - 1] : MPI_COMM_SELF, &comms[i]), check_allreduce(comms[i], i);
    for (int i = LIVE; i < LIVE * CALLS_PER_COMM; i++) check_allreduce(comms[i % LIVE], i);
    for (int i = 0; i < LIVE; i++) MPI_Comm_free(&comms[i]);
    for (int i = 0; i < REUSED; i++) {
        MPI_Comm_split(WORLD, world_rank < i % world_size, 0, comms);
        for (int call = 0; call < CALLS_PER_COMM; call++) check_allreduce(comms[0], call);
        MPI_Comm_free(comms);
    }
    expect_report_row("Allreduce", (LIVE + REUSED) * 2, (LIVE + REUSED) * WARM_UP_CALLS);
}

static int sum_while_freed(MPI_Comm comm, int key, void *calls, void *extra) {
    MPI_Comm_set_name(comm, "closing");
    for (int call = 0; call < *(int *)calls; call++) check_allreduce(comm, call);
    return MPI_SUCCESS;
}

/* Collectives inside MPI_Comm_free must leave nothing for the handle's next owner. The later rounds
 * free as Fortran does. */
static void delete_callbacks(void) {
    enum { ITERATIONS = 8, CALLS_PER_COMM = WARM_UP_CALLS + 2 };
    int key, in_callbacks = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_while_freed, &key, NULL);
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        int from_c = iteration < ITERATIONS / 2, calls = CALLS_PER_COMM, early = world_rank != iteration % 4;
        MPI_Comm comm;
        MPI_Comm_split(WORLD, world_rank == iteration % world_size, 0, &comm);
        if (early) MPI_Comm_set_attr(comm, key, &calls);
        for (int call = 0; call < CALLS_PER_COMM; call++) check_allreduce(comm, call);
        if (!early) MPI_Comm_set_attr(comm, key, &calls);
        (from_c ? MPI_Comm_free : PMPI_Comm_free)(&comm);
        in_callbacks += calls;
    }
    expect_report_row("Allreduce", ITERATIONS * 2, ITERATIONS * WARM_UP_CALLS + in_callbacks);
}

/* MPICH runs rank 0's callback only once its receive has ended, and the others' inside MPI_Comm_free. */
static void deferred_free(void) {
    const int before[] = {0, WARM_UP_CALLS - 1, WARM_UP_CALLS, WARM_UP_CALLS + 1};
    int key, in_callback = WARM_UP_CALLS + 2, message = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, sum_while_freed, &key, NULL);
    for (int iteration = 0; iteration < 2 * LENGTH(before); iteration++) {
        MPI_Comm comm;
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Comm_dup(WORLD, &comm);
        if (iteration % 2) MPI_Comm_set_attr(comm, key, &in_callback);
        for (int call = 0; call < before[iteration / 2]; call++) check_allreduce(comm, call);
        if (iteration % 2 == 0) MPI_Comm_set_attr(comm, key, &in_callback);
        if (world_rank == 0) MPI_Irecv(&message, 1, MPI_INT, 1, 0, comm, &request);
        if (world_rank == 1) MPI_Send(&message, 1, MPI_INT, 0, 0, comm);
        MPI_Comm_free(&comm);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Comm_split(WORLD, world_rank, 0, &comm);
        check_allreduce(comm, iteration);
        MPI_Comm_free(&comm);
    }
    expect_report_row("Allreduce", 2, 2 * (3 * WARM_UP_CALLS - 1) + 2 * LENGTH(before) * (in_callback + 1));
}

/* A reduction must not modify the padding of a pair. */
#define KEEPS_PADDING(type, ...) { \
    struct { __VA_ARGS__; } in[PAIRS], out[PAIRS]; \
    for (int i = 0; i < PAIRS; i++) in[i].value = (world_rank + i) % world_size, in[i].index = in[i].tag = world_rank, out[i].tag = 77; \
    MPI_Allreduce(in, out, PAIRS, type, MPI_MINLOC, WORLD); \
    MPI_Allreduce(MPI_IN_PLACE, in, PAIRS, type, MPI_MINLOC, WORLD); \
    for (int i = 0; i < PAIRS; i++) { \
        REQUIRE(out[i].value == 0 && (out[i].index + i) % world_size == 0 && out[i].tag == 77); \
        REQUIRE(in[i].value == 0 && in[i].index == out[i].index && in[i].tag == world_rank); \
    } \
}

static void padded_pairs(void) {
    enum { PAIRS = 7 };
    KEEPS_PADDING(MPI_DOUBLE_INT, double value; int index, tag)
    KEEPS_PADDING(MPI_LONG_INT, long value; int index, tag)
    KEEPS_PADDING(MPI_SHORT_INT, short value, tag; int index)
    KEEPS_PADDING(MPI_LONG_DOUBLE_INT, long double value; int index, tag)
    expect_report_row("Allreduce", 8, 0);
}

static void intercommunicator(void) {
    MPI_Comm half, intercomm;
    int side = world_rank > 0, remote_size = side ? 1 : world_size - 1, ranks[16];
    MPI_Count counts[16];
    MPI_Aint offsets[16];
    MPI_Comm_split(WORLD, side, 0, &half);
    MPI_Intercomm_create(half, 0, WORLD, !side, 0, &intercomm);
    for (int i = 0; i < remote_size; i++) counts[i] = 1, offsets[i] = i;
    for (int call = 0; call < 2 * WARM_UP_CALLS; call++) {
        MPI_Gatherv_c(&(int){world_rank + call}, 1, MPI_INT, ranks, counts, offsets, MPI_INT, side ? 0 : MPI_ROOT, intercomm);
        for (int i = 0; i < remote_size && !side; i++) REQUIRE(ranks[i] == i + 1 + call);
    }
    MPI_Comm_free(&intercomm), MPI_Comm_free(&half);
    expect_report_row("Gatherv", 0, 2 * WARM_UP_CALLS);
}

static int last_error_class;
static void record_error(MPI_Comm *comm, int *code, ...) { MPI_Error_class(*code, &last_error_class); }

static void errors(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(record_error, &handler), MPI_Comm_set_errhandler(WORLD, handler);
    int in[2] = {0}, out[2];
    MPI_Bcast(in, 1, MPI_INT, world_size, WORLD);
    REQUIRE(last_error_class == MPI_ERR_ROOT);
    MPI_Bcast(in, -1, MPI_INT, 0, WORLD);
    REQUIRE(last_error_class == MPI_ERR_COUNT);
    MPI_Bcast(in, 1, MPI_DATATYPE_NULL, 0, WORLD);
    REQUIRE(last_error_class == MPI_ERR_TYPE);
    MPI_Allreduce(in, out, 1, MPI_FLOAT, MPI_BAND, WORLD);
    REQUIRE(last_error_class == MPI_ERR_OP);
#ifdef MPICH /* Open MPI does not check this buffer. */
    MPI_Allreduce(in, NULL, 1, MPI_SHORT_INT, MPI_MINLOC, WORLD);
    REQUIRE(last_error_class == MPI_ERR_BUFFER);
    enum { NULL_BUFFERS = 1 };
#else
    enum { NULL_BUFFERS = 0 };
#endif
    check_allreduce(WORLD, 0);
    REQUIRE(MPI_Allreduce(in, out, 1 + (world_rank == 0), MPI_INT, MPI_SUM, WORLD) && last_error_class == MPI_ERR_OTHER);
    /* The world has failed, so no other communicator can be set up through it. */
    MPI_Comm new_comm;
    MPI_Comm_dup(WORLD, &new_comm);
    for (int call = 0; call <= WARM_UP_CALLS; call++) check_allreduce(new_comm, call);
    MPI_Comm_free(&new_comm);
    expect_report_row("Bcast", 0, 3), expect_report_row("Allreduce", 1, 2 + NULL_BUFFERS + WARM_UP_CALLS);
}

/* Arguments that MPI forbids or barely allows, but that programs pass. */
static void nonstandard_arguments(void) {
    int all[16], below = -1;
    all[world_rank] = 7 * world_rank;
    MPI_Allgather(&all[world_rank], 1, MPI_INT, all, 1, MPI_INT, WORLD);
    for (int rank = 0; rank < world_size; rank++) REQUIRE(all[rank] == 7 * rank);
    MPI_Exscan(&(int){1}, world_rank ? &below : NULL, 1, MPI_INT, MPI_SUM, WORLD);
    REQUIRE(world_rank == 0 || below == world_rank);
    expect_report_row("Allgather", 1, 0), expect_report_row("Exscan", 1, 0);
}

enum { OVERLAP_COUNT = 1 << 18, OVERLAP_RANKS = 3, OVERLAP_LENGTH = 2 * OVERLAP_RANKS * OVERLAP_COUNT };

static void fill_with_indices(int *data) {
    for (int i = 0; i < OVERLAP_LENGTH; i++) data[i] = world_rank * OVERLAP_LENGTH + i;
}

static void check_block(const int *block, int source, int source_offset) {
    for (int i = 0; i < OVERLAP_COUNT; i++) REQUIRE(block[i] == source * OVERLAP_LENGTH + source_offset + i);
}

/* The v and w forms with both buffers in one array: the same blocks, partly overlapping ones and interleaved ones. */
static void overlapping_buffers(void) {
    static int data[OVERLAP_LENGTH];
    const int shifts[] = {0, 1, OVERLAP_COUNT / 2, OVERLAP_COUNT};
    int counts[OVERLAP_RANKS], offsets[OVERLAP_RANKS], byte_offsets[OVERLAP_RANKS];
    MPI_Datatype types[OVERLAP_RANKS];
    REQUIRE(world_size == OVERLAP_RANKS);
    for (int rank = 0; rank < world_size; rank++) {
        counts[rank] = OVERLAP_COUNT, offsets[rank] = 2 * rank * OVERLAP_COUNT;
        byte_offsets[rank] = offsets[rank] * sizeof(int), types[rank] = MPI_INT;
    }
    for (int index = 0; index < LENGTH(shifts); index++) {
        int shift = shifts[index], *shifted = data + shift;
        fill_with_indices(data);
        MPI_Alltoallv(data, counts, offsets, MPI_INT, shifted, counts, offsets, MPI_INT, WORLD);
        for (int rank = 0; rank < world_size; rank++) check_block(shifted + offsets[rank], rank, offsets[world_rank]);
        fill_with_indices(data);
        MPI_Alltoallw(data, counts, byte_offsets, types, shifted, counts, byte_offsets, types, WORLD);
        for (int rank = 0; rank < world_size; rank++) check_block(shifted + offsets[rank], rank, offsets[world_rank]);
        fill_with_indices(data);
        MPI_Allgatherv(shifted, OVERLAP_COUNT, MPI_INT, data, counts, offsets, MPI_INT, WORLD);
        for (int rank = 0; rank < world_size; rank++) check_block(data + offsets[rank], rank, shift);
        fill_with_indices(data);
        MPI_Gatherv(shifted, OVERLAP_COUNT, MPI_INT, data, counts, offsets, MPI_INT, 1, WORLD);
        for (int rank = 0; rank < world_size && world_rank == 1; rank++) check_block(data + offsets[rank], rank, shift);
        fill_with_indices(data);
        MPI_Scatterv(data, counts, offsets, MPI_INT, shifted, OVERLAP_COUNT, MPI_INT, 1, WORLD);
        check_block(shifted, 1, offsets[world_rank]);
    }
    const char *names[] = {"Alltoallv", "Alltoallw", "Allgatherv", "Gatherv", "Scatterv"};
    for (int index = 0; index < LENGTH(names); index++) expect_report_row(names[index], LENGTH(shifts), 0);
}

/* 2^31 + 2 bytes, which the root gives as one element with a gap. */
static void big_count(void) {
    const size_t half = (1 << 30) + 1, step = 1 << 20;
    char *data = calloc(2 * half + 1, 1);
    MPI_Datatype halves;
    MPI_Type_create_hvector(2, half, half + 1, MPI_BYTE, &halves), MPI_Type_commit(&halves);
    for (size_t i = 0; i < half && world_rank == 0; i += step) data[i] = 1 + i / step % 99, data[half + 1 + i] = -data[i];
    if (world_rank == 0) MPI_Bcast_c(data, 1, halves, 0, WORLD);
    else MPI_Bcast_c(data, 2 * half, MPI_BYTE, 0, WORLD);
    for (size_t i = 0; i < half && world_rank > 0; i += step)
        REQUIRE(data[i] == (char)(1 + i / step % 99) && data[half + i] == (char)-data[i]);
    MPI_Type_free(&halves), free(data);
    expect_report_row("Bcast", 1, 0);
}

/* As under Fortran bindings that call PMPI_Init. */
static void late_start(void) {
    MPI_Comm copy;
    MPI_Comm_dup(WORLD, &copy);
    check_allreduce(copy, 0);
    check_allreduce(WORLD, 1);
    for (int call = 0; call <= WARM_UP_CALLS; call++) check_allreduce(copy, call);
    MPI_Comm_free(&copy);
    expect_report_row("Allreduce", 2, WARM_UP_CALLS);
}

int run_scenario(const char *name) {
#define SCENARIO(name) {#name, name}
    const struct { const char *name; void (*run)(void); } scenarios[] = {
        SCENARIO(host_not_starved), SCENARIO(same_data_different_types), SCENARIO(same_bits_on_all_ranks),
        SCENARIO(threads), SCENARIO(many_communicators), SCENARIO(intercommunicator), SCENARIO(errors),
        SCENARIO(nonstandard_arguments), SCENARIO(overlapping_buffers), SCENARIO(big_count), SCENARIO(late_start),
        SCENARIO(delete_callbacks), SCENARIO(deferred_free), SCENARIO(padded_pairs),
    };
    int index = 0, required = strcmp(name, "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, provided;
    (strcmp(name, "late_start") ? MPI_Init_thread : PMPI_Init_thread)(NULL, NULL, required, &provided);
    init_harness();
    while (index < LENGTH(scenarios) && strcmp(name, scenarios[index].name)) index++;
    REQUIRE(index < LENGTH(scenarios) && provided >= required);
    scenarios[index].run();
    fflush(stdout);
    return MPI_Finalize();
}

int main(int argc, char **argv) { return argc == 2 ? run_scenario(argv[1]) : 2; }
