// Topologies and neighbourhood collectives, against values computed from the ranks' positions.
#include "check.h"

enum { MAX_DEGREE = 2 * MAX_RANKS, MAX_BLOCK_LEN = 16, BUFFER_LEN = MAX_DEGREE * MAX_BLOCK_LEN, UNMODIFIED = -1 };
enum { BLOCKING, NONBLOCKING, PERSISTENT, FORM_COUNT };
enum { ALLGATHER, ALLGATHERV, ALLTOALL, ALLTOALLV, ALLTOALLW, COLLECTIVE_COUNT };

// The expected edges of this rank. Receive block `i` is block `sender_blocks[i]` of rank `sources[i]`.
typedef struct {
    int source_count, destination_count;
    int sources[MAX_DEGREE], sender_blocks[MAX_DEGREE], destinations[MAX_DEGREE];
} edge_list;

static void complete_request(int form_kind, shmcoll_request **request) {
    if (form_kind == PERSISTENT) EXPECT_OK(shmcoll_start(*request));
    if (form_kind != BLOCKING) EXPECT_OK(shmcoll_wait(request, NULL));
    if (form_kind == PERSISTENT) EXPECT_OK(shmcoll_request_free(request));
}

static int compute_value(int sender, int block, int index) { return 10000 * sender + 100 * block + index; }

static int compute_block_len(int collective, int sender, int block) {
    return collective == ALLGATHER || collective == ALLTOALL ? 3 : (sender + block) % 4;
}

static void check_collective(shmcoll_comm *comm, const edge_list *edges, int collective, int form_kind) {
    bool is_gather = collective <= ALLGATHERV;
    int stride = collective == ALLGATHER || collective == ALLTOALL ? 3 : MAX_BLOCK_LEN;
    int step = collective == ALLTOALLW ? 2 : 1;
    int32_t send[BUFFER_LEN], receive[BUFFER_LEN], expected[BUFFER_LEN];
    int32_t send_counts[MAX_DEGREE], counts[MAX_DEGREE], offsets[MAX_DEGREE];
    shmcoll_layout send_layouts[MAX_DEGREE], layouts[MAX_DEGREE];
    for (int index = 0; index < BUFFER_LEN; index++) {
        send[index] = compute_value(rank, index / stride, index % stride);
        receive[index] = expected[index] = UNMODIFIED;
    }
    for (int block = 0; block < MAX_DEGREE; block++) {
        offsets[block] = block * stride;
        send_counts[block] = compute_block_len(collective, rank, block);
        send_layouts[block] = (shmcoll_layout){{offsets[block], send_counts[block]}, 1, 0, NULL};
    }
    for (int block = 0; block < edges->source_count; block++) {
        int source = edges->sources[block], sender_block = is_gather ? 0 : edges->sender_blocks[block];
        counts[block] = source == SHMCOLL_NO_RANK ? 3 : compute_block_len(collective, source, sender_block);
        layouts[block] = (shmcoll_layout){{offsets[block], counts[block] > 0}, counts[block], step, NULL};
        for (int index = 0; source != SHMCOLL_NO_RANK && index < counts[block]; index++)
            expected[offsets[block] + step * index] = compute_value(source, sender_block, index);
    }
    shmcoll_request *request;
    shmcoll_form form = shmcoll_form_of(form_kind, &request);
    shmcoll_counts receive_counts = SHMCOLL_COUNTS(counts), displacements = SHMCOLL_COUNTS(offsets);
    if (collective == ALLGATHER) EXPECT_OK(shmcoll_neighbour_allgather(comm, send, 3, receive, 3, SHMCOLL_I32, form));
    if (collective == ALLGATHERV)
        EXPECT_OK(shmcoll_neighbour_allgatherv(comm, send, send_counts[0], receive, receive_counts, displacements,
                                               SHMCOLL_I32, form));
    if (collective == ALLTOALL) EXPECT_OK(shmcoll_neighbour_alltoall(comm, send, 3, receive, 3, SHMCOLL_I32, form));
    if (collective == ALLTOALLV)
        EXPECT_OK(shmcoll_neighbour_alltoallv(comm, send, SHMCOLL_COUNTS(send_counts), displacements, receive,
                                              receive_counts, displacements, SHMCOLL_I32, form));
    if (collective == ALLTOALLW)
        EXPECT_OK(shmcoll_neighbour_alltoallw(comm, send, send_layouts, receive, layouts, SHMCOLL_I32, form));
    complete_request(form_kind, &request);
    EXPECT(memcmp(receive, expected, sizeof expected) == 0);
}

static void check_edges(shmcoll_comm *comm, const edge_list *edges) {
    int ranks[MAX_DEGREE];
    size_t count;
    EXPECT_OK(shmcoll_get_sources(comm, ranks, MAX_DEGREE, &count));
    EXPECT((int)count == edges->source_count && memcmp(ranks, edges->sources, count * sizeof *ranks) == 0);
    EXPECT_OK(shmcoll_get_destinations(comm, ranks, MAX_DEGREE, &count));
    EXPECT((int)count == edges->destination_count && memcmp(ranks, edges->destinations, count * sizeof *ranks) == 0);
    for (int collective = 0; collective < COLLECTIVE_COUNT; collective++)
        for (int form_kind = 0; form_kind < FORM_COUNT; form_kind++) check_collective(comm, edges, collective, form_kind);
}

// Each rank has an array of ROWS x COLUMNS cells, of which the outermost are ghost cells.
static void check_halo_exchange(shmcoll_comm *grid, const edge_list *edges, int form_kind) {
    enum { ROWS = 5, COLUMNS = 6 };
    int32_t field[ROWS][COLUMNS];
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) field[row][column] = compute_value(rank, row, column);
#define ROW_LAYOUT(row) {{(row) * COLUMNS + 1, COLUMNS - 2}, 1, 0, NULL}
#define COLUMN_LAYOUT(column) {{COLUMNS + (column), 1}, ROWS - 2, COLUMNS, NULL}
    shmcoll_layout borders[] = {ROW_LAYOUT(1), ROW_LAYOUT(ROWS - 2), COLUMN_LAYOUT(1), COLUMN_LAYOUT(COLUMNS - 2)};
    shmcoll_layout ghosts[] = {ROW_LAYOUT(0), ROW_LAYOUT(ROWS - 1), COLUMN_LAYOUT(0), COLUMN_LAYOUT(COLUMNS - 1)};
    shmcoll_request *request;
    EXPECT_OK(shmcoll_neighbour_alltoallw(grid, field, borders, field, ghosts, SHMCOLL_I32,
                                          shmcoll_form_of(form_kind, &request)));
    complete_request(form_kind, &request);
    for (int row = 0; row < ROWS; row++) {
        for (int column = 0; column < COLUMNS; column++) {
            bool is_ghost_row = row % (ROWS - 1) == 0, is_ghost_column = column % (COLUMNS - 1) == 0;
            int source = edges->sources[is_ghost_row ? row > 0 : 2 + (column > 0)];
            int expected = compute_value(rank, row, column);
            if (is_ghost_row != is_ghost_column && source != SHMCOLL_NO_RANK)
                expected = is_ghost_row ? compute_value(source, row ? 1 : ROWS - 2, column)
                                        : compute_value(source, row, column ? 1 : COLUMNS - 2);
            EXPECT(field[row][column] == expected);
        }
    }
}

// A grid with all ranks along `axis`, and length 1 along the other dimension.
static void test_grid(int axis, bool is_periodic) {
    shmcoll_dimension dimensions[] = {{1, is_periodic}, {1, is_periodic}};
    dimensions[axis].len = 0;
    shmcoll_comm *grid;
    EXPECT_OK(shmcoll_create_cartesian(world, dimensions, 2, &grid));
    size_t count;
    int coordinates[] = {UNMODIFIED, UNMODIFIED};
    memset(dimensions, 0, sizeof dimensions);
    EXPECT_OK(shmcoll_get_dimensions(grid, dimensions, 2, &count));
    EXPECT(count == 2 && dimensions[axis].len == size && dimensions[!axis].len == 1);
    EXPECT(dimensions[0].is_periodic == is_periodic && dimensions[1].is_periodic == is_periodic);
    EXPECT_OK(shmcoll_get_coordinates(grid, coordinates, 1, &count));
    EXPECT(count == 2 && coordinates[1] == UNMODIFIED);
    EXPECT_OK(shmcoll_get_coordinates(grid, coordinates, 2, &count));
    EXPECT(coordinates[axis] == rank && coordinates[!axis] == 0);

    edge_list edges = {.source_count = 4, .destination_count = 4, .sender_blocks = {1, 0, 3, 2}};
    for (int block = 0; block < 4; block++) {
        int peer = block / 2 == axis ? rank + (block % 2 ? 1 : -1) : rank;
        bool is_inside = peer != rank && peer >= 0 && peer < size;
        edges.sources[block] = edges.destinations[block] =
            is_inside || is_periodic ? (peer + size) % size : SHMCOLL_NO_RANK;
    }
    check_edges(grid, &edges);
    for (int form_kind = 0; form_kind < FORM_COUNT; form_kind++) check_halo_exchange(grid, &edges, form_kind);
    EXPECT_OK(shmcoll_close(grid));
}

// Each rank has two parallel edges to every higher rank, after one missing destination.
static void test_asymmetric_graph(void) {
    edge_list edges = {.destination_count = 1, .destinations = {SHMCOLL_NO_RANK}};
    for (int index = 0; index < 2 * size; index++) {
        int peer = index / 2;
        if (peer > rank) edges.destinations[edges.destination_count++] = peer;
        if (peer >= rank) continue;
        edges.sender_blocks[edges.source_count] = 1 + 2 * (rank - peer - 1) + index % 2;
        edges.sources[edges.source_count++] = peer;
    }
    shmcoll_comm *graph;
    EXPECT_OK(shmcoll_create_graph(world, rank ? edges.sources : NULL, edges.source_count, edges.destinations,
                                   edges.destination_count, &graph));
    check_edges(graph, &edges);
    EXPECT_OK(shmcoll_close(graph));
}

static void test_unequal_counts(void) {
    int source = (rank + size - 1) % size, destination = (rank + 1) % size;
    shmcoll_comm *ring;
    EXPECT_OK(shmcoll_create_graph(world, &source, 1, &destination, 1, &ring));
    int32_t send[MAX_RANKS], gathered[MAX_RANKS + 1] = {0}, exchanged[MAX_RANKS + 1] = {0};
    for (int index = 0; index <= rank; index++) send[index] = compute_value(rank, 1, index);
    EXPECT_OK(shmcoll_neighbour_allgather(ring, send, rank + 1, gathered, source + 1, SHMCOLL_I32, SHMCOLL_BLOCKING));
    EXPECT_OK(shmcoll_neighbour_alltoall(ring, send, rank + 1, exchanged, source + 1, SHMCOLL_I32, SHMCOLL_BLOCKING));
    for (int index = 0; index <= MAX_RANKS; index++) {
        int expected = index <= source ? compute_value(source, 1, index) : 0;
        EXPECT(gathered[index] == expected && exchanged[index] == expected);
    }
    EXPECT_OK(shmcoll_close(ring));
}

static void test_invalid_arguments(void) {
    shmcoll_comm *group, *ring;
    shmcoll_dimension periodic = {0, true}, negative = {-1, false}, too_long = {size + 1, false};
    int any_source = SHMCOLL_ANY_SOURCE, send[2] = {0}, receive[2];
    shmcoll_form blocking = SHMCOLL_BLOCKING;
    size_t count;
    EXPECT_INVALID(shmcoll_create_cartesian(NULL, &periodic, 1, &group), "comm is null");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_cartesian(comm, NULL, 1, &group), "dimensions is null");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_cartesian(comm, &periodic, 1, NULL), "group is null");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_cartesian(comm, &negative, 1, &group), "is negative");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_cartesian(comm, &too_long, 1, &group), "cannot have exactly");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_graph(comm, NULL, 1, NULL, 0, &group), "sources is null");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_graph(comm, NULL, 0, NULL, 1, &group), "destinations is null");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_graph(comm, &any_source, 1, NULL, 0, &group), "a source is negative");
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_create_graph(comm, NULL, 0, &size, 1, &group), "is not one of");
    EXPECT(group == NULL);
    EXPECT_INVALID_ON_DUPLICATE(shmcoll_neighbour_alltoall(comm, send, 1, receive, 1, SHMCOLL_I32, blocking), "topology");
    EXPECT_OK(shmcoll_get_sources(world, NULL, 0, &count));
    EXPECT(count == 0);

    EXPECT_OK(shmcoll_create_cartesian(world, &periodic, 1, &ring));
    EXPECT_INVALID(shmcoll_get_sources(NULL, receive, 2, &count), "comm is null");
    EXPECT_INVALID(shmcoll_get_destinations(ring, NULL, 2, &count), "destinations is null");
    EXPECT_INVALID(shmcoll_get_coordinates(ring, receive, 2, NULL), "count is null");
    EXPECT_INVALID(shmcoll_neighbour_allgather(NULL, send, 1, receive, 1, SHMCOLL_I32, blocking), "comm is null");
#define EXPECT_INVALID_ON_RING(call, fragment) EXPECT_INVALID_ON_DUPLICATE_OF(ring, call, fragment)
    EXPECT_INVALID_ON_RING(shmcoll_neighbour_allgather(comm, send, 1, NULL, 1, SHMCOLL_I32, blocking), "buffer is null");
    EXPECT_INVALID_ON_RING(shmcoll_neighbour_alltoall(comm, SHMCOLL_IN_PLACE, 1, receive, 1, SHMCOLL_I32, blocking),
                           "cannot be in place");
    EXPECT_INVALID_ON_RING(shmcoll_neighbour_alltoall(comm, send, 1, send, 1, SHMCOLL_I32, blocking), "overlap");
    EXPECT_INVALID_ON_RING(
        shmcoll_neighbour_allgatherv(comm, send, 1, receive, SHMCOLL_NO_COUNTS, SHMCOLL_NO_COUNTS, SHMCOLL_I32, blocking),
        "counts is null");
    EXPECT_INVALID_ON_RING(shmcoll_neighbour_alltoallw(comm, send, NULL, receive, NULL, SHMCOLL_I32, blocking),
                           "layouts is null");
    EXPECT_OK(shmcoll_close(ring));
}

void test_neighbours(void) {
    for (int axis = 0; axis < 2; axis++) test_grid(axis, false), test_grid(axis, true);
    test_asymmetric_graph();
    test_unequal_counts();
    test_invalid_arguments();
}
