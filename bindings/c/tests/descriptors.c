// Waiting for requests with poll(2).
#define _POSIX_C_SOURCE 200809L
#include <fcntl.h>
#include <poll.h>

#include "check.h"

enum { TIMEOUT_MS = 60000, COUNT = 1 << 20 };

static bool is_readable(int fd, int timeout_ms) {
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    return poll(&entry, 1, timeout_ms) == 1 && entry.revents == POLLIN;
}

static void test_nonblocking_request(shmcoll_comm *comm) {
    static int values[COUNT];
    shmcoll_request *request;
    int fd, second_fd;
    bool done;
    values[COUNT - 1] = 1;
    EXPECT_OK(shmcoll_allreduce(comm, SHMCOLL_IN_PLACE, values, COUNT, SHMCOLL_I32, SHMCOLL_SUM, SHMCOLL_NONBLOCKING(&request)));
    EXPECT_INVALID(shmcoll_request_get_fd(NULL, &fd), "request is null");
    EXPECT_INVALID(shmcoll_request_get_fd(request, NULL), "fd is null");
    EXPECT_OK(shmcoll_request_get_fd(request, &fd));
    EXPECT_OK(shmcoll_request_get_fd(request, &second_fd));
    EXPECT(fd == second_fd && fcntl(fd, F_GETFD) == FD_CLOEXEC);
    EXPECT(is_readable(fd, TIMEOUT_MS) && is_readable(fd, 0));
    EXPECT_OK(shmcoll_test(&request, &done, NULL));
    EXPECT(done && values[COUNT - 1] == size && fcntl(fd, F_GETFD) == -1);
}

static void test_persistent_request(shmcoll_comm *comm) {
    shmcoll_request *request;
    int fd, received = -1;
    EXPECT_OK(shmcoll_receive(comm, &received, 1, NULL, SHMCOLL_I32, (rank + size - 1) % size, 0, NULL, SHMCOLL_PERSISTENT(&request)));
    EXPECT_OK(shmcoll_request_get_fd(request, &fd));
    for (int round = 0; round < 50; round++) {
        EXPECT(!is_readable(fd, 0));
        EXPECT_OK(shmcoll_start(request));
        EXPECT(!is_readable(fd, 1));
        EXPECT_OK(shmcoll_barrier(comm, SHMCOLL_BLOCKING));
        EXPECT_OK(shmcoll_send(comm, &round, 1, NULL, SHMCOLL_I32, (rank + 1) % size, 0, SHMCOLL_BLOCKING));
        // A wait that does not poll first must leave no late signal for the next start.
        EXPECT(round % 2 || is_readable(fd, TIMEOUT_MS));
        EXPECT_OK(shmcoll_wait(&request, NULL));
        EXPECT(received == round);
    }
    EXPECT_OK(shmcoll_request_free(&request));
    EXPECT(fcntl(fd, F_GETFD) == -1);
}

// `shmcoll_test_all` may find one request finished and report none.
static void test_unreported_request(shmcoll_comm *comm) {
    shmcoll_request *requests[2];
    int fds[2], received[2];
    bool done;
    for (int tag = 0; tag < 2; tag++) {
        EXPECT_OK(shmcoll_receive(comm, &received[tag], 1, NULL, SHMCOLL_I32, rank, tag, NULL, SHMCOLL_NONBLOCKING(&requests[tag])));
        EXPECT_OK(shmcoll_request_get_fd(requests[tag], &fds[tag]));
    }
    EXPECT_OK(shmcoll_send(comm, &rank, 1, NULL, SHMCOLL_I32, rank, 0, SHMCOLL_BLOCKING));
    EXPECT_OK(shmcoll_test_all(requests, 2, &done));
    EXPECT(!done && is_readable(fds[0], TIMEOUT_MS) && !is_readable(fds[1], 0));
    EXPECT_OK(shmcoll_wait(&requests[0], NULL));
    EXPECT_OK(shmcoll_request_detach(&requests[1], NULL, NULL));
    EXPECT(fcntl(fds[1], F_GETFD) == -1);
}

static void test_timeout(shmcoll_comm *comm) {
    shmcoll_request *request;
    int fd, received;
    EXPECT_OK(shmcoll_barrier(world, SHMCOLL_BLOCKING));
    EXPECT_OK(shmcoll_set_timeout(comm, 0.05));
    EXPECT_OK(shmcoll_receive(comm, &received, 1, NULL, SHMCOLL_I32, rank, 0, NULL, SHMCOLL_NONBLOCKING(&request)));
    EXPECT_OK(shmcoll_request_get_fd(request, &fd));
    EXPECT(is_readable(fd, TIMEOUT_MS));
    EXPECT_ERROR(shmcoll_wait(&request, NULL), SHMCOLL_TIMEOUT, "timed out");
}

void test_descriptors(void) {
    shmcoll_comm *comm;
    EXPECT_OK(shmcoll_join_env(NULL, &comm));
    test_nonblocking_request(comm);
    test_persistent_request(comm);
    test_unreported_request(comm);
    test_timeout(comm);
    EXPECT_OK(shmcoll_comm_free(comm));
}
