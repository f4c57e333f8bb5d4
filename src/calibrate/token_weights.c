#include "src/calibrate/token_weights.h"

#include <math.h>

#include "quant/layer_math.h"
#include "quant/smoothing.h"

/* Of all sink tokens over all the others. The probes are few, and no one figure should decide. */
#define MOST_SINK_SHARE 20.0

float sink_weight_at(const struct linear_input *input, const struct sensitivity *sensitivities,
                     const struct sample_set *samples, bool has_feedback)
{
    /* Without GPTQ the search magnifies the text's mean error. That must not outweigh a sink's own
     * prediction, which is at risk in the last layers, where little attention follows. */
    double own_weight = has_feedback ? 1 : SHIFT_WEIGHT;
    double of_sinks = 0, of_text = 0, sinks = (double)samples->all.count;

    for (size_t i = 0; i < input->consumer_count; i++) {
        size_t group = input->consumers[i]->group;
        if (group && (!i || group != input->consumers[i - 1]->group)) {
            of_sinks += sink_gain(&sensitivities[group - 1], own_weight);
            of_text += sensitivities[group - 1].gains[TEXT_TOKEN];
        }
    }
    if (of_text == 0 || of_sinks == 0) /* not measured, as in an MTP layer */
        return 1;
    return (float)(fmin(of_sinks / of_text, MOST_SINK_SHARE) *
                   ((double)samples->ids.count - sinks) / sinks);
}

struct weighing {
    const struct pass *pass;
    const float *energies;
    struct matrix out;
    float *weights;
};

/* What a linear writes to the stream, the next norm divides by the RMS of the token's state. */
static void weigh_by_state(void *context, size_t row)
{
    const struct weighing *job = context;
    const struct pass *pass = job->pass;
    struct matrix out = job->out;
    float scale = (float)pass->architecture->output_scale *
                  (pass->routing_weights ? pass->routing_weights[row] : 1);
    float added = scale * scale * sum_of_squares(row_of(out, row), out.cols) / (float)out.cols;

    job->weights[row] =
        (scale * scale + 1e-10f) / (job->energies[pass->tokens[row]] + added + 1e-20f);
}

float *weigh_tokens(struct token_weigher *weigher, const struct pass *pass,
                    const struct activations *activations, const float *energies,
                    const bool *is_sink)
{
    size_t rows = activations->x.rows;
    float *weights = allocate_floats(rows);

    for (size_t row = 0; row < rows; row++)
        weights[row] = 1;
    if (activations->out.values)
        parallel_for_rows(pass->team.size, rows, weigh_by_state,
                          &(struct weighing){ pass, energies, activations->out, weights });
    for (size_t row = 0; row < rows; row++)
        if (is_sink[pass->tokens[row]]) {
            weights[row] *= weigher->sink_weight;
        } else {
            weigher->logarithms += logf(weights[row]);
            weigher->count++;
        }
    return weights;
}

void weigh_sinks_in_full(const struct token_weigher *weigher, const struct pass *pass,
                         const bool *is_sink, float *weights, size_t rows)
{
    if (!weigher->count)
        return;
    float usual = (float)exp(weigher->logarithms / (double)weigher->count);
    for (size_t row = 0; row < rows; row++)
        if (is_sink[pass->tokens[row]])
            weights[row] = weigher->sink_weight * usual;
}
