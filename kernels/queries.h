/* A tile of queries, and its two products with a chunk: it scores the keys, and mixes the values by their weights.
 *
 * The "surplus" of a row or a column is what its integer sums gain beside the products that are wanted. They open
 * with minus as much. */
#pragma once

#include "cache.h"

enum { CHUNK_BLOCKS = CHUNK / PANEL };

typedef struct {
    Heads queries;
    float mixed[TILE_ROWS][HEAD_STRIDE];              /* weighted values, not yet divided by the total */
    Floats totals[TILE_ROWS];                         /* of the weights, lane by lane */
    float peak[ROW_LANES];                            /* to which those two are relative */
    int32_t surplus[ROW_LANES];                       /* in a query's sums, if it is crossed or its keys have offsets */
    int64_t first_key[TILE_ROWS], end_key[TILE_ROWS]; /* those that the query sees; neither falls */
    int32_t position[TILE_ROWS], head[TILE_ROWS];
    float sink[TILE_ROWS];                            /* in bits */
    float *results[TILE_ROWS];
    int rows;
} QueryTile;

typedef struct {
    _Alignas(CACHE_LINE) float unscale[CHUNK]; /* 1 over a rounded value's scale; 0 past the band's keys */
    int32_t key_surplus[CHUNK];                /* if the band crosses products */
    int32_t value_surplus[CHUNK_BLOCKS + 1][MAX_HEAD_SIZE]; /* the same, summed over the blocks before each */
    const float *keys[CHUNK_BLOCKS], *values[CHUNK_BLOCKS];
    const float *next_keys[CHUNK_BLOCKS], *next_values[CHUNK_BLOCKS]; /* to prefetch */
    int64_t first_key;
    int64_t written; /* its tokens from here on are stale */
    bool is_shared;  /* by several tiles, which may multiply in bulk */
} Chunk;

/* What lasts only while a tile meets a chunk. */
typedef struct {
    _Alignas(CACHE_LINE) float scores[TILE_ROWS][CHUNK]; /* in bits; they turn into weights */
    float fade[ROW_LANES], gain[ROW_LANES];              /* factors for the running sums and for the chunk's */
    int32_t surplus[ROW_LANES];                          /* of crossed weights */
    int64_t first, end; /* the part of the chunk that the tile meets; it begins with a block */
} Meeting;

/* How a tile multiplies, in constants. Integer sums are the same in bulk as otherwise. */
typedef struct {
    int packing;
    bool is_bulk;    /* a whole tile, whose chunk is at hand; others wait for memory, and prefetch as they go */
    bool is_scoring; /* of bytes, the unsigned ones are then the keys, and otherwise the weights */
} Method;

INLINE bool crosses(Method method, int row) { return method.packing == 2 && method.is_bulk && is_crossed(row); }

/* Crossed products take their lines two at a time. */
INLINE bool can_share(const AttentionTask *task) { return is_rounded(task) && key_words(task) % 2 == 0; }

/* Of a whole tile's crossed rows, in the words from `first` to `end`. */
INLINE void sum_row_surplus(int32_t *to, const float *rows, int64_t stride, int64_t first, int64_t end) {
    Floats sums[TILE_ROWS];
    EACH(row, TILE_ROWS) sums[row] = splat(0);
    for (int64_t at = first; at < end; at += LANES) {
        EACH(row, TILE_ROWS) {
            WordPairs pairs = (WordPairs)load(rows + row * stride + at);
            if (!is_crossed(row)) continue;
            sums[row] = (Floats)add_pair_products((Ints)sums[row], (Ints)pairs, (Ints)(pairs >> 32));
        }
    }
    fold_rows(INTEGER_SUM, sums, to);
}

/* What the offsets of keys in bytes add to the sums of a tile's queries. */
INLINE void sum_offset_surplus(QueryTile *tile, int64_t words) {
    Floats sums[TILE_ROWS];
    EACH(row, TILE_ROWS) {
        sums[row] = splat(0);
        for (int64_t at = 0; row < tile->rows && at < words; at += LANES) {
            Ints query = (Ints)load_first(tile->queries.rows[row] + at, words - at);
            sums[row] = (Floats)add_byte_products((Ints)sums[row], splat_int(KEY_OFFSETS), query);
        }
    }
    fold_rows(INTEGER_SUM, sums, tile->surplus);
}

/* The surplus of each column of some lines, added to `before` unless that is NULL. */
INLINE void sum_column_surplus(int32_t *to, const int32_t *before, const float *lines, int64_t count) {
    Ints sums[PANEL_VECTORS];
    EACH(vector, PANEL_VECTORS) sums[vector] = before ? (Ints)load(before + vector * LANES) : splat_int(0);
    _Pragma("GCC unroll 4") for (const float *line = lines; line < lines + count * PANEL; line += 2 * PANEL)
        EACH(vector, PANEL_VECTORS)
            sums[vector] = add_pair_products(sums[vector], (Ints)load(line + vector * LANES),
                                             (Ints)load(line + PANEL + vector * LANES));
    EACH(vector, PANEL_VECTORS) store((float *)to + vector * LANES, (Floats)sums[vector]);
}

/* A tile's sums, of which one kind is in use. */
typedef struct {
    Tile floats;
    IntTile integers;
} Sums;

/* `columns` is minus their surplus. */
INLINE void open_sums(Method method, int rows, int vectors, Sums *sums, const int32_t *surplus, const Words *columns) {
    clear_tile(rows, vectors, sums->floats);
    EACH(row, rows) EACH(vector, vectors) {
        Words opening = {0};
        if (crosses(method, row)) opening = columns[vector];
        if (crosses(method, row) || (method.packing == 4 && method.is_scoring)) opening -= (uint32_t)surplus[row];
        sums->integers[row][vector] = (Ints)opening;
    }
}

INLINE void add_bytes(Method method, int rows, int vectors, IntTile sums, const float *inputs, int64_t input_stride,
                      const float *line) {
    Ints columns[PANEL_VECTORS];
    EACH(vector, vectors) columns[vector] = (Ints)load(line + vector * LANES);
    EACH(row, rows) {
        Ints input = splat_word(inputs + row * input_stride);
        EACH(vector, vectors)
            sums[row][vector] = method.is_scoring ? add_byte_products(sums[row][vector], columns[vector], input)
                                                  : add_byte_products(sums[row][vector], input, columns[vector]);
    }
}

/* There is at least one line. `ahead` has as many lines, to prefetch. */
INLINE void add_lines(Method method, int rows, int vectors, Sums *sums, const float *inputs, int64_t input_stride,
                      const float *lines, int64_t count, const float *ahead) {
    const int step = crosses(method, 0) ? 2 : 1;
    _Pragma("GCC unroll 1") do {
        if (!method.is_bulk) prefetch_floats(ahead, vectors * LANES);
        if (method.packing == 1)
            add_float32(rows, vectors, sums->floats, inputs, input_stride, lines, PANEL, 1);
        else if (method.packing == 4)
            add_bytes(method, rows, vectors, sums->integers, inputs, input_stride, lines);
        else if (step == 2)
            add_two_pairs(rows, vectors, sums->integers, inputs, input_stride, lines);
        else
            add_pairs(rows, vectors, sums->integers, inputs, input_stride, lines);
        inputs += step, lines += step * PANEL, ahead += PANEL;
    } while (count -= step);
}

INLINE Floats sum_of(Method method, const Sums *sums, int row, int vector) {
    if (method.packing == 1) return sums->floats[row][vector];
    return __builtin_convertvector(sums->integers[row][vector], Floats);
}

INLINE void score_rows(Method method, int rows, const AttentionTask *task, const QueryTile *tile, const Chunk *chunk,
                       Meeting *meeting) {
    const int vectors = VECTORS_FOR(rows);
    const int64_t lines = key_words(task);
    for (uint64_t at = meeting->first; at < (uint64_t)count_of(meeting->end, PANEL) * PANEL; at += vectors * LANES) {
        const float *keys = chunk->keys[at / PANEL] + at % PANEL, *scales = keys + lines * PANEL;
        Words columns[PANEL_VECTORS];
        EACH(vector, vectors * crosses(method, 0))
            columns[vector] = -(Words)load(chunk->key_surplus + at + vector * LANES);
        Sums sums;
        open_sums(method, rows, vectors, &sums, tile->surplus, columns);
        add_lines(method, rows, vectors, &sums, tile->queries.rows[0], HEAD_STRIDE, keys, lines,
                  chunk->next_keys[at / PANEL] + at % PANEL);
        EACH(vector, vectors) {
            const bool is_scaled = method.packing > 1;
            Floats scale = is_scaled ? load(scales + vector * LANES) : splat(1);
            Floats value_log = is_scaled ? load(scales + PANEL + vector * LANES) : splat(0);
            EACH(row, rows) {
                Floats score = sum_of(method, &sums, row, vector);
                if (is_scaled) score = multiply_add(score * scale, splat(tile->queries.scales[row]), value_log);
                store(meeting->scores[row] + at + vector * LANES, score);
            }
        }
    }
}

/* Reads no float past the meeting's end: the rest of a block is stale, and zero times NaN is not zero. */
INLINE void mix_rows(Method method, int rows, const AttentionTask *task, QueryTile *tile, const Chunk *chunk,
                     const Meeting *meeting) {
    const int vectors = VECTORS_FOR(rows), in_word = method.packing;
    const uint64_t first = meeting->first / PANEL, end = count_of(meeting->end, PANEL);
    for (uint64_t column = 0; column < (uint64_t)task->head_size; column += vectors * LANES) {
        const uint64_t offset = column / PANEL * (PANEL / in_word) * PANEL + column % PANEL;
        Words columns[PANEL_VECTORS];
        EACH(vector, vectors * crosses(method, 0))
            columns[vector] = (Words)load(chunk->value_surplus[first] + column + vector * LANES) -
                              (Words)load(chunk->value_surplus[end] + column + vector * LANES);
        Sums sums;
        open_sums(method, rows, vectors, &sums, meeting->surplus, columns);
        uint64_t block = first;
        do
            add_lines(method, rows, vectors, &sums, meeting->scores[0] + block * (PANEL / in_word), CHUNK,
                      chunk->values[block] + offset,
                      in_word == 1 ? smaller(PANEL, meeting->end - block * PANEL) : PANEL / in_word,
                      chunk->next_values[block] + offset);
        while (++block < end);
        EACH(row, rows) {
            Floats fade = splat(meeting->fade[row]), gain = splat(meeting->gain[row]);
            EACH(vector, vectors) {
                float *mixed = tile->mixed[row] + column + vector * LANES;
                store(mixed, multiply_add(sum_of(method, &sums, row, vector), gain, load(mixed) * fade));
            }
        }
    }
}

#define WITH_CONSTANT_METHOD(packing, is_bulk, is_scoring, call) \
    if (packing > 1 && (is_bulk)) { \
        const Method method = {packing, true, is_scoring}; \
        call(TILE_ROWS); \
    } else { \
        const Method method = {packing, false, is_scoring}; \
        WITH_CONSTANT_ROWS(tile->rows, TILE_ROWS, call) \
    }

INLINE bool is_bulk(const QueryTile *tile, const Chunk *chunk) { return chunk->is_shared && tile->rows == TILE_ROWS; }

OUT_OF_LINE void score(const AttentionTask *task, const QueryTile *tile, const Chunk *chunk, Meeting *meeting) {
#define SCORE_ROWS(rows) score_rows(method, rows, task, tile, chunk, meeting)
#define SCORE(packing) WITH_CONSTANT_METHOD(packing, is_bulk(tile, chunk), true, SCORE_ROWS)
    WITH_CONSTANT_PACKING(task->key_packing, SCORE)
}

/* A stale value may be so large that its crossed product goes wrong. */
OUT_OF_LINE void mix(const AttentionTask *task, QueryTile *tile, const Chunk *chunk, const Meeting *meeting) {
    bool is_whole = meeting->end <= chunk->written / PANEL * PANEL;
#define MIX_ROWS(rows) mix_rows(method, rows, task, tile, chunk, meeting)
#define MIX(packing) WITH_CONSTANT_METHOD(packing, is_bulk(tile, chunk) && is_whole, false, MIX_ROWS)
    WITH_CONSTANT_PACKING(task->value_packing, MIX)
}
