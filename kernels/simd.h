/* Vectors of the widest size that the compiler was told to use. All that differs between CPUs is here. */
#pragma once

#include <string.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
/* For hot loops that should not share out registers with their callers. */
#define OUT_OF_LINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 16")

/* A tile of results lives in registers: so many rows of two vectors. */
#if defined(__AVX512BW__)
enum { LANES = 16, FLOAT_TILE_ROWS = 12, INT8_TILE_ROWS = 6 };
#define X86(name) _mm512_##name
#define X86_INTS(vector) ((__m512i)(vector))
#elif defined(__AVX2__)
enum { LANES = 8, FLOAT_TILE_ROWS = 6, INT8_TILE_ROWS = 6 };
#define X86(name) _mm256_##name
#define X86_INTS(vector) ((__m256i)(vector))
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
enum { LANES = 4, FLOAT_TILE_ROWS = 8, INT8_TILE_ROWS = 4 };
#define NEON
#else
enum { LANES = 4, FLOAT_TILE_ROWS = 4, INT8_TILE_ROWS = 4 };
#endif

/* What goes before the name of a VNNI instruction, to choose its encoding. */
#if defined(__AVX512VNNI__)
#define VNNI ""
#elif defined(__AVXVNNI__)
#define VNNI "%{vex%} "
#endif

#if defined(X86)
#include <immintrin.h>
#elif defined(NEON)
#include <arm_neon.h>
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint64_t WordPairs __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef float Quad __attribute__((vector_size(16)));

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Ints splat_int(int32_t value) { return value + (Ints){0}; }

INLINE Floats load(const void *from) {
    Floats vector;
    memcpy(&vector, from, sizeof vector);
    return vector;
}

INLINE void store(float *to, Floats vector) { memcpy(to, &vector, sizeof vector); }

/* The lanes from `count` on are zero. */
INLINE Floats load_first(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, true)) return load(from);
#if defined(__AVX512BW__)
    return _mm512_maskz_loadu_ps((1 << greater(count, 0)) - 1, from);
#else
    float lanes[LANES] = {0};
    for (int64_t lane = 0; lane < count; lane++) lanes[lane] = from[lane];
    return load(lanes);
#endif
}

INLINE void store_first(float *to, Floats vector, int64_t count) {
    if (__builtin_expect(count >= LANES, true)) {
        store(to, vector);
        return;
    }
#if defined(__AVX512BW__)
    _mm512_mask_storeu_ps(to, (1 << greater(count, 0)) - 1, vector);
#else
    float lanes[LANES];
    store(lanes, vector);
    for (int64_t lane = 0; lane < count; lane++) to[lane] = lanes[lane];
#endif
}

INLINE Floats choose(Ints mask, Floats chosen, Floats otherwise) {
    return (Floats)((mask & (Ints)chosen) | (~mask & (Ints)otherwise));
}

/* Written out, or GCC does not take it for a constant. */
INLINE Ints lane_numbers(void) {
#if defined(__AVX512BW__)
    return (Ints){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#elif defined(__AVX2__)
    return (Ints){0, 1, 2, 3, 4, 5, 6, 7};
#else
    return (Ints){0, 1, 2, 3};
#endif
}

INLINE Floats keep_first(Floats vector, int32_t count, float filler) {
    return choose(lane_numbers() < count, vector, splat(filler));
}

INLINE Floats magnitude(Floats vector) { return (Floats)((Ints)vector & INT32_MAX); }

#if defined(X86)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats maximum(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return X86(min_ps)(a, b); }
#elif defined(NEON)
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats maximum(Floats a, Floats b) { return vmaxq_f32(a, b); }
INLINE Floats minimum(Floats a, Floats b) { return vminq_f32(a, b); }
#else
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
INLINE Floats maximum(Floats a, Floats b) { return choose(a > b, a, b); }
INLINE Floats minimum(Floats a, Floats b) { return choose(a < b, a, b); }
#endif

INLINE Floats load_bfloat16(const uint16_t *from) {
    Halves halves;
    memcpy(&halves, from, sizeof halves);
#if defined(__AVX512BW__)
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(__AVX2__)
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#elif defined(NEON)
    return (Floats)vshll_n_u16(halves, 16);
#else
    return (Floats)(__builtin_convertvector(halves, Words) << 16);
#endif
}

/* A group's whole numbers, which must fit, as bytes. On x86 the compiler would move them one at a time. */
INLINE void store_bytes(void *to, const Ints numbers[GROUP / LANES]) {
#if defined(__AVX512BW__)
    UNROLLED for (int half = 0; half < 2; half++)
        _mm_storeu_si128((__m128i *)to + half, _mm512_cvtepi32_epi8((__m512i)numbers[half]));
#elif defined(__AVX2__)
    /* Packing works within each half of a vector. */
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)numbers[0], (__m256i)numbers[1]),
                                       _mm256_packs_epi32((__m256i)numbers[2], (__m256i)numbers[3]));
    store(to, (Floats)_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
#else
    UNROLLED for (int vector = 0; vector < GROUP / LANES; vector++) {
        Bytes bytes = __builtin_convertvector(numbers[vector], Bytes);
        memcpy((char *)to + vector * LANES, &bytes, sizeof bytes);
    }
#endif
}

INLINE float larger(float a, float b) { return a > b ? a : b; }

typedef union {
    Floats whole;
    Quad quads[LANES / 4];
} Quads;

/* Lane i of the result is the sum of the lanes i, i + 4, i + 8 and so on. */
INLINE Quad sum_quads(Floats vector) {
    Quads parts = {vector};
    Quad total = parts.quads[0];
    UNROLLED for (int index = 1; index < LANES / 4; index++) total += parts.quads[index];
    return total;
}

INLINE float sum_lanes(Floats vector) {
    Quad quad = sum_quads(vector);
    return (quad[0] + quad[1]) + (quad[2] + quad[3]);
}

/* The lanes of `second` are numbered from LANES on. The numbers must be constants. */
INLINE Floats pick_lanes(Floats first, Floats second, Ints numbers) {
#if __has_builtin(__builtin_shuffle)
    return __builtin_shuffle(first, second, numbers);
#else
    Floats picked = first;
    UNROLLED for (int lane = 0; lane < LANES; lane++)
        picked[lane] = (numbers[lane] < LANES ? first : second)[numbers[lane] % LANES];
    return picked;
#endif
}

/* Lane i of the result is lane i ^ distance, which must be a constant. */
INLINE Floats swap_lanes(Floats vector, int distance) { return pick_lanes(vector, vector, lane_numbers() ^ distance); }

INLINE float largest_lane(Floats vector) {
#if defined(__AVX512BW__)
    return _mm512_reduce_max_ps(vector);
#elif defined(NEON)
    return vmaxvq_f32(vector);
#else
    UNROLLED for (int half = LANES / 2; half > 0; half /= 2) vector = maximum(vector, swap_lanes(vector, half));
    return vector[0];
#endif
}

/* Adding this to a small float rounds it to a whole number, which then stands in the lowest bits. */
#define ROUNDER 0x1.8p23f

#define LOG2_E 0x1.715476p0f

/* 2 to a power from -1/2 to 1/2: a polynomial that is fitted to within 1e-7, or 1e-4 if it is rough. */
INLINE Floats small_power_of_two(Floats x, bool is_rough) {
    static const float fine[] = {0.00132647274f, 0.00967151297f, 0.0555073375f, 0.240222421f, 0.693146978f, 1};
    static const float rough[] = {0.0550089319f, 0.242210979f, 0.693282929f, 1};
    const float *fitted = is_rough ? rough : fine;
    const int terms = is_rough ? 4 : 6;
    Floats series = splat(fitted[0]);
    UNROLLED for (int term = 1; term < terms; term++) series = multiply_add(series, x, splat(fitted[term]));
    return series;
}

/* For x up to 80. Exactly 0 below -80, which keeps slow subnormals away. */
INLINE Floats exponential(Floats x) {
    Floats rounded = multiply_add(x, splat(LOG2_E), splat(ROUNDER));
    Floats series = small_power_of_two(multiply_add(x, splat(LOG2_E), ROUNDER - rounded), false);
    return choose(x < -80, splat(0), (Floats)((Words)series + ((Words)rounded << 23)));
}

/* Near zero, where 1 - exp(-2x) would cancel, it is a Pade approximant that holds to within 1e-7. */
INLINE Floats hyperbolic_tangent(Floats x) {
    Floats size = magnitude(x), square = x * x, decay = exponential(-2 * size);
    Floats above = size * multiply_add(square + 105, square, splat(945));
    Floats below = multiply_add(multiply_add(square, splat(15), splat(420)), square, splat(945));
    Floats ratio = choose(size >= 1, 1 - decay, above) / choose(size >= 1, 1 + decay, below);
    return (Floats)((Ints)ratio | ((Ints)x & INT32_MIN));
}

/* For x up to 100. Exactly 0 below -100. */
INLINE Floats power_of_two(Floats x, bool is_rough) {
#if defined(__AVX512BW__)
    __mmask16 counts = _mm512_cmp_ps_mask(x, splat(-100), _CMP_NLT_UQ);
    if (is_rough) { /* fitted from 0 to 1, as scalef rounds its exponent down */
        Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF);
        Floats series = multiply_add(splat(0.0770683378f), rest, splat(0.227643582f));
        series = multiply_add(series, rest, splat(0.695117104f));
        return _mm512_maskz_scalef_ps(counts, multiply_add(series, rest, splat(1)), x);
    }
    Floats rest = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
    return _mm512_maskz_scalef_ps(counts, small_power_of_two(rest, false), x - rest);
#else
    Floats rounded = x + ROUNDER, series = small_power_of_two(x + (ROUNDER - rounded), is_rough);
    return choose(x < -100, splat(0), (Floats)((Words)series + ((Words)rounded << 23)));
#endif
}

/* For positive, normal x. What is left of it, from 0.7 to 1.4, goes through the inverse hyperbolic tangent. */
INLINE Floats binary_logarithm(Floats x) {
    Ints exponent = ((Ints)x - 0x3f3504f3) >> 23;
    Floats rest = (Floats)((Words)x - ((Words)exponent << 23)), ratio = (rest - 1) / (rest + 1), series = splat(1.f / 7);
    UNROLLED for (int term = 5; term > 0; term -= 2) series = multiply_add(series, ratio * ratio, splat(1.f / term));
    return multiply_add(series, 2 * LOG2_E * ratio, __builtin_convertvector(exponent, Floats)) + 0 * x; /* keeps a NaN */
}

/* Two vectors times a factor, each rounded to the nearest 16-bit integer, which must fit. */
INLINE void store_halves(void *to, Floats first, Floats second, Floats factor) {
#if defined(__AVX512BW__)
    __m512i low_halves = (__m512i)(lane_numbers() * 0x40004 + 0x20000);
    first = multiply_add(first, factor, splat(ROUNDER)), second = multiply_add(second, factor, splat(ROUNDER));
    store(to, (Floats)_mm512_permutex2var_epi16((__m512i)first, low_halves, (__m512i)second));
#elif defined(__AVX2__)
    __m256i halves = _mm256_packs_epi32(_mm256_cvtps_epi32(first * factor), _mm256_cvtps_epi32(second * factor));
    store(to, (Floats)_mm256_permute4x64_epi64(halves, 0xd8));
#else
    Halves halves[] = {__builtin_convertvector((Words)multiply_add(first, factor, splat(ROUNDER)), Halves),
                       __builtin_convertvector((Words)multiply_add(second, factor, splat(ROUNDER)), Halves)};
    memcpy(to, halves, sizeof halves);
#endif
}

/* LANES 16-bit integers, each into one of the 2 or 4 parts of a word. The other parts are not written. */
INLINE void spread_parts(float *words, int parts, int part, const int16_t *from) {
    const int size = 4 / parts;
#if defined(__AVX512BW__)
    Words spread = (Words)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i *)from)) << 8 * size * part;
    _mm512_mask_storeu_epi8(words, 0x1111111111111111u * (2 * size - 1) << size * part, (__m512i)spread);
#else
    UNROLLED for (int lane = 0; lane < LANES; lane++) memcpy((char *)(words + lane) + size * part, from + lane, size);
#endif
}

/* Each lane of `a` is four unsigned bytes, and of `b` four signed ones. Adds their products to the lane's sum. */
INLINE Ints add_byte_products(Ints sums, Ints a, Ints b) {
#if defined(VNNI)
    __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#else
    _Pragma("GCC unroll 1") for (int shift = 0; shift < 32; shift += 8)
        sums += (a >> shift & 255) * ((Ints)((Words)b << (24 - shift)) >> 24);
#endif
    return sums;
}

/* Each lane of `a` and `b` is two 16-bit integers. Adds both of their products to the lane's sum. */
INLINE Ints add_pair_products(Ints sums, Ints a, Ints b) {
#if defined(VNNI)
    __asm__(VNNI "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif defined(X86)
    sums = (Ints)X86(add_epi32)(X86_INTS(sums), X86(madd_epi16)(X86_INTS(a), X86_INTS(b)));
    __asm__("" : "+v"(sums)); /* or the compiler regroups the additions and runs out of registers */
#else
    Ints low = ((Ints)((Words)a << 16) >> 16) * ((Ints)((Words)b << 16) >> 16);
    sums = (Ints)((Words)sums + (Words)((a >> 16) * (b >> 16)) + (Words)low); /* stale lanes may wrap */
#endif
    return sums;
}

/* Of the four vector pipes of AMD's cores, only two multiply. So the others should take some of that work. */
#ifdef SPARE_ADDERS
enum { HAS_SPARE_ADDERS = true };
#else
enum { HAS_SPARE_ADDERS = false };
#endif

/* Winograd's inner product, on pairs as above: one multiplication adds a0 b0 + a1 b1, and a surplus of
 * a0 a1 + b0 b1. That depends on the row alone and the column alone, so the caller can take it off cheaply, and the
 * result is exact even if the sums wrap on the way. a0 + b1 and a1 + b0 must fit in 16 bits. */
INLINE Ints add_crossed_products(Ints sums, Ints a0, Ints a1, Ints b0, Ints b1) {
#ifdef SPARE_ADDERS
    /* In one piece, or GCC begins several at once and runs out of registers. */
    Ints first, second;
    __asm__ volatile("vpaddw %3, %6, %1; vpaddw %4, %5, %2; vpdpwssd %1, %2, %0"
                     : "+v"(sums), "=&v"(first), "=&v"(second) : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
    return sums;
#else
    return add_pair_products(sums, (Ints)((Shorts)a0 + (Shorts)b1), (Ints)((Shorts)a1 + (Shorts)b0));
#endif
}

INLINE Ints splat_word(const void *from) {
    int32_t word;
    memcpy(&word, from, sizeof word);
    return splat_int(word);
}

/* What `dot_step` needs added to a signed weight. Int8Weights are stored with 128. */
#ifdef NEON
enum { BYTE_OFFSET = 0 };
#else
enum { BYTE_OFFSET = 128 };
#endif

INLINE Words load_int8(const uint8_t *from) { return (Words)load(from) ^ (128 - BYTE_OFFSET) * 0x01010101u; }

/* An int8 dot product over one group. Each lane takes four weights and the four signed inputs[step].
 * It opens with `dot_opening`, which cancels the offset added to each weight. "Front" is the first two of
 * every four inputs, "back" the other two. The wide step takes weights of any length, and always sums in 32 bits. */
#if defined(X86) && !defined(VNNI)
/* Front and back are summed apart in 16 bits and may wrap on the way: `choose_scale` sees that no step
 * saturates and that both true sums fit. This saves widening after every step. */
INLINE int32_t dot_opening(int32_t offset, int32_t front_sum, int32_t back_sum) {
    return (int32_t)((uint16_t)(-offset * front_sum) | (uint32_t)(-offset * back_sum) << 16);
}

INLINE Ints pair_products(Words weights, const int32_t *four) {
    return (Ints)X86(maddubs_epi16)(X86_INTS(weights), X86_INTS(splat_word(four)));
}

INLINE Ints dot_step(Ints sums, Words weights, const int32_t *inputs, int step) {
    sums = (Ints)X86(add_epi16)(X86_INTS(sums), X86_INTS(pair_products(weights, inputs + step)));
    __asm__("" : "+v"(sums)); /* or the compiler regroups the additions and runs out of registers */
    return sums;
}

INLINE Ints dot_total(Ints sums) { return (Ints)X86(madd_epi16)(X86_INTS(sums), X86(set1_epi16)(1)); }

INLINE Ints wide_dot_step(Ints sums, Words weights, const int32_t *inputs, int step) {
    sums += dot_total(pair_products(weights, inputs + step));
    __asm__("" : "+v"(sums));
    return sums;
}
#else
INLINE int32_t dot_opening(int32_t offset, int32_t front_sum, int32_t back_sum) {
    return -offset * (front_sum + back_sum);
}

INLINE Ints dot_step(Ints sums, Words weights, const int32_t *inputs, int step) {
#if defined(VNNI)
    /* Not the intrinsic: around it, GCC copies every sum to another register and back. */
    __asm__(VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(splat_int(inputs[step])));
#elif defined(NEON)
    /* One load serves four steps. The intrinsic takes its lane only as a literal. */
    int8x16_t sixteen = (int8x16_t)load(inputs + step / 4 * 4);
    switch (step % 4) {
    case 0: return vdotq_laneq_s32(sums, (int8x16_t)weights, sixteen, 0);
    case 1: return vdotq_laneq_s32(sums, (int8x16_t)weights, sixteen, 1);
    case 2: return vdotq_laneq_s32(sums, (int8x16_t)weights, sixteen, 2);
    case 3: return vdotq_laneq_s32(sums, (int8x16_t)weights, sixteen, 3);
    }
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8)
        sums += (Ints)(weights >> shift & 255) * (int32_t)(int8_t)(inputs[step] >> shift);
#endif
    return sums;
}

INLINE Ints dot_total(Ints sums) { return sums; }

INLINE Ints wide_dot_step(Ints sums, Words weights, const int32_t *inputs, int step) {
    return dot_step(sums, weights, inputs, step);
}
#endif
