// Calls that a progress callback makes while the rank waits.
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "check.h"

static shmcoll_comm *comm;
static shmcoll_request *request;
static int call_count, claims_root;

static int poll_host(void *context) {
    bool done = true;
    (void)context;
    if (!request) return 0;
    call_count++;
    EXPECT_OK(shmcoll_test(&request, &done, NULL));
    EXPECT(!done && request);
    EXPECT_INVALID(shmcoll_wait(&request, NULL), "being waited for");
    EXPECT_INVALID(shmcoll_request_free(&request), "being waited for");
    EXPECT_INVALID(shmcoll_close(comm), "progress callback");
    if (claims_root) EXPECT_OK(shmcoll_become_root(request, &claims_root));
    claims_root = 0;
    return 0;
}

void test_callbacks(void) {
    shmcoll_options options = {.progress = poll_host, .timeout_seconds = 60};
    EXPECT_OK(shmcoll_join_env(&options, &comm));
    for (int iteration = 0; iteration < 5; iteration++) {
        int total = 1;
        if (rank == 1) nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
        EXPECT_OK(shmcoll_allreduce(comm, SHMCOLL_IN_PLACE, &total, 1, SHMCOLL_I32, SHMCOLL_SUM, SHMCOLL_NONBLOCKING(&request)));
        EXPECT_OK(iteration % 2 ? shmcoll_wait(&request, NULL) : shmcoll_wait_all(&request, 1));
        EXPECT(total == size && !request);
    }
    for (int frees = 0; frees < 2; frees++) {
        int message = 0;
        claims_root = rank == 0 ? 42 : 0;
        EXPECT_OK(shmcoll_broadcast_any_root(comm, &message, 1, SHMCOLL_I32, SHMCOLL_NONBLOCKING(&request)));
        EXPECT_OK(frees ? shmcoll_request_free(&request) : shmcoll_wait(&request, NULL));
        EXPECT(message == 42 && (rank != 0 || call_count > 0));
    }
    EXPECT_OK(shmcoll_close(comm));
}

static void record_code(enum shmcoll_code code, void *context) { *(int *)context = (int)code; }

void test_detaching(void) {
    enum { COUNT = 1 << 20 };
    static int sent[COUNT], received[COUNT];
    int send_code = -1, receive_code = -1;
    sent[COUNT - 1] = rank + 1;
    EXPECT_OK(shmcoll_join_env(NULL, &comm));
    EXPECT_OK(shmcoll_receive(comm, received, 1, NULL, SHMCOLL_I32, 0, 9, NULL, SHMCOLL_NONBLOCKING(&request)));
    EXPECT_OK(shmcoll_request_detach(&request, record_code, &receive_code));
    EXPECT(!request && receive_code == SHMCOLL_INTERRUPTED);
    EXPECT_INVALID(shmcoll_request_detach(&request, NULL, NULL), "request is null");

    EXPECT_OK(shmcoll_send(comm, sent, COUNT, NULL, SHMCOLL_I32, (rank + 1) % size, 0, SHMCOLL_NONBLOCKING(&request)));
    EXPECT_OK(shmcoll_request_detach(&request, record_code, &send_code));
    int source = (rank + size - 1) % size;
    EXPECT_OK(shmcoll_receive(comm, received, COUNT, NULL, SHMCOLL_I32, source, 0, NULL, SHMCOLL_BLOCKING));
    while (send_code == -1) EXPECT_OK(shmcoll_progress(comm));
    EXPECT(send_code == SHMCOLL_OK && received[COUNT - 1] == source + 1);
    EXPECT_OK(shmcoll_close(comm));
}
