/* What the kinds of mixture share. */
#pragma once

#include "src/model/pass.h"

/* Picks the experts of the batch's tokens from the router's input x. The `bias`, which may be NULL,
 * steers the choice. Takes a value for each token and expert from the pool. */
int route_batch(struct pass *pass, const struct module *router, const struct tensor *bias,
                struct matrix x, struct error *err);

/* Fills `out` with the shared expert's output, or with zeros if there is none. */
int run_shared_expert(struct pass *pass, struct matrix x, struct matrix out, struct error *err);

/* The batch's picks: top_k for each token. */
static inline struct pick *picks_of_batch(const struct pass *pass)
{
    return pass->picks + pass->batch->first * pass->architecture->routing.top_k;
}
