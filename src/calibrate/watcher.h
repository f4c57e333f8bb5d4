/* Watches the forward pass: tallies each place's inputs, then searches and records its divisors. */
#pragma once

#include "src/calibrate/calibrate.h"

struct watcher {
    struct observer observer; /* first, so that its callbacks find the rest */
    const struct calibration *calibration;
    struct refiner *refiner;   /* or NULL */
    const struct bases *bases; /* the refiner's */
    const struct forward *forward;
    const struct statistics_writer *writer;
    bool *is_leader;             /* for each token */
    ARRAY(struct tally) tallies; /* of the places that are open, and spare ones */
    float peak;                  /* the largest magnitude since it was last zeroed */
};

struct watcher watcher_make(const struct calibration *calibration, const struct forward *forward,
                            const struct statistics_writer *writer);
void watcher_free(struct watcher *watcher);
