/* Saves a resume point now and then: beside the next layer's work, if there is memory for a copy of
 * the states. */
#pragma once

#include <pthread.h>

#include "src/calibrate/resume_point.h"
#include "src/calibrate/setup.h"

/* Set the first five; the rest start zeroed. */
struct saver {
    const struct calibration_setup *setup;
    const char *path;
    struct statistics_writer *statistics;
    const struct work_writer *work; /* for --method best; else NULL */
    double last_time;

    struct resume_point point;
    struct states copy;
    pthread_t thread;
    bool is_running;
    struct error err; /* of that thread */
};

/* Saves the states after so many layers, unless the last point is recent. The pool must be idle. */
int saver_offer(struct saver *saver, size_t layers, struct forward *forward,
                const struct states *states, struct error *err);

/* Waits for the last point, and frees the saver. Call it even after a failure. */
int saver_finish(struct saver *saver, struct error *err);
