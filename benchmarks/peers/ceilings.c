// Prints what all threads can do in a second: bytes read from memory, 8-bit operations, float32 operations.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// Each MULTIPLY adds the products of all the bytes of a vector to `sum`.
#if defined(__AVX512VNNI__)
#define BYTES 64
#define MULTIPLY(sum, a) __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(a))
#elif defined(__AVXVNNI__)
#define BYTES 32
#define MULTIPLY(sum, a) __asm__ volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(a))
#elif defined(__AVX2__)
#define BYTES 32
// In 16 bits: a kernel may widen its sums only now and then.
#define MULTIPLY(sum, a) \
    __asm__ volatile("vpmaddubsw %1, %1, %%ymm15; vpaddw %%ymm15, %0, %0" : "+x"(sum) : "x"(a) : "xmm15")
#elif defined(__ARM_FEATURE_DOTPROD)
#define BYTES 16
#define MULTIPLY(sum, a) __asm__ volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(a))
#else
#error "The probe needs AVX2, or NEON with dot products."
#endif

#ifdef __aarch64__
#define FUSE(sum, a) __asm__ volatile("fmla %0.4s, %1.4s, %1.4s" : "+w"(sum) : "w"(a))
#else
#define FUSE(sum, a) __asm__ volatile("vfmadd231ps %1, %1, %0" : "+x"(sum) : "x"(a))
#endif

typedef int Vector __attribute__((vector_size(BYTES)));
enum { SUMS = 12, REPEATS = 10000000, TRIALS = 5, MOST_STREAMS = 8, HUGE_PAGE = 1 << 21, VECTORS = (1 << 30) / BYTES };

// Enough independent sums to hide each instruction's latency.
#define ARITHMETIC(name, INSTRUCTION, operations)                                               \
    static double name(void) {                                                                  \
        double started = omp_get_wtime();                                                       \
        _Pragma("omp parallel") {                                                               \
            Vector sums[SUMS] = {0}, operand = (Vector){0} + 0x3f9d70a4;                        \
            for (int repeat = 0; repeat < REPEATS; repeat++) {                                  \
                _Pragma("GCC unroll 12") for (int at = 0; at < SUMS; at++) INSTRUCTION(sums[at], operand); \
            }                                                                                   \
        }                                                                                       \
        return (operations) * SUMS * REPEATS * omp_get_max_threads() / (omp_get_wtime() - started); \
    }
ARITHMETIC(integer_rate, MULTIPLY, 2.0 * BYTES)
ARITHMETIC(float_rate, FUSE, 2.0 * BYTES / sizeof(float))

// A core may need to follow several streams to keep its memory busy.
static double reading_rate(const Vector *memory, long streams) {
    long length = VECTORS / streams - 67;  // not a power of two, or the streams would share cache sets
    double started = omp_get_wtime();
#pragma omp parallel
    {
        Vector sum = {0};
#pragma omp for
        for (long at = 0; at < length; at++)
            for (long stream = 0; stream < streams; stream++) sum ^= memory[stream * length + at];
        __asm__ volatile("" : : "m"(sum));  // or the compiler drops the loop
    }
    return (double)length * streams * BYTES / (omp_get_wtime() - started);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
    Vector *memory = aligned_alloc(HUGE_PAGE, sizeof(Vector) * VECTORS);
    if (!memory) return 1;
#ifdef MADV_HUGEPAGE
    madvise(memory, sizeof(Vector) * VECTORS, MADV_HUGEPAGE);  // as the engine holds its weights
#endif
    memset(memory, 1, sizeof(Vector) * VECTORS);
    double bytes = 0, integers = 0, floats = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        for (long streams = 1; streams <= MOST_STREAMS; streams *= 2)
            bytes = larger(bytes, reading_rate(memory, streams));
        integers = larger(integers, integer_rate());
        floats = larger(floats, float_rate());
    }
    printf("%g %g %g\n", bytes, integers, floats);
}
