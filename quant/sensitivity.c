#include "quant/sensitivity.h"

#include <math.h>
#include <string.h>

#include "quant/layer_math.h"

/* One token in so many begins a sequence, as in `eval`'s samples. */
#define SEQUENCE_TOKENS 512.0

/* A prediction that is wholly wrong costs about this KL, however large the error is. */
#define MOST_KL 8.0

/* Other text has a wider range than these few tokens. */
#define STATIC_HEADROOM 1.5f

#define TINY 1e-30f

/* Fewer rows tell nothing of single channels. */
enum { LEAST_ROWS = 8 };

/* RMS, relative, on Gaussian rows. */
static double error_of(const struct encoding *encoding)
{
    static const double of_code[CODE_COUNT] = {
        [CODE_INT8] = 0.009, [CODE_E4M3] = 0.026, [CODE_INT4] = 0.105
    };

    return of_code[encoding->is_sparse ? CODE_INT4 : encoding->code];
}

static double kl_of(const struct sensitivity *sensitivity, const double errors[TOKEN_KINDS])
{
    return sensitivity->gains[TEXT_TOKEN] * errors[TEXT_TOKEN] +
           sensitivity->gains[SINK_TOKEN] * errors[SINK_TOKEN] +
           fmin(sensitivity->own_gain * errors[SINK_TOKEN], MOST_KL) / SEQUENCE_TOKENS;
}

static double input_error(const struct rounding_errors *errors, const struct scheme *scheme)
{
    if (scheme->inputs.code != CODE_INT8)
        return errors->weights * pow(error_of(&scheme->inputs), 2);
    return scheme->is_static ? errors->static_inputs : errors->dynamic_inputs;
}

struct effect effect_of(const struct sensitivity *sensitivity, const struct scheme *scheme,
                        bool is_smoothed)
{
    const struct rounding_errors *errors = is_smoothed ? sensitivity->smoothed : sensitivity->plain;
    double of_weights[TOKEN_KINDS], of_inputs[TOKEN_KINDS];

    if (!scheme)
        return (struct effect){ 0, 0 };
    for (enum token_kind kind = 0; kind < TOKEN_KINDS; kind++) {
        of_weights[kind] = errors[kind].weights * pow(error_of(&scheme->weights), 2);
        of_inputs[kind] = input_error(&errors[kind], scheme);
    }
    return (struct effect){ kl_of(sensitivity, of_weights), kl_of(sensitivity, of_inputs) };
}

double sink_gain(const struct sensitivity *sensitivity, double own_weight)
{
    return sensitivity->gains[SINK_TOKEN] + own_weight * sensitivity->own_gain / SEQUENCE_TOKENS;
}

/* ---- Noise, and the errors of rounding ---- */

enum { ROW_DIVISORS, ROW_INVERSES, ROW_MEANS, ROW_WORK = ROW_MEANS + TOKEN_KINDS, ROW_SPARE, ROWS };

struct noise_maker {
    const struct noise_request *request;
    struct matrix vectors;
    float *energies; /* of each row, smoothed: what its errors are relative to */
    size_t counts[TOKEN_KINDS];
};

size_t noise_scratch(size_t rows, size_t width)
{
    return ROWS * width + rows;
}

/* As SmoothQuant's at a strength of 0.5, and with a mean square of 1. */
static void find_divisors(const struct noise_maker *maker)
{
    struct matrix x = maker->request->x;
    float *divisors = row_of(maker->vectors, ROW_DIVISORS), sum = 0;
    bool has_enough = maker->counts[TEXT_TOKEN] >= LEAST_ROWS;

    for (size_t row = 0; row < x.rows && has_enough; row++)
        for (size_t j = 0; j < x.cols && maker->request->kinds[row] == TEXT_TOKEN; j++)
            divisors[j] += row_of(x, row)[j] * row_of(x, row)[j];
    for (size_t j = 0; j < x.cols; j++) {
        divisors[j] = sqrtf(divisors[j]);
        sum += divisors[j];
    }
    /* Half of each comes from their mean, since the rows are few. */
    for (size_t j = 0; j < x.cols; j++) {
        divisors[j] = sum > 0 ? sqrtf(0.5f + 0.5f * divisors[j] * (float)x.cols / sum) : 1;
        row_of(maker->vectors, ROW_INVERSES)[j] = 1 / divisors[j];
    }
}

static void find_means(const struct noise_maker *maker)
{
    struct matrix x = maker->request->x;

    for (size_t row = 0; row < x.rows; row++) {
        enum token_kind kind = maker->request->kinds[row];
        if (maker->counts[kind] >= (kind == TEXT_TOKEN ? LEAST_ROWS : 2))
            add_scaled(row_of(maker->vectors, ROW_MEANS + kind), row_of(x, row), x.cols,
                       1 / (float)maker->counts[kind]);
    }
}

/* What the weights' errors act on: a row over the divisors, less any mean. */
static float *smoothed_row(const struct noise_maker *maker, size_t row)
{
    struct matrix x = maker->request->x;
    float *out = row_of(maker->vectors, ROW_WORK);

    memcpy(out, row_of(x, row), x.cols * sizeof *out);
    add_scaled(out, row_of(maker->vectors, ROW_MEANS + maker->request->kinds[row]), x.cols, -1);
    multiply_each(out, out, row_of(maker->vectors, ROW_INVERSES), x.cols);
    return out;
}

/* Sink tokens get the geometric mean of the others. */
static void find_energies(const struct noise_maker *maker)
{
    struct matrix x = maker->request->x;
    const uint8_t *kinds = maker->request->kinds;
    double logarithms = 0;

    for (size_t row = 0; row < x.rows; row++) {
        maker->energies[row] = sum_of_squares(smoothed_row(maker, row), x.cols) + TINY;
        logarithms += kinds[row] == TEXT_TOKEN ? logf(maker->energies[row]) : 0;
    }
    for (size_t row = 0; row < x.rows && maker->counts[TEXT_TOKEN]; row++)
        if (kinds[row] == SINK_TOKEN)
            maker->energies[row] = (float)exp(logarithms / (double)maker->counts[TEXT_TOKEN]);
}

/* A row as the server would round it. */
static const float *served_row(const struct noise_maker *maker, size_t row, bool is_smoothed)
{
    const struct noise_request *request = maker->request;
    float *out = row_of(maker->vectors, ROW_WORK);

    if (!is_smoothed)
        return row_of(request->x, row);
    multiply_each(out, row_of(request->x, row), row_of(maker->vectors, ROW_INVERSES),
                  request->x.cols);
    if (request->is_rotated)
        rotation_apply(request->rotation, out, 1, row_of(maker->vectors, ROW_SPARE));
    return out;
}

/* On a grid that reaches to `peak`. A value under half a step is lost, but no more. */
static float int8_error(const float *x, size_t n, float peak)
{
    float step = peak / code_traits[CODE_INT8].largest, usual = step * step / 12, sum = 0;

    for (size_t j = 0; j < n; j++)
        sum += fminf(x[j] * x[j], usual);
    return sum;
}

static void add_errors(const struct noise_maker *maker, bool is_smoothed,
                       struct rounding_errors sums[TOKEN_KINDS])
{
    struct matrix x = maker->request->x;
    float peak = 0;

    for (size_t row = 0; row < x.rows; row++)
        peak = fmaxf(peak,
                     range_magnitude(range_of(served_row(maker, row, is_smoothed), NULL, x.cols)));
    for (size_t row = 0; row < x.rows; row++) {
        struct rounding_errors *sum = &sums[maker->request->kinds[row]];
        const float *served = served_row(maker, row, is_smoothed);
        float own_peak = range_magnitude(range_of(served, NULL, x.cols));
        float energy = maker->energies[row];

        sum->dynamic_inputs += int8_error(served, x.cols, own_peak) / energy;
        sum->static_inputs += int8_error(served, x.cols, STATIC_HEADROOM * peak) / energy;
        sum->weights +=
            sum_of_squares(is_smoothed ? smoothed_row(maker, row) : served, x.cols) / energy;
    }
}

/* The experts of a layer share one gain, but a sink token is huge in only a few of their inputs.
 * So its noise grows with each input, or the gain of one would multiply the error of another. */
static float noise_growth(const struct noise_maker *maker, size_t row)
{
    const struct noise_request *request = maker->request;

    if (!request->is_routed || request->kinds[row] != SINK_TOKEN)
        return 1;
    return fmaxf(sum_of_squares(smoothed_row(maker, row), request->x.cols) / maker->energies[row],
                 1);
}

/* A rotated copy of the row. Like the error of rounded weights, that is alike for like tokens. */
static void replace_by_noise(const struct noise_maker *maker, size_t row, float energy)
{
    const struct noise_request *request = maker->request;
    float *noise = smoothed_row(maker, row), *out = row_of(request->x, row);
    size_t width = request->x.cols;

    rotation_apply(request->rotation, noise, 1, row_of(maker->vectors, ROW_SPARE));
    /* Sink tokens are all alike, and would try only one direction. */
    for (size_t j = 0, shift = request->kinds[row] == SINK_TOKEN ? row : 0; j < width; j++)
        out[j] = noise[(j + shift) % width] * row_of(maker->vectors, ROW_DIVISORS)[j];
    scale_all(out, width, NOISE_LEVEL * sqrtf(energy) / sqrtf(sum_of_squares(out, width) + TINY));
}

void make_noise(const struct noise_request *request, struct sensitivity *sums,
                double noise[TOKEN_KINDS])
{
    struct matrix x = request->x;
    struct noise_maker maker = { request, matrix_of(request->scratch, ROWS, x.cols),
                                 .energies = request->scratch + ROWS * x.cols };

    memset(request->scratch, 0, ROWS * x.cols * sizeof(float));
    for (size_t row = 0; row < x.rows; row++)
        maker.counts[request->kinds[row]]++;
    find_divisors(&maker);
    if (request->has_feedback)
        find_means(&maker);
    find_energies(&maker);
    add_errors(&maker, false, sums->plain);
    add_errors(&maker, true, sums->smoothed);
    for (size_t row = 0; row < x.rows; row++) {
        float growth = noise_growth(&maker, row);
        replace_by_noise(&maker, row, growth * maker.energies[row]);
        noise[request->kinds[row]] += growth;
    }
}
