/* SmoothQuant (Xiao et al., 2022, arXiv:2211.10438): x W^T = (x / s) (W s)^T for any positive
 * divisors s, one for each input channel, but the two sides round differently. This finds the
 * divisors with the least output error. */
#pragma once

#include "quant/gemm.h"

/* Rounded weights shift the outputs of all tokens alike. Attention averages other noise away but
 * not that, so the mean error counts this many times over. */
#define SHIFT_WEIGHT 8

/* What is rounded beside the weights. */
enum goal {
    GOAL_DYNAMIC, /* inputs, by a scale for each token */
    GOAL_STATIC,  /* inputs, on one asymmetric grid */
    GOAL_WEIGHTS, /* nothing */
    GOAL_COUNT,
    GOAL_NONE, /* nothing is rounded that divisors could help */

};

/* Values below FP16's least step count for nothing beside others. */
#define DEAD_MAGNITUDE 0x1p-24f

enum { MOST_WEIGHT_ROWS = 384 };

struct smoothing_problem {
    /* Sampled inputs. The first `sink_count` are sink tokens: each began a sequence. */
    struct matrix inputs;
    size_t sink_count;
    float sink_weight; /* of their mean squared error, over that of the others */

    /* Sampled rows of each consumer's weights, one consumer after another. */
    struct matrix weights;
    const size_t *consumer_ends;
    size_t consumer_count;
    bool *
        is_dead; /* set for each consumer: whether the RMS of its outputs is below DEAD_MAGNITUDE */

    /* For each channel, over all inputs. `typical` is the fourth-power mean of RMS-normed tokens.
     */
    const float *low, *high, *typical;

    /* Each `tied_runs` consecutive runs of `run_width` channels must share their divisors. */
    size_t run_width, tied_runs;
    bool is_fixed;     /* no channel can be rescaled, so the errors are only measured */
    bool has_feedback; /* the weights will be rounded by GPTQ */
    bool may_trim;     /* a static grid may leave out the rarest inputs */
    struct gemm gemm;
    unsigned threads;
    float *scratch; /* smoothing_scratch() values */
};

struct smoothing_result {
    float *divisors;                   /* the caller's, as wide as the inputs */
    float plain_error, smoothed_error; /* RMS, relative to the output */
    float kept_range; /* the share of the smoothed range that a static grid should cover */
};

/* Searches for each goal whose `divisors` is not NULL. Rescales problem->weights, so that
 * all consumers count alike. Returns false, and leaves the results undefined, if no error can be
 * measured: relative to dead outputs, it would be noise or infinite. */
bool smoothing_search(const struct smoothing_problem *problem,
                      struct smoothing_result results[GOAL_COUNT]);

size_t smoothing_scratch(size_t inputs, size_t weight_rows, size_t width, unsigned threads);

/* The range of all inputs after division; `divisors` may be NULL. */
struct range smoothed_range(const float *low, const float *high, const float *divisors,
                            size_t width);
