/* Reads logical tensors as F32, whatever their storage. */
#pragma once

#include "base/mapping.h"
#include "formats/tensor.h"
#include "quant/encoding.h"
#include "quant/kernels.h"

enum { VIEW_DATA, VIEW_SCALE, VIEW_ZERO_POINT, VIEW_COUNT };

/* One thread's. */
struct reader {
    const struct kernels *kernels;
    struct mapping views[VIEW_COUNT];
};

/* The most memory that a reader holds. */
#define READER_BYTES (3 * MIB)

struct reader reader_make(const struct kernels *kernels);
void reader_release(struct reader *reader);

/* A range of a tensor's elements, in row-major order. */
struct tensor_span {
    const struct tensor *tensor;
    uint64_t next, end;
};

static inline struct tensor_span span_of_rows(const struct tensor *tensor, uint64_t first,
                                              uint64_t count)
{
    return (struct tensor_span){ tensor, first * tensor->cols, (first + count) * tensor->cols };
}

/* Takes the next `count` values of a float or quantized tensor. */
int reader_read(struct reader *reader, struct tensor_span *span, float *out, size_t count,
                struct error *err);

/* Reads `count` values from element `first` on. */
int reader_read_at(struct reader *reader, const struct tensor *tensor, uint64_t first, float *out,
                   size_t count, struct error *err);

/* Reads scales, zero points and the like, without a mapping. I64 holds the bits of an F32, as in
 * Ascend's deq_scale, and U8 an exponent. */
int read_numbers(const struct stored_tensor *stored, uint64_t first, float *out, size_t count,
                 struct error *err);

/* The same, for a tensor that must be one number. */
int read_number(const struct stored_tensor *stored, float *out, struct error *err);

/* The scale and zero point of a row of a tensor that has one of each per row. */
int read_row_grid(const struct tensor *tensor, uint64_t row, struct affine *grid,
                  struct error *err);

/* Where in its file the codes of an element, or the end of the last, are stored. */
uint64_t element_offset(const struct tensor *tensor, uint64_t element);

int reader_copy(struct reader *reader, const struct input_file *file, uint64_t offset, void *out,
                size_t size, struct error *err);

/* Between F32 and any dtype for which is_plain_float() holds. */
void widen(const struct kernels *kernels, enum dtype dtype, float *out, const void *in, size_t n);
void narrow(const struct kernels *kernels, enum dtype dtype, void *out, const float *in, size_t n);

/* Refuses a tensor that narrow() could not hold. */
int overflows_f16(const struct tensor *tensor, float magnitude, struct error *err);
