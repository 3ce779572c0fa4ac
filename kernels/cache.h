/* How keys and values get into their blocks. A line is PANEL words, and a product sums over lines.
 *
 *     keys:   [head_size][token]
 *     values: [head_size / PANEL][token][PANEL]
 *
 * In a rounded cache a word is a pair of 16-bit integers, so two of these lines make one. A last line has a
 * scale for each token. x86 multiplies such pairs twice as fast as floats. */
#pragma once

#include "rounding.h"

/* A query meets so many keys between two corrections of its softmax. */
enum { CHUNK = 4 * PANEL };

/* The length to which values are scaled for rounding. No sum passes 2^31: a query times a key is at most about
 * FULL_LENGTH^2, and a chunk's weights times its values FULL_LENGTH * VALUE_LENGTH * sqrt(CHUNK). */
enum { VALUE_LENGTH = 5700 };

INLINE float *key_block(const AttentionTask *task, int64_t block, int64_t kv_head) {
    return task->keys + (block * task->kv_heads + kv_head) * key_lines(task) * PANEL;
}

INLINE float *value_block(const AttentionTask *task, int64_t block, int64_t kv_head) {
    return task->values + (block * task->kv_heads + kv_head) * value_lines(task) * PANEL;
}

INLINE int64_t padded_size(const AttentionTask *task) { return count_of(task->head_size, PANEL) * PANEL; }

/* Pads a head with zeros, and rounds it if the task does. Returns its scale. */
static float finish_head(const AttentionTask *task, float *head, float length) {
    for (int64_t at = task->head_size; at < padded_size(task); at++) head[at] = 0;
    if (!task->rounded) return 1;
    float scale = scale_to_length(head, padded_size(task), length);
    round_to_halves(head, head, padded_size(task), scale);
    return scale;
}

INLINE const float *head_of(const AttentionTask *task, int64_t row, int64_t head) {
    return task->qkv + (row * (task->heads + 2 * task->kv_heads) + head) * task->head_size;
}

/* One head's rows lie too far apart for the CPU to foresee. */
INLINE void prefetch_head(const AttentionTask *task, int64_t row, int64_t head) {
    prefetch_step(&(Upcoming){(const char *)head_of(task, row, head), task->head_size * sizeof(float)});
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

/* A query or a key, after its norm and its rotation. */
static void rotate(const AttentionTask *task, int64_t row, int64_t head, float factor, float *restrict to) {
    const float *from = head_of(task, row, head);
    HeadNorm norm = head < task->heads ? task->query_norm : task->key_norm;
    float normed[MAX_HEAD_SIZE];
    if (norm.weight) {
        norm.weight += row * norm.row_stride;
        normalise(norm, from, task->head_size, normed);
        from = normed;
    }
    if (!task->rotary) {
        for (int64_t at = 0; at < task->head_size; at++) to[at] = from[at] * factor;
        return;
    }
    int64_t half = task->head_size / 2;
    const float *cosines = task->rotary + row * task->head_size, *sines = cosines + half;
    for (int64_t at = 0; at < half; at++) {
        to[at] = (from[at] * cosines[at] - from[half + at] * sines[at]) * factor;
        to[half + at] = (from[half + at] * cosines[at] + from[at] * sines[at]) * factor;
    }
}

static void store_key(const AttentionTask *task, int64_t row, int64_t kv_head, float *block, int64_t slot) {
    float key[MAX_HEAD_SIZE];
    rotate(task, row, task->heads + kv_head, 1, key);
    float scale = finish_head(task, key, FULL_LENGTH);
    int64_t words = words_for(task, task->head_size);
    for (int64_t at = 0; at < words; at++) memcpy(block + at * PANEL + slot, key + at, sizeof(float));
    if (task->rounded) block[words * PANEL + slot] = scale;
}

/* Two tokens share the words of a rounded line, and may be stored by two threads: each writes only its halves. */
static void store_value(const AttentionTask *task, int64_t row, int64_t kv_head, float *block, int64_t slot) {
    float value[MAX_HEAD_SIZE];
    memcpy(value, head_of(task, row, task->heads + task->kv_heads + kv_head), task->head_size * sizeof(float));
    float scale = finish_head(task, value, VALUE_LENGTH);
    for (int64_t first = 0; first < task->head_size; first += PANEL) {
        if (task->rounded) {
            float *line = block + (first + slot) / 2 * PANEL;
            EACH(vector, PANEL_VECTORS)
                spread_halves(line + vector * LANES, slot % 2, (const int16_t *)value + first + vector * LANES);
        } else {
            memcpy(block + (first + slot) * PANEL, value + first, sizeof(float[PANEL]));
        }
    }
    if (task->rounded) block[(value_lines(task) - 1) * PANEL + slot] = scale;
}

static void store_keys_and_values(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first) {
    int64_t end = smaller(first + PANEL, span->length);
    for (int64_t row = span->first_row + first; row < span->first_row + end; row++)
        EACH(part, 2) prefetch_head(task, row, task->heads + part * task->kv_heads + kv_head);
    for (int64_t index = first; index < end; index++) {
        int64_t row = span->first_row + index, position = span->start + index;
        int64_t block = task->block_table[span->first_block + position / PANEL];
        store_key(task, row, kv_head, key_block(task, block, kv_head), position % PANEL);
        store_value(task, row, kv_head, value_block(task, block, kv_head), position % PANEL);
    }
}
