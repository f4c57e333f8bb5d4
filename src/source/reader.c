#include "src/source/reader.h"

#include <inttypes.h>

#include "formats/download.h"
#include "quant/floats.h"

#define DATA_SPAN (2 * MIB)
#define SCALE_SPAN (128 * KIB)

/* The most values decoded from one view: even with a scale each, those fit in SCALE_SPAN. */
enum { MAX_RUN = 32 * 1024 };

_Static_assert(DATA_SPAN + 2 * SCALE_SPAN + VIEW_COUNT * MAPPING_SLACK <= READER_BYTES,
               "READER_BYTES covers the views");

struct read_request {
    struct reader *reader;
    struct tensor_span *span;
    float *out;
    size_t count;
    struct error *err;
};

struct copy_request {
    struct reader *reader;
    const struct input_file *file;
    uint64_t offset, end;
    uint8_t *out;
    struct error *err;
};

struct reader reader_make(const struct kernels *kernels)
{
    return (struct reader){
        kernels, { { .span = DATA_SPAN }, { .span = SCALE_SPAN }, { .span = SCALE_SPAN } }
    };
}

void reader_release(struct reader *reader)
{
    for (int i = 0; i < VIEW_COUNT; i++)
        mapping_release(&reader->views[i]);
}

void widen(const struct kernels *kernels, enum dtype dtype, float *out, const void *in, size_t n)
{
    if (dtype == DTYPE_F32)
        memcpy(out, in, n * sizeof *out);
    else
        (dtype == DTYPE_BF16 ? kernels->from_bf16 : kernels->from_f16)(out, in, n);
}

void narrow(const struct kernels *kernels, enum dtype dtype, void *out, const float *in, size_t n)
{
    if (dtype == DTYPE_F32)
        memcpy(out, in, n * sizeof *in);
    else
        (dtype == DTYPE_BF16 ? kernels->to_bf16 : kernels->to_f16)(out, in, n);
}

int overflows_f16(const struct tensor *tensor, float magnitude, struct error *err)
{
    return refuse(err, "%s: %s holds %.6g, which overflows FP16 (at most 65504); use --dtype bf16",
                  tensor->data->file->path, tensor->name, magnitude);
}

static size_t code_bytes(const struct tensor *tensor)
{
    return tensor->scale ? 1 : dtype_bytes(tensor->data->dtype);
}

uint64_t element_offset(const struct tensor *tensor, uint64_t element)
{
    return tensor->data->offset + element / tensor->cols * tensor->row_bytes +
           element % tensor->cols * code_bytes(tensor);
}

static dequantize_kernel *kernel_for(const struct kernels *kernels, const struct tensor *tensor)
{
    switch (tensor->data->dtype) {
    case DTYPE_E4M3:
        return kernels->from_e4m3;
    case DTYPE_E5M2:
        return kernels->from_e5m2;
    default:
        return tensor->is_packed ? kernels->from_u8 : kernels->from_i8;
    }
}

static float number_at(enum dtype dtype, const uint8_t *bytes, size_t i)
{
    float single;
    uint16_t half;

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
        return (float)(int32_t)(bytes[4 * i] | bytes[4 * i + 1] << 8 | bytes[4 * i + 2] << 16 |
                                (uint32_t)bytes[4 * i + 3] << 24);
    case DTYPE_E4M3:
        return e4m3_to_f32(bytes[i]);
    case DTYPE_E5M2:
        return e5m2_to_f32(bytes[i]);
    default:
        return NAN;
    }
}

/* Packed zero points have the bytes of four rows in each word. */
static uint64_t first_zero_of_row(const struct tensor *tensor, uint64_t row)
{
    return tensor->is_packed ? row / 4 * tensor->grid.cols : first_scale_of_row(&tensor->grid, row);
}

static float zero_at(const struct tensor *tensor, const uint8_t *zeros, size_t i, uint64_t row)
{
    return tensor->is_packed ? (float)(zeros[4 * i + row % 4] - 128)
                             : number_at(tensor->zero_point->dtype, zeros, i);
}

static const uint8_t *view_elements(const struct read_request *request, int view,
                                    const struct stored_tensor *stored, uint64_t first,
                                    size_t count)
{
    size_t width = dtype_bytes(stored->dtype);

    return mapping_view(&request->reader->views[view], stored->file, stored->offset + first * width,
                        count * width, stored->offset + stored->size, request->err);
}

static void dequantize_shifted(dequantize_kernel *kernel, float *out, const uint8_t *codes,
                               size_t n, float scale, float zero)
{
    kernel(out, codes, n, 1.0f);
    for (size_t i = 0; i < n; i++)
        out[i] = (out[i] - zero) * scale;
}

/* Decodes the next `count` codes, which lie in one row. */
static int dequantize_run(const struct read_request *request, const uint8_t *codes, size_t count)
{
    const struct tensor *tensor = request->span->tensor;
    const struct stored_tensor *zero_point = tensor->zero_point;
    uint64_t row = request->span->next / tensor->cols, col = request->span->next % tensor->cols;
    uint64_t width = tensor->grid.block.cols, into_block = col % width;
    uint64_t first = first_scale_of_row(&tensor->grid, row) + col / width;
    uint64_t first_zero = first_zero_of_row(tensor, row) + col / width;
    size_t blocks = divide_up(into_block + count, width);
    dequantize_kernel *kernel = kernel_for(request->reader->kernels, tensor);

    const uint8_t *scales = view_elements(request, VIEW_SCALE, tensor->scale, first, blocks);
    const uint8_t *zeros =
        zero_point ? view_elements(request, VIEW_ZERO_POINT, zero_point, first_zero, blocks) : NULL;
    float divisor = 1;
    if (!scales || (zero_point && !zeros) ||
        (tensor->scale_divisor && read_number(tensor->scale_divisor, &divisor, request->err)))
        return -1;
    for (size_t block = 0, at = 0; block < blocks; block++, into_block = 0) {
        size_t n = MIN(width - into_block, count - at);
        float scale = number_at(tensor->scale->dtype, scales, block),
              zero = zeros ? zero_at(tensor, zeros, block, row) : 0;
        if (tensor->scale_divisor)
            scale /= divisor;
        if (!isfinite(scale))
            return refuse(request->err,
                          "%s: scale %s holds NaN or infinity (element %" PRIu64 ")" DAMAGE_REMEDY,
                          tensor->scale->file->path, tensor->scale->name, first + block);
        if (zero != 0)
            dequantize_shifted(kernel, request->out + at, codes + at, n, scale, zero);
        else
            kernel(request->out + at, codes + at, n, scale);
        at += n;
    }
    return 0;
}

static int read_guarded(void *context)
{
    struct read_request *request = context;
    struct tensor_span *span = request->span;
    const struct tensor *tensor = span->tensor;
    uint64_t end = element_offset(tensor, span->end);

    while (request->count) {
        size_t n = MIN(request->count, (size_t)MAX_RUN);
        if (tensor->scale)
            n = MIN(n, tensor->cols - span->next % tensor->cols);
        const uint8_t *codes = mapping_view(&request->reader->views[VIEW_DATA], tensor->data->file,
                                            element_offset(tensor, span->next),
                                            n * code_bytes(tensor), end, request->err);
        if (!codes)
            return -1;
        if (!tensor->scale)
            widen(request->reader->kernels, tensor->data->dtype, request->out, codes, n);
        else if (dequantize_run(request, codes, n))
            return -1;
        span->next += n;
        request->out += n;
        request->count -= n;
    }
    return 0;
}

int reader_read(struct reader *reader, struct tensor_span *span, float *out, size_t count,
                struct error *err)
{
    struct read_request request = { reader, span, out, count, err };
    return count ? mapping_guard(reader->views, VIEW_COUNT, read_guarded, &request, err) : 0;
}

int reader_read_at(struct reader *reader, const struct tensor *tensor, uint64_t first, float *out,
                   size_t count, struct error *err)
{
    return reader_read(reader, &(struct tensor_span){ tensor, first, first + count }, out, count,
                       err);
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

int read_row_grid(const struct tensor *tensor, uint64_t row, struct affine *grid, struct error *err)
{
    const struct stored_tensor *zero = tensor->zero_point;
    size_t width = zero ? dtype_bytes(zero->dtype) : 0;
    uint8_t bytes[sizeof(uint64_t)] = { 0 };
    float divisor = 1;

    if (read_numbers(tensor->scale, first_scale_of_row(&tensor->grid, row), &grid->scale, 1, err) ||
        (tensor->scale_divisor && read_number(tensor->scale_divisor, &divisor, err)) ||
        (zero && input_read(zero->file, zero->offset + first_zero_of_row(tensor, row) * width,
                            bytes, width, err)))
        return -1;
    grid->scale /= divisor;
    grid->zero_point = zero ? zero_at(tensor, bytes, 0, row) : 0;
    return 0;
}

static int copy_guarded(void *context)
{
    struct copy_request *request = context;

    while (request->offset < request->end) {
        size_t n = MIN(request->end - request->offset, DATA_SPAN);
        const uint8_t *bytes = mapping_view(&request->reader->views[VIEW_DATA], request->file,
                                            request->offset, n, request->end, request->err);
        if (!bytes)
            return -1;
        memcpy(request->out, bytes, n);
        request->out += n;
        request->offset += n;
    }
    return 0;
}

int reader_copy(struct reader *reader, const struct input_file *file, uint64_t offset, void *out,
                size_t size, struct error *err)
{
    struct copy_request request = { reader, file, offset, offset + size, out, err };
    return mapping_guard(reader->views, VIEW_COUNT, copy_guarded, &request, err);
}
