/* result = prologue(source) x (weights + an adapter's update) + bias + residual */

#include "fourbit.h"
#include "lowrank.h"
#include "segments.h"

/* The prepared rows that meet one panel after another should stay in the second-level cache. */
enum { ROW_BLOCK_BYTES = FLOAT_TILE_ROWS > 8 ? 256 * 1024 : 128 * 1024, MIN_ROW_BLOCK_TILES = 4 };

/* How far ahead of itself, in each stream, a lone tile prefetches; and by how many segments, any tile its scales. */
enum { LONE_LEAD_BYTES = 4096, SCALES_LEAD = 8 };

/* Up to so many rows turn weights into floats as they go; more share a restored panel. */
enum { CODED_ROWS = 2, BFLOAT16_ROWS = 96 };

/* Restoring a panel costs more than reading rows from afar, so its blocks of rows are large. */
enum { RESTORED_BLOCK_TILES = 264 / FLOAT_TILE_ROWS, ITEMS_PER_THREAD = 4 };

/* The rows after the prologue. A tile is [groups][tile_rows] of Int8Inputs or of GROUP numbers, and then, if the
 * format has segments, [segments][tile_rows] of SegmentInputs. */
typedef struct {
    char *bytes;
    int64_t tiles, groups, segments, tile_rows, group_bytes;
    int64_t filled_rows; /* of each tile but the last. Even tiles are quicker than full ones and a thin one. */
    int64_t first_panel, stream_bytes; /* of the weights; only an expert's begin after the first panel */
    Outliers *outliers;                /* for each tile, if the format is ROTATED_INT8 */
    AdaptedRows adapted;
    Levels levels;
} Prepared;

/* The packs of one panel. */
typedef struct {
    const char *streams[STREAMS]; /* where the first groups are; each later group follows the one STREAMS before */
    const uint16_t *scales;       /* [segments][PANEL], if the format has them */
    int64_t ahead, stride;        /* with segments, a step prefetches so far past its pack, and moves on so much */
} Panel;

/* What a tile prefetches. A round is one pack from each stream, for the columns that are in registers. */
typedef struct {
    Upcoming weights[STREAMS], updates;
} Errands;

INLINE const void *pack_of(const Panel *panel, Format format, uint64_t group) {
    return panel->streams[group % STREAMS] + group / STREAMS * packed_bytes(format);
}

INLINE int64_t stream_packs(const Prepared *prepared) { return count_of(prepared->groups, STREAMS); }

INLINE int64_t number_bytes(const Prepared *prepared) {
    return prepared->groups * prepared->tile_rows * prepared->group_bytes;
}

INLINE int64_t tile_bytes(const Prepared *prepared) {
    int64_t bytes = number_bytes(prepared) + prepared->segments * prepared->tile_rows * sizeof(SegmentInputs);
    return count_of(bytes, CACHE_LINE) * CACHE_LINE;
}

/* Where a row stands in the result. */
INLINE int64_t place_of(const LinearTask *task, int64_t row) {
    return task->routing.order ? task->routing.order[row] : row;
}

/* Each kind of work has a short loop of its own over a segment, as the CPU can then overlap several groups. */
OUT_OF_LINE void prepare_row(const LinearTask *task, const Prepared *prepared, int64_t row) {
    int64_t source_row = task->routing.order ? place_of(task, row) / task->routing.repeats : row;
    const float *source = task->source + source_row * task->inputs * (task->prologue == SILU_GATE ? 2 : 1);
    Moments moments = measure(task, source);
    int64_t stride = prepared->tile_rows * prepared->group_bytes, place = row % prepared->filled_rows;
    char *tile = prepared->bytes + row / prepared->filled_rows * tile_bytes(prepared);
    Outliers *outliers = prepared->outliers ? prepared->outliers + row / prepared->filled_rows : NULL;
    OutlierPlace outlying = {.tile = outliers, .row = place, .room = OUTLIERS_IN_ROW};
    for (int64_t first = 0; first < prepared->groups; first += SEGMENT) {
        int64_t count = smaller(SEGMENT, prepared->groups - first);
        char *to = tile + first * stride + place * prepared->group_bytes;
        Floats values[SEGMENT][GROUP_VECTORS];
        transform(task, source, moments, first * GROUP, count, (Floats *)values);
        if (task->update_count)
            memcpy(prepared->adapted.floats + row * prepared->adapted.stride + first * GROUP, values,
                   count * sizeof *values);
        if (is_four_bit(task->format))
            for (int64_t at = 0; at < count; at++) put_evens_first(values[at]);
        if (has_segments(task->format)) {
            SegmentInputs *segments = (SegmentInputs *)(tile + number_bytes(prepared));
            outlying.first_group = first;
            segments[first / SEGMENT * prepared->tile_rows + place] =
                task->format == INT16 ? round_to_int16(values, count, to, stride)
                                      : round_to_rotated_int8(values, count, to, stride, &outlying);
        } else if (takes_int8_rows(task->format)) {
            float scales[SEGMENT];
            for (int64_t at = 0; at < count; at++) scales[at] = choose_scale(values[at]);
            for (int64_t at = 0; at < count; at++)
                quantise(values[at], scales[at], task->format, (Int8Inputs *)(to + at * stride));
        } else {
            for (int64_t at = 0; at < count; at++) memcpy(to + at * stride, values[at], sizeof *values);
        }
    }
}

/* Rows of the result lie too far apart for the CPU to foresee. */
INLINE void prefetch_results(const LinearTask *task, int64_t first_row, int64_t rows, int64_t panel) {
    for (int64_t row = first_row; row < first_row + rows; row++) {
        const char *first = (const char *)(task->result + place_of(task, row) * task->outputs + panel * PANEL);
        EACH(line, (int)sizeof(float[PANEL]) / CACHE_LINE) __builtin_prefetch(first + line * CACHE_LINE, 1);
    }
}

/* sums: [rows][PANEL] */
static void store_panel(const LinearTask *task, float *sums, int64_t first_row, int64_t rows, int64_t panel) {
    apply_affine(task, sums, first_row, rows, panel);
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

INLINE void run_errands(Errands *errands, uint64_t group) {
    if (!errands || group % STREAMS) return;
    EACH(stream, STREAMS) prefetch_step(errands->weights + stream);
    prefetch_step(&errands->updates);
}

INLINE void multiply_segments(Format format, int rows, const void *inputs, const Panel *panel, const Prepared *prepared,
                              Errands *errands, float *result) {
    const uint64_t groups = prepared->groups;
    const int vectors = VECTORS_FOR(rows), words = steps_in_group(format);
    const int64_t stride = panel->stride;
    for (int column = 0; column < PANEL; column += vectors * LANES) {
        const int64_t ahead = panel->ahead + column / (vectors * LANES) * words * stride;
        const SegmentInputs *segment = (const SegmentInputs *)((const char *)inputs + number_bytes(prepared));
        for (uint64_t first = 0; first < groups; first += SEGMENT, segment += FLOAT_TILE_ROWS) {
            if (errands) prefetch_step(&errands->updates), prefetch_step(&errands->updates);
            const uint16_t *scales = panel->scales + first / SEGMENT * PANEL + column;
            __builtin_prefetch(scales + SCALES_LEAD * PANEL, 0, 2);
            IntTile dots;
            EACH(row, rows) EACH(vector, vectors) dots[row][vector] = splat_int(format == INT16 ? 0 : segment[row].opening);
            uint64_t group = first, end = smaller(first + SEGMENT, groups);
            do {
                const int32_t *own = (const int32_t *)inputs + group * FLOAT_TILE_ROWS * words;
                const char *pack = pack_of(panel, format, group), *later = pack + ahead;
                EACH(step, words) {
                    __builtin_prefetch(later, 0, 2), later += stride;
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
TILE_PRODUCT(by_rotated_int8, ROTATED_INT8, FLOAT_TILE_ROWS)

static TileProduct *const products[FORMAT_COUNT] = {
    [FLOAT32] = by_float32, [BFLOAT16] = by_bfloat16,     [INT8] = by_int8,
    [INT4] = by_int4,       [BYTE_CODED] = by_byte_coded, [FLOAT_CODED] = by_float_coded,
    [INT16] = by_int16,     [ROTATED_INT8] = by_rotated_int8,
};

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

/* Turns a slab of the panel into floats, and keeps it in the first-level cache while all the tiles go by. */
OUT_OF_LINE void multiply_restored_panel(const LinearTask *task, const Prepared *prepared, int64_t first_tile,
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

static void add_outliers(const Outliers *outliers, const Panel *panel, float *sums) {
    for (const OutlyingGroup *own = outliers->groups; own < outliers->groups + outliers->count; own++)
        add_outlier(own, pack_of(panel, ROTATED_INT8, own->group), panel->scales + own->group / SEGMENT * PANEL,
                    sums + own->row * PANEL);
}

/* Of several tiles, each prefetches its part of the next panel. */
static void multiply_panel(const LinearTask *task, const Prepared *prepared, int64_t first_tile, int64_t end_tile,
                           int64_t index) {
    Panel panel = find_panel(task, prepared, index);
    int64_t rounds = stream_packs(prepared) * (PANEL_VECTORS / VECTORS_FOR(prepared->filled_rows));
    int64_t tiles = end_tile - first_tile, span = stream_packs(prepared) * packed_bytes(task->format);
    int64_t parts = count_of(task->outputs, PANEL) * prepared->tiles;
    Errands errands = {0};
    EACH(at, STREAMS) errands.weights[at] = (Upcoming){panel.streams[at] + span, count_of(span, tiles * rounds)};
    for (int64_t tile = first_tile; tile < end_tile; tile++) {
        int64_t first_row = tile * prepared->filled_rows, rows = smaller(prepared->filled_rows, task->rows - first_row);
        if (task->update_count) errands.updates = part_of_updates(task, index * prepared->tiles + tile, parts, rounds);
        _Alignas(CACHE_LINE) float sums[FLOAT_TILE_ROWS * PANEL];
        const char *inputs = prepared->bytes + tile * tile_bytes(prepared);
        int64_t share = packed_bytes(task->format) / tiles;
        panel.ahead = tiles == 1 ? LONE_LEAD_BYTES : span + (tile - first_tile) * share;
        panel.stride = count_of(share, steps_in_group(task->format) * (PANEL_VECTORS / VECTORS_FOR(rows)));
        if (tiles > 1) prefetch_results(task, first_row, rows, index);
        products[task->format](rows, inputs, &panel, prepared, tiles > 1 ? &errands : NULL, sums);
        if (prepared->outliers) add_outliers(prepared->outliers + tile, &panel, sums);
        store_panel(task, sums, first_row, rows, index);
    }
}

static int64_t prepared_group_bytes(Format format) {
    if (has_segments(format)) return format == INT16 ? sizeof(int16_t[GROUP]) : sizeof(int8_t[GROUP]);
    return takes_int8_rows(format) ? sizeof(Int8Inputs) : sizeof(float[GROUP]);
}

/* Returns the bytes of scratch that it takes. With no scratch, it only counts them. */
static int64_t lay_out(const LinearTask *task, char *scratch, Prepared *prepared) {
    *prepared = (Prepared){
        .groups = count_of(task->inputs, GROUP),
        .tile_rows = takes_int8_rows(task->format) ? INT8_TILE_ROWS : FLOAT_TILE_ROWS,
        .segments = has_segments(task->format) ? count_of(task->inputs, SEGMENT * GROUP) : 0,
        .group_bytes = prepared_group_bytes(task->format),
        .stream_bytes = stream_bytes(task->format, task->inputs, stacked_outputs(task->routing.experts, task->outputs)),
        .adapted = lay_out_adapted_rows(task),
    };
    prepared->tiles = count_of(task->rows, prepared->tile_rows);
    prepared->filled_rows = count_of(task->rows, greater(prepared->tiles, 1));
    int64_t adapted_bytes = task->rows * prepared->adapted.stride * sizeof(float);
    int64_t rows_bytes = adapted_bytes + prepared->tiles * tile_bytes(prepared);
    int64_t outlier_bytes = task->format == ROTATED_INT8 ? prepared->tiles * sizeof(Outliers) : 0;
    if (scratch) {
        prepared->adapted.floats = (float *)scratch;
        prepared->bytes = scratch + adapted_bytes;
        if (outlier_bytes) prepared->outliers = (Outliers *)(scratch + rows_bytes);
        if (has_levels(task->format)) tabulate(task->levels, &prepared->levels);
    }
    return rows_bytes + outlier_bytes;
}

static bool restores(const LinearTask *task) {
    return (task->format == FLOAT_CODED && task->rows > CODED_ROWS) ||
           (task->format == BFLOAT16 && task->rows > BFLOAT16_ROWS);
}

static int64_t count_row_blocks(const LinearTask *task, const Prepared *prepared, int threads) {
    int64_t tiles = prepared->tiles;
    if (!restores(task)) return count_of(tiles, greater(ROW_BLOCK_BYTES / tile_bytes(prepared), MIN_ROW_BLOCK_TILES));
    int64_t enough_for_all = count_of(ITEMS_PER_THREAD * threads, count_of(task->outputs, PANEL));
    return greater(count_of(tiles, RESTORED_BLOCK_TILES), smaller(enough_for_all, tiles / MIN_ROW_BLOCK_TILES));
}

static void prepare_tile(const LinearTask *task, const Prepared *prepared, int64_t tile) {
    int64_t end_row = smaller((tile + 1) * prepared->filled_rows, task->rows);
    LinearTask own;
    if (prepared->outliers) prepared->outliers[tile].count = 0;
    for (int64_t row = tile * prepared->filled_rows; row < end_row; row++)
        prepare_row(with_adapted_norm(task, row, &own), prepared, row);
}

/* An item is one of the blocks of rows times a panel. */
static void multiply_item(const LinearTask *task, const Prepared *prepared, int64_t blocks, int64_t item) {
    int64_t panels = count_of(task->outputs, PANEL), block = item / panels, tiles = prepared->tiles;
    (restores(task) ? multiply_restored_panel : multiply_panel)(task, prepared, block * tiles / blocks,
                                                                (block + 1) * tiles / blocks, item % panels);
}

/* Goes through the experts in use. Each is a task of its own, and a stage has the items of all. */
typedef struct {
    const LinearTask *whole;
    const Worker *worker; /* NULL to count the scratch */
    bool multiplies;      /* or else prepares */
    int64_t next_expert, end_byte, first_item, end_item, blocks;
    LinearTask task;
    Prepared prepared;
} ExpertWalk;

/* To the expert that has the item, or else to the last one. */
static void walk_to(ExpertWalk *walk, int64_t item) {
    const LinearTask *whole = walk->whole;
    const int32_t *starts = whole->routing.starts;
    if (item < walk->first_item) walk->next_expert = walk->end_byte = walk->end_item = 0;
    while (item >= walk->end_item && walk->next_expert < whole->routing.experts) {
        int64_t expert = walk->next_expert++, panels = count_of(whole->outputs, PANEL);
        if (starts[expert] == starts[expert + 1]) continue;
        walk->task = *whole;
        walk->task.rows = starts[expert + 1] - starts[expert];
        walk->task.routing.order += starts[expert];
        if (whole->bias) walk->task.bias += expert * whole->outputs;
        char *scratch = walk->worker ? walk->worker->scratch + walk->end_byte : NULL;
        walk->end_byte += lay_out(&walk->task, scratch, &walk->prepared);
        walk->prepared.first_panel = expert * panels;
        walk->blocks = count_row_blocks(&walk->task, &walk->prepared, 1);
        walk->first_item = walk->end_item;
        walk->end_item += walk->multiplies ? walk->blocks * panels : walk->prepared.tiles;
    }
}

static void mix_token(const LinearTask *task, int64_t token) {
    int64_t choices = task->routing.choices, outputs = task->outputs;
    for (int64_t at = 0; at < outputs; at += LANES) {
        Floats sum = splat(0);
        for (int64_t pair = token * choices; pair < (token + 1) * choices; pair++)
            sum = multiply_add(splat(task->routing.shares[pair]),
                               load_first(task->result + pair * outputs + at, outputs - at), sum);
        store_first(task->routing.mixed + token * outputs + at, sum, outputs - at);
    }
}

static void run_experts(const LinearTask *task, Worker *worker) {
    for (int stage = 0; stage < 2; stage++) {
        ExpertWalk walk = {.whole = task, .worker = worker, .multiplies = stage};
        walk_to(&walk, INT64_MAX);
        SHARE_OUT(item, walk.end_item, worker) {
            walk_to(&walk, item);
            if (walk.multiplies)
                multiply_item(&walk.task, &walk.prepared, walk.blocks, item - walk.first_item);
            else
                prepare_tile(&walk.task, &walk.prepared, item - walk.first_item);
        }
    }
    if (task->routing.shares) SHARE_OUT(token, task->rows / task->routing.choices, worker) mix_token(task, token);
}

int64_t KERNEL(scratch_bytes)(const LinearTask *task) {
    if (!task->routing.experts) return lay_out(task, NULL, &(Prepared){0});
    ExpertWalk walk = {.whole = task};
    walk_to(&walk, INT64_MAX);
    return walk.end_byte;
}

static void run_plain(const LinearTask *task, Worker *worker) {
    Prepared prepared;
    lay_out(task, worker->scratch, &prepared);
    int64_t blocks = count_row_blocks(task, &prepared, worker->count);
    SHARE_OUT(tile, prepared.tiles, worker) prepare_tile(task, &prepared, tile);
    SHARE_OUT(item, blocks * count_of(task->outputs, PANEL), worker) multiply_item(task, &prepared, blocks, item);
    if (task->update_count) add_updates(task, &prepared.adapted, worker);
}

void KERNEL(linear)(const LinearTask *task, Worker *worker) {
    if (task->rows) (task->routing.experts ? run_experts : run_plain)(task, worker);
}
