// shmcoll: collectives between the processes of one Linux machine. See docs/embedding.md.
//
// A pointer may be null only where its comment says so, or where it points to no elements. An error in
// a collective fails the communicator on every rank. Root-only buffers are ignored on other ranks.
//
// Generated. To regenerate it: SHMCOLL_WRITE_HEADER=1 cargo test -p shmcoll-c

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// In place of a colour: this rank joins no group.
#define SHMCOLL_NO_COLOUR -1

// In place of a rank: receive from whichever rank sends first.
#define SHMCOLL_ANY_SOURCE -1

// In place of a neighbour's rank, as `MPI_PROC_NULL`: its block is not accessed.
#define SHMCOLL_NO_RANK -2

// The return code of every call.
typedef enum shmcoll_code {
    SHMCOLL_OK = 0,
    // A rank rejected an argument.
    SHMCOLL_INVALID_ARGUMENT,
    // Two ranks made different calls.
    SHMCOLL_MISMATCH,
    // A rank exited or left the group before completing the operation.
    SHMCOLL_PEER_DIED,
    SHMCOLL_TIMEOUT,
    // A callback, or `shmcoll_fail`, ended the call.
    SHMCOLL_INTERRUPTED,
    // A message is longer than its receive buffer.
    SHMCOLL_TRUNCATED,
    // The ranks could not find or accept each other.
    SHMCOLL_JOIN_FAILED,
    SHMCOLL_OUT_OF_RESOURCES,
    // Shared memory holds a value that no rank could have written.
    SHMCOLL_CORRUPT,
    // The communicator was inherited through `fork`.
    SHMCOLL_FORKED,
    // A bug in the library.
    SHMCOLL_PANICKED,
    // Any other failure.
    SHMCOLL_SYSTEM_ERROR,
} shmcoll_code;

// One rank's handle on a group of processes.
typedef struct shmcoll_comm shmcoll_comm;

// A non-blocking or persistent call. A null request counts as finished.
//
// The call that reports a non-blocking request finished, with or without an error, frees it and sets
// it to null. A persistent one lasts until `shmcoll_request_free`.
typedef struct shmcoll_request shmcoll_request;

// How a call runs: `SHMCOLL_BLOCKING`, `SHMCOLL_NONBLOCKING(&request)` or `SHMCOLL_PERSISTENT(&request)`.
typedef struct shmcoll_form {
    // 0, 1 or 2, in that order.
    int kind;
    struct shmcoll_request **request;
} shmcoll_form;

// Elements that a call writes. They must not be accessed until it has finished.
typedef void *shmcoll_output;

// The type of a buffer's elements: one of `SHMCOLL_U8` and the like, or `SHMCOLL_RECORD(bytes)`.
typedef int64_t shmcoll_type;

// Elements that a call reads. They must not change until it has finished.
typedef const void *shmcoll_input;

// A count or a displacement for each block, in elements: `SHMCOLL_COUNTS(array)`. The array is not
// copied, so it must stay unchanged for the lifetime of the call or its request.
typedef struct shmcoll_counts {
    const void *values;
    // 4 for `int32_t`, or 8 for `int64_t` and `size_t`.
    size_t width;
} shmcoll_counts;

// `len` elements from `offset` on.
typedef struct shmcoll_run {
    size_t offset;
    size_t len;
} shmcoll_run;

// The layout of a block in a buffer, in elements. The call copies it.
typedef struct shmcoll_layout {
    // The first run.
    struct shmcoll_run first;
    // The number of runs. Without `runs`, 0 is rejected unless `first` is empty.
    size_t count;
    // The distance between the starts of consecutive runs: a tile's leading dimension.
    size_t stride;
    // If not null, the `count` runs, in place of `first` and `stride`.
    const struct shmcoll_run *runs;
} shmcoll_layout;

// How elements are combined: one of `SHMCOLL_SUM` and the like, or from `shmcoll_op_new`.
typedef uint64_t shmcoll_op;

// Settings for joining. Zeroes, or a null pointer, give the defaults.
typedef struct shmcoll_options {
    // Limits joining, and is then as `shmcoll_set_timeout`. 0 for no limit.
    double timeout_seconds;
    // Prevents the job from reading private buffers through the kernel.
    bool no_kernel_copy;
    // Called after every idle poll, on the waiting thread, which then never sleeps. A result
    // other than 0 ends the wait. It may make any call but those that take a `shmcoll_exclusive_comm`, and
    // those that wait for, start or free a request that is being waited for.
    int (*progress)(void *context);
    void *context;
} shmcoll_options;

// Gathers the `bytes` bytes at each rank's `local` into `all`, in rank order. Returns 0 on success.
typedef int (*shmcoll_allgather_fn)(const void *local, void *all, size_t bytes, void *context);

// A communicator to which a call needs exclusive access. Such calls are invalid inside a callback.
typedef struct shmcoll_comm *shmcoll_exclusive_comm;

// Sets `out[i] = left[i] op right[i]` for `count` elements. `left` comes from the lower ranks, and
// `out` may be `left` or `right`. It runs on any thread that is inside the library, and must not call it.
typedef void (*shmcoll_combine_fn)(const void *left, const void *right, void *out, size_t count, void *context);

// What a finished call reports. Wherever one is asked for, null will do.
typedef struct shmcoll_status {
    // The sender of a message, or the root of a collective that has one.
    int source;
    // The length of a message, in elements.
    size_t count;
} shmcoll_status;

// One axis of a Cartesian grid.
typedef struct shmcoll_dimension {
    // The number of ranks along it. In `shmcoll_create_cartesian`, 0 lets the library choose.
    int len;
    // Its two ends are neighbours.
    bool is_periodic;
} shmcoll_dimension;

#define SHMCOLL_U8 1

#define SHMCOLL_I8 2

#define SHMCOLL_U16 3

#define SHMCOLL_I16 4

#define SHMCOLL_U32 5

#define SHMCOLL_I32 6

#define SHMCOLL_U64 7

#define SHMCOLL_I64 8

#define SHMCOLL_U128 9

#define SHMCOLL_I128 10

#define SHMCOLL_F16 11

#define SHMCOLL_BF16 12

#define SHMCOLL_F32 13

#define SHMCOLL_F64 14

#define SHMCOLL_COMPLEX_F32 15

#define SHMCOLL_COMPLEX_F64 16

// This and the next four are `struct { T value; int index; }`, for minloc and maxloc.
#define SHMCOLL_F32_LOC 17

#define SHMCOLL_F64_LOC 18

#define SHMCOLL_I16_LOC 19

#define SHMCOLL_I32_LOC 20

#define SHMCOLL_I64_LOC 21

#define SHMCOLL_SUM 101

#define SHMCOLL_PRODUCT 102

#define SHMCOLL_MIN 103

#define SHMCOLL_MAX 104

#define SHMCOLL_AVERAGE 105

#define SHMCOLL_LOGICAL_AND 106

#define SHMCOLL_LOGICAL_OR 107

#define SHMCOLL_LOGICAL_XOR 108

#define SHMCOLL_BIT_AND 109

#define SHMCOLL_BIT_OR 110

#define SHMCOLL_BIT_XOR 111

#define SHMCOLL_MINLOC 112

#define SHMCOLL_MAXLOC 113

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Completes on each rank once all ranks have started it.
enum shmcoll_code shmcoll_barrier(const struct shmcoll_comm *comm, struct shmcoll_form form);

// Copies the root's `buffer` into every other rank's.
enum shmcoll_code shmcoll_broadcast(const struct shmcoll_comm *comm,
                                    shmcoll_output buffer,
                                    size_t count,
                                    shmcoll_type type,
                                    int root,
                                    struct shmcoll_form form);

// A broadcast whose receivers do not know the root. Every rank starts it, and one of them, at any
// later time, calls `shmcoll_become_root`. The status names that rank. `SHMCOLL_BLOCKING` is rejected.
enum shmcoll_code shmcoll_broadcast_any_root(const struct shmcoll_comm *comm,
                                             shmcoll_output buffer,
                                             size_t count,
                                             shmcoll_type type,
                                             struct shmcoll_form form);

// Gathers each rank's `count` elements into its block of the root's `receive`. The root may send in place.
enum shmcoll_code shmcoll_gather(const struct shmcoll_comm *comm,
                                 shmcoll_input send,
                                 shmcoll_output receive,
                                 size_t count,
                                 shmcoll_type type,
                                 int root,
                                 struct shmcoll_form form);

// A gather of blocks of different lengths. Only the root's arrays are read.
enum shmcoll_code shmcoll_gatherv(const struct shmcoll_comm *comm,
                                  shmcoll_input send,
                                  size_t count,
                                  shmcoll_output receive,
                                  struct shmcoll_counts counts,
                                  struct shmcoll_counts displacements,
                                  shmcoll_type type,
                                  int root,
                                  struct shmcoll_form form);

// Sends each rank its `count` elements of the root's `send`. The root may receive in place.
enum shmcoll_code shmcoll_scatter(const struct shmcoll_comm *comm,
                                  shmcoll_input send,
                                  shmcoll_output receive,
                                  size_t count,
                                  shmcoll_type type,
                                  int root,
                                  struct shmcoll_form form);

// A scatter of blocks of different lengths. Only the root's arrays are read.
enum shmcoll_code shmcoll_scatterv(const struct shmcoll_comm *comm,
                                   shmcoll_input send,
                                   struct shmcoll_counts counts,
                                   struct shmcoll_counts displacements,
                                   shmcoll_output receive,
                                   size_t count,
                                   shmcoll_type type,
                                   int root,
                                   struct shmcoll_form form);

// A gather to every rank. `send` may be in place.
enum shmcoll_code shmcoll_allgather(const struct shmcoll_comm *comm,
                                    shmcoll_input send,
                                    shmcoll_output receive,
                                    size_t count,
                                    shmcoll_type type,
                                    struct shmcoll_form form);

// An allgather of blocks of different lengths.
enum shmcoll_code shmcoll_allgatherv(const struct shmcoll_comm *comm,
                                     shmcoll_input send,
                                     size_t count,
                                     shmcoll_output receive,
                                     struct shmcoll_counts counts,
                                     struct shmcoll_counts displacements,
                                     shmcoll_type type,
                                     struct shmcoll_form form);

// Block `j` of rank `i`'s `send` becomes block `i` of rank `j`'s `receive`. A block has `count`
// elements. `send` may be in place.
enum shmcoll_code shmcoll_alltoall(const struct shmcoll_comm *comm,
                                   shmcoll_input send,
                                   shmcoll_output receive,
                                   size_t count,
                                   shmcoll_type type,
                                   struct shmcoll_form form);

// An alltoall of blocks of different lengths.
enum shmcoll_code shmcoll_alltoallv(const struct shmcoll_comm *comm,
                                    shmcoll_input send,
                                    struct shmcoll_counts send_counts,
                                    struct shmcoll_counts send_displacements,
                                    shmcoll_output receive,
                                    struct shmcoll_counts counts,
                                    struct shmcoll_counts displacements,
                                    shmcoll_type type,
                                    struct shmcoll_form form);

// An alltoall with a layout for each rank on each side.
enum shmcoll_code shmcoll_alltoallw(const struct shmcoll_comm *comm,
                                    shmcoll_input send,
                                    const struct shmcoll_layout *send_layouts,
                                    shmcoll_output receive,
                                    const struct shmcoll_layout *layouts,
                                    shmcoll_type type,
                                    struct shmcoll_form form);

// Reduces all ranks' `send`, element by element, into the root's `receive`. In place, a rank's input
// is its `receive`.
enum shmcoll_code shmcoll_reduce(const struct shmcoll_comm *comm,
                                 shmcoll_input send,
                                 shmcoll_output receive,
                                 size_t count,
                                 shmcoll_type type,
                                 shmcoll_op op,
                                 int root,
                                 struct shmcoll_form form);

// A reduce whose result, with the same bits, goes to every rank.
enum shmcoll_code shmcoll_allreduce(const struct shmcoll_comm *comm,
                                    shmcoll_input send,
                                    shmcoll_output receive,
                                    size_t count,
                                    shmcoll_type type,
                                    shmcoll_op op,
                                    struct shmcoll_form form);

// Reduces blocks of `count` elements, and scatters one to each rank. In place, `receive` holds all the
// input and the result goes to its start.
enum shmcoll_code shmcoll_reduce_scatter(const struct shmcoll_comm *comm,
                                         shmcoll_input send,
                                         shmcoll_output receive,
                                         size_t count,
                                         shmcoll_type type,
                                         shmcoll_op op,
                                         struct shmcoll_form form);

// A reduce-scatter in which rank `i` gets `counts[i]` elements.
enum shmcoll_code shmcoll_reduce_scatterv(const struct shmcoll_comm *comm,
                                          shmcoll_input send,
                                          shmcoll_output receive,
                                          struct shmcoll_counts counts,
                                          shmcoll_type type,
                                          shmcoll_op op,
                                          struct shmcoll_form form);

// Inclusive prefix reduction: each rank receives the reduction of its own input and those of all lower ranks.
enum shmcoll_code shmcoll_scan(const struct shmcoll_comm *comm,
                               shmcoll_input send,
                               shmcoll_output receive,
                               size_t count,
                               shmcoll_type type,
                               shmcoll_op op,
                               struct shmcoll_form form);

// Exclusive prefix reduction: each rank receives the reduction of the inputs of all lower ranks. Rank 0's
// `receive` is unchanged.
enum shmcoll_code shmcoll_exscan(const struct shmcoll_comm *comm,
                                 shmcoll_input send,
                                 shmcoll_output receive,
                                 size_t count,
                                 shmcoll_type type,
                                 shmcoll_op op,
                                 struct shmcoll_form form);

// Joins the whole job that `shmcoll run`, mpirun, torchrun or srun started. Rejects one that spans machines.
enum shmcoll_code shmcoll_join_env(const struct shmcoll_options *options, struct shmcoll_comm **comm);

// As `shmcoll_join_env`, but joins only the job's ranks on this machine, numbered from 0.
enum shmcoll_code shmcoll_join_env_local(const struct shmcoll_options *options, struct shmcoll_comm **comm);

// Joins the `size` processes of this user that pass the same `name`, in UTF-8.
enum shmcoll_code shmcoll_join(const char *name,
                               int rank,
                               int size,
                               const struct shmcoll_options *options,
                               struct shmcoll_comm **comm);

// As `shmcoll_join`, with the rendezvous socket at `path`.
enum shmcoll_code shmcoll_join_at(const char *path,
                                  int rank,
                                  int size,
                                  const struct shmcoll_options *options,
                                  struct shmcoll_comm **comm);

// Joins ranks that a host library connects already. `allgather` is used only during this call.
enum shmcoll_code shmcoll_embed(int rank,
                                int size,
                                shmcoll_allgather_fn allgather,
                                void *context,
                                const struct shmcoll_options *options,
                                struct shmcoll_comm **comm);

// Waits until this rank's collectives have finished on its partners too, and reports any mismatch.
// Waits for detached calls first. Frees `comm` even on error, unless a callback makes the call, which is refused.
enum shmcoll_code shmcoll_close(shmcoll_exclusive_comm comm);

// Frees `comm` without waiting. Its requests and shared buffers stay valid.
enum shmcoll_code shmcoll_comm_free(shmcoll_exclusive_comm comm);

// This process's rank in the group, from 0.
enum shmcoll_code shmcoll_rank(const struct shmcoll_comm *comm, int *rank);

// The number of ranks in the group.
enum shmcoll_code shmcoll_size(const struct shmcoll_comm *comm, int *size);

// Fails the communicator when one wait lasts this long, or a collective has been tested for this long.
// 0 for no limit.
enum shmcoll_code shmcoll_set_timeout(const struct shmcoll_comm *comm, double seconds);

// Returns the error that the communicator has failed with, if it has.
enum shmcoll_code shmcoll_check(const struct shmcoll_comm *comm);

// Fails the communicator, so that peers which wait for this rank get an error with `message`.
enum shmcoll_code shmcoll_fail(const struct shmcoll_comm *comm, const char *message);

// Starts or stops a thread that advances all of this rank's requests. Freeing `comm` stops it too.
enum shmcoll_code shmcoll_set_progress_thread(shmcoll_exclusive_comm comm, bool running);

// Splits the ranks by `colour`, and orders each group by `key` and then by rank. All ranks call it.
// With `SHMCOLL_NO_COLOUR`, `*group` is null.
enum shmcoll_code shmcoll_split(shmcoll_exclusive_comm comm,
                                int64_t colour,
                                int64_t key,
                                struct shmcoll_comm **group);

// The same ranks, with a sequence of calls and messages of their own. All ranks call it.
enum shmcoll_code shmcoll_duplicate(shmcoll_exclusive_comm comm, struct shmcoll_comm **group);

// The group of `ranks`, numbered in that order. Only they call it, all with the same list.
enum shmcoll_code shmcoll_subgroup(shmcoll_exclusive_comm comm,
                                   const int *ranks,
                                   size_t rank_count,
                                   struct shmcoll_comm **group);

// Creates an operation on elements of `type`. It must be associative, but need not be commutative.
enum shmcoll_code shmcoll_op_new(shmcoll_combine_fn combine,
                                 void *context,
                                 shmcoll_type type,
                                 shmcoll_op *op);

// Frees an operation. Requests that use it stay valid.
enum shmcoll_code shmcoll_op_free(shmcoll_op op);

// The message of this thread's last error. It stays valid until the thread's next error.
const char *shmcoll_error_message(void);

// The rank at `index` among those that caused this thread's last error, or -1 if `index` is out of range.
int shmcoll_error_rank(size_t index);

// `bytes` zeroed bytes in the shared heap, aligned to 128, or null for 0 bytes. Peers read and write
// them directly, which saves a copy in every communicator of the job. This call is local.
enum shmcoll_code shmcoll_alloc(const struct shmcoll_comm *comm, size_t bytes, void **memory);

// Frees memory from `shmcoll_alloc`, or a view. Null is ignored, and any other address is an error.
enum shmcoll_code shmcoll_free(const void *memory);

// Waits for a message of any length, and returns a read-only view of it, or null if it is empty. A
// multicast is not copied. `status` counts bytes.
enum shmcoll_code shmcoll_receive_view(const struct shmcoll_comm *comm,
                                       int from,
                                       uint32_t tag,
                                       const void **view,
                                       struct shmcoll_status *status);

// A zero-copy broadcast: the root transfers ownership of `memory`, from `shmcoll_alloc`, and every rank
// gets a read-only view of it. On the other ranks `memory` is ignored. `status` counts bytes.
enum shmcoll_code shmcoll_broadcast_view(shmcoll_exclusive_comm comm,
                                         void *memory,
                                         int root,
                                         const void **view,
                                         struct shmcoll_status *status);

// Sends the `count` elements of `data`, or those of them that `layout` selects if it is not null.
// Messages from one rank to another with the same tag arrive in order. A send may wait for its receive.
enum shmcoll_code shmcoll_send(const struct shmcoll_comm *comm,
                               shmcoll_input data,
                               size_t count,
                               const struct shmcoll_layout *layout,
                               shmcoll_type type,
                               int to,
                               uint32_t tag,
                               struct shmcoll_form form);

// A send to each of `ranks`, through one copy in shared memory. Any receive call matches it.
enum shmcoll_code shmcoll_multicast(const struct shmcoll_comm *comm,
                                    shmcoll_input data,
                                    size_t count,
                                    const struct shmcoll_layout *layout,
                                    shmcoll_type type,
                                    const int *ranks,
                                    size_t rank_count,
                                    uint32_t tag,
                                    struct shmcoll_form form);

// Receives into the `count` elements of `buffer`, or those of them that `layout` selects. A message that
// is too long or has another type is an error, and stays queued. `SHMCOLL_U8` on either side
// matches any type, and records match by size. `status` is for the blocking form.
enum shmcoll_code shmcoll_receive(const struct shmcoll_comm *comm,
                                  shmcoll_output buffer,
                                  size_t count,
                                  const struct shmcoll_layout *layout,
                                  shmcoll_type type,
                                  int from,
                                  uint32_t tag,
                                  struct shmcoll_status *status,
                                  struct shmcoll_form form);

// Waits for a message, reports its sender and its length in elements of `type`, and leaves it queued.
// It checks `type` as a receive does.
enum shmcoll_code shmcoll_probe(const struct shmcoll_comm *comm,
                                shmcoll_type type,
                                int from,
                                uint32_t tag,
                                struct shmcoll_status *status);

// Sends `send_count` elements to every destination, and receives `count` elements from source `i` into
// block `i` of `receive`. In all neighbourhood collectives, only the two ends of an edge must agree on its
// length, the block of `SHMCOLL_NO_RANK` is not accessed, and no buffer may be in place.
enum shmcoll_code shmcoll_neighbour_allgather(const struct shmcoll_comm *comm,
                                              shmcoll_input send,
                                              size_t send_count,
                                              shmcoll_output receive,
                                              size_t count,
                                              shmcoll_type type,
                                              struct shmcoll_form form);

// A neighbour allgather with a count and a displacement for each source.
enum shmcoll_code shmcoll_neighbour_allgatherv(const struct shmcoll_comm *comm,
                                               shmcoll_input send,
                                               size_t send_count,
                                               shmcoll_output receive,
                                               struct shmcoll_counts counts,
                                               struct shmcoll_counts displacements,
                                               shmcoll_type type,
                                               struct shmcoll_form form);

// Sends block `i` of `send`, of `send_count` elements, to destination `i`, and receives `count` elements
// from source `i` into block `i` of `receive`.
enum shmcoll_code shmcoll_neighbour_alltoall(const struct shmcoll_comm *comm,
                                             shmcoll_input send,
                                             size_t send_count,
                                             shmcoll_output receive,
                                             size_t count,
                                             shmcoll_type type,
                                             struct shmcoll_form form);

// A neighbour alltoall with a count and a displacement for each destination and each source.
enum shmcoll_code shmcoll_neighbour_alltoallv(const struct shmcoll_comm *comm,
                                              shmcoll_input send,
                                              struct shmcoll_counts send_counts,
                                              struct shmcoll_counts send_displacements,
                                              shmcoll_output receive,
                                              struct shmcoll_counts counts,
                                              struct shmcoll_counts displacements,
                                              shmcoll_type type,
                                              struct shmcoll_form form);

// A neighbour alltoall with a layout for each destination and each source. `send` and `receive` may be the
// same array if no receive block overlaps another block, as in a halo exchange.
enum shmcoll_code shmcoll_neighbour_alltoallw(const struct shmcoll_comm *comm,
                                              shmcoll_input send,
                                              const struct shmcoll_layout *send_layouts,
                                              shmcoll_output receive,
                                              const struct shmcoll_layout *layouts,
                                              shmcoll_type type,
                                              struct shmcoll_form form);

// Starts a persistent request whose last start has finished. Each start counts as a call.
enum shmcoll_code shmcoll_start(struct shmcoll_request *request);

// Waits for a request.
enum shmcoll_code shmcoll_wait(struct shmcoll_request **request, struct shmcoll_status *status);

// As `shmcoll_wait`, but gives up after `seconds`. The request then stays in flight.
enum shmcoll_code shmcoll_wait_timeout(struct shmcoll_request **request,
                                       double seconds,
                                       struct shmcoll_status *status);

// Says whether a request has finished. Never waits. In the progress callback, a request that is being waited
// for counts as unfinished.
enum shmcoll_code shmcoll_test(struct shmcoll_request **request, bool *done, struct shmcoll_status *status);

// Gives a descriptor for `poll`, `select` or `epoll`. It is readable from when `shmcoll_wait` would return at once,
// with or without an error, until a call reports the request finished. A persistent request keeps its descriptor,
// which becomes readable once for each start.
//
// The request owns the descriptor, and closes it when it is freed or detached. Do not read, write or close it, and
// remove it from an `epoll` set before the call that frees the request.
//
// From this call on, each start counts as waited for: a helper thread advances it, and the communicator's timeout
// applies, also to a message.
enum shmcoll_code shmcoll_request_get_fd(struct shmcoll_request *request,
                                         int *fd);

// Waits for all `requests`, and returns the first error among them. It stops waiting once the communicator of one
// has failed: unfinished requests on other communicators then stay in flight, and are not null.
enum shmcoll_code shmcoll_wait_all(struct shmcoll_request **requests,
                                   size_t count);

// Says whether all `requests` have finished. If not, it frees none. Never waits.
enum shmcoll_code shmcoll_test_all(struct shmcoll_request **requests, size_t count, bool *done);

// Waits for one of `requests`, and gives its index, or -1 if none is in flight.
enum shmcoll_code shmcoll_wait_any(struct shmcoll_request **requests,
                                   size_t count,
                                   ptrdiff_t *index,
                                   struct shmcoll_status *status);

// Gives the index of one of `requests` that has finished, or -1. Never waits.
enum shmcoll_code shmcoll_test_any(struct shmcoll_request **requests,
                                   size_t count,
                                   ptrdiff_t *index,
                                   struct shmcoll_status *status);

// Frees a request and sets it to null. A receive that nothing has matched is cancelled. Anything
// else in flight is waited for or, if its last wait timed out, aborted, which fails the communicator.
enum shmcoll_code shmcoll_request_free(struct shmcoll_request **request);

// Frees a request and sets it to null without waiting. The call finishes as other requests advance.
//
// `on_finish`, unless it is null, is called once with the call's result when its buffers are free. That may be
// before this returns, on any thread that waits or tests, on a thread of the library, or as the process exits.
// It may make the calls that a progress callback may.
// A receive that nothing has matched is cancelled, with `SHMCOLL_INTERRUPTED`.
enum shmcoll_code shmcoll_request_detach(struct shmcoll_request **request,
                                         void (*on_finish)(enum shmcoll_code code, void *context),
                                         void *context);

// Advances every request of the process as far as it can without waiting, as any test does.
enum shmcoll_code shmcoll_progress(const struct shmcoll_comm *comm);

// Makes this rank the root of an any-root broadcast, and copies `message`, which is as long as the
// broadcast, into its buffer. `message` may be that buffer. If another rank has claimed it first,
// that is an error, and this rank receives the other's message.
enum shmcoll_code shmcoll_become_root(struct shmcoll_request *request, shmcoll_input message);

// The same ranks as a row-major grid, whose lengths must multiply to the size of `comm`. All ranks call it,
// with the same `dimensions`. Blocks `2 * d` and `2 * d + 1` of a neighbourhood collective belong to the
// lower and upper neighbour along dimension `d`.
enum shmcoll_code shmcoll_create_cartesian(shmcoll_exclusive_comm comm,
                                           const struct shmcoll_dimension *dimensions,
                                           size_t dimension_count,
                                           struct shmcoll_comm **group);

// The same ranks as a directed graph. All ranks call it. This rank receives from `sources` and sends to
// `destinations`, each a rank or `SHMCOLL_NO_RANK`. Both ends must list an edge. Parallel edges match in
// the order of the arrays.
enum shmcoll_code shmcoll_create_graph(shmcoll_exclusive_comm comm,
                                       const int *sources,
                                       size_t source_count,
                                       const int *destinations,
                                       size_t destination_count,
                                       struct shmcoll_comm **group);

// The sender of each receive block of a neighbourhood collective, or `SHMCOLL_NO_RANK`. Sets `*count` to
// their number, which is 0 without a topology, and writes the first `capacity` of them.
enum shmcoll_code shmcoll_get_sources(const struct shmcoll_comm *comm,
                                      int *sources,
                                      size_t capacity,
                                      size_t *count);

// The receiver of each send block, as `shmcoll_get_sources`.
enum shmcoll_code shmcoll_get_destinations(const struct shmcoll_comm *comm,
                                           int *destinations,
                                           size_t capacity,
                                           size_t *count);

// The dimensions of the grid, with the chosen lengths. Sets `*count` to their number, which is 0 if `comm`
// is not Cartesian, and writes the first `capacity` of them.
enum shmcoll_code shmcoll_get_dimensions(const struct shmcoll_comm *comm,
                                         struct shmcoll_dimension *dimensions,
                                         size_t capacity,
                                         size_t *count);

// This rank's index along each dimension, as `shmcoll_get_dimensions`.
enum shmcoll_code shmcoll_get_coordinates(const struct shmcoll_comm *comm,
                                          int *coordinates,
                                          size_t capacity,
                                          size_t *count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

static inline shmcoll_form shmcoll_form_of(int kind, shmcoll_request **request) {
    shmcoll_form form = {kind, request};
    return form;
}

static inline shmcoll_counts shmcoll_counts_of(const void *values, size_t width) {
    shmcoll_counts counts = {values, width};
    return counts;
}

// The call returns when it has finished.
#define SHMCOLL_BLOCKING shmcoll_form_of(0, NULL)
// The call starts, and returns a request to wait for.
#define SHMCOLL_NONBLOCKING(request) shmcoll_form_of(1, request)
// The call is set up, and returns a request for `shmcoll_start`.
#define SHMCOLL_PERSISTENT(request) shmcoll_form_of(2, request)
// An array of `int32_t`, `int64_t` or `size_t`, or a pointer to one of them.
#define SHMCOLL_COUNTS(array) shmcoll_counts_of(array, sizeof *(array))
// For arrays that this rank's call does not read.
#define SHMCOLL_NO_COUNTS shmcoll_counts_of(NULL, 4)
// The type of any plain data of this size.
#define SHMCOLL_RECORD(bytes) (-(shmcoll_type)(bytes))
// The data is in the call's other buffer, as with `MPI_IN_PLACE`.
#define SHMCOLL_IN_PLACE ((void *)UINTPTR_MAX)
