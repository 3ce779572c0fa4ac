/* How threads share the work. It comes in stages, each a number of independent items.
 *
 * A thread takes the items of its own share in order, and then helps with the others' shares. A stage is over
 * when its items are done, and not when every thread has come by. So a thread that has lost its core to another
 * process holds the rest up only if it is in the middle of an item. */
#pragma once

#include <sched.h>
#include <stdatomic.h>

#include "kernels.h"

/* It only grows, from one stage to the next, so a thread that comes late finds nothing to take. */
typedef struct {
    _Alignas(CACHE_LINE) _Atomic int64_t value;
} Counter;

/* The weights that a thread will read first in its next product. It prefetches them whenever it has to wait. */
typedef struct {
    const Task *later, *end_task; /* the tasks after that product */
    const char *next, *end;       /* in the first stream */
    int64_t stream_bytes;
} Lookahead;

/* One thread's view of the team. */
struct Worker {
    int index, count;
    Counter *taken; /* [count]: places in each thread's shares */
    Counter *done;  /* items */
    char *scratch;  /* the same for all */
    int64_t items, share, first_place, due; /* of this stage; `done` reaches `due` at its end */
    int64_t own_done;
    int shares_emptied;
    Lookahead ahead;
};

/* Moves on to the next linear task. Which experts one will read is not known yet. */
static inline void look_ahead(Worker *worker) {
    enum { MOST_BYTES = 64 * 1024 }; /* of each stream, so that all stays in the second-level cache */
    Lookahead *ahead = &worker->ahead;
    ahead->next = ahead->end;
    while (ahead->later < ahead->end_task && ahead->later->kind != LINEAR_TASK) ahead->later++;
    if (ahead->later == ahead->end_task) return;
    const LinearTask *task = &ahead->later++->linear;
    if (task->routing.experts) return;
    int64_t panels = count_of(task->outputs, PANEL), share = count_of(panels, worker->count);
    int64_t bytes = ahead->stream_bytes = stream_bytes(task->format, task->inputs, task->outputs);
    int64_t start = smaller(worker->index * share, panels) * bytes / panels;
    ahead->next = (const char *)task->weights + start;
    ahead->end = ahead->next + smaller(MOST_BYTES, smaller(share * bytes / panels, bytes - start));
}

static inline void open_stage(Worker *worker, int64_t items) {
    worker->first_place += worker->share;
    worker->items = items;
    worker->share = count_of(items, worker->count);
    worker->due += items;
    worker->own_done = worker->shares_emptied = 0;
}

static inline void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

/* A long wait suggests that the awaited thread has no core, and may need this one. */
static inline void close_stage(Worker *worker) {
    enum { PATIENT_SPINS = 2000 };
    if (worker->own_done) atomic_fetch_add(&worker->done->value, worker->own_done);
    for (int64_t spins = 0; atomic_load(&worker->done->value) < worker->due; spins++) {
        Lookahead *ahead = &worker->ahead;
        if (ahead->next < ahead->end) {
            for (int stream = 0; stream < STREAMS; stream++)
                __builtin_prefetch(ahead->next + stream * ahead->stream_bytes, 0, 3);
            ahead->next += CACHE_LINE;
        } else if (spins < PATIENT_SPINS) {
            relax();
        } else {
            sched_yield();
        }
    }
}

/* False once the stage is over. */
static inline bool take_item(Worker *worker, int64_t *item) {
    for (; worker->shares_emptied < worker->count; worker->shares_emptied++) {
        int owner = (worker->index + worker->shares_emptied) % worker->count;
        int64_t first_item = owner * worker->share;
        int64_t end_place = worker->first_place + smaller(worker->share, worker->items - first_item);
        int64_t seen = atomic_load(&worker->taken[owner].value);
        for (int64_t place; (place = greater(seen, worker->first_place)) < end_place;) {
            if (!atomic_compare_exchange_weak(&worker->taken[owner].value, &seen, place + 1)) continue;
            *item = first_item + place - worker->first_place;
            worker->own_done++;
            return true;
        }
    }
    close_stage(worker);
    return false;
}

/* A stage. Every thread must come to the same ones, in the same order. */
#define SHARE_OUT(item, items, worker) for (int64_t item = (open_stage(worker, items), 0); take_item(worker, &item);)
