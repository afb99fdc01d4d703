// Calls that could deliver wrong values are rejected.
#include "check.h"

static void test_overlap(void) {
    int32_t values[2 * MAX_RANKS], ones[MAX_RANKS], even[MAX_RANKS], odd[MAX_RANKS];
    for (int peer = 0; peer < size; peer++) {
        ones[peer] = 1, even[peer] = 2 * peer, odd[peer] = 2 * peer + 1;
        values[2 * peer] = rank;
    }
    shmcoll_counts counts = SHMCOLL_COUNTS(ones), evens = SHMCOLL_COUNTS(even), odds = SHMCOLL_COUNTS(odd);
    EXPECT_OK(shmcoll_alltoallv(world, values, counts, evens, values, counts, odds, SHMCOLL_I32, SHMCOLL_BLOCKING));
    for (int peer = 0; peer < size; peer++) EXPECT(values[2 * peer + 1] == peer);

    EXPECT_INVALID_ON_DUPLICATE(
        shmcoll_alltoallv(comm, values, counts, evens, values, counts, evens, SHMCOLL_I32, SHMCOLL_BLOCKING),
        "overlap");
    // The buffers overlap by half an element.
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_alltoallv(comm, values, counts, evens, (char *)values + 2, counts, evens,
                                           SHMCOLL_I32, SHMCOLL_BLOCKING),
                         "overlap");
    int32_t *peer_block = &values[2 * ((rank + 1) % size)];
    EXPECT_INVALID_ON_DUPLICATE(
        shmcoll_allgatherv(comm, peer_block, 1, values, counts, evens, SHMCOLL_I32, SHMCOLL_BLOCKING), "overlap");
    EXPECT_INVALID_ON_DUPLICATE(
        shmcoll_scatterv(comm, values, counts, evens, peer_block, 1, SHMCOLL_I32, rank, SHMCOLL_BLOCKING), "overlap");
}

static void test_message_types(void) {
    float sent[2] = {1.5f, 2.5f}, received[2];
    uint64_t integer;
    EXPECT_OK(shmcoll_send(world, sent, 2, NULL, SHMCOLL_F32, rank, 0, SHMCOLL_BLOCKING));
    EXPECT_ERROR(shmcoll_probe(world, SHMCOLL_U64, rank, 0, NULL), SHMCOLL_MISMATCH, "f32");
    EXPECT_ERROR(shmcoll_receive(world, &integer, 1, NULL, SHMCOLL_U64, rank, 0, NULL, SHMCOLL_BLOCKING), SHMCOLL_MISMATCH,
          "u64");
    EXPECT_OK(shmcoll_receive(world, received, sizeof received, NULL, SHMCOLL_U8, rank, 0, NULL, SHMCOLL_BLOCKING));
    EXPECT(received[1] == 2.5f);
}

void test_values(void) {
    test_overlap();
    test_message_types();
    uint8_t byte = 200;
    EXPECT_OK(shmcoll_allreduce(world, SHMCOLL_IN_PLACE, &byte, 1, SHMCOLL_U8, SHMCOLL_AVERAGE, SHMCOLL_BLOCKING));
    EXPECT(byte == 200);
    shmcoll_layout without_count = {.first = {.offset = 0, .len = 1}};
    EXPECT_INVALID(shmcoll_send(world, &byte, 1, &without_count, SHMCOLL_U8, rank, 0, SHMCOLL_BLOCKING), "count 0");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_broadcast_any_root(comm, &byte, 1, SHMCOLL_U8, SHMCOLL_BLOCKING), "no blocking form");
}
