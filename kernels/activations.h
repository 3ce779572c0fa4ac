/* The activation functions, on one vector. */
#pragma once

#include "tiles.h"

INLINE Floats times_sigmoid(Floats value, Floats of) {
    return value / (1 + exponential(minimum(splat(80), -of)));
}

/* The share of a normal distribution that lies below x. Its tail is exp(-x^2 / 2) times a polynomial in
 * 1 / (1 + |x| / 4), fitted by least squares to within 6e-8. */
INLINE Floats normal_below(Floats x) {
    static const float fitted[] = {0.361444831f,   -0.303943634f, 0.317272395f,
                                   0.00532876328f, 0.11767973f, 0.098191075f};
    Floats near = 1 / multiply_add(magnitude(x), splat(0.25f), splat(1)), series = splat(-0.095973216f);
    EACH(term, 6) series = multiply_add(series, near, splat(fitted[term]));
    Floats tail = series * near * exponential(-0.5f * x * x);
    return choose(x < 0, tail, 1 - tail);
}

/* GELU to within 2e-4, in half the time: an odd polynomial that reaches 1/2 at 4. A NaN passes, as the last operand. */
INLINE Floats rough_gelu(Floats x) {
    static const float fitted[] = {-1.58882873e-06f, 4.77639185e-05f, -0.000812187781f,
                                   0.00876369246f,   -0.0645544154f,  0.397870268f};
    Floats above = maximum(splat(-4), x), near = minimum(splat(4), above), series = splat(2.25882393e-08f);
    EACH(term, 6) series = multiply_add(series, near * near, splat(fitted[term]));
    return above * multiply_add(series, near, splat(0.5f));
}

/* (1 + tanh y) / 2 is the sigmoid of 2y; the factor is 2 sqrt(2 / pi). */
INLINE Floats tanh_gelu(Floats x) {
    return times_sigmoid(x, 1.5957691216f * x * multiply_add(x * x, splat(0.044715f), splat(1)));
}
