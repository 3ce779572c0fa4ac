/* result = prologue(source) x (weights + an adapter's update) + bias + residual */

#include "products.h"

/* Goes through the experts in use. Each is a task of its own, and a stage has the items of all. */
typedef struct {
    const LinearTask *whole;
    const Worker *worker; /* NULL to count the scratch */
    bool multiplies;      /* or else prepares */
    int64_t next_expert, end_byte, first_item, end_item, blocks;
    LinearTask task;
    Prepared prepared;
} ExpertWalk;

/* To the expert that has the item, or else to the last one. */
static void walk_to(ExpertWalk *walk, int64_t item) {
    const LinearTask *whole = walk->whole;
    const int32_t *starts = whole->routing.starts;
    if (item < walk->first_item) walk->next_expert = walk->end_byte = walk->end_item = 0;
    while (item >= walk->end_item && walk->next_expert < whole->routing.experts) {
        int64_t expert = walk->next_expert++, panels = count_of(whole->outputs, PANEL);
        if (starts[expert] == starts[expert + 1]) continue;
        walk->task = *whole;
        walk->task.rows = starts[expert + 1] - starts[expert];
        walk->task.routing.order += starts[expert];
        if (whole->bias) walk->task.bias += expert * whole->outputs;
        char *scratch = walk->worker ? walk->worker->scratch + walk->end_byte : NULL;
        walk->end_byte += lay_out(&walk->task, scratch, &walk->prepared);
        walk->prepared.first_panel = expert * panels;
        walk->blocks = count_row_blocks(&walk->task, &walk->prepared, 1);
        walk->first_item = walk->end_item;
        walk->end_item += walk->multiplies ? walk->blocks * panels : walk->prepared.tiles;
    }
}

static void mix_token(const LinearTask *task, int64_t token) {
    int64_t choices = task->routing.choices, outputs = task->outputs;
    for (int64_t at = 0; at < outputs; at += LANES) {
        Floats sum = splat(0);
        for (int64_t pair = token * choices; pair < (token + 1) * choices; pair++)
            sum = multiply_add(splat(task->routing.shares[pair]),
                               load_first(task->result + pair * outputs + at, outputs - at), sum);
        store_first(task->routing.mixed + token * outputs + at, sum, outputs - at);
    }
}

static void run_experts(const LinearTask *task, Worker *worker) {
    for (int stage = 0; stage < 2; stage++) {
        ExpertWalk walk = {.whole = task, .worker = worker, .multiplies = stage};
        walk_to(&walk, INT64_MAX);
        SHARE_OUT(item, walk.end_item, worker) {
            walk_to(&walk, item);
            if (walk.multiplies)
                multiply_item(&walk.task, &walk.prepared, walk.blocks, item - walk.first_item);
            else
                prepare_tile(&walk.task, &walk.prepared, item - walk.first_item);
        }
    }
    if (task->routing.shares) SHARE_OUT(token, task->rows / task->routing.choices, worker) mix_token(task, token);
}

int64_t KERNEL(scratch_bytes)(const LinearTask *task) {
    if (!task->routing.experts) return lay_out(task, NULL, &(Prepared){0});
    ExpertWalk walk = {.whole = task};
    walk_to(&walk, INT64_MAX);
    return walk.end_byte;
}

static void run_plain(const LinearTask *task, Worker *worker) {
    Prepared prepared;
    lay_out(task, worker->scratch, &prepared);
    int64_t blocks = count_row_blocks(task, &prepared, worker->count);
    SHARE_OUT(tile, prepared.tiles, worker) prepare_tile(task, &prepared, tile);
    look_ahead(worker);
    SHARE_OUT(item, blocks * count_of(task->outputs, PANEL), worker) multiply_item(task, &prepared, blocks, item);
    if (task->update_count) add_updates(task, &prepared.adapted, worker);
}

void KERNEL(linear)(const LinearTask *task, Worker *worker) {
    if (task->routing.experts || !task->rows) look_ahead(worker);
    if (task->rows) (task->routing.experts ? run_experts : run_plain)(task, worker);
}
