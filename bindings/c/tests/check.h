// What the C tests share.
#pragma once
#include <shmcoll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 8 };
extern shmcoll_comm *world;
extern int rank, size;

#define EXPECT(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: rank %d: %s\nlast error: %s\n", __FILE__, __LINE__, rank, #condition, \
                            shmcoll_error_message()), \
                    exit(1)))
#define EXPECT_OK(call) EXPECT((call) == SHMCOLL_OK)
#define EXPECT_ERROR(call, code, fragment) EXPECT((call) == (code) && strstr(shmcoll_error_message(), fragment))
#define EXPECT_INVALID(call, fragment) EXPECT_ERROR(call, SHMCOLL_INVALID_ARGUMENT, fragment)

// A rejected collective fails its communicator, so each `call` runs on a `comm` of its own.
#define EXPECT_INVALID_ON_DUPLICATE_OF(parent, call, fragment) \
    do { \
        shmcoll_comm *comm; \
        EXPECT_OK(shmcoll_duplicate(parent, &comm)); \
        EXPECT_OK(shmcoll_barrier(parent, SHMCOLL_BLOCKING)); \
        EXPECT_INVALID(call, fragment); \
        EXPECT_OK(shmcoll_comm_free(comm)); \
    } while (0)
#define EXPECT_INVALID_ON_DUPLICATE(call, fragment) EXPECT_INVALID_ON_DUPLICATE_OF(world, call, fragment)

void test_callbacks(void);
void test_descriptors(void);
void test_detaching(void);
void test_collectives(void);
void test_neighbours(void);
void test_values(void);
