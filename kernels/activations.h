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

/* (1 + tanh y) / 2 is the sigmoid of 2y; the factor is 2 sqrt(2 / pi). */
INLINE Floats tanh_gelu(Floats x) {
    return times_sigmoid(x, 1.5957691216f * x * multiply_add(x * x, splat(0.044715f), splat(1)));
}
