/* The rotations that a model allows. Each turns the outputs of some linears and the inputs of
 * others alike, so the model computes what it did, but no channel stands out any more. */
#pragma once

#include "quant/rotation.h"
#include "src/model/model.h"

struct bases {
    struct rotation of[SPACE_COUNT]; /* of width 0 where a space stays as it is */
    const char *obstacle;            /* what keeps the residual stream so, or NULL */
};

/* They live as long as the model. */
struct bases bases_choose(struct model *model);

/* NULL if the space stays as it is, or if `bases` is NULL. */
const struct rotation *rotation_of(const struct bases *bases, enum space space);

/* How the consumers of a place see their input. A rotation commutes with a norm but not with its
 * weight, which therefore moves into them. */
struct basis {
    const struct rotation *rotation; /* or NULL */
    float *absorbed;                 /* that weight, or NULL; owned */
};

/* Close the basis even after a failure. */
int basis_open(struct basis *basis, const struct bases *bases, const struct place *place,
               struct reader *reader, struct error *err);
void basis_close(struct basis *basis);

/* Brings a row of a consumer's weights to the basis. `scratch` is as wide. */
void basis_turn_row(const struct basis *basis, float *row, size_t width, float *scratch);
