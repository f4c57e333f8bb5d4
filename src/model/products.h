/* Linears and norms over a batch of tokens, with the weights streamed from the checkpoint. */
#pragma once

#include "src/model/pass.h"

/* What a worker's scratch must hold: this many values, and also SCRATCH_ROWS of any input. */
enum { LINEAR_SCRATCH = 1408 * 1024, SCRATCH_ROWS = 16 };

/* The rows that an input of so many tokens takes once it is packed. */
static inline size_t packed_rows(size_t tokens)
{
    return round_up(tokens, STRIP_ROWS);
}

/* A linear, and where its output goes. */
struct projection {
    const struct module *module;
    struct matrix out;
};

/* Applies several linears to one input, rounded as each asks. Packs it in the pool. */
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
