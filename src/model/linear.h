/* Linears and norms over a batch of tokens, with the weights streamed from the checkpoint. */
#pragma once

#include "quant/matrix.h"
#include "src/model/model.h"
#include "src/model/team.h"

/* The unit of work. Its size decides the bits of the result, so it is the same for any team. */
enum { TILE_TOKENS = 1152, TILE_ROWS = 256, TILE_DEPTH = 4096 };

/* What a worker's scratch must hold: a tile of weights and its biases, or a norm's two vectors. */
enum { LINEAR_SCRATCH = TILE_ROWS * TILE_DEPTH + TILE_ROWS };

/* A linear, and where its output goes. */
struct projection {
    const struct linear *linear;
    struct matrix out;
};

/* Applies several linears to one input, rounded as each asks. That may round `x` in place, and
 * takes `spare`, of its size, if they differ. */
int project(const struct team *team, struct matrix x, struct matrix spare,
            const struct projection *projections, size_t count, struct error *err);

/* Norms each run of as many channels as the norm has; in place if out is x. */
int apply_norm(const struct team *team, const struct norm *norm, double epsilon, struct matrix x,
               struct matrix out, struct error *err);
