/* Which scheme each linear gets. The flags are applied and checked once; after that, a decision is
 * a pure function of the error that calibration measures. */
#pragma once

#include "src/model/linears.h"
#include "src/policy/decision.h"
#include "src/policy/options.h"

/* The widest row that is quantized; a worker holds one as F32. */
#define MAX_ROW_VALUES (1u << 20)

struct policy {
    const struct plan_options *options;
    const struct checkpoint *source;
    struct target target;      /* the options', or its stand-in if that is to serve the family */
    enum dtype dtype;          /* that the output will run in */
    bool is_repack;            /* the source keeps its codes, and by default its INT8 schemes */
    bool follows_recipe;       /* the vendor's recipe leaves some projection float */
    uint64_t group_size;       /* of all that is W4A16; 0 if nothing is */
    struct linear_set linears; /* empty for a conversion, unless it splits experts */

    /* For each linear. */
    struct decision *intents;    /* what it gets, unless that is static and has to give way */
    struct affine *source_grids; /* the static input grid that a repack carries over; or zeros */
};

/* The relative error in the outputs of the linears that read one input, if that input is rounded
 * to a static grid, or to one for each token. */
struct input_errors {
    float with_static, with_dynamic;
};

/* The options and the source must outlive the policy. NULL on failure. */
struct policy *policy_make(const struct plan_options *options, const struct checkpoint *source,
                           struct reporter *reporter, struct error *err);
void policy_free(struct policy *policy);

/* `measured` is NULL if calibration does not reach the linear's input. */
struct decision decide(const struct policy *policy, const char *linear_name,
                       const struct input_errors *measured);

/* What --scheme gives a projection. */
const struct scheme *scheme_by_default(const struct plan_options *options, const char *linear_name);

/* For a plan before calibration. It errs towards the larger output. */
struct decision guess_decision(const struct policy *policy, const char *linear_name);

/* What decide() gives if the errors are low. Only a static scheme can give way: to dynamic, or to
 * float where the server cannot mix the two. */
const struct scheme *intended_scheme(const struct policy *policy, const char *linear_name);

/* The grid for static inputs of a range, as the target takes it. */
struct affine input_grid_for(const struct policy *policy, struct range range);

static inline enum precision scale_precision(const struct policy *policy)
{
    return policy->dtype == DTYPE_F16 ? PRECISION_F16 : PRECISION_BF16;
}

/* These are asked before the options are complete. */
enum dtype output_dtype_for(const struct plan_options *options, const struct checkpoint *source);
bool is_int8_source(const struct checkpoint *source);
bool can_repack(const struct plan_options *options, const struct checkpoint *source);
bool has_static_layers(const struct checkpoint *source);
bool can_keep_codes(const struct checkpoint *source, const struct tensor *tensor,
                    const struct scheme *scheme);

/* Whether the model can be run: on the user's samples, or else on the built-in text. */
bool can_calibrate(const struct checkpoint *source, bool has_samples);
bool can_calibrate_mtp(const struct checkpoint *source);

/* Where the user gives no --scheme: one that runs on the options' target, which is resolved. If
 * several do, the vendor's. */
const struct scheme *default_scheme(const struct plan_options *options,
                                    const struct checkpoint *source, bool may_be_static);
