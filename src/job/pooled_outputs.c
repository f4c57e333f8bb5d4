#include "src/job/pooled_outputs.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "quant/layer_math.h"
#include "src/source/reader.h"

int pooled_outputs_choose(struct pooling *pooling, const struct model *first,
                          struct reporter *reporter, struct error *err)
{
    struct error why = { 0 };
    int status = pooling_read(pooling, first->checkpoint, reporter, &why);

    if (status && !first->head.linear) {
        *err = why;
        return -1;
    }
    if (status) {
        report_warning(reporter, "only next tokens are compared: %s", why.first.cause);
        pooling->output = OUTPUT_NONE;
    } else if (!pooling->output && !first->head.linear) {
        report_note(reporter,
                    "%s: has no head and no modules.json that says how it pools, so the last "
                    "token's vectors are compared",
                    first->checkpoint->path);
        *pooling = (struct pooling){ OUTPUT_VECTOR, .tokens = POOL_LAST };
    }
    return 0;
}

/* The linear whose rows give the scores; it has no weight if there is none. */
static struct module scorer_of(const struct pooling *pooling, const struct model *model)
{
    if (pooling->output == OUTPUT_SCORES)
        return model->score;
    return model->head.weight || !model->architecture.is_tied ? model->head : model->embedding;
}

/* How many rows of it are used. */
static size_t scorer_rows(const struct pooling *pooling, const struct model *model)
{
    if (pooling->output == OUTPUT_SCORES)
        return model->score.linear ? model->score.linear->rows : 0;
    return pooling->label_count;
}

int pooled_outputs_check(const struct pooling *pooling, const struct model *first,
                         const struct model *model, struct error *err)
{
    const char *path = model->checkpoint->path;
    bool is_alike = pooling->output == OUTPUT_VECTOR
                        ? model->architecture.hidden == first->architecture.hidden
                        : scorer_rows(pooling, model) == scorer_rows(pooling, first);

    if (!is_alike || (first->head.linear && !model->head.linear))
        return refuse(err,
                      "%s: does not give the same kind or number of outputs as %s, so they cannot "
                      "be compared; give models that come from one source",
                      path, first->checkpoint->path);
    if (pooling->label_count && !scorer_of(pooling, model).weight)
        return refuse(err, "%s: lm_head.weight is missing, and the labels' logits need it", path);
    for (size_t i = 0; i < pooling->label_count; i++)
        if (pooling->labels[i] >= model->architecture.vocabulary)
            return refuse(err, "%s: the token %" PRIu32 " of a label is beyond its vocabulary",
                          path, pooling->labels[i]);
    return 0;
}

uint64_t pooled_outputs_bytes(const struct pooling *pooling, const struct model *first)
{
    uint64_t values = (scorer_rows(pooling, first) + 2) * (first->architecture.hidden + 2);
    return pooling->output ? 2 * values * sizeof(float) + READER_BYTES : 0;
}

/* One model's way from states to an output. */
struct pooler {
    const struct pooling *pooling;
    struct finished_run run;
    struct matrix weights; /* a row for each score; none for vectors */
    float *biases, *state, *vector, *scores;
};

/* Close it even after a failure. */
static int pooler_open(struct pooler *pooler, const struct kernels *kernels, struct error *err)
{
    const struct pooling *pooling = pooler->pooling;
    struct module scorer = scorer_of(pooling, pooler->run.model);
    size_t rows = scorer_rows(pooling, pooler->run.model);
    size_t width = pooler->run.model->architecture.hidden;
    struct reader reader = reader_make(kernels);
    int status = 0;

    pooler->weights = matrix_of(allocate_floats(rows * width), rows, width);
    pooler->biases = allocate(rows, sizeof(float));
    pooler->state = allocate_floats(width);
    pooler->vector = allocate_floats(width);
    pooler->scores = allocate_floats(rows);
    for (size_t i = 0; !status && i < rows; i++) {
        uint64_t row = pooling->label_count ? pooling->labels[i] : i;
        status =
            reader_read_tile(&reader, scorer.weight, row, 0, rows_of(pooler->weights, i, 1), err);
        if (!status && scorer.bias)
            status = reader_read_at(&reader, scorer.bias, row, &pooler->biases[i], 1, err);
    }
    reader_release(&reader);
    return status;
}

static void pooler_close(struct pooler *pooler)
{
    free(pooler->weights.values);
    free(pooler->biases);
    free(pooler->state);
    free(pooler->vector);
    free(pooler->scores);
}

static double dot_product(const float *a, const float *b, size_t n)
{
    double sum = 0;

    for (size_t i = 0; i < n; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

/* Sets the vector to the mean of these tokens' final states, and the scores to the vector's. */
static int pool(struct pooler *pooler, struct forward *forward, struct sample tokens,
                struct error *err)
{
    size_t width = pooler->weights.cols;

    memset(pooler->vector, 0, width * sizeof(float));
    for (size_t token = tokens.first; token < tokens.first + tokens.length; token++) {
        if (forward_final_states(forward, pooler->run.model, pooler->run.states, token,
                                 matrix_of(pooler->state, 1, width), err))
            return -1;
        add_scaled(pooler->vector, pooler->state, width, 1.0f / (float)tokens.length);
    }
    for (size_t i = 0; i < pooler->weights.rows; i++)
        pooler->scores[i] = (float)dot_product(row_of(pooler->weights, i), pooler->vector, width) +
                            pooler->biases[i];
    if (pooler->pooling->output == OUTPUT_MARGIN)
        pooler->scores[0] = pooler->scores[1] - pooler->scores[0];
    return 0;
}

struct sums {
    double outputs, cosines, least_cosine, squared_errors;
};

static int add_output(struct sums *sums, struct pooler poolers[2], struct forward *forward,
                      struct sample tokens, struct error *err)
{
    const float *a = poolers[0].vector, *b = poolers[1].vector;
    enum pooled_output output = poolers[0].pooling->output;
    size_t width = poolers[0].weights.cols;
    size_t scores = output == OUTPUT_MARGIN ? 1 : poolers[0].weights.rows;

    if (pool(&poolers[0], forward, tokens, err) || pool(&poolers[1], forward, tokens, err))
        return -1;
    sums->outputs++;
    if (output == OUTPUT_VECTOR) {
        double cosine =
            dot_product(a, b, width) / sqrt(dot_product(a, a, width) * dot_product(b, b, width));
        sums->cosines += cosine;
        sums->least_cosine = fmin(sums->least_cosine, cosine);
    } else {
        sums->squared_errors +=
            squared_distance(poolers[0].scores, poolers[1].scores, scores) / (double)scores;
    }
    return 0;
}

static int add_sample(struct sums *sums, struct pooler poolers[2], struct forward *forward,
                      struct sample sample, struct error *err)
{
    enum pooled_tokens tokens = poolers[0].pooling->tokens;
    size_t first = tokens == POOL_LAST ? sample.first + sample.length - 1 : sample.first;
    size_t outputs = tokens == POOL_EACH ? sample.length : 1;
    size_t length = tokens == POOL_MEAN ? sample.length : 1;

    for (size_t i = 0; i < outputs; i++)
        if (add_output(sums, poolers, forward, (struct sample){ first + i, length }, err))
            return -1;
    return 0;
}

int pooled_outputs_compare(const struct pooling *pooling, struct forward *forward,
                           const struct kernels *kernels, const struct finished_run runs[2],
                           struct pooled_error *result, struct error *err)
{
    const struct sample_set *samples = forward->samples;
    struct pooler poolers[2] = { { pooling, .run = runs[0] }, { pooling, .run = runs[1] } };
    struct sums sums = { .least_cosine = 1 };
    bool failed = pooler_open(&poolers[0], kernels, err) || pooler_open(&poolers[1], kernels, err);

    for (size_t i = 0; !failed && i < samples->all.count; i++)
        failed = add_sample(&sums, poolers, forward, samples->all.items[i], err);
    *result = (struct pooled_error){ sums.cosines / sums.outputs, sums.least_cosine,
                                     sqrt(sums.squared_errors / sums.outputs) };
    pooler_close(&poolers[0]);
    pooler_close(&poolers[1]);
    return failed ? -1 : 0;
}
