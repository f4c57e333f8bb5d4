#include "src/best/rework.h"

#include <string.h>

#include "quant/floats.h"
#include "quant/gptq.h"
#include "quant/layer_math.h"
#include "src/model/products.h"

enum { READ_ROWS = 32, MOST_LANES = 32 };

_Static_assert((size_t)GPTQ_SCRATCH <= LINEAR_SCRATCH, "a worker's scratch holds GPTQ's");

/* Consecutive rows of a layer, or all of a vector as one column. */
struct chunk {
    struct workshop *shop;
    struct rework rework;
    const struct tensor *source;
    struct work_record record;
    uint64_t first_row;
    struct matrix values;
    size_t lanes; /* columns that are rotated together */
};

static int read_rows(void *context, struct worker *worker, size_t item)
{
    const struct chunk *chunk = context;
    const struct site *input = chunk->rework.input;
    size_t first = item * READ_ROWS, end = MIN(first + READ_ROWS, chunk->values.rows),
           cols = chunk->values.cols;

    if (reader_read_tile(&worker->reader, chunk->source,
                         chunk->rework.module->linear->first_row + chunk->first_row + first, 0,
                         rows_of(chunk->values, first, end - first), &worker->err))
        return -1;
    for (size_t i = first; i < end; i++) {
        float *row = row_of(chunk->values, i);
        basis_turn_row(&input->basis, row, cols, worker->scratch);
        if (input->divisors)
            multiply_each(row, row, input->divisors, cols);
    }
    return 0;
}

static int rotate_columns(void *context, struct worker *worker, size_t item)
{
    const struct chunk *chunk = context;
    const struct rework *rework = &chunk->rework;
    size_t strips = divide_up(chunk->values.cols, chunk->lanes),
           first = item % strips * chunk->lanes;
    size_t lanes = MIN(chunk->lanes, chunk->values.cols - first), width = rework->rotation->width;
    struct matrix strip = cols_of(
        rows_of(chunk->values, item / strips * rework->map.period + rework->map.skip, width), first,
        lanes);

    for (size_t i = 0; i < width; i++)
        memcpy(worker->scratch + i * lanes, row_of(strip, i), lanes * sizeof(float));
    rotation_apply(rework->rotation, worker->scratch, lanes, worker->scratch + width * lanes);
    for (size_t i = 0; i < width; i++)
        memcpy(row_of(strip, i), worker->scratch + i * lanes, lanes * sizeof(float));
    return 0;
}

/* Divides a row, and gives the scale that it would have as INT8. */
static int settle_row(const struct chunk *chunk, struct worker *worker, size_t i, float *scale)
{
    const struct rework *rework = &chunk->rework;
    enum precision precision = chunk->shop->precision;
    uint64_t row = chunk->first_row + i;
    float *values = row_of(chunk->values, i);

    if (rework->divisors && makes_channel(rework->map, row))
        scale_all(values, chunk->values.cols, 1 / rework->divisors[channel_of(rework->map, row)]);
    float most = worker->reader.kernels->max_magnitude(values, chunk->values.cols);
    if (!isfinite(most))
        return refuse(
            &worker->err,
            "%s: %s holds NaN or infinity, so it cannot be quantized; if the file's checksum is "
            "its publisher's, the release itself is faulty",
            chunk->source->data->file->path, chunk->source->name);
    if (precision == PRECISION_F16 && rework->dtype != DTYPE_F32 && most >= F16_OVERFLOW)
        return overflows_f16(chunk->source, most, &worker->err);
    *scale = symmetric_scale(most, code_traits[CODE_INT8].largest, precision);
    return 0;
}

static int store_rows(void *context, struct worker *worker, size_t item)
{
    const struct chunk *chunk = context;
    const struct kernels *kernels = worker->reader.kernels;
    enum dtype dtype = chunk->rework.dtype;
    size_t first = item * GPTQ_ROWS, cols = chunk->values.cols;
    struct matrix rows =
        rows_of(chunk->values, first, MIN(chunk->values.rows - first, (size_t)GPTQ_ROWS));
    uint8_t *out = dtype == DTYPE_F32 ? (uint8_t *)rows.values
                                      : chunk->shop->bytes + first * cols * dtype_bytes(dtype);
    float scales[GPTQ_ROWS] = { 0 };

    for (size_t i = 0; i < rows.rows; i++)
        if (settle_row(chunk, worker, first + i, &scales[i]))
            return -1;
    if (is_half(dtype))
        narrow(kernels, dtype, out, rows.values, rows.rows * cols);
    else if (dtype == DTYPE_I8 && chunk->rework.input->hessian.values)
        gptq_round(CODE_INT8, rows, &chunk->rework.input->hessian, scales, (int8_t *)out,
                   worker->scratch);
    else if (dtype == DTYPE_I8)
        for (size_t i = 0; i < rows.rows; i++)
            kernels->to_i8(out + i * cols, row_of(rows, i), cols, scales[i]);
    return work_writer_put(chunk->shop->writer, &chunk->record, chunk->first_row + first, rows.rows,
                           out, dtype == DTYPE_I8 ? scales : NULL, &worker->err);
}

static int finish_chunk(struct chunk *chunk, struct error *err)
{
    const struct team *team = chunk->shop->team;
    const struct rotation *rotation = chunk->rework.rotation;

    if (rotation) {
        chunk->lanes = MIN(LINEAR_SCRATCH / 2 / rotation->width, (size_t)MOST_LANES);
        size_t groups = chunk->values.rows / chunk->rework.map.period;
        if (team_run(team, groups * divide_up(chunk->values.cols, chunk->lanes), rotate_columns,
                     chunk, err))
            return -1;
    }
    return team_run(team, divide_up(chunk->values.rows, GPTQ_ROWS), store_rows, chunk, err);
}

/* Stays F32, for the stream to narrow. With `is_absorbed` it is taken for all ones. */
static int rework_vector(struct workshop *shop, struct rework rework, const struct tensor *vector,
                         bool is_absorbed, struct error *err)
{
    struct chunk chunk = { .shop = shop,
                           .rework = rework,
                           .source = vector,
                           .record = { DTYPE_F32, vector->cols, 1, 0 },
                           .values = matrix_of(shop->values, vector->cols, 1) };

    chunk.rework.dtype = DTYPE_F32;
    for (size_t i = 0; i < vector->cols; i++)
        shop->values[i] = 1;
    if ((!is_absorbed && reader_read_at(&shop->team->workers[0].reader, vector, 0, shop->values,
                                        vector->cols, err)) ||
        work_writer_add(shop->writer, vector->name, 0, &chunk.record, err))
        return -1;
    return finish_chunk(&chunk, err);
}

int rework_linear(struct workshop *shop, const struct rework *rework, struct error *err)
{
    const struct linear *linear = rework->module->linear;
    struct chunk chunk = { .shop = shop,
                           .rework = *rework,
                           .source = linear->tensor,
                           .record = { rework->dtype, linear->rows, linear->cols, 0 } };

    if (!rework->map.period)
        chunk.rework.map = (struct channel_map){ linear->rows, 0, linear->rows };
    if (work_writer_add(shop->writer, rework->key ? rework->key : linear->tensor->name,
                        linear->first_row, &chunk.record, err))
        return -1;
    for (; chunk.first_row < linear->rows; chunk.first_row += chunk.values.rows) {
        chunk.values = matrix_of(shop->values,
                                 MIN(linear->rows - chunk.first_row, shop->capacity / linear->cols),
                                 linear->cols);
        if (team_run(shop->team, divide_up(chunk.values.rows, READ_ROWS), read_rows, &chunk, err) ||
            finish_chunk(&chunk, err))
            return -1;
    }
    if (!rework->module->bias || (!rework->rotation && !rework->divisors))
        return 0;
    return rework_vector(shop, chunk.rework, rework->module->bias, false, err);
}

int rework_norm(struct workshop *shop, const struct site *site, struct error *err)
{
    const struct norm *norm = site->place->norm;
    struct rework rework = { .divisors = site->divisors, .map = site->place->map };

    if (rework_vector(shop, rework, norm->weight, site->basis.absorbed != NULL, err))
        return -1;
    return norm->bias ? rework_vector(shop, rework, norm->bias, false, err) : 0;
}
