#include "quant/int4.h"

#include "quant/floats.h"
#include "quant/scheme.h"
#include "quant/vectorize.h"

/* The scales that are tried, over the unclipped one. A group has no far outliers, and gains from
 * fine steps, one of which may happen to suit its few values. A whole row needs a wide span. */
static const float for_groups[TRIED_SCALES] = {
    1.04f, 1, 0.96f, 0.92f, 0.885f, 0.85f, 0.81f, 0.76f
};
static const float for_rows[TRIED_SCALES] = { 1, 0.85f, 0.75f, 0.68f, 0.62f, 0.56f, 0.5f, 0.43f };

enum { MOST_ROUNDS = 8 };

float nearest_int4_scale(float scale)
{
    float nearest = bf16_to_f32(f32_to_bf16(scale));

    /* Below its normal numbers FP16 has the multiples of 2^-24. */
    return nearest < 0x1p-14f ? larger(round_to_even(nearest * 0x1p24f), 1) * 0x1p-24f : nearest;
}

struct trial {
    float scale;
    double error;
};

/* Returns whether the smallest of these scales is the best so far. */
static bool try_scales(const struct kernels *kernels, const float *x, const float *importance,
                       size_t n, float base, struct trial *best)
{
    const float *ratios = n > MOST_GROUP ? for_rows : for_groups;
    float scales[TRIED_SCALES], inverses[TRIED_SCALES], errors[TRIED_SCALES];
    size_t winner = 0;

    for (size_t k = 0; k < TRIED_SCALES; k++) {
        scales[k] = nearest_int4_scale(base * ratios[k]);
        inverses[k] = 1 / scales[k];
    }
    kernels->int4_errors(errors, x, importance, n, inverses);
    for (size_t k = 0; k < TRIED_SCALES; k++) {
        double error = (double)errors[k] * scales[k] * scales[k];
        if (error < best->error) {
            *best = (struct trial){ scales[k], error };
            winner = k;
        }
    }
    return winner == TRIED_SCALES - 1;
}

float search_int4_scale(const struct kernels *kernels, const float *x, const float *importance,
                        size_t n)
{
    struct trial best = { unclipped_int4_scale(range_of(x, NULL, n)), INFINITY };

    for (int round = 0; round < MOST_ROUNDS; round++)
        if (!try_scales(kernels, x, importance, n, best.scale, &best))
            break;
    return best.scale;
}

VECTORIZED void pack_int4_columns(uint8_t *codes, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count / 2; i++)
        codes[i] = (uint8_t)(((codes[2 * i] & 15) | codes[2 * i + 1] << 4) ^ 0x88);
}

VECTORIZED void pack_int4_rows(uint8_t *codes, size_t count)
{
#pragma omp simd
    for (size_t i = 0; i < count; i++)
        codes[i] = (uint8_t)((codes[i] & 15) | codes[count + i] << 4);
}
