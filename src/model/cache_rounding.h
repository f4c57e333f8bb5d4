/* How a server would round keys and values as they enter its cache, by the checkpoint's scales. */
#pragma once

#include "quant/matrix.h"
#include "src/model/linears.h"

struct cache_rounding {
    enum code code;                           /* CODE_FLOAT if nothing is rounded */
    const struct affine *grids[CACHE_HALVES]; /* one for each channel */
};

/* `keys` is a k_proj. The grids live in `arena`. */
int cache_rounding_read(struct cache_rounding *rounding, const struct linear *keys,
                        const struct checkpoint *checkpoint, struct arena *arena,
                        struct error *err);

void round_cache(const struct cache_rounding *rounding, struct matrix keys, struct matrix values,
                 unsigned threads);
