/* The rotations that a model allows, as in QuaRot (Ashkboos et al., 2024, arXiv:2404.00456). Each
 * rotates the outputs of some linears and the inputs of others alike, so the model computes what it
 * did, but no channel stands out any more. */
#pragma once

#include "quant/rotation.h"
#include "src/model/model.h"

struct rotations {
    struct rotation of[SPACE_COUNT]; /* of width 0 where a space stays as it is */
    const char *obstacle;            /* what keeps the residual stream so, or NULL */
};

/* They live as long as the model. */
struct rotations rotations_choose(struct model *model);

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
