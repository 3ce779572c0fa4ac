/* result = prologue(source) x (weights + an adapter's update) + bias + residual */

#include <stdlib.h>

#include "fourbit.h"
#include "lowrank.h"
#include "prologue.h"

/* The prepared rows that meet one panel after another should stay in the second-level cache. */
enum { ROW_BLOCK_BYTES = 256 * 1024, MIN_ROW_BLOCK_TILES = 4 };

/* Up to so many rows look FLOAT_CODED weights up as they go; more share a restored panel. */
enum { CODED_ROWS = 2 };

/* The rows after the prologue: [tiles][groups][tile_rows] of Int8Inputs or float[GROUP]. */
typedef struct {
    char *bytes;
    int64_t tiles, groups, tile_rows, group_bytes;
    AdaptedRow *adapted; /* [rows], or NULL if the task has no updates */
    Levels levels;
    Float32Weights *restored; /* [threads][groups], or NULL */
} Prepared;

INLINE int64_t tile_bytes(const Prepared *prepared) {
    return prepared->groups * prepared->tile_rows * prepared->group_bytes;
}

static void prepare_row(const LinearTask *task, const Prepared *prepared, int64_t row) {
    const float *source = task->source + row * task->inputs * (task->prologue == SILU_GATE ? 2 : 1);
    Moments moments = measure(task, source);
    float *plain = prepared->adapted ? prepared->adapted[row].plain : NULL;
    char *to = prepared->bytes + row / prepared->tile_rows * tile_bytes(prepared) +
               row % prepared->tile_rows * prepared->group_bytes;
    for (int64_t group = 0; group < prepared->groups; group++, to += prepared->tile_rows * prepared->group_bytes) {
        Floats values[GROUP_VECTORS];
        EACH(vector, GROUP_VECTORS) values[vector] = transform(task, source, moments, group * GROUP + vector * LANES);
        if (plain) EACH(vector, GROUP_VECTORS) store(plain + group * GROUP + vector * LANES, values[vector]);
        if (is_four_bit(task->format)) put_evens_first(values);
        if (takes_int8_rows(task->format))
            quantise(values, task->format, (Int8Inputs *)to);
        else
            EACH(vector, GROUP_VECTORS) store((float *)to + vector * LANES, values[vector]);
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

INLINE void multiply_rows(Format format, int rows, const void *inputs, const void *panel, const Prepared *prepared,
                          float *result) {
    const int64_t groups = prepared->groups;
    const int vectors = VECTORS_FOR(rows);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Tile sums;
        clear_tile(rows, vectors, sums);
        for (int64_t group = 0; group < groups; group++) {
            const Int8Inputs *bytes = (const Int8Inputs *)inputs + group * INT8_TILE_ROWS;
            const float *floats = (const float *)inputs + group * FLOAT_TILE_ROWS * GROUP;
            const void *weights = (const char *)panel + group * packed_bytes(format);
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

typedef void TileProduct(int64_t rows, const void *inputs, const void *panel, const Prepared *prepared, float *sums);

/* A function for each format: in one, the compiler would share out registers between all their loops. */
#define MULTIPLY(rows) multiply_rows(format, rows, inputs, panel, prepared, sums)
#define TILE_PRODUCT(name, own_format, most_rows) \
    static void name(int64_t rows, const void *inputs, const void *panel, const Prepared *prepared, float *sums) { \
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

static void multiply_panel(const LinearTask *task, const Prepared *prepared, int64_t first_tile, int64_t end_tile,
                           int64_t panel) {
    const void *weights = (const char *)task->weights + panel * prepared->groups * packed_bytes(task->format);
    TileProduct *product = products[task->format];
    if (prepared->restored) {
        Float32Weights *own = prepared->restored + omp_get_thread_num() * prepared->groups;
        restore_panel(weights, prepared->groups, &prepared->levels, own);
        weights = own;
        product = by_float32;
    }
    for (int64_t tile = first_tile; tile < end_tile; tile++) {
        int64_t first_row = tile * prepared->tile_rows, rows = smaller(prepared->tile_rows, task->rows - first_row);
        _Alignas(64) float sums[FLOAT_TILE_ROWS * PANEL];
        product(rows, prepared->bytes + tile * tile_bytes(prepared), weights, prepared, sums);
        if (prepared->adapted) expand(task, prepared->adapted + first_row, rows, panel, sums);
        store_panel(task, sums, first_row, rows, panel);
    }
}

static bool allocate(const LinearTask *task, int threads, Prepared *prepared) {
    if (task->update_count && !(prepared->adapted = allocate_adapted_rows(task))) return false;
    if (task->format == FLOAT_CODED && task->rows > CODED_ROWS &&
        !(prepared->restored = aligned_alloc(64, threads * prepared->groups * sizeof(Float32Weights))))
        return false;
    return (prepared->bytes = malloc(prepared->tiles * tile_bytes(prepared))) != NULL;
}

static void multiply(const LinearTask *task, int threads, const Prepared *prepared) {
    int64_t block_tiles = ROW_BLOCK_BYTES / tile_bytes(prepared);
    if (block_tiles < MIN_ROW_BLOCK_TILES) block_tiles = MIN_ROW_BLOCK_TILES;
    int64_t blocks = count_of(prepared->tiles, block_tiles), panels = count_of(task->outputs, PANEL);
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < task->rows; row++) prepare_row(task, prepared, row);
        if (prepared->adapted) {
            shrink(task, prepared->adapted);
#pragma omp barrier
        }
#pragma omp for schedule(guided) nowait
        for (int64_t item = 0; item < blocks * panels; item++) {
            int64_t first = item / panels * block_tiles;
            multiply_panel(task, prepared, first, smaller(first + block_tiles, prepared->tiles), item % panels);
        }
    }
}

bool KERNEL(linear)(const LinearTask *task, int threads) {
    Prepared prepared = {
        .groups = count_of(task->inputs, GROUP),
        .tile_rows = takes_int8_rows(task->format) ? INT8_TILE_ROWS : FLOAT_TILE_ROWS,
        .group_bytes = takes_int8_rows(task->format) ? sizeof(Int8Inputs) : sizeof(float[GROUP]),
    };
    prepared.tiles = count_of(task->rows, prepared.tile_rows);
    if (has_levels(task->format)) tabulate(task->levels, &prepared.levels);
    bool allocated = allocate(task, threads, &prepared);
    if (allocated) multiply(task, threads, &prepared);
    free(prepared.bytes);
    free(prepared.restored);
    free(prepared.adapted);
    return allocated;
}
