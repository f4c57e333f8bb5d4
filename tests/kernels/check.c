/* Plain C must equal the definitions in table.c, and each SIMD level plain C, bit for bit. */
#include "tests/kernels/check.h"

#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* LONGEST is several times the widest unrolled loop. */
enum { LONGEST = 200, LONGEST_PLANTED = 70, MARGIN = 64, CANARY = 0xa5, FAILURES_SHOWN = 20 };

/* Kernels without a scale take the first, and those that divide the positive ones. */
static const float scales[] = { 1,       0.3f,     0x1p-9f,  1.2345e-4f, 200,          0x1p-127f,
                                FLT_MIN, 0x1p119f, 0x1p120f, FLT_MAX,    FLT_TRUE_MIN, -0.7f,
                                0 };

static unsigned failures;

/* A kernel with one scale, at one level. */
struct trial {
    const struct kernel *kernel;
    float scale;
    unsigned cpu;
};

void report_failure(const char *format, ...)
{
    va_list args;

    if (failures++ >= FAILURES_SHOWN)
        return;
    va_start(args, format);
    vfprintf(stderr, format, args);
    va_end(args);
    fputc('\n', stderr);
}

static size_t result_count(const struct kernel *kernel, size_t n)
{
    return kernel->is_reduction ? 1 : n;
}

static uint8_t *plain_result(struct trial trial, const uint8_t *in, size_t n)
{
    uint8_t *out = calloc(n + 1, dtype_bytes(trial.kernel->out));

    if (!out)
        abort();
    trial.kernel->call(&kernels_c, out, in, n, trial.scale);
    return out;
}

static float defined_result(struct trial trial, const uint8_t *in, size_t n, size_t i)
{
    const struct kernel *kernel = trial.kernel;
    float result = 0;

    if (!kernel->is_reduction)
        return kernel->meaning((float)decode(kernel->in, load_code(kernel->in, in, i)),
                               trial.scale);
    for (size_t k = 0; k < n; k++)
        result = kernel->meaning((float)decode(kernel->in, load_code(kernel->in, in, k)), result);
    return result;
}

/* Any NaN will do here; the levels must then agree on which. */
static void compare_to_definition(struct trial trial, const uint8_t *in, size_t n,
                                  const uint8_t *out)
{
    const struct kernel *kernel = trial.kernel;

    for (size_t i = 0; i < result_count(kernel, n); i++) {
        float wanted = defined_result(trial, in, n, i);
        uint64_t found = load_code(kernel->out, out, i);
        if (isnan(wanted) ? !isnan(decode(kernel->out, found))
                          : found != encode(kernel->out, wanted))
            report_failure("%s, plain C, scale %a, element %zu of %zu: %#zx does not stand for %a",
                           kernel->name, trial.scale, i, n, (size_t)found, wanted);
    }
}

static bool is_canary(const uint8_t *bytes, size_t size)
{
    while (size && bytes[size - 1] == CANARY)
        size--;
    return size == 0;
}

/* A read beyond the input meets a fence, and a write beyond the output a canary. Only F32 arrays
 * are aligned. */
static void compare_placed(struct trial trial, const uint8_t *in, size_t n, const uint8_t *wanted,
                           size_t shift, bool at_start)
{
    const struct kernel *kernel = trial.kernel;
    struct kernels kernels = kernels_for(trial.cpu);
    size_t in_size = n * dtype_bytes(kernel->in);
    size_t size = result_count(kernel, n) * dtype_bytes(kernel->out);
    uint8_t *source = fenced(0, in_size, shift * (kernel->in == F32 ? 4 : 1), at_start);
    uint8_t *out = fenced(1, size, MARGIN + shift * (kernel->out == F32 ? 4 : 1), at_start);

    memcpy(source, in, in_size);
    memset(out - MARGIN, CANARY, MARGIN + size + MARGIN);
    kernel->call(&kernels, out, source, n, trial.scale);
    bool overruns = !is_canary(out - MARGIN, MARGIN) || !is_canary(out + size, MARGIN);
    if (overruns || memcmp(out, wanted, size) != 0)
        report_failure("%s, cpu %#x, scale %a, length %zu, shift %zu: %s", kernel->name, trial.cpu,
                       trial.scale, n, shift, overruns ? "overruns" : "differs from plain C");
}

bool next_level(unsigned *cpu)
{
    unsigned rest = cpu_features() & ~*cpu;

    *cpu |= rest & -rest;
    return rest != 0;
}

static void check_input(struct trial trial, const uint8_t *in, size_t n)
{
    uint8_t *wanted = plain_result(trial, in, n);

    compare_to_definition(trial, in, n, wanted);
    do {
        compare_placed(trial, in, n, wanted, 0, false);
        compare_placed(trial, in, n, wanted, 0, true);
        compare_placed(trial, in, n, wanted, 1 + n % 7, true);
    } while (next_level(&trial.cpu));
    free(wanted);
}

/* A reduction can lose a lane unnoticed, unless the value that decides it visits every place. */
static void check_planted(struct trial trial)
{
    static const float peaks[] = { -3, INFINITY, -NAN };
    float values[LONGEST_PLANTED];

    for (size_t n = 1; n <= LONGEST_PLANTED; n++)
        for (size_t place = 0; place < n; place++)
            EACH (peak, peaks) {
                for (size_t i = 0; i < n; i++)
                    values[i] = i == place ? *peak : 1;
                check_input(trial, (const uint8_t *)values, n);
            }
}

static void check_trial(struct trial trial)
{
    struct array inputs = inputs_for(trial.kernel, trial.scale);

    check_input(trial, inputs.bytes, inputs.count);
    for (size_t n = 0; n <= LONGEST; n++)
        check_input(trial, inputs.bytes + n * dtype_bytes(inputs.dtype), n);
    if (trial.kernel->is_reduction)
        check_planted(trial);
    free(inputs.bytes);
}

static void check_kernel(const struct kernel *kernel)
{
    for (size_t i = 0; i < (kernel->is_scaled ? COUNT_OF(scales) : 1); i++)
        if (scales[i] > 0 || !kernel->needs_finite)
            check_trial((struct trial){ kernel, scales[i], 0 });
}

/* Asked of the compiler, so that a fault in our own detection cannot hide the SIMD kernels. */
static bool host_has_simd(void)
{
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2");
#elif defined(__aarch64__)
    return true;
#else
    return false;
#endif
}

static unsigned count_simd_levels(void)
{
    unsigned count = 0;

    for (unsigned cpu = 0; next_level(&cpu);) {
        struct kernels kernels = kernels_for(cpu);
        count += memcmp(&kernels, &kernels_c, sizeof kernels) != 0;
    }
    return count;
}

int main(void)
{
    unsigned levels = count_simd_levels();

    if (host_has_simd() && !levels)
        report_failure("this processor has SIMD, but only plain C was chosen");
    if (kernel_count + PACKED_KERNELS != sizeof(struct kernels) / sizeof(void (*)(void)))
        report_failure("a member of struct kernels has no row in table.c");
    for (size_t i = 0; i < kernel_count; i++)
        check_kernel(&all_kernels[i]);
    check_packed_kernels();
    check_scales();
    check_products();
    printf("Kernels: %zu | SIMD levels: %u | Failures: %u\n", kernel_count + PACKED_KERNELS, levels,
           failures);
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
