/* Turns a chunk's scores into weights, for a running softmax.
 *
 * A weight is relative to the peak of its own chunk, and the chunk's sums then join the running ones. If the cache is
 * rounded, a score includes the log of its value's scale. So the largest weight is known beforehand, and weights are
 * rounded as they are made. */
#pragma once

#include <float.h>

#include "queries.h"

INLINE const float *value_logs(const AttentionTask *task, const Chunk *chunk, int64_t at) {
    return chunk->keys[at / PANEL] + (key_lines(task) - 1) * PANEL + at % PANEL;
}

OUT_OF_LINE void cap_scores(const AttentionTask *task, int rows, const Chunk *chunk, Meeting *meeting, int64_t end) {
    float cap = task->soft_cap * LOG2_E;
    for (int64_t at = meeting->first; at < end; at += LANES) {
        Floats value_log = is_rounded(task) ? load(value_logs(task, chunk, at)) : splat(0);
        for (int row = 0; row < rows; row++) {
            Floats share = hyperbolic_tangent((load(meeting->scores[row] + at) - value_log) * (1 / cap));
            store(meeting->scores[row] + at, multiply_add(splat(cap), share, value_log));
        }
    }
}

/* A distance beyond the table's is like its last. */
OUT_OF_LINE void bias_scores(const AttentionTask *task, const QueryTile *tile, const Chunk *chunk, Meeting *meeting,
                             int64_t end) {
    for (int row = 0; row < tile->rows; row++) {
        const float *bias = task->distance_bias + tile->head[row] * task->bias_width;
        int64_t origin = task->bias_width / 2 + chunk->first_key - tile->position[row];
        for (int64_t at = meeting->first; at < end; at += LANES) {
            Floats own = load(bias + smaller(greater(origin + at, 0), task->bias_width - LANES));
            store(meeting->scores[row] + at, multiply_add(own, splat(LOG2_E), load(meeting->scores[row] + at)));
        }
    }
}

/* Hides the keys that a row does not see. */
INLINE void mask_row(const QueryTile *tile, int row, const Chunk *chunk, Meeting *meeting, int64_t end) {
    float *scores = meeting->scores[row];
    int64_t too_old = smaller(tile->first_key[row] - chunk->first_key, end);
    int64_t too_new = greater(tile->end_key[row] - chunk->first_key, meeting->first);
    for (int64_t at = meeting->first; at < too_old; at += LANES)
        store(scores + at, choose(lane_numbers() < (int32_t)(too_old - at), splat(-INFINITY), load(scores + at)));
    for (int64_t at = too_new / LANES * LANES; at < end; at += LANES)
        store(scores + at, keep_first(load(scores + at), too_new - at, -INFINITY));
}

/* Turns scores into weights. Each kind of work has a loop of its own, as the CPU can then overlap several rows.
 * `first` and `end` are constants for a whole chunk, so that its loops unroll. */
INLINE void soften_rows(int packing, QueryTile *tile, const Chunk *chunk, Meeting *meeting, int64_t first,
                        int64_t end) {
    const int64_t rows = tile->rows;
    float peaks[ROW_LANES];
    Floats highest[TILE_ROWS], totals[TILE_ROWS];
    EACH(row, TILE_ROWS) {
        const float *scores = meeting->scores[row];
        highest[row] = splat(-FLT_MAX); /* finite, as a chunk may hold no key that the query sees */
        for (int64_t at = first; row < rows && at < end; at += 2 * LANES)
            highest[row] = maximum(highest[row], maximum(load(scores + at), load(scores + at + LANES)));
    }
    fold_rows(LARGEST_LANE, highest, peaks);
    for (int row = 0; row < rows; row++) {
        Floats peak = splat(peaks[row]), total = {0};
        float *scores = meeting->scores[row];
        _Pragma("GCC unroll 4") for (int64_t at = first; at < end; at += 2 * LANES) {
            Floats weights[2];
            EACH(half, 2) {
                weights[half] = power_of_two(load(scores + at + half * LANES) - peak, packing > 1);
                total = packing > 1 ? multiply_add(weights[half], load(chunk->unscale + at + half * LANES), total)
                                    : total + weights[half];
            }
            store_packed(packing, scores + at / packing, weights[0], weights[1], weight_peak(packing));
        }
        totals[row] = total;
    }
    for (int row = 0; row < rows; row += LANES) {
        Floats before = load(tile->peak + row), own = load(peaks + row), peak = maximum(before, own);
        store(tile->peak + row, peak);
        store(meeting->fade + row, power_of_two(before - peak, false));
        store(meeting->gain + row, power_of_two(own - peak, false));
    }
    if (HAS_SPARE_ADDERS && packing == 2 && is_bulk(tile, chunk))
        sum_row_surplus(meeting->surplus, meeting->scores[0], CHUNK, first / 2, end / 2);
    for (int row = 0; row < rows; row++) {
        Floats faded = tile->totals[row] * meeting->fade[row];
        tile->totals[row] = multiply_add(totals[row], splat(meeting->gain[row]), faded);
    }
}

OUT_OF_LINE void soften(const AttentionTask *task, QueryTile *tile, const Chunk *chunk, Meeting *meeting) {
    int64_t end = count_of(meeting->end, PANEL) * PANEL;
    bool sees_all = tile->first_key[tile->rows - 1] <= chunk->first_key && tile->end_key[0] >= chunk->first_key + CHUNK;
    if (task->soft_cap) cap_scores(task, tile->rows, chunk, meeting, end);
    if (task->distance_bias) bias_scores(task, tile, chunk, meeting, end);
    for (int row = 0; !sees_all && row < tile->rows; row++) mask_row(tile, row, chunk, meeting, end);
#define SOFTEN(packing) \
    if (end - meeting->first == CHUNK) \
        soften_rows(packing, tile, chunk, meeting, 0, CHUNK); \
    else \
        soften_rows(packing, tile, chunk, meeting, meeting->first, end)
    WITH_CONSTANT_PACKING(task->value_packing, SOFTEN)
}
