/* With -DHOST, an MPI with an unknown ABI. Without, a program whose calls must reach it unchanged. */
#include <string.h>

#define COMM ((void *)0x123456789a)

#ifdef HOST
int MPI_Init(int *argc, char ***argv) { return 0; }
int PMPI_Init(int *argc, char ***argv) { return 0; }
int PMPI_Initialized(int *flag) { return *flag = 1, 0; }
int PMPI_Finalized(int *flag) { return *flag = 0, 0; }
int PMPI_Get_library_version(char *text, int *len) { return *len = strlen(strcpy(text, "Homemade MPI 1.0")), 0; }
int MPI_Bcast(void *buffer, int count, void *type, int root, void *comm) { return type == COMM && comm == COMM ? count + root : -1; }
#else
int MPI_Init(int *, char ***), MPI_Bcast(void *, int, void *, int, void *);

int main(int argc, char **argv) {
    return MPI_Init(&argc, &argv) || MPI_Bcast(0, 40, COMM, 2, COMM) != 42 || MPI_Bcast(0, 1, COMM, 0, COMM) != 1;
}
#endif
