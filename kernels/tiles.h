/* The innermost loops: a few rows times a few vectors of columns, summed in registers.
 *
 * `rows` and `vectors` must be constants where these are called, so that the loops unroll. */
#pragma once

#include "simd.h"

enum { PANEL_VECTORS = PANEL / LANES };

typedef Floats Tile[FLOAT_TILE_ROWS][PANEL_VECTORS];
/* Not a Tile with casts, around which GCC moves the sums between registers and memory. */
typedef Ints IntTile[FLOAT_TILE_ROWS][PANEL_VECTORS];

/* A lone row has the registers to cross a whole panel, and needs to, to hide the additions' latency. */
#define VECTORS_FOR(rows) ((rows) * PANEL_VECTORS <= 8 ? PANEL_VECTORS : 2)

/* Runs `call(n)`, where n is `rows` as a constant. */
#define ROWS_CASE(n, most, call) \
    case n: \
        if (n <= most) call(n <= most ? n : 1); \
        break;
#define WITH_CONSTANT_ROWS(rows, most, call) \
    switch (rows) { \
        ROWS_CASE(1, most, call) ROWS_CASE(2, most, call) ROWS_CASE(3, most, call) \
        ROWS_CASE(4, most, call) ROWS_CASE(5, most, call) ROWS_CASE(6, most, call) \
        ROWS_CASE(7, most, call) ROWS_CASE(8, most, call) ROWS_CASE(9, most, call) \
        ROWS_CASE(10, most, call) ROWS_CASE(11, most, call) ROWS_CASE(12, most, call) \
    }

#define EACH(index, count) UNROLLED for (int index = 0; index < (count); index++)

typedef struct {
    int32_t values[GROUP / 4]; /* four int8 each */
    float scale;
    int32_t opening;
} Int8Inputs;

/* Memory for a loop to prefetch, `step` bytes in each round. The CPU's own prefetcher rests while data that is at
 * hand is used again, and a burst of prefetches would stall. */
typedef struct {
    const char *next;
    int64_t step;
} Upcoming;

INLINE void prefetch_step(Upcoming *upcoming) {
    for (int64_t at = 0; at < upcoming->step; at += CACHE_LINE) __builtin_prefetch(upcoming->next + at, 0, 2);
    upcoming->next += upcoming->step;
}

INLINE void clear_tile(int rows, int vectors, Tile sums) {
    EACH(row, rows) EACH(vector, vectors) sums[row][vector] = splat(0);
}

INLINE void add_outer_product(int rows, int vectors, Tile sums, const float *inputs, int64_t input_stride,
                              const Floats *weights) {
    EACH(row, rows) {
        Floats input = splat(inputs[row * input_stride]);
        EACH(vector, vectors) sums[row][vector] = multiply_add(input, weights[vector], sums[row][vector]);
    }
}

/* sums += inputs [rows][depth] times matrix [depth][vectors * LANES]; strides are those of the first axes. */
INLINE void add_float32(int rows, int vectors, Tile sums, const float *inputs, int64_t input_stride,
                        const float *matrix, int64_t matrix_stride, int64_t depth) {
    _Pragma("GCC unroll 4") for (int64_t step = 0; step < depth; step++) {
        Floats weights[PANEL_VECTORS];
        EACH(vector, vectors) weights[vector] = load(matrix + step * matrix_stride + vector * LANES);
        add_outer_product(rows, vectors, sums, inputs + step, input_stride, weights);
    }
}

/* One step of `add_float32` in which every word is a pair of 16-bit integers. */
INLINE void add_pairs(int rows, int vectors, IntTile sums, const void *inputs, int64_t input_stride, const void *line) {
    Ints weights[PANEL_VECTORS];
    EACH(vector, vectors) weights[vector] = (Ints)load((const int32_t *)line + vector * LANES);
    EACH(row, rows) {
        Ints input = splat_word((const int32_t *)inputs + row * input_stride);
        EACH(vector, vectors) sums[row][vector] = add_pair_products(sums[row][vector], weights[vector], input);
    }
}

/* Two of every three rows keep the adders and the multipliers equally busy. */
INLINE bool is_crossed(int row) { return HAS_SPARE_ADDERS && row % 3 != 2; }

/* Two steps of `add_pairs`, with lines of PANEL words. A crossed row gets the surplus of `add_crossed_products`. */
INLINE void add_two_pairs(int rows, int vectors, IntTile sums, const void *inputs, int64_t input_stride,
                          const void *lines) {
    Ints first[PANEL_VECTORS], second[PANEL_VECTORS];
    EACH(vector, vectors) {
        first[vector] = (Ints)load((const int32_t *)lines + vector * LANES);
        second[vector] = (Ints)load((const int32_t *)lines + PANEL + vector * LANES);
    }
    EACH(row, rows) {
        const int32_t *own = (const int32_t *)inputs + row * input_stride;
        Ints early = splat_word(own), late = splat_word(own + 1);
        EACH(vector, vectors) {
            Ints sum = sums[row][vector];
            if (is_crossed(row))
                sum = add_crossed_products(sum, early, late, first[vector], second[vector]);
            else
                sum = add_pair_products(add_pair_products(sum, first[vector], early), second[vector], late);
            sums[row][vector] = sum;
        }
    }
}

/* inputs: [rows][GROUP] */
INLINE void add_bfloat16(int rows, int vectors, Tile sums, const float *inputs, const Bfloat16Weights *group,
                         int column) {
    for (int pair = 0; pair < GROUP / 2; pair++) {
        EACH(half, 2) {
            Floats weights[PANEL_VECTORS];
            EACH(vector, vectors) {
                Words both = (Words)load(group->values[pair][column + vector * LANES]);
                weights[vector] = (Floats)(half == 0 ? both << 16 : both & 0xffff0000);
            }
            add_outer_product(rows, vectors, sums, inputs + 2 * pair + half, GROUP, weights);
        }
    }
}

/* `add_float32` sums over what this writes exactly as `add_bfloat16` does. */
INLINE void restore_bfloat16(const Bfloat16Weights *group, Float32Weights *to) {
    for (int pair = 0; pair < GROUP / 2; pair++) {
        EACH(vector, PANEL_VECTORS) {
            Words both = (Words)load(group->values[pair][vector * LANES]);
            store(to->values[2 * pair] + vector * LANES, (Floats)(both << 16));
            store(to->values[2 * pair + 1] + vector * LANES, (Floats)(both & 0xffff0000));
        }
    }
}

/* inputs: [rows] */
INLINE void add_int8(int rows, int vectors, Tile sums, const Int8Inputs *inputs, const Int8Weights *group,
                     int column) {
    Ints dots[INT8_TILE_ROWS][PANEL_VECTORS];
    EACH(row, rows) EACH(vector, vectors) dots[row][vector] = splat_int(inputs[row].opening);
    EACH(step, GROUP / 4) {
        Words weights[PANEL_VECTORS];
        EACH(vector, vectors) weights[vector] = load_int8(group->values[step][column + vector * LANES]);
        EACH(row, rows) EACH(vector, vectors)
            dots[row][vector] = dot_step(dots[row][vector], weights[vector], inputs[row].values, step);
    }
    EACH(vector, vectors) {
        Floats scales = load_bfloat16(group->scales + column + vector * LANES);
        EACH(row, rows) {
            Floats dot = __builtin_convertvector(dot_total(dots[row][vector]), Floats);
            sums[row][vector] = multiply_add(dot, scales * inputs[row].scale, sums[row][vector]);
        }
    }
}
