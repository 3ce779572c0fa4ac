/* Where a panel's weights lie, how they are prefetched, and where its results go. */
#pragma once

#include "prepared.h"

/* By how many segments a tile prefetches its scales. */
enum { SCALES_LEAD = 8 };

/* For each step of a tile. With AVX-512 every line needs its own, as unpacking leaves the CPU no room to look ahead;
 * and a Zen 5 draws more from memory when they ask for the first-level cache. */
enum { PREFETCHES = LANES == 16 ? 2 : 1, PREFETCH_LOCALITY = LANES == 16 ? 3 : 2 };

/* The packs of one panel. */
typedef struct {
    const char *streams[STREAMS]; /* where the first groups are; each later group follows the one STREAMS before */
    const uint16_t *scales;       /* [segments][PANEL], if the format has them */
    /* With segments, a tile multiplies these groups. For each it prefetches `share` bytes, from `ahead` on. */
    int64_t first_group, end_group;
    int64_t share, ahead;
    const float *results; /* it prefetches a row or two of these with each group: all at once would stall it */
    int64_t result_stride;
} Panel;

static Panel find_panel(const LinearTask *task, const Prepared *prepared, int64_t index) {
    int64_t stream = prepared->stream_bytes, size = packed_bytes(task->format);
    index += prepared->first_panel;
    const uint16_t *scales = (const uint16_t *)((const char *)task->weights + STREAMS * stream);
    Panel panel = {.scales = scales + index * prepared->segments * PANEL};
    EACH(group, STREAMS) {
        uint64_t pack = index * prepared->groups + group;
        panel.streams[group] = (const char *)task->weights + pack % STREAMS * stream + pack / STREAMS * size;
    }
    return panel;
}

INLINE const void *pack_of(const Panel *panel, Format format, uint64_t group) {
    return panel->streams[group % STREAMS] + group / STREAMS * packed_bytes(format);
}

INLINE int64_t stream_packs(const Prepared *prepared) { return count_of(prepared->groups, STREAMS); }

INLINE const char *upcoming_of(const Panel *panel, uint64_t group) {
    return panel->streams[group % STREAMS] + group / STREAMS * panel->share;
}

/* Returns the next place. */
INLINE const char *prefetch_weights(const char *place, int64_t stride) {
    EACH(turn, PREFETCHES) __builtin_prefetch(place, 0, PREFETCH_LOCALITY), place += stride;
    return place;
}

INLINE void prefetch_result(const float *row) {
    EACH(line, (int)sizeof(float[PANEL]) / CACHE_LINE) __builtin_prefetch((const char *)row + line * CACHE_LINE, 1);
}

/* Rows of the result lie too far apart for the CPU to foresee. */
INLINE void prefetch_results(const LinearTask *task, int64_t first_row, int64_t rows, int64_t panel) {
    for (int64_t row = first_row; row < first_row + rows; row++)
        prefetch_result(task->result + place_of(task, row) * task->outputs + panel * PANEL);
}

/* The task is read beforehand, as for all that the compiler knows each store might change it. */
INLINE void store_whole_panel(const LinearTask *task, const float *sums, int64_t first_row, int64_t rows, int64_t panel) {
    const int64_t stride = task->outputs;
    const float *residual = task->residual;
    float *result = task->result;
    Floats bias[PANEL_VECTORS];
    EACH(vector, PANEL_VECTORS) bias[vector] = task->bias ? load(task->bias + panel * PANEL + vector * LANES) : splat(0);
    for (int64_t at = first_row * stride + panel * PANEL; rows--; at += stride, sums += PANEL) EACH(vector, PANEL_VECTORS) {
        Floats value = load(sums + vector * LANES) + bias[vector];
        store(result + at + vector * LANES, residual ? value + load(residual + at + vector * LANES) : value);
    }
}

/* sums: [rows][PANEL] */
static void store_panel(const LinearTask *task, float *sums, int64_t first_row, int64_t rows, int64_t panel) {
    apply_affine(task, sums, first_row, rows, panel);
    if (!task->routing.order && (panel + 1) * PANEL <= task->outputs) {
        store_whole_panel(task, sums, first_row, rows, panel);
        return;
    }
    EACH(vector, PANEL_VECTORS) {
        int64_t column = panel * PANEL + vector * LANES, left = task->outputs - column;
        Floats bias = task->bias ? load_first(task->bias + column, left) : splat(0);
        for (int64_t row = 0; row < rows; row++) {
            int64_t at = place_of(task, first_row + row) * task->outputs + column;
            Floats value = load(sums + row * PANEL + vector * LANES) + bias;
            if (task->residual) value += load_first(task->residual + at, left);
            store_first(task->result + at, value, left);
        }
    }
}
