/* Rounds a run of floats to 16-bit integers with one scale. Scaling to a length, and not to the largest number,
 * bounds every dot product: it is at most the product of the two lengths. */
#pragma once

#include <math.h>

#include "tiles.h"

/* No number is larger than the length, so each fits. */
enum { FULL_LENGTH = 32760 };

/* What to divide numbers by, given their squares summed lane by lane. */
INLINE float scale_for_squares(Floats squares, float length) {
    /* Below this floor the squares would underflow. A NaN passes through, as the last operand. */
    return larger(1e-18f, sqrtf(sum_lanes(squares)) * (1 / length));
}

/* The size is a multiple of PANEL. */
INLINE float scale_to_length(const float *numbers, int64_t size, float length) {
    Floats squares[2] = {0};
    for (int64_t at = 0; at < size; at += 2 * LANES) {
        EACH(half, 2) {
            Floats x = load(numbers + at + half * LANES);
            squares[half] = multiply_add(x, x, squares[half]);
        }
    }
    return scale_for_squares(squares[0] + squares[1], length);
}

/* `to` may be `numbers`. */
INLINE void round_to_halves(void *to, const float *numbers, int64_t size, float scale) {
    for (int64_t at = 0; at < size; at += 2 * LANES)
        store_halves((int16_t *)to + at, load(numbers + at), load(numbers + at + LANES), splat(1 / scale));
}
