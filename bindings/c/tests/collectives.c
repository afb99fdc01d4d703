// Every collective in every form, and the arguments that they reject.
#include "check.h"

enum { N = 3, CAPACITY = 256, SENTINEL = -7 };
static int32_t in[CAPACITY], out[CAPACITY];
static shmcoll_request *request;
static shmcoll_form form;

static int32_t input_value(int from, int index) { return 1000 * from + index; }
static int32_t expected_sum(int ranks, int index) { return 500 * ranks * (ranks - 1) + ranks * index; }

static void reset_buffers(void) {
    for (int i = 0; i < CAPACITY; i++) in[i] = input_value(rank, i), out[i] = SENTINEL;
}

static void complete_request(void) {
    if (form.kind == 2) EXPECT_OK(shmcoll_start(request));
    EXPECT_OK(shmcoll_wait(&request, NULL));
    EXPECT((request != NULL) == (form.kind == 2));
    EXPECT_OK(shmcoll_request_free(&request));
}

#define RUN(call) (reset_buffers(), EXPECT_OK(call), complete_request())
// The first `len` elements of `out` are `expected`, as a function of `i`, and no others were written.
#define EXPECT_RESULT(len, expected) \
    for (int i = 0; i < CAPACITY; i++) EXPECT(out[i] == (i < (len) ? (expected) : SENTINEL))

static void test_equal_blocks(int root) {
    int is_root = rank == root;
    RUN(shmcoll_barrier(world, form));
    RUN(shmcoll_broadcast(world, is_root ? in : out, N, SHMCOLL_I32, root, form));
    EXPECT_RESULT(is_root ? 0 : N, input_value(root, i));
    RUN(shmcoll_gather(world, in, is_root ? out : NULL, N, SHMCOLL_I32, root, form));
    EXPECT_RESULT(is_root ? N * size : 0, input_value(i / N, i % N));
    RUN(shmcoll_scatter(world, is_root ? in : NULL, out, N, SHMCOLL_I32, root, form));
    EXPECT_RESULT(N, input_value(root, rank * N + i));
    RUN(shmcoll_allgather(world, in, out, N, SHMCOLL_I32, form));
    EXPECT_RESULT(N * size, input_value(i / N, i % N));
    RUN(shmcoll_alltoall(world, in, out, N, SHMCOLL_I32, form));
    EXPECT_RESULT(N * size, input_value(i / N, rank * N + i % N));
    RUN(shmcoll_alltoall(world, SHMCOLL_IN_PLACE, in, N, SHMCOLL_I32, form));
    EXPECT(in[N * size - 1] == input_value(size - 1, rank * N + N - 1));

    RUN(shmcoll_reduce(world, in, is_root ? out : NULL, N, SHMCOLL_I32, SHMCOLL_SUM, root, form));
    EXPECT_RESULT(is_root ? N : 0, expected_sum(size, i));
    RUN(shmcoll_allreduce(world, in, out, N, SHMCOLL_I32, SHMCOLL_MAX, form));
    EXPECT_RESULT(N, input_value(size - 1, i));
    RUN(shmcoll_reduce_scatter(world, in, out, N, SHMCOLL_I32, SHMCOLL_SUM, form));
    EXPECT_RESULT(N, expected_sum(size, rank * N + i));
    RUN(shmcoll_reduce_scatter(world, SHMCOLL_IN_PLACE, in, N, SHMCOLL_I32, SHMCOLL_SUM, form));
    EXPECT(in[1] == expected_sum(size, rank * N + 1));
    RUN(shmcoll_scan(world, in, out, N, SHMCOLL_I32, SHMCOLL_SUM, form));
    EXPECT_RESULT(N, expected_sum(rank + 1, i));
    RUN(shmcoll_exscan(world, in, out, N, SHMCOLL_I32, SHMCOLL_SUM, form));
    EXPECT_RESULT(rank ? N : 0, expected_sum(rank, i));
}

// Rank r has r elements, at r * MAX_RANKS.
static void test_counted_blocks(int root, shmcoll_counts counts, shmcoll_counts starts, shmcoll_counts receive_counts) {
    enum { M = MAX_RANKS };
    int is_root = rank == root, offset = rank * (rank - 1) / 2;
    shmcoll_counts root_counts = is_root ? counts : SHMCOLL_NO_COUNTS;
    RUN(shmcoll_gatherv(world, in, rank, out, root_counts, starts, SHMCOLL_I32, root, form));
    EXPECT_RESULT(is_root ? M * size : 0, i % M < i / M ? input_value(i / M, i % M) : SENTINEL);
    RUN(shmcoll_scatterv(world, in, root_counts, starts, out, rank, SHMCOLL_I32, root, form));
    EXPECT_RESULT(rank, input_value(root, rank * M + i));
    RUN(shmcoll_allgatherv(world, in, rank, out, counts, starts, SHMCOLL_I32, form));
    EXPECT_RESULT(M * size, i % M < i / M ? input_value(i / M, i % M) : SENTINEL);
    RUN(shmcoll_alltoallv(world, in, counts, starts, out, receive_counts, starts, SHMCOLL_I32, form));
    EXPECT_RESULT(M * size, i % M < rank ? input_value(i / M, rank * M + i % M) : SENTINEL);
    RUN(shmcoll_reduce_scatterv(world, in, out, counts, SHMCOLL_I32, SHMCOLL_SUM, form));
    EXPECT_RESULT(rank, expected_sum(size, offset + i));
    RUN(shmcoll_reduce_scatterv(world, SHMCOLL_IN_PLACE, in, counts, SHMCOLL_I32, SHMCOLL_SUM, form));
    EXPECT(rank == 0 || in[0] == expected_sum(size, offset));
}

// Each rank gets a column of every rank's matrix, and stores it backwards.
static void test_layouts(void) {
    shmcoll_layout columns[MAX_RANKS], reversed[MAX_RANKS];
    shmcoll_run runs[MAX_RANKS][N];
    for (int peer = 0; peer < size; peer++) {
        for (int i = 0; i < N; i++) runs[peer][i] = (shmcoll_run){peer * N + N - 1 - i, 1};
        columns[peer] = (shmcoll_layout){.first = {peer, 1}, .count = N, .stride = size};
        reversed[peer] = (shmcoll_layout){.count = N, .runs = runs[peer]};
    }
    RUN(shmcoll_alltoallw(world, in, columns, out, reversed, SHMCOLL_I32, form));
    EXPECT_RESULT(N * size, input_value(i / N, rank + (N - 1 - i % N) * size));
}

typedef struct { int64_t digits, scale; } number;

static void append_digits(const void *left, const void *right, void *result, size_t count, void *context) {
    EXPECT(context == &form && ((uintptr_t)left | (uintptr_t)right | (uintptr_t)result) % _Alignof(number) == 0);
    for (size_t i = 0; i < count; i++) {
        number a = ((const number *)left)[i], b = ((const number *)right)[i];
        ((number *)result)[i] = (number){a.digits * b.scale + b.digits, a.scale * b.scale};
    }
}

static void test_operations(void) {
    shmcoll_op op;
    shmcoll_type type = SHMCOLL_RECORD(sizeof(number));
    number input = {rank + 1, 10}, all, expected = {0, 1};
    char unaligned[sizeof input + 1];
    memcpy(unaligned + 1, &input, sizeof input);
    for (int peer = 0; peer < size; peer++) expected.digits = expected.digits * 10 + peer + 1;
    EXPECT_OK(shmcoll_op_new(append_digits, &form, type, &op));
    EXPECT_OK(shmcoll_allreduce(world, unaligned + 1, &all, 1, type, op, form));
    EXPECT_OK(shmcoll_op_free(op));
    complete_request();
    EXPECT(all.digits == expected.digits);
    EXPECT_INVALID(shmcoll_op_free(op), "not a user-defined operation");

    struct { double value; int index; } local = {-rank, rank}, minimum;
    RUN(shmcoll_allreduce(world, &local, &minimum, 1, SHMCOLL_F64_LOC, SHMCOLL_MINLOC, form));
    EXPECT(minimum.value == 1 - size && minimum.index == size - 1);
}

// Only rank 0 makes the bad call, and the others must not be left waiting for it.
#define EXPECT_INVALID_ON_ALL_RANKS(call, fragment) \
    do { \
        shmcoll_comm *comm; \
        EXPECT_OK(shmcoll_duplicate(world, &comm)); \
        if (rank == 0) EXPECT_INVALID(call, fragment); \
        EXPECT_INVALID(shmcoll_barrier(comm, SHMCOLL_BLOCKING), fragment); \
        EXPECT_INVALID(shmcoll_close(comm), fragment); \
    } while (0)

static void test_invalid_arguments(void) {
    int32_t negative[MAX_RANKS] = {-1};
    int16_t narrow[MAX_RANKS] = {0};
    int64_t huge[MAX_RANKS] = {INT64_MAX};
    shmcoll_counts huge_counts = SHMCOLL_COUNTS(huge);
    form = SHMCOLL_BLOCKING;
    EXPECT_INVALID(shmcoll_barrier(NULL, form), "comm is null");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_barrier(comm, SHMCOLL_NONBLOCKING(NULL)), "request is null");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_broadcast(comm, NULL, 1, SHMCOLL_I32, 0, form), "buffer is null");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_broadcast(comm, in, -1, SHMCOLL_I32, 0, form), "overflows");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_broadcast(comm, in, 1, SHMCOLL_I32, -1, form), "root is negative");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_broadcast(comm, in, 1, SHMCOLL_I32, size, form), "is not one of");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_broadcast(comm, SHMCOLL_IN_PLACE, 1, SHMCOLL_I32, 0, form), "in place");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allreduce(comm, in, out, 1, SHMCOLL_SUM, SHMCOLL_I32, form), "invalid type");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allreduce(comm, in, out, 1, SHMCOLL_I32, 0, form), "invalid operation");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allreduce(comm, in, out, 1, SHMCOLL_F32, SHMCOLL_BIT_OR, form), "not defined");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allreduce(comm, in, in, 1, SHMCOLL_I32, SHMCOLL_SUM, form), "overlap");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allgather(comm, out + size - 1, out, 1, SHMCOLL_I32, form), "overlap");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_scatter(comm, in, in + size - 1, 1, SHMCOLL_I32, 0, form), "overlap");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allgatherv(comm, in, 0, out, SHMCOLL_COUNTS(negative), huge_counts, SHMCOLL_I32, form), "negative");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allgatherv(comm, in, 0, out, SHMCOLL_COUNTS(narrow), huge_counts, SHMCOLL_I32, form), "2 bytes");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allgatherv(comm, in, 0, out, SHMCOLL_NO_COUNTS, huge_counts, SHMCOLL_I32, form), "null");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_allgatherv(comm, in, 0, out, huge_counts, huge_counts, SHMCOLL_I32, form), "overflows");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_alltoallw(comm, in, NULL, out, NULL, SHMCOLL_I32, form), "layouts is null");
    EXPECT_INVALID_ON_ALL_RANKS(shmcoll_duplicate(comm, NULL), "group is null");
}

void test_collectives(void) {
    int32_t counts[MAX_RANKS], starts[MAX_RANKS], receive_counts[MAX_RANKS];
    int64_t wide_counts[MAX_RANKS], wide_receive_counts[MAX_RANKS];
    size_t wide_starts[MAX_RANKS];
    for (int peer = 0; peer < size; peer++) {
        wide_counts[peer] = counts[peer] = peer;
        wide_starts[peer] = starts[peer] = peer * MAX_RANKS;
        wide_receive_counts[peer] = receive_counts[peer] = rank;
    }
    shmcoll_form forms[] = {SHMCOLL_BLOCKING, SHMCOLL_NONBLOCKING(&request), SHMCOLL_PERSISTENT(&request)};
    for (int i = 0; i < 3; i++) {
        form = forms[i];
        test_equal_blocks(i % size);
        test_counted_blocks(i % size, SHMCOLL_COUNTS(counts), SHMCOLL_COUNTS(starts), SHMCOLL_COUNTS(receive_counts));
        test_counted_blocks(size - 1, SHMCOLL_COUNTS(wide_counts), SHMCOLL_COUNTS(wide_starts), SHMCOLL_COUNTS(wide_receive_counts));
        test_layouts();
        test_operations();
    }
    test_invalid_arguments();
}
