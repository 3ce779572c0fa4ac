/* result = prologue(source) x (weights + an adapter's update) + bias + residual */

#include <stdlib.h>

#include "lowrank.h"
#include "prologue.h"

/* The prepared rows that meet one panel after another should stay in the second-level cache. */
enum { ROW_BLOCK_BYTES = 256 * 1024, MIN_ROW_BLOCK_TILES = 4 };

/* The rows after the prologue: [tiles][groups][tile_rows] of Int8Inputs or float[GROUP]. */
typedef struct {
    char *bytes;
    int64_t tiles, groups, tile_rows, group_bytes;
    AdaptedRow *adapted; /* [rows], or NULL if the task has no updates */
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
        if (task->format == INT8)
            quantise(values, (Int8Inputs *)to);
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

INLINE void multiply_rows(Format format, int rows, const void *inputs, const void *panel, int64_t groups,
                          float *result) {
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
            else if (format == BFLOAT16)
                add_bfloat16(rows, vectors, sums, floats, weights, column);
            else
                add_float32(rows, vectors, sums, floats, GROUP, (const float *)weights + column, PANEL, GROUP);
        }
        EACH(row, rows) EACH(vector, vectors) store(result + row * PANEL + column + vector * LANES, sums[row][vector]);
    }
}

static void multiply_tile(const LinearTask *task, const Prepared *prepared, int64_t tile, int64_t panel) {
    int64_t first_row = tile * prepared->tile_rows, rows = smaller(prepared->tile_rows, task->rows - first_row);
    const void *inputs = prepared->bytes + tile * tile_bytes(prepared);
    const void *weights = (const char *)task->weights + panel * prepared->groups * packed_bytes(task->format);
    _Alignas(64) float sums[FLOAT_TILE_ROWS * PANEL];
#define BY_INT8(rows) multiply_rows(INT8, rows, inputs, weights, prepared->groups, sums)
#define BY_BFLOAT16(rows) multiply_rows(BFLOAT16, rows, inputs, weights, prepared->groups, sums)
#define BY_FLOAT32(rows) multiply_rows(FLOAT32, rows, inputs, weights, prepared->groups, sums)
    if (task->format == INT8) {
        WITH_CONSTANT_ROWS(rows, INT8_TILE_ROWS, BY_INT8)
    } else if (task->format == BFLOAT16) {
        WITH_CONSTANT_ROWS(rows, FLOAT_TILE_ROWS, BY_BFLOAT16)
    } else {
        WITH_CONSTANT_ROWS(rows, FLOAT_TILE_ROWS, BY_FLOAT32)
    }
    if (prepared->adapted) expand(task, prepared->adapted + first_row, rows, panel, sums);
    store_panel(task, sums, first_row, rows, panel);
}

bool KERNEL(linear)(const LinearTask *task, int threads) {
    Prepared prepared = {
        .groups = count_of(task->inputs, GROUP),
        .tile_rows = task->format == INT8 ? INT8_TILE_ROWS : FLOAT_TILE_ROWS,
        .group_bytes = task->format == INT8 ? sizeof(Int8Inputs) : sizeof(float[GROUP]),
    };
    prepared.tiles = count_of(task->rows, prepared.tile_rows);
    prepared.bytes = malloc(prepared.tiles * tile_bytes(&prepared));
    if (!prepared.bytes) return false;
    if (task->update_count && !(prepared.adapted = allocate_adapted_rows(task))) {
        free(prepared.bytes);
        return false;
    }
    int64_t block_tiles = ROW_BLOCK_BYTES / tile_bytes(&prepared);
    if (block_tiles < MIN_ROW_BLOCK_TILES) block_tiles = MIN_ROW_BLOCK_TILES;
    int64_t blocks = count_of(prepared.tiles, block_tiles), panels = count_of(task->outputs, PANEL);

#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (int64_t row = 0; row < task->rows; row++) prepare_row(task, &prepared, row);
        if (prepared.adapted) {
            shrink(task, prepared.adapted);
#pragma omp barrier
        }
#pragma omp for schedule(guided) nowait
        for (int64_t item = 0; item < blocks * panels; item++) {
            int64_t first = item / panels * block_tiles, end = smaller(first + block_tiles, prepared.tiles);
            for (int64_t tile = first; tile < end; tile++) multiply_tile(task, &prepared, tile, item % panels);
        }
    }
    free(prepared.adapted);
    free(prepared.bytes);
    return true;
}
