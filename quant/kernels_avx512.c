/* Only the search of INT4 scales is bound by arithmetic. The other kernels wait for memory. */
#include <immintrin.h>

#include "quant/kernels.h"

_Static_assert(TRIED_SCALES == 8, "two values and their trials fill one vector");

static __m512 broadcast_pair(const float pair[2])
{
    double both;

    memcpy(&both, pair, sizeof both);
    return _mm512_castpd_ps(_mm512_set1_pd(both));
}

static __m512 add_int4_error(__m512 sum, const float pair[2], const float *importance,
                             __m512 inverses)
{
    __m512 exact = _mm512_mul_ps(broadcast_pair(pair), inverses);
    __m512 within = _mm512_max_ps(_mm512_min_ps(exact, _mm512_set1_ps(7)), _mm512_set1_ps(-8));
    __m512 code = _mm512_roundscale_ps(within, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    __m512 error = _mm512_sub_ps(exact, code), cost = _mm512_mul_ps(error, error);

    if (importance)
        cost = _mm512_mul_ps(cost, broadcast_pair(importance));
    return _mm512_add_ps(sum, cost);
}

/* Lane 2k tries scale k on the even values, and lane 2k + 1 on the odd ones. */
void int4_errors_avx512(float errors[TRIED_SCALES], const float *in, const float *importance,
                        size_t n, const float inverses[TRIED_SCALES])
{
    __m512i twice = _mm512_setr_epi32(0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7);
    __m512 tried = _mm512_permutexvar_ps(twice, _mm512_castps256_ps512(_mm256_loadu_ps(inverses)));
    __m512 sum = _mm512_setzero_ps();
    float sums[2 * TRIED_SCALES];

    for (size_t i = 0; i + 2 <= n; i += 2)
        sum = add_int4_error(sum, in + i, importance ? importance + i : NULL, tried);
    if (n % 2) {
        float last[2] = { in[n - 1], 0 },
              last_importance[2] = { importance ? importance[n - 1] : 1, 0 };
        sum = add_int4_error(sum, last, last_importance, tried);
    }
    _mm512_storeu_ps(sums, sum);
    for (size_t k = 0; k < TRIED_SCALES; k++)
        errors[k] = sums[2 * k] + sums[2 * k + 1];
}
