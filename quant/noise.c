#include "quant/noise.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "base/parallel.h"
#include "quant/layer_math.h"
#include "quant/vectorize.h"

/* Other text has a wider range than these few tokens. */
#define STATIC_HEADROOM 1.5f

#define TINY 1e-30f

/* Fewer rows tell nothing of single channels. */
enum { LEAST_ROWS = 8 };

enum { STRIP = 256, LANES = 24 };

/* Each lane has two rows of its own. */
enum {
    ROW_DIVISORS,
    ROW_INVERSES,
    ROW_MEANS,
    ROW_LANES = ROW_MEANS + TOKEN_KINDS,
    ROWS = ROW_LANES + 2 * LANES
};

/* A row is served as it is, or smoothed. */
enum { PLAIN, SMOOTHED, SERVINGS };

struct row_figures {
    float own_energy; /* smoothed */
    float energy;     /* what its errors are relative to */
    float peaks[SERVINGS];
    struct rounding_errors errors[SERVINGS];
    float growth; /* of its noise */
};

struct noise_maker {
    const struct noise_request *request;
    struct matrix vectors;
    struct row_figures *figures;
    size_t counts[TOKEN_KINDS];
    float peaks[SERVINGS];
};

size_t noise_scratch(size_t rows, size_t width)
{
    return ROWS * width + rows * sizeof(struct row_figures) / sizeof(float);
}

/* Leaves each channel's squares in the divisors; and finds the means, if GPTQ cancels them. */
static void sum_strip(void *context, size_t item)
{
    const struct noise_maker *maker = context;
    struct matrix x = cols_from(maker->request->x, item * STRIP, STRIP);
    struct matrix sums = cols_from(maker->vectors, item * STRIP, STRIP);

    for (size_t row = 0; row < x.rows; row++) {
        enum token_kind kind = maker->request->kinds[row];
        if (maker->counts[kind] < (kind == TEXT_TOKEN ? LEAST_ROWS : 2))
            continue;
        for (size_t j = 0; j < x.cols && kind == TEXT_TOKEN; j++)
            row_of(sums, ROW_DIVISORS)[j] += row_of(x, row)[j] * row_of(x, row)[j];
        if (maker->request->has_feedback)
            add_scaled(row_of(sums, ROW_MEANS + kind), row_of(x, row), x.cols,
                       1 / (float)maker->counts[kind]);
    }
}

/* As SmoothQuant's at a strength of 0.5, and with a mean square of 1. */
static void find_divisors(const struct noise_maker *maker)
{
    size_t width = maker->vectors.cols;
    float *divisors = row_of(maker->vectors, ROW_DIVISORS), sum = 0;

    for (size_t j = 0; j < width; j++) {
        divisors[j] = sqrtf(divisors[j]);
        sum += divisors[j];
    }
    /* Half of each comes from their mean, since the rows are few. */
    for (size_t j = 0; j < width; j++) {
        divisors[j] = sum > 0 ? sqrtf(0.5f + 0.5f * divisors[j] * (float)width / sum) : 1;
        row_of(maker->vectors, ROW_INVERSES)[j] = 1 / divisors[j];
    }
}

/* What the weights' errors act on: a row over the divisors, less any mean. */
static float *smoothed_row(const struct noise_maker *maker, size_t row, unsigned lane)
{
    struct matrix x = maker->request->x;
    float *out = row_of(maker->vectors, ROW_LANES + 2 * lane);

    memcpy(out, row_of(x, row), x.cols * sizeof *out);
    add_scaled(out, row_of(maker->vectors, ROW_MEANS + maker->request->kinds[row]), x.cols, -1);
    multiply_each(out, out, row_of(maker->vectors, ROW_INVERSES), x.cols);
    return out;
}

/* A row as the server would round it. */
static const float *served_row(const struct noise_maker *maker, size_t row, int serving,
                               unsigned lane)
{
    const struct noise_request *request = maker->request;
    float *out = row_of(maker->vectors, ROW_LANES + 2 * lane);

    if (serving == PLAIN)
        return row_of(request->x, row);
    multiply_each(out, row_of(request->x, row), row_of(maker->vectors, ROW_INVERSES),
                  request->x.cols);
    if (request->is_rotated)
        rotation_apply(request->rotation, out, 1, out + request->x.cols);
    return out;
}

static void measure_row(void *context, size_t row, unsigned lane)
{
    const struct noise_maker *maker = context;
    struct row_figures *own = &maker->figures[row];
    size_t width = maker->vectors.cols;

    own->own_energy = sum_of_squares(smoothed_row(maker, row, lane), width);
    own->energy = own->own_energy + TINY;
    for (int serving = 0; serving < SERVINGS; serving++)
        own->peaks[serving] =
            range_magnitude(range_of(served_row(maker, row, serving, lane), NULL, width));
}

/* Finds the highest peaks, and gives sink tokens the geometric mean of the others' energies. */
static void compare_rows(struct noise_maker *maker)
{
    const uint8_t *kinds = maker->request->kinds;
    size_t rows = maker->request->x.rows;
    double logarithms = 0;

    for (size_t row = 0; row < rows; row++) {
        logarithms += kinds[row] == TEXT_TOKEN ? logf(maker->figures[row].energy) : 0;
        for (int serving = 0; serving < SERVINGS; serving++)
            maker->peaks[serving] =
                fmaxf(maker->peaks[serving], maker->figures[row].peaks[serving]);
    }
    for (size_t row = 0; row < rows && maker->counts[TEXT_TOKEN]; row++)
        if (kinds[row] == SINK_TOKEN)
            maker->figures[row].energy = (float)exp(logarithms / (double)maker->counts[TEXT_TOKEN]);
}

/* On a grid that reaches to `peak`. A value under half a step is lost, but no more. */
VECTORIZED static float int8_error(const float *x, size_t n, float peak)
{
    float step = peak / code_traits[CODE_INT8].largest, usual = step * step / 12, sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t j = 0; j < n; j++)
        sum += smaller(x[j] * x[j], usual);
    return sum;
}

static void find_errors(const struct noise_maker *maker, size_t row, int serving, unsigned lane)
{
    struct row_figures *own = &maker->figures[row];
    const float *served = served_row(maker, row, serving, lane);
    size_t width = maker->vectors.cols;

    own->errors[serving] = (struct rounding_errors){
        .weights =
            (serving == PLAIN ? sum_of_squares(served, width) : own->own_energy) / own->energy,
        .dynamic_inputs = int8_error(served, width, own->peaks[serving]) / own->energy,
        .static_inputs =
            int8_error(served, width, STATIC_HEADROOM * maker->peaks[serving]) / own->energy,
    };
}

/* A rotated copy of the row. Like the error of rounded weights, that is alike for like tokens. */
static void replace_by_noise(const struct noise_maker *maker, size_t row, float energy,
                             unsigned lane)
{
    const struct noise_request *request = maker->request;
    float *noise = smoothed_row(maker, row, lane), *out = row_of(request->x, row);
    size_t width = request->x.cols;
    /* Sink tokens are all alike, and would try only one direction. */
    size_t shift = request->kinds[row] == SINK_TOKEN ? row % width : 0;

    rotation_apply(request->rotation, noise, 1, noise + width);
    memcpy(out, noise + shift, (width - shift) * sizeof *out);
    memcpy(out + width - shift, noise, shift * sizeof *out);
    multiply_each(out, out, row_of(maker->vectors, ROW_DIVISORS), width);
    scale_all(out, width, NOISE_LEVEL * sqrtf(energy) / sqrtf(sum_of_squares(out, width) + TINY));
}

/* The experts of a layer share one gain, but a sink token is huge in only a few of their inputs.
 * So its noise grows with each input, or the gain of one would multiply the error of another. */
static void finish_row(void *context, size_t row, unsigned lane)
{
    const struct noise_maker *maker = context;
    struct row_figures *own = &maker->figures[row];
    bool grows = maker->request->is_routed && maker->request->kinds[row] == SINK_TOKEN;

    for (int serving = 0; serving < SERVINGS; serving++)
        find_errors(maker, row, serving, lane);
    own->growth = grows ? fmaxf(own->own_energy / own->energy, 1) : 1;
    replace_by_noise(maker, row, own->growth * own->energy, lane);
}

static void add_errors(struct rounding_errors *sum, struct rounding_errors more)
{
    sum->weights += more.weights;
    sum->dynamic_inputs += more.dynamic_inputs;
    sum->static_inputs += more.static_inputs;
}

struct noise_tally make_noise(const struct noise_request *request)
{
    struct matrix x = request->x;
    struct noise_maker maker = { request, matrix_of(request->scratch, ROWS, x.cols),
                                 .figures =
                                     (struct row_figures *)(request->scratch + ROWS * x.cols) };
    unsigned threads = request->threads, lanes = MIN(threads, (unsigned)LANES);
    struct noise_tally tally = { 0 };

    memset(request->scratch, 0, ROW_LANES * x.cols * sizeof(float));
    for (size_t row = 0; row < x.rows; row++)
        maker.counts[request->kinds[row]]++;
    parallel_for(threads, divide_up(x.cols, STRIP), sum_strip, &maker);
    find_divisors(&maker);
    parallel_for_lanes(threads, lanes, x.rows, measure_row, &maker);
    compare_rows(&maker);
    parallel_for_lanes(threads, lanes, x.rows, finish_row, &maker);
    for (size_t row = 0; row < x.rows; row++) {
        enum token_kind kind = request->kinds[row];
        add_errors(&tally.plain[kind], maker.figures[row].errors[PLAIN]);
        add_errors(&tally.smoothed[kind], maker.figures[row].errors[SMOOTHED]);
        tally.noise[kind] += maker.figures[row].growth;
    }
    return tally;
}

void noise_tally_add(struct noise_tally *sum, const struct noise_tally *more)
{
    for (enum token_kind kind = 0; kind < TOKEN_KINDS; kind++) {
        add_errors(&sum->plain[kind], more->plain[kind]);
        add_errors(&sum->smoothed[kind], more->smoothed[kind]);
        sum->noise[kind] += more->noise[kind];
    }
}
