/* Times MPI's messages and groups, and checks what they deliver. ../src/bin/messages.rs is its twin.
 *
 *   mpi_messages CASE:BYTES...      e.g.  mpi_messages pingpong:8 multicast:524288
 *
 * Prints "case bytes ns handoff_before handoff_after" for each. README.md explains the method.
 */
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

enum { LINE_WORDS = 8, BATCHES = 5, CHAIN_BYTES = 1024, MAX_SAMPLES = 1000, MEMBERS = 4 };
static const double BUDGET_NS = 4e7;

static int rank, size, crowded, words;
static uint64_t *in, *out, round_number;
static MPI_Comm comm;
static _Atomic uint64_t *gate, *ball;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e9 * time.tv_sec + time.tv_nsec;
}

static void fail(const char *why) {
    fprintf(stderr, "rank %d: %s\n", rank, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void await(_Atomic uint64_t *word, uint64_t least) {
    while (atomic_load_explicit(word, memory_order_acquire) < least)
        if (crowded) sched_yield();
}

static void line_up(void) { await(gate, (atomic_fetch_add(gate, 1) / size + 1) * size); }

static double handoff(void) {
    static uint64_t hits;
    double best = 1e18;
    line_up();
    if (crowded || rank > 1) return 0;
    for (int batch = 0; batch < BATCHES; batch++) {
        double start = now();
        for (uint64_t end = hits + 1000; hits < end; hits += 2) {
            await(ball, hits + rank);
            atomic_store_explicit(ball, hits + rank + 1, memory_order_release);
        }
        double mean = (now() - start) / 1000;
        best = mean < best ? mean : best;
    }
    return best;
}

static void produce(int stride) {
    for (int at = 0; at < words; at += stride) in[at] = (round_number << 32) + at;
}

static void check(int stride, uint64_t times) {
    for (int at = 0; at < words; at += stride)
        if (out[at] != times * ((round_number << 32) + at)) fail("wrong data");
}

/* The sender and its three receivers, which change from round to round. */
static int members(int list[MEMBERS]) {
    static const int DISTANCES[MEMBERS] = {0, 1, 3, 6};
    int own = -1;
    for (int i = 0; i < MEMBERS; i++)
        if ((list[i] = (round_number + DISTANCES[i]) % size) == rank) own = i;
    return own;
}

static int root(void) { return round_number % size; }

/* Each step returns how many copies of the round's data are summed in `out`. */
static int pingpong(void) {
    if (rank == 0) MPI_Send(in, words, MPI_UINT64_T, 1, 0, comm);
    MPI_Recv(out, words, MPI_UINT64_T, 1 - rank, 0, comm, MPI_STATUS_IGNORE);
    if (rank == 1) MPI_Send(out, words, MPI_UINT64_T, 0, 0, comm);
    return 1;
}

static int send_loop(void) {
    int list[MEMBERS], own = members(list);
    MPI_Request sends[MEMBERS];
    MPI_Status statuses[MEMBERS];
    if (own > 0) MPI_Recv(out, words, MPI_UINT64_T, list[0], 0, comm, MPI_STATUS_IGNORE);
    if (own != 0) return own > 0;
    for (int i = 1; i < MEMBERS; i++) MPI_Isend(in, words, MPI_UINT64_T, list[i], 0, comm, &sends[i - 1]);
    MPI_Waitall(MEMBERS - 1, sends, statuses);
    return 0;
}

static MPI_Comm subgroup(const int *list, int len) {
    MPI_Group all, some;
    MPI_Comm made;
    MPI_Comm_group(comm, &all);
    MPI_Group_incl(all, len, list, &some);
    MPI_Comm_create_group(comm, some, 0, &made);
    MPI_Group_free(&some), MPI_Group_free(&all);
    return made;
}

static int group_broadcast(void) {
    int list[MEMBERS], own = members(list);
    if (own < 0) return 0;
    MPI_Comm group = subgroup(list, MEMBERS);
    MPI_Bcast(own ? out : in, words, MPI_UINT64_T, 0, group);
    MPI_Comm_free(&group);
    return own > 0;
}

static int discard(MPI_Comm made) { return MPI_Comm_free(&made), 0; }
static int make_subgroup(void) { return discard(subgroup((int[]){1, 0}, 2)); }

static MPI_Comm duplicate(void) {
    MPI_Comm made;
    return MPI_Comm_dup(comm, &made), made;
}

static int make_duplicate(void) { return discard(duplicate()); }

static int make_split(void) {
    MPI_Comm made;
    return MPI_Comm_split(comm, 0, -rank, &made), discard(made);
}

static int allreduce(void) { return MPI_Allreduce(in, out, words, MPI_UINT64_T, MPI_SUM, comm), size; }
static int broadcast(void) {
    return MPI_Bcast(rank == root() ? in : out, words, MPI_UINT64_T, root(), comm), rank != root();
}

/* For ../layer: a communicator that is made, used for so many calls, and freed. */
static int use_duplicate(int calls) {
    MPI_Comm made = duplicate();
    for (int i = 0; i < calls; i++) MPI_Allreduce(in, out, words, MPI_UINT64_T, MPI_SUM, made);
    return discard(made), size;
}

#define LIFE(calls) static int life_##calls(void) { return use_duplicate(calls); }
LIFE(1) LIFE(8) LIFE(32) LIFE(33) LIFE(64) LIFE(256)

enum producer { FIRST, ROOT, ALL };
static const struct test {
    const char *name;
    int (*step)(void);
    enum producer producer;
    int on_duplicate, legs;
} TESTS[] = {
    {"pingpong", pingpong, FIRST, 0, 2},
    {"multicast/sends", send_loop, ROOT, 0, 1},
    {"multicast/group", group_broadcast, ROOT, 0, 1},
    {"duplicate", make_duplicate, ALL, 0, 1},
    {"split", make_split, ALL, 0, 1},
    {"subgroup", make_subgroup, ALL, 0, 1},
    {"allreduce-world", allreduce, ALL, 0, 1},
    {"allreduce-duplicate", allreduce, ALL, 1, 1},
    {"broadcast-world", broadcast, ROOT, 0, 1},
    {"broadcast-duplicate", broadcast, ROOT, 1, 1},
    {"life-1", life_1, ALL, 0, 1},
    {"life-8", life_8, ALL, 0, 1},
    {"life-32", life_32, ALL, 0, 1},
    {"life-33", life_33, ALL, 0, 1},
    {"life-64", life_64, ALL, 0, 1},
    {"life-256", life_256, ALL, 0, 1},
};

static void next_round(const struct test *test, int stride) {
    round_number++;
    if (test->producer == ALL || rank == (test->producer == ROOT ? root() : 0)) produce(stride);
}

/* The mean time of `rounds` rounds in a row. */
static double chain(const struct test *test, int rounds, int stride) {
    line_up();
    double start = now();
    for (int i = 0; i < rounds; i++) {
        next_round(test, stride);
        int copies = test->step();
        if (copies) check(stride, copies);
    }
    line_up();
    return (now() - start) / rounds;
}

/* The time of one round on rank 0, without making or checking its data. */
static double single(const struct test *test) {
    next_round(test, 1);
    line_up();
    double start = now();
    int copies = test->step();
    double time = now() - start;
    check(LINE_WORDS, copies);
    return time;
}

static int by_value(const void *left, const void *right) {
    double difference = *(const double *)left - *(const double *)right;
    return (difference > 0) - (difference < 0);
}

static double measure(const struct test *test) {
    static double samples[MAX_SAMPLES];
    chain(test, size, 1);
    double fit = BUDGET_NS / chain(test, size, 1);
    MPI_Bcast(&fit, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    int alone = test->legs == 2 && words * sizeof *in > CHAIN_BYTES;
    int count = !alone ? BATCHES : fit < 11 ? 11 : fit > MAX_SAMPLES ? MAX_SAMPLES : (int)fit;
    int rounds = (fit / BATCHES > 50000 ? 50000 : (int)(fit / BATCHES)) / size * size + 2 * size;
    for (int i = 0; i < count; i++) samples[i] = alone ? single(test) : chain(test, rounds, LINE_WORDS);
    chain(test, size, 1);
    qsort(samples, count, sizeof *samples, by_value);
    return samples[count / 2] / test->legs;
}

static void run(const struct test *test, size_t bytes) {
    words = bytes / sizeof *in;
    in = calloc(words + 1, sizeof *in), out = calloc(words + 1, sizeof *out);
    comm = MPI_COMM_WORLD;
    if (test->on_duplicate) comm = duplicate();
    double before = handoff(), time = measure(test), after = handoff();
    if (rank == 0) printf("%s %zu %.0f %.0f %.0f\n", test->name, bytes, time, before, after);
    if (test->on_duplicate) discard(comm);
    free(in), free(out);
}

int main(int count, char **arguments) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    MPI_Init(&count, &arguments);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    crowded = size > sysconf(_SC_NPROCESSORS_ONLN);

    MPI_Win board;
    MPI_Aint len;
    int unit;
    MPI_Win_allocate_shared(rank ? 0 : 512, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &gate, &board);
    MPI_Win_shared_query(board, 0, &len, &unit, &gate);
    ball = gate + 32;
    if (rank == 0) memset(gate, 0, len);
    MPI_Barrier(MPI_COMM_WORLD);

    for (int i = 1; i < count; i++) {
        char *bytes = arguments[i], *name = strsep(&bytes, ":");
        if (!bytes) fail("give CASE:BYTES");
        int found = 0;
        for (const struct test *test = TESTS; test < TESTS + sizeof TESTS / sizeof *TESTS; test++) {
            if (strcspn(test->name, "/") != strlen(name) || strncmp(test->name, name, strlen(name))) continue;
            run(test, strtoull(bytes, NULL, 10));
            found = 1;
        }
        if (!found) fail("unknown case");
    }
    MPI_Win_free(&board);
    MPI_Finalize();
    return 0;
}
