/* The formats whose scales cover a whole segment: INT16, SHIFTED and ROTATED_INT8. A segment's products are summed
 * as integers, so the multipliers spend hardly any of their time on scales, and every register holds a sum.
 *
 * Eight bits would be too coarse for a segment that has an outlier. So each group of a row is first multiplied by
 * a Hadamard matrix, which spreads the outlier over the group; the weights were multiplied by its inverse.
 * Sylvester's matrix would gather a group's mean, as after a GELU, into one outlier. So some inputs first change
 * their signs, in a pattern that spreads the mean too. `hadamard` in quantise.py is the same matrix.
 *
 * A text's first token has a few activations thousands of times the rest, and no spreading would save the rest
 * from rounding to zero. Such a group leaves its segment, and is multiplied in floats. */
#pragma once

#include "prologue.h"
#include "rounding.h"

/* What a row has for each segment, beside its integers. */
typedef struct {
    float scale;
    int32_t opening;
} SegmentInputs;

/* A group is outlying if its peak is so many times another's, which would be left with two levels. */
enum { OUTLIER_RATIO = 64, OUTLIERS_IN_ROW = 8 };

typedef struct {
    float values[GROUP]; /* rotated */
    int32_t row, group;
} OutlyingGroup;

/* Of one tile, row after row. Most tiles have none. */
typedef struct {
    _Alignas(CACHE_LINE) int32_t count;
    OutlyingGroup groups[FLOAT_TILE_ROWS * OUTLIERS_IN_ROW];
} Outliers;

/* Where one row's go. Each row has the same room, so that its result does not depend on the others. */
typedef struct {
    Outliers *tile;
    int32_t row, first_group, room;
} OutlierPlace;

INLINE void rotate_group(Floats values[GROUP_VECTORS]) {
    EACH(vector, GROUP_VECTORS) {
        Ints index = lane_numbers() + vector * LANES, pairs = index & index >> 1;
        values[vector] *= choose(((pairs ^ pairs >> 2) & 1) != 0, splat(-1), splat(1));
    }
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2) {
        Floats signs = choose((lane_numbers() & distance) != 0, splat(-1), splat(1));
        EACH(vector, GROUP_VECTORS)
            values[vector] = multiply_add(values[vector], signs, swap_lanes(values[vector], distance));
    }
    UNROLLED for (int distance = 1; distance < GROUP_VECTORS; distance *= 2) EACH(vector, GROUP_VECTORS) {
        if (vector & distance) continue;
        Floats first = values[vector], second = values[vector + distance];
        values[vector] = first + second, values[vector + distance] = first - second;
    }
}

INLINE Floats peaks_of(const Floats values[GROUP_VECTORS]) {
    Floats peaks = magnitude(values[0]);
    EACH(vector, GROUP_VECTORS - 1) peaks = maximum(peaks, magnitude(values[vector + 1]));
    return peaks;
}

/* Zeros take their place. Returns the peak of what is left. */
OUT_OF_LINE float take_outliers(Floats (*values)[GROUP_VECTORS], int64_t groups, OutlierPlace *place) {
    float peaks[SEGMENT], least = INFINITY, rest = 0;
    int64_t outlying = 0;
    for (int64_t group = 0; group < groups; group++) {
        peaks[group] = largest_lane(peaks_of(values[group]));
        least = peaks[group] < least ? peaks[group] : least;
    }
    for (int64_t group = 0; group < groups; group++) outlying += peaks[group] > OUTLIER_RATIO * least;
    bool are_few = 2 * outlying <= groups; /* otherwise it is the small ones that stand out, as after a ReLU */
    for (int64_t group = 0; group < groups; group++) {
        if (are_few && place->room && peaks[group] > OUTLIER_RATIO * least) {
            OutlyingGroup *own = place->tile->groups + place->tile->count++;
            own->row = place->row, own->group = place->first_group + group, place->room--;
            memcpy(own->values, values[group], sizeof own->values);
            memset(values[group], 0, sizeof own->values);
        } else {
            rest = larger(rest, peaks[group]);
        }
    }
    return rest;
}

/* It overwrites the values. Each group's bytes go `stride` after the last one's. */
INLINE SegmentInputs round_to_rotated_int8(Floats (*values)[GROUP_VECTORS], int64_t groups, char *to, int64_t stride,
                                           OutlierPlace *place) {
    Floats peaks = splat(0), least = splat(INFINITY), sums = splat(0);
    _Pragma("GCC unroll 8") for (int64_t group = 0; group < groups; group++) {
        rotate_group(values[group]);
        Floats own = peaks_of(values[group]);
        peaks = maximum(peaks, own), least = minimum(least, own);
    }
    float peak = largest_lane(peaks);
    if (peak > OUTLIER_RATIO * largest_lane(least)) peak = take_outliers(values, groups, place);
    float scale = larger(1e-30f, peak * (1.f / 127));
    _Pragma("GCC unroll 8") for (int64_t group = 0; group < groups; group++)
        sums += round_to_bytes(values[group], scale, to + group * stride);
    float sum = sum_lanes(sums);
    /* The peak may have lost a NaN, but the sum has not. */
    return (SegmentInputs){scale + 0 * sum, -BYTE_OFFSET * to_int16(sum)};
}

/* The opening takes off the row's part of the surplus of `add_crossed_products`. */
INLINE SegmentInputs round_to_int16(Floats (*values)[GROUP_VECTORS], int64_t groups, char *to, int64_t stride) {
    Floats peaks = splat(0);
    for (int64_t group = 0; group < groups; group++) peaks = maximum(peaks, peaks_of(values[group]));
    float scale = larger(largest_lane(peaks) * (1.f / MAX_INT16),
                         scale_to_length((const float *)values, groups * GROUP, FULL_LENGTH));
    Ints surplus = splat_int(0);
    for (int64_t group = 0; group < groups; group++, to += stride) {
        round_to_halves(to, (const float *)values[group], GROUP, scale);
        for (int at = 0; HAS_SPARE_ADDERS && at < GROUP / 2; at += LANES) {
            Ints words = (Ints)load((const int32_t *)to + at);
            surplus = add_pair_products(surplus, words, (Ints)((WordPairs)words >> 32));
        }
    }
    uint32_t opening = 0;
    EACH(lane, LANES) opening -= surplus[lane];
    return (SegmentInputs){scale, opening};
}

/* One of the four lines that three of ShiftedWeights hold. A number's code is its top 9 bits and, in the lowest 3,
 * how far they are shifted to the right. The 4 bits between hold a third of the fourth line's code. */
INLINE Ints unpack_line(const int16_t (*lines)[PANEL][2], int line, int column) {
    typedef uint16_t Bits __attribute__((vector_size(sizeof(Shorts))));
    Bits top, shift;
    if (line < 3) {
        top = shift = (Bits)load(lines[line][column]);
    } else {
        Bits first = (Bits)load(lines[0][column]), second = (Bits)load(lines[1][column]);
        Bits third = (Bits)load(lines[2][column]);
        top = (first << 9 & 0xf000) | (second << 5 & 0x0fff);
        top = (top & 0xff00) | ((third + third) & 0x00ff), shift = third >> 3;
    }
    return (Ints)((Shorts)(top & 0xff80) >> (Shorts)(shift & 7));
}

INLINE Ints int16_line(Format format, const void *pack, int step, int column) {
    return format == INT16 ? (Ints)load(((const Int16Weights *)pack)->values[step][column])
                           : unpack_line(((const ShiftedWeights *)pack)->values[step / 4], step % 4, column);
}

INLINE int steps_in_group(Format format) { return takes_int16_rows(format) ? GROUP / 2 : GROUP / 4; }

/* One step of a group: a word from each row's inputs, times a line of the pack. */
INLINE void add_segment_step(Format format, int rows, int vectors, IntTile dots, const int32_t *inputs, const void *pack,
                             int step, int column) {
    if (takes_int16_rows(format)) {
        Ints line[PANEL_VECTORS];
        EACH(vector, vectors) line[vector] = int16_line(format, pack, step, column + vector * LANES);
        add_pairs(rows, vectors, dots, inputs + step, GROUP / 2, line);
        return;
    }
    Words weights[PANEL_VECTORS];
    EACH(vector, vectors) weights[vector] = load_int8(((const RotatedWeights *)pack)->values[step][column + vector * LANES]);
    EACH(row, rows) EACH(vector, vectors)
        dots[row][vector] = dot_step(dots[row][vector], weights[vector], inputs + row * GROUP / 4, step);
}

/* scales: the panel's for the group's segment. result: the row's [PANEL]. */
static void add_outlier(const OutlyingGroup *own, const RotatedWeights *pack, const uint16_t *scales, float *result) {
    EACH(vector, PANEL_VECTORS) {
        Floats dot = splat(0);
        for (int step = 0; step < GROUP / 4; step++) {
            Ints words = (Ints)load(pack->values[step][vector * LANES]);
            EACH(byte, 4) {
                Floats weights = __builtin_convertvector((words >> 8 * byte & 255) - 128, Floats);
                dot = multiply_add(weights, splat(own->values[4 * step + byte]), dot);
            }
        }
        float *sum = result + vector * LANES;
        store(sum, multiply_add(dot, load_bfloat16(scales + vector * LANES), load(sum)));
    }
}

/* Scales a segment's integer sums, and adds them to result: [rows][PANEL]. */
INLINE void close_segment(int rows, int vectors, IntTile dots, const SegmentInputs *inputs, const uint16_t *scales,
                          bool is_first, float *result) {
    EACH(vector, vectors) {
        Floats scale = load_bfloat16(scales + vector * LANES);
        EACH(row, rows) {
            float *sum = result + row * PANEL + vector * LANES;
            Floats dot = __builtin_convertvector(dots[row][vector], Floats) * scale;
            store(sum, multiply_add(dot, splat(inputs[row].scale), is_first ? splat(0) : load(sum)));
        }
    }
}
