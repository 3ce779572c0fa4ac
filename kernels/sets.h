/* The instruction sets that setup.py compiles the kernels for, which of them this CPU runs, and how. */
#pragma once

#include <omp.h>
#include <stdlib.h>
#include <string.h>

#include "team.h"

typedef struct {
    const char *name;
    LinearKernel *linear;
    AttentionKernel *attention;
    ConvolutionKernel *convolution;
    ScanKernel *scan;
    RowKernel *rows;
    ScratchBytes *scratch_bytes;
} InstructionSet;

#define DECLARE(name) \
    LinearKernel linear_##name; \
    AttentionKernel attention_##name; \
    ConvolutionKernel convolution_##name; \
    ScanKernel scan_##name; \
    RowKernel rows_##name; \
    ScratchBytes scratch_bytes_##name; \
    static const InstructionSet name = {#name, linear_##name, attention_##name, convolution_##name, scan_##name, \
                                        rows_##name, scratch_bytes_##name};

DECLARE(portable)
#if defined(__x86_64__)
DECLARE(avx2)
#if __GNUC__ >= 11
DECLARE(avx_vnni)
#endif
DECLARE(avx512)
DECLARE(avx512_vnni)
DECLARE(avx512_amd)
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
DECLARE(neon_dot)
#endif

enum { MAX_SETS = 6 };

/* Lists them, the fastest first, and returns their number. */
static int find_usable_sets(const InstructionSet *usable[MAX_SETS]) {
    int count = 0;
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) {
        bool is_amd = __builtin_cpu_is("amd");
        usable[count++] = is_amd ? &avx512_amd : &avx512_vnni;
        usable[count++] = is_amd ? &avx512_vnni : &avx512_amd;
    }
    if (has_avx512) usable[count++] = &avx512;
#if __GNUC__ >= 11
    if (has_avx2 && __builtin_cpu_supports("avxvnni")) usable[count++] = &avx_vnni;
#endif
    if (has_avx2) usable[count++] = &avx2;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &neon_dot;
#endif
    usable[count++] = &portable;
    return count;
}

/* Rows that depend on no others through all the tasks, as whole sequences of an encoder. A thread takes a part by
 * itself, so what passes between tasks stays in its own cache, and it waits for no other. Once none is left, it joins
 * the parts that are under way as a thread that has come late (see team.h). */
typedef struct {
    int64_t count;
    const int32_t *starts; /* [count + 1] rows; NULL if the one part has all */
} Parts;

static Task cut_task(const Task *whole, Parts parts, int64_t part) {
    Task task = *whole;
    if (!parts.starts) return task;
    int64_t first = parts.starts[part], end = parts.starts[part + 1];
    if (task.kind == ROW_TASK) {
        task.row.rows_before = first, task.row.rows_after = task.row.rows - end;
    } else if (task.kind == LINEAR_TASK) {
        LinearTask *own = &task.linear;
        own->rows = end - first;
        own->source += first * own->inputs * (is_gated(own->prologue) ? 2 : 1);
        own->result += first * own->outputs;
        if (own->residual) own->residual += first * own->outputs;
    } else {
        AttentionTask *own = &task.attention;
        while (own->span_count && own->spans->first_row < first) own->spans++, own->span_count--;
        while (own->span_count && own->spans[own->span_count - 1].first_row >= end) own->span_count--;
    }
    return task;
}

static void run_part(const InstructionSet *set, const Task *tasks, int64_t count, Parts parts, int64_t part,
                     Counter *counters, char *scratch) {
    Worker worker = {.index = omp_get_thread_num(), .count = omp_get_num_threads(), .done = counters,
                     .taken = counters + 1, .scratch = scratch, .ahead = {.later = tasks, .end_task = tasks + count}};
    look_ahead(&worker);
    for (int64_t index = 0; index < count; index++) {
        Task task = cut_task(tasks + index, parts, part);
        switch (task.kind) {
        case LINEAR_TASK: set->linear(&task.linear, &worker); break;
        case ATTENTION_TASK: set->attention(&task.attention, &worker); break;
        case CONVOLUTION_TASK: set->convolution(&task.convolution, &worker); break;
        case SCAN_TASK: set->scan(&task.scan, &worker); break;
        case ROW_TASK: set->rows(&task.row, &worker); break;
        }
    }
}

static int64_t count_scratch(const InstructionSet *set, const Task *tasks, int64_t count, Parts parts, int threads) {
    int64_t bytes = 0, longest = 0;
    for (int64_t part = 1; part < parts.count; part++)
        if (parts.starts[part + 1] - parts.starts[part] > parts.starts[longest + 1] - parts.starts[longest]) longest = part;
    for (int64_t index = 0; index < count; index++) {
        Task task = cut_task(tasks + index, parts, longest);
        if (task.kind == LINEAR_TASK) bytes = greater(bytes, set->scratch_bytes(&task.linear));
        if (task.kind == ROW_TASK) bytes = greater(bytes, threads * local_bytes(&task.row));
    }
    return count_of(bytes, CACHE_LINE) * CACHE_LINE;
}

/* One task after another, waking the threads only once. False if there was no memory to work in. */
static bool run_in_parts(const InstructionSet *set, const Task *tasks, int64_t count, Parts parts, int threads) {
    int64_t most_lanes = smaller(parts.count, threads), counter_count = parts.count * (threads + 1) + most_lanes;
    int64_t scratch_bytes = count_scratch(set, tasks, count, parts, threads);
    Counter *counters = aligned_alloc(CACHE_LINE, counter_count * sizeof(Counter) + most_lanes * scratch_bytes);
    if (!counters) return false;
    memset(counters, 0, counter_count * sizeof(Counter));
    /* A lane is a scratch, and the part that is using it. Only the thread of the same number moves it on. */
    Counter *lanes = counters + parts.count * (threads + 1);
    for (int64_t lane = 0; lane < most_lanes; lane++) lanes[lane].value = lane;
    _Atomic int64_t later_parts = 0;
#pragma omp parallel num_threads(threads)
    {
        int64_t own = omp_get_thread_num(), lane_count = smaller(most_lanes, omp_get_num_threads());
        for (int64_t turn = 0; turn < lane_count; turn++) {
            int64_t lane = (own + turn) % lane_count, part = atomic_load(&lanes[lane].value);
            char *scratch = (char *)(counters + counter_count) + lane * scratch_bytes;
            for (;; atomic_store(&lanes[lane].value, part)) {
                run_part(set, tasks, count, parts, part, counters + part * (threads + 1), scratch);
                if (lane != own || (part = lane_count + atomic_fetch_add(&later_parts, 1)) >= parts.count) break;
            }
        }
    }
    free(counters);
    return true;
}

static inline bool run_tasks(const InstructionSet *set, const Task *tasks, int64_t count, int threads) {
    return run_in_parts(set, tasks, count, (Parts){1, NULL}, threads);
}
