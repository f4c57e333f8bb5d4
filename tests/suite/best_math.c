/* The arithmetic of --method best, against its definitions in double precision. */
#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "quant/gptq.h"
#include "quant/rotation.h"
#include "quant/scheme.h"
#include "tests/support/files.h"
#include "tests/support/numbers.h"

static float *floats(size_t count)
{
    return zeroed(count * sizeof(float));
}

static float *random_floats(size_t count, double low, double high)
{
    float *values = floats(count);
    uint64_t seed = count;

    for (size_t i = 0; i < count; i++)
        values[i] = (float)random_between(&seed, low, high);
    return values;
}

static double dot(const float *a, const float *b, size_t n)
{
    double sum = 0;

    for (size_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static float *identity(size_t width)
{
    float *values = floats(width * width);

    for (size_t i = 0; i < width; i++)
        values[i * width + i] = 1;
    return values;
}

Test(best_math, rotations_are_orthogonal_and_spread_each_channel)
{
    static const size_t widths[] = { 1, 2, 6, 15, 64, 160, 576 };

    EACH (width, widths) {
        size_t n = *width;
        struct rotation rotation = rotation_make(n, 1, floats(2 * n));
        float *rows = identity(n), *columns = identity(n);
        double skew = 0, largest = 0, gap = 0;

        rotate_runs(&rotation, rows, n * n, floats(n));
        rotation_apply(&rotation, columns, n, floats(n * n));
        for (size_t i = 0; i < n; i++)
            for (size_t j = 0; j < n; j++) {
                skew += pow(dot(rows + i * n, rows + j * n, n) - (i == j), 2);
                gap += fabsf(rows[i * n + j] - columns[j * n + i]);
                largest = fmax(largest, fabsf(rows[i * n + j]));
            }
        cr_assert_lt(sqrt(skew / (double)n), 1e-6, "width %zu", n);
        cr_assert_eq(gap, 0, "width %zu: lanes are turned otherwise than runs", n);
        cr_assert_leq(largest, sqrt(2 / (double)n) + 1e-6, "width %zu", n);
    }
}

static struct hessian new_hessian(size_t width)
{
    return (struct hessian){ floats(hessian_values(width)), .width = width };
}

static bool factor(struct hessian *hessian, const float *divisors)
{
    return hessian_factor(hessian, divisors, 3, floats(hessian->width));
}

/* The identity over two tiles, but for its corners; the eigenvalues there are 1 +- `corner`.
 * Returns the damping that its factor shows, or NaN if it has none. */
static double damping_with_corner(float corner)
{
    size_t n = 400;
    struct hessian hessian = { identity(n), n, .tokens = 1000000 };
    float *last_row = hessian.values + (n - 1) * n;

    last_row[0] = corner;
    if (!factor(&hessian, random_floats(n, 1, 1)))
        return NAN;
    cr_assert(dot(last_row + 1, last_row + 1, n - 2) == 0, "a failed try left its traces");
    return corner / last_row[0] - 1;
}

static void round_by_gptq(struct matrix weights, const struct hessian *factor, float *scales,
                          int8_t *codes)
{
    struct gemm gemm = gemm_for(PRECISION_F32);
    float *packed = floats(gptq_packed_values(factor->width, gemm));
    struct gptq job = { &DEFAULT_SCHEME->weights, gemm, weights, factor, packed, scales, codes };

    gptq_pack_factor(packed, factor, gemm, 3);
    for (size_t segment = 0; segment < segment_count(factor); segment++)
        gptq_round_segment(&job, segment, floats(GPTQ_SCRATCH));
}

Test(best_math, an_indefinite_hessian_gets_more_damping_or_no_factor)
{
    double usual = damping_with_corner(0.5f);

    cr_assert(usual > 0 && usual < 0.02, "%g", usual);
    double raised = damping_with_corner((float)(1 + 3 * usual));
    cr_assert(raised > 3 * usual && raised < 30 * usual, "%g after %g", raised, usual);
    cr_assert(isnan(damping_with_corner(100)));
    cr_assert(isnan(damping_with_corner(NAN)));
    cr_assert(isnan(damping_with_corner(INFINITY)));
}

/* Three tiles, the last of them ragged, as is the last block of columns. */
static const size_t WIDTH = 800, TOKENS = 900, ROWS = 5;

/* Each channel is much like the one before it. */
static struct matrix related_inputs(void)
{
    float *x = random_floats(TOKENS * WIDTH, -1, 1);

    for (size_t i = 1; i < TOKENS * WIDTH; i++)
        x[i] += 0.9f * x[i - 1];
    return matrix_of(x, TOKENS, WIDTH);
}

static struct hessian factor_of(struct matrix x, const float *divisors)
{
    struct hessian hessian = new_hessian(x.cols);

    hessian_add(&hessian, rows_of(x, 0, 100), gemm_for(PRECISION_F32), 3);
    hessian_add(&hessian, rows_of(x, 100, x.rows - 100), gemm_for(PRECISION_F32), 3);
    cr_assert_eq(hessian.tokens, x.rows);
    cr_assert(factor(&hessian, divisors));
    return hessian;
}

/* The lower triangle of X^T X, for the inputs over their divisors. */
static double *plain_hessian(struct matrix x, const float *divisors)
{
    double *h = zeroed(WIDTH * WIDTH * sizeof *h);
    float *channels = floats(WIDTH * TOKENS);

    for (size_t i = 0; i < WIDTH; i++) {
        for (size_t token = 0; token < TOKENS; token++)
            channels[i * TOKENS + token] = row_of(x, token)[i] / divisors[i];
        for (size_t j = 0; j <= i; j++)
            h[i * WIDTH + j] = dot(channels + i * TOKENS, channels + j * TOKENS, TOKENS);
    }
    return h;
}

/* Half by each channel and half by their mean. How much is a matter of tuning, so it is read from
 * the first column of the factor under test. */
static void damp_like(double *h, const struct hessian *found)
{
    double mean = 0, pivot = h[WIDTH] / found->values[WIDTH];

    for (size_t i = 0; i < WIDTH; i++)
        mean += h[i * WIDTH + i] / (double)WIDTH;
    double damping = (pivot - h[0]) / (h[0] + mean);
    cr_assert(damping > 0 && damping < 0.5, "%g", damping);
    for (size_t i = 0; i < WIDTH; i++)
        h[i * WIDTH + i] += damping * (h[i * WIDTH + i] + mean);
}

/* H = L D L^T, in place, with D on the diagonal. */
static void plain_factor(double *h)
{
    for (size_t i = 0; i < WIDTH; i++) {
        double *row = h + i * WIDTH;
        for (size_t j = 0; j < i; j++)
            for (size_t k = 0; k < j; k++)
                row[j] -= row[k] * h[j * WIDTH + k];
        for (size_t j = 0; j < i; j++) {
            row[i] -= row[j] * row[j] / h[j * WIDTH + j];
            row[j] /= h[j * WIDTH + j];
        }
    }
}

static void expect_factor(const struct hessian *found, const double *wanted)
{
    for (size_t i = 0; i < WIDTH; i++)
        for (size_t j = 0; j < i; j++)
            if (!(fabs(found->values[i * WIDTH + j] - wanted[i * WIDTH + j]) < 1e-4))
                cr_assert_fail("L[%zu][%zu] is %g, not %g", i, j, found->values[i * WIDTH + j],
                               wanted[i * WIDTH + j]);
}

/* Each code must be the nearest, given the later ones; so a near tie spoils nothing after it. */
static void expect_codes(const float *weights, const int8_t *codes, double scale, const double *l)
{
    for (size_t j = 0; j < WIDTH; j++) {
        double target = weights[j];
        for (size_t i = j + 1; i < WIDTH; i++)
            target += (weights[i] - codes[i] * scale) * l[i * WIDTH + j];
        target = fmax(-127, fmin(127, target / scale));
        cr_assert_lt(fabs(codes[j] - target), 0.501, "column %zu: %d for %g", j, codes[j], target);
    }
}

Test(best_math, the_factor_and_the_codes_follow_their_definitions)
{
    struct matrix x = related_inputs();
    const float *divisors = random_floats(WIDTH, 0.5, 2);
    struct hessian found = factor_of(x, divisors);
    double *wanted = plain_hessian(x, divisors);

    damp_like(wanted, &found);
    plain_factor(wanted);
    expect_factor(&found, wanted);

    float *weights = random_floats(ROWS * WIDTH, -1, 1);
    float scales[] = { 1 / 127.0f, 1 / 120.0f, 1 / 50.0f, 1 / 135.0f, 1 / 127.0f };
    int8_t *codes = zeroed(ROWS * WIDTH);
    round_by_gptq(matrix_of(weights, ROWS, WIDTH), &found, scales, codes);
    for (size_t row = 0; row < ROWS; row++)
        expect_codes(weights + row * WIDTH, codes + row * WIDTH, scales[row], wanted);
}

static const int8_t *codes_for(struct matrix x, struct matrix weights, const float *divisors)
{
    struct hessian hessian = factor_of(x, divisors);
    int8_t *codes = zeroed(weights.rows * weights.stride);

    round_by_gptq(weights, &hessian, random_floats(weights.rows, 0.008, 0.008), codes);
    return codes;
}

/* As at down_proj in any large model. */
Test(best_math, a_segment_of_a_wide_input_is_rounded_as_if_alone)
{
    size_t width = 8195, first = segment_width(width, 0), rest = width - first, tokens = 120;
    struct matrix x = matrix_of(random_floats(tokens * width, 0, 1), tokens, width);
    struct matrix weights = matrix_of(random_floats(2 * width, -1, 1), 2, width);
    struct matrix copy = matrix_of(random_floats(2 * width, -1, 1), 2, width);
    const float *divisors = random_floats(width, 0.5, 2);

    cr_assert(rest > 0 && rest < first);
    const int8_t *whole = codes_for(x, weights, divisors);
    const int8_t *alone =
        codes_for(cols_of(x, first, rest), cols_of(copy, first, rest), divisors + first);
    for (size_t row = 0; row < 2; row++)
        cr_assert_arr_eq(whole + row * width + first, alone + row * rest, rest);
}
