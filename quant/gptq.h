/* GPTQ (Frantar et al., 2022, arXiv:2210.17323): rounds weights a column at a time, and lets the
 * columns still to come make up for the error. With H = L D L^T and E = W - rounded W, the cost is
 * the sum over columns j of D[j] |E[j] + sum over i > j of E[i] L[i][j]|^2. So from the last column
 * to the first, each is rounded after that inner sum is added. This form needs no inverse of H. */
#pragma once

#include <stdint.h>

#include "quant/encoding.h"
#include "quant/hessian.h"

/* The most rows at a time, and the scratch that they take. */
enum {
    GPTQ_ROWS = 128,
    GPTQ_COLUMNS = 64,
    GPTQ_SCRATCH = (MOST_SEGMENT + 3 * MOST_GROUP) * GPTQ_ROWS
};

/* `factor` has been through hessian_factor(), with the encoding's groups if it has any. The codes
 * are symmetric integers, a byte each, and both they and the scales lie row by row. For INT4 the
 * scales are chosen here; other codes come with one for each row. */
void gptq_round(const struct encoding *encoding, struct matrix weights,
                const struct hessian *factor, float *scales, int8_t *codes, float *scratch);
