/* --method best. Rotation and GPTQ need whole linears and their inputs, so each linear is
 * transformed and encoded during calibration, and added to the work file:
 *
 *     W' = diag(1 / output's divisors) R_out W diag(norm's weight) R_in^T diag(input's divisors)
 *
 * Threads with passes of their own may work on different inputs and blocks at once. */
#pragma once

#include "quant/hessian.h"
#include "src/calibrate/smooth.h"
#include "src/calibrate/work_file.h"
#include "src/policy/policy.h"

/* Of a linear input, from its first activations until its producer and consumers are encoded. */
struct transform {
    struct basis basis;
    struct hessian hessian; /* and then its factor; no values if the weights are only rounded */
    float *packed_factor;
    float *divisors; /* or NULL */
    struct outcome outcomes[GOAL_COUNT];
};

struct weight_encoder {
    const struct model *model;
    const struct policy *policy;
    const struct rotations *rotations;
    struct reporter *reporter;
    bool packs_factors;
    struct transform *transforms; /* for each of the model's inputs */
    struct work_writer work;
};

/* What it takes to encode the linears of up to `weights` values, and to hold a transform. */
size_t encode_pool_values(size_t weights);
size_t transform_values(size_t width);

/* About how many multiplications an input that sees so many tokens costs. */
double encode_products(const struct linear_input *input, double tokens);

/* Adds x, [tokens, width], to the input's Hessian. */
void encoder_add_activations(struct weight_encoder *encoder, const struct pass *pass,
                             const struct linear_input *input, struct matrix x);

/* Settles the input's transform after its search. If a norm produces it, stores that too. */
int encoder_settle_input(struct weight_encoder *encoder, const struct pass *pass,
                         const struct linear_input *input, const struct search_result *found,
                         struct error *err);

/* A hyper-connection reads the streams, and so turns with them. It may have no kind. */
int encode_connection(struct weight_encoder *encoder, const struct pass *pass,
                      const struct block *connection, struct error *err);

/* Every input that the block reads or produces must be settled. */
int encode_block(struct weight_encoder *encoder, const struct pass *pass, const struct block *block,
                 struct error *err);

/* The embedding, the projectors, the final norm and the head, if the residual stream is rotated. */
int encode_ends(struct weight_encoder *encoder, const struct pass *pass, struct error *err);

/* The same for what an MTP layer has around its sublayers. The layer norms the states that it gets
 * anew, and if they were normed before, by a weight that the head has now absorbed, their RMS is
 * lost. `inverse_rms` is then its mean; else 0. `level` is that of the stream's scales. */
int encode_mtp_ends(struct weight_encoder *encoder, const struct pass *pass, float inverse_rms,
                    float level, struct error *err);

void transform_free(struct transform *transform);
