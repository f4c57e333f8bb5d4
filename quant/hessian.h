/* H = X^T X over a linear's inputs X: weights that are wrong by E cost trace(E H E^T).
 *
 * Wide inputs are cut into segments, which are taken to be unrelated. That bounds time and memory,
 * and calibration has too few tokens to know more. */
#pragma once

#include <stdint.h>

#include "quant/gemm.h"
#include "quant/scheme.h"

enum { MOST_SEGMENT = 8192 };

struct hessian {
    float *values; /* the caller's: hessian_values() of them */
    size_t width;
    size_t tokens;

    /* For 4-bit weights the channels are factored in order of importance, and those that share a
     * scale stay together. Both arrays are the caller's, as wide as H; or both NULL. */
    size_t group;    /* divides the width; 0 for a scale for each row */
    uint32_t *order; /* for each place: the channel of its segment that is there */
    float *pivots;   /* for each place: D */
};

/* For any size of group. */
size_t hessian_values(size_t width);

/* The width of each segment but the last, which may be narrower. */
size_t segment_width(size_t width, size_t group);

size_t segment_count(const struct hessian *hessian);

/* The square of the segment that starts at channel `first`. Only its lower triangle counts. */
struct matrix hessian_segment(const struct hessian *hessian, size_t first);

void hessian_add(struct hessian *hessian, struct matrix x, struct gemm gemm, unsigned threads);

/* Replaces H, taken for the inputs over their divisors, by L of H = L D L^T with a diagonal of
 * ones. Returns false if no damping makes that possible. `scratch` is as wide as H. */
bool hessian_factor(struct hessian *hessian, const float *divisors, unsigned threads,
                    float *scratch);
