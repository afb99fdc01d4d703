/* Libraries that are preloaded between the layer and the host. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#ifdef INIT_DELAY_SECONDS
/* Delays the layer's set-up on the rank that has this library. */
int MPI_Init(int *argc, char ***argv) {
    int code = ((int (*)(int *, char ***))dlsym(RTLD_NEXT, "PMPI_Init"))(argc, argv);
    return sleep(INIT_DELAY_SECONDS), code;
}

/* The same for a late start, which the layer begins by asking this. */
int PMPI_Finalized(int *flag) {
    static int call_count;
    if (getenv("MOCK_LATE_START") && call_count++ == 0) sleep(INIT_DELAY_SECONDS);
    return ((int (*)(int *))dlsym(RTLD_NEXT, "PMPI_Finalized"))(flag);
}
#elif defined(GPU_SUPPORT)
/* Replaces the host's GPU queries. With -1 their resolver returns NULL, so that dlsym finds no function. */
static int get_gpu_support(void) { return GPU_SUPPORT; }
static int (*resolve_query(void))(void) { return GPU_SUPPORT < 0 ? NULL : get_gpu_support; }
#define QUERY(vendor) int MPIX_Query_##vendor##_support(void) __attribute__((ifunc("resolve_query")))
QUERY(cuda);
QUERY(hip);
QUERY(rocm);
QUERY(ze);

/* The layer also searches the first library that defines MPI_Init, which must therefore be this one. */
int MPI_Init(int *argc, char ***argv) { return ((int (*)(int *, char ***))dlsym(RTLD_NEXT, "PMPI_Init"))(argc, argv); }
#endif
