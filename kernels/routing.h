/* Sorts a step's pairs of a token and an expert. It is done before the threads start, as each must count the same
 * items for a stage however late it comes. */
#pragma once

#include <string.h>

#include "kernels.h"

static inline int64_t routing_bytes(const LinearTask *task) {
    return (task->rows + task->routing.experts + 2) * sizeof(int32_t);
}

/* chosen: [rows]. False if one of them is no expert. */
static bool sort_pairs(LinearTask *task, const int64_t *chosen, int32_t *memory) {
    int64_t experts = task->routing.experts;
    int32_t *order = memory, *starts = memory + task->rows;
    memset(starts, 0, (experts + 2) * sizeof *starts);
    for (int64_t pair = 0; pair < task->rows; pair++) {
        if (chosen[pair] < 0 || chosen[pair] >= experts) return false;
        starts[chosen[pair] + 2]++;
    }
    /* Each start is kept one place too far on, and grows into that of the next expert. */
    for (int64_t at = 2; at <= experts; at++) starts[at] += starts[at - 1];
    for (int64_t pair = 0; pair < task->rows; pair++) order[starts[chosen[pair] + 1]++] = pair;
    task->routing.order = order;
    task->routing.starts = starts;
    return true;
}
