/* Products of many rows with weights that need work before they are multiplied. That is done once for a slab of the
 * panel, which stays in the first-level cache while all the tiles go by. */
#pragma once

#include "panels.h"

/* Up to so many rows unpack weights as they go. */
enum { CODED_ROWS = 2, INT16_ROWS = 20, BFLOAT16_ROWS = 96 };

/* Only AVX-512 shifts each 16-bit lane by its own count, so packing.py chooses SHIFTED for nothing else. */
enum { HAS_SHIFTS = LANES == 16 };

/* Restoring a panel costs more than reading rows from afar, so its blocks of rows are large. */
enum { RESTORED_BLOCK_TILES = 264 / FLOAT_TILE_ROWS };

static bool restores(const LinearTask *task) {
    switch (task->format) {
    case FLOAT_CODED: return task->rows > CODED_ROWS;
    case BFLOAT16: return task->rows > BFLOAT16_ROWS;
    case INT16: return HAS_SPARE_ADDERS && task->rows > INT16_ROWS;
    case SHIFTED: return !HAS_SHIFTS || task->rows > INT16_ROWS;
    default: return false;
    }
}

/* Adds a slab's groups to result: [rows][PANEL]. It prefetches `later`, the inputs of the next call. */
INLINE void add_slab(int rows, const float *inputs, const float *later, const Float32Weights *slab, int64_t groups,
                     float *result) {
    enum { GROUP_FLOATS = FLOAT_TILE_ROWS * GROUP, LINE_FLOATS = CACHE_LINE / sizeof(float) };
    const int vectors = VECTORS_FOR(rows), lines = GROUP_FLOATS / LINE_FLOATS * vectors / PANEL_VECTORS;
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        Tile sums;
        EACH(row, rows) EACH(vector, vectors) sums[row][vector] = load(result + row * PANEL + column + vector * LANES);
        for (int64_t group = 0; group < groups; group++, later += lines * LINE_FLOATS) {
            EACH(line, lines) __builtin_prefetch(later + line * LINE_FLOATS);
            add_float32(rows, vectors, sums, inputs + group * GROUP_FLOATS, GROUP, slab[group].values[0] + column,
                        PANEL, GROUP);
        }
        EACH(row, rows) EACH(vector, vectors) store(result + row * PANEL + column + vector * LANES, sums[row][vector]);
    }
}

static void restore(Format format, const void *pack, const Levels *levels, Float32Weights *to) {
    if (format == BFLOAT16)
        restore_bfloat16(pack, to);
    else
        restore_coded(pack, levels, to);
}

OUT_OF_LINE void multiply_float_slabs(const LinearTask *task, const Prepared *prepared, int64_t first_tile,
                                      int64_t end_tile, int64_t index) {
    _Alignas(CACHE_LINE) float sums[RESTORED_BLOCK_TILES][FLOAT_TILE_ROWS * PANEL];
    _Alignas(CACHE_LINE) Float32Weights slab[STREAMS];
    Panel panel = find_panel(task, prepared, index);
    int64_t tiles = end_tile - first_tile, stride = tile_bytes(prepared);
    int64_t step = count_of(packed_bytes(task->format), tiles), group_bytes = sizeof(float[FLOAT_TILE_ROWS][GROUP]);
    memset(sums, 0, tiles * sizeof *sums);
    for (int64_t first = 0; first < prepared->groups; first += STREAMS) {
        int64_t groups = smaller(STREAMS, prepared->groups - first);
        Upcoming weights[STREAMS];
        EACH(at, STREAMS) weights[at] = (Upcoming){pack_of(&panel, task->format, first + STREAMS + at), step};
        for (int64_t at = 0; at < groups; at++)
            restore(task->format, pack_of(&panel, task->format, first + at), &prepared->levels, slab + at);
        const char *start = prepared->bytes + first_tile * stride + first * group_bytes;
        for (int64_t tile = 0; tile < tiles; tile++) {
            int64_t first_row = (first_tile + tile) * prepared->filled_rows;
            int64_t rows = smaller(prepared->filled_rows, task->rows - first_row);
            const char *inputs = start + tile * stride;
            const char *later = tile + 1 < tiles ? inputs + stride : start + groups * group_bytes;
            bool is_last = first + groups == prepared->groups;
            EACH(at, STREAMS) prefetch_step(weights + at);
            if (is_last) prefetch_results(task, first_row, rows, index);
#define ADD_SLAB(rows) add_slab(rows, (const float *)inputs, (const float *)later, slab, groups, sums[tile])
            WITH_CONSTANT_ROWS(rows, FLOAT_TILE_ROWS, ADD_SLAB)
            if (is_last) store_panel(task, sums[tile], first_row, rows, index);
        }
    }
}

/* One segment of a panel. */
typedef struct {
    _Alignas(CACHE_LINE) Int16Weights packs[SEGMENT];
    int32_t surplus[PANEL]; /* the columns' part of that of `add_crossed_products` */
    const uint16_t *scales;
    int64_t first, groups;
} Int16Slab;

INLINE void fill_slab(Format format, const Panel *panel, Int16Slab *slab) {
    Ints surplus[2][PANEL_VECTORS] = {0}; /* two sums, to hide the additions' latency */
    for (int64_t group = 0; group < slab->groups; group++) {
        const void *pack = pack_of(panel, format, slab->first + group);
        EACH(quarter, GROUP / 8) EACH(vector, PANEL_VECTORS) {
            Ints lines[4];
            EACH(at, 4) lines[at] = int16_line(format, pack, 4 * quarter + at, vector * LANES);
            EACH(at, 4) memcpy(slab->packs[group].values[4 * quarter + at][vector * LANES], lines + at, sizeof *lines);
            if (HAS_SPARE_ADDERS) EACH(half, 2)
                surplus[half][vector] = add_pair_products(surplus[half][vector], lines[2 * half], lines[2 * half + 1]);
        }
    }
    EACH(vector, PANEL_VECTORS)
        store((float *)slab->surplus + vector * LANES, (Floats)((Words)surplus[0][vector] + (Words)surplus[1][vector]));
}

/* inputs: [groups][FLOAT_TILE_ROWS][GROUP / 2] pairs. result: [rows][PANEL]. It prefetches the inputs of the next
 * call, which lie `later` bytes on. */
INLINE void add_int16_rows(int rows, const int32_t *inputs, const SegmentInputs *segment, const Int16Slab *slab,
                           const Panel *panel, int64_t later, float *result) {
    enum { WORDS = GROUP / 2 };
    const int vectors = VECTORS_FOR(rows);
    const int64_t stride = count_of(panel->share, WORDS / 2);
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        IntTile dots;
        EACH(row, rows) EACH(vector, vectors) {
            Words opening = (uint32_t)segment[row].opening - (Words)load(slab->surplus + column + vector * LANES);
            dots[row][vector] = is_crossed(row) ? (Ints)opening : splat_int(0);
        }
        uint64_t group = 0;
        do {
            const int32_t *own = inputs + group * FLOAT_TILE_ROWS * WORDS;
            const char *weights = upcoming_of(panel, group) + panel->ahead, *next = (const char *)own + later;
            EACH(half, 2) if (panel->results && 2 * group + half < (uint64_t)rows)
                prefetch_result(panel->results + (2 * group + half) * panel->result_stride);
            EACH(pair, WORDS / 2) {
                __builtin_prefetch(weights + pair * stride);
                EACH(row, rows) if (row % (WORDS / 2) == pair) __builtin_prefetch(next + row * sizeof(int32_t[WORDS]));
                add_two_pairs(rows, vectors, dots, own + 2 * pair, WORDS, slab->packs[group].values[2 * pair][column]);
            }
        } while (++group < (uint64_t)slab->groups);
        close_segment(rows, vectors, dots, segment, slab->scales + column, slab->first == 0, result + column);
    }
}

OUT_OF_LINE void add_int16_slab(int64_t rows, const int32_t *inputs, const SegmentInputs *segment,
                                const Int16Slab *slab, const Panel *panel, int64_t later, float *result) {
#define ADD_INT16_ROWS(rows) add_int16_rows(rows, inputs, segment, slab, panel, later, result)
    WITH_CONSTANT_ROWS(rows, FLOAT_TILE_ROWS, ADD_INT16_ROWS)
}

/* Between them, the tiles prefetch the slab after the next. */
OUT_OF_LINE void multiply_int16_slabs(const LinearTask *task, const Prepared *prepared, int64_t first_tile,
                                      int64_t end_tile, int64_t index) {
    _Alignas(CACHE_LINE) float sums[RESTORED_BLOCK_TILES][FLOAT_TILE_ROWS * PANEL];
    Int16Slab slab;
    Panel panel = find_panel(task, prepared, index);
    int64_t tiles = end_tile - first_tile, size = packed_bytes(task->format);
    int64_t group_bytes = sizeof(int16_t[FLOAT_TILE_ROWS][GROUP]);
    panel.share = count_of(size, tiles), panel.result_stride = task->outputs;
    for (slab.first = 0; slab.first < prepared->groups; slab.first += SEGMENT) {
        slab.groups = smaller(SEGMENT, prepared->groups - slab.first);
        slab.scales = panel.scales + slab.first / SEGMENT * PANEL;
        __builtin_prefetch(slab.scales + SCALES_LEAD * PANEL, 0, 2);
        task->format == INT16 ? fill_slab(INT16, &panel, &slab) : fill_slab(SHIFTED, &panel, &slab);
        bool is_last = slab.first + slab.groups == prepared->groups;
        panel.ahead = (slab.first + 2 * SEGMENT) / STREAMS * size;
        for (int64_t tile = 0; tile < tiles; tile++, panel.ahead += panel.share * count_of(slab.groups, STREAMS)) {
            int64_t first_row = (first_tile + tile) * prepared->filled_rows;
            int64_t rows = smaller(prepared->filled_rows, task->rows - first_row);
            const char *own = prepared->bytes + (first_tile + tile) * tile_bytes(prepared);
            const SegmentInputs *segments = (const SegmentInputs *)(own + number_bytes(prepared));
            int64_t back = (is_last ? -slab.first : SEGMENT) * group_bytes - tile * tile_bytes(prepared);
            int64_t later = tile + 1 < tiles ? tile_bytes(prepared) : back;
            if (is_last && task->routing.experts)
                prefetch_results(task, first_row, rows, index);
            else if (is_last)
                panel.results = task->result + first_row * task->outputs + index * PANEL;
            add_int16_slab(rows, (const int32_t *)(own + slab.first * group_bytes),
                           segments + slab.first / SEGMENT * FLOAT_TILE_ROWS, &slab, &panel, later, sums[tile]);
            if (is_last) store_panel(task, sums[tile], first_row, rows, index);
        }
    }
}
