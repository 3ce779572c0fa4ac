/* result = prologue(source) x (weights + an adapter's update) + bias + residual */

#include "fourbit.h"
#include "lowrank.h"
#include "prologue.h"

/* The prepared rows that meet one panel after another should stay in the second-level cache. */
enum { ROW_BLOCK_BYTES = 128 * 1024, MIN_ROW_BLOCK_TILES = 4 };

/* Up to so many rows look FLOAT_CODED weights up as they go; more share a restored panel. */
enum { CODED_ROWS = 2 };

/* The rows after the prologue: [tiles][groups][tile_rows] of Int8Inputs or float[GROUP]. */
typedef struct {
    char *bytes;
    int64_t tiles, groups, tile_rows, group_bytes;
    AdaptedRows adapted;
    Levels levels;
    Float32Weights *restored; /* this thread's panel, or NULL */
} Prepared;

/* The packs of one panel. */
typedef struct {
    const char *streams[STREAMS]; /* where the first groups are; each later group follows the one STREAMS before */
} Panel;

/* What a tile prefetches. A round is one pack from each stream, for the columns that are in registers. */
typedef struct {
    Upcoming weights[STREAMS], updates;
} Errands;

INLINE const void *pack_of(const Panel *panel, Format format, uint64_t group) {
    return panel->streams[group % STREAMS] + group / STREAMS * packed_bytes(format);
}

INLINE int64_t stream_packs(const Prepared *prepared) { return count_of(prepared->groups, STREAMS); }

INLINE int64_t tile_bytes(const Prepared *prepared) {
    return prepared->groups * prepared->tile_rows * prepared->group_bytes;
}

/* Each kind of work has a short loop of its own over a run of groups, as the CPU can then overlap several. */
static void prepare_row(const LinearTask *task, const Prepared *prepared, int64_t row) {
    enum { RUN = 16 };
    const float *source = task->source + row * task->inputs * (task->prologue == SILU_GATE ? 2 : 1);
    Moments moments = measure(task, source);
    int64_t stride = prepared->tile_rows * prepared->group_bytes;
    char *to = prepared->bytes + row / prepared->tile_rows * tile_bytes(prepared) +
               row % prepared->tile_rows * prepared->group_bytes;
    for (int64_t first = 0; first < prepared->groups; first += RUN, to += RUN * stride) {
        int64_t count = smaller(RUN, prepared->groups - first);
        Floats values[RUN][GROUP_VECTORS];
        float scales[RUN];
        transform(task, source, moments, first * GROUP, count, (Floats *)values);
        if (task->update_count)
            memcpy(prepared->adapted.floats + row * prepared->adapted.stride + first * GROUP, values,
                   count * sizeof *values);
        if (is_four_bit(task->format))
            for (int64_t at = 0; at < count; at++) put_evens_first(values[at]);
        if (takes_int8_rows(task->format)) {
            for (int64_t at = 0; at < count; at++) scales[at] = choose_scale(values[at]);
            for (int64_t at = 0; at < count; at++)
                quantise(values[at], scales[at], task->format, (Int8Inputs *)(to + at * stride));
        } else {
            for (int64_t at = 0; at < count; at++) memcpy(to + at * stride, values[at], sizeof *values);
        }
    }
}

/* sums: [rows][PANEL] */
static void store_panel(const LinearTask *task, const float *sums, int64_t first_row, int64_t rows, int64_t panel) {
    EACH(vector, PANEL_VECTORS) {
        int64_t column = panel * PANEL + vector * LANES, left = task->outputs - column;
        Floats bias = task->bias ? load_first(task->bias + column, left) : splat(0);
        for (int64_t row = 0; row < rows; row++) {
            int64_t at = (first_row + row) * task->outputs + column;
            Floats value = load(sums + row * PANEL + vector * LANES) + bias;
            if (task->residual) value += load_first(task->residual + at, left);
            store_first(task->result + at, value, left);
        }
    }
}

INLINE void multiply_rows(Format format, int rows, const void *inputs, const Panel *panel, const Prepared *prepared,
                          Errands *errands, float *result) {
    const uint64_t groups = prepared->groups;
    const int vectors = VECTORS_FOR(rows);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Tile sums;
        clear_tile(rows, vectors, sums);
        for (uint64_t group = 0; group < groups; group++) {
            if (errands && group % STREAMS == 0) {
                EACH(stream, STREAMS) prefetch_step(errands->weights + stream);
                prefetch_step(&errands->updates);
            }
            const Int8Inputs *bytes = (const Int8Inputs *)inputs + group * INT8_TILE_ROWS;
            const float *floats = (const float *)inputs + group * FLOAT_TILE_ROWS * GROUP;
            const void *weights = pack_of(panel, format, group);
            if (format == INT8)
                add_int8(rows, vectors, sums, bytes, weights, column);
            else if (format == INT4 || format == BYTE_CODED)
                add_int4(format, rows, vectors, sums, bytes, weights, &prepared->levels, column);
            else if (format == FLOAT_CODED)
                add_coded(rows, vectors, sums, floats, weights, &prepared->levels, column);
            else if (format == BFLOAT16)
                add_bfloat16(rows, vectors, sums, floats, weights, column);
            else
                add_float32(rows, vectors, sums, floats, GROUP, (const float *)weights + column, PANEL, GROUP);
        }
        EACH(row, rows) EACH(vector, vectors) store(result + row * PANEL + column + vector * LANES, sums[row][vector]);
    }
}

typedef void TileProduct(int64_t rows, const void *inputs, const Panel *panel, const Prepared *prepared,
                         Errands *errands, float *sums);

/* A function for each format: in one, the compiler would share out registers between all their loops. */
#define MULTIPLY(rows) multiply_rows(format, rows, inputs, panel, prepared, errands, sums)
#define TILE_PRODUCT(name, own_format, most_rows) \
    static void name(int64_t rows, const void *inputs, const Panel *panel, const Prepared *prepared, \
                     Errands *errands, float *sums) { \
        const Format format = own_format; \
        WITH_CONSTANT_ROWS(rows, most_rows, MULTIPLY) \
    }

TILE_PRODUCT(by_float32, FLOAT32, FLOAT_TILE_ROWS)
TILE_PRODUCT(by_bfloat16, BFLOAT16, FLOAT_TILE_ROWS)
TILE_PRODUCT(by_int8, INT8, INT8_TILE_ROWS)
TILE_PRODUCT(by_int4, INT4, INT8_TILE_ROWS)
TILE_PRODUCT(by_byte_coded, BYTE_CODED, INT8_TILE_ROWS)
TILE_PRODUCT(by_float_coded, FLOAT_CODED, CODED_ROWS)

static TileProduct *const products[FORMAT_COUNT] = {
    [FLOAT32] = by_float32, [BFLOAT16] = by_bfloat16,     [INT8] = by_int8,
    [INT4] = by_int4,       [BYTE_CODED] = by_byte_coded, [FLOAT_CODED] = by_float_coded,
};

static Panel find_panel(const LinearTask *task, int64_t first_pack) {
    int64_t stream = stream_bytes(task->format, task->inputs, task->outputs), size = packed_bytes(task->format);
    Panel panel;
    EACH(group, STREAMS) {
        uint64_t pack = first_pack + group;
        panel.streams[group] = (const char *)task->weights + pack % STREAMS * stream + pack / STREAMS * size;
    }
    return panel;
}

static Panel restore_panel(const Panel *coded, const Prepared *prepared) {
    Panel panel;
    EACH(stream, STREAMS) panel.streams[stream] = (char *)(prepared->restored + stream * stream_packs(prepared));
    for (int64_t group = 0; group < prepared->groups; group++)
        restore_coded(pack_of(coded, FLOAT_CODED, group), &prepared->levels, (void *)pack_of(&panel, FLOAT32, group));
    return panel;
}

/* A lone tile keeps memory busy by itself. Of several, each prefetches its part of what comes next. */
static void multiply_panel(const LinearTask *task, const Prepared *prepared, int64_t first_tile, int64_t end_tile,
                           int64_t index) {
    Panel packed = find_panel(task, index * prepared->groups);
    TileProduct *product = prepared->restored ? by_float32 : products[task->format];
    Panel panel = prepared->restored ? restore_panel(&packed, prepared) : packed;
    int64_t rounds = stream_packs(prepared) * (PANEL_VECTORS / VECTORS_FOR(prepared->tile_rows));
    int64_t tiles = end_tile - first_tile, span = stream_packs(prepared) * packed_bytes(task->format);
    int64_t parts = count_of(task->outputs, PANEL) * prepared->tiles;
    Errands errands = {0};
    EACH(at, STREAMS) errands.weights[at] = (Upcoming){packed.streams[at] + span, count_of(span, tiles * rounds)};
    for (int64_t tile = first_tile; tile < end_tile; tile++) {
        int64_t first_row = tile * prepared->tile_rows, rows = smaller(prepared->tile_rows, task->rows - first_row);
        if (task->update_count) errands.updates = part_of_updates(task, index * prepared->tiles + tile, parts, rounds);
        _Alignas(CACHE_LINE) float sums[FLOAT_TILE_ROWS * PANEL];
        const char *inputs = prepared->bytes + tile * tile_bytes(prepared);
        product(rows, inputs, &panel, prepared, tiles > 1 ? &errands : NULL, sums);
        store_panel(task, sums, first_row, rows, index);
    }
}

/* Returns the bytes of scratch that it takes. With no worker, it only counts them. */
static int64_t lay_out(const LinearTask *task, int threads, const Worker *worker, Prepared *prepared) {
    *prepared = (Prepared){
        .groups = count_of(task->inputs, GROUP),
        .tile_rows = takes_int8_rows(task->format) ? INT8_TILE_ROWS : FLOAT_TILE_ROWS,
        .group_bytes = takes_int8_rows(task->format) ? sizeof(Int8Inputs) : sizeof(float[GROUP]),
        .adapted = lay_out_adapted_rows(task),
    };
    prepared->tiles = count_of(task->rows, prepared->tile_rows);
    bool restores = task->format == FLOAT_CODED && task->rows > CODED_ROWS;
    int64_t own_packs = STREAMS * stream_packs(prepared);
    int64_t restored_bytes = restores ? threads * own_packs * sizeof(Float32Weights) : 0;
    int64_t adapted_bytes = task->rows * prepared->adapted.stride * sizeof(float);
    if (worker) {
        if (restores) prepared->restored = (Float32Weights *)worker->scratch + worker->index * own_packs;
        prepared->adapted.floats = (float *)(worker->scratch + restored_bytes);
        prepared->bytes = worker->scratch + restored_bytes + adapted_bytes;
    }
    return restored_bytes + adapted_bytes + count_of(prepared->tiles * tile_bytes(prepared), CACHE_LINE) * CACHE_LINE;
}

int64_t KERNEL(scratch_bytes)(const LinearTask *task, int threads) {
    return lay_out(task, threads, NULL, &(Prepared){0});
}

void KERNEL(linear)(const LinearTask *task, Worker *worker) {
    if (task->rows == 0) return;
    Prepared prepared;
    lay_out(task, worker->count, worker, &prepared);
    if (has_levels(task->format)) tabulate(task->levels, &prepared.levels);
    int64_t blocks = count_of(prepared.tiles, greater(ROW_BLOCK_BYTES / tile_bytes(&prepared), MIN_ROW_BLOCK_TILES));
    int64_t panels = count_of(task->outputs, PANEL);
    SHARE_OUT(tile, prepared.tiles, worker) {
        int64_t end_row = smaller((tile + 1) * prepared.tile_rows, task->rows);
        for (int64_t row = tile * prepared.tile_rows; row < end_row; row++) prepare_row(task, &prepared, row);
    }
    SHARE_OUT(item, blocks * panels, worker) {
        int64_t block = item / panels, tiles = prepared.tiles;
        multiply_panel(task, &prepared, block * tiles / blocks, (block + 1) * tiles / blocks, item % panels);
    }
    if (task->update_count) add_updates(task, &prepared.adapted, worker);
}
