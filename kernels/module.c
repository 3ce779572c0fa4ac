/* The Python face of the kernels. It takes plain contiguous buffers and checks every size and index. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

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

enum { MAX_FEATURES = 1 << 24, MAX_HEADS = 1 << 12 }; /* far above any model; no product of sizes overflows */

static PyObject *finish(Py_buffer *buffers, int count) {
    for (int index = 0; index < count; index++) PyBuffer_Release(buffers + index);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

enum { WEIGHTS, LEVEL_TABLE, BIAS, NORM_WEIGHT, NORM_BIAS, SOURCE, RESIDUAL, PRODUCT, LINEAR_BUFFERS };

static bool linear_fits(const LinearTask *task, const Py_buffer *buffers) {
    bool normed = task->prologue == RMS_NORM || task->prologue == LAYER_NORM;
    int64_t packs = count_of(task->outputs, PANEL) * count_of(task->inputs, GROUP);
    return buffers[WEIGHTS].len == packs * packed_bytes(task->format) &&
           holds(buffers + LEVEL_TABLE, has_levels(task->format) ? LEVELS : 0) &&
           absent_or_holds(buffers + BIAS, task->outputs) &&
           holds(buffers + NORM_WEIGHT, normed ? task->inputs : 0) &&
           holds(buffers + NORM_BIAS, task->prologue == LAYER_NORM ? task->inputs : 0) &&
           holds(buffers + SOURCE, task->rows * task->inputs * (task->prologue == SILU_GATE ? 2 : 1)) &&
           absent_or_holds(buffers + RESIDUAL, task->rows * task->outputs) &&
           holds(buffers + PRODUCT, task->rows * task->outputs);
}

enum { PARTS, DOWN, UP, UPDATE_BUFFERS };

static bool update_fits(const LinearTask *task, const Update *update, const Py_buffer *buffers) {
    int64_t lines = buffers[UP].len / sizeof(float[PANEL]);
    for (const UpdatePart *part = update->parts; part < update->parts + update->part_count; part++) {
        if (!within(part->first_panel, 0, part->end_panel) || part->end_panel > count_of(task->outputs, PANEL) ||
            part->first_rank < 0 || !within(part->rank, 0, update->strips * STRIP - part->first_rank + 1) ||
            !within(part->first_line, 0, lines - (int64_t)(part->end_panel - part->first_panel) * part->rank + 1))
            return false;
    }
    for (const Update *earlier = task->updates; earlier < update; earlier++)
        if (earlier->first_row < update->end_row && update->first_row < earlier->end_row) return false;
    return holds(buffers + DOWN, update->strips * task->inputs * STRIP) &&
           within(update->first_row, 0, update->end_row + 1) && update->end_row <= task->rows;
}

/* entry: ((parts, down, up), first_row, end_row) */
static bool read_update(PyObject *entry, const LinearTask *task, Update *update, Py_buffer *buffers) {
    int first_row, end_row;
    if (!PyArg_ParseTuple(entry, "(y*y*y*)ii", buffers + PARTS, buffers + DOWN, buffers + UP, &first_row, &end_row))
        return false;
    *update = (Update){
        .first_row = first_row, .end_row = end_row, .strips = buffers[DOWN].len / sizeof(float[STRIP]) / task->inputs,
        .part_count = buffers[PARTS].len / sizeof(UpdatePart), .parts = buffers[PARTS].buf,
        .down = buffers[DOWN].buf, .up = buffers[UP].buf,
    };
    if (update_fits(task, update, buffers)) return true;
    PyErr_SetString(PyExc_ValueError, "linear: the updates do not fit the sizes given");
    return false;
}

static void multiply(int set, int threads, const LinearTask *task) {
    if (task->rows == 0) return;
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = usable[set]->linear(task, threads);
    Py_END_ALLOW_THREADS
    if (!done) PyErr_NoMemory();
}

static void multiply_with_updates(int set, int threads, LinearTask *task, PyObject *entries) {
    Py_ssize_t count = PyTuple_Size(entries), read = 0;
    Update *updates = PyMem_Calloc(count, sizeof *updates);
    Py_buffer *buffers = PyMem_Calloc(count * UPDATE_BUFFERS, sizeof *buffers);
    task->updates = updates;
    task->update_count = count;
    if (updates && buffers) {
        while (read < count &&
               read_update(PyTuple_GetItem(entries, read), task, updates + read, buffers + read * UPDATE_BUFFERS))
            read++;
        if (read == count) multiply(set, threads, task);
        for (Py_ssize_t index = 0; index < count * UPDATE_BUFFERS; index++) PyBuffer_Release(buffers + index);
    } else {
        PyErr_NoMemory();
    }
    PyMem_Free(buffers);
    PyMem_Free(updates);
}

static PyObject *linear(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int set, threads, format, inputs, outputs, prologue;
    float epsilon;
    Py_buffer buffers[LINEAR_BUFFERS];
    PyObject *updates;
    if (!PyArg_ParseTuple(arguments, "iiiiiy*z*z*ifz*z*y*z*w*O!", &set, &threads, &format, &inputs, &outputs,
                          buffers + WEIGHTS, buffers + LEVEL_TABLE, buffers + BIAS, &prologue, &epsilon,
                          buffers + NORM_WEIGHT, buffers + NORM_BIAS, buffers + SOURCE, buffers + RESIDUAL,
                          buffers + PRODUCT, &PyTuple_Type, &updates))
        return NULL;
    bool valid = within(set, 0, usable_count) && threads > 0 && within(format, 0, FORMAT_COUNT) &&
                 within(prologue, 0, PROLOGUE_COUNT) && within(inputs, 1, MAX_FEATURES) &&
                 within(outputs, 1, MAX_FEATURES);
    LinearTask task = {
        .rows = valid ? buffers[PRODUCT].len / sizeof(float) / outputs : 0, .inputs = inputs, .outputs = outputs,
        .format = format, .prologue = prologue, .epsilon = epsilon,
        .norm_weight = buffers[NORM_WEIGHT].buf, .norm_bias = buffers[NORM_BIAS].buf,
        .weights = buffers[WEIGHTS].buf, .levels = buffers[LEVEL_TABLE].buf, .bias = buffers[BIAS].buf,
        .source = buffers[SOURCE].buf, .residual = buffers[RESIDUAL].buf, .result = buffers[PRODUCT].buf,
    };
    if (!valid || !linear_fits(&task, buffers)) {
        PyErr_SetString(PyExc_ValueError, "linear: the buffers do not fit the sizes given");
    } else if (PyTuple_Size(updates) > 0) {
        multiply_with_updates(set, threads, &task, updates);
    } else {
        multiply(set, threads, &task);
    }
    return finish(buffers, LINEAR_BUFFERS);
}

enum { SPANS, BLOCK_TABLE, ROTARY, KEYS, VALUES, QUERY_NORM, KEY_NORM, QKV, MIXED, ATTENTION_BUFFERS };

/* The spans must cover the rows in order, and own a block of the cache for each of their tokens. */
static bool spans_fit(const AttentionTask *task, int64_t rows, int64_t table_size, int64_t blocks) {
    for (int64_t index = 0; index < table_size; index++)
        if (!within(task->block_table[index], 0, blocks)) return false;
    int64_t row = 0;
    for (const Span *span = task->spans; span < task->spans + task->span_count; row += span++->length) {
        int64_t end = (int64_t)span->start + span->length;
        if (span->first_row != row || span->length < 1 || span->start < 0 || span->first_block < 0 ||
            span->first_block + count_of(end, PANEL) > table_size)
            return false;
    }
    return row == rows;
}

static bool attention_fits(const AttentionTask *task, const Py_buffer *buffers) {
    int64_t size = task->head_size, block_slots = task->kv_heads * PANEL;
    if (!within(task->heads, 1, MAX_HEADS) || task->kv_heads < 1 || task->heads % task->kv_heads ||
        !within(size, 1, MAX_HEAD_SIZE + 1) || (task->rotary && size % 2) || task->window < 1 ||
        !absent_or_holds(buffers + QUERY_NORM, size) || !absent_or_holds(buffers + KEY_NORM, size))
        return false;
    int64_t rows = buffers[MIXED].len / sizeof(float) / (task->heads * size);
    int64_t blocks = buffers[KEYS].len / sizeof(float) / (block_slots * size);
    return holds(buffers + MIXED, rows * task->heads * size) && absent_or_holds(buffers + ROTARY, rows * size) &&
           holds(buffers + QKV, rows * (task->heads + 2 * task->kv_heads) * size) &&
           holds(buffers + VALUES, blocks * block_slots * count_of(size, PANEL) * PANEL) &&
           spans_fit(task, rows, buffers[BLOCK_TABLE].len / sizeof(int32_t), blocks);
}

static PyObject *attention(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int set, threads, heads, kv_heads, head_size, causal;
    long long window;
    float query_epsilon, key_epsilon;
    Py_buffer buffers[ATTENTION_BUFFERS];
    if (!PyArg_ParseTuple(arguments, "iiiiipy*y*z*w*w*Lz*fz*fy*w*", &set, &threads, &heads, &kv_heads, &head_size,
                          &causal, buffers + SPANS, buffers + BLOCK_TABLE, buffers + ROTARY, buffers + KEYS,
                          buffers + VALUES, &window, buffers + QUERY_NORM, &query_epsilon, buffers + KEY_NORM,
                          &key_epsilon, buffers + QKV, buffers + MIXED))
        return NULL;
    AttentionTask task = {
        .heads = heads, .kv_heads = kv_heads, .head_size = head_size, .causal = causal, .window = window,
        .query_norm = {buffers[QUERY_NORM].buf, query_epsilon}, .key_norm = {buffers[KEY_NORM].buf, key_epsilon},
        .span_count = buffers[SPANS].len / sizeof(Span), .spans = buffers[SPANS].buf,
        .block_table = buffers[BLOCK_TABLE].buf, .rotary = buffers[ROTARY].buf, .qkv = buffers[QKV].buf,
        .keys = buffers[KEYS].buf, .values = buffers[VALUES].buf, .result = buffers[MIXED].buf,
    };
    if (!within(set, 0, usable_count) || threads < 1 || !attention_fits(&task, buffers)) {
        PyErr_SetString(PyExc_ValueError, "attention: the buffers do not fit the sizes given");
    } else {
        Py_BEGIN_ALLOW_THREADS
        usable[set]->attention(&task, threads);
        Py_END_ALLOW_THREADS
    }
    return finish(buffers, ATTENTION_BUFFERS);
}

static PyMethodDef methods[] = {
    {"instruction_sets", instruction_sets, METH_NOARGS, NULL},
    {"linear", linear, METH_VARARGS, NULL},
    {"attention", attention, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernels", .m_methods = methods};

PyMODINIT_FUNC PyInit__kernels(void) {
    usable_count = find_usable_sets(usable);
    return PyModuleDef_Init(&definition);
}
