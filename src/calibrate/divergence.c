/* The head would cost as much for every copy. So only the first gets it whole, and with d for the
 * change in the logit of a token that is drawn from the first copy's prediction,
 *
 *     KL = log(mean(exp(d - mean(d)))) */
#include "src/calibrate/divergence.h"

#include <math.h>
#include <stdlib.h>

#include "quant/layer_math.h"
#include "src/model/products.h"

enum { DRAWS = 64, LOGIT_TOKENS = 24, MOST_ROWS = 1024 };

/* Of a few tokens. */
struct comparison {
    const struct model *model;
    struct matrix out;    /* [copies, tokens] */
    struct matrix logits; /* of the first copy */
    float *finals;        /* what the head reads: [copies, tokens, hidden] */
    float *drawn;         /* the drawn logits: [tokens, copies, DRAWS] */
};

static size_t logit_values(const struct model *model)
{
    return model->head.linear ? LOGIT_TOKENS * model->architecture.vocabulary : 0;
}

static size_t tokens_at_once(size_t copies)
{
    return MAX(MIN(MOST_ROWS / copies, (size_t)LOGIT_TOKENS), 1);
}

uint64_t divergence_bytes(const struct model *model, size_t tokens)
{
    size_t copies = model->groups.count + 1, rows = copies * tokens_at_once(copies);

    return (logit_values(model) + rows * (model->architecture.hidden + DRAWS) + tokens) *
           sizeof(float);
}

/* One from the middle of each equal share of the probability. */
static void draw_ids(size_t ids[DRAWS], float *logits, size_t count)
{
    size_t id = 0;
    double below = 0;

    softmax(logits, count, 1);
    for (size_t i = 0; i < DRAWS; i++) {
        while (id + 1 < count && below + logits[id] < ((double)i + 0.5) / DRAWS)
            below += logits[id++];
        ids[i] = id;
    }
}

/* out = x times those rows of the head */
static int find_drawn_logits(const struct model *model, struct worker *worker, const size_t *ids,
                             struct matrix x, struct matrix out)
{
    const struct linear *head = model->head.linear;
    struct matrix rows = matrix_of(worker->scratch, SCRATCH_ROWS, head->cols);

    for (size_t first = 0; first < DRAWS; first += rows.rows) {
        for (size_t i = 0; i < rows.rows; i++)
            if (reader_read_at(&worker->reader, head->tensor,
                               (head->first_row + ids[first + i]) * head->cols, row_of(rows, i),
                               head->cols, &worker->err))
                return -1;
        multiply_transposed(cols_of(out, first, rows.rows), x, rows, false);
    }
    scale_all(out.values, out.rows * out.cols, (float)model->architecture.logit_scale);
    if (model->architecture.logit_cap != 0)
        soft_cap(out.values, out.rows * out.cols, (float)model->architecture.logit_cap);
    return 0;
}

static float estimate_kl(const float *logits, const float *first_logits)
{
    double mean = 0, excess = 0;

    for (size_t i = 0; i < DRAWS; i++)
        mean += (logits[i] - first_logits[i]) / (double)DRAWS;
    for (size_t i = 0; i < DRAWS; i++)
        excess += expm1(logits[i] - first_logits[i] - mean) / DRAWS;
    return (float)log1p(excess);
}

static int compare_token(void *context, struct worker *worker, size_t token)
{
    const struct comparison *job = context;
    size_t hidden = job->model->architecture.hidden, copies = job->out.rows, ids[DRAWS];
    struct matrix x = { job->finals + token * hidden, copies, hidden, job->out.cols * hidden };
    struct matrix drawn = matrix_of(job->drawn + token * copies * DRAWS, copies, DRAWS);

    if (!job->model->head.linear) {
        for (size_t copy = 0; copy < copies; copy++)
            row_of(job->out, copy)[token] = squared_distance(row_of(x, copy), x.values, hidden) /
                                            sum_of_squares(x.values, hidden);
        return 0;
    }
    draw_ids(ids, row_of(job->logits, token), job->logits.cols);
    if (find_drawn_logits(job->model, worker, ids, x, drawn))
        return -1;
    for (size_t copy = 0; copy < copies; copy++)
        row_of(job->out, copy)[token] = estimate_kl(row_of(drawn, copy), drawn.values);
    return 0;
}

/* For the tokens from `first` on, of copies that are `length` long. */
static int compare(struct comparison *job, struct forward *forward, const struct states *states,
                   size_t first, size_t length, struct error *err)
{
    size_t tokens = job->out.cols, hidden = job->model->architecture.hidden;

    for (size_t copy = 0; copy < job->out.rows; copy++) {
        pass_restart(&forward->pass);
        if (forward_final_states(forward, job->model, states, copy * length + first,
                                 matrix_of(job->finals + copy * tokens * hidden, tokens, hidden),
                                 err))
            return -1;
    }
    return team_run(&forward->pass.team, tokens, compare_token, job, err);
}

int divergence_measure(struct forward *forward, const struct model *model,
                       const struct states *states, struct matrix out, struct error *err)
{
    size_t step = tokens_at_once(out.rows);
    float *logits = allocate_floats(logit_values(model));
    struct comparison job = { model,
                              .finals =
                                  allocate_floats(out.rows * step * model->architecture.hidden),
                              .drawn = allocate_floats(out.rows * step * DRAWS) };
    bool failed = false;

    for (size_t first = 0; first < out.cols && !failed; first += LOGIT_TOKENS) {
        struct matrix part = cols_from(out, first, LOGIT_TOKENS);
        struct matrix all = matrix_of(logits, part.cols, logit_values(model) / LOGIT_TOKENS);

        failed = model->head.linear && forward_logits(forward, model, states, first, all, err);
        for (size_t token = 0; token < part.cols && !failed; token += step) {
            job.out = cols_from(part, token, step);
            job.logits = rows_from(all, token, step);
            failed = compare(&job, forward, states, first + token, out.cols, err);
        }
    }
    free(logits);
    free(job.finals);
    free(job.drawn);
    return failed ? -1 : 0;
}
