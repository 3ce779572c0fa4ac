/* What the Python module hands to the kernels. It has checked every size and index.
 *
 * The kernels are compiled once for each instruction set. Each sums a row's terms in a fixed order, so a
 * row's result depends neither on the other rows nor on the number of threads. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum {
    PANEL = 32,         /* the outputs whose weights are stored together; also the tokens in a KV block */
    GROUP = 32,         /* the inputs that share one scale */
    SEGMENT = 8,        /* the groups that share one scale, in the formats that have segments */
    STRIP = 16,         /* the ranks of an adapter whose weights are stored together */
    LEVELS = 16,        /* the values that a 4-bit code may stand for */
    STREAMS = 4,        /* the places from which a matrix is read at once */
    MAX_HEAD_SIZE = 576,
    MAX_INT16 = 16383,  /* so that the sum of a weight and an input fits too */
    CACHE_LINE = 64,
};

static inline int64_t count_of(int64_t total, int64_t size) { return (total + size - 1) / size; }
static inline int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t greater(int64_t a, int64_t b) { return a > b ? a : b; }

/* A packed matrix is [panels][groups] of one of these packs, padded with zeros. They are dealt in turn to STREAMS
 * arrays that lie end to end: the CPU's prefetcher draws more from memory for several streams than for one. */
typedef struct {
    float values[GROUP][PANEL];
} Float32Weights;

typedef struct {
    uint16_t values[GROUP / 2][PANEL][2];
} Bfloat16Weights;

typedef struct {
    uint8_t values[GROUP / 4][PANEL][4]; /* plus 128: x86's byte instructions take one unsigned operand */
    uint16_t scales[PANEL];              /* bfloat16 */
} Int8Weights;

/* These three have their scales after the last stream: bfloat16 [panels][segments][PANEL]. */
typedef struct {
    int16_t values[GROUP / 2][PANEL][2]; /* up to MAX_INT16 in size */
} Int16Weights;

/* Int16Weights that have 8 significant bits at most, as those of a bfloat16 checkpoint do, in 12 bits each. Three
 * lines hold four: see `unpack_line` in segments.h. */
typedef struct {
    int16_t values[GROUP / 8][3][PANEL][2];
} ShiftedWeights;

typedef struct {
    uint8_t values[GROUP / 4][PANEL][4]; /* plus 128 */
} RotatedWeights;

typedef uint8_t Codes[GROUP / 8][PANEL][4]; /* the earlier input of a pair is in the high bits */

typedef struct {
    Codes codes;
    uint16_t scales[PANEL]; /* bfloat16 */
} Int4Weights;

typedef struct {
    Codes codes;
    float scales[PANEL];
} CodedWeights;

typedef enum {
    FLOAT32,
    BFLOAT16,
    INT8,
    INT4,        /* Int4Weights; a code stands for itself less 8 */
    BYTE_CODED,  /* Int4Weights; a code stands for one of the task's levels, to the nearest 1/127 */
    FLOAT_CODED, /* CodedWeights; a code stands for one of the task's levels, and nothing is rounded */
    INT16,
    ROTATED_INT8, /* not for x86 without VNNI, whose byte products would saturate */
    SHIFTED,
    FORMAT_COUNT
} Format;

static inline int64_t packed_bytes(Format format) {
    switch (format) {
    case FLOAT32: return sizeof(Float32Weights);
    case BFLOAT16: return sizeof(Bfloat16Weights);
    case INT8: return sizeof(Int8Weights);
    case FLOAT_CODED: return sizeof(CodedWeights);
    case INT16: return sizeof(Int16Weights);
    case SHIFTED: return sizeof(ShiftedWeights);
    case ROTATED_INT8: return sizeof(RotatedWeights);
    default: return sizeof(Int4Weights);
    }
}

static inline int64_t stream_bytes(Format format, int64_t inputs, int64_t outputs) {
    return count_of(count_of(outputs, PANEL) * count_of(inputs, GROUP), STREAMS) * packed_bytes(format);
}

static inline bool takes_int16_rows(Format format) { return format == INT16 || format == SHIFTED; }
static inline bool has_segments(Format format) { return takes_int16_rows(format) || format == ROTATED_INT8; }

static inline int64_t matrix_bytes(Format format, int64_t inputs, int64_t outputs) {
    int64_t segments = has_segments(format) ? count_of(inputs, SEGMENT * GROUP) : 0;
    return STREAMS * stream_bytes(format, inputs, outputs) + count_of(outputs, PANEL) * segments * sizeof(uint16_t[PANEL]);
}

static inline bool has_levels(Format format) { return format == BYTE_CODED || format == FLOAT_CODED; }
static inline bool is_four_bit(Format format) { return format == INT4 || has_levels(format); }
static inline bool takes_int8_rows(Format format) { return format == INT8 || format == INT4 || format == BYTE_CODED; }

/* What happens to a row before it is multiplied. */
typedef enum {
    AS_IS, RMS_NORM, LAYER_NORM, GELU_TANH, SILU_GATE, GELU, QUICK_GELU, RELU, PLAIN_SILU, GELU_TANH_GATE, PROLOGUE_COUNT
} Prologue;

static inline bool is_gated(Prologue prologue) { return prologue == SILU_GATE || prologue == GELU_TANH_GATE; }

/* The ranks of an update that lead to one run of panels. */
typedef struct {
    int32_t first_panel, end_panel, first_rank, rank;
    int32_t first_line; /* where its [panels][rank][PANEL] begin in `up` */
} UpdatePart;

/* One adapter's change to some consecutive rows: it adds row x down x up. What it leaves alone is NULL. */
typedef struct {
    int64_t first_row, end_row, strips, lines, part_count;
    const UpdatePart *parts;
    bool is_bfloat16;  /* the next two, which are otherwise float32 */
    const char *down;  /* [strips][inputs][STRIP] */
    const char *up;    /* [lines][PANEL] */
    const float *affine; /* [2][outputs]: factors for row x weights, then terms that are added to it */
    const float *norm_weight, *norm_bias; /* [inputs], in place of the task's */
} Update;

static inline int64_t update_weight_bytes(bool is_bfloat16) { return is_bfloat16 ? sizeof(uint16_t) : sizeof(float); }

/* Makes a linear task a layer of experts. Its rows are then pairs of a token and an expert, token by token. The
 * experts' matrices are packed as one, each padded to whole panels, and the bias is [experts][outputs]. */
typedef struct {
    int64_t experts;       /* 0 for a plain layer */
    int64_t choices;       /* the pairs of a token */
    int64_t repeats;       /* the pairs that share a row of the source */
    const int32_t *order;  /* [rows]: the pairs, sorted by expert */
    const int32_t *starts; /* [experts + 1]: places in `order` */
    const float *shares;   /* [rows], or NULL */
    float *mixed;          /* [tokens][outputs]: the sum of a token's results times their shares */
} Routing;

static inline int64_t stacked_outputs(int64_t experts, int64_t outputs) {
    return experts ? experts * count_of(outputs, PANEL) * PANEL : outputs;
}

typedef struct {
    int64_t rows, inputs, outputs;
    Format format;
    Prologue prologue;
    float epsilon;
    const float *norm_weight, *norm_bias; /* [inputs] */
    const void *weights;
    const float *levels;   /* [LEVELS], if the format has them; for BYTE_CODED, from -1 to 1 */
    const float *bias;     /* [outputs], or NULL */
    const float *source;   /* [rows][inputs]; if it is gated, [rows][2][inputs], the gate first */
    const float *residual; /* [rows][outputs], or NULL */
    float *result;         /* [rows][outputs]; it may be the residual */
    int64_t update_count;
    const Update *updates; /* no two share a row */
    Routing routing;
} LinearTask;

/* Consecutive rows that are consecutive tokens of one sequence. */
typedef struct {
    int32_t first_row, length;
    int32_t start;       /* the position of the first row; earlier tokens are in the cache */
    int32_t first_block; /* where the sequence's blocks begin in the block table */
    int32_t key_count;   /* of the sequence, start + length at most. Later rows, such as padding, only have queries. */
} Span;

/* A row of a distance bias begins and ends with so many equal numbers. */
enum { BIAS_MARGIN = 16 };

typedef struct {
    const float *weight; /* [head_size], or NULL for no norm */
    float epsilon;
    int64_t row_stride; /* 0; or head_size, where adapters give each row a weight of its own */
} HeadNorm;

/* What an attention's rows hold. Cross-attention stores with the second, and then attends with the third. */
typedef enum { ALL_PARTS, KEYS_AND_VALUES, ONLY_QUERIES } RowParts;

typedef struct {
    int64_t heads, kv_heads, head_size, span_count;
    RowParts parts;
    int key_packing, value_packing; /* the numbers in a 32-bit word: 1 float, or 2 or 4 integers */
    bool causal;
    int64_t window;    /* a query sees so many keys at most up to its own, the latest ones */
    int64_t lookahead; /* and, unless it is causal, so many later ones at most */
    float scale;    /* of the scores */
    float soft_cap; /* a scaled score becomes soft_cap * tanh(score / soft_cap); 0 for none */
    const float *sinks; /* [heads]: a score that joins each softmax, and has no value; or NULL */
    const float *distance_bias; /* [heads][bias_width]: added to a score, by key less query, with 0 in the middle */
    int64_t bias_width;
    HeadNorm query_norm, key_norm;
    const Span *spans;
    const int32_t *block_table;
    const float *rotary; /* [rows][2][head_size / 2]: cosines, then sines; or NULL */
    const float *qkv;    /* [rows][query_heads + stored_heads][head_size] */
    float *keys;         /* [blocks][kv_heads][key_lines][PANEL]; cache.h has the layouts */
    float *values;       /* [blocks][kv_heads][value_lines][PANEL] */
    float *result;       /* [rows][query_heads][head_size] */
} AttentionTask;

static inline int64_t query_heads(const AttentionTask *task) { return task->parts == KEYS_AND_VALUES ? 0 : task->heads; }
static inline int64_t stored_heads(const AttentionTask *task) { return task->parts == ONLY_QUERIES ? 0 : 2 * task->kv_heads; }

static inline bool is_rounded(const AttentionTask *task) { return task->key_packing > 1; }

/* The words that hold a query or a key. A packing's half is its log2. */
static inline int64_t key_words(const AttentionTask *task) {
    return (task->head_size + task->key_packing - 1) >> task->key_packing / 2;
}

static inline int64_t key_lines(const AttentionTask *task) { return key_words(task) + 2 * is_rounded(task); }

static inline int64_t value_lines(const AttentionTask *task) {
    return count_of(task->head_size, PANEL) * PANEL >> task->value_packing / 2;
}

/* The same for a recurrent layer. No span writes a slot that another reads or writes. */
typedef struct {
    int32_t first_row, length;
    int32_t source, target; /* the slots of the state before it and after it; a negative source stands for zeros */
} StateSpan;

/* ops/recurrence.py says what these two compute. */
typedef struct {
    int64_t taps, channels, span_count;
    bool silu;
    const StateSpan *spans;
    const float *weight; /* [taps][channels] */
    const float *bias;   /* [channels], or NULL */
    const float *source; /* [rows][channels] */
    float *states;       /* [slots][taps - 1][channels] */
    float *result;       /* [rows][channels] */
} ConvolutionTask;

typedef struct {
    int64_t heads, key_size, value_size, groups, span_count;
    int64_t decays; /* of a head in a row: 1, or key_size */
    bool is_delta;
    const StateSpan *spans;
    const float *query, *key; /* [rows][groups][key_size] */
    const float *value;       /* [rows][heads][value_size] */
    const float *log_decay;   /* [rows][heads][decays] */
    const float *strength;    /* [rows][heads] */
    float *states;            /* [slots][heads][key_size * value_size] */
    float *result;            /* [rows][heads][value_size] */
} ScanTask;

typedef enum {
    /* Number by number. An operand has as many as the target, or one. */
    COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM, IS_LESS, IS_EQUAL, KEEP_IF,
    EXPONENTIAL, TANH, SIGMOID, SILU, EXACT_GELU, TANH_GELU, SOFTPLUS, SQUARE_ROOT, SINE, COSINE, LOGARITHM, FLOOR,
    SUM,          /* of the first operand */
    FIND_LARGEST, /* their places in the first operand, in falling order */
    TAKE,         /* from the first operand, at the places in the second */
    NORMALISE,    /* a layer norm. The second operand is its weight, its bias and then its epsilon. */
    OPERATION_COUNT
} Operation;

enum { LOCALS, CONSTANTS };

/* Some of a row's numbers, in the [rows][width] that begin at start * rows in the task's memory. With no width,
 * `start` is LOCALS or CONSTANTS. */
typedef struct {
    int32_t start, width, offset, count;
} Operand;

typedef struct {
    int32_t operation;
    Operand target, first, second;
} Instruction;

/* The same instructions for each row. */
typedef struct {
    int64_t rows, instruction_count;
    int64_t rows_before, rows_after; /* of them, which are left out */
    int64_t local_count; /* the floats that last only while a row is worked on */
    const Instruction *instructions;
    const float *constants;
    float *memory;
} RowTask;

static inline int64_t local_bytes(const RowTask *task) {
    return count_of(task->local_count * sizeof(float), CACHE_LINE) * CACHE_LINE;
}

typedef enum { LINEAR_TASK, ATTENTION_TASK, CONVOLUTION_TASK, SCAN_TASK, ROW_TASK } TaskKind;

typedef struct {
    TaskKind kind;
    union {
        LinearTask linear;
        AttentionTask attention;
        ConvolutionTask convolution;
        ScanTask scan;
        RowTask row;
    };
} Task;

/* Every thread of a team calls a kernel, and returns once the result is whole. */
typedef struct Worker Worker;
typedef void LinearKernel(const LinearTask *task, Worker *worker);
typedef void AttentionKernel(const AttentionTask *task, Worker *worker);
typedef void ConvolutionKernel(const ConvolutionTask *task, Worker *worker);
typedef void ScanKernel(const ScanTask *task, Worker *worker);
typedef void RowKernel(const RowTask *task, Worker *worker);
typedef int64_t ScratchBytes(const LinearTask *task);

#define JOIN_NAMES(name, suffix) name##_##suffix
#define KERNEL_FOR(name, instruction_set) JOIN_NAMES(name, instruction_set)
#define KERNEL(name) KERNEL_FOR(name, INSTRUCTION_SET)
