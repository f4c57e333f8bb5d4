/* The gated delta rule (Yang et al., 2024, arXiv:2412.06464), for one head and one token. */
#pragma once

#include "quant/matrix.h"

struct delta_token {
    const float *query, *key; /* as long as the state has rows */
    const float *value;       /* as long as a row */
    float decay, strength;
};

/* With the state S, [key width, value width]:
 *
 *     S = decay S + strength k (v - decay k^T S)^T,    out = q^T S */
void delta_rule_step(struct matrix state, struct delta_token token, float *out);
