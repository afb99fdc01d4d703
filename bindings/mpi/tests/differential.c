/* differential SEED COMMUNICATORS CALLS NODES
 *
 * Makes each random call twice on the same memory, as PMPI_X and as MPI_X, and compares every byte,
 * gaps included. Prints the report that the layer must give.
 */
#include "harness.h"
#include <float.h>

#define COLLECTIVES(X)                                                                                  \
    X(Barrier) X(Bcast) X(Gather) X(Gatherv) X(Scatter) X(Scatterv) X(Allgather) X(Allgatherv) X(Alltoall) \
    X(Alltoallv) X(Alltoallw) X(Reduce) X(Allreduce) X(Reduce_scatter_block) X(Reduce_scatter) X(Scan) X(Exscan)
#define AS_ENUM(name) name,
#define AS_TEXT(name) #name,
enum { COLLECTIVES(AS_ENUM) KINDS };
static const char *const NAMES[] = {COLLECTIVES(AS_TEXT)};
enum { MAX_RANKS = 6, RECORD_INTS = 20011 };
enum Route { HOST, LAYER, LAYER_BIG };

/* All ranks draw the same numbers from `shared_rng`, which is reseeded for each call. */
static uint64_t shared_rng, local_rng;

static int next_random(uint64_t *state, int bound) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % bound;
}

typedef struct {
    char *memory;
    size_t bytes;
    void *buffer;
    int count, counts[MAX_RANKS], offsets[MAX_RANKS];
    MPI_Count big_counts[MAX_RANKS];
    MPI_Aint big_offsets[MAX_RANKS];
    MPI_Datatype type, types[MAX_RANKS];
} Buffer;

typedef struct {
    MPI_Comm comm;
    int rank, size, kind, root, in_place, commutes;
    Buffer send, receive;
    MPI_Op op;
    /* Of the result: the bytes that MPI defines, and the padding in each `stride` of them. */
    size_t defined, stride, padding[2];
    MPI_Datatype derived_types[2 * MAX_RANKS + 2];
    int derived_type_count, shared_heap;
} Call;

static void allocate(Call *call, Buffer *side, size_t bytes) {
    side->bytes = bytes += 64;
    if (call->shared_heap) MPI_Alloc_mem(bytes, MPI_INFO_NULL, &side->memory);
    else side->memory = malloc(bytes);
    unsigned salt = next_random(&local_rng, INT32_MAX);
    for (size_t i = 0; i < bytes; i++) side->memory[i] = (i + salt) * 2654435761u >> 19;
    side->buffer = side->memory;
}

static MPI_Datatype commit_type(Call *call, MPI_Datatype type) {
    MPI_Type_commit(&type);
    return call->derived_types[call->derived_type_count++] = type;
}

static int random_length(void) {
    static const int bounds[] = {2, 4, 4, 40, 40, 40, 700, 700, 9000, 50000};
    return next_random(&shared_rng, bounds[next_random(&shared_rng, LENGTH(bounds))]);
}

/* ---- Moving data: lengths are in pairs of units, for which each rank chooses its own datatype. ---- */

/* A type for `2 / *per_pair` units, within four units of its origin. `bottom` may be made its origin. */
static MPI_Datatype random_type(Call *call, MPI_Datatype unit, int *per_pair, void **bottom) {
    MPI_Datatype type, inner;
    MPI_Aint lower, extent, address;
    MPI_Type_get_extent(unit, &lower, &extent);
    *per_pair = 1;
    switch (next_random(&local_rng, bottom ? 10 : 9)) {
    case 0: MPI_Type_contiguous(2, unit, &type); break;
    case 1: MPI_Type_vector(2, 1, 3, unit, &type); break;
    case 2: MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, unit, &type); break;
    case 3: MPI_Type_create_indexed_block(1, 2, (int[]){-2}, unit, &type); break;
    case 4: *per_pair = 2, MPI_Type_create_resized(unit, 0, 2 * extent, &type); break;
    case 5:
        MPI_Type_create_indexed_block(2, 1, (int[]){1, 0}, unit, &inner);
        MPI_Type_dup(inner, &type);
        MPI_Type_free(&inner);
        break;
    case 9:
        MPI_Get_address(*bottom, &address);
        MPI_Type_create_hindexed_block(1, 2, &address, unit, &type);
        *bottom = MPI_BOTTOM;
        break;
    default: return *per_pair = 2, unit;
    }
    return commit_type(call, type);
}

/* Blocks of `pairs[i]` lie in a rotated order on both sides of the buffer's address. */
static void init_blocks(Call *call, Buffer *side, MPI_Datatype unit, int max_length, const int *pairs) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(unit, &lower, &extent);
    int slot = max_length + 2, per_pair, rotation = next_random(&local_rng, call->size), has_type_per_rank = call->kind == Alltoallw;
    size_t slot_bytes = 4 * extent * slot;
    allocate(call, side, slot_bytes * (call->size + 2));
    side->buffer = side->memory + 2 * slot_bytes;
    side->type = random_type(call, unit, &per_pair, has_type_per_rank ? NULL : &side->buffer);
    side->count = pairs[call->rank] * per_pair;
    for (int i = 0; i < call->size; i++) {
        /* On one rank, Open MPI's alltoallw is right only with a displacement of 0. */
        int position = (i + rotation) % call->size - (call->size > 1);
        if (has_type_per_rank) side->types[i] = random_type(call, unit, &per_pair, NULL);
        side->big_counts[i] = side->counts[i] = pairs[i] * per_pair;
        side->big_offsets[i] = side->offsets[i] = position * (has_type_per_rank ? (int)slot_bytes : slot * per_pair);
    }
}

static void ignore_buffer(Buffer *side, void *buffer) {
    side->buffer = buffer, side->count = 0, side->type = MPI_DATATYPE_NULL;
}

static void prepare_move(Call *call) {
    const MPI_Datatype units[] = {MPI_INT, MPI_INT, MPI_CHAR, MPI_DOUBLE, MPI_SHORT_INT};
    MPI_Datatype unit = units[next_random(&shared_rng, LENGTH(units))];
    int kind = call->kind, max_length = random_length(), is_root = call->rank == call->root;
    int all_to_all = kind == Alltoallv || kind == Alltoallw, scatters = kind == Scatter || kind == Scatterv;
    int uneven = all_to_all || kind == Gatherv || kind == Scatterv || kind == Allgatherv;
    int pairs[MAX_RANKS][MAX_RANKS], sent[MAX_RANKS], received[MAX_RANKS];
    for (int from = 0; from < call->size; from++)
        for (int to = 0; to < call->size; to++)
            pairs[from][to] = !uneven                       ? max_length
                              : call->in_place && to < from ? pairs[to][from]
                                                            : next_random(&shared_rng, max_length + 1) * !!next_random(&shared_rng, 4);
    for (int i = 0; i < call->size; i++) {
        sent[i] = pairs[all_to_all ? call->rank : 0][i];
        received[i] = all_to_all ? pairs[i][call->rank] : sent[i];
    }
    init_blocks(call, &call->send, unit, max_length, sent);
    init_blocks(call, &call->receive, unit, max_length, received);
    int rooted = kind >= Gather && kind <= Scatterv;
    if (rooted && !is_root) ignore_buffer(scatters ? &call->send : &call->receive, NULL);
    else if (call->in_place) ignore_buffer(scatters ? &call->receive : &call->send, MPI_IN_PLACE);
    call->defined = call->receive.bytes;
}

/* ---- Reductions: small integers, so that the result is independent of the order. ---- */

enum { ARITHMETIC = 1, ORDER = 2, LOGIC = 4, BITS = 8, LOCATION = 16, INTEGER = 15 };
#define SETTER(name, type) static void set_##name(void *at, int value) { *(type *)at = value; }
SETTER(i8, int8_t) SETTER(i16, int16_t) SETTER(i32, int32_t) SETTER(i64, int64_t) SETTER(bool, _Bool)
SETTER(f32, float) SETTER(f64, double) SETTER(f80, long double)
static MPI_Op compose_op, compose_spaced_op, add_op;

/* Composes the maps x -> a x + b, which does not commute. */
static void compose_at(const unsigned *left, unsigned *right, int count, int b) {
    for (int i = 0; i < count; i++, left += b + 1, right += b + 1)
        right[b] += right[0] * left[b], right[0] *= left[0];
}
static void compose(void *left, void *right, int *count, MPI_Datatype *type) { compose_at(left, right, *count, 1); }
static void compose_spaced(void *left, void *right, int *count, MPI_Datatype *type) { compose_at(left, right, *count, 2); }

static void add(void *left, void *right, int *count, MPI_Datatype *type) {
    int bytes;
    MPI_Type_size(*type, &bytes);
    for (int i = 0; i < *count * (bytes / 4); i++) ((unsigned *)right)[i] += ((unsigned *)left)[i];
}

typedef struct {
    MPI_Datatype type;
    void (*set)(void *, int);
    /* `second` is the offset of an imaginary part or an index. */
    int operations, is_signed, second, padding[2];
} Element;

static Element random_element(Call *call) {
    const Element elements[] = {
        {MPI_SIGNED_CHAR, set_i8, INTEGER, 1}, {MPI_UNSIGNED_CHAR, set_i8, INTEGER}, {MPI_SHORT, set_i16, INTEGER, 1},
        {MPI_UNSIGNED_SHORT, set_i16, INTEGER}, {MPI_INT, set_i32, INTEGER, 1}, {MPI_UNSIGNED, set_i32, INTEGER},
        {MPI_LONG, set_i64, INTEGER, 1}, {MPI_UNSIGNED_LONG, set_i64, INTEGER}, {MPI_LONG_LONG, set_i64, INTEGER, 1},
        {MPI_INT8_T, set_i8, INTEGER, 1}, {MPI_UINT16_T, set_i16, INTEGER}, {MPI_INT32_T, set_i32, INTEGER, 1},
        {MPI_UINT64_T, set_i64, INTEGER}, {MPI_AINT, set_i64, INTEGER & ~LOGIC, 1}, {MPI_BYTE, set_i8, BITS},
        {MPI_INTEGER, set_i32, INTEGER & ~LOGIC, 1}, {MPI_C_BOOL, set_bool, LOGIC},
        {MPI_FLOAT, set_f32, ARITHMETIC | ORDER, 1}, {MPI_DOUBLE, set_f64, ARITHMETIC | ORDER, 1},
        {MPI_REAL, set_f32, ARITHMETIC | ORDER, 1}, {MPI_DOUBLE_PRECISION, set_f64, ARITHMETIC | ORDER, 1},
        {MPI_LONG_DOUBLE, set_f80, ARITHMETIC | ORDER, 1, 0, {LDBL_MANT_DIG == 64 ? 10 : 16, 16}},
        {MPI_C_FLOAT_COMPLEX, set_f32, ARITHMETIC, 0, 4}, {MPI_C_DOUBLE_COMPLEX, set_f64, ARITHMETIC, 0, 8},
        {MPI_2INT, set_i32, LOCATION, 1, 4}, {MPI_FLOAT_INT, set_f32, LOCATION, 1, 4},
        {MPI_DOUBLE_INT, set_f64, LOCATION, 1, 8, {12, 16}}, {MPI_LONG_INT, set_i64, LOCATION, 1, 8, {12, 16}},
        {MPI_SHORT_INT, set_i16, LOCATION, 1, 4, {2, 4}},
    };
    const struct { MPI_Op op; int group; } operations[] = {
        {MPI_SUM, ARITHMETIC}, {MPI_PROD, ARITHMETIC}, {MPI_MIN, ORDER}, {MPI_MAX, ORDER},
        {MPI_LAND, LOGIC}, {MPI_LOR, LOGIC}, {MPI_LXOR, LOGIC}, {MPI_BAND, BITS}, {MPI_BOR, BITS}, {MPI_BXOR, BITS},
        {MPI_MINLOC, LOCATION}, {MPI_MAXLOC, LOCATION},
    };
    MPI_Datatype type;
    switch (next_random(&shared_rng, 12)) {
    case 0: call->op = compose_op, call->commutes = 0, MPI_Type_contiguous(2, MPI_UNSIGNED, &type); break;
    case 1: call->op = compose_spaced_op, call->commutes = 0, MPI_Type_vector(2, 1, 2, MPI_UNSIGNED, &type); break;
    case 2: call->op = add_op, MPI_Type_contiguous(next_random(&shared_rng, 2) ? 3 : RECORD_INTS, MPI_UNSIGNED, &type); break;
    default:;
        Element element = elements[next_random(&shared_rng, LENGTH(elements))];
        int choice;
        do choice = next_random(&shared_rng, LENGTH(operations));
        while (!(operations[choice].group & element.operations));
        call->op = operations[choice].op;
        element.operations = operations[choice].group;
        return element;
    }
    return (Element){commit_type(call, type)};
}

static void fill_elements(const Call *call, const Element *element, char *at, int count) {
    /* A lone input is "true" whether or not it has been turned into 1. */
    int is_single_input = call->size == 1 || call->kind == Scan || call->kind == Exscan;
    for (int i = 0; i < count && element->set; i++, at += call->stride) {
        int value = 1 + next_random(&local_rng, 2);
        if (element->operations == LOGIC) value = next_random(&local_rng, is_single_input ? 2 : 3);
        else if (element->operations == BITS) value = next_random(&local_rng, 256);
        else if (element->is_signed && next_random(&local_rng, 2)) value = -value;
        element->set(at, value);
        if (element->operations == LOCATION) set_i32(at + element->second, next_random(&local_rng, 100));
        else if (element->second) element->set(at + element->second, call->rank == 0);
    }
}

static void prepare_reduction(Call *call) {
    Element element = random_element(call);
    MPI_Aint lower, extent;
    MPI_Type_get_extent(element.type, &lower, &extent);
    Buffer *send = &call->send, *receive = &call->receive;
    int count = extent > 1000 ? next_random(&shared_rng, 4) : random_length(), inputs = 0, results = count;
    for (int i = 0; i < call->size; i++)
        inputs += receive->big_counts[i] = receive->counts[i] = call->kind == Reduce_scatter ? next_random(&shared_rng, count + 1) : count;
    if (call->kind == Reduce_scatter || call->kind == Reduce_scatter_block) results = receive->counts[call->rank];
    else inputs = count;
    call->stride = extent, call->padding[0] = element.padding[0], call->padding[1] = element.padding[1];
    allocate(call, send, inputs * extent), allocate(call, receive, inputs * extent);
    fill_elements(call, &element, send->memory, inputs), fill_elements(call, &element, receive->memory, inputs);
    receive->type = element.type, receive->count = count;
    call->defined = call->in_place ? results * extent : receive->bytes;
    if (call->kind == Exscan && call->rank == 0) call->defined = 0;
    if (call->kind == Reduce && call->rank != call->root) receive->buffer = NULL;
    else if (call->in_place) send->buffer = MPI_IN_PLACE;
}

/* ---- Running and comparing. ---- */

static int call_collective(const Call *call, enum Route route) {
    const Buffer *s = &call->send, *r = &call->receive;
#define ONE(side, big) side->buffer, side->count, side->type
#define MANY(side, big) side->buffer, side->big##counts, side->big##offsets, side->type
#define EACH(side, big) side->buffer, side->big##counts, side->big##offsets, side->types
#define ROOTED(side, big) side->buffer, side->count, side->type, call->root
#define FROM(side, big) side->buffer
#define INTO(side, big) side->buffer, side->count, side->type, call->op
#define INTO_MANY(side, big) side->buffer, side->big##counts, side->type, call->op
#define CASE(name, first, second, ...)                                                      \
    case name:                                                                              \
        return route == HOST    ? PMPI_##name(first(s, ), second(r, ), __VA_ARGS__)         \
               : route == LAYER ? MPI_##name(first(s, ), second(r, ), __VA_ARGS__)          \
                                : MPI_##name##_c(first(s, big_), second(r, big_), __VA_ARGS__)
    switch (call->kind) {
        CASE(Gather, ONE, ONE, call->root, call->comm);
        CASE(Gatherv, ONE, MANY, call->root, call->comm);
        CASE(Scatter, ONE, ONE, call->root, call->comm);
        CASE(Scatterv, MANY, ONE, call->root, call->comm);
        CASE(Allgather, ONE, ONE, call->comm);
        CASE(Allgatherv, ONE, MANY, call->comm);
        CASE(Alltoall, ONE, ONE, call->comm);
        CASE(Alltoallv, MANY, MANY, call->comm);
        CASE(Alltoallw, EACH, EACH, call->comm);
        CASE(Reduce, FROM, INTO, call->root, call->comm);
        CASE(Allreduce, FROM, INTO, call->comm);
        CASE(Reduce_scatter_block, FROM, INTO, call->comm);
        CASE(Reduce_scatter, FROM, INTO_MANY, call->comm);
        CASE(Scan, FROM, INTO, call->comm);
        CASE(Exscan, FROM, INTO, call->comm);
    case Bcast:
        if (route == LAYER_BIG) return MPI_Bcast_c(ROOTED(r, ), call->comm);
        return (route == HOST ? PMPI_Bcast : MPI_Bcast)(ROOTED(r, ), call->comm);
    default: return (route == HOST ? PMPI_Barrier : MPI_Barrier)(call->comm);
    }
}

static char *copy_memory(const Buffer *side) { return memcpy(malloc(side->bytes), side->memory, side->bytes); }

static void compare_with_host(Call *call, int number) {
    Buffer *send = &call->send, *receive = &call->receive;
    char *input = copy_memory(send), *before = copy_memory(receive);
    call_collective(call, HOST);
    char *expected = copy_memory(receive);
    /* The layer must not modify bytes that MPI leaves undefined. */
    memcpy(expected + call->defined, before + call->defined, receive->bytes - call->defined);
    memcpy(receive->memory, before, receive->bytes);
    REQUIRE(call_collective(call, next_random(&local_rng, 3) ? LAYER : LAYER_BIG) == MPI_SUCCESS);
    REQUIRE(!memcmp(input, send->memory, send->bytes), "call %d, %s\n", number, NAMES[call->kind]);
    for (size_t i = 0; i < receive->bytes; i++)
        REQUIRE(expected[i] == receive->memory[i] || (i % call->stride >= call->padding[0] && i % call->stride < call->padding[1]),
                "call %d, %s, rank %d of %d, root %d, count %d, in place %d: byte %zu was %d, is %d, should be %d\n",
                number, NAMES[call->kind], call->rank, call->size, call->root, receive->count, call->in_place, i,
                before[i], receive->memory[i], expected[i]);
    free(input), free(before), free(expected);
    if (call->shared_heap) MPI_Free_mem(send->memory), MPI_Free_mem(receive->memory);
    else free(send->memory), free(receive->memory);
    while (call->derived_type_count) MPI_Type_free(&call->derived_types[--call->derived_type_count]);
}

/* The lowest world rank on this node. */
static int get_node_id(void) {
    MPI_Comm node;
    int id;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    PMPI_Allreduce(&world_rank, &id, 1, MPI_INT, MPI_MIN, node);
    MPI_Comm_free(&node);
    return id;
}

/* How many nodes `comm` spans, and whether the ranks of each are consecutive. */
static int count_nodes(MPI_Comm comm, int local_id, int *in_order) {
    int ids[MAX_RANKS], size, seen = 0, runs = 0;
    MPI_Comm_size(comm, &size);
    PMPI_Allgather(&local_id, 1, MPI_INT, ids, 1, MPI_INT, comm);
    for (int i = 0; i < size; i++) seen |= 1 << ids[i], runs += i == 0 || ids[i] != ids[i - 1];
    *in_order = runs == __builtin_popcount(seen);
    return __builtin_popcount(seen);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    init_harness();
    REQUIRE(argc == 5 && world_size <= MAX_RANKS);
    uint64_t seed = atoi(argv[1]);
    int communicators = atoi(argv[2]), calls = atoi(argv[3]), id = get_node_id(), in_order, call_counts[KINDS][2] = {0};
    REQUIRE(count_nodes(MPI_COMM_WORLD, id, &in_order) == atoi(argv[4]));
    MPI_Op_create(compose, 0, &compose_op), MPI_Op_create(compose_spaced, 0, &compose_spaced_op);
    MPI_Op_create(add, 1, &add_op);
    local_rng = seed << 32 | world_rank;

    for (int iteration = 0; iteration < communicators; iteration++) {
        MPI_Comm comm = MPI_COMM_WORLD;
        if (iteration > 0) MPI_Comm_split(MPI_COMM_WORLD, iteration > 1 && next_random(&local_rng, 3) == 0, next_random(&local_rng, 100), &comm);
        int nodes = count_nodes(comm, id, &in_order);
        for (int step = iteration ? -WARM_UP_CALLS : 0; step < calls; step++) {
            int number = iteration * 10000 + step;
            shared_rng = (seed * 1000003 + number) * 0x9e3779b97f4a7c15u;
            Call call = {comm, .commutes = 1, .stride = 1, .shared_heap = next_random(&local_rng, 3) == 0};
            MPI_Comm_rank(comm, &call.rank), MPI_Comm_size(comm, &call.size);
            const int two_level[] = {Barrier, Bcast, Reduce, Allreduce, Allgather};
            int kind = nodes > 1 && next_random(&shared_rng, 4) ? two_level[next_random(&shared_rng, 5)] : next_random(&shared_rng, KINDS);
            call.kind = kind, call.root = next_random(&shared_rng, call.size), call.in_place = next_random(&shared_rng, 3) == 0;
            if (kind >= Reduce) prepare_reduction(&call);
            else prepare_move(&call);
            compare_with_host(&call, number);

            int has_two_levels = 0;
            for (int i = 0; i < LENGTH(two_level); i++) has_two_levels |= kind == two_level[i];
            int is_accelerated = nodes == 1 || (nodes < call.size && has_two_levels && (call.commutes || in_order));
            call_counts[kind][step < 0 || !is_accelerated]++;
        }
        if (iteration > 0) MPI_Comm_free(&comm);
    }
    for (int kind = 0; kind < KINDS; kind++) expect_report_row(NAMES[kind], call_counts[kind][0], call_counts[kind][1]);
    return MPI_Finalize();
}
