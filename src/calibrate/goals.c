#include "src/calibrate/goals.h"

struct decision decide_at(const struct policy *policy, const struct module *consumer,
                          const struct outcome *outcomes)
{
    struct input_errors errors = { outcomes[GOAL_STATIC].error, outcomes[GOAL_DYNAMIC].error };

    return decide(policy, consumer->linear->name, &errors);
}

enum goal goal_at(const struct policy *policy, const struct linear_input *input,
                  const struct outcome *outcomes)
{
    enum goal goal = GOAL_NONE;
    bool has_int4 = false;

    for (size_t i = 0; i < input->consumer_count; i++) {
        const struct scheme *scheme = decide_at(policy, input->consumers[i], outcomes).scheme;
        if (is_static(scheme))
            return GOAL_STATIC;
        has_int4 |= has_codes(scheme, CODE_INT4);
        /* The divisors are searched against INT8's error. FP8's is relative, and gains nothing. */
        if (has_codes(scheme, CODE_INT8) && goal != GOAL_DYNAMIC)
            goal = is_weight_only(scheme) ? GOAL_WEIGHTS : GOAL_DYNAMIC;
    }
    /* Beside the error of 4-bit weights, that of 8-bit inputs hardly counts. */
    return has_int4 ? GOAL_WEIGHTS : goal;
}
