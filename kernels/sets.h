/* The instruction sets that setup.py compiles the kernels for, and which of them this CPU runs. */
#pragma once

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
#if defined(__x86_64__)
DECLARE(avx2)
DECLARE(avx512)
DECLARE(avx512_vnni)
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
DECLARE(neon_dot)
#endif

enum { MAX_SETS = 4 };

/* Lists them, the fastest first, and returns their number. */
static int find_usable_sets(const InstructionSet *usable[MAX_SETS]) {
    int count = 0;
#if defined(__x86_64__)
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) usable[count++] = &avx512_vnni;
    if (has_avx512) usable[count++] = &avx512;
    if (has_avx2) usable[count++] = &avx2;
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable[count++] = &neon_dot;
#endif
    usable[count++] = &portable;
    return count;
}
