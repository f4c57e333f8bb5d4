/* INT4: codes from -8 to 7. With so few, a scale that clips the largest values gives far less error
 * than one that reaches them, so each scale is searched for. */
#pragma once

#include "quant/encoding.h"

/* The nearest value that BF16 holds and, unless it is too large, FP16 too; never 0. MindIE casts a
 * scale to both. */
float nearest_int4_scale(float scale);

/* The least scale that clips nothing of a range that holds 0. */
static inline float unclipped_int4_scale(struct range range)
{
    return range.high / 7 > range.low / -8 ? range.high / 7 : range.low / -8;
}

/* The scale with the least squared error among those that are tried. The values are finite. Each
 * one's error is weighted by its importance, unless that is NULL. */
float search_int4_scale(const struct kernels *kernels, const float *x, const float *importance,
                        size_t n);

/* Smoothing enlarges the columns whose inputs are largest, so a plain search would clip just those.
 * A divisor is about input^a, for an `a` near 1/3. The squared input that is left, which weighs the
 * column's error, is then about divisor^4. */
static inline float smoothed_importance(float divisor)
{
    return (divisor * divisor) * (divisor * divisor);
}

/* These pack codes of a byte each in place. The first takes an even `count`, and puts each code 8
 * above its value, the first of a pair in the low nibble. The second takes two rows of `count`, and
 * puts the first row in the low nibbles, in two's complement. */
void pack_int4_columns(uint8_t *codes, size_t count);
void pack_int4_rows(uint8_t *codes, size_t count);
