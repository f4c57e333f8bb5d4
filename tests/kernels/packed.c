/* The kernels for packed and transposed storage, each against its definition at every level. Every
 * array ends at a fence in one run and starts at one in another. */
#include <math.h>
#include <string.h>

#include "tests/kernels/check.h"

enum { LONGEST = 140, LONGEST_SIDE = 19, GAP = 3 };
enum place { INPUT, OUTPUT, SCALES, ZERO_POINTS };

static uint64_t seed = 1;
static bool at_start;

static uint8_t *random_bytes(enum place place, size_t size)
{
    uint8_t *bytes = fenced(place, size, 0, at_start);

    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)random_below(&seed, 256);
    return bytes;
}

/* Zeros, fractions of both signs, and some whose products are subnormal or overflow. */
static float *random_floats(enum place place, size_t count)
{
    static const float magnitudes[] = { 0, 1, 1, 0.01f, 0x1p-140f, 0x1p120f };
    float *values = (float *)fenced(place, count * sizeof(float), 0, at_start);

    for (size_t i = 0; i < count; i++)
        values[i] = ((float)random_below(&seed, 2001) / 77 - 13) *
                    magnitudes[random_below(&seed, COUNT_OF(magnitudes))];
    return values;
}

static bool is_result(float found, enum dtype dtype, uint8_t code, struct affine grid)
{
    float wanted = ((float)decode(dtype, code) - grid.zero_point) * grid.scale;

    return isnan(wanted) ? isnan(found) : encode(F32, found) == encode(F32, wanted);
}

static bool scales_groups(group_kernel *kernel, enum dtype dtype, size_t n, size_t width)
{
    size_t count = (n + width - 1) / width;
    struct scale_groups groups = { width, random_floats(SCALES, count),
                                   random_floats(ZERO_POINTS, count) };
    uint8_t *codes = random_bytes(INPUT, n);
    float *out = random_floats(OUTPUT, n);

    kernel(out, codes, n, groups);
    for (size_t i = 0; i < n; i++)
        if (!is_result(out[i], dtype, codes[i],
                       (struct affine){ groups.scales[i / width], groups.zero_points[i / width] }))
            return false;
    return true;
}

static bool scales_by_index(const struct kernels *kernels, size_t n, size_t count)
{
    const struct affine *grids = (const struct affine *)random_floats(SCALES, 2 * count);
    uint8_t *codes = random_bytes(INPUT, n), *index = random_bytes(ZERO_POINTS, 4 * n);
    float *out = random_floats(OUTPUT, n);

    /* One in eight stays random, and so out of range. */
    for (size_t i = 0; i < n; i++)
        if (random_below(&seed, 8))
            store_code(I32, index, i, random_below(&seed, count + 1));
    kernels->from_indexed_i8(out, codes, n, index, grids, count);
    for (size_t i = 0; i < n; i++) {
        uint64_t group = load_code(I32, index, i);
        if (!is_result(out[i], I8, codes[i], grids[group < count ? group : count - 1]))
            return false;
    }
    return true;
}

static bool looks_up_nibbles(const struct kernels *kernels, size_t n)
{
    uint8_t *in = random_bytes(INPUT, (n + 1) / 2), *out = random_bytes(OUTPUT, n);
    const uint8_t *table = random_bytes(SCALES, 16);

    kernels->look_up_nibbles(out, in, n, table);
    for (size_t i = 0; i < n; i++)
        if (out[i] != table[i % 2 ? in[i / 2] / 16 : in[i / 2] % 16])
            return false;
    return true;
}

/* Near the sum in double, and to the bit what plain C gives, so that all hosts choose one scale. */
static bool sums_int4_errors(const struct kernels *kernels, const float *importance, size_t n)
{
    float *in = (float *)random_bytes(INPUT, n * sizeof(float));
    float *inverses = random_floats(SCALES, TRIED_SCALES),
          *found = random_floats(OUTPUT, TRIED_SCALES);
    float plain[TRIED_SCALES];

    for (size_t i = 0; i < n; i++)
        in[i] = (float)random_below(&seed, 2001) / 100 - 10;
    for (size_t k = 0; k < TRIED_SCALES; k++)
        inverses[k] = 0.25f * (float)(k + 1);
    kernels->int4_errors(found, in, importance, n, inverses);
    kernels_c.int4_errors(plain, in, importance, n, inverses);
    for (size_t k = 0; k < TRIED_SCALES; k++) {
        double wanted = 0;
        for (size_t i = 0; i < n; i++) {
            double exact = (double)in[i] * inverses[k];
            wanted +=
                pow(exact - fmax(fmin(round(exact), 7), -8), 2) * (importance ? importance[i] : 1);
        }
        if (found[k] != plain[k] || fabs(found[k] - wanted) > 1e-4 * wanted + 1e-6)
            return false;
    }
    return true;
}

static const float *random_importance(size_t n)
{
    float *importance = (float *)fenced(ZERO_POINTS, n * sizeof(float), 0, at_start);

    for (size_t i = 0; i < n; i++)
        importance[i] = (float)random_below(&seed, 1000) / 77;
    return importance;
}

/* Any bits pass, NaNs too, and the gaps between the rows of the output stay as they were. */
static bool transposes(const struct kernels *kernels, size_t rows, size_t cols)
{
    size_t in_stride = cols + GAP, out_stride = rows + GAP, out_count = cols * out_stride - GAP;
    uint8_t *in = random_bytes(INPUT, 4 * (rows * in_stride - GAP));
    uint8_t *out = memset(fenced(OUTPUT, 4 * out_count, 0, at_start), 0, 4 * out_count);

    kernels->transpose((float *)out, out_stride, (const float *)in, in_stride, rows, cols);
    for (size_t i = 0; i < out_count; i++) {
        size_t row = i % out_stride, col = i / out_stride;
        if (load_code(F32, out, i) != (row < rows ? load_code(F32, in, row * in_stride + col) : 0))
            return false;
    }
    return true;
}

static void check_level(unsigned cpu)
{
    static const size_t widths[] = { 1, 7, 8, 16, 21, 32, 64, 128, 1000 };
    struct kernels kernels = kernels_for(cpu);

    for (size_t n = 0; n <= LONGEST; n++) {
        EACH (width, widths) {
            if (!scales_groups(kernels.from_i8_groups, I8, n, *width))
                report_failure("from_i8_groups, cpu %#x, length %zu, width %zu", cpu, n, *width);
            if (!scales_groups(kernels.from_e5m2_groups, E5M2, n, *width))
                report_failure("from_e5m2_groups, cpu %#x, length %zu, width %zu", cpu, n, *width);
        }
        if (!scales_by_index(&kernels, n, 1 + n % 11))
            report_failure("from_indexed_i8, cpu %#x, length %zu", cpu, n);
        if (!sums_int4_errors(&kernels, NULL, n) ||
            !sums_int4_errors(&kernels, random_importance(n), n))
            report_failure("int4_errors, cpu %#x, length %zu", cpu, n);
        if (!looks_up_nibbles(&kernels, n))
            report_failure("look_up_nibbles, cpu %#x, length %zu", cpu, n);
    }
    for (size_t rows = 1; rows <= LONGEST_SIDE; rows++)
        for (size_t cols = 1; cols <= LONGEST_SIDE; cols++)
            if (!transposes(&kernels, rows, cols))
                report_failure("transpose, cpu %#x, %zu by %zu", cpu, rows, cols);
}

void check_packed_kernels(void)
{
    unsigned cpu = 0;

    do {
        at_start = false;
        check_level(cpu);
        at_start = true;
        check_level(cpu);
    } while (next_level(&cpu));
}
