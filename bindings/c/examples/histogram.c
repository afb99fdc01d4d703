// Rank 0 scatters dice rolls, and all ranks count them together.
//
//   cc histogram.c $(pkg-config --cflags --libs shmcoll) -o histogram
//   shmcoll run -n 4 -- ./histogram
#include <shmcoll.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROLLS_PER_RANK = 100000, FACES = 6 };

static void check(shmcoll_code code) {
    if (code == SHMCOLL_OK) return;
    fprintf(stderr, "histogram: %s\n", shmcoll_error_message());
    exit(1);
}

int main(void) {
    shmcoll_comm *comm;
    int rank, size;
    check(shmcoll_join_env(NULL, &comm));
    check(shmcoll_rank(comm, &rank));
    check(shmcoll_size(comm, &size));

    // The other ranks copy straight out of a buffer in the shared heap.
    void *all;
    size_t total = (size_t)size * ROLLS_PER_RANK, scatter_count = rank == 0 ? total : 0;
    check(shmcoll_alloc(comm, scatter_count, &all));
    for (size_t i = 0; i < scatter_count; i++) ((uint8_t *)all)[i] = rand() % FACES;
    static uint8_t rolls[ROLLS_PER_RANK];
    check(shmcoll_scatter(comm, all, rolls, ROLLS_PER_RANK, SHMCOLL_U8, 0, SHMCOLL_BLOCKING));

    uint64_t counts[FACES] = {0};
    for (size_t i = 0; i < ROLLS_PER_RANK; i++) counts[rolls[i]]++;
    shmcoll_request *sum;
    check(shmcoll_allreduce(comm, SHMCOLL_IN_PLACE, counts, FACES, SHMCOLL_U64, SHMCOLL_SUM, SHMCOLL_NONBLOCKING(&sum)));
    check(shmcoll_free(all));
    check(shmcoll_wait(&sum, NULL));

    for (int face = 0; face < FACES; face++) {
        if (rank == 0) printf("%d: %.2f%%%s", face + 1, 100.0 * counts[face] / total, face + 1 < FACES ? "  " : "\n");
    }
    check(shmcoll_close(comm));
    return 0;
}
