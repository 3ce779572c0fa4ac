/* The innermost loops for 4-bit weights, which are looked up in registers on their way to the product.
 *
 * A word holds the codes of eight inputs: the even ones in its high nibbles, the odd ones in its low. Rows
 * are put in that order by `put_evens_first`, so a step of four inputs is one half of every byte. */
#pragma once

#include <math.h>

#include "tiles.h"

typedef uint8_t ByteTable __attribute__((vector_size(LEVELS)));

/* A task's levels, in each of the forms in which they are looked up. */
typedef struct {
    float floats[LEVELS];
    ByteTable planes[sizeof(float)]; /* the first byte of each float, then the second, and so on */
    ByteTable bytes;                 /* 127 times the level, plus BYTE_OFFSET */
} Levels;

static void tabulate(const float *levels, Levels *to) {
    memcpy(to->floats, levels, sizeof to->floats);
    for (int code = 0; code < LEVELS; code++) {
        to->bytes[code] = lrintf(127 * levels[code]) + BYTE_OFFSET;
        EACH(plane, (int)sizeof(float)) to->planes[plane][code] = ((const uint8_t *)(levels + code))[plane];
    }
}

INLINE void put_evens_first(Floats values[GROUP / LANES]) {
    float from[GROUP], to[GROUP];
    memcpy(from, values, sizeof from);
    EACH(word, GROUP / 8) EACH(at, 8) to[word * 8 + at] = from[word * 8 + at % 4 * 2 + at / 4];
    memcpy(values, to, sizeof to);
}

/* One code in each byte. */
INLINE Words codes_of_step(const Codes codes, int step, int column) {
    return (Words)load(codes[step / 2][column]) >> (step % 2 ? 0 : 4) & 0x0f0f0f0f;
}

INLINE Words look_up_bytes(ByteTable table, Words codes) {
#if defined(__AVX512BW__)
    return (Words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4((__m128i)table), (__m512i)codes);
#elif defined(__AVX2__)
    return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)table), (__m256i)codes);
#elif defined(NEON)
    return (Words)vqtbl1q_u8(table, (uint8x16_t)codes);
#elif __has_builtin(__builtin_shuffle)
    return (Words)__builtin_shuffle(table, (ByteTable)codes);
#else
    ByteTable found = (ByteTable)codes;
    EACH(at, LEVELS) found[at] = table[found[at]];
    return (Words)found;
#endif
}

/* found[i] holds the level of byte i of each lane. */
INLINE void look_up_floats(const Levels *levels, Words codes, Floats found[4]) {
#if defined(__AVX512BW__)
    EACH(at, 4) found[at] = _mm512_permutexvar_ps((__m512i)(codes >> 8 * at), load(levels->floats));
#elif defined(__AVX2__)
    /* Byte shuffles are much the quickest. Weaving their results into floats transposes each 4 x 4 bytes. */
    const ByteTable transpose = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    codes = (Words)_mm256_shuffle_epi8((__m256i)codes, _mm256_broadcastsi128_si256((__m128i)transpose));
    __m256i planes[4];
    EACH(plane, 4) planes[plane] = (__m256i)look_up_bytes(levels->planes[plane], codes);
    __m256i low[] = {_mm256_unpacklo_epi8(planes[0], planes[1]), _mm256_unpackhi_epi8(planes[0], planes[1])};
    __m256i high[] = {_mm256_unpacklo_epi8(planes[2], planes[3]), _mm256_unpackhi_epi8(planes[2], planes[3])};
    EACH(half, 2) {
        found[2 * half] = (Floats)_mm256_unpacklo_epi16(low[half], high[half]);
        found[2 * half + 1] = (Floats)_mm256_unpackhi_epi16(low[half], high[half]);
    }
#elif defined(NEON)
    /* As for AVX2. */
    const ByteTable transpose = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    uint8x16_t transposed = vqtbl1q_u8((uint8x16_t)codes, transpose), planes[4];
    EACH(plane, 4) planes[plane] = vqtbl1q_u8(levels->planes[plane], transposed);
    uint8x16_t low[] = {vzip1q_u8(planes[0], planes[1]), vzip2q_u8(planes[0], planes[1])};
    uint8x16_t high[] = {vzip1q_u8(planes[2], planes[3]), vzip2q_u8(planes[2], planes[3])};
    EACH(half, 2) {
        found[2 * half] = (Floats)vzip1q_u16((uint16x8_t)low[half], (uint16x8_t)high[half]);
        found[2 * half + 1] = (Floats)vzip2q_u16((uint16x8_t)low[half], (uint16x8_t)high[half]);
    }
#else
    EACH(at, 4) {
        float lanes[LANES];
        EACH(lane, LANES) lanes[lane] = levels->floats[codes[lane] >> 8 * at & 15];
        found[at] = load(lanes);
    }
#endif
}

/* format: INT4 or BYTE_CODED; inputs: [rows] */
INLINE void add_int4(Format format, int rows, int vectors, Tile sums, const Int8Inputs *inputs,
                     const Int4Weights *group, const Levels *levels, int column) {
    Ints dots[INT8_TILE_ROWS][PANEL_VECTORS];
    EACH(row, rows) EACH(vector, vectors) dots[row][vector] = splat_int(inputs[row].opening);
    EACH(step, GROUP / 4) {
        Words weights[PANEL_VECTORS];
        EACH(vector, vectors) {
            Words codes = codes_of_step(group->codes, step, column + vector * LANES);
            weights[vector] = format == INT4 ? codes : look_up_bytes(levels->bytes, codes);
        }
        EACH(row, rows) EACH(vector, vectors) {
            Ints *dot = &dots[row][vector];
            *dot = format == INT4 ? dot_step(*dot, weights[vector], inputs[row].values, step)
                                  : wide_dot_step(*dot, weights[vector], inputs[row].values, step);
        }
    }
    EACH(vector, vectors) {
        Floats scales = load_bfloat16(group->scales + column + vector * LANES);
        if (format == BYTE_CODED) scales *= 1.f / 127;
        EACH(row, rows) {
            Ints total = format == INT4 ? dot_total(dots[row][vector]) : dots[row][vector];
            Floats dot = __builtin_convertvector(total, Floats);
            sums[row][vector] = multiply_add(dot, scales * inputs[row].scale, sums[row][vector]);
        }
    }
}

/* The weights of one step's four inputs, for one vector of columns. */
INLINE void restore_step(const CodedWeights *group, const Levels *levels, int step, int column, Floats weights[4]) {
    look_up_floats(levels, codes_of_step(group->codes, step, column), weights);
    EACH(at, 4) weights[at] *= load(group->scales + column);
}

/* inputs: [rows][GROUP]. Sums exactly as `add_float32` does over what `restore_coded` writes. */
INLINE void add_coded(int rows, int vectors, Tile sums, const float *inputs, const CodedWeights *group,
                      const Levels *levels, int column) {
    EACH(step, GROUP / 4) EACH(vector, vectors) {
        Floats weights[4];
        restore_step(group, levels, step, column + vector * LANES, weights);
        EACH(at, 4) EACH(row, rows) {
            Floats input = splat(inputs[row * GROUP + step * 4 + at]);
            sums[row][vector] = multiply_add(input, weights[at], sums[row][vector]);
        }
    }
}

INLINE void restore_coded(const CodedWeights *group, const Levels *levels, Float32Weights *to) {
    EACH(step, GROUP / 4) EACH(vector, PANEL_VECTORS) {
        Floats weights[4];
        restore_step(group, levels, step, vector * LANES, weights);
        EACH(at, 4) store(to->values[step * 4 + at] + vector * LANES, weights[at]);
    }
}
