/* The Python face of the kernels. It takes plain contiguous buffers and checks every size and index. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

typedef struct {
    const char *name;
    LinearKernel *linear;
    AttentionKernel *attention;
} InstructionSet;

#define DECLARE(name) \
    LinearKernel linear_##name; \
    AttentionKernel attention_##name; \
    static const InstructionSet name = {#name, linear_##name, attention_##name};

DECLARE(portable)
#ifdef HAVE_X86_KERNELS
DECLARE(avx2)
DECLARE(avx512)
DECLARE(avx512_vnni)
#endif

/* Those that this CPU runs, the fastest first. Written once, on import. */
static const InstructionSet *usable[4];
static int usable_count;

static void find_usable_sets(void) {
    usable_count = 0;
#ifdef HAVE_X86_KERNELS
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) usable[usable_count++] = &avx512_vnni;
    if (has_avx512) usable[usable_count++] = &avx512;
    if (has_avx2) usable[usable_count++] = &avx2;
#endif
    usable[usable_count++] = &portable;
}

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

enum { WEIGHTS, BIAS, NORM_WEIGHT, NORM_BIAS, SOURCE, RESIDUAL, PRODUCT, LINEAR_BUFFERS };

static bool linear_fits(const LinearTask *task, const Py_buffer *buffers) {
    bool normed = task->prologue == RMS_NORM || task->prologue == LAYER_NORM;
    int64_t packs = count_of(task->outputs, PANEL) * count_of(task->inputs, GROUP);
    return buffers[WEIGHTS].len == packs * packed_bytes(task->format) &&
           absent_or_holds(buffers + BIAS, task->outputs) &&
           holds(buffers + NORM_WEIGHT, normed ? task->inputs : 0) &&
           holds(buffers + NORM_BIAS, task->prologue == LAYER_NORM ? task->inputs : 0) &&
           holds(buffers + SOURCE, task->rows * task->inputs * (task->prologue == SILU_GATE ? 2 : 1)) &&
           absent_or_holds(buffers + RESIDUAL, task->rows * task->outputs) &&
           holds(buffers + PRODUCT, task->rows * task->outputs);
}

static PyObject *linear(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int set, threads, format, inputs, outputs, prologue;
    float epsilon;
    Py_buffer buffers[LINEAR_BUFFERS];
    if (!PyArg_ParseTuple(arguments, "iiiiiy*z*ifz*z*y*z*w*", &set, &threads, &format, &inputs, &outputs,
                          buffers + WEIGHTS, buffers + BIAS, &prologue, &epsilon, buffers + NORM_WEIGHT,
                          buffers + NORM_BIAS, buffers + SOURCE, buffers + RESIDUAL, buffers + PRODUCT))
        return NULL;
    bool valid = within(set, 0, usable_count) && threads > 0 && within(format, 0, FORMAT_COUNT) &&
                 within(prologue, 0, PROLOGUE_COUNT) && within(inputs, 1, MAX_FEATURES) &&
                 within(outputs, 1, MAX_FEATURES);
    LinearTask task = {
        .rows = valid ? buffers[PRODUCT].len / sizeof(float) / outputs : 0, .inputs = inputs, .outputs = outputs,
        .format = format, .prologue = prologue, .epsilon = epsilon,
        .norm_weight = buffers[NORM_WEIGHT].buf, .norm_bias = buffers[NORM_BIAS].buf,
        .weights = buffers[WEIGHTS].buf, .bias = buffers[BIAS].buf,
        .source = buffers[SOURCE].buf, .residual = buffers[RESIDUAL].buf, .result = buffers[PRODUCT].buf,
    };
    if (!valid || !linear_fits(&task, buffers)) {
        PyErr_SetString(PyExc_ValueError, "linear: the buffers do not fit the sizes given");
    } else if (task.rows > 0) {
        bool done;
        Py_BEGIN_ALLOW_THREADS
        done = usable[set]->linear(&task, threads);
        Py_END_ALLOW_THREADS
        if (!done) PyErr_NoMemory();
    }
    return finish(buffers, LINEAR_BUFFERS);
}

enum { SPANS, BLOCK_TABLE, ROTARY, KEYS, VALUES, QKV, MIXED, ATTENTION_BUFFERS };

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
        !within(size, 1, MAX_HEAD_SIZE + 1) || (task->rotary && size % 2))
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
    Py_buffer buffers[ATTENTION_BUFFERS];
    if (!PyArg_ParseTuple(arguments, "iiiiipy*y*z*w*w*y*w*", &set, &threads, &heads, &kv_heads, &head_size, &causal,
                          buffers + SPANS, buffers + BLOCK_TABLE, buffers + ROTARY, buffers + KEYS,
                          buffers + VALUES, buffers + QKV, buffers + MIXED))
        return NULL;
    AttentionTask task = {
        .heads = heads, .kv_heads = kv_heads, .head_size = head_size, .causal = causal,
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
    find_usable_sets();
    return PyModuleDef_Init(&definition);
}
