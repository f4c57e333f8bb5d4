/* The largest magnitude in each channel of the keys and values that enter a sublayer's cache. */
#pragma once

#include "src/calibrate/rotations.h"
#include "src/model/pass.h"

/* Starts zeroed, but for the rotations. */
struct cache_peaks {
    const struct rotations *rotations; /* that --method best gives the values */
    float *values;                     /* [CACHE_HALVES, width], once some are seen; owned */
};

/* A pass's observe_cache. */
void cache_peaks_add(void *peaks, const struct pass *pass, struct matrix keys,
                     struct matrix values);
void cache_peaks_clear(struct cache_peaks *peaks);
