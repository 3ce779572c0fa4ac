/* The first stage of a product: its rows go through the prologue, and are rounded and laid out in tiles. */
#pragma once

#include "fourbit.h"
#include "lowrank.h"
#include "segments.h"

/* The rows after the prologue. A tile is [groups][tile_rows] of Int8Inputs or of GROUP numbers, and then, if the
 * format has segments, [segments][tile_rows] of SegmentInputs. */
typedef struct {
    char *bytes;
    int64_t tiles, groups, segments, tile_rows, group_bytes;
    int64_t filled_rows; /* of each tile but the last. Even tiles are quicker than full ones and a thin one. */
    int64_t first_panel, stream_bytes; /* of the weights; only an expert's begin after the first panel */
    Outliers *outliers;                /* for each tile, if the format is ROTATED_INT8 */
    AdaptedRows adapted;
    Levels levels;
} Prepared;

INLINE int64_t number_bytes(const Prepared *prepared) {
    return prepared->groups * prepared->tile_rows * prepared->group_bytes;
}

INLINE int64_t tile_bytes(const Prepared *prepared) {
    int64_t bytes = number_bytes(prepared) + prepared->segments * prepared->tile_rows * sizeof(SegmentInputs);
    return count_of(bytes, CACHE_LINE) * CACHE_LINE;
}

/* Where a row stands in the result. */
INLINE int64_t place_of(const LinearTask *task, int64_t row) {
    return task->routing.order ? task->routing.order[row] : row;
}

/* Each kind of work has a short loop of its own over a segment, as the CPU can then overlap several groups. */
OUT_OF_LINE void prepare_row(const LinearTask *task, const Prepared *prepared, int64_t row) {
    int64_t source_row = task->routing.order ? place_of(task, row) / task->routing.repeats : row;
    int64_t width = task->inputs * (is_gated(task->prologue) ? 2 : 1);
    const float *source = task->source + source_row * width;
    const float *next_end = source + (row + 1 < task->rows ? 2 : 1) * width; /* the next row is prefetched */
    Moments moments = measure(task, source);
    int64_t stride = prepared->tile_rows * prepared->group_bytes, place = row % prepared->filled_rows;
    char *tile = prepared->bytes + row / prepared->filled_rows * tile_bytes(prepared);
    Outliers *outliers = prepared->outliers ? prepared->outliers + row / prepared->filled_rows : NULL;
    OutlierPlace outlying = {.tile = outliers, .row = place, .room = OUTLIERS_IN_ROW};
    for (int64_t first = 0; first < prepared->groups; first += SEGMENT) {
        int64_t count = smaller(SEGMENT, prepared->groups - first);
        char *to = tile + first * stride + place * prepared->group_bytes;
        Floats values[SEGMENT][GROUP_VECTORS];
        for (const float *half = source + width; half < next_end; half += task->inputs)
            for (int64_t at = first * GROUP; at < (first + count) * GROUP; at += CACHE_LINE / sizeof(float))
                __builtin_prefetch(half + at);
        transform(task, source, moments, first * GROUP, count, (Floats *)values);
        if (task->update_count)
            memcpy(prepared->adapted.floats + row * prepared->adapted.stride + first * GROUP, values,
                   count * sizeof *values);
        if (is_four_bit(task->format))
            for (int64_t at = 0; at < count; at++) put_evens_first(values[at]);
        if (has_segments(task->format)) {
            SegmentInputs *segments = (SegmentInputs *)(tile + number_bytes(prepared));
            outlying.first_group = first;
            segments[first / SEGMENT * prepared->tile_rows + place] =
                takes_int16_rows(task->format) ? round_to_int16(values, count, to, stride)
                                               : round_to_rotated_int8(values, count, to, stride, &outlying);
        } else if (takes_int8_rows(task->format)) {
            float scales[SEGMENT];
            for (int64_t at = 0; at < count; at++) scales[at] = choose_scale(values[at]);
            for (int64_t at = 0; at < count; at++)
                quantise(values[at], scales[at], task->format, (Int8Inputs *)(to + at * stride));
        } else {
            for (int64_t at = 0; at < count; at++) memcpy(to + at * stride, values[at], sizeof *values);
        }
    }
}

/* `prepare_row` for an encoder's usual rows, whose segments are whole or half. With their size a constant, a segment
 * stays in the registers. */
INLINE bool has_even_rows(const LinearTask *task) {
    return LANES == 16 && task->format == ROTATED_INT8 && (task->prologue == AS_IS || task->prologue == GELU) &&
           task->inputs % (SEGMENT / 2 * GROUP) == 0 && !task->update_count && !task->routing.order;
}

INLINE SegmentInputs prepare_even_segment(int groups, bool activates, const float *from, const float *later, char *to,
                                          OutlierPlace *outlying) {
    Floats values[SEGMENT][GROUP_VECTORS];
    EACH(group, groups) EACH(vector, GROUP_VECTORS) {
        int at = group * GROUP + vector * LANES;
        __builtin_prefetch(later + at);
        values[group][vector] = activates ? rough_gelu(load(from + at)) : load(from + at);
    }
    return round_to_rotated_int8(values, groups, to, FLOAT_TILE_ROWS * GROUP, outlying);
}

OUT_OF_LINE void prepare_even_row(const LinearTask *task, const Prepared *prepared, int64_t tile, int64_t place) {
    const int64_t inputs = task->inputs;
    const bool activates = task->prologue == GELU;
    const float *from = task->source + (tile * prepared->filled_rows + place) * inputs;
    char *start = prepared->bytes + tile * tile_bytes(prepared), *to = start + place * GROUP;
    SegmentInputs *segment = (SegmentInputs *)(start + number_bytes(prepared)) + place;
    OutlierPlace outlying = {.tile = prepared->outliers + tile, .row = place, .room = OUTLIERS_IN_ROW};
    for (int64_t at = 0; at < inputs; at += SEGMENT * GROUP, segment += FLOAT_TILE_ROWS, outlying.first_group += SEGMENT) {
#define PREPARE(groups) \
    prepare_even_segment(groups, activates, from + at, from + inputs + at, to + at * FLOAT_TILE_ROWS, &outlying)
        *segment = inputs - at < SEGMENT * GROUP ? PREPARE(SEGMENT / 2) : PREPARE(SEGMENT);
    }
}

static int64_t prepared_group_bytes(Format format) {
    if (has_segments(format)) return takes_int16_rows(format) ? sizeof(int16_t[GROUP]) : sizeof(int8_t[GROUP]);
    return takes_int8_rows(format) ? sizeof(Int8Inputs) : sizeof(float[GROUP]);
}

/* Returns the bytes of scratch that it takes. With no scratch, it only counts them. */
static int64_t lay_out(const LinearTask *task, char *scratch, Prepared *prepared) {
    *prepared = (Prepared){
        .groups = count_of(task->inputs, GROUP),
        .tile_rows = takes_int8_rows(task->format) ? INT8_TILE_ROWS : FLOAT_TILE_ROWS,
        .segments = has_segments(task->format) ? count_of(task->inputs, SEGMENT * GROUP) : 0,
        .group_bytes = prepared_group_bytes(task->format),
        .stream_bytes = stream_bytes(task->format, task->inputs, stacked_outputs(task->routing.experts, task->outputs)),
        .adapted = lay_out_adapted_rows(task),
    };
    prepared->tiles = count_of(task->rows, prepared->tile_rows);
    prepared->filled_rows = count_of(task->rows, greater(prepared->tiles, 1));
    int64_t adapted_bytes = task->rows * prepared->adapted.stride * sizeof(float);
    int64_t rows_bytes = adapted_bytes + prepared->tiles * tile_bytes(prepared);
    int64_t outlier_bytes = task->format == ROTATED_INT8 ? prepared->tiles * sizeof(Outliers) : 0;
    if (scratch) {
        prepared->adapted.floats = (float *)scratch;
        prepared->bytes = scratch + adapted_bytes;
        if (outlier_bytes) prepared->outliers = (Outliers *)(scratch + rows_bytes);
        if (has_levels(task->format)) tabulate(task->levels, &prepared->levels);
    }
    return rows_bytes + outlier_bytes;
}

static void prepare_tile(const LinearTask *task, const Prepared *prepared, int64_t tile) {
    int64_t end_row = smaller((tile + 1) * prepared->filled_rows, task->rows);
    LinearTask own;
    if (prepared->outliers) prepared->outliers[tile].count = 0;
    for (int64_t first = tile * prepared->filled_rows, row = first; row < end_row; row++) {
        if (has_even_rows(task))
            prepare_even_row(task, prepared, tile, row - first);
        else
            prepare_row(with_adapted_norm(task, row, &own), prepared, row);
    }
}
