// Joining, groups, messages, requests and the heap. Run it under `shmcoll run`, with up to 8 ranks.
#define _POSIX_C_SOURCE 200809L
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

shmcoll_comm *world;
int rank, size;
static int next, previous;

static void expect_ranks(shmcoll_comm *comm, int expected_rank, int expected_size) {
    int actual, one = 1;
    EXPECT_OK(shmcoll_rank(comm, &actual));
    EXPECT(actual == expected_rank);
    EXPECT_OK(shmcoll_allreduce(comm, &one, &actual, 1, SHMCOLL_I32, SHMCOLL_SUM, SHMCOLL_BLOCKING));
    EXPECT(actual == expected_size);
    EXPECT_OK(shmcoll_close(comm));
}

static int host_allgather(const void *local, void *all, size_t bytes, void *host) {
    return shmcoll_allgather(host, local, all, bytes, SHMCOLL_U8, SHMCOLL_BLOCKING);
}

static int return_stop_code(void *stop_code) { return *(int *)stop_code; }

static void test_joining(void) {
    shmcoll_comm *comm;
    char directory[] = "/tmp/shmcoll-c-XXXXXX", path[64];
    EXPECT(rank != 0 || mkdtemp(directory));
    EXPECT_OK(shmcoll_broadcast(world, directory, sizeof directory, SHMCOLL_U8, 0, SHMCOLL_BLOCKING));
    snprintf(path, sizeof path, "%s/socket", directory);
    EXPECT_OK(shmcoll_join(directory, size - 1 - rank, size, NULL, &comm));
    expect_ranks(comm, size - 1 - rank, size);
    EXPECT_OK(shmcoll_join_at(path, rank, size, &(shmcoll_options){.timeout_seconds = 100, .no_kernel_copy = true}, &comm));
    expect_ranks(comm, rank, size);
    EXPECT(rank != 0 || rmdir(directory) == 0);

    int stop_code = 0;
    shmcoll_options options = {.progress = return_stop_code, .context = &stop_code};
    EXPECT_OK(shmcoll_embed(rank, size, host_allgather, world, &options, &comm));
    EXPECT_OK(shmcoll_barrier(comm, SHMCOLL_BLOCKING));
    EXPECT_OK(shmcoll_barrier(world, SHMCOLL_BLOCKING));
    stop_code = 42;
    if (rank == 0) EXPECT_ERROR(shmcoll_probe(comm, SHMCOLL_U8, 0, 0, NULL), SHMCOLL_INTERRUPTED, "returned 42");
    EXPECT_OK(shmcoll_barrier(world, SHMCOLL_BLOCKING));
    EXPECT_OK(shmcoll_comm_free(comm));

    EXPECT_OK(shmcoll_join_env_local(NULL, &comm));
    expect_ranks(comm, rank, size);

    EXPECT_INVALID(shmcoll_join(NULL, 0, 1, NULL, &comm), "name is null");
    EXPECT(comm == NULL);
    EXPECT_INVALID(shmcoll_join("job", -1, 1, NULL, &comm), "rank is negative");
    EXPECT_INVALID(shmcoll_join_env(NULL, NULL), "comm is null");
    EXPECT_INVALID(shmcoll_join_env(&(shmcoll_options){.timeout_seconds = -1}, &comm), "timeout is out of range");
    EXPECT_INVALID(shmcoll_embed(0, 1, NULL, NULL, NULL, &comm), "allgather is null");
}

static void test_groups(void) {
    shmcoll_comm *comm;
    int group_size = (size + 1 - rank % 2) / 2, end_ranks[] = {size - 1, 0};
    EXPECT_OK(shmcoll_split(world, rank % 2, -rank, &comm));
    expect_ranks(comm, group_size - 1 - rank / 2, group_size);
    EXPECT_OK(shmcoll_split(world, rank ? 5 : SHMCOLL_NO_COLOUR, 0, &comm));
    if (rank) expect_ranks(comm, rank - 1, size - 1);
    else EXPECT(comm == NULL);
    if (size > 1 && (rank == 0 || rank == size - 1)) {
        EXPECT_OK(shmcoll_subgroup(world, end_ranks, 2, &comm));
        expect_ranks(comm, rank == 0, 2);
    }
}

static void test_failures(void) {
    shmcoll_comm *comm;
    EXPECT_OK(shmcoll_duplicate(world, &comm));
    EXPECT_OK(shmcoll_check(comm));
    if (rank == size - 1) EXPECT_OK(shmcoll_fail(comm, "no input"));
    EXPECT_ERROR(shmcoll_barrier(comm, SHMCOLL_BLOCKING), SHMCOLL_INTERRUPTED, "no input");
    EXPECT(shmcoll_error_rank(0) == size - 1 && shmcoll_error_rank(1) == -1);
    EXPECT(shmcoll_check(comm) == SHMCOLL_INTERRUPTED);
    EXPECT_OK(shmcoll_comm_free(comm));

    EXPECT_OK(shmcoll_subgroup(world, &rank, 1, &comm));
    EXPECT_OK(shmcoll_set_timeout(comm, 0.01));
    EXPECT(shmcoll_probe(comm, SHMCOLL_U8, 0, 0, NULL) == SHMCOLL_TIMEOUT);
    EXPECT_OK(shmcoll_comm_free(comm));

    int status;
    pid_t child = fork();
    if (child == 0) _exit(shmcoll_barrier(world, SHMCOLL_BLOCKING));
    EXPECT(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == SHMCOLL_FORKED);
}

static void test_messages(void) {
    int32_t matrix[] = {rank, 1, 2, 3, 4, 5}, received[6] = {0}, all_ranks[MAX_RANKS];
    shmcoll_layout column = {.first = {0, 1}, .count = 3, .stride = 2};
    shmcoll_request *send_request;
    shmcoll_status status;
    EXPECT_OK(shmcoll_send(world, matrix, 6, &column, SHMCOLL_I32, next, 9, SHMCOLL_NONBLOCKING(&send_request)));
    EXPECT_OK(shmcoll_probe(world, SHMCOLL_I32, SHMCOLL_ANY_SOURCE, 9, &status));
    EXPECT(status.source == previous && status.count == 3);
    EXPECT_ERROR(shmcoll_probe(world, SHMCOLL_F64, previous, 9, NULL), SHMCOLL_MISMATCH, "holds i32");
    EXPECT_ERROR(shmcoll_receive(world, received, 2, NULL, SHMCOLL_I32, previous, 9, NULL, SHMCOLL_BLOCKING), SHMCOLL_TRUNCATED, "12");
    EXPECT_OK(shmcoll_receive(world, received, 6, NULL, SHMCOLL_I32, previous, 9, &status, SHMCOLL_BLOCKING));
    EXPECT(status.count == 3 && received[0] == previous && received[1] == 2 && received[2] == 4 && received[3] == 0);
    EXPECT_OK(shmcoll_wait(&send_request, NULL));

    for (int peer = 0; peer < size; peer++) all_ranks[peer] = peer;
    EXPECT_OK(shmcoll_multicast(world, matrix, 6, NULL, SHMCOLL_I32, all_ranks, size, 1, SHMCOLL_NONBLOCKING(&send_request)));
    for (int peer = 0; peer < size; peer++) {
        const void *view;
        EXPECT_OK(shmcoll_receive_view(world, peer, 1, &view, &status));
        EXPECT(status.count == sizeof matrix && ((const int32_t *)view)[0] == peer);
        EXPECT_OK(shmcoll_free(view));
    }
    EXPECT_OK(shmcoll_wait(&send_request, NULL));

    EXPECT_INVALID(shmcoll_send(world, matrix, 4, &column, SHMCOLL_I32, 0, 0, SHMCOLL_BLOCKING), "buffer of 4");
    EXPECT_INVALID(shmcoll_send(world, matrix, 1, NULL, SHMCOLL_I32, size, 0, SHMCOLL_BLOCKING), "not one of");
    EXPECT_INVALID(shmcoll_multicast(world, matrix, 1, NULL, SHMCOLL_I32, NULL, 1, 0, SHMCOLL_BLOCKING), "null");
    EXPECT_INVALID(shmcoll_receive(world, NULL, 1, NULL, SHMCOLL_I32, 0, 0, NULL, SHMCOLL_BLOCKING), "null");
    EXPECT_OK(shmcoll_check(world));
}

static void send_to_self(size_t count, uint32_t tag) {
    int32_t data[] = {tag, tag};
    EXPECT_OK(shmcoll_send(world, data, count, NULL, SHMCOLL_I32, rank, tag, SHMCOLL_BLOCKING));
}

static void test_requests(void) {
    shmcoll_request *all[5] = {NULL};
    shmcoll_status status;
    int32_t received[5];
    ptrdiff_t index;
    bool done;
    for (int tag = 1; tag < 5; tag++)
        EXPECT_OK(shmcoll_receive(world, &received[tag], 1, NULL, SHMCOLL_I32, rank, 20 + tag, NULL, SHMCOLL_NONBLOCKING(&all[tag])));
    EXPECT(shmcoll_test(&all[1], &done, NULL) == SHMCOLL_OK && !done);
    EXPECT(shmcoll_test_any(all, 5, &index, NULL) == SHMCOLL_OK && index == -1);
    EXPECT(shmcoll_wait_timeout(&all[1], 0.01, NULL) == SHMCOLL_TIMEOUT && all[1]);
    EXPECT_INVALID(shmcoll_start(all[1]), "in flight");
    EXPECT_INVALID(shmcoll_become_root(all[1], received), "not an any-root");
    EXPECT_INVALID(shmcoll_wait_all((shmcoll_request *[]){all[1], all[1]}, 2), "twice");
    EXPECT_INVALID(shmcoll_wait(NULL, NULL), "null");

    send_to_self(1, 21);
    EXPECT(shmcoll_test_all(all, 5, &done) == SHMCOLL_OK && !done && all[1]);
    EXPECT_OK(shmcoll_wait_any(all, 5, &index, &status));
    EXPECT(index == 1 && !all[1] && received[1] == 21 && status.source == rank && status.count == 1);
    send_to_self(2, 23);
    EXPECT(shmcoll_wait_any(all, 5, &index, NULL) == SHMCOLL_TRUNCATED && index == 3 && !all[3]);
    EXPECT_OK(shmcoll_request_free(&all[4]));
    send_to_self(1, 22);
    do EXPECT_OK(shmcoll_test_all(all, 5, &done));
    while (!done);
    EXPECT(!all[2] && received[2] == 22);
    EXPECT(shmcoll_wait_any(all, 5, &index, NULL) == SHMCOLL_OK && index == -1);

    EXPECT_OK(shmcoll_set_progress_thread(world, true));
    EXPECT_OK(shmcoll_allreduce(world, &received[0], &received[1], 1, SHMCOLL_I32, SHMCOLL_SUM, SHMCOLL_PERSISTENT(&all[0])));
    for (int iteration = 0; iteration < 20; iteration++) {
        int32_t message = 100 + iteration;
        received[0] = iteration;
        EXPECT_OK(shmcoll_start(all[0]));
        EXPECT_OK(shmcoll_broadcast_any_root(world, &received[2], 1, SHMCOLL_I32, SHMCOLL_NONBLOCKING(&all[1])));
        EXPECT_OK(shmcoll_barrier(world, SHMCOLL_NONBLOCKING(&all[2])));
        if (rank == iteration % size) EXPECT_OK(shmcoll_become_root(all[1], &message));
        EXPECT_OK(shmcoll_wait_timeout(&all[1], 100, &status));
        EXPECT_OK(shmcoll_wait_all(all, 5));
        EXPECT(received[1] == iteration * size && received[2] == message && status.source == iteration % size && !all[2]);
    }
    EXPECT_OK(shmcoll_request_free(&all[0]));
    EXPECT_OK(shmcoll_set_progress_thread(world, false));
}

static void test_heap(void) {
    enum { BYTES = 1 << 20 };
    void *memory;
    const void *view;
    shmcoll_status status;
    EXPECT_OK(shmcoll_alloc(world, BYTES, &memory));
    memset(memory, rank + 1, BYTES);
    EXPECT_OK(shmcoll_allreduce(world, SHMCOLL_IN_PLACE, memory, BYTES, SHMCOLL_U8, SHMCOLL_MAX, SHMCOLL_BLOCKING));
    EXPECT_OK(shmcoll_broadcast_view(world, memory, 0, &view, &status));
    EXPECT(status.count == BYTES && ((const char *)view)[BYTES - 1] == size);
    EXPECT_OK(shmcoll_free(view));
    if (rank != 0) EXPECT_OK(shmcoll_free(memory));
    EXPECT_INVALID(shmcoll_free(memory), "not the start");
    EXPECT(shmcoll_alloc(world, SIZE_MAX / 4, &memory) == SHMCOLL_OUT_OF_RESOURCES && !memory);
}

int main(void) {
    EXPECT_OK(shmcoll_join_env(NULL, &world));
    EXPECT_OK(shmcoll_rank(world, &rank));
    EXPECT_OK(shmcoll_size(world, &size));
    EXPECT(size <= MAX_RANKS);
    next = (rank + 1) % size, previous = (rank + size - 1) % size;
    test_collectives();
    test_values();
    test_neighbours();
    test_joining();
    test_groups();
    test_failures();
    test_messages();
    test_requests();
    test_heap();
    test_callbacks();
    test_detaching();
    test_descriptors();
    EXPECT_OK(shmcoll_close(world));
    if (rank == 0) printf("the C interface passes on %d ranks\n", size);
    return 0;
}
