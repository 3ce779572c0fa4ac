/* The Python face of the kernels. It takes plain contiguous buffers and checks every size and index. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "routing.h"
#include "sets.h"

/* Written once, on import. */
static const InstructionSet *usable[MAX_SETS];
static int usable_count;

static PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *names = PyTuple_New(usable_count);
    for (int index = 0; names && index < usable_count; index++) {
        PyObject *name = PyUnicode_FromString(usable[index]->name);
        if (!name || PyTuple_SetItem(names, index, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static bool within(int64_t value, int64_t first, int64_t end) { return first <= value && value < end; }
static bool holds(const Py_buffer *buffer, int64_t floats) { return buffer->len == floats * (int64_t)sizeof(float); }
static bool absent_or_holds(const Py_buffer *buffer, int64_t floats) { return !buffer->buf || holds(buffer, floats); }

/* Far above any model or machine; no product of sizes overflows. */
enum { MAX_FEATURES = 1 << 24, MAX_HEADS = 1 << 12, MAX_EXPERTS = 1 << 12, MAX_THREADS = 1 << 16 };

static bool refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return false;
}

enum { WEIGHTS, LEVEL_TABLE, BIAS, NORM_WEIGHT, NORM_BIAS, SOURCE, RESIDUAL, PRODUCT, CHOSEN, SHARES, SUMS,
       LINEAR_BUFFERS };

static bool linear_fits(const LinearTask *task, const Py_buffer *buffers) {
    bool normed = task->prologue == RMS_NORM || task->prologue == LAYER_NORM;
    int64_t experts = task->routing.experts, source_rows = task->rows / task->routing.repeats;
    return buffers[WEIGHTS].len == matrix_bytes(task->format, task->inputs, stacked_outputs(experts, task->outputs)) &&
           holds(buffers + LEVEL_TABLE, has_levels(task->format) ? LEVELS : 0) &&
           absent_or_holds(buffers + BIAS, greater(experts, 1) * task->outputs) &&
           holds(buffers + NORM_WEIGHT, normed ? task->inputs : 0) &&
           holds(buffers + NORM_BIAS, task->prologue == LAYER_NORM ? task->inputs : 0) &&
           holds(buffers + SOURCE, source_rows * task->inputs * (is_gated(task->prologue) ? 2 : 1)) &&
           absent_or_holds(buffers + RESIDUAL, task->rows * task->outputs) &&
           holds(buffers + PRODUCT, task->rows * task->outputs);
}

enum { PARTS, DOWN, UP, AFFINE, OWN_NORM_WEIGHT, OWN_NORM_BIAS, UPDATE_BUFFERS };

static bool update_fits(const LinearTask *task, const Update *update, const Py_buffer *buffers) {
    for (const UpdatePart *part = update->parts; part < update->parts + update->part_count; part++) {
        int64_t panels = (int64_t)part->end_panel - part->first_panel;
        if (!within(part->first_panel, 0, part->end_panel) || part->end_panel > count_of(task->outputs, PANEL) ||
            part->first_rank < 0 || !within(part->rank, 0, update->strips * STRIP - part->first_rank + 1) ||
            !within(part->first_line, 0, update->lines - panels * part->rank + 1))
            return false;
    }
    for (const Update *earlier = task->updates; earlier < update; earlier++)
        if (earlier->first_row < update->end_row && update->first_row < earlier->end_row) return false;
    return buffers[DOWN].len == update->strips * task->inputs * STRIP * update_weight_bytes(update->is_bfloat16) &&
           absent_or_holds(buffers + AFFINE, 2 * task->outputs) &&
           holds(buffers + OWN_NORM_WEIGHT, update->norm_weight && task->norm_weight ? task->inputs : 0) &&
           holds(buffers + OWN_NORM_BIAS, update->norm_weight && task->norm_bias ? task->inputs : 0) &&
           within(update->first_row, 0, update->end_row + 1) && update->end_row <= task->rows;
}

/* entry: ((parts, down, up, affine, norm_weight, norm_bias, is_bfloat16), first_row, end_row) */
static bool read_update(PyObject *entry, const LinearTask *task, Update *update, Py_buffer *buffers) {
    int is_bfloat16, first_row, end_row;
    if (!PyArg_ParseTuple(entry, "(y*y*y*z*z*z*p)ii", buffers + PARTS, buffers + DOWN, buffers + UP, buffers + AFFINE,
                          buffers + OWN_NORM_WEIGHT, buffers + OWN_NORM_BIAS, &is_bfloat16, &first_row, &end_row))
        return false;
    int64_t size = update_weight_bytes(is_bfloat16);
    *update = (Update){
        .first_row = first_row, .end_row = end_row, .is_bfloat16 = is_bfloat16,
        .strips = buffers[DOWN].len / size / STRIP / task->inputs,
        .part_count = buffers[PARTS].len / sizeof(UpdatePart), .parts = buffers[PARTS].buf,
        .lines = buffers[UP].len / size / PANEL, .down = buffers[DOWN].buf, .up = buffers[UP].buf,
        .affine = buffers[AFFINE].buf, .norm_weight = buffers[OWN_NORM_WEIGHT].buf,
        .norm_bias = buffers[OWN_NORM_BIAS].buf,
    };
    return update_fits(task, update, buffers) || refuse("linear: the updates do not fit the sizes given");
}

/* What a task points into, until it has run. */
typedef struct {
    Py_buffer *buffers;
    Py_ssize_t buffer_count;
    Update *updates;
    int32_t *sorted;
} Held;

static bool hold(Held *held, int own_buffers, Py_ssize_t update_count) {
    Py_ssize_t count = own_buffers + update_count * UPDATE_BUFFERS;
    if (!(held->buffers = PyMem_Calloc(1, count * sizeof(Py_buffer) + update_count * sizeof(Update))))
        return PyErr_NoMemory();
    held->buffer_count = count;
    held->updates = (Update *)(held->buffers + count);
    return true;
}

static void release(Held *held) {
    for (Py_ssize_t index = 0; index < held->buffer_count; index++) PyBuffer_Release(held->buffers + index);
    PyMem_Free(held->buffers);
    PyMem_Free(held->sorted);
}

/* routing: (experts, choices, repeats, chosen, shares, mixed) */
static bool read_routing(PyObject *routing, LinearTask *task, Held *held) {
    int experts, choices, repeats;
    Py_buffer *buffers = held->buffers;
    if (!PyArg_ParseTuple(routing, "iiiy*z*w*", &experts, &choices, &repeats, buffers + CHOSEN, buffers + SHARES,
                          buffers + SUMS))
        return false;
    task->routing = (Routing){experts, choices, repeats, .shares = buffers[SHARES].buf, .mixed = buffers[SUMS].buf};
    bool fits = within(experts, 1, MAX_EXPERTS + 1) && choices > 0 && (repeats == 1 || repeats == choices) &&
                task->rows < INT32_MAX && task->rows % choices == 0 && task->update_count == 0 &&
                buffers[CHOSEN].len == task->rows * (int64_t)sizeof(int64_t) &&
                absent_or_holds(buffers + SHARES, task->rows) &&
                holds(buffers + SUMS, task->routing.shares ? task->rows / choices * task->outputs : 0);
    if (!fits) return refuse("linear: the routing does not fit the sizes given");
    if (!(held->sorted = PyMem_Malloc(routing_bytes(task)))) return PyErr_NoMemory();
    return sort_pairs(task, buffers[CHOSEN].buf, held->sorted) || refuse("linear: a row goes to no expert");
}

static bool read_linear(PyObject *arguments, PyObject *updates, PyObject *routing, LinearTask *task, Held *held) {
    int format, inputs, outputs, prologue;
    float epsilon;
    if (!hold(held, LINEAR_BUFFERS, PyTuple_Size(updates))) return false;
    Py_buffer *buffers = held->buffers;
    if (!PyArg_ParseTuple(arguments, "iiiy*z*z*ifz*z*y*z*w*", &format, &inputs, &outputs, buffers + WEIGHTS,
                          buffers + LEVEL_TABLE, buffers + BIAS, &prologue, &epsilon, buffers + NORM_WEIGHT,
                          buffers + NORM_BIAS, buffers + SOURCE, buffers + RESIDUAL, buffers + PRODUCT))
        return false;
    bool valid = within(format, 0, FORMAT_COUNT) && within(prologue, 0, PROLOGUE_COUNT) &&
                 within(inputs, 1, MAX_FEATURES) && within(outputs, 1, MAX_FEATURES);
    *task = (LinearTask){
        .rows = valid ? buffers[PRODUCT].len / sizeof(float) / outputs : 0, .inputs = inputs, .outputs = outputs,
        .format = format, .prologue = prologue, .epsilon = epsilon,
        .norm_weight = buffers[NORM_WEIGHT].buf, .norm_bias = buffers[NORM_BIAS].buf,
        .weights = buffers[WEIGHTS].buf, .levels = buffers[LEVEL_TABLE].buf, .bias = buffers[BIAS].buf,
        .source = buffers[SOURCE].buf, .residual = buffers[RESIDUAL].buf, .result = buffers[PRODUCT].buf,
        .update_count = PyTuple_Size(updates), .updates = held->updates, .routing = {.repeats = 1},
    };
    if (valid && routing && !read_routing(routing, task, held)) return false;
    if (!valid || !linear_fits(task, buffers)) return refuse("linear: the buffers do not fit the sizes given");
    for (Py_ssize_t index = 0; index < task->update_count; index++) {
        Py_buffer *own = buffers + LINEAR_BUFFERS + index * UPDATE_BUFFERS;
        if (!read_update(PyTuple_GetItem(updates, index), task, held->updates + index, own)) return false;
    }
    return true;
}

enum { SPANS, BLOCK_TABLE, ROTARY, KEYS, VALUES, SINKS, DISTANCE_BIAS, QUERY_NORM, KEY_NORM, QKV, MIXED,
       ATTENTION_BUFFERS };

/* The spans must cover the rows in order, and own a block of the cache for each of their keys, and one at least. */
static bool spans_fit(const AttentionTask *task, int64_t rows, int64_t table_size, int64_t blocks) {
    for (int64_t index = 0; index < table_size; index++)
        if (!within(task->block_table[index], 0, blocks)) return false;
    int64_t row = 0;
    for (const Span *span = task->spans; span < task->spans + task->span_count; row += span++->length) {
        int64_t end = (int64_t)span->start + span->length;
        if (span->first_row != row || span->length < 1 || span->start < 0 || span->first_block < 0 ||
            end > INT32_MAX || !within(span->key_count, 0, end + 1) ||
            span->first_block + count_of(greater(span->key_count, 1), PANEL) > table_size)
            return false;
    }
    return row == rows;
}

/* Keys in bytes are held less their mean. So a span must bring all its keys or none, and the softmax ignore a shift. */
static bool packings_fit(const AttentionTask *task) {
    if (task->key_packing == 1) return task->value_packing == 1;
    if (task->value_packing != 2 && task->value_packing != 4) return false;
    if (task->key_packing == 2) return true;
    for (int64_t index = 0; index < task->span_count; index++)
        if (within(task->spans[index].start, 1, task->spans[index].key_count)) return false;
    return task->key_packing == 4 && !task->causal && !task->soft_cap && !task->sinks;
}

static bool attention_fits(const AttentionTask *task, const Py_buffer *buffers) {
    int64_t size = task->head_size, block_slots = task->kv_heads * PANEL;
    if (!within(task->heads, 1, MAX_HEADS) || task->kv_heads < 1 || task->heads % task->kv_heads ||
        !within(size, 1, MAX_HEAD_SIZE + 1) || (task->rotary && size % 2) || task->window < 1 ||
        !within(task->lookahead, 0, INT64_MAX - INT32_MAX) || !(task->soft_cap >= 0) || !packings_fit(task) ||
        !within(task->parts, 0, ONLY_QUERIES + 1) ||
        (task->distance_bias && task->bias_width <= 2 * BIAS_MARGIN))
        return false;
    int64_t width = (query_heads(task) + stored_heads(task)) * size, rows = buffers[QKV].len / sizeof(float) / width;
    int64_t blocks = buffers[KEYS].len / sizeof(float) / (block_slots * key_lines(task));
    return holds(buffers + MIXED, rows * query_heads(task) * size) && absent_or_holds(buffers + ROTARY, rows * size) &&
           absent_or_holds(buffers + SINKS, task->heads) && holds(buffers + DISTANCE_BIAS, task->heads * task->bias_width) &&
           absent_or_holds(buffers + QUERY_NORM, task->query_norm.row_stride ? rows * size : size) &&
           absent_or_holds(buffers + KEY_NORM, task->key_norm.row_stride ? rows * size : size) &&
           holds(buffers + QKV, rows * width) &&
           holds(buffers + VALUES, blocks * block_slots * value_lines(task)) &&
           spans_fit(task, rows, buffers[BLOCK_TABLE].len / sizeof(int32_t), blocks);
}

static bool read_attention(PyObject *arguments, AttentionTask *task, Held *held) {
    int heads, kv_heads, head_size, key_packing, value_packing, causal, parts;
    long long window, lookahead;
    float scale, soft_cap, query_epsilon, key_epsilon;
    if (!hold(held, ATTENTION_BUFFERS, 0)) return false;
    Py_buffer *buffers = held->buffers;
    if (!PyArg_ParseTuple(arguments, "iiiiipy*y*z*w*w*LLffz*z*z*fz*fiy*w*", &heads, &kv_heads, &head_size, &key_packing,
                          &value_packing, &causal, buffers + SPANS, buffers + BLOCK_TABLE, buffers + ROTARY,
                          buffers + KEYS, buffers + VALUES, &window, &lookahead, &scale, &soft_cap, buffers + SINKS,
                          buffers + DISTANCE_BIAS, buffers + QUERY_NORM, &query_epsilon, buffers + KEY_NORM,
                          &key_epsilon, &parts, buffers + QKV, buffers + MIXED))
        return false;
    *task = (AttentionTask){
        .heads = heads, .kv_heads = kv_heads, .head_size = head_size, .causal = causal, .parts = parts,
        .key_packing = key_packing, .value_packing = value_packing,
        .window = window, .lookahead = lookahead, .scale = scale, .soft_cap = soft_cap, .sinks = buffers[SINKS].buf,
        .distance_bias = buffers[DISTANCE_BIAS].buf,
        .bias_width = buffers[DISTANCE_BIAS].len / sizeof(float) / greater(heads, 1),
        .query_norm = {buffers[QUERY_NORM].buf, query_epsilon, holds(buffers + QUERY_NORM, head_size) ? 0 : head_size},
        .key_norm = {buffers[KEY_NORM].buf, key_epsilon, holds(buffers + KEY_NORM, head_size) ? 0 : head_size},
        .span_count = buffers[SPANS].len / sizeof(Span), .spans = buffers[SPANS].buf,
        .block_table = buffers[BLOCK_TABLE].buf, .rotary = buffers[ROTARY].buf, .qkv = buffers[QKV].buf,
        .keys = buffers[KEYS].buf, .values = buffers[VALUES].buf, .result = buffers[MIXED].buf,
    };
    return attention_fits(task, buffers) || refuse("attention: the buffers do not fit the sizes given");
}

enum { STATE_SPANS, STATES, OUTPUTS, INPUTS, TAPS, TAP_BIAS, CONVOLUTION_BUFFERS };
enum { QUERIES = INPUTS + 1, SCAN_KEYS, LOG_DECAYS, STRENGTHS, SCAN_BUFFERS };

/* The number of rows, if the spans cover them in order and their slots exist; otherwise -1. */
static int64_t count_state_rows(const Py_buffer *buffers, int64_t slot_floats, int64_t width) {
    const StateSpan *spans = buffers[STATE_SPANS].buf, *end = spans + buffers[STATE_SPANS].len / sizeof *spans;
    int64_t slots = slot_floats ? buffers[STATES].len / (int64_t)sizeof(float) / slot_floats : INT32_MAX, row = 0;
    for (const StateSpan *span = spans; span < end; row += span++->length)
        if (span->first_row != row || span->length < 1 || span->source >= slots || !within(span->target, 0, slots)) return -1;
    return holds(buffers + INPUTS, row * width) && holds(buffers + OUTPUTS, row * width) ? row : -1;
}

static bool read_convolution(PyObject *arguments, ConvolutionTask *task, Held *held) {
    int taps, channels, silu;
    if (!hold(held, CONVOLUTION_BUFFERS, 0)) return false;
    Py_buffer *buffers = held->buffers;
    if (!PyArg_ParseTuple(arguments, "iipy*z*y*y*w*w*", &taps, &channels, &silu, buffers + TAPS, buffers + TAP_BIAS,
                          buffers + INPUTS, buffers + STATE_SPANS, buffers + STATES, buffers + OUTPUTS))
        return false;
    *task = (ConvolutionTask){
        .taps = taps, .channels = channels, .silu = silu, .weight = buffers[TAPS].buf, .bias = buffers[TAP_BIAS].buf,
        .span_count = buffers[STATE_SPANS].len / sizeof(StateSpan), .spans = buffers[STATE_SPANS].buf,
        .source = buffers[INPUTS].buf, .states = buffers[STATES].buf, .result = buffers[OUTPUTS].buf,
    };
    bool fits = within(taps, 1, MAX_FEATURES) && within(channels, 1, MAX_FEATURES) &&
                holds(buffers + TAPS, task->taps * channels) && absent_or_holds(buffers + TAP_BIAS, channels) &&
                count_state_rows(buffers, (task->taps - 1) * channels, channels) >= 0;
    return fits || refuse("convolution: the buffers do not fit the sizes given");
}

static bool scan_fits(const ScanTask *task, const Py_buffer *buffers) {
    int64_t size = task->key_size, width = task->heads * task->value_size;
    if (task->heads < 1 || !within(width, 1, MAX_FEATURES) || !within(size, 1, MAX_HEAD_SIZE + 1) || task->groups < 1 ||
        task->heads % task->groups || (task->decays != 1 && task->decays != size))
        return false;
    int64_t rows = count_state_rows(buffers, width * size, width);
    return holds(buffers + QUERIES, rows * task->groups * size) && holds(buffers + SCAN_KEYS, rows * task->groups * size) &&
           holds(buffers + LOG_DECAYS, rows * task->heads * task->decays) && holds(buffers + STRENGTHS, rows * task->heads);
}

static bool read_scan(PyObject *arguments, ScanTask *task, Held *held) {
    int heads, key_size, value_size, groups, decays, is_delta;
    if (!hold(held, SCAN_BUFFERS, 0)) return false;
    Py_buffer *buffers = held->buffers;
    if (!PyArg_ParseTuple(arguments, "iiiiipy*y*y*y*y*y*w*w*", &heads, &key_size, &value_size, &groups, &decays, &is_delta,
                          buffers + QUERIES, buffers + SCAN_KEYS, buffers + INPUTS, buffers + LOG_DECAYS,
                          buffers + STRENGTHS, buffers + STATE_SPANS, buffers + STATES, buffers + OUTPUTS))
        return false;
    *task = (ScanTask){
        .heads = heads, .key_size = key_size, .value_size = value_size, .groups = groups, .decays = decays,
        .span_count = buffers[STATE_SPANS].len / sizeof(StateSpan), .spans = buffers[STATE_SPANS].buf,
        .is_delta = is_delta, .query = buffers[QUERIES].buf, .key = buffers[SCAN_KEYS].buf, .value = buffers[INPUTS].buf,
        .log_decay = buffers[LOG_DECAYS].buf, .strength = buffers[STRENGTHS].buf, .states = buffers[STATES].buf,
        .result = buffers[OUTPUTS].buf,
    };
    return scan_fits(task, buffers) || refuse("scan: the buffers do not fit the sizes given");
}

enum { INSTRUCTIONS, ROW_CONSTANTS, MEMORY, ROW_BUFFERS };

static bool operand_fits(const RowTask *task, const Py_buffer *buffers, Operand own) {
    int64_t room = own.width ? own.width
                   : own.start == LOCALS ? task->local_count
                                         : buffers[ROW_CONSTANTS].len / (int64_t)sizeof(float);
    int64_t end = own.width ? ((int64_t)own.start + own.width) * task->rows : 0;
    return own.start >= 0 && own.offset >= 0 && within(own.count, 1, room - own.offset + 1) &&
           end <= buffers[MEMORY].len / (int64_t)sizeof(float);
}

static bool instruction_fits(const RowTask *task, const Py_buffer *buffers, const Instruction *own) {
    int32_t count = own->target.count, first = own->first.count, second = own->second.count;
    bool agree = own->operation == SUM            ? count == 1
                 : own->operation == FIND_LARGEST ? count <= first && first <= MAX_FEATURES
                 : own->operation == NORMALISE    ? count == first && second == 2 * (int64_t)count + 1
                 : own->operation == TAKE         ? count == second && first <= MAX_FEATURES
                                                  : (first == 1 || first == count) && (second == 1 || second == count);
    return agree && within(own->operation, 0, OPERATION_COUNT) && (own->target.width || own->target.start == LOCALS) &&
           operand_fits(task, buffers, own->target) && operand_fits(task, buffers, own->first) &&
           operand_fits(task, buffers, own->second);
}

static bool read_rows(PyObject *arguments, RowTask *task, Held *held) {
    int rows, local_count;
    if (!hold(held, ROW_BUFFERS, 0)) return false;
    Py_buffer *buffers = held->buffers;
    if (!PyArg_ParseTuple(arguments, "y*y*iiw*", buffers + INSTRUCTIONS, buffers + ROW_CONSTANTS, &local_count, &rows,
                          buffers + MEMORY))
        return false;
    *task = (RowTask){
        .rows = rows, .local_count = local_count, .instruction_count = buffers[INSTRUCTIONS].len / sizeof(Instruction),
        .instructions = buffers[INSTRUCTIONS].buf, .constants = buffers[ROW_CONSTANTS].buf, .memory = buffers[MEMORY].buf,
    };
    bool fits = rows >= 0 && local_count >= 0;
    for (int64_t at = 0; fits && at < task->instruction_count; at++)
        fits = instruction_fits(task, buffers, task->instructions + at);
    return fits || refuse("rows: the instructions do not fit the buffers");
}

static bool read_by_kind(PyObject *call, Task *task, Held *held) {
    int kind;
    PyObject *arguments;
    if (!PyArg_ParseTuple(call, "iO!", &kind, &PyTuple_Type, &arguments)) return false;
    task->kind = kind;
    if (kind == ROW_TASK) return read_rows(arguments, &task->row, held);
    if (kind == CONVOLUTION_TASK) return read_convolution(arguments, &task->convolution, held);
    return kind == SCAN_TASK ? read_scan(arguments, &task->scan, held) : refuse("there is no such kind of task");
}

/* call: (arguments, updates) for a linear layer, (arguments, (), routing) for experts, (arguments,) for attention,
 * (kind, arguments) for the others */
static bool read_task(PyObject *call, Task *task, Held *held) {
    PyObject *arguments, *updates = NULL, *routing = NULL;
    if (PyTuple_Check(call) && PyTuple_Size(call) && PyLong_Check(PyTuple_GetItem(call, 0)))
        return read_by_kind(call, task, held);
    if (!PyArg_ParseTuple(call, "O!|O!O!", &PyTuple_Type, &arguments, &PyTuple_Type, &updates, &PyTuple_Type, &routing))
        return false;
    task->kind = updates ? LINEAR_TASK : ATTENTION_TASK;
    return updates ? read_linear(arguments, updates, routing, &task->linear, held)
                   : read_attention(arguments, &task->attention, held);
}

/* The parts must cover the rows of every task in order. */
static bool parts_fit(Parts parts, const Task *tasks, int64_t count) {
    if (parts.count < 1 || parts.starts[0]) return false;
    for (int64_t part = 0; part < parts.count; part++)
        if (parts.starts[part] >= parts.starts[part + 1]) return false;
    int64_t rows = parts.starts[parts.count];
    for (const Task *task = tasks; task < tasks + count; task++) {
        const LinearTask *linear = &task->linear;
        bool fits = task->kind == LINEAR_TASK ? linear->rows == rows && !linear->update_count && !linear->routing.experts
                    : task->kind == ROW_TASK  ? task->row.rows == rows
                                              : task->kind == ATTENTION_TASK;
        if (!fits) return false;
    }
    return true;
}

static bool read_and_run(int set, int threads, PyObject *calls, Parts parts, Task *tasks, Held *held) {
    Py_ssize_t count = PyTuple_Size(calls);
    for (Py_ssize_t index = 0; index < count; index++)
        if (!read_task(PyTuple_GetItem(calls, index), tasks + index, held + index)) return false;
    if (parts.starts && !parts_fit(parts, tasks, count)) return refuse("the parts do not fit the tasks");
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = run_in_parts(usable[set], tasks, count, parts, threads);
    Py_END_ALLOW_THREADS
    return done || PyErr_NoMemory();
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int set, threads;
    PyObject *calls;
    const char *starts = NULL;
    Py_ssize_t size = 0;
    if (!PyArg_ParseTuple(arguments, "iiO!|y#", &set, &threads, &PyTuple_Type, &calls, &starts, &size)) return NULL;
    Parts parts = {starts ? size / (int64_t)sizeof(int32_t) - 1 : 1, (const int32_t *)starts};
    if (!within(set, 0, usable_count) || !within(threads, 1, MAX_THREADS))
        return PyErr_Format(PyExc_ValueError, "there is no instruction set %d with %d threads", set, threads);
    Py_ssize_t count = PyTuple_Size(calls);
    Task *tasks = PyMem_Calloc(count, sizeof *tasks);
    Held *held = PyMem_Calloc(count, sizeof *held);
    bool done = tasks && held ? read_and_run(set, threads, calls, parts, tasks, held) : PyErr_NoMemory() != NULL;
    for (Py_ssize_t index = 0; held && index < count; index++) release(held + index);
    PyMem_Free(held);
    PyMem_Free(tasks);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"run", run, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    usable_count = find_usable_sets(usable);
    return PyModuleDef_Init(&definition);
}
