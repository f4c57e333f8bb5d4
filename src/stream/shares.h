/* Which shards each part of a split run writes. Every part works that out alike from the plan. */
#pragma once

#include "src/plan/plan.h"

enum { MAX_PARTS = 100000 };

/* `--part number/count`; zeroed for a plain run. */
struct part {
    unsigned number, count;
};

/* For each shard, the number of its part. */
unsigned *shares_deal(const struct plan *plan, unsigned parts, struct arena *arena);
