/* What happens to a row on its way into a matrix product: a norm or an activation, then perhaps int8. */
#pragma once

#include <math.h>

#include "activations.h"
#include "tiles.h"

enum { GROUP_VECTORS = GROUP / LANES };

typedef struct {
    float mean, inverse_deviation;
} Moments;

static Moments measure(const LinearTask *task, const float *row) {
    int64_t size = task->inputs;
    if (task->prologue != RMS_NORM && task->prologue != LAYER_NORM) return (Moments){0, 1};
    float mean = 0;
    if (task->prologue == LAYER_NORM) {
        Floats total = splat(0);
        for (int64_t at = 0; at < size; at += LANES) total += load_first(row + at, size - at);
        mean = sum_lanes(total) / size;
    }
    Floats squares = splat(0);
    for (int64_t at = 0; at < size; at += LANES) {
        Floats centred = keep_first(load_first(row + at, size - at) - mean, size - at, 0);
        squares = multiply_add(centred, centred, squares);
    }
    return (Moments){mean, 1 / sqrtf(sum_lanes(squares) / size + task->epsilon)};
}

/* One vector of the transformed row; zero from lane `left` on. */
INLINE Floats transform_vector(Prologue prologue, const LinearTask *task, const float *row, Moments moments,
                               int64_t at, int64_t left) {
    Floats x = load_first(row + at, left);
    switch (prologue) {
    case RMS_NORM:
        return x * moments.inverse_deviation * load_first(task->norm_weight + at, left);
    case LAYER_NORM:
        return multiply_add((x - moments.mean) * moments.inverse_deviation, load_first(task->norm_weight + at, left),
                            load_first(task->norm_bias + at, left));
    case GELU_TANH:
        return tanh_gelu(x);
    case GELU:
        return x * normal_below(x);
    case QUICK_GELU:
        return times_sigmoid(x, 1.702f * x);
    case SILU_GATE:
        return times_sigmoid(x, x) * load_first(row + task->inputs + at, left);
    case RELU:
        return choose(x < 0, splat(0), x);
    case PLAIN_SILU:
        return times_sigmoid(x, x);
    case GELU_TANH_GATE:
        return tanh_gelu(x) * load_first(row + task->inputs + at, left);
    default:
        return x;
    }
}

/* So many groups of the transformed row, from input `first` on; zero past its end. */
static void transform(const LinearTask *task, const float *row, Moments moments, int64_t first, int64_t groups,
                      Floats *restrict to) {
    int64_t at = first, end = first + groups * GROUP, whole_end = smaller(end, task->inputs / LANES * LANES);
#define WHOLE_VECTORS(prologue) \
    case prologue: \
        for (; at < whole_end; at += LANES) *to++ = transform_vector(prologue, task, row, moments, at, LANES); \
        break;
    if (task->prologue == GELU && task->format == ROTATED_INT8) /* whose rounding is far coarser */
        for (; at < whole_end; at += LANES) *to++ = rough_gelu(load(row + at));
    switch (task->prologue) {
        WHOLE_VECTORS(AS_IS) WHOLE_VECTORS(RMS_NORM) WHOLE_VECTORS(LAYER_NORM) WHOLE_VECTORS(GELU_TANH)
        WHOLE_VECTORS(SILU_GATE) WHOLE_VECTORS(GELU) WHOLE_VECTORS(QUICK_GELU) WHOLE_VECTORS(RELU)
        WHOLE_VECTORS(PLAIN_SILU) WHOLE_VECTORS(GELU_TANH_GATE)
    case PROLOGUE_COUNT: break;
    }
    for (; at < end; at += LANES) *to++ = transform_vector(task->prologue, task, row, moments, at, task->inputs - at);
}

/* Unlike a cast, this is defined for a NaN. */
INLINE int16_t to_int16(float whole) {
    union {
        float number;
        uint32_t bits;
    } rounded = {whole + ROUNDER};
    return (int16_t)rounded.bits;
}

/* The scale is the smallest at which 16-bit arithmetic is safe (see `dot_step`):
 * - no value, and no sum of a pair, passes 127, so 255 times it does not saturate;
 * - the front and the back each have a length of at most 179, or 181 once rounded. The weights keep the
 *   same bound, so their dot product is at most 181 * 181 < 2^15.
 * Every instruction set rounds in this way, which keeps a model's accuracy the same on all of them. */
INLINE float choose_scale(const Floats values[GROUP_VECTORS]) {
    Floats peaks = splat(0), squares = splat(0);
    EACH(vector, GROUP_VECTORS) {
        Floats x = values[vector], pairs = x + (Floats)((WordPairs)x >> 32);
        peaks = maximum(peaks, maximum(magnitude(x), magnitude(pairs)));
        squares = multiply_add(x, x, squares);
    }
    Quad square = sum_quads(squares);
    float length = sqrtf(larger(square[0] + square[1], square[2] + square[3]));
    /* Below this floor the squares would underflow. A NaN passes through, as the last operand. */
    return larger(larger(1e-18f, largest_lane(peaks) * (1.f / 127)), length * (1.f / 179));
}

/* Returns the sums of the bytes, lane by lane. */
INLINE Floats round_to_bytes(const Floats values[GROUP_VECTORS], float scale, void *to) {
    Floats inverse = splat(1 / scale), sums = splat(0);
    Ints numbers[GROUP_VECTORS];
    EACH(vector, GROUP_VECTORS) {
        Floats rounded = multiply_add(values[vector], inverse, splat(ROUNDER));
        numbers[vector] = (Ints)((Words)rounded - (Words)splat(ROUNDER));
        sums += rounded - ROUNDER;
    }
    store_bytes(to, numbers);
    return sums;
}

INLINE void quantise(const Floats values[GROUP_VECTORS], float scale, Format format, Int8Inputs *to) {
    to->scale = scale;
    Quad sum = sum_quads(round_to_bytes(values, scale, to->values));
    int32_t front = to_int16(sum[0] + sum[1]), back = to_int16(sum[2] + sum[3]);
    to->opening = format == BYTE_CODED ? -BYTE_OFFSET * (front + back)
                                       : dot_opening(format == INT4 ? 8 : BYTE_OFFSET, front, back);
}
