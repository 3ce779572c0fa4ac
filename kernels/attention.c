/* Attention over paged keys and values: store the new ones, then let every query see its sequence.
 *
 * The queries that share a key head are taken a band of tiles at a time, and meet the keys in chunks with a
 * running softmax. Chunks start at fixed positions and a hidden key adds exactly zero, so a query's result does
 * not depend on its tile. */

#include <float.h>

#include "cache.h"
#include "team.h"

/* A block is read from afar once for a band, and then stays in the first-level cache for all its tiles. */
enum { BAND_ROWS = 48, BAND_TILES = BAND_ROWS / FLOAT_TILE_ROWS };

/* Rows that lie a power of two apart would compete for the same places in that cache. */
enum { HEAD_STRIDE = MAX_HEAD_SIZE + CACHE_LINE / sizeof(float), SCORE_STRIDE = CHUNK + CACHE_LINE / sizeof(float) };

typedef struct {
    _Alignas(CACHE_LINE) float queries[FLOAT_TILE_ROWS][HEAD_STRIDE];
    float mixed[FLOAT_TILE_ROWS][HEAD_STRIDE];   /* weighted values, not yet divided by the total */
    float scores[FLOAT_TILE_ROWS][SCORE_STRIDE]; /* for this chunk, in bits; they turn into weights */
    Floats totals[FLOAT_TILE_ROWS];              /* of the weights, lane by lane */
    float peak[FLOAT_TILE_ROWS], fade[FLOAT_TILE_ROWS + LANES];        /* `mixed` fades when the peak rises */
    float query_scale[FLOAT_TILE_ROWS], weight_scale[FLOAT_TILE_ROWS]; /* if they are rounded */
    int64_t first_key[FLOAT_TILE_ROWS], end_key[FLOAT_TILE_ROWS];      /* those that the query sees; neither falls */
    float sink[FLOAT_TILE_ROWS];                                       /* in bits */
    float *results[FLOAT_TILE_ROWS];
    int64_t first, end; /* the part of this chunk that the tile meets; it begins with a block */
    int rows;
} QueryTile;

typedef struct {
    int64_t first_key;
    const float *keys[CHUNK / PANEL + 1], *values[CHUNK / PANEL]; /* the next chunk's first keys too; or NULL */
    float value_scales[CHUNK];                                    /* if they are rounded; 0 past the band's keys */
} Chunk;

/* What is prefetched while a block is scored: the next block's keys and this one's values. */
typedef struct {
    Upcoming keys, values;
    int64_t slice; /* the lines that are multiplied in a round */
} Errands;

/* A tile's sums, of which one kind is in use. */
typedef struct {
    Tile floats;
    IntTile integers; /* if the cache is rounded */
} Sums;

INLINE void clear_sums(int rows, int vectors, Sums *sums) {
    clear_tile(rows, vectors, sums->floats);
    EACH(row, rows) EACH(vector, vectors) sums->integers[row][vector] = splat_int(0);
}

/* There is at least one line. */
INLINE void add_lines(bool rounded, int rows, int vectors, Sums *sums, const float *inputs, int64_t input_stride,
                      const float *lines, int64_t count) {
    if (!rounded) {
        add_float32(rows, vectors, sums->floats, inputs, input_stride, lines, PANEL, count);
        return;
    }
    do add_pairs(rows, vectors, sums->integers, inputs++, input_stride, lines), lines += PANEL;
    while (--count);
}

INLINE Floats sum_of(bool rounded, const Sums *sums, int row, int vector) {
    return rounded ? __builtin_convertvector(sums->integers[row][vector], Floats) : sums->floats[row][vector];
}

INLINE void score_rows(bool rounded, int rows, const AttentionTask *task, QueryTile *tile, const float *keys,
                       int64_t at, Errands *errands) {
    const int vectors = VECTORS_FOR(rows);
    int64_t lines = words_for(task, task->head_size), slice = errands->slice;
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Sums sums;
        clear_sums(rows, vectors, &sums);
        for (int64_t first = 0; first < lines; first += slice) {
            prefetch_step(&errands->keys), prefetch_step(&errands->values);
            add_lines(rounded, rows, vectors, &sums, tile->queries[0] + first, HEAD_STRIDE,
                      keys + first * PANEL + column, smaller(slice, lines - first));
        }
        EACH(row, rows) EACH(vector, vectors) {
            Floats score = sum_of(rounded, &sums, row, vector);
            if (rounded) score *= load(keys + lines * PANEL + column + vector * LANES);
            store(tile->scores[row] + at + column + vector * LANES, rounded ? score * tile->query_scale[row] : score);
        }
    }
}

/* For PANEL of a head's columns. Reads no float past the tile's end: the rest of a block is stale, and zero times
 * NaN is not zero. */
INLINE void mix_rows(bool rounded, int rows, QueryTile *tile, const Chunk *chunk, int64_t first_column) {
    const int vectors = VECTORS_FOR(rows), in_word = rounded ? 2 : 1;
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Sums sums;
        clear_sums(rows, vectors, &sums);
        for (int64_t at = tile->first; at < tile->end; at += PANEL)
            add_lines(rounded, rows, vectors, &sums, tile->scores[0] + tile->first + (at - tile->first) / in_word,
                      SCORE_STRIDE, chunk->values[at / PANEL] + first_column / in_word * PANEL + column,
                      count_of(smaller(PANEL, tile->end - at), in_word));
        EACH(row, rows) EACH(vector, vectors) {
            float *mixed = tile->mixed[row] + first_column + column + vector * LANES;
            Floats sum = sum_of(rounded, &sums, row, vector);
            if (rounded) sum *= tile->weight_scale[row];
            store(mixed, multiply_add(load(mixed), splat(tile->fade[row]), sum));
        }
    }
}

#define WITH_CONSTANT_KIND(call) \
    if (task->rounded) { \
        const bool rounded = true; \
        WITH_CONSTANT_ROWS(tile->rows, FLOAT_TILE_ROWS, call) \
    } else { \
        const bool rounded = false; \
        WITH_CONSTANT_ROWS(tile->rows, FLOAT_TILE_ROWS, call) \
    }

OUT_OF_LINE void score(const AttentionTask *task, QueryTile *tile, const float *keys, int64_t at, Errands *errands) {
#define SCORE(rows) score_rows(rounded, rows, task, tile, keys, at, errands)
    WITH_CONSTANT_KIND(SCORE)
}

OUT_OF_LINE void mix(const AttentionTask *task, QueryTile *tile, const Chunk *chunk, int64_t first_column) {
#define MIX(rows) mix_rows(rounded, rows, tile, chunk, first_column)
    WITH_CONSTANT_KIND(MIX)
}

OUT_OF_LINE void cap_scores(QueryTile *tile, int64_t end, float cap) {
    for (int row = 0; row < tile->rows; row++)
        for (float *scores = tile->scores[row] + tile->first; scores < tile->scores[row] + end; scores += LANES)
            store(scores, cap * hyperbolic_tangent(load(scores) * (1 / cap)));
}

/* Hides the keys that a row does not see. */
INLINE void mask_row(QueryTile *tile, int row, const Chunk *chunk, int64_t end) {
    float *scores = tile->scores[row];
    int64_t too_old = smaller(tile->first_key[row] - chunk->first_key, end);
    for (int64_t at = tile->first; at < too_old; at++) scores[at] = -INFINITY;
    for (int64_t at = greater(tile->end_key[row] - chunk->first_key, tile->first); at < end; at++)
        scores[at] = -INFINITY;
}

INLINE float find_peak(const QueryTile *tile, int row, int64_t first, int64_t end) {
    Floats peaks = splat(tile->peak[row]);
    for (int64_t at = first; at < end; at += 2 * LANES)
        peaks = maximum(peaks, maximum(load(tile->scores[row] + at), load(tile->scores[row] + at + LANES)));
    return largest_lane(peaks);
}

/* Turns scores into weights. Each kind of work has a loop of its own, as the CPU can then overlap several rows.
 * `first` and `end` are constants for a whole chunk, so that its loops unroll. */
INLINE void soften_rows(bool rounded, QueryTile *tile, const Chunk *chunk, int64_t first, int64_t end) {
    const int64_t rows = tile->rows;
    float peaks[FLOAT_TILE_ROWS], falls[FLOAT_TILE_ROWS + LANES] = {0};
    Floats squares[FLOAT_TILE_ROWS];
    for (int row = 0; row < rows; row++) {
        peaks[row] = find_peak(tile, row, first, end);
        falls[row] = tile->peak[row] - peaks[row];
    }
    for (int row = 0; row < rows; row += LANES) store(tile->fade + row, power_of_two(load(falls + row), false));
    for (int row = 0; row < rows; row++) {
        Floats peak = splat(tile->peak[row] = peaks[row]), totals = tile->totals[row] * tile->fade[row], own = {0};
        float *scores = tile->scores[row];
        _Pragma("GCC unroll 8") for (int64_t at = first; at < end; at += LANES) {
            Floats weights = power_of_two(load(scores + at) - peak, rounded);
            totals += weights;
            if (rounded) weights *= load(chunk->value_scales + at), own = multiply_add(weights, weights, own);
            store(scores + at, weights);
        }
        tile->totals[row] = totals;
        squares[row] = own;
    }
    if (!rounded) return;
    for (int row = 0; row < rows; row++) tile->weight_scale[row] = scale_for_squares(squares[row], FULL_LENGTH);
    for (int row = 0; row < rows; row++)
        round_to_halves(tile->scores[row] + first, tile->scores[row] + first, end - first, tile->weight_scale[row]);
}

OUT_OF_LINE void soften(const AttentionTask *task, QueryTile *tile, const Chunk *chunk) {
    int64_t end = count_of(tile->end, PANEL) * PANEL;
    bool sees_all = tile->first_key[tile->rows - 1] <= chunk->first_key && tile->end_key[0] >= chunk->first_key + CHUNK;
    if (task->soft_cap) cap_scores(tile, end, task->soft_cap * LOG2_E);
    for (int row = 0; !sees_all && row < tile->rows; row++) mask_row(tile, row, chunk, end);
    if (task->rounded && sees_all)
        soften_rows(true, tile, chunk, 0, CHUNK);
    else if (task->rounded)
        soften_rows(true, tile, chunk, tile->first, end);
    else
        soften_rows(false, tile, chunk, tile->first, end);
}

/* A lone tile has too little work to hide a burst of prefetches, so it takes more rounds. */
static Errands plan_errands(const AttentionTask *task, const Chunk *chunk, int64_t block, const QueryTile *band,
                            int64_t tiles) {
    int64_t lines = words_for(task, task->head_size), slice = tiles == 1 ? 8 : lines;
    int64_t rounds = tiles * count_of(lines, slice) * (PANEL_VECTORS / VECTORS_FOR(band->rows));
    int64_t key_step = count_of(key_lines(task) * sizeof(float[PANEL]), rounds * CACHE_LINE) * CACHE_LINE;
    int64_t value_step = count_of(value_lines(task) * sizeof(float[PANEL]), rounds * CACHE_LINE) * CACHE_LINE;
    const float *next = chunk->keys[block + 1];
    return (Errands){{(const char *)(next ? next : chunk->keys[block]), next ? key_step : 0},
                     {(const char *)chunk->values[block], value_step}, slice};
}

/* The chunk of keys from `first_key` on. Blocks that lie before every query's window are not read. */
static void meet_keys(const AttentionTask *task, const Span *span, int64_t kv_head, QueryTile *band, int64_t tiles,
                      int64_t first_key) {
    QueryTile *last = band + tiles - 1;
    for (QueryTile *tile = band; tile <= last; tile++) {
        tile->first = greater(tile->first_key[0] / PANEL * PANEL - first_key, 0);
        tile->end = smaller(tile->end_key[tile->rows - 1] - first_key, CHUNK);
    }
    Chunk chunk = {.first_key = first_key};
    const int32_t *table = task->block_table + span->first_block + first_key / PANEL;
    if (first_key + CHUNK < last->end_key[last->rows - 1])
        chunk.keys[CHUNK / PANEL] = key_block(task, table[CHUNK / PANEL], kv_head);
    for (int64_t block = band->first / PANEL; block * PANEL < last->end; block++) {
        chunk.keys[block] = key_block(task, table[block], kv_head);
        chunk.values[block] = value_block(task, table[block], kv_head);
    }
    for (int64_t at = band->first; at < last->end; at += PANEL) {
        Errands errands = plan_errands(task, &chunk, at / PANEL, band, tiles);
        for (QueryTile *tile = band; tile <= last; tile++)
            if (tile->first <= at && at < tile->end) score(task, tile, chunk.keys[at / PANEL], at, &errands);
    }
    for (int64_t at = band->first; task->rounded && at < last->end; at += PANEL)
        memcpy(chunk.value_scales + at, chunk.values[at / PANEL] + (value_lines(task) - 1) * PANEL,
               smaller(PANEL, last->end - at) * sizeof(float));
    for (QueryTile *tile = band; tile <= last; tile++)
        if (tile->first < tile->end) soften(task, tile, &chunk);
    for (int64_t column = 0; column < task->head_size; column += PANEL)
        for (QueryTile *tile = band; tile <= last; tile++)
            if (tile->first < tile->end) mix(task, tile, &chunk, column);
}

/* A span's queries for one key head are numbered token by token. */
static void open_tile(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first_query,
                      QueryTile *tile) {
    int64_t sharing = task->heads / task->kv_heads;
    tile->rows = smaller(FLOAT_TILE_ROWS, span->length * sharing - first_query);
    for (int row = 0; row < tile->rows; row++) {
        int64_t token = (first_query + row) / sharing, head = kv_head * sharing + (first_query + row) % sharing;
        rotate(task, span->first_row + token, head, task->scale * LOG2_E, tile->queries[row]);
        tile->query_scale[row] = finish_head(task, tile->queries[row], FULL_LENGTH);
        memset(tile->mixed[row], 0, padded_size(task) * sizeof(float));
        tile->peak[row] = -FLT_MAX; /* finite, as a chunk may hold no key that this query sees */
        tile->totals[row] = splat(0);
        if (task->sinks) tile->sink[row] = task->sinks[head] * LOG2_E;
        tile->end_key[row] = span->start + (task->causal ? token + 1 : span->length);
        tile->first_key[row] = greater(span->start + token + 1 - task->window, 0);
        tile->results[row] = task->result + ((span->first_row + token) * task->heads + head) * task->head_size;
    }
}

static void close_tile(const AttentionTask *task, const QueryTile *tile) {
    for (int row = 0; row < tile->rows; row++) {
        float total = sum_lanes(tile->totals[row]);
        if (task->sinks) total += exp2f(tile->sink[row] - tile->peak[row]); /* if it overflows, the result is 0 */
        for (int64_t at = 0; at < task->head_size; at += LANES)
            store_first(tile->results[row] + at, load(tile->mixed[row] + at) / total, task->head_size - at);
    }
}

static void attend(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first_query) {
    int64_t sharing = task->heads / task->kv_heads, queries = smaller(BAND_ROWS, span->length * sharing - first_query);
    int64_t tiles = count_of(queries, FLOAT_TILE_ROWS);
    QueryTile band[BAND_TILES], *last = band + tiles - 1;
    for (int64_t query = first_query; query < first_query + queries; query++)
        prefetch_head(task, span->first_row + query / sharing, kv_head * sharing + query % sharing);
    open_tile(task, span, kv_head, first_query, band);
    for (int64_t index = 1; index < tiles; index++)
        open_tile(task, span, kv_head, first_query + index * FLOAT_TILE_ROWS, band + index);
    for (int64_t first = band->first_key[0] / CHUNK * CHUNK; first < last->end_key[last->rows - 1]; first += CHUNK)
        meet_keys(task, span, kv_head, band, tiles, first);
    for (QueryTile *tile = band; tile <= last; tile++) close_tile(task, tile);
}

typedef void SpanWork(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first);

/* A stage. Each token has `units` for each key head, and a call of `work` takes `size` of them. */
INLINE void share_spans(const AttentionTask *task, Worker *worker, int64_t units, int64_t size, SpanWork *work) {
    int64_t pieces = 0;
    for (int64_t index = 0; index < task->span_count; index++)
        pieces += count_of(task->spans[index].length * units, size);
    SHARE_OUT(item, task->kv_heads * pieces, worker) {
        const Span *span = task->spans;
        int64_t piece = item % pieces;
        for (int64_t own; piece >= (own = count_of(span->length * units, size)); span++) piece -= own;
        work(task, span, item / pieces, piece * size);
    }
}

void KERNEL(attention)(const AttentionTask *task, Worker *worker) {
    share_spans(task, worker, 1, PANEL, store_keys_and_values);
    share_spans(task, worker, task->heads / task->kv_heads, BAND_ROWS, attend);
}
