/* The arithmetic of a transformer between its matrix products, a row at a time. */
#pragma once

#include <stddef.h>

float sum_of_squares(const float *x, size_t n);
float squared_distance(const float *a, const float *b, size_t n);

/* out += factor * x */
void add_scaled(float *out, const float *x, size_t n, float factor);

/* out = x * factors, element by element; in place if out is x. */
void multiply_each(float *out, const float *x, const float *factors, size_t n);
void scale_all(float *x, size_t n, float factor);

/* out = x / sqrt(mean(x^2) + epsilon) * weight, which may be NULL; in place if out is x. */
void rms_norm(float *out, const float *x, const float *weight, size_t n, float epsilon);

/* gate = silu(gate) * up */
void gate_by_silu(float *gate, const float *up, size_t n);

/* gate = gelu(gate) * up, by the approximation with tanh */
void gate_by_gelu(float *gate, const float *up, size_t n);

/* gate = g * sigmoid(slope * g) * (u + offset), where g = min(gate, limit), and u is `up` clamped
 * to the limit on both sides. */
struct clamped_gating {
    float limit, slope, offset;
};
void gate_clamped(float *gate, const float *up, size_t n, struct clamped_gating gating);

/* x *= sigmoid(logits); the two may be one. */
void multiply_by_sigmoid(float *x, const float *logits, size_t n);

/* x = cap * tanh(x / cap) */
void soft_cap(float *x, size_t n, float cap);

/* x = softmax(x * scale); returns the logarithm of the denominator. */
float softmax(float *x, size_t n, float scale);

/* x = log(softmax(x)); returns the index of the largest. */
size_t log_softmax(float *x, size_t n);

/* The sum of exp(p) * (p - q), for two rows of log-probabilities. */
double kl_divergence(const float *p, const float *q, size_t n);
