/* The steps of recurrent layers. A span's tokens are taken one at a time, so a prompt gets the same result however
 * it is cut up. The work is shared out by span and by columns, whose part of the state then stays in the cache. */

#include <math.h>

#include "simd.h"
#include "team.h"

enum { CONVOLVED_CHANNELS = 512, WIDE_VECTORS = 4, WIDE = WIDE_VECTORS * LANES };

#define NORM_EPSILON 1e-6f

/* The input at a place in the span; before its start, that is in the state. NULL stands for zeros. */
INLINE const float *input_at(const ConvolutionTask *task, const StateSpan *span, int64_t place) {
    if (place >= 0) return task->source + (span->first_row + place) * task->channels;
    if (span->source < 0) return NULL;
    return task->states + ((span->source + (int64_t)1) * (task->taps - 1) + place) * task->channels;
}

/* `count` channels of one row, from `first` on. They fill so many vectors, whose sums then overlap in time. */
INLINE void convolve_vectors(const ConvolutionTask *task, const StateSpan *span, int64_t place, int64_t first, int vectors,
                             int64_t count) {
    Floats sums[WIDE_VECTORS];
    UNROLLED for (int one = 0; one < vectors; one++)
        sums[one] = task->bias ? load_first(task->bias + first + one * LANES, count) : splat(0);
    for (int64_t tap = 0; tap < task->taps; tap++) {
        const float *input = input_at(task, span, place - (task->taps - 1) + tap);
        if (!input) continue;
        UNROLLED for (int one = 0; one < vectors; one++) {
            int64_t at = first + one * LANES;
            Floats weight = load_first(task->weight + tap * task->channels + at, count);
            sums[one] = multiply_add(load_first(input + at, count), weight, sums[one]);
        }
    }
    if (task->silu) UNROLLED for (int one = 0; one < vectors; one++) sums[one] /= 1 + exponential(minimum(-sums[one], splat(80)));
    float *result = task->result + (span->first_row + place) * task->channels + first;
    UNROLLED for (int one = 0; one < vectors; one++) store_first(result + one * LANES, sums[one], count);
}

static void convolve_channels(const ConvolutionTask *task, const StateSpan *span, int64_t first, int64_t end) {
    int64_t kept = task->taps - 1;
    for (int64_t place = 0; place < span->length; place++) {
        int64_t at = first;
        for (; at + WIDE <= end; at += WIDE) convolve_vectors(task, span, place, at, WIDE_VECTORS, WIDE);
        for (; at < end; at += LANES) convolve_vectors(task, span, place, at, 1, end - at);
    }
    /* Oldest first, as the target may be the source. */
    for (int64_t line = 0; line < kept; line++) {
        const float *input = input_at(task, span, span->length - kept + line);
        float *state = task->states + (span->target * kept + line) * task->channels;
        if (input)
            memcpy(state + first, input + first, (end - first) * sizeof(float));
        else
            memset(state + first, 0, (end - first) * sizeof(float));
    }
}

void KERNEL(convolution)(const ConvolutionTask *task, Worker *worker) {
    int64_t parts = count_of(task->channels, CONVOLVED_CHANNELS);
    SHARE_OUT(item, task->span_count * parts, worker) {
        int64_t first = item % parts * CONVOLVED_CHANNELS;
        convolve_channels(task, task->spans + item / parts, first, smaller(first + CONVOLVED_CHANNELS, task->channels));
    }
}

/* What one head takes from one row. */
typedef struct {
    const float *query, *key, *value, *log_decay;
    float strength, *result;
} HeadRow;

INLINE HeadRow head_row(const ScanTask *task, int64_t row, int64_t head, int64_t group, int64_t first_column) {
    int64_t own = row * task->heads + head, keys = (row * task->groups + group) * task->key_size;
    int64_t values = own * task->value_size + first_column;
    return (HeadRow){task->query + keys, task->key + keys, task->value + values, task->log_decay + own * task->decays,
                     task->strength[own], task->result + values};
}

INLINE Floats decays_at(const ScanTask *task, const HeadRow *row, int64_t at) {
    return exponential(task->decays == 1 ? splat(*row->log_decay) : load_first(row->log_decay + at, task->key_size - at));
}

INLINE float inverse_length(const float *numbers, int64_t count) {
    Floats squares = {0};
    for (int64_t at = 0; at < count; at += LANES) {
        Floats some = load_first(numbers + at, count - at);
        squares = multiply_add(some, some, squares);
    }
    return 1 / sqrtf(sum_lanes(squares) + NORM_EPSILON);
}

/* `before` and `after` are [key_size][width], and may be the same. */
INLINE void scan_columns(const ScanTask *task, HeadRow row, const float *before, float *after, int vectors, int64_t width) {
    int64_t size = task->key_size;
    float decays[MAX_HEAD_SIZE], key_scale = 1, query_scale = 1;
    for (int64_t at = 0; at < size; at += LANES) store(decays + at, decays_at(task, &row, at));
    Floats recalled[WIDE_VECTORS] = {0}, written[WIDE_VECTORS], read[WIDE_VECTORS] = {0};
    if (task->is_delta) {
        key_scale = inverse_length(row.key, size);
        query_scale = inverse_length(row.query, size) / sqrtf(size);
        for (int64_t line = 0; line < size; line++) {
            Floats weight = splat(row.key[line] * decays[line]);
            UNROLLED for (int one = 0; one < vectors; one++)
                recalled[one] = multiply_add(weight, load_first(before + line * width + one * LANES, width), recalled[one]);
        }
    }
    UNROLLED for (int one = 0; one < vectors; one++)
        written[one] = (load_first(row.value + one * LANES, width) - recalled[one] * key_scale) * (row.strength * key_scale);
    for (int64_t line = 0; line < size; line++) {
        Floats decay = splat(decays[line]), key = splat(row.key[line]), query = splat(row.query[line]);
        UNROLLED for (int one = 0; one < vectors; one++) {
            int64_t at = line * width + one * LANES;
            Floats state = multiply_add(key, written[one], decay * load_first(before + at, width));
            store_first(after + at, state, width);
            read[one] = multiply_add(query, state, read[one]);
        }
    }
    UNROLLED for (int one = 0; one < vectors; one++) store_first(row.result + one * LANES, read[one] * query_scale, width);
}

/* Mamba-1's heads have one column, so a vector runs down it. */
INLINE void scan_column(const ScanTask *task, HeadRow row, const float *before, float *after) {
    Floats written = splat(row.strength * *row.value), read = {0};
    for (int64_t at = 0, left = task->key_size; left > 0; at += LANES, left -= LANES) {
        Floats state = decays_at(task, &row, at) * load_first(before + at, left);
        state = multiply_add(load_first(row.key + at, left), written, state);
        store_first(after + at, state, left);
        read = multiply_add(load_first(row.query + at, left), state, read);
    }
    *row.result = sum_lanes(read);
}

/* A head's state is held as its parts end to end, each [key_size][width]. */
INLINE void scan_part(const ScanTask *task, const StateSpan *span, int64_t place, int64_t head, int64_t group,
                      int64_t first_column, int64_t width) {
    int64_t slot_size = task->heads * task->value_size * task->key_size;
    float *part = task->states + (head * task->value_size + first_column) * task->key_size;
    float *after = part + span->target * slot_size;
    const float *before = place             ? after
                          : span->source < 0 ? memset(after, 0, width * task->key_size * sizeof(float))
                                             : part + span->source * slot_size;
    HeadRow row = head_row(task, span->first_row + place, head, group, first_column);
    if (width == WIDE)
        scan_columns(task, row, before, after, WIDE_VECTORS, WIDE);
    else if (width == 1 && !task->is_delta)
        scan_column(task, row, before, after);
    else
        scan_columns(task, row, before, after, 1, width);
}

/* Narrow heads take each token together, as their inputs lie side by side. */
static void scan_heads(const ScanTask *task, const StateSpan *span, int64_t first_head, int64_t end_head) {
    int64_t size = task->value_size, sharing = task->heads / task->groups, first_group = first_head / sharing;
    for (int64_t first = 0, width; first < size; first += width) {
        width = size - first >= WIDE ? WIDE : smaller(size - first, LANES);
        for (int64_t place = 0; place < span->length; place++)
            for (int64_t head = first_head, group = first_group; head < end_head; head++) {
                group += head == (group + 1) * sharing;
                scan_part(task, span, place, head, group, first, width);
            }
    }
}

void KERNEL(scan)(const ScanTask *task, Worker *worker) {
    int64_t heads = count_of(WIDE, task->value_size), items = count_of(task->heads, heads); /* of an item, of a span */
    SHARE_OUT(item, task->span_count * items, worker) {
        int64_t first_head = item % items * heads;
        scan_heads(task, task->spans + item / items, first_head, smaller(first_head + heads, task->heads));
    }
}
