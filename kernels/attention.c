/* Attention over paged keys and values: store the new ones, then let every query see its sequence.
 *
 * The queries that share a key head are taken a tile at a time, and meet the keys in chunks with a running
 * softmax. Chunks start at fixed positions and a hidden key adds exactly zero, so a query's result does not
 * depend on its tile. */

#include <float.h>
#include <math.h>

#include "team.h"
#include "tiles.h"

/* A chunk is read from afar once for a band of so many tiles. */
enum { CHUNK = 4 * PANEL, BAND_TILES = 4, BAND_ROWS = BAND_TILES * FLOAT_TILE_ROWS };

typedef struct {
    _Alignas(CACHE_LINE) float queries[FLOAT_TILE_ROWS][MAX_HEAD_SIZE];
    _Alignas(CACHE_LINE) float mixed[FLOAT_TILE_ROWS][MAX_HEAD_SIZE]; /* weighted values, not yet divided by `total` */
    float peak[FLOAT_TILE_ROWS], total[FLOAT_TILE_ROWS];
    int64_t first_key[FLOAT_TILE_ROWS], end_key[FLOAT_TILE_ROWS]; /* those that the query sees; neither falls */
    float *results[FLOAT_TILE_ROWS];
    int rows;
} QueryTile;

/* The part of a chunk that a tile meets. It begins with a block. */
typedef struct {
    _Alignas(CACHE_LINE) float scores[FLOAT_TILE_ROWS][CHUNK];
    int64_t first, count;
    const float *keys[CHUNK / PANEL], *values[CHUNK / PANEL]; /* for each block */
    bool is_cold; /* it comes from memory, for the sake of one token */
} Chunk;

INLINE int64_t value_stride(const AttentionTask *task) { return count_of(task->head_size, PANEL) * PANEL; }

INLINE float *key_block(const AttentionTask *task, int64_t block, int64_t kv_head) {
    return task->keys + (block * task->kv_heads + kv_head) * task->head_size * PANEL;
}

INLINE float *value_block(const AttentionTask *task, int64_t block, int64_t kv_head) {
    return task->values + (block * task->kv_heads + kv_head) * PANEL * value_stride(task);
}

INLINE const float *head_of(const AttentionTask *task, int64_t row, int64_t head) {
    return task->qkv + (row * (task->heads + 2 * task->kv_heads) + head) * task->head_size;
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

static void store_keys_and_values(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first) {
    int64_t size = task->head_size, stride = value_stride(task);
    for (int64_t index = first; index < smaller(first + PANEL, span->length); index++) {
        int64_t row = span->first_row + index, position = span->start + index;
        int64_t block = task->block_table[span->first_block + position / PANEL], slot = position % PANEL;
        float key[MAX_HEAD_SIZE], *keys = key_block(task, block, kv_head) + slot;
        rotate(task, row, task->heads + kv_head, 1, key);
        for (int64_t at = 0; at < size; at++) keys[at * PANEL] = key[at];
        float *value = value_block(task, block, kv_head) + slot * stride;
        memcpy(value, head_of(task, row, task->heads + task->kv_heads + kv_head), size * sizeof(float));
        memset(value + size, 0, (stride - size) * sizeof(float));
    }
}

/* While it scores a block of a cold chunk, it prefetches the block's values and the next one's keys. */
INLINE void score_chunk(int rows, const AttentionTask *task, const QueryTile *tile, Chunk *chunk) {
    const int vectors = VECTORS_FOR(rows);
    int64_t size = task->head_size, slice = chunk->is_cold ? 8 : size, step = slice * vectors * sizeof(Floats);
    for (int64_t at = 0; at < chunk->count; at += PANEL) {
        bool is_last = at + PANEL >= chunk->count;
        Upcoming keys = {(const char *)chunk->keys[at / PANEL + !is_last], is_last ? 0 : step};
        Upcoming values = {(const char *)chunk->values[at / PANEL], step};
        for (int column = 0; column < smaller(PANEL, chunk->count - at); column += vectors * LANES) {
            Tile sums;
            clear_tile(rows, vectors, sums);
            for (int64_t first = 0; first < size; first += slice) {
                if (chunk->is_cold) prefetch_step(&keys), prefetch_step(&values);
                add_float32(rows, vectors, sums, tile->queries[0] + first, MAX_HEAD_SIZE,
                            chunk->keys[at / PANEL] + first * PANEL + column, PANEL, smaller(slice, size - first));
            }
            EACH(row, rows) EACH(vector, vectors)
                store(chunk->scores[row] + at + column + vector * LANES, sums[row][vector]);
        }
    }
}

/* Turns one row's scores into weights, and rescales what it has gathered if they hold a new peak. */
static void soften(const AttentionTask *task, QueryTile *tile, int row, Chunk *chunk) {
    float *scores = chunk->scores[row];
    int64_t first = chunk->first, count = chunk->count;
    int64_t too_old = smaller(tile->first_key[row] - first, count), visible = tile->end_key[row] - first;
    for (int64_t at = 0; at < too_old; at++) scores[at] = -INFINITY;
    Floats peaks = splat(tile->peak[row]), totals = splat(0);
    for (int64_t at = 0; at < count; at += LANES) {
        if (at + LANES > visible) store(scores + at, keep_first(load(scores + at), visible - at, -INFINITY));
        peaks = maximum(peaks, load(scores + at));
    }
    float peak = largest_lane(peaks);
    for (int64_t at = 0; at < count; at += LANES) {
        Floats weights = exponential(load(scores + at) - peak);
        store(scores + at, weights);
        totals += weights;
    }
    Floats fade = exponential(splat(tile->peak[row] - peak));
    for (int64_t at = 0; at < value_stride(task); at += LANES)
        store(tile->mixed[row] + at, load(tile->mixed[row] + at) * fade);
    tile->total[row] = tile->total[row] * fade[0] + sum_lanes(totals);
    tile->peak[row] = peak;
}

/* Reads no value past `count`: the rest of a block is stale, and zero times NaN is not zero. */
INLINE void mix_chunk(int rows, const AttentionTask *task, QueryTile *tile, const Chunk *chunk) {
    const int vectors = VECTORS_FOR(rows);
    int64_t stride = value_stride(task);
    for (int64_t column = 0; column < stride; column += vectors * LANES) {
        Tile sums;
        EACH(row, rows) EACH(vector, vectors) sums[row][vector] = load(tile->mixed[row] + column + vector * LANES);
        for (int64_t at = 0; at < chunk->count; at += PANEL)
            add_float32(rows, vectors, sums, chunk->scores[0] + at, CHUNK, chunk->values[at / PANEL] + column, stride,
                        smaller(PANEL, chunk->count - at));
        EACH(row, rows) EACH(vector, vectors) store(tile->mixed[row] + column + vector * LANES, sums[row][vector]);
    }
}

/* The chunk of keys from `first` on. Blocks that lie before every query's window are not read. */
static void meet_keys(const AttentionTask *task, const Span *span, int64_t kv_head, QueryTile *tile, int64_t first) {
    Chunk chunk;
    chunk.first = greater(first, tile->first_key[0] / PANEL * PANEL);
    chunk.count = smaller(first + CHUNK, tile->end_key[tile->rows - 1]) - chunk.first;
    if (chunk.count <= 0) return;
    const int32_t *table = task->block_table + span->first_block + chunk.first / PANEL;
    for (int64_t index = 0; index < count_of(chunk.count, PANEL); index++) {
        chunk.keys[index] = key_block(task, table[index], kv_head);
        chunk.values[index] = value_block(task, table[index], kv_head);
    }
    chunk.is_cold = span->length == 1;
#define SCORE(rows) score_chunk(rows, task, tile, &chunk)
#define MIX(rows) mix_chunk(rows, task, tile, &chunk)
    WITH_CONSTANT_ROWS(tile->rows, FLOAT_TILE_ROWS, SCORE)
    for (int row = 0; row < tile->rows; row++) soften(task, tile, row, &chunk);
    WITH_CONSTANT_ROWS(tile->rows, FLOAT_TILE_ROWS, MIX)
}

/* A span's queries for one key head are numbered token by token. */
static void open_tile(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first_query,
                      QueryTile *tile) {
    int64_t sharing = task->heads / task->kv_heads;
    tile->rows = smaller(FLOAT_TILE_ROWS, span->length * sharing - first_query);
    for (int row = 0; row < tile->rows; row++) {
        int64_t token = (first_query + row) / sharing, head = kv_head * sharing + (first_query + row) % sharing;
        rotate(task, span->first_row + token, head, 1 / sqrtf(task->head_size), tile->queries[row]);
        memset(tile->mixed[row], 0, value_stride(task) * sizeof(float));
        tile->peak[row] = -FLT_MAX; /* finite, as a chunk may hold no key that this query sees */
        tile->total[row] = 0;
        tile->end_key[row] = span->start + (task->causal ? token + 1 : span->length);
        tile->first_key[row] = greater(tile->end_key[row] - task->window, 0);
        tile->results[row] = task->result + ((span->first_row + token) * task->heads + head) * task->head_size;
    }
}

static void close_tile(const AttentionTask *task, const QueryTile *tile) {
    for (int row = 0; row < tile->rows; row++)
        for (int64_t at = 0; at < task->head_size; at += LANES)
            store_first(tile->results[row] + at, load(tile->mixed[row] + at) / tile->total[row], task->head_size - at);
}

static void attend(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first_query) {
    int64_t queries = smaller(BAND_ROWS, span->length * (task->heads / task->kv_heads) - first_query);
    QueryTile band[BAND_TILES], *last = band + (queries - 1) / FLOAT_TILE_ROWS;
    for (QueryTile *tile = band; tile <= last; tile++)
        open_tile(task, span, kv_head, first_query + (tile - band) * FLOAT_TILE_ROWS, tile);
    for (int64_t first = band->first_key[0] / CHUNK * CHUNK; first < last->end_key[last->rows - 1]; first += CHUNK)
        for (QueryTile *tile = band; tile <= last; tile++) meet_keys(task, span, kv_head, tile, first);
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
