/* Runs the kernels for a Python on another architecture (see emulated_kernels.py).
 *
 * It prints the usable instruction sets, then answers calls until its input ends. A call is the arguments
 * that kernels/module.c takes, in their order; the answer is the buffers that the kernel writes. */

#include <stdio.h>
#include <stdlib.h>

#include "routing.h"
#include "sets.h"

typedef struct {
    void *bytes; /* NULL for None */
    int64_t size;
} Buffer;

static void *held[256];
static int held_count;

static void receive(void *to, int64_t size) {
    if (fread(to, 1, size, stdin) != (size_t)size) exit(0);
}

static int64_t integer(void) {
    int64_t value;
    receive(&value, sizeof value);
    return value;
}

static float real(void) {
    double value;
    receive(&value, sizeof value);
    return value;
}

static void *hold(int64_t size) { return held[held_count++] = malloc(size); }

static Buffer buffer(void) {
    Buffer read = {NULL, integer()};
    if (read.size >= 0) receive(read.bytes = hold(read.size), read.size);
    return read;
}

static void answer(Buffer written) { fwrite(written.bytes, 1, written.size, stdout); }

static void read_update(int64_t inputs, Update *update) {
    Buffer parts = buffer(), down = buffer(), up = buffer();
    *update = (Update){.down = down.bytes, .up = up.bytes,
                       .part_count = parts.size / sizeof(UpdatePart), .parts = parts.bytes};
    update->affine = buffer().bytes;
    update->norm_weight = buffer().bytes;
    update->norm_bias = buffer().bytes;
    update->is_bfloat16 = integer();
    update->strips = down.size / update_weight_bytes(update->is_bfloat16) / STRIP / inputs;
    update->lines = up.size / update_weight_bytes(update->is_bfloat16) / PANEL;
    update->first_row = integer();
    update->end_row = integer();
}

/* Returns the buffer of the mixed rows, which is empty for a plain layer. */
static Buffer read_routing(LinearTask *task) {
    if (!(task->routing.experts = integer())) return (Buffer){0};
    task->routing.choices = integer();
    task->routing.repeats = integer();
    if (!sort_pairs(task, buffer().bytes, hold(routing_bytes(task)))) abort();
    task->routing.shares = buffer().bytes;
    Buffer mixed = buffer();
    task->routing.mixed = mixed.bytes;
    return mixed;
}

static void linear(const InstructionSet *set, int threads) {
    LinearTask task = {.format = integer()};
    task.inputs = integer();
    task.outputs = integer();
    task.weights = buffer().bytes;
    task.levels = buffer().bytes;
    task.bias = buffer().bytes;
    task.prologue = integer();
    task.epsilon = real();
    task.norm_weight = buffer().bytes;
    task.norm_bias = buffer().bytes;
    task.source = buffer().bytes;
    task.residual = buffer().bytes;
    Buffer result = buffer();
    task.result = result.bytes;
    task.rows = result.size / sizeof(float) / task.outputs;
    task.update_count = integer();
    Update *updates = hold(task.update_count * sizeof *updates);
    for (int64_t index = 0; index < task.update_count; index++) read_update(task.inputs, updates + index);
    task.updates = updates;
    Buffer mixed = read_routing(&task);
    if (!run_tasks(set, &(Task){.linear = task}, 1, threads)) abort();
    answer(result);
    if (mixed.size) answer(mixed);
}

static HeadNorm head_norm(int64_t size) {
    Buffer weight = buffer();
    return (HeadNorm){weight.bytes, real(), weight.size == size * (int64_t)sizeof(float) ? 0 : size};
}

static void attention(const InstructionSet *set, int threads) {
    AttentionTask task = {.heads = integer()};
    task.kv_heads = integer();
    task.head_size = integer();
    task.key_packing = integer();
    task.value_packing = integer();
    task.causal = integer();
    Buffer spans = buffer();
    task.spans = spans.bytes;
    task.span_count = spans.size / sizeof(Span);
    task.block_table = buffer().bytes;
    task.rotary = buffer().bytes;
    Buffer keys = buffer(), values = buffer();
    task.keys = keys.bytes;
    task.values = values.bytes;
    task.window = integer();
    task.lookahead = integer();
    task.scale = real();
    task.soft_cap = real();
    task.sinks = buffer().bytes;
    Buffer bias = buffer();
    task.distance_bias = bias.bytes;
    task.bias_width = bias.size / sizeof(float) / task.heads;
    task.query_norm = head_norm(task.head_size);
    task.key_norm = head_norm(task.head_size);
    task.parts = integer();
    task.qkv = buffer().bytes;
    Buffer result = buffer();
    task.result = result.bytes;
    if (!run_tasks(set, &(Task){.kind = ATTENTION_TASK, .attention = task}, 1, threads)) abort();
    answer(keys);
    answer(values);
    answer(result);
}

/* Reads the last arguments, which are the same for both kinds of recurrence, and runs the task. */
static void recur(const InstructionSet *set, int threads, Task *task, const StateSpan **spans, int64_t *span_count,
                  float **states, float **result) {
    Buffer table = buffer(), kept = buffer(), computed = buffer();
    *spans = table.bytes;
    *span_count = table.size / sizeof(StateSpan);
    *states = kept.bytes;
    *result = computed.bytes;
    if (!run_tasks(set, task, 1, threads)) abort();
    answer(kept);
    answer(computed);
}

static void convolution(const InstructionSet *set, int threads) {
    Task task = {.kind = CONVOLUTION_TASK};
    ConvolutionTask *own = &task.convolution;
    own->taps = integer();
    own->channels = integer();
    own->silu = integer();
    own->weight = buffer().bytes;
    own->bias = buffer().bytes;
    own->source = buffer().bytes;
    recur(set, threads, &task, &own->spans, &own->span_count, &own->states, &own->result);
}

static void scan(const InstructionSet *set, int threads) {
    Task task = {.kind = SCAN_TASK};
    ScanTask *own = &task.scan;
    own->heads = integer();
    own->key_size = integer();
    own->value_size = integer();
    own->groups = integer();
    own->decays = integer();
    own->is_delta = integer();
    own->query = buffer().bytes;
    own->key = buffer().bytes;
    own->value = buffer().bytes;
    own->log_decay = buffer().bytes;
    own->strength = buffer().bytes;
    recur(set, threads, &task, &own->spans, &own->span_count, &own->states, &own->result);
}

static void rows(const InstructionSet *set, int threads) {
    Buffer instructions = buffer();
    RowTask task = {.instructions = instructions.bytes, .instruction_count = instructions.size / sizeof(Instruction)};
    task.constants = buffer().bytes;
    task.local_count = integer();
    task.rows = integer();
    Buffer memory = buffer();
    task.memory = memory.bytes;
    if (!run_tasks(set, &(Task){.kind = ROW_TASK, .row = task}, 1, threads)) abort();
    answer(memory);
}

static void (*const KINDS[])(const InstructionSet *, int) = {linear, attention, convolution, scan, rows};

int main(void) {
    const InstructionSet *usable[MAX_SETS];
    int count = find_usable_sets(usable);
    for (int index = 0; index < count; index++) printf("%s%c", usable[index]->name, index + 1 < count ? ' ' : '\n');
    while (fflush(stdout) == 0) {
        TaskKind kind = integer();
        const InstructionSet *set = usable[integer()];
        KINDS[kind](set, integer());
        while (held_count) free(held[--held_count]);
    }
}
