/* GPTQ (Frantar et al., 2022, arXiv:2210.17323): rounds weights a column at a time, and lets the
 * columns still to come make up for the error. With H = L D L^T and E = W - rounded W, the cost is
 * the sum over columns j of D[j] |E[j] + sum over i > j of E[i] L[i][j]|^2. So from the last column
 * to the first, each is rounded after that inner sum is added. This form needs no inverse of H. */
#pragma once

#include <stdint.h>

#include "quant/encoding.h"
#include "quant/hessian.h"

/* The most rows at a time; the columns of a block and of a panel; and the scratch for all that. */
enum {
    GPTQ_ROWS = 160,
    GPTQ_COLUMNS = 48,
    GPTQ_PANEL = 3 * MOST_GROUP,
    GPTQ_SCRATCH = (MOST_SEGMENT + GPTQ_PANEL + 2 * MOST_GROUP) * GPTQ_ROWS
};

/* Every row's rounding multiplies by all of the factor, so that is packed once. */
size_t gptq_packed_values(size_t width, struct gemm gemm);
void gptq_pack_factor(float *packed, const struct hessian *factor, struct gemm gemm,
                      unsigned threads);

/* Some rows of a linear. A row's result does not depend on the others. */
struct gptq {
    const struct encoding *encoding;
    struct gemm gemm;
    struct matrix weights;
    const struct hessian *factor; /* after hessian_factor(), with the encoding's groups if any */
    float *packed_factor;         /* or NULL, which is slower */

    /* Both lie row by row. The codes are symmetric integers, a byte each. For INT4 the scales are
     * chosen here; other codes come with one for each row. */
    float *scales;
    int8_t *codes;
};

/* Call this first. `scratch` is as wide as the weights. */
void gptq_choose_scales(const struct gptq *job, float *scratch);

/* Segments may be rounded in any order, or at once. */
void gptq_round_segment(const struct gptq *job, size_t segment, float *scratch);
