/* How keys and values get into their blocks. A line is PANEL words, and a product sums over lines.
 *
 *     keys:   [head_size][token]
 *     values: [head_size / PANEL][token][PANEL]
 *
 * In a rounded cache a word is two 16-bit integers or four bytes, so that many of these lines make one. Two more lines
 * then follow the keys: each key's scale, and the log2 of each value's. Keys in bytes are held plus 128, as x86's
 * byte instructions take one unsigned operand. */
#pragma once

#include "heads.h"

/* The tokens or queries from `first` on, of one span and key head. A thread takes one piece at a time. */
typedef struct {
    const Span *span;
    int64_t kv_head, first, count;
} Piece;

INLINE float *key_block(const AttentionTask *task, int64_t block, int64_t kv_head) {
    return task->keys + (block * task->kv_heads + kv_head) * key_lines(task) * PANEL;
}

INLINE float *value_block(const AttentionTask *task, int64_t block, int64_t kv_head) {
    return task->values + (block * task->kv_heads + kv_head) * value_lines(task) * PANEL;
}

enum { KEY_OFFSETS = (int)0x80808080 };

INLINE void store_key(const AttentionTask *task, const float *key, float *block, int64_t slot) {
    int32_t word, offsets = task->key_packing == 4 ? KEY_OFFSETS : 0;
    int64_t words = key_words(task);
    _Pragma("GCC unroll 8") for (int64_t at = 0; at < words; at++) {
        memcpy(&word, key + at, sizeof word);
        word ^= offsets;
        memcpy(block + at * PANEL + slot, &word, sizeof word);
    }
}

/* A rounded value comes as 16-bit integers. Tokens that share the words of a line may be stored by two threads: each
 * writes only its own parts. */
INLINE void store_value(int packing, int64_t size, const float *value, float *block, uint64_t slot) {
    for (int64_t first = 0; first < size; first += PANEL) {
        float *line = block + (first + slot) / packing * PANEL;
        if (packing == 1) memcpy(line, value + first, sizeof(float[PANEL]));
        for (int at = 0; packing > 1 && at < PANEL; at += LANES)
            spread_parts(line + at, packing, slot % packing, (const int16_t *)value + first + at);
    }
}

/* Runs `call(n)`, where n is the packing as a constant. */
#define WITH_CONSTANT_PACKING(packing, call) \
    switch (packing) { \
    case 1: call(1); break; \
    case 2: call(2); break; \
    case 4: call(4); break; \
    }

/* What all keys have in common changes no weight, but it would use up a byte's range. A few keys show it. */
INLINE void find_centre(const AttentionTask *task, const Piece *piece, float *centre) {
    enum { SAMPLES = 7 }; /* odd, so that they lie in different columns of a picture */
    float key[HEAD_STRIDE];
    memset(centre, 0, padded_size(task) * sizeof(float));
    for (int64_t sample = 0; sample < SAMPLES; sample++) {
        int64_t row = piece->span->first_row + (2 * sample + 1) * piece->span->key_count / (2 * SAMPLES);
        rotate(task, row, task->heads + piece->kv_head, 1.f / SAMPLES, key);
        for (int64_t at = 0; at < padded_size(task); at += LANES)
            store(centre + at, load(centre + at) + load(key + at));
    }
}

INLINE int64_t block_at(const AttentionTask *task, const Span *span, int64_t position) {
    return task->block_table[span->first_block + position / PANEL];
}

/* The first so many of a piece's tokens have keys. */
INLINE int64_t count_stored(const Piece *piece) {
    return smaller(piece->count, piece->span->key_count - piece->span->start - piece->first);
}

/* What storing one of a piece's tokens will read, and its share of what the piece will write. */
INLINE void prefetch_token(const AttentionTask *task, const Piece *piece, int64_t index) {
    int64_t token = piece->first + index, position = piece->span->start + token;
    int64_t block = block_at(task, piece->span, position), lines = count_of(key_lines(task), piece->count);
    EACH(part, 2)
        prefetch_head(task, piece->span->first_row + token, task->heads + part * task->kv_heads + piece->kv_head);
    prefetch_floats(key_block(task, block, piece->kv_head) + index * lines * PANEL,
                    smaller(lines, key_lines(task) - index * lines) * PANEL);
    for (int64_t first = 0; first < task->head_size; first += PANEL)
        prefetch_floats(value_block(task, block, piece->kv_head) +
                        ((first + position % PANEL) >> task->value_packing / 2) * PANEL, PANEL);
}

INLINE void store_piece(const AttentionTask *task, const Piece *piece, const Piece *next) {
    const Span *span = piece->span;
    Heads keys, values;
    float centre[HEAD_STRIDE], logs[ROW_LANES];
    const int64_t count = count_stored(piece), next_count = count_stored(next);
    if (task->key_packing == 4 && count > 0) find_centre(task, piece, centre);
    for (int64_t first = 0; first < count; first += TILE_ROWS) {
        int rows = smaller(TILE_ROWS, count - first);
        for (int row = 0; row < rows; row++) {
            int64_t source = span->first_row + piece->first + first + row, head = task->heads + piece->kv_head;
            rotate(task, source, head, 1, keys.rows[row]);
            for (int64_t at = 0; task->key_packing == 4 && at < padded_size(task); at += LANES)
                store(keys.rows[row] + at, load(keys.rows[row] + at) - load(centre + at));
            copy_head(task, head_of(task, source, head + task->kv_heads), 1, values.rows[row]);
        }
        if (is_rounded(task)) {
            round_heads(task, &keys, rows, task->key_packing, key_peak(task->key_packing));
            round_heads(task, &values, rows, 2, value_peak(task->value_packing));
            for (int row = 0; row < rows; row += LANES) store(logs + row, binary_logarithm(load(values.scales + row)));
        }
        for (int row = 0; row < rows; row++) {
            if (first + row < next_count) prefetch_token(task, next, first + row);
            uint64_t position = span->start + piece->first + first + row, slot = position % PANEL;
            int64_t block = block_at(task, span, position);
            float *lines = key_block(task, block, piece->kv_head);
            store_key(task, keys.rows[row], lines, slot);
#define STORE_VALUE(n) store_value(n, task->head_size, values.rows[row], value_block(task, block, piece->kv_head), slot)
            WITH_CONSTANT_PACKING(task->value_packing, STORE_VALUE)
            if (!is_rounded(task)) continue;
            lines[(key_lines(task) - 2) * PANEL + slot] = keys.scales[row];
            lines[(key_lines(task) - 1) * PANEL + slot] = logs[row];
        }
    }
}

static void store_keys_and_values(const AttentionTask *task, const Piece *piece, const Piece *next) {
#define STORE_PIECE(task) store_piece(task, piece, next)
    WITH_CONSTANT_HEADS(task, STORE_PIECE)
}
