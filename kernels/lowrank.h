/* Adapters. A row is first shrunk to its adapter's rank, and then expanded into the result.
 *
 * Both do little arithmetic for what they read. So they follow the main product, which prefetches for them. */
#pragma once

#include "team.h"
#include "tiles.h"

/* For a task that has updates. A row holds its inputs after the prologue, never rounded, and then its ranks. */
typedef struct {
    float *floats; /* [rows][stride] */
    int64_t first_rank, stride;
} AdaptedRows;

static AdaptedRows lay_out_adapted_rows(const LinearTask *task) {
    int64_t strips = 0, inputs = count_of(task->inputs, GROUP) * GROUP;
    for (const Update *update = task->updates; update < task->updates + task->update_count; update++)
        strips = greater(strips, update->strips);
    return (AdaptedRows){NULL, inputs, task->update_count ? inputs + strips * STRIP : 0};
}

/* The task as this row's prologue sees it. `own` holds the result if an adapter has its own norm. */
static const LinearTask *with_adapted_norm(const LinearTask *task, int64_t row, LinearTask *own) {
    for (const Update *update = task->updates; update < task->updates + task->update_count; update++) {
        if (!update->norm_weight || row < update->first_row || row >= update->end_row) continue;
        *own = *task;
        own->norm_weight = update->norm_weight, own->norm_bias = update->norm_bias;
        return own;
    }
    return task;
}

/* sums: [rows][PANEL] of the main product, before the bias and the residual. */
static void apply_affine(const LinearTask *task, float *sums, int64_t first_row, int64_t rows, int64_t panel) {
    for (const Update *update = task->updates; update < task->updates + task->update_count; update++) {
        if (!update->affine) continue;
        int64_t first = greater(update->first_row, first_row), end = smaller(update->end_row, first_row + rows);
        for (int64_t row = first; row < end; row++) EACH(vector, PANEL_VECTORS) {
            int64_t column = panel * PANEL + vector * LANES, left = task->outputs - column;
            float *sum = sums + (row - first_row) * PANEL + vector * LANES;
            store(sum, multiply_add(load(sum), load_first(update->affine + column, left),
                                    load_first(update->affine + task->outputs + column, left)));
        }
    }
}

/* One of so many parts of the updates' matrices, to be prefetched in so many rounds. */
static Upcoming part_of_updates(const LinearTask *task, int64_t part, int64_t parts, int64_t rounds) {
    int64_t matrices = 2 * task->update_count, slices = count_of(parts, matrices);
    const Update *update = task->updates + part % matrices / 2;
    int64_t weights = part % 2 ? update->lines * PANEL : update->strips * task->inputs * STRIP;
    int64_t bytes = weights * update_weight_bytes(update->is_bfloat16);
    return (Upcoming){(part % 2 ? update->up : update->down) + bytes * (part / matrices) / slices,
                      count_of(bytes, slices * rounds)};
}

/* `add_float32` over one of an update's matrices, from its weight number `first`. */
INLINE void add_update(int rows, int vectors, Tile sums, const float *inputs, int64_t input_stride,
                       const Update *update, const char *matrix, int64_t first, int64_t matrix_stride, int64_t depth) {
    if (!update->is_bfloat16) {
        add_float32(rows, vectors, sums, inputs, input_stride, (const float *)matrix + first, matrix_stride, depth);
        return;
    }
    const uint16_t *line = (const uint16_t *)matrix + first;
    _Pragma("GCC unroll 4") for (int64_t step = 0; step < depth; step++, line += matrix_stride) {
        Floats weights[PANEL_VECTORS];
        EACH(vector, vectors) weights[vector] = load_bfloat16(line + vector * LANES);
        add_outer_product(rows, vectors, sums, inputs + step, input_stride, weights);
    }
}

INLINE void shrink_rows(int rows, const AdaptedRows *adapted, float *first, const Update *update, int64_t inputs,
                        int64_t strip) {
    const int vectors = STRIP / LANES;
    float *ranks = first + adapted->first_rank + strip * STRIP;
    Tile sums;
    clear_tile(rows, vectors, sums);
    add_update(rows, vectors, sums, first, adapted->stride, update, update->down, strip * inputs * STRIP, STRIP, inputs);
    EACH(row, rows) EACH(vector, vectors) store(ranks + row * adapted->stride + vector * LANES, sums[row][vector]);
}

/* A piece is one strip for one tile of rows. */
INLINE int64_t piece_count(const Update *update) {
    return count_of(update->end_row - update->first_row, FLOAT_TILE_ROWS) * update->strips;
}

static void shrink(const LinearTask *task, const AdaptedRows *adapted, Worker *worker) {
    int64_t pieces = 0;
    for (int64_t index = 0; index < task->update_count; index++) pieces += piece_count(task->updates + index);
    SHARE_OUT(piece, pieces, worker) {
        const Update *update = task->updates;
        while (piece >= piece_count(update)) piece -= piece_count(update++);
        int64_t row = update->first_row + piece / update->strips * FLOAT_TILE_ROWS, strip = piece % update->strips;
#define SHRINK(rows) shrink_rows(rows, adapted, adapted->floats + row * adapted->stride, update, task->inputs, strip)
        WITH_CONSTANT_ROWS(smaller(FLOAT_TILE_ROWS, update->end_row - row), FLOAT_TILE_ROWS, SHRINK)
    }
}

/* It reads [rank][PANEL] of `up`, from this line. */
INLINE void expand_rows(int rows, const LinearTask *task, const float *ranks, int64_t stride, const Update *update,
                        int64_t line, int64_t rank, int64_t first_row, int64_t panel) {
    const int vectors = VECTORS_FOR(rows);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Tile sums;
        clear_tile(rows, vectors, sums);
        add_update(rows, vectors, sums, ranks, stride, update, update->up, line * PANEL + column, PANEL, rank);
        EACH(vector, vectors) {
            int64_t output = panel * PANEL + column + vector * LANES, left = task->outputs - output;
            EACH(row, rows) {
                float *result = task->result + (first_row + row) * task->outputs + output;
                store_first(result, load_first(result, left) + sums[row][vector], left);
            }
        }
    }
}

static void expand_panel(const LinearTask *task, const AdaptedRows *adapted, const Update *update, int64_t panel) {
    for (const UpdatePart *part = update->parts; part < update->parts + update->part_count; part++) {
        if (panel < part->first_panel || panel >= part->end_panel) continue;
        int64_t line = part->first_line + (panel - part->first_panel) * part->rank;
        for (int64_t row = update->first_row; row < update->end_row; row += FLOAT_TILE_ROWS) {
            const float *ranks = adapted->floats + row * adapted->stride + adapted->first_rank + part->first_rank;
#define EXPAND(rows) expand_rows(rows, task, ranks, adapted->stride, update, line, part->rank, row, panel)
            WITH_CONSTANT_ROWS(smaller(FLOAT_TILE_ROWS, update->end_row - row), FLOAT_TILE_ROWS, EXPAND)
        }
    }
}

static void add_updates(const LinearTask *task, const AdaptedRows *adapted, Worker *worker) {
    shrink(task, adapted, worker);
    SHARE_OUT(panel, count_of(task->outputs, PANEL), worker)
        for (int64_t index = 0; index < task->update_count; index++)
            expand_panel(task, adapted, task->updates + index, panel);
}
