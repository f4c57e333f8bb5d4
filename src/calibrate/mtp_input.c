#include "src/calibrate/mtp_input.h"

#include <math.h>
#include <string.h>

#include "src/model/products.h"

struct joining {
    const struct model *model;
    struct pass *pass;
    const struct sample_set *samples;
    enum mtp_feed feed;
    struct mtp_means *means;
    size_t sample; /* of the token at hand; they come in order */
};

static float mean_square(const float *x, size_t n)
{
    return sum_of_squares(x, n) / (float)n + 1e-20f;
}

/* `joined` has the token's normed state on its right. Completes the row, but for its two norms. A
 * sample's last token stands for the one after it. */
static int prepare_token(struct joining *job, size_t token, const float *state, float *joined,
                         struct error *err)
{
    const struct sample *samples = job->samples->all.items;
    size_t hidden = job->model->architecture.hidden;

    if (token == samples[job->sample].first + samples[job->sample].length)
        job->sample++;
    struct sample sample = samples[job->sample];
    uint32_t next = job->samples->ids.items[MIN(token + 1, sample.first + sample.length - 1)];
    bool is_normed = job->feed == FEED_BY_TURNS ? job->sample % 2 == 0 : job->feed == FEED_NORMED;

    job->means->inverse_rms += is_normed ? 1 / sqrtf(mean_square(joined + hidden, hidden)) : 1;
    if (!is_normed)
        memcpy(joined + hidden, state, hidden * sizeof *state);
    if (is_normed && token == sample.first) { /* as vLLM does */
        memset(joined, 0, hidden * sizeof *joined);
        return 0;
    }
    return reader_read_at(&team_worker(&job->pass->team)->reader, job->model->embedding.weight,
                          next * hidden, joined, hidden, err);
}

/* In place, for the states of the tokens from `first` on. */
static int join_tokens(struct joining *job, size_t first, struct matrix states, struct error *err)
{
    const struct model *model = job->model;
    struct pass *pass = job->pass;
    double epsilon = model->architecture.epsilon;
    struct matrix joined = pass_take(pass, states.rows, 2 * states.cols);
    struct matrix left = cols_of(joined, 0, states.cols),
                  right = cols_of(joined, states.cols, states.cols);

    if (apply_norm(pass, &model->final_norm, epsilon, states, right, err))
        return -1;
    for (size_t row = 0; row < states.rows; row++)
        if (prepare_token(job, first + row, row_of(states, row), row_of(joined, row), err))
            return -1;
    if (apply_norm(pass, &model->mtp->embedding_norm, epsilon, left, left, err) ||
        apply_norm(pass, &model->mtp->hidden_norm, epsilon, right, right, err))
        return -1;
    return project_one(pass, &model->mtp->joiner, joined, states, err);
}

static void add_energies(double *energies, struct matrix states)
{
    for (size_t row = 0; row < states.rows; row++) {
        const float *state = row_of(states, row);
        float whole = mean_square(state, states.cols);
        for (size_t i = 0; i < states.cols; i++)
            energies[i] += state[i] * state[i] / whole;
    }
}

int mtp_make_input(struct forward *forward, const struct model *model, enum mtp_feed feed,
                   struct states *states, struct mtp_means *means, struct error *err)
{
    struct joining job = { model, &forward->pass, forward->samples, feed, means, 0 };
    size_t step = divide_up(forward->batch_tokens, 2); /* the joined rows are twice as wide */

    for (size_t first = 0; first < states->tokens; first += step) {
        pass_restart(job.pass);
        struct matrix part = pass_take(job.pass, MIN(states->tokens - first, step), states->width);
        if (states_load(states, first, part, err) || join_tokens(&job, first, part, err) ||
            states_store(states, first, part, err))
            return -1;
        add_energies(means->energies, part);
    }
    means->inverse_rms /= (double)states->tokens;
    for (size_t i = 0; i < states->width; i++)
        means->energies[i] /= (double)states->tokens;
    return 0;
}
