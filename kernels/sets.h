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

/* One task after another, waking the threads only once. False if there was no memory to work in. */
static bool run_tasks(const InstructionSet *set, const Task *tasks, int64_t count, int threads) {
    int64_t counter_bytes = (threads + 1) * sizeof(Counter), scratch_bytes = 0;
    for (const Task *task = tasks; task < tasks + count; task++) {
        if (task->kind == LINEAR_TASK) scratch_bytes = greater(scratch_bytes, set->scratch_bytes(&task->linear));
        if (task->kind == ROW_TASK) scratch_bytes = greater(scratch_bytes, threads * local_bytes(&task->row));
    }
    Counter *counters = aligned_alloc(CACHE_LINE, counter_bytes + scratch_bytes);
    if (!counters) return false;
    memset(counters, 0, counter_bytes);
#pragma omp parallel num_threads(threads)
    {
        Worker worker = {.index = omp_get_thread_num(), .count = omp_get_num_threads(), .taken = counters,
                         .done = counters + threads, .scratch = (char *)counters + counter_bytes,
                         .ahead = {.later = tasks, .end_task = tasks + count}};
        look_ahead(&worker);
        for (const Task *task = tasks; task < tasks + count; task++) {
            switch (task->kind) {
            case LINEAR_TASK: set->linear(&task->linear, &worker); break;
            case ATTENTION_TASK: set->attention(&task->attention, &worker); break;
            case CONVOLUTION_TASK: set->convolution(&task->convolution, &worker); break;
            case SCAN_TASK: set->scan(&task->scan, &worker); break;
            case ROW_TASK: set->rows(&task->row, &worker); break;
            }
        }
    }
    free(counters);
    return true;
}
