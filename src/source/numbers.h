/* Stored numbers as F32, and back. */
#pragma once

#include "formats/tensor.h"
#include "quant/kernels.h"

/* Between F32 and any dtype for which is_plain_float() holds. */
void widen(const struct kernels *kernels, enum dtype dtype, float *out, const void *in, size_t n);
void narrow(const struct kernels *kernels, enum dtype dtype, void *out, const float *in, size_t n);

/* Refuses a tensor that narrow() could not hold. */
int overflows_f16(const struct tensor *tensor, float magnitude, struct error *err);

/* Refuses a row, by its largest magnitude, that cannot be quantized for a model of that dtype. */
int check_row(const struct tensor *tensor, uint64_t row, float magnitude, enum dtype dtype,
              struct error *err);

int scale_not_finite(const struct stored_tensor *scale, uint64_t element, struct error *err);

/* Element `i` of scales, zero points or the like. I64 holds the bits of an F32, as in Ascend's
 * deq_scale, and U8 an exponent. */
float number_at(enum dtype dtype, const uint8_t *bytes, size_t i);

/* The first `n` of them. */
void widen_numbers(const struct kernels *kernels, enum dtype dtype, float *out, const uint8_t *in,
                   size_t n);

/* Reads such numbers without a mapping. */
int read_numbers(const struct stored_tensor *stored, uint64_t first, float *out, size_t count,
                 struct error *err);

/* The same, for a tensor that must be one number. */
int read_number(const struct stored_tensor *stored, float *out, struct error *err);
