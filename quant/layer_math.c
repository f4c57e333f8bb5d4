#include "quant/layer_math.h"

#include "quant/floats.h"
#include "quant/vectorize.h"

/* Long sums go in blocks of this many terms, which are added up as doubles. */
enum { SUM_BLOCK = 1024 };

/* exp(x) = 2^k exp(r), with |r| <= ln(2)/2 and a Taylor series for exp(r): within 2e-7. Unlike
 * expf() it vectorises. Results under 1e-26 are 0, as subnormal products would be slow. */
static inline float exponential(float x)
{
    const float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f, least = -60;
    float clamped = smaller(larger(x, least), 80);
    float k = round_to_even(clamped * 1.44269504f);
    float r = (clamped - k * ln2_high) - k * ln2_low;
    float series = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));

    series = 1 + r * (1 + r * (0.5f + r * (1.0f / 6 + r * series)));
    /* x - x is NaN unless x is finite, which lets a NaN through the clamp. */
    return (x < least ? 0 : series * f32_from_bits((uint32_t)((int32_t)k + 127) << 23)) + (x - x);
}

VECTORIZED float sum_of_squares(const float *x, size_t n)
{
    float sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < n; i++)
        sum += x[i] * x[i];
    return sum;
}

VECTORIZED float squared_distance(const float *a, const float *b, size_t n)
{
    float sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < n; i++)
        sum += (a[i] - b[i]) * (a[i] - b[i]);
    return sum;
}

VECTORIZED void add_scaled(float *out, const float *x, size_t n, float factor)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        out[i] += factor * x[i];
}

VECTORIZED void multiply_each(float *out, const float *x, const float *factors, size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        out[i] = x[i] * factors[i];
}

VECTORIZED void scale_all(float *x, size_t n, float factor)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        x[i] *= factor;
}

void rms_norm(float *out, const float *x, const float *weight, size_t n, float epsilon)
{
    float factor = 1 / sqrtf(sum_of_squares(x, n) / (float)n + epsilon);

    if (weight)
        multiply_each(out, x, weight, n);
    else
        memmove(out, x, n * sizeof *x);
    scale_all(out, n, factor);
}

VECTORIZED void gate_by_silu(float *gate, const float *up, size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        gate[i] = (gate[i] < -60 ? 0 : gate[i]) / (1 + exponential(-gate[i])) * up[i];
}

static inline float sigmoid(float x)
{
    return 1 / (1 + exponential(-x));
}

/* (1 + tanh(y)) / 2 = sigmoid(2y), with y = sqrt(2 / pi) (x + 0.044715 x^3). */
VECTORIZED void gate_by_gelu(float *gate, const float *up, size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++) {
        float x = gate[i], twice_y = 1.59576912f * (x + 0.044715f * x * x * x);
        gate[i] = (twice_y < -60 ? 0 : x) * sigmoid(twice_y) * up[i];
    }
}

VECTORIZED void gate_clamped(float *gate, const float *up, size_t n, struct clamped_gating gating)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++) {
        /* In this order, a NaN passes the clamps. */
        float g = smaller(gating.limit, gate[i]);
        float u = larger(-gating.limit, smaller(gating.limit, up[i]));
        gate[i] = (g < -60 ? 0 : g) * sigmoid(gating.slope * g) * (u + gating.offset);
    }
}

VECTORIZED void multiply_by_sigmoid(float *x, const float *logits, size_t n)
{
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        x[i] = logits[i] < -60 ? 0 : x[i] * sigmoid(logits[i]);
}

void soft_cap(float *x, size_t n, float cap)
{
    for (size_t i = 0; i < n; i++)
        x[i] = cap * tanhf(x[i] / cap);
}

VECTORIZED static float largest(const float *x, size_t n)
{
    float most = -INFINITY;

#pragma omp simd reduction(max : most)
    for (size_t i = 0; i < n; i++)
        most = larger(x[i], most);
    return most;
}

VECTORIZED float softmax(float *x, size_t n, float scale)
{
    float most = largest(x, n), sum = 0;

#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < n; i++) {
        x[i] = exponential((x[i] - most) * scale);
        sum += x[i];
    }
    scale_all(x, n, 1 / sum);
    return most * scale + logf(sum);
}

VECTORIZED size_t log_softmax(float *x, size_t n)
{
    float most = largest(x, n);
    double total = 0;
    size_t best = 0;

    while (best + 1 < n && x[best] != most)
        best++;
    for (size_t block = 0; block < n; block += SUM_BLOCK) {
        size_t end = block + SUM_BLOCK < n ? block + SUM_BLOCK : n;
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size_t i = block; i < end; i++)
            sum += exponential(x[i] - most);
        total += sum;
    }
    float log_total = (float)log(total);
#pragma omp simd
    for (size_t i = 0; i < n; i++)
        x[i] = (x[i] - most) - log_total;
    return best;
}

VECTORIZED double kl_divergence(const float *p, const float *q, size_t n)
{
    double total = 0;

    for (size_t block = 0; block < n; block += SUM_BLOCK) {
        size_t end = block + SUM_BLOCK < n ? block + SUM_BLOCK : n;
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (size_t i = block; i < end; i++)
            sum += exponential(p[i]) * (p[i] - q[i]);
        total += sum;
    }
    return total;
}
