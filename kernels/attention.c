/* Attention over paged keys and values: store the new ones, then let every query see its sequence.
 *
 * The queries that share a key head are taken a band of tiles at a time, and meet the keys in chunks with a
 * running softmax. Chunks start at fixed positions and a hidden key adds exactly zero, so a query's result does
 * not depend on its tile. */

#include "softmax.h"
#include "team.h"

/* A chunk is read from afar once for a band, and then is at hand for all its tiles. */
enum { BAND_ROWS = 96, BAND_TILES = BAND_ROWS / TILE_ROWS };

/* A span's queries for one key head are numbered token by token. */
typedef struct {
    int64_t token, head, sharing;
} Query;

INLINE Query query_of(const AttentionTask *task, const Piece *piece, int64_t index) {
    int64_t sharing = task->heads / task->kv_heads, number = piece->first + index;
    return (Query){number / sharing, piece->kv_head * sharing + number % sharing, sharing};
}

INLINE Query query_after(const Piece *piece, Query query) {
    if (++query.head == (piece->kv_head + 1) * query.sharing) query.head -= query.sharing, query.token++;
    return query;
}

INLINE int64_t first_key_of(const AttentionTask *task, const Span *span, int64_t token) {
    return greater(span->start + token + 1 - task->window, 0);
}

INLINE int64_t end_key_of(const AttentionTask *task, const Span *span, int64_t token) {
    return smaller(span->start + token + 1 + (task->causal ? 0 : task->lookahead), span->key_count);
}

/* Positions that a band reads, from the start of a block. Blocks that lie before every query's window are not read. */
typedef struct {
    const Piece *piece;
    int64_t first, end;
} Keys;

INLINE Keys keys_of(const AttentionTask *task, const Piece *piece) {
    return (Keys){piece, first_key_of(task, piece->span, query_of(task, piece, 0).token) / PANEL * PANEL,
                  end_key_of(task, piece->span, query_of(task, piece, piece->count - 1).token)};
}

/* `next` is what will be read after this chunk. */
static void open_chunk(const AttentionTask *task, Keys keys, Keys next, int64_t first_key, Chunk *chunk) {
    const Span *span = keys.piece->span;
    int64_t first = greater(keys.first - first_key, 0), end = smaller(keys.end - first_key, CHUNK);
    chunk->first_key = first_key;
    chunk->written = span->key_count - first_key;
    for (int64_t at = first; at < end; at += PANEL) {
        int64_t block = block_at(task, span, first_key + at);
        int64_t next_block = block_at(task, next.piece->span, smaller(next.first + at - first, next.end - 1));
        chunk->keys[at / PANEL] = key_block(task, block, keys.piece->kv_head);
        chunk->values[at / PANEL] = value_block(task, block, keys.piece->kv_head);
        chunk->next_keys[at / PANEL] = key_block(task, next_block, next.piece->kv_head);
        chunk->next_values[at / PANEL] = value_block(task, next_block, next.piece->kv_head);
        if (!is_rounded(task)) continue;
        prefetch_floats(chunk->next_keys[at / PANEL] + (key_lines(task) - 2) * PANEL, 2 * PANEL);
        EACH(vector, PANEL_VECTORS) {
            int64_t from = at + vector * LANES;
            Floats unscale = power_of_two(-load(value_logs(task, chunk, from)), false);
            store(chunk->unscale + from, keep_first(unscale, end - from, 0));
        }
    }
    if (!HAS_SPARE_ADDERS || !chunk->is_shared) return;
    for (int64_t block = first / PANEL; task->key_packing == 2 && block * PANEL < end; block++)
        sum_column_surplus(chunk->key_surplus + block * PANEL, NULL, chunk->keys[block], key_words(task));
    if (task->value_packing != 2) return;
    memset(chunk->value_surplus[first / PANEL], 0, padded_size(task) * sizeof(int32_t));
    for (int64_t block = first / PANEL; block * PANEL < end; block++)
        for (int64_t column = 0; column < task->head_size; column += PANEL)
            sum_column_surplus(chunk->value_surplus[block + 1] + column, chunk->value_surplus[block] + column,
                               chunk->values[block] + column / 2 * PANEL, PANEL / 2);
}

INLINE void open_tile(const AttentionTask *task, const Piece *piece, int64_t first, QueryTile *tile) {
    const Span *span = piece->span;
    tile->rows = smaller(TILE_ROWS, piece->count - first);
    for (int row = 0; row < ROW_LANES; row++) tile->peak[row] = -FLT_MAX;
    EACH(row, TILE_ROWS) tile->totals[row] = splat(0);
    Query query = query_of(task, piece, first);
    for (int row = 0; row < tile->rows; row++, query = query_after(piece, query)) {
        int64_t source = span->first_row + query.token;
        rotate(task, source, query.head, task->scale * LOG2_E, tile->queries.rows[row]);
        memset(tile->mixed[row], 0, padded_size(task) * sizeof(float));
        if (task->sinks) tile->sink[row] = task->sinks[query.head] * LOG2_E;
        tile->position[row] = span->start + query.token, tile->head[row] = query.head;
        tile->first_key[row] = first_key_of(task, span, query.token);
        tile->end_key[row] = end_key_of(task, span, query.token);
        tile->results[row] = task->result + (source * task->heads + query.head) * task->head_size;
    }
    if (is_rounded(task)) round_heads(task, &tile->queries, tile->rows, task->key_packing, key_peak(task->key_packing));
    if (task->key_packing == 4) sum_offset_surplus(tile, key_words(task));
    if (HAS_SPARE_ADDERS && task->key_packing == 2 && tile->rows == TILE_ROWS)
        sum_row_surplus(tile->surplus, tile->queries.rows[0], HEAD_STRIDE, 0, padded_size(task) / 2);
}

INLINE void close_tile(const AttentionTask *task, QueryTile *tile) {
    float totals[ROW_LANES];
    fold_rows(FLOAT_SUM, tile->totals, totals);
    for (int row = 0; row < tile->rows; row++) {
        if (task->sinks) totals[row] += exp2f(tile->sink[row] - tile->peak[row]); /* if it overflows, the result is 0 */
        float *results = tile->results[row]; /* zeros for a query that sees no key, as in torch */
        float factor = totals[row] ? 1 / (weight_peak(task->value_packing) * totals[row]) : 0;
        for (int64_t at = 0, size = task->head_size; at < size; at += LANES)
            store_first(results + at, load(tile->mixed[row] + at) * factor, size - at);
    }
}

OUT_OF_LINE void open_band(const AttentionTask *task, const Piece *piece, QueryTile *band) {
#define OPEN_TILES(task) \
    for (int64_t first = 0; first < piece->count; first += TILE_ROWS) open_tile(task, piece, first, band++)
    WITH_CONSTANT_HEADS(task, OPEN_TILES)
}

OUT_OF_LINE void close_band(const AttentionTask *task, QueryTile *band, int64_t tiles) {
#define CLOSE_TILES(task) for (QueryTile *tile = band; tile < band + tiles; tile++) close_tile(task, tile)
    WITH_CONSTANT_HEADS(task, CLOSE_TILES)
}

INLINE void prefetch_queries(const AttentionTask *task, const Piece *piece, int64_t first) {
    Query query = query_of(task, piece, first);
    for (int64_t rows = smaller(TILE_ROWS, piece->count - first); rows > 0; rows--, query = query_after(piece, query))
        prefetch_head(task, piece->span->first_row + query.token, query.head);
}

static void attend(const AttentionTask *task, const Piece *piece, const Piece *next) {
    int64_t tiles = count_of(piece->count, TILE_ROWS);
    QueryTile band[BAND_TILES];
    Chunk chunk;
    Meeting meeting;
    Keys keys = keys_of(task, piece);
    chunk.is_shared = tiles > 1 && can_share(task);
    open_band(task, piece, band);
    for (int64_t first = keys.first / CHUNK * CHUNK; first < keys.end; first += CHUNK) {
        bool is_last = first + CHUNK >= keys.end;
        open_chunk(task, keys, is_last ? keys_of(task, next) : (Keys){piece, first + CHUNK, keys.end}, first, &chunk);
        for (QueryTile *tile = band; tile < band + tiles; tile++) {
            meeting.first = greater(tile->first_key[0] / PANEL * PANEL - first, 0);
            meeting.end = smaller(tile->end_key[tile->rows - 1] - first, CHUNK);
            if (meeting.first >= meeting.end) continue;
            if (is_last) prefetch_queries(task, next, (tile - band) * TILE_ROWS);
            score(task, tile, &chunk, &meeting);
            soften(task, tile, &chunk, &meeting);
            for (int row = 0; is_last && row < tile->rows; row++) prefetch_floats(tile->results[row], task->head_size);
            mix(task, tile, &chunk, &meeting);
        }
    }
    close_band(task, band, tiles);
}

/* `next` is the piece that this thread will probably take next. */
typedef void PieceWork(const AttentionTask *task, const Piece *piece, const Piece *next);

/* A stage. Each token has `units` for each key head, and a piece has up to `size` of them. */
INLINE void share_spans(const AttentionTask *task, Worker *worker, int64_t units, int64_t size, PieceWork *work) {
    int64_t pieces = 0;
    for (int64_t index = 0; index < task->span_count; index++)
        pieces += count_of(task->spans[index].length * units, size);
    SHARE_OUT(item, task->kv_heads * pieces, worker) {
        Piece both[2];
        EACH(later, 2) {
            const Span *span = task->spans;
            int64_t number = smaller(item + later, task->kv_heads * pieces - 1), piece = number % pieces;
            for (int64_t own; piece >= (own = count_of(span->length * units, size)); span++) piece -= own;
            int64_t first = piece * size;
            both[later] = (Piece){span, number / pieces, first, smaller(size, span->length * units - first)};
        }
        work(task, both, both + 1);
    }
}

void KERNEL(attention)(const AttentionTask *task, Worker *worker) {
    int64_t queries = 0;
    for (int64_t index = 0; index < task->span_count; index++) queries += task->spans[index].length * task->heads;
    /* With few bands, a thread would wait long for another's last one. */
    int64_t band_rows = queries < 16 * BAND_ROWS * worker->count ? BAND_ROWS / 2 : BAND_ROWS;
    if (stored_heads(task)) share_spans(task, worker, 1, PANEL, store_keys_and_values);
    if (query_heads(task)) share_spans(task, worker, task->heads / task->kv_heads, band_rows, attend);
}
