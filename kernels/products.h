/* The second stage of a product: a block of prepared rows times a panel of weights. */
#pragma once

#include "slabs.h"

/* The prepared rows that meet one panel after another should stay in the second-level cache. */
enum { ROW_BLOCK_BYTES = FLOAT_TILE_ROWS > 8 ? 256 * 1024 : 128 * 1024, MIN_ROW_BLOCK_TILES = 4 };

/* How far ahead, in each stream, a lone tile prefetches, and two that take turns. */
enum { LONE_LEAD_BYTES = LANES == 16 ? 2048 : 4096, PAIR_LEAD_BYTES = 4608 };

enum { ITEMS_PER_THREAD = 4 };

/* What a tile prefetches. A round is one pack from each stream, for the columns that are in registers. */
typedef struct {
    Upcoming weights[STREAMS], updates;
} Errands;

INLINE void run_errands(Errands *errands, uint64_t group) {
    if (!errands || group % STREAMS) return;
    EACH(stream, STREAMS) prefetch_step(errands->weights + stream);
    prefetch_step(&errands->updates);
}

INLINE void multiply_segments(Format format, int rows, const void *inputs, const Panel *panel, const Prepared *prepared,
                              Errands *errands, float *result) {
    const uint64_t groups = panel->end_group;
    const int vectors = VECTORS_FOR(rows), words = steps_in_group(format);
    const int64_t stride = count_of(panel->share, PREFETCHES * words * (PANEL_VECTORS / vectors));
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        const int64_t ahead = panel->ahead + column / (vectors * LANES) * PREFETCHES * words * stride;
        const SegmentInputs *segment = (const SegmentInputs *)((const char *)inputs + number_bytes(prepared));
        segment += panel->first_group / SEGMENT * FLOAT_TILE_ROWS;
        for (uint64_t first = panel->first_group; first < groups; first += SEGMENT, segment += FLOAT_TILE_ROWS) {
            if (errands) prefetch_step(&errands->updates), prefetch_step(&errands->updates);
            const uint16_t *scales = panel->scales + first / SEGMENT * PANEL + column;
            __builtin_prefetch(scales + SCALES_LEAD * PANEL, 0, 2);
            IntTile dots;
            EACH(row, rows) EACH(vector, vectors)
                dots[row][vector] = splat_int(takes_int16_rows(format) ? 0 : segment[row].opening);
            uint64_t group = first, end = smaller(first + SEGMENT, groups);
            do {
                const int32_t *own = (const int32_t *)inputs + group * FLOAT_TILE_ROWS * words;
                const char *pack = pack_of(panel, format, group), *later = upcoming_of(panel, group) + ahead;
                if (rows > 1 && group < (uint64_t)rows) prefetch_result(panel->results + group * panel->result_stride);
                EACH(step, words) {
                    later = prefetch_weights(later, stride);
                    add_segment_step(format, rows, vectors, dots, own, pack, step, column);
                }
            } while (++group < end);
            close_segment(rows, vectors, dots, segment, scales, first == 0, result + column);
        }
    }
}

INLINE void multiply_groups(Format format, int rows, const void *inputs, const Panel *panel, const Prepared *prepared,
                            Errands *errands, float *result) {
    const uint64_t groups = prepared->groups;
    const int vectors = VECTORS_FOR(rows);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Tile sums;
        clear_tile(rows, vectors, sums);
        for (uint64_t group = 0; group < groups; group++) {
            run_errands(errands, group);
            const Int8Inputs *bytes = (const Int8Inputs *)inputs + group * INT8_TILE_ROWS;
            const float *floats = (const float *)inputs + group * FLOAT_TILE_ROWS * GROUP;
            const void *weights = pack_of(panel, format, group);
            if (format == INT8)
                add_int8(rows, vectors, sums, bytes, weights, column);
            else if (format == INT4 || format == BYTE_CODED)
                add_int4(format, rows, vectors, sums, bytes, weights, &prepared->levels, column);
            else if (format == FLOAT_CODED)
                add_coded(rows, vectors, sums, floats, weights, &prepared->levels, column);
            else if (format == BFLOAT16)
                add_bfloat16(rows, vectors, sums, floats, weights, column);
            else
                add_float32(rows, vectors, sums, floats, GROUP, (const float *)weights + column, PANEL, GROUP);
        }
        EACH(row, rows) EACH(vector, vectors) store(result + row * PANEL + column + vector * LANES, sums[row][vector]);
    }
}

typedef void TileProduct(int64_t rows, const void *inputs, const Panel *panel, const Prepared *prepared,
                         Errands *errands, float *sums);

/* A function for each format: in one, the compiler would share out registers between all their loops. */
#define MULTIPLY(rows) \
    (has_segments(format) ? multiply_segments(format, rows, inputs, panel, prepared, errands, sums) \
                          : multiply_groups(format, rows, inputs, panel, prepared, errands, sums))
#define TILE_PRODUCT(name, own_format, most_rows) \
    static void name(int64_t rows, const void *inputs, const Panel *panel, const Prepared *prepared, \
                     Errands *errands, float *sums) { \
        const Format format = own_format; \
        WITH_CONSTANT_ROWS(rows, most_rows, MULTIPLY) \
    }

TILE_PRODUCT(by_float32, FLOAT32, FLOAT_TILE_ROWS)
TILE_PRODUCT(by_bfloat16, BFLOAT16, FLOAT_TILE_ROWS)
TILE_PRODUCT(by_int8, INT8, INT8_TILE_ROWS)
TILE_PRODUCT(by_int4, INT4, INT8_TILE_ROWS)
TILE_PRODUCT(by_byte_coded, BYTE_CODED, INT8_TILE_ROWS)
TILE_PRODUCT(by_float_coded, FLOAT_CODED, CODED_ROWS)
TILE_PRODUCT(by_int16, INT16, FLOAT_TILE_ROWS)
TILE_PRODUCT(by_shifted, SHIFTED, HAS_SHIFTS * FLOAT_TILE_ROWS)
TILE_PRODUCT(by_rotated_int8, ROTATED_INT8, FLOAT_TILE_ROWS)

static TileProduct *const products[FORMAT_COUNT] = {
    [FLOAT32] = by_float32, [BFLOAT16] = by_bfloat16,     [INT8] = by_int8,
    [INT4] = by_int4,       [BYTE_CODED] = by_byte_coded, [FLOAT_CODED] = by_float_coded,
    [INT16] = by_int16,     [ROTATED_INT8] = by_rotated_int8, [SHIFTED] = by_shifted,
};

static void add_outliers(const Outliers *outliers, const Panel *panel, float *sums) {
    for (const OutlyingGroup *own = outliers->groups; own < outliers->groups + outliers->count; own++)
        add_outlier(own, pack_of(panel, ROTATED_INT8, own->group), panel->scales + own->group / SEGMENT * PANEL,
                    sums + own->row * PANEL);
}

/* Of several tiles, each prefetches its part of the next panel. Just two, of bytes with AVX-512, take turns
 * a segment at a time: the second then finds the weights in the first-level cache. */
static void multiply_panel(const LinearTask *task, const Prepared *prepared, int64_t first_tile, int64_t end_tile,
                           int64_t index) {
    Panel panel = find_panel(task, prepared, index);
    int64_t rounds = stream_packs(prepared) * (PANEL_VECTORS / VECTORS_FOR(prepared->filled_rows));
    int64_t tiles = end_tile - first_tile, span = stream_packs(prepared) * packed_bytes(task->format);
    int64_t parts = count_of(task->outputs, PANEL) * prepared->tiles;
    bool take_turns = LANES == 16 && tiles == 2 && task->format == ROTATED_INT8 && !task->update_count;
    int64_t lead = tiles == 1 ? LONE_LEAD_BYTES : take_turns ? PAIR_LEAD_BYTES : span;
    panel.share = count_of(packed_bytes(task->format), tiles);
    panel.result_stride = has_segments(task->format) && !task->routing.experts ? task->outputs : 0;
    Errands errands = {0};
    EACH(at, STREAMS) errands.weights[at] = (Upcoming){panel.streams[at] + span, count_of(span, tiles * rounds)};
    _Alignas(CACHE_LINE) float both[2][FLOAT_TILE_ROWS * PANEL];
    for (; panel.first_group < prepared->groups; panel.first_group = panel.end_group) {
        panel.end_group = take_turns ? smaller(panel.first_group + SEGMENT, prepared->groups) : prepared->groups;
        panel.ahead = lead + panel.first_group / STREAMS * panel.share;
        for (int64_t tile = first_tile; tile < end_tile; tile++) {
            int64_t first_row = tile * prepared->filled_rows;
            int64_t rows = smaller(prepared->filled_rows, task->rows - first_row);
            if (task->update_count)
                errands.updates = part_of_updates(task, index * prepared->tiles + tile, parts, rounds);
            float *sums = both[take_turns ? tile - first_tile : 0];
            const char *inputs = prepared->bytes + tile * tile_bytes(prepared);
            panel.results = task->result + first_row * task->outputs + index * PANEL;
            if (tiles > 1 && !panel.result_stride && !panel.first_group) prefetch_results(task, first_row, rows, index);
            products[task->format](rows, inputs, &panel, prepared, tiles > 1 ? &errands : NULL, sums);
            panel.ahead += panel.share * count_of(panel.end_group - panel.first_group, STREAMS);
            if (panel.end_group < prepared->groups) continue;
            if (prepared->outliers) add_outliers(prepared->outliers + tile, &panel, sums);
            store_panel(task, sums, first_row, rows, index);
        }
    }
}

static int64_t count_row_blocks(const LinearTask *task, const Prepared *prepared, int threads) {
    int64_t tiles = prepared->tiles;
    if (!restores(task)) return count_of(tiles, greater(ROW_BLOCK_BYTES / tile_bytes(prepared), MIN_ROW_BLOCK_TILES));
    int64_t enough_for_all = count_of(ITEMS_PER_THREAD * threads, count_of(task->outputs, PANEL));
    return greater(count_of(tiles, RESTORED_BLOCK_TILES), smaller(enough_for_all, tiles / MIN_ROW_BLOCK_TILES));
}

/* An item is one of the blocks of rows times a panel. */
static void multiply_item(const LinearTask *task, const Prepared *prepared, int64_t blocks, int64_t item) {
    int64_t panels = count_of(task->outputs, PANEL), block = item / panels, panel = item % panels;
    int64_t first_tile = block * prepared->tiles / blocks, end_tile = (block + 1) * prepared->tiles / blocks;
    if (!restores(task))
        multiply_panel(task, prepared, first_tile, end_tile, panel);
    else if (takes_int16_rows(task->format))
        multiply_int16_slabs(task, prepared, first_tile, end_tile, panel);
    else
        multiply_float_slabs(task, prepared, first_tile, end_tile, panel);
}
