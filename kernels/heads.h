/* Queries, keys and values on their way to being multiplied: normed, rotated and rounded, a tile at a time. */
#pragma once

#include <math.h>

#include "tiles.h"

enum { TILE_ROWS = FLOAT_TILE_ROWS };

/* An array with a number for each row of a tile fills whole vectors. */
enum { ROW_LANES = (TILE_ROWS + LANES - 1) / LANES * LANES };

/* Rows that lie a power of two apart would compete for the same places in the first-level cache. */
enum { HEAD_STRIDE = MAX_HEAD_SIZE + CACHE_LINE / sizeof(float) };

/* A query meets so many keys between two corrections of its softmax. */
enum { CHUNK = 4 * PANEL };

/* The bounds of numbers in 16 bits. No sum reaches 2^31: a query times a key is at most about KEY_LENGTH^2, and a
 * chunk's weights times its values CHUNK * WEIGHT_PEAK * VALUE_PEAK. Two factors also add up within 16 bits,
 * as `add_crossed_products` needs. Queries are rounded as keys are. */
enum { KEY_LENGTH = 46000, KEY_PEAK = 16383, WEIGHT_PEAK = 8192, VALUE_PEAK = 2047 };

INLINE float key_peak(int packing) { return packing == 4 ? INT8_MAX : KEY_PEAK; }
INLINE float value_peak(int packing) { return packing == 4 ? INT8_MAX : VALUE_PEAK; }
INLINE float weight_peak(int packing) { return packing == 4 ? UINT8_MAX : packing == 2 ? WEIGHT_PEAK : 1; }

typedef struct {
    _Alignas(CACHE_LINE) float rows[TILE_ROWS][HEAD_STRIDE]; /* padded with zeros to whole panels */
    float scales[ROW_LANES];                                 /* if they are rounded */
} Heads;

typedef enum { LARGEST_LANE, FLOAT_SUM, INTEGER_SUM } Fold;

/* Folds each row's vector into one number, in the same order for every row, and overwrites the vectors. Each step
 * merges two rows, so that few lanes are idle. */
INLINE void fold_rows(Fold fold, Floats rows[TILE_ROWS], void *results) {
    int count = TILE_ROWS;
    UNROLLED for (int distance = 1; distance < LANES; distance *= 2, count = (count + 1) / 2) {
        Ints lower = (lane_numbers() & ~distance) + (((lane_numbers() & distance) != 0) & LANES);
        EACH(pair, (count + 1) / 2) {
            Floats even = rows[2 * pair], odd = rows[smaller(2 * pair + 1, count - 1)];
            Floats a = pick_lanes(even, odd, lower), b = pick_lanes(even, odd, lower + distance);
            Floats sum = fold == INTEGER_SUM ? (Floats)((Words)a + (Words)b) : a + b;
            rows[pair] = fold == LARGEST_LANE ? maximum(a, b) : sum;
        }
    }
    memcpy(results, rows, sizeof(float[ROW_LANES]));
}

/* Runs `call(task)`. For the commonest encoders' heads that is a copy with constants, in which short loops unroll. */
#define WITH_CONSTANT_HEADS(task, call) \
    switch (LANES == 16 && is_plain(task) ? task->head_size + task->key_packing : 0) { \
        HEADS_CASE(task, call, 32, 2) HEADS_CASE(task, call, 32, 4) \
        HEADS_CASE(task, call, 64, 2) HEADS_CASE(task, call, 64, 4) \
    default: call(task); \
    }
#define HEADS_CASE(task, call, size, packing) \
    case size + packing: { \
        AttentionTask copy = *task; \
        copy.head_size = size, copy.key_packing = copy.value_packing = packing; \
        copy.rotary = copy.sinks = copy.query_norm.weight = copy.key_norm.weight = NULL; \
        call(&copy); \
        break; \
    }

INLINE bool is_plain(const AttentionTask *task) {
    return task->head_size % PANEL == 0 && task->key_packing == task->value_packing && !task->rotary && !task->sinks &&
           !task->query_norm.weight && !task->key_norm.weight;
}

INLINE int64_t padded_size(const AttentionTask *task) { return (task->head_size + PANEL - 1) & -PANEL; }

/* The keys are numbered from `heads` on, even in rows that have no queries. */
INLINE const float *head_of(const AttentionTask *task, int64_t row, int64_t head) {
    int64_t place = head - task->heads + query_heads(task);
    return task->qkv + (row * (query_heads(task) + stored_heads(task)) + place) * task->head_size;
}

INLINE void prefetch_floats(const float *from, int64_t count) {
    for (int64_t at = 0; at < count; at += CACHE_LINE / sizeof(float)) __builtin_prefetch(from + at);
}

/* One head's rows lie too far apart for the CPU to foresee. */
INLINE void prefetch_head(const AttentionTask *task, int64_t row, int64_t head) {
    prefetch_floats(head_of(task, row, head), task->head_size);
}

static void normalise(HeadNorm norm, const float *from, int64_t size, float *restrict to) {
    Floats squares = splat(0);
    for (int64_t at = 0; at < size; at += LANES) {
        Floats values = load_first(from + at, size - at);
        squares = multiply_add(values, values, squares);
    }
    float inverse = 1 / sqrtf(sum_lanes(squares) / size + norm.epsilon);
    for (int64_t at = 0; at < size; at++) to[at] = from[at] * inverse * norm.weight[at];
}

INLINE void copy_head(const AttentionTask *task, const float *from, float factor, float *to) {
    for (int64_t at = 0, size = task->head_size, end = padded_size(task); at < end; at += LANES)
        store(to + at, load_first(from + at, size - at) * factor);
}

/* A query or a key, after its norm and its rotation. */
INLINE void rotate(const AttentionTask *task, int64_t row, int64_t head, float factor, float *to) {
    const float *from = head_of(task, row, head);
    HeadNorm norm = head < task->heads ? task->query_norm : task->key_norm;
    float normed[MAX_HEAD_SIZE];
    if (norm.weight) {
        norm.weight += row * norm.row_stride;
        normalise(norm, from, task->head_size, normed);
        from = normed;
    }
    if (!task->rotary) {
        copy_head(task, from, factor, to);
        return;
    }
    EACH(vector, PANEL_VECTORS) store(to + padded_size(task) - PANEL + vector * LANES, splat(0));
    const float *angles = task->rotary + row * task->head_size;
    for (int64_t at = 0, half = task->head_size / 2; at < half; at += LANES) {
        Floats cosines = load_first(angles + at, half - at), sines = load_first(angles + half + at, half - at);
        Floats first = load_first(from + at, half - at), second = load_first(from + half + at, half - at);
        store_first(to + at, (first * cosines - second * sines) * factor, half - at);
        store_first(to + half + at, (second * cosines + first * sines) * factor, half - at);
    }
}

/* Two vectors as words of that packing. Integers are first multiplied by the factor. */
INLINE void store_packed(int packing, float *to, Floats first, Floats second, float factor) {
    if (packing == 1) {
        store(to, first), store(to + LANES, second);
    } else if (packing == 2) {
        store_halves(to, first, second, splat(factor));
    } else {
        typedef int8_t Narrowed __attribute__((vector_size(2 * LANES)));
        Shorts halves;
        store_halves(&halves, first, second, splat(factor));
        Narrowed bytes = __builtin_convertvector(halves, Narrowed);
        memcpy(to, &bytes, sizeof bytes);
    }
}

INLINE void round_heads(const AttentionTask *task, Heads *heads, int rows, int packing, float peak) {
    const int64_t size = padded_size(task);
    Floats peaks[TILE_ROWS], squares[TILE_ROWS];
    EACH(row, TILE_ROWS) peaks[row] = squares[row] = splat(0);
    for (int row = 0; row < rows; row++) {
        for (int64_t at = 0; at < size; at += 2 * LANES) {
            Floats first = load(heads->rows[row] + at), second = load(heads->rows[row] + at + LANES);
            peaks[row] = maximum(peaks[row], maximum(magnitude(first), magnitude(second)));
            squares[row] += multiply_add(first, first, second * second);
        }
    }
    float largest[ROW_LANES], sums[ROW_LANES], factors[ROW_LANES];
    fold_rows(LARGEST_LANE, peaks, largest);
    fold_rows(FLOAT_SUM, squares, sums);
    _Pragma("omp simd") for (int row = 0; row < ROW_LANES; row++) {
        /* The floor keeps a value of zeros from losing its share of the softmax. A NaN passes, as the last operand. */
        heads->scales[row] = larger(larger(0x1p-44f, largest[row] * (1 / peak)), sqrtf(sums[row]) * (1.f / KEY_LENGTH));
        factors[row] = 1 / heads->scales[row];
    }
    for (int row = 0; row < rows; row++) {
        float *head = heads->rows[row];
        for (int64_t at = 0; at < size; at += 2 * LANES)
            store_packed(packing, head + (at >> packing / 2), load(head + at), load(head + at + LANES), factors[row]);
    }
}
