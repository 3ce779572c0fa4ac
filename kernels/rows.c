/* All that a model does to one token between two products: norms, rotations, gates, residuals and routing.
 *
 * A row goes through all the instructions before the next does, so what is in between stays in the cache. */

#include <math.h>

#include "activations.h"
#include "team.h"

/* What one row's operands point into. */
typedef struct {
    const RowTask *task;
    float *locals;
    int64_t row;
} Row;

INLINE float *locate(const Row *row, const Operand *operand) {
    const RowTask *task = row->task;
    if (!operand->width) return (operand->start == LOCALS ? row->locals : (float *)task->constants) + operand->offset;
    return task->memory + operand->start * task->rows + row->row * operand->width + operand->offset;
}

/* log(1 + e) is twice the inverse hyperbolic tangent of e / (2 + e), which is at most a third. */
INLINE Floats softplus(Floats x) {
    Floats e = exponential(-magnitude(x)), ratio = e / (2 + e), series = splat(1.f / 15);
    EACH(term, 7) series = multiply_add(series, ratio * ratio, splat(1.f / (13 - 2 * term)));
    return maximum(splat(0), x) + 2 * ratio * series;
}

INLINE Floats compute(Operation operation, Floats a, Floats b) {
    switch (operation) {
    case ADD: return a + b;
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE: return a / b;
    case MAXIMUM: return choose(a < b, b, a);
    case MINIMUM: return choose(b < a, b, a);
    case IS_LESS: return choose(a < b, splat(1), splat(0));
    case IS_EQUAL: return choose(a == b, splat(1), splat(0));
    case KEEP_IF: return choose(b != 0, a, splat(0));
    case EXPONENTIAL: return choose(a > 88, splat(INFINITY), exponential(a));
    case TANH: return hyperbolic_tangent(a);
    case SIGMOID: return times_sigmoid(splat(1), a);
    case SILU: return times_sigmoid(a, a);
    case EXACT_GELU: return a * normal_below(a);
    case TANH_GELU: return tanh_gelu(a);
    case SOFTPLUS: return softplus(a);
    default: return a;
    }
}

/* An operand of one number stands for as many as are needed. */
INLINE void map_vectors(Operation operation, const Instruction *own, float *to, const float *a, const float *b) {
    const int64_t count = own->target.count;
    const bool one_a = own->first.count == 1, one_b = own->second.count == 1;
    const Floats only_a = splat(*a), only_b = splat(*b);
    const int64_t whole = one_a ? 0 : count / LANES * LANES;
    if (count == 1) {
        *to = compute(operation, only_a, only_b)[0];
        return;
    }
    for (int64_t at = 0; one_b && at < whole; at += LANES) store(to + at, compute(operation, load(a + at), only_b));
    for (int64_t at = 0; !one_b && at < whole; at += LANES) store(to + at, compute(operation, load(a + at), load(b + at)));
    for (int64_t at = whole; at < count; at += LANES) {
        Floats first = one_a ? only_a : load_first(a + at, count - at);
        Floats second = one_b ? only_b : load_first(b + at, count - at);
        store_first(to + at, compute(operation, first, second), count - at);
    }
}

INLINE void map_numbers(float function(float), const Instruction *own, float *to, const float *a) {
    for (int64_t at = 0; at < own->target.count; at++) to[at] = function(a[own->first.count == 1 ? 0 : at]);
}

static float sum(const float *from, int64_t count) {
    Floats totals[4] = {0};
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) EACH(part, 4) totals[part] += load(from + at + part * LANES);
    for (; at < count; at += LANES) totals[0] += load_first(from + at, count - at);
    return sum_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

static void normalise_row(const float *from, int64_t count, const float *weight, float *to) {
    const float *bias = weight + count, mean = sum(from, count) / count;
    Floats squares[4] = {0};
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES) EACH(part, 4) {
        Floats centred = load(from + at + part * LANES) - mean;
        squares[part] = multiply_add(centred, centred, squares[part]);
    }
    for (; at < count; at += LANES) {
        Floats centred = keep_first(load_first(from + at, count - at) - mean, count - at, 0);
        squares[0] = multiply_add(centred, centred, squares[0]);
    }
    float scale = 1 / sqrtf(sum_lanes((squares[0] + squares[1]) + (squares[2] + squares[3])) / count + bias[count]);
    for (at = 0; at < count; at += LANES) {
        Floats scaled = (load_first(from + at, count - at) - mean) * scale;
        store_first(to + at, multiply_add(scaled, load_first(weight + at, count - at), load_first(bias + at, count - at)),
                    count - at);
    }
}

INLINE float number_at(const float *table, int64_t size, float place) {
    return place >= 0 && place < size ? table[(int64_t)place] : NAN;
}

/* Of equal numbers the earlier comes first. Even among NaNs, no place comes twice. */
static void find_largest(const float *from, int64_t count, float *places, int64_t wanted) {
    for (int64_t next = 0; next < count; next++) {
        int64_t at = smaller(next, wanted);
        for (; at > 0 && number_at(from, count, places[at - 1]) < from[next]; at--)
            if (at < wanted) places[at] = places[at - 1];
        if (at < wanted) places[at] = next;
    }
}

static void take(const float *table, int64_t size, const float *places, float *to, int64_t count) {
    for (int64_t at = 0; at < count; at++) to[at] = number_at(table, size, places[at]);
}

static void run_row(const Row *row) {
    const Instruction *own = row->task->instructions, *end = own + row->task->instruction_count;
    for (; own < end; own++) {
        float *to = locate(row, &own->target);
        const float *a = locate(row, &own->first), *b = locate(row, &own->second);
#define MAP(operation) case operation: map_vectors(operation, own, to, a, b); break;
        switch ((Operation)own->operation) {
            MAP(COPY) MAP(ADD) MAP(SUBTRACT) MAP(MULTIPLY) MAP(DIVIDE) MAP(MAXIMUM) MAP(MINIMUM) MAP(IS_LESS)
            MAP(IS_EQUAL) MAP(KEEP_IF) MAP(EXPONENTIAL) MAP(TANH) MAP(SIGMOID) MAP(SILU) MAP(EXACT_GELU)
            MAP(TANH_GELU) MAP(SOFTPLUS)
        case SQUARE_ROOT: map_numbers(sqrtf, own, to, a); break;
        case SINE: map_numbers(sinf, own, to, a); break;
        case COSINE: map_numbers(cosf, own, to, a); break;
        case LOGARITHM: map_numbers(logf, own, to, a); break;
        case FLOOR: map_numbers(floorf, own, to, a); break;
        case SUM: *to = sum(a, own->first.count); break;
        case FIND_LARGEST: find_largest(a, own->first.count, to, own->target.count); break;
        case TAKE: take(a, own->first.count, b, to, own->target.count); break;
        case NORMALISE: normalise_row(a, own->target.count, b, to); break;
        case OPERATION_COUNT: break;
        }
    }
}

void KERNEL(rows)(const RowTask *task, Worker *worker) {
    Row row = {task, (float *)(worker->scratch + worker->index * local_bytes(task)), 0};
    enum { ITEMS_PER_THREAD = 8 }; /* taking an item costs as much as a short row's norm */
    int64_t first = task->rows_before, count = task->rows - task->rows_after - first;
    int64_t items = smaller(count, ITEMS_PER_THREAD * worker->count);
    SHARE_OUT(item, items, worker)
        for (row.row = first + item * count / items; row.row < first + (item + 1) * count / items; row.row++) run_row(&row);
}
