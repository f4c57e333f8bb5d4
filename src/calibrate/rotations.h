/* The rotations that a model allows, as in QuaRot (Ashkboos et al., 2024, arXiv:2404.00456). Each
 * rotates the outputs of some linears and the inputs of others alike, so the model computes what it
 * did, but no channel stands out any more. */
#pragma once

#include "quant/rotation.h"
#include "src/model/model.h"

struct rotations {
    struct rotation of[SPACE_COUNT]; /* of width 0 where a space stays as it is */
    const char *obstacle;            /* what keeps the residual stream so, or NULL */

    /* In an MTP layer, the stream's channels are multiplied by these before they are rotated; else
     * NULL. */
    const float *stream_scales;
};

/* They live as long as the model. */
struct rotations rotations_choose(struct model *model);

/* An MTP layer shares the model's head, which has absorbed the weight w of the model's final norm.
 * So the weight v of the layer's own final norm can only go into its stream, as the scales v / w.
 * The layer's norms then see another RMS; the scales are divided by `*level`, so that on average
 * they do not. `energies` is each channel's mean square in the normed stream. */
int find_stream_scales(const struct model *model, const double *energies, struct reader *reader,
                       float *scales, float *level, struct error *err);

/* NULL if the space stays as it is, or if `rotations` is NULL. */
const struct rotation *rotation_of(const struct rotations *rotations, enum space space);

/* How consumers see their input. A rotation commutes with a norm but not with its
 * weight, which therefore moves into them. */
struct basis {
    const struct rotation *rotation; /* or NULL */
    float *absorbed;                 /* that weight, or NULL; owned */
};

/* Close the basis even after a failure. */
int basis_open(struct basis *basis, const struct rotations *rotations,
               const struct linear_input *input, struct reader *reader, struct error *err);
void basis_close(struct basis *basis);

/* Brings a row of a consumer's weights to the basis. `scratch` is as wide. */
void basis_apply(const struct basis *basis, float *row, size_t width, float *scratch);
