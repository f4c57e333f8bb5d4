#include "src/source/numbers.h"

#include <inttypes.h>

#include "formats/download.h"
#include "quant/floats.h"

void widen(const struct kernels *kernels, enum dtype dtype, float *out, const void *in, size_t n)
{
    if (dtype == DTYPE_F32)
        memcpy(out, in, n * sizeof *out);
    else if (dtype == DTYPE_BF16)
        kernels->from_bf16(out, in, n);
    else
        kernels->from_f16(out, in, n);
}

void narrow(const struct kernels *kernels, enum dtype dtype, void *out, const float *in, size_t n)
{
    if (dtype == DTYPE_F32)
        memcpy(out, in, n * sizeof *in);
    else if (dtype == DTYPE_BF16)
        kernels->to_bf16(out, in, n);
    else
        kernels->to_f16(out, in, n);
}

int overflows_f16(const struct tensor *tensor, float magnitude, struct error *err)
{
    return refuse(err, "%s: %s holds %.6g, which overflows FP16 (at most 65504); use --dtype bf16",
                  tensor->data->file->path, tensor->name, magnitude);
}

int check_row(const struct tensor *tensor, uint64_t row, float magnitude, enum dtype dtype,
              struct error *err)
{
    if (!isfinite(magnitude))
        return refuse(err,
                      "%s: %s holds NaN or infinity in row %" PRIu64
                      ", so it cannot be quantized" DAMAGE_REMEDY,
                      tensor->data->file->path, tensor->name, row);
    if (dtype == DTYPE_F16 && magnitude >= F16_OVERFLOW)
        return overflows_f16(tensor, magnitude, err);
    return 0;
}

int scale_not_finite(const struct stored_tensor *scale, uint64_t element, struct error *err)
{
    return refuse(err, "%s: scale %s holds NaN or infinity (element %" PRIu64 ")" DAMAGE_REMEDY,
                  scale->file->path, scale->name, element);
}

float number_at(enum dtype dtype, const uint8_t *bytes, size_t i)
{
    float single;
    uint16_t half;
    int32_t integer;

    switch (dtype) {
    case DTYPE_F32:
    case DTYPE_I64:
        memcpy(&single, bytes + i * (dtype == DTYPE_F32 ? 4 : 8), sizeof single);
        return single;
    case DTYPE_BF16:
    case DTYPE_F16:
        memcpy(&half, bytes + i * sizeof half, sizeof half);
        return dtype == DTYPE_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
    case DTYPE_E8M0:
    case DTYPE_U8:
        return e8m0_to_f32(bytes[i]);
    case DTYPE_I8:
        return (int8_t)bytes[i];
    case DTYPE_I32:
        memcpy(&integer, bytes + i * sizeof integer, sizeof integer);
        return (float)integer;
    case DTYPE_E4M3:
        return e4m3_to_f32(bytes[i]);
    case DTYPE_E5M2:
        return e5m2_to_f32(bytes[i]);
    default:
        return NAN;
    }
}

void widen_numbers(const struct kernels *kernels, enum dtype dtype, float *out, const uint8_t *in,
                   size_t n)
{
    if (is_plain_float(dtype))
        widen(kernels, dtype, out, in, n);
    else if (dtype == DTYPE_E4M3)
        kernels->from_e4m3(out, in, n, 1);
    else if (dtype == DTYPE_E8M0 || dtype == DTYPE_U8)
        for (size_t i = 0; i < n; i++)
            out[i] = e8m0_to_f32(in[i]);
    else
        for (size_t i = 0; i < n; i++)
            out[i] = number_at(dtype, in, i);
}

int read_numbers(const struct stored_tensor *stored, uint64_t first, float *out, size_t count,
                 struct error *err)
{
    enum { BATCH = 512 };
    size_t width = dtype_bytes(stored->dtype);
    uint8_t bytes[BATCH * sizeof(uint64_t)];

    for (size_t done = 0; done < count; done += BATCH) {
        size_t n = MIN(count - done, (size_t)BATCH);
        if (input_read(stored->file, stored->offset + (first + done) * width, bytes, n * width,
                       err))
            return -1;
        for (size_t i = 0; i < n; i++)
            out[done + i] = number_at(stored->dtype, bytes, i);
    }
    return 0;
}

int read_number(const struct stored_tensor *stored, float *out, struct error *err)
{
    if (shape_elements(stored->shape) != 1)
        return refuse(err,
                      "%s: %s has shape %s, and should be one number; quantize the model again",
                      stored->file->path, stored->name, shape_text(stored->shape).text);
    return read_numbers(stored, 0, out, 1, err);
}
