/* The head would cost as much for every copy. So only the first gets it whole, and with d for the
 * change in the logit of a token that is drawn from the first copy's prediction,
 *
 *     KL = log(mean(exp(d - mean(d)))) */
#include "src/calibrate/divergence.h"

#include <math.h>
#include <stdlib.h>

#include "quant/layer_math.h"

enum { DRAWS = 64, LOGIT_TOKENS = 24 };

struct comparison {
    struct forward *forward;
    const struct model *model;
    const struct states *states;
    struct matrix logits;     /* of the first copy */
    struct matrix drawn;      /* rows of the head */
    struct matrix own, first; /* one row each: what the head reads in a copy, and in the first */
};

static size_t logit_values(const struct model *model)
{
    return model->head.linear ? LOGIT_TOKENS * model->architecture.vocabulary : 0;
}

uint64_t divergence_bytes(const struct model *model, size_t tokens)
{
    return (logit_values(model) + (DRAWS + 2) * model->architecture.hidden + tokens) *
           sizeof(float);
}

/* One from the middle of each equal share of the probability. */
static int draw_rows(const struct comparison *job, float *logits, struct error *err)
{
    const struct linear *head = job->model->head.linear;
    struct reader *reader = &job->forward->pass.team.workers[0].reader;
    size_t id = 0;
    double below = 0;

    softmax(logits, job->logits.cols, 1);
    for (size_t i = 0; i < DRAWS; i++) {
        while (id + 1 < job->logits.cols && below + logits[id] < ((double)i + 0.5) / DRAWS)
            below += logits[id++];
        if (reader_read_at(reader, head->tensor, (head->first_row + id) * head->cols,
                           row_of(job->drawn, i), head->cols, err))
            return -1;
    }
    return 0;
}

static void find_drawn_logits(const struct comparison *job, struct matrix x, float *logits)
{
    const struct architecture *sizes = &job->model->architecture;

    multiply_transposed(matrix_of(logits, 1, DRAWS), x, job->drawn, false);
    scale_all(logits, DRAWS, (float)sizes->logit_scale);
    if (sizes->logit_cap != 0)
        soft_cap(logits, DRAWS, (float)sizes->logit_cap);
}

static float estimate_kl(const struct comparison *job, const float *first_logits)
{
    float changes[DRAWS];
    double mean = 0, excess = 0;

    find_drawn_logits(job, job->own, changes);
    add_scaled(changes, first_logits, DRAWS, -1);
    for (size_t i = 0; i < DRAWS; i++)
        mean += changes[i] / (double)DRAWS;
    for (size_t i = 0; i < DRAWS; i++)
        excess += expm1(changes[i] - mean) / DRAWS;
    return (float)log1p(excess);
}

static float relative_error(const struct comparison *job)
{
    return squared_distance(job->own.values, job->first.values, job->own.cols) /
           sum_of_squares(job->first.values, job->own.cols);
}

static int compare_token(const struct comparison *job, size_t token, struct matrix out,
                         struct error *err)
{
    bool has_head = job->model->head.linear;
    float first_logits[DRAWS] = { 0 };

    if (forward_final_states(job->forward, job->model, job->states, token, job->first, err) ||
        (has_head && draw_rows(job, row_of(job->logits, token % LOGIT_TOKENS), err)))
        return -1;
    if (has_head)
        find_drawn_logits(job, job->first, first_logits);
    for (size_t copy = 0; copy < out.rows; copy++) {
        pass_restart(&job->forward->pass);
        if (forward_final_states(job->forward, job->model, job->states, copy * out.cols + token,
                                 job->own, err))
            return -1;
        row_of(out, copy)[token] = has_head ? estimate_kl(job, first_logits) : relative_error(job);
    }
    return 0;
}

int divergence_measure(struct forward *forward, const struct model *model,
                       const struct states *states, struct matrix out, struct error *err)
{
    size_t hidden = model->architecture.hidden;
    struct matrix rows = matrix_of(allocate_floats((DRAWS + 2) * hidden), DRAWS + 2, hidden);
    struct comparison job = {
        .forward = forward,
        .model = model,
        .states = states,
        .logits = matrix_of(allocate_floats(logit_values(model)), LOGIT_TOKENS,
                            model->architecture.vocabulary),
        .drawn = rows_of(rows, 0, DRAWS),
        .own = rows_of(rows, DRAWS, 1),
        .first = rows_of(rows, DRAWS + 1, 1),
    };
    bool failed = false;

    for (size_t token = 0; token < out.cols && !failed; token++) {
        struct matrix logits = rows_of(job.logits, 0, MIN(out.cols - token, (size_t)LOGIT_TOKENS));
        if (model->head.linear && token % LOGIT_TOKENS == 0)
            failed = forward_logits(forward, model, states, token, logits, err);
        failed = failed || compare_token(&job, token, out, err);
    }
    free(job.logits.values);
    free(rows.values);
    return failed ? -1 : 0;
}
