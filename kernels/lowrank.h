/* Adapters. A row is first shrunk to its adapter's rank, and then expanded into the sums of each panel. */
#pragma once

#include <omp.h>
#include <stdlib.h>

#include "tiles.h"

/* One for each row of a task that has updates. */
typedef struct {
    const Update *update; /* or NULL */
    float *plain;         /* the row after the prologue, never rounded: [inputs, rounded up to whole groups] */
    float *shrunk;        /* [the update's strips * STRIP] */
} AdaptedRow;

INLINE int64_t plain_size(const LinearTask *task) { return count_of(task->inputs, GROUP) * GROUP; }

INLINE int64_t adapted_stride(const LinearTask *task, const Update *update) {
    return plain_size(task) + update->strips * STRIP;
}

/* One allocation holds the records and what they point to. The rows of an update lie together. */
static AdaptedRow *allocate_adapted_rows(const LinearTask *task) {
    const Update *end = task->updates + task->update_count;
    int64_t floats = 0;
    for (const Update *update = task->updates; update < end; update++)
        floats += (update->end_row - update->first_row) * adapted_stride(task, update);
    AdaptedRow *rows = malloc(task->rows * sizeof *rows + floats * sizeof(float));
    if (!rows) return NULL;
    memset(rows, 0, task->rows * sizeof *rows);
    float *next = (float *)(rows + task->rows);
    for (const Update *update = task->updates; update < end; update++) {
        for (int64_t row = update->first_row; row < update->end_row; row++) {
            rows[row] = (AdaptedRow){update, next, next + plain_size(task)};
            next += adapted_stride(task, update);
        }
    }
    return rows;
}

INLINE void shrink_rows(int rows, const LinearTask *task, const AdaptedRow *first, int64_t strip) {
    const int vectors = STRIP / LANES;
    const float *down = first->update->down + strip * task->inputs * STRIP;
    Tile sums;
    clear_tile(rows, vectors, sums);
    add_float32(rows, vectors, sums, first->plain, adapted_stride(task, first->update), down, STRIP, task->inputs);
    EACH(row, rows) EACH(vector, vectors) store(first[row].shrunk + strip * STRIP + vector * LANES, sums[row][vector]);
}

/* Every thread calls this. The pieces are dealt out in turn, across updates, as one update may have only one. */
static void shrink(const LinearTask *task, const AdaptedRow *adapted) {
    int thread = omp_get_thread_num(), threads = omp_get_num_threads(), turn = 0;
    for (const Update *update = task->updates; update < task->updates + task->update_count; update++) {
        for (int64_t row = update->first_row; row < update->end_row; row += FLOAT_TILE_ROWS) {
            for (int64_t strip = 0; strip < update->strips; strip++, turn = (turn + 1) % threads) {
                if (turn != thread) continue;
#define SHRINK(rows) shrink_rows(rows, task, adapted + row, strip)
                WITH_CONSTANT_ROWS(smaller(FLOAT_TILE_ROWS, update->end_row - row), FLOAT_TILE_ROWS, SHRINK)
            }
        }
    }
}

/* up: [rank][PANEL]; result: [rows][PANEL] */
INLINE void expand_rows(int rows, const float *shrunk, int64_t stride, const float *up, int64_t rank, float *result) {
    const int vectors = VECTORS_FOR(rows);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Tile sums;
        EACH(row, rows) EACH(vector, vectors) sums[row][vector] = load(result + row * PANEL + column + vector * LANES);
        add_float32(rows, vectors, sums, shrunk, stride, up + column, PANEL, rank);
        EACH(row, rows) EACH(vector, vectors) store(result + row * PANEL + column + vector * LANES, sums[row][vector]);
    }
}

/* Adds to sums [count][PANEL] what the updates of these rows give for one panel. */
static void expand(const LinearTask *task, const AdaptedRow *adapted, int64_t count, int64_t panel, float *sums) {
    for (int64_t row = 0, run; row < count; row += run) {
        const Update *update = adapted[row].update;
        for (run = 1; row + run < count && adapted[row + run].update == update;) run++;
        for (int64_t index = 0; update && index < update->part_count; index++) {
            const UpdatePart *part = update->parts + index;
            if (panel < part->first_panel || panel >= part->end_panel) continue;
            const float *up = update->up + (part->first_line + (panel - part->first_panel) * part->rank) * PANEL;
            const float *shrunk = adapted[row].shrunk + part->first_rank;
#define EXPAND(rows) expand_rows(rows, shrunk, adapted_stride(task, update), up, part->rank, sums + row * PANEL)
            WITH_CONSTANT_ROWS(run, FLOAT_TILE_ROWS, EXPAND)
        }
    }
}
