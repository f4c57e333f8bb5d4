#include "quant/sensitivity.h"

#include <math.h>

/* One token in so many begins a sequence, as in `eval`'s samples. */
#define SEQUENCE_TOKENS 512.0

/* A prediction that is wholly wrong costs about this KL, however large the error is. */
#define MOST_KL 8.0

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
