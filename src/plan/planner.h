/* Makes a plan: the policy's schemes, in the tensors of the output format. */
#pragma once

#include "src/plan/plan.h"

struct plan_inputs {
    const struct checkpoint *source;
    const struct side_files *side;
    const struct plan_options *options;

    const struct statistics *statistics; /* or NULL */
    const struct checkpoint *encoded;    /* --method best's tensors, once they are made */
    bool rotates_stream;                 /* so the embedding cannot serve as the head */

    /* Calibration is still to come, so the plan is good only for its sizes and its checks. */
    bool awaits_statistics;
};

/* What the inputs point to must outlive the plan. NULL on failure. */
struct plan *plan_make(const struct plan_inputs *inputs, struct reporter *reporter,
                       struct error *err);
