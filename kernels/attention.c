/* Attention over paged keys and values: store the new ones, then let every query see its sequence.
 *
 * The queries that share a key head are taken a tile at a time, and meet the keys in chunks with a running
 * softmax. Chunks start at fixed positions and a hidden key adds exactly zero, so a query's result does not
 * depend on its tile. */

#include <float.h>
#include <math.h>

#include "tiles.h"

enum { CHUNK = 8 * PANEL };

typedef struct {
    _Alignas(64) float queries[FLOAT_TILE_ROWS][MAX_HEAD_SIZE];
    _Alignas(64) float scores[FLOAT_TILE_ROWS][CHUNK];
    _Alignas(64) float mixed[FLOAT_TILE_ROWS][MAX_HEAD_SIZE]; /* weighted values, not yet divided by `total` */
    float peak[FLOAT_TILE_ROWS], total[FLOAT_TILE_ROWS];
    int64_t first_key[FLOAT_TILE_ROWS], end_key[FLOAT_TILE_ROWS]; /* those that the query sees */
    const int32_t *blocks;
    int64_t kv_head;
} QueryTile;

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

static void store_keys_and_values(const AttentionTask *task, const Span *span, int64_t kv_head) {
    int64_t size = task->head_size, stride = value_stride(task);
    for (int64_t index = 0; index < span->length; index++) {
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

INLINE void score_chunk(int rows, const AttentionTask *task, QueryTile *tile, int64_t first, int64_t count) {
    const int vectors = VECTORS_FOR(rows);
    for (int64_t at = 0; at < count; at += vectors * LANES) {
        const float *keys = key_block(task, tile->blocks[(first + at) / PANEL], tile->kv_head) + at % PANEL;
        Tile sums;
        clear_tile(rows, vectors, sums);
        add_float32(rows, vectors, sums, tile->queries[0], MAX_HEAD_SIZE, keys, PANEL, task->head_size);
        EACH(row, rows) EACH(vector, vectors) store(tile->scores[row] + at + vector * LANES, sums[row][vector]);
    }
}

/* Turns one row's scores into weights, and rescales what it has gathered if they hold a new peak. */
static void soften(const AttentionTask *task, QueryTile *tile, int row, int64_t first, int64_t count) {
    float *scores = tile->scores[row];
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
INLINE void mix_chunk(int rows, const AttentionTask *task, QueryTile *tile, int64_t first, int64_t count) {
    const int vectors = VECTORS_FOR(rows);
    int64_t stride = value_stride(task);
    for (int64_t column = 0; column < stride; column += vectors * LANES) {
        Tile sums;
        EACH(row, rows) EACH(vector, vectors) sums[row][vector] = load(tile->mixed[row] + column + vector * LANES);
        for (int64_t at = 0; at < count; at += PANEL) {
            const float *values = value_block(task, tile->blocks[(first + at) / PANEL], tile->kv_head) + column;
            add_float32(rows, vectors, sums, tile->scores[0] + at, CHUNK, values, stride, smaller(PANEL, count - at));
        }
        EACH(row, rows) EACH(vector, vectors) store(tile->mixed[row] + column + vector * LANES, sums[row][vector]);
    }
}

/* Blocks that lie before every query's window are not read. */
static void meet_keys(const AttentionTask *task, QueryTile *tile, int rows, int64_t oldest, int64_t end) {
    for (int64_t first = oldest / PANEL * PANEL, count; first < end; first += count) {
        count = smaller(CHUNK - first % CHUNK, end - first);
#define SCORE(rows) score_chunk(rows, task, tile, first, count)
#define MIX(rows) mix_chunk(rows, task, tile, first, count)
        WITH_CONSTANT_ROWS(rows, FLOAT_TILE_ROWS, SCORE)
        for (int row = 0; row < rows; row++) soften(task, tile, row, first, count);
        WITH_CONSTANT_ROWS(rows, FLOAT_TILE_ROWS, MIX)
    }
}

/* A span's queries for one key head are numbered token by token; this takes a tile of them. */
static void attend(const AttentionTask *task, const Span *span, int64_t kv_head, int64_t first_query) {
    int64_t sharing = task->heads / task->kv_heads;
    int rows = smaller(FLOAT_TILE_ROWS, span->length * sharing - first_query);
    float *results[FLOAT_TILE_ROWS];
    int64_t oldest = INT64_MAX, end = 0;
    QueryTile tile;
    tile.blocks = task->block_table + span->first_block;
    tile.kv_head = kv_head;
    for (int row = 0; row < rows; row++) {
        int64_t token = (first_query + row) / sharing, head = kv_head * sharing + (first_query + row) % sharing;
        rotate(task, span->first_row + token, head, 1 / sqrtf(task->head_size), tile.queries[row]);
        memset(tile.mixed[row], 0, value_stride(task) * sizeof(float));
        tile.peak[row] = -FLT_MAX; /* finite, as a chunk may hold no key that this query sees */
        tile.total[row] = 0;
        end = tile.end_key[row] = span->start + (task->causal ? token + 1 : span->length);
        tile.first_key[row] = end - smaller(task->window, end);
        oldest = smaller(oldest, tile.first_key[row]);
        results[row] = task->result + ((span->first_row + token) * task->heads + head) * task->head_size;
    }
    meet_keys(task, &tile, rows, oldest, end);
    for (int row = 0; row < rows; row++)
        for (int64_t at = 0; at < task->head_size; at += LANES)
            store_first(results[row] + at, load(tile.mixed[row] + at) / tile.total[row], task->head_size - at);
}

void KERNEL(attention)(const AttentionTask *task, int threads) {
    int64_t sharing = task->heads / task->kv_heads;
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(dynamic)
        for (int64_t item = 0; item < task->span_count * task->kv_heads; item++)
            store_keys_and_values(task, task->spans + item / task->kv_heads, item % task->kv_heads);
        for (const Span *span = task->spans; span < task->spans + task->span_count; span++) {
            int64_t tiles = count_of(span->length * sharing, FLOAT_TILE_ROWS);
#pragma omp for schedule(guided) nowait
            for (int64_t item = 0; item < task->kv_heads * tiles; item++)
                attend(task, span, item / tiles, item % tiles * FLOAT_TILE_ROWS);
        }
    }
}
