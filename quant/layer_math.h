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

/* x = softmax(x * scale) */
void softmax(float *x, size_t n, float scale);

/* x = log(softmax(x)); returns the index of the largest. */
size_t log_softmax(float *x, size_t n);

/* The sum of exp(p) * (p - q), for two rows of log-probabilities. */
double kl_divergence(const float *p, const float *q, size_t n);
