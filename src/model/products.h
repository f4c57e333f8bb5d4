/* Linears and norms over a batch of tokens, with the weights streamed from the checkpoint. */
#pragma once

#include "src/model/pass.h"

/* The unit of work. Its size decides the bits of the result, so it is the same for any team. */
enum { TILE_TOKENS = 1152, TILE_ROWS = 256, TILE_DEPTH = 4096 };

/* What a worker's scratch must hold: a tile of weights and its outputs; and also
 * STAGED_TOKENS of any input. */
enum { LINEAR_SCRATCH = TILE_ROWS * (TILE_DEPTH + TILE_TOKENS), STAGED_TOKENS = 16 };

/* An odd number of cache lines, so that the rows of a staged input do not evict each other. */
static inline size_t staged_stride(size_t tokens)
{
    return (divide_up(tokens, STAGED_TOKENS) | 1) * STAGED_TOKENS;
}

/* A linear, and where its output goes. */
struct projection {
    const struct module *module;
    struct matrix out;
};

/* Applies several linears to one input, rounded as each asks. Takes room for x^T from the pool. */
int project(struct pass *pass, struct matrix x, const struct projection *projections, size_t count,
            struct error *err);

static inline int project_one(struct pass *pass, const struct module *module, struct matrix x,
                              struct matrix out, struct error *err)
{
    return project(pass, x, &(struct projection){ module, out }, 1, err);
}

/* For a block's last linear. Records x as its input. */
int project_to_stream(struct pass *pass, const struct module *module, struct matrix x,
                      struct matrix out, struct error *err);

/* What a norm multiplies each channel by. */
int read_norm(struct reader *reader, const struct module *norm, float *factors, struct error *err);

/* Norms each run of as many channels as the norm has; in place if out is x. If linears read the
 * result, it is recorded as their input, and x must stay as it is. */
int apply_norm(struct pass *pass, const struct module *norm, double epsilon, struct matrix x,
               struct matrix out, struct error *err);
