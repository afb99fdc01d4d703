/* memory NAME: MPI_Alloc_mem, and the layer's use of memory and address space. */
#include "harness.h"
#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>
#ifdef HAVE_UCM
#include <ucm/api/ucm.h>
#endif

#define MIB (1L << 20)

static long read_status_bytes(const char *field) {
    FILE *status = fopen("/proc/self/status", "r");
    char line[256];
    long kib = -1;
    while (kib < 0 && fgets(line, sizeof line, status))
        if (strstr(line, field) == line) sscanf(line + strlen(field), ": %ld", &kib);
    REQUIRE(kib >= 0, "no field %s\n", field);
    return fclose(status), kib << 10;
}

/* Reads on in `maps` to the next mapping of the layer's segment. */
static int find_segment_mapping(FILE *maps, uintptr_t *start, uintptr_t *end) {
    char line[4096];
    while (fgets(line, sizeof line, maps))
        if (strstr(line, "memfd:shmcoll") && sscanf(line, "%lx-%lx", start, end) == 2) return 1;
    return 0;
}

static int is_in_segment(void *address) {
    FILE *maps = fopen("/proc/self/maps", "r");
    int found = 0;
    for (uintptr_t start, end; find_segment_mapping(maps, &start, &end);)
        found |= start <= (uintptr_t)address && (uintptr_t)address < end;
    return fclose(maps), found;
}

static void test_default_allocation(void) {
    volatile int *buffer;
    long shared_bytes = read_status_bytes("RssShmem");
    MPI_Alloc_mem(64 * MIB, MPI_INFO_NULL, &buffer);
    buffer[0] = 1;
    pid_t child = fork();
    if (child == 0) buffer[0] = 2, _exit(0);
    REQUIRE(waitpid(child, NULL, 0) == child);
    REQUIRE(buffer[0] == 1, "the child's write reached the parent\n");
    REQUIRE(!is_in_segment((void *)buffer) && read_status_bytes("RssShmem") - shared_bytes < 8 * MIB);
    REQUIRE(MPI_Free_mem((void *)buffer) == MPI_SUCCESS);
}

static void test_info_keys(void) {
    const int by_default = getenv("SHMCOLL_SHARED_HEAP") != NULL;
    const struct { const char *request, *key, *value; int in_heap; } cases[] = {
        {NULL, NULL, NULL, by_default}, /* MPI_INFO_NULL */
        {NULL, NULL, NULL, by_default},
        {"true", NULL, NULL, 1},
        {"false", NULL, NULL, 0},
        {"perhaps", NULL, NULL, 0},
        {"true", "mpi_minimum_memory_alignment", "65536", 1},
        {NULL, "mpi_minimum_memory_alignment", "4096", by_default},
        {"true", "mpi_assert_memory_alloc_kinds", "system", 0},
    };
    for (int index = 0; index < LENGTH(cases); index++) {
        MPI_Info info;
        MPI_Info_create(&info);
        if (cases[index].request) MPI_Info_set(info, "shmcoll_shared_heap", cases[index].request);
        if (cases[index].key) MPI_Info_set(info, cases[index].key, cases[index].value);
        char *buffer;
        MPI_Alloc_mem(MIB, index ? info : MPI_INFO_NULL, &buffer);
        REQUIRE(is_in_segment(buffer) == cases[index].in_heap, "case %d\n", index);
        if (cases[index].in_heap && cases[index].key) REQUIRE((uintptr_t)buffer % atol(cases[index].value) == 0);
        memset(buffer, world_rank + 5, MIB);
        MPI_Bcast(buffer, MIB, MPI_BYTE, 0, MPI_COMM_WORLD);
        REQUIRE(buffer[0] == 5 && buffer[MIB - 1] == 5);
        REQUIRE(MPI_Free_mem(buffer) == MPI_SUCCESS);
        MPI_Info_free(&info);
    }
    expect_report_row("Bcast", LENGTH(cases), 0);
}

#ifdef HAVE_UCM
static char *volatile registered_address;

static void invalidate_registration(ucm_event_type_t type, ucm_event_t *event, void *argument) {
    if ((uintptr_t)registered_address - (uintptr_t)event->vm_unmapped.address < event->vm_unmapped.size)
        registered_address = NULL;
}

/* vmsplice pins a page, as a network card's registration does. Until UCX's hooks report an unmap, the pinned page
 * must be the one at its address. */
static void test_registration_cache(void) {
    enum { BYTES = 64 * MIB };
    char *buffer, pinned_value;
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    REQUIRE(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, invalidate_registration, NULL) == UCS_OK);
    MPI_Alloc_mem(BYTES, MPI_INFO_NULL, &buffer);
    memset(buffer, 1, BYTES);
    registered_address = buffer + BYTES / 2;
    REQUIRE(vmsplice(pipe_fds[1], &(struct iovec){registered_address, 1}, 1, 0) == 1);
    MPI_Free_mem(buffer);
    MPI_Alloc_mem(BYTES, MPI_INFO_NULL, &buffer);
    memset(buffer, 2, BYTES);
    REQUIRE(read(pipe_fds[0], &pinned_value, 1) == 1);
    REQUIRE(!registered_address || pinned_value == 2, "the pages were replaced without an unmap event\n");
    MPI_Free_mem(buffer);
}
#endif

static void test_mlockall(void) {
    if (mlockall(MCL_CURRENT) != 0) {
        REQUIRE(errno == EPERM || errno == ENOMEM);
        puts("skipped: RLIMIT_MEMLOCK does not allow mlockall");
    }
    long shared_bytes = read_status_bytes("RssShmem");
    munlockall();
    REQUIRE(shared_bytes < 256 * MIB, "RssShmem is %ld MiB\n", shared_bytes / MIB);
}

static void test_address_space_limit(void) {
    void *volatile buffer = malloc(2560 * MIB);
    REQUIRE(buffer, "VmSize is %ld MiB\n", read_status_bytes("VmSize") / MIB);
    free(buffer);
}

/* Valgrind shadows all that is mapped, and its leak check reads it. */
static void test_mapped_size(void) {
    REQUIRE(read_status_bytes("VmSize") < 1536 * MIB, "VmSize is %ld MiB\n", read_status_bytes("VmSize") / MIB);
    FILE *maps = fopen("/proc/self/maps", "r");
    for (uintptr_t start, end; find_segment_mapping(maps, &start, &end);) madvise((void *)start, end - start, MADV_POPULATE_READ);
    fclose(maps);
    REQUIRE(read_status_bytes("RssShmem") < 256 * MIB, "RssShmem is %ld MiB\n", read_status_bytes("RssShmem") / MIB);
}

int main(int argc, char **argv) {
    const struct test tests[] = {
        TEST(default_allocation), TEST(info_keys), TEST(mlockall), TEST(address_space_limit), TEST(mapped_size),
#ifdef HAVE_UCM
        TEST(registration_cache),
#endif
    };
    /* RLIMIT_FSIZE bounds the segment, so that a failure cannot exhaust the machine's memory. */
    if (!strcmp(argv[1], "mlockall")) setrlimit(RLIMIT_FSIZE, &(struct rlimit){1024 * MIB, 1024 * MIB});
    if (!strcmp(argv[1], "address_space_limit")) setrlimit(RLIMIT_AS, &(struct rlimit){4096 * MIB, 4096 * MIB});
    MPI_Init(&argc, &argv);
    init_harness();
    MPI_Barrier(MPI_COMM_WORLD);
    find_test(tests, LENGTH(tests), argv[1])();
    expect_report_row("Barrier", 1, 0);
    return MPI_Finalize();
}
